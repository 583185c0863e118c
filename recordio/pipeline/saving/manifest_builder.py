"""Builds the manifest of a saved dataset from what its tasks report."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from recordio.errors import UsageError
from recordio.features.schema import Features, Schema, serialize_features
from recordio.features.specs.arrays import BytesSpec
from recordio.features.specs.base import Spec
from recordio.features.specs.lists import VarLen
from recordio.formatting import format_name_list
from recordio.pipeline.core.source import Source
from recordio.pipeline.saving.record_rewriter import RecordRewriter, RecordSchema
from recordio.shards.discovery.declared_features import get_common_notes
from recordio.shards.manifest import Manifest


class ManifestBuilder:
    """Collects the schemas of the saved records. `stored_features` has those of each source."""

    def __init__(self, stored_features: Mapping[Source, Features]) -> None:
        self._stored_features = stored_features
        self._record_schemas: set[RecordSchema] = set()  # of the records that were encoded
        self._copied_sources: set[Source] = set()
        self._changed_keys: set[str] = set()
        self._has_opaque_payloads = False

    def add_copied_records(self) -> None:
        """Mark every source as one whose records may have been copied without decoding."""
        self._copied_sources.update(self._stored_features)

    def add_encoded_records(self, record_schemas: Collection[RecordSchema]) -> None:
        self._record_schemas.update(record_schemas)

    def add_rewritten_records(self, rewriter: RecordRewriter) -> None:
        self._record_schemas |= rewriter.record_schemas
        self._copied_sources |= rewriter.copied_sources
        self._changed_keys |= rewriter.changed_keys
        self._has_opaque_payloads |= rewriter.has_opaque_payloads

    def build_manifest(self, class_names: list[str] | None) -> Manifest:
        """Return a manifest with the specs, `class_names` and notes, but no shards yet."""
        features = {} if self._has_opaque_payloads else self._merge_schemas()
        shards = [shard for source in self._stored_features for shard in source.shards]
        notes = get_common_notes(
            [shard.sidecar.manifest if shard.sidecar else Manifest([]) for shard in shards]
        )
        # The notes "arrow" (column types of `import`) and "storing" (encoding options of `convert`)
        # no longer apply to values that were encoded again.
        if self._record_schemas:
            notes.pop("arrow", None)
        if any(isinstance(features.get(key), BytesSpec) for key in self._changed_keys):
            notes.pop("storing", None)
        # Specs that were inferred from a sample, and never checked by decoding, are not stored.
        is_unverified = not self._record_schemas and any(
            source.has_inferred_features for source in self._copied_sources
        )
        serialized = serialize_features(features) if features and not is_unverified else None
        return Manifest([], serialized, class_names, notes)

    def _merge_schemas(self) -> dict[str, Spec]:
        """Return the specs that read all records, or {} if copied records have conflicting ones."""
        record_specs: list[Mapping[str, Spec | None]] = [
            *(self._stored_features[source] for source in self._copied_sources),
            *map(dict, sorted(self._record_schemas, key=repr)),
        ]
        schema = Schema()
        for specs in record_specs:
            schema.add_record(specs)
        features = schema.get_features()
        for key, merged_spec in features.items():
            key_specs = {spec for specs in record_specs if (spec := specs.get(key))}
            loses_encoding = any(
                isinstance(spec, BytesSpec) and type(spec) is not type(merged_spec)
                for spec in key_specs
            )
            # VarLen("bytes") also stands for a key that is null in every record of a source.
            has_conflict = key in schema.conflicting_keys and (
                key in self._changed_keys or VarLen("bytes") not in key_specs
            )
            if loses_encoding or has_conflict:
                raise UsageError(
                    f"{key!r} is {format_name_list(sorted(map(repr, key_specs)), 3)} in different "
                    "records, and no single spec reads them all. Return one type and shape for it "
                    "from map(), or save those records separately."
                )
        return {} if schema.conflicting_keys else features
