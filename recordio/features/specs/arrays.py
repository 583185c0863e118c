"""Specs for arrays that are serialized in a bytes value."""

import math
from abc import abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np
from zlib_ng import zlib_ng

from recordio.arguments import validate_choice
from recordio.errors import DataError, UsageError
from recordio.features.columns.casting import cast_checked
from recordio.features.columns.containers import ArrayList, BytesColumn, Column, Ragged
from recordio.features.columns.errors import RowError
from recordio.features.columns.indexing import make_row_lookup
from recordio.features.columns.parser import Layout, ParsedColumn
from recordio.features.specs.base import DecodeContext, Spec, normalize_dtype, normalize_shape
from recordio.features.specs.lists import Fixed, VarLen
from recordio.format.file_signatures import detect_image_format
from recordio.format.tensor import (
    decode_tensor,
    encode_tensor,
    encode_tensor_prefix,
    to_little_endian,
)
from recordio.formatting import format_count
from recordio.kernels.records.example_parsing import PRESENT
from recordio.kernels.records.framing import MAX_RECORD_SIZE
from recordio.kernels.records.protobuf_wire import BYTES
from recordio.types import Array, Element, Ints

_DTYPE_HINTS_BY_ITEM_SIZE = {
    1: "a 1-byte type: uint8",
    2: "a 2-byte type: uint16, int16 or float16",
    4: "a 4-byte type: float32 or int32",
    8: "an 8-byte type: float64 or int64",
}


class BytesSpec(Spec):
    """One array in each bytes value. With `many`, a record has any number and a batch is Ragged."""

    many: bool

    @property
    def layout(self) -> Layout:
        return Layout(BYTES, is_optional=True) if self.many else Layout(BYTES, 1)

    def build_column(self, parsed: ParsedColumn, row_count: int, context: DecodeContext) -> Column:
        try:
            arrays = self.decode(parsed.values, parsed.row_offsets, context)
        except RowError as error:
            row = make_row_lookup(parsed.row_offsets)(error.row)
            raise RowError(row, error.message, error.kind) from None
        return Ragged(arrays, parsed.row_offsets, parsed.states == PRESENT) if self.many else arrays

    @abstractmethod
    def decode(self, values: BytesColumn, row_offsets: Ints, context: DecodeContext) -> Column:
        """Return an array for each of `values`. A `RowError` has the index of the invalid value."""

    def prepare_value(self, value: Element) -> object:
        if self.many:
            return np.array([*map(self.encode, value)], object)
        return self.encode(value)

    @abstractmethod
    def encode(self, value: Element) -> bytes:
        """Return the serialized form of one array."""


class DecodedSizeLimit:
    """Limits the decoded size of a batch by its stored size, to stop decompression bombs."""

    BASE_BYTES = 1 << 30
    MAX_RATIO = 2000  # more than deflate alone can reach

    def __init__(self, values: BytesColumn) -> None:
        self._stored_bytes = int(values.offsets[-1] - values.offsets[0])
        self._remaining_bytes = self.BASE_BYTES + self.MAX_RATIO * self._stored_bytes

    def consume_bytes(self, index: int, byte_count: int) -> None:
        """Count `byte_count` decoded bytes. Above the limit, raise `RowError` for value `index`."""
        self._remaining_bytes -= byte_count
        if self._remaining_bytes < 0:
            message = (
                f"exceeds the limit on the decoded size of a batch: {self.BASE_BYTES >> 30} GiB "
                f"plus {self.MAX_RATIO:,} times the stored size, which is {self._stored_bytes:,} "
                "bytes. Check the data, or use a smaller batch."
            )
            raise RowError(index, message, "batch_too_large")


def is_static_shape(shape: object) -> bool:
    """Return whether `shape` is a tuple of integers, without unknown sizes or keys."""
    return isinstance(shape, tuple) and all(type(size) is int for size in shape)


def _is_compatible_shape(shape: tuple[int, ...], pattern: object) -> bool:
    """Return whether `shape` matches `pattern`, in which anything but an integer is a wildcard."""
    if not isinstance(pattern, tuple):
        return True
    return len(shape) == len(pattern) and all(
        type(expected) is not int or expected == size
        for size, expected in zip(shape, pattern, strict=False)
    )


