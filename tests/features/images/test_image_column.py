"""Images that are stored as raw pixels, with a high bit depth, with many channels, or as clips."""

import io

import numpy as np
import PIL.Image
import pytest
import tifffile
from support.annotated_images import CROP_OPTIONS, encode_image
from support.datasets import collect_until_error
from support.files import write_file
from support.frames import encode_frames
from support.images import compute_pixel_difference, create_image
from support.protobuf_messages import serialize_example
from support.shards import write_records

from recordio import (
    DataError,
    Dataset,
    FeatureList,
    Fixed,
    Geometry,
    Image,
    Mask,
    Raw,
    Tensor,
    UsageError,
    encode_sequence_example,
    export,
    validate,
)

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 60, 72, 3), np.uint8)
DEPTH_MAP = np.random.default_rng(0).integers(500, 4000, (40, 56), np.uint16)
NORMALIZATION = {"dtype": "float32", "mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.25)}


def read_images(directory, spec, values):
    """Store each of `values` as bytes in a record, and return the first batch that `spec` reads."""
    frames = encode_frames(serialize_example(image=value) for value in values)
    batches = Dataset(write_file(directory / "x", frames), {"image": spec}).batch(99)
    batches.set_epoch(0)
    return next(iter(batches))["image"]


def write_with_spec(directory, spec, values):
    records = ({"image": value} for value in values)
    return write_records(directory / "x", records, features=spec and {"image": spec})


def resize_as_floats(values, size, resampling=PIL.Image.Resampling.BILINEAR):
    return np.asarray(PIL.Image.fromarray(values.astype(np.float32)).resize(size[::-1], resampling))


@pytest.mark.parametrize(
    "output_options",
    [{}, NORMALIZATION, NORMALIZATION | {"channels_first": True}, {"channels_first": True}],
    ids=str,
)
@pytest.mark.parametrize("crop", CROP_OPTIONS, ids=str)
def test_raw_pixels_match_their_png_files(tmp_path, crop, output_options):
    raw_spec = Image(raw=(60, 72, 3), **crop, **output_options)
    actual = read_images(tmp_path, raw_spec, map(np.ndarray.tobytes, PIXELS))
    expected = read_images(tmp_path, Image(**crop, **output_options), map(encode_image, PIXELS))
    np.testing.assert_array_equal(actual, expected, strict=True)


def test_shift_produces_every_crop_of_the_padded_image(tmp_path):
    spec = Image(32, raw=(32, 32, 3), crop="shift", padding=4, flip=True)
    image = PIXELS[0, :32, :32]
    padded_image = np.pad(image, ((4, 4), (4, 4), (0, 0)))
    expected_crops = {
        padded_image[y : y + 32, x : x + 32][:, ::step].tobytes()
        for y in range(9)
        for x in range(9)
        for step in (1, -1)
    }
    path = write_file(
        tmp_path / "x", encode_frames([serialize_example(image=image.tobytes())] * 2000)
    )
    assert {crop.tobytes() for crop in Dataset(path, {"image": spec})[:]["image"]} == expected_crops


@pytest.mark.parametrize(
    "stored_spec",
    [
        Raw("uint8", (60, 72, 3)),
        Tensor("uint8"),
        Fixed("uint8", (60, 72, 3)),
        None,
        Image(raw=(60, 72, 3), size=8, crop="shift"),
    ],
    ids=repr,
)
def test_raw_defaults_to_the_spec_in_the_manifest(tmp_path, stored_spec):
    path = write_with_spec(tmp_path, stored_spec, PIXELS)
    dataset = Dataset(path, {"image": Image((20, 72), crop="center")})
    assert (dataset[:]["image"] == PIXELS[:, 20:40]).all()


def test_raw_shape_is_read_from_other_keys(tmp_path):
    images = [pixels[: 9 + index] for index, pixels in enumerate(PIXELS)]
    payloads = [
        serialize_example(image=image.tobytes(), height=len(image), width=72) for image in images
    ]
    path = write_file(tmp_path / "x", encode_frames(payloads))
    dataset = Dataset(path, {"pixels": Image(key="image", raw=("height", "width", 3))})
    for record, expected in zip(dataset, images, strict=True):
        np.testing.assert_array_equal(record["pixels"], expected)


def test_raw_pixels_without_channel_axis_are_grayscale(tmp_path):
    images = read_images(tmp_path, Image(raw=(60, 72), channels=1), [PIXELS[0, ..., 0].tobytes()])
    assert (images == PIXELS[0, ..., :1]).all()


def test_planar_raw_pixels_are_transposed(tmp_path):
    images = read_images(tmp_path, Image(raw=(3, 60, 72)), [PIXELS[0].transpose(2, 0, 1).tobytes()])
    assert (images == PIXELS[0]).all()


@pytest.mark.parametrize(
    ("shape", "planar"), [((3, 20, 30), None), ((13, 20, 20), None), ((13, 20, 30), True)]
)
def test_planar_raw_pixels_may_have_any_channel_count(tmp_path, shape, planar):
    planes = PIXELS.ravel()[: np.prod(shape)].reshape(shape)
    spec = Image(raw=shape, channels=None, planar=planar, channels_first=True)
    assert (read_images(tmp_path, spec, [planes.tobytes()])[0] == planes).all()


def test_ambiguous_raw_shape_requires_planar(tmp_path):
    with pytest.raises(DataError, match="planar="):
        read_images(tmp_path, Image(raw=(13, 20, 30), channels=None), [bytes(13 * 20 * 30)])


@pytest.mark.parametrize(
    ("spec", "pattern"),
    [
        (Image(8), "pass raw="),
        (Image(8, raw=(60, 72)), "12,960 bytes"),
        (Image(8, raw=12960), r"\(12960,\).*raw="),
        (Image(8, raw=(60, 36, 6)), "channels=None"),
        (Image(8, raw=(60, 108, 2)), "channels=None"),
        (Image(8, raw=Raw("int32", (30, 36, 3))), "float32"),
    ],
    ids=str,
)
def test_raw_pixels_that_do_not_match_the_spec_raise(tmp_path, spec, pattern):
    with pytest.raises(DataError, match=pattern):
        read_images(tmp_path, spec, [PIXELS[0].tobytes()])


def test_error_names_the_invalid_record_of_a_batch(tmp_path):
    images = np.zeros((5, 8, 8), np.float32)
    images[3] = 7
    dataset = Dataset(
        write_with_spec(tmp_path, Raw("float32", (8, 8)), images), {"image": Image(4)}
    )
    _, error = collect_until_error(dataset.batch(5), DataError)
    assert error.record == 3


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_float32_output_keeps_all_16_bits(tmp_path, kind):
    images = read_images(
        tmp_path, Image(channels=1, dtype="float32"), [encode_image(DEPTH_MAP, kind)]
    )
    assert ((images[0, ..., 0] * 65535).round() == DEPTH_MAP).all()


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "nearest"])
def test_uint16_image_is_resized_with_all_16_bits(tmp_path, interpolation):
    spec = Image((8, 8), channels=None, dtype="uint16", interpolation=interpolation)
    images = read_images(tmp_path, spec, [encode_image(DEPTH_MAP)])
    expected = resize_as_floats(DEPTH_MAP, (8, 8), PIL.Image.Resampling[interpolation.upper()])
    assert images.dtype == np.uint16
    assert compute_pixel_difference(images[0, ..., 0], expected).max() <= 0.51


