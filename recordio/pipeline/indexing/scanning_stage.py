"""Fills an output index by scanning the input in chunks, no further than requested.

For unchanged source records, a scan decodes only the keys that the stage needs, and the records are
read again later. Elements that a function has computed go into the `ResultCache`.
"""

from __future__ import annotations

import functools
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from recordio.errors import StorageError, UsageError
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.job import Job
from recordio.pipeline.core.results import Result, concatenate_results
from recordio.pipeline.core.source import UNBOUNDED, ReadOptions
from recordio.pipeline.core.traversal import covers_one_epoch, iterate_stages
from recordio.pipeline.indexing.indexed_stage import MIN_SEARCHED_INPUTS, IndexedStage
from recordio.pipeline.indexing.output_index import Metadata, OutputIndex
from recordio.pipeline.indexing.result_cache import MAX_CHUNK_BYTES, CachedChunk, ResultCache
from recordio.types import Array, Ints

MAX_CHUNK_RECORDS = 1 << 14
MIN_CACHED_CHUNK_RECORDS = 256  # a task has a fixed cost for each cached chunk that it uses
_MAX_TASK_RECORDS = 2048
_MAX_TASK_BYTES = 8 << 20
_MIN_UNCACHED_TASK_SIZE = 64
_CACHING_TASKS_PER_THREAD = 4
_MAX_STREAMED_SAMPLE_POSITION = 1024  # a later sample would read the stream again up to there
_MAX_EPOCHS_WITHOUT_OUTPUT = 64


class _ScanResult(NamedTuple):
    """The result of scanning the elements of one job."""

    metadata: Metadata
    is_valid: Array  # False for an input that was skipped as corrupt
    task_results: list[Result]  # empty unless the elements are to be cached

    @property
    def masked_metadata(self) -> Metadata:
        """The metadata, with zeros for the skipped inputs."""
        return self.metadata * self.is_valid[:, None]


