"""TFRecord shards as a source of frames, with a diagnosis for each frame that fails its check."""

import contextlib
import functools
import hashlib
import logging
import threading
from dataclasses import replace

import numpy as np

from recordio.concurrency.thread_pool import IO_THREAD_COUNT, map_in_order
from recordio.errors import DataError, Location
from recordio.format.scanner import CorruptRange, FrameBlock, diagnose_corruption
from recordio.formatting import escape_unprintable
from recordio.kernels.records.frame_reading import (
    ALL_ROWS_VALID,
    BUFFER_ID,
    LENGTH,
    OFFSET,
    PATH_OFFSET,
    RECORD,
    SHARD,
    FrameTable,
)
from recordio.kernels.records.framing import FRAME_OVERHEAD
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.job import Lookahead
from recordio.pipeline.core.results import Table
from recordio.pipeline.core.source import (
    UNBOUNDED,
    ReadOptions,
    ShiftingRange,
    Source,
    SourceJob,
    hash_values,
)
from recordio.pipeline.frame_access.locator import Locator
from recordio.pipeline.frame_access.shard_catalog import COPY_PATH, ShardCatalog
from recordio.shards.frame_reader import FrameReader
from recordio.shards.shard import Shard
from recordio.storage import disk_cache
from recordio.storage.store import build_file_changed_error
from recordio.system import register_at_fork, remove_file
from recordio.types import Bytes, Ints, IntTable

_logger = logging.getLogger("recordio")
_reindex_lock = threading.Lock()
register_at_fork(after_in_child=lambda: _reindex_lock.release() if _reindex_lock.locked() else None)


