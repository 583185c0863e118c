"""Computes the elements of one epoch in the background.

A planner thread plans jobs and slices them into tasks, which the context's thread pool executes.
The tasks' futures wait in one bounded queue, so the consumer receives the results in order.
"""

import math
import os
import threading
import time
import weakref
from collections import deque
from concurrent.futures import Future
from typing import NamedTuple, TypeAlias

import numpy as np

from recordio.concurrency.shutdown import register_exit_handler
from recordio.concurrency.thread_pool import wait_for_result
from recordio.errors import StorageError
from recordio.features.columns.nested import estimate_nbytes
from recordio.pipeline.core.execution_context import ExecutionContext, IterationCancelled
from recordio.pipeline.core.job import Job, Lookahead
from recordio.pipeline.core.source import UNBOUNDED, ReadOptions
from recordio.pipeline.core.stage import Stage
from recordio.pipeline.indexing.retained_memory import RetainedMemoryCounter
from recordio.system import MAX_WAIT_SECONDS
from recordio.types import Element

SKIPPED = object()  # the placeholder for an element that on_error="skip" has dropped
SHUTDOWN_TIMEOUT = 2.0  # seconds to wait for threads to exit

# A task is large enough to hide Python's overhead, and small enough to stay in the CPU's cache.
_TASK_CPU_SECONDS = 0.01
_TASK_WALL_SECONDS = 0.2
_TASK_BYTES = 8 << 20
_MAX_TASK_GROWTH = 8  # the factor between one task size and the next

_RECORDS_PER_ROUND = 1 << 17  # of planning, if the lookahead is unlimited
_MAX_ROUND_GROWTH = 4
_MAX_QUEUED_BYTES = (
    128 << 20
)  # the size limit of the queued elements, unless there are many threads
_MAX_QUEUED_REMOTE_TASKS = 64
# In a segmented pipeline, the task size is limited to the number of planned positions divided by
# this, so that a short loop does not prefetch many elements that it never consumes.
_SEGMENTED_TASK_DIVISOR = 64


class TaskResult(NamedTuple):
    """The elements that a task produced, and the exception to raise after them, if any."""

    items: list[Element]
    error: BaseException | None = None


# A submitted task, a result with the planner's exception, or None for the end of the epoch.
_QueueEntry: TypeAlias = Future[TaskResult] | TaskResult | None


