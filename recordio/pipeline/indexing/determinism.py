"""Checks for the stages that need the same selection in several processes or epochs."""

from recordio.errors import UsageError
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.stage import Stage
from recordio.pipeline.core.traversal import iterate_stages
from recordio.pipeline.indexing.indexed_stage import IndexedStage
from recordio.pipeline.indexing.verification import DETERMINISM_ADVICE


def check_reproducible(root: Stage, context: ExecutionContext, method_name: str) -> None:
    """Raise if the processes that partition an epoch of `root` would select different positions.

    An infinite dataset is exempt, since it has no length and no complete epoch to agree on.
    """
    cardinality = root.properties.cardinality
    if cardinality.is_infinite or not cardinality.is_data_dependent:
        return
    for stage in iterate_stages(root):
        if isinstance(stage, IndexedStage) and not stage.is_reproducible(context):
            raise UsageError(
                f"{stage.describe()} selects other elements when it runs again, so the processes "
                f"of {method_name} would repeat some elements and omit others. {DETERMINISM_ADVICE}"
            )


def check_deterministic(
    root: Stage, context: ExecutionContext, epoch_key: int, method_name: str
) -> None:
    """Raise if a position of `root` should identify one element in all epochs, but does not."""
    cardinality = root.properties.cardinality
    has_constant_selection = cardinality.is_data_dependent and cardinality.has_constant_length
    if cardinality.is_infinite or not has_constant_selection:
        return
    # This completes the output indexes, which compares them with those of the previous epoch.
    root.get_length(context, epoch_key)
    if root.is_deterministic(context):
        return
    for stage in iterate_stages(root):
        if not isinstance(stage, IndexedStage):
            continue
        if stage.has_changed_selection or not stage.is_reproducible(context):
            raise UsageError(
                f"{method_name} refers to elements by position, but {stage.describe()} selects "
                f"other elements when it runs again. Call {method_name} first, or add cache() "
                "before it to keep the first selection."
            )
