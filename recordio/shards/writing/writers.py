"""The public writers: `Writer` for one file, and `ShardedWriter` for a numbered set."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from recordio.arguments import public_api
from recordio.errors import UsageError
from recordio.features import schema
from recordio.features.class_names import merge_class_names
from recordio.features.images.base import BaseImageSpec
from recordio.features.schema import Features
from recordio.features.schema_inference import SchemaInferrer
from recordio.features.specs.arrays import Raw
from recordio.features.specs.base import Spec
from recordio.features.specs.lists import FeatureList, VarLen
from recordio.kernels.records.protobuf_wire import BYTES, FLOAT
from recordio.shards.discovery.shard_search import open_shards
from recordio.shards.manifest import Manifest
from recordio.shards.shard import Shard
from recordio.shards.writing.base_writer import BaseWriter
from recordio.shards.writing.derived_files import get_sidecar_names
from recordio.shards.writing.destination import (
    OutputDestination,
    normalize_compression,
    resolve_compression,
)
from recordio.shards.writing.shard_set_writer import ShardLimits, ShardSetWriter
from recordio.types import Compression, PathLike, StorageOptions


class Writer(BaseWriter):
    """Writes one TFRecord file, which appears atomically and durably when the writer closes.

    A writer is thread-safe. Each process needs a separate writer, such as one for each of
    `train-00000-of-00002` and `train-00001-of-00002`.

    compression: "none", "gzip" or "zlib". The default depends on the extension: `.gz` is gzip.
    features: specs for some or all keys. They determine how values are stored, and readers use
        them by default.
    append: verify the existing file, and add records to it.
    overwrite: replace an existing file.
    """

    @public_api
    def __init__(
        self,
        path: PathLike,
        *,
        compression: Compression | None = None,
        features: Features | None = None,
        class_names: Sequence[str] | None = None,
        append: bool = False,
        overwrite: bool = False,
        storage_options: StorageOptions = None,
    ) -> None:
        if append and overwrite:
            raise UsageError("Pass append=True or overwrite=True, not both.")
        normalize_compression(compression)  # validate it before any file is created
        existing_shard: Shard | None = None

        def open_for_writing() -> ShardSetWriter:
            compression_name = resolve_compression(path, compression)
            destination = OutputDestination(
                path, is_numbered=False, overwrite=overwrite, storage_options=storage_options
            )
            return ShardSetWriter(destination, ShardLimits(shard_count=1), compression_name)

        def open_for_appending() -> ShardSetWriter:
            nonlocal existing_shard
            # Lock the file before opening it, or another writer's records could be lost.
            destination = OutputDestination(
                path, is_numbered=False, overwrite=True, storage_options=storage_options
            )
            try:
                if destination.has_existing_shards:
                    shard_set = open_shards(destination.path, storage_options=storage_options)
                    existing_shard = shard_set.shards[0]
                    _check_standalone(existing_shard)
                compression_name = _resolve_append_compression(path, existing_shard, compression)
                return ShardSetWriter(destination, ShardLimits(shard_count=1), compression_name)
            except BaseException:
                destination.discard()
                raise

        super().__init__(features, class_names, open_for_appending if append else open_for_writing)
        if existing_shard:
            try:
                self._copy_existing_records(existing_shard)
            except BaseException:
                self.abort()
                raise

    def _copy_existing_records(self, shard: Shard) -> None:
        """Verify and copy the records, so that a failed append leaves the file unchanged."""
        manifest = shard.sidecar.manifest if shard.sidecar else Manifest([])
        name_lists = [(shard.path, manifest.class_names), ("this writer", self._class_names)]
        self._class_names = merge_class_names(
            ((owner, names) for owner, names in name_lists if names),
            "Keep the existing class_names in their order, and add new ones after them.",
        )
        specs = schema.deserialize_features(manifest.features or {})
        # A manifest also has VarLen("bytes") for a key that is null in every record.
        needs_inference = not specs or VarLen("bytes") in specs.values()
        inferrer = SchemaInferrer()
        record_count = 0
        for block in shard.iter_blocks():
            self._get_set_writer().add_block(block)
            record_count += len(block)
            if needs_inference and not inferrer.first_error:
                inferrer.parse(block.data, block.bounds)
        self._add_existing_types(inferrer.schema.get_typed_specs() if needs_inference else specs)
        if specs:
            self._inferred_schema.add_record(specs)
            inherited_specs = {key: spec for key, spec in specs.items() if _needs_declaration(spec)}
            self._declared_specs = inherited_specs | self._declared_specs
        elif record_count:
            self._is_schema_complete = False

    def _add_existing_types(self, specs: Features) -> None:
        """Require new records, and their empty lists, to have the types of the existing records."""
        self._type_checker.add_record(specs)
        self._type_checker.add_record(self._declared_specs)
        dtype_by_kind = {BYTES: object, FLOAT: np.float32}
        for key, spec in specs.items():
            self._empty_arrays[key] = np.empty(0, dtype_by_kind.get(spec.layout.kind, np.int64))


def _needs_declaration(spec: Spec) -> bool:
    """Return whether a writer cannot infer `spec` from the values that it receives."""
    is_text = getattr(spec, "dtype", "") == "str"
    return is_text or isinstance(spec, Raw | BaseImageSpec | FeatureList)


def _check_standalone(shard: Shard) -> None:
    sidecar = shard.sidecar
    if sidecar and sidecar.file_info.name not in get_sidecar_names(shard.file_info.name):
        raise UsageError(
            f"append=True needs a standalone file, but {shard.path!r} is one shard of a set that "
            "has metadata. Use `recordio reshard` to add records to a set."
        )


def _resolve_append_compression(
    path: PathLike, existing_shard: Shard | None, compression: str | None
) -> str | None:
    if existing_shard is None or not existing_shard.file_info.size:
        return resolve_compression(path, compression)
    existing_compression = existing_shard.compression
    if compression is not None and normalize_compression(compression) != existing_compression:
        raise UsageError(
            f"compression={compression!r} differs from the existing file's compression, "
            f"{existing_compression or 'none'!r}. Omit compression to append."
        )
    return normalize_compression(existing_compression)


class ShardedWriter(BaseWriter):
    """Writes the set `path-00000-of-0000m`. All shards appear atomically when the writer closes.

    shards: the number of shards. Records are assigned round-robin, unless `write` is called with
        `shard=`.
    max_bytes, max_records: instead of `shards`, start a new shard at this uncompressed size or
        record count. The default is 256 MB for each shard.

    The other arguments are as for `Writer`.
    """

    @public_api
    def __init__(
        self,
        path: PathLike,
        shards: int | None = None,
        *,
        max_bytes: int | None = None,
        max_records: int | None = None,
        compression: Compression | None = None,
        features: Features | None = None,
        class_names: Sequence[str] | None = None,
        overwrite: bool = False,
        storage_options: StorageOptions = None,
    ) -> None:
        limits = ShardLimits.from_arguments(shards, max_bytes, max_records)
        compression_name = resolve_compression(path, compression)

        def open_set_writer() -> ShardSetWriter:
            destination = OutputDestination(
                path, is_numbered=True, overwrite=overwrite, storage_options=storage_options
            )
            return ShardSetWriter(destination, limits, compression_name)

        super().__init__(features, class_names, open_set_writer)
