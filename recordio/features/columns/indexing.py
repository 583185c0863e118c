"""Index arithmetic on offset arrays, in which span `i` is `offsets[i]:offsets[i + 1]`."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from recordio.types import Ints


def compute_offsets(lengths: Sequence[int] | Ints) -> Ints:
    """Return the `len(lengths) + 1` offsets of consecutive spans, starting at 0."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def select_spans(offsets: Ints, rows: slice | Ints) -> tuple[slice | Ints, Ints]:
    """Return the item indices of the spans `rows`, and the spans' offsets among those items."""
    if isinstance(rows, slice):
        selected_offsets = offsets[rows.start : rows.stop + 1]
        item_slice = slice(int(selected_offsets[0]), int(selected_offsets[-1]))
        return item_slice, selected_offsets - selected_offsets[0]
    lengths = offsets[rows + 1] - offsets[rows]
    new_offsets = compute_offsets(lengths)
    shifts = np.repeat(offsets[rows] - new_offsets[:-1], lengths)
    return shifts + np.arange(new_offsets[-1]), new_offsets


def make_row_lookup(offsets: Ints) -> Callable[[int], int]:
    """Return a function that maps an item's index to the index of the span that contains it."""
    return lambda item_index: int(np.searchsorted(offsets, item_index, "right")) - 1


def group_indices_by_value(values: Ints) -> list[tuple[int, Ints]]:
    """Return each distinct value, in ascending order, with the indices at which it occurs."""
    order = np.argsort(values, kind="stable")
    sorted_values = values[order]
    change_indices = np.flatnonzero(sorted_values[1:] != sorted_values[:-1]) + 1
    group_offsets = [0, *change_indices.tolist(), len(values)]
    return [
        (int(sorted_values[start]), order[start:stop])
        for start, stop in itertools.pairwise(group_offsets)
        if start < stop
    ]
