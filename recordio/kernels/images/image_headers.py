"""Kernels that parse JPEG and PNG headers, and plan the decoding of a batch of images.

In a batch, file `i` is `data[offsets[i] : offsets[i + 1]]`.
"""

from __future__ import annotations

from typing import TypeAlias

import numpy as np
from zlib_ng import zlib_ng

from recordio.kernels.compiler.intrinsics import copy_bytes, load_i64, load_u8, load_u32
from recordio.kernels.compiler.jit import inline_function, kernel
from recordio.kernels.images.crop_geometry import (
    ARRAY_INDEX,
    CROP_BOTTOM,
    CROP_LEFT,
    CROP_RIGHT,
    CROP_TOP,
    DOWNSCALE_FACTOR,
    FIRST_PIXEL,
    FULL_HEIGHT,
    FULL_WIDTH,
    IMAGE_HEIGHT,
    IMAGE_WIDTH,
    ROW_COUNT,
    ROW_STRIDE,
    SCALED_HEIGHT,
    SCALED_WIDTH,
    CropTable,
    LocationTable,
)
from recordio.types import Buffer, Bytes, Ints, IntTable, ReadOnlyInts

MAX_PIXELS = 150_000_000

# One row for each file. A row of OTHER_FORMAT is all zeros, until the caller sets its size.
HeaderTable: TypeAlias = IntTable
HEIGHT, WIDTH = 0, 1
FORMAT = 2
CHANNEL_COUNT = 3
BYTES_PER_SAMPLE = 4
HEIGHT_FIELD_OFFSET = 5  # in a JPEG file that can be decoded partially, or else 0
HEADER_COLUMN_COUNT = 6

# The values of FORMAT.
OTHER_FORMAT = 0
JPEG = 1  # 8-bit, with one or three channels
PNG = 2  # 8-bit or 16-bit; interlaced files are OTHER_FORMAT
COLOR_KEY_PNG = 3  # with a tRNS chunk, which makes one color transparent
PALETTE_PNG = 4

# One row for each file, with what the decoder must produce for all of the file's crops.
RequirementTable: TypeAlias = IntTable
MIN_ROW_COUNT = 0
MAX_DOWNSCALE_FACTOR = 1

# JPEG markers, without their first byte of 0xFF.
_SOF0 = 0xC0  # start of a baseline frame
_SOF2 = 0xC2  # start of a progressive frame
_DHT = 0xC4  # Huffman tables
_SOS = 0xDA  # start of a scan
_DQT = 0xDB  # quantization tables
_DRI = 0xDD  # restart interval
_APP1 = 0xE1  # EXIF or XMP
_APP14 = 0xEE  # Adobe's color transform
_JPEG_START, _JPEG_END = 0xFFD8, 0xFFD9
_RED_COMPONENT_ID = ord("R")  # the first component of a JPEG that is stored as RGB
_NO_SUBSAMPLING = 0x11

# The PNG signature and chunk types, as little-endian integers.
_PNG_SIGNATURE, _IHDR, _IEND, _TRNS, IDAT = (
    int.from_bytes(name, "little")
    for name in (b"\x89PNG\r\n\x1a\n", b"IHDR", b"IEND", b"tRNS", b"IDAT")
)
_IHDR_LENGTH_AND_TYPE = _IHDR << 32 | 13 << 24
PNG_SIGNATURE_SIZE = 8
PNG_CHUNK_OVERHEAD = 12  # the length and the type before the content, and the CRC after it
_CRC_MASK = 0xFFFFFFFF
_CRC32_TABLE = np.array(
    [zlib_ng.crc32(bytes([byte]), _CRC_MASK) ^ _CRC_MASK for byte in range(256)]
)


