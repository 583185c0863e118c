"""Encodes one Example or SequenceExample from Python and NumPy values, without silent data loss."""

import functools
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from recordio.errors import UsageError
from recordio.format.example_decoder import encode_utf8
from recordio.format.tensor import encode_tensor
from recordio.kernels.records.protobuf_wire import (
    BYTES,
    FLOAT,
    INT64,
    MAX_VARINT_SIZE,
    NO_KIND,
    encode_field,
    encode_field_header,
    encode_varint,
    pack_varints,
)
from recordio.types import Array, Element

_pack_float = struct.Struct("<f").pack
_SINGLE_FLOAT_HEADER = b"\x0a\x04"  # field 1, with 4 bytes
_FLOAT_CHECK_LIMIT = 2.0**23  # below this magnitude, float32 rounds by at most 0.25
# The possible values of the last (most significant) byte of a float32 below that limit.
_SMALL_FLOAT_LAST_BYTES = bytes([*range(0x4B), *range(0x80, 0xCB)])
_BYTES_LIKE_TYPES = (bytes, str, bytearray, memoryview)
_TFRECORD_PACKAGE_TYPE_NAMES = ("byte", "float", "int")


class ValueType(NamedTuple):
    """How a value was stored, with the original dtype and shape that a reader can restore."""

    kind: int  # BYTES, FLOAT, INT64 or NO_KIND
    dtype: str  # "" if the value has none
    shape: tuple[int, ...] = ()
    is_tensor: bool = False  # whether it is stored as a serialized tensor


# A tuple of a record's keys, followed by the type of each key's value.
RecordTypes: TypeAlias = tuple[tuple[str, ...], *tuple[ValueType, ...]]
# The content of a BytesList, FloatList or Int64List, and the type of the value that it encodes.
_EncodedValue: TypeAlias = tuple[bytes, ValueType]

_get_value_type = functools.lru_cache(maxsize=4096)(ValueType)
_INT_TYPE = ValueType(INT64, "int64")
_FLOAT_TYPE = ValueType(FLOAT, "float32")
_BYTES_TYPE = ValueType(BYTES, "bytes")
_NONE_TYPE = ValueType(NO_KIND, "", (0,))
EMPTY_LIST_TYPE = ValueType(BYTES, "", (0,))  # of [], whose item type is unknown
_OMITTED_KIND = -1  # the kind of a missing value, for which no map entry is written
_MISSING_TYPE = ValueType(_OMITTED_KIND, "", (0,))


class MissingValue:
    """A mixin for the empty value that a reader returns for a key that a record does not have."""

    __slots__ = ()


def is_missing(value: object) -> bool:
    """Return whether a writer must omit the key of `value`, so that a reader's default applies."""
    return isinstance(value, MissingValue) and getattr(value, "ndim", 1) > 0 and not len(value)  # type: ignore[arg-type]


def encode_example(mapping: Mapping[str, object]) -> bytes:
    """Serialize `mapping` as an Example, with its keys sorted.

    Integers are stored as int64, Python floats as float32, str as UTF-8 bytes, and None as a
    feature with no type. NumPy data that those lists can't hold exactly is stored as a serialized
    tensor. A Python float below 2**53 that float32 would change by 0.5 or more raises `UsageError`.
    """
    try:
        return encode_example_with_types(mapping)[0]
    except UsageError as error:  # like `public_api`, without an extra call for each record
        error.function_name = "encode_example"
        raise


def encode_sequence_example(
    context: Mapping[str, object], feature_lists: Mapping[str, Iterable[object]]
) -> bytes:
    """Serialize a SequenceExample. Context values and steps are encoded as in `encode_example`."""
    entries = []
    for key in get_sorted_keys(feature_lists):
        steps = feature_lists[key]
        try:
            reject_typed_pair(steps)
        except UsageError as error:
            raise build_encoding_error(key, error) from None
        if is_missing(steps):
            continue
        feature_list = b"".join(encode_field(1, _encode_feature(key, step)) for step in steps)
        entry = encode_field(1, encode_utf8(key)) + encode_field(2, feature_list)
        entries.append(encode_field(1, entry))
    return encode_example_with_types(context)[0] + encode_field(2, b"".join(entries))


