"""The interface of a source of records, and the job that loads them.

A source has numbered shards, each with numbered records. It counts a shard's records no further
than requested, and loads any of them as a table. For sources other than TFRecord, a shard is one
file, or all of the arrays.
"""

from __future__ import annotations

import functools
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from recordio.errors import DataError, Location
from recordio.features.columns.containers import Column, Columns, Ragged
from recordio.features.columns.indexing import make_row_lookup
from recordio.features.decoder import Decoder
from recordio.features.images.deferred import has_encoded_images
from recordio.features.specs.base import DecodeContext, Spec
from recordio.format.scanner import FrameBlock
from recordio.formatting import escape_unprintable
from recordio.kernels.permutation import hash_integers
from recordio.kernels.records.frame_reading import RECORD, SHARD
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.job import Job, Lookahead, RowSelection
from recordio.pipeline.core.results import Result, Table, concatenate_results
from recordio.shards.shard import Shard
from recordio.types import Bytes, Element, Ints, IntTable

UNBOUNDED = 1 << 62  # a length or limit that is never reached
_MAX_PLACEHOLDER_ATTEMPTS = 1024
_RECORD_ID_SHARD_SHIFT = 40  # record ids are hashed into seeds, so this must not change


class RecordCache(Protocol):
    """Serves decoded records in place of their source, for cache() after random crops."""

    def plan_records(
        self,
        source: Source,
        context: ExecutionContext,
        epoch_key: int,
        shard_indices: Ints,
        record_indices: Ints,
        read_options: ReadOptions,
        /,
    ) -> Job:
        """Return a job that takes cached records from the cache, and the others from `source`."""

    def store_records(self, job: SourceJob, columns: Columns, /) -> None:
        """Store the columns that `job` has decoded, before its crops are applied."""


class ReadOptions(NamedTuple):
    """The access pattern and projection that stages pass down to the source while planning."""

    is_random_access: bool = False  # positions come in any order, so a stream is unsuitable
    is_reservation: bool = False  # the records will be read later; see `Stage.reserve_records`
    defers_images: bool = False  # images stay encoded, for a GPU or a filter
    defers_clips: bool = False  # the frames of video clips stay encoded too
    # Other keys need not be decoded. Keys may be added between two executions of a job.
    required_keys: set[str] | None = None
    uses_local_copies: bool = True  # shards may be read from their copies in the disk cache
    uses_element_cache: bool = True  # False to recompute elements, so that their records are known
    record_cache: RecordCache | None = None


class BufferReference(NamedTuple):
    """Keeps a buffer of frames alive. Its content is valid once `pending_download` is done."""

    data: Bytes
    pending_download: Future[None] | None = None


class ShiftingRange(NamedTuple):
    """A corrupt range that counts as one record, so the indices of later records may have shifted.

    `is_scanned` is True if the shard's records are counted by a scan, which finds the range before
    any later position is used.
    """

    shard: int
    record: int
    location: Location
    end_offset: int
    is_scanned: bool


