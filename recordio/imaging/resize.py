"""Resizes images: a batch with `resample_into`, or a single image with `resize_image`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from recordio.imaging.geometry import DECODED_SIZE_COLUMNS, CropTable, LocationTable
from recordio.kernels.compiler.jit import get_array_address
from recordio.kernels.images import crop_geometry
from recordio.kernels.images.resampling import resize_float32, resize_nearest, resize_uint8
from recordio.types import Array, ImageSize, Interpolation

ResizeMethod: TypeAlias = Literal["bilinear", "bilinear_float", "nearest", "pillow_nearest"]

_INITIAL_SCRATCH_SIZE = 1 << 13


class PixelBatch(NamedTuple):
    """Decoded images with the same dtype and channel count, and any sizes.

    Each of `arrays` has the channels on its last axis, and contains one or more of the images.
    """

    arrays: Sequence[Array]
    locations: LocationTable

    @classmethod
    def from_arrays(cls, images: Array | Sequence[Array]) -> PixelBatch:
        """Return a batch of complete (height, width, channels) images, without copying them."""
        locations = np.zeros((len(images), crop_geometry.LOCATION_COLUMN_COUNT), np.int64)
        # The last columns are the decoded size, the full size and the downscale factor.
        size_columns = locations[:, crop_geometry.ROW_COUNT :]
        if isinstance(images, np.ndarray):
            _, height, width, _ = images.shape
            size_columns[:] = height, width, height, width, 1
            locations[:, crop_geometry.FIRST_PIXEL] = np.arange(len(images)) * (height * width)
            return cls([images], locations)
        size_columns[:] = [(*image.shape[:2], *image.shape[:2], 1) for image in images]
        locations[:, crop_geometry.ARRAY_INDEX] = np.arange(len(images))
        return cls(images, locations)

    @property
    def image_count(self) -> int:
        return len(self.locations)

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return self.arrays[0].dtype

    @property
    def channels(self) -> int:
        return int(self.arrays[0].shape[-1])

    def map_arrays(self, function: Callable[[Array], Array]) -> PixelBatch:
        """Return the batch with `function` applied to each array. It must keep the pixel count."""
        return PixelBatch([*map(function, self.arrays)], self.locations)

    def extract_image(self, index: int) -> PixelBatch:
        """Return a batch whose one array contains only the pixels of image `index`."""
        locations = self.locations[index : index + 1].copy()
        array_index, start, height, width, *_ = locations[0].tolist()
        locations[0, [crop_geometry.ARRAY_INDEX, crop_geometry.FIRST_PIXEL]] = 0
        flat_pixels = self.arrays[array_index].reshape(-1, self.channels)
        return PixelBatch([flat_pixels[start : start + height * width]], locations)

    def list_images(self) -> list[Array]:
        """Return a (height, width, channels) view of each image."""
        flat_arrays = [array.reshape(-1, self.channels) for array in self.arrays]
        _, start, height, width = self.locations[0, :4]
        sizes = self.locations[:, DECODED_SIZE_COLUMNS]
        if len(flat_arrays) == 1 and (sizes == (height, width)).all():
            flat_pixels = flat_arrays[0][start : start + self.image_count * height * width]
            return list(flat_pixels.reshape(self.image_count, height, width, -1))
        return [
            flat_arrays[array_index][start : start + height * width].reshape(height, width, -1)
            for array_index, start, height, width in self.locations[:, :4].tolist()
        ]


def resample_into(
    batch: PixelBatch, crops: CropTable, interpolation: Interpolation, output: Array
) -> None:
    """Crop, resize and flip `batch` into the (image_count, height, width, channels) `output`.

    "nearest" supports any dtype, and the other interpolations uint8 and float32. Output pixels that
    are padding are not written.
    """
    arrays = [*map(np.ascontiguousarray, batch.arrays)]  # kept alive while the kernel runs
    addresses = np.array([*map(get_array_address, arrays)])
    locations = batch.locations
    _, _, width, channels = output.shape
    flat_output = output.reshape(-1)
    column_scratch = np.empty(width, np.int64)
    if interpolation == "nearest":
        bytes_per_pixel = channels * output.itemsize
        output_bytes = flat_output.view(np.uint8)
        resize_nearest(addresses, locations, bytes_per_pixel, crops, output_bytes, column_scratch)
        return
    kernel = resize_uint8 if output.itemsize == 1 else resize_float32
    is_bicubic = interpolation == "bicubic"
    required_size = _INITIAL_SCRATCH_SIZE
    while required_size:  # The kernel returns 0, or the size of the scratch buffer that it needs.
        scratch = np.empty(2 * required_size, np.float32)
        required_size = kernel(
            addresses, locations, channels, crops, is_bicubic, flat_output, scratch, column_scratch
        )


def resize_image(pixels: Array, size: ImageSize, method: ResizeMethod) -> Array:
    """Return the (height, width, channels) `pixels` at `size`, with the same dtype.

    The methods are:

    - "bilinear": antialiased, for uint8. It uses the same kernel as readers do.
    - "bilinear_float": antialiased, for any dtype. Pillow resizes each channel as float32, because
      the kernel would spread a NaN to output pixels in which it has zero weight.
    - "nearest": creates no new values, for class IDs of any dtype.
    - "pillow_nearest": the same for uint8 palette indices, with Pillow's rounding of ties.

    The results of a method must never change, because `convert --append` compares stored bytes.
    "nearest" also accepts a (height, width) array, and "pillow_nearest" requires one.
    """
    height, width = pixels.shape[:2]
    if (height, width) == size:
        return pixels
    output_height, output_width = size
    if method == "bilinear":
        crop_box = 0, 0, width, height
        scaled_box = 0, 0, output_width, output_height
        crops = np.array([[height, width, *crop_box, *scaled_box, *size, 0]])
        output = np.empty((*size, pixels.shape[2]), np.uint8)
        resample_into(PixelBatch.from_arrays([pixels]), crops, "bilinear", output[None])
        return output
    if method == "nearest":
        rows = (2 * np.arange(output_height) + 1) * height // (2 * output_height)
        columns = (2 * np.arange(output_width) + 1) * width // (2 * output_width)
        return np.asarray(pixels[rows[:, None], columns])
    from PIL import Image

    if method == "pillow_nearest":
        return np.asarray(Image.fromarray(pixels).resize(size[::-1], Image.Resampling.NEAREST))
    planes = (Image.fromarray(plane.astype(np.float32)) for plane in np.moveaxis(pixels, 2, 0))
    resized_planes = [plane.resize(size[::-1], Image.Resampling.BILINEAR) for plane in planes]
    output = np.dstack([np.asarray(plane) for plane in resized_planes])
    return (output if pixels.dtype.kind == "f" else output.round()).astype(pixels.dtype)
