"""DataLoader(decode="device"), compared with decode="cpu". The CUDA cases need a GPU."""

import io

import numpy as np
import PIL.Image
import pytest
import simplejpeg
import torch
from support.datasets import collect_until_error
from support.files import write_file
from support.frames import encode_frames
from support.images import compute_pixel_difference, create_image, decode_with_pillow
from support.paths import list_edge_case_images, needs_shared
from support.protobuf_messages import serialize_example
from torch_devices import DEVICES

from recordio import DataError, Dataset, Fixed, Image, UsageError
from recordio.kernels.images.image_headers import detect_standard_subsampling
from recordio.torch import DataLoader

JFIF_MARKER = b"\xff\xe0"
ADOBE_MARKER = b"\xff\xee"
HUFFMAN_TABLE_MARKER = b"\xff\xc4"
QUANTIZATION_TABLE_MARKER = b"\xff\xdb"


def create_subsampled_jpeg(subsampling, size=(41, 57)):
    pixels = decode_with_pillow(create_image(size=size))
    return simplejpeg.encode_jpeg(pixels, 90, colorsubsampling=subsampling)


def create_rgb_jpeg(**options):
    """Return a JPEG whose components are R, G and B, and not Y, Cb and Cr."""
    buffer = io.BytesIO()
    image = PIL.Image.fromarray(decode_with_pillow(create_image()))
    image.save(buffer, "JPEG", keep_rgb=True, **options)
    return buffer.getvalue()


def remove_segments(marker, jpeg):
    while (offset := jpeg.find(marker)) > 0:
        segment_length = int.from_bytes(jpeg[offset + 2 : offset + 4])
        jpeg = jpeg[:offset] + jpeg[offset + 2 + segment_length :]
    return jpeg


# Each variant of JPEG, with its sampling factors if the device may decode it, and otherwise 0.
JPEG_VARIANTS = {
    "4:4:4": (create_subsampled_jpeg("444"), 0x11),
    "4:2:2": (create_subsampled_jpeg("422"), 0x21),
    "4:4:0": (create_subsampled_jpeg("440"), 0x12),
    "4:2:0": (create_subsampled_jpeg("420"), 0x22),
    "even dimensions": (create_subsampled_jpeg("420", (32, 48)), 0x22),
    "small": (create_subsampled_jpeg("420", (17, 16)), 0x22),
    "wide": (create_subsampled_jpeg("420", (24, 17_000)), 0x22),
    "grayscale": (create_image(mode="L"), 0x11),
    "subsampled grayscale": (create_image(mode="L", subsampling=2), 0x11),
    "progressive": (create_image(progressive=True), 0x22),
    "progressive 4:2:2": (create_image(progressive=True, subsampling=1), 0x21),
    "progressive grayscale": (create_image(progressive=True, mode="L"), 0x11),
    "optimized Huffman tables": (create_image(optimize=True), 0x22),
    "restart markers": (create_image(restart_marker_blocks=2), 0x22),
    "three quantization tables": (create_image(qtables=[[3] * 64, [9] * 64, [20] * 64]), 0x22),
    "quality 100": (create_image(quality=100, subsampling=0), 0x11),
    "quality 1": (create_image(quality=1, subsampling=0), 0x11),
    "no JFIF segment": (remove_segments(JFIF_MARKER, create_image()), 0x22),
    "4:1:1": (create_subsampled_jpeg("411"), 0),
    "narrow": (create_subsampled_jpeg("420", (20, 4)), 0),
    "RGB": (create_rgb_jpeg(), 0),
    "progressive RGB": (create_rgb_jpeg(progressive=True), 0),
    "RGB only by component ids": (remove_segments(ADOBE_MARKER, create_rgb_jpeg()), 0),
    "RGB only by Adobe segment": (
        create_rgb_jpeg().replace(b"\x03R\x11", b"\x03r\x11").replace(b"\x03R\0", b"\x03r\0"),
        0,
    ),
    "16-bit tables": (create_image(qtables=[[300] * 64] * 2), 0),
    "progressive, 16-bit tables": (create_image(qtables=[[300] * 64] * 2, progressive=True), 0),
    "no Huffman tables": (remove_segments(HUFFMAN_TABLE_MARKER, create_image()), 0),
    "CMYK": (create_image(mode="CMYK"), 0),
    "trailing bytes": (create_image() + b"more", 0),
}


def create_loaders(directory, images, spec, device):
    """Write the encoded `images`. Return loaders with decode="device" and with decode="cpu"."""
    payloads = (serialize_example(image=image, i=i) for i, image in enumerate(images))
    path = write_file(directory / "x", encode_frames(payloads))
    dataset = Dataset(path, {"image": spec, "i": Fixed("int64")})
    return [
        DataLoader(dataset.shuffle(seed=0).repeat(2).batch(7), device=device, decode=decode)
        for decode in ("device", "cpu")
    ]


def compute_batch_difference(actual, expected):
    return compute_pixel_difference(actual["image"].cpu().numpy(), expected["image"].cpu().numpy())


