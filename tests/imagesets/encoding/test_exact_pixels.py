"""convert_images() preserves the values of masks and of multiband images."""

import io

import numpy as np
import pytest
import tifffile
from support.annotated_images import MASK_KEY, encode_image, encode_palette_image
from support.files import write_file
from support.images import write_images

from recordio import DataError, Dataset, convert_images, validate

IDS = np.random.default_rng(0).choice([0, 3, 200, 255], (40, 56)).astype(np.uint8)
IDS_16BIT = IDS * np.uint16(200)


def encode_tiff(pixels, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, pixels, **options)
    return file.getvalue()


# The file and the expected IDs of each case.
MASK_CASES = {
    "gray": (encode_image(IDS), IDS),
    "palette": (encode_palette_image(IDS), IDS),
    "gray as RGB": (encode_image(np.dstack([IDS] * 3)), IDS),
    "1-bit": (encode_image(IDS > 9), IDS > 9),
    "16-bit": (encode_image(IDS_16BIT), IDS_16BIT),
    "32-bit TIFF": (encode_tiff(IDS.astype(np.int32)), IDS),
}


def convert_with_masks(directory, mask_files, **options):
    """Convert an image for each of `mask_files` to `directory / "out"`, and return the dataset."""
    image_names = (f"images/{index}.jpg" for index in range(len(mask_files)))
    source_directory = write_images(directory / "in", *image_names)
    for index, data in enumerate(mask_files):
        write_file(source_directory / f"masks/{index}_mask.png", data)
    convert_images(source_directory, directory / "out", shuffle=False, **options)
    return Dataset(directory / "out")


@pytest.mark.parametrize("case", MASK_CASES)
def test_converted_mask_preserves_ids(tmp_path, case):
    data, expected_ids = MASK_CASES[case]
    assert (convert_with_masks(tmp_path, [data])[0][MASK_KEY] == expected_ids).all()


def test_8bit_mask_among_16bit_masks_is_not_scaled(tmp_path):
    dataset = convert_with_masks(tmp_path, [encode_image(IDS), encode_image(IDS_16BIT)])
    assert (dataset[0][MASK_KEY] == IDS).all()


def test_resizing_a_mask_creates_no_new_id(tmp_path):
    mask = convert_with_masks(tmp_path, [encode_palette_image(IDS)], max_side=21)[0][MASK_KEY]
    assert mask.shape == (15, 21)
    assert set(mask.ravel()) == {0, 3, 200, 255}


def test_segmentation_shards_are_valid(tmp_path):
    convert_with_masks(tmp_path, [encode_palette_image(IDS)])
    assert validate(tmp_path / "out", deep=True)["ok"]


def test_mask_with_another_size_than_image_raises(tmp_path):
    with pytest.raises(DataError, match="56 x 9.*56 x 40"):
        convert_with_masks(tmp_path, [encode_image(IDS[:9])])


def test_masks_are_matched_within_each_split(tmp_path):
    write_images(tmp_path, "train/images/1.jpg", "val/images/1.jpg")
    write_file(tmp_path / "train/masks/1.png", encode_image(IDS * 0))
    write_file(tmp_path / "val/masks/1.png", encode_image(IDS))
    assert (Dataset.from_images(tmp_path, split="val")[0][MASK_KEY] == IDS).all()


def test_mask_of_another_split_is_not_used(tmp_path):
    write_images(tmp_path, "train/images/1.jpg", "val/images/1.jpg")
    write_file(tmp_path / "train/masks/1.png", encode_image(IDS))
    with pytest.raises(DataError, match="val/images/1.jpg.*no mask"):
        Dataset.from_images(tmp_path, split="val")


def test_palette_image_is_resized_without_interpolation(tmp_path):
    write_file(tmp_path / "in/a.png", encode_palette_image(IDS))
    convert_images(tmp_path / "in", tmp_path / "out", max_side=21)
    colors = np.unique(Dataset(tmp_path / "out")[0]["image"].reshape(-1, 3), axis=0)
    assert len(colors) == 4


def create_pixels(channels, dtype):
    values = np.random.default_rng(0).uniform(500, 4000, (20, 30, channels))
    return values.astype(int).astype(dtype)


# The pixels of each case, and the function that encodes them.
MULTIBAND_CASES = {
    "16-bit PNG": (create_pixels(1, "uint16"), lambda pixels: encode_image(pixels[..., 0])),
    "16-bit TIFF": (create_pixels(1, "uint16"), lambda pixels: encode_tiff(pixels[..., 0])),
    "16-bit LZW": (
        create_pixels(1, "uint16"),
        lambda pixels: encode_image(pixels[..., 0], "TIFF", compression="tiff_lzw"),
    ),
    "16-bit RGB": (create_pixels(3, "uint16"), encode_tiff),
    "4 channels": (
        create_pixels(4, "uint8"),
        lambda pixels: encode_tiff(pixels, photometric="rgb", extrasamples=[0]),
    ),
    "13 channels": (
        create_pixels(13, "uint16"),
        lambda pixels: encode_tiff(pixels, photometric="minisblack", planarconfig="contig"),
    ),
    "channels as pages": (
        create_pixels(5, "uint16"),
        lambda pixels: encode_tiff(np.moveaxis(pixels, 2, 0)),
    ),
    "signed": (
        -create_pixels(1, "int16"),
        lambda pixels: encode_tiff(pixels[..., 0], byteorder=">"),
    ),
    "float": (
        create_pixels(1, "float32") / 7,
        lambda pixels: encode_tiff(pixels[..., 0], compression="zlib"),
    ),
}


@pytest.mark.parametrize("options", [{}, {"raw": True}], ids=["encoded", "raw"])
@pytest.mark.parametrize("case", MULTIBAND_CASES)
def test_multiband_image_is_stored_without_loss(tmp_path, case, options):
    pixels, encode = MULTIBAND_CASES[case]
    write_file(tmp_path / "in/a.tif", encode(pixels))
    convert_images(tmp_path / "in", tmp_path / "out", **options)
    np.testing.assert_array_equal(Dataset(tmp_path / "out")[0]["image"], pixels, strict=True)


@pytest.mark.parametrize("case", MULTIBAND_CASES)
def test_from_images_reads_multiband_image_without_loss(tmp_path, case):
    pixels, encode = MULTIBAND_CASES[case]
    write_file(tmp_path / "a.tif", encode(pixels))
    np.testing.assert_array_equal(Dataset.from_images(tmp_path)[0]["image"], pixels, strict=True)


def test_resizing_keeps_the_bit_depth(tmp_path):
    write_file(tmp_path / "in/a.tif", encode_tiff(np.full((20, 30), 3001, np.uint16)))
    convert_images(tmp_path / "in", tmp_path / "out", max_side=15)
    assert Dataset(tmp_path / "out")[0]["image"].tolist() == [[[3001]] * 15] * 10


def test_mix_of_float_and_8bit_images_raises(tmp_path):
    pixels, encode = MULTIBAND_CASES["float"]
    source_directory = write_images(tmp_path / "in", "a.jpg")
    write_file(source_directory / "b.tif", encode(pixels))
    with pytest.raises(DataError, match=r"a\.jpg \(3 x uint8\), b\.tif \(1 x float32\)"):
        convert_images(source_directory, tmp_path / "out")
