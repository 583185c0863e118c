"""The results of jobs: a table of columns, or a list of arbitrary elements.

Every result can be converted to elements, indexed by row, and sliced into batches. Its
`skipped_mask`, if present, is True for the placeholders of records that on_error="skip" skipped.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from recordio.features.columns.containers import (
    ArrayList,
    Columns,
    concatenate_columns,
)
from recordio.features.columns.nested import map_children
from recordio.pipeline.core.collation import collate_values
from recordio.pipeline.core.column_types import (
    ColumnTypes,
    get_column_type,
    merge_column_types,
)
from recordio.pipeline.core.padding import Padding
from recordio.types import Array, Element, Ints


@dataclass
class Table:
    """Rows, stored as one column for each key."""

    columns: Columns
    row_count: int
    skipped_mask: Array | None = None

    def __len__(self) -> int:
        return self.row_count

    def to_elements(self) -> Elements:
        keys = list(self.columns)
        if not keys:
            return Elements([{} for _ in range(self.row_count)], {}, self.skipped_mask)
        rows = zip(*self.columns.values(), strict=True)
        items = [dict(zip(keys, row, strict=False)) for row in rows]
        column_types = {key: get_column_type(column) for key, column in self.columns.items()}
        return Elements(items, column_types, self.skipped_mask)

    def to_table(self) -> Table:
        return self

    def take(self, rows: Ints) -> Table:
        columns = {key: column[rows] for key, column in self.columns.items()}
        skipped_mask = None if self.skipped_mask is None else self.skipped_mask[rows]
        return Table(columns, len(rows), skipped_mask)

    def to_batches(self, bounds: list[int], padding: Padding | None) -> list[Element]:
        """Return a batch of the rows between each pair of consecutive `bounds`."""
        columns = self.columns.items()
        spans = map(slice, bounds, bounds[1:])
        batches: list[Element] = [{key: column[span] for key, column in columns} for span in spans]
        if padding:
            padding.check_keys(self.columns)
            return list(map(padding.pad_batch, batches))
        if any(isinstance(column, ArrayList) for _, column in columns):
            return list(map(_stack_equal_shapes, batches))
        return batches


@dataclass
class Elements:
    """Elements of any type, stored as a list.

    `column_types` has the type of the source column for each key that came from one.
    """

    items: list[Element]
    column_types: ColumnTypes = field(default_factory=dict)
    skipped_mask: Array | None = None

    def __len__(self) -> int:
        return len(self.items)

    def to_elements(self) -> Elements:
        return self

    def to_table(self) -> Table:
        """Reverse `Table.to_elements`."""
        columns = {}
        for key in self.items[0]:
            values = [item[key] for item in self.items]
            columns[key] = collate_values(values, self.column_types.get(key), False, key)
        return Table(columns, len(self), self.skipped_mask)

    def take(self, rows: Ints) -> Elements:
        items = [self.items[row] for row in rows.tolist()]
        skipped_mask = None if self.skipped_mask is None else self.skipped_mask[rows]
        return Elements(items, self.column_types, skipped_mask)

    def to_batches(self, bounds: list[int], padding: Padding | None) -> list[Element]:
        """Return a batch of the elements between each pair of consecutive `bounds`."""
        if padding and self.items:
            padding.check_keys(self.items[0])
        batches = (
            collate_values(self.items[span], self.column_types, bool(padding), "an element")
            for span in map(slice, bounds, bounds[1:])
        )
        return list(map(padding.pad_batch if padding else _stack_equal_shapes, batches))


@dataclass
class ZippedResults:
    """Equally long results whose rows are combined into tuples or, with `names`, into dicts."""

    parts: list[Result]
    names: tuple[str, ...] | None
    skipped_mask: Array | None = None

    def __len__(self) -> int:
        return len(self.parts[0])

    def to_elements(self) -> Elements:
        parts = [part.to_elements() for part in self.parts]
        keys = self.names or range(len(parts))
        column_types = {key: part.column_types for key, part in zip(keys, parts, strict=True)}
        items = self._zip_items(part.items for part in parts)
        return Elements(items, column_types, self.skipped_mask)

    def take(self, rows: Ints) -> ZippedResults:
        skipped_mask = None if self.skipped_mask is None else self.skipped_mask[rows]
        return ZippedResults([part.take(rows) for part in self.parts], self.names, skipped_mask)

    def to_batches(self, bounds: list[int], padding: Padding | None) -> list[Element]:
        """Return a batch of the rows between each pair of consecutive `bounds`."""
        if padding:
            return self.to_elements().to_batches(bounds, padding)
        return self._zip_items(part.to_batches(bounds, None) for part in self.parts)

    def _zip_items(self, item_lists: Iterable[list[Element]]) -> list[Element]:
        rows = zip(*item_lists, strict=True)
        if self.names:
            return [dict(zip(self.names, row, strict=True)) for row in rows]
        return list(rows)


Result = Table | Elements | ZippedResults


def has_rows(value: object) -> bool:
    """Return whether `value` is an array, list or column, and not a scalar, string or dict."""
    is_single_value = isinstance(value, bytes | str | Mapping) or getattr(value, "ndim", 1) == 0
    return hasattr(value, "__len__") and not is_single_value


def count_rows(batch: Element) -> int | None:
    """Return the length of the first array or list in `batch`, or None if it has none."""
    if isinstance(batch, Mapping | tuple):
        parts = batch.values() if isinstance(batch, Mapping) else batch
        return next((count for count in map(count_rows, parts) if count is not None), None)
    return len(batch) if has_rows(batch) else None


def concatenate_results(results: Sequence[Result]) -> Result:
    """Return the rows of all `results`: as a table if their columns match, or else as elements."""
    skipped_mask = None
    if any(result.skipped_mask is not None for result in results):
        masks = [
            np.zeros(len(result), bool) if result.skipped_mask is None else result.skipped_mask
            for result in results
        ]
        skipped_mask = np.concatenate(masks)
    tables = [result.columns for result in results if isinstance(result, Table)]
    if len(tables) == len(results) and all(table.keys() == tables[0].keys() for table in tables):
        try:
            columns = {
                key: concatenate_columns([table[key] for table in tables]) for key in tables[0]
            }
            return Table(columns, sum(map(len, results)), skipped_mask)
        except ValueError:  # datasets with different schemas may be mixed, unless they are batched
            pass
    parts = [result.to_elements() for result in results]
    column_types = merge_column_types([part.column_types for part in parts])
    return Elements([item for part in parts for item in part.items], column_types, skipped_mask)


def _stack_equal_shapes(batch: Element) -> Element:
    """Replace each column of arrays that have one shape with one array."""
    if isinstance(batch, dict | tuple):
        return map_children(_stack_equal_shapes, batch)
    return batch.stack_if_uniform() if isinstance(batch, ArrayList) else batch
