"""The PNG decoder, encoder and header reader, compared with Pillow."""

import numpy as np
import pytest
from support.images import create_image, decode_with_pillow
from support.png_files import build_png

from recordio.imaging import png


@pytest.mark.parametrize(
    ("color_type", "mode"), [(png.GRAYSCALE, "L"), (png.RGB, "RGB"), (png.RGB_ALPHA, "RGBA")]
)
def test_every_filter_type_matches_pillow(color_type, mode):
    channels = len(mode)
    scanlines = np.random.default_rng(0).integers(0, 256, (200, 1 + 50 * channels), np.uint8)
    scanlines[:, 0] %= 5
    scanlines[100:, 1:] %= 3  # Small differences cause the ties that the Paeth filter must break.
    data = build_png(50, 200, 8, color_type, scanlines)
    expected = decode_with_pillow(data, mode).reshape(200, 50, channels)
    np.testing.assert_array_equal(png.decode_png(np.frombuffer(data, np.uint8)), expected)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_16bit_png_round_trips(channels):
    pixels = np.random.default_rng(0).integers(0, 65536, (5, 7, channels), np.uint16)
    data = png.encode_16bit_png(pixels)
    header = png.read_png_header(data)
    assert (header.height, header.width, header.bit_depth, header.channels) == (5, 7, 16, channels)
    np.testing.assert_array_equal(
        png.decode_png(np.frombuffer(data, np.uint8)), pixels, strict=True
    )


@pytest.mark.parametrize(
    "data", [b"", create_image(), create_image(kind="PNG")[:25]], ids=["empty", "JPEG", "truncated"]
)
def test_other_data_has_no_png_header(data):
    assert png.read_png_header(data) is None
