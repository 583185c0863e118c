"""The first stage of every pipeline, which implements shuffle_shards() and interleave()."""

from __future__ import annotations

import bisect
import functools
from array import array
from dataclasses import dataclass, field

import numpy as np

from recordio.kernels.permutation import derive_seed, permute_positions
from recordio.pipeline.core.bounded_cache import BoundedCache
from recordio.pipeline.core.execution_context import MAX_CACHED_EPOCHS, ExecutionContext
from recordio.pipeline.core.job import Job
from recordio.pipeline.core.properties import Distribution, ElementFormat, Ordering, StageProperties
from recordio.pipeline.core.source import UNBOUNDED, ReadOptions, Source
from recordio.pipeline.core.stage import InputPrefix, SourceStage
from recordio.pipeline.stages.slicing import Stride
from recordio.types import Ints


@dataclass
class _InterleaveState:
    """What one context has computed for an `Interleave` stage."""

    strided_source: _StridedSource | None = None
    record_count: int | None = None
    # By the key of the shard order, so that epochs with the same order share a schedule.
    schedules: BoundedCache[_Schedule] = field(
        default_factory=lambda: BoundedCache(MAX_CACHED_EPOCHS)
    )


@dataclass(frozen=True, eq=False)
class Interleave(SourceStage):
    """Reads several shards round-robin. With the defaults, it yields the records in stored order.

    seed: shuffles the order of the shards, unless it is None.
    cycle_length: the number of shards that are open at a time.
    block_length: the number of consecutive records that it takes from each of them.
    start, stride: the arguments of a skip() or shard() that was called before the shards were
        reordered, and so selects records by their stored positions.
    """

    source: Source
    seed: int | None = None
    reshuffle: bool = True
    cycle_length: int = 1
    block_length: int = 1
    start: int = 0
    stride: int = 1

    def compute_properties(self) -> StageProperties:
        is_shuffled = self.seed is not None
        return StageProperties(
            (self.source,),
            ordering=Ordering(
                is_reshuffled=is_shuffled and self.reshuffle, is_stream_shuffled=is_shuffled
            ),
            elements=ElementFormat(is_stochastic=self.source.has_random_features),
            distribution=Distribution(is_partition=self.stride > 1),
        )

    @functools.cached_property
    def _uses_all_records(self) -> bool:
        return self.start == 0 and self.stride == 1

    @property
    def is_in_stored_order(self) -> bool:
        return self.seed is None and self.cycle_length == 1 and self._uses_all_records

    def with_stride(self, start: int, stride: int) -> Interleave:
        return self.with_fields(start=start, stride=stride)

    def get_registry_key(self) -> str:
        return f"{self.source.identity} {self.describe()}"

    def hash_selection(
        self, context: ExecutionContext, epoch_key: int, counts: Ints
    ) -> tuple[Ints, list[InputPrefix]]:
        """Hash the corrupt ranges before each count that may have shifted later records."""
        checksums = np.zeros(len(counts), np.int64)
        for shard, record, location, end_offset, is_scanned in self.source.get_shifting_ranges():
            position: int | None = 0  # with a start or stride, any range can shift any position
            if self._uses_all_records:
                schedule = self._get_schedule(context, epoch_key, int(counts[-1]))
                position = schedule.find_position(shard, record)
            if is_scanned and position is not None:
                checksums[counts > position] ^= derive_seed(shard, location.offset or 0, end_offset)
        return checksums, []

    def _get_strided_source(self, context: ExecutionContext) -> Source | _StridedSource:
        """Return the source, restricted to the records that `start` and `stride` select."""
        if self._uses_all_records:
            return self.source
        state = context.get_state(self, _InterleaveState)
        if state.strided_source is None:
            state.strided_source = _StridedSource(context, self.source, self.start, self.stride)
        return state.strided_source

    def _get_schedule(self, context: ExecutionContext, epoch_key: int, limit: int) -> _Schedule:
        """Return the schedule of an epoch, extended to `limit` positions or to its end."""
        order_key = 0
        if self.seed is not None:
            order_key = derive_seed(epoch_key if self.reshuffle else 0, "parts", self.seed)

        schedules = context.get_state(self, _InterleaveState).schedules
        schedule = schedules.get(order_key)
        if schedule is None:
            shard_count = len(self.source.record_counts)
            shard_order = np.arange(shard_count)
            if self.seed is not None:
                shard_order = permute_positions(order_key, shard_count, shard_order)
            cycle_length = min(self.cycle_length, max(shard_count, 1))
            source = self._get_strided_source(context)
            schedule = _Schedule(source, shard_order, cycle_length, self.block_length)
            schedules.put(order_key, schedule)
        schedule.extend_to(context, limit)
        return schedule

    def get_length(self, context: ExecutionContext, epoch_key: int, limit: int = UNBOUNDED) -> int:
        state = context.get_state(self, _InterleaveState)
        if state.record_count is None:
            source = self._get_strided_source(context)
            if limit == UNBOUNDED:
                self.source.count_all_records(context)
            has_uncounted_shards = (source.record_counts < 0).any()
            if has_uncounted_shards:
                return min(limit, self._get_schedule(context, epoch_key, limit).position_count)
            state.record_count = int(source.record_counts.sum())
        return min(limit, state.record_count)

    def plan(
        self, context: ExecutionContext, epoch_key: int, positions: Ints, read_options: ReadOptions
    ) -> Job:
        source = self._get_strided_source(context)
        if len(source.record_counts) == 1:
            shard_indices = np.zeros(len(positions), np.int64)
            record_indices = positions
        else:
            schedule = self._get_schedule(context, epoch_key, int(positions.max()) + 1)
            shard_indices, record_indices = schedule.find_records(positions)
        return source.plan_records(context, epoch_key, shard_indices, record_indices, read_options)

    def describe(self) -> str:
        calls = [self.source.name]
        if not self._uses_all_records:
            calls.append(Stride(self, self.start, self.stride).describe())
        if self.seed is not None:
            calls.append(f"shuffle_shards(seed={self.seed}{'' if self.reshuffle else ', once'})")
        if self.cycle_length > 1:
            calls.append(f"interleave({self.cycle_length}, {self.block_length})")
        return ".".join(calls)


