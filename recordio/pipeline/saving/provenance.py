"""Finds the stored record that each element of a job came from."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from recordio.errors import UsageError
from recordio.features.columns.containers import VALIDITY_MASK_KEY
from recordio.format.scanner import FrameBlock
from recordio.pipeline.core.composite_jobs import MergeJob, WrappingJob
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.job import Job
from recordio.pipeline.core.results import Result
from recordio.pipeline.core.source import Source, SourceJob
from recordio.pipeline.core.validity_mask import ValidityMaskJob
from recordio.pipeline.stages.batch import BatchJob
from recordio.pipeline.stages.map import MapJob
from recordio.shards.writing.shard_writer import build_frames
from recordio.types import Element

Row: TypeAlias = Mapping[str, Element]  # the values of one record, by column name


class SourceRecord(NamedTuple):
    """A record's stored payload, and its decoded values before any `map`."""

    source: Source
    payload: bytes
    values: Row


class TracedElement(NamedTuple):
    """The rows of one element, and the records that it was computed from."""

    job_row: int  # the element's index in its job
    rows: list[Row]
    source_records: list[SourceRecord]
    is_batch: bool


class _Provenance(NamedTuple):
    batch_depth: int
    source_records: list[SourceRecord]


@dataclass
class _ProvenanceJob(WrappingJob):
    """Copies the records that `inner` reads, since a `map` may modify them in place."""

    inner: SourceJob
    # After `execute`, None for each row that was skipped or has no stored payload.
    source_records: list[SourceRecord | None] = field(default_factory=list)

    def execute(self, context: ExecutionContext) -> Result:
        job = self.inner
        result = job.execute(context)
        self.source_records = [None] * len(job)
        valid_rows = np.arange(len(job))
        if result.skipped_mask is not None:
            valid_rows = valid_rows[~result.skipped_mask]
        if not len(valid_rows):
            return result
        if block := job.source.read_stored_frames(context, replace(job, rows=job.rows[valid_rows])):
            values = copy.deepcopy(result).to_elements().items
            for row, payload in zip(valid_rows.tolist(), block.iter_payloads(), strict=True):
                self.source_records[row] = SourceRecord(job.source, payload, values[row])
        return result


def trace_elements(context: ExecutionContext, job: Job) -> Iterator[TracedElement]:
    """Execute `job`, and yield each element that was not skipped, without its padding rows."""
    job = _insert_provenance_jobs(job)
    result = job.execute(context).to_elements()
    elements = zip(result.items, _list_provenance(job), strict=True)
    for job_row, (element, (batch_depth, source_records)) in enumerate(elements):
        if result.skipped_mask is not None and result.skipped_mask[job_row]:
            continue
        rows: list[Row] = [
            row
            for row in _split_into_rows(element, batch_depth)
            if row.pop(VALIDITY_MASK_KEY, True)
        ]
        yield TracedElement(job_row, rows, source_records, is_batch=batch_depth > 0)


def read_undecoded_frames(context: ExecutionContext, job: Job) -> FrameBlock | None:
    """Return the stored frames of `job`, or None if its records must be decoded to be saved."""
    if isinstance(job, SourceJob):
        return None if job.source.skips_errors else job.source.read_stored_frames(context, job)
    if isinstance(job, MergeJob):
        return _merge_undecoded_frames(context, job)
    if isinstance(job, WrappingJob) and not isinstance(job, MapJob | ValidityMaskJob):
        return read_undecoded_frames(context, job.inner)
    return None


def _merge_undecoded_frames(context: ExecutionContext, job: MergeJob) -> FrameBlock | None:
    if any(isinstance(inner, BatchJob) for inner in job.jobs):
        return None
    payload_iterators = []
    for inner in job.jobs:
        block = read_undecoded_frames(context, inner)
        if not block or len(block) != len(inner):
            return None
        payload_iterators.append(block.iter_payloads())
    return build_frames([next(payload_iterators[index]) for index in job.job_indices.tolist()])


def _insert_provenance_jobs(job: Job) -> Job:
    """Return a copy of `job` in which a `_ProvenanceJob` wraps each source job."""
    if isinstance(job, SourceJob):
        return _ProvenanceJob(job)
    if isinstance(job, MergeJob):
        return replace(job, jobs=[_insert_provenance_jobs(inner) for inner in job.jobs])
    if isinstance(job, WrappingJob):
        return replace(job, inner=_insert_provenance_jobs(job.inner))
    return job  # It creates new elements, which correspond to no stored record.


def _list_provenance(job: Job) -> list[_Provenance]:
    """Return the provenance of each element of `job`, which must have been executed."""
    if isinstance(job, _ProvenanceJob):
        return [_Provenance(0, [record] if record else []) for record in job.source_records]
    if isinstance(job, MergeJob):
        iterators = [iter(_list_provenance(inner)) for inner in job.jobs]
        return [next(iterators[index]) for index in job.job_indices.tolist()]
    if not isinstance(job, WrappingJob):
        return [_Provenance(0, [])] * len(job)
    inputs = _list_provenance(job.inner)
    if not isinstance(job, BatchJob):
        return inputs
    return [
        _Provenance(
            inputs[start].batch_depth + 1,
            [record for member in inputs[start:stop] for record in member.source_records],
        )
        for start, stop in itertools.pairwise(job.bounds)
    ]


def _split_into_rows(element: Element, batch_depth: int) -> list[dict[str, Element]]:
    """Return a flat dict for each record in `element`, which has `batch_depth` batch axes."""
    if not isinstance(element, Mapping):
        raise UsageError(f"Each element must be a dict; got {type(element).__name__}.")
    columns = dict(_flatten_nested_keys(element, ""))
    if batch_depth == 0:
        return [columns]
    try:
        members = [
            dict(zip(columns, values, strict=True))
            for values in zip(*columns.values(), strict=True)
        ]
    except (TypeError, ValueError):
        raise UsageError(
            "Each column of a batch must have one item for each record, but the columns "
            f"{list(columns)} do not all have the same length."
        ) from None
    return [row for member in members for row in _split_into_rows(member, batch_depth - 1)]


def _flatten_nested_keys(element: Row, prefix: str) -> Iterator[tuple[str, Element]]:
    """Yield the items of `element`, joining the keys of nested dicts with "/"."""
    for key, value in element.items():
        if isinstance(value, dict):
            yield from _flatten_nested_keys(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value