@kernel
def read_image_headers(data: Bytes, offsets: ReadOnlyInts, headers: HeaderTable) -> int:
    """Fill `headers`, which must be all zeros. Return the number of files of OTHER_FORMAT."""
    other_count = 0
    for row in range(len(headers)):
        file_data = data[offsets[row] : offsets[row + 1]]
        header = headers[row]
        height, width, channel_count, height_field_offset, _ = read_jpeg_header(file_data)
        if 0 < height * width <= MAX_PIXELS:
            header[HEIGHT], header[WIDTH] = height, width
            header[FORMAT] = JPEG
            header[CHANNEL_COUNT] = channel_count
            header[BYTES_PER_SAMPLE] = 1
            header[HEIGHT_FIELD_OFFSET] = height_field_offset
        else:
            _read_png_header(file_data, header)
        other_count += header[FORMAT] == OTHER_FORMAT
    return other_count


@inline_function
def _load_u16_big_endian(data: Bytes, offset: int) -> int:
    return load_u8(data, offset) << 8 | load_u8(data, offset + 1)


@inline_function
def load_u32_big_endian(data: Bytes, offset: int) -> int:
    return _load_u16_big_endian(data, offset) << 16 | _load_u16_big_endian(data, offset + 2)


@inline_function
def read_jpeg_header(data: Bytes) -> tuple[int, int, int, int, bool]:
    """Return the height, width, channel count, HEIGHT_FIELD_OFFSET, and presence of EXIF or XMP.

    All are zero unless `data` is an 8-bit JPEG with one or three channels.
    """
    offset = 2
    height_offset = 0
    has_metadata = False
    if len(data) < 4 or _load_u16_big_endian(data, 0) != _JPEG_START:
        return 0, 0, 0, 0, False
    # Partial decoding needs a complete, non-progressive file with one scan and no restart markers.
    is_sequential = _load_u16_big_endian(data, len(data) - 2) == _JPEG_END
    while offset + 10 < len(data) and load_u8(data, offset) == 0xFF:
        marker = load_u8(data, offset + 1)
        has_metadata |= marker == _APP1
        if _SOF0 <= marker <= _SOF2 and not height_offset:
            height_offset = offset + 5
            is_sequential = is_sequential and marker != _SOF2
        elif marker == _DRI:
            is_sequential = False
        elif marker == _SOS and height_offset:
            height = _load_u16_big_endian(data, height_offset)
            width = _load_u16_big_endian(data, height_offset + 2)
            channel_count = load_u8(data, height_offset + 4)
            bit_depth = load_u8(data, height_offset - 1)
            has_one_or_three_channels = channel_count | 2 == 3
            if bit_depth != 8 or not has_one_or_three_channels or not height * width:
                break
            can_stop_early = is_sequential and load_u8(data, offset + 4) == channel_count
            return (
                height,
                width,
                channel_count,
                height_offset if can_stop_early else 0,
                has_metadata,
            )
        offset += 2 + _load_u16_big_endian(data, offset + 2)
    return 0, 0, 0, 0, False


@kernel
def detect_standard_subsampling(data: Bytes) -> int:
    """Return the chroma subsampling of a standard JPEG, or 0 for any other file.

    0x21 means 2 horizontally and 1 vertically. A standard JPEG is grayscale or YCbCr, is at least
    16 x 16 pixels, has an end marker, and has its own Huffman and 8-bit quantization tables. It is
    progressive or has a single scan.
    """
    height, width, channel_count, _, _ = read_jpeg_header(data)
    has_valid_size = min(height, width) >= 16 and height * width <= MAX_PIXELS
    if not has_valid_size or _load_u16_big_endian(data, len(data) - 2) != _JPEG_END:
        return 0
    offset = 2
    subsampling = 0
    is_progressive = has_huffman_tables = False
    while load_u8(data, offset + 1) != _SOS:  # `read_jpeg_header` has checked the segment bounds
        marker = load_u8(data, offset + 1)
        end = offset + 2 + _load_u16_big_endian(data, offset + 2)
        has_huffman_tables |= marker == _DHT
        if marker == _DQT:
            for table_offset in range(offset + 4, end, 65):
                if load_u8(data, table_offset) >> 4:  # a 16-bit table
                    return 0
        elif marker == _APP14 and channel_count == 3:
            if end < offset + 16 or load_u8(data, offset + 15) != 1:  # not YCbCr
                return 0
        elif (marker == _SOF0 or marker == _SOF2) and end == offset + 10 + 3 * channel_count:
            is_progressive = marker == _SOF2
            subsampling = load_u8(data, offset + 11)
            if channel_count == 1:
                subsampling = _NO_SUBSAMPLING
            elif load_u8(data, offset + 10) == _RED_COMPONENT_ID:
                return 0
            elif (
                load_u8(data, offset + 14) != _NO_SUBSAMPLING
                or load_u8(data, offset + 17) != _NO_SUBSAMPLING
            ):
                return 0  # Cb or Cr has its own sampling factors
        offset = end
    if not (has_huffman_tables and (is_progressive or load_u8(data, offset + 4) == channel_count)):
        return 0
    return subsampling if 1 <= subsampling >> 4 <= 2 and 1 <= subsampling & 15 <= 2 else 0


