"""Kernels for PNG decoding: extracting the compressed data, and reversing scanline filters."""

from __future__ import annotations

from recordio.kernels.compiler.intrinsics import copy_bytes, load_u8, load_u32, store_u8
from recordio.kernels.compiler.jit import inline_function, kernel
from recordio.kernels.images.crop_geometry import FIRST_PIXEL, ROW_COUNT, ROW_STRIDE, LocationTable
from recordio.kernels.images.image_headers import (
    IDAT,
    PNG_CHUNK_OVERHEAD,
    PNG_SIGNATURE_SIZE,
    load_u32_big_endian,
)
from recordio.types import Buffer, Bytes, Ints, ReadOnlyInts

# The filter types, one of which is the first byte of each scanline.
_NONE, _SUB, _UP, _AVERAGE, _PAETH = range(5)


@kernel
def concatenate_idat_chunks(
    data: Bytes, offsets: ReadOnlyInts, output: Buffer, bounds: Ints
) -> None:
    """Copy the zlib stream of each file `i` of `data` to `output[bounds[i] : bounds[i + 1]]`."""
    output_size = bounds[0] = 0
    for i in range(len(offsets) - 1):
        offset, file_end = offsets[i] + PNG_SIGNATURE_SIZE, offsets[i + 1]
        while offset + PNG_CHUNK_OVERHEAD <= file_end:
            size = load_u32_big_endian(data, offset)
            if (
                load_u32(data, offset + 4) == IDAT
                and offset + PNG_CHUNK_OVERHEAD + size <= file_end
            ):
                copy_bytes(output, output_size, data, offset + 8, size)
                output_size += size
            offset += PNG_CHUNK_OVERHEAD + size
        bounds[i + 1] = output_size


@kernel
def unfilter_scanlines(
    scanlines: Bytes, locations: LocationTable, pixel_size: int, output: Buffer, is_invalid: Buffer
) -> None:
    """Decode the concatenated `scanlines` of several images into their locations in `output`.

    An image that is already marked in `is_invalid` has no scanlines. An image with an unknown
    filter type becomes marked. `pixel_size` is in bytes.
    """
    source = 1  # the offset of a scanline's pixels, which follow its filter type
    for image in range(len(locations)):
        row_size = locations[image, ROW_STRIDE] * pixel_size
        target = locations[image, FIRST_PIXEL] * pixel_size
        for y in range(0 if is_invalid[image] else locations[image, ROW_COUNT]):
            if load_u8(scanlines, source - 1) > _PAETH:
                store_u8(is_invalid, image, 1)
            else:
                prior_row = target - row_size if y else -1
                _unfilter_scanline(
                    scanlines, source, row_size, pixel_size, output, target, prior_row
                )
            source += row_size + 1
            target += row_size


@inline_function
def _unfilter_scanline(
    scanlines: Bytes, source: int, row_size: int, pixel_size: int, output: Buffer, target: int,
    prior_row: int,
) -> None:  # fmt: skip
    """Decode one scanline, by adding to each byte a prediction from its left and upper neighbors.

    `source` is an offset in `scanlines`. `target` and `prior_row` are offsets in `output`, and
    `prior_row` is -1 for the first row of an image.
    """
    filter_type = load_u8(scanlines, source - 1)
    up_mask = -1 if filter_type >= _UP and prior_row >= 0 else 0
    if prior_row < 0:  # the prior row counts as zeros, which makes Paeth equivalent to Sub
        filter_type = _SUB if filter_type == _PAETH else filter_type
        prior_row = target
    if not up_mask and filter_type & 1 == 0:  # None, or Up in the first row
        copy_bytes(output, target, scanlines, source, row_size)
        return
    if filter_type == _UP:
        for i in range(row_size):
            residual = load_u8(scanlines, source + i)
            store_u8(output, target + i, residual + load_u8(output, prior_row + i))
        return
    for i in range(pixel_size):  # the first pixel has no left neighbor
        up = load_u8(output, prior_row + i) & up_mask
        residual = load_u8(scanlines, source + i)
        store_u8(output, target + i, residual + (up >> (filter_type & 1)))  # Average halves it
    if filter_type == _PAETH:
        for i in range(pixel_size, row_size):
            left = load_u8(output, target + i - pixel_size)
            up = load_u8(output, prior_row + i)
            upper_left = load_u8(output, prior_row + i - pixel_size)
            # The Paeth predictor as two branchless selections. `>> 63` makes a mask from a sign.
            threshold = 3 * upper_left - left - up
            low, high = min(left, up), max(left, up)
            prediction = upper_left ^ ((upper_left ^ low) & ((high - threshold - 1) >> 63))
            prediction ^= (prediction ^ high) & ((threshold - low - 1) >> 63)
            store_u8(output, target + i, load_u8(scanlines, source + i) + prediction)
    else:  # Sub, or Average, which halves the sum
        for i in range(pixel_size, row_size):
            left = load_u8(output, target + i - pixel_size)
            total = left + (load_u8(output, prior_row + i) & up_mask)
            residual = load_u8(scanlines, source + i)
            store_u8(output, target + i, residual + (total >> (filter_type >> 1)))
