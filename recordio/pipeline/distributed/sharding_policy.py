"""The ways to assign the elements of an epoch to ranks.

Each policy defines its assignment, the state with which it resumes under another world size, and
its text in checkpoints. Checkpoints depend on all three, so none may change.
"""

from __future__ import annotations

import bisect
import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np

from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.job import Job
from recordio.pipeline.core.source import UNBOUNDED, ReadOptions
from recordio.pipeline.core.stage import InputPrefix, ResumeCursor, Stage
from recordio.pipeline.distributed.segment_layout import find_segment_layout
from recordio.pipeline.distributed.segments import RemainingSegments, SegmentedStage
from recordio.pipeline.indexing.determinism import check_reproducible
from recordio.types import Array, Ints

Position = TypeVar("Position", int, Ints)


@dataclass(frozen=True, eq=False)
class ShardingPolicy(ABC):
    """Selects the elements of `parent` for one rank.

    All ranks get the same number. If `pads`, the last element is repeated to make that so.
    """

    parent: Stage
    rank: int
    world_size: int
    pads: bool

    @property
    @abstractmethod
    def checkpoint_text(self) -> str:
        """The text that follows the remainder mode in the description of distribute()."""

    @property
    def segmented_stage(self) -> SegmentedStage | None:
        """The stage that yields this rank's segments, if the policy assigns segments."""
        return None

    @abstractmethod
    def get_length(self, context: ExecutionContext, epoch_key: int, limit: int) -> int:
        """Return the number of elements for each rank, or `limit` if that is less."""

    @abstractmethod
    def has_padding(self, context: ExecutionContext, epoch_key: int) -> bool:
        """Return whether any rank may receive padding in this epoch."""

    @abstractmethod
    def plan(
        self, context: ExecutionContext, epoch_key: int, positions: Ints, read_options: ReadOptions
    ) -> tuple[Job, Array]:
        """Return the job for this rank's `positions`, and a mask that is False for padding."""

    @abstractmethod
    def get_input_prefix(
        self, context: ExecutionContext, epoch_key: int, counts: Ints
    ) -> InputPrefix:
        """Return what the first `count` elements depend on, for each of the sorted `counts`."""

    @abstractmethod
    def get_cursor(self, context: ExecutionContext, epoch_key: int, position: int) -> ResumeCursor:
        """Return the resume state after every rank has yielded `position` elements."""

    @abstractmethod
    def resume_from(self, cursor: ResumeCursor) -> ShardingPolicy:
        """Return the policy that assigns only the elements that remain after `cursor`."""


class ConsumedRange(NamedTuple):
    """The positions that were consumed before the world size changed. Cursors store these fields.

    They are all positions before `start`, and then the first `consumed_count` of each of
    `world_size` consecutive blocks of `block_length` positions.
    """

    start: int
    world_size: int
    block_length: int
    consumed_count: int


def _to_input_position(consumed_ranges: Sequence[ConsumedRange], position: Position) -> Position:
    """Return the parent's position for a `position` among those that have not been consumed."""
    for start, world_size, block_length, consumed_count in reversed(consumed_ranges):
        block_count = position // (block_length - consumed_count) + 1
        # Only the first `world_size` blocks have consumed positions. This is
        # max(block_count - world_size, 0), for both an int and an array.
        unstarted_count = (block_count > world_size) * (block_count - world_size)
        position = start + position + consumed_count * (block_count - unstarted_count)
    return position


def _count_unfinished_positions(consumed_ranges: Sequence[ConsumedRange]) -> int:
    """Return how many unconsumed positions belong to rounds that were started."""
    count = 0
    for start, world_size, block_length, consumed_count in consumed_ranges:
        count_in_round = world_size * (block_length - consumed_count) if consumed_count else 0
        count = max(count - start - world_size * consumed_count, count_in_round)
    return count


