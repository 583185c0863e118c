"""Reads images that 8-bit grayscale or RGB cannot represent: more bits, or more channels."""

from __future__ import annotations

import io
import math
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from recordio.errors import DataError
from recordio.imaging import codec
from recordio.imaging.errors import build_corrupt_image_error, check_pixel_limit
from recordio.imaging.exif import DEFAULT_ORIENTATION, read_orientation_tag
from recordio.imaging.png import read_png_header
from recordio.types import Array, Bytes

if TYPE_CHECKING:
    from tifffile import TiffFile

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_TIFF_PHOTOMETRIC_CMYK = 5
_TIFF_UNASSOCIATED_ALPHA = 2
_PPM_HEADER = re.compile(rb"P[36](\s+(#.*\n\s*)*\d+){2}\s+(?P<max_value>\d{3,5})\s")
_PGM_PFM_JPEG2000_PREFIXES = (b"P", b"\0", b"\xff\x4f")
_MAX_DECODED_BYTES = 1 << 30


class MultibandImage(NamedTuple):
    """An opened image with a high bit depth or extra channels. Its pixels are not yet decoded."""

    height: int
    width: int
    channels: int
    dtype: str
    format: str
    read_array: Callable[[], Array]  # the format's decoder, which `decode_pixels` wraps
    orientation: int = DEFAULT_ORIENTATION

    def decode_pixels(self) -> Array:
        """Return the (height, width, channels) pixels, without applying `orientation`."""
        try:
            pixels = self.read_array().reshape(self.height, self.width, self.channels)
            return pixels.astype(self.dtype, copy=False)
        except DataError:
            raise
        except Exception as error:  # Decoders raise many exception types.
            raise build_corrupt_image_error(error) from None


def is_tiff(data: Bytes | bytes) -> bool:
    return bytes(data[:4]) in _TIFF_SIGNATURES


def open_multiband_image(data: bytes) -> MultibandImage | None:
    """Return the opened image, or None if 8-bit grayscale or color can represent it."""
    if is_tiff(data):
        import tifffile

        try:
            return _open_tiff(tifffile.TiffFile(io.BytesIO(data)), data)
        except DataError:
            raise
        except Exception as error:
            raise build_corrupt_image_error(error) from None
    if (png_header := read_png_header(data)) and png_header.bit_depth == 16:
        return _open_16bit_png(data, png_header.channels)
    if (ppm_header := _PPM_HEADER.match(data[:512])) and int(ppm_header["max_value"]) > 255:
        message = "is a 16-bit color PPM, which is not supported. Save it as PNG or TIFF."
        raise DataError(message, kind="image")
    if data.startswith(_PGM_PFM_JPEG2000_PREFIXES):
        image = codec.open_image(data)
        if codec.has_high_bit_depth(image):
            dtype = "float32" if image.mode == "F" else "uint16"
            return MultibandImage(
                image.height, image.width, 1, dtype, str(image.format), lambda: np.asarray(image)
            )
    return None


def _open_16bit_png(data: bytes, channels: int) -> MultibandImage:
    def read_array() -> Array:
        return codec.decode_image_with_alpha(np.frombuffer(data, np.uint8), channels, "uint16")

    image = codec.open_image(data)
    orientation = read_orientation_tag(image) if b"eXIf" in data else DEFAULT_ORIENTATION
    return MultibandImage(
        image.height, image.width, channels, "uint16", "PNG", read_array, orientation
    )


def _open_tiff(tiff: TiffFile, data: bytes) -> MultibandImage | None:
    import tifffile

    page = tiff.pages.first
    series = tiff.series[0]
    dtype = np.dtype(page.dtype)
    has_high_bit_depth = page.bitspersample > 8 or dtype.kind in "if"
    # Pages are animation frames, unless their depth or metadata shows that they form one array.
    is_page_stack = (
        len(series.shape) == 3
        and page.samplesperpixel == 1
        and (has_high_bit_depth or series.kind in ("shaped", "imagej", "ome"))
    )
    color_channels = 3 if page.photometric > 1 else 1
    is_gray_with_alpha = page.samplesperpixel == 2 and any(page.extrasamples)
    has_extra_channels = (
        page.samplesperpixel > color_channels
        and page.photometric != _TIFF_PHOTOMETRIC_CMYK
        and not is_gray_with_alpha
    )
    if not (has_high_bit_depth or is_page_stack or has_extra_channels):
        return None
    source = series if is_page_stack else page
    shape = source.shape
    is_planar = source.axes[0] == "S" or (is_page_stack and shape[0] < shape[2])
    height, width, channels = (*shape[1:], shape[0]) if is_planar else (*shape, 1)[:3]
    check_pixel_limit(width, height)
    if math.prod(shape) * dtype.itemsize > _MAX_DECODED_BYTES:
        raise DataError("exceeds the limit of 1 GiB of pixel data.", kind="image")
    orientation = read_orientation_tag(page)

    def read_array() -> Array:
        if page.compression in tifffile.TIFF.DECOMPRESSORS:
            pixels: Array = source.asarray()
            return np.moveaxis(pixels, 0, 2) if is_planar else pixels
        # Pillow has the codecs that tifffile lacks, but preserves the values only in these cases.
        if channels == 1:
            is_lossless = dtype.itemsize < 8
        else:
            has_only_alpha = page.extrasamples == (_TIFF_UNASSOCIATED_ALPHA,)
            is_lossless = has_only_alpha and not has_high_bit_depth
        if not is_lossless or orientation != DEFAULT_ORIENTATION:
            raise DataError(
                "uses a compression method that requires imagecodecs. Install it with: "
                "pip install 'recordio-tfrecord[tiff]'",
                kind="image",
            )
        return np.asarray(codec.open_image(data))

    return MultibandImage(height, width, channels, dtype.name, "TIFF", read_array, orientation)
