"""The column types other than NumPy arrays: byte strings, ragged rows and lists of arrays."""

from __future__ import annotations

import contextlib
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from recordio.arguments import public_api
from recordio.errors import PositionError, UsageError
from recordio.features.columns.indexing import compute_offsets, select_spans
from recordio.format.example_decoder import encode_utf8
from recordio.format.example_encoder import MissingValue, is_missing
from recordio.kernels.compiler.jit import get_array_address
from recordio.kernels.packing import copy_rows
from recordio.types import Array, Bytes, Element, Ints

VALIDITY_MASK_KEY = "_valid"  # the column that is False for rows that only pad a batch


class _OffsetColumn(ABC):
    """A column whose row `i` is the span `offsets[i]:offsets[i + 1]` of a flat sequence."""

    __slots__ = ("offsets",)
    offsets: Ints

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> Ints:
        return self.offsets[1:] - self.offsets[:-1]

    def __getitem__(self, key: int | slice | ArrayLike) -> Element:
        row_count = len(self.offsets) - 1
        if isinstance(key, slice):
            start, stop, step = key.indices(row_count)
            if step == 1:
                return self._slice_rows(start, max(start, stop))
        elif np.ndim(key) == 0:
            row = operator.index(key)  # type: ignore[arg-type]
            if not -row_count <= row < row_count:
                raise PositionError(
                    f"Row {row} is out of range for a column of length {row_count}."
                )
            return self._get_row(row % row_count)
        return self._take_rows(np.arange(row_count)[key])  # type: ignore[index]

    def __iter__(self) -> Iterator[Element]:
        offsets = self.offsets.tolist()
        return map(self._get_span, offsets, offsets[1:])

    def _get_row(self, row: int) -> Element:
        return self._get_span(self.offsets[row], self.offsets[row + 1])

    @abstractmethod
    def _get_span(self, start: int, stop: int) -> Element:
        """Return the items `start:stop` of the flat sequence, as a row."""

    @abstractmethod
    def _slice_rows(self, start: int, stop: int) -> _OffsetColumn: ...

    @abstractmethod
    def _take_rows(self, rows: Ints) -> _OffsetColumn: ...


class BytesColumn(_OffsetColumn):
    """Byte strings in one buffer. Row i is data[offsets[i]:offsets[i + 1]], as bytes."""

    __slots__ = ("data",)
    empty_value: ClassVar[bytes | str] = b""

    def __init__(self, data: Bytes, offsets: Ints) -> None:
        self.data = data
        self.offsets = offsets

    @classmethod
    def from_list(cls, values: Sequence[bytes | str]) -> Self:
        items = [encode_utf8(value) if isinstance(value, str) else value for value in values]
        data = np.frombuffer(bytearray().join(items), np.uint8)
        return cls(data, compute_offsets([*map(len, items)]))

    def _get_span(self, start: int, stop: int) -> Element:
        return self.data[start:stop].tobytes()

    def _slice_rows(self, start: int, stop: int) -> BytesColumn:
        return type(self)(self.data, self.offsets[start : stop + 1])

    def _take_rows(self, rows: Ints) -> BytesColumn:
        return self.from_list([self[row] for row in rows.tolist()])

    def view(self, row: int) -> Bytes:
        """Return the bytes of `row` without copying them."""
        return self.data[self.offsets[row] : self.offsets[row + 1]]

    def tolist(self) -> list[Element]:
        data = self.data[self.offsets[0] : self.offsets[-1]].tobytes()
        offsets = (self.offsets - self.offsets[0]).tolist()
        return [data[start:stop] for start, stop in zip(offsets, offsets[1:], strict=False)]

    def __iter__(self) -> Iterator[Element]:
        return iter(self.tolist())

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self.tolist(), dtype or object)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, bytes | str):
            raise UsageError(
                f"A {type(self).__name__} cannot be compared with the single value {other!r:.60}. "
                "To compare each row, use np.asarray(column) == value."
            )
        return isinstance(other, BytesColumn | list) and self.tolist() == list(other)

    def __repr__(self) -> str:
        preview = ", ".join(repr(value[:24]) for value in self[:4])
        ellipsis = ", ..." if len(self) > 4 else ""
        return f"{type(self).__name__}([{preview}{ellipsis}], rows={len(self)})"


class StringColumn(BytesColumn):
    """A `BytesColumn` of UTF-8 text, whose rows are str."""

    __slots__ = ()
    empty_value = ""

    def _get_span(self, start: int, stop: int) -> str:
        return str(self.data[start:stop].data, "utf-8", "surrogateescape")

    def tolist(self) -> list[str]:
        return [str(value, "utf-8", "surrogateescape") for value in super().tolist()]


