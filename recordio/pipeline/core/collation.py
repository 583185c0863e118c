"""Combines the values of separate elements into the columns of a batch."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from recordio.errors import UsageError
from recordio.features.columns.containers import ArrayList, BytesColumn, Ragged, StringColumn
from recordio.formatting import format_name_list
from recordio.pipeline.core.column_types import RaggedType
from recordio.pipeline.core.padding import UNTYPED_EMPTY, UndeclaredArrays
from recordio.types import Array, Element


def collate_values(values: list[Element], column_type: Any, is_padded: bool, name: str) -> Element:
    """Return the column for `values`, or nested columns if they are dicts or tuples.

    column_type: the type of the source column, the `ColumnTypes` of nested values, or None.
    is_padded: the column will be padded, so its rows may have different lengths.
    name: describes the values in error messages.
    """
    first_value = values[0] if values else {}
    child_types = column_type if isinstance(column_type, Mapping) else {}
    if isinstance(first_value, Mapping):
        for value in values:
            if not isinstance(value, Mapping) or value.keys() != first_value.keys():
                raise _build_key_mismatch_error(name, first_value, value)
        return {
            key: collate_values(
                [value[key] for value in values], child_types.get(key), is_padded, repr(key)
            )
            for key in first_value
        }
    if isinstance(first_value, tuple):
        parts = [
            collate_values(list(part), child_types.get(index), is_padded, f"part {index} of {name}")
            for index, part in enumerate(zip(*values, strict=True))
        ]
        return type(first_value)(*parts) if hasattr(first_value, "_fields") else tuple(parts)

    if isinstance(column_type, RaggedType):
        if (ragged := _collate_ragged(values, column_type, is_padded)) is not None:
            return ragged
    if column_type is ArrayList:
        return ArrayList(values)
    if column_type is StringColumn:
        return StringColumn.from_list(values)

    if isinstance(first_value, bytes):
        return BytesColumn.from_list(values)
    if isinstance(first_value, list):
        first_item = next((row[0] for row in values if isinstance(row, list) and row), None)
        if isinstance(first_item, bytes) or (is_padded and isinstance(first_item, str)):
            return Ragged.from_rows(values, StringColumn)
        if first_item is None and not is_padded:
            if all(type(row) is list and not row for row in values):
                return np.empty((len(values), 0), UNTYPED_EMPTY.dtype)
    if first_value is None or isinstance(first_value, str | BytesColumn | Ragged | ArrayList):
        return values
    if is_padded and column_type is not np.ndarray and np.ndim(first_value):
        list_type = ArrayList if isinstance(column_type, RaggedType) else UndeclaredArrays
        return list_type(_convert_to_arrays(values))
    try:
        return np.array(values)
    except ValueError:
        shapes = list(dict.fromkeys(np.shape(value) for value in values))
        raise UsageError(
            f"batch(): {name} has the shapes {shapes[0]} and {shapes[-1]}, which can't be stacked. "
            "Use padded_batch()."
        ) from None


def _build_key_mismatch_error(name: str, first: Mapping[Any, Any], other: object) -> UsageError:
    actual = f"[{format_name_list(other)}]" if isinstance(other, Mapping) else type(other).__name__
    return UsageError(
        f"batch(): {name} has different keys within one batch: [{format_name_list(first)}] and "
        f"{actual}. Use map() to make them match."
    )


def _collate_ragged(rows: list[Element], ragged_type: RaggedType, is_padded: bool) -> Ragged | None:
    """Return None if a map() gave the rows a fixed length, or items of different shapes."""
    lengths = set(map(len, rows))
    if not is_padded and len(lengths) == 1 and lengths <= ragged_type.resized_lengths - {0}:
        return None
    if isinstance(ragged_type.empty_values, ArrayList):  # such as a list of images
        rows = [
            ArrayList(row) if type(row) is list and row and np.ndim(row[0]) else row for row in rows
        ]
    try:
        ragged = Ragged.from_rows(rows, StringColumn)
    except ValueError:
        return None
    if lengths == {0} and not isinstance(rows[0], np.ndarray):
        ragged.values = ragged_type.empty_values
    return ragged


def _convert_to_arrays(rows: list[Element]) -> list[Array]:
    """Return an array for each row. An empty row takes the dtype and axes of the other rows."""
    arrays = [UNTYPED_EMPTY if type(row) is list and not row else np.asarray(row) for row in rows]
    template = max(arrays, key=lambda row: (row.size > 0, row.ndim, row is not UNTYPED_EMPTY))
    empty_row = template
    if template.shape != (0,):
        empty_row = np.empty((0, *template.shape[1:]), template.dtype)
    for index, array in enumerate(arrays):
        if not array.size:
            arrays[index] = empty_row if array.ndim == 1 else array.astype(template.dtype)
    return arrays
