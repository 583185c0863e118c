"""Functions that visit the stages of a pipeline, including the inputs of multi-input stages."""

from collections.abc import Callable, Iterator

import numpy as np

from recordio.kernels.permutation import hash_integers
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.stage import (
    DistributingStage,
    InputPrefix,
    MultiInputStage,
    SelectingStage,
    Stage,
)
from recordio.types import Ints


def iterate_stages(root: Stage) -> Iterator[Stage]:
    """Yield `root`, then all stages that it depends on, depth first."""
    yield root
    for stage in root.get_inputs():
        yield from iterate_stages(stage)


def map_stages(root: Stage, function: Callable[[Stage], Stage]) -> Stage:
    """Return the pipeline with `function` applied to each stage. Unchanged stages are shared."""
    inputs = tuple(map_stages(stage, function) for stage in root.get_inputs())
    if inputs == root.get_inputs():
        return function(root)
    if isinstance(root, MultiInputStage):
        return function(root.with_fields(inputs=inputs))
    return function(root.with_fields(parent=inputs[0]))


def replace_stage(root: Stage, old_stage: Stage, new_stage: Stage) -> Stage:
    """Return the pipeline with `new_stage` for `old_stage`, one of `root.list_stages()`."""
    if root is old_stage:
        return new_stage
    return root.with_fields(parent=replace_stage(root.parent, old_stage, new_stage))


def has_padding(root: Stage, context: ExecutionContext, epoch_key: int) -> bool:
    """Return whether distribute() may pad the epoch on any rank."""
    if not root.properties.distribution.is_distributed:
        return False
    if isinstance(root, DistributingStage):
        return root.has_padding(context, epoch_key)
    return has_padding(root.parent, context, epoch_key)


def compute_selection_checksums(
    root: Stage, context: ExecutionContext, epoch_key: int, counts: Ints
) -> Ints:
    """Return a checksum of the selection behind the first `count` elements, for each of `counts`.

    The selection is every choice of positions that depends on the data or on a user's function.
    `counts` is sorted and not empty. Checkpoints store the result, so it must not change.
    """
    if not root.properties.has_selection:
        return np.zeros(len(counts), np.int64)
    counts = _clip_counts(root, context, epoch_key, counts)
    if isinstance(root, SelectingStage):
        checksums, prefixes = root.hash_selection(context, epoch_key, counts)
    else:
        checksums = np.zeros(len(counts), np.int64)
        prefixes = root.get_input_prefixes(context, epoch_key, counts)
    for index, prefix in enumerate(prefixes):
        if len(prefix.counts) and prefix.stage.properties.has_selection:
            input_checksums = compute_selection_checksums(
                prefix.stage, context, prefix.epoch_key, prefix.counts
            )
            # The inputs of a zip share one epoch key, and equal checksums must not cancel.
            input_index = index if isinstance(root, MultiInputStage) else 0
            checksums[prefix.rows] ^= hash_integers(prefix.epoch_key ^ input_index, input_checksums)
    return checksums


def covers_one_epoch(root: Stage, context: ExecutionContext, epoch_key: int, count: int) -> bool:
    """Return whether the first `count` elements use one complete epoch of every finite input."""
    if not root.properties.cardinality.is_infinite:
        return root.get_length(context, epoch_key, count + 1) <= count
    inputs = root.get_inputs()
    if not any(stage.properties.cardinality.is_infinite for stage in inputs):
        return count >= root.estimate_period(context, epoch_key)
    counts = _clip_counts(root, context, epoch_key, np.array([count]))
    prefixes = root.get_input_prefixes(context, epoch_key, counts)
    if tuple(prefix.stage for prefix in prefixes) != inputs:  # they are the pipelines of segments
        prefixes = [InputPrefix(stage, epoch_key, counts) for stage in inputs]
    return all(
        covers_one_epoch(prefix.stage, context, prefix.epoch_key, int(prefix.counts.sum()))
        for prefix in prefixes
    )


def _clip_counts(stage: Stage, context: ExecutionContext, epoch_key: int, counts: Ints) -> Ints:
    """Return `counts`, limited to the length of the epoch."""
    max_count = int(counts[-1])
    if not max_count:
        return counts
    return np.minimum(counts, stage.get_length(context, epoch_key, max_count))
