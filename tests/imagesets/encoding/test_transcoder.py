"""How convert_images() stores pixels: raw, resized, re-encoded or unchanged."""

import io

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
from support.files import write_file
from support.images import compute_pixel_difference, create_image, decode_with_pillow, write_images
from support.paths import IMAGES, needs_shared
from support.png_files import build_png
from support.shards import read_by_filename

import recordio
from recordio import DataError, Dataset, convert_images

ORIENTATION_TAG = 0x0112


def create_gray_bmp(seed):
    return create_image(seed, (112, 92), "BMP", "L")


def convert_to_rgb_array(image):
    return np.asarray(image.convert("RGBA").convert("RGB"))


def test_grayscale_bmps_keep_one_channel(tmp_path):
    for label in range(5):
        write_file(tmp_path / f"in/s{label}/1.bmp", create_gray_bmp(label))
    convert_images(tmp_path / "in", tmp_path / "files")
    convert_images(tmp_path / "in", tmp_path / "raw", raw=True)
    for dataset in (
        Dataset.from_images(tmp_path / "in"),
        Dataset(tmp_path / "files"),
        Dataset(tmp_path / "raw"),
    ):
        (batch,) = dataset.batch(5)
        assert batch["image"].shape == (5, 112, 92, 1)
        assert batch["image"].dtype == np.uint8
        expected = decode_with_pillow(create_gray_bmp(int(batch["label"][0])), "L")
        assert (batch["image"][0, ..., 0] == expected).all()


@pytest.mark.parametrize(
    ("options", "expected_shapes", "signature"),
    [
        ({"raw": True}, [(40, 56, 3), (80, 20, 3)], b""),
        ({"raw": True, "size": (36, 136)}, [(36, 136, 3)] * 2, b""),
        ({"size": 16}, [(16, 16, 3)] * 2, b"\x89PNG"),
        ({"max_side": 60}, [(40, 56, 3), (60, 15, 3)], b"\x89PNG"),
        ({"quality": 50}, [(40, 56, 3), (80, 20, 3)], b"\xff\xd8"),
    ],
    ids=str,
)
def test_encoding_options_determine_size_and_format(tmp_path, options, expected_shapes, signature):
    source_directory = write_images(tmp_path / "in", "a.jpg")
    write_file(source_directory / "b.png", create_image(1, (80, 20), "PNG", "L"))
    convert_images(source_directory, tmp_path / "out", shuffle=False, **options)
    assert [record["image"].shape for record in Dataset(tmp_path / "out")] == expected_shapes
    records = read_by_filename(tmp_path / "out")
    assert records["b.png"]["image"][0].startswith(signature)
    is_jpeg_unchanged = records["a.jpg"]["image"] == [create_image()]
    assert is_jpeg_unchanged == ("max_side" in options)
    assert recordio.extract(tmp_path / "out", tmp_path / "extracted")["images"] == 2


@needs_shared
def test_edge_case_files_are_stored_with_orientation_applied(tmp_path):
    convert_images(IMAGES, tmp_path)
    for name, record in read_by_filename(tmp_path).items():
        data = record["image"][0]
        source = PIL.Image.open(IMAGES / name)
        is_portable = source.format in ("JPEG", "MPO", "PNG") and source.mode != "CMYK"
        has_orientation = source.getexif().get(ORIENTATION_TAG, 1) != 1
        is_unchanged = data == (IMAGES / name).read_bytes()
        assert is_unchanged == (is_portable and not has_orientation), name
        stored_image = PIL.Image.open(io.BytesIO(data))
        assert stored_image.getexif().get(ORIENTATION_TAG, 1) == 1
        if not source.mode.startswith("I"):
            expected = convert_to_rgb_array(PIL.ImageOps.exif_transpose(source))
            difference = compute_pixel_difference(convert_to_rgb_array(stored_image), expected)
            assert difference.mean() <= (3 if source.format == "JPEG" else 0), name


def test_image_above_pixel_limit_is_rejected_before_decoding(tmp_path):
    write_file(tmp_path / "in/a.png", build_png(50_000, 50_000, 8, 2, np.zeros(99, np.uint8)))
    with pytest.raises(DataError, match="limit"):
        convert_images(tmp_path / "in", tmp_path / "out")
