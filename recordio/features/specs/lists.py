"""Specs for features that are stored as int64, float or bytes lists."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from recordio.arguments import validate_choice
from recordio.errors import UsageError
from recordio.features.columns.casting import cast_checked
from recordio.features.columns.containers import (
    BytesColumn,
    Column,
    Ragged,
    StringColumn,
    find_invalid_utf8,
)
from recordio.features.columns.errors import RowError
from recordio.features.columns.indexing import make_row_lookup
from recordio.features.columns.parser import Layout, ParsedColumn
from recordio.features.specs.base import (
    MAX_VALUE_COUNT,
    STRING_COLUMN_TYPES,
    DecodeContext,
    Spec,
    normalize_dtype,
    normalize_shape,
    reject_reference,
)
from recordio.formatting import format_count
from recordio.kernels.records.example_parsing import PRESENT
from recordio.kernels.records.protobuf_wire import BYTES, FLOAT, INT64
from recordio.types import Array, Element

_INT_DTYPES = ("int64", "int32", "int16", "int8", "uint64", "uint32", "uint16", "uint8", "bool")
_FLOAT_DTYPES = ("float32", "float64", "float16")
_KIND_BY_DTYPE = {
    **dict.fromkeys(STRING_COLUMN_TYPES, BYTES),
    **dict.fromkeys(_FLOAT_DTYPES, FLOAT),
    **dict.fromkeys(_INT_DTYPES, INT64),
}


@dataclass(frozen=True, repr=False)
class _ListSpec(Spec):
    """A feature whose values are the items of an int64, float or bytes list."""

    dtype: str
    shape: Any = ()

    def _validate_arguments(self) -> None:
        super()._validate_arguments()
        self._set_fields(dtype=normalize_dtype(self.dtype))
        validate_choice("dtype", self.dtype, *_KIND_BY_DTYPE)
        if self.shape is not None or not isinstance(self, FeatureList):
            self._set_fields(shape=normalize_shape(self.shape))

    def _cast_values(self, values: Element, find_row: Callable[[int], int]) -> Element:
        """Return the parsed `values` as `dtype`. `find_row` maps a value's index to its row."""
        if self.dtype == "str":
            if invalid_value := find_invalid_utf8(values):
                index, error = invalid_value
                raise RowError(
                    find_row(index),
                    f"is not valid UTF-8 ({error.reason} at byte {error.start} of "
                    f"{error.object!r:.60}). Read it with the dtype 'bytes' instead of 'str'.",
                )
            return StringColumn(values.data, values.offsets)
        if self.dtype == "bytes" or values.dtype == self.dtype:
            return values
        result = values.astype(self.dtype)
        # TFDS stores large uint64 values as negative int64 values, so uint64 has no range check.
        if self.dtype in _INT_DTYPES and self.dtype != "uint64" and (result != values).any():
            index = int(np.argmax(result != values))
            message = f"has the value {values[index]}, which is out of range for {self.dtype}."
            raise RowError(find_row(index), message)
        return result

    def _reshape_values(self, values: Column, item_count: int) -> Column:
        """Return the flat `values` as `item_count` items of `shape`."""
        if not self.shape:
            return values
        if isinstance(values, BytesColumn):
            for axis in reversed(range(len(self.shape))):
                list_count = item_count * math.prod(self.shape[:axis])
                values = Ragged(values, np.arange(list_count + 1) * self.shape[axis])
            return values
        assert isinstance(values, np.ndarray)
        return values.reshape(item_count, *self.shape)

    def _flatten_value(self, value: Element) -> Array:
        """Validate the type of one record's `value`, and return it as a flat array for storing."""
        if self.dtype in STRING_COLUMN_TYPES:
            items = np.array(value, object).ravel().tolist()
            if not all(isinstance(item, bytes | str | bytearray) for item in items):
                raise UsageError(f"the values must be bytes or str; got {value!r:.60}.")
            if self.dtype == "str":
                _check_utf8(items)
            return np.array(items, object)
        if self.dtype == "float64":
            raise UsageError(
                "a float list stores float32, not float64. Use 'float32', or Raw('float64')."
            )
        flat_values = cast_checked(value, self.dtype).ravel()
        return flat_values.astype(np.float32) if self.dtype == "float16" else flat_values


