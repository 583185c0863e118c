"""Finds the file offset or memory address of each record that an iteration reads."""

import functools
import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from recordio.concurrency.thread_pool import IO_THREAD_COUNT, map_in_order
from recordio.features.columns.indexing import group_indices_by_value
from recordio.format.scanner import FrameBlock
from recordio.kernels.compiler.jit import bind_kernel, get_array_address
from recordio.kernels.records.frame_reading import (
    FRAME_COLUMN_COUNT,
    INDEX_PATH_OFFSET,
    RECORD,
    SHARD,
    FrameTable,
    IndexFileTable,
    IndexTable,
    locate_frames,
    locate_frames_in_index_files,
)
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.source import UNBOUNDED, BufferReference, ReadOptions
from recordio.pipeline.frame_access.frame_buffer import FrameBuffer
from recordio.pipeline.frame_access.read_strategies import (
    FileStrategy,
    RangeStrategy,
    ReadStrategy,
    StreamStrategy,
)
from recordio.pipeline.frame_access.shard_catalog import ShardCatalog
from recordio.pipeline.frame_access.streams import (
    ShardCursor,
    StreamReader,
    create_missing_record_range,
)
from recordio.shards.index import ShardIndex
from recordio.shards.shard import Shard
from recordio.storage import disk_cache
from recordio.storage.store import build_file_changed_error
from recordio.types import Ints, IntTable

T = TypeVar("T")

_INDEX_ENTRY_BYTES = 8
_MAX_INDEX_READ_BYTES = 1 << 16
_MAX_FILES_CHECKED_PER_ROUND = 16
_logger = logging.getLogger("recordio")


class _Scan(NamedTuple):
    """An unfinished scan of a shard, and the part of the index that it has built."""

    cursor: ShardCursor
    partial_index: ShardIndex


class _StrategyTable:
    """The read strategy of each shard, also as arrays, so that one kernel call serves all rows."""

    def __init__(self, shard_count: int) -> None:
        self.by_shard: dict[int, ReadStrategy] = {}
        self.is_final = np.zeros(shard_count, bool)
        self.is_file = np.zeros(shard_count, bool)
        self.is_stream = np.zeros(shard_count, bool)
        self.index_table: IndexTable = np.zeros((shard_count, 3), np.int64)
        # Whether `locate_frames` alone finds the shard's frames, now and in all later rounds.
        self.is_directly_readable = [False] * shard_count

    def set_strategy(self, shard_index: int, strategy: ReadStrategy, record_count: int) -> None:
        entries = strategy.index_entries
        is_file = isinstance(strategy, FileStrategy)
        self.by_shard[shard_index] = strategy
        self.is_final[shard_index] = strategy.is_final
        self.is_file[shard_index] = is_file
        self.is_stream[shard_index] = isinstance(strategy, StreamStrategy)
        self.is_directly_readable[shard_index] = (
            is_file and strategy.is_final and entries is not None
        )
        path_offset = strategy.path_offset if isinstance(strategy, FileStrategy) else -1
        entries_address = 0
        if entries is not None:
            entries_address = get_array_address(entries)
            record_count = len(entries) - 1
        self.index_table[shard_index] = entries_address, record_count, path_offset


