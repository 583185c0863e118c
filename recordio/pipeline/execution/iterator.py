"""The iterator over one epoch of a dataset. It counts consumed elements, and owns the executor."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from recordio.arguments import public_api, validate_integer
from recordio.errors import Error, UsageError
from recordio.pipeline.core.execution_context import ExecutionContext, ExecutionOptions
from recordio.pipeline.core.source import ReadOptions
from recordio.pipeline.core.stage import ResumeCursor, Stage
from recordio.pipeline.distributed.distribute import find_segmented_stage
from recordio.pipeline.distributed.segments import SegmentOffsets
from recordio.pipeline.execution import checkpoint
from recordio.pipeline.execution.checkpoint import IteratorState
from recordio.pipeline.execution.epoch_log import EpochLog, LoggingStage
from recordio.pipeline.execution.epochs import EPOCH_REGISTRY, EpochCounter
from recordio.pipeline.execution.executor import SHUTDOWN_TIMEOUT, SKIPPED, Executor
from recordio.pipeline.execution.identity import PipelineIdentity, compute_identity
from recordio.pipeline.execution.random_access import RandomAccessReader
from recordio.shards.error_handler import ErrorHandler
from recordio.types import Element, Json, State


class _PreparedContext(NamedTuple):
    """A context that has already scanned some input. An executor in process `pid` reuses it."""

    context: ExecutionContext
    pid: int


class DatasetIterator:
    """An iterator over one epoch of a dataset, as returned by `iter(dataset)`.

    Its threads start at the first `next()`. They stop when the epoch ends, or when the iterator is
    closed or garbage-collected.
    """

    def __init__(
        self,
        root: Stage,
        counter: EpochCounter,
        options: ExecutionOptions,
        read_options: ReadOptions,
        requires_same_epoch: bool,
    ) -> None:
        self._root = root
        self._options = options
        self._read_options = read_options
        self._identity: PipelineIdentity | None = None

        self._counter = counter
        self._requires_same_epoch = requires_same_epoch  # on all ranks
        self._epoch = EPOCH_REGISTRY.begin_epoch(counter)
        self._counter_version = counter.version
        self._is_epoch_recorded = False

        self._position = 0
        self._resume_cursor: ResumeCursor = None
        self._segment_offsets: SegmentOffsets | None = None  # the planner thread appends to it
        self._log = EpochLog()

        self._executor: Executor | None = None
        self._prepared_context: _PreparedContext | None = None
        self._error_handlers: list[ErrorHandler] = []  # one for each executor so far
        self._ready_items: Iterator[Element] = iter(())
        self._pending_error: BaseException | None = None  # raised after `_ready_items`
        # The epoch's last element is withheld, because yielding it marks the epoch as finished.
        self._withheld_items: list[Element] = []
        self._is_closed = False

    def __iter__(self) -> DatasetIterator:
        return self

    def __next__(self) -> Element:
        while True:
            for item in self._ready_items:
                self._position += 1
                if item is not SKIPPED:
                    return item
            if self._is_closed:
                raise StopIteration
            try:
                self._fetch_items()
            except BaseException as error:
                self._stop_executor(0 if isinstance(error, KeyboardInterrupt) else SHUTDOWN_TIMEOUT)
                if isinstance(error, StopIteration):
                    message = "A map() or filter() function raised StopIteration."
                    raise RuntimeError(message) from error
                raise

    def close(self) -> None:
        """End the iteration and stop its threads. Garbage collection has the same effect."""
        self._is_closed = True
        self._stop_executor()

    def __enter__(self) -> DatasetIterator:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def number(self) -> int:
        """The epoch number of this iterator, starting from 0."""
        return self._epoch

    @property
    def skipped(self) -> int:
        """The number of errors that `on_error="skip"` has skipped, including in prefetched data."""
        return sum(handler.skipped_count for handler in self._error_handlers)

    # The executor

    def _fetch_items(self) -> None:
        """Refill `_ready_items` with the next task's elements, or close at the end of the epoch."""
        if self._pending_error:
            raise self._pending_error
        if self._withheld_items:
            self._ready_items = iter(self._withheld_items)
            self._withheld_items = []
            self._record_epoch(is_finished=True)
            return
        if not self._is_epoch_recorded:
            self._record_start_or_peek()
        if self._executor is None:
            self._executor = self._start_executor()
        elif self._executor.pid != os.getpid():
            raise UsageError(
                "next(): an iterator that has started can't be used in a forked process. Call "
                "iter(dataset) in that process."
            )
        result = self._executor.take_result()
        if result is None:
            self._record_epoch(is_finished=True)
            self.close()
            return
        items, self._pending_error = result
        if self._position + len(items) == self._log.length:
            items, self._withheld_items = items[:-1], items[-1:]
        self._ready_items = iter(items)
        self._log.discard_checksums(self._position)

    def _start_executor(self) -> Executor:
        """Return a new executor that starts at `_position`, and that closes with this iterator."""
        prepared, self._prepared_context = self._prepared_context, None
        if prepared and prepared.pid == os.getpid():
            context = prepared.context
        else:
            context = self._options.create_context()
        root = self._get_resumed_root()
        self._error_handlers.append(context.error_handler)
        if stage_and_position := find_segmented_stage(root):
            stage, _ = stage_and_position
            self._segment_offsets = stage.get_offsets(
                context, self._epoch, stage.rank, self._segment_offsets
            )
        root = LoggingStage(root, self._log, logs_length=self._requires_same_epoch)
        executor = Executor(
            root, context, self._read_options, self._epoch, self._position, self._options.prefetch
        )
        self._finalizer = weakref.finalize(self, executor.close)
        self._finalizer.atexit = False
        return executor

    def _stop_executor(self, timeout: float = SHUTDOWN_TIMEOUT) -> None:
        """Discard all prefetched elements, and wait up to `timeout` seconds for the threads."""
        executor, self._executor = self._executor, None
        self._prepared_context = None
        self._ready_items = iter(())
        self._withheld_items = []
        self._pending_error = None
        if executor:
            self._finalizer.detach()
            executor.close(timeout)

    def _get_resumed_root(self) -> Stage:
        """Return the pipeline whose elements `_position` counts."""
        return checkpoint.apply_resume_cursor(self._root, self._resume_cursor)

    # The epoch registry

    def _record_start_or_peek(self) -> None:
        """Record that the epoch has started, unless this may only be a peek.

        A peek is `next(iter(dataset))` on a partition. One rank may do that without the others, so
        a partition's epoch counts as started only when its second element is requested. The first
        task has one element, so this method is called again at that point.
        """
        if self._requires_same_epoch and self._executor is None:
            EPOCH_REGISTRY.check_previous_epoch_finished(self._counter, self._epoch)
        if self._is_possible_peek() and self._has_second_element():
            EPOCH_REGISTRY.record_peek(self._counter, self._epoch)
        else:
            self._record_epoch(is_finished=False)

    def _record_epoch(self, is_finished: bool) -> None:
        EPOCH_REGISTRY.record_epoch(self._counter, self._counter_version, self._epoch, is_finished)
        self._is_epoch_recorded = True

    def _is_possible_peek(self) -> bool:
        is_unread = not self._is_epoch_recorded and self._position == 0
        return is_unread and self._root.properties.distribution.is_partition

    def _has_second_element(self) -> bool:
        if self._counter.get_worker():
            return False  # a DataLoader worker prefetches, so a peek looks the same as a loop
        context = self._options.create_context()
        try:
            length = self._root.get_length(context, self._epoch, 2)
        except BaseException as error:
            context.close(SHUTDOWN_TIMEOUT)
            if isinstance(error, Error):
                return False  # the executor raises it again, at the position that causes it
            raise
        self._prepared_context = _PreparedContext(context, os.getpid())
        return length == 2

    # Checkpoints

    def state_dict(self) -> dict[str, Json]:
        """Return a small, JSON-serializable checkpoint of the position after the last `next()`.

        Prefetched elements don't count as consumed. The state is the same on every rank, except in
        an infinite pipeline that filters, packs, buckets or expands its elements.
        """
        if self._is_possible_peek():
            EPOCH_REGISTRY.record_peek(self._counter, self._epoch)
        return self.get_state_at(self._position)

    @public_api
    def get_state_at(self, position: int) -> dict[str, Json]:
        """Return the state after `position` elements of this epoch, for callers that prefetch."""
        position = validate_integer("position", position)
        checksum = self._log.get_checksum(position)
        iterator_state = IteratorState(
            self._epoch, position, self._resume_cursor, self._segment_offsets, checksum
        )
        return checkpoint.serialize_state(self._root, self._get_identity(), iterator_state)

    def get_next_epoch_state(self) -> dict[str, Json]:
        """Return the state at the start of the next epoch."""
        iterator_state = IteratorState(self._epoch + 1)
        return checkpoint.serialize_state(self._root, self._get_identity(), iterator_state)

    @public_api
    def load_state_dict(self, state: State) -> DatasetIterator:
        """Resume from `state`, a result of `state_dict()`, and return this iterator.

        The number of threads and the world size may differ from those that saved it. `state` may
        also be a list of the states of all ranks. That is required to change the world size or
        batch size if the ranks' states differ.
        """
        rank_states = checkpoint.list_rank_states(state)
        root = checkpoint.restore_pipeline(self._root, rank_states[0])
        identity = self._get_identity() if root is self._root else compute_identity(root)
        worker = self._counter.get_worker()
        is_one_of_several_workers = worker is not None and worker.num_workers > 1
        context = self._options.create_context()
        try:
            iterator_state = checkpoint.deserialize_state(
                root, identity, rank_states, context, is_one_of_several_workers
            )
        except BaseException:
            context.close(SHUTDOWN_TIMEOUT)
            raise

        self._seek_to(iterator_state.position)
        self._root = root
        self._identity = identity
        self._prepared_context = _PreparedContext(context, os.getpid())
        self._epoch = iterator_state.epoch
        self._resume_cursor = iterator_state.resume_cursor
        self._segment_offsets = iterator_state.segment_offsets
        if iterator_state.checksum is not None:
            self._log.add_checksums(self._position, np.array([iterator_state.checksum]))
        EPOCH_REGISTRY.resume_epoch(self._counter, self._epoch)
        self._counter_version = self._counter.version
        self._is_epoch_recorded = True
        self._is_closed = False
        return self

    def _get_identity(self) -> PipelineIdentity:
        if self._identity is None:
            self._identity = compute_identity(self._root)
        return self._identity

    def _seek_to(self, position: int) -> None:
        """Continue as if the first `position` elements of this epoch had been consumed."""
        self._stop_executor()
        self._position = position
        self._resume_cursor = None
        self._segment_offsets = None
        self._log = EpochLog()

    # For `Dataset` and `recordio.torch.DataLoader`

    def _is_pending(self) -> bool:
        """Return whether this iterator hasn't been read, closed or superseded by `set_epoch`."""
        is_used = self._is_epoch_recorded or self._executor or self._is_closed
        return not is_used and self._counter_version == self._counter.version

    def _is_at_end(self) -> bool:
        """Return whether the state that was just loaded is after the last element of its epoch."""
        assert self._prepared_context
        context = self._prepared_context.context
        length = self._get_resumed_root().get_length(context, self._epoch, self._position + 1)
        return 0 < self._position == length

    def _get_length(self) -> int:
        """Return the number of positions in this epoch, counted from the resume cursor."""
        return RandomAccessReader(self._get_resumed_root(), self._options).get_length(self._epoch)

    def _apply_set_epoch(self) -> None:
        """Move this unread iterator to the epoch of any `set_epoch` call since its creation."""
        if self._counter_version == self._counter.version:
            return
        self._counter_version = self._counter.version
        epoch = EPOCH_REGISTRY.begin_epoch(self._counter)
        if epoch != self._epoch:
            self._seek_to(0)
            self._epoch = epoch
            self._is_epoch_recorded = False
