"""The primitive operations of kernels. `lowering` defines the LLVM instructions of each.

Functions with a body also run in the interpreter, for `tiered_kernel`. All integers are int64, and
multi-byte values are little-endian and may be unaligned. Unlike indexing, loads and stores do not
wrap negative indices, so they compile to a single instruction.
"""

import struct

from fastcrc import crc32

from recordio.types import Array, Buffer, Bytes, Floats, Ints

_unpack_u32 = struct.Struct("<I").unpack_from
_unpack_i64 = struct.Struct("<q").unpack_from


def load_item(values: Ints, index: int) -> int:
    """Return `values[index]`. In the interpreter, the result is a Python int."""
    return int(values[index])


def load_u8(data: Bytes, offset: int) -> int:
    return int(data[offset])


def load_u32(data: Bytes, offset: int) -> int:
    return int(_unpack_u32(data.data, offset)[0])


def load_i64(data: Bytes, offset: int) -> int:
    return int(_unpack_i64(data.data, offset)[0])


def store_u8(data: Buffer, offset: int, value: int) -> None:
    data[offset] = value & 255


def store_u32(data: Buffer, offset: int, value: int) -> None: ...


def store_i64(data: Buffer, offset: int, value: int) -> None:
    struct.pack_into("<q", data.data, offset, value)


def load_as_float(values: Array, index: int) -> float:
    """Return an item of a uint8 or float32 array, as float32."""


def store_from_float(values: Array, index: int, value: float) -> None:
    """Store `value` in a float32 array or, rounded and clamped, in a uint8 array."""


def view_bytes(address: int, size: int) -> Buffer:
    """Return a view of `size` bytes at `address`. The caller must keep that memory alive."""


def view_floats(address: int, count: int) -> Floats:
    """Return a view of `count` floats at `address`. The caller must keep that memory alive."""


def copy_bytes(
    target: Buffer, target_offset: int, source: Bytes, source_offset: int, size: int
) -> None:
    """Copy `size` bytes, like memcpy()."""


def shift_right(value: int, bit_count: int) -> int:
    """Return the logical right shift of `value`, which fills with zeros instead of the sign bit."""
    return (value & 2**64 - 1) >> bit_count


def count_leading_zeros(value: int) -> int:
    return 64 - (value & 2**64 - 1).bit_length()


def count_trailing_zeros(value: int) -> int: ...


def count_ones(value: int) -> int: ...


def find_varint_ends(data: Bytes, offset: int) -> int:
    """Return a mask of the 64 bytes at `offset`, with bit `i` set if byte `i` is below 128."""


def compute_crc32c(data: Bytes, start: int, stop: int) -> int:
    return int(crc32.iscsi(data.data[start:stop]))


def update_crc_byte(state: int, byte: int) -> int:
    """Return the CRC32C state after one more byte."""


def update_crc_word(state: int, word: int) -> int:
    """Return the CRC32C state after eight more bytes."""


def store_weighted_sum(
    target: Floats, target_index: int, source: Floats, source_index: int, stride: int,
    weights: Array, weight_index: int, tap_count: int,
) -> None:  # fmt: skip
    """Store the weighted sum of `tap_count` vectors of four floats, which start `stride` apart.

    `tap_count` must be at least 1.
    """


def open_file(paths: Bytes, path_offset: int) -> int:
    """Open a file for reading, and return its descriptor, or -1 on failure.

    `paths` must contain the result of `system.encode_kernel_path` at `path_offset`.
    """


def read_file(
    descriptor: int, target: Buffer, target_offset: int, size: int, file_offset: int
) -> int:
    """Read with pread() or ReadFile(), and return the number of bytes read, or -1 on failure."""


def prefetch_range(descriptor: int, file_offset: int, size: int) -> None:
    """Start an asynchronous read with posix_fadvise(), on systems that have it."""


def close_file(descriptor: int) -> None: ...
