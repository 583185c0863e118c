"""The stage of windows(), which yields sliding windows over the steps of each episode.

A *step key* has one item for each step. Only the video frames inside a window are decoded.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from recordio.arguments import validate_choice, validate_integer
from recordio.errors import UsageError
from recordio.features.columns.containers import ArrayList, Column, Columns, Ragged
from recordio.features.images.boxes import Boxes
from recordio.features.images.deferred import decode_deferred_images, has_encoded_images
from recordio.features.schema import Features
from recordio.features.specs.base import DecodeContext
from recordio.features.specs.lists import FeatureList, VarLen
from recordio.formatting import format_name_list
from recordio.pipeline.core.composite_jobs import GroupingJob
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.job import Job
from recordio.pipeline.core.properties import StageProperties
from recordio.pipeline.core.results import Elements, Result, Table, has_rows
from recordio.pipeline.core.source import ReadOptions
from recordio.pipeline.core.stage import Stage
from recordio.pipeline.data_dependent.base import ExpandingStage
from recordio.pipeline.data_dependent.element_values import (
    build_element_type_error,
    get_value_lengths,
)
from recordio.pipeline.data_dependent.lazy_records import decode_if_deferred
from recordio.pipeline.indexing.output_index import Metadata, OutputIndex
from recordio.pipeline.indexing.verification import check_member_sizes
from recordio.types import Array, Element, Ints, IntTable

_MASK_KEY = "window_mask"


@dataclass(frozen=True, eq=False)
class Windows(ExpandingStage):
    """Yields every `stride`-th window of `size` steps of each episode."""

    size: int
    keys: tuple[str, ...] | None  # the step keys or their prefixes; None detects them
    stride: int
    padding: tuple[int, int] | None  # the number of steps to add before and after an episode

    method_name = "windows"
    caches_source_records = True  # adjacent windows share a record and its decoded frames

    def compute_properties(self) -> StageProperties:
        parent_properties = self.parent.properties
        is_constant = parent_properties.cardinality.has_constant_length and (
            not parent_properties.varies_by_epoch or self._has_constant_step_counts()
        )
        properties = super().compute_properties().with_cardinality(has_constant_length=is_constant)
        return properties.with_elements(is_mapped=True)

    def _has_constant_step_counts(self) -> bool:
        """Return whether the input at each position has the same step count in every epoch.

        The only augmentation that changes a source record's lengths is a crop that drops boxes.
        """
        if self.parent.properties.ordering.is_reshuffled:
            return False
        specs = self._get_input_features().values()
        return bool(specs) and not any(isinstance(spec, Boxes) for spec in specs)

    def _get_input_features(self) -> Features:
        """Return the specs of the inputs, or {} unless all are records with the same keys."""
        properties = self.parent.properties
        first_features, *other_features = (source.features or {} for source in properties.sources)
        has_same_keys = all(features.keys() == first_features.keys() for features in other_features)
        return first_features if properties.yields_source_records and has_same_keys else {}

    def _select_step_keys(self, episode: Mapping[str, Element]) -> list[str]:
        """Return the keys of `episode` that `keys` names, or else the detected step keys."""
        if self.keys is not None:
            return [key for name in self.keys for key in _expand_key_prefix(name, episode)]
        features = self._get_input_features()
        rlds_keys = [*filter(_is_rlds_step_key, episode)]
        feature_list_keys = [key for key, spec in features.items() if spec.layout.is_feature_list]
        variable_length_keys = [
            key
            for key, spec in features.items()
            if spec.layout.is_optional and not hasattr(spec, "default")
        ]
        non_scalar_keys = [key for key, value in episode.items() if has_rows(value)]
        return rlds_keys or feature_list_keys or variable_length_keys or non_scalar_keys

    def find_step_keys(self, result: Result) -> list[str]:
        """Return the step keys of the episodes in `result`."""
        if isinstance(result, Table) and (self.keys or any(map(_is_rlds_step_key, result.columns))):
            return self._select_step_keys(result.columns)  # only the names are needed
        first_episode = result.take(np.zeros(1, np.int64)).to_elements().items[0]
        if not isinstance(first_episode, Mapping):
            raise build_element_type_error(first_episode, self.method_name)
        return self._select_step_keys(first_episode)

    @functools.cached_property
    def _scanned_key(self) -> str | None:
        """A step key without frames, if the specs have one. It is cheap to decode, so a scan counts
        only its steps. The other step keys are checked when the windows are made."""
        features = self._get_input_features()
        for key in self._select_step_keys(dict.fromkeys(features)):
            spec = features.get(key)
            if isinstance(spec, VarLen | FeatureList) and not getattr(spec, "frame_spec", None):
                return key
        return None

    def get_scanned_keys(self) -> set[str] | None:
        return None if self._scanned_key is None else {self._scanned_key}

    def count_windows(self, step_counts: Ints) -> Ints:
        """Return the number of windows of episodes with `step_counts` steps."""
        last_starts = step_counts + sum(self.padding or ()) - self.size
        return np.where((last_starts >= 0) & (step_counts > 0), last_starts // self.stride + 1, 0)

    def extract_metadata(self, context: ExecutionContext, job: Job, result: Result) -> Metadata:
        keys = self.find_step_keys(result) if self._scanned_key is None else [self._scanned_key]
        return self.count_windows(_count_steps(job, result, keys))[:, None]

    def plan_outputs(
        self,
        context: ExecutionContext,
        epoch_key: int,
        index: OutputIndex,
        positions: Ints,
        read_options: ReadOptions,
    ) -> Job:
        has_source_records = self.parent.properties.yields_source_records
        # A source that skips errors decodes at once. Its columns must match the other sources'.
        can_defer = has_source_records and not self.parent.properties.skips_errors
        read_options = read_options._replace(
            defers_images=can_defer, defers_clips=can_defer, required_keys=None
        )
        job_fields = self.plan_expanded_inputs(context, epoch_key, index, positions, read_options)
        return _WindowJob(*job_fields, has_seed_independent_lengths=has_source_records, stage=self)

    def describe(self) -> str:
        keys = "" if self.keys is None else f", {'+'.join(self.keys)}"
        padding = f", pad={self.padding}" if self.padding else ""
        return f"windows({self.size}{keys}, stride={self.stride}{padding})"


def _is_rlds_step_key(key: object) -> bool:
    return str(key).startswith("steps/")


def _expand_key_prefix(name: str, episode: Mapping[str, Element]) -> list[str]:
    """Return the keys of `episode` that are `name` or nested under it, or else `[name]`."""
    return [key for key in episode if key == name or str(key).startswith(name + "/")] or [name]


def _count_steps(job: Job, result: Result, step_keys: list[str]) -> Ints:
    """Return the step count of each episode of `result`, on which all `step_keys` must agree."""
    if not step_keys:
        raise UsageError(
            "windows(): no key has a list of steps. Pass the keys that have steps as keys=."
        )
    lengths = np.array([get_value_lengths(result, key, "windows") for key in step_keys])
    step_counts: Ints = lengths[0]
    is_inconsistent = (lengths != step_counts).any(0)
    if is_inconsistent.any():
        row = int(np.argmax(is_inconsistent))
        pairs = zip(step_keys, lengths[:, row].tolist(), strict=True)
        examples_by_length = {length: f"{key!r} has {length}" for key, length in pairs}
        error = UsageError(
            "windows(): all step keys must have the same length, but "
            f"{format_name_list(examples_by_length.values())}. Pass only the keys that have an "
            "item for each step as keys=."
        )
        job.annotate_exception(error, "windows", row)
        raise error
    return step_counts


@dataclass
class _WindowJob(GroupingJob):
    """Takes one window from each member, which is an episode.

    In the functions below, `step_indices` has a row for each window, with the index of each of its
    steps in the episode. `episode_rows` has the row of each window's episode in the input column.
    """

    stage: Windows

    def execute(self, context: ExecutionContext) -> Result:
        stage = self.stage
        episodes = self.inner.execute(context)
        step_keys = stage.find_step_keys(episodes)
        step_counts = _count_steps(self.inner, episodes, step_keys)[self.member_rows]
        check_member_sizes(self, stage.count_windows(step_counts)[:, None], "windows")

        window_indices = self.member_details[:, :1]
        window_starts = window_indices * stage.stride - (stage.padding[0] if stage.padding else 0)
        unclipped_indices = window_starts + np.arange(stage.size)
        # Padding repeats the first or the last step.
        step_indices = unclipped_indices.clip(0, step_counts[:, None] - 1)
        mask = step_indices == unclipped_indices if stage.padding else None
        if not isinstance(episodes, Table):
            return self._take_from_elements(episodes.to_elements(), step_keys, step_indices, mask)

        decode_context = DecodeContext(parallel_for=context.run_parallel_loop)
        columns: Columns = {}
        for key, column in episodes.columns.items():
            if key in step_keys:
                columns[key] = _take_windows(column, self.member_rows, step_indices, decode_context)
            else:
                columns[key] = _take_episode_values(column, self.member_rows, decode_context)
        if mask is not None:
            columns[_MASK_KEY] = mask
        return Table(columns, len(self))

    def _take_from_elements(
        self, episodes: Elements, step_keys: list[str], step_indices: IntTable, mask: Array | None
    ) -> Elements:
        """Return the windows of `episodes` that are separate dicts, and not rows of a table."""
        windows = []
        for row, episode_row in enumerate(self.member_rows.tolist()):
            window = {}
            for key, value in episodes.items[episode_row].items():
                if key in step_keys:
                    steps = _take_steps(value, step_indices[row])
                    window[key] = _stack_steps(decode_if_deferred(steps))
                else:
                    window[key] = copy.copy(decode_if_deferred(value))
            if mask is not None:
                window[_MASK_KEY] = mask[row]
            windows.append(window)
        column_types = {
            key: column_type
            for key, column_type in episodes.column_types.items()
            if key not in step_keys
        }
        for key in step_keys:
            if isinstance(episodes.items[0][key], ArrayList):
                column_types[key] = ArrayList
        return Elements(windows, column_types)


def _take_steps(steps: Element, indices: Ints) -> Element:
    if type(steps) in (list, tuple):
        return [steps[index] for index in indices.tolist()]
    return steps[indices]


def _stack_steps(steps: Element) -> Element:
    """Return one array if `steps` is an `ArrayList` of one shape, and otherwise `steps`."""
    return steps.stack_if_uniform() if isinstance(steps, ArrayList) else steps


def _take_and_decode(values: Element, indices: Ints, decode_context: DecodeContext) -> Column:
    """Return a copy of `values[indices]`, with its images decoded."""
    selection: Element = values[indices]
    if has_encoded_images(selection):
        return decode_deferred_images(selection, decode_context)
    return ArrayList(map(np.copy, selection)) if isinstance(selection, ArrayList) else selection


def _take_windows(
    column: Column, episode_rows: Ints, step_indices: IntTable, decode_context: DecodeContext
) -> Column:
    """Return the column of windows for a step key."""
    if isinstance(column, np.ndarray):
        return column[episode_rows[:, None], step_indices]
    if not isinstance(column, Ragged):
        pairs = zip(episode_rows.tolist(), step_indices, strict=True)
        return ArrayList(column[row][indices] for row, indices in pairs)
    flat_indices = (column.offsets[episode_rows, None] + step_indices).ravel()
    steps = _take_and_decode(column.values, flat_indices, decode_context)
    window_count, window_size = step_indices.shape
    if isinstance(steps, np.ndarray):
        return steps.reshape(window_count, window_size, *steps.shape[1:])
    windows = Ragged(steps, np.arange(window_count + 1) * window_size)
    return ArrayList(map(_stack_steps, windows)) if isinstance(steps, ArrayList) else windows


def _take_episode_values(
    column: Column, episode_rows: Ints, decode_context: DecodeContext
) -> Column:
    """Return a copy of its episode's value for each window, for a key that is not a step key."""
    if isinstance(column, Ragged) and has_encoded_images(column.values):
        images = decode_deferred_images(column.values, decode_context)
        column = Ragged(images, column.offsets, column.present)
    return _take_and_decode(column, episode_rows, decode_context)


