"""The Mask spec preserves class IDs in every format."""

import numpy as np
import pytest
from support.annotated_images import encode_image, encode_palette_image
from support.files import write_file
from support.frames import encode_frames
from support.images import create_image
from support.png_files import build_png
from support.protobuf_messages import serialize_example
from support.shards import write_records

from recordio import DataError, Dataset, Image, Mask

IDS = np.array([0, 1, 2, 3], np.uint8).repeat(14)[None].repeat(40, 0)
IDS_16BIT = IDS * np.uint16(1001)
IDS_32BIT = IDS.astype(np.int32) * 100_001
COLOR_PIXELS = np.random.default_rng(0).integers(0, 256, (6, 60, 72, 3), np.uint8)


def encode_2bit_gray_png(ids):
    height, width = ids.shape
    bits = np.unpackbits(ids[..., None], 2)[..., 6:].reshape(height, -1)
    scanlines = np.pad(np.packbits(bits, 1), ((0, 0), (1, 0)))
    return build_png(width, height, 2, 0, scanlines)


# The file and the expected IDs of each case.
MASK_CASES = {
    "gray": (encode_image(IDS), IDS),
    "palette": (encode_palette_image(IDS), IDS),
    "2-bit palette": (encode_palette_image(IDS, bits=2), IDS),
    "palette with transparency": (encode_palette_image(IDS, transparency=0), IDS),
    "palette BMP": (encode_palette_image(IDS, "BMP"), IDS),
    "2-bit gray": (encode_2bit_gray_png(IDS), IDS),
    "1-bit": (encode_image(IDS > 1), IDS // 2),
    "gray as RGB": (encode_image(np.dstack([IDS] * 3)), IDS),
    "16-bit": (encode_image(IDS_16BIT), IDS_16BIT),
    "32-bit TIFF": (encode_image(IDS_32BIT, "TIFF"), IDS_32BIT),
}


def write_mask_record(directory, data):
    payload = serialize_example(image=create_image(), mask=data)
    return write_file(directory / "x", encode_frames([payload]))


@pytest.mark.parametrize("case", MASK_CASES)
def test_mask_preserves_ids(tmp_path, case):
    data, ids = MASK_CASES[case]
    path = write_mask_record(tmp_path, data)
    np.testing.assert_array_equal(Dataset(path, {"mask": Mask()})[0]["mask"], ids, strict=True)
    resized_mask = Dataset(path, {"image": Image((20, 28)), "mask": Mask()})[0]["mask"]
    np.testing.assert_array_equal(resized_mask, ids[::2, ::2], strict=True)


def test_ids_out_of_range_for_dtype_raise(tmp_path):
    path = write_mask_record(tmp_path, encode_image(IDS_16BIT))
    with pytest.raises(DataError, match="0 to 3003.*uint8"):
        Dataset(path, {"mask": Mask(dtype="uint8")})[:]


def test_color_mask_requires_three_channels(tmp_path):
    path = write_mask_record(tmp_path, encode_image(COLOR_PIXELS[0]))
    with pytest.raises(DataError, match="channels=3"):
        Dataset(path, {"mask": Mask()})[:]
    assert (Dataset(path, {"mask": Mask(channels=3)})[:]["mask"] == COLOR_PIXELS[0]).all()


def test_raw_mask_is_aligned_with_raw_image(tmp_path):
    payloads = [
        serialize_example(image=pixels.tobytes(), mask=pixels[..., 0].tobytes())
        for pixels in COLOR_PIXELS
    ]
    features = {
        "image": Image(64, raw=(60, 72, 3), crop="shift", flip=True),
        "mask": Mask(raw=(60, 72), dtype="int64"),
    }
    batch = Dataset(write_file(tmp_path / "x", encode_frames(payloads)), features)[:]
    assert batch["mask"].dtype == np.int64
    assert (batch["mask"] == batch["image"][..., 0]).all()


def test_written_mask_keeps_ids_above_255(tmp_path):
    ids = IDS * np.int64(300)
    path = write_records(tmp_path / "x", [{"mask": ids}], features={"mask": Mask()})
    assert (Dataset(path)[0]["mask"] == ids).all()
