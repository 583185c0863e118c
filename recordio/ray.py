"""Reads and writes TFRecord shards in Ray Data, verifying every CRC and without TensorFlow."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from recordio.arguments import import_optional, public_api, validate_choice
from recordio.features.columns.arrow import to_arrow
from recordio.features.schema import (
    Features,
    deserialize_features,
    merge_serialized_features,
    serialize_features,
    validate_features,
)
from recordio.features.specs.lists import VarLen
from recordio.features.stored_types import StoredTypeChecker
from recordio.pipeline.core.source import UNBOUNDED
from recordio.pipeline.execution.random_access import iterate_column_batches
from recordio.pipeline.sources.tfrecord import RecordSource
from recordio.shards.discovery.shard_search import ShardSet, open_shards
from recordio.shards.manifest import Manifest
from recordio.shards.shard import Shard
from recordio.shards.writing.base_writer import BaseWriter
from recordio.shards.writing.destination import (
    OutputDestination,
    resolve_compression,
    resolve_set_path,
)
from recordio.shards.writing.shard_set_writer import ShardLimits, ShardSetWriter
from recordio.shards.writing.shard_writer import StagedShard
from recordio.storage.store import Store
from recordio.types import Compression, OnError, PathLike, Paths, StorageOptions

if TYPE_CHECKING:
    import pyarrow as pa
    from ray.data import Dataset as RayDataset
    from ray.data._internal.execution.interfaces import TaskContext

_ray_data = import_optional("ray.data", "ray")
_pyarrow = import_optional("pyarrow", "ray")

_MIN_TASK_BYTES = 32 << 20


# Reading


class _SourceOptions(NamedTuple):
    """The arguments of RecordSource that follow the shards, as the driver resolved them."""

    features: Features
    skips_errors: bool
    has_inferred_features: bool
    is_stored_schema: bool  # the caller passed no features


class _ShardInfo(NamedTuple):
    shard: Shard
    record_count: int | None  # None if it is unknown without a scan
    is_splittable: bool  # several tasks can each read a range of its records


def _inspect_shard(shard: Shard, skips_errors: bool) -> _ShardInfo:
    record_count = shard.get_metadata_count(skips_errors)
    if record_count is None and not shard.compression and (index := shard.load_index()):
        record_count = len(index)
    if record_count is not None:
        record_count = shard.count_in_range(record_count)
    contradicts_manifest = bool(shard.manifest_entry) and not shard.has_manifest_size
    is_splittable = record_count is not None and not (contradicts_manifest or shard.compression)
    return _ShardInfo(shard.detach_from_set(), record_count, is_splittable)


def _read_tables(
    shard: Shard, options: _SourceOptions, start: int, stop: int
) -> Iterator[pa.Table]:
    """Yield the records of `shard` from index `start` up to `stop`, as Arrow tables."""
    source = RecordSource(ShardSet([shard]), *options)
    for batch in iterate_column_batches(source, start, stop, thread_count=1):
        yield _pyarrow.Table.from_batches([to_arrow(batch)])


class _Datasource(_ray_data.Datasource):  # type: ignore[misc,name-defined]
    """Reads all metadata in the constructor, because Ray calls `get_read_tasks` several times."""

    def __init__(self, shard_set: ShardSet, features: Features | None, skips_errors: bool) -> None:
        super().__init__()
        source = RecordSource(shard_set, features, skips_errors)
        self._options = _SourceOptions(
            source.features, skips_errors, source.has_inferred_features, features is None
        )
        self._shard_infos = [_inspect_shard(shard, skips_errors) for shard in shard_set.shards]

    def get_name(self) -> str:
        return "TFRecords"

    def estimate_inmemory_data_size(self) -> int:
        return sum(info.shard.file_info.size for info in self._shard_infos)

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: object = None
    ) -> list[object]:
        task_bytes = max(_MIN_TASK_BYTES, self.estimate_inmemory_data_size() // max(parallelism, 1))
        return [
            task
            for info in self._shard_infos
            for task in self._create_tasks(info, task_bytes, per_task_row_limit)
        ]

    def _create_tasks(
        self, info: _ShardInfo, task_bytes: int, max_row_count: int | None
    ) -> Iterator[object]:
        """Yield the ReadTasks of one shard: about `task_bytes` for each, if it can be split."""
        shard, record_count, is_splittable = info
        task_count = 1
        if is_splittable:
            task_count = max(1, min(record_count or 1, shard.file_info.size // task_bytes))
        for task_index in range(task_count):
            start, stop = 0, UNBOUNDED
            if record_count is not None:
                start = record_count * task_index // task_count
                stop = record_count * (task_index + 1) // task_count
            has_exact_count = record_count is not None and not self._options.skips_errors
            metadata = _ray_data.block.BlockMetadata(
                num_rows=stop - start if has_exact_count else None,
                size_bytes=shard.file_info.size // task_count,
                input_files=(shard.path,),
                exec_stats=None,
            )
            read_function = functools.partial(_read_tables, shard, self._options, start, stop)
            read_function.__name__ = "read_tfrecords"  # type: ignore[attr-defined]
            yield _ray_data.ReadTask(read_function, metadata, per_task_row_limit=max_row_count)


@public_api
def read_tfrecords(
    source: Paths,
    features: Features | None = None,
    *,
    split: str | None = None,
    on_error: OnError = "raise",
    allow_partial: bool = False,
    storage_options: StorageOptions = None,
    **read_arguments: object,
) -> RayDataset:
    """Return a Ray dataset with a column for each feature of the shards in `source`.

    `read_arguments` are passed to `ray.data.read_datasource`.
    """
    validate_choice("on_error", on_error, "raise", "skip")
    shard_set = open_shards(source, split, allow_partial, storage_options)
    features = None if features is None else validate_features(features)
    datasource = _Datasource(shard_set, features, skips_errors=on_error == "skip")
    dataset: RayDataset = _ray_data.read_datasource(datasource, **read_arguments)
    return dataset


# Writing

# The destination of each write that runs on this driver, by staging directory. A datasink cannot
# hold its destination, because it is pickled and a destination contains a lock.
_active_destinations: dict[str, OutputDestination] = {}


class _WriteResult(NamedTuple):
    """The shard that one write task staged, and the manifest that describes it."""

    shard: StagedShard
    manifest: Manifest


@dataclass
class _TaskDestination:
    """A ShardSetDestination that stores the task's result, and leaves the commit to the driver."""

    store: Store
    path: str
    staging_directory: str
    result: _WriteResult | None = None

    def commit_shards(self, shards: list[StagedShard], manifest: Manifest) -> list[str]:
        self.result = _WriteResult(shards[0], manifest)
        return []

    def discard(self) -> None:
        """Do nothing, because the driver removes the staging directory."""


