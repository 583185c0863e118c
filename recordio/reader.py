"""Sequential readers: `read_records` and `read_examples` yield every record in stored order."""

import itertools
import sys
import time
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Generic, TypeVar, cast

import numpy as np

from recordio.arguments import public_api
from recordio.errors import DataError
from recordio.features.columns.containers import BytesColumn
from recordio.features.columns.parser import ParsedColumn, get_payload
from recordio.features.schema_inference import SchemaInferrer
from recordio.format.example_decoder import (
    DecodedExample,
    FeatureValues,
    decode_example,
    decode_sequence_example,
)
from recordio.format.scanner import FrameBlock
from recordio.kernels.records.example_parsing import ABSENT, PRESENT
from recordio.shards.discovery.shard_search import open_shards
from recordio.shards.error_handler import ErrorHandler
from recordio.shards.shard import Shard
from recordio.types import Element, Ints, OnError, Paths, StorageOptions

T = TypeVar("T")

# Decoding switches from protobuf to the kernel after either of these limits.
_MAX_PROTOBUF_SECONDS = 0.3  # approximately the time to load Numba
_MAX_PROTOBUF_RECORDS = 1000  # applies only if Numba is already loaded
_MAX_KERNEL_KEYS = 512  # protobuf decodes data that has more distinct keys


class RecordIterator(itertools.chain, Generic[T]):  # type: ignore[type-arg]
    """An iterator over records. It subclasses `chain`, so `next` runs no Python code."""

    _error_handler: ErrorHandler

    @property
    def skipped(self) -> int:
        """The number of errors that `on_error="skip"` has skipped so far."""
        return self._error_handler.skipped_count


def _create_iterator(
    shards: list[Shard],
    error_handler: ErrorHandler,
    decode_block: Callable[[Shard, FrameBlock], Iterable[T]],
) -> RecordIterator[T]:
    def iter_decoded_blocks() -> Iterator[Iterable[T]]:
        for shard in shards:
            for event in shard.iter_events(recover=error_handler.skips_errors):
                if isinstance(event, FrameBlock):
                    yield decode_block(shard, event)
                else:
                    error_handler.handle_error(event.to_error(shard.path))

    iterator = cast(RecordIterator[T], RecordIterator.from_iterable(iter_decoded_blocks()))
    iterator._error_handler = error_handler
    return iterator


@public_api
def read_records(
    source: Paths,
    *,
    split: str | None = None,
    on_error: OnError = "raise",
    allow_partial: bool = False,
    storage_options: StorageOptions = None,
) -> RecordIterator[bytes]:
    """Iterate over the bytes of each record in stored order, verifying both CRCs."""
    shards = open_shards(source, split, allow_partial, storage_options).shards
    return _create_iterator(shards, ErrorHandler(on_error), lambda _, block: block.iter_payloads())


@public_api
def read_examples(
    source: Paths,
    *,
    split: str | None = None,
    on_error: OnError = "raise",
    allow_partial: bool = False,
    storage_options: StorageOptions = None,
) -> RecordIterator[DecodedExample]:
    """Iterate over the records in stored order, each decoded with `decode_example`."""
    shards = open_shards(source, split, allow_partial, storage_options).shards
    error_handler = ErrorHandler(on_error)
    return _create_iterator(shards, error_handler, _BlockDecoder(error_handler).decode_block)


def iter_records_with_locations(
    shards: Iterable[Shard],
) -> Iterator[tuple[Shard, int, int, dict[str, FeatureValues]]]:
    """Yield (shard, record index, offset, record) for every record.

    A feature list is flattened to the bytes values of all its steps.
    """
    for shard in shards:
        for block in shard.iter_blocks():
            for row in range(len(block)):
                record_index = block.first_record + row
                offset = block.get_frame_offset(row)
                try:
                    payload = get_payload(block.data, block.bounds, row)
                    record, feature_lists = decode_sequence_example(payload)
                except DataError as error:
                    raise error.with_location(shard.path, record_index, offset) from None
                for key, steps in feature_lists.items():
                    values = [value for step in steps if isinstance(step, list) for value in step]
                    record.setdefault(key, values)
                yield shard, record_index, offset, record


class _BlockDecoder:
    """Decodes blocks with protobuf at first, and with the kernel once that is faster."""

    def __init__(self, error_handler: ErrorHandler) -> None:
        self._error_handler = error_handler
        self._inferrer = SchemaInferrer(
            max_key_count=_MAX_KERNEL_KEYS + 1, include_feature_lists=False
        )
        self._protobuf_seconds = 0.0
        self._record_count = 0

    def decode_block(self, shard: Shard, block: FrameBlock) -> Iterable[DecodedExample]:
        should_use_kernel = self._protobuf_seconds > _MAX_PROTOBUF_SECONDS or (
            "numba" in sys.modules and self._record_count > _MAX_PROTOBUF_RECORDS
        )
        self._record_count += len(block)
        records: list[DecodedExample] = [{} for _ in range(len(block))]
        if should_use_kernel and not self._inferrer.is_full:
            columns, row_errors = self._inferrer.parse(
                block.data, block.bounds, max_round_count=2, retry_canonical=False
            )
            if not self._inferrer.is_full:
                for key, column in sorted(zip(self._inferrer.layouts, columns, strict=True)):
                    _assign_column(records, key, column)
                if not row_errors:
                    return records
                return self._decode_with_protobuf(shard, block, set(row_errors), records)
        return self._decode_with_protobuf(shard, block, range(len(block)), records)

    def _decode_with_protobuf(
        self, shard: Shard, block: FrameBlock, rows: Container[int], records: list[DecodedExample]
    ) -> Iterator[DecodedExample]:
        """Yield `records`, replacing those at the indices `rows` with protobuf's result."""
        for row, record in enumerate(records):
            if row in rows:
                start_time = time.perf_counter()
                try:
                    record = decode_example(get_payload(block.data, block.bounds, row))
                except DataError as error:
                    location = shard.path, block.first_record + row, block.get_frame_offset(row)
                    self._error_handler.handle_error(error.with_location(*location))
                    continue
                self._protobuf_seconds += time.perf_counter() - start_time
            yield record


def _assign_column(records: list[DecodedExample], key: str, column: ParsedColumn) -> None:
    """Set `key` in each record that has it: to its row of `column`, or to None if it is untyped."""
    rows = _split_rows(column.values, column.row_offsets)
    if (column.states == PRESENT).all():
        for record, row in zip(records, rows, strict=True):
            record[key] = row
        return
    for record, row, state in zip(records, rows, column.states.tolist(), strict=True):
        if state != ABSENT:
            record[key] = row if state == PRESENT else None


def _split_rows(values: Element, row_offsets: Ints) -> Iterable[FeatureValues]:
    """Split the flat `values` into one array, or one list of bytes, for each row."""
    row_count = len(row_offsets) - 1
    first_length = int(row_offsets[1])
    has_equal_lengths = bool((np.diff(row_offsets) == first_length).all())
    if isinstance(values, BytesColumn):
        values = values.tolist()
        if has_equal_lengths and first_length == 1:
            return [[value] for value in values]
    elif has_equal_lengths:
        return values.reshape(row_count, first_length)  # type: ignore[no-any-return]
    return [values[start:stop] for start, stop in itertools.pairwise(row_offsets.tolist())]
