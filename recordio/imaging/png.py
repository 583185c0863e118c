"""Decodes non-interlaced 8-bit and 16-bit PNGs, in less than half of Pillow's time."""

import struct
from typing import NamedTuple

import deflate
import numpy as np
from zlib_ng import zlib_ng

from recordio.imaging.geometry import LocationTable
from recordio.kernels.images import crop_geometry, image_headers
from recordio.kernels.images.png_filters import concatenate_idat_chunks, unfilter_scanlines
from recordio.types import Array, Bytes, Ints

# The color types of the IHDR chunk.
GRAYSCALE = 0
RGB = 2
PALETTE = 3
GRAYSCALE_ALPHA = 4
RGB_ALPHA = 6

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_HEADER = struct.Struct(">x3s12xIIBB")  # "PNG", width, height, bit depth, color type
_COLOR_TYPE_BY_CHANNELS = {1: GRAYSCALE, 2: GRAYSCALE_ALPHA, 3: RGB, 4: RGB_ALPHA}
_CHANNELS_BY_COLOR_TYPE = {value: key for key, value in _COLOR_TYPE_BY_CHANNELS.items()}
_MAX_DEFLATE_RATIO = 1032
COMPRESSION_LEVEL = 3


class PngHeader(NamedTuple):
    """The fields of a PNG's IHDR chunk. They are not validated."""

    height: int
    width: int
    bit_depth: int
    color_type: int

    @property
    def channels(self) -> int:
        """The number of channels. A palette has RGB colors."""
        return _CHANNELS_BY_COLOR_TYPE.get(self.color_type, 3)


def read_png_header(data: Bytes | bytes) -> PngHeader | None:
    """Return the header, or None if `data` does not start like a PNG."""
    if len(data) < _HEADER.size:
        return None
    magic, width, height, bit_depth, color_type = _HEADER.unpack(bytes(data[: _HEADER.size]))
    return PngHeader(height, width, bit_depth, color_type) if magic == b"PNG" else None


def decode_png_group(
    data: Bytes, offsets: Ints, locations: LocationTable, bytes_per_pixel: int
) -> tuple[Array, list[int]]:
    """Decode the files `data[offsets[i]:offsets[i + 1]]`, whose headers must be valid.

    Return one (pixel_count, bytes_per_pixel) array, and the indices of the corrupt files.
    """
    streams = np.empty(offsets[-1] - offsets[0], np.uint8)
    stream_offsets = np.empty_like(offsets)
    concatenate_idat_chunks(data, offsets, streams, stream_offsets)
    # Each scanline starts with one byte for its filter type.
    scanline_sizes = locations[:, crop_geometry.ROW_STRIDE] * bytes_per_pixel + 1
    expected_sizes = (locations[:, crop_geometry.ROW_COUNT] * scanline_sizes).tolist()
    is_corrupt = np.ones(len(locations), np.uint8)
    # Memory views, a list and a local name keep the loop short, since it holds the GIL.
    streams_view = streams.data
    is_corrupt_view = is_corrupt.data
    stream_bounds = stream_offsets.tolist()
    decompress = deflate.zlib_decompress
    filtered_images = []
    for index, expected_size in enumerate(expected_sizes):
        stream = streams_view[stream_bounds[index] : stream_bounds[index + 1]]
        if expected_size > _MAX_DEFLATE_RATIO * len(stream):
            continue
        try:
            filtered_image = decompress(stream, expected_size)
        except deflate.DeflateError:
            continue
        if len(filtered_image) == expected_size:
            filtered_images.append(filtered_image)
            is_corrupt_view[index] = 0
    _, last_start, last_height, last_width, *_ = locations[-1].tolist()
    pixels = np.empty((last_start + last_height * last_width, bytes_per_pixel), np.uint8)
    scanlines = filtered_images[0] if len(filtered_images) == 1 else b"".join(filtered_images)
    unfilter_scanlines(
        np.frombuffer(scanlines, np.uint8),
        locations,
        bytes_per_pixel,
        pixels.reshape(-1),
        is_corrupt,
    )
    return pixels, is_corrupt.nonzero()[0].tolist()


def decode_png(data: Bytes, as_indices: bool = False) -> Array | None:
    """Return the stored channels as uint8 or uint16, or None if the caller should try Pillow.

    Other formats, other PNG variants and corrupt files return None. So does an 8-bit palette image,
    unless `as_indices` requests its palette indices.
    """
    header = read_png_header(data)
    if header is None or (header.color_type == PALETTE and not as_indices):
        return None
    offsets = np.array([0, len(data)])
    headers = np.zeros((1, image_headers.HEADER_COLUMN_COUNT), np.int64)
    image_headers.read_image_headers(data, offsets, headers)
    height, width, format_code, channels, bytes_per_sample, _ = headers[0].tolist()
    if format_code == image_headers.OTHER_FORMAT:
        return None
    locations = np.array([[0, 0, height, width, height, width, 1]])
    pixels, corrupt_indices = decode_png_group(
        data, offsets, locations, channels * bytes_per_sample
    )
    if corrupt_indices:
        return None
    pixels = pixels.reshape(height, width, -1)
    return pixels if bytes_per_sample == 1 else pixels.view(">u2").astype(np.uint16)


def encode_16bit_png(pixels: Array) -> bytes:
    """Return a 16-bit PNG with 1 to 4 channels. Pillow writes 16 bits only in grayscale."""
    height, width = pixels.shape[:2]
    color_type = _COLOR_TYPE_BY_CHANNELS[pixels[0, 0].size]
    rows = np.ascontiguousarray(pixels, ">u2").reshape(height, -1).view(np.uint8)
    scanlines = np.pad(rows, ((0, 0), (1, 0)))  # filter type 0: none
    chunks = (
        _encode_chunk(b"IHDR", struct.pack(">IIBB3x", width, height, 16, color_type)),
        _encode_chunk(b"IDAT", zlib_ng.compress(scanlines.tobytes(), COMPRESSION_LEVEL)),
        _encode_chunk(b"IEND", b""),
    )
    return b"".join((_SIGNATURE, *chunks))


def _encode_chunk(chunk_type: bytes, content: bytes) -> bytes:
    checksum = zlib_ng.crc32(content, zlib_ng.crc32(chunk_type))
    return struct.pack(f">I4s{len(content)}sI", len(content), chunk_type, content, checksum)