class _StridedSource:
    """A view of every `stride`-th record of a source from `start` on, with the same shards."""

    def __init__(self, context: ExecutionContext, source: Source, start: int, stride: int) -> None:
        source.count_all_records(context)
        self._source = source
        self._stride = stride
        shard_starts = np.cumsum(source.record_counts) - source.record_counts
        start_offsets = start - shard_starts
        # The index of each shard's first selected record, which may be beyond the shard's end.
        self._first_records = np.where(start_offsets > 0, start_offsets, start_offsets % stride)
        remaining_counts = source.record_counts - self._first_records
        self.record_counts = np.maximum(-(-remaining_counts // stride), 0)

    def count_records(self, context: ExecutionContext, shard_index: int, limit: int) -> int:
        return min(int(self.record_counts[shard_index]), limit)

    def plan_records(
        self,
        context: ExecutionContext,
        epoch_key: int,
        shard_indices: Ints,
        record_indices: Ints,
        read_options: ReadOptions,
    ) -> Job:
        source_indices = self._first_records[shard_indices] + record_indices * self._stride
        return self._source.plan_records(
            context, epoch_key, shard_indices, source_indices, read_options
        )


@dataclass(slots=True)
class _ShardCursor:
    """An open shard, and the index of its first record that has not been scheduled."""

    shard_index: int
    record_index: int = 0


class _Schedule:
    """Maps the positions of an epoch to records. It counts shards no further than necessary.

    The positions are divided into ranges. Each range has one entry for each shard that it reads,
    and consists of cycles, which take `block_length` records from each entry in order.
    """

    def __init__(
        self,
        source: Source | _StridedSource,
        shard_order: Ints,
        cycle_length: int,
        block_length: int,
    ) -> None:
        self._source = source
        self._cycle_length = cycle_length
        self._block_length = block_length
        self._unopened_shards = iter(shard_order)
        self._slots: list[_ShardCursor | None] = [None] * cycle_length
        self._range_starts = array("q")  # the first position of each range
        self._entry_bounds = array("q", [0])  # range `i` has entries `bounds[i]:bounds[i + 1]`
        self._entry_shards = array("q")
        self._entry_first_records = array("q")
        self.position_count = 0
        self._is_complete = False
        if cycle_length == 1 and (source.record_counts >= 0).all():
            self._schedule_sequentially(shard_order)

    def _schedule_sequentially(self, shard_order: Ints) -> None:
        """Add one range for each shard. With a cycle length of 1, `_entry_bounds` is never read."""
        record_counts = self._source.record_counts[shard_order]
        self._range_starts = array("q", (np.cumsum(record_counts) - record_counts).tobytes())
        self._entry_shards = array("q", shard_order.tobytes())
        self._entry_first_records = array("q", [0]) * len(shard_order)
        self.position_count = int(record_counts.sum())
        self._is_complete = True

    def extend_to(self, context: ExecutionContext, limit: int) -> None:
        """Add ranges until there are at least `limit` positions, or all shards are exhausted."""
        while self.position_count < limit and not self._is_complete:
            context.raise_if_cancelled()
            for slot_index, cursor in enumerate(self._slots):
                if cursor is None and (shard := next(self._unopened_shards, None)) is not None:
                    self._slots[slot_index] = _ShardCursor(int(shard))
            if cursors := [cursor for cursor in self._slots if cursor]:
                self._advance_cursors(context, cursors, limit)
            else:
                self._is_complete = True

    def _advance_cursors(
        self, context: ExecutionContext, cursors: list[_ShardCursor], limit: int
    ) -> None:
        """Schedule full cycles up to `limit` if possible, or else the cycle that ends a shard."""
        block_length = self._block_length
        cycle_count = -(-(limit - self.position_count) // (len(cursors) * block_length))
        available_counts = []
        for cursor in cursors:
            record_limit = min(cursor.record_index + cycle_count * block_length, UNBOUNDED)
            record_count = self._source.count_records(context, cursor.shard_index, record_limit)
            available_counts.append(record_count - cursor.record_index)
        if full_cycle_count := min(available_counts) // block_length:
            self._append_range(cursors, full_cycle_count * block_length)
            return
        for cursor, available_count in zip(cursors, available_counts, strict=True):
            if available_count:
                self._append_range([cursor], min(available_count, block_length))
            if available_count < block_length:
                self._slots = [None if slot is cursor else slot for slot in self._slots]

    def _append_range(self, cursors: list[_ShardCursor], records_per_shard: int) -> None:
        self._range_starts.append(self.position_count)
        for cursor in cursors:
            self._entry_shards.append(cursor.shard_index)
            self._entry_first_records.append(cursor.record_index)
            cursor.record_index += records_per_shard
        self._entry_bounds.append(len(self._entry_shards))
        self.position_count += records_per_shard * len(cursors)

    def find_position(self, shard_index: int, record_index: int) -> int | None:
        """Return the position of a record, or None if it has not been scheduled yet."""
        shards = np.frombuffer(self._entry_shards, np.int64)
        first_records = np.frombuffer(self._entry_first_records, np.int64)
        candidates = np.flatnonzero((shards == shard_index) & (first_records <= record_index))
        if not len(candidates):
            return None
        entry_index = int(candidates[-1])
        record_offset = record_index - self._entry_first_records[entry_index]
        if self._cycle_length == 1:
            range_index, range_offset = entry_index, record_offset
        else:
            range_index = bisect.bisect_right(self._entry_bounds, entry_index) - 1
            entry_start, entry_stop = self._entry_bounds[range_index : range_index + 2]
            cycle_index, block_offset = divmod(record_offset, self._block_length)
            block_index = cycle_index * (entry_stop - entry_start) + entry_index - entry_start
            range_offset = block_index * self._block_length + block_offset
        position = self._range_starts[range_index] + range_offset
        is_last_range = range_index + 1 == len(self._range_starts)
        range_stop = self.position_count if is_last_range else self._range_starts[range_index + 1]
        return position if position < range_stop else None

    def find_records(self, positions: Ints) -> tuple[Ints, Ints]:
        """Return the shard indices and the record indices of scheduled `positions`."""
        range_starts = np.frombuffer(self._range_starts, np.int64)
        shards = np.frombuffer(self._entry_shards, np.int64)
        first_records = np.frombuffer(self._entry_first_records, np.int64)
        range_indices = range_starts.searchsorted(positions, "right") - 1
        range_offsets = positions - range_starts[range_indices]
        if self._cycle_length == 1:
            return shards[range_indices], first_records[range_indices] + range_offsets
        entry_bounds = np.frombuffer(self._entry_bounds, np.int64)
        entry_starts = entry_bounds[range_indices]
        entry_counts = entry_bounds[range_indices + 1] - entry_starts
        block_indices, block_offsets = np.divmod(range_offsets, self._block_length)
        cycle_indices, entry_offsets = np.divmod(block_indices, entry_counts)
        entry_indices = entry_starts + entry_offsets
        record_offsets = cycle_indices * self._block_length + block_offsets
        return shards[entry_indices], first_records[entry_indices] + record_offsets
