"""Reports an epoch's selection checksums and length from the planner thread to the iterator."""

import contextlib
from collections import deque
from dataclasses import dataclass

from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.job import Job
from recordio.pipeline.core.source import ReadOptions
from recordio.pipeline.core.stage import Stage
from recordio.pipeline.core.traversal import compute_selection_checksums
from recordio.types import Ints

_RETAINED_POSITIONS = 4096  # for callers that prefetch, and save an earlier position


class EpochLog:
    """The selection checksum after each planned element, and the epoch's length once known."""

    def __init__(self) -> None:
        self.length: int | None = None
        self._checksums: deque[tuple[int, Ints]] = deque()  # the arguments of `add_checksums`

    def add_checksums(self, first_count: int, checksums: Ints) -> None:
        """Store the checksums after `first_count` elements, after one more, and so on."""
        self._checksums.append((first_count, checksums))

    def get_checksum(self, count: int) -> int | None:
        """Return the checksum after `count` elements, or None if it isn't stored."""
        for first_count, checksums in self._checksums.copy():
            if 0 <= count - first_count < len(checksums):
                return int(checksums[count - first_count])
        return None

    def discard_checksums(self, position: int) -> None:
        """Discard the checksums that are more than `_RETAINED_POSITIONS` before `position`."""
        while len(self._checksums) > 1 and self._checksums[1][0] < position - _RETAINED_POSITIONS:
            self._checksums.popleft()


@dataclass(frozen=True, eq=False)
class LoggingStage(Stage):
    """The last stage of an iteration. It fills `log` as consecutive positions are planned."""

    parent: Stage
    log: EpochLog
    logs_length: bool  # whether to detect the end of the epoch while planning its last element

    def plan(
        self, context: ExecutionContext, epoch_key: int, positions: Ints, read_options: ReadOptions
    ) -> Job:
        job = self.parent.plan(context, epoch_key, positions, read_options)
        if self.properties.has_selection:
            checksums = compute_selection_checksums(self.parent, context, epoch_key, positions + 1)
            self.log.add_checksums(int(positions[0]) + 1, checksums)
        if self.logs_length:
            planned_count = int(positions[-1]) + 1
            with contextlib.suppress(Exception):  # planning the next position raises it again
                if self.parent.get_length(context, epoch_key, planned_count + 1) == planned_count:
                    self.log.length = planned_count
        return job

    def describe(self) -> str:
        return ""
