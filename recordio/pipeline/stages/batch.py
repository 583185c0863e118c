"""The stage and job of batch() and padded_batch()."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from recordio.features.columns.indexing import select_spans
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.job import Job, RowSelection
from recordio.pipeline.core.offloadable_job import ElementFunction, OffloadableJob
from recordio.pipeline.core.padding import Padding
from recordio.pipeline.core.properties import StageProperties
from recordio.pipeline.core.results import Elements, Result
from recordio.pipeline.core.source import UNBOUNDED, ReadOptions
from recordio.pipeline.core.stage import DistributedConfig, InputPrefix, ResumeCursor, Stage
from recordio.pipeline.core.validity_mask import ValidityMaskJob
from recordio.types import Element, Ints

# A replacement for `Result.to_batches`, which is called with the result, bounds and padding.
Collator = Callable[[Result, list[int], Padding | None], list[Element]]


@dataclass
class BatchJob(OffloadableJob):
    """Collates batches. Batch `i` has the rows `bounds[i]:bounds[i + 1]` of `inner`."""

    bounds: list[int]
    padding: Padding | None = None
    collator: Collator | None = None

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def select_rows(self, rows: RowSelection) -> Job:
        if isinstance(rows, slice):
            inner_bounds = self.bounds[rows.start : rows.stop + 1]
            inner = self.inner.slice_rows(inner_bounds[0], inner_bounds[-1])
            bounds = [bound - inner_bounds[0] for bound in inner_bounds]
        else:
            inner_rows, offsets = select_spans(np.array(self.bounds), rows)
            inner = self.inner.select_rows(inner_rows)
            bounds = offsets.tolist()
        return BatchJob(inner, bounds, self.padding, self.collator)

    def get_seeds(self) -> Ints:
        return self.inner.get_seeds()[self.bounds[:-1]]

    def reseed(self, seeds: Ints) -> None:
        self.inner.reseed(np.repeat(seeds, np.diff(self.bounds)))

    def describe_origin(self) -> str:
        return f"the batch that starts with {self.inner.describe_origin()}"

    @property
    def runs_user_function(self) -> bool:  # type: ignore[override]
        """Whether the collator wraps a user's `collate_fn`, which it stores as `function`."""
        return getattr(self.collator, "function", None) is not None

    def map_functions(self, convert: Callable[[ElementFunction], ElementFunction]) -> "BatchJob":
        return replace(self, collator=self.collator and convert(self.collator))

    def transform_result(self, result: Result, context: ExecutionContext) -> Result:
        if result.skipped_mask is None:
            return Elements(self._collate_batches(result, self.bounds))
        # Remove the placeholders of skipped records. A batch with no valid row retains one, so that
        # later stages see the usual shapes, and is itself marked as skipped.
        batch_starts = np.array(self.bounds[:-1])
        is_retained = ~result.skipped_mask
        is_batch_skipped = ~np.logical_or.reduceat(is_retained, batch_starts)
        is_retained[batch_starts[is_batch_skipped]] = True
        bounds = np.concatenate(([0], np.cumsum(is_retained)))[self.bounds].tolist()
        batches = self._collate_batches(result.take(np.flatnonzero(is_retained)), bounds)
        return Elements(batches, skipped_mask=is_batch_skipped)

    def _collate_batches(self, result: Result, bounds: list[int]) -> list[Element]:
        if self.collator:
            return self.collator(result, bounds, self.padding)
        return result.to_batches(bounds, self.padding)


