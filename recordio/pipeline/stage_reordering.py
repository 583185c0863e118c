"""Inserts a transformation earlier in a pipeline than it was called, where that is equivalent."""

from collections.abc import Callable

from recordio.errors import UsageError
from recordio.pipeline.core.stage import SourceStage, Stage, Transformation
from recordio.pipeline.stages.slicing import merge_stride_into_source

StageFactory = Callable[[Stage], Stage]  # creates a stage from its parent


def insert_before_distribute(
    root: Stage,
    method_name: str,
    create_stage: StageFactory,
    transformation: Transformation | None = None,
) -> Stage:
    """Return the pipeline with a new stage that all ranks must share.

    If the pipeline is distributed, the stage is inserted before distribute(). That requires every
    stage from there on to commute with `transformation`.
    """
    if not root.properties.distribution.is_distributed:
        return create_stage(root)
    if transformation is None or transformation not in root.commutes_with:
        raise UsageError(
            "it can't come after distribute() in this pipeline, because the ranks would disagree "
            f"on their step counts or states. Write .{method_name}(...).distribute(...)."
        )
    parent = insert_before_distribute(root.parent, method_name, create_stage, transformation)
    return root.with_fields(parent=parent)


def insert_early(root: Stage, create_stage: StageFactory, transformation: Transformation) -> Stage:
    """Return the pipeline with a new stage, before the last stages that commute with it."""
    if transformation not in root.commutes_with:
        return create_stage(root)
    return root.with_fields(parent=insert_early(root.parent, create_stage, transformation))


def update_shard_order(root: Stage, method_name: str, **changes: object) -> Stage:
    """Return the pipeline with `changes` applied to the fields of its source stage."""
    root = merge_stride_into_source(root)
    if isinstance(root, SourceStage):
        return root.with_fields(**changes)
    if Transformation.SHARD_ORDER not in root.commutes_with:
        raise UsageError(
            f"it orders whole shards, but {root.describe()} has already removed the shard "
            f"boundaries. Call it first: Dataset(...).{method_name}(...)."
        )
    return root.with_fields(parent=update_shard_order(root.parent, method_name, **changes))