class Locator:
    """Turns shard and record indices into the frame tables that `FrameReader` reads.

    It indexes each shard only as far as needed, and chooses a `ReadStrategy` for it. Each iteration
    has its own locator.
    """

    def __init__(self, context: ExecutionContext, catalog: ShardCatalog) -> None:
        self._catalog = catalog
        self._shards = catalog.shards
        self._scans: dict[int, _Scan] = {}
        self._frame_buffer = FrameBuffer()
        self._stream_reader = StreamReader(catalog, self._frame_buffer)
        context.round_callbacks.append(self._frame_buffer.finish_round)
        self._sequential_strategies = _StrategyTable(len(self._shards))
        self._random_access_strategies = _StrategyTable(len(self._shards))
        self._index_files: IndexFileTable | None = None  # None if no shard uses one
        self._has_cache_capacity: bool | None = None  # None until it is needed
        self._change_check_offset = 0

    @property
    def is_scanning(self) -> bool:
        return bool(self._scans)

    def bind_single_record(
        self, indices: IntTable, frames: FrameTable
    ) -> tuple[Callable[[], int], list[bool]]:
        """Return a function that locates one record, and for each shard whether it applies.

        The function reads a shard index and a record index from the two rows of `indices`, and
        fills in the only row of `frames`.
        """
        strategies = self._random_access_strategies
        locate_record = bind_kernel(locate_frames, *indices, strategies.index_table, frames)
        return locate_record, strategies.is_directly_readable

    def index_shard(
        self, context: ExecutionContext, shard_index: int, limit: int, retain_blocks: bool = False
    ) -> ShardIndex:
        """Return an index of the shard that is complete or has at least `limit` records.

        With `retain_blocks`, the blocks that a scan of a stream reads are kept for later use.
        """
        catalog = self._catalog
        shard = self._shards[shard_index]
        if shard_index not in self._scans:
            if (complete_index := catalog.load_index(shard_index)) is not None:
                return complete_index
            self._scans[shard_index] = _Scan(
                ShardCursor(context, shard, catalog.recover), ShardIndex()
            )
        elif shard_index in catalog.indexes and shard.supports_direct_reads:
            del self._scans[shard_index]  # Another iteration finished its scan first.
            return catalog.indexes[shard_index]
        cursor, index = self._scans[shard_index]
        if 0 <= catalog.record_counts[shard_index] <= limit:
            limit = UNBOUNDED  # Scan to the end of the file, which verifies the record count.
        while len(index) < limit:
            context.raise_if_cancelled()
            event = cursor.read_event()
            if event is None:
                self._finish_scan(shard_index, index)
                break
            index.add_event(event)
            if not isinstance(event, FrameBlock):
                catalog.add_corrupt_range(shard_index, event)
            elif retain_blocks and not shard.supports_direct_reads:
                self._stream_reader.add_scanned_block(shard_index, event)
        return index

    def _finish_scan(self, shard_index: int, index: ShardIndex) -> None:
        while len(index) < self._catalog.record_counts[shard_index]:
            index.add_event(create_missing_record_range(len(index), index.uncompressed_size))
        self._shards[shard_index].cache_index(index)
        self._catalog.store_index(shard_index, index)
        del self._scans[shard_index]

    def index_shards(self, context: ExecutionContext, shard_indices: list[int]) -> list[ShardIndex]:
        """Return the complete index of each of these shards, scanning them in parallel."""
        index_shard = functools.partial(self.index_shard, context, limit=UNBOUNDED)
        return self._map_shards(context, index_shard, shard_indices)

    def _map_shards(
        self, context: ExecutionContext, function: Callable[[int], T], shard_indices: list[int]
    ) -> list[T]:
        is_local = all(self._shards[shard_index].store.is_local for shard_index in shard_indices)
        thread_count = context.thread_count if is_local else IO_THREAD_COUNT // 4
        return list(map_in_order(function, shard_indices, thread_count))

    def locate_records(
        self,
        context: ExecutionContext,
        shard_indices: Ints,
        record_indices: Ints,
        read_options: ReadOptions,
    ) -> tuple[FrameTable, dict[int, BufferReference] | None]:
        """Return the frame table of these records, and the buffers of any frames in memory."""
        strategies = self._sequential_strategies
        if read_options.is_random_access:
            strategies = self._random_access_strategies
        if len(shard_indices) == 1:  # a fast path for `dataset[i]`
            strategy = strategies.by_shard.get(shard_indices.item())
            if type(strategy) is FileStrategy and strategy.is_final:
                frames = self._lookup_frames(
                    shard_indices, record_indices, strategies, read_options
                )
                return frames, None

        used_shards = np.flatnonzero(np.bincount(shard_indices))
        undecided_shards = used_shards[~strategies.is_final[used_shards]].tolist()
        if undecided_shards:
            last_records = np.zeros(len(self._shards), np.int64)
            np.maximum.at(last_records, shard_indices, record_indices)
            choices = self._choose_strategies(context, undecided_shards, last_records, read_options)
            for shard_index, new_strategy in choices:
                record_count = self._catalog.record_counts[shard_index]
                strategies.set_strategy(shard_index, new_strategy, record_count)
        self._check_files_unchanged(used_shards)
        if strategies.is_file[used_shards].all():
            frames = self._lookup_frames(shard_indices, record_indices, strategies, read_options)
            return frames, None

        frames = np.empty((len(shard_indices), FRAME_COLUMN_COUNT), np.int64)
        frames[:, SHARD] = shard_indices
        frames[:, RECORD] = record_indices
        indexed_rows = np.flatnonzero(~strategies.is_stream[shard_indices])
        if len(indexed_rows):
            frames[indexed_rows] = self._lookup_frames(
                shard_indices[indexed_rows], record_indices[indexed_rows], strategies, read_options
            )
        return self._load_into_memory(context, frames, strategies, read_options.is_reservation)

    def _load_into_memory(
        self,
        context: ExecutionContext,
        frames: FrameTable,
        strategies: _StrategyTable,
        reserve: bool,
    ) -> tuple[FrameTable, dict[int, BufferReference]]:
        """Load the `frames` that are not in local files. Return the table and its buffers."""

        def fetch_frames(missing_frames: FrameTable) -> None:
            for shard_index, rows in group_indices_by_value(missing_frames[:, SHARD]):
                strategy = strategies.by_shard[shard_index]
                strategy.fetch_frames(context, missing_frames[rows[0] : rows[-1] + 1])
                strategies.is_final[shard_index] = strategy.is_final

        needs_memory = ~strategies.is_file[frames[:, SHARD]]
        if needs_memory.all():
            return self._frame_buffer.resolve_addresses(frames, fetch_frames, reserve)
        frames[needs_memory], buffers = self._frame_buffer.resolve_addresses(
            frames[needs_memory], fetch_frames, reserve
        )
        return frames, buffers

    def _choose_strategies(
        self,
        context: ExecutionContext,
        shard_indices: list[int],
        last_records: Ints,
        read_options: ReadOptions,
    ) -> Iterator[tuple[int, ReadStrategy]]:
        """Yield each shard index with a strategy. `last_records` has the highest record to read."""

        def choose_strategy(shard_index: int) -> tuple[int, ReadStrategy]:
            last_record = int(last_records[shard_index])
            strategy = self._choose_strategy(context, shard_index, last_record, read_options)
            return shard_index, strategy

        slow_shards = []  # those that may need a scan or a download
        for shard_index in shard_indices:
            shard = self._shards[shard_index]
            if (entries_offset := self._catalog.get_index_file_offset(shard_index)) is not None:
                yield shard_index, self._use_index_file(shard_index, entries_offset)
            elif shard.supports_direct_reads and self._catalog.load_index(shard_index) is not None:
                yield choose_strategy(shard_index)
            else:
                # This caches its decision, so that the threads below do not race to make it.
                self._should_use_copy(context, shard, read_options)
                slow_shards.append(shard_index)
        yield from self._map_shards(context, choose_strategy, slow_shards)

    def _choose_strategy(
        self,
        context: ExecutionContext,
        shard_index: int,
        last_record: int,
        read_options: ReadOptions,
    ) -> ReadStrategy:
        shard = self._shards[shard_index]
        shard_path_offset, copy_path_offset, _ = self._catalog.path_offsets[shard_index]
        if shard.supports_direct_reads:
            entries = self.index_shard(context, shard_index, last_record + 1).entries
            is_index_complete = shard_index not in self._scans
            return FileStrategy(entries, is_index_complete, path_offset=shard_path_offset)

        index = None
        if self._should_use_copy(context, shard, read_options):
            index = self.index_shard(context, shard_index, UNBOUNDED)
            copy_size = index.uncompressed_size if shard.compression else shard.file_info.size
            if shard.ensure_cached_copy(copy_size):
                return FileStrategy(index.entries, path_offset=copy_path_offset)
        elif not shard.compression:
            if read_options.is_random_access:
                index = self.index_shard(context, shard_index, UNBOUNDED)
            elif not self._has_scan_data(shard_index):  # scanned blocks are consumed first
                index = self._catalog.load_index(shard_index)
        if index is None or shard.compression:
            return StreamStrategy(
                shard_index=shard_index, catalog=self._catalog, stream_reader=self._stream_reader
            )
        return RangeStrategy(index.entries, shard=shard, frame_buffer=self._frame_buffer)

    def _has_scan_data(self, shard_index: int) -> bool:
        return shard_index in self._scans or self._stream_reader.has_scanned_blocks(shard_index)

    def _should_use_copy(
        self, context: ExecutionContext, shard: Shard, read_options: ReadOptions
    ) -> bool:
        """Return whether to read `shard` from an uncompressed copy in the disk cache."""
        if not read_options.uses_local_copies:
            return False
        if not shard.compression:
            return shard.local_cache
        if not read_options.is_random_access:
            return False
        if self._has_cache_capacity is None:
            self._has_cache_capacity = self._check_cache_capacity(context)
        return self._has_cache_capacity

    def _check_cache_capacity(self, context: ExecutionContext) -> bool:
        """Return whether all compressed shards fit in the disk cache, and warn if they do not."""
        compressed_shards = [
            shard_index for shard_index, shard in enumerate(self._shards) if shard.compression
        ]
        indexes = self.index_shards(context, compressed_shards)
        total_size = sum(index.uncompressed_size for index in indexes)
        if total_size <= disk_cache.get_size_limit():
            return True
        _logger.warning(
            f"These shards decompress to {total_size:,} bytes, which exceeds RECORDIO_CACHE_SIZE, "
            "so random access will decompress them many times. Increase RECORDIO_CACHE_SIZE, or "
            "use shuffle_shards().shuffle(buffer_size)."
        )
        return False

    def _use_index_file(self, shard_index: int, entries_offset: int) -> FileStrategy:
        """Return a strategy that reads the shard's index entries from their file as needed."""
        if self._index_files is None:
            self._index_files = np.full((len(self._shards), 3), -1, np.int64)
        shard_path_offset, _, index_path_offset = self._catalog.path_offsets[shard_index]
        shard_size = self._shards[shard_index].file_info.size
        self._index_files[shard_index] = index_path_offset, entries_offset, shard_size
        return FileStrategy(path_offset=shard_path_offset)

    def _check_files_unchanged(self, shard_indices: Ints) -> None:
        """Check a rotating subset of the shards, since a descriptor still reads a replaced file."""
        max_count = _MAX_FILES_CHECKED_PER_ROUND
        self._change_check_offset += max_count
        start = 0
        if len(shard_indices) > max_count:
            start = self._change_check_offset % len(shard_indices)
        for shard_index in shard_indices[start : start + max_count].tolist():
            if self._shards[shard_index].store.is_local:
                self._shards[shard_index].check_unchanged()

    def _lookup_frames(
        self,
        shard_indices: Ints,
        record_indices: Ints,
        strategies: _StrategyTable,
        read_options: ReadOptions,
    ) -> FrameTable:
        """Return the frame table of these records, from the indexes of their shards."""
        frames = np.empty((len(shard_indices), FRAME_COLUMN_COUNT), np.int64)
        invalid_row = locate_frames(shard_indices, record_indices, strategies.index_table, frames)
        if invalid_row >= 0:
            raise build_file_changed_error(self._shards[shard_indices[invalid_row]].file_info.path)
        if self._index_files is not None:
            scratch_size = min(_INDEX_ENTRY_BYTES * (len(frames) + 1), _MAX_INDEX_READ_BYTES)
            scratch = np.empty(scratch_size, np.uint8)
            locate_frames_in_index_files(frames, self._index_files, self._catalog.paths, scratch)
            if read_options.is_random_access and self._catalog.add_random_reads(len(frames)):
                self._stop_using_index_files(self._index_files)
        return frames

    def _stop_using_index_files(self, index_files: IndexFileTable) -> None:
        """Make the next round choose strategies again, which loads the indexes into memory."""
        shard_indices = np.flatnonzero(index_files[:, INDEX_PATH_OFFSET] >= 0).tolist()
        for strategies in (self._sequential_strategies, self._random_access_strategies):
            for shard_index in strategies.by_shard.keys() & shard_indices:
                strategies.by_shard[shard_index].is_final = False
                strategies.is_final[shard_index] = False
        self._index_files = None
