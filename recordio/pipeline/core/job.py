"""The unit of work that a stage plans and that worker threads execute."""

from __future__ import annotations

from abc import ABC, abstractmethod
from enum import IntEnum
from typing import TypeAlias

from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.results import Result
from recordio.types import Ints

# A slice with an explicit start and stop, or row indices in any order.
RowSelection: TypeAlias = slice | Ints


class Lookahead(IntEnum):
    """How far ahead of the consumer a job may be planned. A composite job takes the maximum."""

    UNLIMITED = 0  # planning needed only arithmetic
    LIMITED = 1  # planning had to read records
    REMOTE = 2  # planning reads records over a network, so many tasks should be in flight


class Job(ABC):
    """The work that produces a sequence of elements, which are called its rows.

    Worker threads execute slices of a job in any order, and possibly more than once, so a job
    contains everything that it needs.
    """

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def select_rows(self, rows: RowSelection) -> Job:
        """Return the job that produces only the elements at `rows`."""

    def slice_rows(self, start: int, stop: int) -> Job:
        return self.select_rows(slice(start, stop))

    @abstractmethod
    def execute(self, context: ExecutionContext) -> Result: ...

    @abstractmethod
    def get_seeds(self) -> Ints:
        """Return each element's seed. It depends on the record and epoch, not on rank or thread."""

    @abstractmethod
    def reseed(self, seeds: Ints) -> None:
        """Mix `seeds` into the elements' seeds. A seed of 0 leaves its element unchanged."""

    @abstractmethod
    def describe_origin(self) -> str:
        """Return the location of the first element's record, for error messages."""

    @abstractmethod
    def get_input_bytes(self) -> int:
        """Return the number of bytes that `execute` will read, so that tasks can be sized."""

    @abstractmethod
    def get_lookahead(self, context: ExecutionContext) -> Lookahead: ...

    def annotate_exception(self, error: Exception, method_name: str, row: int) -> None:
        """Add the origin of the element at `row` as a note to an error of a user's function."""
        note = f"{method_name}() was given {self.slice_rows(row, row + 1).describe_origin()}."
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)