def encode_example_with_types(mapping: Mapping[str, object]) -> tuple[bytes, RecordTypes]:
    """Return the serialized Example, and the types of its values."""
    keys = _sort_keys(tuple(mapping))
    parts: list[bytes] = []
    value_types: list[ValueType] = []
    key = ""
    try:
        for key in keys:
            value = mapping[key]
            content, value_type = _ENCODERS.get(type(value), _encode_other)(value)
            parts += (_encode_entry_header(key, value_type[0], len(content)), content)
            value_types.append(value_type)
    except (UsageError, OverflowError, UnicodeError) as error:
        raise build_encoding_error(key, error) from None
    header = encode_field_header(1, sum(map(len, parts)))
    return b"".join((header, *parts)), (keys, *value_types)


def encode_map_entry(key: str, value: object) -> tuple[bytes, ValueType]:
    """Return the entry for `key` in an Example's feature map, and the type of `value`."""
    content, value_type = _encode_value(key, value)
    return _encode_entry_header(key, value_type.kind, len(content)) + content, value_type


def build_encoding_error(key: str, error: Exception) -> UsageError:
    """Return an error that names `key`, for an exception from encoding its value."""
    if isinstance(error, OverflowError):
        return UsageError(
            f"Can't store {key!r}: a value is outside the range of int64 or float32. "
            "Store it as a NumPy float64, or as bytes."
        )
    return UsageError(f"Can't store {key!r}: {error}")


def get_sorted_keys(mapping: Mapping[str, object]) -> tuple[str, ...]:
    """Return the keys of `mapping` in sorted order. Raise unless all are strings."""
    return _sort_keys(tuple(mapping))


def get_native_kind(dtype: np.dtype[np.generic]) -> int:
    """Return INT64 or FLOAT if that list type holds `dtype` exactly, or else NO_KIND."""
    if dtype.kind in "iub":
        return INT64
    return FLOAT if dtype.kind == "f" and dtype.itemsize == 4 else NO_KIND


def cast_to_int64(array: Array) -> Array:
    """Return a C-contiguous int64 array. Raise OverflowError if a uint64 value does not fit."""
    if array.dtype.kind == "u" and array.dtype.itemsize == 8 and (array >= 2**63).any():
        raise OverflowError
    return array.astype(np.int64, order="C", copy=False)


def convert_list_to_array(values: Sequence[Element]) -> Array:
    """Convert nested lists, or a list of NumPy values, to one numeric array."""
    try:
        array = np.array(values)
    except ValueError:
        raise UsageError("its rows differ in length. Use encode_sequence_example().") from None
    if array.dtype.kind not in "iubfc":
        raise UsageError("a list must contain only numbers up to 64 bits, or only bytes and str.")
    items = np.array(values, object).ravel().tolist() if array.dtype == np.float64 else []
    if items and all(isinstance(item, int | np.integer) for item in items):
        raise OverflowError  # no integer dtype holds them all, so NumPy rounded them to float64
    return array


def reject_typed_pair(value: object) -> None:
    """Raise for a tuple such as `(3, "int")`, which is the syntax of the `tfrecord` package."""
    if type(value) is tuple and len(value) == 2 and type(value[1]) is str:
        if value[1] in _TFRECORD_PACKAGE_TYPE_NAMES:
            raise UsageError(
                f"(value, {value[1]!r}) is how the tfrecord package specifies a type. Pass only "
                "the value, as in {'image': data, 'label': 3}. For two values, pass a list."
            )


