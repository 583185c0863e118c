"""A thread pool, its default size, and ordered parallel iteration in bounded memory."""

import functools
import itertools
import math
import os
import re
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, wait
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeAlias, TypeVar

from recordio.arguments import validate_integer
from recordio.concurrency.shutdown import register_exit_handler
from recordio.system import MAX_WAIT_SECONDS, register_at_fork
from recordio.system.limits import get_affinity_core_count, get_container_core_count, get_cpu_quota

T = TypeVar("T")
R = TypeVar("R")
# A task is a future and the call that completes it. None tells the threads to exit.
_TaskQueue: TypeAlias = "SimpleQueue[tuple[Future[Any], Callable[[], object]] | None]"

IO_THREAD_COUNT = 32  # for tasks that wait on the network
_EXIT_TIMEOUT_SECONDS = 5
# The number of ranks on this machine, as set by torchrun, Open MPI, MVAPICH, MPICH and srun.
_LOCAL_RANK_COUNT_VARIABLES = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
)


def resolve_thread_count(threads: int | None = None) -> int:
    """Return `threads` or, if it is None, this rank's share of the available cores."""
    if threads is not None:
        return validate_integer("threads", threads, 1)
    affinity_core_count = get_affinity_core_count()
    # Divide the container's cores, because a pinned rank's affinity mask is its share already.
    total_core_count = min(max(affinity_core_count, get_container_core_count()), get_cpu_quota())
    cores_per_rank = math.ceil(total_core_count / _get_local_rank_count())
    return max(1, min(affinity_core_count, cores_per_rank))


def _get_local_rank_count() -> int:
    values = [os.environ.get(name, "") for name in _LOCAL_RANK_COUNT_VARIABLES]
    if os.environ.get("MASTER_ADDR") in ("127.0.0.1", "localhost"):  # all ranks are on this machine
        values.append(os.environ.get("WORLD_SIZE", ""))
    matches = (re.match(r"\d+", value) for value in values)
    return max([1, *(int(match[0]) for match in matches if match)])


class ThreadPool:
    """Runs tasks on up to `max_thread_count` threads, or on one for each core if that is None.

    The threads exit when the pool is shut down or garbage collected. When the interpreter exits,
    queued tasks are canceled, or completed if `drain_at_exit` is set.

    `ThreadPoolExecutor` rejects tasks once the main thread has returned, which would break an
    iteration on another thread, and a writer that an exit handler closes.
    """

    def __init__(
        self, max_thread_count: int | None, name: str = "recordio", *, drain_at_exit: bool = False
    ) -> None:
        self.drain_at_exit = drain_at_exit
        self._queue: _TaskQueue = SimpleQueue()
        self._max_thread_count = resolve_thread_count(max_thread_count)
        self._name = name
        self._idle_semaphore = threading.Semaphore(0)
        self._threads: list[threading.Thread] = []
        self._lock = threading.RLock()
        self._is_shut_down = False

    def __del__(self) -> None:
        # A weak reference's callback would run before the `__del__` of the pool's owner.
        self._queue.put(None)

    def submit(self, function: Callable[..., R], *arguments: object) -> Future[R]:
        """Schedule `function(*arguments)`. After `shutdown`, return a canceled future.

        If the pool has no thread and can't start one, the task runs on the calling thread.
        """
        future: Future[R] = Future()
        call = functools.partial(function, *arguments)
        with self._lock:
            if self._is_shut_down:
                future.cancel()
                return future
            is_busy = not self._idle_semaphore.acquire(blocking=False)
            if is_busy and len(self._threads) < self._max_thread_count and not _exit_event.is_set():
                self._start_thread()
            if self._threads:
                self._queue.put((future, call))
                return future
        _run_task(future, call)
        return future

    def shutdown(self, timeout: float | None = 0) -> None:
        """Cancel queued tasks, and wait `timeout` seconds for running tasks (None: no limit)."""
        with self._lock:
            self._is_shut_down = True
            try:
                while True:
                    if task := self._queue.get_nowait():
                        future, _ = task
                        future.cancel()
            except Empty:
                self._queue.put(None)
        deadline = None if timeout is None else time.monotonic() + timeout
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(None if deadline is None else max(0, deadline - time.monotonic()))

    def _finish_queued_tasks(self) -> None:
        """At exit, finish all tasks and stop the threads. Later tasks run on the calling thread."""
        with self._lock:
            self._queue.put(None)
            while self._threads:
                self._threads.pop().join()

    def _start_thread(self) -> None:
        # The thread must not reference the pool, or the pool would never be garbage collected.
        arguments = (self._queue, self._idle_semaphore)
        thread = threading.Thread(target=_run_worker, args=arguments, name=self._name, daemon=True)
        try:
            thread.start()
        except RuntimeError:  # some Python versions can't start a thread in an exit handler
            return
        if not self._threads:
            _started_pools.add(self)
        self._threads.append(thread)


