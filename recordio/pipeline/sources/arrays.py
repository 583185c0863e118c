"""Arrays and lists in memory as a source."""

import contextlib
import functools
import hashlib
from collections.abc import Mapping

import numpy as np

from recordio.errors import Location, UsageError
from recordio.features.columns.containers import ArrayList, BytesColumn, Column, ColumnLike, Ragged
from recordio.formatting import format_count
from recordio.kernels.records.frame_reading import RECORD
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.results import Table
from recordio.pipeline.core.source import Source, SourceJob, describe_columns, hash_values
from recordio.types import Element, Ints

# Checkpoints store the fingerprint, so these two limits must not change.
_FINGERPRINT_ROW_COUNT = 4096
_MAX_HASHED_ROW_BYTES = 4096
_IDENTITY_ROW_COUNT = 16
_NON_NUMERIC_KINDS = "OSU"  # of NumPy dtypes: object, bytes and str


class ArraySource(Source):
    """One shard, with a record for each row of the columns."""

    name = "from_arrays"

    def __init__(self, arrays: Mapping[str, ColumnLike]) -> None:
        if not isinstance(arrays, Mapping) or not arrays:
            raise UsageError(
                "arrays must be a non-empty dict of arrays or lists, such as "
                f"{{'x': x, 'label': y}}; got {arrays!r:.60}."
            )
        self._columns = {key: _convert_to_column(key, values) for key, values in arrays.items()}
        lengths = {key: len(column) for key, column in self._columns.items()}
        if len(set(lengths.values())) > 1:
            raise UsageError(f"arrays must all have the same length; got {lengths}.")
        self.record_counts = np.array([next(iter(lengths.values()))], np.int64)

    def load_table(self, context: ExecutionContext, job: SourceJob) -> Table:
        rows = job.rows[:, RECORD]
        columns = {key: column[rows] for key, column in self._columns.items()}
        for column in columns.values():
            if isinstance(column, ArrayList):  # Indexing does not copy its arrays.
                column[:] = [array.copy() for array in column]
        return Table(columns, len(rows))

    def get_location(self, row: Ints) -> Location:
        return Location("the arrays", int(row[RECORD]))

    def describe_schema(self) -> tuple[str, dict[str, str]]:
        title = f"arrays, {format_count(self.record_counts[0], 'record')}"
        return title, describe_columns(self._columns)

    def get_fingerprint(self) -> str:
        return f"{self.record_counts[0]:,} rows, {self._hash_columns(_FINGERPRINT_ROW_COUNT)}"

    @functools.cached_property
    def identity(self) -> str:
        return self._hash_columns(_IDENTITY_ROW_COUNT)

    def _hash_columns(self, max_row_count: int) -> str:
        columns = self._columns.items()
        return hash_values({key: _hash_sample(column, max_row_count) for key, column in columns})


def _convert_to_column(key: str, values: Element) -> Column:
    """Return the column container that fits `values`, the argument `arrays[key]`."""
    if isinstance(values, BytesColumn | Ragged | ArrayList):
        return values
    is_scalar = isinstance(values, str | bytes) or getattr(values, "ndim", 1) == 0
    if is_scalar or not hasattr(values, "__len__"):
        raise UsageError(
            f"arrays[{key!r}] must be an array or a list with one item for each record; got "
            f"{values!r:.60}."
        )
    if hasattr(values, "__array__"):
        array = np.asarray(values)
        if array.dtype.kind not in _NON_NUMERIC_KINDS:
            return array
        values = array.tolist()
    if len(values) and all(isinstance(value, str | bytes) for value in values):
        return BytesColumn.from_list(values)
    with contextlib.suppress(ValueError):  # rows of unequal length
        array = np.array(values)
        if array.dtype.kind not in _NON_NUMERIC_KINDS:
            return array
    if not all(isinstance(value, list | tuple | np.ndarray) for value in values):
        type_names = ", ".join(sorted({type(value).__name__ for value in values}))
        raise UsageError(
            f"arrays[{key!r}] must contain only numbers, only strings or only lists; got "
            f"{type_names}."
        )
    item_shapes = {np.shape(value)[1:] for value in values if len(value)}
    return ArrayList(map(np.asarray, values)) if len(item_shapes) > 1 else Ragged.from_rows(values)


def _hash_sample(column: Column, max_row_count: int) -> bytes:
    """Return a hash of the shape of `column`, and of up to `max_row_count` evenly spaced rows."""
    digest = hashlib.sha256(repr(getattr(column, "shape", len(column))).encode())
    row_count = min(len(column), max_row_count)
    for row in np.unique(np.linspace(0, len(column) - 1, row_count).astype(np.int64)).tolist():
        digest.update(_serialize_row(column[row]))
    return digest.digest()


def _serialize_row(value: Element) -> bytes:
    if isinstance(value, list):
        return repr(value).encode()
    with contextlib.suppress(ValueError):  # nested rows of unequal length
        if (array := np.asarray(value)).dtype != object:
            return array.tobytes()[:_MAX_HASHED_ROW_BYTES]
    return repr(value.tolist()).encode()
