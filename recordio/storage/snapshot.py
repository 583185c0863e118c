"""Lists the committed state of a directory.

While a commit is pending, the committed version of each file that it changes is in its journal.
"""

import contextlib
from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING

from recordio.errors import StorageError
from recordio.storage.journal import Backups, find_backups, select_journal_names
from recordio.storage.locks import lock_listing
from recordio.storage.paths import casefold_name, join_path
from recordio.storage.store import FileInfo, Store

if TYPE_CHECKING:
    from recordio.storage.remote import RemoteStore


class LocalSnapshot:
    """The file `names` of a local directory, including those in the `backups` of journals.

    If listing fails, `listing_error` is set, and files can still be accessed by name.
    """

    def __init__(self, store: Store, directory: str) -> None:
        self._store = store
        self._directory = directory
        self.names: list[str] = []
        self.listing_error: StorageError | None = None
        try:
            self.names = store.list_names(directory)
        except StorageError as error:
            self.listing_error = error
        self.backups = find_backups(store, directory, select_journal_names(self.names))
        if self.backups:
            self.names = sorted({*self.names, *(name for name in self.backups if "/" not in name)})

    def get_actual_case(self, file_names: Collection[str]) -> dict[str, str]:
        """Map each name to its spelling in the directory, for a case-insensitive file system."""
        actual_names = {name: name for name in file_names}
        unlisted_names = set(file_names).difference(self.names)
        variants = [n for n in unlisted_names if self._store.stat(join_path(self._directory, n))]
        if variants:
            name_by_casefold = {casefold_name(name): name for name in self.names}
            for name in variants:
                actual_names[name] = name_by_casefold.get(casefold_name(name), name)
        return actual_names

    def stat_names(self, file_names: Iterable[str]) -> dict[str, FileInfo]:
        """Return the committed version of each of `file_names` that exists."""
        paths = [join_path(self.backups.get(name, self._directory), name) for name in file_names]
        return {entry.name: entry for entry in self._store.stat_all(paths)}


@contextlib.contextmanager
def open_local_snapshot(store: Store, directory: str) -> Iterator[LocalSnapshot]:
    """Yield a snapshot of `directory`, and block renames by writers until the context exits."""
    with lock_listing(store, directory, shared=True):
        yield LocalSnapshot(store, directory)


def list_remote_snapshot(
    store: "RemoteStore", directory: str
) -> tuple[dict[str, FileInfo], Backups]:
    """Return the committed entries of `directory` by name, and the backups of its journals."""
    entries = {entry.name: entry for entry in store.list_all_entries(directory)}
    if not (journal_names := select_journal_names(entries)):
        return entries, {}
    backups = find_backups(store, directory, journal_names)
    previous_backups = None
    while backups != previous_backups:  # without locks, a commit can end between two requests
        entries = {entry.name: entry for entry in store.list_all_entries(directory)}
        journal_names = select_journal_names(entries)
        entries = {name: entry for name, entry in entries.items() if name not in backups}
        for journal_path in set(backups.values()):
            for entry in store.list_all_entries(journal_path):
                if backups.get(entry.name) == journal_path:
                    entries[entry.name] = entry
        previous_backups = backups
        backups = find_backups(store, directory, journal_names)
    return dict(sorted(entries.items())), backups