class Source(ABC):
    """The origin of a pipeline's records."""

    name: str  # stored in checkpoints, as the start of the pipeline's description
    record_counts: Ints  # for each shard, or -1 until it has been counted
    features: Mapping[str, Spec] | None = None
    class_names: list[str] | None = None
    shards: Sequence[Shard] = ()  # the TFRecord files that it reads
    skips_errors = False  # on_error="skip"
    is_streamed = False  # compressed or remote, so only sequential reads are cheap
    has_external_features = False  # the specs come from another tool's metadata
    skipped_location: Location | None = None  # of a record that on_error="skip" has skipped

    @property
    def decoder(self) -> Decoder | None:
        """The decoder of the records, if they are Examples."""
        return None

    @property
    def has_inferred_features(self) -> bool:
        """Whether the specs were inferred from a sample of the records."""
        return False

    @property
    def has_random_features(self) -> bool:
        """Whether a record can be decoded differently in each epoch."""
        return any(spec.is_random for spec in (self.features or {}).values())

    def count_records(self, context: ExecutionContext, shard_index: int, limit: int) -> int:
        """Return the shard's record count, or `limit` if that is less. Reads no further."""
        return min(int(self.record_counts[shard_index]), limit)

    def count_all_records(self, context: ExecutionContext) -> None:
        """Complete `record_counts`."""
        for shard_index in np.flatnonzero(self.record_counts < 0).tolist():
            self.count_records(context, shard_index, UNBOUNDED)

    def to_file_indices(self, shard_indices: Ints, record_indices: Ints) -> Ints:
        """Return the records' indices in their files, of which the source may use only ranges."""
        return record_indices

    def plan_records(
        self,
        context: ExecutionContext,
        epoch_key: int,
        shard_indices: Ints,
        record_indices: Ints,
        read_options: ReadOptions,
    ) -> Job:
        """Return the job for these records, through the record cache if `read_options` has one."""
        if cache := read_options.record_cache:
            return cache.plan_records(
                self, context, epoch_key, shard_indices, record_indices, read_options
            )
        return self.plan_read(context, epoch_key, shard_indices, record_indices, read_options)

    def plan_read(
        self,
        context: ExecutionContext,
        epoch_key: int,
        shard_indices: Ints,
        record_indices: Ints,
        read_options: ReadOptions,
    ) -> SourceJob:
        """Return the job that reads these records from the source. Stages call `plan_records`."""
        rows = np.stack((shard_indices, record_indices), 1)
        return SourceJob(self, rows, epoch_key, read_options)

    @abstractmethod
    def load_table(self, context: ExecutionContext, job: SourceJob) -> Table:
        """Read and decode the records of `job`. This runs on a worker thread."""

    def read_stored_frames(self, context: ExecutionContext, job: SourceJob) -> FrameBlock | None:
        """Return the records of `job` as undecoded frames, or None if the source has no frames."""
        return None

    def get_stored_features(self) -> Mapping[str, Spec] | None:
        """Return specs for every key of the stored frames, without the reader's crops or sizes."""
        return None

    def get_input_bytes(self, rows: IntTable) -> int:
        """Return the number of bytes that loading these rows of a `SourceJob` will read."""
        return 0

    def get_lookahead(self, context: ExecutionContext, job: SourceJob) -> Lookahead:
        return Lookahead.UNLIMITED

    @abstractmethod
    def get_location(self, row: Ints) -> Location:
        """Return the location of one row of a `SourceJob`, for error messages."""

    def describe_schema(self) -> tuple[str, dict[str, str]]:
        """Return a title and each key's type and shape, as far as known without reading."""
        return self.name, {key: repr(spec) for key, spec in (self.features or {}).items()}

    def get_checkpoint_features(self) -> Mapping[str, Spec]:
        """Return the specs that must match when a checkpoint is loaded."""
        return {key: spec.to_checkpoint_spec() for key, spec in (self.features or {}).items()}

    @abstractmethod
    def get_fingerprint(self) -> str:
        """Return a short description that differs for other data. Checkpoints store it."""

    @functools.cached_property
    def identity(self) -> str:
        """Equal for sources that one process opens on the same data, whatever their features."""
        return self.get_fingerprint()

    def get_shifting_ranges(self) -> list[ShiftingRange]:
        """Return the corrupt ranges found so far that contained an unknown number of records."""
        return []


