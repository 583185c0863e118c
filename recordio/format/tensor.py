"""Encodes and decodes arrays in the format of `tf.io.serialize_tensor`."""

import functools
import math

import numpy as np
from google.protobuf.message import DecodeError

from recordio.errors import DataError, UsageError
from recordio.format.messages import Message, TensorProto
from recordio.kernels.records.framing import MAX_RECORD_SIZE
from recordio.kernels.records.protobuf_wire import encode_field_header
from recordio.types import Array

# By TensorFlow's DataType value: the dtype, and the field that has its values if `tensor_content`
# is empty.
_DTYPES = {
    1: ("float32", "float_val"),
    2: ("float64", "double_val"),
    3: ("int32", "int_val"),
    4: ("uint8", "int_val"),
    5: ("int16", "int_val"),
    6: ("int8", "int_val"),
    7: ("object", "string_val"),
    8: ("complex64", "scomplex_val"),
    9: ("int64", "int64_val"),
    10: ("bool", "bool_val"),
    14: ("bfloat16", "half_val"),
    17: ("uint16", "int_val"),
    18: ("complex128", "dcomplex_val"),
    19: ("float16", "half_val"),
    22: ("uint32", "uint32_val"),
    23: ("uint64", "uint64_val"),
}
_DATA_TYPE_BY_NAME = {name: data_type for data_type, (name, _) in _DTYPES.items()}
_CONTENT_FIELD_NUMBER = 4
_MAX_RANK = 32
# The last stored value is repeated to fill the shape, so a few bytes can expand to gigabytes.
_MAX_IMPLICIT_SIZE = 64 << 20
_MAX_EXPANSION_FACTOR = 8  # of explicit values: a one-byte varint becomes an int64


def encode_tensor(array: Array) -> bytes:
    """Serialize `array` in the format that `tf.io.parse_tensor` reads."""
    array = np.asarray(array)
    if array.dtype.kind not in "OSU":
        return encode_tensor_prefix(array.dtype, array.shape) + to_little_endian(array).tobytes()
    message = _create_empty_proto("object", array.shape)
    values = array.ravel().tolist()
    for value in values:
        if not isinstance(value, str | bytes):
            raise UsageError(
                f"An object array must contain only bytes and str; got {type(value).__name__}."
            )
    message.string_val.extend(
        value.encode() if isinstance(value, str) else value for value in values
    )
    return bytes(message.SerializeToString())


@functools.lru_cache(maxsize=1024)
def encode_tensor_prefix(dtype: np.dtype[np.generic], shape: tuple[int, ...]) -> bytes:
    """Return the bytes of a serialized numeric tensor that precede its little-endian content."""
    content_size = math.prod(shape) * dtype.itemsize
    metadata: bytes = _create_empty_proto(dtype.name, shape).SerializeToString()
    if not content_size:
        return metadata
    return metadata + encode_field_header(_CONTENT_FIELD_NUMBER, content_size)


def to_little_endian(array: Array) -> Array:
    """Return `array` as a C-contiguous, little-endian array, copying it only if necessary."""
    return array.astype(array.dtype.newbyteorder("<"), order="C", copy=False)


def decode_tensor(data: bytes) -> Array:
    """Parse the output of `tf.io.serialize_tensor` into an array. bfloat16 becomes float32."""
    message, dtype_name, field_name, shape = _parse_proto(data)
    dtype = np.dtype("uint16" if dtype_name == "bfloat16" else dtype_name)
    value_count = math.prod(shape)
    size = value_count * dtype.itemsize
    if content := message.tensor_content:
        if dtype_name == "object" or len(content) != size:
            raise DataError(
                f"A {dtype_name} tensor of shape {shape} can't have {len(content)} content bytes."
            )
        values = np.frombuffer(content, dtype).copy()
    elif size > _MAX_IMPLICIT_SIZE + _MAX_EXPANSION_FACTOR * len(data):
        raise DataError(
            f"The tensor declares the shape {shape}, but has only {len(data):,} bytes. The limit "
            f"on values that a tensor omits is {_MAX_IMPLICIT_SIZE >> 20} MiB.",
            kind="too_large",
        )
    else:
        field_values = list(getattr(message, field_name))
        values = _expand_field_values(field_values, field_name, dtype, value_count)
    if dtype_name == "bfloat16":
        values = (values.astype(np.uint32) << 16).view(np.float32)
    return values.reshape(shape)


def parse_tensor_metadata(data: bytes) -> tuple[np.dtype[np.generic], tuple[int, ...]]:
    """Return the dtype and shape that `decode_tensor` would return, without allocating values."""
    _, dtype_name, _, shape = _parse_proto(data)
    return np.dtype("float32" if dtype_name == "bfloat16" else dtype_name), shape


def _create_empty_proto(dtype_name: str, shape: tuple[int, ...]) -> Message:
    """Return a TensorProto with a dtype and a shape, but no values."""
    if dtype_name not in _DATA_TYPE_BY_NAME:
        raise UsageError(
            f"TensorFlow has no tensors of dtype {dtype_name}. Convert the array with astype()."
        )
    dimensions = [{"size": size} for size in shape]
    return TensorProto(dtype=_DATA_TYPE_BY_NAME[dtype_name], tensor_shape={"dim": dimensions})


def _parse_proto(data: bytes) -> tuple[Message, str, str, tuple[int, ...]]:
    """Return the TensorProto, the names of its dtype and value field, and its validated shape."""
    try:
        message = TensorProto.FromString(data)
        dtype_name, field_name = _DTYPES[message.dtype]
    except (DecodeError, KeyError):
        raise DataError("The value isn't a serialized tensor. For raw bytes, use Raw.") from None
    shape = tuple(dimension.size for dimension in message.tensor_shape.dim)
    item_size = 2 if dtype_name == "bfloat16" else np.dtype(dtype_name).itemsize
    # A size of 0 counts as 1, because NumPy also rejects an empty array whose other sizes are huge.
    max_size = math.prod(max(abs(size), 1) for size in shape[: _MAX_RANK + 1]) * item_size
    if min(shape, default=0) < 0 or len(shape) > _MAX_RANK or max_size > MAX_RECORD_SIZE:
        raise DataError(
            f"The tensor declares the shape {shape[: _MAX_RANK + 1]}; the limit is 2 GiB."
        )
    return message, dtype_name, field_name, shape


def _expand_field_values(
    field_values: list[float], field_name: str, dtype: np.dtype[np.generic], value_count: int
) -> Array:
    """Return `value_count` values: `field_values`, then copies of the last one, or zeros."""
    if field_name == "half_val":
        explicit_values = np.array(field_values, np.int64).astype(np.uint16).view(dtype)
    elif dtype.kind == "c":
        pairs = zip(field_values[::2], field_values[1::2], strict=False)
        explicit_values = np.array([complex(*pair) for pair in pairs])
    else:
        explicit_values = np.array(field_values, np.int64 if field_name == "int_val" else dtype)
    explicit_count = len(explicit_values)
    if explicit_count > value_count:
        raise DataError(
            f"The tensor has {explicit_count} values, but its shape holds only {value_count}."
        )
    values = np.empty(value_count, dtype)
    values[:explicit_count] = explicit_values
    zero = np.array(b"" if dtype.kind == "O" else 0, dtype)
    values[explicit_count:] = explicit_values[-1:] if explicit_count else zero
    return values