@inline_function
def _validate_png_chunks(data: Bytes) -> int:
    """Return PNG or COLOR_KEY_PNG, or OTHER_FORMAT if a chunk is truncated or has a wrong CRC.

    The CRCs of IDAT chunks are skipped, because their zlib stream has its own checksum.
    """
    offset = PNG_SIGNATURE_SIZE
    image_format = PNG
    while offset + PNG_CHUNK_OVERHEAD <= len(data):
        chunk_type = load_u32(data, offset + 4)
        content_end = offset + 8 + load_u32_big_endian(data, offset)
        if content_end + 4 > len(data):
            break
        image_format = COLOR_KEY_PNG if chunk_type == _TRNS else image_format
        if chunk_type != IDAT:
            crc = _CRC_MASK
            for i in range(offset + 4, content_end):
                crc = _CRC32_TABLE[(crc & 255) ^ load_u8(data, i)] ^ (crc >> 8)
            if crc ^ _CRC_MASK != load_u32_big_endian(data, content_end):
                break
        if chunk_type == _IEND:
            return image_format
        offset = content_end + 4
    return OTHER_FORMAT


@inline_function
def _read_png_header(data: Bytes, header: Ints) -> None:
    """Fill `header`, a row of a HeaderTable, if `data` is a valid PNG of a supported type."""
    if len(data) < 33 or load_i64(data, 0) != _PNG_SIGNATURE:
        return
    if load_i64(data, PNG_SIGNATURE_SIZE) != _IHDR_LENGTH_AND_TYPE:
        return
    width, height = load_u32_big_endian(data, 16), load_u32_big_endian(data, 20)
    bit_depth = load_u8(data, 24)
    color_type = load_u8(data, 25)  # bit flags: 1 for a palette, 2 for color, 4 for alpha
    methods = load_u32(data, 25) >> 8  # compression, filtering and interlacing; each must be 0
    is_palette = color_type == 3 and bit_depth == 8
    is_direct_color = color_type & ~6 == 0 and (bit_depth == 8 or bit_depth == 16)
    has_valid_size = width > 0 and 0 < height <= MAX_PIXELS // width
    image_format = _validate_png_chunks(data)
    if (is_palette or is_direct_color) and has_valid_size and not methods:
        if image_format != OTHER_FORMAT:
            header[HEIGHT], header[WIDTH] = height, width
            header[BYTES_PER_SAMPLE] = bit_depth >> 3
            header[FORMAT] = PALETTE_PNG if is_palette else image_format
            header[CHANNEL_COUNT] = 1 if is_palette else 1 + (color_type & 2) + (color_type >> 2)


