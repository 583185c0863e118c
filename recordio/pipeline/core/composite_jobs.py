"""Jobs that wrap or combine other jobs, for any stage to use."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from recordio.features.columns.indexing import group_indices_by_value, select_spans
from recordio.kernels.permutation import hash_integers
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.job import Job, Lookahead, RowSelection
from recordio.pipeline.core.results import Result, concatenate_results
from recordio.types import Ints, IntTable


@dataclass
class WrappingJob(Job):
    """A job with one element for each of `inner`'s. It delegates every method except `execute`."""

    inner: Job

    def __len__(self) -> int:
        return len(self.inner)

    def select_rows(self, rows: RowSelection) -> Job:
        return replace(self, inner=self.inner.select_rows(rows))

    def get_seeds(self) -> Ints:
        return self.inner.get_seeds()

    def reseed(self, seeds: Ints) -> None:
        self.inner.reseed(seeds)

    def describe_origin(self) -> str:
        return self.inner.describe_origin()

    def get_input_bytes(self) -> int:
        return self.inner.get_input_bytes()

    def get_lookahead(self, context: ExecutionContext) -> Lookahead:
        return self.inner.get_lookahead(context)


class LimitedLookaheadJob(WrappingJob):
    """Stops the planner from running far ahead, because its plans depend on what has been read."""

    def execute(self, context: ExecutionContext) -> Result:
        return self.inner.execute(context)

    def get_lookahead(self, context: ExecutionContext) -> Lookahead:
        return max(Lookahead.LIMITED, self.inner.get_lookahead(context))


@dataclass
class GroupingJob(Job):
    """Builds each element from rows of `inner`, which are called its members.

    The members of element `i` are `member_rows[bounds[i]:bounds[i + 1]]`. A row of `inner` is
    computed once, however many elements it is a member of.

    member_details: a row for each member. Column 0 is the index of the part of the input that the
        member uses, and the other columns are the sizes that were measured for it.
    has_seed_independent_lengths: the inputs keep their lengths when they are reseeded.
    """

    inner: Job
    member_rows: Ints
    bounds: Ints
    member_details: IntTable
    has_seed_independent_lengths: bool
    extra_seeds: Ints | int = field(default=0, kw_only=True)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def select_rows(self, rows: RowSelection) -> Job:
        members, bounds = select_spans(self.bounds, rows)
        inner_rows, member_rows = np.unique(self.member_rows[members], return_inverse=True)
        seeds = self.extra_seeds if isinstance(self.extra_seeds, int) else self.extra_seeds[rows]
        return replace(
            self,
            inner=self.inner.select_rows(inner_rows),
            member_rows=member_rows,
            bounds=bounds,
            member_details=self.member_details[members],
            extra_seeds=seeds,
        )

    def get_seeds(self) -> Ints:
        first_members = self.bounds[:-1]
        input_seeds = self.inner.get_seeds()[self.member_rows[first_members]]
        part_indices = self.member_details[first_members, 0]
        return hash_integers(1, input_seeds ^ part_indices) ^ self.extra_seeds

    def reseed(self, seeds: Ints) -> None:
        self.extra_seeds = self.extra_seeds ^ seeds
        if self.has_seed_independent_lengths:
            # Each member gets a row of its own, so that it can have its own seed.
            self.inner = self.inner.select_rows(self.member_rows)
            self.member_rows = np.arange(len(self.member_rows))
            self.inner.reseed(np.repeat(seeds, np.diff(self.bounds)))

    def describe_origin(self) -> str:
        return f"a part of {self.inner.select_rows(self.member_rows[:1]).describe_origin()}"

    def get_input_bytes(self) -> int:
        return self.inner.get_input_bytes()

    def get_lookahead(self, context: ExecutionContext) -> Lookahead:
        return self.inner.get_lookahead(context)


@dataclass
class MergeJob(Job):
    """Interleaves jobs: element `i` is the next element of `jobs[job_indices[i]]`."""

    jobs: list[Job]
    job_indices: Ints

    def __len__(self) -> int:
        return len(self.job_indices)

    def select_rows(self, rows: RowSelection) -> Job:
        if isinstance(rows, slice):
            return self._select_slice(rows)
        job_indices = self.job_indices[rows]
        job_lengths = np.bincount(self.job_indices)
        job_starts = job_lengths.cumsum() - job_lengths
        rows_in_jobs = self._compute_order()[rows] - job_starts[job_indices]

        def select_from_job(job_index: int, group_rows: Ints) -> Job:
            return self.jobs[job_index].select_rows(rows_in_jobs[group_rows])

        return plan_by_group(job_indices, select_from_job)

    def _select_slice(self, rows: slice) -> Job:
        starts = np.bincount(self.job_indices[: rows.start], minlength=len(self.jobs)).tolist()

        def slice_job(job_index: int, group_rows: Ints) -> Job:
            start = starts[job_index]
            return self.jobs[job_index].slice_rows(start, start + len(group_rows))

        return plan_by_group(self.job_indices[rows], slice_job)

    def _compute_order(self) -> Ints:
        """Return the row of each element in the concatenated results of `jobs`."""
        order = np.empty(len(self), np.int64)
        order[np.argsort(self.job_indices, kind="stable")] = np.arange(len(self))
        return order

    def execute(self, context: ExecutionContext) -> Result:
        result = concatenate_results([job.execute(context) for job in self.jobs])
        is_sorted = (self.job_indices[1:] >= self.job_indices[:-1]).all()
        return result if is_sorted else result.take(self._compute_order())

    def get_seeds(self) -> Ints:
        return np.concatenate([job.get_seeds() for job in self.jobs])[self._compute_order()]

    def reseed(self, seeds: Ints) -> None:
        for job_index, rows in group_indices_by_value(self.job_indices):
            self.jobs[job_index].reseed(seeds[rows])

    def describe_origin(self) -> str:
        return self.jobs[int(self.job_indices[0])].describe_origin()

    def get_input_bytes(self) -> int:
        return sum(job.get_input_bytes() for job in self.jobs)

    def get_lookahead(self, context: ExecutionContext) -> Lookahead:
        return max(job.get_lookahead(context) for job in self.jobs)


def plan_by_group(group_ids: Ints, plan_group: Callable[[int, Ints], Job]) -> Job:
    """Return a job with one element for each of `group_ids`, in that order.

    `plan_group(group_id, rows)` returns the job for the `rows` that have one distinct id.
    """
    groups = group_indices_by_value(group_ids)
    jobs = [plan_group(group_id, rows) for group_id, rows in groups]
    if len(jobs) == 1:
        return jobs[0]
    return MergeJob(jobs, np.searchsorted([group_id for group_id, _ in groups], group_ids))
