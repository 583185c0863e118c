"""Flattens nested Arrow columns, such as a list of chat messages, into storable columns."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from recordio.arguments import import_optional
from recordio.features.columns.arrow import is_arrow_list
from recordio.features.specs.base import Spec
from recordio.features.specs.lists import FeatureList

if TYPE_CHECKING:
    from pyarrow import Array, DataType, RecordBatch


def has_nested_columns(batch: RecordBatch) -> bool:
    return any(map(_is_nested_type, batch.schema.types))


class NestedColumnFlattener:
    """Chooses one representation for each nested column, and converts all batches to it.

    Pass every batch to `scan_batch` before the first call of `flatten_batch`.

    Attributes:
        features: The `FeatureList` specs of the lists with null items, and of ragged nested lists.
        json_text_columns: The columns that a `FeatureList` can't represent exactly.
    """

    def __init__(self) -> None:
        self.features: dict[str, Spec] = {}
        self.json_text_columns: set[str] = set()

    def scan_batch(self, batch: RecordBatch) -> None:
        """Update `features` and `json_text_columns` so that they can represent `batch`."""
        for field, column in zip(batch.schema, batch.columns, strict=True):
            if _is_nested_type(field.type):
                for name, array in _iter_leaf_columns(field.name, column):
                    self._scan_leaf_column(name, array)
        for name in self.json_text_columns:
            self.features.pop(name, None)

    def _scan_leaf_column(self, name: str, array: Array) -> None:
        levels = _get_nesting_levels(array)
        has_null_items = any(level.null_count for level in levels[1:])
        if not has_null_items and (len(levels) <= 2 or _are_rows_rectangular(levels)):
            return  # the writer stores these as lists or tensors
        dtype = _get_feature_dtype(levels[-1].type)
        if dtype and len(levels) <= 3 and not any(level.null_count for level in levels[2:]):
            self.features[name] = FeatureList(dtype, None)
        else:
            self.json_text_columns.add(name)

    def flatten_batch(self, batch: RecordBatch) -> RecordBatch:
        """Return `batch` with a column `outer/inner` for each leaf of its nested columns."""
        pa = import_optional("pyarrow", "arrow")
        if not has_nested_columns(batch):
            return batch
        leaves = [
            leaf
            for name, column in zip(batch.schema.names, batch.columns, strict=True)
            for leaf in _iter_leaf_columns(name, column)
        ]
        arrays = [self._convert_leaf_column(name, array) for name, array in leaves]
        return pa.RecordBatch.from_arrays(arrays, [name for name, _ in leaves])

    def _convert_leaf_column(self, name: str, array: Array) -> Array:
        pa = import_optional("pyarrow", "arrow")
        if name in self.json_text_columns:
            texts = (json.dumps(row, ensure_ascii=False, default=str) for row in array.to_pylist())
            return pa.array([None if text == "null" else text for text in texts], pa.string())
        if name in self.features:
            rows = [row and list(map(_convert_to_step, row)) for row in array.to_pylist()]
            value_type = _get_nesting_levels(array)[-1].type
            return pa.array(rows, pa.large_list(pa.large_list(value_type)))
        return array


def _convert_to_step(item: object) -> object:
    """Return a list item as one step of a feature list. A null item becomes an empty step."""
    if item is None:
        return []
    return item if isinstance(item, list) else [item]


def _is_nested_type(data_type: DataType) -> bool:
    """Return whether `data_type` contains a map, or a list of non-scalar items."""
    types = import_optional("pyarrow", "arrow").types
    if types.is_struct(data_type):
        return any(_is_nested_type(field.type) for field in data_type)
    if types.is_map(data_type):
        return True
    return bool(is_arrow_list(data_type) and types.is_nested(data_type.value_type))


def _iter_leaf_columns(name: str, array: Array) -> Iterator[tuple[str, Array]]:
    """Yield the name and the array of each leaf of a column.

    A list of structs has one list for each field. A map has a list of keys and a list of values.
    """
    pa = import_optional("pyarrow", "arrow")
    if pa.types.is_map(array.type):
        entry_type = pa.struct([array.type.key_field, array.type.item_field])
        array = array.cast(pa.list_(entry_type))
    if pa.types.is_struct(array.type):
        for field, member in zip(array.type, array.flatten(), strict=True):
            yield from _iter_leaf_columns(f"{name}/{field.name}", member)
    elif is_arrow_list(array.type) and _is_nested_type(array.type):
        for leaf_name, items in _iter_leaf_columns(name, array.flatten()):
            yield leaf_name, array if leaf_name == name else _replace_list_items(array, items)
    else:
        yield name, array


def _replace_list_items(lists: Array, items: Array) -> Array:
    """Return a list array with the lengths and nulls of `lists`, and the values `items`."""
    pa = import_optional("pyarrow", "arrow")
    pc = import_optional("pyarrow.compute", "arrow")
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    offsets = np.concatenate(([0], np.cumsum(lengths, dtype=np.int64)))
    return pa.LargeListArray.from_arrays(offsets, items, mask=lists.is_null())


def _get_nesting_levels(array: Array) -> list[Array]:
    """Return `array`, followed by the result of each successive flattening of its lists."""
    levels = [array]
    while is_arrow_list(levels[-1].type):
        levels.append(levels[-1].flatten())
    return levels


def _are_rows_rectangular(levels: list[Array]) -> bool:
    """Return whether each row is a numeric array with one length along each axis."""
    pa = import_optional("pyarrow", "arrow")
    pc = import_optional("pyarrow.compute", "arrow")
    value_type = levels[-1].type
    if not (pa.types.is_primitive(value_type) or hasattr(value_type, "storage_type")):
        return False
    row_indices = np.arange(len(levels[0]))  # the row that contains each list of a level
    for outer_lists, inner_lists in zip(levels, levels[1:-1], strict=False):
        outer_lengths = pc.list_value_length(outer_lists).fill_null(0).to_numpy()
        row_indices = np.repeat(row_indices, outer_lengths)
        lengths = pc.list_value_length(inner_lists).to_numpy()
        is_same_row = row_indices[1:] == row_indices[:-1]
        if (is_same_row & (lengths[1:] != lengths[:-1])).any():
            return False
    return True


def _get_feature_dtype(data_type: DataType) -> str | None:
    """Return the feature dtype that represents `data_type` exactly, or None if there is none."""
    pa = import_optional("pyarrow", "arrow")
    if pa.types.is_integer(data_type) or data_type == pa.bool_():
        return "int64"
    if data_type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary(), pa.null()):
        return "bytes"
    return "float32" if data_type == pa.float32() else None