@kernel
def update_decode_requirements(
    headers: HeaderTable, crops: CropTable, min_oversampling: float, requirements: RequirementTable
) -> None:
    """Tighten each row of `requirements`, so that the decoded image also suffices for its crop.

    The decoder may downscale an image while the crop box stays at least `min_oversampling` times
    its size in the output. A value of 0 disables downscaling.
    """
    for row in range(len(headers)):
        crop = crops[row]
        height, width = headers[row, HEIGHT], headers[row, WIDTH]
        bottom = crop[CROP_BOTTOM]
        downscale_factor = 1
        if crop[IMAGE_HEIGHT] != height or crop[IMAGE_WIDTH] != width:
            bottom = height  # the crop was computed for a reference image of another size
        elif min_oversampling and min(width, bottom) >= 64:
            scale_x = (crop[CROP_RIGHT] - crop[CROP_LEFT]) / crop[SCALED_WIDTH]
            scale_y = (bottom - crop[CROP_TOP]) / crop[SCALED_HEIGHT]
            max_factor = min(scale_x, scale_y) / min_oversampling
            while downscale_factor < 8 and max_factor >= 2 * downscale_factor:
                downscale_factor *= 2
        row_count = max(requirements[row, MIN_ROW_COUNT], bottom)
        downscale_factor = min(requirements[row, MAX_DOWNSCALE_FACTOR], downscale_factor)
        requirements[row, MIN_ROW_COUNT] = row_count
        requirements[row, MAX_DOWNSCALE_FACTOR] = downscale_factor


@kernel
def plan_decode_groups(
    headers: HeaderTable, requirements: RequirementTable, max_small_area: int, max_group_area: int,
    locations: LocationTable, group_bounds: Ints,
) -> int:  # fmt: skip
    """Group consecutive files of the same pixel format, and return the number of groups.

    Group `i` is the files from `group_bounds[i]` up to `group_bounds[i + 1]`, and is decoded into
    one array, as `locations` describes. An image is decoded completely if `requirements` is empty,
    or if it has at most `max_small_area` pixels.
    """
    group_count = group_area = 0
    for row in range(len(headers)):
        header, location = headers[row], locations[row]
        row_count = header[HEIGHT]
        factor = 1
        if (
            len(requirements)
            and header[FORMAT] == JPEG
            and row_count * header[WIDTH] > max_small_area
        ):
            factor = requirements[row, MAX_DOWNSCALE_FACTOR]
            if header[HEIGHT_FIELD_OFFSET]:  # chroma upsampling also reads the next two rows
                row_count = min(row_count, requirements[row, MIN_ROW_COUNT] + 2 * factor)
        location[FULL_HEIGHT], location[FULL_WIDTH] = header[HEIGHT], header[WIDTH]
        # These divisions round up.
        location[ROW_COUNT], location[ROW_STRIDE] = (
            -(-row_count // factor),
            -(-header[WIDTH] // factor),
        )

        area = location[ROW_COUNT] * location[ROW_STRIDE]
        previous = headers[max(row - 1, 0)]
        is_compatible = (
            header[FORMAT] == previous[FORMAT]
            and header[BYTES_PER_SAMPLE] == previous[BYTES_PER_SAMPLE]
            and area > 0
        )
        is_compatible &= header[FORMAT] == JPEG or header[CHANNEL_COUNT] == previous[CHANNEL_COUNT]
        if not (row and is_compatible and group_area + area <= max_group_area):
            group_bounds[group_count] = row
            group_count += 1
            group_area = 0
        location[ARRAY_INDEX] = 0
        location[FIRST_PIXEL] = group_area
        location[DOWNSCALE_FACTOR] = factor
        group_area += area
    group_bounds[group_count] = len(headers)
    return group_count


@kernel
def reduce_jpeg_heights(
    data: Bytes, offsets: ReadOnlyInts, headers: HeaderTable, locations: LocationTable,
    output: Buffer, is_reduced: Buffer,
) -> None:  # fmt: skip
    """Copy the files to `output`, and reduce the height in each header to the required row count.

    The decoder then skips the remaining rows, and reports them as extraneous bytes. `is_reduced[i]`
    is set to whether the height of file `i` was changed.
    """
    copy_bytes(output, 0, data, offsets[0], offsets[len(locations)] - offsets[0])
    for row in range(len(locations)):
        height = locations[row, ROW_COUNT] * locations[row, DOWNSCALE_FACTOR]
        is_reduced[row] = height < headers[row, HEIGHT]
        if is_reduced[row]:
            offset = offsets[row] - offsets[0] + headers[row, HEIGHT_FIELD_OFFSET]
            output[offset], output[offset + 1] = height >> 8, height & 255
