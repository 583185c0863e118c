"""A size-bounded mapping that evicts its oldest entries."""

import contextlib
import sys
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

V = TypeVar("V")


class BoundedCache(Generic[V]):
    """Retains the most recently stored entries, up to a total size of `max_size`.

    The latest `min_count` entries are retained whatever their size, but never more than
    `max_count`. `get` does not change the order of eviction.

    It has no lock, so that it can be pickled and forked. Concurrent calls can only make it evict an
    entry early or late.
    """

    def __init__(self, max_size: int, min_count: int = 1, max_count: int = sys.maxsize) -> None:
        self._max_size = max_size
        self._min_count = min_count
        self._max_count = max_count
        self._entries: OrderedDict[Hashable, tuple[V, int]] = OrderedDict()
        self._total_size = 0

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def get(self, key: Hashable) -> V | None:
        """Return the value for `key`, or None if there is none."""
        entry = self._entries.get(key)
        return None if entry is None else entry[0]

    def list_values(self) -> list[V]:
        """Return the values, oldest first."""
        return [value for value, _ in list(self._entries.values())]

    def put(self, key: Hashable, value: V, size: int = 1) -> None:
        """Store `value` as the latest entry, and evict the oldest entries that no longer fit."""
        self.pop(key)
        self._entries[key] = value, size
        self._total_size += size
        while self._is_over_limit():
            self._evict_oldest()

    def pop(self, key: Hashable) -> V | None:
        """Remove and return the value for `key`, or return None if there is none."""
        value, size = self._entries.pop(key, (None, 0))
        self._total_size -= size
        return value

    def evict_before(self, key: Hashable) -> None:
        """Evict the entries that were stored before `key`, if `key` is present."""
        while key in self._entries and next(iter(self._entries)) != key:
            self._evict_oldest()

    def _is_over_limit(self) -> bool:
        entry_count = len(self._entries)
        is_too_large = self._total_size > self._max_size and entry_count > self._min_count
        return is_too_large or entry_count > self._max_count

    def _evict_oldest(self) -> None:
        with contextlib.suppress(KeyError):  # another thread has removed the last entry
            _, (_, size) = self._entries.popitem(last=False)
            self._total_size -= size