def _to_native_byte_order(array: Array) -> Array:
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def describe_size_mismatch(value: bytes, dtype: str, shape: tuple[int | None, ...]) -> str:
    """Return why `value` does not match `dtype` and `shape`, as a message without a subject."""
    item_count = math.prod(size for size in shape if size is not None)
    qualifier = "a multiple of " if None in shape else ""
    message = (
        f"has {format_count(len(value), 'byte')}, but {dtype} {shape} requires "
        f"{qualifier}{item_count * np.dtype(dtype).itemsize:,}."
    )
    if image_format := detect_image_format(value):
        return f"{message} It is a {image_format} file: use Image."
    if item_count and len(value) % item_count == 0:
        if hint := _DTYPE_HINTS_BY_ITEM_SIZE.get(len(value) // item_count):
            return f"{message} The size matches {hint}."
    return f"{message} Check the dtype and shape; `recordio inspect` shows the sizes."


@dataclass(frozen=True, repr=False)
class Raw(BytesSpec):
    """An array's raw little-endian bytes, like `tf.io.decode_raw` followed by a reshape.

    In `shape`, a str names the int64 feature that stores that dimension, as in ("height", "width",
    "channels"), and one -1 is inferred from the byte count. `shape` may also be the name of a
    feature that stores the entire shape.

    many: a record has any number of such arrays, and a batch of them is `Ragged`.
    compression: "zlib" if each array is compressed, as TFDS can store tensors.
    """

    dtype: str
    shape: Any = (None,)
    _: KW_ONLY
    many: bool = False
    compression: Literal["zlib"] | None = None

    def _validate_arguments(self) -> None:
        super()._validate_arguments()
        is_big_endian = isinstance(self.dtype, str | np.dtype) and str(self.dtype)[0] == ">"
        self._set_fields(dtype=str(self.dtype) if is_big_endian else normalize_dtype(self.dtype))
        if self.dtype == "bytes" or np.dtype(self.dtype).kind not in "iubfc":
            raise UsageError(
                f"dtype must be numeric; got {self.dtype!r}. To read the bytes, use Fixed('bytes')."
            )
        validate_choice("compression", self.compression, None, "zlib")
        if not isinstance(self.shape, str):
            shape = normalize_shape(self.shape, allow_unknown=True, allow_keys=True)
            if shape.count(None) > 1:
                raise UsageError(f"shape can have only one unknown dimension; got {self.shape}.")
            self._set_fields(shape=shape)

    @property
    def layout(self) -> Layout:
        if self.many or self.compression or not is_static_shape(self.shape):
            return super().layout
        return Layout(BYTES, 1, math.prod(self.shape) * np.dtype(self.dtype).itemsize)

    def get_dependencies(self, name: str) -> dict[str, Spec]:
        if isinstance(self.shape, str):
            return {self.shape: VarLen("int64")}
        return {key: Fixed("int64") for key in self.shape if isinstance(key, str)}

    def build_column(self, parsed: ParsedColumn, row_count: int, context: DecodeContext) -> Column:
        if len(parsed.row_offsets):
            return super().build_column(parsed, row_count, context)
        # The layout has a fixed width, so the parser has already checked the sizes.
        return _to_native_byte_order(parsed.values.view(self.dtype).reshape(row_count, *self.shape))

    def decode(self, values: BytesColumn, row_offsets: Ints, context: DecodeContext) -> Column:
        if (array := self._decode_uniform_values(values, context)) is not None:
            return array if is_static_shape(self.shape) else ArrayList(array)
        arrays = ArrayList()
        value_rows = np.repeat(np.arange(len(row_offsets) - 1), np.diff(row_offsets))
        for index, row in enumerate(value_rows.tolist()):
            data = values.view(index)
            shape = self._resolve_shape(row, context)
            if self.compression:
                try:
                    content = zlib_ng.decompressobj().decompress(data.data, MAX_RECORD_SIZE)
                except zlib_ng.error as error:
                    raise RowError(index, f"is not valid zlib data ({error}).") from None
                data = np.frombuffer(content, np.uint8)
            try:
                if any(size is not None and size < 0 for size in shape):
                    raise ValueError  # NumPy would infer a negative size.
                numpy_shape = [-1 if size is None else size for size in shape]
                array = data.copy().view(self.dtype).reshape(numpy_shape)
            except ValueError:
                message = describe_size_mismatch(data.tobytes(), self.dtype, shape)
                raise RowError(index, message) from None
            arrays.append(_to_native_byte_order(array))
        if is_static_shape(self.shape):
            return np.array(arrays, np.dtype(self.dtype).name).reshape(len(arrays), *self.shape)
        return arrays

    def _decode_uniform_values(self, values: BytesColumn, context: DecodeContext) -> Array | None:
        """Return one array if all `values` have the same shape and a valid size, or else None."""
        if self.compression or not len(values) or isinstance(self.shape, str) or None in self.shape:
            return None
        for key in self.shape:
            if isinstance(key, str):
                sizes = context.columns[key]
                if not isinstance(sizes, np.ndarray) or (sizes != sizes[0]).any():
                    return None
        shape = tuple(size or 0 for size in self._resolve_shape(0, context))
        byte_count = math.prod(shape) * np.dtype(self.dtype).itemsize
        if min(shape, default=0) <= 0 or (values.lengths != byte_count).any():
            return None
        data = values.data[values.offsets[0] : values.offsets[-1]]
        return _to_native_byte_order(data.view(self.dtype).reshape(len(values), *shape))

    def _resolve_shape(self, row: int, context: DecodeContext) -> tuple[int | None, ...]:
        """Return `shape`, with each key replaced by its value in `row`."""
        if isinstance(self.shape, str):
            return tuple(np.ravel(context.columns[self.shape][row]).tolist())
        # A dependency may reuse a `VarLen` output column, so `np.sum` reduces a row to a scalar.
        return tuple(
            int(np.sum(context.columns[dimension][row]))
            if isinstance(dimension, str)
            else dimension
            for dimension in self.shape
        )

    def encode(self, value: Element) -> bytes:
        if isinstance(value, bytes | bytearray | memoryview):
            data = bytes(value)
            if self.layout.byte_count not in (-1, len(data)):
                raise UsageError("it " + describe_size_mismatch(data, self.dtype, self.shape))
        else:
            array = cast_checked(value, np.dtype(self.dtype).name)
            if not _is_compatible_shape(array.shape, self.shape):
                raise UsageError(f"the shape must be {self.shape}; got {array.shape}.")
            is_big_endian = self.dtype[0] == ">"
            stored_array = array.astype(self.dtype) if is_big_endian else to_little_endian(array)
            data = stored_array.tobytes()
        return zlib_ng.compress(data) if self.compression else data


@dataclass(frozen=True, repr=False)
class Tensor(BytesSpec):
    """The output of `tf.io.serialize_tensor`. None accepts any `dtype`, `shape` or dimension."""

    dtype: str | None = None
    shape: Any = None
    _: KW_ONLY
    many: bool = False

    def _validate_arguments(self) -> None:
        super()._validate_arguments()
        if self.dtype is not None:
            self._set_fields(dtype=normalize_dtype(self.dtype))
        if self.dtype == "str":
            raise UsageError("dtype='str' is not supported. Pass dtype='bytes'.")
        if self.shape is not None:
            self._set_fields(shape=normalize_shape(self.shape, allow_unknown=True))

    def decode(self, values: BytesColumn, row_offsets: Ints, context: DecodeContext) -> Column:
        is_dense = self.dtype not in (None, "bytes") and is_static_shape(self.shape)
        if is_dense and (array := self._decode_uniform_values(values)) is not None:
            return array
        arrays = ArrayList()
        size_limit = DecodedSizeLimit(values)
        for index, data in enumerate(values):
            try:
                array = decode_tensor(data)
            except DataError as error:
                raise RowError(index, f"cannot be decoded. {error}", error.kind) from None
            size_limit.consume_bytes(index, array.nbytes)
            dtype = "bytes" if array.dtype == object else array.dtype.name
            if self.dtype not in (None, dtype) or not _is_compatible_shape(array.shape, self.shape):
                message = (
                    f"is a {dtype} tensor of shape {array.shape}, which does not match {self!r}."
                )
                raise RowError(index, message)
            arrays.append(array)
        return np.stack(arrays) if is_dense else arrays

    def _decode_uniform_values(self, values: BytesColumn) -> Array | None:
        """Return one array if each value is the expected prefix and its content, or else None."""
        dtype = np.dtype(self.dtype)
        prefix = np.frombuffer(encode_tensor_prefix(dtype, self.shape), np.uint8)
        byte_count = len(prefix) + math.prod(self.shape) * dtype.itemsize
        if (values.lengths != byte_count).any():
            return None
        rows = values.data[values.offsets[0] : values.offsets[-1]].reshape(len(values), byte_count)
        if (rows[:, : len(prefix)] != prefix).any():
            return None
        content = rows[:, len(prefix) :].copy().reshape(-1).view(dtype)
        return content.reshape(len(values), *self.shape)

    def encode(self, value: Element) -> bytes:
        if self.dtype is None:
            array = np.asarray(value)
        elif self.dtype == "bytes":
            array = np.array(value, object)
        else:
            array = cast_checked(value, self.dtype)
        if not _is_compatible_shape(array.shape, self.shape):
            raise UsageError(f"the shape must be {self.shape}; got {array.shape}.")
        return encode_tensor(array)
