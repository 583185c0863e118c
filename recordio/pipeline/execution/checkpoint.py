"""Converts the state of an iterator to a JSON object, and back.

The object has the keys of the pipeline's identity, and these. All are stored, and must not change.

    version    see `compatibility`
    pass       the epoch number
    position   the number of elements consumed since the start of the epoch, or since "origin"
    selection  [rank, checksum], if the data determines which records are at those positions
    lane       [rank, segment index, output offset], if each rank scans its own segments
    world      [world size, batch size], after distribute()
    origin     the `ResumeCursor` at which "world" last changed in this epoch, or None
"""

import reprlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from recordio.errors import UsageError
from recordio.formatting import format_name_list
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.source import UNBOUNDED
from recordio.pipeline.core.stage import DistributedConfig, ResumeCursor, Stage
from recordio.pipeline.core.traversal import compute_selection_checksums
from recordio.pipeline.distributed.distribute import (
    find_distribute_stage,
    find_segmented_stage,
    update_distribute_stage,
)
from recordio.pipeline.distributed.segments import SegmentOffsets
from recordio.pipeline.execution.compatibility import (
    LATEST_VERSION,
    get_state_version,
    restore_order,
    restore_sharding_policy,
)
from recordio.pipeline.execution.identity import (
    STAGES_KEY,
    PipelineIdentity,
    check_identity,
    describe_stages,
)
from recordio.pipeline.stages.batch import list_batch_stages
from recordio.types import Json

_VERSION_KEY = "version"
_EPOCH_NUMBER_KEY = "pass"
_POSITION_KEY = "position"
_SELECTION_KEY = "selection"
_SEGMENT_KEY = "lane"
_CONFIG_KEY = "world"
_CURSOR_KEY = "origin"

_CHECKSUM_MASK = (1 << 48) - 1  # exact in every JSON parser


class IteratorState(NamedTuple):
    """The progress of an iterator: `position` elements of `epoch` have been consumed.

    If the world size or batch size has changed during this epoch, `resume_cursor` is the part that
    was consumed before the change, and `position` counts from there.
    """

    epoch: int
    position: int = 0
    resume_cursor: ResumeCursor = None
    segment_offsets: SegmentOffsets | None = None
    checksum: int | None = None  # of the selection of the elements before `position`


def apply_resume_cursor(root: Stage, cursor: ResumeCursor) -> Stage:
    """Return the pipeline that yields the rest of an epoch after `cursor`."""
    config = _get_distributed_config(root)
    return root if cursor is None or config is None else root.resume_from(cursor, config)


def _get_distributed_config(root: Stage) -> DistributedConfig | None:
    """Return the pipeline's world size and per-rank batch size, or None without distribute()."""
    distribute_stage = find_distribute_stage(root)
    if distribute_stage is None:
        return None
    batch_sizes = (stage.batch_size for stage in list_batch_stages(root) if stage.is_per_rank)
    return DistributedConfig(distribute_stage.world_size, next(batch_sizes, None))


def _get_checksum_rank(root: Stage) -> int:
    """Return the rank to store with the checksum: 0, unless each rank scans its own segments."""
    stage = find_distribute_stage(root)
    return stage.rank if stage and stage.policy.segmented_stage else 0


# Saving


def serialize_state(
    root: Stage, identity: PipelineIdentity, iterator_state: IteratorState
) -> dict[str, Json]:
    """Return the JSON object for `iterator_state`. `identity` is the identity of `root`."""
    state: dict[str, Json] = {
        _VERSION_KEY: get_state_version(root),
        **identity,
        _EPOCH_NUMBER_KEY: iterator_state.epoch,
        _POSITION_KEY: iterator_state.position,
    }
    if iterator_state.checksum is not None:
        state[_SELECTION_KEY] = [_get_checksum_rank(root), iterator_state.checksum & _CHECKSUM_MASK]
    if stage_and_position := find_segmented_stage(root, iterator_state.position):
        stage, stage_position = stage_and_position
        offsets = iterator_state.segment_offsets or SegmentOffsets()
        state[_SEGMENT_KEY] = [stage.rank, *offsets.find_resume_point(stage_position)]
    if config := _get_distributed_config(root):
        state[_CONFIG_KEY] = list(config)
        state[_CURSOR_KEY] = iterator_state.resume_cursor
    return state


# Loading


def list_rank_states(state: Json) -> list[Json]:
    """Return the argument of `load_state_dict` as a list. Only per-rank keys may differ in it."""
    if not isinstance(state, list | tuple) or not state:
        return [state]
    per_rank_keys = dict.fromkeys((_SEGMENT_KEY, _SELECTION_KEY))
    common_parts = [
        {**rank_state, **per_rank_keys} if isinstance(rank_state, Mapping) else rank_state
        for rank_state in state
    ]
    for index, common_part in enumerate(common_parts):
        if common_part != common_parts[0]:
            raise UsageError(
                f"state[0] and state[{index}] were not saved at the same step of the same run."
            )
    return list(state)


