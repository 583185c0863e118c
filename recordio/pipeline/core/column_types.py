"""The column type of each value of an element, so that a batch restores it after a map()."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from recordio.features.columns.containers import (
    ArrayList,
    BytesColumn,
    Column,
    Ragged,
    StringColumn,
)
from recordio.features.columns.nested import list_children
from recordio.types import Element

# By key or tuple index: a column's class, a `RaggedType`, or the column types of a nested part.
ColumnTypes: TypeAlias = Mapping[Any, Any]


class RaggedType(NamedTuple):
    """The type of a `Ragged` column."""

    empty_values: Column  # the values of a batch whose rows are all `[]`
    # The lengths to which a map() resized rows. A batch whose rows all have one of these lengths
    # is an array, since the function cropped or padded them to a fixed length.
    resized_lengths: frozenset[int] = frozenset()


def get_column_type(column: object) -> type | RaggedType:
    return (
        RaggedType(_create_empty_column(column.values))
        if isinstance(column, Ragged)
        else type(column)
    )


def _create_empty_column(column: Element) -> Element:
    """Return a column of the same type with no rows, which retains none of its memory."""
    if isinstance(column, Ragged):
        return Ragged(_create_empty_column(column.values), np.zeros(1, np.int64))
    if isinstance(column, BytesColumn):
        return column.from_list([])
    return column[:0].copy() if isinstance(column, np.ndarray) else ArrayList()


def merge_column_types(parts: Sequence[ColumnTypes]) -> ColumnTypes:
    """Return the column types of concatenated results. A key that is ragged in any is ragged."""
    merged_types: dict[object, Any] = {}
    for key, column_type in (pair for part in parts for pair in part.items()):
        previous_type = merged_types.get(key)
        if not isinstance(previous_type, RaggedType):
            merged_types[key] = column_type
        elif isinstance(column_type, RaggedType):
            lengths = previous_type.resized_lengths | column_type.resized_lengths
            merged_types[key] = previous_type._replace(resized_lengths=lengths)
    return merged_types


class _InputColumn(NamedTuple):
    key: object
    column_type: type | RaggedType
    values: list[Element]


class MapInputs:
    """The values that a map()'s function receives, recorded before it can change their dicts.

    `per_object_keys` are the boxes, and the features that have one item for each box.
    """

    def __init__(
        self, items: list[Element], column_types: ColumnTypes, per_object_keys: Collection[object]
    ) -> None:
        columns = list(_iterate_input_columns(items, column_types)) if items else []
        self._by_key: dict[object, _InputColumn] = {
            column.key: column for column in columns if isinstance(column.key, str)
        }
        self._by_identity = {id(column.values[0]): column for column in columns}
        self._per_object_keys = per_object_keys

    def infer_column_types(self, outputs: list[Element]) -> ColumnTypes:
        """Return the types of the output values that are input values, or replace them by key."""
        if not (outputs and self._by_identity):
            return {}
        column_types: dict[object, Any] = {}
        for key, value in list_children(outputs[0]):
            if isinstance(value, dict | tuple):
                column_types[key] = self.infer_column_types(_select_values(outputs, key))
            elif column := self._by_identity.get(id(value)) or self._by_key.get(key):
                column_types[key] = self._infer_column_type(column, _select_values(outputs, key))
        return {key: column_type for key, column_type in column_types.items() if column_type}

    def _infer_column_type(
        self, column: _InputColumn, outputs: list[Element]
    ) -> type | RaggedType | None:
        """Return the type of `column` if it still fits `outputs`, or else None."""
        column_type = column.column_type
        pairs = zip(column.values, outputs, strict=True)
        changes = [(old, new) for old, new in pairs if old is not new]
        if not changes:
            return column_type
        if column_type is StringColumn:
            return column_type if all(isinstance(new, str) for _, new in changes) else None
        if column_type is ArrayList:
            are_arrays = all(isinstance(new, np.ndarray) and new.ndim for _, new in changes)
            return column_type if are_arrays else None
        if not isinstance(column_type, RaggedType):
            return None
        if not all(_is_sequence(old) and _is_sequence(new) for old, new in changes):
            return None
        if column.key in self._per_object_keys:  # removing objects doesn't make the length fixed
            lengths = {len(new) for old, new in changes if len(new) > len(old)}
        else:
            lengths = {len(new) for old, new in changes if _is_resized(old, new)}
        return column_type._replace(resized_lengths=column_type.resized_lengths | lengths)


def _is_resized(old: Element, new: Element) -> bool:
    """Return whether `new` may be the result of cropping or padding `old` to a fixed length.

    An equal array counts, since that is the result if the length is already right.
    """
    if len(new) != len(old):
        return True
    are_arrays = isinstance(old, np.ndarray) and isinstance(new, np.ndarray)
    return are_arrays and new.dtype == old.dtype and new.tobytes() == old.tobytes()


def _is_sequence(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0 and value.dtype.kind in "biufc"
    return isinstance(value, list | Ragged)


def _iterate_input_columns(
    items: list[Element], column_types: ColumnTypes
) -> Iterator[_InputColumn]:
    """Yield the columns whose type doesn't follow from their values: all but numbers and bytes."""
    for key, value in list_children(items[0]):
        if (column_type := column_types.get(key)) and not isinstance(value, np.generic | bytes):
            if isinstance(column_type, Mapping):
                yield from _iterate_input_columns(_select_values(items, key), column_type)
            else:
                yield _InputColumn(key, column_type, _select_values(items, key))


def _select_values(items: list[Element], key: Any) -> list[Element]:
    """Return each item's value at `key`. All are None if the items differ in structure."""
    try:
        return [item[key] for item in items]
    except (LookupError, TypeError):
        return [None] * len(items)
