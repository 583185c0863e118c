"""Builds the payload for a row that a `map` returned. Unchanged values keep their stored bytes."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
from fastcrc import crc64

from recordio.errors import UsageError
from recordio.features.columns.containers import Ragged
from recordio.features.images.base import BaseImageSpec
from recordio.features.images.image import Image
from recordio.features.schema import Features, infer_spec_from_value_type
from recordio.features.specs.arrays import Raw
from recordio.features.specs.base import Spec
from recordio.features.specs.lists import FeatureList, Fixed, VarLen
from recordio.features.specs.payload import Payload
from recordio.format.example_decoder import decode_sequence_example
from recordio.format.example_encoder import encode_example_with_types, encode_sequence_example
from recordio.formatting import format_name_list
from recordio.pipeline.core.source import Source
from recordio.pipeline.saving.changed_values import (
    is_unchanged,
    prepare_changed_value,
    update_image_metadata,
)
from recordio.pipeline.saving.key_mapping import KeyMapping
from recordio.pipeline.saving.label_changes import LabelChanges
from recordio.pipeline.saving.provenance import Row, SourceRecord, TracedElement
from recordio.types import Element

# The (key, spec) pairs of one record, sorted by key. The spec of a null feature is None.
RecordSchema: TypeAlias = tuple[tuple[str, Spec | None], ...]


class _ColumnOrigin(NamedTuple):
    """The record that stores an unchanged value, and the name under which it was read."""

    record: SourceRecord
    name: str


class _RecordBuilder:
    """The features, feature lists and specs of one output record."""

    def __init__(self, stored_features: Features, key_mapping: KeyMapping) -> None:
        self._stored_features = stored_features
        self._key_mapping = key_mapping
        self._decode_payload = functools.cache(decode_sequence_example)
        self._features: dict[str, Element] = {}
        self._feature_lists: dict[str, Element] = {}
        self._specs: dict[str, Spec | None] = {}

    def copy_record(self, record: SourceRecord) -> None:
        """Copy all stored keys of `record`, including those that were not read."""
        features, feature_lists = self._decode_payload(record.payload)
        self._features |= features
        self._feature_lists |= feature_lists
        self._specs |= self._stored_features

    def copy_column(self, name: str, origin: _ColumnOrigin, row: Row) -> None:
        """Copy the stored keys of the unchanged column `name` of `row` from `origin`."""
        features, feature_lists = self._decode_payload(origin.record.payload)
        for input_key, output_key in self._key_mapping.map_unchanged_column(name, origin.name):
            spec = self._specs[output_key] = self._stored_features[input_key]
            dependencies = spec.get_dependencies(output_key)
            key_pairs = [
                (spec.get_stored_key(input_key), spec.get_stored_key(output_key)),
                *zip(spec.get_dependencies(input_key), dependencies, strict=True),
            ]
            for old_key, new_key in key_pairs:
                if old_key in features:
                    self._features[new_key] = features[old_key]
                if old_key in feature_lists:
                    self._feature_lists[new_key] = feature_lists[old_key]
            self._specs |= {key: dependencies[key] for key in dependencies if key not in row}

    def set_values(self, values: Row) -> None:
        """Store the `values` that a `map` changed or added, by output key."""
        for key, value in values.items():
            self._features.pop(key, None)
            self._feature_lists.pop(key, None)
            prepared_value, spec = prepare_changed_value(key, value, self._stored_features.get(key))
            self._specs[key] = spec
            if spec is None and isinstance(prepared_value, list | tuple) and not prepared_value:
                continue  # An empty list has no dtype, and an absent key reads as empty for any.
            section = self._feature_lists if isinstance(spec, FeatureList) else self._features
            section[key] = prepared_value
            if isinstance(spec, Image | Raw) and np.ndim(value) in (2, 3):
                update_image_metadata(self._features, key, np.shape(value), spec, values.keys())

    def encode_record(self) -> tuple[bytes, RecordSchema]:
        """Return the record's payload and its schema."""
        payload, (keys, *value_types) = encode_example_with_types(self._features)
        for key, value_type in zip(keys, value_types, strict=True):
            if key in self._specs and self._specs[key] is None:
                self._specs[key] = infer_spec_from_value_type(value_type)
        if self._feature_lists:
            payload = encode_sequence_example(self._features, self._feature_lists)
        return payload, tuple(sorted(self._specs.items()))