def check_float_rounding(values: Iterable[float]) -> None:
    """Reject a Python float that float32 changes by 0.5 or more, such as a timestamp or an id.

    A value of 2**53 or more is accepted, because float64 can't represent every such integer either.
    """
    for value in values:
        if _FLOAT_CHECK_LIMIT <= abs(value) < 2.0**53:
            (rounded,) = struct.unpack("<f", _pack_float(value))
            if abs(rounded - value) >= 0.5:
                raise UsageError(
                    f"a Python float is stored as float32, which rounds {value!r} to {rounded!r}. "
                    "Pass np.float64 values to store them exactly, or np.float32 to round them."
                )


def check_exact_floats(integers: ArrayLike) -> None:
    """Reject integers that would be rounded, such as ids, when they are stored among floats."""
    doubles = np.array(integers, np.float64).ravel()
    with np.errstate(over="ignore"):
        is_inexact = (doubles.astype(np.float32) != doubles) | (np.abs(doubles) > 2**53)
    if is_inexact.any():
        value = np.ravel(integers)[np.argmax(is_inexact)]
        raise UsageError(
            f"it mixes floats and integers, and float32 can't hold {value} exactly. "
            "Pass a NumPy array with the intended dtype."
        )


@functools.lru_cache(maxsize=256)
def _sort_keys(keys: tuple[str, ...]) -> tuple[str, ...]:
    for key in keys:
        if not isinstance(key, str):
            raise UsageError(f"Keys must be str; got {key!r}.")
    return tuple(sorted(keys))


@functools.lru_cache(maxsize=1 << 14)
def _encode_entry_header(key: str, kind: int, content_size: int) -> bytes:
    """Return the bytes of a map entry that precede the content of its list."""
    if kind == _OMITTED_KIND:
        return b""
    list_header = encode_field_header(kind, content_size) if kind else b""
    feature_header = encode_field_header(2, len(list_header) + content_size)
    entry_start = encode_field(1, encode_utf8(key)) + feature_header + list_header
    return encode_field_header(1, len(entry_start) + content_size) + entry_start


def _encode_feature(key: str, value: object) -> bytes:
    """Return `value` as a serialized Feature."""
    content, value_type = _encode_value(key, value)
    return encode_field(value_type.kind, content) if value_type.kind > NO_KIND else b""


def _encode_value(key: str, value: object) -> _EncodedValue:
    try:
        return _ENCODERS.get(type(value), _encode_other)(value)
    except (UsageError, OverflowError, UnicodeError) as error:
        raise build_encoding_error(key, error) from None


@functools.lru_cache(maxsize=1 << 14)
def _encode_int(value: int) -> _EncodedValue:
    if not -(2**63) <= value < 2**63:
        raise OverflowError
    return encode_field(1, encode_varint(value)), _INT_TYPE


def _encode_float(value: float) -> _EncodedValue:
    if abs(value) >= _FLOAT_CHECK_LIMIT:
        check_float_rounding([value])
    return _SINGLE_FLOAT_HEADER + _pack_float(value), _FLOAT_TYPE


def _encode_bytes(value: bytes) -> _EncodedValue:
    return encode_field_header(1, len(value)) + value, _BYTES_TYPE


def _encode_list(values: Sequence[Element]) -> _EncodedValue:
    if not values:
        return b"", EMPTY_LIST_TYPE
    item_types = set(map(type, values))
    shape = (len(values),)
    if item_types <= {int, bool}:
        content = _pack_int64_list(np.fromiter(values, np.int64, len(values)))
        return content, _get_value_type(INT64, "int64", shape)
    if item_types <= {int, bool, float}:
        if int in item_types:
            check_exact_floats([value for value in values if type(value) is int])
        floats = struct.pack(f"<{len(values)}f", *values)
        if floats[3::4].translate(None, _SMALL_FLOAT_LAST_BYTES):  # some value is large
            check_float_rounding(values)
        return encode_field(1, floats), _get_value_type(FLOAT, "float32", shape)
    if all(issubclass(item_type, _BYTES_LIKE_TYPES) for item_type in item_types):
        content = b"".join([encode_field(1, _convert_to_bytes(value)) for value in values])
        return content, _get_value_type(BYTES, "bytes", shape)
    return _encode_array(convert_list_to_array(values))