def _run_worker(queue: _TaskQueue, idle_semaphore: threading.Semaphore) -> None:
    while task := queue.get():
        _run_task(*task)
        del task  # an idle thread must not keep the result alive
        idle_semaphore.release()
    queue.put(None)  # stops the next thread


def _run_task(future: Future[R], call: Callable[[], R]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
            del future, call  # breaks the reference cycle through the traceback


_started_pools: weakref.WeakSet[ThreadPool] = weakref.WeakSet()
_exit_event = threading.Event()


def _shutdown_all_pools() -> None:
    """Stop all threads, because one that runs a kernel during interpreter teardown can crash."""
    deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
    _exit_event.set()
    for pool in list(_started_pools):
        if pool.drain_at_exit:
            pool._finish_queued_tasks()
        else:
            pool.shutdown(timeout=deadline - time.monotonic())


register_exit_handler(_shutdown_all_pools)
register_at_fork(after_in_child=_started_pools.clear)


def wait_for_result(future: Future[R]) -> R:
    """Return `future.result()`, with a wait that Ctrl-C interrupts on Windows too."""
    while MAX_WAIT_SECONDS and not future.done():
        wait([future], MAX_WAIT_SECONDS)
    return future.result()


def map_in_order(
    function: Callable[[T], R],
    items: Iterable[T],
    thread_count: int,
    max_pending_count: int | None = None,
) -> Generator[R, None, None]:
    """Yield `function(item)` for each of `items` in order, computed on `thread_count` threads.

    At most `max_pending_count` items (default: two per thread) are submitted but not yet yielded.
    """
    items = iter(items)
    first_items = list(itertools.islice(items, 2))
    if thread_count == 1 or len(first_items) < 2:
        yield from map(function, itertools.chain(first_items, items))
        return
    max_pending_count = max_pending_count or 2 * thread_count
    pool = ThreadPool(thread_count)
    futures: deque[Future[R]] = deque()
    try:
        for item in itertools.chain(first_items, items):
            futures.append(pool.submit(function, item))
            if len(futures) >= max_pending_count:
                yield wait_for_result(futures.popleft())
        while futures:
            yield wait_for_result(futures.popleft())
        pool.shutdown(timeout=None)
    finally:
        pool.shutdown()


def run_parallel_loop(
    pool: ThreadPool, max_helper_count: int, function: Callable[[int], object], count: int
) -> None:
    """Call `function(index)` for each index in `range(count)`.

    The calls run on this thread and on up to `max_helper_count` idle threads of `pool`. This thread
    never waits for a busy pool, so a task of `pool` may call this function without deadlock. If
    calls fail, the exception of the lowest index is raised.
    """
    if count == 1:
        function(0)
        return
    indices = itertools.count()
    errors: dict[int, Exception] = {}
    stop_event = threading.Event()

    def process_indices() -> None:
        while not stop_event.is_set() and (index := next(indices)) < count:
            try:
                function(index)
            except Exception as error:
                errors[index] = error
                stop_event.set()

    futures = [pool.submit(process_indices) for _ in range(min(max_helper_count, count - 1))]
    try:
        process_indices()
    finally:
        stop_event.set()
        for future in futures:
            if not future.cancel():
                wait_for_result(future)
    if errors:
        raise errors[min(errors)]


class Prefetcher(Generic[T]):
    """Computes the next item of an iterator on `pool` while the caller uses the current item."""

    def __init__(self, items: Iterator[T], pool: ThreadPool) -> None:
        self._items = items
        self._pool = pool
        self._next_future: Future[T | None] | None = None
        self._has_started = False

    def get_next(self) -> T | None:
        """Return the next item, or None if the iterator is exhausted."""
        if self._next_future is None:
            item = next(self._items, None)
        else:
            item = wait_for_result(self._next_future)
        # Prefetching starts at the second call, because often only one item exists or is needed.
        if item is not None and self._has_started:
            self._next_future = self._pool.submit(next, self._items, None)
        self._has_started = True
        return item
