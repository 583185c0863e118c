"""Records for a filter's predicate, whose keys and images are decoded on first access."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from recordio.features.images.deferred import (
    EncodedImage,
    decode_deferred_images,
    has_encoded_images,
)
from recordio.features.specs.base import DecodeContext
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.job import Job
from recordio.pipeline.core.results import Result, Table
from recordio.pipeline.data_dependent.strict_text import make_strict
from recordio.types import Element

_ALL_KEYS = "\0all keys"  # a source decodes all keys if one of the required keys is unknown to it


def decode_if_deferred(value: Element) -> Element:
    """Return the pixels of an image or a clip that is still encoded, and otherwise `value`."""
    if isinstance(value, EncodedImage):
        return value.decode_pixels()
    return decode_deferred_images(value, DecodeContext()) if has_encoded_images(value) else value


class LazyRecords:
    """The records of one task. It executes `job` again when a key is missing from `result`.

    `accessed_keys` is the `required_keys` set of `job`, which all tasks of the filter extend.
    """

    def __init__(
        self, context: ExecutionContext, job: Job, result: Result, accessed_keys: set[str]
    ) -> None:
        self._context = context
        self._job = job
        self._result = result
        self._accessed_keys = accessed_keys
        self._records: list[dict[str, Element]] = []  # the rows of `_result`, once needed
        self._reloaded_keys: set[object] = set()

    def probe_predicate(self, predicate: Callable[[Element], object]) -> list[bool]:
        """Find out whether `predicate` works with lazy records, unless that is already known.

        Libraries such as json and JAX bypass the methods of a dict subclass. So if the predicate
        accesses no key of an empty lazy record, all keys are decoded from then on.

        Return the predicate's result for the first record if the probe obtained it, or else [].
        """
        if self._accessed_keys - {_ALL_KEYS} or not isinstance(self._result, Table):
            return []
        if not self._accessed_keys:
            record = _LazyRecord()
            record.origin = self, 0
            with contextlib.suppress(Exception):  # the regular call raises it again
                is_accepted = bool(predicate(record))
                if dict.__len__(record):
                    self._accessed_keys.update(dict.keys(record))
                    return [is_accepted]
        self._accessed_keys.add(_ALL_KEYS)
        return []

    def create_dicts(self) -> list[dict[str, Element]]:
        """Return a dict for each record. It is lazy unless all of its keys have been decoded."""
        if _ALL_KEYS in self._accessed_keys and _ALL_KEYS not in self._reloaded_keys:
            self._reload_with_key(_ALL_KEYS)
        result = self._result
        if isinstance(result, Table):
            decoded_columns = _get_decoded_columns(result)
            dicts = Table(decoded_columns, len(result)).to_elements().items
            if _ALL_KEYS in self._reloaded_keys and len(decoded_columns) == len(result.columns):
                return dicts
            records = [*map(_LazyRecord, dicts)]
        else:
            records = [_LazyRecord() for _ in range(len(result))]
        for row, record in enumerate(records):
            record.origin = self, row
        return [*records]

    def load_record(self, row: int, key: object) -> dict[str, Element]:
        """Return the record at `row`, including `key` if it has that. Images may be encoded."""
        self._records = self._records or self._result.to_elements().items
        if key not in self._records[row] and not self._reloaded_keys & {key, _ALL_KEYS}:
            self._reload_with_key(key)
            self._records = self._result.to_elements().items
        return self._records[row]

    def _reload_with_key(self, key: object) -> None:
        self._reloaded_keys.add(key)
        self._accessed_keys.add(key if isinstance(key, str) else _ALL_KEYS)
        self._result = self._job.execute(self._context)
        self._records = []


def _get_decoded_columns(table: Table) -> dict[str, Element]:
    """Return the columns of `table` that have no encoded images, with strict bytes and str."""
    columns: dict[str, Element] = {}
    for key, column in table.columns.items():
        values = getattr(column, "values", column)  # the flat values, if it is a `Ragged`
        if not has_encoded_images(values):
            is_numeric = isinstance(values, np.ndarray) and values.dtype.kind in "biufc"
            columns[key] = column if is_numeric else [*map(make_strict, column)]
    return columns


class _LazyRecord(dict[str, Element]):
    """A record that loads missing keys. As a dict subclass, it adds no cost for a loaded key."""

    __slots__ = ("origin",)
    origin: tuple[LazyRecords, int] | None  # the task and row; None once all keys are loaded

    def __missing__(self, key: str) -> Element:
        if self.origin is None:
            raise KeyError(key)
        records, row = self.origin
        value = self[key] = make_strict(decode_if_deferred(records.load_record(row, key)[key]))
        return value

    def __contains__(self, key: object) -> bool:
        is_loaded = dict.__contains__(self, key)
        if is_loaded or self.origin is None:
            return is_loaded
        records, row = self.origin
        return key in records.load_record(row, key)

    def get(self, key: str, default: Element = None) -> Element:
        return self[key] if key in self else default

    def load_all_keys(self) -> None:
        """Load the remaining keys, in the record's order. Keys that the predicate added go last."""
        if self.origin is None:
            return
        records, row = self.origin
        values = {key: self[key] for key in records.load_record(row, _ALL_KEYS)}
        values |= dict.items(self)
        self.origin = None
        dict.clear(self)
        dict.update(self, values)

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (self.copy(),)


def _wrap_dict_method(name: str) -> Callable[..., object]:
    """Return a method that loads all keys, and then calls the dict method `name`."""

    def call_method(self: _LazyRecord, *args: Any, **kwargs: Any) -> object:
        self.load_all_keys()
        return getattr(dict, name)(self, *args, **kwargs)

    return call_method


_METHODS_REQUIRING_ALL_KEYS = (
    "__iter__ __len__ __repr__ __eq__ __ne__ __or__ __ror__ __reversed__ __delitem__ "
    "keys values items copy pop popitem setdefault"
).split()
for _name in _METHODS_REQUIRING_ALL_KEYS:
    setattr(_LazyRecord, _name, _wrap_dict_method(_name))