def _encode_tuple(values: tuple[object, ...]) -> _EncodedValue:
    reject_typed_pair(values)
    return _encode_list(values)


def _encode_array(array: Array) -> _EncodedValue:
    """Encode a scalar or 1-D array as a list if that is exact, and any other as a tensor."""
    dtype, shape = array.dtype, array.shape
    kind = get_native_kind(dtype)
    if len(shape) <= 1:
        if kind == INT64:
            return _pack_int64_list(cast_to_int64(array).ravel()), _get_native_type(dtype, shape)
        if kind == FLOAT:
            floats = array.astype("<f4", copy=False).tobytes()
            return (encode_field(1, floats) if floats else b""), _get_native_type(dtype, shape)
        if dtype.kind in "SUO":
            values = array.ravel().tolist()
            for value in values:
                if not isinstance(value, _BYTES_LIKE_TYPES):
                    type_name = type(value).__name__
                    raise UsageError(
                        f"an object array must contain only bytes and str; got {type_name}."
                    )
            return _encode_list(values)[0], _get_value_type(BYTES, "bytes", shape)
    return encode_field(1, encode_tensor(array)), _get_tensor_type(dtype, shape)


def _encode_other(value: object) -> _EncodedValue:
    """Encode a value whose exact type is not in `_ENCODERS`."""
    if is_missing(value):
        return b"", _MISSING_TYPE
    if isinstance(value, _BYTES_LIKE_TYPES):
        return _encode_bytes(_convert_to_bytes(value))
    if isinstance(value, np.ma.MaskedArray):
        raise UsageError("a masked array would lose its mask. Use filled() or compressed().")
    if hasattr(value, "__array__"):
        return _encode_array(np.asarray(value))
    for base_type in (int, float, list, tuple):
        if isinstance(value, base_type):
            return _ENCODERS[base_type](base_type(value))  # type: ignore[arg-type]
    raise UsageError(
        f"it is a {type(value).__name__}, not a number, bytes, str, list, array or None."
    )


def _convert_to_bytes(value: str | bytes | bytearray | memoryview) -> bytes:
    return encode_utf8(value) if isinstance(value, str) else bytes(value)


def _pack_int64_list(values: Array) -> bytes:
    """Return the content of an Int64List."""
    varints = np.empty(MAX_VARINT_SIZE * len(values) + 8, np.uint8)
    row_offsets = np.array((0, len(values)), np.int64)
    size = pack_varints(values, row_offsets, varints)
    return encode_field(1, varints[:size].tobytes()) if size else b""


@functools.lru_cache(maxsize=4096)
def _get_native_type(dtype: np.dtype[np.generic], shape: tuple[int, ...]) -> ValueType:
    return ValueType(get_native_kind(dtype), dtype.name, shape)


@functools.lru_cache(maxsize=4096)
def _get_tensor_type(dtype: np.dtype[np.generic], shape: tuple[int, ...]) -> ValueType:
    return ValueType(BYTES, "bytes" if dtype.kind in "SUO" else dtype.name, shape, is_tensor=True)


_ENCODERS: dict[type, Callable[..., _EncodedValue]] = {
    int: _encode_int,
    float: _encode_float,
    bytes: _encode_bytes,
    str: lambda value: _encode_bytes(encode_utf8(value)),
    list: _encode_list,
    tuple: _encode_tuple,
    np.ndarray: _encode_array,
    np.int64: lambda value: _encode_int(int(value)),
    np.float32: lambda value: (_SINGLE_FLOAT_HEADER + _pack_float(value), _FLOAT_TYPE),
    type(None): lambda value: (b"", _NONE_TYPE),
}