class FrameSource(Source):
    """Counts, locates and reads the frames of `shards`. `RecordSource` adds decoding.

    A shard may be limited to a range of its file's records. The catalog and the rows of jobs always
    refer to complete files.
    """

    name = "Dataset"

    def __init__(self, shards: list[Shard], skips_errors: bool = False) -> None:
        self.shards = shards
        self.skips_errors = skips_errors
        self.catalog = ShardCatalog([shard.to_full_shard() for shard in shards], skips_errors)
        self.is_streamed = not all(shard.supports_direct_reads for shard in shards)
        self._is_remote = not all(shard.store.is_local for shard in shards)
        self._reindex_results: dict[int, bool] = {}  # by shard index
        self._record_ranges: IntTable | None = None  # a (start, stop) row for each shard
        if any(shard.record_range for shard in shards):
            ranges = [shard.record_range or (0, UNBOUNDED) for shard in shards]
            self._record_ranges = np.array(ranges, np.int64)

    @property
    def record_counts(self) -> Ints:  # type: ignore[override]
        file_counts = self.catalog.record_counts
        if self._record_ranges is None:
            return file_counts
        starts, stops = self._record_ranges.T
        return np.where(file_counts < 0, -1, np.clip(file_counts, starts, stops) - starts)

    def get_locator(self, context: ExecutionContext) -> Locator:
        return context.get_state(self, Locator, context, self.catalog)

    def count_records(self, context: ExecutionContext, shard_index: int, limit: int) -> int:
        shard = self.shards[shard_index]
        file_count = int(self.catalog.record_counts[shard_index])
        if file_count < 0:
            file_limit = limit
            if shard.record_range:
                start, stop = shard.record_range
                file_limit = min(start + limit, stop)
            locator = self.get_locator(context)
            index = locator.index_shard(context, shard_index, file_limit, retain_blocks=True)
            file_count = len(index)
        return min(shard.count_in_range(file_count), limit)

    def count_all_records(self, context: ExecutionContext) -> None:
        uncounted_shards = np.flatnonzero(self.record_counts < 0).tolist()
        self.get_locator(context).index_shards(context, uncounted_shards)

    def to_file_indices(self, shard_indices: Ints, record_indices: Ints) -> Ints:
        if self._record_ranges is None:
            return record_indices
        range_starts: Ints = self._record_ranges[shard_indices, 0]
        return record_indices + range_starts

    def plan_read(
        self,
        context: ExecutionContext,
        epoch_key: int,
        shard_indices: Ints,
        record_indices: Ints,
        read_options: ReadOptions,
    ) -> SourceJob:
        file_indices = np.ascontiguousarray(self.to_file_indices(shard_indices, record_indices))
        locator = self.get_locator(context)
        frames, buffers = locator.locate_records(context, shard_indices, file_indices, read_options)
        return SourceJob(self, frames, epoch_key, read_options, buffers)

    def load_table(self, context: ExecutionContext, job: SourceJob) -> Table:
        raise NotImplementedError("FrameSource does not decode records. Call fetch_frames().")

    def get_lookahead(self, context: ExecutionContext, job: SourceJob) -> Lookahead:
        if job.buffer_references is not None:
            return Lookahead.REMOTE if self._is_remote else Lookahead.LIMITED
        if self.get_locator(context).is_scanning or (self.catalog.record_counts < 0).any():
            return Lookahead.LIMITED
        return Lookahead.UNLIMITED

    def get_input_bytes(self, rows: FrameTable) -> int:
        return int(rows[:, LENGTH].sum())

    def get_location(self, row: Ints) -> Location:
        return Location(self.shards[row[SHARD]].path, int(row[RECORD]), int(row[OFFSET]))

    def get_frame_reader(self, context: ExecutionContext) -> FrameReader:
        """Return the calling thread's frame reader."""
        readers: dict[object, FrameReader] = context.thread_locals
        if self not in readers:
            readers[self] = FrameReader(self.catalog.paths, len(self.shards), context.thread_count)
        return readers[self]

    def fetch_frames(
        self, context: ExecutionContext, job: SourceJob
    ) -> tuple[SourceJob, Bytes, Ints]:
        """Return `job`, a buffer with its verified frames, and their bounds in that buffer.

        The job has new offsets if an index had to be rebuilt. This thread's next call overwrites
        the buffer.
        """
        data, bounds, invalid_row = _read_frames(self.get_frame_reader(context), job)
        if invalid_row == ALL_ROWS_VALID:
            return job, data, bounds
        del context.thread_locals[self]  # The reader's descriptors may refer to a replaced file.
        return self._retry_read(context, job, data, bounds, invalid_row)

    def read_stored_frames(self, context: ExecutionContext, job: SourceJob) -> FrameBlock:
        _, data, bounds = self.fetch_frames(context, job)
        return FrameBlock(data[: bounds[-1]].copy(), bounds)

    def _retry_read(
        self, context: ExecutionContext, job: SourceJob, data: Bytes, bounds: Ints, invalid_row: int
    ) -> tuple[SourceJob, Bytes, Ints]:
        """Rebuild the index or cached copy that `invalid_row` used, and read `job` again.

        Raises `DataError` if the shard itself is corrupt.
        """
        catalog = self.catalog
        reindexed_shards = set()
        copy_failure_count = 0
        while invalid_row != ALL_ROWS_VALID:
            row = job.rows[invalid_row]
            shard_index = int(row[SHARD])
            shard = catalog.shards[shard_index]
            shard.check_unchanged()
            if corrupt_range := self._find_corrupt_range(shard_index, int(row[RECORD])):
                raise corrupt_range.to_error(shard.path)
            if row[PATH_OFFSET] == catalog.path_offsets[shard_index, COPY_PATH]:
                # An evicted copy is created again. After a second failure, copies are not used.
                copy_failure_count += 1
                if copy_failure_count > 1:
                    _remove_cached_copies(shard)
            elif shard_index not in reindexed_shards and self._reindex_once(shard_index):
                reindexed_shards.add(shard_index)
            else:
                frame = data[bounds[invalid_row] : bounds[invalid_row + 1]]
                raise _diagnose_frame(shard, row, frame)
            read_options = ReadOptions(
                is_random_access=bool(row[PATH_OFFSET] >= 0),
                uses_local_copies=copy_failure_count < 2,
            )
            retry_context = context.create_child()
            frames, buffers = self.get_locator(retry_context).locate_records(
                retry_context, job.rows[:, SHARD].copy(), job.rows[:, RECORD].copy(), read_options
            )
            job = replace(job, rows=frames, buffer_references=buffers)
            data, bounds, invalid_row = _read_frames(FrameReader(catalog.paths, 0), job)
        return job, data, bounds

    def _find_corrupt_range(self, shard_index: int, record_index: int) -> CorruptRange | None:
        """Return the corrupt range that a stream or an index has recorded for this record."""
        if corrupt_range := self.catalog.corrupt_stream_records.get((shard_index, record_index)):
            return corrupt_range
        index = self.catalog.indexes.get(shard_index)
        return index.corrupt_ranges.get(record_index) if index else None

    def _reindex_once(self, shard_index: int) -> bool:
        """Call `_reindex_shard` at most once for all threads, and return its result."""
        with _reindex_lock:
            if shard_index not in self._reindex_results:
                self._reindex_results[shard_index] = self._reindex_shard(shard_index)
        return self._reindex_results[shard_index]

    def _reindex_shard(self, shard_index: int) -> bool:
        """Replace the shard's index by scanning it. Return False if the shard is corrupt."""
        catalog = self.catalog
        shard = catalog.shards[shard_index]
        if shard.local_cache:
            _remove_cached_copies(shard)
        try:
            index = shard.build_index()
        except DataError as error:
            if error.kind == "changed" or (error.kind == "manifest" and not self.skips_errors):
                raise
            return False
        shard.cache_index(index)
        if catalog.record_counts[shard_index] not in (-1, len(index)):
            raise build_file_changed_error(shard.file_info.path)
        old_index = catalog.indexes.get(shard_index)
        if old_index and not np.array_equal(old_index.entries, index.entries):
            path = escape_unprintable(shard.path)
            _logger.warning("The index of %s was stale or corrupt, and has been rebuilt.", path)
        catalog.store_index(shard_index, index)
        return True

    @functools.cached_property
    def _fingerprint(self) -> str:
        shards = self.shards
        thread_count = IO_THREAD_COUNT if self._is_remote else 1
        fingerprints = map_in_order(Shard.compute_fingerprint, shards, thread_count)
        digest = hashlib.sha256(" ".join(fingerprints).encode()).hexdigest()
        total_size = sum(shard.file_info.size for shard in shards)
        return f"{len(shards)} shards, {total_size:,} bytes, {digest[:16]}"

    def get_fingerprint(self) -> str:
        return self._fingerprint

    @functools.cached_property
    def identity(self) -> str:
        return hash_values(
            [
                (shard.store.get_absolute_path(shard.file_info.path), shard.record_range)
                for shard in self.shards
            ]
        )

    def get_shifting_ranges(self) -> list[ShiftingRange]:
        ranges = []
        for (shard_index, file_index), corrupt_range in self.catalog.shifting_ranges.copy().items():
            shard = self.shards[shard_index]
            start, stop = shard.record_range or (0, UNBOUNDED)
            if file_index < stop:
                record_index = max(file_index - start, 0)
                location = Location(shard.path, file_index, corrupt_range.offset)
                is_scanned = shard.get_metadata_count(recover=True) is None
                ranges.append(
                    ShiftingRange(
                        shard_index, record_index, location, corrupt_range.end, is_scanned
                    )
                )
        return ranges