def find_invalid_utf8(column: BytesColumn) -> tuple[int, UnicodeDecodeError] | None:
    """Return the first row that is not valid UTF-8 and its error, or None."""
    # A valid column needs only one decode call, if no character spans two rows.
    with contextlib.suppress(UnicodeDecodeError):
        str(column.data[column.offsets[0] : column.offsets[-1]].data, "utf-8")
        first_bytes = column.data[column.offsets[:-1][column.lengths > 0]]
        is_continuation_byte = first_bytes & 0xC0 == 0x80
        if not is_continuation_byte.any():
            return None
    for row, value in enumerate(column):
        try:
            value.decode()
        except UnicodeDecodeError as error:
            return row, error
    return None


class Ragged(_OffsetColumn):
    """Rows of different lengths. Row i is values[offsets[i]:offsets[i + 1]].

    `present` is None, or a boolean array that is False for each record without the feature. Such a
    row is empty, and a writer omits its key.
    """

    __slots__ = ("present", "values")

    def __init__(self, values: Any, offsets: Ints, present: Array | None = None) -> None:
        self.values = values
        self.offsets = offsets
        self.present = present

    @classmethod
    def from_rows(
        cls, rows: Sequence[Element], str_column: type[BytesColumn] = BytesColumn
    ) -> Ragged:
        """Concatenate `rows`. If they contain str, the values have the type `str_column`."""
        offsets = compute_offsets([len(row) for row in rows])
        # An empty row may have no meaningful type, so it is used only if all rows are empty.
        typed_rows = [row for row in rows if len(row)] or list(rows[:1])
        first_row = typed_rows[0] if typed_rows else []
        values: Column
        if isinstance(first_row, Ragged):
            values = cls.from_rows([step for row in typed_rows for step in row], str_column)
        elif isinstance(first_row, ArrayList):
            values = ArrayList(item for row in typed_rows for item in row)
        elif isinstance(first_row, list | tuple) and (
            not first_row or isinstance(first_row[0], bytes | str)
        ):
            column_type = str_column if first_row and isinstance(first_row[0], str) else BytesColumn
            values = column_type.from_list([item for row in typed_rows for item in row])
        else:
            values = np.asarray(np.concatenate(typed_rows))
        if len(typed_rows) == len(rows) and offsets[-1]:
            return cls(values, offsets)
        return cls(values, offsets, np.array([not is_missing(row) for row in rows], bool))

    def __iter__(self) -> Iterator[Element]:
        rows = super().__iter__()
        if self.present is None or self.present.all():
            return rows
        pairs = zip(rows, self.present.tolist(), strict=True)
        return (row if is_present else _mark_missing(row) for row, is_present in pairs)

    def _get_row(self, row: int) -> Element:
        values = super()._get_row(row)
        return values if self.present is None or self.present[row] else _mark_missing(values)

    def _get_span(self, start: int, stop: int) -> Element:
        row = self.values[start:stop]
        return row.tolist() if isinstance(row, BytesColumn) else row

    def _slice_rows(self, start: int, stop: int) -> Ragged:
        offsets = self.offsets[start : stop + 1]
        present = None if self.present is None else self.present[start:stop]
        return Ragged(self.values[offsets[0] : offsets[-1]], offsets - offsets[0], present)

    def _take_rows(self, rows: Ints) -> Ragged:
        value_indices, offsets = select_spans(self.offsets, rows)
        present = None if self.present is None else self.present[rows]
        return Ragged(self.values[value_indices], offsets, present)

    def tolist(self) -> list[Element]:
        return [row if isinstance(row, list) else row.tolist() for row in self]

    @public_api
    def padded(self, length: int | None = None, value: float | bytes | str | None = None) -> Array:
        """Return one array, with each row padded at its end to `length` or to the longest row.

        `value` is the padding, which defaults to 0, b"" or "".
        """
        lengths = self.lengths
        width = _resolve_padded_length(length, int(lengths.max(initial=0)))
        values = self.values
        if isinstance(values, Ragged | ArrayList):
            values = values.padded(None, value)
        empty_value = getattr(values, "empty_value", b"")
        values = np.asarray(values)
        if value is None:
            value = empty_value if values.dtype == object else 0
        output = np.empty((len(self), width, *values.shape[1:]), values.dtype)
        output[...] = value
        output[np.arange(width) < lengths[:, None]] = values
        return output

    def __repr__(self) -> str:
        return f"Ragged(rows={len(self)}, values={len(self.values)})"


def _resolve_padded_length(length: int | None, max_row_length: int) -> int:
    if length is None:
        return max_row_length
    if length < max_row_length:
        raise UsageError(f"A row has {max_row_length} values, which exceeds length={length}.")
    return length


