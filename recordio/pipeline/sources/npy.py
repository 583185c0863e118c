"""Memory-mapped .npy files as a source."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from recordio.errors import DataError, Location, UsageError
from recordio.features.columns.indexing import group_indices_by_value
from recordio.formatting import escape_unprintable, format_count, format_name_list
from recordio.kernels.records.frame_reading import RECORD, SHARD
from recordio.pipeline.core.execution_context import ExecutionContext, ProcessLocalList
from recordio.pipeline.core.results import Table
from recordio.pipeline.core.source import Source, SourceJob, describe_columns, hash_values
from recordio.storage.paths import redact_url
from recordio.storage.resolver import StoredFile
from recordio.storage.store import FileInfo, Store, build_file_changed_error, translate_os_errors
from recordio.types import Array, Ints

NpyColumn: TypeAlias = int | slice | Sequence[int]  # an index into each row
_MAX_MAPPED_FILES = 16
_MAX_HASHED_ROW_BYTES = 4096  # part of the stored fingerprint


class NpySource(Source):
    """The rows of .npy files.

    Each key of `files` has a list of files, and shard `i` consists of the `i`-th file of each key.
    With a single key, `columns` can split each row into several named columns.
    """

    name = "from_npy"

    def __init__(
        self, files: Mapping[str, list[StoredFile]], columns: Mapping[str, NpyColumn] | None
    ) -> None:
        self._files = {key: list(map(_resolve_local_file, files[key])) for key in files}
        if columns and len(files) > 1:
            raise UsageError(
                f"columns= requires a single set of files; got files for the keys {list(files)}. "
                "Split the rows with map()."
            )
        self._columns = columns
        self._mapping_cache: ProcessLocalList[Callable[[FileInfo], Array]] = ProcessLocalList()
        row_counts = {key: self._count_rows(key_files) for key, key_files in self._files.items()}
        if len(set(map(tuple, row_counts.values()))) > 1:
            details = format_name_list(f"{key!r} has {row_counts[key][:8]}" for key in row_counts)
            raise UsageError(f"The files of all keys must have the same row counts: {details}.")
        self.record_counts = np.array(next(iter(row_counts.values())), np.int64)

    def _count_rows(self, files: list[FileInfo]) -> list[int]:
        """Return the row count of each of `files`, whose rows must have one dtype and shape."""
        row_counts = []
        row_types = []
        for file in files:
            array = self._get_array(file)
            row_counts.append(len(array))
            row_types.append(f"{array.dtype} {array.shape[1:]}")
            if row_types[-1] != row_types[0]:
                first_path = escape_unprintable(files[0].path)
                message = f"The rows are {row_types[-1]}, but {first_path} has {row_types[0]}."
                raise DataError(message, file.path)
        return row_counts

    def _get_array(self, file: FileInfo) -> Array:
        # The mappings are released with the dataset, since Windows cannot modify a mapped file.
        if not self._mapping_cache:
            self._mapping_cache.append(functools.lru_cache(_MAX_MAPPED_FILES)(_map_file))
        return self._mapping_cache[0](file)

    def load_table(self, context: ExecutionContext, job: SourceJob) -> Table:
        columns: dict[str, Array] = {}
        for shard_index, rows in group_indices_by_value(job.rows[:, SHARD]):
            for key, files in self._files.items():
                file = files[shard_index]
                current_file = Store().stat(file.path)
                # Reading the mapping of a truncated file would raise SIGBUS.
                if not current_file or current_file.size != file.size:
                    raise build_file_changed_error(file.path)
                array = self._get_array(file)
                if key not in columns:
                    shape = (len(job), *array.shape[1:])
                    columns[key] = np.empty(shape, array.dtype.newbyteorder("="))
                columns[key][rows] = array[job.rows[rows, RECORD]]
        return Table({**self._split_columns(columns)}, len(job))

    def _split_columns(self, arrays: dict[str, Array]) -> dict[str, Array]:
        """Split a single array by `columns=`, or into the fields of its structured dtype."""
        if len(arrays) != 1:
            return arrays
        (array,) = arrays.values()
        if self._columns:
            try:
                return {key: array[:, index].copy() for key, index in self._columns.items()}
            except IndexError as error:
                raise UsageError(
                    f"from_npy(): columns={self._columns!r} cannot index rows of shape "
                    f"{array.shape[1:]}: {error}."
                ) from None
        if array.dtype.names:
            return {key: array[key].copy() for key in array.dtype.names}
        return arrays

    def get_location(self, row: Ints) -> Location:
        files = next(iter(self._files.values()))
        return Location(files[row[SHARD]].path, int(row[RECORD]))

    def describe_schema(self) -> tuple[str, dict[str, str]]:
        paths = [file.path for files in self._files.values() for file in files]
        record_count = int(self.record_counts.sum())
        title = f"{format_name_list(paths, 1)}, {format_count(record_count, 'record')}"
        empty_arrays = {key: self._get_array(files[0])[:0] for key, files in self._files.items()}
        return title, describe_columns(self._split_columns(empty_arrays))

    def get_fingerprint(self) -> str:
        arrays = [self._get_array(file) for files in self._files.values() for file in files]
        samples = [
            (
                array.shape,
                array[:1].tobytes()[:_MAX_HASHED_ROW_BYTES],
                array[-1:].tobytes()[:_MAX_HASHED_ROW_BYTES],
            )
            for array in arrays
        ]
        digest = hash_values(samples, self._columns)
        return f"{len(self.record_counts)} files, {self.record_counts.sum():,} rows, {digest}"


def _resolve_local_file(file: StoredFile) -> FileInfo:
    store, file_info = file
    if not store.is_local:
        raise UsageError(
            f"Memory-mapped files must be local; got {redact_url(file_info.path)}. "
            "Download them first."
        )
    return file_info._replace(path=store.get_absolute_path(file_info.path))


def _map_file(file: FileInfo) -> Array:
    with translate_os_errors("read", file.path):
        try:
            array = np.load(file.path, mmap_mode="r", allow_pickle=False)
        except (ValueError, EOFError) as error:
            message = f"This is not a complete .npy file with a numeric dtype ({error})."
            raise DataError(message, file.path) from None
    if not isinstance(array, np.ndarray) or array.ndim == 0:
        message = (
            "The file must contain one array with at least one axis. Write it with numpy.save."
        )
        raise DataError(message, file.path)
    return np.asarray(array)
