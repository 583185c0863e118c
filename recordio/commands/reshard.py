"""Merges, splits, recompresses and shuffles shards by copying frames without parsing them."""

import itertools
import operator
import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from recordio.arguments import check_output_path, public_api, reject_option, validate_integer
from recordio.commands.count import get_index_with_progress
from recordio.concurrency.task_runner import TaskContext, run_tasks
from recordio.errors import StorageError
from recordio.features.columns.indexing import compute_offsets
from recordio.format.scanner import FrameBlock
from recordio.formatting import format_option
from recordio.kernels.records.frame_reading import LENGTH
from recordio.kernels.records.framing import TAG_BITS
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.source import ReadOptions, SourceJob
from recordio.pipeline.core.stage import Stage
from recordio.pipeline.frame_access.frame_source import FrameSource
from recordio.pipeline.stages.interleave import Interleave
from recordio.pipeline.stages.shuffle import Shuffle
from recordio.pipeline.stages.slicing import Select
from recordio.reports import WriteReport
from recordio.shards.discovery.declared_features import build_inherited_manifest, load_features
from recordio.shards.discovery.shard_search import ShardSet, open_shards
from recordio.shards.index import ShardIndex
from recordio.shards.shard import Shard
from recordio.shards.writing.destination import (
    OutputDestination,
    resolve_compression,
    resolve_set_path,
)
from recordio.shards.writing.shard_set_writer import ShardLimits
from recordio.shards.writing.shard_writer import StagedShard, write_shard
from recordio.storage.paths import join_path, redact_url
from recordio.storage.store import Store
from recordio.types import Array, Compression, Ints, PathLike, Paths, StorageOptions

# Positions are processed in chunks, each of which covers about this many bytes on average.
_CHUNK_BYTES = 8 << 20
_MAX_CHUNK_RECORD_COUNT = 1 << 16
_MAX_BLOCK_BYTES = 2 * _CHUNK_BYTES  # a chunk of unusually large records is read in several blocks


