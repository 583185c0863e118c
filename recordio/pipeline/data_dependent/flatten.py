"""The stages of flat_map() and unbatch().

Both methods add a `Map` that turns each element into a list, and a `Flatten` that yields its items.
"""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from recordio.errors import UsageError
from recordio.features.columns.containers import ArrayList, Ragged, StringColumn
from recordio.pipeline.core.column_types import ColumnTypes, get_column_type
from recordio.pipeline.core.composite_jobs import GroupingJob
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.job import Job
from recordio.pipeline.core.properties import StageProperties
from recordio.pipeline.core.results import Elements, Result, has_rows
from recordio.pipeline.core.source import ReadOptions
from recordio.pipeline.data_dependent.base import ExpandingStage
from recordio.pipeline.indexing.output_index import Metadata, OutputIndex
from recordio.pipeline.indexing.verification import check_member_sizes
from recordio.types import Element, Ints

# A batch() after unbatch() restores columns of these types.
_PRESERVED_COLUMN_TYPES = (Ragged, ArrayList, StringColumn)


class ExpandedElements(list[Element]):
    """The outputs of one input element, and the column types to use if they are batched."""

    column_types: ColumnTypes = {}


@dataclass(frozen=True)
class FlatMapFunction:
    """Calls a user function, and collects the elements that it returns or yields."""

    function: Callable[..., Iterable[Element]]

    def __call__(self, element: Element, **kwargs: object) -> ExpandedElements:
        outputs = self.function(element, **kwargs)
        if isinstance(outputs, Mapping | str | bytes) or not isinstance(outputs, Iterable):
            raise UsageError(
                "flat_map(): function must return a list of elements, or yield them; got "
                f"{type(outputs).__name__}. For a dict of columns, write .map(...).unbatch()."
            )
        return ExpandedElements(map(_copy_output, outputs))


def _copy_output(output: Element) -> Element:
    """Copy dicts and arrays, which outputs often share and a later map may modify in place."""
    if type(output) is dict:
        return {key: _copy_output(value) for key, value in output.items()}
    return output.copy() if type(output) is np.ndarray else output


def split_into_rows(batch: Element, name: str = "an element") -> ExpandedElements:
    """Return the rows of an array, or of a dict or tuple of arrays. `name` is for errors."""
    if not isinstance(batch, Mapping | tuple):
        if not has_rows(batch):
            raise UsageError(
                f"unbatch(): every value must have a batch axis, but {name} is a scalar. To repeat "
                "it for each row, use flat_map() or windows(1)."
            )
        return ExpandedElements(batch)
    columns = dict(batch.items() if isinstance(batch, Mapping) else enumerate(batch))
    rows_by_key = {key: split_into_rows(column, repr(key)) for key, column in columns.items()}
    if len(set(map(len, rows_by_key.values()))) > 1:
        lengths = {key: len(rows) for key, rows in rows_by_key.items()}
        raise UsageError(f"unbatch(): all values must have the same length; got {lengths}.")
    row_tuples = zip(*rows_by_key.values(), strict=True)
    if isinstance(batch, Mapping):
        elements = ExpandedElements(dict(zip(columns, row, strict=True)) for row in row_tuples)
    else:
        create_tuple = getattr(batch, "_make", tuple)  # preserves the class of a named tuple
        elements = ExpandedElements(map(create_tuple, row_tuples))
    elements.column_types = {
        key: rows.column_types for key, rows in rows_by_key.items() if rows.column_types
    }
    elements.column_types |= {
        key: get_column_type(column)
        for key, column in columns.items()
        if type(column) in _PRESERVED_COLUMN_TYPES
    }
    return elements


@dataclass(frozen=True, eq=False)
class Flatten(ExpandingStage):
    """Yields the items of the parent's `ExpandedElements`, which have one batch axis less."""

    description: str

    method_name = "flat_map"

    def compute_properties(self) -> StageProperties:
        properties = super().compute_properties()
        batch_depth = max(properties.elements.batch_depth - 1, 0)
        record_count = properties.elements.records_per_element if batch_depth else 1
        return properties.with_elements(
            batch_depth=batch_depth, records_per_element=record_count, is_bucketed=False
        )

    def get_scanned_keys(self) -> None:
        return None

    def extract_metadata(self, context: ExecutionContext, job: Job, result: Result) -> Metadata:
        return np.array([*map(len, result.to_elements().items)], np.int64)[:, None]

    def plan_outputs(
        self,
        context: ExecutionContext,
        epoch_key: int,
        index: OutputIndex,
        positions: Ints,
        read_options: ReadOptions,
    ) -> Job:
        job_fields = self.plan_expanded_inputs(context, epoch_key, index, positions, read_options)
        return _FlattenJob(*job_fields, has_seed_independent_lengths=False)

    def describe(self) -> str:
        return self.description


class _FlattenJob(GroupingJob):
    """Takes each output from its input's list. Dicts are copied, since the lists may be cached."""

    def execute(self, context: ExecutionContext) -> Result:
        lists = self.inner.execute(context).to_elements().items
        lengths = np.array([*map(len, lists)])[self.member_rows]
        check_member_sizes(self, lengths[:, None], Flatten.method_name)
        rows = self.member_rows.tolist()
        item_indices = self.member_details[:, 0].tolist()
        items = (lists[row][index] for row, index in zip(rows, item_indices, strict=True))
        elements = [copy.copy(item) if type(item) is dict else item for item in items]
        return Elements(elements, lists[0].column_types)
