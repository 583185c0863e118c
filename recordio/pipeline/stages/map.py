"""The stage and job of map(), and the function that one_hot() maps."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import DTypeLike

from recordio.errors import DataError, UsageError
from recordio.features.columns.containers import VALIDITY_MASK_KEY
from recordio.features.columns.nested import map_children
from recordio.features.images.boxes import list_per_object_keys
from recordio.formatting import format_suggestion
from recordio.kernels.permutation import derive_seed
from recordio.pipeline.core.column_types import MapInputs
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.job import Job
from recordio.pipeline.core.offloadable_job import ElementFunction, OffloadableJob
from recordio.pipeline.core.properties import StageProperties
from recordio.pipeline.core.results import Elements, Result, Table
from recordio.pipeline.core.source import ReadOptions
from recordio.pipeline.core.stage import Stage, Transformation
from recordio.pipeline.core.traversal import has_padding, iterate_stages, map_stages
from recordio.types import Element, Ints


class _MaskTrackingDict(dict[object, Element]):
    """A copy of an element that records whether a function has read its validity mask."""

    _was_mask_read = False

    def __getitem__(self, key: object) -> Element:
        self._was_mask_read |= key == VALIDITY_MASK_KEY
        return super().__getitem__(key)

    def get(self, key: object, default: Element = None) -> Element:
        return self[key] if key in self else default

    def validate_output(self, output: Element) -> Element:
        """Return a function's `output` without this wrapper, or raise if it ignored the mask.

        A dict is always valid, because `MapJob` adds the mask to it.
        """
        if isinstance(output, dict):
            return self._remove_wrapper(output)
        mask = super().get(VALIDITY_MASK_KEY)  # None if the function has popped it
        items = output if isinstance(output, tuple | list) else ()
        is_mask_returned = any(
            item is mask or (isinstance(item, dict) and VALIDITY_MASK_KEY in item) for item in items
        )
        if not (self._was_mask_read or mask is None or is_mask_returned):
            raise UsageError(
                f"map(): the function drops the validity mask {VALIDITY_MASK_KEY!r}, so padding "
                f"would count as data. Return batch[{VALIDITY_MASK_KEY!r}] too, or use "
                "distribute(remainder='drop')."
            )
        return self._remove_wrapper(output)

    def _remove_wrapper(self, value: Element) -> Element:
        """Replace `self` in `value` with a dict, since frameworks don't traverse subclasses."""
        if value is self:
            return dict(self)
        children = value.values() if type(value) is dict else value
        if isinstance(value, dict | tuple | list) and any(child is self for child in children):
            return map_children(self._remove_wrapper, value)
        return value


def _get_mask_container(element: Element) -> Mapping[object, Element]:
    """Return the dict that may have a validity mask: `element`, or its first item after zip()."""
    container = element[0] if type(element) is tuple and element else element
    return container if isinstance(container, dict) else {}


@dataclass
class MapJob(OffloadableJob):
    """Calls `function` on each element, and copies the validity mask to outputs that are dicts.

    `Map` documents the fields that it has too.

    has_padding: some rank has padding, so `function` must read or return the validity mask.
    per_object_keys: the keys that have one value for each object of an image, such as boxes.
    """

    function: Callable[..., Element]
    seed: int | None
    is_columnwise: bool
    has_padding: bool = False
    runs_user_function: bool = False
    per_object_keys: Collection[str] = ()

    @property
    def can_offload(self) -> bool:  # type: ignore[override]
        return self.runs_user_function or self.is_columnwise

    def map_functions(self, convert: Callable[[ElementFunction], ElementFunction]) -> "MapJob":
        return replace(self, function=convert(self.function))

    def transform_result(self, result: Result, context: ExecutionContext) -> Result:
        if self.is_columnwise and isinstance(result, Table):
            return replace(result, columns=self.function(result.columns))
        elements = result.to_elements()
        seeds = self.get_seeds().tolist() if self.seed is not None else []
        inputs = MapInputs(elements.items, elements.column_types, self.per_object_keys)
        outputs = []
        for row, element in enumerate(elements.items):
            context.raise_if_cancelled()
            container = _get_mask_container(element)
            tracker = None
            if self.has_padding and VALIDITY_MASK_KEY in container:
                tracker = _MaskTrackingDict(container)
                element = tracker if container is element else (tracker, *element[1:])
            mask = container.get(VALIDITY_MASK_KEY)
            try:
                if self.seed is None:
                    output = self.function(element)
                else:
                    rng = np.random.default_rng((seeds[row], self.seed))
                    output = self.function(element, rng=rng)
            except Exception as error:
                self.annotate_exception(error, "map", row)
                raise
            if tracker is not None:
                output = tracker.validate_output(output)
            if mask is not None and isinstance(output, dict) and VALIDITY_MASK_KEY not in output:
                output = {**output, VALIDITY_MASK_KEY: mask}
            outputs.append(output)
        return Elements(outputs, inputs.infer_column_types(outputs), elements.skipped_mask)


