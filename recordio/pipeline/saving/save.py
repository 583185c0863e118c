"""Runs one epoch of a pipeline on all cores, and writes its elements as one shard set."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from recordio.errors import DataError, UsageError
from recordio.features.columns import encoder
from recordio.features.columns.containers import BytesColumn
from recordio.features.columns.indexing import group_indices_by_value
from recordio.features.schema import Features, infer_spec_from_value_type
from recordio.format.example_encoder import get_sorted_keys
from recordio.format.scanner import FrameBlock
from recordio.pipeline.core.composite_jobs import WrappingJob
from recordio.pipeline.core.execution_context import ExecutionContext, ExecutionOptions
from recordio.pipeline.core.job import Job, RowSelection
from recordio.pipeline.core.results import Elements, Result
from recordio.pipeline.core.source import ReadOptions, Source, SourceJob
from recordio.pipeline.core.stage import MultiInputStage, SourceStage, Stage
from recordio.pipeline.core.traversal import iterate_stages
from recordio.pipeline.data_dependent.base import ExpandingStage
from recordio.pipeline.execution.executor import Executor
from recordio.pipeline.saving.label_changes import (
    LabelChanges,
    find_label_keys,
    instrument_user_functions,
)
from recordio.pipeline.saving.manifest_builder import ManifestBuilder
from recordio.pipeline.saving.provenance import read_undecoded_frames, trace_elements
from recordio.pipeline.saving.record_rewriter import RecordRewriter, RecordSchema
from recordio.pipeline.stages.batch import remove_final_batches
from recordio.pipeline.stages.map import list_map_stages
from recordio.reports import WriteReport
from recordio.shards.writing.destination import (
    OutputDestination,
    resolve_compression,
    resolve_set_path,
)
from recordio.shards.writing.shard_set_writer import ShardLimits, ShardSetWriter
from recordio.shards.writing.shard_writer import build_frames
from recordio.storage.paths import redact_url
from recordio.types import Ints, PathLike, StorageOptions

_MAX_SCHEMAS_PER_BLOCK = 4096


class _OutputBlock(NamedTuple):
    """The records of one task. If they were copied without decoding, the defaults apply."""

    frames: FrameBlock
    positions: Ints  # of the element that each record came from
    record_schemas: Collection[RecordSchema] = ()  # if they were encoded column by column
    rewriter: RecordRewriter | None = None  # if they were encoded record by record


@dataclass
class _SaveJob(WrappingJob):
    """Encodes all elements of `inner` as one `_OutputBlock`."""

    positions: Ints
    stored_features: Mapping[Source, Features]
    label_keys: Mapping[Source, list[str]]

    def select_rows(self, rows: RowSelection) -> Job:
        return replace(self, inner=self.inner.select_rows(rows), positions=self.positions[rows])

    def execute(self, context: ExecutionContext) -> Result:
        block = (
            self._copy_frames(context)
            or self._encode_columns(context)
            or self._rewrite_records(context)
        )
        return Elements([block] if block else [])

    def _copy_frames(self, context: ExecutionContext) -> _OutputBlock | None:
        """Return the stored frames, or None if the records must be decoded."""
        frames = read_undecoded_frames(context, self.inner)
        if frames is None:
            return None
        # An element that is a batch has several records.
        element_indices = np.arange(len(frames)) * len(self.inner) // len(frames)
        return _OutputBlock(frames, self.positions[element_indices])

    def _encode_columns(self, context: ExecutionContext) -> _OutputBlock | None:
        """Encode arrays that come directly from a source. Return None for any other elements."""
        job = self.inner
        if self.stored_features or not isinstance(job, SourceJob) or job.source.skips_errors:
            return None
        table = job.source.load_table(context, job)
        columns = {key: table.columns[key] for key in get_sorted_keys(table.columns)}
        if not all(isinstance(column, np.ndarray | BytesColumn) for column in columns.values()):
            return None
        encoded_columns = {
            key: encoder.encode_column(key, column, np.empty(0, object))
            for key, column in columns.items()
        }
        type_combinations = itertools.product(
            *(column.value_types for column in encoded_columns.values())
        )
        record_schemas = [
            tuple(zip(encoded_columns, map(infer_spec_from_value_type, value_types), strict=True))
            for value_types in itertools.islice(type_combinations, _MAX_SCHEMAS_PER_BLOCK)
        ]
        frames = encoder.assemble_block(encoded_columns, np.arange(len(table)))
        return _OutputBlock(frames, self.positions, record_schemas)

    def _rewrite_records(self, context: ExecutionContext) -> _OutputBlock | None:
        """Encode the elements record by record. Return None if they contain no record."""
        rewriter = RecordRewriter(self.stored_features, self.label_keys)
        payloads: list[bytes] = []
        element_indices: list[int] = []
        for element in trace_elements(context, self.inner):
            element_payloads = rewriter.build_payloads(element)
            payloads += element_payloads
            element_indices += [element.job_row] * len(element_payloads)
        if not payloads:
            return None
        positions = self.positions[element_indices]
        return _OutputBlock(build_frames(payloads), positions, rewriter=rewriter)


@dataclass(frozen=True, eq=False)
class _SaveStage(Stage):
    parent: Stage
    stored_features: Mapping[Source, Features]
    label_keys: Mapping[Source, list[str]]

    def plan(
        self, context: ExecutionContext, epoch_key: int, positions: Ints, read_options: ReadOptions
    ) -> Job:
        job = self.parent.plan(context, epoch_key, positions, read_options)
        return _SaveJob(job, positions, self.stored_features, self.label_keys)

    def describe(self) -> str:
        return "save()"


def save(
    root: Stage,
    epoch: int,
    execution_options: ExecutionOptions,
    limit_arguments: tuple[int | None, int | None, int | None],
    class_names: Sequence[str] | None,
    path: PathLike,
    compression: str | None,
    overwrite: bool,
    storage_options: StorageOptions,
) -> WriteReport:
    """Write epoch `epoch` of the pipeline `root` to `path`, as `Dataset.save` describes.

    `limit_arguments` are the arguments of `ShardLimits.from_arguments`.
    """
    limits = ShardLimits.from_arguments(*limit_arguments)
    _check_is_complete_epoch(root)
    path = resolve_set_path(path, "data", storage_options)
    compression = resolve_compression(path, compression)
    sources = root.properties.sources
    input_shards = [shard for source in sources for shard in source.shards]
    root = remove_final_batches(root)

    mapped_sources = _find_mapped_sources(root) if class_names is None else ()
    label_keys = {source: find_label_keys(source.features or {}) for source in mapped_sources}
    all_label_keys = set(itertools.chain.from_iterable(label_keys.values()))
    label_changes = LabelChanges()
    if all_label_keys and any(isinstance(stage, ExpandingStage) for stage in iterate_stages(root)):
        root = instrument_user_functions(root, all_label_keys, label_changes)
        # A worker process would update its own copy of `label_changes`.
        execution_options = execution_options._replace(processes=0)

    with contextlib.ExitStack() as cleanup:
        destination = cleanup.enter_context(
            OutputDestination(
                path,
                is_numbered=True,
                overwrite=overwrite,
                storage_options=storage_options,
                sources=input_shards,
            )
        )
        writer = ShardSetWriter(destination, limits, compression)
        cleanup.callback(writer.abort)
        context = execution_options.create_context()
        cleanup.callback(context.close)
        stored_features = {
            source: features
            for source in sources
            if (features := source.get_stored_features()) is not None
        }
        manifest_builder = ManifestBuilder(stored_features)
        element_count = root.get_length(context, epoch)
        stage = _SaveStage(root, stored_features, label_keys)
        read_options = ReadOptions(uses_element_cache=False)
        executor = Executor(stage, context, read_options, epoch, position=0, prefetch=None)
        cleanup.callback(executor.close)

        record_count = 0
        for block in _iter_blocks(executor):
            if block.rewriter:
                manifest_builder.add_rewritten_records(block.rewriter)
                label_changes.update(block.rewriter.label_changes)
            elif block.record_schemas:
                manifest_builder.add_encoded_records(block.record_schemas)
            else:
                manifest_builder.add_copied_records()
            _write_block(writer, block, limits.shard_count, element_count)
            record_count += len(block.frames)
        if record_count == 0:
            raise DataError("The dataset is empty, so nothing was saved.", kind="empty")

        if class_names is not None:
            output_class_names: list[str] | None = [str(name) for name in class_names]
        elif output_class_names := root.get_class_names():
            label_changes.check_class_names(output_class_names)
        paths = writer.close(manifest_builder.build_manifest(output_class_names))
    return {"records": record_count, "files": list(map(redact_url, paths))}


def _check_is_complete_epoch(root: Stage) -> None:
    if root.properties.cardinality.is_infinite:
        raise UsageError(
            "The dataset is infinite. Call save() before repeat(), or use repeat(count)."
        )
    if root.properties.distribution.is_distributed:
        raise UsageError(
            "The dataset has only one rank's part of the epoch. Call save() before distribute()."
        )


def _find_mapped_sources(stage: Stage, is_mapped: bool = False) -> set[Source]:
    """Return the sources with class names whose labels a `map` may have changed.

    `is_mapped` is True if a `map` is downstream of `stage`.
    """
    if isinstance(stage, SourceStage):
        return {stage.source} if is_mapped and stage.get_class_names() else set()
    if not isinstance(stage, MultiInputStage):
        return _find_mapped_sources(stage.parent, is_mapped or stage in list_map_stages(stage))
    if stage.explicit_class_names is not None and not is_mapped:
        return set()
    return set().union(*(_find_mapped_sources(parent, is_mapped) for parent in stage.inputs))


def _iter_blocks(executor: Executor) -> Iterator[_OutputBlock]:
    while result := executor.take_result():
        if result.error:
            raise result.error
        yield from result.items


def _write_block(
    writer: ShardSetWriter, block: _OutputBlock, shard_count: int | None, element_count: int
) -> None:
    """Write `block`. With a `shard_count`, each shard gets a contiguous range of positions."""
    if shard_count is None:
        writer.add_block(block.frames)
        return
    shard_indices = block.positions * shard_count // element_count
    for shard_index, rows in group_indices_by_value(shard_indices):
        writer.add_block(block.frames.slice_frames(int(rows[0]), int(rows[-1]) + 1), shard_index)