@dataclass
class SourceJob(Job):
    """Loads records. `rows` has the columns SHARD and RECORD, then any that the source defines."""

    source: Source
    rows: IntTable
    epoch_key: int
    read_options: ReadOptions
    buffer_references: Mapping[int, BufferReference] | None = None  # for addresses in `rows`
    extra_seeds: Ints | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def select_rows(self, rows: RowSelection) -> SourceJob:
        return SourceJob(
            self.source,
            self.rows[rows],
            self.epoch_key,
            self.read_options,
            self.buffer_references,
            None if self.extra_seeds is None else self.extra_seeds[rows],
        )

    def get_seeds(self) -> Ints:
        seeds = hash_integers(self.epoch_key, get_record_ids(self.rows))
        return seeds if self.extra_seeds is None else seeds ^ self.extra_seeds

    def reseed(self, seeds: Ints) -> None:
        self.extra_seeds = seeds if self.extra_seeds is None else self.extra_seeds ^ seeds

    def describe_origin(self) -> str:
        path, record_index, offset = self.source.get_location(self.rows[0])
        origin = escape_unprintable(path)
        if record_index is not None:
            origin = f"record {record_index} of {origin}"
        return origin if offset is None else f"{origin}, at offset {offset}"

    def get_input_bytes(self) -> int:
        return self.source.get_input_bytes(self.rows)

    def get_lookahead(self, context: ExecutionContext) -> Lookahead:
        return self.source.get_lookahead(context, self)

    def create_decode_context(self, context: ExecutionContext) -> DecodeContext:
        cache = self.read_options.record_cache
        return DecodeContext(
            self.get_seeds,
            context.run_parallel_loop,
            self.read_options.defers_images and not self.source.skips_errors,
            self.read_options.defers_clips,
            cache_columns=functools.partial(cache.store_records, self) if cache else None,
        )

    def execute(self, context: ExecutionContext) -> Result:
        if not self.source.skips_errors:
            return self._load_table(context)
        parts = self._isolate_corrupt_rows(context)
        tables = [part for part in parts if isinstance(part, Table)]
        errors = [part for part in parts if isinstance(part, DataError)]
        if errors:
            # A valid record is the placeholder for each corrupt one, so that all shapes are valid.
            valid_table = self._get_first_valid_record(context) or next(iter(tables), None)
            if valid_table is None:
                raise errors[0]
            first_row = valid_table.take(np.zeros(1, np.int64))
            placeholder = replace(first_row, skipped_mask=np.ones(1, bool))
            tables = [part if isinstance(part, Table) else placeholder for part in parts]
        return concatenate_results(tables) if len(tables) > 1 else tables[0]

    def _load_table(self, context: ExecutionContext) -> Table:
        table = self.source.load_table(context, self)
        if self.read_options.defers_images:
            for column in table.columns.values():
                self._attach_locations(column)
        return table

    def _attach_locations(self, column: Column) -> None:
        """Let a column of encoded images name the record if it fails to decode later."""
        images: Element = column.values if isinstance(column, Ragged) else column
        if has_encoded_images(images):
            find_row = make_row_lookup(column.offsets) if isinstance(column, Ragged) else int
            locate_image = functools.partial(_locate_image, self.source, self.rows, find_row)
            images[0].files.locate = locate_image

    def _isolate_corrupt_rows(self, context: ExecutionContext) -> list[Table | DataError]:
        """Return tables of valid rows and an error for each corrupt row, in order, by bisection."""
        try:
            return [self._load_table(context)]
        except DataError as error:
            if error.kind == "changed" or (error.kind == "batch_too_large" and len(self) > 1):
                raise
            if len(self) == 1:
                row = self.rows[0]
                self.source.skipped_location = self.source.get_location(row)
                record_key = self.source, self.epoch_key, int(row[SHARD]), int(row[RECORD])
                context.report_skipped_record(record_key, error)
                return [error]
        middle = len(self) // 2
        first_parts = self.select_rows(slice(0, middle))._isolate_corrupt_rows(context)
        return first_parts + self.select_rows(slice(middle, None))._isolate_corrupt_rows(context)

    def _get_first_valid_record(self, context: ExecutionContext) -> Table | None:
        """Return the source's first valid record, which is the same on every rank and thread."""
        records: dict[Source, Table | None] = context.thread_locals.setdefault("placeholders", {})
        if self.source not in records:
            records[self.source] = _find_first_valid_record(self.source, context.create_child())
        return records[self.source]


def _find_first_valid_record(source: Source, context: ExecutionContext) -> Table | None:
    remaining_attempts = _MAX_PLACEHOLDER_ATTEMPTS
    for shard_index in range(len(source.record_counts)):
        index = 0
        while remaining_attempts and source.count_records(context, shard_index, index + 1) > index:
            shard_indices, record_indices = np.array([shard_index]), np.array([index])
            try:
                job = source.plan_read(context, 0, shard_indices, record_indices, ReadOptions())
                return job._load_table(context)
            except DataError:
                index += 1
                remaining_attempts -= 1
    return None


def _locate_image(
    source: Source, rows: IntTable, find_row: Callable[[int], int], image_index: int
) -> Location:
    return source.get_location(rows[find_row(image_index)])


def get_record_ids(rows: IntTable) -> Ints:
    """Return one integer that identifies the shard and record of each row of a `SourceJob`."""
    return (rows[:, SHARD] << _RECORD_ID_SHARD_SHIFT) ^ rows[:, RECORD]


def hash_values(*values: object) -> str:
    """Return a short hash of the reprs of `values`. Checkpoints store it, in fingerprints."""
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]


def describe_columns(columns: Mapping[str, Column]) -> dict[str, str]:
    """Return the dtype and row shape of each array, and the class name of each other column."""
    return {
        str(key): (
            f"{column.dtype} {column.shape[1:]}"
            if isinstance(column, np.ndarray)
            else type(column).__name__
        )
        for key, column in columns.items()
    }
