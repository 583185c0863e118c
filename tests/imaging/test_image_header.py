"""read_image_header() and the EXIF orientation, compared with Pillow."""

import io
import struct

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import tifffile
from support.annotated_images import encode_image
from support.images import create_image

from recordio.imaging.codec import decode_image
from recordio.imaging.header import read_decoded_size, read_image_header
from recordio.imaging.orientation import apply_exif_orientation, read_oriented_size

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)


def encode_with_orientation(kind, orientation):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    return encode_image(PIXELS, kind, exif=exif)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "BMP", "TIFF"])
@pytest.mark.parametrize(("mode", "channels"), [("L", 1), ("RGB", 3)])
def test_header_describes_8bit_image(kind, mode, channels):
    header = read_image_header(create_image(0, (6, 9), kind, mode))
    assert (header.size, header.channels, header.dtype) == ((6, 9), channels, "uint8")
    assert header.format == kind
    assert not header.has_orientation


def test_header_describes_multiband_image():
    file = io.BytesIO()
    pixels = np.zeros((6, 9, 5), np.float32)
    tifffile.imwrite(file, pixels, photometric="minisblack", planarconfig="contig")
    header = read_image_header(file.getvalue())
    assert (header.size, header.channels, header.dtype) == ((6, 9), 5, "float32")
    assert not header.fits_png


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("orientation", range(10))
def test_orientation_matches_pillow(kind, orientation):
    """The values 0 and 9 are invalid, and are ignored."""
    data = encode_with_orientation(kind, orientation)
    expected = np.asarray(PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data))))
    stored_pixels = np.asarray(PIL.Image.open(io.BytesIO(data)))
    actual = apply_exif_orientation(stored_pixels, read_image_header(data).pending_orientation)
    np.testing.assert_array_equal(actual, expected)
    assert read_oriented_size(data) == expected.shape[:2]


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize(
    ("field_type", "count", "value"),
    [(2, 2, b"6"), (11, 1, struct.pack("<f", 6.5))],
    ids=["ascii", "float"],
)
def test_non_integer_orientation_is_ignored(kind, field_type, count, value):
    directory = struct.pack("<HHHI4sI", 1, 0x0112, field_type, count, value, 0)
    data = encode_image(PIXELS, kind, exif=b"Exif\0\0II*\0\x08\0\0\0" + directory)
    assert PIL.Image.open(io.BytesIO(data)).getexif()[0x0112] in ("6", 6.5)
    assert not read_image_header(data).has_orientation
    assert read_oriented_size(data) == PIXELS.shape[:2]


def test_orientation_of_tiff_is_left_to_pillow():
    header = read_image_header(encode_with_orientation("TIFF", 6))
    assert (header.orientation, header.pending_orientation) == (6, 1)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", [1, 6])
def test_decoded_size_matches_decoder(kind, orientation):
    data = np.frombuffer(encode_with_orientation(kind, orientation), np.uint8)
    assert read_decoded_size(data) == decode_image(data, 3).shape[:2]
