"""Builds the finite pipeline of each segment of an infinite pipeline.

Checkpoints depend on the segment length and on the segments' keys, so neither may change.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from recordio.kernels.permutation import derive_seed
from recordio.pipeline.core.bounded_cache import BoundedCache
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.job import Job
from recordio.pipeline.core.properties import StageProperties
from recordio.pipeline.core.source import UNBOUNDED, ReadOptions
from recordio.pipeline.core.stage import InputPrefix, Stage
from recordio.pipeline.data_dependent.base import DataDependentStage
from recordio.pipeline.distributed.segment_layout import SegmentLayout, get_group_size
from recordio.pipeline.stages.repeat import Repeat, find_repeat_stage
from recordio.pipeline.stages.shuffle import list_buffer_shuffles
from recordio.types import Ints

_MAX_SEGMENT_RECORDS = 1024  # unless a stage needs more
_MIN_SEGMENTS_PER_EPOCH = 16  # if the stages allow it, so that ranks can share a small dataset
_MAX_OPEN_SEGMENTS = 256
_MAX_LENGTH_DOUBLINGS = 10  # to compensate for a filter
# In a segment of several epochs, so that its last, partial group is a small part of it.
_MIN_GROUPS_PER_SEGMENT = 4


@dataclass(frozen=True, eq=False)
class _Segment(Stage):
    """Up to `length` elements of the parent's epoch `input_epoch_key`, from position `start`."""

    parent: Stage
    input_epoch_key: int
    start: int
    length: int

    def compute_properties(self) -> StageProperties:
        properties = self.parent.properties.with_cardinality(is_infinite=False, is_repeated=False)
        # Segments differ, so later stages must not expect an output index to be reusable.
        return properties.with_elements(is_stochastic=True)

    def get_length(self, context: ExecutionContext, epoch_key: int, limit: int = UNBOUNDED) -> int:
        max_stop = self.start + min(limit, self.length)
        return max(self.parent.get_length(context, self.input_epoch_key, max_stop) - self.start, 0)

    def plan(
        self, context: ExecutionContext, epoch_key: int, positions: Ints, read_options: ReadOptions
    ) -> Job:
        return self.parent.plan(context, self.input_epoch_key, positions + self.start, read_options)

    def get_input_prefixes(
        self, context: ExecutionContext, epoch_key: int, counts: Ints
    ) -> list[InputPrefix]:
        return [InputPrefix(self.parent, self.input_epoch_key, counts + self.start)]

    def describe(self) -> str:
        return ""


@dataclass(frozen=True, eq=False)
class _SegmentCounter(Stage):
    """Has one position for each segment of the base, so a `Repeat` of it can locate segments."""

    parent: Stage
    later_stages: tuple[Stage, ...]  # between the base and the pipeline's repeat
    segment_length: int

    def get_length(self, context: ExecutionContext, epoch_key: int, limit: int = UNBOUNDED) -> int:
        input_limit = min((limit - 1) * self.segment_length + 1, UNBOUNDED)
        input_key = _derive_input_key(self.later_stages, epoch_key)
        input_count = self.parent.get_length(context, input_key, input_limit)
        return divide_rounding_up(input_count, self.segment_length)

    def plan(
        self, context: ExecutionContext, epoch_key: int, positions: Ints, read_options: ReadOptions
    ) -> Job:
        raise NotImplementedError("This stage has only a length.")

    def describe(self) -> str:
        return ""


class _OpenSegments(BoundedCache[Stage]):
    """The pipelines of one epoch's segments, by segment index. They hold the output indexes."""

    def __init__(self) -> None:
        super().__init__(_MAX_OPEN_SEGMENTS)


