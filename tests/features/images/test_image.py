"""The Image spec with image files: decoding, cropping and resizing, and corrupt files."""

import numpy as np
import PIL.Image
import pytest
from support.annotated_images import encode_image
from support.datasets import collect_until_error
from support.files import write_file
from support.frames import encode_frames
from support.images import compute_pixel_difference, create_image, decode_with_pillow, get_crop_box
from support.paths import IMAGES, list_edge_case_images, needs_shared
from support.protobuf_messages import serialize_example

from recordio import DataError, Dataset, Geometry, Image, UsageError, Writer

RANDOM_CROP = Image((32, 48), crop="random", flip=True)
SMALL_PNG = create_image(0, (8, 9), "PNG")
LARGE_PNG = create_image(1, (12, 7), "PNG")


def write_image_records(directory, files):
    return write_file(
        directory / "x", encode_frames(serialize_example(image=data) for data in files)
    )


def decode_images(directory, spec, *files):
    return Dataset(write_image_records(directory, files), {"image": spec})[:]["image"]


def load_expected_pixels(path, mode="RGB"):
    image = PIL.Image.open(path)
    if image.mode.startswith("I"):
        image = PIL.Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return np.asarray(image.convert("RGBA" if image.mode == "P" else image.mode).convert(mode))


def resize_with_pillow(pixels, size, box=None):
    image = PIL.Image.fromarray(pixels).crop(box)
    return np.asarray(image.resize(size[::-1], PIL.Image.Resampling.BILINEAR))


@needs_shared
@pytest.mark.parametrize("path", list_edge_case_images(), ids=lambda path: path.name)
def test_edge_case_file_matches_pillow(tmp_path, path):
    data = path.read_bytes()
    expected = load_expected_pixels(path)
    assert compute_pixel_difference(decode_images(tmp_path, Image(), data)[0], expected).max() == 0
    gray_pixels = decode_images(tmp_path, Image(channels=1), data)[0, ..., 0]
    assert compute_pixel_difference(gray_pixels, load_expected_pixels(path, "L")).mean() < 1
    for size in ((224, 224), (50, 37), (17, 23)):
        actual = decode_images(tmp_path, Image(size), data)[0]
        difference = compute_pixel_difference(actual, resize_with_pillow(expected, size))
        is_downscaled_jpeg = (
            data[:2] == b"\xff\xd8" and min(np.divide(expected.shape[:2], size)) >= 3
        )
        assert difference.mean() <= 1.5
        assert difference.max() <= (16 if is_downscaled_jpeg else 1)


@needs_shared
def test_cmyk_jpeg_is_not_inverted(tmp_path):
    directory = IMAGES / "python-pillow_Pillow"
    files = [(directory / f"pil_sample_{mode}.jpg").read_bytes() for mode in ("cmyk", "rgb")]
    cmyk_pixels, rgb_pixels = decode_images(tmp_path, Image(), *files)
    assert compute_pixel_difference(cmyk_pixels, rgb_pixels).mean() < 35  # over 100 if inverted


def test_16bit_values_are_scaled_to_8_bits(tmp_path):
    data = encode_image(np.array([[0, 255, 256, 32768, 65535]], np.uint16))
    assert decode_images(tmp_path, Image(channels=1), data).ravel().tolist() == [0, 0, 1, 128, 255]


@pytest.mark.parametrize(
    "options",
    [
        {"subsampling": 0},
        {"subsampling": 2},
        {"progressive": True},
        {"restart_marker_rows": 1},
        {"mode": "L"},
        {"kind": "PNG"},
    ],
    ids=str,
)
def test_random_crops_match_pillow(tmp_path, options):
    data = create_image(1, (120, 90), **options)
    path = write_image_records(tmp_path, [data] * 60)
    for record in Dataset(path, {"image": RANDOM_CROP, "matrix": Geometry()}):
        box, is_flipped = get_crop_box(record["matrix"], RANDOM_CROP.size)
        expected = resize_with_pillow(decode_with_pillow(data), (32, 48), box)
        if is_flipped:
            expected = expected[:, ::-1]
        assert compute_pixel_difference(record["image"], expected).max() <= 1


def test_random_crops_vary_in_area_and_flip(tmp_path):
    path = write_image_records(tmp_path, [create_image(1, (120, 90))] * 60)
    matrices = Dataset(path, {"image": RANDOM_CROP, "matrix": Geometry()})[:]["matrix"]
    area_fractions = 32 * 48 / np.abs(matrices[:, 0, 0] * matrices[:, 1, 1]) / (120 * 90)
    assert 0.07 < area_fractions.min() < 0.2
    assert 0.7 < area_fractions.max() <= 1.001
    assert 15 < (matrices[:, 0, 0] < 0).sum() < 45


@pytest.mark.parametrize(
    ("spec", "box"),
    [(Image(64), None), (Image(100, crop="center", crop_fraction=0.5), (501, 300, 1101, 900))],
    ids=repr,
)
def test_jpeg_downscaled_by_the_decoder_matches_pillow(tmp_path, spec, box):
    data = create_image(2, (1201, 1603), quality=92)
    expected = resize_with_pillow(decode_with_pillow(data), spec.size, box)
    assert compute_pixel_difference(decode_images(tmp_path, spec, data)[0], expected).mean() < 1


