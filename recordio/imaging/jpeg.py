"""Decodes 8-bit grayscale and color JPEGs with libjpeg-turbo, through simplejpeg."""

import math
from typing import NamedTuple

import numpy as np

from recordio.errors import DataError
from recordio.imaging.errors import (
    UnsupportedJpegError,
    build_corrupt_image_error,
    check_pixel_limit,
)
from recordio.imaging.geometry import DECODED_SIZE_COLUMNS, LocationTable
from recordio.kernels.images import crop_geometry, image_headers
from recordio.types import Array, Bytes, Ints

_UNREAD_SCAN_DATA_MESSAGE = "extraneous bytes before marker 0xd9"
_CORRUPTION_MESSAGES = ("premature end", "bad huffman", "bad arithmetic", "instead of rst")


class JpegHeader(NamedTuple):
    """The header of an 8-bit grayscale or color JPEG."""

    height: int
    width: int
    channels: int
    has_metadata: bool  # EXIF or XMP, which may contain an orientation


def read_jpeg_header(data: Bytes) -> JpegHeader | None:
    """Return the header, or None if `data` is not a JPEG that this module decodes."""
    height, width, channels, _, has_metadata = image_headers.read_jpeg_header(data)
    check_pixel_limit(width, height)
    return JpegHeader(height, width, channels, has_metadata) if height else None


def decode_jpeg_group(
    data: Bytes,
    offsets: Ints,
    locations: LocationTable,
    channels: int,
    is_height_reduced: Bytes | None = None,
) -> tuple[Array, dict[int, DataError]]:
    """Decode the files `data[offsets[i]:offsets[i + 1]]` into one (pixel_count, channels) array.

    Return that array, and the error of each rejected file by index. `is_height_reduced` marks the
    files whose header states fewer rows than they contain, to make the decoder stop early.

    The GIL is held between decoder calls, so all possible work is done before the loop.
    """
    from simplejpeg import decode_jpeg as decode_into

    _, last_start, last_height, last_width, *_ = locations[-1].tolist()
    pixels = np.empty((last_start + last_height * last_width, channels), np.uint8)
    file_offsets = offsets.tolist()
    output_starts = (locations[:, crop_geometry.FIRST_PIXEL] * channels).tolist()
    output_slices = map(slice, output_starts, [*output_starts[1:], None])
    files = map(data.data.__getitem__, map(slice, file_offsets, file_offsets[1:]))
    outputs = map(pixels.reshape(-1).__getitem__, output_slices)
    # The decoder uses the smallest scale that reaches the minimum size. Zeros select full scale.
    is_downscaled = locations[:, crop_geometry.DOWNSCALE_FACTOR, None] > 1
    min_sizes = (locations[:, DECODED_SIZE_COLUMNS] * is_downscaled).tolist()
    color_space = "RGB" if channels == 3 else "GRAY"
    messages = {}
    decoder_inputs = zip(files, outputs, min_sizes, strict=True)
    for index, (file, output, (min_height, min_width)) in enumerate(decoder_inputs):
        try:
            # False disables `fastdct` and `fastupsample`, and 1 is `min_factor`.
            decode_into(file, color_space, False, False, min_height, min_width, 1, output)
        except ValueError as error:
            messages[index] = str(error)
    return pixels, _translate_decoder_messages(messages, is_height_reduced)


def _translate_decoder_messages(
    messages: dict[int, str], is_height_reduced: Bytes | None
) -> dict[int, DataError]:
    """Convert libjpeg-turbo's messages, by file index, to exceptions of the appropriate types.

    simplejpeg raises `ValueError` for every warning and error, so only the text distinguishes them.
    No other function may depend on that text. A file with a reduced height always has unread scan
    data, so that warning is dropped.
    """
    errors = {}
    for index, message in messages.items():
        if is_height_reduced is not None and is_height_reduced[index]:
            if message.endswith(_UNREAD_SCAN_DATA_MESSAGE):
                continue
        if any(text in message.lower() for text in _CORRUPTION_MESSAGES):
            errors[index] = build_corrupt_image_error(message)
        else:
            errors[index] = UnsupportedJpegError(message, kind="image")
    return errors


def decode_jpeg(
    data: Bytes, header: JpegHeader, channels: int, downscale_factor: int = 1
) -> Array | None:
    """Return the (height, width, channels) pixels, or None if the caller should try Pillow."""
    size = math.ceil(header.height / downscale_factor), math.ceil(header.width / downscale_factor)
    locations = np.array([[0, 0, *size, header.height, header.width, downscale_factor]])
    pixels, errors = decode_jpeg_group(data, np.array([0, len(data)]), locations, channels)
    if not errors:
        return pixels.reshape(*size, channels)
    if isinstance(errors[0], UnsupportedJpegError):
        return None
    raise errors.pop(0)  # Removed from the dict, to avoid a reference cycle with this frame.
