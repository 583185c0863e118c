"""Copies every intact record out of corrupt shards."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

from recordio.analysis.problems import MAX_PROBLEM_COUNT, describe_corrupt_range
from recordio.arguments import check_output_path, public_api
from recordio.concurrency.task_runner import TaskContext, run_tasks
from recordio.errors import DataError
from recordio.format.scanner import CorruptRange, FrameBlock
from recordio.reports import RepairReport, SkippedRange
from recordio.shards.discovery.declared_features import build_inherited_manifest
from recordio.shards.discovery.set_validation import group_by_set
from recordio.shards.discovery.shard_search import ShardSet, discover_shards
from recordio.shards.manifest import Manifest
from recordio.shards.names import parse_shard_name
from recordio.shards.shard import Shard
from recordio.shards.writing.destination import (
    UNSUPPORTED_COMPRESSION_EXTENSIONS,
    OutputDestination,
    infer_compression,
    resolve_compression,
)
from recordio.shards.writing.shard_writer import StagedShard, write_shard
from recordio.shards.writing.transaction import commit_transactions
from recordio.storage.paths import join_path, redact_url, split_path
from recordio.storage.resolver import list_paths, resolve_store
from recordio.storage.store import Store
from recordio.types import PathLike, Paths, StorageOptions


class _OutputPath(NamedTuple):
    """Where one set is written: the file `path`, or the shards `PATH-00000-of-0000mSUFFIX`."""

    path: str
    is_sharded: bool = False
    suffix: str = ""


class _RepairTask(NamedTuple):
    shard: Shard
    store: Store
    staging_directory: str
    staged_name: str
    final_name: str  # its extension can select the compression


@dataclass
class _SkippedData:
    """The corrupt ranges of one shard. `ranges` has only the first `MAX_PROBLEM_COUNT`."""

    ranges: list[SkippedRange] = field(default_factory=list)
    range_count: int = 0
    byte_count: int = 0

    def add_range(self, corrupt_range: CorruptRange, path: str) -> None:
        self.range_count += 1
        self.byte_count += corrupt_range.end - corrupt_range.offset
        if len(self.ranges) < MAX_PROBLEM_COUNT:
            problem = describe_corrupt_range(corrupt_range, path)
            self.ranges.append({**problem, "end": corrupt_range.end})


@public_api
def repair(
    source: Paths,
    out: PathLike,
    *,
    split: str | None = None,
    overwrite: bool = False,
    threads: int | None = None,
    storage_options: StorageOptions = None,
) -> RepairReport:
    """Copy the intact records to `out`: a file if `source` is one file, or else a directory.

    The shards keep their names, except that a set with missing shards is renumbered. In the report,
    "lost" lists the first 10,000 corrupt byte ranges, each from "offset" up to "end". `source` is
    never modified.
    """
    check_output_path(out)
    sources = list_paths(source)
    shard_set = discover_shards(sources, split, storage_options, allow_multiple_splits=True)
    output_paths = _resolve_output_paths(sources, shard_set, out, storage_options)
    shard_groups = group_by_set(shard_set.shards)

    with ExitStack() as stack:
        destinations = [
            stack.enter_context(
                OutputDestination(
                    path, is_sharded, overwrite, storage_options, suffix, shard_set.shards
                )
            )
            for path, is_sharded, suffix in output_paths
        ]
        tasks = [
            _RepairTask(
                shard,
                destination.store,
                destination.staging_directory,
                f"{shard_index}.part",
                destination.get_final_names(1)[0],
            )
            for shards, destination in zip(shard_groups, destinations, strict=True)
            for shard_index, shard in enumerate(shards)
        ]
        file_sizes = [task.shard.file_info.size for task in tasks]
        results = run_tasks(_repair_shard, tasks, file_sizes, "Repairing", threads=threads)

        remaining_shards = (staged_shard for staged_shard, _ in results)
        written_paths = []
        for shards, destination in zip(shard_groups, destinations, strict=True):
            staged_shards = [next(remaining_shards) for _ in shards]
            written_paths += destination.add_shards(
                staged_shards, _copy_manifest(shards, shard_set)
            )
        commit_transactions([destination.transaction for destination in destinations])

    skipped_data = [skipped for _, skipped in results]
    return {
        "records": sum(staged_shard.manifest_entry.records for staged_shard, _ in results),
        "files": [redact_url(path) for path in written_paths],
        "lost": [entry for skipped in skipped_data for entry in skipped.ranges][:MAX_PROBLEM_COUNT],
        "losses": sum(skipped.range_count for skipped in skipped_data),
        "lost_bytes": sum(skipped.byte_count for skipped in skipped_data),
        "missing": [str(error.path) for error in shard_set.errors if error.kind == "missing_shard"],
    }


def _resolve_output_paths(
    sources: list[PathLike], shard_set: ShardSet, out: PathLike, storage_options: StorageOptions
) -> list[_OutputPath]:
    """Return the output of each set of `shard_set`, mirroring the source's directory tree."""
    store, output_path = resolve_store(out, storage_options)
    existing_output = store.stat(output_path)
    is_directory = output_path.endswith("/") or (existing_output and existing_output.is_directory)
    source_paths = [resolve_store(source, storage_options)[1] for source in sources]
    shard_paths = [shard.file_info.final_path for shard in shard_set.shards]
    is_single_file = len(source_paths) == 1 and source_paths == shard_paths
    if is_single_file and not is_directory:
        resolve_compression(output_path, None)  # rejects an unsupported extension
        return [_OutputPath(output_path)]
    if not shard_set.shards:
        raise shard_set.errors[0]

    source_directories = [join_path(shard.file_info.directory, "") for shard in shard_set.shards]
    source_root = os.path.commonprefix(source_directories).rpartition("/")[0]
    output_paths = []
    for shards in group_by_set(shard_set.shards):
        source_directory, name = split_path(shards[0].file_info.final_path)
        directory = join_path(output_path, source_directory.removeprefix(source_root).lstrip("/"))
        stem, extension = os.path.splitext(name)
        if extension.lower() in UNSUPPORTED_COMPRESSION_EXTENSIONS:
            name = f"{stem}.gz"
        shard_name = None if is_single_file else parse_shard_name(name)
        if shard_name:
            prefix = join_path(directory, shard_name.prefix)
            output_paths.append(_OutputPath(prefix, is_sharded=True, suffix=shard_name.suffix))
        else:
            output_paths.append(_OutputPath(join_path(directory, name)))
    return output_paths


