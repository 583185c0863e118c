"""Checks that a recomputed element has the metadata that the scan extracted from it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from recordio.errors import UsageError
from recordio.kernels.permutation import hash_integers
from recordio.pipeline.core.composite_jobs import GroupingJob, WrappingJob
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.job import Job, RowSelection
from recordio.pipeline.core.results import Result, concatenate_results
from recordio.pipeline.indexing.output_index import Metadata
from recordio.types import Ints, IntTable

DETERMINISM_ADVICE = (
    "A function must return the same result for the same element here: draw random numbers from "
    "the `rng` parameter of a function passed to map() or flat_map()."
)
_MAX_ATTEMPTS = 256
_MAX_RESEEDED_ATTEMPTS = 8


@dataclass
class VerifyingJob(WrappingJob):
    """Recomputes each element of the inner job until its metadata equals `expected_metadata`.

    For a nondeterministic function this is rejection sampling, so the resulting elements have the
    same distribution as those that were scanned.

    is_enabled: False while the inner job is known to reproduce the scanned elements.
    applied_seeds: the seeds that `reseed` has mixed into the inner job.
    """

    extract_metadata: Callable[[ExecutionContext, Job, Result], Metadata]
    expected_metadata: Metadata
    method_name: str
    is_enabled: bool
    applied_seeds: Ints

    def select_rows(self, rows: RowSelection) -> "VerifyingJob":
        return VerifyingJob(
            self.inner.select_rows(rows),
            self.extract_metadata,
            self.expected_metadata[rows],
            self.method_name,
            self.is_enabled,
            self.applied_seeds[rows],
        )

    def reseed(self, seeds: Ints) -> None:
        self.inner.reseed(seeds)
        self.applied_seeds = self.applied_seeds ^ seeds
        self.is_enabled = True

    def execute(self, context: ExecutionContext) -> Result:
        result = self.inner.execute(context)
        if not self.is_enabled:
            return result
        mismatched_rows = self._find_mismatches(context, result)
        return (
            self._retry_rows(context, result, mismatched_rows) if len(mismatched_rows) else result
        )

    def _retry_rows(self, context: ExecutionContext, result: Result, rows: Ints) -> Result:
        """Return `result` with its `rows` replaced by recomputed elements that match."""
        results = [result]
        result_rows = np.arange(len(self))  # of each element, in the concatenated `results`
        row_count = len(self)
        for attempt in range(_MAX_ATTEMPTS):
            context.raise_if_cancelled()
            job = self.select_rows(rows)
            seeds = job.applied_seeds
            if seeds.any():
                # Try other seeds first. Then undo the reseeding, to get the scanned element.
                uses_other_seed = (seeds != 0) & (attempt < _MAX_RESEEDED_ATTEMPTS)
                job.reseed(seeds ^ hash_integers(attempt, seeds) * uses_other_seed)
            result = job.inner.execute(context)
            mismatches = job._find_mismatches(context, result)
            matches = np.setdiff1d(np.arange(len(job)), mismatches)
            if len(matches):
                results.append(result.take(matches))
                result_rows[rows[matches]] = row_count + np.arange(len(matches))
                row_count += len(matches)
            rows = rows[mismatches]
            if not len(rows):
                return concatenate_results(results).take(result_rows)
        raise _build_mismatch_error(self.inner, int(rows[0]), self.method_name)

    def _find_mismatches(self, context: ExecutionContext, result: Result) -> Ints:
        """Return the rows of `result` that have other metadata and were not skipped."""
        metadata = self.extract_metadata(context, self.inner, result)
        is_different = (metadata != self.expected_metadata).any(1)
        if result.skipped_mask is not None:
            is_different &= ~result.skipped_mask
        return np.flatnonzero(is_different)


def check_member_sizes(job: GroupingJob, sizes: IntTable, method_name: str) -> None:
    """Raise unless `sizes`, with a row for each member of `job`, equal those of the scan.

    This covers the inputs that have no enabled `VerifyingJob`, whose records may have changed.
    """
    is_different = (sizes != job.member_details[:, 1:]).any(1)
    if is_different.any():
        row = int(job.member_rows[np.argmax(is_different)])
        raise _build_mismatch_error(job.inner, row, method_name)


def _build_mismatch_error(job: Job, row: int, method_name: str) -> UsageError:
    origin = job.slice_rows(row, row + 1).describe_origin()
    return UsageError(
        f"{method_name}(): recomputing {origin} produces another length or predicate result. "
        f"{DETERMINISM_ADVICE} If the record has changed or become corrupt, open the dataset again."
    )
