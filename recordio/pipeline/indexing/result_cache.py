"""Retains the elements that a scan has computed, until the outputs that use them are planned."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from recordio.features.columns.indexing import group_indices_by_value
from recordio.features.columns.nested import estimate_nbytes
from recordio.pipeline.core.bounded_cache import BoundedCache
from recordio.pipeline.core.composite_jobs import WrappingJob, plan_by_group
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.job import Job, RowSelection
from recordio.pipeline.core.results import Result, Table
from recordio.pipeline.indexing.output_index import OutputIndex
from recordio.pipeline.indexing.retained_memory import RetainedMemoryCounter
from recordio.types import Ints

MAX_CACHED_BYTES = 256 << 20
MAX_CHUNK_BYTES = MAX_CACHED_BYTES // 8
_MAX_CHUNK_COUNT = 512
_MAX_TRACKED_EPOCHS = 16
_ELEMENT_OVERHEAD_BYTES = 400  # the Python objects around an element's values


@dataclass
class CachedJob(WrappingJob):
    """Returns `rows` of the inner job's earlier `result`, unless it is reseeded."""

    result: Result | None
    rows: Ints

    def select_rows(self, rows: RowSelection) -> Job:
        return CachedJob(self.inner.select_rows(rows), self.result, self.rows[rows])

    def reseed(self, seeds: Ints) -> None:
        self.inner.reseed(seeds)
        if seeds.any():
            self.result = None

    def get_input_bytes(self) -> int:
        return self.inner.get_input_bytes() if self.result is None else 0

    def execute(self, context: ExecutionContext) -> Result:
        return self.inner.execute(context) if self.result is None else self.result.take(self.rows)


@dataclass(eq=False)
class CachedChunk:
    """The `result` of the `job` for consecutive inputs of `index`, from position `start` on."""

    index: OutputIndex
    epoch_key: int
    start: int
    job: Job
    result: Result
    remaining_use_counts: Ints  # for each input, the outputs that have not been planned yet
    byte_count: int = 0


class ResultCache:
    """Stores chunks up to a total size, and evicts the oldest. A pickled copy is empty."""

    def __init__(self) -> None:
        self._chunks: BoundedCache[CachedChunk] = BoundedCache(
            MAX_CACHED_BYTES, max_count=_MAX_CHUNK_COUNT
        )
        self._computed_counts: BoundedCache[int] = BoundedCache(_MAX_TRACKED_EPOCHS)
        self._memory_counter = RetainedMemoryCounter()

    def __reduce__(self) -> tuple[object, ...]:
        return ResultCache, ()

    @staticmethod
    def from_context(context: ExecutionContext) -> ResultCache:
        """Return the cache that all stages share in the iteration of `context`."""
        return context.root_context.get_state(ResultCache, ResultCache)

    def add_chunk(self, chunk: CachedChunk) -> None:
        """Store `chunk` if any output uses it, and update the `element_bytes` of its index."""
        input_count = len(chunk.result)
        element_bytes = self._estimate_element_bytes(chunk.result) + _ELEMENT_OVERHEAD_BYTES
        chunk.index.element_bytes = element_bytes
        chunk.byte_count = element_bytes * input_count
        self._computed_counts.put((chunk.index, chunk.epoch_key), chunk.start + input_count)
        if chunk.remaining_use_counts.any():
            self._chunks.put(chunk, chunk, chunk.byte_count)

    def _estimate_element_bytes(self, result: Result) -> int:
        if isinstance(result, Table):
            return estimate_nbytes(result.columns) // len(result)
        elements = tuple(result.to_elements().items)  # for a list, only the first item is measured
        visible_bytes = estimate_nbytes(elements) // len(result)
        return self._memory_counter.estimate_element_bytes(elements, visible_bytes)

    def get_computed_count(self, index: OutputIndex, epoch_key: int) -> int:
        """Return the input position after the last chunk that was added for one epoch."""
        return self._computed_counts.get((index, epoch_key)) or 0

    def get_chunks(self, index: OutputIndex) -> list[CachedChunk]:
        """Return the chunks of `index`, sorted by position."""
        chunks = [chunk for chunk in self._chunks.list_values() if chunk.index is index]
        return sorted(chunks, key=lambda chunk: chunk.start)

    def move_chunks(self, index: OutputIndex, destination: ResultCache) -> None:
        """Move the chunks of `index`. In concurrent calls, each chunk goes to one destination."""
        for chunk in self.get_chunks(index):
            if self._chunks.pop(chunk):
                destination._chunks.put(chunk, chunk, chunk.byte_count)

    def find_chunks(
        self, index: OutputIndex, positions: Ints, use_counts: Ints
    ) -> tuple[list[CachedChunk], Ints]:
        """Return the chunks of `index`, and the index in that list for each of `positions`.

        The latter is -1 if the input is not cached, or has fewer uses left than its `use_counts`.
        """
        chunks = self.get_chunks(index)
        chunk_indices = np.searchsorted([chunk.start for chunk in chunks], positions, "right") - 1
        for chunk_index, rows in group_indices_by_value(chunk_indices):
            if chunk_index < 0:
                continue
            chunk = chunks[chunk_index]
            chunk_size = len(chunk.remaining_use_counts)
            offsets = positions[rows] - chunk.start
            is_hit = offsets < chunk_size
            hit_offsets = offsets[is_hit]
            requested_counts = np.bincount(hit_offsets, use_counts[rows[is_hit]], chunk_size)
            is_hit[is_hit] = (requested_counts <= chunk.remaining_use_counts)[hit_offsets]
            chunk_indices[rows[~is_hit]] = -1
        return chunks, chunk_indices

    def plan_inputs(
        self,
        index: OutputIndex,
        positions: Ints,
        use_counts: Ints,
        consumes_uses: bool,
        plan_recomputation: Callable[[CachedChunk | None, Ints], Job],
    ) -> Job:
        """Return the job for the inputs at `positions`, which uses cached results where it can.

        consumes_uses: subtract `use_counts` from the remaining uses, and drop exhausted chunks.
        plan_recomputation: returns the job that computes the inputs at some positions again. Its
            first argument is their chunk, if they are cached.
        """
        chunks, chunk_indices = self.find_chunks(index, positions, use_counts)

        def plan_chunk(chunk_index: int, rows: Ints) -> Job:
            if chunk_index < 0:
                return plan_recomputation(None, positions[rows])
            chunk = chunks[chunk_index]
            offsets = positions[rows] - chunk.start
            if consumes_uses:
                np.subtract.at(chunk.remaining_use_counts, offsets, use_counts[rows])
                if not chunk.remaining_use_counts.any():
                    self._chunks.pop(chunk)
            return CachedJob(plan_recomputation(chunk, positions[rows]), chunk.result, offsets)

        return plan_by_group(chunk_indices, plan_chunk)
