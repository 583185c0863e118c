"""The thread pools, cancellation flag and planner state of one iteration over a dataset."""

from __future__ import annotations

import contextlib
import copy
import importlib
import threading
import time
import weakref
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, TypeVarTuple

from recordio.concurrency.thread_pool import (
    IO_THREAD_COUNT,
    Prefetcher,
    ThreadPool,
    resolve_thread_count,
    run_parallel_loop,
)
from recordio.errors import DataError
from recordio.pipeline.core.bounded_cache import BoundedCache
from recordio.shards.error_handler import ErrorHandler

if TYPE_CHECKING:
    from recordio.concurrency.process_pool import ProcessPool

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

MAX_CACHED_EPOCHS = 4
_MAX_TRACKED_SKIPPED_RECORDS = 1 << 16
_THREADS_PER_PROCESS = 2  # one waits for the process, while the other prepares its next task


class IterationCancelled(BaseException):
    """Raised in the planner and in tasks after the consumer has closed the iteration."""


class ProcessLocalList(list[T]):
    """State that a stage retains between iterations. A pickled copy is empty."""

    def __reduce__(self) -> tuple[object, ...]:
        return ProcessLocalList, ()


class ExecutionOptions(NamedTuple):
    """The arguments of `Dataset.options`. None selects the default."""

    threads: int | None = None
    prefetch: int | None = None
    processes: int | None = None

    @classmethod
    def combine(cls, inputs: Sequence[ExecutionOptions]) -> ExecutionOptions:
        """Return the maximum `threads` and `processes` of `inputs`, and the minimum `prefetch`."""
        return cls(
            max((options.threads for options in inputs if options.threads), default=None),
            min((options.prefetch for options in inputs if options.prefetch), default=None),
            max((options.processes for options in inputs if options.processes), default=None),
        )

    def create_context(self) -> ExecutionContext:
        process_count = self.processes or 0
        if process_count and importlib.import_module("multiprocessing").current_process().daemon:
            process_count = 0  # a daemon, such as a DataLoader worker, cannot start processes
        min_thread_count = _THREADS_PER_PROCESS * process_count
        thread_count = max(resolve_thread_count(self.threads), min_thread_count)
        return ExecutionContext(thread_count, process_count)


class _ProcessPoolLease:
    """Acquires a process pool on first use, and releases it once closed and no longer in use."""

    def __init__(self, process_count: int) -> None:
        self._process_count = process_count
        self._lock = threading.RLock()  # the finalizer of an iterator can call `close` at any time
        self._pool: ProcessPool | None = None
        self._user_count = 0
        self._is_closed = False

    def __del__(self) -> None:
        self.close()

    @contextlib.contextmanager
    def use_pool(self) -> Iterator[ProcessPool]:
        from recordio.concurrency.process_pool import ProcessPool

        with self._lock:
            if self._is_closed:
                raise IterationCancelled
            self._pool = self._pool or ProcessPool.acquire(self._process_count)
            self._user_count += 1
        try:
            yield self._pool
        finally:
            with self._lock:
                self._user_count -= 1
                self._release_if_unused()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._release_if_unused()

    def _release_if_unused(self) -> None:
        if self._is_closed and not self._user_count and self._pool:
            pool, self._pool = self._pool, None
            pool.release()


