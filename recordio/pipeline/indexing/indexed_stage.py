"""Chooses the output index that a data-dependent stage uses for each epoch.

A user function may be nondeterministic. So an index is reused for another epoch, or by several
processes, only if rescanning a sample of its inputs produces the same metadata. For another epoch,
the state of the predicates must also be unchanged.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

from recordio.pipeline.core.bounded_cache import BoundedCache
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.stage import SelectingStage, Stage
from recordio.pipeline.core.traversal import iterate_stages
from recordio.pipeline.indexing.function_state import hash_function_state
from recordio.pipeline.indexing.output_index import OutputIndex
from recordio.pipeline.indexing.result_cache import ResultCache

MIN_SEARCHED_INPUTS = 1 << 14  # before an infinite dataset is considered empty
# The limit is in inputs and not in epochs: a nondeterministic selection cannot be reproduced after
# its index is evicted, and one batch can span many small epochs.
_MAX_CACHED_INPUTS = 1 << 20
_INDEX_OVERHEAD_INPUTS = 128  # the fixed size of an index, as a number of inputs
_MAX_CHECKED_SAMPLES = 2048  # in one iteration, by `is_reproducible`


def _create_index_cache() -> BoundedCache[OutputIndex]:
    return BoundedCache(_MAX_CACHED_INPUTS, min_count=2)


def _cache_index(cache: BoundedCache[OutputIndex], epoch_key: int, index: OutputIndex) -> None:
    cache.put(epoch_key, index, index.input_count + _INDEX_OVERHEAD_INPUTS)


@dataclass
class _History:
    """The state of one stage that persists across iterations."""

    complete_indexes: BoundedCache[OutputIndex] = field(default_factory=_create_index_cache)
    latest_complete_index: OutputIndex | None = None
    # The elements that len() has computed, for the iteration that usually follows it.
    unused_results: ResultCache = field(default_factory=ResultCache)
    is_nondeterministic: bool = False  # epochs that should be equal have differed
    is_stateful: bool = False  # a scan changes a predicate's state, so samples are not rescanned


@dataclass
class _IterationState:
    """The state of one stage in one iteration."""

    indexes: BoundedCache[OutputIndex] = field(default_factory=_create_index_cache)  # by epoch key
    latest_index: OutputIndex | None = None
    latest_epoch_key: int = 0
    is_deterministic: bool | None = None  # decided once, since lengths are derived from it
    checked_sample_count: int = 0
    scan_context: ExecutionContext | None = None


@dataclass(frozen=True, eq=False)
class IndexedStage(SelectingStage):
    """A stage whose elements in each epoch are defined by an `OutputIndex`."""

    parent: Stage
    # Set only by `copy_for_segment`: the original stage, and the index of the copy's one segment.
    unsegmented_stage: Stage | None = field(default=None, kw_only=True)
    segment_output_index: OutputIndex | None = field(default=None, kw_only=True)
    _history: _History = field(default_factory=_History, init=False)

    @property
    def supports_segments(self) -> bool:
        return True

    def copy_for_segment(self, parent: Stage) -> Stage:
        return self.with_fields(
            parent=parent, unsegmented_stage=self, segment_output_index=OutputIndex()
        )

    def get_predicates(self) -> list[Callable[..., object]]:
        """Return the user functions that this stage calls to extract metadata."""
        return []

    @abstractmethod
    def _rescan_samples(
        self, context: ExecutionContext, epoch_key: int, index: OutputIndex
    ) -> bool:
        """Scan the unchecked samples of `index` again, and return whether their metadata match."""

    def is_deterministic(self, context: ExecutionContext) -> bool:
        state = self._get_iteration_state(context)
        if state.latest_index is None:
            return True
        if state.is_deterministic is None:
            state.is_deterministic = self._can_reuse_index(
                context, state.latest_epoch_key, state.latest_index
            )
        return state.is_deterministic

    def is_reproducible(self, context: ExecutionContext) -> bool:
        """Return False if scanning the current epoch again selects other positions.

        `is_deterministic` is stricter: the index must also be valid for other epochs.
        """
        state = self._get_iteration_state(context)
        index = state.latest_index
        if index is None or state.checked_sample_count > _MAX_CHECKED_SAMPLES:
            return True
        state.checked_sample_count += index.sample_count - index.checked_sample_count
        return self._rescan_samples(context, state.latest_epoch_key, index)

    @property
    def has_changed_selection(self) -> bool:
        """Whether two epochs have selected different positions, although the input is constant."""
        return self._history.is_nondeterministic

    def _get_iteration_state(self, context: ExecutionContext) -> _IterationState:
        return context.root_context.get_state(self, _IterationState)

    def _get_scan_context(self, context: ExecutionContext) -> ExecutionContext:
        """Return the context for scans, which run ahead of planning and so need their own file
        cursors. All segments of a stage share it."""
        state = context.root_context.get_state(self.unsegmented_stage or self, _IterationState)
        if state.scan_context is None:
            state.scan_context = context.create_child()
        return state.scan_context

    def _get_index(self, context: ExecutionContext, epoch_key: int) -> OutputIndex:
        """Return the index of an epoch. Epochs share one if they select the same positions."""
        if self.segment_output_index:
            return self.segment_output_index
        state = self._get_iteration_state(context)
        index = state.indexes.get(epoch_key)
        if index is None:
            can_share = not self.parent.properties.varies_by_epoch
            if can_share and state.latest_index and self.is_deterministic(context):
                return state.latest_index
            history = self._history
            index = history.complete_indexes.get(epoch_key)
            if index is None and can_share and state.latest_index is None:
                index = self._reuse_latest_index(context, epoch_key)
            if index is None:
                index = OutputIndex(b"" if history.is_stateful else self._hash_predicate_state())
            _cache_index(state.indexes, epoch_key, index)
        state.latest_index = index
        state.latest_epoch_key = epoch_key
        return index

    def _reuse_latest_index(self, context: ExecutionContext, epoch_key: int) -> OutputIndex | None:
        """Return the latest complete index of an earlier iteration, if it fits this epoch too."""
        index = self._history.latest_complete_index
        if index is None:
            return None
        index.checked_sample_count = 0  # a function may have changed between the epochs
        if not self._can_reuse_index(context, epoch_key, index):
            return None
        _cache_index(self._history.complete_indexes, epoch_key, index)
        return index

    def _can_reuse_index(
        self, context: ExecutionContext, epoch_key: int, index: OutputIndex
    ) -> bool:
        """Return whether `index` is valid for the epoch of `epoch_key`, and record a mismatch."""
        history = self._history
        if history.is_nondeterministic or history.is_stateful:
            return False
        if index.predicate_state != self._hash_predicate_state():
            return False
        # This makes the earlier stages choose their indexes, which `is_deterministic` then checks.
        self.parent.get_length(self._get_scan_context(context), epoch_key, 1)
        is_input_deterministic = self.parent.is_deterministic(context)
        if is_input_deterministic and self._rescan_samples(context, epoch_key, index):
            return True
        history.is_nondeterministic = True
        return False

    def _store_complete_index(
        self, context: ExecutionContext, epoch_key: int, index: OutputIndex
    ) -> None:
        """Retain `index` for later iterations, and compare it with the previous complete index."""
        history = self._history
        _cache_index(self._get_iteration_state(context).indexes, epoch_key, index)
        _cache_index(history.complete_indexes, epoch_key, index)
        previous_index = history.latest_complete_index
        history.latest_complete_index = index
        if not history.is_stateful:
            history.is_stateful = index.predicate_state != self._hash_predicate_state()
        if previous_index and not self.parent.properties.varies_by_epoch:
            if not index.has_equal_outputs(previous_index):
                history.is_nondeterministic = True

    def _hash_predicate_state(self) -> bytes:
        """Hash the predicates of this and all earlier stages, if epochs can share an index."""
        if self.parent.properties.varies_by_epoch:
            return b""
        stages = (stage for stage in iterate_stages(self) if isinstance(stage, IndexedStage))
        predicates = [predicate for stage in stages for predicate in stage.get_predicates()]
        return hash_function_state(predicates) if predicates else b""
