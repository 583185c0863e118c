"""The job that adds the validity mask, which is the key `_valid`."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from recordio.errors import UsageError
from recordio.features.columns.containers import VALIDITY_MASK_KEY
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.job import Job, RowSelection
from recordio.pipeline.core.offloadable_job import OffloadableJob
from recordio.pipeline.core.results import Elements, Result, Table, count_rows
from recordio.types import Array, Element


@dataclass
class ValidityMaskJob(OffloadableJob):
    """Adds `mask`, which is False for padding. It also becomes False for skipped records."""

    mask: Array
    is_batched: bool = False  # then each row of an element gets that element's value

    def select_rows(self, rows: RowSelection) -> Job:
        return ValidityMaskJob(self.inner.select_rows(rows), self.mask[rows], self.is_batched)

    def transform_result(self, result: Result, context: ExecutionContext) -> Result:
        mask = self.mask.copy() if result.skipped_mask is None else self.mask & ~result.skipped_mask
        if isinstance(result, Table):
            return Table({**result.columns, VALIDITY_MASK_KEY: mask}, len(result))
        elements = result.to_elements()
        return Elements(list(map(self._add_mask, elements.items, mask)), elements.column_types)

    def _add_mask(self, element: Element, is_valid: np.bool_) -> Element:
        if isinstance(element, Mapping):
            row_count = count_rows(element) if self.is_batched else None
            if row_count is None:
                return {**element, VALIDITY_MASK_KEY: is_valid}
            row_mask = np.full(row_count, is_valid) & element.get(VALIDITY_MASK_KEY, True)
            return {**element, VALIDITY_MASK_KEY: row_mask}
        is_nonempty_tuple = type(element) is tuple and len(element) > 0
        if is_nonempty_tuple and all(isinstance(part, Mapping) for part in element):  # from zip()
            return tuple(self._add_mask(part, is_valid) for part in element)
        raise UsageError(
            f"Only a dict can carry the validity mask {VALIDITY_MASK_KEY!r}; got an element of "
            f"type {type(element).__name__}. Return dicts from map(), or move it after batch()."
        )
