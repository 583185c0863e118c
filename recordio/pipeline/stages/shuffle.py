"""The stages of shuffle(). Each order is a function of a key, so checkpoints store no buffer."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from recordio.kernels.permutation import derive_seed, permute_positions, trace_shuffle_buffer
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.job import Job
from recordio.pipeline.core.properties import StageProperties
from recordio.pipeline.core.source import UNBOUNDED, ReadOptions
from recordio.pipeline.core.stage import InputPrefix, Stage
from recordio.types import Ints

_YIELDED_SLOT = -1  # asks `trace_shuffle_buffer` for the slot that a step yields


@dataclass(frozen=True, eq=False)
class Shuffle(Stage):
    """Yields a permutation of the entire epoch."""

    parent: Stage
    seed: int
    reshuffle: bool

    def compute_properties(self) -> StageProperties:
        properties = self.parent.properties
        return properties.with_ordering(
            is_reshuffled=properties.ordering.is_reshuffled or self.reshuffle,
            is_globally_shuffled=True,
            is_stream_shuffled=False,
            has_stream_shuffled_input=False,
        )

    def derive_keys(self, epoch_key: int) -> tuple[int, int]:
        """Return the key of the order, and the parent's epoch key.

        The parent's key includes `seed`, so the seed also determines random crops.
        """
        if self.reshuffle:
            order_key = derive_seed(epoch_key, "order", self.seed, 0)
        else:  # without the epoch key, only this count distinguishes shuffles with the same seed
            shuffle_count = sum(isinstance(stage, Shuffle) for stage in self.list_stages())
            order_key = derive_seed(0, "order", self.seed, shuffle_count)
        return order_key, derive_seed(epoch_key, "shuffle", self.seed)

    def get_length(self, context: ExecutionContext, epoch_key: int, limit: int = UNBOUNDED) -> int:
        _, parent_key = self.derive_keys(epoch_key)
        return min(limit, self.parent.get_length(context, parent_key))

    def plan(
        self, context: ExecutionContext, epoch_key: int, positions: Ints, read_options: ReadOptions
    ) -> Job:
        order_key, parent_key = self.derive_keys(epoch_key)
        length = self.parent.get_length(context, parent_key)
        input_positions = permute_positions(order_key, length, positions)
        if not read_options.is_random_access:
            read_options = read_options._replace(is_random_access=True)
        return self.parent.plan(context, parent_key, input_positions, read_options)

    def get_input_prefixes(
        self, context: ExecutionContext, epoch_key: int, counts: Ints
    ) -> list[InputPrefix]:
        _, parent_key = self.derive_keys(epoch_key)
        input_counts = np.full(len(counts), self.get_length(context, epoch_key))
        return [InputPrefix(self.parent, parent_key, input_counts)]

    def permute_positions(self, epoch_key: int, length: int, positions: Ints) -> Ints:
        """Return the parent's positions for `positions`, in an epoch of `length` elements."""
        order_key, _ = self.derive_keys(epoch_key)
        return permute_positions(order_key, length, positions)

    def describe(self) -> str:
        return f"shuffle({self._format_options()})"

    def _format_options(self) -> str:
        return f"seed={self.seed}{'' if self.reshuffle else ', once'}"

    def get_registry_key(self) -> str:
        return self.describe()


class _SlotScratch:
    """Scratch space for `trace_shuffle_buffer`, which leaves every slot at -1."""

    def __init__(self) -> None:
        self._slots = np.full(0, -1)

    def get_buffer(self, capacity: int) -> Ints:
        if len(self._slots) < capacity:
            self._slots = np.full(capacity, -1)
        return self._slots[:capacity]


@dataclass(frozen=True, eq=False)
class BufferShuffle(Shuffle):
    """Shuffles with a buffer of `capacity` elements, as tf.data does.

    Each step yields a random slot of the buffer, and refills it with the parent's next element.
    Once the parent is exhausted, the buffer is drained in the order of a random permutation.
    """

    capacity: int

    def compute_properties(self) -> StageProperties:
        properties = self.parent.properties
        ordering = properties.ordering
        record_count = self.capacity * properties.elements.records_per_element
        return properties.with_ordering(
            is_reshuffled=ordering.is_reshuffled or self.reshuffle,
            is_stream_shuffled=not ordering.is_globally_shuffled,
            buffered_record_count=ordering.buffered_record_count + record_count,
        )

    @property
    def supports_segments(self) -> bool:
        return True

    def get_length(self, context: ExecutionContext, epoch_key: int, limit: int = UNBOUNDED) -> int:
        _, parent_key = self.derive_keys(epoch_key)
        return self.parent.get_length(context, parent_key, limit)

    def plan(
        self, context: ExecutionContext, epoch_key: int, positions: Ints, read_options: ReadOptions
    ) -> Job:
        order_key, parent_key = self.derive_keys(epoch_key)
        stop = int(positions.max()) + 1
        input_limit = min(stop + self.capacity, UNBOUNDED)
        input_count = self.parent.get_length(context, parent_key, input_limit)
        capacity = min(self.capacity, input_count)
        is_ascending = bool((positions[1:] > positions[:-1]).all())
        unique_positions = positions if is_ascending else np.unique(positions)

        drain_start = input_count - capacity
        refill_steps = unique_positions[: np.searchsorted(unique_positions, drain_start)]
        drain_steps = unique_positions[len(refill_steps) :]
        # Streamed files must be read sequentially, so the records that remain in the buffer after
        # `stop` are traced too, and reserved in memory.
        needs_reservation = not read_options.is_random_access and self.properties.is_streamed
        if needs_reservation and stop < drain_start:
            slots = np.arange(capacity)
        else:
            if needs_reservation:
                drain_steps = np.concatenate((drain_steps, np.arange(stop, input_count)))
            slots = drain_steps - drain_start
            if len(slots):
                slots = permute_positions(derive_seed(order_key, "drain"), capacity, slots)

        # Query the element that each refill step yields, then the final content of `slots`.
        query_steps = np.concatenate((refill_steps, np.full(len(slots), min(stop, drain_start))))
        query_slots = np.concatenate((np.full(len(refill_steps), _YIELDED_SLOT), slots))
        traced_positions = np.empty(len(query_steps), np.int64)
        # The class is the owner, since an infinite pipeline copies this stage for each segment.
        scratch_buffer = context.get_state(BufferShuffle, _SlotScratch).get_buffer(capacity)
        trace_shuffle_buffer(order_key, query_steps, query_slots, scratch_buffer, traced_positions)
        if needs_reservation:
            self.parent.reserve_records(
                context, parent_key, np.sort(traced_positions), read_options
            )
        if is_ascending:
            input_positions = traced_positions[: len(positions)]
        else:
            input_positions = traced_positions[np.searchsorted(unique_positions, positions)]
        return self.parent.plan(context, parent_key, input_positions, read_options)

    def get_input_prefixes(
        self, context: ExecutionContext, epoch_key: int, counts: Ints
    ) -> list[InputPrefix]:
        _, parent_key = self.derive_keys(epoch_key)
        return [InputPrefix(self.parent, parent_key, counts + self.capacity)]

    def describe(self) -> str:
        return f"shuffle({self.capacity}, {self._format_options()})"


def list_buffer_shuffles(stages: Iterable[Stage]) -> list[BufferShuffle]:
    return [stage for stage in stages if isinstance(stage, BufferShuffle)]
