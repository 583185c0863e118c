"""Assigns positions to the disjoint parts of split(), and reads the labels for stratifying them."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from recordio.errors import UsageError
from recordio.features.columns.containers import BytesColumn
from recordio.formatting import format_count, format_name_list, format_suggestion
from recordio.kernels.permutation import derive_seed, permute_positions
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.job import Job
from recordio.pipeline.core.source import ReadOptions
from recordio.pipeline.core.stage import Stage
from recordio.types import Array, Element, Ints


def compute_split_sizes(parts: Mapping[str, float], total_count: int) -> dict[str, int]:
    """Return the number of elements for each of `parts`, which has fractions or counts.

    The result is sorted by name, so the order of `parts` does not affect the split.
    """
    names = sorted(parts, key=str) if isinstance(parts, Mapping) else []
    values = [parts[name] for name in names]
    is_valid = bool(values) and all(isinstance(value, Real) and not value < 0 for value in values)
    has_counts = is_valid and all(isinstance(value, Integral) for value in values)
    if has_counts and sum(values) == total_count:
        return {name: int(parts[name]) for name in names}
    if not (is_valid and math.isclose(sum(values), 1, abs_tol=1e-6)):
        raise UsageError(
            "parts must be a dict of fractions that add up to 1, like {'train': 0.9, 'val': 0.1}, "
            f"or of counts that add up to {total_count:,}; got {parts!r:.80}."
        )
    ends = np.rint(np.cumsum(values) / sum(values) * total_count).astype(int)
    sizes: list[int] = np.diff(ends, prepend=0).tolist()
    for name, fraction, size in zip(names, values, sizes, strict=True):
        if fraction and not size:
            raise UsageError(
                f"parts[{name!r}] is {fraction}, which rounds to 0 of "
                f"{format_count(total_count, 'element')}. Pass counts instead of fractions."
            )
    return dict(zip(names, sizes, strict=True))


def assign_splits(sizes: dict[str, int], seed: int, labels: Ints | None) -> dict[str, Ints]:
    """Return the sorted positions of each part, stratified by `labels` unless that is None."""
    order = _create_permutation(sum(sizes.values()), derive_seed("split", seed))
    if labels is not None and len(order):
        order = order[np.argsort(_compute_class_quantiles(labels[order], seed), kind="stable")]
    parts = np.split(order, np.cumsum(list(sizes.values()))[:-1])
    return {name: np.sort(part) for name, part in zip(sizes, parts, strict=True)}


def _create_permutation(count: int, key: int) -> Ints:
    return permute_positions(key, count, np.arange(count)) if count else np.arange(0)


def _compute_class_quantiles(labels: Ints, seed: int) -> Array:
    """Return each element's index within its class, scaled to lie between 0 and 1.

    Sorting by the result spreads each class evenly, so that any contiguous range is stratified.
    """
    class_sizes = np.bincount(labels)
    class_count = len(class_sizes)
    class_starts = np.cumsum(class_sizes) - class_sizes
    sorted_rows = np.argsort(labels, kind="stable")
    indices_in_class = np.empty(len(labels))
    indices_in_class[sorted_rows] = np.arange(len(labels)) - np.repeat(class_starts, class_sizes)
    # Each class gets its own rounding offset, or else all small classes would miss the same part.
    class_order = _create_permutation(class_count, derive_seed("classes", seed))
    rounding_offsets = (class_order + 0.5) / class_count
    return (indices_in_class + rounding_offsets[labels]) / class_sizes[labels]


@dataclass(frozen=True, eq=False)
class Projection(Stage):
    """Yields the parent's elements, but lets the source decode only `key`."""

    parent: Stage
    key: str

    def plan(
        self, context: ExecutionContext, epoch_key: int, positions: Ints, read_options: ReadOptions
    ) -> Job:
        if self.properties.yields_source_records and not self.properties.skips_errors:
            read_options = read_options._replace(required_keys={self.key}, defers_images=True)
        return self.parent.plan(context, epoch_key, positions, read_options)

    def describe(self) -> str:
        return ""


def select_key(parameter_name: str, key: str, element: Element) -> Element:
    """Return a dict with only the `key` of `element`, which is a record or a dict of columns.

    `parameter_name` is the public parameter whose value is `key`, for error messages.
    """
    keys = list(map(str, element)) if isinstance(element, Mapping) else []
    if key not in keys:
        raise UsageError(
            f"{parameter_name}={key!r} is not a key of the elements; the keys are "
            f"{format_name_list(keys)}.{format_suggestion(key, keys)}"
        )
    return {key: element[key]}


def factorize_values(
    parameter_name: str, key: str, batches: Iterable[Element], total_count: int
) -> Ints:
    """Return, for each row of `batches`, the index of its `key` among the sorted unique values."""
    columns = []
    for batch in batches:
        column = batch[key]
        if isinstance(column, BytesColumn):
            column = np.array(column.tolist(), object)
        elif type(column) is list:
            column = np.array([repr(value) for value in column])
        if not isinstance(column, np.ndarray) or column.size != len(column):
            raise UsageError(
                f"{parameter_name}={key!r} must have exactly one value in each element; got "
                " a list or an array."
            )
        columns.append(column.ravel())
    if sum(map(len, columns)) != total_count:
        raise UsageError(
            f"{parameter_name}={key!r} needs the value of every record, but corrupt records were "
            "skipped. Repair them first."
        )
    if not total_count:
        return np.arange(0)
    _, codes = np.unique(np.concatenate(columns), return_inverse=True)
    return codes
