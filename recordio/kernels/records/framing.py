"""The TFRecord frame format.

A frame has four fields: the payload's length as a uint64, the masked CRC32C of that length, the
payload, and the masked CRC32C of the payload. The first two are the header; the last is the footer.
"""

from __future__ import annotations

import functools
import struct

from fastcrc import crc32

from recordio.kernels.compiler.intrinsics import (
    compute_crc32c,
    load_i64,
    load_u32,
    store_i64,
    store_u32,
)
from recordio.kernels.compiler.jit import inline_function, tiered_kernel
from recordio.types import Buffer, Bytes, Ints

HEADER_SIZE = 12
FOOTER_SIZE = 4
FRAME_OVERHEAD = HEADER_SIZE + FOOTER_SIZE
MAX_RECORD_SIZE = 2**31 - 1  # protobuf's limit

# An index entry is `offset << TAG_BITS | tag`. The tag detects an index that is out of date.
TAG_BITS = 16
TAG_MASK = (1 << TAG_BITS) - 1

_pack_u32 = struct.Struct("<I").pack


@inline_function
def mask_crc(crc: int) -> int:
    """Return `crc` rotated and offset, as TFRecord files store it."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@inline_function
def compute_record_tag(payload_crc: int, record_index: int) -> int:
    """Return the tag of a record's index entry, from the masked CRC in its footer."""
    return (payload_crc ^ record_index) & TAG_MASK


@inline_function
def has_valid_header(data: Bytes, offset: int) -> bool:
    """Return whether the 12 bytes at `offset` are a length and its CRC."""
    return mask_crc(compute_crc32c(data, offset, offset + 8)) == load_u32(data, offset + 8)


@inline_function
def has_valid_payload(data: Bytes, start: int, stop: int) -> bool:
    """Return whether the frame `data[start:stop]` ends with the CRC of its payload."""
    crc = compute_crc32c(data, start + HEADER_SIZE, stop - FOOTER_SIZE)
    return mask_crc(crc) == load_u32(data, stop - FOOTER_SIZE)


@inline_function
def find_frame_end(data: Bytes, offset: int, max_end: int) -> int:
    """Return the end of the frame at `offset`, or -1 if it is corrupt or ends after `max_end`."""
    if max_end - offset < FRAME_OVERHEAD or not has_valid_header(data, offset):
        return -1
    length = load_i64(data, offset)
    if length < 0 or length > max_end - offset - FRAME_OVERHEAD:
        return -1
    end = offset + FRAME_OVERHEAD + length
    return end if has_valid_payload(data, offset, end) else -1


@tiered_kernel
def walk_frames(data: Bytes, offset: int, bounds: Ints) -> int:
    """Return the number of consecutive valid frames from `offset`, at most `len(bounds) - 1`.

    On return, frame `i` is `data[bounds[i] : bounds[i + 1]]`.
    """
    frame_count = 0
    bounds[0] = offset
    while frame_count + 1 < len(bounds):
        offset = find_frame_end(data, offset, len(data))
        if offset < 0:
            break
        frame_count += 1
        bounds[frame_count] = offset
    return frame_count


@tiered_kernel
def find_frame_header(data: Bytes, start: int, stop: int) -> int:
    """Return the first offset in `range(start, stop)` that has a valid header, or -1."""
    offset = start
    stop = min(stop, len(data) - HEADER_SIZE + 1)
    while offset < stop:
        if load_u32(data, offset + 4) == 0:  # the upper half of any allowed length is zero
            if (
                load_u32(data, offset + 8) == 0
                and load_u32(data, offset) == 0
                and offset + 4 < stop
            ):
                # No header is all zeros, so a run of zeros can be skipped in larger steps.
                offset += 4 if load_u32(data, offset + 12) == 0 else 0
            elif has_valid_header(data, offset):
                return offset
        offset += 1
    return -1


@inline_function
def write_header_and_footer(data: Buffer, start: int, stop: int) -> None:
    """Complete the frame `data[start:stop]`, whose payload has already been written."""
    store_i64(data, start, stop - start - FRAME_OVERHEAD)
    store_u32(data, start + 8, mask_crc(compute_crc32c(data, start, start + 8)))
    payload_crc = compute_crc32c(data, start + HEADER_SIZE, stop - FOOTER_SIZE)
    store_u32(data, stop - FOOTER_SIZE, mask_crc(payload_crc))


@functools.lru_cache(maxsize=4096)
def encode_frame_header(payload_size: int) -> bytes:
    length_field = struct.pack("<Q", payload_size)
    return length_field + encode_frame_footer(length_field)


def encode_frame_footer(payload: bytes) -> bytes:
    return _pack_u32(mask_crc(crc32.iscsi(payload)))
