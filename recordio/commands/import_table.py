"""Converts Parquet, CSV, Excel and JSON Lines tables to shards."""

from __future__ import annotations

import itertools
import os
import re
import urllib.parse
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal, Unpack

from recordio.arguments import check_output_path, import_optional, public_api, reject_option
from recordio.concurrency.task_runner import show_progress
from recordio.errors import DataError, Error, UsageError
from recordio.features.columns.arrow import is_arrow_list
from recordio.features.specs.lists import VarLen
from recordio.format.example_encoder import build_encoding_error
from recordio.formatting import escape_unprintable, format_name_list
from recordio.reports import ImportReport
from recordio.shards.writing.destination import resolve_set_path
from recordio.shards.writing.writers import ShardedWriter
from recordio.storage.paths import is_temporary_directory, join_path, redact_url, to_absolute_path
from recordio.storage.resolver import list_files, resolve_store
from recordio.tables.arrow_readers import JsonLinesReader, SheetReader, cast_text_column
from recordio.tables.nested_columns import NestedColumnFlattener, has_nested_columns
from recordio.tables.options import (
    TableOptions,
    as_list,
    check_table_options,
    check_text_columns,
    reject_unused_options,
)
from recordio.tables.sheets import get_layout_options
from recordio.tables.table_file import TableFile
from recordio.tables.type_inference import ColumnTypeInferrer
from recordio.types import Compression, PathLike, Paths, StorageOptions

if TYPE_CHECKING:
    import pyarrow as pa

_TableFormat = Literal["parquet", "json", "sheet"]  # a sheet is delimited text or a workbook

# In Hive partitioning, a directory named `key=value` adds a constant column to the files below it.
_PARTITION_PATTERN = re.compile(r"([^=]+)=(.*)")
_NULL_PARTITION_VALUE = "__HIVE_DEFAULT_PARTITION__"
_PARQUET_BATCH_BYTES = 16 << 20
_MAX_PARQUET_BATCH_ROW_COUNT = 1 << 15


@public_api
def import_table(
    source: Paths,
    out: PathLike,
    *,
    shards: int | None = None,
    max_bytes: int | None = None,
    compression: Compression | None = None,
    float32: bool = False,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
    **reading: Unpack[TableOptions],
) -> ImportReport:
    """Write each row of Parquet, CSV, .xlsx or JSON Lines as a record of `out-00000-of-0000m`.

    float64 columns are stored as serialized tensors, unless `float32` casts them to float lists.
    `reading` takes `separator`, `header_line`, `sheet`, `decimal`, `missing` and `text_column`.
    """
    check_output_path(out)
    import_optional("pyarrow", "arrow")
    check_table_options(reading, TableOptions.__annotations__)
    reader = _TableReader(source, storage_options, reading)

    def iter_batches(file: TableFile) -> Iterator[pa.RecordBatch]:
        batches = reader.iter_batches(file)
        return map(_cast_to_float32, batches) if float32 else batches

    # The spec of a nested column depends on all its values, so a file with one is read twice.
    flattener = NestedColumnFlattener()
    for file in reader.files:
        for batch in itertools.takewhile(has_nested_columns, iter_batches(file)):
            flattener.scan_batch(batch)

    writer = ShardedWriter(
        resolve_set_path(out, "data", storage_options),
        shards,
        max_bytes=max_bytes,
        compression=compression,
        features=flattener.features or None,
        overwrite=overwrite,
        storage_options=storage_options,
    )
    row_count = 0
    column_types: dict[str, str] = {}
    with writer, show_progress("Importing", None, " rows") as update_progress:
        for batch in itertools.chain.from_iterable(map(iter_batches, reader.files)):
            batch = flattener.flatten_batch(batch)
            writer.write_batch(batch)
            column_types |= {field.name: str(field.type) for field in batch.schema}
            row_count += len(batch)
            update_progress(len(batch))
        if not row_count:
            raise DataError("The table has no rows.", reader.first_path, kind="empty")

    notes = []
    if flattener.features:
        notes.append(f"Stored as feature lists: {format_name_list(sorted(flattener.features))}.")
    if json_text_columns := flattener.json_text_columns | reader.json_text_columns:
        notes.append(f"Stored as JSON text: {format_name_list(sorted(json_text_columns))}.")
    return {
        "records": row_count,
        "files": [redact_url(path) for path in writer.paths],
        "columns": column_types,
        "notes": notes,
    }