def test_stored_floats_are_not_scaled(tmp_path):
    meters = (DEPTH_MAP / np.float32(7)).astype(np.float32)
    images = read_images(
        tmp_path, Image(channels=1, dtype="float32"), [encode_image(meters, "TIFF")]
    )
    assert (images[0, ..., 0] == meters).all()


@pytest.mark.parametrize("is_raw", [False, True])
def test_13_channels_are_resized_and_normalized(tmp_path, is_raw):
    pixels = np.dstack([DEPTH_MAP + channel for channel in range(13)]).astype(np.uint16)
    tiff_file = io.BytesIO()
    tifffile.imwrite(tiff_file, pixels, photometric="minisblack", planarconfig="contig")
    spec = Image(
        (15, 20),
        raw=Raw("uint16", pixels.shape) if is_raw else None,
        channels=None,
        channels_first=True,
        dtype="float32",
        mean=np.arange(13) / 65535,
        std=1 / 65535,
    )
    images = read_images(tmp_path, spec, [pixels.tobytes() if is_raw else tiff_file.getvalue()])
    assert images.shape == (1, 13, 15, 20)
    assert np.abs(images - resize_as_floats(DEPTH_MAP, (15, 20))).max() < 0.01


@pytest.mark.parametrize("channels", [4, None])
def test_alpha_is_cropped_with_the_color_channels(tmp_path, channels):
    pixels = np.dstack((PIXELS[0], PIXELS[1, ..., 0]))
    images = read_images(
        tmp_path, Image(60, crop="center", channels=channels), [encode_image(pixels)]
    )
    assert (images[0] == pixels[:, 6:66]).all()