@dataclass(frozen=True, eq=False)
class _BlockPolicy(ShardingPolicy):
    """Assigns positions in rounds. In each round, every rank takes one block of positions."""

    consumed_ranges: tuple[ConsumedRange, ...] = ()

    @abstractmethod
    def _locate_blocks(
        self, context: ExecutionContext, epoch_key: int, positions: Ints
    ) -> tuple[Ints, Ints]:
        """Return the start and length of the block that has each of this rank's `positions`."""

    def _count_available(self, context: ExecutionContext, epoch_key: int, limit: int) -> int:
        """Return the number of positions for all ranks together, or `limit` if that is less."""
        limit = min(limit, UNBOUNDED)
        ranges = self.consumed_ranges
        input_limit = min(_to_input_position(ranges, limit - 1) + 1, UNBOUNDED) if limit else 0
        input_count = self.parent.get_length(context, epoch_key, input_limit)
        if not ranges:
            return input_count
        to_input_position = functools.partial(_to_input_position, ranges)
        return bisect.bisect_left(range(limit), input_count, key=to_input_position)

    def get_length(self, context: ExecutionContext, epoch_key: int, limit: int) -> int:
        available_count = self._count_available(context, epoch_key, limit * self.world_size)
        length, remainder = divmod(available_count, self.world_size)
        return length + (self.pads and remainder > 0)

    def has_padding(self, context: ExecutionContext, epoch_key: int) -> bool:
        properties = self.parent.properties
        if not self.pads or self.world_size == 1 or properties.cardinality.is_infinite:
            return False
        is_counted = all((source.record_counts >= 0).all() for source in properties.sources)
        if not (is_counted and properties.cardinality.has_constant_length):
            return True
        return self._count_available(context, epoch_key, UNBOUNDED) % self.world_size > 0

    def plan(
        self, context: ExecutionContext, epoch_key: int, positions: Ints, read_options: ReadOptions
    ) -> tuple[Job, Array]:
        starts, lengths = self._locate_blocks(context, epoch_key, positions)
        global_positions = starts * (self.world_size - 1) + self.rank * lengths + positions
        available_count = self._count_available(context, epoch_key, int(global_positions.max()) + 1)
        if self.world_size > 1:
            check_reproducible(self.parent, context, "distribute()")
        padded_positions = np.minimum(global_positions, available_count - 1)
        input_positions = _to_input_position(self.consumed_ranges, padded_positions)
        job = self.parent.plan(context, epoch_key, input_positions, read_options)
        return job, global_positions < available_count

    def get_input_prefix(
        self, context: ExecutionContext, epoch_key: int, counts: Ints
    ) -> InputPrefix:
        # In an unfinished round, every rank has scanned at least as far as rank 0 has read.
        starts, _ = self._locate_blocks(context, epoch_key, counts)
        last_positions = starts * (self.world_size - 1) + counts - 1
        input_counts = _to_input_position(self.consumed_ranges, last_positions) + 1
        return InputPrefix(self.parent, epoch_key, input_counts)

    def get_cursor(self, context: ExecutionContext, epoch_key: int, position: int) -> ResumeCursor:
        position = self.get_length(context, epoch_key, position)
        starts, lengths = self._locate_blocks(context, epoch_key, np.array([position]))
        block_start, block_length = int(starts[0]), int(lengths[0])
        ranges = self.consumed_ranges
        round_start = block_start * self.world_size
        if round_start >= _count_unfinished_positions(ranges):  # all earlier rounds are finished
            round_start = _to_input_position(ranges, round_start)
            ranges = ()
        new_range = ConsumedRange(
            round_start, self.world_size, block_length, position - block_start
        )
        return [list(consumed_range) for consumed_range in (*ranges, new_range)]

    def resume_from(self, cursor: ResumeCursor) -> ShardingPolicy:
        ranges = tuple(ConsumedRange(*fields) for fields in cursor or ())
        for consumed_range in ranges:
            _, world_size, block_length, consumed_count = consumed_range
            if world_size <= 0 or consumed_count >= block_length:
                raise ValueError(f"{consumed_range} is invalid.")
        return replace(self, consumed_ranges=ranges)


class RoundRobinPolicy(_BlockPolicy):
    """Gives position `p` to rank `p % world_size`."""

    @property
    def checkpoint_text(self) -> str:
        return ""

    def _locate_blocks(
        self, context: ExecutionContext, epoch_key: int, positions: Ints
    ) -> tuple[Ints, Ints]:
        return positions, np.ones(1, np.int64)


class _BlockSizes(NamedTuple):
    """How one rank's positions divide into blocks."""

    first_length: int = 0  # of a block that completes the rounds which a resume interrupted
    length: int = 1  # of the following blocks
    stop: int = 0  # the positions from here on are assigned round-robin