class Executor:
    """Produces the elements of `epoch`, from `position` on. It takes ownership of `context`.

    `prefetch` limits the number of queued elements. If it is None, the limit depends on their size.
    """

    def __init__(
        self,
        root: Stage,
        context: ExecutionContext,
        read_options: ReadOptions,
        epoch: int,
        position: int,
        prefetch: int | None,
    ) -> None:
        self.pid = os.getpid()
        self._root = root
        self._context = context
        self._read_options = read_options
        self._epoch_key = epoch  # the key of the last stage is the epoch number
        self._prefetch = prefetch
        self._is_remote = False

        self._queue: deque[tuple[_QueueEntry, int]] = deque()  # each with its element count
        self._queue_changed = threading.Condition()
        self._queued_element_count = 0
        self._max_queued_bytes = max(_MAX_QUEUED_BYTES, 2 * _TASK_BYTES * context.thread_count)

        self._task_size = 1  # in elements
        self._max_task_size = UNBOUNDED
        self._element_bytes = 0  # until the first task has finished
        is_mapped = root.properties.elements.is_mapped
        self._memory_counter = RetainedMemoryCounter() if is_mapped else None

        self._planner_thread = threading.Thread(
            target=self._run_planner, args=(position,), name="recordio-plan", daemon=True
        )
        _live_executors.add(self)
        self._planner_thread.start()

    # The consumer's thread

    def take_result(self) -> TaskResult | None:
        """Wait for the next task's result. Return None after the last one, or after `close`."""
        with self._queue_changed:
            while not self._queue:
                if self._context.stop_event.is_set():
                    return None
                self._queue_changed.wait(MAX_WAIT_SECONDS)
            entry, element_count = self._queue.popleft()
            self._queued_element_count -= element_count
            self._queue_changed.notify_all()
        return wait_for_result(entry) if isinstance(entry, Future) else entry

    def close(self, timeout: float = SHUTDOWN_TIMEOUT) -> None:
        """Cancel all work, and wait up to `timeout` seconds each for the planner and the pools."""
        if self.pid != os.getpid():
            return  # a forked process has none of the threads
        self._context.stop_event.set()
        with self._queue_changed:
            self._queue.clear()
            self._queue_changed.notify_all()
        self._context.close()
        if self._planner_thread is not threading.current_thread():
            self._planner_thread.join(timeout)
        self._context.close(timeout)

    # The planner thread

    def _run_planner(self, start_position: int) -> None:
        try:
            self._plan_epoch(start_position)
            self._enqueue_entry(None)
        except IterationCancelled:
            pass
        except BaseException as error:
            self._enqueue_entry(TaskResult([], error))

    def _plan_epoch(self, start_position: int) -> None:
        """Plan and submit rounds of increasing size, until the epoch ends."""
        root = self._root
        context = self._context
        position = start_position
        round_size = 1
        max_round_size = UNBOUNDED
        while True:
            context.raise_if_cancelled()
            try:
                stop = root.get_length(context, self._epoch_key, position + round_size)
                if stop <= position:
                    return
                job = root.plan_round(
                    context, self._epoch_key, np.arange(position, stop), self._read_options
                )
            except StorageError:
                raise
            except Exception:
                if round_size == 1:
                    raise
                # Bisect the range, so that every element before the failing one is still yielded.
                round_size = max_round_size = round_size // 2
                continue
            lookahead = job.get_lookahead(context)
            self._is_remote |= lookahead == Lookahead.REMOTE
            if root.properties.distribution.is_segmented:
                self._max_task_size = 1 + (stop - start_position) // _SEGMENTED_TASK_DIVISOR
            self._submit_tasks(job)
            position = stop
            target_size = self._get_target_round_size(lookahead)
            round_size = min(target_size, _MAX_ROUND_GROWTH * round_size, max_round_size)

    def _get_target_round_size(self, lookahead: Lookahead) -> int:
        """Return the number of positions to plan at once: at least half of the shuffle buffers."""
        properties = self._root.properties
        records_per_element = properties.elements.records_per_element
        task_size = min(self._task_size, self._prefetch or UNBOUNDED)
        if lookahead == Lookahead.UNLIMITED:
            round_size = max(_RECORDS_PER_ROUND // records_per_element, task_size)
        else:
            round_size = 2 * task_size
        buffered_element_count = properties.ordering.buffered_record_count // records_per_element
        return max(round_size, buffered_element_count // 2)

    def _submit_tasks(self, job: Job) -> None:
        """Slice `job` into tasks, and submit each one as soon as the queue has capacity."""
        start = 0
        while start < len(job):
            with self._queue_changed:
                while self._is_queue_full() and not self._context.stop_event.is_set():
                    self._queue_changed.wait()
            self._context.raise_if_cancelled()
            task_size = self._task_size
            if self._prefetch is not None:
                task_size = max(1, min(task_size, self._prefetch // self._context.thread_count))
            # Divide the remaining elements evenly, so that the last task is not much smaller.
            remaining_count = len(job) - start
            task_count = math.ceil(remaining_count / task_size)
            task_size = math.ceil(remaining_count / task_count)
            task = job.slice_rows(start, start + task_size)
            while (input_bytes := task.get_input_bytes()) > 2 * _TASK_BYTES and task_size > 1:
                task_size //= 2
                task = job.slice_rows(start, start + task_size)
            self._enqueue_entry(
                self._context.pool.submit(self._run_task, task, input_bytes), task_size
            )
            start += task_size

    def _enqueue_entry(self, entry: _QueueEntry, element_count: int = 0) -> None:
        with self._queue_changed:
            self._queue.append((entry, element_count))
            self._queued_element_count += element_count
            self._queue_changed.notify_all()

    def _is_queue_full(self) -> bool:
        if self._prefetch is not None:
            return self._queued_element_count >= self._prefetch
        thread_count = self._context.thread_count
        if self._element_bytes:
            max_task_count = _MAX_QUEUED_REMOTE_TASKS if self._is_remote else 2 * thread_count
        else:  # queue fewer tasks while the size of an element is unknown
            max_task_count = 2 * thread_count if self._is_remote else thread_count
        task_count = len(self._queue)
        queued_bytes = self._queued_element_count * self._element_bytes
        exceeds_memory_limit = task_count >= 2 and queued_bytes >= self._max_queued_bytes
        return task_count >= max_task_count or exceeds_memory_limit

    # The pool's threads

    def _run_task(self, task: Job, input_bytes: int) -> TaskResult:
        """Execute `task`, and derive the size of later tasks from its duration and memory use."""
        cpu_start, wall_start = time.thread_time(), time.monotonic()
        result = self._execute_job(task)
        cpu_seconds = max(time.thread_time() - cpu_start, 1e-6)
        wall_seconds = max(time.monotonic() - wall_start, 1e-6)
        if not result.items:
            return result

        element_bytes = max(input_bytes // len(task), estimate_nbytes(result.items[0]), 1)
        if self._memory_counter:  # a user's function may return views of larger arrays
            element_bytes = self._memory_counter.estimate_element_bytes(result.items, element_bytes)
        self._element_bytes = element_bytes
        time_ratio = min(_TASK_CPU_SECONDS / cpu_seconds, _TASK_WALL_SECONDS / wall_seconds)
        task_size = min(
            int(len(task) * time_ratio),
            _TASK_BYTES // element_bytes,
            _MAX_TASK_GROWTH * self._task_size,
            self._max_task_size,
        )
        self._task_size = max(1, task_size)
        return result

    def _execute_job(self, job: Job) -> TaskResult:
        """Execute `job`. If it fails, bisect it to return the elements before the failing one."""
        self._context.raise_if_cancelled()
        try:
            elements = job.execute(self._context).to_elements()
        except Exception as error:
            if len(job) > 1 and not isinstance(error, StorageError):
                middle = len(job) // 2
                first_half = self._execute_job(job.slice_rows(0, middle))
                if first_half.error:
                    return first_half
                second_half = self._execute_job(job.slice_rows(middle, len(job)))
                # The size limit applies to one batch, so a task with several may exceed it.
                if second_half.error or getattr(error, "kind", None) == "batch_too_large":
                    return TaskResult(first_half.items + second_half.items, second_half.error)
            return TaskResult([], error)
        if elements.skipped_mask is None:
            return TaskResult(elements.items)
        flagged_items = zip(elements.items, elements.skipped_mask, strict=True)
        return TaskResult([SKIPPED if is_skipped else item for item, is_skipped in flagged_items])


_live_executors: weakref.WeakSet[Executor] = weakref.WeakSet()


def _close_all_executors() -> None:
    for executor in list(_live_executors):
        executor.close()


register_exit_handler(_close_all_executors)