def remove_segment_offsets(state: Json) -> Json:
    """Return `state` in a form that every rank can load, by scanning its segments again.

    This is for frameworks that save the state of only one rank.
    """
    config = _parse_config(state) if isinstance(state, Mapping) else None
    if config is None or config.world_size == 1:
        return state
    return {key: value for key, value in state.items() if key != _SEGMENT_KEY}


def restore_pipeline(root: Stage, state: Json) -> Stage:
    """Return the pipeline with the order and the sharding policy that `state` was saved with.

    The default policy depends on the world size and on where the files are, so it may have changed.
    """
    if not isinstance(state, Mapping):
        return root
    root = restore_order(root, state.get(_VERSION_KEY))
    saved_stages = state.get(STAGES_KEY)
    return restore_sharding_policy(root, lambda stage: describe_stages(stage) == saved_stages)


def deserialize_state(
    root: Stage,
    identity: PipelineIdentity,
    rank_states: list[Json],
    context: ExecutionContext,
    is_one_of_several_workers: bool,
) -> IteratorState:
    """Validate `rank_states`, and return the state from which the pipeline `root` continues.

    `identity` is the identity of `root`. Data that the validation scans is indexed in `context`.
    """
    state = rank_states[0]
    _check_state_format(state, identity)
    config = _get_distributed_config(root)
    saved_config = _parse_config(state) if config else None
    check_identity(root, identity, state)
    for key in (_EPOCH_NUMBER_KEY, _POSITION_KEY):
        if not _is_count(state[key]):
            raise _build_invalid_value_error(state, key)
    epoch, position = state[_EPOCH_NUMBER_KEY], state[_POSITION_KEY]
    if config and not (saved_config and _has_same_batching(config, saved_config)):
        raise _build_invalid_value_error(state, _CONFIG_KEY)
    is_same_config = saved_config == config
    cursor = state.get(_CURSOR_KEY) if config else None
    if is_one_of_several_workers and not (is_same_config and cursor is None):
        raise UsageError(
            "the state of a DataLoader worker can be loaded only with the world size and batch "
            "size that saved it. To change them, use recordio.torch.DataLoader and its state."
        )

    saved_root = _rebuild_saved_pipeline(root, state, saved_config) if saved_config else root
    offsets = _restore_segment_offsets(
        saved_root, context, epoch, position, rank_states, is_same_config
    )
    checksum = _verify_selection(saved_root, context, epoch, position, rank_states, is_same_config)
    length = saved_root.get_length(context, epoch, position)
    if length < position:
        raise UsageError(
            f"state[{_POSITION_KEY!r}] is {position:,}, which is past the end of the epoch, whose "
            f"length is {length:,}. Load the state unmodified."
        )
    if is_same_config:
        return IteratorState(epoch, position, cursor, offsets, checksum)

    # The current ranks divide the rest of the epoch, and count positions from 0.
    cursor = saved_root.get_cursor(context, epoch, position)
    if not root.properties.has_selection:
        return IteratorState(epoch, 0, cursor)
    checksum = _compute_checksum(apply_resume_cursor(root, cursor), context, epoch, 0)
    return IteratorState(epoch, 0, cursor, checksum=checksum)


def _check_state_format(state: Json, identity: PipelineIdentity) -> None:
    """Raise unless `state` is a mapping with all required keys and a supported version."""
    required_keys = {_VERSION_KEY, _EPOCH_NUMBER_KEY, _POSITION_KEY, *identity}
    if not isinstance(state, Mapping) or not required_keys <= state.keys():
        raise UsageError(
            "state must be the result of a recordio iterator's state_dict(); got "
            f"{reprlib.repr(state)}."
        )
    version = state[_VERSION_KEY]
    if type(version) is int and version > LATEST_VERSION:
        raise UsageError(
            f"state has version {version}, but the latest supported version is {LATEST_VERSION}. "
            "Upgrade recordio to load it."
        )
    if not _is_count(version, min_value=1):
        raise _build_invalid_value_error(state, _VERSION_KEY)


def _parse_config(state: Mapping[str, Json]) -> DistributedConfig | None:
    """Return the configuration that `state` was saved with, or None if it has none."""
    if _CONFIG_KEY not in state:
        return None
    match state[_CONFIG_KEY]:
        case [world_size, batch_size] if _is_count(world_size, min_value=1):
            if batch_size is None or _is_count(batch_size, min_value=1):
                return DistributedConfig(world_size, batch_size)
    raise _build_invalid_value_error(state, _CONFIG_KEY)


def _has_same_batching(config: DistributedConfig, saved_config: DistributedConfig) -> bool:
    """Return whether both configurations have a batch size, or neither has."""
    return (config.batch_size is None) == (saved_config.batch_size is None)


