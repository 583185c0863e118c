"""The base classes of the stages that must scan their input to determine their own elements.

Once the scan has built an `OutputIndex`, such a stage maps positions like any other, so len(),
distribute() and checkpoints work. This module plans the jobs for those positions. An input comes
from the `ResultCache` if the scan left it there. Otherwise it is computed again, and verified,
because a user function may be nondeterministic.
"""

from __future__ import annotations

import functools
from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from recordio.errors import UsageError
from recordio.pipeline.core.composite_jobs import LimitedLookaheadJob
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.job import Job
from recordio.pipeline.core.properties import StageProperties
from recordio.pipeline.core.results import concatenate_results
from recordio.pipeline.core.source import ReadOptions
from recordio.pipeline.core.stage import InputPrefix, Transformation
from recordio.pipeline.indexing.output_index import Metadata, OutputIndex
from recordio.pipeline.indexing.result_cache import (
    MAX_CACHED_BYTES,
    MAX_CHUNK_BYTES,
    CachedChunk,
    ResultCache,
)
from recordio.pipeline.indexing.scanning_stage import (
    MAX_CHUNK_RECORDS,
    MIN_CACHED_CHUNK_RECORDS,
    ScanningStage,
)
from recordio.pipeline.indexing.verification import DETERMINISM_ADVICE, VerifyingJob
from recordio.types import Ints, IntTable


