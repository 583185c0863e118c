"""The stages of take(), skip(), shard() and select(), which select elements by position."""

import functools
import hashlib
from dataclasses import dataclass

import numpy as np

from recordio.errors import PositionError
from recordio.kernels.permutation import derive_seed, hash_integers
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.job import Job
from recordio.pipeline.core.properties import StageProperties
from recordio.pipeline.core.source import UNBOUNDED, ReadOptions
from recordio.pipeline.core.stage import (
    DistributedConfig,
    InputPrefix,
    ResumeCursor,
    SourceStage,
    Stage,
)
from recordio.pipeline.indexing.determinism import check_deterministic, check_reproducible
from recordio.types import Array, Ints


@dataclass(frozen=True, eq=False)
class Take(Stage):
    """Yields the first `count` elements, or after a resume, all but `consumed_count` of them."""

    parent: Stage
    count: int
    consumed_count: int = 0

    def compute_properties(self) -> StageProperties:
        return self.parent.properties.with_cardinality(is_infinite=False)

    def map_position_to_input(self, position: int) -> int:
        return position

    def get_length(self, context: ExecutionContext, epoch_key: int, limit: int = UNBOUNDED) -> int:
        remaining_count = self.count - self.consumed_count
        return self.parent.get_length(context, epoch_key, min(limit, remaining_count))

    def plan(
        self, context: ExecutionContext, epoch_key: int, positions: Ints, read_options: ReadOptions
    ) -> Job:
        return self.parent.plan(context, epoch_key, positions, read_options)

    def describe(self) -> str:
        return f"take({self.count})"

    def get_cursor(self, context: ExecutionContext, epoch_key: int, position: int) -> ResumeCursor:
        """Return the number of consumed elements, and the parent's cursor."""
        position = min(position, self.count - self.consumed_count)
        input_cursor = self.parent.get_cursor(context, epoch_key, position)
        return [self.consumed_count + position, input_cursor]

    def resume_from(self, cursor: ResumeCursor, config: DistributedConfig) -> Stage:
        consumed_count, input_cursor = cursor or (0, None)
        if consumed_count > self.count:
            raise ValueError(f"The cursor is at element {consumed_count} of {self.describe()}.")
        return Take(self.parent.resume_from(input_cursor, config), self.count, consumed_count)


@dataclass(frozen=True, eq=False)
class Stride(Stage):
    """Yields every `stride`-th element from position `start` on, for skip() and shard()."""

    parent: Stage
    start: int
    stride: int = 1

    def compute_properties(self) -> StageProperties:
        return self.parent.properties.to_partition() if self.stride > 1 else self.parent.properties

    def get_length(self, context: ExecutionContext, epoch_key: int, limit: int = UNBOUNDED) -> int:
        last_position = self.start + (limit - 1) * self.stride
        input_count = self.parent.get_length(context, epoch_key, min(last_position + 1, UNBOUNDED))
        return min(limit, len(range(self.start, input_count, self.stride)))

    def get_registry_key(self) -> str | None:
        return self.describe() if self.stride > 1 else "skip"

    def plan(
        self, context: ExecutionContext, epoch_key: int, positions: Ints, read_options: ReadOptions
    ) -> Job:
        if self.stride > 1:
            check_reproducible(self.parent, context, "shard() or a DataLoader")
        input_positions = positions * self.stride + self.start
        return self.parent.plan(context, epoch_key, input_positions, read_options)

    def get_input_prefixes(
        self, context: ExecutionContext, epoch_key: int, counts: Ints
    ) -> list[InputPrefix]:
        return [InputPrefix(self.parent, epoch_key, counts * self.stride + self.start)]

    def estimate_period(self, context: ExecutionContext, epoch_key: int) -> int:
        if self.properties.cardinality.is_repeated:
            return self.parent.estimate_period(context, epoch_key) // self.stride
        return self.get_length(context, epoch_key)

    def describe(self) -> str:
        return f"skip({self.start})" if self.stride == 1 else f"shard({self.stride}, {self.start})"

    def map_position_to_input(self, position: int) -> int:
        return self.start + position * self.stride

    def resume_from(self, cursor: ResumeCursor, config: DistributedConfig) -> Stage:
        start = self.start if cursor is None else 0  # a cursor includes the skipped elements
        return Stride(self.parent.resume_from(cursor, config), start)


def merge_stride_into_source(stage: Stage) -> Stage:
    """Return a skip() or shard() of a source's stored records as one source stage.

    Its shards can then still be reordered. Any other stage is returned unchanged.
    """
    if isinstance(stage, Stride) and isinstance(stage.parent, SourceStage):
        if stage.parent.is_in_stored_order:
            return stage.parent.with_stride(stage.start, stage.stride)
    return stage


@dataclass(frozen=True, eq=False)
class Select(Stage):
    """Yields the parent's elements at `input_positions`, which may contain duplicates."""

    parent: Stage
    input_positions: Ints

    def compute_properties(self) -> StageProperties:
        properties = self.parent.properties.with_cardinality(is_infinite=False, is_repeated=False)
        return properties.with_ordering(is_stream_shuffled=False, has_stream_shuffled_input=False)

    def get_length(self, context: ExecutionContext, epoch_key: int, limit: int = UNBOUNDED) -> int:
        return min(len(self.input_positions), limit)

    def plan(
        self, context: ExecutionContext, epoch_key: int, positions: Ints, read_options: ReadOptions
    ) -> Job:
        input_positions = self.input_positions[positions]
        max_position = int(input_positions.max())
        input_count = self.parent.get_length(context, epoch_key, max_position + 1)
        check_deterministic(self.parent, context, epoch_key, "split() or select()")
        if max_position >= input_count:
            raise PositionError(
                f"select(): position {max_position} is out of range for an epoch of length "
                f"{input_count}."
            )
        if not self._is_sorted:
            read_options = read_options._replace(is_random_access=True)
        job = self.parent.plan(context, epoch_key, input_positions, read_options)
        is_duplicate = self._duplicate_mask[positions]
        if is_duplicate.any():  # each duplicate gets its own augmentations
            stage_key = derive_seed("select", len(self.list_stages()))
            job.reseed(hash_integers(stage_key, positions) * is_duplicate)
        return job

    def get_input_prefixes(
        self, context: ExecutionContext, epoch_key: int, counts: Ints
    ) -> list[InputPrefix]:
        return [InputPrefix(self.parent, epoch_key, np.full(len(counts), self._input_count))]

    @functools.cached_property
    def _input_count(self) -> int:
        return int(self.input_positions.max(initial=-1)) + 1

    @functools.cached_property
    def _is_sorted(self) -> bool:
        return bool((self.input_positions[1:] >= self.input_positions[:-1]).all())

    @functools.cached_property
    def _duplicate_mask(self) -> Array:
        """True for each of `input_positions` that also occurs at an earlier index."""
        _, first_occurrences = np.unique(self.input_positions, return_index=True)
        is_duplicate = np.ones(len(self.input_positions), bool)
        is_duplicate[first_occurrences] = False
        return is_duplicate

    def describe(self) -> str:
        digest = hashlib.sha256(self.input_positions.data).hexdigest()[:8]
        return f"select({len(self.input_positions)}:{digest})"