def _rebuild_saved_pipeline(
    root: Stage, state: Mapping[str, Json], saved_config: DistributedConfig
) -> Stage:
    """Return `root` with the configuration and the resume cursor that it had in `state`."""
    cursor = state.get(_CURSOR_KEY)
    if cursor is None and saved_config == _get_distributed_config(root):
        return root
    try:
        if cursor is None or (isinstance(cursor, list | tuple) and _has_only_counts(cursor)):
            return root.resume_from(cursor, saved_config)
    except (ValueError, TypeError, RecursionError):
        pass
    raise _build_invalid_value_error(state, _CURSOR_KEY)


def _restore_segment_offsets(
    root: Stage,
    context: ExecutionContext,
    epoch: int,
    position: int,
    rank_states: list[Json],
    is_same_config: bool,
) -> SegmentOffsets | None:
    """Store the saved segment offsets in `context`. With `is_same_config`, return this rank's.

    Another configuration requires the offsets of all ranks, to determine what they have consumed.
    """
    stage_and_position = find_segmented_stage(root, position)
    if stage_and_position is None:
        return None
    stage, stage_position = stage_and_position
    ranks = [stage.rank] if is_same_config else list(range(stage.world_size))
    restored_offsets = None
    for rank, offsets in _parse_segment_offsets(rank_states, ranks).items():
        # Lightning reduces the position by the steps that it prefetched, so it may be earlier.
        if offsets.output_offsets[0] <= stage_position:
            restored_offsets = stage.get_offsets(context, epoch, rank, offsets)
    return restored_offsets


def _parse_segment_offsets(rank_states: list[Json], ranks: list[int]) -> dict[int, SegmentOffsets]:
    """Return the offsets of `ranks`. If no state has any, the segments will be scanned again."""
    offsets_by_rank = {}
    for state in rank_states:
        if _SEGMENT_KEY not in state:
            continue
        match state[_SEGMENT_KEY]:
            case [rank, index, offset] if all(map(_is_count, (rank, index, offset))):
                offsets_by_rank[rank] = SegmentOffsets(index, offset)
            case _:
                raise _build_invalid_value_error(state, _SEGMENT_KEY)
    if not offsets_by_rank:
        return {}
    if not offsets_by_rank.keys() >= set(ranks):
        if len(ranks) == 1:
            required_state = f"the state of rank {ranks[0]}"
        else:
            required_state = "a list of all ranks' states, as the world size or batch size differs"
        saved_ranks = format_name_list(map(str, sorted(offsets_by_rank)))
        raise UsageError(
            "each rank of this infinite pipeline has its own state, and state is from rank "
            f"{saved_ranks}. Pass {required_state}. Alternatively, delete state[{_SEGMENT_KEY!r}] "
            "to scan the input again from the start of the epoch."
        )
    return {rank: offsets_by_rank[rank] for rank in ranks}


def _verify_selection(
    root: Stage,
    context: ExecutionContext,
    epoch: int,
    position: int,
    rank_states: list[Json],
    is_same_config: bool,
) -> int | None:
    """Raise if `root` now selects other records before `position` than when the states were saved.

    Return this rank's checksum, if `rank_states` contains it.
    """
    distribute_stage = find_distribute_stage(root)
    is_segmented = bool(distribute_stage and distribute_stage.policy.segmented_stage)
    checksums = {}
    for state in rank_states:
        match state.get(_SELECTION_KEY):
            case None:
                pass
            case [rank, checksum] if (
                _is_count(rank) and _is_count(checksum) and (is_segmented or rank == 0)
            ):
                checksums[rank] = checksum
            case _:
                raise _build_invalid_value_error(state, _SELECTION_KEY)

    current_rank = _get_checksum_rank(root)
    for rank, checksum in checksums.items():
        if rank != current_rank and is_same_config:
            continue  # that rank verifies its checksum itself
        rank_root = root if rank == current_rank else update_distribute_stage(root, rank=rank)
        if _compute_checksum(rank_root, context, epoch, position) != checksum:
            raise UsageError(
                f"state can't be resumed at position {position:,}, because the pipeline now "
                "selects other records before it. A function has changed or is nondeterministic, "
                "or a record has become corrupt. Restore the function or the data, or start the "
                f"next epoch with set_epoch({epoch + 1}). To resume although records may be "
                f"repeated or omitted, delete state[{_SELECTION_KEY!r}]."
            )
    return checksums.get(current_rank)


def _compute_checksum(root: Stage, context: ExecutionContext, epoch: int, position: int) -> int:
    checksums = compute_selection_checksums(root, context, epoch, np.array([position]))
    return int(checksums[0]) & _CHECKSUM_MASK


def _is_count(value: object, min_value: int = 0) -> bool:
    return type(value) is int and min_value <= value < UNBOUNDED


def _has_only_counts(value: object) -> bool:
    """Return whether `value` is a count, None, or a nested list of those."""
    if isinstance(value, list | tuple):
        return all(map(_has_only_counts, value))
    return value is None or _is_count(value)


def _build_invalid_value_error(state: Mapping[str, Json], key: str) -> UsageError:
    value = reprlib.repr(state.get(key))  # it may be long, or too deeply nested for repr()
    return UsageError(
        f"state[{key!r}] is corrupt: state_dict() does not return {value} for this pipeline."
    )
