"""Decides whether an infinite pipeline can be processed in independent segments.

In a finite pipeline, a rank finds its elements by scanning all earlier inputs, including those of
other ranks. An infinite pipeline has no length to agree on. So the input of its first
data-dependent stage, the *base*, is divided into numbered segments, and the later stages run on
each segment separately.
"""

from collections.abc import Sequence
from typing import NamedTuple

from recordio.pipeline.core.stage import Stage
from recordio.pipeline.data_dependent.base import DataDependentStage
from recordio.pipeline.stages.repeat import find_repeat_stage
from recordio.pipeline.stages.shuffle import list_buffer_shuffles


class SegmentLayout(NamedTuple):
    """An infinite pipeline, split into its base and the stages that run on each segment."""

    base: Stage
    stages: tuple[Stage, ...]  # in pipeline order; one of them may be an infinite repeat

    @property
    def has_only_filters(self) -> bool:
        """Whether every data-dependent stage is a filter."""
        return all(
            stage.is_filter for stage in self.stages if isinstance(stage, DataDependentStage)
        )

    @property
    def grouped_repeat_index(self) -> int | None:
        """The index in `stages` of a repeat whose epochs a later stage packs or buckets jointly."""
        repeat = find_repeat_stage(self.stages)
        if repeat is None or repeat.ends_segments:
            return None
        index = self.stages.index(repeat)
        return index if get_group_size(self.stages[index:]) > 1 else None


def get_group_size(stages: Sequence[Stage]) -> int:
    """Return the largest number of inputs that a data-dependent stage needs in one segment."""
    return max(
        (stage.min_segment_length for stage in stages if isinstance(stage, DataDependentStage)),
        default=1,
    )


def find_segment_layout(root: Stage) -> SegmentLayout | None:
    """Return the layout of an infinite pipeline, or None if it has none.

    It has one if its last stages support segments, and one of those is data-dependent.
    """
    properties = root.properties
    if not properties.cardinality.is_infinite or properties.distribution.is_distributed:
        return None
    stages: list[Stage] = []
    for stage in reversed(root.list_stages()):
        if not stage.supports_segments or _exposes_short_batches(stage, stages):
            break
        stages.insert(0, stage)
    while stages and not isinstance(stages[0], DataDependentStage):
        del stages[0]
    if not stages:
        return None
    layout = SegmentLayout(stages[0].parent, tuple(stages))
    # Segments would drain a shuffle buffer early, and change the order of released checkpoints.
    return None if layout.has_only_filters and list_buffer_shuffles(stages) else layout


def _exposes_short_batches(stage: Stage, later_stages: list[Stage]) -> bool:
    """Return whether `stage` makes batches of a fixed size that no later stage unbatches.

    The last batch of each segment would be short.
    """
    depth = stage.properties.elements.batch_depth
    adds_batch_axis = depth > stage.parent.properties.elements.batch_depth
    if not adds_batch_axis or isinstance(stage, DataDependentStage):
        return False
    return all(later.properties.elements.batch_depth >= depth for later in later_stages)
