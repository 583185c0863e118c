"""Writes the records of shards as a Parquet file."""

from __future__ import annotations

import base64
import contextlib
import io
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from recordio.analysis.key_stats import KeyStats
from recordio.analysis.profiler import ScanOptions, profile_dataset
from recordio.arguments import check_output_path, import_optional, public_api
from recordio.concurrency.task_runner import show_progress
from recordio.concurrency.thread_pool import Prefetcher, ThreadPool
from recordio.errors import DataError
from recordio.features.columns.arrow import get_stored_arrow_type, is_arrow_list, to_arrow
from recordio.features.columns.containers import Columns
from recordio.features.images.base import BaseImageSpec
from recordio.features.schema import Features
from recordio.features.specs.arrays import Raw, Tensor
from recordio.features.specs.base import Spec
from recordio.features.specs.lists import FeatureList, Fixed, VarLen
from recordio.features.tfds_feature import TfdsFeature
from recordio.pipeline.execution.random_access import iterate_column_batches
from recordio.pipeline.sources.tfrecord import RecordSource
from recordio.reports import WriteReport
from recordio.shards.discovery.declared_features import check_class_names, load_features
from recordio.shards.discovery.shard_search import ShardSet, open_shards
from recordio.shards.writing.destination import open_file_destination, validate_extension
from recordio.storage.paths import join_path, redact_url
from recordio.types import PathLike, Paths, StorageOptions

if TYPE_CHECKING:
    import pyarrow as pa

_STAGED_FILE_NAME = "table.part"
_WRITE_BUFFER_BYTES = 1 << 20


@public_api
def export(
    source: Paths,
    out: PathLike,
    *,
    split: str | None = None,
    allow_partial: bool = False,
    overwrite: bool = False,
    threads: int | None = None,
    storage_options: StorageOptions = None,
) -> WriteReport:
    """Write the records as one Parquet file. Images stay encoded, and a missing feature is null."""
    check_output_path(out)
    import_optional("pyarrow.parquet", "arrow")
    shard_set = open_shards(source, split, allow_partial, storage_options)
    with open_file_destination(out, overwrite, storage_options, shard_set.shards) as destination:
        validate_extension(out, "A Parquet file", ".parquet", ".parq", ".pq")
        check_class_names(shard_set)
        imported_schema = _load_imported_schema(shard_set)
        features, arrow_types = imported_schema or _infer_schema(shard_set, threads)
        records = RecordSource(shard_set, features, skips_errors=False)
        batches = iterate_column_batches(records, thread_count=threads) if features else iter(())
        staged_path = join_path(destination.staging_directory, _STAGED_FILE_NAME)
        file = destination.store.create_file(staged_path)
        try:
            row_count = _write_parquet(_convert_batches(batches, arrow_types), file)
            file.finish()
        except BaseException:
            file.abort()
            raise
        destination.commit_file(_STAGED_FILE_NAME)
    return {"records": row_count, "files": [redact_url(destination.path)]}


def _write_parquet(tables: Iterator[pa.Table], raw_file: io.RawIOBase) -> int:
    """Write `tables`, which have one schema, to `raw_file`, and return the row count."""
    parquet = import_optional("pyarrow.parquet", "arrow")
    row_count = 0
    with (
        show_progress("Exporting", None, " rows") as update_progress,
        contextlib.ExitStack() as cleanup,
    ):
        pool = ThreadPool(1)  # reads the next table while this thread encodes the current one
        cleanup.callback(pool.shutdown)
        prefetcher = Prefetcher(tables, pool)
        table = prefetcher.get_next()
        if table is None:
            raise DataError("There are no records with features to export.", kind="empty")
        buffered_file = io.BufferedWriter(raw_file, _WRITE_BUFFER_BYTES)
        writer = parquet.ParquetWriter(
            buffered_file, table.schema, use_dictionary=_select_dictionary_columns(table)
        )
        try:
            while table is not None:
                writer.write_table(table)
                row_count += len(table)
                update_progress(len(table))
                table = prefetcher.get_next()
            writer.close()
            buffered_file.flush()
        except BaseException:
            # Close both now, or their finalizers would write to the aborted file.
            with contextlib.suppress(Exception):
                writer.close()
                buffered_file.close()
            raise
    return row_count


def _load_imported_schema(shard_set: ShardSet) -> tuple[Features, dict[str, pa.DataType]] | None:
    """Return the specs and the original Arrow types, if the shards were written from Arrow data."""
    pa = import_optional("pyarrow", "arrow")
    features = load_features(shard_set)
    encoded_schemas = {str(manifest.notes.get("arrow", "")) for manifest in shard_set.manifests}
    if not features or len(encoded_schemas) != 1 or not (encoded_schema := encoded_schemas.pop()):
        return None
    try:
        schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded_schema)))
    except (ValueError, TypeError, OSError):  # if it is corrupt, the types are inferred instead
        return None
    if set(schema.names) != features.keys():
        return None
    ordered_features = {key: features[key] for key in schema.names}
    return ordered_features, dict(zip(schema.names, schema.types, strict=True))