def _repair_shard(task: _RepairTask, context: TaskContext) -> tuple[StagedShard, _SkippedData]:
    shard = task.shard
    skipped_data = _SkippedData()

    def iter_intact_blocks() -> Iterator[FrameBlock]:
        for event in shard.iter_events(recover=True):
            if isinstance(event, FrameBlock):
                context.report_progress(shard.estimate_stored_size(event))
                yield event
            else:
                skipped_data.add_range(event, shard.path)

    # gzip replaces the compression formats that can only be read.
    source_compression = shard.compression if shard.compression in (None, "zlib") else "gzip"
    staged_shard = write_shard(
        task.store,
        task.staging_directory,
        task.staged_name,
        infer_compression(task.final_name) or source_compression,
        iter_intact_blocks(),
        context.thread_count,
    )
    return staged_shard, skipped_data


def _copy_manifest(shards: list[Shard], shard_set: ShardSet) -> Manifest:
    """Return the metadata of `shards`. Invalid metadata is dropped, and is not an error."""
    directory = shards[0].file_info.directory
    try:
        tfds_metadata = [entry for entry in shard_set.tfds_metadata if entry.directory == directory]
        return build_inherited_manifest(ShardSet(shards, [], tfds_metadata))
    except DataError:
        return Manifest([])