class ArrayList(list):  # type: ignore[type-arg]
    """Arrays whose shapes may differ, such as images at their stored sizes."""

    # The array that the items are rows of, if any. `stack_if_uniform` returns it without a copy.
    _base_array: Array | None = None

    @classmethod
    def from_array(cls, array: Array) -> ArrayList:
        """Return the rows of `array`. The list must not be modified before it is batched."""
        rows = cls(array)
        rows._base_array = array
        return rows

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (list(self),)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, np.ndarray):
            return ArrayList(map(super().__getitem__, np.arange(len(self))[key].tolist()))
        if not isinstance(key, slice):
            return super().__getitem__(key)
        rows = ArrayList(super().__getitem__(key))
        rows._base_array = None if self._base_array is None else self._base_array[key]
        return rows

    def stack_if_uniform(self) -> Array | ArrayList:
        """Return one array if all items have the same shape and dtype, and otherwise this list."""
        if self and self._base_array is not None:
            return self._base_array
        if self and all(isinstance(array, np.ndarray) for array in self):
            if len({(array.shape, array.dtype) for array in self}) == 1:
                return stack_arrays(self)
        return self

    @public_api
    def padded(self, length: int | None = None, value: float | bytes | str | None = None) -> Array:
        """Return one array, with each axis of each item padded at its end to the largest size.

        `length` overrides the size of the items' first axis.
        """
        if len(ranks := {array.ndim for array in self}) > 1:
            raise UsageError(f"Arrays must have the same ndim to be padded; got {sorted(ranks)}.")
        shape = [max(sizes) for sizes in zip(*(array.shape for array in self), strict=True)]
        if shape:
            shape[0] = _resolve_padded_length(length, shape[0])
        dtype = np.result_type(*{array.dtype for array in self} or {np.uint8})
        empty_value = {"O": b"", "S": b"", "U": ""}.get(dtype.kind, 0)
        output = np.full((len(self), *shape), empty_value if value is None else value, dtype)
        for row, array in enumerate(self):
            output[row : row + 1][:, *map(slice, array.shape)] = array
        return output


def stack_arrays(arrays: Sequence[Array], output: Array | None = None) -> Array:
    """Stack arrays of one shape and dtype. `np.stack` would reacquire the GIL after each array."""
    if arrays[0].dtype.hasobject:
        return np.stack(arrays, out=output)
    if output is None:
        output = np.empty((len(arrays), *arrays[0].shape), arrays[0].dtype)
    sources = [*map(np.ascontiguousarray, arrays)]  # kept alive while the kernel runs
    addresses = np.array([*map(get_array_address, sources)])
    copy_rows(addresses, sources[0].nbytes, output.reshape(-1).view(np.uint8))
    return output


Column: TypeAlias = Array | BytesColumn | Ragged | ArrayList
Columns: TypeAlias = dict[str, Column]
ColumnLike: TypeAlias = Column | ArrayLike | Sequence[object]  # one item for each record


class _MissingArray(MissingValue, np.ndarray):
    """The empty row of a record without the feature, in a `Ragged` of numbers."""

    def __array_wrap__(
        self, array: Array, context: object = None, return_scalar: bool = False
    ) -> Element:
        """Return the result of a ufunc as an ordinary value, unless it is also empty."""
        if not array.ndim:
            return array[()]
        return array.view(np.ndarray if len(array) else _MissingArray)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


class _MissingList(MissingValue, list):  # type: ignore[type-arg]
    """The counterpart of `_MissingArray` for byte strings."""


class _MissingArrayList(MissingValue, ArrayList):
    """The counterpart of `_MissingArray` for arrays of different shapes."""


class _MissingRagged(MissingValue, Ragged):
    """The counterpart of `_MissingArray` for nested rows."""

    __slots__ = ()


def _mark_missing(row: Element) -> Element:
    """Return the empty `row` as a `MissingValue` that otherwise behaves the same."""
    if isinstance(row, np.ndarray):
        return row.view(_MissingArray)
    if isinstance(row, Ragged):
        return _MissingRagged(row.values, row.offsets)
    return _MissingArrayList(row) if isinstance(row, ArrayList) else _MissingList(row)


def as_ragged(column: Column) -> Ragged:
    """Return a dense column as a `Ragged` with rows of equal length.

    A scalar becomes a row of one value, because inference treats lists of length 1 as scalars.
    """
    if isinstance(column, np.ndarray) and column.ndim > 1:
        values = column.reshape(len(column) * column.shape[1], *column.shape[2:])
        return Ragged(values, np.arange(len(column) + 1) * column.shape[1])
    return Ragged(column, np.arange(len(column) + 1))


def concatenate_columns(columns: Sequence[Element]) -> Column:
    """Return the rows of all `columns`. Raise `ValueError` if their types or dtypes differ."""
    first_column = columns[0]
    if any(type(column) is not type(first_column) for column in columns):
        raise ValueError("the columns differ in type")
    if isinstance(first_column, np.ndarray):
        if any(column.dtype != first_column.dtype for column in columns):
            raise ValueError("the columns differ in dtype")
        return np.concatenate(columns)
    if isinstance(first_column, ArrayList):
        return ArrayList(array for column in columns for array in column)
    offsets = compute_offsets(np.concatenate([column.lengths for column in columns]))
    if isinstance(first_column, BytesColumn):
        buffers = [column.data[column.offsets[0] : column.offsets[-1]] for column in columns]
        return type(first_column)(np.concatenate(buffers), offsets)
    presence_masks = [
        np.ones(len(column), bool) if column.present is None else column.present
        for column in columns
    ]
    values = concatenate_columns([column.values for column in columns])
    return Ragged(values, offsets, np.concatenate(presence_masks))