def _merge_manifests(manifests: list[Manifest]) -> Manifest:
    """Return one manifest for all tasks. Raise UsageError if a key's type differs among them."""
    type_checker = StoredTypeChecker()
    for manifest in manifests:
        specs = deserialize_features(manifest.features or {})
        # VarLen("bytes") is also the spec of a key that is always null, which matches any type.
        typed_specs = {key: spec for key, spec in specs.items() if spec != VarLen("bytes")}
        type_checker.add_record(typed_specs)
    features = merge_serialized_features([manifest.features for manifest in manifests])
    return replace(manifests[0], features=serialize_features(features) if features else None)


class _Datasink(_ray_data.Datasink):  # type: ignore[misc,name-defined]
    """Stages one shard in each write task, and commits them all on the driver."""

    def __init__(
        self, destination: _TaskDestination, compression: str | None, features: Features | None
    ) -> None:
        self._destination = destination
        self._compression = compression
        self._features = features

    def _stage_shard(self, blocks: Iterable[pa.Table]) -> _WriteResult:
        destination = replace(self._destination)  # a copy, to receive this shard's result

        def create_set_writer() -> ShardSetWriter:
            return ShardSetWriter(destination, ShardLimits(shard_count=1), self._compression)

        with BaseWriter(self._features, None, create_set_writer) as writer:
            for block in blocks:
                if len(block):
                    writer.write_batch(block)
        assert destination.result
        return destination.result

    def write(self, blocks: Iterable[pa.Table], context: TaskContext) -> object:
        """Stage `blocks` under a unique name, without a commit, because Ray may retry the task."""
        return context.task_idx, self._stage_shard(blocks)

    def on_write_complete(self, write_result: Any) -> None:
        """Commit the nonempty shards in task order, or one empty shard if there are no records."""
        indexed_results = sorted(write_result.write_returns, key=lambda pair: pair[0])
        results = [result for _, result in indexed_results if result.shard.manifest_entry.records]
        results = results or [self._stage_shard([])]
        manifest = _merge_manifests([result.manifest for result in results])
        destination = _active_destinations[self._destination.staging_directory]
        destination.commit_shards([result.shard for result in results], manifest)


@public_api
def write_tfrecords(
    dataset: RayDataset,
    path: PathLike,
    *,
    compression: Compression | None = None,
    features: Features | None = None,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
    **write_arguments: Any,
) -> None:
    """Write `dataset` as `path-00000-of-0000m`, one shard for each write task, in one commit.

    `write_arguments` are passed to `dataset.write_datasink`.
    """
    path = resolve_set_path(path, "data", storage_options)
    resolved_compression = resolve_compression(path, compression)
    with OutputDestination(
        path, is_numbered=True, overwrite=overwrite, storage_options=storage_options
    ) as destination:
        staging_directory = destination.store.get_absolute_path(destination.staging_directory)
        task_destination = _TaskDestination(destination.store, destination.path, staging_directory)
        datasink = _Datasink(task_destination, resolved_compression, features)
        _active_destinations[staging_directory] = destination
        try:
            dataset.write_datasink(datasink, **write_arguments)
        finally:
            del _active_destinations[staging_directory]
