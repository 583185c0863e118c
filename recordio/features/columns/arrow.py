"""Converts batches to and from Apache Arrow."""

from __future__ import annotations

import base64
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from recordio.arguments import import_optional, public_api
from recordio.errors import UsageError
from recordio.features.columns.containers import (
    ArrayList,
    BytesColumn,
    Column,
    ColumnLike,
    Ragged,
    StringColumn,
)
from recordio.format.example_encoder import build_encoding_error, convert_list_to_array
from recordio.types import Element

if TYPE_CHECKING:
    import pyarrow as pa


def _import_pyarrow() -> ModuleType:
    return import_optional("pyarrow", "arrow")


@public_api
def to_arrow(batch: Mapping[str, Column]) -> pa.RecordBatch:
    """Return a `pyarrow.RecordBatch`. Only booleans and lists of arrays are copied.

    Bytes become large_binary, str large_string, ragged columns large_list (null where the feature
    was missing), vectors fixed_size_list, and arrays with more axes fixed_shape_tensor.
    """
    if not isinstance(batch, Mapping):
        raise UsageError(f"batch must be a dict of columns; got {type(batch).__name__}.")
    arrays = {key: _to_arrow_array(column) for key, column in batch.items()}
    return _import_pyarrow().RecordBatch.from_pydict(arrays)


def _to_arrow_array(column: Column) -> pa.Array:
    pa = _import_pyarrow()
    if isinstance(column, BytesColumn):
        buffers = [None, pa.py_buffer(column.offsets), pa.py_buffer(column.data)]
        arrow_type = pa.large_string() if isinstance(column, StringColumn) else pa.large_binary()
        return pa.Array.from_buffers(arrow_type, len(column), buffers)
    if isinstance(column, Ragged):
        has_nulls = column.present is not None and not column.present.all()
        null_mask = pa.array(~np.asarray(column.present)) if has_nulls else None
        values = _to_arrow_array(column.values)
        return pa.LargeListArray.from_arrays(pa.array(column.offsets), values, mask=null_mask)
    if isinstance(column, ArrayList):
        return _to_nested_list_array(column)
    if not isinstance(column, np.ndarray) or column.ndim == 1:
        return pa.array(column)
    row_size = int(np.prod(column.shape[1:]))
    if not row_size:
        return pa.array([[]] * len(column), pa.large_list(pa.from_numpy_dtype(column.dtype)))
    rows = pa.FixedSizeListArray.from_arrays(pa.array(column.reshape(-1)), row_size)
    if column.ndim == 2:
        return rows
    tensor_type = pa.fixed_shape_tensor(rows.type.value_type, column.shape[1:])
    return pa.ExtensionArray.from_storage(tensor_type, rows)


def _to_nested_list_array(arrays: ArrayList) -> pa.Array:
    """Return an Arrow array with one level of lists for each axis of `arrays`."""
    pa = _import_pyarrow()
    if len({array.ndim for array in arrays}) != 1:
        return pa.array([array.tolist() for array in arrays])
    values = _to_arrow_array(np.concatenate([array.ravel() for array in arrays]))
    for axis in reversed(range(arrays[0].ndim)):
        lengths = [np.full(int(np.prod(array.shape[:axis])), array.shape[axis]) for array in arrays]
        values = pa.LargeListArray.from_arrays(np.cumsum(np.concatenate([[0], *lengths])), values)
    return values


def convert_arrow_to_columns(table: pa.Table) -> tuple[dict[str, ColumnLike], str]:
    """Return the columns of an Arrow table or a pandas DataFrame, and its schema for the manifest.

    A null becomes a feature with no kind. Structs are flattened to `outer/inner` keys.
    """
    if not hasattr(table, "__arrow_c_stream__") and not hasattr(table, "__arrow_c_array__"):
        raise UsageError(
            "The batch must be a dict of columns, an Arrow table or a pandas DataFrame; got a "
            f"{type(table).__name__}."
        )
    pa = _import_pyarrow()
    is_dataframe = hasattr(table, "iloc")
    try:
        table = pa.Table.from_pandas(table) if is_dataframe else pa.table(table)
    except (pa.ArrowException, ValueError) as error:
        raise UsageError(f"The batch cannot be converted to an Arrow table: {error}") from None
    arrays = {}
    for column_name, chunked_array in zip(table.column_names, table.columns, strict=True):
        for name, array in _flatten_structs(column_name, chunked_array.combine_chunks()):
            if name in arrays:
                raise UsageError(f"Two columns are named {name!r}. Rename one.")
            if is_dataframe and name.startswith("__index_level_"):
                continue
            arrays[name] = (
                array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
            )
    columns = {}
    for name, array in arrays.items():
        try:
            columns[name] = _from_arrow_array(array)
        except (UsageError, OverflowError, pa.ArrowException) as error:
            raise build_encoding_error(name, error) from None
    schema = pa.schema([(name, array.type) for name, array in arrays.items()])
    return columns, base64.b64encode(schema.serialize()).decode()


