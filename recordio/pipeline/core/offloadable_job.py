"""Jobs that can be offloaded to a worker process, for `options(processes=)`.

Threads still read and decode, because that releases the GIL, and because caches, streams and the
count of skipped records belong to this process. A worker receives their result, and executes the
rest of the task.
"""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from typing import Self

from recordio.errors import Error
from recordio.pipeline.core.composite_jobs import WrappingJob
from recordio.pipeline.core.execution_context import ExecutionContext, IterationCancelled
from recordio.pipeline.core.job import Job, Lookahead, RowSelection
from recordio.pipeline.core.results import Result
from recordio.types import Element, Ints

ElementFunction = Callable[..., Element]


class OffloadableJob(WrappingJob):
    """A job that needs the result of `inner`, and no other state of this process."""

    runs_user_function = False  # offloading starts at the first job that does
    can_offload = True

    @abstractmethod
    def transform_result(self, result: Result, context: ExecutionContext) -> Result:
        """Return this job's result for the `result` of `inner`."""

    def map_functions(self, convert: Callable[[ElementFunction], ElementFunction], /) -> Self:
        """Return this job with `convert(function)` in place of each function that it calls."""
        return self

    def execute(self, context: ExecutionContext) -> Result:
        jobs = self._list_offloaded_jobs() if context.process_count else []
        if not jobs:
            return self.transform_result(self.inner.execute(context), context)
        result = jobs[0].inner.execute(context)
        worker_result, worker_traceback = _execute_in_worker(jobs, result, context)
        if worker_result is not None:
            return worker_result
        # Run the jobs here, so that an error is the one that threads raise, and can be debugged.
        for job in jobs:
            result = job.transform_result(result, context)
        if worker_traceback:
            raise Error(
                "A function works in this process, but failed in a worker of options(processes=). "
                "A worker doesn't share this process's state, and its results must be picklable.\n"
                + worker_traceback
            )
        return result

    def _list_offloaded_jobs(self) -> list[OffloadableJob]:
        """Return the jobs from the innermost one that runs a user's function, out to this one."""
        jobs: list[OffloadableJob] = []
        job: Job = self
        while isinstance(job, OffloadableJob) and job.can_offload:
            jobs.insert(0, job)
            job = job.inner
        while jobs and not jobs[0].runs_user_function:
            del jobs[0]
        return jobs


def _execute_in_worker(
    jobs: list[OffloadableJob], input_result: Result, context: ExecutionContext
) -> tuple[Result | None, str]:
    """Return the result of `jobs` or a traceback, or neither if no worker is available."""
    from recordio.concurrency.process_pool import PoolUnavailableError, WorkerError

    try:
        with context.use_process_pool() as pool:
            job: Job = _CompletedJob(input_result, jobs[0].inner.get_seeds())
            for outer_job in jobs:
                job = replace(outer_job.map_functions(pool.register_function), inner=job)
            return pool.run_task(functools.partial(_execute_job, job), context.stop_event), ""
    except CancelledError:
        raise IterationCancelled from None
    except WorkerError as error:
        return None, str(error)
    except PoolUnavailableError:
        return None, ""


def _execute_job(job: Job) -> Result:
    return job.execute(ExecutionContext(1))


@dataclass
class _CompletedJob(Job):
    """Replaces, in a worker, the job that the parent process has already executed."""

    result: Result
    seeds: Ints

    def __len__(self) -> int:
        return len(self.result)

    def select_rows(self, rows: RowSelection) -> Job:
        return self  # only `annotate_exception` calls this, and the parent raises that error again

    def execute(self, context: ExecutionContext) -> Result:
        return self.result

    def get_seeds(self) -> Ints:
        return self.seeds

    def reseed(self, seeds: Ints) -> None:
        self.seeds = self.seeds ^ seeds

    def describe_origin(self) -> str:
        return "an element"

    def get_input_bytes(self) -> int:
        return 0

    def get_lookahead(self, context: ExecutionContext) -> Lookahead:
        return Lookahead.UNLIMITED
