"""The stage of repeat(). One of its epochs contains several epochs of its parent."""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from recordio.errors import UsageError
from recordio.features.columns.indexing import group_indices_by_value
from recordio.kernels.permutation import derive_seed
from recordio.pipeline.core.composite_jobs import plan_by_group
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.job import Job
from recordio.pipeline.core.properties import StageProperties
from recordio.pipeline.core.source import UNBOUNDED, ReadOptions
from recordio.pipeline.core.stage import (
    DistributedConfig,
    InputPrefix,
    ResumeCursor,
    Stage,
    Transformation,
)
from recordio.pipeline.core.traversal import iterate_stages
from recordio.pipeline.indexing.indexed_stage import MIN_SEARCHED_INPUTS, IndexedStage
from recordio.types import Ints

Position = TypeVar("Position", int, Ints)

_MAX_EMPTY_EPOCHS = 4096


@dataclass
class _EpochState:
    """The start positions of the parent's epochs, cached because they can require a scan."""

    epoch_starts: list[int] = field(default_factory=lambda: [0])


@dataclass(frozen=True, eq=False)
class Repeat(Stage):
    """Yields `count` epochs of the parent, or infinitely many if `count` is None.

    completed_count: after a resume, the number of epochs that had been consumed completely.
    partial_epoch: after a resume, the stage that yields the rest of the interrupted epoch.
    ends_segments: set for checkpoints of version 1, in which no segment spans several epochs.
    """

    parent: Stage
    count: int | None
    completed_count: int = 0
    partial_epoch: Stage | None = None
    ends_segments: bool = False

    commutes_with = (
        Transformation.SHARD_ORDER | Transformation.BUFFER_SHUFFLE | Transformation.FILTER
    )

    def compute_properties(self) -> StageProperties:
        properties = self.parent.properties
        is_infinite = self.count is None or (properties.cardinality.is_infinite and self.count > 0)
        return properties.with_cardinality(is_infinite=is_infinite, is_repeated=True)

    @property
    def supports_segments(self) -> bool:
        return self.count is None and not self.parent.properties.cardinality.is_infinite

    def copy_for_segment(self, parent: Stage) -> Stage:
        return parent  # the sequence of segments already covers all epochs

    def _get_input_epoch(self, epoch_key: int, epoch_index: int) -> tuple[Stage, int]:
        """Return the stage and key of an epoch. `epoch_index` counts from `completed_count`."""
        stage = self.partial_epoch if self.partial_epoch and epoch_index == 0 else self.parent
        return stage, derive_seed(epoch_key, "repeat", self.completed_count + epoch_index)

    def _get_layout(
        self, context: ExecutionContext, epoch_key: int, limit: int
    ) -> tuple[list[int], int, int]:
        """Return `(starts, epoch_length, total_length)` for the first `limit` positions.

        `starts` has the known start positions of the parent's epochs. From its last entry on, an
        epoch starts every `epoch_length` positions. `total_length` is at most `limit`.
        """
        starts = context.get_epoch_state(self, epoch_key, _EpochState).epoch_starts
        epoch_count = UNBOUNDED if self.count is None else self.count - self.completed_count
        while starts[-1] < limit and len(starts) <= epoch_count:
            epoch_index = len(starts) - 1
            required_count = limit - starts[-1]
            stage, input_key = self._get_input_epoch(epoch_key, epoch_index)
            input_limit = UNBOUNDED if limit == UNBOUNDED else required_count
            length = stage.get_length(context, input_key, input_limit)
            if length >= required_count:
                return starts, UNBOUNDED, limit
            if stage is self.parent and len(starts) < epoch_count:
                cardinality = self.properties.cardinality
                is_constant = cardinality.has_constant_length and stage.is_deterministic(context)
                if length and is_constant:
                    total_length = starts[-1] + length * (epoch_count - epoch_index)
                    return starts, length, min(limit, total_length)
                if not length and (is_constant or self._has_too_many_empty_epochs(starts)):
                    self._check_not_filtered_out(context, input_key)
                    return starts, 1, min(limit, starts[-1])  # 1, because it is used as a divisor
            starts.append(starts[-1] + length)
        return starts, UNBOUNDED, min(limit, starts[-1])

    def _has_too_many_empty_epochs(self, starts: list[int]) -> bool:
        """Return whether so many consecutive epochs were empty that all later ones will be too."""
        empty_epoch_count = len(starts) - bisect.bisect_left(starts, starts[-1])
        sources = self.properties.sources
        record_count = sum(int(source.record_counts.clip(0).sum()) for source in sources)
        return (
            record_count == 0
            or empty_epoch_count * record_count >= MIN_SEARCHED_INPUTS
            or empty_epoch_count >= _MAX_EMPTY_EPOCHS
        )

    def _check_not_filtered_out(self, context: ExecutionContext, epoch_key: int) -> None:
        """Raise if an infinite repeat is empty although a data-dependent stage has inputs."""
        if self.count is not None:
            return
        for stage in iterate_stages(self.parent):
            if not isinstance(stage, IndexedStage):
                continue
            if stage.parent.get_length(context.create_child(), epoch_key, 1):
                raise UsageError(
                    f"repeat(): the dataset is infinite, but an entire epoch of {stage.describe()} "
                    "and the transformations after it yields no element. Check its function and "
                    "arguments."
                )

    def get_length(self, context: ExecutionContext, epoch_key: int, limit: int = UNBOUNDED) -> int:
        _, _, total_length = self._get_layout(context, epoch_key, limit)
        return total_length

    def locate_position(
        self, context: ExecutionContext, epoch_key: int, position: int
    ) -> tuple[int, int] | None:
        """Return the parent's epoch key and position for `position`, or None past the end."""
        starts, epoch_length, total_length = self._get_layout(context, epoch_key, position + 1)
        if position >= total_length:
            return None
        epoch_index, input_position = _locate_positions(starts, epoch_length, position)
        _, input_key = self._get_input_epoch(epoch_key, epoch_index)
        return input_key, input_position

    def plan(
        self, context: ExecutionContext, epoch_key: int, positions: Ints, read_options: ReadOptions
    ) -> Job:
        min_position, max_position = int(positions.min()), int(positions.max())
        starts, epoch_length, _ = self._get_layout(context, epoch_key, max_position + 1)
        first_epoch, min_input_position = _locate_positions(starts, epoch_length, min_position)
        last_epoch, _ = _locate_positions(starts, epoch_length, max_position)
        if first_epoch == last_epoch:
            stage, input_key = self._get_input_epoch(epoch_key, first_epoch)
            epoch_start = min_position - min_input_position
            return stage.plan(context, input_key, positions - epoch_start, read_options)
        epoch_indices, input_positions = _locate_positions(starts, epoch_length, positions)

        def plan_epoch(epoch_index: int, rows: Ints) -> Job:
            stage, input_key = self._get_input_epoch(epoch_key, epoch_index)
            return stage.plan(context, input_key, input_positions[rows], read_options)

        return plan_by_group(epoch_indices, plan_epoch)

    def get_input_prefixes(
        self, context: ExecutionContext, epoch_key: int, counts: Ints
    ) -> list[InputPrefix]:
        """Return only the epoch of each last element, whose key stands for the earlier epochs."""
        starts, epoch_length, _ = self._get_layout(context, epoch_key, int(counts[-1]))
        last_positions = (counts - 1).clip(0)
        epoch_indices, input_positions = _locate_positions(starts, epoch_length, last_positions)
        is_nonzero = counts > 0
        input_counts = (input_positions + 1) * is_nonzero
        return [
            InputPrefix(*self._get_input_epoch(epoch_key, epoch_index), input_counts[rows], rows)
            for epoch_index, rows in group_indices_by_value(epoch_indices * is_nonzero)
        ]

    def estimate_period(self, context: ExecutionContext, epoch_key: int) -> int:
        _, input_key = self._get_input_epoch(epoch_key, 0)
        return self.parent.estimate_period(context, input_key)

    def describe(self) -> str:
        return f"repeat({'' if self.count is None else self.count})"

    def get_cursor(self, context: ExecutionContext, epoch_key: int, position: int) -> ResumeCursor:
        """Return the number of completed epochs, and the parent's cursor in the next one."""
        starts, epoch_length, total_length = self._get_layout(context, epoch_key, position + 1)
        if position >= total_length and self.count is not None:
            return [self.count, None]
        epoch_index, input_position = _locate_positions(starts, epoch_length, position)
        stage, input_key = self._get_input_epoch(epoch_key, epoch_index)
        input_cursor = stage.get_cursor(context, input_key, input_position)
        return [self.completed_count + epoch_index, input_cursor]

    def resume_from(self, cursor: ResumeCursor, config: DistributedConfig) -> Stage:
        completed_count, input_cursor = cursor or (0, None)
        if completed_count > (UNBOUNDED if self.count is None else self.count):
            raise ValueError(f"The cursor is at epoch {completed_count} of {self.describe()}.")
        partial_epoch = None
        if input_cursor is not None:
            partial_epoch = self.parent.resume_from(input_cursor, config)
        parent = self.parent.resume_from(None, config)
        return Repeat(parent, self.count, completed_count, partial_epoch)


def _locate_positions(
    starts: list[int], epoch_length: int, positions: Position
) -> tuple[Position, Position]:
    """Return the index of each position's epoch, and the position within that epoch.

    The epochs from `starts[-1]` on all have `epoch_length` elements. A single position avoids
    NumPy's overhead, which `dataset[i]` would pay at each call.
    """
    extra_epoch_counts = (positions - starts[-1]) // epoch_length * (positions > starts[-1])
    if isinstance(positions, np.ndarray):
        indices = np.searchsorted(starts, positions, "right") - 1
        known_starts = np.array(starts)[indices]
    else:
        indices = bisect.bisect_right(starts, positions) - 1
        known_starts = starts[indices]
    epoch_starts = known_starts + extra_epoch_counts * epoch_length
    return indices + extra_epoch_counts, positions - epoch_starts


def find_repeat_stage(stages: Iterable[Stage]) -> Repeat | None:
    """Return the first repeat() among `stages`, or None."""
    return next((stage for stage in stages if isinstance(stage, Repeat)), None)


def end_segments_at_epochs(stage: Stage) -> Stage:
    """Return a repeat with `ends_segments` set, and any other stage unchanged."""
    return stage.with_fields(ends_segments=True) if isinstance(stage, Repeat) else stage
