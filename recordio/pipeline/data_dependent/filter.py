"""The stage of filter(), which indexes the positions that its predicate accepts."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.job import Job
from recordio.pipeline.core.results import Result
from recordio.pipeline.core.source import ReadOptions
from recordio.pipeline.data_dependent.base import DataDependentStage
from recordio.pipeline.data_dependent.lazy_records import LazyRecords
from recordio.pipeline.data_dependent.strict_text import make_strict
from recordio.pipeline.indexing.output_index import Metadata, OutputIndex
from recordio.types import Element, Ints


@dataclass(frozen=True, eq=False)
class Filter(DataDependentStage):
    """Yields the elements that `predicate` accepts.

    The metadata of an input is 1 if it is accepted, and otherwise 0. The index array "accepted" has
    the input position of each output.
    """

    predicate: Callable[[Element], object]
    description: str
    accessed_keys: set[str] = field(default_factory=set)  # that the predicate has read so far

    method_name = "filter"
    is_filter = True

    def get_predicates(self) -> list[Callable[..., object]]:
        return [self.predicate]

    def get_scanned_keys(self) -> set[str]:
        return self.accessed_keys

    def extract_metadata(self, context: ExecutionContext, job: Job, result: Result) -> Metadata:
        properties = self.parent.properties
        is_accepted: list[bool] = []
        if properties.yields_source_records and not properties.skips_errors:
            records = LazyRecords(context, job, result, self.accessed_keys)
            is_accepted += records.probe_predicate(self.predicate)
            elements: list[Element] = records.create_dicts()[len(is_accepted) :]
        else:
            # This copies each dict, so that the predicate cannot modify a cached element.
            elements = [*map(make_strict, result.to_elements().items)]
        try:
            is_accepted.extend(map(bool, map(self.predicate, elements)))
            if len(is_accepted) < len(result):
                raise StopIteration  # from the predicate; `extend` has suppressed it
        except Exception as error:
            job.annotate_exception(error, self.method_name, len(is_accepted))
            raise
        return np.array(is_accepted, np.int64)[:, None]

    def update_index(self, index: OutputIndex, metadata: Metadata, use_counts: Ints) -> None:
        index.append_values("accepted", np.flatnonzero(use_counts) + index.input_count)
        index.output_count += int(use_counts.sum())

    def get_members(self, index: OutputIndex, start: int, stop: int) -> tuple[Ints, Ints]:
        return index["accepted"][start:stop], np.arange(start, stop)

    def plan_outputs(
        self,
        context: ExecutionContext,
        epoch_key: int,
        index: OutputIndex,
        positions: Ints,
        read_options: ReadOptions,
    ) -> Job:
        input_positions = index["accepted"][positions]
        return self.plan_inputs(context, epoch_key, index, input_positions, read_options)

    def describe(self) -> str:
        return self.description
