"""Pads the ragged columns of a batch, for padded_batch() and bucket_by_length()."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from recordio.arguments import validate_integer
from recordio.errors import UsageError
from recordio.features.columns.casting import cast_checked
from recordio.features.columns.containers import (
    ArrayList,
    BytesColumn,
    Ragged,
    StringColumn,
    as_ragged,
)
from recordio.features.columns.indexing import compute_offsets
from recordio.features.columns.nested import list_children
from recordio.features.images.deferred import has_encoded_images
from recordio.features.schema import Features
from recordio.features.specs.base import STRING_COLUMN_TYPES
from recordio.features.specs.lists import Fixed
from recordio.format.example_decoder import encode_utf8
from recordio.formatting import format_name_list, format_suggestion
from recordio.types import Array, Element

PaddedLength: TypeAlias = int | Mapping[Any, int | None] | None
PaddedValue: TypeAlias = float | bytes | str | Mapping[Any, float | bytes | str | None] | None
_Path: TypeAlias = tuple[object, ...]  # the keys and tuple indices that lead to a column

UNTYPED_EMPTY = np.empty(0, np.int64)  # for `[]`, if no other row of its batch has a dtype


class UndeclaredArrays(ArrayList):
    """Arrays from a map(). No spec says whether their length is fixed or variable."""


class Padding(NamedTuple):
    """The padding options. `length` and `value` are each one setting, or a dict of them by key."""

    length: PaddedLength = None
    value: PaddedValue = None
    truncates: bool = False  # cut=True: truncate the rows that exceed `length`
    fixed_lengths: Mapping[object, int] = {}  # of string vectors, which are `Ragged` although fixed
    bucket_key: str | None = None  # the key whose bucket determines a scalar `length`

    @classmethod
    def from_arguments(cls, length: PaddedLength, value: PaddedValue, cut: bool = False) -> Padding:
        """Return the padding for the arguments of padded_batch(), after validating them."""
        if cut and length is None:
            raise UsageError("cut=True requires a length to truncate to; got length=None.")
        if isinstance(length, Mapping):
            for key, key_length in length.items():
                if key_length is not None:
                    validate_integer(f"length[{key!r}]", key_length)
        elif length is not None:
            validate_integer("length", length)
        return cls(length, value, truncates=bool(cut))

    def check_keys(self, element: object) -> None:
        """Raise unless each key in `length` and `value` is a key or tuple index in `element`."""
        for parameter_name, setting in ("length", self.length), ("value", self.value):
            if not isinstance(setting, Mapping):
                continue
            keys = list(_iterate_keys(element))
            for key in setting:
                if key not in keys:
                    suggestion = format_suggestion(str(key), map(str, keys))
                    raise UsageError(
                        f"{self._method_name}(): {parameter_name} has the key {key!r}, but the "
                        f"elements have the keys {format_name_list(keys)}.{suggestion}"
                    )

    @property
    def _method_name(self) -> str:
        return "padded_batch" if self.bucket_key is None else "bucket_by_length"

    def with_features(self, features: Iterable[Features | None]) -> Padding:
        """Return this padding for elements that come from sources with these features."""
        fixed_lengths: dict[object, int] = {
            key: spec.shape[0]
            for specs in features
            for key, spec in (specs or {}).items()
            if isinstance(spec, Fixed) and spec.shape and spec.dtype in STRING_COLUMN_TYPES
        }
        return self._replace(fixed_lengths=fixed_lengths)

    def pad_batch(self, batch: Element) -> Element:
        """Return `batch` with padded columns. Those in a dict get their lengths as further keys."""
        length = self.length
        if isinstance(length, Mapping):
            return self._pad_columns(batch, lambda path: length.get(_get_key(path)))
        paths = () if length is None else self._select_variable_columns(batch)
        return self._pad_columns(batch, dict.fromkeys(paths, length).get)

    def _pad_columns(self, batch: Element, get_length: Callable[[_Path], int | None]) -> Element:
        """Return the padded `batch`. Raise if `value` is a string that no padded column can use."""
        if isinstance(self.value, bytes | str):
            padded_columns = {
                path: column
                for path, column in _iterate_sequence_columns(batch, ())
                if _is_ragged(column) or get_length(path) is not None
            }
            if padded_columns and all(map(_is_numeric, padded_columns.values())):
                keys = format_name_list(repr(_get_key(path)) for path in padded_columns)
                raise UsageError(
                    f"{self._method_name}(): value must be a number, because all padded keys "
                    f"({keys}) are numeric; got {self.value!r:.60}."
                )
        return self._pad_part(batch, (), get_length)

    def _select_variable_columns(self, batch: Element) -> list[_Path]:
        """Return the paths of the columns that a scalar `length` applies to."""
        columns = dict(_iterate_sequence_columns(batch, ()))
        lengths = {path: _get_lengths(column) for path, column in columns.items()}
        selected_paths: list[_Path] = []
        undeclared_paths: list[_Path] = []
        for path, column in columns.items():
            if path == (self.bucket_key,):
                selected_paths.append(path)
            elif isinstance(column, Ragged):
                if (lengths[path] != self.fixed_lengths.get(_get_key(path), -1)).any():
                    selected_paths.append(path)
            elif isinstance(column, ArrayList):
                if _has_variable_length(column):
                    selected_paths.append(path)
                else:
                    undeclared_paths.append(path)
        # Columns with equal lengths in every row are one sequence, like tokens and their mask.
        is_one_sequence = len({row_lengths.tobytes() for row_lengths in lengths.values()}) == 1
        variable_lengths = {lengths[path].tobytes() for path in selected_paths}
        for path in undeclared_paths:
            if is_one_sequence or lengths[path].tobytes() in variable_lengths:
                selected_paths.append(path)
            elif self.bucket_key is None and (lengths[path] != self.length).any():
                raise UsageError(
                    f"padded_batch(): can't determine whether length={self.length} applies to "
                    f"{_get_key(path)!r}, which has the shape {columns[path][0].shape} and no spec "
                    f"with a variable length. {self._suggest_keys(selected_paths)}"
                )
        if not (selected_paths or undeclared_paths):
            raise UsageError(
                f"padded_batch(): length={self.length} needs a key of variable length, but none is "
                f"among {format_name_list(_iterate_keys(batch))}. {self._suggest_keys([])}"
            )
        return selected_paths

    def _suggest_keys(self, paths: list[_Path]) -> str:
        key = repr(_get_key(paths[0])) if paths else "KEY"
        return f"Name each key to pad to that length, as in length={{{key}: {self.length}}}."

    def _pad_part(
        self, part: Element, path: _Path, get_length: Callable[[_Path], int | None]
    ) -> Element:
        """Return the padded form of the column, tuple or dict at `path` in a batch."""
        if isinstance(part, tuple):
            padded_children = (
                self._pad_part(child, (*path, index), get_length)
                for index, child in enumerate(part)
            )
            return getattr(part, "_make", tuple)(padded_children)
        if not isinstance(part, dict):
            return self._pad_column(part, _get_key(path), get_length(path))[0]
        batch = {}
        length_columns = {}
        for key, column in part.items():
            if isinstance(column, dict | tuple):
                batch[key] = self._pad_part(column, (*path, key), get_length)
                continue
            batch[key], axis_lengths = self._pad_column(column, key, get_length((*path, key)))
            for axis, lengths in enumerate(axis_lengths):
                name = f"{key}_length_{axis}" if axis else f"{key}_length"
                if name in part:
                    raise UsageError(
                        f"{self._method_name}(): the lengths of {key!r} would replace the feature "
                        f"{name!r}. Rename that feature with map()."
                    )
                length_columns[name] = lengths
        return batch | length_columns

    def _pad_column(
        self, column: Element, key: object, length: int | None
    ) -> tuple[Element, list[Array]]:
        """Return the padded column, and the lengths along each padded axis."""
        if not _is_ragged(column):
            if length is None:
                return column, []
            column = as_ragged(column)
        elif isinstance(column, ArrayList) and any(isinstance(row, ArrayList) for row in column):
            column = Ragged.from_rows([*map(ArrayList, column)])  # windows of unequal images
        if length is not None and (max_length := _get_lengths(column).max(initial=0)) > length:
            if not self.truncates:
                raise UsageError(
                    f"{self._method_name}(): a row of {key!r} has {max_length} values, more than "
                    f"length={length}. To truncate such rows, pass cut=True."
                )
            column = _truncate_rows(column, length)
        value = self.value.get(key) if isinstance(self.value, Mapping) else self.value
        if isinstance(value, float) and isinstance(column, ArrayList):
            if all(row is UNTYPED_EMPTY for row in column):
                column = ArrayList(np.empty((len(column), 0)))
        try:
            padded_column = column.padded(length, self._convert_value(key, value, column))
        except UsageError as error:
            (reason,) = error.args  # without the name of `padded`
            raise UsageError(f"{self._method_name}(): can't pad {key!r}: {reason}") from None
        return padded_column, _get_axis_lengths(column, length)

    def _convert_value(self, key: object, value: Element, column: Ragged | ArrayList) -> Element:
        """Return the padding value in the column's type, or None for the default of that type."""
        if value is None:
            return None
        values = _get_innermost_values(column)
        is_string = isinstance(values, BytesColumn) or str(getattr(values, "dtype", "")) == "object"
        if is_string != isinstance(value, bytes | str):
            if isinstance(self.value, Mapping):
                expected = "bytes or str" if is_string else "a number"
                raise UsageError(f"value[{key!r}] must be {expected}; got {value!r}.")
            return None  # a single value applies only to the keys of its type
        if isinstance(value, bytes | str):
            data = encode_utf8(value) if isinstance(value, str) else value
            return StringColumn.from_list([data])[0] if isinstance(values, StringColumn) else data
        if hasattr(values, "dtype"):
            _check_value_fits(value, values.dtype.name)
        return value