class Segmenter:
    """The segments of one pipeline. All ranks that one context plans for share this state."""

    def __init__(self, context: ExecutionContext, layout: SegmentLayout) -> None:
        self._layout = layout
        self._multi_epoch_layout = _create_multi_epoch_layout(context, layout)
        self._segment_length: int | None = None
        self._segments_per_epoch: int | None = None
        self._repeated_segments: Repeat | None = None

    @property
    def spans_epochs(self) -> bool:
        """Whether each segment consists of several epochs of the base."""
        return self._multi_epoch_layout is not None

    def count_segments_per_epoch(self, context: ExecutionContext) -> int:
        """Return the approximate number of segments in one epoch of the sources."""
        if self._segments_per_epoch is None:
            period = self._layout.base.estimate_period(context, 0)
            self._segments_per_epoch = divide_rounding_up(period, self._get_segment_length(context))
        return self._segments_per_epoch

    def open_segment(self, context: ExecutionContext, epoch_key: int, index: int) -> Stage | None:
        """Return the pipeline of segment `index`, or None if the base is empty."""
        open_segments = self._get_open_segments(context, epoch_key)
        if pipeline := open_segments.get(index):
            return pipeline
        if layout := self._multi_epoch_layout:
            input_key = derive_seed(epoch_key, "epochs", index)
            pipeline = _build_pipeline(
                _Segment(layout.base, input_key, 0, UNBOUNDED), layout.stages
            )
        elif segment := self._slice_base(context, epoch_key, index):
            pipeline = _build_pipeline(segment, self._layout.stages)
        else:
            return None
        open_segments.put(index, pipeline)
        return pipeline

    def close_segments_before(self, context: ExecutionContext, epoch_key: int, index: int) -> None:
        """Release the pipelines that were opened before that of segment `index`."""
        self._get_open_segments(context, epoch_key).evict_before(index)

    def _get_open_segments(self, context: ExecutionContext, epoch_key: int) -> _OpenSegments:
        return context.root_context.get_epoch_state(self, epoch_key, _OpenSegments)

    def _get_segment_length(self, context: ExecutionContext) -> int:
        """Return the number of elements of the base in each segment."""
        if self._segment_length is None:
            self._segment_length = _choose_segment_length(context, self._layout)
        return self._segment_length

    def _slice_base(self, context: ExecutionContext, epoch_key: int, index: int) -> _Segment | None:
        base, stages = self._layout
        length = self._get_segment_length(context)
        if repeat := find_repeat_stage(stages):
            # The stages before the repeat start again in each of its epochs.
            repeat_index = stages.index(repeat)
            epoch_key = _derive_input_key(stages[repeat_index:], epoch_key)
            stages = stages[:repeat_index]
            if self._repeated_segments is None:
                self._repeated_segments = Repeat(_SegmentCounter(base, stages, length), None)
            location = self._repeated_segments.locate_position(context, epoch_key, index)
            if location is None:
                return None
            epoch_key, index = location
        segment = _Segment(base, _derive_input_key(stages, epoch_key), index * length, length)
        return segment if segment.get_length(context, 0, 1) else None


def divide_rounding_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _derive_input_key(stages: Sequence[Stage], epoch_key: int) -> int:
    """Return the key that the shuffle buffers among `stages` derive for their input."""
    for shuffle in reversed(list_buffer_shuffles(stages)):
        _, epoch_key = shuffle.derive_keys(epoch_key)
    return epoch_key


def _build_pipeline(segment: _Segment, stages: Sequence[Stage]) -> Stage:
    pipeline: Stage = segment
    for stage in stages:
        pipeline = stage.copy_for_segment(pipeline)
    return pipeline


def _choose_segment_length(context: ExecutionContext, layout: SegmentLayout) -> int:
    """Return a multiple of the length that the stages need, near `_MAX_SEGMENT_RECORDS` records."""
    base, stages = layout
    records_per_element = base.properties.elements.records_per_element
    buffer_sizes = [shuffle.capacity for shuffle in list_buffer_shuffles(stages)]
    min_record_count = max([get_group_size(stages), *buffer_sizes])
    min_length = divide_rounding_up(min_record_count, records_per_element)
    min_length = _compensate_for_filters(context.create_child(), layout, min_length)
    max_length = _MAX_SEGMENT_RECORDS // records_per_element
    if min_length < max_length and not base.properties.cardinality.is_infinite:
        limit = max_length * _MIN_SEGMENTS_PER_EPOCH
        max_length = base.get_length(context.create_child(), 0, limit) // _MIN_SEGMENTS_PER_EPOCH
    return min_length * max(max_length // min_length, 1)


def _compensate_for_filters(context: ExecutionContext, layout: SegmentLayout, length: int) -> int:
    """Double `length` until the filters of the first segment leave a later stage enough inputs."""
    base, stages = layout
    filter_indices = [
        index
        for index, stage in enumerate(stages)
        if isinstance(stage, DataDependentStage)
        and stage.is_filter
        and get_group_size(stages[index:]) > 1
    ]
    if not filter_indices:
        return length
    required_count = length * base.properties.elements.records_per_element
    for _ in range(_MAX_LENGTH_DOUBLINGS):
        segment = _Segment(base, 0, 0, length)
        if segment.get_length(context, 0) < length:
            break
        pipeline = _build_pipeline(segment, stages[: filter_indices[-1] + 1])
        element_count = pipeline.get_length(context, 0, required_count)
        if 2 * element_count * pipeline.properties.elements.records_per_element >= required_count:
            break
        length *= 2
    return length


def _create_multi_epoch_layout(
    context: ExecutionContext, layout: SegmentLayout
) -> SegmentLayout | None:
    """Return a layout whose base is one segment of several epochs, if one epoch is too small."""
    repeat_index = layout.grouped_repeat_index
    if repeat_index is None:
        return None
    repeated_stage = layout.stages[repeat_index].parent
    later_stages = layout.stages[repeat_index + 1 :]
    records_per_element = repeated_stage.properties.elements.records_per_element
    group_size = divide_rounding_up(get_group_size(later_stages), records_per_element)
    epoch_length = repeated_stage.get_length(context.create_child(), 0, group_size)
    if not 0 < epoch_length < group_size:
        return None
    epoch_count = divide_rounding_up(_MIN_GROUPS_PER_SEGMENT * group_size, epoch_length)
    return SegmentLayout(Repeat(repeated_stage, epoch_count), later_stages)
