"""The commit protocol. Every command and writer publishes its files with `commit_transactions`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from recordio.concurrency.thread_pool import map_in_order
from recordio.errors import UsageError
from recordio.formatting import escape_unprintable, format_name_list, format_option
from recordio.shards import names
from recordio.shards.dali_index import find_dali_indexes
from recordio.shards.discovery.directory_snapshot import DirectorySnapshot, get_journal_names
from recordio.shards.shard import Shard
from recordio.shards.writing.dataset_metadata import (
    METADATA_FILE_NAMES,
    MetadataChanges,
    refresh_metadata,
)
from recordio.shards.writing.derived_files import (
    DALI_SUFFIX,
    Chunks,
    StagedSet,
    build_dali_index,
    build_sidecars,
    get_sidecar_names,
)
from recordio.storage.journal import (
    SHARED_JOURNAL,
    ChangeSet,
    Journal,
    apply_changes,
    find_backups,
    find_existing_names,
    get_journal_name,
    get_lock_order,
    select_journal_names,
)
from recordio.storage.locks import lock_commits, lock_listing
from recordio.storage.paths import casefold_name, join_path, redact_url
from recordio.storage.staging import StagingDirectory
from recordio.storage.store import FileInfo, Store

# The name of a transaction that also writes to subdirectories. Journal names derive from it.
FILE_TREE_TRANSACTION = "extract/"


class _ExistingFiles(NamedTuple):
    """The existing files of one set, or of one standalone file."""

    shards: dict[str, FileInfo]
    sidecar_names: list[str]
    idx_files: list[FileInfo]  # possible DALI indexes


class Transaction:
    """The changes of one writer, identified by `name`, to one directory.

    The writer claims its outputs, creates files in `staging.path`, adds them, and commits. A writer
    that creates the dataset metadata sets `metadata_planner`, which replaces `refresh_metadata`.
    """

    def __init__(
        self, store: Store, directory: str, name: str, overwrite: bool, *, resume: bool = False
    ) -> None:
        self.store = store
        self.directory = directory
        self.staging = StagingDirectory(store, directory, name, resume=resume)
        self.metadata_planner: Callable[[], MetadataChanges] | None = None
        self._name = name
        self._overwrite = overwrite
        self._claim_locks: list[StagingDirectory] = []  # empty, and held only for their locks
        self._claims: dict[str, bool] = {}  # output name -> whether it is a numbered set
        self._claimed_shards: dict[str, dict[str, FileInfo]] = {}  # by output name and file name
        self._input_shards: list[Shard] = []
        self._staged_sets: list[StagedSet] = []
        self._reindexed_set_names: list[str] = []  # only their sidecars are replaced
        self._staged_names: dict[str, str] = {}  # final name -> name in the staging directory
        self._standalone_names: list[str] = []

    def __enter__(self) -> Transaction:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.discard()

    def discard(self) -> None:
        """Remove the staged files, and unlock."""
        self.staging.discard()
        self.release()

    def release(self) -> None:
        """Unlock, and keep the staged files for a later run."""
        self.staging.release()
        while self._claim_locks:
            self._claim_locks.pop().discard()

    def claim_outputs(
        self,
        output_names: Iterable[str] = (),
        *,
        numbered: bool = False,
        sources: Sequence[Shard] = (),
    ) -> None:
        """Lock these sets (`numbered`) or files, recover them, and record their versions.

        The commit raises if another writer has changed them since. That detects the writers that no
        lock excludes: a writer of one shard of a claimed set, or a writer on another machine.
        `sources` are the shards that this writer reads, which it must not replace.
        """
        new_names = [name for name in output_names if name not in self._claims]
        for name in new_names:
            if name != self._name and self.staging.store.is_local:
                self._claim_locks.append(StagingDirectory(self.store, self.directory, name))
            self._claims[name] = numbered
        listing = self._list_directory()
        if self._find_journals(listing):
            with lock_commits(self.store, self.directory):
                listing = self._recover_outputs()
            update_recovered_shards(sources)
        for name in new_names:
            shards = self._find_existing_files(name, listing).shards
            self._claimed_shards[name] = shards
            self._check_sources(shards.values(), sources)
            self._check_overwrite(shards)
            if shards:
                self.staging.inherit_private_mode(max(shards))

    def get_claimed_shards(self, output_name: str) -> list[FileInfo]:
        """Return the shards that `output_name` had when it was claimed."""
        return list(self._claimed_shards[output_name].values())

    def require_unchanged(self, shards: Iterable[Shard]) -> None:
        """Make the commit raise if these unclaimed shards of the directory have changed."""
        self._input_shards += shards

    def add_set(self, staged_set: StagedSet) -> None:
        """Replace a claimed set or file, and all files that are derived from it."""
        self._staged_sets.append(staged_set)
        for final_name, shard in staged_set.shards.items():
            self._staged_names[final_name] = shard.manifest_entry.name
        if len(staged_set.shards) == 1:
            self._standalone_names.append(staged_set.first_shard_name)
        self._stage_files(build_sidecars(staged_set))

    def add_sidecars(self, staged_set: StagedSet) -> list[str]:
        """Replace the hidden sidecars of a claimed set but not its shards. Return their names."""
        self._reindexed_set_names.append(staged_set.name)
        sidecars = build_sidecars(staged_set)
        self._stage_files(sidecars)
        return list(sidecars)

    def add_file(self, final_name: str, staged_name: str) -> None:
        """Create or replace a file that is not a shard."""
        self._staged_names[final_name] = staged_name
        self._standalone_names.append(final_name)

    def commit(self) -> None:
        commit_transactions([self])

    def _stage_files(self, contents: Mapping[str, Chunks]) -> None:
        for file_name, chunks in contents.items():
            self.staging.store.write_file(join_path(self.staging.path, file_name), *chunks)
            self._staged_names[file_name] = file_name

    def _list_directory(self) -> list[str] | None:
        """Return the directory's names, or None for one standalone file, which needs no listing.

        The commit of such a file therefore takes constant time.
        """
        is_standalone = self._claims == {self._name: False}
        return None if is_standalone else self.store.list_names(self.directory)

    def _find_journals(self, listing: list[str] | None) -> list[Journal]:
        """Return the journals that this transaction must recover.

        Others are ignored: no lock spans machines, so their writers may still be running.
        """
        store = self.store
        claimed_journal_names = set(map(get_journal_name, (self._name, *self._claims)))
        if listing is not None:
            candidates = select_journal_names(listing)
        else:
            candidates = get_journal_names([self._name])
            if store.is_local:  # the journals of `extract`, and of an older `index --dali`
                candidates.add(get_journal_name(FILE_TREE_TRANSACTION))
                candidates.add(get_journal_name(self._name + DALI_SUFFIX))

        def select_journal(name: str) -> Journal | None:
            journal = Journal(store, self.directory, name)
            if name in claimed_journal_names:
                return journal if store.stat(journal.path) else None
            file_names = journal.read_names()
            return journal if file_names and self._has_overlap(file_names) else None

        journals = map_in_order(select_journal, sorted(candidates), store.thread_count)
        return list(filter(None, journals))

    def _has_overlap(self, file_names: Collection[str]) -> bool:
        """Return whether any of `file_names` belongs to an output of this transaction."""
        output_names = {*self._claims, *self._staged_names}
        for claimed_name in self._claims:
            output_names.update(get_sidecar_names(claimed_name))
        shard_names = {*file_names, *(name.removesuffix(DALI_SUFFIX) for name in file_names)}
        affected_names = {*shard_names, *map(names.get_set_name, shard_names)}
        casefolded_outputs = set(map(casefold_name, output_names))
        return not casefolded_outputs.isdisjoint(map(casefold_name, affected_names))

    def _recover_outputs(self) -> list[str] | None:
        """Recover interrupted commits, and return the new listing. It needs the commit lock."""
        listing = self._list_directory()
        if journals := self._find_journals(listing):
            self._recover_journals(journals)
            return self._list_directory()
        return listing

    def _recover_journals(self, journals: list[Journal]) -> None:
        with lock_listing(self.store, self.directory, shared=False):
            for journal in journals:
                journal.recover_files()

    def _find_existing_files(self, output_name: str, listing: list[str] | None) -> _ExistingFiles:
        is_numbered_set = self._claims[output_name]
        if not is_numbered_set:
            return self._find_standalone_files(output_name)
        assert listing is not None
        return self._find_set_files(output_name, listing)

    def _find_standalone_files(self, file_name: str) -> _ExistingFiles:
        store = self.store
        candidates = file_name, file_name + DALI_SUFFIX, *get_sidecar_names(file_name)
        paths = [join_path(self.directory, name) for name in candidates]
        shard, idx_file, *sidecars = map_in_order(store.stat_file, paths, store.thread_count)
        return _ExistingFiles(
            shards={file_name: shard} if shard else {},
            sidecar_names=[sidecar.name for sidecar in sidecars if sidecar],
            idx_files=[idx_file] if idx_file else [],
        )

    def _find_set_files(self, output_name: str, listing: list[str]) -> _ExistingFiles:
        shard_names, idx_names = [], []
        set_names = {output_name}
        casefolded_output = casefold_name(output_name)
        for file_name in listing:
            if file_name.startswith(".recordio-"):
                continue
            set_name = names.get_set_name(file_name)
            if set_name == output_name + DALI_SUFFIX:
                idx_names.append(file_name)
            elif set_name == output_name or (
                # On a case-insensitive file system, `Train` would overwrite `train`.
                casefold_name(set_name) == casefolded_output
                and self.store.is_case_insensitive(join_path(self.directory, file_name))
            ):
                shard_names.append(file_name)
                set_names.add(set_name)
        possible_sidecar_names = set()
        for name in (*set_names, *shard_names):
            possible_sidecar_names.update(get_sidecar_names(name))
        files = self._get_file_infos([*shard_names, *idx_names])
        return _ExistingFiles(
            shards={name: files[name] for name in shard_names if name in files},
            sidecar_names=[name for name in listing if name in possible_sidecar_names],
            idx_files=[files[name] for name in idx_names if name in files],
        )

    def _get_file_infos(self, file_names: list[str]) -> dict[str, FileInfo]:
        """Return the metadata of at least `file_names`. A remote store needs only one listing."""
        if self.store.is_local or not file_names:
            files = self.store.stat_all([join_path(self.directory, name) for name in file_names])
        else:
            files = self.store.list_entries(self.directory)
        return {file.name: file for file in files}

    def _check_sources(self, replaced_files: Iterable[FileInfo], sources: Sequence[Shard]) -> None:
        if not sources:
            return
        replaced_paths = {self.store.get_real_path(file.path) for file in replaced_files}
        if not replaced_paths:
            return
        for shard in sources:
            if shard.store.get_real_path(shard.file_info.final_path) in replaced_paths:
                raise UsageError(
                    f"The output would replace the source {escape_unprintable(shard.path)}. Choose "
                    "another output path."
                )

    def _check_overwrite(self, existing_names: Collection[str]) -> None:
        if existing_names and not self._overwrite:
            display_path = escape_unprintable(redact_url(self.directory)) or "This directory"
            raise UsageError(
                f"{display_path} already has {format_name_list(sorted(existing_names), 3)}. "
                f"Pass {format_option('overwrite', True)} to replace it."
            )

    def _check_versions(
        self, expected_files: Mapping[str, FileInfo], actual_files: Mapping[str, FileInfo]
    ) -> None:
        for name in sorted(expected_files.keys() | actual_files.keys()):
            expected, actual = expected_files.get(name), actual_files.get(name)
            if not (expected and actual and actual.is_same_version(expected)):
                path = escape_unprintable(redact_url(join_path(self.directory, name)))
                raise UsageError(
                    f"Another writer has changed {path} since this one started, so nothing was "
                    "written. Run this command again."
                )

    def _check_input_shards(self) -> None:
        if self._input_shards:
            expected_files = {shard.file_info.name: shard.file_info for shard in self._input_shards}
            snapshot = DirectorySnapshot(self.store, self.directory, errors=[])
            snapshot.load_listing(lambda name: name in expected_files)
            self._check_versions(expected_files, snapshot.entries)

    def _prepare_commit(self) -> set[str]:
        """Recover, check for conflicts and stage the DALI indexes. Return the replaced names."""
        listing = self._recover_outputs()
        existing_files = {name: self._find_existing_files(name, listing) for name in self._claims}
        for name, files in existing_files.items():
            self._check_overwrite(files.shards)
            self._check_versions(self._claimed_shards[name], files.shards)
        self._check_input_shards()

        replaced_names = set()
        for set_name in self._reindexed_set_names:
            replaced_names.update(existing_files[set_name].sidecar_names)
        for staged_set in self._staged_sets:
            files = existing_files[staged_set.name]
            dali_names = find_dali_indexes(self.store, files.idx_files)
            replaced_names.update(files.shards, files.sidecar_names, dali_names)
            if dali_names:
                for name, shard in staged_set.shards.items():
                    self._stage_files({name + DALI_SUFFIX: [build_dali_index(shard.index_entries)]})

        shard_names = {name for staged_set in self._staged_sets for name in staged_set.shards}
        other_names = set(self._standalone_names) - shard_names  # those from `add_file`
        claimed_names = other_names & existing_files.keys()
        replaced_names.update(name for name in claimed_names if existing_files[name].shards)
        conflicts = find_existing_names(self.store, self.directory, other_names - claimed_names)
        self._check_overwrite(conflicts)
        return replaced_names | conflicts

    def _plan_metadata(self, staged_sets: list[StagedSet]) -> MetadataChanges:
        """Return the changes to the files that describe all sets of the directory."""
        if self.metadata_planner:
            return self.metadata_planner()
        if not any(names.parse_shard_name(staged.first_shard_name) for staged in staged_sets):
            return {}
        store, directory = self.store, self.directory
        journal_name = get_journal_name(SHARED_JOURNAL)
        backups = find_backups(store, directory, [journal_name])
        metadata_changes = refresh_metadata(store, directory, backups, staged_sets)
        journal = Journal(store, directory, journal_name)
        # A commit that removed the metadata may have been interrupted while it deleted its backups.
        has_stale_journal = store.is_local and not backups and store.stat(journal.path)
        if metadata_changes or has_stale_journal:
            if backups and not store.is_local:
                file_names = format_name_list(sorted(backups.keys() & METADATA_FILE_NAMES))
                raise UsageError(
                    f"Another writer is changing {file_names} in "
                    f"{escape_unprintable(redact_url(directory))}, so nothing was written. Wait "
                    "for that command or, if it was interrupted, rerun it first."
                )
            self._recover_journals([journal])
        return metadata_changes

    def _build_change_set(
        self, replaced_names: set[str], metadata_changes: MetadataChanges
    ) -> ChangeSet:
        self._stage_files(
            {name: [data] for name, data in metadata_changes.items() if data is not None}
        )
        replaced_metadata = find_existing_names(self.store, self.directory, metadata_changes)
        return ChangeSet(
            self.staging,
            get_journal_name(SHARED_JOURNAL if metadata_changes else self._name),
            self._staged_names,
            replaced_names | replaced_metadata,
            self._standalone_names,
        )


def commit_transactions(transactions: Sequence[Transaction]) -> None:
    """Commit all of `transactions`, which must be on one store, or none of them."""
    store = transactions[0].store
    with contextlib.ExitStack() as stack:
        for directory in get_lock_order(transaction.staging for transaction in transactions):
            stack.enter_context(lock_commits(store, directory))
        replaced_name_sets = [transaction._prepare_commit() for transaction in transactions]
        sets_by_directory: dict[str, list[StagedSet]] = {}
        for transaction in transactions:
            sets_by_directory.setdefault(transaction.directory, []).extend(transaction._staged_sets)
        change_sets = []
        for transaction, replaced_names in zip(transactions, replaced_name_sets, strict=True):
            # The first transaction in a directory changes its metadata for all of them.
            staged_sets = sets_by_directory.pop(transaction.directory, [])
            metadata_changes = transaction._plan_metadata(staged_sets)
            change_sets.append(transaction._build_change_set(replaced_names, metadata_changes))
        apply_changes(change_sets)
    for transaction in transactions:
        transaction.discard()


def update_recovered_shards(shards: Iterable[Shard]) -> None:
    """Replace the `file_info` of each shard whose journal backup has since been restored."""
    for shard in shards:
        backup = shard.file_info
        if backup.final_path != backup.path and not shard.store.stat_file(backup.path):
            restored_file = shard.store.stat_file(backup.final_path)
            if restored_file and restored_file.size == backup.size:
                shard.file_info = restored_file
