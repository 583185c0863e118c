"""Encodes varints and length-delimited fields in protobuf's wire format."""

from __future__ import annotations

import functools

from recordio.kernels.compiler.intrinsics import (
    count_leading_zeros,
    load_item,
    shift_right,
    store_i64,
    store_u8,
)
from recordio.kernels.compiler.jit import inline_function, tiered_kernel
from recordio.types import Buffer, Ints, ReadOnlyInts

# A feature's kind is the field number of the list that is set in the `kind` oneof of `Feature`.
NO_KIND, BYTES, FLOAT, INT64 = range(4)
KIND_NAMES = ("no kind", "bytes", "float32", "int64")  # these are values in reports

# The tags of length-delimited fields: `field_number << 3 | LENGTH_DELIMITED`.
LENGTH_DELIMITED = 2
FIELD_1_TAG = 0x0A
FIELD_2_TAG = 0x12

MAX_VARINT_SIZE = 10
# The high bit of each byte of an int64. In a varint, it means that another byte follows.
CONTINUATION_BITS = 0x8080808080808080 - 2**64


@inline_function
def get_varint_size(value: int) -> int:
    return (70 - count_leading_zeros(value | 1)) * 37 >> 8  # the bit length / 7, rounded up


@inline_function
def write_varint(output: Buffer, offset: int, value: int) -> int:
    """Write `value` at `offset`, and return its end. Up to 7 bytes after that are overwritten."""
    size = get_varint_size(value)
    # Spread the low 56 bits into eight bytes of 7 bits each.
    word = value & 0xFFFFFFF | (value & 0xFFFFFFF0000000) << 4
    word = word & 0x3FFF00003FFF | (word & 0xFFFC0000FFFC000) << 2
    word = word & 0x7F007F007F007F | (word & 0x3F803F803F803F80) << 1
    if size <= 8:
        store_i64(output, offset, word | 0x80808080808080 >> (64 - 8 * size))
    else:
        store_i64(output, offset, word | CONTINUATION_BITS)
        store_u8(output, offset + 8, shift_right(value, 56))
        store_u8(output, offset + 9, 1)
    return offset + size


@tiered_kernel
def pack_varints(values: ReadOnlyInts, row_offsets: Ints, output: Buffer) -> int:
    """Encode `values` as varints into `output`, and return their total size.

    `row_offsets` is converted in place from indices into `values` to offsets into `output`.
    """
    offset = start = 0
    for row in range(1, len(row_offsets)):
        stop = load_item(row_offsets, row)
        for i in range(start, stop):
            offset = write_varint(output, offset, load_item(values, i))
        row_offsets[row] = offset
        start = stop
    return offset


def encode_varint(value: int) -> bytes:
    """Encode an int64. A negative value takes ten bytes."""
    value &= 2**64 - 1
    output = bytearray()
    while value > 127:
        output.append(value & 127 | 128)
        value >>= 7
    output.append(value)
    return bytes(output)


@functools.lru_cache(maxsize=4096)
def encode_field_header(field_number: int, content_size: int) -> bytes:
    """Return the tag and the length of a length-delimited field."""
    return encode_varint(field_number << 3 | LENGTH_DELIMITED) + encode_varint(content_size)


def encode_field(field_number: int, content: bytes) -> bytes:
    """Return a complete length-delimited field."""
    return encode_field_header(field_number, len(content)) + content