class _TableReader:
    """Reads the table files of `source` as Arrow batches, with their partition columns."""

    def __init__(
        self, source: Paths, storage_options: StorageOptions, options: TableOptions
    ) -> None:
        sources: list[PathLike] = as_list(source)
        patterns = [_expand_partitioned_directory(path, storage_options) for path in sources]
        listing = list_files(patterns, storage_options)
        self.files = [
            TableFile(store, file_info)
            for store, file_info in listing
            if not _is_marker_file(file_info.name)
        ]
        _, first_file = listing[0]
        self.first_path = redact_url(first_file.path)
        self._formats = {file.display_path: _detect_format(file) for file in self.files}

        # A `key=value` directory in every source path contains the table, and is not a partition.
        common_directories = set.intersection(
            *(set(to_absolute_path(os.fspath(path)).split("/")) for path in sources)
        )
        self._partitions = {
            path: _parse_partitions(path, common_directories) for path in self._formats
        }
        self._check_options(options)

        self._json_reader = JsonLinesReader(self._select_files("json"), options)
        self._sheet_reader = SheetReader(self._select_files("sheet"), options)
        self.json_text_columns = self._json_reader.json_text_columns
        self._partition_types: dict[str, ColumnTypeInferrer] = {}
        for path in self._partitions:
            self._infer_partition_types(path, options)
        column_names = {
            *self._partition_types,
            *self._sheet_reader.column_names,
            *self._json_reader.column_names,
        }
        check_text_columns(options, column_names)

    def _select_files(self, table_format: _TableFormat) -> list[TableFile]:
        return [file for file in self.files if self._formats[file.display_path] == table_format]

    def _infer_partition_types(self, path: str, options: TableOptions) -> None:
        for key, value in self._partitions[path].items():
            inferrer = self._partition_types.setdefault(key, ColumnTypeInferrer(key, options))
            inferrer.add_cells([value], None, lambda _: (path, "The path"))

    def _check_options(self, options: TableOptions) -> None:
        """Reject options that no file uses. Options that parse cells also parse partitions."""
        partition_values = {
            value for partitions in self._partitions.values() for value in partitions.values()
        }
        used_names = {"missing", "text_column"}
        if partition_values:
            used_names.add("decimal")
        for file in self._select_files("sheet"):
            used_names |= {"decimal", *get_layout_options(file)}
        if parquet_files := self._select_files("parquet"):
            missing_markers = as_list(options.get("missing"))
            reject_option(
                "missing",
                [marker for marker in missing_markers if marker not in partition_values],
                f"on the Parquet file {escape_unprintable(parquet_files[0].display_path)}",
            )
        file_names = format_name_list(self._formats, 3)
        reject_unused_options(options, used_names, f"the file format of {file_names}")

    def iter_batches(self, file: TableFile) -> Iterator[pa.RecordBatch]:
        pa = import_optional("pyarrow", "arrow")
        read_batches = {
            "parquet": _iter_parquet_batches,
            "sheet": self._sheet_reader.iter_batches,
            "json": self._json_reader.iter_batches,
        }[self._formats[file.display_path]]
        try:
            for batch in read_batches(file):
                for key, text in self._partitions[file.display_path].items():
                    if key not in batch.schema.names:
                        text_column = pa.array([text], pa.string())
                        value = cast_text_column(text_column, self._partition_types[key])[0]
                        batch = batch.append_column(key, pa.repeat(value, len(batch)))
                yield batch
        except Error:  # a `StorageError` is also an `OSError`
            raise
        except (pa.ArrowException, OverflowError, OSError) as error:
            message = f"This table cannot be read: {escape_unprintable(str(error))}"
            raise DataError(message, file.display_path, kind="table") from None


