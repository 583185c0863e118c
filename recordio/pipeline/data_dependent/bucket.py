"""The stage of bucket_by_length(), which makes padded batches of elements with similar lengths."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from recordio.arguments import validate_integer
from recordio.errors import DataError, UsageError
from recordio.features.columns.indexing import select_spans
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.job import Job
from recordio.pipeline.core.padding import PaddedValue, Padding
from recordio.pipeline.core.properties import StageProperties
from recordio.pipeline.core.results import Result
from recordio.pipeline.core.source import ReadOptions
from recordio.pipeline.core.stage import Stage
from recordio.pipeline.core.validity_mask import ValidityMaskJob
from recordio.pipeline.data_dependent.base import DataDependentStage
from recordio.pipeline.data_dependent.element_values import get_value_lengths
from recordio.pipeline.indexing.output_index import Metadata, OutputIndex
from recordio.pipeline.stages.batch import BatchJob
from recordio.types import Array, Element, Ints

# A segment has enough inputs for this many batches of every bucket. A streamed source retains
# pending records over the same distance.
_BATCHES_PER_BUCKET_AND_SEGMENT = 64


@dataclass(frozen=True, eq=False)
class Bucket(DataDependentStage):
    """Yields a batch whenever a bucket is full, and the partial batches at the end, like tf.data.

    The metadata of an input is the index of its bucket. The `stage_state` of the output index has
    an array for each bucket, with the input positions that are in no batch yet.
    """

    key: str
    boundaries: tuple[int, ...]
    batch_sizes: tuple[int, ...]
    drop_remainder: bool
    padding: Padding
    pads_to_boundary: bool

    method_name = "bucket_by_length"

    def compute_properties(self) -> StageProperties:
        properties = super().compute_properties()
        return properties.with_elements(
            batch_depth=1, is_bucketed=True, records_per_element=max(self.batch_sizes)
        )

    @property
    def min_segment_length(self) -> int:
        return _BATCHES_PER_BUCKET_AND_SEGMENT * sum(self.batch_sizes)

    @property
    def _pads_partial_batches(self) -> bool:
        """Whether partial batches are filled with repeated elements instead of being dropped.

        That is so in segments, where a rare bucket would otherwise be dropped from every one.
        """
        return self.drop_remainder and self.segment_output_index is not None

    def get_scanned_keys(self) -> set[str]:
        return {self.key}

    def extract_metadata(self, context: ExecutionContext, job: Job, result: Result) -> Metadata:
        lengths = get_value_lengths(result, self.key, self.method_name)
        if self.pads_to_boundary and (is_too_long := lengths >= self.boundaries[-1]).any():
            row = int(np.argmax(is_too_long))
            origin = job.slice_rows(row, row + 1).describe_origin()
            raise DataError(
                f"bucket_by_length(): {self.key!r} has {lengths[row]:,} values in {origin}. With "
                "pad_to_boundary=True, every length must be less than the last boundary, "
                f"{self.boundaries[-1]:,}.",
                kind="feature",
            )
        return np.searchsorted(self.boundaries, lengths, "right")[:, None]

    def count_uses(self, metadata: Metadata) -> Ints:
        return np.ones(len(metadata), np.int64)

    def update_index(self, index: OutputIndex, metadata: Metadata, use_counts: Ints) -> None:
        if index.stage_state is None:
            index.stage_state = [np.empty(0, np.int64)] * len(self.batch_sizes)
        partial_batches: list[Ints] = index.stage_state
        full_batches: list[Ints] = []
        for bucket_index, batch_size in enumerate(self.batch_sizes):
            is_in_bucket = (metadata[:, 0] == bucket_index) & (use_counts > 0)
            new_positions = np.flatnonzero(is_in_bucket) + index.input_count
            positions = np.concatenate((partial_batches[bucket_index], new_positions))
            batched_count = len(positions) // batch_size * batch_size
            full_batches.extend(positions[:batched_count].reshape(-1, batch_size))
            partial_batches[bucket_index] = positions[batched_count:]
        _append_batches(index, sorted(full_batches, key=lambda batch: batch[-1]))

    def finish_index(self, index: OutputIndex) -> None:
        if index.stage_state is None:  # the epoch is empty
            return
        buckets = zip(index.stage_state, self.batch_sizes, strict=True)
        if self._pads_partial_batches:
            _append_batches(
                index, [np.resize(batch, size) for batch, size in buckets if len(batch)]
            )
        elif not self.drop_remainder:
            _append_batches(index, [batch for batch, _ in buckets if len(batch)])

    def get_members(self, index: OutputIndex, start: int, stop: int) -> tuple[Ints, Ints]:
        return index.get_group_members(start, stop)

    def plan_outputs(
        self,
        context: ExecutionContext,
        epoch_key: int,
        index: OutputIndex,
        positions: Ints,
        read_options: ReadOptions,
    ) -> Job:
        all_members = index["members"]
        member_indices, bounds = select_spans(index["bounds"], positions)
        members = all_members[member_indices]

        stop = index["bounds"][positions.max() + 1]
        distance = self.min_segment_length
        earlier_members = all_members[max(stop - distance, 0) : stop]
        later_members = np.concatenate((all_members[stop : stop + distance], *index.stage_state))
        self.reserve_pending_inputs(
            context, epoch_key, members, earlier_members, later_members, read_options
        )

        inner = self.plan_inputs(context, epoch_key, index, members, read_options)
        if self._pads_partial_batches:
            masks = [_mask_first_occurrences(batch) for batch in np.split(members, bounds[1:-1])]
            inner = ValidityMaskJob(inner, np.concatenate(masks))
        padding = self.padding.with_features(source.features for source in self.properties.sources)
        collator = self._pad_to_boundaries if self.pads_to_boundary else None
        return BatchJob(inner, bounds.tolist(), padding, collator)

    def _pad_to_boundaries(
        self, result: Result, bounds: list[int], padding: Padding | None
    ) -> list[Element]:
        """Return the batches of `result`, each padded to the maximum length of its bucket."""
        assert padding
        lengths = get_value_lengths(result, self.key, self.method_name)
        bucket_indices = np.searchsorted(self.boundaries, lengths, "right")
        batches = []
        for start, stop in itertools.pairwise(bounds):
            max_length = self.boundaries[bucket_indices[start]] - 1
            batches += result.to_batches([start, stop], padding._replace(length=max_length))
        return batches

    def describe(self) -> str:
        suffix = ", drop_remainder" if self.drop_remainder else ""
        arguments = f"{self.key}, {list(self.boundaries)}, {list(self.batch_sizes)}{suffix}"
        return f"bucket_by_length({arguments})"


def _append_batches(index: OutputIndex, batches: list[Ints]) -> None:
    if batches:
        index.append_groups(np.concatenate(batches), np.array([*map(len, batches)]))


def _mask_first_occurrences(batch: Ints) -> Array:
    """Return False for the repeated positions of `batch`, whose other positions are ascending."""
    previous_maximums: Ints = np.maximum.accumulate(np.append(-1, batch[:-1]))
    return batch > previous_maximums


def create_bucket_factory(
    key: str,
    boundaries: Sequence[int],
    batch_sizes: int | Sequence[int],
    drop_remainder: bool,
    value: PaddedValue,
    pad_to_boundary: bool,
) -> Callable[[Stage], Bucket]:
    """Validate the arguments of bucket_by_length(), and return a function that adds its stage."""
    example = "as in bucket_by_length('tokens', [64, 256], 32)"
    if not isinstance(key, str):
        raise UsageError(f"key must be a str, {example}; got {key!r:.60}.")
    if not np.ndim(boundaries):
        raise UsageError(f"boundaries must be a list, {example}; got {boundaries!r:.60}.")
    upper_bounds = tuple(validate_integer("each of boundaries", length, 1) for length in boundaries)
    if list(upper_bounds) != sorted(set(upper_bounds)):
        raise UsageError(f"boundaries must be strictly ascending; got {list(upper_bounds)}.")
    if pad_to_boundary and not upper_bounds:
        raise UsageError("boundaries must not be empty if pad_to_boundary=True; got [].")

    bucket_count = len(upper_bounds) + 1
    size_list = np.ravel(batch_sizes).tolist()
    if not np.ndim(batch_sizes):
        size_list *= bucket_count
    sizes = tuple(validate_integer("each of batch_sizes", size, 1) for size in size_list)
    if len(sizes) != bucket_count:
        raise UsageError(
            f"batch_sizes must be an integer, or a list of length {bucket_count} for "
            f"boundaries={list(upper_bounds)}; got {list(sizes)}."
        )
    padding = Padding(value=value, bucket_key=key)
    return lambda parent: Bucket(
        parent, key, upper_bounds, sizes, bool(drop_remainder), padding, bool(pad_to_boundary)
    )