@dataclass(frozen=True, eq=False)
class DataDependentStage(ScanningStage):
    """A stage that plans its elements from an output index.

    A subclass defines `get_scanned_keys`, `extract_metadata` and `update_index` to build the index,
    and `get_members` and `plan_outputs` to use it.
    """

    method_name: ClassVar[str]  # of `Dataset`, for error messages
    is_filter: ClassVar[bool] = False  # the stage only drops inputs

    commutes_with = Transformation.SHARD_ORDER

    # The interface for subclasses

    @property
    def splits_inputs(self) -> bool:
        """Whether several outputs can use one input, which must then be computed only once."""
        return False

    @abstractmethod
    def get_members(self, index: OutputIndex, start: int, stop: int) -> tuple[Ints, Ints]:
        """Return the input positions that outputs `start` to `stop` use, and the output of each."""

    @abstractmethod
    def plan_outputs(
        self,
        context: ExecutionContext,
        epoch_key: int,
        index: OutputIndex,
        positions: Ints,
        read_options: ReadOptions,
    ) -> Job:
        """Return the job for the outputs at `positions`, all of which are in `index`."""

    # The `Stage` interface

    def compute_properties(self) -> StageProperties:
        properties = self.parent.properties
        is_constant = properties.cardinality.has_constant_length and not properties.varies_by_epoch
        return properties.with_cardinality(has_constant_length=is_constant, is_data_dependent=True)

    def plan(
        self, context: ExecutionContext, epoch_key: int, positions: Ints, read_options: ReadOptions
    ) -> Job:
        index = self._get_index(context, epoch_key)
        required_count = int(positions.max()) + 1
        self._extend_index(context, epoch_key, index, required_count)
        if index.output_count < required_count:  # the index that defined the length was evicted
            raise UsageError(
                f"{self.describe()} has {index.output_count:,} elements in an epoch that had at "
                f"least {required_count:,}. {DETERMINISM_ADVICE}"
            )
        job = self.plan_outputs(context, epoch_key, index, positions, read_options)
        if index.is_complete and not self._should_precompute(index, read_options):
            return job
        return LimitedLookaheadJob(job)

    def hash_selection(
        self, context: ExecutionContext, epoch_key: int, counts: Ints
    ) -> tuple[Ints, list[InputPrefix]]:
        index = self._get_index(context, epoch_key)
        get_members = functools.partial(self.get_members, index)
        checksums, input_counts = index.hash_outputs(counts, get_members)
        return checksums, [InputPrefix(self.parent, epoch_key, input_counts)]

    def get_input_prefixes(
        self, context: ExecutionContext, epoch_key: int, counts: Ints
    ) -> list[InputPrefix]:
        return self.hash_selection(context, epoch_key, counts)[1]

    # Planning the inputs, for `plan_outputs`

    def plan_inputs(
        self,
        context: ExecutionContext,
        epoch_key: int,
        index: OutputIndex,
        positions: Ints,
        read_options: ReadOptions,
        use_counts: Ints | None = None,
    ) -> Job:
        """Return the job for the parent's elements at `positions`.

        `use_counts` is the number of the planned outputs that use each input. The default is 1.
        """
        if self.get_predicates() and self._needs_verification:
            # Verification calls the predicate, which may read any key.
            read_options = read_options._replace(required_keys=None)

        def plan_recomputation(chunk: CachedChunk | None, input_positions: Ints) -> Job:
            # A chunk's result is valid in any epoch, but the seeds of its job are not.
            if chunk and chunk.epoch_key == epoch_key:
                job = chunk.job.select_rows(input_positions - chunk.start)
            else:
                job = self.parent.plan(context, epoch_key, input_positions, read_options)
            return self._add_verification(job, index, input_positions, read_options)

        is_cacheable = self.parent.properties.elements.is_mapped or self.caches_source_records
        if not (is_cacheable and read_options.uses_element_cache) or read_options.record_cache:
            return plan_recomputation(None, positions)
        cache = ResultCache.from_context(context)
        self._history.unused_results.move_chunks(index, cache)
        if use_counts is None:
            use_counts = np.ones(len(positions), np.int64)
        if self._should_precompute(index, read_options):
            _, chunk_indices = cache.find_chunks(index, positions, use_counts)
            uncached_positions = positions[chunk_indices < 0]
            self._precompute_inputs(context, epoch_key, index, uncached_positions, read_options)
        if not cache.get_chunks(index):
            return plan_recomputation(None, positions)
        consumes_uses = not read_options.is_reservation
        return cache.plan_inputs(index, positions, use_counts, consumes_uses, plan_recomputation)

    def reserve_pending_inputs(
        self,
        context: ExecutionContext,
        epoch_key: int,
        positions: Ints,
        earlier_members: Ints,
        later_members: Ints,
        read_options: ReadOptions,
    ) -> None:
        """Make a streamed source retain the records that it reads past, but later outputs need.

        positions: the inputs that are about to be planned.
        earlier_members, later_members: the inputs of the outputs just before and after those.
        """
        properties = self.parent.properties
        if not properties.is_streamed:
            return
        if read_options.is_random_access or properties.elements.is_mapped:
            return
        stream_position = max(positions.max(), earlier_members.max(initial=0))
        pending_positions = np.union1d(positions, later_members[later_members < stream_position])
        self.parent.reserve_records(context, epoch_key, pending_positions, read_options)

    def _add_verification(
        self, job: Job, index: OutputIndex, positions: Ints, read_options: ReadOptions
    ) -> Job:
        """Return `job` for the inputs at `positions`, verified against their scanned metadata."""
        if not self._needs_verification:
            return job
        calls_user_function = self.parent.properties.elements.calls_user_function
        return VerifyingJob(
            job,
            self.extract_metadata,
            index.get_metadata(positions),
            self.method_name,
            is_enabled=calls_user_function or not read_options.uses_element_cache,
            applied_seeds=np.zeros(len(job), np.int64),
        )

    def _should_precompute(self, index: OutputIndex, read_options: ReadOptions) -> bool:
        """Return whether planning computes the inputs. For random access, all must fit in cache."""
        properties = self.parent.properties
        is_sequential = not read_options.is_random_access
        if self.splits_inputs and properties.elements.calls_user_function:
            return is_sequential or index.input_count * index.element_bytes < MAX_CACHED_BYTES // 2
        return is_sequential and self.caches_source_records and properties.yields_source_records

    def _precompute_inputs(
        self,
        context: ExecutionContext,
        epoch_key: int,
        index: OutputIndex,
        positions: Ints,
        read_options: ReadOptions,
    ) -> None:
        """Compute and cache the inputs from `positions` on, if an earlier iteration scanned them.

        The outputs of one input then share one result, in whichever tasks they are executed.
        """
        cache = ResultCache.from_context(context)
        computed_count = cache.get_computed_count(index, epoch_key)
        positions = positions[positions >= computed_count]
        if not len(positions):
            return
        is_dense = positions[-1] - positions[0] < 2 * len(positions)
        if read_options.is_random_access:
            start, stop = computed_count, index.input_count
        elif is_dense:
            min_count = min(MIN_CACHED_CHUNK_RECORDS, MAX_CHUNK_BYTES // index.element_bytes)
            start = int(positions[0])
            stop = min(max(int(positions[-1]) + 1, start + min_count), index.input_count)
        else:
            return
        scan_context = self._get_scan_context(context)
        for chunk_start in range(start, stop, MAX_CHUNK_RECORDS):
            chunk_positions = np.arange(chunk_start, min(chunk_start + MAX_CHUNK_RECORDS, stop))
            job = self._plan_scan(scan_context, epoch_key, chunk_positions, keys=None)
            verified_job = self._add_verification(job, index, chunk_positions, read_options)
            scan = self._execute_scan(scan_context, verified_job, retains_results=True)
            use_counts = self.count_uses(scan.metadata) * scan.is_valid
            result = concatenate_results(scan.task_results)
            cache.add_chunk(CachedChunk(index, epoch_key, chunk_start, job, result, use_counts))


@dataclass(frozen=True, eq=False)
class ExpandingStage(DataDependentStage):
    """A stage that makes any number of outputs from each input. That number is the metadata.

    The index array "output_stops" has the position after each input's last output.
    """

    @property
    def splits_inputs(self) -> bool:
        return True

    def update_index(self, index: OutputIndex, metadata: Metadata, use_counts: Ints) -> None:
        index.append_values("output_stops", index.output_count + use_counts.cumsum())
        index.output_count += int(use_counts.sum())

    def get_members(self, index: OutputIndex, start: int, stop: int) -> tuple[Ints, Ints]:
        output_positions = np.arange(start, stop)
        return index["output_stops"].searchsorted(output_positions, "right"), output_positions

    def plan_expanded_inputs(
        self,
        context: ExecutionContext,
        epoch_key: int,
        index: OutputIndex,
        positions: Ints,
        read_options: ReadOptions,
    ) -> tuple[Job, Ints, Ints, IntTable]:
        """Return `inner`, `member_rows`, `bounds` and `member_details` for a `GroupingJob`.

        The details of an output are its index among its input's outputs, and their number.
        """
        output_stops = index["output_stops"]
        members = output_stops.searchsorted(positions, "right")
        output_starts = np.where(members > 0, output_stops[members - 1], 0)
        output_counts = output_stops[members] - output_starts
        member_details = np.column_stack((positions - output_starts, output_counts))
        inputs, member_rows, use_counts = np.unique(
            members, return_inverse=True, return_counts=True
        )
        inner = self.plan_inputs(context, epoch_key, index, inputs, read_options, use_counts)
        return inner, member_rows, np.arange(len(positions) + 1), member_details
