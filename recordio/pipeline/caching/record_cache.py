"""Caches records with their images decoded but not cropped, so that each epoch has new crops."""

from __future__ import annotations

import os
import threading
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from recordio.features.columns.containers import Columns
from recordio.features.specs.base import DecodeContext
from recordio.kernels.permutation import hash_integers
from recordio.kernels.records.frame_reading import RECORD, SHARD
from recordio.pipeline.caching.element_store import EMPTY_SLOT, ElementStore
from recordio.pipeline.core.composite_jobs import LimitedLookaheadJob, plan_by_group
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.job import Job, Lookahead, RowSelection
from recordio.pipeline.core.results import Table
from recordio.pipeline.core.source import UNBOUNDED, ReadOptions, Source, SourceJob, get_record_ids
from recordio.types import Ints


class _RecordStore:
    """The cached records of one source. Each record gets the next free slot when it is stored."""

    def __init__(self, source: Source, max_record_count: int, directory: str | None) -> None:
        assert source.decoder
        is_count_exact = max_record_count < UNBOUNDED
        if (source.record_counts >= 0).all():
            max_record_count = min(max_record_count, int(source.record_counts.sum()))
        image_keys = source.decoder.joint_transform.image_column_names
        self.elements = ElementStore(max_record_count, directory, image_keys, is_count_exact)
        self._slots_by_record_id: dict[int, int] = {}
        self._lock = threading.Lock()

    def find_slots(self, record_ids: Ints) -> Ints:
        """Return the slot of each record, or -1 if it has none."""
        get_slot = self._slots_by_record_id.get
        return np.array([get_slot(record_id, -1) for record_id in record_ids.tolist()], np.int64)

    def store_records(self, record_ids: Ints, columns: Columns) -> None:
        with self._lock:
            for record_id in record_ids.tolist():
                self._slots_by_record_id.setdefault(record_id, len(self._slots_by_record_id))
        self.elements.store_elements(self.find_slots(record_ids), Table(columns, len(record_ids)))


class RecordStores:
    """The cached records of one process, with a store for each source of a pipeline.

    `element_count` is the pipeline's length, or UNBOUNDED if that can vary by epoch.
    """

    def __init__(self, element_count: int, records_per_element: int, directory: str | None) -> None:
        self.pid = os.getpid()
        self.element_count = element_count
        self._max_record_count = element_count * records_per_element
        self._directory = directory
        self._stores: dict[Source, _RecordStore] = {}

    def get_store(self, source: Source) -> _RecordStore:
        if source not in self._stores:
            store = _RecordStore(source, self._max_record_count, self._directory)
            self._stores.setdefault(source, store)  # another thread may have been first
        return self._stores[source]


class DecodedRecordCache(NamedTuple):
    """The `RecordCache` for one epoch of a pipeline.

    If the pipeline is planned with the epoch key 0, its crops are seeded by `crop_epoch_key`
    instead. A `crop_epoch_key` of 0 leaves all seeds unchanged.
    """

    stores: RecordStores
    crop_epoch_key: int

    def plan_records(
        self,
        source: Source,
        context: ExecutionContext,
        epoch_key: int,
        shard_indices: Ints,
        record_indices: Ints,
        read_options: ReadOptions,
    ) -> Job:
        if source.decoder is None:
            return source.plan_read(context, epoch_key, shard_indices, record_indices, read_options)
        file_indices = source.to_file_indices(shard_indices, record_indices)
        source_rows = np.stack((shard_indices, file_indices), 1)
        record_ids = get_record_ids(source_rows)
        store = self.stores.get_store(source)
        slots = store.find_slots(record_ids)
        slot_states = np.where(slots < 0, EMPTY_SLOT, store.elements.slot_states[slots])

        def plan_group(state: int, rows: Ints) -> Job:
            if state != EMPTY_SLOT:
                return _CachedRecordJob(
                    source,
                    source_rows[rows],
                    epoch_key,
                    read_options,
                    store=store,
                    slot_state=state,
                )
            shards, records = shard_indices[rows], record_indices[rows]
            read_job = source.plan_read(context, epoch_key, shards, records, read_options)
            # If the next epoch were planned early, it would miss what this one is about to store.
            return LimitedLookaheadJob(read_job)

        job = plan_by_group(slot_states.astype(np.int64), plan_group)
        # Replace the seeds of epoch key 0 by those that the records would have without a cache.
        job.reseed(hash_integers(0, record_ids) ^ hash_integers(self.crop_epoch_key, record_ids))
        return job

    def store_records(self, job: SourceJob, columns: Columns) -> None:
        self.stores.get_store(job.source).store_records(get_record_ids(job.rows), columns)


@dataclass(kw_only=True)
class _CachedRecordJob(SourceJob):
    """Loads records from `store` and crops them. All of their slots are in `slot_state`."""

    store: _RecordStore
    slot_state: int

    def select_rows(self, rows: RowSelection) -> SourceJob:
        base_fields = vars(super().select_rows(rows))
        return _CachedRecordJob(**base_fields, store=self.store, slot_state=self.slot_state)

    def describe_origin(self) -> str:
        return f"cached record {self.rows[0, RECORD]} of shard {self.rows[0, SHARD]}"

    def get_input_bytes(self) -> int:
        return 0

    def get_lookahead(self, context: ExecutionContext) -> Lookahead:
        return Lookahead.UNLIMITED

    def execute(self, context: ExecutionContext) -> Table:
        assert self.source.decoder
        slots = self.store.find_slots(get_record_ids(self.rows))
        table = self.store.elements.load_elements(slots, self.slot_state).to_table()
        decode_context = DecodeContext(self.get_seeds, context.run_parallel_loop)
        columns = self.source.decoder.joint_transform.apply(table.columns, decode_context)
        return Table(columns, len(self))
