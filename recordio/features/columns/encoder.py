"""Encodes columns as framed Examples, with the same bytes as `encode_example` for each row."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from recordio.errors import UsageError
from recordio.features.columns.casting import cast_checked
from recordio.features.columns.containers import BytesColumn, Ragged
from recordio.format.example_decoder import encode_utf8
from recordio.format.example_encoder import (
    EMPTY_LIST_TYPE,
    ValueType,
    build_encoding_error,
    cast_to_int64,
    check_exact_floats,
    check_float_rounding,
    encode_map_entry,
    get_native_kind,
    is_missing,
)
from recordio.format.scanner import FrameBlock
from recordio.format.tensor import encode_tensor_prefix, to_little_endian
from recordio.kernels.compiler.jit import get_array_address
from recordio.kernels.records.example_encoding import assemble_frames
from recordio.kernels.records.framing import FRAME_OVERHEAD
from recordio.kernels.records.protobuf_wire import (
    BYTES,
    FLOAT,
    INT64,
    KIND_NAMES,
    MAX_VARINT_SIZE,
    NO_KIND,
    encode_field,
    pack_varints,
)
from recordio.types import Array, Element, Ints

# Upper bounds on the protobuf tags and lengths that the kernel adds.
_MAX_EXAMPLE_OVERHEAD = 6
_MAX_ENTRY_OVERHEAD = 24
_OUTPUT_PADDING = 8  # The kernels write whole 64-bit words.


class EncodedColumn(NamedTuple):
    """One key's values for a batch of records, in protobuf's wire format.

    Row `i` is `prefix` followed by `data[offsets[i]:offsets[i + 1]]`. If `kind` is NO_KIND, each
    row is a complete map entry.
    """

    kind: int
    data: Array
    offsets: Ints
    value_types: set[ValueType]
    prefix: bytes = b""


def encode_column(key: str, column: Element, default_empty_array: Array) -> EncodedColumn:
    """Encode all rows of `column`.

    An untyped `[]` gets the type of the other rows or, without any, of `default_empty_array`.
    """
    try:
        if isinstance(column, list | tuple) and set(map(type, column)) <= {bytes, str}:
            column = BytesColumn.from_list(column)
        if isinstance(column, BytesColumn):
            return EncodedColumn(BYTES, column.data, column.offsets, {ValueType(BYTES, "bytes")})
        if type(column) in (np.ndarray, np.memmap) and column.dtype.kind in "iubfc":
            return _encode_array(column)
        if isinstance(column, Ragged) and (column.present is None or column.present.all()):
            values = column.values
            if (
                isinstance(values, np.ndarray)
                and values.ndim == 1
                and get_native_kind(values.dtype)
            ):
                extreme_lengths = {int(column.lengths.min()), int(column.lengths.max())}
                shapes: list[tuple[int, ...]] = [(length,) for length in extreme_lengths]
                return _encode_numeric_lists(values, column.offsets, shapes)
    except (UsageError, OverflowError) as error:
        raise build_encoding_error(key, error) from None
    return _encode_rows(key, column, default_empty_array)


def _encode_rows(key: str, column: Element, default_empty_array: Array) -> EncodedColumn:
    """Encode each row separately, which supports every type of value."""
    encoded_rows = [encode_map_entry(key, row) for row in column]
    value_types = {value_type for _, value_type in encoded_rows}
    if EMPTY_LIST_TYPE in value_types:
        known_types = [value_type for value_type in value_types if value_type.dtype]
        empty_array = create_empty_array(known_types[0]) if known_types else default_empty_array
        empty_row = encode_map_entry(key, empty_array)
        encoded_rows = [
            empty_row if value_type is EMPTY_LIST_TYPE else (entry, value_type)
            for entry, value_type in encoded_rows
        ]
        value_types = {value_type for _, value_type in encoded_rows}
    entries = BytesColumn.from_list([entry for entry, _ in encoded_rows])
    return EncodedColumn(NO_KIND, entries.data, entries.offsets, value_types)


def _encode_array(array: Array) -> EncodedColumn:
    """Encode each row as a numeric list if one can represent it, and otherwise as a tensor."""
    row_shape = array.shape[1:]
    value_offsets = np.arange(len(array) + 1) * math.prod(row_shape)
    if len(row_shape) <= 1 and get_native_kind(array.dtype):
        return _encode_numeric_lists(array.reshape(-1), value_offsets, [row_shape])
    data = to_little_endian(array).reshape(-1).view(np.uint8)
    value_type = ValueType(BYTES, array.dtype.name, row_shape, is_tensor=True)
    prefix = encode_tensor_prefix(array.dtype, row_shape)
    return EncodedColumn(BYTES, data, value_offsets * array.itemsize, {value_type}, prefix)


def _encode_numeric_lists(
    values: Array, offsets: Ints, row_shapes: list[tuple[int, ...]]
) -> EncodedColumn:
    kind = get_native_kind(values.dtype)
    value_types = {ValueType(kind, values.dtype.name, shape) for shape in row_shapes}
    if offsets[0] != 0 or offsets[-1] > len(values) or (offsets[1:] < offsets[:-1]).any():
        raise UsageError("its offsets must start at 0, never decrease, and not exceed len(values).")
    if kind == FLOAT:
        float_bytes = to_little_endian(values).view(np.uint8)
        return EncodedColumn(FLOAT, float_bytes, offsets * np.int64(4), value_types)
    data = np.empty(MAX_VARINT_SIZE * len(values) + _OUTPUT_PADDING, np.uint8)
    offsets = offsets.astype(np.int64)  # a copy, which the kernel converts to byte offsets
    pack_varints(cast_to_int64(values), offsets, data)
    return EncodedColumn(INT64, data, offsets, value_types)


def create_empty_array(value_type: ValueType) -> Array:
    """Return an empty array that is stored with the same kind as `value_type`."""
    return np.empty(0, object if value_type.kind == BYTES else value_type.dtype)


def unify_row_types(key: str, column: Element) -> Element:
    """Return `column` with all rows converted to one stored kind, or raise `UsageError`.

    Call this before slicing the column, so that all slices are stored with the same kind.
    """
    if type(column) is np.ndarray and column.dtype == object and column.ndim == 1:
        column = column.tolist()
    if not isinstance(column, list | tuple):
        return column
    row_types = set(map(type, column))
    try:
        if row_types == {int}:
            return np.fromiter(column, np.int64, len(column))
        if row_types and row_types <= {int, float}:
            check_exact_floats([value for value in column if type(value) is int])
            return _round_to_float32(column)
        return column if row_types <= {bytes, str} else _promote_integer_rows(column)
    except (UsageError, OverflowError) as error:
        raise build_encoding_error(key, error) from None


def _round_to_float32(values: Sequence[float]) -> Array:
    exact_values = np.array(values, np.float64)
    try:
        rounded_values = cast_checked(exact_values, "float32")
    except UsageError:
        raise OverflowError from None
    with np.errstate(invalid="ignore"):  # The difference of two infinities is NaN.
        check_float_rounding(exact_values[np.abs(rounded_values - exact_values) >= 0.5].tolist())
    return rounded_values


def _promote_integer_rows(rows: Sequence[Element]) -> Sequence[Element]:
    """Convert integer rows to float32 if other rows are floats. Any other mix of kinds raises."""
    kinds = [_get_row_kind(row) for row in rows]
    distinct_kinds = set(kinds) - {NO_KIND}
    if len(distinct_kinds) < 2:
        return rows
    if distinct_kinds != {INT64, FLOAT}:
        kind_names = " and ".join(sorted(KIND_NAMES[kind] for kind in distinct_kinds))
        raise UsageError(
            f"its rows would be stored as different kinds: {kind_names}. Convert them to one type, "
            "or pass features= to the writer."
        )

    def to_float32(row: Element) -> Array:
        check_exact_floats(row)
        return np.array(row, np.float32)

    return [
        to_float32(row) if kind == INT64 else row for row, kind in zip(rows, kinds, strict=True)
    ]


def _get_row_kind(row: object) -> int:
    """Return the kind that `encode_map_entry` would store, without encoding common types."""
    if isinstance(row, np.ndarray | np.generic) and not is_missing(row):
        return (get_native_kind(row.dtype) or BYTES) if row.ndim <= 1 else BYTES
    item_types = set(map(type, row)) if type(row) is list else {type(row)}
    if item_types and item_types <= {int, bool, float}:
        return FLOAT if float in item_types else INT64
    if item_types and item_types <= {bytes, str}:
        return BYTES
    try:
        _, value_type = encode_map_entry("", row)
    except UsageError:  # reported when the row is encoded
        return NO_KIND
    return value_type.kind if value_type.dtype else NO_KIND


def assemble_block(columns: Mapping[str, EncodedColumn], row_order: Ints) -> FrameBlock:
    """Return a frame for each row index in `row_order`."""
    row_count = len(row_order)
    entry_headers = bytearray()  # the encoded key and the prefix of each column
    table_rows = []
    offset_arrays = []  # kept alive while the kernel uses their addresses
    max_output_size = row_count * (FRAME_OVERHEAD + _MAX_EXAMPLE_OVERHEAD) + _OUTPUT_PADDING
    for key, column in sorted(columns.items()):
        key_start = len(entry_headers)
        entry_headers += encode_field(1, encode_utf8(key))
        prefix_start = len(entry_headers)
        entry_headers += column.prefix
        prefix_stop = len(entry_headers)
        offsets = np.ascontiguousarray(column.offsets, np.int64)
        offset_arrays.append(offsets)
        addresses = get_array_address(column.data), get_array_address(offsets)
        table_rows.append((column.kind, key_start, prefix_start, prefix_stop, *addresses))
        max_output_size += row_count * (prefix_stop - key_start + _MAX_ENTRY_OVERHEAD)
        max_output_size += int(offsets[-1] - offsets[0])
    table = np.array(table_rows, np.int64).reshape(-1, 6)
    header_bytes = np.frombuffer(bytes(entry_headers), np.uint8)
    output = np.empty(max_output_size, np.uint8)
    bounds = np.empty(row_count + 1, np.int64)
    if oversized_record_size := assemble_frames(table, header_bytes, row_order, output, bounds):
        raise UsageError(
            f"A record of {oversized_record_size:,} bytes exceeds the limit of 2 GiB. Split it "
            "into smaller records."
        )
    return FrameBlock(output, bounds)