@dataclass(frozen=True, eq=False)
class Batch(Stage):
    """Combines each `batch_size` consecutive elements into one batch."""

    parent: Stage
    batch_size: int
    drop_remainder: bool
    padding: Padding | None = None
    collator: Collator | None = None  # set by the PyTorch loader

    def compute_properties(self) -> StageProperties:
        elements = self.parent.properties.elements
        return self.parent.properties.with_elements(
            records_per_element=elements.records_per_element * self.batch_size,
            batch_depth=elements.batch_depth + 1,
        )

    @property
    def supports_segments(self) -> bool:
        return not self.drop_remainder  # which would drop the end of every segment

    def get_length(self, context: ExecutionContext, epoch_key: int, limit: int = UNBOUNDED) -> int:
        input_limit = min(limit * self.batch_size, UNBOUNDED)
        input_count = self.parent.get_length(context, epoch_key, input_limit)
        full_batch_count, remainder = divmod(input_count, self.batch_size)
        has_partial_batch = remainder > 0 and not self.drop_remainder
        return full_batch_count + has_partial_batch

    def plan(
        self, context: ExecutionContext, epoch_key: int, positions: Ints, read_options: ReadOptions
    ) -> Job:
        batch_size = self.batch_size
        batch_indices = positions.tolist()
        input_limit = (max(batch_indices) + 1) * batch_size
        input_count = self.parent.get_length(context, epoch_key, input_limit)
        first_index = batch_indices[0]
        is_contiguous = batch_indices == list(range(first_index, first_index + len(batch_indices)))
        if is_contiguous:
            input_positions = np.arange(first_index * batch_size, min(input_limit, input_count))
            bounds = [*range(0, len(input_positions), batch_size), len(input_positions)]
        else:
            input_starts = positions * batch_size
            lengths = np.minimum(input_count - input_starts, batch_size)
            row_ends = np.cumsum(lengths)
            row_starts = row_ends - lengths
            row_to_position_offsets = np.repeat(input_starts - row_starts, lengths)
            input_positions = np.arange(row_ends[-1]) + row_to_position_offsets
            bounds = [0, *row_ends.tolist()]
        job = self.parent.plan(context, epoch_key, input_positions, read_options)

        properties = self.parent.properties
        # drop_remainder guarantees the batch size, so placeholders are masked instead of removed.
        # With on_error="skip", distribute() has always added the validity mask already.
        needs_mask = not (properties.distribution.is_distributed or properties.elements.is_batched)
        if self.drop_remainder and properties.skips_errors and needs_mask:
            job = ValidityMaskJob(job, np.ones(len(input_positions), bool))
        padding = self.padding
        if padding:
            padding = padding.with_features(source.features for source in properties.sources)
        return BatchJob(job, bounds, padding, self.collator)

    def get_input_prefixes(
        self, context: ExecutionContext, epoch_key: int, counts: Ints
    ) -> list[InputPrefix]:
        return [InputPrefix(self.parent, epoch_key, counts * self.batch_size)]

    @property
    def is_per_rank(self) -> bool:
        """Whether this is the first batch() after distribute(). Its size may change on resume."""
        properties = self.parent.properties
        return properties.distribution.is_distributed and not properties.elements.is_batched

    def describe(self) -> str:
        return self._format_call("per rank" if self.is_per_rank else self.batch_size)

    def describe_for_repr(self) -> str:
        return self._format_call(self.batch_size)

    def _format_call(self, size: int | str) -> str:
        method_name = "padded_batch" if self.padding else "batch"
        arguments = [str(size)]
        if self.drop_remainder:
            arguments.append("drop_remainder")
        if self.padding and self.padding.truncates:
            arguments.append("cut")
        return f"{method_name}({', '.join(arguments)})"

    def get_registry_key(self) -> None:
        return None

    def map_position_to_input(self, position: int) -> int:
        return position * self.batch_size

    def resume_from(self, cursor: ResumeCursor, config: DistributedConfig) -> Stage:
        size = config.batch_size if self.is_per_rank and config.batch_size else self.batch_size
        return self.with_fields(parent=self.parent.resume_from(cursor, config), batch_size=size)


def list_batch_stages(root: Stage) -> list[Batch]:
    """Return the batch() and padded_batch() stages of `root.list_stages()`."""
    return [stage for stage in root.list_stages() if isinstance(stage, Batch)]


def remove_final_batches(root: Stage) -> Stage:
    """Return the pipeline without the batch stages at its end that retain every element."""
    while isinstance(root, Batch) and not root.drop_remainder:
        root = root.parent
    return root