class RecordRewriter:
    """Builds the payloads of one task, and collects their schemas for the manifest.

    `stored_features` and `label_keys` have, for each source, its stored specs and the label columns
    to compare.
    """

    def __init__(
        self, stored_features: Mapping[Source, Features], label_keys: Mapping[Source, list[str]]
    ) -> None:
        self._stored_features = stored_features
        self._label_keys = label_keys
        self.record_schemas: set[RecordSchema] = set()  # of the records that were encoded again
        self.copied_sources: set[Source] = set()  # of the records that were copied unchanged
        self.changed_keys: set[str] = set()
        self.has_opaque_payloads = False  # a `Payload` column was stored, whose schema is unknown
        self.label_changes = LabelChanges()

    def build_payloads(self, element: TracedElement) -> list[bytes]:
        """Return the payload for each row of `element`."""
        rows, records = element.rows, element.source_records
        if not records:
            return [self._encode_row(row, None, {}) for row in rows]
        if not element.is_batch or _has_original_order(rows, records):
            return list(map(self._rewrite_record, rows, records))
        return self._rewrite_reordered_batch(rows, records)

    def _rewrite_record(self, row: Row, record: SourceRecord) -> bytes:
        """Return the payload for `row`, which a `map` computed from `record`."""
        specs = record.source.features or {}
        if len(row) == 1 and isinstance(spec := specs.get(next(iter(row))), Payload):
            self.has_opaque_payloads = True
            return spec.prepare_value(*row.values())
        origins = {}
        for name, value in row.items():
            is_new_name = name not in record.values
            old_names = _list_renamed_columns(value, row, specs) if is_new_name else [name]
            for old_name in old_names:
                if is_unchanged(value, record.values[old_name]):
                    origins[name] = _ColumnOrigin(record, old_name)
                    break
        for key in self._label_keys.get(record.source, ()):
            self.label_changes.add_rows(key, [record.values], [row])
        if origins.keys() == row.keys() == record.values.keys():
            self.copied_sources.add(record.source)
            return record.payload
        has_all_columns = row.keys() >= record.values.keys()
        return self._encode_row(row, record, origins, copy_unread_keys=has_all_columns)

    def _rewrite_reordered_batch(self, rows: list[Row], records: list[SourceRecord]) -> list[bytes]:
        """Return the payloads for a batch in which a `map` may have sorted or dropped rows.

        An unchanged image is matched to its record by content, so that it is not encoded again.
        """
        first_record = records[0]
        self._check_all_keys_were_read(rows, first_record)
        for key in self._label_keys.get(first_record.source, ()):
            self.label_changes.add_rows(key, [record.values for record in records], rows)
        image_names = [
            name
            for name, spec in (first_record.source.features or {}).items()
            if isinstance(spec, BaseImageSpec) and not spec.many
        ]
        records_by_image = {
            (name, crc64.xz(record.values[name].tobytes())): record
            for record in records
            for name in image_names
            if name in record.values
        }
        payloads = []
        for row in rows:
            origins = {}
            for name in image_names:
                if isinstance(pixels := row.get(name), np.ndarray):
                    record = records_by_image.get((name, crc64.xz(pixels.tobytes())))
                    if record and is_unchanged(pixels, record.values[name]):
                        origins[name] = _ColumnOrigin(record, name)
            payloads.append(self._encode_row(row, first_record, origins))
        return payloads

    def _check_all_keys_were_read(self, rows: list[Row], record: SourceRecord) -> None:
        """Raise if reordered `rows` should retain stored keys of `record` that were not read."""
        key_mapping = self._create_key_mapping(record.source)
        read_keys = {
            key for name in record.values for key, _ in key_mapping.map_unchanged_column(name, name)
        }
        unread_keys = self._stored_features[record.source].keys() - read_keys
        if unread_keys and rows and rows[0].keys() >= record.values.keys():
            raise UsageError(
                "A map() after batch() may have reordered the rows, so they cannot be matched to "
                f"the keys that were not read: {format_name_list(sorted(unread_keys))}. Read every "
                "key, or call map() before batch()."
            )

    def _encode_row(
        self,
        row: Row,
        template: SourceRecord | None,
        origins: Mapping[str, _ColumnOrigin],
        copy_unread_keys: bool = False,
    ) -> bytes:
        """Encode `row` with the specs of the source of `template`, if it has one.

        `origins` has an entry for each unchanged column. With `copy_unread_keys`, the keys of
        `template` that were not read are stored too.
        """
        stored_features = self._stored_features[template.source] if template else {}
        key_mapping = self._create_key_mapping(template.source) if template else KeyMapping({}, {})
        builder = _RecordBuilder(stored_features, key_mapping)
        if template and copy_unread_keys:
            builder.copy_record(template)
        for name, origin in origins.items():
            builder.copy_column(name, origin, row)
        changed_values = {
            key_mapping.map_changed_column(name): value
            for name, value in row.items()
            if name not in origins
        }
        builder.set_values(changed_values)
        self.changed_keys.update(changed_values)
        payload, record_schema = builder.encode_record()
        self.record_schemas.add(record_schema)
        return payload

    def _create_key_mapping(self, source: Source) -> KeyMapping:
        read_features = source.decoder.resolved_features if source.decoder else {}
        return KeyMapping(read_features, self._stored_features[source])


def _list_renamed_columns(value: Element, row: Row, specs: Features) -> list[str]:
    """Return the columns of `specs` that a `map` may have renamed to give `value` in `row`.

    `Fixed` and `VarLen` columns without `like=` are omitted, since encoding them again gives the
    same bytes.
    """
    is_sequence = isinstance(value, list | np.ndarray | Ragged) and getattr(value, "ndim", 1) > 0
    if is_sequence and len(value) == 0:
        return []
    return [
        name
        for name, spec in specs.items()
        if name not in row and (spec.reference_name or not isinstance(spec, Fixed | VarLen))
    ]


def _has_original_order(rows: list[Row], records: list[SourceRecord]) -> bool:
    """Return whether the `rows` of a batch are still in the order of `records`.

    The evidence is a column that differs between the records and is unchanged in every row.
    """
    if len(rows) != len(records):
        return False
    varying_names = [
        name
        for name, first_value in records[0].values.items()
        if not all(is_unchanged(record.values.get(name), first_value) for record in records)
    ]
    pairs = list(zip(rows, records, strict=True))
    return not varying_names or any(
        all(is_unchanged(row.get(name), record.values.get(name)) for row, record in pairs)
        for name in varying_names
    )