class ExecutionContext:
    """All state that changes while a pipeline is read. Stages and sources are immutable.

    Each iterator has one context, and so has each thread that indexes a dataset.
    """

    def __init__(self, thread_count: int, process_count: int = 0) -> None:
        self.thread_count = thread_count
        self.process_count = process_count
        self._process_pool_lease = _ProcessPoolLease(process_count)
        self.use_process_pool = self._process_pool_lease.use_pool
        self.pool = ThreadPool(thread_count)
        self.io_pool = ThreadPool(IO_THREAD_COUNT, "recordio-io")
        self.error_handler = ErrorHandler("skip")
        self.stop_event = threading.Event()
        self._thread_local = threading.local()
        self._skipped_records: BoundedCache[None] = BoundedCache(_MAX_TRACKED_SKIPPED_RECORDS)
        self._lock = threading.Lock()
        self._streams: weakref.WeakSet[Generator[object, None, None]] = weakref.WeakSet()
        self._root_context: ExecutionContext | None = None
        self._reset_planner_state()

    def _reset_planner_state(self) -> None:
        self._states: dict[Hashable, Any] = {}
        self._epoch_states: dict[Hashable, BoundedCache[Any]] = {}
        self.round_callbacks: list[Callable[[], None]] = []  # see `finish_round`

    @property
    def root_context(self) -> ExecutionContext:
        """The context that was not created by `create_child`. It stores the output indexes."""
        return self._root_context or self

    @property
    def thread_locals(self) -> dict[Any, Any]:
        """The values that the calling thread stores for this context."""
        return self._thread_local.__dict__

    def create_child(self) -> ExecutionContext:
        """Return a context with the same pools, but its own planner state and file cursors."""
        child = copy.copy(self)
        child._reset_planner_state()
        child._root_context = self.root_context
        return child

    def prefetch_stream(self, stream: Generator[T, None, None]) -> Prefetcher[T]:
        """Read `stream` ahead on the I/O pool. `close` closes it, and so its file."""
        with self._lock:
            self._streams.add(stream)
        return Prefetcher(stream, self.io_pool)

    def get_state(
        self, owner: Hashable, state_type: Callable[[*Arguments], T], *arguments: *Arguments
    ) -> T:
        """Return the instance of `state_type` for `owner`, created from `arguments` on first use.

        Only the planning thread may call this.
        """
        key = owner, state_type
        state: T | None = self._states.get(key)
        if state is None:
            state = self._states[key] = state_type(*arguments)
        return state

    def get_epoch_state(
        self,
        owner: Hashable,
        epoch_key: int,
        state_type: Callable[[*Arguments], T],
        *arguments: *Arguments,
    ) -> T:
        """Like `get_state`, for one epoch. The latest `MAX_CACHED_EPOCHS` states are retained."""
        key = owner, state_type
        states: BoundedCache[T] | None = self._epoch_states.get(key)
        if states is None:
            states = self._epoch_states[key] = BoundedCache(MAX_CACHED_EPOCHS)
        state = states.get(epoch_key)
        if state is None:
            state = state_type(*arguments)
            states.put(epoch_key, state)
        return state

    def finish_round(self) -> None:
        """End a round of planning, which is one call of `Stage.plan_round`.

        This releases the buffered records that the round did not reserve.
        """
        for callback in self.round_callbacks:
            callback()

    def raise_if_cancelled(self) -> None:
        """Raise `IterationCancelled` if the consumer has stopped. Long loops must call this."""
        if self.stop_event.is_set():
            raise IterationCancelled

    def run_parallel_loop(self, function: Callable[[int], object], count: int) -> None:
        """Call `function` for each index below `count`, on the pool and on the calling thread."""
        is_cancelled = self.stop_event.is_set

        def call_unless_cancelled(index: int) -> None:
            if is_cancelled():
                raise IterationCancelled
            function(index)

        run_parallel_loop(self.pool, self.thread_count - 1, call_unless_cancelled, count)

    def report_skipped_record(self, record_key: Hashable, error: DataError) -> None:
        """Log and count a skipped record, only once for each `record_key`."""
        with self._lock:
            if record_key not in self._skipped_records:
                self._skipped_records.put(record_key, None)
                self.error_handler.handle_error(error)

    def close(self, timeout: float = 0) -> None:
        """Cancel all work, and wait up to `timeout` seconds for the threads to exit."""
        self.stop_event.set()
        self._process_pool_lease.close()
        deadline = time.monotonic() + timeout
        pools = self.pool, self.io_pool
        for pool in pools:
            pool.shutdown()
        for pool in pools:
            pool.shutdown(deadline - time.monotonic())
        if timeout:
            for stream in list(self._streams):
                with contextlib.suppress(ValueError):  # a thread is still executing the generator
                    stream.close()
        self._reset_planner_state()
