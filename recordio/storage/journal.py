"""The undo journal, which makes a group of renames atomic for readers and recoverable.

A journal is a directory `.recordio-NAME-HASH.old` with a link to (or copy of) each file that a
commit replaces. It is pending while it has a marker file, which lists every name that the commit
changes. Readers resolve those names in the journal, and recovery restores them from it. Removing
the marker is the commit point. A commit with several journals instead commits by creating one
commit record, whose path each of the journals stores.
"""

from __future__ import annotations

import contextlib
import json
import os
import posixpath
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from recordio import system
from recordio.concurrency.thread_pool import (
    IO_THREAD_COUNT,
    ThreadPool,
    map_in_order,
    wait_for_result,
)
from recordio.errors import DataError, StorageError
from recordio.storage.json_files import find_optional_file, parse_json
from recordio.storage.locks import lock_listing
from recordio.storage.paths import (
    get_hidden_name,
    join_path,
    redact_url,
    split_path,
    to_relative_path,
)
from recordio.storage.staging import StagingDirectory
from recordio.storage.store import Store

# These values are part of the on-disk format.
SHARED_JOURNAL = "convert"  # used by every commit that changes the whole directory's metadata
_MARKER_NAME = ".under-way"
_COMMIT_RECORD_LINK_NAME = ".commit-record"
_COMMIT_RECORD_SUFFIX = ".committed"
_COMMIT_RECORD_VERSION = 1

# Maps each file name that a pending commit changes to the path of that commit's journal.
Backups = dict[str, str]


class ChangeSet(NamedTuple):
    """The changes that one journal covers. Names are relative to the output directory."""

    staging: StagingDirectory
    journal_name: str
    staged_names: Mapping[str, str]  # final name -> name in the staging directory
    replaced_names: Collection[str]  # existing files that are overwritten or removed
    standalone_names: Collection[str]  # files not in a set; each is replaced by an atomic rename


def select_journal_names(file_names: Iterable[str]) -> set[str]:
    return {name for name in file_names if name.startswith(".recordio-") and name.endswith(".old")}


def get_journal_name(output_name: str) -> str:
    return get_hidden_name(output_name, "old")


def find_existing_names(store: Store, directory: str, file_names: Collection[str]) -> set[str]:
    """Return the subset of `file_names`, which are paths relative to `directory`, that exists."""
    if store.is_local:
        return {
            name
            for name in file_names
            if os.path.lexists(store.get_absolute_path(join_path(directory, name)))
        }
    listed_names = {
        join_path(parent, name)
        for parent in set(map(posixpath.dirname, file_names))
        for name in store.list_names(join_path(directory, parent).rstrip("/"))
    }
    return listed_names.intersection(file_names)