def test_fractional_fill_raises_for_8bit_pixels(tmp_path):
    with pytest.raises(UsageError, match="fill=0.5.*0 to 255"):
        read_images(tmp_path, Image(64, crop="fit", dtype="float32", fill=0.5), [create_image()])


def write_clips(directory, encode_frame):
    """Write clips of 3, 0 and 2 identical frames, whose masks equal their red channels."""
    payloads = []
    for frame_count in (3, 0, 2):
        pixels = PIXELS[frame_count]
        feature_lists = {
            "frames": [encode_frame(pixels)] * frame_count,
            "masks": [encode_image(pixels[..., 0])] * frame_count,
        }
        payloads.append(encode_sequence_example({"id": 1}, feature_lists))
    return write_file(directory / "x", encode_frames(payloads))


@pytest.mark.parametrize("raw", [None, (60, 72, 3)])
def test_frames_of_a_clip_share_one_crop(tmp_path, raw):
    path = write_clips(tmp_path, np.ndarray.tobytes if raw else encode_image)
    spec = Image(16, crop="random", flip=True, raw=raw, interpolation="nearest")
    features = {
        "clip": FeatureList(spec, key="frames"),
        "masks": FeatureList(Mask()),
        "matrix": Geometry(),
    }
    batch = Dataset(path, features)[:]
    assert batch["clip"].lengths.tolist() == [3, 0, 2]
    assert batch["matrix"].shape == (3, 2, 3)
    assert (batch["clip"][0] == batch["clip"][0][0]).all()
    assert (batch["masks"].values == batch["clip"].values[..., 0]).all()


def test_clips_get_new_crops_in_each_epoch(tmp_path):
    features = {"frames": FeatureList(Image(16, crop="random"))}
    dataset = Dataset(write_clips(tmp_path, encode_image), features)
    assert (next(iter(dataset))["frames"] != next(iter(dataset))["frames"]).any()


@pytest.mark.parametrize(
    "frame_spec",
    [Raw("uint8", (60, 72, 3)), Tensor("uint8", (60, 72, 3)), Image((60, 72))],
    ids=repr,
)
def test_feature_list_of_arrays_round_trips(tmp_path, frame_spec):
    path = write_with_spec(tmp_path, FeatureList(frame_spec), [PIXELS[:2], PIXELS[2:]])
    assert (Dataset(path)[:]["image"].values == PIXELS).all()
    assert Dataset(path, {"image": FeatureList(Image(8))})[1]["image"].shape == (4, 8, 8, 3)
    assert validate(path, deep=True)["ok"]
    assert export(path, tmp_path / "x.parquet")["records"] == 2


def test_error_names_the_record_of_a_corrupt_frame(tmp_path):
    data = create_image()
    clips = [[data, data], [data, data[:500]]]
    payloads = [encode_sequence_example({}, {"frames": frames}) for frames in clips]
    path = write_file(tmp_path / "x", encode_frames(payloads))
    dataset = Dataset(path, {"frames": FeatureList(Image(8))})
    _, error = collect_until_error(dataset.batch(2), DataError)
    assert error.record == 1


@pytest.mark.parametrize("frame_spec", [Fixed("int64"), Image(many=True), Geometry()], ids=repr)
def test_feature_list_rejects_unsupported_frame_spec(frame_spec):
    with pytest.raises(
        UsageError, match=rf"FeatureList\(\): dtype .*got {type(frame_spec).__name__}"
    ):
        FeatureList(frame_spec)
