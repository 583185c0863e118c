"""Decodes a batch of JPEGs on the device with nvJPEG, through TorchCodec.

The same code runs on the CPU device, which is how it is tested without a GPU.
"""

from collections.abc import Iterator, Sequence
from typing import TypeAlias, cast

import numpy as np
import torch

from recordio.arguments import import_optional
from recordio.features.images.deferred import EncodedImage
from recordio.features.images.image import Image, compute_gains_and_biases
from recordio.imaging.codec import encode_image, strip_exif
from recordio.kernels.images.crop_geometry import CROP_COLUMN_COUNT, IMAGE_HEIGHT, IMAGE_WIDTH
from recordio.kernels.images.image_headers import detect_standard_subsampling
from recordio.torch.gpu_resize import crop_and_resize
from recordio.types import Array, IntTable

# One row for each JPEG: the columns of its crop parameters (see crop_geometry.py), then these two.
_DecodePlan: TypeAlias = IntTable
_BATCH_INDEX = CROP_COLUMN_COUNT  # the index of the image in its batch
_SUBSAMPLING = CROP_COLUMN_COUNT + 1  # the result of `detect_standard_subsampling`
_IMAGE_SIZE = slice(IMAGE_HEIGHT, IMAGE_WIDTH + 1)

_NO_SUBSAMPLING = 0x11
# On these devices the decoder upsamples chroma by replication, whereas libjpeg interpolates it.
_CHROMA_REPLICATING_DEVICES = ("cuda",)
# The limit for all threads together. By estimate, it keeps peak device memory under 2 GB.
_MAX_DECODED_PIXELS = 80_000_000


def supports_device_decoding(image: EncodedImage) -> bool:
    """Return whether the spec of `image` is one that `decode_on_device` implements."""
    spec = image.view.spec
    return isinstance(spec, Image) and spec.is_8bit_gray_or_rgb and spec.size is not None


def decode_on_device(
    images: Sequence[EncodedImage], device: torch.device, thread_count: int
) -> torch.Tensor:
    """Return the batch of `images` on `device`. Those that it cannot decode fall back to the CPU.

    `thread_count` is the number of threads that may call this function at the same time.
    """
    spec = cast(Image, images[0].view.spec)
    shape = (len(images), *(spec.get_output_shape(spec.size) or ()))
    batch = torch.empty(shape, dtype=getattr(torch, spec.dtype), device=device)
    pending_indices = set(range(len(images)))
    for plan in _split_plan(_create_plan(images, spec), _MAX_DECODED_PIXELS // thread_count):
        indices = plan[:, _BATCH_INDEX].tolist()
        decoded_images = _decode_jpegs([images[index] for index in indices], spec, device)
        decoded_sizes = [list(image.shape[1:]) for image in decoded_images]
        if decoded_sizes != plan[:, _IMAGE_SIZE].tolist():
            continue
        device_plan = _copy_to_device(plan, device)
        has_replicated_chroma = (
            device.type in _CHROMA_REPLICATING_DEVICES
            and spec.channels == 3
            and plan[:, _SUBSAMPLING].max() > _NO_SUBSAMPLING
        )
        subsampling = device_plan[:, _SUBSAMPLING] if has_replicated_chroma else None
        pixels = crop_and_resize(decoded_images, plan, device_plan, spec, subsampling)
        batch[device_plan[:, _BATCH_INDEX]] = _convert_to_output_format(pixels, spec)
        pending_indices.difference_update(indices)
    if pending_indices:  # The CPU decodes these, or raises an error that names the record.
        indices = sorted(pending_indices)
        cpu_pixels = np.stack([images[index].decode_pixels() for index in indices])
        batch[_copy_to_device(np.array(indices), device)] = _copy_to_device(cpu_pixels, device)
    return batch


def _copy_to_device(array: Array, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _create_plan(images: Sequence[EncodedImage], spec: Image) -> _DecodePlan:
    """Return the plan for those of `images` that have `spec` and are standard JPEGs.

    For nonstandard and truncated JPEGs, nvJPEG returns wrong pixels and reports no error.
    """
    subsampling = [
        detect_standard_subsampling(image.data) if image.view.spec == spec else 0
        for image in images
    ]
    crop_parameters = np.concatenate([image.crop_parameters for image in images])
    plan = np.column_stack([crop_parameters, range(len(images)), subsampling])
    return plan[np.flatnonzero(subsampling)]


def _split_plan(plan: _DecodePlan, max_pixel_count: int) -> Iterator[_DecodePlan]:
    """Yield groups of images of similar size, because each group is padded to its largest crop.

    A group has at most `max_pixel_count` pixels with that padding, unless it is a single image.
    """
    plan = plan[np.argsort(plan[:, IMAGE_HEIGHT] * plan[:, IMAGE_WIDTH], kind="stable")]
    while len(plan):
        max_heights, max_widths = np.maximum.accumulate(plan[:, _IMAGE_SIZE]).T
        padded_pixel_counts = max_heights * max_widths * np.arange(1, len(plan) + 1)
        image_count = max(1, int(padded_pixel_counts.searchsorted(max_pixel_count, "right")))
        yield plan[:image_count]
        plan = plan[image_count:]


def _decode_jpegs(
    images: list[EncodedImage], spec: Image, device: torch.device
) -> list[torch.Tensor]:
    """Return a (channels, height, width) tensor for each image, or [] if one is unsupported."""
    decoders = import_optional("torchcodec.decoders", "gpu")
    jpegs = [torch.from_numpy(strip_exif(image.data)) for image in images]
    mode = "RGB" if spec.channels == 3 else "GRAY"
    try:
        return list(decoders.decode_jpeg(jpegs, mode=mode, device=device))
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        for image in images:
            image.decode_pixels()  # For a corrupt image, this raises an error with its record.
        # The images are valid, so fall back to the CPU, unless the device cannot decode any JPEG.
        trivial_jpeg = encode_image(np.zeros((16, 16, 3), np.uint8), 90)
        decoders.decode_jpeg([trivial_jpeg], device=device)
        return []


def _convert_to_output_format(pixels: torch.Tensor, spec: Image) -> torch.Tensor:
    """Round `pixels` to 8 bits, and apply the dtype, normalization and axis order of `spec`."""
    pixels = pixels.round().clamp(0, 255).to(getattr(torch, spec.dtype))
    if spec.dtype == "float32":
        gains_and_biases = compute_gains_and_biases(spec.mean, spec.std, 255, spec.channels, 1)
        coefficients = np.array(gains_and_biases, np.float32)[:, :, None, None]
        gains, biases = _copy_to_device(coefficients, pixels.device)
        pixels = pixels * gains + biases
    return pixels if spec.channels_first else pixels.permute(0, 2, 3, 1)