def compute_max_image_error(loaders):
    """Return the largest mean absolute difference between corresponding images of two loaders."""
    return max(
        compute_batch_difference(actual, expected).mean((1, 2, 3)).max()
        for actual, expected in zip(*loaders, strict=True)
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "spec",
    [
        Image((40, 48), crop="random", flip=True),
        Image(
            64, crop="center", channels_first=True, dtype="float32", mean=(0.4, 0.5, 0.6), std=0.25
        ),
        Image(33, channels=1),
    ],
    ids=repr,
)
def test_batches_of_mixed_formats_match_the_cpu(tmp_path, monkeypatch, device, spec):
    monkeypatch.setattr("recordio.torch.gpu_jpeg._MAX_DECODED_PIXELS", 40_000)
    encoding_options = [
        {},
        {"subsampling": 0},
        {"progressive": True},
        {"mode": "L"},
        {"mode": "CMYK"},
        {"kind": "PNG"},
    ]
    images = [
        create_image(i, (50 + 7 * i, 120 - 5 * i), **encoding_options[i % 6]) for i in range(12)
    ]
    scale_to_uint8 = 255 / 4 if spec.std else 1  # It reverses the normalization with std=0.25.
    weights = torch.ones(256, 256, device=device)
    for actual, expected in zip(*create_loaders(tmp_path, images, spec, device), strict=True):
        weights = (weights @ weights).tanh()  # Keep the main CUDA stream busy.
        assert actual["image"].device.type == device
        assert actual["image"].dtype == expected["image"].dtype
        assert actual["i"].equal(expected["i"])
        error = compute_batch_difference(actual, expected) * scale_to_uint8
        if device == "cpu":
            assert error.max() <= 1.01
        else:
            assert error.mean((1, 2, 3)).max() <= 2


@needs_shared
@pytest.mark.parametrize("device", DEVICES)
def test_edge_case_images_match_the_cpu(tmp_path, device):
    images = [path.read_bytes() for path in list_edge_case_images()]
    loaders = create_loaders(tmp_path, images, Image(96, crop="random"), device)
    assert compute_max_image_error(loaders) <= 2


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("variant", JPEG_VARIANTS)
def test_each_jpeg_variant_matches_the_cpu(tmp_path, device, channels, variant):
    jpeg, expected_sampling = JPEG_VARIANTS[variant]
    assert detect_standard_subsampling(np.frombuffer(jpeg, np.uint8)) == expected_sampling
    loaders = create_loaders(tmp_path, [jpeg], Image(36, channels=channels), device)
    assert compute_max_image_error(loaders) < 1


@pytest.mark.parametrize(
    "crop_options", [{}, {"crop": "random", "flip": True}, {"crop": "fit", "fill": 9}]
)
def test_replicated_chroma_is_interpolated(tmp_path, monkeypatch, crop_options):
    def decode_like_nvjpeg(jpegs, mode, device):
        """Upsample chroma by replication."""
        images = (simplejpeg.decode_jpeg(jpeg.numpy(), fastupsample=True) for jpeg in jpegs)
        return [torch.from_numpy(image).permute(2, 0, 1) for image in images]

    monkeypatch.setattr("torchcodec.decoders.decode_jpeg", decode_like_nvjpeg)
    images = [jpeg for jpeg, sampling in JPEG_VARIANTS.values() if sampling and len(jpeg) < 10_000]
    loaders = create_loaders(tmp_path, images, Image(36, **crop_options), "cpu")
    assert compute_max_image_error(loaders) > 3
    monkeypatch.setattr("recordio.torch.gpu_jpeg._CHROMA_REPLICATING_DEVICES", ("cpu",))
    assert compute_max_image_error(loaders) < 2


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "corrupt_image",
    [
        create_image()[:900],
        create_image().replace(HUFFMAN_TABLE_MARKER, QUANTIZATION_TABLE_MARKER),
        b"junk",
    ],
    ids=["truncated", "invalid tables", "not an image"],
)
def test_error_for_a_corrupt_image_has_the_record_location(tmp_path, device, corrupt_image):
    images = [create_image(), create_image(1), corrupt_image]
    device_loader, _ = create_loaders(tmp_path, images, Image(16), device)
    _, error = collect_until_error(device_loader, DataError)
    assert error.path == str(tmp_path / "x")
    assert error.record == 2


def test_device_loader_resumes_from_the_state_of_a_cpu_loader(tmp_path):
    images = [create_image(seed) for seed in range(9)]
    device_loader, cpu_loader = create_loaders(tmp_path, images, Image(16, crop="random"), "cpu")
    cpu_batches = iter(cpu_loader)
    next(cpu_batches)
    device_loader.load_state_dict(cpu_loader.state_dict())
    for actual, expected in zip(device_loader, cpu_batches, strict=True):
        assert compute_batch_difference(actual, expected).max() <= 1


def test_device_decoding_rejects_map(tmp_path):
    _, cpu_loader = create_loaders(tmp_path, [create_image()], Image(16, crop="random"), "cpu")
    with pytest.raises(UsageError, match=r"decode='device'.*map\(\)"):
        DataLoader(cpu_loader.dataset.map(dict), decode="device")
