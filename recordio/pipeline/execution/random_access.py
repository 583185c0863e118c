"""Reads a pipeline on the calling thread: by position, or in column batches for Arrow and Ray."""

import functools
import os
import threading
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from recordio.concurrency.thread_pool import resolve_thread_count
from recordio.errors import DataError, LengthError, PositionError, UsageError
from recordio.features.columns.containers import Columns
from recordio.features.columns.nested import estimate_nbytes
from recordio.formatting import format_count
from recordio.kernels.permutation import hash_integers
from recordio.pipeline.core.execution_context import ExecutionContext, ExecutionOptions
from recordio.pipeline.core.job import Job
from recordio.pipeline.core.results import Elements, Table
from recordio.pipeline.core.source import UNBOUNDED, ReadOptions, Source
from recordio.pipeline.core.stage import SourceStage, Stage
from recordio.pipeline.execution.executor import SHUTDOWN_TIMEOUT
from recordio.pipeline.execution.single_record import SingleRecordReader
from recordio.pipeline.sources.tfrecord import RecordSource
from recordio.pipeline.stages.batch import BatchJob
from recordio.pipeline.stages.interleave import Interleave
from recordio.types import Element, Ints

_RANDOM_ACCESS = ReadOptions(is_random_access=True)
_READS_BEFORE_FAST_PATH = 4  # its setup is not worthwhile for fewer records

_COLUMN_BATCH_BYTES = 16 << 20
_INITIAL_COLUMN_BATCH_ROWS = 16
_MAX_COLUMN_BATCH_ROWS = 1 << 18


class RandomAccessReader:
    """Implements `len()` and indexing. Each thread has a context, which keeps its files open.

    If the `seed` of a read is not None, it is mixed into the seeds of the elements.
    """

    def __init__(self, root: Stage, options: ExecutionOptions) -> None:
        self._root = root
        self._options = options
        self._thread_state = threading.local()

    def __reduce__(self) -> tuple[object, ...]:
        return RandomAccessReader, (self._root, self._options)

    def _get_context(self, epoch: int) -> ExecutionContext:
        """Return the calling thread's context, which is replaced after a fork.

        A context decides only once whether a selection is the same in all epochs, so a
        data-dependent pipeline also gets a new context whenever `epoch` changes.
        """
        state = self._thread_state
        is_data_dependent = self._root.properties.cardinality.is_data_dependent
        context_key = os.getpid(), epoch if is_data_dependent else 0
        if getattr(state, "context_key", None) != context_key:
            state.context = ExecutionContext(resolve_thread_count(self._options.threads))
            state.context_key = context_key
            state.fast_read = None
            state.read_count = 0
        context: ExecutionContext = state.context
        return context

    def get_length(self, epoch: int, limit: int = UNBOUNDED) -> int:
        """Return the length of `epoch`, or `limit` if that is less."""
        if limit == UNBOUNDED and self._root.properties.cardinality.is_infinite:
            raise LengthError(
                "len(): the dataset is infinite. Limit it with take(count), or call len() before "
                "repeat()."
            )
        context = self._options.create_context()
        try:
            return self._root.get_length(context, epoch, limit)
        finally:
            context.close(SHUTDOWN_TIMEOUT)

    def resolve_positions(self, epoch: int, key: slice | ArrayLike) -> Ints:
        """Return the non-negative positions that a slice, a list or a boolean mask selects."""
        if isinstance(key, slice):
            is_bounded = key.stop is not None and min(key.start or 0, key.stop, key.step or 1) >= 0
            length = self.get_length(epoch, key.stop if is_bounded else UNBOUNDED)
            return np.arange(*key.indices(length))

        key_array = np.asarray(key)
        if key_array.ndim != 1 or (key_array.size and key_array.dtype.kind not in "iub"):
            raise UsageError(
                "dataset[index]: index must be a position, a slice, a list of positions or a "
                f"boolean mask; got {key!r:.60}."
            )
        if key_array.dtype == bool:
            length = self.get_length(epoch)
            if len(key_array) != length:
                raise UsageError(
                    f"dataset[index]: the mask has {format_count(len(key_array), 'value')}, "
                    f"but the dataset has {format_count(length, 'element')}."
                )
            return np.flatnonzero(key_array)

        positions = key_array.astype(np.int64)
        if not len(positions):
            return positions
        min_position, max_position = int(key_array.min()), int(key_array.max())
        if min_position < 0:
            length = self.get_length(epoch)
        else:
            length = self._root.get_length(self._get_context(epoch), epoch, max_position + 1)
        if max_position >= length or min_position < -length:
            invalid_position = max_position if max_position >= length else min_position
            raise PositionError(
                f"dataset[index]: position {invalid_position} is out of range for a dataset of "
                f"length {length}."
            )
        return positions % length if min_position < 0 else positions

    def try_fast_read(self, position: int) -> Element | None:
        """Return what `read_element` would in any epoch, or None if the fast path can't read it."""
        fast_read = getattr(self._thread_state, "fast_read", None)
        return fast_read and fast_read(position)

    def read_element(self, epoch: int, position: int, seed: int | None) -> Element:
        """Return the element at `position`. Repeated calls enable `try_fast_read`, if possible."""
        context = self._get_context(epoch)
        if not 0 <= position < self._root.get_length(context, epoch, max(position, 0) + 1):
            position = int(self.resolve_positions(epoch, [position])[0])
        element = self.read_elements(epoch, np.array([position]), seed)[0]
        state = self._thread_state
        state.read_count += 1
        if state.read_count >= _READS_BEFORE_FAST_PATH and not state.fast_read:
            source = self._untransformed_source
            if source and (source.record_counts >= 0).all():
                state.fast_read = SingleRecordReader(source, context).try_read_record
        return element

    @functools.cached_property
    def _untransformed_source(self) -> RecordSource | None:
        """The source, if every epoch consists of exactly its records, in their stored order."""
        root = self._root
        if not (isinstance(root, SourceStage) and isinstance(root.source, RecordSource)):
            return None
        is_untransformed = root.is_in_stored_order and not root.properties.varies_by_epoch
        return root.source if is_untransformed else None

    def read_elements(self, epoch: int, positions: Ints, seed: int | None) -> list[Element]:
        """Return a list of the elements at `positions`."""
        if not len(positions):
            return []
        context, job = self._plan_job(epoch, positions, seed)
        return _require_all_elements(job.execute(context).to_elements(), positions)

    def read_batch(self, epoch: int, positions: Ints, seed: int | None) -> Element:
        """Return the elements at `positions` as one batch."""
        if not len(positions):
            return self._create_empty_batch(epoch)
        context, job = self._plan_job(epoch, positions, seed)
        batches = BatchJob(job, [0, len(job)]).execute(context).to_elements()
        return _require_all_elements(batches, positions)[0]

    def _create_empty_batch(self, epoch: int) -> Element:
        """Return a batch of no rows, with the keys and types of the first element, if any."""
        if not self._root.get_length(self._get_context(epoch), epoch, 1):
            return {}
        context, job = self._plan_job(epoch, np.zeros(1, np.int64), seed=None)
        return job.execute(context).to_batches([0, 0], None)[0]

    def _plan_job(
        self, epoch: int, positions: Ints, seed: int | None
    ) -> tuple[ExecutionContext, Job]:
        context = self._get_context(epoch)
        job = self._root.plan_round(context, epoch, positions, _RANDOM_ACCESS)
        if seed is not None:
            job.reseed(hash_integers(seed, np.arange(len(job))))
        return context, job


