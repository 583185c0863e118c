"""Compares labels before and after a map, to find class names that are no longer valid."""

from __future__ import annotations

import copy
import itertools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from recordio.errors import UsageError
from recordio.features.images.mask import Mask
from recordio.features.schema import Features
from recordio.formatting import format_name_list
from recordio.pipeline.core.stage import Stage
from recordio.pipeline.data_dependent.flatten import ExpandedElements
from recordio.pipeline.saving.provenance import Row
from recordio.pipeline.stages.map import wrap_user_functions
from recordio.types import Array, Element

_LABEL_KEY_PATTERN = re.compile(r"(.*[/_])?labels?")
_UNLABELED = -1
_IGNORED_PIXEL = 255  # the conventional value for mask pixels that have no class


def find_label_keys(features: Features) -> list[str]:
    """Return the columns that hold class IDs: the labels or, if there are none, the masks."""
    label_keys = [
        key for key, spec in features.items() if _LABEL_KEY_PATTERN.fullmatch(spec.key or key)
    ]
    return label_keys or [key for key, spec in features.items() if isinstance(spec, Mask)]


@dataclass
class LabelChanges:
    """The effect of a `map` on the class IDs of the records that were compared."""

    unchanged: set[int] = field(default_factory=set)  # retained in at least one record
    replaced: set[int] = field(default_factory=set)  # replaced in at least one record
    introduced: set[int] = field(default_factory=set)  # returned for a record that lacked them

    def update(self, other: LabelChanges) -> None:
        self.unchanged |= other.unchanged
        self.replaced |= other.replaced
        self.introduced |= other.introduced

    def add_rows(self, key: str, old_rows: Sequence[Row], new_rows: Sequence[Row]) -> None:
        """Compare the label `key` of one record, or of a batch whose rows may have moved."""
        if not new_rows or (old_labels := _collect_labels(old_rows, key)) is None:
            return
        new_keys = [key] if key in new_rows[0] else _find_new_keys(key, old_rows[0], new_rows[0])
        columns = (_collect_labels(new_rows, new_key) for new_key in new_keys)
        candidates = [labels for labels in columns if labels is not None]
        if any(np.array_equal(labels, old_labels) for labels in candidates):
            self.unchanged |= _find_distinct_labels(old_labels)
        elif candidates:
            self._add_changed_labels(old_labels, candidates[0])

    def _add_changed_labels(self, old_labels: Array, new_labels: Array) -> None:
        old_set, new_set = _find_distinct_labels(old_labels), _find_distinct_labels(new_labels)
        if len(old_labels) != len(new_labels):
            if new_set - old_set:  # else labels were only dropped or repeated
                self.replaced |= old_set - new_set
        elif not np.array_equal(np.sort(old_labels), np.sort(new_labels)):  # else only reordered
            self.unchanged |= _find_distinct_labels(old_labels[old_labels == new_labels])
            is_ignored = (new_labels == _UNLABELED) | (new_labels == _IGNORED_PIXEL)
            self.replaced |= _find_distinct_labels(
                old_labels[(old_labels != new_labels) & ~is_ignored]
            )
        self.introduced |= new_set - old_set - {_UNLABELED, _IGNORED_PIXEL}

    def check_class_names(self, class_names: Sequence[str]) -> None:
        """Raise `UsageError` if `class_names` may no longer describe the labels.

        Correcting the labels of some records is valid. Replacing every label of a class is not.
        """
        valid_labels = set(range(len(class_names)))
        if renumbered := sorted((self.replaced - self.unchanged) & valid_labels):
            names = format_name_list(repr(class_names[label]) for label in renumbered)
            reason = f"map() changed the label of every record of {names}"
        elif invalid_labels := sorted(self.introduced - valid_labels):
            reason = f"map() returned the label {invalid_labels[0]}"
        else:
            return
        raise UsageError(
            f"{reason}, so the class names [{format_name_list(class_names)}] may not match the "
            "labels. Pass class_names= with the name of each new label (the same list, if it is "
            "still valid), or class_names=[] to store none."
        )


def instrument_user_functions(
    root: Stage, label_keys: Collection[str], changes: LabelChanges
) -> Stage:
    """Return the pipeline with each user function wrapped to add its label changes to `changes`.

    This covers elements that cannot be traced to a record, as after flat_map() or unbatch(). The
    functions must run in this process.
    """

    def instrument_function(function: Callable[..., Element]) -> Callable[..., Element]:
        def call_function(element: Element, **rng: object) -> Element:
            if not isinstance(element, Mapping):
                return function(element, **rng)
            keys = [key for key in label_keys if key in element]
            old_row = {**element, **{key: copy.deepcopy(element[key]) for key in keys}}
            result = function(element, **rng)
            new_rows = result if isinstance(result, ExpandedElements) else [result]
            for new_row, key in itertools.product(new_rows, keys):
                if isinstance(new_row, Mapping):
                    changes.add_rows(key, [old_row], [new_row])
            return result

        return call_function

    return wrap_user_functions(root, instrument_function)


def _find_new_keys(key: str, old_row: Row, new_row: Row) -> list[str]:
    """Return the keys of `new_row` that may hold the label after a `map` has removed `key`."""
    new_keys = []
    for new_key in new_row.keys() - old_row.keys():
        value = new_row[new_key]
        values = np.asarray(value if isinstance(value, int | np.integer | np.ndarray) else None)
        if values.dtype.kind in "iu" and values.shape == np.shape(old_row[key]):
            is_renamed_column = any(
                type(old_value) is type(value) and np.array_equal(old_value, value)
                for old_key, old_value in old_row.items()
                if old_key != key
            )
            if not is_renamed_column:
                new_keys.append(new_key)
    return sorted(new_keys)


def _collect_labels(rows: Sequence[Row], key: str) -> Array | None:
    """Return the labels under `key` as one flat array, or None if they are not class labels."""
    arrays = []
    for row in rows:
        try:
            values = np.asarray(row.get(key))
        except ValueError:  # nested lists of unequal length
            return None
        if values.dtype.kind not in "iubf":
            return None
        is_multi_hot = values.ndim == 1 and values.dtype.kind in "bf"
        arrays.append(np.flatnonzero(values >= 0.5) if is_multi_hot else values.ravel())
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _find_distinct_labels(labels: Array) -> set[int]:
    is_mask = labels.dtype in (np.uint8, np.uint16)
    return set((np.flatnonzero(np.bincount(labels)) if is_mask else labels).tolist())
