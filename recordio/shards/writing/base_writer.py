"""`BaseWriter`: encodes records and batches, and infers their specs for the manifest.

An empty Python list has no dtype, but TensorFlow rejects an empty feature of the wrong dtype. A
record with such a list is therefore deferred, along with all later records, until another record
determines the dtype of that key.
"""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol, TypeAlias

import numpy as np

from recordio.arguments import public_api
from recordio.errors import UsageError
from recordio.features import schema
from recordio.features.class_names import validate_class_names
from recordio.features.columns import encoder
from recordio.features.columns.containers import VALIDITY_MASK_KEY, ColumnLike
from recordio.features.columns.nested import estimate_nbytes
from recordio.features.schema import Features, Schema, infer_spec_from_value_type
from recordio.features.specs.lists import FeatureList
from recordio.features.stored_types import StoredTypeChecker
from recordio.format.example_encoder import (
    EMPTY_LIST_TYPE,
    RecordTypes,
    encode_example_with_types,
    encode_sequence_example,
    get_sorted_keys,
    is_missing,
)
from recordio.kernels.records.framing import MAX_RECORD_SIZE
from recordio.shards.manifest import Manifest
from recordio.shards.writing.shard_set_writer import ShardSetWriter
from recordio.shards.writing.shard_writer import build_record_size_error
from recordio.shards.writing.value_preparation import (
    prepare_column,
    prepare_value,
    reject_padding,
    to_sliceable_column,
    to_writer_specs,
)
from recordio.shards.writing.writer_lifecycle import ManagedWriter
from recordio.types import Array, Element, Json

if TYPE_CHECKING:
    import pyarrow as pa

_CHUNK_SIZE = 2 << 20  # `write_batch` encodes approximately this many bytes at a time
_MIN_CHUNK_ROW_COUNT = 16
_FEATURE_OVERHEAD = 16  # estimated bytes of protobuf structure for each feature of a record
_MAX_DEFERRED_SIZE = 32 << 20  # beyond this, empty lists of unknown dtype are written as bytes
_DEFERRED_RECORD_OVERHEAD = 256  # estimated bytes of Python objects
_MAX_SEEN_TYPES_COUNT = 4096


class Serializable(Protocol):
    """A protobuf message of any class."""

    def SerializeToString(self, *, deterministic: bool) -> bytes: ...


Writable: TypeAlias = Mapping[str, object] | bytes | bytearray | memoryview | Serializable
ArrowTable: TypeAlias = "pa.Table"  # or a record batch, or a pandas DataFrame


