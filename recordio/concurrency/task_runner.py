"""Runs one task for each shard, on local threads or on Ray, with a progress bar."""

import contextlib
import math
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, wait
from typing import NamedTuple, TypeAlias, TypeVar

from recordio.arguments import import_optional
from recordio.concurrency.thread_pool import ThreadPool, resolve_thread_count
from recordio.errors import Error, StorageError
from recordio.system import MAX_WAIT_SECONDS

T = TypeVar("T")
R = TypeVar("R")
UpdateProgress: TypeAlias = Callable[[int], object]


class TaskContext(NamedTuple):
    """The second argument of a task function."""

    thread_count: int  # how many threads the task may use
    # Advances the progress bar by an amount. Raises CancelledError once the run is canceled.
    report_progress: Callable[[int], None]


@contextlib.contextmanager
def show_progress(label: str, total: int | None, unit: str = "B") -> Iterator[UpdateProgress]:
    """Show a progress bar if stderr is a terminal, and yield a function that advances it."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda amount: None
        return
    from tqdm import tqdm

    with tqdm(desc=label, total=total, unit=unit, unit_scale=True, leave=False, delay=0.3) as bar:
        yield bar.update


def run_tasks(
    function: Callable[[T, TaskContext], R],
    tasks: Sequence[T],
    weights: Sequence[int],
    label: str,
    *,
    unit: str = "B",
    threads: int | None = None,
    ray: bool | str = False,
) -> list[R]:
    """Call `function` on each of `tasks` concurrently, and return the results in order.

    `weights` is each task's share of the progress bar, in `unit`. `ray` is True or the address of
    a cluster. Ray may run a task twice, so each attempt must write to unique file names.
    """
    with show_progress(label, sum(weights), unit) as update_progress:
        if ray:
            threads_per_task = 1 if threads is None else resolve_thread_count(threads)
            return _run_on_ray(function, tasks, weights, update_progress, ray, threads_per_task)
        thread_count = resolve_thread_count(threads)
        return _run_on_threads(function, tasks, weights, update_progress, thread_count)


def _run_on_threads(
    function: Callable[[T, TaskContext], R],
    tasks: Sequence[T],
    weights: Sequence[int],
    update_progress: UpdateProgress,
    thread_count: int,
) -> list[R]:
    cancel_event = threading.Event()
    # With few tasks, the last ones would leave cores idle unless each can use several threads.
    threads_per_task = 1
    if len(tasks) < 16 * thread_count:
        threads_per_task = min(thread_count, math.ceil(2 * thread_count / max(len(tasks), 1)) + 1)

    def run_task(task: T, remaining_weight: int) -> R:
        def report_progress(amount: int) -> None:
            nonlocal remaining_weight
            if cancel_event.is_set():
                raise CancelledError
            update_progress(min(amount, remaining_weight))
            remaining_weight -= min(amount, remaining_weight)

        result = function(task, TaskContext(threads_per_task, report_progress))
        update_progress(remaining_weight)
        return result

    if len(tasks) == 1 or thread_count == 1:
        return list(map(run_task, tasks, weights))
    pool = ThreadPool(thread_count)
    try:
        futures = [pool.submit(run_task, *pair) for pair in zip(tasks, weights, strict=True)]
        pending = set(futures)
        while pending:
            done, pending = wait(pending, MAX_WAIT_SECONDS, FIRST_EXCEPTION)
            for future in done:
                future.result()  # raises the task's exception
        return [future.result() for future in futures]
    finally:
        cancel_event.set()
        pool.shutdown(timeout=None)


def _run_remote_task(
    function: Callable[[T, TaskContext], R], task: T, thread_count: int
) -> R | Error:
    try:
        return function(task, TaskContext(thread_count, lambda amount: None))
    except Error as error:  # if it were raised, Ray would wrap it in a traceback
        return error


def _run_on_ray(
    function: Callable[[T, TaskContext], R],
    tasks: Sequence[T],
    weights: Sequence[int],
    update_progress: UpdateProgress,
    address: bool | str,
    threads_per_task: int,
) -> list[R]:
    ray = import_optional("ray", "ray")
    if not ray.is_initialized():
        try:
            with contextlib.redirect_stdout(sys.stderr):
                ray.init(address if isinstance(address, str) else None, log_to_driver=False)
        except (ConnectionError, ValueError) as error:
            raise StorageError(f"Can't reach Ray at {address}: {error}") from None
    remote_function = ray.remote(max_retries=5)(_run_remote_task)
    function_reference = ray.put(function)
    task_indices = {
        remote_function.remote(function_reference, task, threads_per_task): index
        for index, task in enumerate(tasks)
    }
    results: dict[int, R] = {}
    pending = list(task_indices)
    try:
        while pending:
            (reference,), pending = ray.wait(pending)
            result = ray.get(reference)
            if isinstance(result, Error):
                raise result
            results[task_indices[reference]] = result
            update_progress(weights[task_indices[reference]])
    except ray.exceptions.RayError as error:
        raise Error(
            f"A task failed on Ray. Check that recordio is installed on every node. {error}"
        ) from error
    finally:
        for reference in pending:
            ray.cancel(reference)
    return [results[index] for index in range(len(tasks))]
