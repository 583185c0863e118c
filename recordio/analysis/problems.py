"""Collects the problems that a scan finds, in bounded memory."""

from __future__ import annotations

from collections import Counter

from recordio.errors import DataError
from recordio.format.scanner import CorruptRange
from recordio.reports import Problem

MAX_PROBLEM_COUNT = 10_000


class ProblemCollector:
    """Stores the first `max_count` problems (None: all), and counts every problem by kind."""

    def __init__(self, max_count: int | None = MAX_PROBLEM_COUNT) -> None:
        self.max_count = max_count
        self.entries: list[Problem] = []
        self.counts_by_kind: Counter[str] = Counter()

    def add_problem(
        self, file: str | None, record: int | None, offset: int | None, kind: str, message: str
    ) -> None:
        self.counts_by_kind[kind] += 1
        if self.max_count is None or len(self.entries) < self.max_count:
            problem = Problem(file=file, record=record, offset=offset, kind=kind, message=message)
            self.entries.append(problem)

    def add_error(self, error: DataError) -> None:
        self.add_problem(error.path, error.record, error.offset, error.kind, error.message)

    def merge_problems(self, other: ProblemCollector) -> None:
        self.counts_by_kind.update(other.counts_by_kind)
        capacity = None if self.max_count is None else self.max_count - len(self.entries)
        self.entries += other.entries[:capacity]


def convert_problem_to_error(problem: Problem) -> DataError:
    location = problem["file"], problem["record"], problem["offset"]
    return DataError(problem["message"], *location, problem["kind"])


def describe_corrupt_range(corrupt_range: CorruptRange, path: str) -> Problem:
    """Return the report entry for `corrupt_range` of the file at `path`."""
    return Problem(
        file=path,
        record=corrupt_range.first_record,
        offset=corrupt_range.offset,
        kind=corrupt_range.kind,
        message=corrupt_range.message,
    )
