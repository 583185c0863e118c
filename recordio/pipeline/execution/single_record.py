"""The fast path of `dataset[i]`, for a dataset without transformations.

For a single record, preparing the kernels' arguments costs more than running them. So this module
binds the kernels that locate, read and parse a batch to fixed buffers, and reuses those.
"""

from __future__ import annotations

import functools
import operator
from bisect import bisect_right
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from recordio.errors import Error
from recordio.features.columns.errors import RowError
from recordio.features.columns.parser import ParsedColumn
from recordio.features.decoder import Decoder
from recordio.features.specs.arrays import Raw
from recordio.features.specs.base import DecodeContext, Spec
from recordio.features.specs.lists import Fixed, VarLen
from recordio.kernels.records.example_parsing import (
    ITEMS_USED,
    PRESENT,
    VALUES_CAPACITY,
    VALUES_USED,
)
from recordio.kernels.records.frame_reading import FRAME_COLUMN_COUNT, LENGTH
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.sources.tfrecord import RecordSource
from recordio.types import Bytes, Element, Ints

_INITIAL_BUFFER_BYTES = 1 << 14
_MAX_RECORD_BYTES = 1 << 20  # the buffer does not grow for a longer record

_ValueGetter: TypeAlias = Callable[[], Element]


class _FallbackRequiredError(Exception):
    """Only the general path can decode this record, or report why it is invalid."""


class SingleRecordReader:
    """Reads the records of `source` by their position in the stored order, on one thread.

    The general path must have read from `context` before, and all record counts must be known.
    """

    def __init__(self, source: RecordSource, context: ExecutionContext) -> None:
        self._source = source
        self._context = context
        record_counts = source.record_counts
        shard_ends = record_counts.cumsum()
        self._shard_ends = shard_ends.tolist()
        # The position of record 0 of each file, although the source may use only a range of it.
        shard_indices = np.arange(len(record_counts))
        first_file_indices = source.to_file_indices(shard_indices, np.zeros_like(record_counts))
        self._file_starts = (shard_ends - record_counts - first_file_indices).tolist()

        request = np.zeros((2, 1), np.int64)  # the shard index and the record index to locate
        self._request = request.reshape(-1).data  # a memoryview is faster to assign to
        self._frame_row = np.zeros((1, FRAME_COLUMN_COUNT), np.int64)
        locator = source.get_locator(context)
        self._locate_frame, self._is_shard_readable = locator.bind_single_record(
            request, self._frame_row
        )
        self._bind_buffer(_INITIAL_BUFFER_BYTES)

    def _bind_buffer(self, buffer_size: int) -> None:
        """Bind the read and decode functions to a new buffer of `buffer_size` bytes."""
        self._buffer_size = buffer_size
        self._frame_reader = self._source.get_frame_reader(self._context)
        self._read_frame, buffer, bounds = self._frame_reader.bind_single_read(
            self._frame_row, buffer_size
        )
        self._decode_frame = _bind_decoder(self._source.decoder, buffer, bounds)
        if not self._frame_reader.keeps_files_open:
            self._shard_ends = []  # every position then falls back to the general path

    def try_read_record(self, position: int) -> Element | None:
        """Return the record at `position`, or None if the caller must use the general path.

        Every failure returns None, so that only the general path reports errors.
        """
        shard_index = bisect_right(self._shard_ends, position)
        if (
            shard_index == len(self._shard_ends)
            or position < 0
            or not self._is_shard_readable[shard_index]
        ):
            return None
        self._request[0] = shard_index
        self._request[1] = position - self._file_starts[shard_index]
        # Each kernel returns -1 on success.
        if self._locate_frame() >= 0:
            return None
        if self._read_frame() != -1:
            self._handle_failed_read()
            return None
        try:
            return self._decode_frame()
        except (_FallbackRequiredError, RowError, Error):
            return None

    def _handle_failed_read(self) -> None:
        """Grow the buffer if it was too small, or replace a frame reader whose files were stale."""
        record_length = int(self._frame_row[0, LENGTH])
        if self._buffer_size < record_length <= _MAX_RECORD_BYTES:
            self._bind_buffer(2 * record_length)
        elif self._frame_reader is not self._source.get_frame_reader(self._context):
            self._bind_buffer(self._buffer_size)


def _bind_decoder(
    decoder: Decoder, buffer: Bytes, bounds: Ints
) -> Callable[[], dict[str, Element]]:
    """Return a function that decodes the frame that is in `buffer` at the time of each call."""

    def decode_as_batch() -> dict[str, Element]:
        columns = decoder.decode(buffer, bounds, DecodeContext())
        return {key: column[0] for key, column in columns.items()}

    parser = decoder.single_parser
    if parser is None:
        return decode_as_batch
    bound_parser = parser.bind_single_record(buffer, bounds)
    specs = decoder.resolved_features
    keys = list(specs)
    getters = []
    for spec, parsed_column, key_row in zip(
        specs.values(), bound_parser.columns, bound_parser.table, strict=True
    ):
        getter = _create_value_getter(spec, parsed_column, key_row)
        if getter is None:
            return decode_as_batch
        getters.append(getter)

    def parse_and_copy() -> dict[str, Element]:
        if bound_parser.parse():
            raise _FallbackRequiredError
        return dict(zip(keys, map(operator.call, getters)))  # noqa: B905 (strict= is slower)

    return parse_and_copy


def _create_value_getter(
    spec: Spec, parsed_column: ParsedColumn, key_row: Ints
) -> _ValueGetter | None:
    """Return a function that copies the parsed value, or None if `spec` has to convert it.

    `key_row` is the key's row in the parser's table, which states how much of the column is used.
    """
    values = parsed_column.values
    key_fields = key_row.data
    row_width = spec.layout.row_width
    if type(spec) in (Fixed, Raw) and row_width > 0:
        if len(values) < row_width or (type(spec) is Fixed and values.dtype != spec.dtype):
            return None
        column: Element = spec.build_column(parsed_column, 1, DecodeContext())
        if not np.may_share_memory(column, values):
            return None
        return column[0].copy if column.ndim > 1 else functools.partial(column.__getitem__, 0)

    if spec == Fixed("bytes", key=spec.key):
        content = values.data.data
        return lambda: content[: key_fields[VALUES_USED]].tobytes()

    if type(spec) is VarLen and not spec.shape and getattr(values, "dtype", "") == spec.dtype:
        states = parsed_column.states.data

        def copy_variable_values() -> Element:
            if states[0] != PRESENT or key_fields[VALUES_USED] > key_fields[VALUES_CAPACITY]:
                raise _FallbackRequiredError
            return values[: key_fields[ITEMS_USED]].copy()

        return copy_variable_values
    return None
