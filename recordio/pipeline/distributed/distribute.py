"""distribute(): the stage that yields one rank's part of each epoch."""

import functools
from dataclasses import dataclass, replace

from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.job import Job
from recordio.pipeline.core.properties import StageProperties
from recordio.pipeline.core.source import UNBOUNDED, ReadOptions
from recordio.pipeline.core.stage import (
    DistributedConfig,
    DistributingStage,
    InputPrefix,
    ResumeCursor,
    Stage,
    Transformation,
)
from recordio.pipeline.core.traversal import replace_stage
from recordio.pipeline.core.validity_mask import ValidityMaskJob
from recordio.pipeline.distributed.segments import SegmentedStage, as_segmented_stage
from recordio.pipeline.distributed.sharding_policy import ShardingPolicy, list_policies
from recordio.types import Ints


@dataclass(frozen=True, eq=False)
class Distribute(DistributingStage):
    """The elements that the sharding policy assigns to `rank`, with their validity mask."""

    parent: Stage
    rank: int
    world_size: int
    pads: bool  # remainder="pad"
    detects_rank: bool = False  # from the launcher, whenever the dataset is used
    has_late_seed: bool = False  # a shuffle with an explicit seed was moved before this stage
    restored_policy: ShardingPolicy | None = None  # from a loaded state; it replaces the default

    commutes_with = ~Transformation.NONE

    @functools.cached_property
    def policy(self) -> ShardingPolicy:
        if self.restored_policy is None:
            return self.list_policies()[0]
        return replace(
            self.restored_policy, parent=self.parent, rank=self.rank, world_size=self.world_size
        )

    def list_policies(self) -> list[ShardingPolicy]:
        """Return the default policy, and then the others that a saved state may have used."""
        return list_policies(self.parent, self.rank, self.world_size, self.pads)

    def compute_properties(self) -> StageProperties:
        properties = self.parent.properties.with_distribution(is_distributed=True)
        if self.world_size == 1:
            return properties
        is_segmented = self.policy.segmented_stage is not None
        return properties.to_partition().with_distribution(is_segmented=is_segmented)

    def get_length(self, context: ExecutionContext, epoch_key: int, limit: int = UNBOUNDED) -> int:
        return self.policy.get_length(context, epoch_key, limit)

    def has_padding(self, context: ExecutionContext, epoch_key: int) -> bool:
        return self.policy.has_padding(context, epoch_key)

    def plan(
        self, context: ExecutionContext, epoch_key: int, positions: Ints, read_options: ReadOptions
    ) -> Job:
        job, validity_mask = self.policy.plan(context, epoch_key, positions, read_options)
        if self.pads or self.properties.skips_errors:
            return ValidityMaskJob(job, validity_mask, self.properties.elements.is_batched)
        return job

    def get_input_prefixes(
        self, context: ExecutionContext, epoch_key: int, counts: Ints
    ) -> list[InputPrefix]:
        return [self.policy.get_input_prefix(context, epoch_key, counts)]

    def describe(self) -> str:
        return f"distribute({'pad' if self.pads else 'drop'}{self.policy.checkpoint_text})"

    def describe_for_repr(self) -> str:
        return self.describe().replace("(", f"({self.rank}, {self.world_size}, ")

    def get_registry_key(self) -> str:
        """Ranks that are simulated in one process count their epochs separately, like real ones."""
        return f"rank {self.rank} of {self.world_size}"

    def get_cursor(self, context: ExecutionContext, epoch_key: int, position: int) -> ResumeCursor:
        return self.policy.get_cursor(context, epoch_key, position)

    def resume_from(self, cursor: ResumeCursor, config: DistributedConfig) -> Stage:
        policy = self.policy.resume_from(cursor)
        return replace(self, world_size=config.world_size, restored_policy=policy)


def find_distribute_stage(root: Stage) -> Distribute | None:
    return next((stage for stage in root.list_stages() if isinstance(stage, Distribute)), None)


def update_distribute_stage(root: Stage, **changes: object) -> Stage:
    """Return the pipeline with `changes` applied to the fields of its `Distribute` stage."""
    stage = find_distribute_stage(root)
    assert stage
    return replace_stage(root, stage, stage.with_fields(**changes))


def find_segmented_stage(root: Stage, position: int = 0) -> tuple[SegmentedStage, int] | None:
    """Return the `SegmentedStage` that `root` consumes in order, and its position at `position`."""
    stage = root
    while (input_position := stage.map_position_to_input(position)) is not None:
        stage, position = stage.parent, input_position
    if isinstance(stage, Distribute):
        segmented_stage = stage.policy.segmented_stage
    else:
        segmented_stage = as_segmented_stage(stage)
    return (segmented_stage, position) if segmented_stage else None