def _detect_format(file: TableFile) -> _TableFormat:
    if file.store.read_range(file.file_info, 0, 4) == b"PAR1":
        return "parquet"
    if file.has_extension(".jsonl", ".ndjson", ".json"):
        return "json"
    if file.has_extension(".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".xls"):
        return "sheet"
    raise UsageError(
        "The source must be a Parquet file, or have the extension .csv, .tsv, .xlsx or .jsonl; got "
        f"{escape_unprintable(file.display_path)}."
    )


def _is_marker_file(name: str) -> bool:
    """Return whether `name` is like Spark's `_SUCCESS` or `_metadata`, but not `_0.parquet`."""
    return name.startswith("_") and "." not in name


def _expand_partitioned_directory(source: PathLike, storage_options: StorageOptions) -> PathLike:
    """Return a glob for all files if `source` is a directory of partitions, or else `source`."""
    store, path = resolve_store(source, storage_options)
    file_info = store.stat(path) if store.is_local or "*" not in path else None
    if file_info is None or not file_info.is_directory:
        return source
    subdirectories = [entry.name for entry in store.list_entries(path) if entry.is_directory]
    other_names = [name for name in subdirectories if not _PARTITION_PATTERN.fullmatch(name)]
    has_partitions = len(other_names) < len(subdirectories)
    if has_partitions and all(map(is_temporary_directory, other_names)):
        escaped_path = re.sub(r"([*?[])", r"[\1]", path)
        return join_path(escaped_path, "*=*/**")
    return source


def _parse_partitions(path: str, ignored_directories: set[str]) -> dict[str, str]:
    """Return the keys and values of the `key=value` directories in `path`."""
    partitions = {}
    for name in path.split("/")[:-1]:
        if name not in ignored_directories and (match := _PARTITION_PATTERN.fullmatch(name)):
            value = match[2].replace(_NULL_PARTITION_VALUE, "")
            partitions[urllib.parse.unquote(match[1])] = urllib.parse.unquote(value)
    return partitions


def _iter_parquet_batches(file: TableFile) -> Iterator[pa.RecordBatch]:
    parquet = import_optional("pyarrow.parquet", "arrow")
    parquet_file = parquet.ParquetFile(file.open(), buffer_size=1 << 20, pre_buffer=False)
    metadata = parquet_file.metadata
    row_groups = map(metadata.row_group, range(parquet_file.num_row_groups))
    total_bytes = sum(row_group.total_byte_size for row_group in row_groups)
    batch_size = max(1, _PARQUET_BATCH_BYTES * metadata.num_rows // (total_bytes + 1))
    yield from parquet_file.iter_batches(min(_MAX_PARQUET_BATCH_ROW_COUNT, batch_size))


def _cast_to_float32(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Cast the float64 values of `batch`, at any nesting depth, to float32."""
    for column_index, (field, column) in enumerate(zip(batch.schema, batch.columns, strict=True)):
        try:
            new_type = _get_float32_type(column)
        except UsageError as error:
            raise build_encoding_error(field.name, error) from None
        if new_type != field.type:
            batch = batch.set_column(column_index, field.name, column.cast(new_type, safe=False))
    return batch


def _get_float32_type(array: pa.Array) -> pa.DataType:
    """Return the type of `array` with float32 for float64. Raise `UsageError` on overflow."""
    pa = import_optional("pyarrow", "arrow")
    if array.type == pa.float64():
        VarLen("float32").prepare_value(array.drop_null().to_numpy())  # checks the range
        return pa.float32()
    if pa.types.is_struct(array.type):
        children = zip(array.type, array.flatten(), strict=True)
        return pa.struct([field.with_type(_get_float32_type(child)) for field, child in children])
    if not is_arrow_list(array.type):
        return array.type
    item_type = _get_float32_type(array.flatten())
    if item_type == array.type.value_type:
        return array.type
    if pa.types.is_large_list(array.type):
        return pa.large_list(item_type)
    return pa.list_(item_type, getattr(array.type, "list_size", -1))
