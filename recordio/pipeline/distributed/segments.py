"""Assigns the segments of an infinite pipeline to ranks, and yields the elements of one rank.

A *segment index* numbers all segments of the pipeline. A *local index* numbers the segments of one
rank, in the order in which it reads them. A rank's position among its segments is all that it needs
to resume. Checkpoints depend on the assignment, so it must not change.
"""

from __future__ import annotations

import bisect
import functools
from array import array
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from recordio.features.columns.indexing import group_indices_by_value
from recordio.kernels.permutation import derive_seed, hash_integers
from recordio.pipeline.core.composite_jobs import LimitedLookaheadJob, plan_by_group
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.job import Job
from recordio.pipeline.core.source import UNBOUNDED, ReadOptions
from recordio.pipeline.core.stage import InputPrefix, ResumeCursor, Stage, Transformation
from recordio.pipeline.distributed.segment_layout import SegmentLayout, find_segment_layout
from recordio.pipeline.distributed.segmenter import Segmenter
from recordio.types import Ints

_MAX_EMPTY_SEGMENTS = 64  # before checking whether the pipeline has any element


class RemainingSegments(NamedTuple):
    """The segments that were unfinished when the world size or batch size last changed."""

    frontier: int = 0  # all segments from this index on remain
    ranges: tuple[tuple[int, int], ...] = ()  # the start and stop of earlier ones that remain
    consumed_counts: tuple[tuple[int, int], ...] = ()  # a segment, and its elements already yielded

    @classmethod
    def from_cursor(cls, cursor: ResumeCursor) -> RemainingSegments:
        frontier, ranges, consumed_counts = cursor or cls()
        return cls(
            int(frontier),
            tuple((int(start), int(stop)) for start, stop in ranges),
            tuple((int(index), int(count)) for index, count in consumed_counts),
        )

    def to_segment_indices(self, ordinals: Ints) -> Ints:
        """Return the index of the n-th remaining segment, for each n in `ordinals`."""
        starts = np.array([*(start for start, _ in self.ranges), self.frontier])
        first_ordinals = np.cumsum([0, *(stop - start for start, stop in self.ranges)])
        range_indices = first_ordinals.searchsorted(ordinals, "right") - 1
        segment_indices: Ints = starts[range_indices] + ordinals - first_ordinals[range_indices]
        return segment_indices


class SegmentOffsets:
    """The output position at which each of a rank's segments starts, from `first_index` on."""

    def __init__(self, first_index: int = 0, first_offset: int = 0) -> None:
        self.first_index = first_index
        self.output_offsets = array("q", [first_offset])

    def find_resume_point(self, position: int) -> tuple[int, int]:
        """Return the local index and offset of the latest known segment before `position`."""
        # The selection to verify is in the segment of the last element, not in that of the next.
        index = max(bisect.bisect_left(self.output_offsets, position) - 1, 0)
        offset = self.output_offsets[index]
        return (self.first_index + index, offset) if 0 < offset <= position else (0, 0)


@dataclass
class _RankState:
    """The state of one rank in one epoch. Its offsets may come from a checkpoint."""

    offsets: SegmentOffsets


class _OpenSegment(NamedTuple):
    pipeline: Stage
    epoch_key: int
    consumed_count: int  # the elements that were yielded before the world size changed