class Journal:
    """The journal `journal_name` in `directory`. The journal need not exist."""

    def __init__(self, store: Store, directory: str, journal_name: str) -> None:
        self._store = store
        self._directory = directory
        self.path = join_path(directory, journal_name)

    def read_names(self) -> set[str]:
        """Return the names that the marker lists, or an empty set if there is no marker."""
        data = self._read_file(_MARKER_NAME)
        file_names = set(os.fsdecode(data).split("\0")) if data else set()
        for file_name in file_names:
            components = system.normalize_separators(file_name).split("/")
            if os.path.isabs(file_name) or ".." in components:
                raise self._build_error(f"it lists {file_name!r}, outside the directory")
        return file_names

    def read_pending_names(self) -> set[str]:
        """Return the names whose committed version, if they have one, is in this journal."""
        file_names = self.read_names()
        commit_record_path = self._read_commit_record_path() if file_names else None
        is_committed = commit_record_path and find_optional_file(self._store, commit_record_path)
        return set() if is_committed else file_names

    def _read_file(self, file_name: str) -> bytes | None:
        file_info = find_optional_file(self._store, join_path(self.path, file_name))
        return self._store.read_file(file_info) if file_info else None

    def _read_commit_record_path(self) -> str | None:
        """Return the path of the commit record, or None if the commit has only this journal."""
        if (data := self._read_file(_COMMIT_RECORD_LINK_NAME)) is None:
            return None
        try:
            link = parse_json(data)
            is_supported = link["version"] == _COMMIT_RECORD_VERSION
            if not (is_supported and link["path"].endswith(_COMMIT_RECORD_SUFFIX)):
                raise ValueError
        except (ValueError, KeyError, TypeError, AttributeError):
            reason = f"{_COMMIT_RECORD_LINK_NAME} isn't version {_COMMIT_RECORD_VERSION}"
            raise self._build_error(reason) from None
        return _resolve_path(self._store, self._directory, link["path"])

    def _build_error(self, reason: str) -> DataError:
        message = f"This journal can't be used: {reason}. Upgrade recordio, or delete the journal."
        return DataError(message, redact_url(self.path), kind="manifest")

    def begin_commit(self, changes: ChangeSet, commit_record_path: str | None) -> None:
        """Back up the replaced files, and then create the marker."""
        store = self._store
        store.create_directory(self.path)
        _create_parents(store, self.path, changes.replaced_names)
        self._copy_files(self._directory, self.path, changes.replaced_names)
        if commit_record_path:
            relative_path = _get_relative_path(store, self._directory, commit_record_path)
            link = json.dumps({"version": _COMMIT_RECORD_VERSION, "path": relative_path})
            store.write_file(join_path(self.path, _COMMIT_RECORD_LINK_NAME), link.encode())
        changed_names = sorted({*changes.staged_names, *changes.replaced_names})
        staged_marker_path = join_path(changes.staging.path, _MARKER_NAME)
        store.write_file(staged_marker_path, os.fsencode("\0".join(changed_names)))
        store.move_file(staged_marker_path, join_path(self.path, _MARKER_NAME))
        store.sync_path(self.path)

    def remove_marker(self) -> None:
        self._store.remove_file(join_path(self.path, _MARKER_NAME))

    def remove_backups(self) -> None:
        """Remove the journal's directory. The marker must have been removed."""
        self._store.sync_path(self.path)
        self._store.remove_directory(self.path)

    def recover_files(self) -> None:
        """Undo the commit if it is pending, and remove the journal. This is idempotent."""
        store, directory = self._store, self._directory
        commit_record_path = self._read_commit_record_path()
        if pending_names := self.read_pending_names():
            backup_names = find_existing_names(store, self.path, pending_names)
            _remove_files(store, directory, pending_names)
            _create_parents(store, directory, backup_names)
            for group in _group_by_commit_order(backup_names):
                self._copy_files(self.path, directory, group)
            _remove_empty_parents(store, directory, pending_names)
            store.sync_path(directory)
        self.remove_marker()
        store.remove_directory(self.path)
        if commit_record_path and not pending_names:
            _remove_unused_commit_record(store, commit_record_path)

    def _copy_files(
        self, source_directory: str, target_directory: str, file_names: Iterable[str]
    ) -> None:
        def copy_file(name: str) -> None:
            source_path = join_path(source_directory, name)
            self._store.copy_file(source_path, join_path(target_directory, name))

        _apply_to_files(self._store, copy_file, file_names)


def find_backups(store: Store, directory: str, journal_names: Iterable[str]) -> Backups:
    """Map each name that a pending journal lists to the path of that journal."""
    journals = [Journal(store, directory, name) for name in sorted(journal_names)]
    pending_name_sets = map_in_order(Journal.read_pending_names, journals, store.thread_count)
    return {
        name: journal.path
        for journal, pending_names in zip(journals, pending_name_sets, strict=True)
        for name in pending_names
    }