def _require_all_elements(result: Elements, positions: Ints) -> list[Element]:
    """Return the items of `result`, or raise if on_error="skip" has skipped one."""
    if result.skipped_mask is not None and result.skipped_mask.any():
        position = positions[np.argmax(result.skipped_mask)]
        raise DataError(
            f"The element at position {position} is corrupt, and indexing can't skip it. The log "
            "has its file and offset."
        )
    return result.items


def iterate_column_batches(
    source: Source, start: int = 0, stop: int = UNBOUNDED, thread_count: int | None = None
) -> Iterator[Columns]:
    """Yield the records of `source` from `start` to `stop`, in batches of a bounded byte size.

    Unlike with `batch()`, the column of a key has the same type in every batch, whatever the shapes
    of its rows.
    """
    root = Interleave(source)
    context = ExecutionContext(resolve_thread_count(thread_count))
    row_count = _INITIAL_COLUMN_BATCH_ROWS
    try:
        while (batch_stop := root.get_length(context, 0, min(start + row_count, stop))) > start:
            job = root.plan_round(context, 0, np.arange(start, batch_stop), ReadOptions())
            table = job.execute(context)
            assert isinstance(table, Table)
            batch_bytes = max(job.get_input_bytes(), estimate_nbytes(table.columns), 1)
            row_count = max(1, len(job) * _COLUMN_BATCH_BYTES // batch_bytes)
            row_count = min(row_count, _MAX_COLUMN_BATCH_ROWS)
            start = batch_stop
            if table.skipped_mask is not None:
                table = table.take(np.flatnonzero(~table.skipped_mask))
            yield table.columns
    finally:
        context.close(SHUTDOWN_TIMEOUT)