def create_windows_factory(
    size: int, keys: str | Sequence[str] | None, stride: int, pad: str | tuple[int, int] | None
) -> Callable[[Stage], Windows]:
    """Validate the arguments of windows(), and return a function that adds its stage."""
    size = validate_integer("size", size, 1)
    stride = validate_integer("stride", stride, 1)
    step_keys = _validate_keys(keys)
    padding = _validate_padding(pad, size)
    return lambda parent: Windows(parent, size, step_keys, stride, padding)


def _validate_keys(keys: object) -> tuple[str, ...] | None:
    if keys is None:
        return None
    if isinstance(keys, str):
        return (keys,)
    if isinstance(keys, Sequence) and all(isinstance(key, str) for key in keys):
        return tuple(keys)
    raise UsageError(f"keys must be a str or a list of str; got {keys!r:.60}.")


def _validate_padding(pad: object, size: int) -> tuple[int, int] | None:
    """Return the number of steps to add before and after each episode, or None for no padding."""
    if pad is None:
        return None
    if isinstance(pad, tuple | list) and len(pad) == 2:
        padding = validate_integer("pad[0]", pad[0]), validate_integer("pad[1]", pad[1])
        if max(padding) >= size:
            raise UsageError(
                f"both values of pad must be less than size={size}, or a window would contain only "
                f"padding; got {pad!r}."
            )
        return padding
    validate_choice("pad", pad, "start", "end", "both")
    count_before = 0 if pad == "end" else size - 1
    count_after = 0 if pad == "start" else size - 1
    return count_before, count_after
