"""Runs the parse kernel: allocates its outputs, and retries non-canonical records."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from recordio.errors import DataError
from recordio.features.columns.containers import BytesColumn
from recordio.features.columns.indexing import compute_offsets
from recordio.format.example_decoder import canonicalize_example, encode_utf8
from recordio.kernels.compiler.jit import bind_kernel, get_array_address
from recordio.kernels.records.example_parsing import (
    COLUMN_COUNT,
    CONTEXT_TAG,
    FEATURE_LISTS_TAG,
    ITEMS_USED,
    VALUES_ADDRESS,
    VALUES_CAPACITY,
    VALUES_USED,
    parse_examples,
)
from recordio.kernels.records.framing import FOOTER_SIZE, HEADER_SIZE
from recordio.kernels.records.protobuf_wire import BYTES, FLOAT, INT64
from recordio.system.buffer_pool import BufferPool
from recordio.types import Array, Bytes, Ints, IntTable

# One row for each key, which tells the kernel what to parse and where to write it.
# `example_parsing` names the columns.
_KeyTable: TypeAlias = IntTable

_INPUT_PADDING = 72  # the kernel may read this many bytes beyond the last frame
_DTYPES: dict[int, type[np.generic]] = {BYTES: np.uint8, FLOAT: np.float32, INT64: np.int64}
_ITEM_SIZES = {BYTES: 1, FLOAT: 4, INT64: 8}
_EMPTY_ARRAY: Array = np.empty(0, np.int64)
_MAX_NARROW_WIDTH = 8  # Columns with up to this many values in each row share one allocation.


class Layout(NamedTuple):
    """What a spec requires of a stored feature. A count of -1 accepts any number."""

    kind: int  # BYTES, FLOAT or INT64
    value_count: int = -1  # in each record, or in each step of a feature list
    byte_count: int = -1  # of each bytes value
    is_optional: bool = False
    is_feature_list: bool = False

    @property
    def row_width(self) -> int:
        """The number of array items in every row, or -1 if it varies."""
        if self.is_optional or self.is_feature_list or self.value_count < 0:
            return -1
        if self.kind != BYTES:
            return self.value_count
        return self.byte_count if self.value_count == 1 else -1


class ParsedColumn(NamedTuple):
    """The kernel's output for one key. Only `values` is set if all rows have the same width."""

    values: Any  # an array, or a BytesColumn for byte strings of variable length
    row_offsets: Ints = _EMPTY_ARRAY  # into the values or, for a feature list, into the steps
    states: Bytes = _EMPTY_ARRAY  # whether each row has the key; see `example_parsing.PRESENT`
    step_offsets: Ints = _EMPTY_ARRAY  # into the values, for a feature list


class BoundParser(NamedTuple):
    """A parser that is bound to a buffer for one frame.

    Keep a reference to the whole tuple, because `table` contains the addresses of `columns`.
    """

    parse: Callable[[], int]  # returns 1 if the record does not match the layouts
    columns: list[ParsedColumn]  # overwritten by each call
    table: _KeyTable  # states how much of each column is used