@dataclass(frozen=True, eq=False)
class SegmentedStage(Stage):
    """The elements of one rank's segments of `parent`.

    If `is_contiguous`, a rank takes consecutive segments, so that it reads only its part of the
    files.
    """

    parent: Stage
    rank: int = 0
    world_size: int = 1
    is_contiguous: bool = False
    remaining: RemainingSegments = RemainingSegments()

    commutes_with = Transformation.SHARD_ORDER

    @functools.cached_property
    def layout(self) -> SegmentLayout:
        layout = find_segment_layout(self.parent)
        assert layout
        return layout

    @property
    def supports_segments(self) -> bool:
        return True

    def copy_for_segment(self, parent: Stage) -> Stage:
        return parent  # the later `SegmentedStage` replaces this one

    def describe(self) -> str:
        return ""

    def get_registry_key(self) -> None:
        return None

    def get_length(self, context: ExecutionContext, epoch_key: int, limit: int = UNBOUNDED) -> int:
        offsets = self.get_offsets(context, epoch_key, self.rank)
        if self.remaining.frontier or offsets.output_offsets[-1]:
            return limit
        return limit if self._extend_offsets(context, epoch_key, self.rank, min(limit, 1)) else 0

    def plan(
        self, context: ExecutionContext, epoch_key: int, positions: Ints, read_options: ReadOptions
    ) -> Job:
        offsets, indices = self._locate_positions(context, epoch_key, positions)
        first_local_index = offsets.first_index + int(indices.min())
        first_segment_index = self._assign_segment(context, self.rank, first_local_index)
        self._get_segmenter(context).close_segments_before(context, epoch_key, first_segment_index)

        def plan_segment(index: int, rows: Ints) -> Job:
            segment = self._open_segment(context, epoch_key, self.rank, offsets.first_index + index)
            assert segment
            segment_start = offsets.output_offsets[index] - segment.consumed_count
            input_positions = positions[rows] - segment_start
            return segment.pipeline.plan(context, segment.epoch_key, input_positions, read_options)

        return LimitedLookaheadJob(plan_by_group(indices, plan_segment))

    def get_input_prefixes(
        self, context: ExecutionContext, epoch_key: int, counts: Ints
    ) -> list[InputPrefix]:
        """Return only the segment of each prefix's last element. This result differs by rank."""
        started_rows = np.flatnonzero(counts)
        if not len(started_rows):
            return []
        offsets, indices = self._locate_positions(context, epoch_key, counts[started_rows] - 1)
        prefixes = []
        for index, group_rows in group_indices_by_value(indices):
            segment = self._open_segment(context, epoch_key, self.rank, offsets.first_index + index)
            assert segment
            rows = started_rows[group_rows]
            input_counts = counts[rows] - offsets.output_offsets[index] + segment.consumed_count
            prefixes.append(InputPrefix(segment.pipeline, segment.epoch_key, input_counts, rows))
        return prefixes

    def get_cursor(self, context: ExecutionContext, epoch_key: int, position: int) -> ResumeCursor:
        """Return the `RemainingSegments`, as lists, once every rank has yielded `position`."""
        consumed_counts = dict(self.remaining.consumed_counts)
        current_indices = []  # the local index of each rank's unfinished segment
        for rank in range(self.world_size):
            offsets = self._extend_offsets(context, epoch_key, rank, position) or SegmentOffsets()
            index = bisect.bisect_right(offsets.output_offsets, position) - 1
            current_indices.append(offsets.first_index + index)
            segment_index = self._assign_segment(context, rank, current_indices[-1])
            new_count = position - offsets.output_offsets[index]
            consumed_counts[segment_index] = consumed_counts.get(segment_index, 0) + new_count

        round_length = self._get_round_length(context)
        last_round_stop = (max(current_indices) // round_length + 1) * round_length
        assigned_count = last_round_stop * self.world_size
        count_before_frontier = sum(stop - start for start, stop in self.remaining.ranges)
        unassigned = np.arange(assigned_count, max(assigned_count, count_before_frontier) + 1)
        *unfinished, frontier = self.remaining.to_segment_indices(unassigned).tolist()
        for rank, local_index in enumerate(current_indices):
            local_indices = np.arange(local_index, last_round_stop)
            unfinished += self._assign_segments(context, rank, local_indices).tolist()

        started = sorted(consumed_counts.keys() & unfinished)
        counts = [[index, consumed_counts[index]] for index in started if consumed_counts[index]]
        return [frontier, _group_into_ranges(unfinished), counts]

    def get_offsets(
        self,
        context: ExecutionContext,
        epoch_key: int,
        rank: int,
        initial_offsets: SegmentOffsets | None = None,
    ) -> SegmentOffsets:
        """Return the offsets of `rank` in `context`, which are `initial_offsets` on first use."""
        owner = self.parent, rank, self.world_size, self.is_contiguous, self.remaining
        offsets = initial_offsets or SegmentOffsets()
        return context.root_context.get_epoch_state(owner, epoch_key, _RankState, offsets).offsets

    def _get_segmenter(self, context: ExecutionContext) -> Segmenter:
        return context.root_context.get_state(self.parent, Segmenter, context, self.layout)

    def _get_round_length(self, context: ExecutionContext) -> int:
        """Return the number of consecutive segments that each rank takes in one round."""
        if not self.is_contiguous or self.world_size == 1:
            return 1
        segmenter = self._get_segmenter(context)
        if segmenter.spans_epochs:
            return 1
        return max(1, segmenter.count_segments_per_epoch(context) // self.world_size)

    def _assign_segments(self, context: ExecutionContext, rank: int, local_indices: Ints) -> Ints:
        """Return the segment index for each of the `local_indices` of `rank`."""
        round_length = self._get_round_length(context)
        rounds, indices_in_round = np.divmod(local_indices, round_length)
        # Ranks rotate in each round. Otherwise a filter on sorted data could starve one rank.
        rotations = hash_integers(0, rounds) % self.world_size * (rounds > 0)
        block_indices = rounds * self.world_size + (rank + rotations) % self.world_size
        return self.remaining.to_segment_indices(block_indices * round_length + indices_in_round)

    def _assign_segment(self, context: ExecutionContext, rank: int, local_index: int) -> int:
        return int(self._assign_segments(context, rank, np.array([local_index]))[0])

    def _open_segment(
        self, context: ExecutionContext, epoch_key: int, rank: int, local_index: int
    ) -> _OpenSegment | None:
        """Return a segment of `rank`, or None if the base is empty."""
        index = self._assign_segment(context, rank, local_index)
        pipeline = self._get_segmenter(context).open_segment(context, epoch_key, index)
        if pipeline is None:
            return None
        consumed_count = dict(self.remaining.consumed_counts).get(index, 0)
        segment_key = derive_seed(epoch_key, "section", index)  # checkpoints depend on the string
        return _OpenSegment(pipeline, segment_key, consumed_count)

    def _extend_offsets(
        self, context: ExecutionContext, epoch_key: int, rank: int, limit: int
    ) -> SegmentOffsets | None:
        """Return the offsets of `rank`, extended to `limit` elements. None if there are none."""
        offsets = self.get_offsets(context, epoch_key, rank)
        output_offsets = offsets.output_offsets
        while output_offsets[-1] < limit:
            context.raise_if_cancelled()
            local_index = offsets.first_index + len(output_offsets) - 1
            segment = self._open_segment(context, epoch_key, rank, local_index)
            if segment is None:
                return None
            required_length = segment.consumed_count + limit - output_offsets[-1]
            length = segment.pipeline.get_length(context, segment.epoch_key, required_length)
            if length >= required_length:
                break
            output_offsets.append(output_offsets[-1] + max(length - segment.consumed_count, 0))
            may_be_empty = len(output_offsets) == _MAX_EMPTY_SEGMENTS and not output_offsets[-1]
            if may_be_empty and not self.parent.get_length(context.create_child(), epoch_key, 1):
                del output_offsets[1:]
                return None
        return offsets

    def _locate_positions(
        self, context: ExecutionContext, epoch_key: int, positions: Ints
    ) -> tuple[SegmentOffsets, Ints]:
        """Return this rank's offsets, and each position's index in their `output_offsets`."""
        offsets = self.get_offsets(context, epoch_key, self.rank)
        if positions.min() < offsets.output_offsets[0]:  # before the point that was resumed from
            offsets.first_index = 0
            offsets.output_offsets = array("q", [0])
        self._extend_offsets(context, epoch_key, self.rank, int(positions.max()) + 1)
        output_offsets = np.frombuffer(offsets.output_offsets, np.int64)
        return offsets, output_offsets.searchsorted(positions, "right") - 1


def _group_into_ranges(indices: list[int]) -> list[list[int]]:
    """Return the start and stop of each run of consecutive values among `indices`."""
    ranges: list[list[int]] = []
    for index in sorted(indices):
        if ranges and ranges[-1][1] == index:
            ranges[-1][1] += 1
        else:
            ranges.append([index, index + 1])
    return ranges


def as_segmented_stage(stage: Stage) -> SegmentedStage | None:
    return stage if isinstance(stage, SegmentedStage) else None


def add_segmented_stage(root: Stage) -> Stage:
    """Segment an infinite pipeline if possible, so that it resumes without rescanning its input.

    Buckets stay unsegmented, as in tf.data, and so do filters, as in released checkpoints.
    """
    layout = None if isinstance(root, SegmentedStage) else find_segment_layout(root)
    if layout is None or layout.has_only_filters:
        return root
    has_buckets = any(stage.properties.elements.is_bucketed for stage in layout.stages)
    return root if has_buckets else SegmentedStage(root)