@public_api
def reshard(
    source: Paths,
    out: PathLike,
    *,
    shards: int | None = None,
    max_bytes: int | None = None,
    max_records: int | None = None,
    compression: Compression | None = None,
    shuffle: bool = False,
    seed: int | None = None,
    dedupe: bool = False,
    dedupe_images: bool = False,
    split: str | None = None,
    allow_partial: bool = False,
    overwrite: bool = False,
    threads: int | None = None,
    ray: bool | str = False,
    storage_options: StorageOptions = None,
) -> WriteReport:
    """Copy the records to the shards `out-00000-of-0000m`, in order or globally shuffled.

    `shards`, `max_bytes` and `max_records` are as for `ShardedWriter`. If `out` is a directory, the
    shards are named after their split. `seed` (default 0) requires `shuffle`. `dedupe` drops each
    record whose bytes equal an earlier record's. `dedupe_images` also drops each record with a
    single image that equals an earlier record's.
    """
    check_output_path(out)
    if not shuffle:
        reject_option("seed", seed, f"without {format_option('shuffle', True)}")
    seed = 0 if seed is None else validate_integer("seed", seed)
    shard_count, max_bytes, max_records = ShardLimits.from_arguments(shards, max_bytes, max_records)
    shard_set = open_shards(source, split, allow_partial, storage_options)
    manifest = build_inherited_manifest(shard_set)
    splits = {shard.split for shard in shard_set.shards}
    common_split = splits.pop() if len(splits) == 1 else None
    path = resolve_set_path(out, common_split or "data", storage_options)
    compression_name = resolve_compression(path, compression)

    with OutputDestination(
        path,
        is_numbered=True,
        overwrite=overwrite,
        storage_options=storage_options,
        sources=shard_set.shards,
    ) as destination:
        writer = _StagingWriter(destination.store, destination.staging_directory)
        frames, indexes = _open_for_random_access(shard_set.shards, writer, threads, ray)
        input_count = int(frames.record_counts.sum())
        input_bytes = sum(index.uncompressed_size for index in indexes)
        records_per_chunk = _CHUNK_BYTES * input_count // (input_bytes + 1)
        records_per_chunk = max(1, min(_MAX_CHUNK_RECORD_COUNT, records_per_chunk))

        # `order` maps each output position to an input record.
        order: Stage = Interleave(frames)
        unique_positions = None
        if dedupe or dedupe_images:
            duplicates = _find_duplicates(
                shard_set, frames, dedupe_images, records_per_chunk, threads, ray
            )
            unique_positions = np.delete(np.arange(input_count), duplicates)
            order = Select(order, unique_positions)
        shuffle_stage = Shuffle(order, seed, reshuffle=True) if shuffle else None
        if shuffle_stage is not None:
            order = shuffle_stage
        output_count = input_count if unique_positions is None else len(unique_positions)

        if shard_count:
            boundaries = [output_count * i // shard_count for i in range(shard_count + 1)]
        else:
            boundaries = _compute_boundaries(
                indexes, unique_positions, shuffle_stage, max_bytes, max_records
            )
        copier = _ShardCopier(frames, order, writer, compression_name, records_per_chunk)
        tasks = [range(start, stop) for start, stop in itertools.pairwise(boundaries)]
        record_counts = [len(positions) for positions in tasks]
        staged_shards = run_tasks(
            copier, tasks, record_counts, "Writing", unit=" records", threads=threads, ray=ray
        )
        paths = destination.commit_shards(staged_shards, manifest)

    report: WriteReport = {"records": output_count, "files": [*map(redact_url, paths)]}
    if unique_positions is not None:
        report["duplicates"] = input_count - output_count
    return report


@dataclass(frozen=True)
class _StagingWriter:
    """Writes shards to the staging directory. Names are random, since Ray can run a task twice."""

    store: Store
    directory: str

    def write_blocks(
        self, blocks: Iterator[FrameBlock], compression: str | None, context: TaskContext
    ) -> StagedShard:
        name = f"{os.urandom(8).hex()}.part"
        return write_shard(
            self.store, self.directory, name, compression, blocks, context.thread_count
        )

    def prepare_input(self, shard: Shard, context: TaskContext) -> StagedShard | ShardIndex:
        """Return the index of `shard`, or an uncompressed copy if it is compressed or sliced."""
        if not (shard.compression or shard.record_range):
            return get_index_with_progress(shard, context)

        def iter_blocks() -> Iterator[FrameBlock]:
            for block in shard.iter_blocks():
                context.report_progress(shard.estimate_stored_size(block))
                yield block

        return self.write_blocks(iter_blocks(), None, context)

    def open_staged_shard(self, staged_shard: StagedShard) -> Shard:
        file_info = self.store.stat(join_path(self.directory, staged_shard.manifest_entry.name))
        if file_info is None:
            raise StorageError(
                f"A file that a worker wrote to {redact_url(self.directory)} is not visible here. "
                "All nodes must share that directory."
            )
        return Shard(self.store, file_info)


@dataclass(frozen=True)
class _ShardCopier:
    """The task function that writes one output shard, from a range of positions of `order`."""

    frames: FrameSource
    order: Stage
    writer: _StagingWriter
    compression: str | None
    records_per_chunk: int

    def __call__(self, positions: range, context: TaskContext) -> StagedShard:
        def iter_blocks() -> Iterator[FrameBlock]:
            chunks = _iter_position_chunks(positions, self.records_per_chunk)
            for block in _read_blocks(self.frames, self.order, chunks, context.thread_count):
                yield block
                context.report_progress(len(block))

        return self.writer.write_blocks(iter_blocks(), self.compression, context)


def _open_for_random_access(
    shards: list[Shard], writer: _StagingWriter, threads: int | None, ray: bool | str
) -> tuple[FrameSource, list[ShardIndex]]:
    """Index `shards`. Compressed and sliced ones are first copied to the staging directory."""
    tasks = [shard.detach_from_set() for shard in shards]
    file_sizes = [shard.file_info.size for shard in shards]
    results = run_tasks(
        writer.prepare_input, tasks, file_sizes, "Indexing", threads=threads, ray=ray
    )
    input_shards, indexes = [], []
    for shard, result in zip(tasks, results, strict=True):
        if isinstance(result, StagedShard):
            input_shards.append(writer.open_staged_shard(result))
            indexes.append(ShardIndex(result.index_entries))
        else:
            input_shards.append(shard)
            indexes.append(result)
    frames = FrameSource(input_shards)
    for shard_index, index in enumerate(indexes):
        frames.catalog.store_index(shard_index, index)
    return frames, indexes


def _iter_position_chunks(positions: range, records_per_chunk: int) -> Iterator[Ints]:
    for start in positions[::records_per_chunk]:
        yield np.arange(start, min(start + records_per_chunk, positions.stop))


def _read_blocks(
    frames: FrameSource, order: Stage, position_chunks: Iterable[Ints], thread_count: int
) -> Iterator[FrameBlock]:
    """Yield the frames at the given positions of `order`, in blocks of bounded size."""
    # A `FrameReader` divides its file descriptor limit by the thread count. A count of at least 8
    # leaves descriptors for the concurrent tasks.
    with closing(ExecutionContext(max(thread_count, 8))) as context:
        for positions in position_chunks:
            job = order.plan_round(context, 0, positions, ReadOptions())
            assert isinstance(job, SourceJob)
            block_ids = job.rows[:, LENGTH].cumsum() // _MAX_BLOCK_BYTES
            block_starts = np.flatnonzero(np.diff(block_ids)) + 1
            for start, stop in itertools.pairwise([0, *block_starts.tolist(), len(job)]):
                yield frames.read_stored_frames(context, job.select_rows(slice(start, stop)))


def _compute_boundaries(
    indexes: list[ShardIndex],
    selected_positions: Ints | None,
    shuffle_stage: Shuffle | None,
    max_bytes: int,
    max_records: int,
) -> list[int]:
    """Return the first position of each output shard, followed by the record count.

    Each shard has at least one record, and as many more as `max_bytes` and `max_records` allow.
    """
    frame_sizes = np.concatenate(
        [np.diff(index.entries >> TAG_BITS).astype(np.uint32) for index in indexes]
    )
    if selected_positions is not None:
        frame_sizes = frame_sizes[selected_positions]
    record_count = len(frame_sizes)

    boundaries = [0]
    shard_bytes = 0  # the size of the current shard before the chunk
    for positions in _iter_position_chunks(range(record_count), _MAX_CHUNK_RECORD_COUNT):
        chunk_start = int(positions[0])
        chunk_stop = chunk_start + len(positions)
        if shuffle_stage is not None:
            positions = shuffle_stage.permute_positions(0, record_count, positions)
        # The size of the current shard if it ended after each record of the chunk.
        end_offsets = frame_sizes[positions].cumsum(dtype=np.int64) + shard_bytes
        while True:
            shard_start = boundaries[-1]
            byte_limit_stop = chunk_start + int(end_offsets.searchsorted(max_bytes, "right"))
            shard_stop = max(shard_start + 1, min(byte_limit_stop, shard_start + max_records))
            if shard_stop >= chunk_stop:
                break
            boundaries.append(shard_stop)
            # Make `end_offsets` relative to the start of the new shard.
            if shard_stop > chunk_start:
                end_offsets -= end_offsets[shard_stop - chunk_start - 1]
            else:
                end_offsets -= shard_bytes
        shard_bytes = int(end_offsets[-1])
    return [*boundaries, record_count]


def _find_duplicates(
    shard_set: ShardSet,
    frames: FrameSource,
    compare_images: bool,
    records_per_chunk: int,
    threads: int | None,
    ray: bool | str,
) -> Ints:
    """Return the positions of the records that repeat an earlier record's payload or image."""
    from recordio.analysis.content_checks import DeclaredSchema
    from recordio.analysis.duplicates import DuplicateFinder
    from recordio.analysis.profiler import ScanOptions, profile_dataset

    schema = DeclaredSchema(load_features(shard_set) or {}, {})
    options = ScanOptions(schema=schema, hash_only=True, hash_images=compare_images)
    profiles = profile_dataset(ShardSet(list(frames.shards), []), options, threads, ray).shards
    if not any(profile.image_hash_count for profile in profiles):
        reject_option("dedupe_images", compare_images, "because no record has exactly one image")
    finder = DuplicateFinder(profiles)
    shard_offsets = compute_offsets(frames.record_counts)

    def get_positions(hash_indices: Ints) -> Ints:
        shard_indices, record_indices = finder.locate_records(hash_indices)
        return shard_offsets[shard_indices] + record_indices

    duplicates = get_positions(finder.duplicate_indices)
    if compare_images:
        return duplicates
    originals = get_positions(finder.original_indices)
    return duplicates[_compare_payloads(frames, duplicates, originals, records_per_chunk)]


def _compare_payloads(
    frames: FrameSource, left: Ints, right: Ints, records_per_chunk: int
) -> Array:
    """Return whether the records at each pair of positions are equal, as hashes can collide."""

    def read_payloads(positions: Ints) -> Iterator[bytes]:
        starts = range(0, len(positions), records_per_chunk)
        chunks = (positions[start : start + records_per_chunk] for start in starts)
        for block in _read_blocks(frames, Interleave(frames), chunks, 1):
            yield from block.iter_payloads()

    return np.fromiter(map(operator.eq, read_payloads(left), read_payloads(right)), bool)