class BaseWriter(ManagedWriter):
    """Encodes records for a `ShardSetWriter`.

    `open_set_writer` creates files, so it is called only after the arguments have been validated.
    """

    def __init__(
        self,
        features: Features | None,
        class_names: Sequence[str] | None,
        open_set_writer: Callable[[], ShardSetWriter],
    ) -> None:
        self._declared_specs = (
            {} if features is None else to_writer_specs(schema.validate_features(features))
        )
        self._class_names = validate_class_names(class_names)
        self._manifest_notes: dict[str, Json] = {}

        self._inferred_schema = Schema()
        self._is_schema_complete = True  # False once `write` receives a serialized record
        self._type_checker = StoredTypeChecker()
        self._seen_types: set[RecordTypes] = set()
        self._previous_types: RecordTypes | None = None  # already registered and checked

        self._empty_arrays: dict[str, Array] = {}  # what replaces [], for each key of known dtype
        self._untyped_keys: set[str] = set()  # of unknown dtype, with [] in a deferred record
        # Each item is a record and its `shard` argument.
        self._deferred_records: deque[tuple[dict[str, object], int | None]] = deque()
        self._deferred_size = 0
        super().__init__(open_set_writer)

    def write(self, record: Writable, shard: int | None = None) -> None:
        """Write bytes, a dict (as an Example) or a protobuf message.

        `shard` is the index of the shard to write to.
        """
        try:  # `@public_api` would add a call for each record
            with self._lock:
                set_writer = self._set_writer or self._get_set_writer()
                if type(record) is dict or isinstance(record, Mapping):
                    if VALIDITY_MASK_KEY in record:
                        reject_padding(record[VALIDITY_MASK_KEY])
                    if self._declared_specs:
                        record = self._apply_specs(record)
                        if isinstance(record, bytes):
                            self._flush_deferred_records()
                            return set_writer.add_payload(record, shard)
                    payload, record_types = encode_example_with_types(record)
                    if record_types != self._previous_types:
                        self._register_types(record_types)
                        if self._deferred_records or EMPTY_LIST_TYPE in record_types:
                            return self._defer_record(record, shard, len(payload))
                        self._previous_types = record_types
                    return set_writer.add_payload(payload, shard)
                if hasattr(record, "SerializeToString"):
                    record = record.SerializeToString(deterministic=True)
                elif not isinstance(record, bytes | bytearray | memoryview):
                    raise UsageError(
                        "record must be bytes, a dict or a protobuf message; got a value of type "
                        f"{type(record).__name__}."
                    )
                self._is_schema_complete = False
                if self._deferred_records:
                    self._flush_deferred_records()
                return set_writer.add_payload(bytes(record), shard)
        except UsageError as error:
            error.function_name = "write"
            raise

    def _apply_specs(self, record: Mapping[str, object]) -> dict[str, object] | bytes:
        """Return `record` with each declared key converted as its spec requires.

        A record with feature lists is returned as a serialized SequenceExample instead.
        """
        context = dict(record)
        feature_lists = {}
        for key, spec in self._declared_specs.items():
            if (value := record.get(key)) is None or is_missing(value):
                if not spec.layout.is_optional:
                    raise UsageError(f"record has no {key!r}, which {spec!r} requires.")
            elif isinstance(spec, FeatureList):
                feature_lists[key] = prepare_value(key, spec, context.pop(key))
            else:
                context[key] = prepare_value(key, spec, value)
        if not feature_lists:
            return context
        payload = encode_sequence_example(context, feature_lists)
        self._type_checker.add_record({key: self._declared_specs[key] for key in feature_lists})
        self._register_types(encode_example_with_types(context)[1])
        return payload

    def _register_types(self, record_types: RecordTypes) -> None:
        """Check a record's types against earlier records, and add them to the inferred schema."""
        if record_types in self._seen_types:
            return
        value_types = dict(zip(record_types[0], record_types[1:], strict=True))
        specs = {key: infer_spec_from_value_type(type_) for key, type_ in value_types.items()}
        self._type_checker.add_record(specs)
        self._inferred_schema.add_record(specs)
        for key, value_type in value_types.items():
            if value_type.dtype and key not in self._empty_arrays:
                self._empty_arrays[key] = encoder.create_empty_array(value_type)
        if len(self._seen_types) > _MAX_SEEN_TYPES_COUNT:
            self._seen_types.clear()
        self._seen_types.add(record_types)

    def _defer_record(
        self, record: Mapping[str, object], shard: int | None, payload_size: int
    ) -> None:
        """Queue `record`, and write the queue if every empty list in it now has a dtype."""
        self._get_set_writer().check_shard_index(shard)
        if payload_size > MAX_RECORD_SIZE:
            raise build_record_size_error(payload_size)
        self._previous_types = None
        self._deferred_records.append((dict(record), shard))
        self._deferred_size += payload_size + _DEFERRED_RECORD_OVERHEAD
        self._untyped_keys.update(_find_empty_list_keys(record))
        self._untyped_keys -= self._empty_arrays.keys()
        if not self._untyped_keys or self._deferred_size > _MAX_DEFERRED_SIZE:
            self._flush_deferred_records()
        else:  # the caller can reuse its arrays after `write` returns
            self._deferred_records[-1] = _copy_record(record), shard

    def _flush_deferred_records(self) -> None:
        while self._deferred_records:
            record, shard = self._deferred_records[0]
            record |= {key: self._get_empty_array(key) for key in _find_empty_list_keys(record)}
            payload, record_types = encode_example_with_types(record)
            self._register_types(record_types)
            self._deferred_records.popleft()  # one at a time, so that an error loses no others
            self._get_set_writer().add_payload(payload, shard)
        self._deferred_size = 0
        self._untyped_keys.clear()

    def _get_empty_array(self, key: str) -> Array:
        return self._empty_arrays.get(key, np.empty(0, object))

    @public_api
    def write_batch(
        self, columns: Mapping[str, ColumnLike] | ArrowTable, shard: int | None = None
    ) -> None:
        """Write one record for each row of `columns`: arrays, lists or batch columns of one length.

        `columns` can also be an Arrow table or a pandas DataFrame. The output is byte-identical to
        calling `write` for each row.
        """
        with self._lock:
            set_writer = self._get_set_writer()
            batch = self._normalize_columns(columns)
            lengths = {key: len(column) for key, column in batch.items()}
            if len(set(lengths.values())) != 1:
                raise UsageError(f"columns must all have one length; got {lengths}.")
            if self._needs_row_encoding(batch):
                for row in zip(*batch.values(), strict=True):
                    self.write(dict(zip(batch, row, strict=True)), shard)
            else:
                self._write_chunks(set_writer, batch, next(iter(lengths.values())), shard)

    def _normalize_columns(self, columns: Element) -> dict[str, Element]:
        """Return sliceable columns in key order, with one dtype for each undeclared key."""
        if not isinstance(columns, Mapping):
            from recordio.features.columns.arrow import convert_arrow_to_columns

            columns, self._manifest_notes["arrow"] = convert_arrow_to_columns(columns)
        reject_padding(columns.get(VALIDITY_MASK_KEY))
        columns = {key: to_sliceable_column(key, columns[key]) for key in get_sorted_keys(columns)}
        return {
            key: column if key in self._declared_specs else encoder.unify_row_types(key, column)
            for key, column in columns.items()
        }

    def _needs_row_encoding(self, columns: dict[str, Element]) -> bool:
        """Return whether only `write` can encode these rows, or report their error."""
        for key, spec in self._declared_specs.items():
            is_required_key_missing = key not in columns and not spec.layout.is_optional
            if is_required_key_missing or isinstance(spec, FeatureList):
                return True
        new_keys = columns.keys() - self._empty_arrays.keys() - self._declared_specs.keys()
        return any(_has_only_empty_lists(columns[key]) for key in new_keys)

    def _write_chunks(
        self,
        set_writer: ShardSetWriter,
        columns: dict[str, Element],
        row_count: int,
        shard: int | None,
    ) -> None:
        batch_size = estimate_nbytes(columns) + _FEATURE_OVERHEAD * row_count * len(columns)
        rows_per_chunk = max(_MIN_CHUNK_ROW_COUNT, row_count * _CHUNK_SIZE // (batch_size + 1))
        for start in range(0, row_count, rows_per_chunk):
            stop = min(start + rows_per_chunk, row_count)
            try:
                chunk = {
                    key: self._encode_column(key, column[start:stop])
                    for key, column in columns.items()
                }
            except UsageError as error:
                progress = f" The batch's first {start} rows were written." if start else ""
                raise UsageError(f"{error}{progress}") from None
            self._register_column_types(chunk)
            self._flush_deferred_records()
            if shard is None and set_writer.shard_count:
                order = set_writer.get_round_robin_order(stop - start)
                set_writer.add_round_robin_block(encoder.assemble_block(chunk, order))
            else:
                set_writer.add_block(encoder.assemble_block(chunk, np.arange(stop - start)), shard)

    def _encode_column(self, key: str, column: Element) -> encoder.EncodedColumn:
        if spec := self._declared_specs.get(key):
            column = prepare_column(key, spec, column)
        return encoder.encode_column(key, column, self._get_empty_array(key))

    def _register_column_types(self, columns: dict[str, encoder.EncodedColumn]) -> None:
        """Register the fewest records that together contain every value type of every column."""
        types_by_column = [list(column.value_types) for column in columns.values()]
        for i in range(max(map(len, types_by_column))):
            value_types = (types[i % len(types)] for types in types_by_column)
            self._register_types((tuple(columns), *value_types))

    def _finish_records(self) -> Manifest:
        self._flush_deferred_records()
        features = self._declared_specs
        if self._is_schema_complete and not self._inferred_schema.conflicting_keys:
            features = {**self._inferred_schema.get_features(), **features}
        serialized_features = schema.serialize_features(features) if features else None
        return Manifest([], serialized_features, self._class_names, self._manifest_notes)


def _copy_record(record: Mapping[str, object]) -> dict[str, object]:
    # `deepcopy` does not support memoryviews.
    return copy.deepcopy(
        {
            key: bytes(value) if isinstance(value, memoryview) else value
            for key, value in record.items()
        }
    )


def _find_empty_list_keys(record: Mapping[str, object]) -> list[str]:
    return [
        key
        for key, value in record.items()
        if isinstance(value, list | tuple) and not value and not is_missing(value)
    ]


def _has_only_empty_lists(column: Element) -> bool:
    """Return whether the rows, apart from None, are all [], so that the dtype is unknown."""
    if not isinstance(column, list | tuple):
        return False
    is_empty = all(row is None or (type(row) in (list, tuple) and not row) for row in column)
    return is_empty and any(row is not None for row in column)