def _infer_schema(
    shard_set: ShardSet, threads: int | None
) -> tuple[Features, dict[str, pa.DataType]]:
    """Scan the records, and return the specs to read, and the Arrow types that need a cast."""
    profile = profile_dataset(shard_set, ScanOptions(), threads)
    profile.check_all_examples_valid()
    features = profile.infer_features()
    for key, spec in (load_features(shard_set) or {}).items():
        if not isinstance(spec, TfdsFeature):
            features[key] = _remove_decoding(spec)
    arrow_types = {}
    for key, stats in profile.key_stats.items():
        if key in features and (arrow_type := _infer_arrow_type(features[key], stats)) is not None:
            arrow_types[key] = arrow_type
    return features, arrow_types


def _remove_decoding(spec: Spec) -> Spec:
    """Return a spec that leaves images, video frames and variable-size arrays as bytes."""
    if isinstance(spec, FeatureList) and spec.frame_spec:
        return FeatureList("bytes")
    if isinstance(spec, BaseImageSpec) or (isinstance(spec, Raw) and spec.layout.byte_count < 0):
        return VarLen("bytes") if spec.layout.is_optional else Fixed("bytes")
    return spec


def _infer_arrow_type(spec: Spec, stats: KeyStats) -> pa.DataType | None:
    """Return the type of a scalar or flat list column, or None to keep the type of `to_arrow`."""
    pa = import_optional("pyarrow", "arrow")
    is_scalar = stats.length_range == [1, 1]
    if isinstance(spec, Fixed | VarLen) and not spec.shape:
        if spec.dtype == "bytes":
            item_type = pa.large_string() if stats.is_text else pa.large_binary()
        else:
            item_type = pa.from_numpy_dtype(np.dtype(spec.dtype))
        return item_type if is_scalar else pa.large_list(item_type)
    if isinstance(spec, Tensor) and spec.many and spec.shape == () and is_scalar:
        return pa.from_numpy_dtype(np.dtype(spec.dtype))
    return None


def _convert_batches(
    batches: Iterator[Columns], arrow_types: dict[str, pa.DataType]
) -> Iterator[pa.Table]:
    """Yield tables with one schema. The first batch has few rows, so it is joined to the second."""
    pyarrow = import_optional("pyarrow", "arrow")

    def convert_batch(batch: Columns) -> pa.Table:
        arrow_batch = to_arrow(batch)
        arrays = [
            _cast_array(arrow_batch[key], arrow_types[key])
            if key in arrow_types
            else arrow_batch[key]
            for key in batch
        ]
        return pyarrow.Table.from_arrays(arrays, list(batch))

    first_tables = [convert_batch(batch) for batch in itertools.islice(batches, 2)]
    if not first_tables:
        return
    schema = first_tables[0].schema
    yield pyarrow.concat_tables(table.cast(schema) for table in first_tables)
    del first_tables
    for batch in batches:
        yield convert_batch(batch).cast(schema)


def _count_dimensions(arrow_type: pa.DataType) -> int:
    """Return the nesting depth of a list type, or the rank of a tensor extension type."""
    if hasattr(arrow_type, "storage_type"):
        return len(getattr(arrow_type, "shape", ())) or _count_dimensions(arrow_type.storage_type)
    return 1 + _count_dimensions(arrow_type.value_type) if is_arrow_list(arrow_type) else 0


def _cast_array(array: pa.Array, target_type: pa.DataType) -> pa.Array:
    """Cast `array` to `target_type`, adding or removing one list dimension if they differ."""
    pa = import_optional("pyarrow", "arrow")
    if target_type == pa.null() or array.null_count == len(array):
        return pa.nulls(len(array), target_type)
    if _count_dimensions(array.type) > _count_dimensions(target_type):
        # An optional feature is read as a list of zero or one item, which becomes null or the item.
        is_null = array.is_null().to_numpy(zero_copy_only=False)
        array = array.values.take(pa.array(array.offsets.to_numpy()[:-1], mask=is_null))
    if _count_dimensions(array.type) < _count_dimensions(target_type):
        # Every list had exactly one item, so the column was read as scalars.
        array = pa.FixedSizeListArray.from_arrays(array, 1)
    if hasattr(array.type, "storage_type") and array.type != target_type:  # tensors to nested lists
        rows = [
            None if values is None else np.reshape(values, array.type.shape).tolist()
            for values in array.storage.to_pylist()
        ]
        return pa.array(rows, target_type)
    if is_arrow_list(target_type):
        stored_item_type = get_stored_arrow_type(target_type.value_type)
        if stored_item_type != target_type.value_type:
            array = array.cast(pa.large_list(stored_item_type))
    return array.cast(get_stored_arrow_type(target_type)).cast(target_type)


def _select_dictionary_columns(table: pa.Table) -> list[str]:
    """Return the Parquet column paths to dictionary-encode.

    Numeric columns with mostly distinct values are omitted: for those it is slow, and saves no
    space.
    """
    is_primitive = import_optional("pyarrow", "arrow").types.is_primitive
    return [
        name + ".list.element" * _count_dimensions(column.type)
        for name, column in zip(table.column_names, table.columns, strict=True)
        if not is_primitive(column.type) or len(column.unique()) < len(column) / 4
    ]