class ContiguousPolicy(_BlockPolicy):
    """Gives each rank a contiguous range of each source epoch, so that it reads only that part.

    It suits stream-shuffled pipelines, and multi-input stages over them.
    """

    @property
    def checkpoint_text(self) -> str:
        # A stream-shuffled pipeline has no round-robin policy to be distinguished from.
        return "" if self.parent.properties.ordering.is_stream_shuffled else ", stretches"

    def get_input_prefix(
        self, context: ExecutionContext, epoch_key: int, counts: Ints
    ) -> InputPrefix:
        is_finite = not self.parent.properties.cardinality.is_infinite
        if is_finite and self._get_block_sizes(context, epoch_key).stop:
            # The blocks depend on the length, so the complete epoch has been scanned.
            input_counts = np.full(len(counts), self.parent.get_length(context, epoch_key))
            return InputPrefix(self.parent, epoch_key, input_counts)
        return super().get_input_prefix(context, epoch_key, counts)

    def _locate_blocks(
        self, context: ExecutionContext, epoch_key: int, positions: Ints
    ) -> tuple[Ints, Ints]:
        first_length, length, stop = self._get_block_sizes(context, epoch_key)
        if not stop:
            return positions, np.ones(1, np.int64)
        is_in_block = positions < stop
        starts = np.where(is_in_block, positions - (positions - first_length) % length, positions)
        lengths = np.where(is_in_block, length, 1)
        is_in_first = positions < first_length
        return np.where(is_in_first, 0, starts), np.where(is_in_first, first_length, lengths)

    def _get_block_sizes(self, context: ExecutionContext, epoch_key: int) -> _BlockSizes:
        if self.world_size == 1 and not self.consumed_ranges:
            return _BlockSizes()
        properties = self.parent.properties
        rank_length = UNBOUNDED
        if not properties.cardinality.is_infinite:
            rank_length = self._count_available(context, epoch_key, UNBOUNDED) // self.world_size
        unfinished_count = _count_unfinished_positions(self.consumed_ranges)
        first_length = min(unfinished_count // self.world_size, rank_length)
        remaining_count = rank_length - first_length
        if properties.ordering.is_stream_shuffled:
            length = max(1, self.parent.estimate_period(context, epoch_key) // self.world_size)
        else:
            length = self._choose_multi_input_length(context, epoch_key, remaining_count)
        return _BlockSizes(first_length, length, rank_length - remaining_count % length)

    def _choose_multi_input_length(
        self, context: ExecutionContext, epoch_key: int, position_count: int
    ) -> int:
        """Return about a rank's part of one epoch of all inputs, adjusted to `position_count`."""
        multi_input_stage = self.parent.list_stages()[0]
        period = multi_input_stage.estimate_period(context, epoch_key)
        length = max(1, multi_input_stage.get_length(context, epoch_key, period) // self.world_size)
        if self.parent.properties.cardinality.is_infinite:
            return length
        block_count = max(1, round(position_count / length))
        return max(1, position_count // block_count)


@dataclass(frozen=True, eq=False)
class SegmentedPolicy(ShardingPolicy):
    """Gives each rank complete segments of an infinite pipeline, so that it scans only those."""

    is_contiguous: bool
    remaining: RemainingSegments = RemainingSegments()

    @property
    def checkpoint_text(self) -> str:
        return ", stretches of sections" if self.is_contiguous else ", sections"

    @functools.cached_property
    def segmented_stage(self) -> SegmentedStage:
        return SegmentedStage(
            self.parent, self.rank, self.world_size, self.is_contiguous, self.remaining
        )

    def get_length(self, context: ExecutionContext, epoch_key: int, limit: int) -> int:
        return self.segmented_stage.get_length(context, epoch_key, limit)

    def has_padding(self, context: ExecutionContext, epoch_key: int) -> bool:
        return False

    def plan(
        self, context: ExecutionContext, epoch_key: int, positions: Ints, read_options: ReadOptions
    ) -> tuple[Job, Array]:
        job = self.segmented_stage.plan(context, epoch_key, positions, read_options)
        return job, np.ones(len(positions), bool)

    def get_input_prefix(
        self, context: ExecutionContext, epoch_key: int, counts: Ints
    ) -> InputPrefix:
        return InputPrefix(self.segmented_stage, epoch_key, counts)

    def get_cursor(self, context: ExecutionContext, epoch_key: int, position: int) -> ResumeCursor:
        return self.segmented_stage.get_cursor(context, epoch_key, position)

    def resume_from(self, cursor: ResumeCursor) -> ShardingPolicy:
        return replace(self, remaining=RemainingSegments.from_cursor(cursor))


def list_policies(parent: Stage, rank: int, world_size: int, pads: bool) -> list[ShardingPolicy]:
    """Return the policies that can shard `parent`, with the most efficient first.

    The first depends on the world size and on where the files are, so a saved state may have used
    any of the others.
    """
    arguments = parent, rank, world_size, pads
    ordering = parent.properties.ordering
    block_policies: list[ShardingPolicy]
    if ordering.is_stream_shuffled:
        block_policies = [ContiguousPolicy(*arguments)]
    elif ordering.has_stream_shuffled_input:
        block_policies = [ContiguousPolicy(*arguments), RoundRobinPolicy(*arguments)]
    else:
        block_policies = [RoundRobinPolicy(*arguments), ContiguousPolicy(*arguments)]

    layout = find_segment_layout(parent)
    if layout is None:
        return block_policies
    base = layout.base.properties
    is_sequential = base.is_streamed and not base.ordering.is_globally_shuffled
    segment_policies: list[ShardingPolicy] = [
        SegmentedPolicy(*arguments, is_contiguous=is_sequential),
        SegmentedPolicy(*arguments, is_contiguous=not is_sequential),
    ]
    if not layout.has_only_filters:
        return segment_policies
    return (
        segment_policies + block_policies if world_size > 1 else block_policies + segment_policies
    )