@dataclass(frozen=True, eq=False)
class Map(Stage):
    """Applies `function` to each element.

    description: the result of `describe`.
    seed: None, unless the function takes a random generator as `rng`.
    is_columnwise: the function also accepts a dict of columns, and transforms all rows at once.
    is_user_function: the function is not the library's, so it is worth offloading to a process.
    """

    parent: Stage
    function: Callable[..., Element]
    description: str
    seed: int | None = None
    is_columnwise: bool = False
    is_user_function: bool = False

    commutes_with = (
        Transformation.SHARD_ORDER | Transformation.GLOBAL_SHUFFLE | Transformation.BUFFER_SHUFFLE
    )

    def compute_properties(self) -> StageProperties:
        elements = self.parent.properties.elements
        return self.parent.properties.with_elements(
            is_mapped=elements.is_mapped or not self.is_columnwise,
            is_stochastic=elements.is_stochastic or self.seed is not None,
            calls_user_function=elements.calls_user_function or self.is_user_function,
        )

    @property
    def supports_segments(self) -> bool:
        return True

    def map_position_to_input(self, position: int) -> int:
        return position

    def get_registry_key(self) -> None:
        return None

    def plan(
        self, context: ExecutionContext, epoch_key: int, positions: Ints, read_options: ReadOptions
    ) -> Job:
        seed = self.seed
        if seed is not None:  # two maps with the same seed must draw different numbers
            map_count = sum(isinstance(stage, Map) for stage in self.list_stages())
            seed = derive_seed(seed, map_count)
        if read_options.required_keys is not None:  # the function may read any key
            read_options = read_options._replace(required_keys=None)
        job = self.parent.plan(context, epoch_key, positions, read_options)
        sources = self.properties.sources
        object_keys = [key for source in sources for key in list_per_object_keys(source.features)]
        return MapJob(
            job,
            self.function,
            seed,
            self.is_columnwise,
            has_padding=has_padding(self.parent, context, epoch_key),
            runs_user_function=self.is_user_function,
            per_object_keys=object_keys,
        )

    def describe(self) -> str:
        return self.description


def list_map_stages(root: Stage) -> list[Map]:
    """Return the `Map` stages of a pipeline, including those in the inputs of other stages."""
    return [stage for stage in iterate_stages(root) if isinstance(stage, Map)]


def wrap_user_functions(root: Stage, wrap: Callable[[ElementFunction], ElementFunction]) -> Stage:
    """Return the pipeline with `wrap(function)` for each function of map() and flat_map()."""

    def wrap_stage(stage: Stage) -> Stage:
        if isinstance(stage, Map) and stage.is_user_function:
            return stage.with_fields(function=wrap(stage.function))
        return stage

    return map_stages(root, wrap_stage)


@dataclass(frozen=True)
class OneHot:
    """Replaces the labels at `key` of a record or batch with vectors of `class_count` values."""

    key: str
    class_count: int
    dtype: DTypeLike

    def __call__(self, element: Element) -> dict[str, Element]:
        if not isinstance(element, Mapping) or self.key not in element:
            available_keys = element if isinstance(element, Mapping) else ()
            suggestion = format_suggestion(self.key, available_keys)
            raise UsageError(f"one_hot(): the element has no key {self.key!r}.{suggestion}")
        labels = element[self.key]
        if not isinstance(labels, np.ndarray | np.number | int | float):
            raise UsageError(
                f"one_hot(): key {self.key!r} must contain numbers of a fixed shape; "
                f"got {type(labels).__name__}."
            )
        is_class = np.asarray(labels)[..., None] == np.arange(self.class_count)
        is_valid = is_class.any(-1)
        if not is_valid.all():
            invalid_label = np.asarray(labels)[~is_valid].flat[0]
            raise DataError(
                f"one_hot(): key {self.key!r} must contain labels from 0 to "
                f"{self.class_count - 1}; got {invalid_label}."
            )
        return {**element, self.key: is_class.astype(self.dtype)}