@dataclass(frozen=True, eq=False)
class ScanningStage(IndexedStage):
    """A stage that builds its output index from the metadata of its inputs."""

    # Whether unchanged source records are cached too, if they are read sequentially.
    caches_source_records: ClassVar[bool] = False

    # The interface for subclasses

    @property
    def fixed_chunk_size(self) -> int | None:
        """The number of inputs for each call of `update_index`, if the outputs depend on it."""
        return None

    @property
    def min_segment_length(self) -> int:
        """The number of inputs that the stage needs in one segment of an infinite pipeline."""
        return 1

    @abstractmethod
    def get_scanned_keys(self) -> set[str] | None:
        """Return the keys of a source record that `extract_metadata` reads, or None for all."""

    @abstractmethod
    def extract_metadata(self, context: ExecutionContext, job: Job, result: Result) -> Metadata:
        """Return a row of integers for each element of the `result` of `job`, on any thread."""

    def count_uses(self, metadata: Metadata) -> Ints:
        """Return the number of outputs that use each input. By default it is column 0."""
        return metadata[:, 0]

    @abstractmethod
    def update_index(self, index: OutputIndex, metadata: Metadata, use_counts: Ints) -> None:
        """Add the outputs of the next chunk, whose first input is at `index.input_count`.

        `use_counts` is the result of `count_uses`, with 0 for inputs that were skipped as corrupt.
        """

    def finish_index(self, index: OutputIndex) -> None:
        """Add the outputs that are still incomplete at the end of the parent's epoch."""

    # Scanning

    def get_length(self, context: ExecutionContext, epoch_key: int, limit: int = UNBOUNDED) -> int:
        index = self._get_index(context, epoch_key)
        is_full_scan = limit == UNBOUNDED and not index.is_complete
        self._extend_index(context, epoch_key, index, limit)
        if is_full_scan:
            ResultCache.from_context(context).move_chunks(index, self._history.unused_results)
        return min(limit, index.output_count)

    @functools.cached_property
    def _needs_verification(self) -> bool:
        """Whether a recomputed input can differ, because of a user function or of other seeds."""
        if any(source.has_random_features for source in self.parent.properties.sources):
            return True
        stages = iterate_stages(self.parent)
        return any(stage.properties.elements.calls_user_function for stage in stages)

    def _extend_index(
        self, context: ExecutionContext, epoch_key: int, index: OutputIndex, limit: int
    ) -> None:
        """Scan inputs until `index` has `limit` outputs, or the epoch ends."""
        properties = self.parent.properties
        caches_records = self.caches_source_records and limit < UNBOUNDED
        caches_results = properties.elements.is_mapped or caches_records
        scan_start = index.input_count
        max_chunk_size = UNBOUNDED
        while index.output_count < limit and not index.is_complete:
            context.raise_if_cancelled()
            chunk_size = self.fixed_chunk_size or min(
                self._choose_chunk_size(index, limit, scan_start), max_chunk_size
            )
            try:
                self._scan_chunk(context, epoch_key, index, chunk_size, caches_results)
            except Exception as error:
                if self.fixed_chunk_size or chunk_size == 1 or isinstance(error, StorageError):
                    raise
                # Bisect the chunk, so that every output before the failing input is still yielded.
                max_chunk_size = chunk_size // 2
            if index.is_complete and not self.segment_output_index:
                self._store_complete_index(context, epoch_key, index)
            elif properties.cardinality.is_infinite:
                self._check_scan_progress(context, epoch_key, index)

    def _choose_chunk_size(self, index: OutputIndex, limit: int, scan_start: int) -> int:
        """Return the number of inputs to scan next, in order to reach `limit` outputs.

        Chunks at least double from `scan_start` on, so that a rare output needs only a few.
        """
        missing_count = limit - index.output_count
        # Assume one output for each input, or more if the inputs so far have produced more.
        required_size = (
            missing_count * index.input_count // max(index.output_count, index.input_count, 1)
        )
        min_size = MIN_CACHED_CHUNK_RECORDS if self.caches_source_records else 1
        size = max(required_size, min_size, index.input_count - scan_start)
        max_size = min(
            4 * index.input_count + 8,  # grow gradually, since the element size is an estimate
            MAX_CHUNK_RECORDS // self.parent.properties.elements.records_per_element,
            MAX_CHUNK_BYTES // index.element_bytes,
        )
        return max(1, min(size, max_size))

    def _check_scan_progress(
        self, context: ExecutionContext, epoch_key: int, index: OutputIndex
    ) -> None:
        """Raise if an infinite input has produced no output in its first epoch, or later in
        `_MAX_EPOCHS_WITHOUT_OUTPUT` consecutive epochs."""
        inputs_since_output = index.input_count - index.input_count_at_last_output
        epoch_count = _MAX_EPOCHS_WITHOUT_OUTPUT if index.output_count else 1
        buffered_count = self.parent.properties.ordering.buffered_record_count
        inputs_per_epoch = inputs_since_output // epoch_count - buffered_count
        # A random function may accept no element of a small epoch by chance.
        if inputs_per_epoch <= max(MIN_SEARCHED_INPUTS, self.min_segment_length):
            return
        scan_context = self._get_scan_context(context)
        if covers_one_epoch(self.parent, scan_context, epoch_key, inputs_per_epoch):
            raise UsageError(
                f"{self.describe()} yields no element for {inputs_since_output:,} consecutive "
                "inputs, which include a complete epoch of every source, so this infinite dataset "
                "would block forever. Check its function and arguments."
            )

    def _scan_chunk(
        self,
        context: ExecutionContext,
        epoch_key: int,
        index: OutputIndex,
        chunk_size: int,
        caches_results: bool,
    ) -> None:
        """Add the next `chunk_size` inputs to `index`, and complete it if there are fewer."""
        scan_context = self._get_scan_context(context)
        start = index.input_count
        stop = self.parent.get_length(scan_context, epoch_key, start + chunk_size)
        if stop > start:
            keys = None if caches_results else self.get_scanned_keys()
            job = self._plan_scan(scan_context, epoch_key, np.arange(start, stop), keys)
            scan = self._execute_scan(scan_context, job, caches_results)
            use_counts = self.count_uses(scan.metadata) * scan.is_valid
            previous_output_count = index.output_count
            self.update_index(index, scan.metadata, use_counts)
            index.append_metadata(scan.masked_metadata, self._needs_verification)
            if index.output_count > previous_output_count:
                index.input_count_at_last_output = stop
            if caches_results:
                result = concatenate_results(scan.task_results)
                chunk = CachedChunk(index, epoch_key, start, job, result, use_counts)
                ResultCache.from_context(context).add_chunk(chunk)
        index.input_count = stop
        if stop < start + chunk_size:
            self.finish_index(index)
            index.is_complete = True

    def _rescan_samples(
        self, context: ExecutionContext, epoch_key: int, index: OutputIndex
    ) -> bool:
        properties = self.parent.properties
        sample_count = index.sample_count
        has_user_function = self.get_predicates() or properties.elements.calls_user_function
        if has_user_function and index.checked_sample_count < sample_count:
            max_position = _MAX_STREAMED_SAMPLE_POSITION if properties.is_streamed else UNBOUNDED
            positions, expected_metadata = index.get_unchecked_samples(max_position)
            if len(positions):
                sample_context = context.create_child()
                required_length = int(positions[-1]) + 1
                length = self.parent.get_length(sample_context, epoch_key, required_length)
                if length < required_length:
                    return False
                job = self._plan_scan(sample_context, epoch_key, positions, self.get_scanned_keys())
                scan = self._execute_scan(sample_context, job, retains_results=False)
                if not np.array_equal(scan.masked_metadata, expected_metadata):
                    return False
        index.checked_sample_count = sample_count
        return True

    def _plan_scan(
        self, context: ExecutionContext, epoch_key: int, positions: Ints, keys: set[str] | None
    ) -> Job:
        """Return the job for the inputs at `positions`. It may decode only `keys`."""
        properties = self.parent.properties
        read_options = ReadOptions()
        # Whether a record is skipped as corrupt must not depend on which of its keys are decoded.
        if properties.yields_source_records and not properties.skips_errors:
            read_options = ReadOptions(defers_images=True, defers_clips=True, required_keys=keys)
        return self.parent.plan_round(context, epoch_key, positions, read_options)

    def _execute_scan(
        self, context: ExecutionContext, job: Job, retains_results: bool
    ) -> _ScanResult:
        """Execute `job` in parallel tasks, and extract the metadata of its elements."""
        task_size = self._choose_task_size(context, job, retains_results)
        starts = range(0, len(job), task_size)
        tasks = [job.slice_rows(start, min(start + task_size, len(job))) for start in starts]
        task_outputs: list[Any] = [None] * len(tasks)

        def run_task(task_index: int) -> None:
            task = tasks[task_index]
            result = task.execute(context)
            is_skipped = result.skipped_mask
            is_valid = np.ones(len(result), bool) if is_skipped is None else ~is_skipped
            metadata = self.extract_metadata(context, task, result)
            task_outputs[task_index] = metadata, is_valid, result if retains_results else None

        context.run_parallel_loop(run_task, len(tasks))
        metadata, masks, results = zip(*task_outputs, strict=True)
        task_results = list(results) if retains_results else []
        return _ScanResult(np.concatenate(metadata), np.concatenate(masks), task_results)

    def _choose_task_size(self, context: ExecutionContext, job: Job, retains_results: bool) -> int:
        """Return the number of elements for each task of a scan, so that all threads have work."""
        if retains_results:
            size = -(-len(job) // (_CACHING_TASKS_PER_THREAD * context.thread_count))
        else:
            size = max(len(job) // context.thread_count, _MIN_UNCACHED_TASK_SIZE)
        max_size = min(
            _MAX_TASK_RECORDS // self.parent.properties.elements.records_per_element,
            len(job) * _MAX_TASK_BYTES // max(job.get_input_bytes(), 1),
        )
        return max(1, min(size, max_size))