def _read_frames(reader: FrameReader, job: SourceJob) -> tuple[Bytes, Ints, int]:
    """Wait for the downloads that `job` needs, and return the result of `FrameReader.read`."""
    buffers = job.buffer_references
    if buffers and any(buffer.pending_download for buffer in buffers.values()):
        is_in_memory = job.rows[:, PATH_OFFSET] < 0
        for buffer_id in np.unique(job.rows[is_in_memory, BUFFER_ID]).tolist():
            if buffer_id in buffers and (download := buffers[buffer_id].pending_download):
                download.result()
    return reader.read(job.rows)


def _diagnose_frame(shard: Shard, row: Ints, frame: Bytes) -> DataError:
    """Return the error for `frame`, the invalid bytes that were read for `row` of a frame table."""
    offset = int(row[OFFSET])
    if shard.supports_direct_reads:
        # Kernels do not report I/O errors. Reading the range again raises any such error.
        data = shard.store.read_range(shard.file_info, offset, offset + len(frame))
        frame = np.frombuffer(data, np.uint8)
    kind, message = "length_crc", "There is no frame at this offset."
    if len(frame) >= FRAME_OVERHEAD:
        kind, message = diagnose_corruption(frame, offset)
    corrupt_range = CorruptRange(kind, message, int(row[RECORD]), offset, offset + len(frame))
    return corrupt_range.to_error(shard.path)


def _remove_cached_copies(shard: Shard) -> None:
    for suffix in ("", "-stored"):  # the uncompressed copy, and the copy of the file as it is
        with contextlib.suppress(OSError):
            remove_file(disk_cache.get_copy_path(shard.cache_key + suffix))
