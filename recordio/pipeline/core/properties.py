"""The facts about a pipeline that are known before any record is read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from recordio.pipeline.core.source import Source


class Cardinality(NamedTuple):
    """How many elements an epoch has."""

    is_infinite: bool = False
    is_repeated: bool = False  # an epoch contains several epochs of the source
    has_constant_length: bool = True  # all epochs have the same length
    is_data_dependent: bool = False  # a stage reads its input to determine its elements


class Ordering(NamedTuple):
    """How the order of the elements relates to the order of the stored records."""

    is_reshuffled: bool = False  # each epoch has another order
    is_globally_shuffled: bool = False  # the source is read by random access
    is_stream_shuffled: bool = False  # shuffled, but only by shard order and shuffle buffers
    # An earlier multi-input stage has a stream-shuffled input, which must be read sequentially.
    has_stream_shuffled_input: bool = False
    buffered_record_count: int = 0  # the total capacity of the shuffle buffers


class ElementFormat(NamedTuple):
    """What one element consists of, and how it is computed."""

    records_per_element: int = 1
    batch_depth: int = 0  # the number of batch axes around each record
    is_bucketed: bool = False  # the batches come from bucket_by_length(), so ranks can share them
    is_mapped: bool = False  # the values may differ from the source's records
    is_stochastic: bool = False  # the element at a position depends on the epoch's seeds
    calls_user_function: bool = False  # so recomputing an element may give another result

    @property
    def is_batched(self) -> bool:
        return self.batch_depth > 0


class Distribution(NamedTuple):
    """How an epoch is divided among processes."""

    is_distributed: bool = False  # distribute() has been applied
    is_segmented: bool = False  # each of several ranks scans only its own segments
    is_partition: bool = False  # distribute() or shard() leaves a part of each epoch to others
    requires_same_epoch: bool = False  # the partitions are disjoint only within one epoch number


class StageProperties(NamedTuple):
    """The properties of a stage's output. Each stage derives them from those of its inputs."""

    sources: tuple[Source, ...]
    cardinality: Cardinality = Cardinality()
    ordering: Ordering = Ordering()
    elements: ElementFormat = ElementFormat()
    distribution: Distribution = Distribution()

    @classmethod
    def combine(cls, inputs: Sequence[StageProperties]) -> StageProperties:
        """Return the properties of a stage that yields all elements of `inputs`, each in its order.

        Fields that are not set here, such as `is_globally_shuffled`, return to their defaults.
        """
        sources, cardinalities, orderings, formats, _ = zip(*inputs, strict=True)
        cardinality = Cardinality(
            is_infinite=any(item.is_infinite for item in cardinalities),
            is_repeated=any(item.is_repeated for item in cardinalities),
            has_constant_length=all(item.has_constant_length for item in cardinalities),
            is_data_dependent=any(item.is_data_dependent for item in cardinalities),
        )
        ordering = Ordering(
            is_reshuffled=any(item.is_reshuffled for item in orderings),
            has_stream_shuffled_input=any(item._is_shuffled_sequentially for item in inputs),
            buffered_record_count=sum(item.buffered_record_count for item in orderings),
        )
        elements = ElementFormat(
            records_per_element=max(item.records_per_element for item in formats),
            batch_depth=max(item.batch_depth for item in formats),
            is_bucketed=all(item.is_bucketed for item in formats),
            is_mapped=any(item.is_mapped for item in formats),
            is_stochastic=any(item.is_stochastic for item in formats),
            calls_user_function=any(item.calls_user_function for item in formats),
        )
        return cls(sum(sources, ()), cardinality, ordering, elements)

    def with_cardinality(self, **changes: Any) -> StageProperties:
        return self._replace(cardinality=self.cardinality._replace(**changes))

    def with_ordering(self, **changes: Any) -> StageProperties:
        return self._replace(ordering=self.ordering._replace(**changes))

    def with_elements(self, **changes: Any) -> StageProperties:
        return self._replace(elements=self.elements._replace(**changes))

    def with_distribution(self, **changes: Any) -> StageProperties:
        return self._replace(distribution=self.distribution._replace(**changes))

    def to_partition(self) -> StageProperties:
        """Return the properties of one of several partitions of each epoch."""
        has_varying_length = self.varies_by_epoch and not self.cardinality.has_constant_length
        if self.ordering.is_reshuffled or has_varying_length:
            return self.with_distribution(is_partition=True, requires_same_epoch=True)
        return self.with_distribution(is_partition=True)

    @property
    def varies_by_epoch(self) -> bool:
        """Whether epochs can differ in order or content."""
        return self.ordering.is_reshuffled or self.elements.is_stochastic

    @property
    def yields_source_records(self) -> bool:
        """Whether the elements are unchanged records, which can be decoded partially or later."""
        return not (self.elements.is_mapped or self.elements.is_batched)

    @property
    def skips_errors(self) -> bool:
        return any(source.skips_errors for source in self.sources)

    @property
    def is_streamed(self) -> bool:
        return any(source.is_streamed for source in self.sources)

    @property
    def has_selection(self) -> bool:
        """Whether the record at a position can change although the pipeline's identity does not."""
        return self.cardinality.is_data_dependent or self.skips_errors

    @property
    def _is_shuffled_sequentially(self) -> bool:
        is_shuffled_stream = self.ordering.is_stream_shuffled and self.is_streamed
        return is_shuffled_stream or self.ordering.has_stream_shuffled_input
