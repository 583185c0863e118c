"""Statistics of one key, which are collected for each shard and then merged."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from recordio.errors import Location
from recordio.features.columns.containers import BytesColumn
from recordio.features.columns.parser import ParsedColumn
from recordio.features.key_roles import classify_bytes, is_text
from recordio.kernels.records.example_parsing import PRESENT
from recordio.kernels.records.protobuf_wire import FLOAT, NO_KIND
from recordio.kernels.statistics import compute_float_range, compute_int_range, summarize_rows
from recordio.types import Array, Ints

_MAX_LOCATION_COUNT = 1000
_MAX_CLASS_COUNT = 100_000
_MAX_SAMPLE_VALUE_COUNT = 4096
_MAX_EXAMPLE_VALUE_COUNT = 3
_MAX_EXAMPLE_VALUE_BYTES = 1 << 22
_CLASSIFIED_VALUES_PER_BLOCK = 8


def merge_ranges(left: Sequence[float], right: Sequence[float]) -> list[Any]:
    """Return the [minimum, maximum] that covers two such ranges, either of which may be empty."""
    bounds = [*left, *right]
    return [min(bounds), max(bounds)] if bounds else []


def _iter_present_locations(
    column: ParsedColumn, locate_row: Callable[[int], Location]
) -> Iterator[Location]:
    """Yield the locations of the first rows that have the key, computing them only on demand."""
    present_rows = np.flatnonzero(column.states == PRESENT)[:_MAX_LOCATION_COUNT]
    yield from map(locate_row, present_rows.tolist())


@dataclass
class KeyStats:
    """The counts, ranges and samples of one key.

    A kind is the type of a feature's list: bytes, float32, int64, or `NO_KIND` for null. Each range
    is [minimum, maximum], or empty.
    """

    is_feature_list: bool = False
    record_counts_by_kind: Counter[int] = field(default_factory=Counter)
    locations_by_kind: dict[int, list[Location]] = field(default_factory=dict)  # first records only
    length_range: list[int] = field(default_factory=list)  # values, or steps, in a record
    step_length_range: list[int] = field(default_factory=list)  # values in a step
    value_range: list[Any] = field(default_factory=list)  # finite numbers, or sizes of bytes values
    value_count: int = 0
    non_finite_count: int = 0

    # Only for bytes values. `content_types` counts `classify_bytes` of a few values in each block.
    content_types: Counter[str] = field(default_factory=Counter)
    example_values: list[bytes] = field(default_factory=list)
    has_binary_value: bool = False

    # Only for the label key.
    class_counts: Counter[int | bytes] = field(default_factory=Counter)
    label_change_count: int = 0  # consecutive records with different labels
    last_label: object = None

    # About one in `sample_stride` values (or sizes), for the histogram.
    sample: Array = field(default_factory=lambda: np.empty(0))
    sample_stride: int = 1

    @property
    def majority_kind(self) -> int:
        """The kind that most records have, or `NO_KIND` if the feature is always null."""
        kinds = (kind for kind in self.record_counts_by_kind if kind != NO_KIND)
        return max(kinds, key=self.record_counts_by_kind.__getitem__, default=NO_KIND)

    @property
    def is_text(self) -> bool:
        return bool(self.content_types) and not self.has_binary_value

    def add_records(self, kind: int, record_count: int, locations: Iterable[Location]) -> None:
        """Count `record_count` records of `kind`, and store `locations` up to the limit."""
        if record_count:
            self.record_counts_by_kind[kind] += record_count
            stored_locations = self.locations_by_kind.setdefault(kind, [])
            capacity = _MAX_LOCATION_COUNT - len(stored_locations)
            stored_locations += itertools.islice(locations, capacity)

    def add_column(
        self,
        kind: int,
        column: ParsedColumn,
        locate_row: Callable[[int], Location],
        presence_flags: Ints,
    ) -> None:
        """Add one block's `column`, and set `presence_flags` for each row that has the key."""
        present_count, null_count, *length_range = summarize_rows(
            column.states, column.row_offsets, presence_flags
        )
        self.add_records(NO_KIND, null_count, ())
        self.add_records(kind, present_count, _iter_present_locations(column, locate_row))
        if present_count:
            self.length_range = merge_ranges(self.length_range, length_range)
        if len(column.step_offsets) > 1:
            step_length_range = compute_int_range(np.diff(column.step_offsets))[:2]
            self.step_length_range = merge_ranges(self.step_length_range, step_length_range)

        numbers = column.values
        self.value_count += len(numbers)
        if isinstance(numbers, BytesColumn):
            self._add_bytes_values(numbers)
            numbers = numbers.lengths
        compute_range = compute_float_range if kind == FLOAT else compute_int_range
        minimum, maximum, finite_count = compute_range(numbers)
        self.non_finite_count += len(numbers) - finite_count
        if finite_count:
            self.value_range = merge_ranges(self.value_range, [minimum, maximum])

    def _add_bytes_values(self, values: BytesColumn) -> None:
        step = len(values) // _CLASSIFIED_VALUES_PER_BLOCK + 1
        for index in range(0, len(values), step):
            self.content_types[classify_bytes(values[index])] += 1
        capacity = _MAX_EXAMPLE_VALUE_COUNT - len(self.example_values)
        self.example_values += (value[:_MAX_EXAMPLE_VALUE_BYTES] for value in values[:capacity])
        self.has_binary_value = self.has_binary_value or not is_text(values.data.tobytes())

    def sample_values(self, values: Array | BytesColumn, generator: np.random.Generator) -> None:
        """Add a random sample of `values`. A fixed step could alias with the row length."""
        numbers = values.lengths if isinstance(values, BytesColumn) else values
        if self.sample_stride > 1:
            indices = generator.random(len(numbers) // self.sample_stride) * len(numbers)
            numbers = numbers[indices.astype(np.int64)]
        if self.non_finite_count:
            numbers = numbers[np.isfinite(numbers)]
        self._merge_sample(numbers, self.sample_stride)

    def count_labels(self, values: Array | BytesColumn) -> None:
        if not len(values) or len(self.class_counts) >= _MAX_CLASS_COUNT:
            return
        labels = np.asarray(values)
        unique_labels, counts = np.unique(labels, return_counts=True)
        self.class_counts.update(dict(zip(unique_labels.tolist(), counts.tolist(), strict=True)))
        self.label_change_count += int((labels[1:] != labels[:-1]).sum())
        self.label_change_count += self.last_label not in (None, labels[0])
        self.last_label = labels[-1]

    def _merge_sample(self, other_sample: Array, other_stride: int) -> None:
        """Subsample both to the larger stride, concatenate them, and halve that until it fits."""
        stride = max(other_stride, self.sample_stride)
        sample = np.concatenate(
            [self.sample[:: stride // self.sample_stride], other_sample[:: stride // other_stride]]
        )
        while len(sample) > _MAX_SAMPLE_VALUE_COUNT:
            permutation = np.random.default_rng(stride).permutation(len(sample))
            sample = sample[permutation[: len(sample) // 2]]
            stride *= 2
        self.sample = sample
        self.sample_stride = stride

    def merge_stats(self, other: KeyStats) -> None:
        """Add the statistics of the same key in another shard."""
        for kind, record_count in other.record_counts_by_kind.items():
            self.add_records(kind, record_count, other.locations_by_kind.get(kind, ()))
        self.length_range = merge_ranges(self.length_range, other.length_range)
        self.step_length_range = merge_ranges(self.step_length_range, other.step_length_range)
        self.value_range = merge_ranges(self.value_range, other.value_range)
        self.value_count += other.value_count
        self.non_finite_count += other.non_finite_count
        self.content_types.update(other.content_types)
        self.example_values += other.example_values
        del self.example_values[_MAX_EXAMPLE_VALUE_COUNT:]
        self.has_binary_value |= other.has_binary_value
        self.class_counts.update(other.class_counts)
        self.label_change_count += other.label_change_count
        self._merge_sample(other.sample, other.sample_stride)
