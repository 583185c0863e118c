"""The stages of cache(), which store the first epoch's elements, or else the decoded records."""

import functools
import os
from dataclasses import dataclass, field

import numpy as np

from recordio.kernels.permutation import hash_integers
from recordio.pipeline.caching.element_store import EMPTY_SLOT, ElementStore
from recordio.pipeline.caching.record_cache import DecodedRecordCache, RecordStores
from recordio.pipeline.core.composite_jobs import plan_by_group
from recordio.pipeline.core.execution_context import ExecutionContext, ProcessLocalList
from recordio.pipeline.core.job import Job, Lookahead, RowSelection
from recordio.pipeline.core.properties import StageProperties
from recordio.pipeline.core.results import Result
from recordio.pipeline.core.source import UNBOUNDED, ReadOptions
from recordio.pipeline.core.stage import InputPrefix, Stage
from recordio.types import Ints

_CACHED_EPOCH_KEY = 0  # the one epoch of its parent that a cache replays


def create_cache_stage(parent: Stage, directory: str | None) -> Stage:
    """Return the stage for cache(). It stores its data in `directory`, or else in memory."""
    has_random_crops = any(source.has_random_features for source in parent.properties.sources)
    return CacheBeforeCrop(parent, directory) if has_random_crops else Cache(parent, directory)


@dataclass(frozen=True, eq=False)
class Cache(Stage):
    """Replays one epoch of the parent. The slot of an element in the store is its position."""

    parent: Stage
    directory: str | None
    # Empty, or the one store of this process.
    _store: ProcessLocalList[ElementStore] = field(default_factory=ProcessLocalList, init=False)

    def compute_properties(self) -> StageProperties:
        properties = self.parent.properties.with_cardinality(has_constant_length=True)
        properties = properties.with_ordering(is_reshuffled=False)
        return properties.with_elements(
            is_mapped=True, is_stochastic=False, calls_user_function=False
        )

    def get_input_prefixes(
        self, context: ExecutionContext, epoch_key: int, counts: Ints
    ) -> list[InputPrefix]:
        return [InputPrefix(self.parent, _CACHED_EPOCH_KEY, counts)]

    def is_deterministic(self, context: ExecutionContext) -> bool:
        return True

    def _get_store(self, context: ExecutionContext) -> ElementStore:
        """Return the store, which is created on first use and again after a fork."""
        if not self._store or self._store[0].pid != os.getpid():
            length = self.parent.get_length(context, _CACHED_EPOCH_KEY)
            self._store[:] = [ElementStore(length, self.directory)]
        return self._store[0]

    def get_length(self, context: ExecutionContext, epoch_key: int, limit: int = UNBOUNDED) -> int:
        return min(limit, self._get_store(context).slot_count)

    def plan(
        self, context: ExecutionContext, epoch_key: int, positions: Ints, read_options: ReadOptions
    ) -> Job:
        if not read_options.uses_element_cache:
            return self.parent.plan(context, _CACHED_EPOCH_KEY, positions, read_options)
        store = self._get_store(context)

        def plan_group(slot_state: int, rows: Ints) -> Job:
            slots = positions[rows]
            inner = None
            if slot_state == EMPTY_SLOT:
                inner = self.parent.plan(context, _CACHED_EPOCH_KEY, slots, read_options)
            return _CacheJob(store, slots, hash_integers(epoch_key, slots), slot_state, inner)

        return plan_by_group(store.slot_states[positions].astype(np.int64), plan_group)

    def describe(self) -> str:
        return "cache()"


