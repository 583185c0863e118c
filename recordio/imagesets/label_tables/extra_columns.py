"""Converts the non-label columns of a label table to features, without losing precision."""

import math
from typing import NamedTuple

import numpy as np

from recordio.features.specs.arrays import Raw
from recordio.features.specs.base import Spec
from recordio.features.specs.lists import Fixed, VarLen
from recordio.imagesets.label_tables.merged_table import MergedTable
from recordio.storage.json_files import parse_json
from recordio.tables.options import as_list
from recordio.types import Element

_RESERVED_KEYS = ("image", "filename", "height", "width", "channels", "label")
_PRECISION_CHECK_CHUNK_SIZE = 4096


class TypedColumn(NamedTuple):
    """The spec of a column, and its value in each row."""

    spec: Spec
    values: list[Element]


def get_record_key(column_name: str) -> str:
    """Return the feature key of a column, with a prefix if `convert` itself writes that key."""
    is_reserved = column_name in _RESERVED_KEYS or column_name.startswith("image/")
    return f"listed_{column_name}" if is_reserved else column_name


def parse_extra_column(table: MergedTable, name: str, is_caption: bool) -> TypedColumn:
    """Return the column `name` as lists, numbers or text."""
    cells = table.columns[name]
    if name in table.list_columns and (column := _parse_list_column(cells)):
        return column
    is_known_text = is_caption or name in table.string_columns
    inferrer = None if is_known_text else table.infer_column_type(name)
    if inferrer is None or inferrer.dtype in ("text", "bool"):
        missing_values = set(as_list(table.options.get("missing")))
        texts = ["" if cell in missing_values else cell for cell in cells]
        return TypedColumn(Fixed("bytes"), texts)
    parse_number = int if inferrer.dtype == "int64" else float
    numbers = {
        cell: parse_number(inferrer.normalize_number(cell))
        for cell in set(cells) - inferrer.null_values
    }
    if parse_number is float and not _can_store_as_float32(list(numbers.values())):
        return TypedColumn(Raw("float64", ()), [numbers.get(cell, math.nan) for cell in cells])
    dtype = "int64" if parse_number is int else "float32"
    if inferrer.null_values.isdisjoint(cells):
        return TypedColumn(Fixed(dtype), [numbers[cell] for cell in cells])
    optional_numbers = [[numbers[cell]] if cell in numbers else [] for cell in cells]
    return TypedColumn(VarLen(dtype), optional_numbers)


def _can_store_as_float32(values: list[float]) -> bool:
    """Return whether every value prints the same as a float32: 0.1 does, 48.8583701 doesn't."""
    array = np.array(values, np.float64)
    with np.errstate(over="ignore"):
        for start in range(0, len(array), _PRECISION_CHECK_CHUNK_SIZE):
            chunk = array[start : start + _PRECISION_CHECK_CHUNK_SIZE]
            round_tripped = chunk.astype(np.float32).astype(str).astype(float)
            if not np.array_equal(round_tripped, chunk, equal_nan=True):
                return False
    return True


def _parse_list_column(cells: list[str]) -> TypedColumn | None:
    """Parse JSON arrays of strings, of numbers, or of equal-length arrays of those.

    Return None for any other column, which is then stored as JSON text.
    """
    if not all(cell[0] == "[" for cell in cells if cell):
        return None
    rows: list[Element] = [parse_json(cell) if cell else [] for cell in cells]
    item_lengths = {len(item) if isinstance(item, list) else None for row in rows for item in row}
    item_shape: tuple[int, ...] = ()
    if len(item_lengths) == 1 and (item_length := item_lengths.pop()):
        item_shape = (item_length,)
        rows = [[value for item in row for value in item] for row in rows]
    values = [value for row in rows for value in row]
    value_types = set(map(type, values))
    if value_types <= {str}:
        return TypedColumn(VarLen("bytes", item_shape), rows)
    if value_types <= {int, bool} and all(abs(value) < 2**63 for value in values):
        return TypedColumn(VarLen("int64", item_shape), rows)
    if value_types <= {int, float}:
        rows = [list(map(float, row)) for row in rows]
        if _can_store_as_float32(values):
            return TypedColumn(VarLen("float32", item_shape), rows)
        arrays = [np.reshape(row, (-1, *item_shape)) for row in rows]
        return TypedColumn(Raw("float64", (None, *item_shape)), arrays)
    return None
