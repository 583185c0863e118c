"""Reproduces the order of elements that a stored checkpoint was saved with.

A state is saved with version 1, unless its pipeline's order differs from that of the releases
before version 2. A state of version 1 always resumes in the order of those releases, in which:

- mix() stopped at its first exhausted input.
- No segment spanned several epochs of a repeat.

A state of any version may also have been saved with a sharding policy other than the default.
"""

from collections.abc import Callable

from recordio.pipeline.core.stage import Stage
from recordio.pipeline.core.traversal import iterate_stages, map_stages
from recordio.pipeline.distributed.distribute import find_distribute_stage, update_distribute_stage
from recordio.pipeline.distributed.segment_layout import find_segment_layout
from recordio.pipeline.stages.mix import continues_past_first_input, stop_at_first_input
from recordio.pipeline.stages.repeat import end_segments_at_epochs

LATEST_VERSION = 2


def get_state_version(root: Stage) -> int:
    """Return 2 if the order of this pipeline differs from the one that version 1 implies."""
    for stage in iterate_stages(root):
        layout = find_segment_layout(stage)
        can_span_epochs = layout is not None and layout.grouped_repeat_index is not None
        if can_span_epochs or continues_past_first_input(stage):
            return 2
    return 1


def restore_order(root: Stage, version: object) -> Stage:
    """Return the pipeline with the order that a state of `version` implies."""
    if version != 1 or get_state_version(root) == 1:
        return root
    return map_stages(root, lambda stage: end_segments_at_epochs(stop_at_first_input(stage)))


def restore_sharding_policy(root: Stage, matches_state: Callable[[Stage], bool]) -> Stage:
    """Return the pipeline with the policy for which `matches_state` is true, or else `root`."""
    distribute_stage = find_distribute_stage(root)
    if distribute_stage is None or matches_state(root):
        return root
    candidates = (
        update_distribute_stage(root, restored_policy=policy)
        for policy in distribute_stage.list_policies()
    )
    return next(filter(matches_state, candidates), root)