class Parser:
    """Parses batches of frames into a column for each (key, layout) pair. It is thread-safe.

    With `strict`, a record that has any other key is a mismatch.
    """

    def __init__(self, key_layouts: Sequence[tuple[str, Layout]], strict: bool = False) -> None:
        self._layouts = [layout for _, layout in key_layouts]
        self._strict = strict
        keys = [encode_utf8(key) for key, _ in key_layouts]
        self._keys = np.frombuffer(b"".join(keys) + bytes(8), np.uint8)
        self._hash_slot_count = 1 << (4 * len(keys)).bit_length()
        self._table = _build_key_table(keys, self._layouts)
        widths = [layout.row_width for layout in self._layouts]
        self._variable_indices = [index for index, width in enumerate(widths) if width < 0]
        self._wide_indices = [
            index for index, width in enumerate(widths) if width > _MAX_NARROW_WIDTH
        ]
        self._buffer_pools = {
            index: BufferPool() for index in (*self._wide_indices, *self._variable_indices)
        }
        # The following describe one row, and are multiplied by the row count of a batch.
        self._row_sizes = np.zeros(len(keys), np.int64)
        self._narrow_byte_offsets = np.zeros(len(keys), np.int64)
        self._narrow_spans = []  # (column index, kind, start item, stop item)
        self._narrow_row_size = 0
        # The largest item types come first, so that every column is aligned.
        for index in sorted(range(len(keys)), key=lambda index: -self._layouts[index].kind):
            kind = self._layouts[index].kind
            width = widths[index]
            self._row_sizes[index] = max(width, 0) * _ITEM_SIZES[kind]
            if 0 <= width <= _MAX_NARROW_WIDTH:
                self._narrow_byte_offsets[index] = self._narrow_row_size
                start = self._narrow_row_size // _ITEM_SIZES[kind]
                self._narrow_spans.append((index, kind, start, start + width))
                self._narrow_row_size += width * _ITEM_SIZES[kind]
        # Each variable column's bytes, steps and items per input byte, in the last batch.
        self._usage_ratios = [(0.0, 0.0, 0.0)] * len(keys)

    def parse(
        self, data: Bytes, bounds: Ints, retry_canonical: bool = True
    ) -> tuple[list[ParsedColumn], list[int]]:
        """Return the columns, and the rows that mismatch their layouts and have undefined values.

        Frame `i` is `data[bounds[i]:bounds[i + 1]]`. With `retry_canonical`, mismatched records are
        reserialized by protobuf and parsed again.
        """
        if bounds[-1] + _INPUT_PADDING > len(data):
            padding = np.zeros(_INPUT_PADDING, np.uint8)
            data = np.concatenate((data[bounds[0] : bounds[-1]], padding))
            bounds = bounds - bounds[0]
        columns, mismatched_rows = self._run_kernel(data, bounds)
        if retry_canonical and mismatched_rows:
            if canonical_frames := _canonicalize_frames(data, bounds, mismatched_rows):
                return self._run_kernel(*canonical_frames)
        return columns, mismatched_rows

    def bind_single_record(self, data: Bytes, bounds: Ints) -> BoundParser:
        """Return a parser that reads the frame in `data` and `bounds` at the time of each call."""
        table = self._table.copy()
        columns = [ParsedColumn(None)] * len(self._layouts)
        self._allocate_fixed_columns(table, columns, 1, len(data))
        for index in self._variable_indices:
            columns[index] = self._allocate_variable_column(table[index], index, 1, len(data), 0, 1)
        hash_slots = np.empty(self._hash_slot_count, np.int64)
        is_mismatched = np.empty(1, np.uint8)
        parse = bind_kernel(
            parse_examples, data, bounds, self._keys, table, hash_slots, self._strict, is_mismatched
        )
        return BoundParser(parse, columns, table)

    def _run_kernel(self, data: Bytes, bounds: Ints) -> tuple[list[ParsedColumn], list[int]]:
        row_count = len(bounds) - 1
        input_size = int(bounds[-1] - bounds[0]) + 1  # never 0, since it is a divisor
        table = self._table.copy()
        columns = [ParsedColumn(None)] * len(self._layouts)
        self._allocate_fixed_columns(table, columns, row_count, input_size)
        hash_slots = np.empty(self._hash_slot_count, np.int64)
        is_mismatched = np.empty(row_count, np.uint8)
        variable_indices = self._variable_indices
        usage_ratios = self._usage_ratios
        # Estimate the capacities from the last batch, with a margin. An overflow causes a retry.
        capacities = [
            [int(1.1 * ratio * input_size) + 256 for ratio in usage_ratios[index]]
            for index in variable_indices
        ]
        while True:
            for index, capacity in zip(variable_indices, capacities, strict=True):
                columns[index] = self._allocate_variable_column(
                    table[index], index, row_count, *capacity
                )
            has_mismatch = parse_examples(
                data, bounds, self._keys, table, hash_slots, self._strict, is_mismatched
            )
            usages = []
            if variable_indices:
                usages = table[variable_indices, VALUES_USED : ITEMS_USED + 1].tolist()
            pairs = zip(usages, capacities, strict=True)
            if all(all(map(operator.le, usage, capacity)) for usage, capacity in pairs):
                break
            capacities = usages  # The kernel also counts the output that did not fit.
        for index, (byte_count, step_count, item_count) in zip(
            variable_indices, usages, strict=True
        ):
            usage_ratios[index] = (
                byte_count / input_size,
                step_count / input_size,
                item_count / input_size,
            )
            columns[index] = _trim_column(columns[index], byte_count, step_count, item_count)
        return columns, np.flatnonzero(is_mismatched).tolist() if has_mismatch else []

    def _allocate_fixed_columns(
        self, table: _KeyTable, columns: list[ParsedColumn], row_count: int, input_size: int
    ) -> None:
        """Allocate the columns of fixed width, and store them in `columns` and `table`."""
        table[:, VALUES_CAPACITY] = self._row_sizes * row_count
        if self._narrow_spans:
            buffer = np.empty(self._narrow_row_size * row_count // 8 + 1, np.int64)
            addresses = self._narrow_byte_offsets * row_count + get_array_address(buffer)
            table[:, VALUES_ADDRESS] = addresses
            views: dict[int, Array] = {
                BYTES: buffer.view(np.uint8),
                FLOAT: buffer.view(np.float32),
                INT64: buffer,
            }
            for index, kind, start, stop in self._narrow_spans:
                columns[index] = ParsedColumn(views[kind][start * row_count : stop * row_count])
        for index in self._wide_indices:
            layout = self._layouts[index]
            # A layout that is larger than the input cannot match, so do not allocate its full size.
            item_count = min(layout.row_width * row_count, input_size)
            values = self._buffer_pools[index].allocate_array(item_count, _DTYPES[layout.kind])
            table[index, VALUES_ADDRESS] = get_array_address(values)
            table[index, VALUES_CAPACITY] = values.nbytes
            columns[index] = ParsedColumn(values)

    def _allocate_variable_column(
        self,
        table_row: Ints,
        index: int,
        row_count: int,
        byte_capacity: int,
        step_capacity: int,
        item_capacity: int,
    ) -> ParsedColumn:
        """Return column `index`, and store its addresses and capacities in `table_row`."""
        layout = self._layouts[index]
        if not layout.is_feature_list:
            step_capacity = 0
        if layout.kind != BYTES:
            item_capacity = 0
        value_count = byte_capacity // _ITEM_SIZES[layout.kind] + 1
        values: Any = self._buffer_pools[index].allocate_array(value_count, _DTYPES[layout.kind])
        # One buffer holds the row offsets, the step offsets, the item offsets and the states.
        steps_start = row_count + 1
        items_start = steps_start + step_capacity + 1
        states_start = items_start + item_capacity + 1
        buffer = np.empty(states_start + row_count // 8 + 1, np.int64)
        buffer[0] = buffer[steps_start] = buffer[items_start] = 0
        address = get_array_address(buffer)
        table_row[VALUES_ADDRESS:VALUES_USED] = (
            get_array_address(values),
            address,
            address + 8 * states_start,
            address + 8 * steps_start,
            address + 8 * items_start,
            values.nbytes,
            step_capacity,
            item_capacity,
        )
        if layout.kind == BYTES:
            values = BytesColumn(values, buffer[items_start:states_start])
        states = buffer[states_start:].view(np.uint8)[:row_count]
        return ParsedColumn(values, buffer[:steps_start], states, buffer[steps_start:items_start])


def _build_key_table(keys: Sequence[bytes], layouts: Sequence[Layout]) -> _KeyTable:
    """Return a table in which only the columns that describe the input are set."""
    table = np.zeros((len(keys), COLUMN_COUNT), np.int64)
    key_offset = 0
    for table_row, key, layout in zip(table, keys, layouts, strict=True):
        is_numeric = layout.kind != BYTES
        is_scalar = is_numeric and layout.row_width == 1
        may_be_scalar = is_numeric and not layout.is_feature_list and layout.value_count in (1, -1)
        table_row[:VALUES_ADDRESS] = (
            key_offset,
            len(key),
            FEATURE_LISTS_TAG if layout.is_feature_list else CONTEXT_TAG,
            layout.kind,
            layout.value_count,
            layout.byte_count,
            layout.is_optional,
            is_scalar,
            may_be_scalar,
        )
        key_offset += len(key)
    return table


def _trim_column(
    column: ParsedColumn, byte_count: int, step_count: int, item_count: int
) -> ParsedColumn:
    """Return `column` without its unused capacity."""
    values = column.values
    if isinstance(values, BytesColumn):
        values = BytesColumn(values.data[:byte_count], values.offsets[: item_count + 1])
    else:
        values = values[:item_count]
    step_offsets = column.step_offsets[: step_count + 1]
    return ParsedColumn(values, column.row_offsets, column.states, step_offsets)


def get_payload(data: Bytes, bounds: Ints, row: int) -> bytes:
    """Return a copy of the payload of frame `row`."""
    return data[bounds[row] + HEADER_SIZE : bounds[row + 1] - FOOTER_SIZE].tobytes()


def _canonicalize_frames(data: Bytes, bounds: Ints, rows: list[int]) -> tuple[Array, Ints] | None:
    """Return the data and bounds with `rows` reserialized by protobuf, or None if none changes."""
    chunks: list[bytes | memoryview] = []
    frame_sizes = np.diff(bounds)
    copy_start = bounds[0]
    for row in rows:
        payload = get_payload(data, bounds, row)
        try:
            canonical_payload = canonicalize_example(payload)
        except DataError:
            continue
        if canonical_payload != payload:
            chunks += (data[copy_start : bounds[row] + HEADER_SIZE].data, canonical_payload)
            frame_sizes[row] += len(canonical_payload) - len(payload)
            copy_start = bounds[row + 1] - FOOTER_SIZE
    if not chunks:
        return None
    new_data = b"".join((*chunks, data[copy_start : bounds[-1]].data, bytes(_INPUT_PADDING)))
    return np.frombuffer(new_data, np.uint8), compute_offsets(frame_sizes)
