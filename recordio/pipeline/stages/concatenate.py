"""The stage of concatenate()."""

from dataclasses import dataclass, field

import numpy as np

from recordio.pipeline.core.composite_jobs import plan_by_group
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.job import Job
from recordio.pipeline.core.source import UNBOUNDED, ReadOptions
from recordio.pipeline.core.stage import InputPrefix, MultiInputStage
from recordio.types import Ints


@dataclass
class _EpochState:
    """The start positions of the inputs, cached because finding a length can require a scan."""

    input_starts: list[int] = field(default_factory=lambda: [0])


@dataclass(frozen=True, eq=False)
class Concatenate(MultiInputStage):
    """Yields one epoch of each input, in order. Only the last input may be infinite."""

    method_name = "concatenate"

    def _get_layout(
        self, context: ExecutionContext, epoch_key: int, limit: int
    ) -> tuple[list[int], int]:
        """Return the known start positions of the inputs, and the length, at most `limit`."""
        starts = context.get_epoch_state(self, epoch_key, _EpochState).input_starts
        while starts[-1] < limit and len(starts) <= len(self.inputs):
            input_index = len(starts) - 1
            input_limit = UNBOUNDED if limit == UNBOUNDED else limit - starts[-1]
            input_key = self.get_input_epoch_key(epoch_key, input_index)
            end = starts[-1] + self.inputs[input_index].get_length(context, input_key, input_limit)
            if end >= limit:  # the input may have more elements, so `end` must not be cached
                return starts, limit
            starts.append(end)
        return starts, min(limit, starts[-1])

    def get_length(self, context: ExecutionContext, epoch_key: int, limit: int = UNBOUNDED) -> int:
        _, length = self._get_layout(context, epoch_key, limit)
        return length

    def plan(
        self, context: ExecutionContext, epoch_key: int, positions: Ints, read_options: ReadOptions
    ) -> Job:
        starts, _ = self._get_layout(context, epoch_key, int(positions.max()) + 1)
        # An empty input has the same start as the next one, so side="right" skips it.
        input_indices = np.searchsorted(starts, positions, "right") - 1

        def plan_input(input_index: int, rows: Ints) -> Job:
            input_key = self.get_input_epoch_key(epoch_key, input_index)
            input_positions = positions[rows] - starts[input_index]
            return self.inputs[input_index].plan(context, input_key, input_positions, read_options)

        return plan_by_group(input_indices, plan_input)

    def get_input_prefixes(
        self, context: ExecutionContext, epoch_key: int, counts: Ints
    ) -> list[InputPrefix]:
        starts, _ = self._get_layout(context, epoch_key, int(counts[-1]))
        bounds = starts + [UNBOUNDED] * len(self.inputs)  # no count reaches the unknown starts
        prefixes = []
        for index in range(len(self.inputs)):
            start, stop = bounds[index : index + 2]
            input_counts = counts.clip(start, stop) - start
            prefixes.append(self.create_input_prefix(epoch_key, index, input_counts))
        return prefixes

    def describe(self) -> str:
        return f"concatenate({', '.join(self.describe_inputs())})"