def apply_changes(change_sets: Sequence[ChangeSet]) -> None:
    """Apply all of `change_sets` or none. The caller holds the commit lock of each directory."""
    first_changes = change_sets[0]
    staging = first_changes.staging
    store = staging.output_store
    if staging.is_on_other_store:
        _upload_changes(change_sets)
        return
    for changes in change_sets:
        _copy_permissions(changes)
    if len(change_sets) == 1 and _is_single_rename(first_changes):
        _rename_files(first_changes._replace(replaced_names=()))  # atomic without a journal
        return
    journals = [
        Journal(store, changes.staging.output_directory, changes.journal_name)
        for changes in change_sets
    ]
    commit_record_path = None
    if len(journals) > 1:
        file_name = f".recordio-{os.urandom(8).hex()}{_COMMIT_RECORD_SUFFIX}"
        commit_record_path = join_path(store.get_real_path(staging.output_directory), file_name)
    with contextlib.ExitStack() as stack:
        for directory in get_lock_order(changes.staging for changes in change_sets):
            stack.enter_context(lock_listing(store, directory, shared=False))
        try:
            for journal, changes in zip(journals, change_sets, strict=True):
                journal.begin_commit(changes, commit_record_path)
            for changes in change_sets:
                _rename_files(changes)
            if commit_record_path:
                _create_commit_record(staging, commit_record_path, journals)
            else:
                journals[0].remove_marker()
        except BaseException as error:
            _abort_commit(store, journals, commit_record_path, error)
            raise
        with contextlib.suppress(OSError):  # committed; the next writer finishes the cleanup
            for journal in journals:
                if commit_record_path:
                    journal.remove_marker()
                journal.remove_backups()
            if commit_record_path:
                store.remove_file(commit_record_path)


def get_lock_order(staging_directories: Iterable[StagingDirectory]) -> list[str]:
    """Return the distinct output directories in a global order, which prevents deadlocks."""
    stores = {staging.output_directory: staging.output_store for staging in staging_directories}
    if len(stores) == 1:
        return list(stores)
    return sorted({store.get_real_path(directory) for directory, store in stores.items()})


def _is_single_rename(changes: ChangeSet) -> bool:
    final_names = set(changes.staged_names)
    return len(final_names) == 1 and final_names.issuperset(changes.replaced_names)


def _rename_files(changes: ChangeSet) -> None:
    """Move the staged files to their final names.

    The old files are removed first, so that no other tool sees an old shard beside a new one.
    """
    staging, staged_names = changes.staging, changes.staged_names
    store, directory = staging.store, staging.output_directory

    def move_file(name: str) -> None:
        store.move_file(join_path(staging.path, staged_names[name]), join_path(directory, name))

    standalone_names = set(changes.standalone_names)
    _remove_files(store, directory, set(changes.replaced_names) - standalone_names)
    _create_parents(store, directory, staged_names)
    _apply_to_files(store, move_file, changes.standalone_names)
    for group in _group_by_commit_order(staged_names.keys() - standalone_names):
        _apply_to_files(store, move_file, group)
    for parent in _get_parents(staged_names):
        store.sync_path(join_path(directory, parent))
    store.sync_path(directory)


def _abort_commit(
    store: Store, journals: list[Journal], commit_record_path: str | None, error: BaseException
) -> None:
    """Roll back after `error`. If that fails too, add recovery advice to the message of `error`."""
    try:
        if commit_record_path:
            store.remove_file(commit_record_path)
        for journal in journals:
            journal.recover_files()
    except OSError:
        if isinstance(error, StorageError):
            advice = (
                "The commit could not be rolled back, so other tools may see an incomplete "
                "dataset. Rerun the command to recover it."
            )
            error.args = (f"{str(error).rstrip('.')}. {advice}",)


def _create_commit_record(
    staging: StagingDirectory, commit_record_path: str, journals: list[Journal]
) -> None:
    """Atomically create the commit record, which lists the paths of `journals`."""
    store = staging.store
    directory = split_path(commit_record_path)[0]
    journal_paths = [
        _get_relative_path(store, directory, store.get_real_path(journal.path))
        for journal in journals
    ]
    staged_path = join_path(staging.path, _COMMIT_RECORD_SUFFIX)
    store.write_file(staged_path, os.fsencode("\0".join(journal_paths)))
    store.move_file(staged_path, commit_record_path)
    store.sync_path(directory)


def _remove_unused_commit_record(store: Store, commit_record_path: str) -> None:
    """Remove the commit record, unless a journal with a marker still depends on it."""
    if file_info := find_optional_file(store, commit_record_path):
        for relative_path in os.fsdecode(store.read_file(file_info)).split("\0"):
            journal_path = _resolve_path(store, split_path(commit_record_path)[0], relative_path)
            journal = Journal(store, *split_path(journal_path))
            if journal.read_names() and not journal.read_pending_names():
                return
        store.remove_file(commit_record_path)


