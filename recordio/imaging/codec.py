"""Converts between an image file's bytes and its pixels, for any format, mode and bit depth."""

from __future__ import annotations

import functools
import io
from typing import TYPE_CHECKING

import numpy as np

from recordio.errors import DataError
from recordio.imaging.errors import (
    UnknownImageFormatError,
    build_corrupt_image_error,
    check_pixel_limit,
)
from recordio.imaging.jpeg import JpegHeader, decode_jpeg, read_jpeg_header
from recordio.imaging.png import COMPRESSION_LEVEL, decode_png, read_png_header
from recordio.kernels.images.image_headers import MAX_PIXELS
from recordio.types import Array, Bytes, ImageSize

if TYPE_CHECKING:
    from PIL.Image import Image as PillowImage

# A subset of Pillow's formats, because some of its plugins run external programs.
_ALLOWED_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
_TIFF_BITS_PER_SAMPLE_TAG = 258
_JPEG_START_OF_SCAN = 0xDA
_JPEG_APP1 = 0xE1  # contains EXIF or XMP
_JPEG_COMMENT = 0xFE
_LUMA_WEIGHTS = [[0.299], [0.587], [0.114]]


@functools.cache
def _list_available_formats() -> list[str]:
    from PIL import Image

    Image.init()
    return [name for name in _ALLOWED_FORMATS if name in Image.OPEN]


def open_image(data: Bytes | bytes) -> PillowImage:
    """Return a Pillow image of which only the header has been read."""
    from PIL import Image, UnidentifiedImageError

    try:
        image = Image.open(io.BytesIO(bytes(data)), formats=_list_available_formats())
    except UnidentifiedImageError:
        if not len(data):
            raise DataError("is not an image: it is empty.", kind="image") from None
        message = f"is not an image: it starts with {bytes(data[:12])!r}."
        raise UnknownImageFormatError(message, kind="image") from None
    except Image.DecompressionBombError:
        raise DataError(f"exceeds the limit of {MAX_PIXELS:,} pixels.", kind="image") from None
    except Exception as error:  # Pillow's plugins raise many exception types.
        raise build_corrupt_image_error(error) from None
    check_pixel_limit(*image.size)
    return image


def is_grayscale(image: PillowImage) -> bool:
    return image.mode in ("1", "L", "LA", "I", "F") or image.mode.startswith("I;16")


def has_high_bit_depth(image: PillowImage) -> bool:
    """Return whether Pillow's mode for `image` has more than 8 bits for each sample."""
    return image.mode == "F" or image.mode.startswith("I")


def decode_image(data: Bytes, channels: int) -> Array:
    """Return the uint8 (height, width, channels) pixels. `channels` is 1 or 3."""
    jpeg_header = read_jpeg_header(data)
    pixels = decode_jpeg(data, jpeg_header, channels) if jpeg_header else decode_png(data)
    if pixels is None:
        return load_pillow_pixels(open_image(data), channels)
    if pixels.dtype == np.uint16:
        pixels = scale_to_uint8(pixels)
    if pixels.shape[2] == channels:
        return pixels
    from PIL import Image

    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    return load_pillow_pixels(image, channels)


def load_pillow_pixels(image: PillowImage, channels: int) -> Array:
    """Return the uint8 (height, width, channels) pixels of `image`. `channels` is 1 or 3.

    As in TensorFlow, alpha is dropped and 16-bit values keep their high byte.
    """
    try:
        if has_high_bit_depth(image):
            gray_pixels = scale_to_uint8(np.asarray(image))
            return np.repeat(gray_pixels[..., None], channels, 2)
        if image.mode == "P" and "transparency" in image.info:
            image = image.convert("RGBA")
        mode = "RGB" if channels == 3 else "L"
        pixels = np.asarray(image if image.mode == mode else image.convert(mode))
        return pixels.reshape(image.height, image.width, channels)
    except Exception as error:
        raise build_corrupt_image_error(error) from None


def decode_image_with_alpha(data: Bytes, channels: int | None, dtype: str) -> Array:
    """Return the (height, width, channels) pixels as `dtype`, which is "uint8" or "uint16".

    Alpha is kept if `channels` is 2 or 4. None selects the stored channels.
    """
    if jpeg_header := read_jpeg_header(data):
        color_channels = 1 if (channels or jpeg_header.channels) < 3 else 3
        pixels = decode_image(data, color_channels)
    else:
        pixels = _decode_stored_channels(data, dtype)
    if pixels.dtype != dtype:
        pixels = scale_to_uint8(pixels) if dtype == "uint8" else scale_to_uint16(pixels)
    return convert_channels(pixels, channels or pixels.shape[2])


