"""The stage of mix(), which draws from several inputs by weight.

An epoch is divided into phases, each of which ends when an input is exhausted. A phase is divided
into blocks of `_BLOCK_SIZE` positions. A block contains each remaining input in its exact
proportion, in a seeded order, so any position can be planned without computing the earlier blocks.
"""

import bisect
import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from recordio.errors import UsageError
from recordio.features.columns.indexing import group_indices_by_value
from recordio.kernels.permutation import derive_seed, permute_positions
from recordio.pipeline.core.composite_jobs import plan_by_group
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.job import Job
from recordio.pipeline.core.properties import StageProperties
from recordio.pipeline.core.source import UNBOUNDED, ReadOptions
from recordio.pipeline.core.stage import InputPrefix, MultiInputStage, Stage
from recordio.types import Ints, MixStop

_BLOCK_SIZE = 1024  # determines the order for each seed, so it must not change
_MAX_INTEGER_WEIGHT = 2**40


class _Phase(NamedTuple):
    """The positions from `start` on, until one of `active_inputs` is exhausted.

    `input_offsets` has the number of elements that each input has yielded before `start`.
    """

    number: int
    start: int
    active_inputs: list[int]
    input_offsets: Ints


class _Layout:
    """The phases of the first `position_count` positions of an epoch, or of all if complete."""

    def __init__(self, input_count: int) -> None:
        self.phases = [_Phase(0, 0, list(range(input_count)), np.zeros(input_count, np.int64))]
        self.position_count = 0
        self.is_complete = False
        self.input_lengths: dict[int, int] = {}  # by index, for the inputs whose end is known