def _upload_changes(change_sets: Sequence[ChangeSet]) -> None:
    """Commit to a store that has native atomic commits."""
    directories = [join_path(changes.staging.output_directory, "") for changes in change_sets]
    root = os.path.commonprefix(directories).rpartition("/")[0]
    local_paths: dict[str, str] = {}
    replaced_names: set[str] = set()
    for directory, changes in zip(directories, change_sets, strict=True):
        prefix = directory.removeprefix(root).lstrip("/")
        for final_name, staged_name in changes.staged_names.items():
            local_paths[prefix + final_name] = join_path(changes.staging.path, staged_name)
        replaced_names.update(prefix + name for name in changes.replaced_names)
    store = change_sets[0].staging.output_store
    store.commit_files(root, local_paths, sorted(replaced_names - local_paths.keys()))


def _copy_permissions(changes: ChangeSet) -> None:
    """Copy the mode and owner of the replaced files to the staged files."""
    staging = changes.staging
    store = staging.store
    visible_names = {name for name in changes.replaced_names if not name.startswith(".")}
    if not store.is_local or not visible_names:
        return
    default_name = max(visible_names)
    for final_name, staged_name in changes.staged_names.items():
        old_name = final_name if final_name in visible_names else default_name
        old_path = store.get_absolute_path(join_path(staging.output_directory, old_name))
        new_path = store.get_absolute_path(join_path(staging.path, staged_name))
        with contextlib.suppress(OSError):  # not every user or file system permits it
            system.copy_permissions(old_path, new_path)


def _group_by_commit_order(file_names: Iterable[str]) -> list[list[str]]:
    """Return three sorted groups: the visible files, the hidden sidecars, and the manifests."""
    visible_names, sidecar_names, manifest_names = [], [], []
    for name in sorted(file_names):
        if not name.startswith("."):
            visible_names.append(name)
        elif name.endswith(".json"):
            manifest_names.append(name)
        else:
            sidecar_names.append(name)
    return [visible_names, sidecar_names, manifest_names]


def _remove_files(store: Store, directory: str, file_names: Iterable[str]) -> None:
    """Remove `file_names` in reverse commit order."""

    def remove_file(name: str) -> None:
        store.remove_file(join_path(directory, name))

    for group in reversed(_group_by_commit_order(file_names)):
        _apply_to_files(store, remove_file, reversed(group))


def _get_parents(file_names: Iterable[str]) -> set[str]:
    return {name.rpartition("/")[0] for name in file_names if "/" in name}


def _create_parents(store: Store, directory: str, file_names: Iterable[str]) -> None:
    for parent in _get_parents(file_names):
        store.create_directory(join_path(directory, parent))


def _remove_empty_parents(store: Store, directory: str, file_names: Iterable[str]) -> None:
    if store.is_local and (parents := _get_parents(file_names)):
        for parent in sorted(parents, reverse=True):
            with contextlib.suppress(OSError):
                os.rmdir(store.get_absolute_path(join_path(directory, parent)))
        _remove_empty_parents(store, directory, parents)


def _get_relative_path(store: Store, directory: str, path: str) -> str:
    start = store.get_real_path(directory)
    return to_relative_path(path, start) if store.is_local else posixpath.relpath(path, start)


def _resolve_path(store: Store, directory: str, relative_path: str) -> str:
    """Invert `_get_relative_path`. `posixpath.normpath` would corrupt the "//" of a URL."""
    directory = store.get_real_path(directory)
    while relative_path.startswith("../"):
        directory = split_path(directory)[0]
        relative_path = relative_path.removeprefix("../")
    return join_path(directory, relative_path)


def _apply_to_files(
    store: Store, operation: Callable[[str], None], file_names: Iterable[str]
) -> None:
    """Call `operation` with each name, concurrently on a remote store.

    Unlike `map_in_order`, this waits for all running calls before it raises an error.
    """
    if store.is_local:
        for file_name in file_names:
            operation(file_name)
        return
    pool = ThreadPool(IO_THREAD_COUNT, "recordio-io")
    try:
        for future in [pool.submit(operation, file_name) for file_name in file_names]:
            wait_for_result(future)
    finally:
        pool.shutdown(None)  # a late copy must not race with the rollback