def _decode_stored_channels(data: Bytes, dtype: str) -> Array:
    """Return all channels as uint8 or uint16. Raise if Pillow drops bits that `dtype` needs."""
    image = open_image(data)
    if png_header := read_png_header(data):
        bit_depth = png_header.bit_depth
        # Only Pillow converts a transparent color to an alpha channel.
        has_color_key = "transparency" in image.info and bit_depth <= 8
        if not has_color_key and (pixels := decode_png(data)) is not None:
            return pixels
    try:
        if has_high_bit_depth(image):
            values = np.asarray(image)[..., None]
            if image.mode == "F" or not 0 <= values.min() <= values.max() <= 65535:
                raise ValueError("its values are not integers from 0 to 65535")
            return values.astype(np.uint16)
        if not png_header:
            bit_depth = np.max(getattr(image, "tag_v2", {}).get(_TIFF_BITS_PER_SAMPLE_TAG, 8))
        if dtype == "uint16" and bit_depth > 8:
            raise ValueError("16-bit color is supported only in non-interlaced PNGs")
        mode = "L" if is_grayscale(image) else "RGB"
        if image.has_transparency_data:
            mode += "A"
        return np.asarray(image.convert(mode)).reshape(image.height, image.width, len(mode))
    except Exception as error:
        raise build_corrupt_image_error(error) from None


def scale_to_uint8(values: Array) -> Array:
    """Scale floats from 0 to 1, or integers from 0 to 65535. Other values raise `ValueError`."""
    is_float = values.dtype.kind == "f"
    max_value = 1 if is_float else 65535
    if not 0 <= values.min() <= values.max() <= max_value:
        raise ValueError(f"its values are outside 0 to {max_value}, so the 8-bit scale is unknown")
    return (values * 255 + 0.5 if is_float else values >> 8).astype(np.uint8)


def scale_to_uint16(values: Array) -> Array:
    """Scale uint8 values so that 255 becomes 65535, as TensorFlow does."""
    return values.astype(np.uint16) * np.uint16(257)


def convert_channels(pixels: Array, channels: int) -> Array:
    """Return `pixels` with 1 (gray), 2 (gray, alpha), 3 (RGB) or 4 (RGBA) channels.

    An added alpha channel is opaque.
    """
    stored_channels = pixels.shape[-1]
    if stored_channels == channels:
        return pixels
    if stored_channels > 4:
        message = f"has {stored_channels} channels. To keep them, pass channels=None."
        raise DataError(message, kind="image")
    is_float = pixels.dtype.kind == "f"
    is_rgb_input = stored_channels >= 3
    is_rgb_output = channels >= 3
    color, alpha = np.split(pixels, [3 if is_rgb_input else 1], -1)
    if is_rgb_input and not is_rgb_output:
        luma = color @ _LUMA_WEIGHTS
        color = (luma if is_float else luma.round()).astype(pixels.dtype)
    planes = [color] * (3 if is_rgb_output and not is_rgb_input else 1)
    if channels in (2, 4):
        opaque_value = 1 if is_float else np.iinfo(pixels.dtype).max
        planes.append(alpha if alpha.size else np.full_like(pixels[..., :1], opaque_value))
    return np.concatenate(planes, -1)


def verify_image(data: Bytes, jpeg_header: JpegHeader | None = None) -> ImageSize:
    """Decode the image to detect corruption, and return its (height, width)."""
    jpeg_header = jpeg_header or read_jpeg_header(data)
    if jpeg_header:
        size = jpeg_header.height, jpeg_header.width
        # The smallest scale is the fastest, and still decodes every coefficient.
        downscale_factor = 8 if min(size) >= 64 else 1
        if decode_jpeg(data, jpeg_header, 1, downscale_factor) is not None:
            return size
    height, width, _ = decode_image(data, 3).shape
    return height, width


def encode_image(pixels: Array, quality: int | None = None) -> bytes:
    """Return a PNG file or, if `quality` is set, a JPEG file."""
    from PIL import Image

    file = io.BytesIO()
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    if quality is None:
        image.save(file, "PNG", compress_level=COMPRESSION_LEVEL)
    else:
        image.save(file, "JPEG", quality=quality, subsampling=0 if quality >= 90 else 2)
    return file.getvalue()


def strip_exif(data: Bytes) -> Bytes:
    """Return a valid JPEG with its EXIF segments marked as comments, so no decoder rotates it.

    `data` is copied only if it has such a segment.
    """
    view = data.data
    result = data
    offset = 2
    while view[offset + 1] != _JPEG_START_OF_SCAN:
        if view[offset + 1] == _JPEG_APP1:
            if result is data:
                result = data.copy()
            result[offset + 1] = _JPEG_COMMENT
        offset += 2 + (view[offset + 2] << 8 | view[offset + 3])
    return result