def _get_key(path: _Path) -> object:
    return path[-1] if path else None


def _iterate_keys(element: object) -> Iterator[object]:
    """Yield the keys and tuple indices at every depth of `element`."""
    for key, part in list_children(element):
        yield key
        yield from _iterate_keys(part)


def _iterate_sequence_columns(part: Element, path: _Path) -> Iterator[tuple[_Path, Element]]:
    """Yield the path and the column of each column whose rows have a length."""
    if _is_ragged(part) or (isinstance(part, np.ndarray) and part.ndim > 1):
        yield path, part
    for key, child in list_children(part):
        yield from _iterate_sequence_columns(child, (*path, key))


def _has_variable_length(column: ArrayList) -> bool:
    """Return whether the rows are declared as vectors of any length, or differ only in length."""
    is_declared = not isinstance(column, UndeclaredArrays)
    if is_declared and all(getattr(row, "ndim", 0) == 1 for row in column):
        return True
    shapes = {getattr(row, "shape", ()) for row in column}
    return len(shapes) > 1 and len({shape[1:] for shape in shapes}) == 1


def _get_innermost_values(column: Element) -> Element:
    """Return the array or `BytesColumn` that determines the dtype of a nested `column`."""
    if isinstance(column, Ragged):
        return _get_innermost_values(column.values)
    if isinstance(column, ArrayList) and column:
        return _get_innermost_values(column[0])
    return column


