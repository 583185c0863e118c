"""Values for a filter's predicate that raise when bytes are compared with str.

Python evaluates `b"en" != "en"` to True, so such a predicate would keep every record.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from recordio.errors import UsageError
from recordio.features.columns.containers import BytesColumn, StringColumn
from recordio.types import Element

# The results of these methods are strict too, since predicates often compare them.
_WRAPPED_METHODS = (
    "__getitem__ lower upper strip lstrip rstrip split rsplit partition rpartition replace "
    "removeprefix removesuffix"
).split()


def _build_comparison_error(value: object, other: object) -> UsageError:
    return UsageError(
        f"filter(): the predicate compares {value!r:.40} with {other!r:.40}, and bytes never equal "
        "str. Use a literal of the value's type, or read text with Fixed('str') or VarLen('str')."
    )


class _StrictBytes(bytes):
    """Bytes that raise `UsageError` when compared with a str."""

    __slots__ = ()
    __hash__ = bytes.__hash__

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            raise _build_comparison_error(self, other)
        return bytes.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other


class _StrictStr(str):
    """A str that raises `UsageError` when compared with bytes."""

    __slots__ = ()
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        if isinstance(other, bytes):
            raise _build_comparison_error(self, other)
        return str.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other


def _create_column_converter(column_type: type[BytesColumn]) -> Callable[[BytesColumn], Element]:
    """Return a function that converts a column of `column_type` to one with strict rows."""

    class StrictColumn(column_type):  # type: ignore[valid-type,misc]
        __slots__ = ()

        def _get_span(self, start: int, stop: int) -> Element:
            return make_strict(super()._get_span(start, stop))

        def tolist(self) -> list[Element]:
            return [*map(make_strict, super().tolist())]

    return lambda column: StrictColumn(column.data, column.offsets)


def _wrap_method(method: Callable[..., object]) -> Callable[..., object]:
    def call_method(*args: Any, **kwargs: Any) -> object:
        return make_strict(method(*args, **kwargs))

    return call_method


for _name in _WRAPPED_METHODS:
    setattr(_StrictBytes, _name, _wrap_method(getattr(bytes, _name)))
    setattr(_StrictStr, _name, _wrap_method(getattr(str, _name)))


def _convert_list(values: list[Element]) -> list[Element]:
    """Return a list of strict values. A list of numbers, which may be long, is not copied."""
    return [*map(make_strict, values)] if values and type(values[0]) in _CONVERTERS else values


_CONVERTERS: dict[type, Callable[[Any], Element]] = {
    bytes: _StrictBytes,
    str: _StrictStr,
    BytesColumn: _create_column_converter(BytesColumn),
    StringColumn: _create_column_converter(StringColumn),
    dict: lambda values: {key: make_strict(value) for key, value in values.items()},
    tuple: lambda values: tuple(map(make_strict, values)),
    list: _convert_list,
    np.bytes_: _StrictBytes,
    np.str_: _StrictStr,
}


def make_strict(value: Element) -> Element:
    """Return `value` with strict copies of its bytes and str, and a copy of each dict."""
    convert = _CONVERTERS.get(type(value))
    return value if convert is None else convert(value)
