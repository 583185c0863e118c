"""Each method of resize_image()."""

import numpy as np
import PIL.Image
import pytest
from support.images import compute_pixel_difference

from recordio.imaging.resize import resize_image

PIXELS = np.random.default_rng(0).integers(0, 256, (42, 60, 3), np.uint8)


@pytest.mark.parametrize("method", ["bilinear", "bilinear_float"])
@pytest.mark.parametrize("size", [(21, 17), (50, 90)], ids=str)
def test_bilinear_methods_match_pillow(method, size):
    expected = PIL.Image.fromarray(PIXELS).resize(size[::-1], PIL.Image.Resampling.BILINEAR)
    actual = resize_image(PIXELS, size, method)
    assert actual.dtype == np.uint8
    assert compute_pixel_difference(actual, np.asarray(expected)).max() <= 1


def test_bilinear_float_spreads_nan_only_to_adjacent_pixels():
    pixels = np.ones((40, 40, 1), np.float32)
    pixels[0, 0] = np.nan
    assert np.isnan(resize_image(pixels, (20, 20), "bilinear_float")).sum() == 1


@pytest.mark.parametrize("method", ["nearest", "pillow_nearest"])
def test_nearest_methods_select_center_pixels(method):
    ids = np.ascontiguousarray(PIXELS[..., 0])
    np.testing.assert_array_equal(resize_image(ids, (14, 20), method), ids[1::3, 1::3], strict=True)


def test_same_size_returns_input():
    assert resize_image(PIXELS, (42, 60), "bilinear") is PIXELS