@dataclass
class _CacheJob(Job):
    """Loads elements from `store`. If their slots are empty, executes `inner` and stores them."""

    store: ElementStore
    slots: Ints
    seeds: Ints  # for later stages; they vary by epoch, unlike those of `inner`
    slot_state: int
    inner: Job | None

    def __len__(self) -> int:
        return len(self.slots)

    def select_rows(self, rows: RowSelection) -> Job:
        inner = self.inner and self.inner.select_rows(rows)
        return _CacheJob(self.store, self.slots[rows], self.seeds[rows], self.slot_state, inner)

    def get_seeds(self) -> Ints:
        return self.seeds

    def reseed(self, seeds: Ints) -> None:
        self.seeds = self.seeds ^ seeds

    def describe_origin(self) -> str:
        return self.inner.describe_origin() if self.inner else f"element {self.slots[0]} of cache()"

    def get_input_bytes(self) -> int:
        return self.inner.get_input_bytes() if self.inner else 0

    def get_lookahead(self, context: ExecutionContext) -> Lookahead:
        if not self.inner:
            return Lookahead.UNLIMITED
        # If the next epoch were planned early, it would miss what this one is about to store.
        return max(Lookahead.LIMITED, self.inner.get_lookahead(context))

    def execute(self, context: ExecutionContext) -> Result:
        if self.inner is None:
            return self.store.load_elements(self.slots, self.slot_state)
        result = self.inner.execute(context)
        self.store.store_elements(self.slots, result)
        return result


@dataclass(frozen=True, eq=False)
class CacheBeforeCrop(Stage):
    """Replays one epoch of the parent, with new random crops of the cached images in each epoch.

    It caches the records of the sources, so the earlier stages run again in every epoch.
    """

    parent: Stage
    directory: str | None
    # Empty, or the one `RecordStores` of this process.
    _stores: ProcessLocalList[RecordStores] = field(default_factory=ProcessLocalList, init=False)

    @functools.cached_property
    def _replays_one_epoch(self) -> bool:
        """False after a stage such as filter(), whose selection may depend on the crops. Each epoch
        is then planned with its own key."""
        return not self.parent.properties.cardinality.is_data_dependent

    def _get_parent_epoch_key(self, epoch_key: int) -> int:
        return _CACHED_EPOCH_KEY if self._replays_one_epoch else epoch_key

    def compute_properties(self) -> StageProperties:
        properties = self.parent.properties.with_elements(is_mapped=True)
        if not self._replays_one_epoch:
            return properties
        properties = properties.with_cardinality(has_constant_length=True)
        return properties.with_ordering(is_reshuffled=False)

    def get_input_prefixes(
        self, context: ExecutionContext, epoch_key: int, counts: Ints
    ) -> list[InputPrefix]:
        return [InputPrefix(self.parent, self._get_parent_epoch_key(epoch_key), counts)]

    def _get_stores(self, context: ExecutionContext) -> RecordStores:
        """Return the stores, which are created on first use and again after a fork."""
        if not self._stores or self._stores[0].pid != os.getpid():
            if self._replays_one_epoch:
                length = self.parent.get_length(context, _CACHED_EPOCH_KEY)
            else:
                length = UNBOUNDED
                for source in self.properties.sources:
                    source.count_all_records(context)  # the counts then bound the stores' sizes
            records_per_element = self.parent.properties.elements.records_per_element
            self._stores[:] = [RecordStores(length, records_per_element, self.directory)]
        return self._stores[0]

    def get_length(self, context: ExecutionContext, epoch_key: int, limit: int = UNBOUNDED) -> int:
        if not self._replays_one_epoch:
            return self.parent.get_length(context, epoch_key, limit)
        return min(limit, self._get_stores(context).element_count)

    def plan(
        self, context: ExecutionContext, epoch_key: int, positions: Ints, read_options: ReadOptions
    ) -> Job:
        if read_options.uses_element_cache and read_options.record_cache is None:
            crop_epoch_key = epoch_key if self._replays_one_epoch else _CACHED_EPOCH_KEY
            record_cache = DecodedRecordCache(self._get_stores(context), crop_epoch_key)
            read_options = read_options._replace(record_cache=record_cache)
        parent_epoch_key = self._get_parent_epoch_key(epoch_key)
        return self.parent.plan(context, parent_epoch_key, positions, read_options)

    def describe(self) -> str:
        return "cache()"
