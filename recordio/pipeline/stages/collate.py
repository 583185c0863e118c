"""Collates batches as PyTorch's DataLoader does, without importing PyTorch in worker processes."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from recordio.errors import UsageError
from recordio.pipeline.core.padding import Padding
from recordio.pipeline.core.results import Elements, Result
from recordio.pipeline.core.stage import Stage
from recordio.pipeline.core.traversal import replace_stage
from recordio.pipeline.stages.batch import list_batch_stages
from recordio.types import Element

CollateFunction = Callable[[list[Element]], Element]


@dataclass(frozen=True)
class _LoaderCollator:
    """Collates with a user's `collate_fn`. Without one, it treats a list of arrays as a tuple."""

    function: CollateFunction | None

    def __call__(self, result: Result, bounds: list[int], padding: Padding | None) -> list[Element]:
        if self.function:
            items = result.to_elements().items
            return [self.function(items[span]) for span in map(slice, bounds, bounds[1:])]
        if isinstance(result, Elements) and result.items and _contains_field_list(result.items[0]):
            result = replace(result, items=list(map(_convert_field_lists, result.items)))
        return result.to_batches(bounds, padding)


def _is_field_list(value: Element) -> bool:
    """Return True for a list that contains an array, like `[image, label]`, but not token ids."""
    return type(value) is list and any(getattr(item, "ndim", 0) for item in value)


def _contains_field_list(value: Element) -> bool:
    return _is_field_list(value) or (type(value) is tuple and any(map(_contains_field_list, value)))


def _convert_field_lists(value: Element) -> Element:
    """Return `value` with its field lists as tuples, whose items are batched separately."""
    has_fields = type(value) is tuple or _is_field_list(value)
    return tuple(map(_convert_field_lists, value)) if has_fields else value


def apply_collate_fn(root: Stage, function: CollateFunction | None) -> Stage:
    """Return the pipeline with its last batch() collated by `function`, or by PyTorch's rules."""
    batch_stages = list_batch_stages(root)
    if not batch_stages:
        if function:
            raise UsageError(
                "collate_fn requires a batch size, but the dataset has no batch(). "
                "Add .batch(size)."
            )
        return root
    last_batch = batch_stages[-1]
    if function and last_batch.padding:
        raise UsageError(
            "collate_fn cannot be combined with padded_batch(), since it replaces the padding. "
            "Use .batch(size) instead."
        )
    if not (function or last_batch.properties.elements.is_mapped):
        return root
    collated_batch = last_batch.with_fields(collator=_LoaderCollator(function))
    return replace_stage(root, last_batch, collated_batch)