def _flatten_structs(name: str, array: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    """Yield the name and values of each leaf of `array`, depth first."""
    if not _import_pyarrow().types.is_struct(array.type):
        yield name, array
        return
    for field, child in zip(array.type, array.flatten(), strict=True):
        yield from _flatten_structs(f"{name}/{field.name}", child)


def is_arrow_list(arrow_type: pa.DataType) -> bool:
    types = _import_pyarrow().types
    return bool(
        types.is_list(arrow_type)
        or types.is_large_list(arrow_type)
        or types.is_fixed_size_list(arrow_type)
    )


def get_stored_arrow_type(arrow_type: pa.DataType) -> pa.DataType:
    """Return the type that records store: an integer for times, and a string for decimals."""
    pa = _import_pyarrow()
    if pa.types.is_temporal(arrow_type):
        return pa.int32() if arrow_type.bit_width == 32 else pa.int64()
    return pa.large_string() if pa.types.is_decimal(arrow_type) else arrow_type


def _from_arrow_array(array: pa.Array) -> Element:
    pa = _import_pyarrow()
    if array.null_count:
        rows = iter(_from_arrow_array(array.drop_null()) if array.null_count < len(array) else ())
        return [next(rows) if is_valid else None for is_valid in array.is_valid().to_pylist()]
    if isinstance(array.type, pa.BaseExtensionType):
        for method_name in ("to_numpy_ndarray", "to_numpy"):  # of Arrow's and of Ray's tensors
            if "tensor" in array.type.extension_name and hasattr(array, method_name):
                tensors = getattr(array, method_name)()
                return list(tensors) if tensors.dtype == object else tensors
        return _from_arrow_array(array.storage)
    if is_arrow_list(array.type):
        return _from_list_array(array)
    array = array.cast(get_stored_arrow_type(array.type))
    is_numeric = pa.types.is_integer(array.type) or pa.types.is_floating(array.type)
    if is_numeric or array.type == pa.bool_():
        return array.to_numpy(zero_copy_only=False)
    if pa.types.is_nested(array.type):
        raise UsageError(f"the type {array.type} is not supported. Flatten the column first.")
    array = array.cast(pa.large_binary())
    _, offset_buffer, data_buffer = array.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[array.offset : array.offset + len(array) + 1]
    return BytesColumn(np.frombuffer(data_buffer or b"", np.uint8), offsets)


def _from_list_array(array: pa.Array) -> Element:
    items = array.flatten()
    if items.null_count:
        raise UsageError("a list in a record cannot contain a null. Fill or drop the nulls first.")
    has_type = len(items) or items.type != _import_pyarrow().null()
    values = _from_arrow_array(items) if has_type else BytesColumn.from_list([])
    if hasattr(array.type, "list_size") and isinstance(values, np.ndarray):
        return values.reshape(len(array), array.type.list_size, *values.shape[1:])
    lengths = import_optional("pyarrow.compute", "arrow").list_value_length(array).to_numpy()
    ragged = Ragged(values, np.concatenate(([0], np.cumsum(lengths, dtype=np.int64))))
    if isinstance(values, np.ndarray):
        return ragged
    if isinstance(values, BytesColumn):
        return [np.array(row, object) for row in ragged]
    return [_stack_steps(list(row)) for row in ragged]


def _stack_steps(steps: list[Element]) -> Element:
    """Return one array if possible, and otherwise `steps`, which only a FeatureList can store."""
    try:
        return convert_list_to_array(steps)
    except UsageError:
        return steps