def _is_numeric(column: Element) -> bool:
    """Return whether `column` is known to contain numbers. Rows that are all `[]` have no type."""
    values = _get_innermost_values(column)
    is_typed_array = isinstance(values, np.ndarray) and values is not UNTYPED_EMPTY
    return is_typed_array and values.dtype.kind in "biufc"


def _check_value_fits(value: object, dtype: str) -> None:
    try:
        cast_checked(value, dtype)
    except (UsageError, OverflowError):
        raise UsageError(
            f"its dtype {dtype} can't hold value={value!r}. Pass value= as a dict by key."
        ) from None


def _is_ragged(column: object) -> bool:
    """Return whether the rows of `column` can differ in length. Encoded images are excluded."""
    if isinstance(column, ArrayList):
        return not has_encoded_images(column)
    return isinstance(column, Ragged)


def _truncate_rows(column: Ragged | ArrayList, length: int) -> Ragged | ArrayList:
    if isinstance(column, ArrayList):
        return ArrayList(array[:length] for array in column)
    indices = np.arange(len(column.values)) - np.repeat(column.offsets[:-1], column.lengths)
    offsets = compute_offsets(np.minimum(column.lengths, length))
    return Ragged(column.values[np.flatnonzero(indices < length)], offsets, column.present)


def _get_lengths(column: Ragged | ArrayList | Array) -> Array:
    if isinstance(column, Ragged):
        return np.array(column.lengths, np.int64)
    if isinstance(column, np.ndarray):
        return np.full(len(column), column.shape[1], np.int64)
    return np.array([len(row) if getattr(row, "ndim", 1) else 1 for row in column], np.int64)


def _get_axis_lengths(column: Element, length: int | None) -> list[Array]:
    """Return the lengths along each axis that padding can extend.

    The axes of a Ragged's items have a length for each item, and are 0 for padding.
    """
    if isinstance(column, Ragged):
        item_lengths = _get_axis_lengths(column.values, None)
        ragged_lengths = (Ragged(lengths, column.offsets) for lengths in item_lengths)
        return [_get_lengths(column), *(lengths.padded(length) for lengths in ragged_lengths)]
    if isinstance(column, ArrayList):
        shapes = np.array([array.shape or (1,) for array in column], np.int64)
        return list(shapes.T.copy())
    return []