def _check_utf8(values: list[Element]) -> None:
    try:
        for value in values:
            _ = value.encode() if isinstance(value, str) else value.decode()
    except UnicodeError:
        raise UsageError(
            f"the dtype 'str' requires valid UTF-8; got {value!r:.60}. Use the dtype 'bytes'."
        ) from None


@dataclass(frozen=True, repr=False)
class Fixed(_ListSpec):
    """The same number of values in every record. A batch is an array of shape (rows, *shape).

    `dtype` is "int64", "float32" or "bytes"; "str", which decodes the bytes as UTF-8; or a narrower
    integer type or "bool" that the stored int64 values must fit. "float16" and "float64" convert
    the stored float32 values. A record without the feature gets `default`, or raises `DataError` if
    there is none. `like=False` is as for `VarLen`.
    """

    default: Any = None
    like: Literal[False] | None = field(default=None, kw_only=True)

    def _validate_arguments(self) -> None:
        super()._validate_arguments()
        reject_reference(self, "VarLen or Boxes")
        if self.default is None:
            return
        try:
            if self.dtype == "float64":
                flat_values = cast_checked(self.default, "float32").ravel()
            else:
                flat_values = self.prepare_value(self.default)
        except UsageError as error:
            raise UsageError(f"default={self.default!r:.60} is invalid: {error}") from None
        values = flat_values.tolist()
        if column_type := STRING_COLUMN_TYPES.get(self.dtype):
            values = column_type.from_list(values).tolist()
        self._set_fields(default=tuple(values) if self.shape else values[0])

    @property
    def layout(self) -> Layout:
        is_optional = self.default is not None
        return Layout(_KIND_BY_DTYPE[self.dtype], math.prod(self.shape), is_optional=is_optional)

    def build_column(self, parsed: ParsedColumn, row_count: int, context: DecodeContext) -> Column:
        values = parsed.values
        if self.default is not None and (parsed.states != PRESENT).any():
            values = self._fill_defaults(values, parsed.states == PRESENT)
        if self.dtype != "int64":
            values = self._cast_values(values, lambda index: index // math.prod(self.shape))
        return self._reshape_values(values, row_count) if self.shape else values

    def _fill_defaults(self, values: Array | BytesColumn, is_present: Array) -> Array | BytesColumn:
        """Return the flat `values` with `default` inserted for each row that is not present."""
        row_size = math.prod(self.shape)
        rows = np.empty((len(is_present), row_size), getattr(values, "dtype", object))
        rows[:] = np.array(self.default, rows.dtype)
        rows[is_present] = np.asarray(values).reshape(int(is_present.sum()), row_size)
        if isinstance(values, BytesColumn):
            return BytesColumn.from_list(rows.ravel().tolist())
        return rows.ravel()

    def prepare_value(self, value: Element) -> Array:
        flat_values = self._flatten_value(value)
        shape = np.shape(np.array(value, object) if self.dtype in STRING_COLUMN_TYPES else value)
        if len(flat_values) != math.prod(self.shape) or (len(shape) > 1 and shape != self.shape):
            raise UsageError(f"the shape must be {self.shape}; got {shape}.")
        return flat_values


@dataclass(frozen=True, repr=False)
class VarLen(_ListSpec):
    """Any number of values, or of items of `shape`. A batch is `Ragged`; a missing key is empty.

    `like` names a `Boxes` feature. There must then be one item for each box, and the item is
    dropped with its box. `like=False` keeps the stored values even if an image is cropped.
    """

    like: str | Literal[False] | None = field(default=None, kw_only=True)

    def to_stored_spec(self) -> VarLen:
        return replace(self, key=None, like=None)

    @property
    def layout(self) -> Layout:
        return Layout(_KIND_BY_DTYPE[self.dtype], is_optional=True)

    def build_column(self, parsed: ParsedColumn, row_count: int, context: DecodeContext) -> Column:
        offsets = parsed.row_offsets
        values = self._cast_values(parsed.values, make_row_lookup(offsets))
        if self.shape:
            # If the items are empty, the large divisor leaves every value as a remainder.
            offsets, remainders = np.divmod(offsets, math.prod(self.shape) or MAX_VALUE_COUNT)
            if remainders.any():
                row = int(np.argmax(remainders != 0)) - 1
                value_count = parsed.row_offsets[row + 1] - parsed.row_offsets[row]
                raise RowError(row, self._describe_partial_item(value_count))
        items = self._reshape_values(values, int(offsets[-1]))
        return Ragged(items, offsets, parsed.states == PRESENT)

    def prepare_value(self, value: Element) -> Array:
        flat_values = self._flatten_value(value)
        if len(flat_values) % max(math.prod(self.shape), 1):
            raise UsageError(f"it {self._describe_partial_item(len(flat_values))}")
        return flat_values

    def _describe_partial_item(self, value_count: int) -> str:
        return (
            f"has {format_count(value_count, 'value')}, which cannot be divided into items of "
            f"shape {self.shape}."
        )


@dataclass(frozen=True, repr=False)
class FeatureList(_ListSpec):
    """A feature list of a SequenceExample. A batch is `Ragged`, with one item for each step.

    Each step has `shape` or, with shape=None, any number of values. A missing key has no steps.
    `dtype` may also be an `Image`, `Mask`, `Raw` or `Tensor`, which reads one frame in each step.
    """

    dtype: Any

    def _validate_arguments(self) -> None:
        if not isinstance(step_spec := self.dtype, Spec):
            super()._validate_arguments()
            return
        Spec._validate_arguments(self)
        if getattr(step_spec, "many", True):
            raise UsageError(
                "dtype must be a data type, or an Image, Mask, Raw or Tensor without many=True; "
                f"got {step_spec!r}."
            )
        if self.shape != ():
            raise UsageError(f"shape must be () if dtype is a spec; got {self.shape!r}.")
        if step_spec.key is not None:
            if self.key not in (None, step_spec.key):
                raise UsageError(
                    f"key={self.key!r} conflicts with {step_spec!r}. Pass only one key."
                )
            self._set_fields(key=self.key or step_spec.key, dtype=replace(step_spec, key=None))
        _ = self.frame_spec  # raises now if the spec does not support many=True

    @functools.cached_property
    def frame_spec(self) -> Spec | None:
        """The spec that reads all steps of a record, if `dtype` is a spec."""
        if not isinstance(self.dtype, Spec):
            return None
        return replace(self.dtype, many=True)  # type: ignore[call-arg]

    @functools.cached_property
    def _step_spec(self) -> Spec:
        """The spec that validates and encodes one step."""
        if isinstance(self.dtype, Spec):
            return self.dtype
        return VarLen(self.dtype) if self.shape is None else Fixed(self.dtype, self.shape)

    @property
    def is_random(self) -> bool:
        return bool(self.frame_spec and self.frame_spec.is_random)

    @property
    def reference_name(self) -> str | None:
        return self.frame_spec.reference_name if self.frame_spec else None

    @property
    def is_independent(self) -> bool:
        return bool(self.frame_spec and self.frame_spec.is_independent)

    def to_checkpoint_spec(self) -> FeatureList:
        return replace(self, dtype=self.dtype.to_checkpoint_spec()) if self.is_independent else self

    def to_stored_spec(self) -> FeatureList:
        dtype = self.dtype.to_stored_spec() if self.frame_spec else self.dtype
        return replace(self, key=None, dtype=dtype)

    def get_dependencies(self, name: str) -> dict[str, Spec]:
        return self.frame_spec.get_dependencies(name) if self.frame_spec else {}

    @property
    def layout(self) -> Layout:
        if self.frame_spec:
            return Layout(BYTES, 1, is_optional=True, is_feature_list=True)
        value_count = -1 if self.shape is None else math.prod(self.shape)
        return Layout(
            _KIND_BY_DTYPE[self.dtype], value_count, is_optional=True, is_feature_list=True
        )

    def build_column(self, parsed: ParsedColumn, row_count: int, context: DecodeContext) -> Column:
        if self.frame_spec:
            return self.frame_spec.build_column(parsed, row_count, context)
        find_step = make_row_lookup(parsed.step_offsets)
        find_row = make_row_lookup(parsed.row_offsets)
        values = self._cast_values(parsed.values, lambda index: find_row(find_step(index)))
        if self.shape is None:
            steps: Column = Ragged(values, parsed.step_offsets)
        else:
            steps = self._reshape_values(values, len(parsed.step_offsets) - 1)
        return Ragged(steps, parsed.row_offsets, parsed.states == PRESENT)

    def prepare_value(self, value: Element) -> list[object]:
        return [*map(self._step_spec.prepare_value, value)]