@dataclass(frozen=True, eq=False)
class Mix(MultiInputStage):
    """Draws from each input in proportion to its weight, among those that are not exhausted."""

    weights: tuple[int, ...]  # all positive
    seed: int
    stop: MixStop

    method_name = "mix"

    @functools.cached_property
    def _finite_inputs(self) -> set[int]:
        return {
            index
            for index, stage in enumerate(self.inputs)
            if not stage.properties.cardinality.is_infinite
        }

    @property
    def continues_past_first_input(self) -> bool:
        """Whether `stop="first"` would shorten the epoch."""
        return self.stop == "all" and len(self._finite_inputs) > 1

    @property
    def _yields_all_elements(self) -> bool:
        return self.continues_past_first_input and len(self._finite_inputs) == len(self.inputs)

    def compute_properties(self) -> StageProperties:
        properties = super().compute_properties()
        is_infinite = not self._finite_inputs
        # Unless `is_repeated`, the ranks of an infinite mix start at distant positions. So set it
        # if finding such a position would require a scan of every earlier epoch of an input.
        cardinalities = (stage.properties.cardinality for stage in self.inputs)
        needs_scan = any(
            item.is_repeated and not item.has_constant_length for item in cardinalities
        )
        has_constant_length = properties.cardinality.has_constant_length
        properties = properties.with_cardinality(
            is_infinite=is_infinite,
            is_repeated=is_infinite and needs_scan,
            has_constant_length=has_constant_length and self._yields_all_elements,
        )
        return properties.with_ordering(is_reshuffled=True).with_elements(is_stochastic=True)

    def _count_draws_before_block(self, phase: _Phase, block_index: int) -> list[int]:
        """Return how many elements each active input yields in `phase` before a block.

        The counts are rounded one after another, so that none decreases from a block to the next.
        """
        weights = [self.weights[index] for index in phase.active_inputs]
        remaining_count = block_index * _BLOCK_SIZE
        remaining_weight = sum(weights)
        draw_counts = []
        for weight in weights:
            draw_count = remaining_count * weight // remaining_weight
            draw_counts.append(draw_count)
            remaining_count -= draw_count
            remaining_weight -= weight
        return draw_counts

    def _compute_block(self, epoch_key: int, phase: _Phase, block_index: int) -> tuple[Ints, Ints]:
        """Return the input index, and the position in that input, for each position of a block."""
        start_counts = self._count_draws_before_block(phase, block_index)
        end_counts = self._count_draws_before_block(phase, block_index + 1)
        draw_counts = np.subtract(end_counts, start_counts)

        # List the block's draws, sorted by input.
        sorted_inputs = np.repeat(phase.active_inputs, draw_counts)
        first_rows = draw_counts.cumsum() - draw_counts
        row_to_position_offsets = np.repeat(start_counts - first_rows, draw_counts)
        sorted_positions = np.arange(_BLOCK_SIZE) + row_to_position_offsets
        sorted_positions += phase.input_offsets[sorted_inputs]

        # Shuffle the input indices, but leave the positions of each input in ascending order.
        block_key = derive_seed(epoch_key, "mix", self.seed, block_index)
        if phase.number:
            block_key = derive_seed(block_key, "phase", phase.number)
        permutation = permute_positions(block_key, _BLOCK_SIZE, np.arange(_BLOCK_SIZE))
        input_indices = sorted_inputs[permutation]
        input_positions = np.empty(_BLOCK_SIZE, np.int64)
        input_positions[np.argsort(input_indices, kind="stable")] = sorted_positions
        return input_indices, input_positions

    def _count_draws(self, epoch_key: int, phase: _Phase, block_index: int, offsets: Ints) -> Ints:
        """Return how many elements each input yields in the epoch before an offset in a block.

        The result has a row for each of the sorted `offsets`, and a column for each input.
        """
        input_indices, _ = self._compute_block(epoch_key, phase, block_index)
        start_counts = phase.input_offsets.copy()
        start_counts[phase.active_inputs] += self._count_draws_before_block(phase, block_index)
        # A draw is counted in the first row whose offset is after it, and in all later rows.
        first_counting_rows = offsets.searchsorted(np.arange(_BLOCK_SIZE), "right")
        increments = np.zeros((len(offsets) + 1, len(self.inputs)), np.int64)
        np.add.at(increments, (first_counting_rows, input_indices), 1)
        return increments[:-1].cumsum(0) + start_counts  # type: ignore[no-any-return]

    def _get_layout(self, context: ExecutionContext, epoch_key: int, limit: int) -> _Layout:
        """Return the layout of an epoch, extended to `limit` positions or to its end."""
        layout = context.get_epoch_state(self, epoch_key, _Layout, len(self.inputs))
        while layout.position_count < limit and not layout.is_complete:
            self._extend_layout(context, epoch_key, layout, limit)
        return layout

    def _extend_layout(
        self, context: ExecutionContext, epoch_key: int, layout: _Layout, limit: int
    ) -> None:
        """Extend the last phase to `limit`, or end it if an input is exhausted before that."""
        phase = layout.phases[-1]
        block_count = -(-(limit - phase.start) // _BLOCK_SIZE)
        draw_counts = self._count_draws_before_block(phase, block_count)
        available_counts = []
        for index, draw_count in zip(phase.active_inputs, draw_counts, strict=True):
            offset = int(phase.input_offsets[index])
            if index not in layout.input_lengths:
                input_limit = min(offset + draw_count, UNBOUNDED)
                if limit == UNBOUNDED and index not in self._finite_inputs:
                    input_limit = 1  # an infinite input can still be empty
                input_key = self.get_input_epoch_key(epoch_key, index)
                length = self.inputs[index].get_length(context, input_key, input_limit)
                if length < input_limit:
                    layout.input_lengths[index] = length
            available_counts.append(layout.input_lengths.get(index, UNBOUNDED + offset) - offset)
        if any(map(operator.gt, draw_counts, available_counts)):
            self._end_phase(epoch_key, layout, self._find_last_block(phase, available_counts))
        else:
            layout.position_count = min(phase.start + block_count * _BLOCK_SIZE, UNBOUNDED)

    def _find_last_block(self, phase: _Phase, available_counts: list[int]) -> int:
        """Return the index of the first block in which an input's draws exceed its count."""

        def is_exhausted_before(block_index: int) -> bool:
            draw_counts = self._count_draws_before_block(phase, block_index)
            return any(map(operator.gt, draw_counts, available_counts))

        upper_bound = 1
        while not is_exhausted_before(upper_bound):
            upper_bound *= 2
        return bisect.bisect_left(range(upper_bound), True, key=is_exhausted_before) - 1

    def _end_phase(self, epoch_key: int, layout: _Layout, block_index: int) -> None:
        """End the last phase at a block's first draw from an exhausted input.

        Then start a phase without that input, or mark the layout as complete.
        """
        phase = layout.phases[-1]
        input_indices, input_positions = self._compute_block(epoch_key, phase, block_index)
        lengths = np.full(len(self.inputs), UNBOUNDED)
        lengths[list(layout.input_lengths)] = list(layout.input_lengths.values())
        end_offset = int(np.argmax(input_positions >= lengths[input_indices]))
        layout.position_count = phase.start + block_index * _BLOCK_SIZE + end_offset

        exhausted_input = input_indices[end_offset]
        active_inputs = [index for index in phase.active_inputs if index != exhausted_input]
        finite_inputs = self._finite_inputs
        are_finite_inputs_exhausted = finite_inputs and finite_inputs.isdisjoint(active_inputs)
        if self.stop == "first" or are_finite_inputs_exhausted or not active_inputs:
            layout.is_complete = True
        else:
            end_offsets = np.array([end_offset])
            (input_offsets,) = self._count_draws(epoch_key, phase, block_index, end_offsets)
            next_phase = _Phase(
                phase.number + 1, layout.position_count, active_inputs, input_offsets
            )
            layout.phases.append(next_phase)

    def get_length(self, context: ExecutionContext, epoch_key: int, limit: int = UNBOUNDED) -> int:
        if limit == UNBOUNDED and self._yields_all_elements:
            return sum(
                stage.get_length(context, self.get_input_epoch_key(epoch_key, index))
                for index, stage in enumerate(self.inputs)
            )
        return min(limit, self._get_layout(context, epoch_key, limit).position_count)

    def _group_by_block(
        self, context: ExecutionContext, epoch_key: int, positions: Ints
    ) -> Iterator[tuple[_Phase, int, Ints, Ints]]:
        """Yield a phase, a block index, the rows of `positions` in the block, and their offsets."""
        phases = self._get_layout(context, epoch_key, int(positions.max()) + 1).phases
        phase_starts = np.array([phase.start for phase in phases])
        phase_indices = phase_starts.searchsorted(positions, "right") - 1
        for phase_index, phase_rows in group_indices_by_value(phase_indices):
            phase = phases[phase_index]
            block_indices, offsets = np.divmod(positions[phase_rows] - phase.start, _BLOCK_SIZE)
            for block_index, rows in group_indices_by_value(block_indices):
                yield phase, block_index, phase_rows[rows], offsets[rows]

    def plan(
        self, context: ExecutionContext, epoch_key: int, positions: Ints, read_options: ReadOptions
    ) -> Job:
        input_indices, input_positions = np.empty((2, len(positions)), np.int64)
        blocks = self._group_by_block(context, epoch_key, positions)
        for phase, block_index, rows, offsets in blocks:
            block_inputs, block_positions = self._compute_block(epoch_key, phase, block_index)
            input_indices[rows] = block_inputs[offsets]
            input_positions[rows] = block_positions[offsets]

        def plan_input(index: int, rows: Ints) -> Job:
            input_key = self.get_input_epoch_key(epoch_key, index)
            return self.inputs[index].plan(context, input_key, input_positions[rows], read_options)

        return plan_by_group(input_indices, plan_input)

    def get_input_prefixes(
        self, context: ExecutionContext, epoch_key: int, counts: Ints
    ) -> list[InputPrefix]:
        input_counts = np.zeros((len(counts), len(self.inputs)), np.int64)
        nonzero_rows = np.flatnonzero(counts)
        if len(nonzero_rows):
            blocks = self._group_by_block(context, epoch_key, counts[nonzero_rows] - 1)
            for phase, block_index, rows, offsets in blocks:
                draw_counts = self._count_draws(epoch_key, phase, block_index, offsets + 1)
                input_counts[nonzero_rows[rows]] = draw_counts
        columns = enumerate(input_counts.T)
        return [self.create_input_prefix(epoch_key, index, column) for index, column in columns]

    def describe(self) -> str:
        total_weight = sum(self.weights)
        pairs = zip(self.weights, self.describe_inputs(), strict=True)
        arguments = [f"{weight / total_weight:.6g} {description}" for weight, description in pairs]
        arguments.append(f"seed={self.seed}")
        if self.continues_past_first_input:
            arguments.append("stop=all")
        return f"mix({', '.join(arguments)})"


def continues_past_first_input(stage: Stage) -> bool:
    """Return whether `stage` is a mix whose epochs `stop="first"` would shorten."""
    return isinstance(stage, Mix) and stage.continues_past_first_input


def stop_at_first_input(stage: Stage) -> Stage:
    """Return a mix with `stop="first"`, and any other stage unchanged."""
    return stage.with_fields(stop="first") if isinstance(stage, Mix) else stage


def scale_weights(
    stages: Sequence[Stage], weights: Sequence[float] | None
) -> tuple[tuple[Stage, ...], tuple[int, ...]]:
    """Return the `stages` that have a positive weight, and those weights scaled to integers."""
    try:
        values = np.ones(len(stages)) if weights is None else np.array(weights, float)
    except (TypeError, ValueError):
        values = np.empty(0)  # which has the wrong shape, and so raises below
    is_valid = np.isfinite(values).all() and (values >= 0).all() and values.any()
    if values.shape != (len(stages),) or not is_valid:
        raise UsageError(
            f"weights must have one weight for each dataset ({len(stages)} in total), finite, "
            f"not negative and not all 0; got {weights!r:.80}."
        )
    inputs = tuple(stage for stage, value in zip(stages, values, strict=True) if value)
    relative_weights = (values[values > 0] / values.max()).tolist()
    return inputs, tuple(max(1, round(weight * _MAX_INTEGER_WEIGHT)) for weight in relative_weights)