def test_channels_first_transposes_the_output(tmp_path):
    channels_last = decode_images(tmp_path, Image(20), create_image())
    channels_first = decode_images(tmp_path, Image(20, channels_first=True), create_image())
    assert (channels_first == channels_last.transpose(0, 3, 1, 2)).all()


def test_mean_and_std_normalize_each_channel(tmp_path):
    mean = (0.4, 0.5, 0.6)
    std = (0.2, 0.3, 0.1)
    spec = Image(20, dtype="float32", mean=mean, std=std, channels_first=True)
    actual = decode_images(tmp_path, spec, create_image())
    expected = (decode_images(tmp_path, Image(20), create_image()) / 255 - mean) / std
    assert actual.dtype == np.float32
    assert compute_pixel_difference(actual.transpose(0, 2, 3, 1), expected).max() < 1e-5


def test_float32_output_is_scaled_from_0_to_1(tmp_path):
    data = create_image()
    actual = decode_images(tmp_path, Image(dtype="float32"), data)[0]
    assert compute_pixel_difference(actual, decode_with_pillow(data) / 255).max() < 1e-6


def test_images_keep_their_stored_sizes_by_default(tmp_path):
    images = decode_images(tmp_path, Image(), SMALL_PNG, LARGE_PNG)
    assert [image.shape for image in images] == [(8, 9, 3), (12, 7, 3)]


def test_images_of_one_record_are_ragged_and_share_a_crop(tmp_path):
    clips = decode_images(
        tmp_path, Image(6, crop="random", many=True), [LARGE_PNG] * 3, [SMALL_PNG]
    )
    assert clips.lengths.tolist() == [3, 1]
    assert clips.padded().shape == (2, 3, 6, 6, 3)
    assert (clips[0][0] == clips[0][2]).all()


@pytest.mark.parametrize("spec", [Image(), Image(8, crop="random", scale=(0.01, 0.02))], ids=repr)
@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"kind": "PNG"}, {"mode": "CMYK"}], ids=str
)
def test_truncated_file_raises(tmp_path, spec, options):
    data = create_image(3, (300, 300), **options)
    for length in (len(data) * 9 // 10, 30, 0):
        path = write_image_records(tmp_path, [data, data[:length]])
        records, error = collect_until_error(Dataset(path, {"image": spec}), DataError)
        assert (len(records), error.record, error.kind) == (1, 1, "image")


def test_truncated_jpeg_with_an_end_marker_raises(tmp_path):
    data = create_image(3, (300, 300))
    with pytest.raises(DataError, match="premature end"):
        decode_images(tmp_path, Image(), data[: len(data) // 2] + b"\xff\xd9")


def test_image_above_pixel_limit_raises(tmp_path):
    data = create_image()
    size_offset = data.index(b"\xff\xc0") + 5
    data = data[:size_offset] + (60_000).to_bytes(2) * 2 + data[size_offset + 4 :]
    with pytest.raises(DataError, match="60000 x 60000.*limit"):
        decode_images(tmp_path, Image(8), data)


def test_filter_decodes_only_the_images_that_the_predicate_reads(tmp_path):
    files = [b"corrupt", create_image(), create_image()]
    payloads = [serialize_example(image=data, index=index) for index, data in enumerate(files)]
    path = write_file(tmp_path / "x", encode_frames(payloads))
    dataset = Dataset(path, Dataset(path).features | {"image": Image(8)})
    filtered = dataset.filter(
        lambda record: record["index"] > 0 and record["image"].shape == (8, 8, 3)
    )
    assert len(list(filtered)) == 2


def test_written_array_is_read_back_without_loss(tmp_path):
    pixels = decode_with_pillow(create_image())
    with Writer(tmp_path / "x", features={"image": Image()}) as writer:
        writer.write({"image": pixels})
    assert (Dataset(tmp_path / "x")[0]["image"] == pixels).all()


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ({"crop": "center"}, "crop='center'"),
        ({"size": 0}, "size must be .*; got 0"),
        ({"size": (4, 4, 3)}, r"size must be .*; got \(4, 4, 3\)"),
        ({"size": 4, "crop": "centre"}, "crop .*'centre'"),
        ({"mean": 0.5}, "mean=0.5"),
        ({"channels": 5}, "channels .*5"),
        ({"size": 4, "resize": 8}, "resize=8.*crop=None"),
        ({"size": 4, "resize": 8, "crop": "random"}, "resize=8.*crop='random'"),
        ({"size": 4, "padding": 2, "crop": "center"}, "padding=2"),
        ({"size": 4, "crop": "random", "scale": (0.5, 2)}, r"scale .*\(0.5, 2\)"),
        ({"size": 4, "like": "image"}, "size=.*like='image'"),
        ({"interpolation": "cubic"}, "interpolation .*'cubic'"),
        ({"fill": (1, 2, 3)}, r"fill .*\(1, 2, 3\)"),
        ({"raw": 2.5}, "raw .*2.5"),
        ({"key": 3}, "key .*3"),
    ],
    ids=str,
)
def test_invalid_argument_raises_with_name_and_value(arguments, pattern):
    with pytest.raises(UsageError, match=rf"^Image\(\): {pattern}"):
        Image(**arguments)
