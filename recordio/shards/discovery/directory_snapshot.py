"""`DirectorySnapshot`: selected files of one directory and their metadata, at one point in time."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, cast

from recordio.concurrency.thread_pool import IO_THREAD_COUNT, map_in_order
from recordio.errors import DataError, StorageError
from recordio.format.scanner import FrameBlock
from recordio.formatting import escape_unprintable
from recordio.shards import names
from recordio.shards.manifest import Manifest, read_manifest
from recordio.shards.shard import Shard
from recordio.shards.sidecar import Sidecar
from recordio.shards.tfds_metadata import INFO_FILE_NAME, TfdsMetadata
from recordio.storage.journal import SHARED_JOURNAL, Backups, find_backups, get_journal_name
from recordio.storage.json_files import find_optional_file
from recordio.storage.paths import (
    get_hidden_name,
    is_http_url,
    is_url,
    join_path,
    redact_url,
    split_path,
)
from recordio.storage.snapshot import list_remote_snapshot, open_local_snapshot
from recordio.storage.store import FileInfo, Store, is_permission_error

if TYPE_CHECKING:
    from recordio.storage.remote import RemoteStore

_MIN_LOOKUPS_FOR_LISTING = 64  # for this many files, a listing needs fewer requests than `stat`
_log = logging.getLogger("recordio")


def is_metadata_name(file_name: str) -> bool:
    """Return whether `file_name` is the name of a manifest or of TFDS's `dataset_info.json`."""
    is_manifest = file_name.startswith(".recordio-") and file_name.endswith(".json")
    return is_manifest or file_name == INFO_FILE_NAME


def get_journal_names(file_names: Collection[str]) -> set[str]:
    """Return the names of the journals that can cover `file_names`, without a listing."""
    output_names = {SHARED_JOURNAL, *map(names.get_set_name, file_names)}
    if len(file_names) < _MIN_LOOKUPS_FOR_LISTING:
        output_names.update(file_names)
    return set(map(get_journal_name, output_names))


def resolve_symlink(store: Store, path: str) -> str:
    """Return the target of `path` if it is a local symlink, and otherwise `path`."""
    is_symlink = store.is_local and os.path.islink(store.get_absolute_path(path))
    return store.get_real_path(path) if is_symlink else path


class DirectorySnapshot:
    """The committed state of the directory `path`.

    Call `load_listing` or `load_paths` to fill `entries`, and then `create_shards`. Errors in the
    metadata are appended to the list `errors` instead of being raised.
    """

    def __init__(self, store: Store, path: str, errors: list[DataError]) -> None:
        self.store = store
        self.path = path
        self.entries: dict[str, FileInfo] = {}  # the selected files and subdirectories, by name
        self.hidden_names: list[str] = []  # excluding recordio's hidden files
        self._errors = errors
        self._backups: Backups = {}
        # All relevant metadata files by name, or None if each must be requested individually.
        self._metadata_files: dict[str, FileInfo] | None = None
        self._sidecars: dict[str, Sidecar | None] = {}  # by set name or file name

    def load_listing(self, is_selected: Callable[[str], bool]) -> DirectorySnapshot:
        """List the directory, select the entries whose names satisfy `is_selected`, return self."""
        if self.store.is_local:
            with open_local_snapshot(self.store, self.path) as snapshot:
                self._backups = snapshot.backups
                if snapshot.listing_error:
                    raise snapshot.listing_error
                all_names = snapshot.names
                listing = snapshot.stat_names(
                    name for name in all_names if is_metadata_name(name) or is_selected(name)
                )
        else:
            listing = self._list_remote_directory()
            all_names = list(listing)
        self.entries = {name: entry for name, entry in listing.items() if is_selected(name)}
        self.hidden_names = [
            name for name in all_names if name.startswith(".") and not name.startswith(".recordio-")
        ]
        if self.store.can_list:
            self._metadata_files = _select_metadata_files(listing)
        return self

    def load_paths(
        self, paths_by_name: Mapping[str, str], stat: Callable[[str], FileInfo | None]
    ) -> DirectorySnapshot:
        """Select those of `paths_by_name` that exist, and return self.

        This needs no permission to list the directory. `stat` looks up one remote path.
        """
        if self.store.is_local:
            listing = self._find_local_files(paths_by_name)
        elif (remote_listing := self._try_remote_listing(len(paths_by_name))) is not None:
            listing = remote_listing
        else:
            listing = self._find_remote_files(paths_by_name, stat)
        self.entries = {name: listing[name] for name in paths_by_name if name in listing}
        return self

    def _find_local_files(self, file_names: Collection[str]) -> dict[str, FileInfo]:
        with open_local_snapshot(self.store, self.path) as snapshot:
            self._backups = snapshot.backups
            actual_names = snapshot.get_actual_case(file_names)
            set_names = {*actual_names.values(), *map(names.get_set_name, actual_names.values())}
            metadata_names = {INFO_FILE_NAME, *(get_hidden_name(n, "json") for n in set_names)}
            if not snapshot.listing_error:
                metadata_names.intersection_update(snapshot.names)
            self._metadata_files = snapshot.stat_names(sorted(metadata_names))
            entries = snapshot.stat_names(actual_names.values())
        return {name: entries[actual] for name, actual in actual_names.items() if actual in entries}

    def _find_remote_files(
        self, paths_by_name: Mapping[str, str], stat: Callable[[str], FileInfo | None]
    ) -> dict[str, FileInfo]:
        results = map_in_order(stat, paths_by_name.values(), IO_THREAD_COUNT)
        entries = dict(zip(paths_by_name, results, strict=True))
        file_names = [name for name, entry in entries.items() if not (entry and entry.is_directory)]
        if file_names and self.store.can_list and is_url(self.path):
            self._backups = find_backups(self.store, self.path, get_journal_names(file_names))
            for name in self._backups.keys() & file_names:
                entries[name] = self.store.stat_file(join_path(self._backups[name], name))
        return {name: entry for name, entry in entries.items() if entry}

    def _list_remote_directory(self) -> dict[str, FileInfo]:
        listing, self._backups = list_remote_snapshot(cast("RemoteStore", self.store), self.path)
        return listing

    def _try_remote_listing(self, lookup_count: int) -> dict[str, FileInfo] | None:
        """Return a listing if it is permitted, and cheaper than `lookup_count` requests."""
        if lookup_count < _MIN_LOOKUPS_FOR_LISTING or not self.store.can_list:
            return None
        try:
            listing = self._list_remote_directory()
        except StorageError as error:
            if is_permission_error(error):
                return None
            raise
        self._metadata_files = _select_metadata_files(listing)
        return listing

    def _find_metadata_file(self, file_name: str) -> FileInfo | None:
        if self._metadata_files is not None:
            return self._metadata_files.get(file_name)
        directory = self._backups.get(file_name, self.path)
        return find_optional_file(self.store, join_path(directory, file_name))

    @contextlib.contextmanager
    def _collect_metadata_errors(self) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            if error.kind != "manifest":
                raise
            self._errors.append(error)

    def _read_sidecar(self, set_name: str) -> Sidecar | None:
        if manifest_file := self._find_metadata_file(get_hidden_name(set_name, "json")):
            with self._collect_metadata_errors():
                manifest = read_manifest(self.store, manifest_file)
                directory = split_path(manifest_file.path)[0]  # this can be a journal
                index_path = join_path(directory, get_hidden_name(set_name, "index"))
                return Sidecar(self.store, manifest_file, manifest, index_path)
        return None

    def _load_sidecars(self, set_names: Iterable[str]) -> None:
        new_names = [name for name in dict.fromkeys(set_names) if name not in self._sidecars]
        sidecars = map_in_order(self._read_sidecar, new_names, self.store.thread_count)
        self._sidecars.update(zip(new_names, sidecars, strict=True))

    @functools.cached_property
    def tfds_metadata(self) -> TfdsMetadata | None:
        with self._collect_metadata_errors():
            if info_file := self._find_metadata_file(INFO_FILE_NAME):
                return TfdsMetadata.from_info_file(self.store, self.path, info_file, self._backups)
        return None

    @functools.cached_property
    def _tfds_shards(self) -> dict[str, tuple[str, Sidecar]]:
        """The split and the sidecar of each file name that TFDS metadata lists."""
        if self.tfds_metadata is None:
            return {}
        info_file = FileInfo(join_path(self.path, INFO_FILE_NAME), size=0)
        tfds_shards = {}
        for split, manifest_entries in self.tfds_metadata.splits.items():
            sidecar = Sidecar(self.store, info_file, Manifest(manifest_entries))
            tfds_shards.update(dict.fromkeys(sidecar.manifest_entries, (split, sidecar)))
        return tfds_shards

    def create_shards(self, files: list[FileInfo], strict: bool) -> list[Shard]:
        """Return a `Shard` for each of `files`, with its sidecar, manifest entry and TFDS split.

        Unless `strict`, the manifest of a standalone file that has been replaced is ignored.
        """
        if not files:
            return []
        if any(is_http_url(file.path) and "?" in file.path for file in files):
            # A signed URL grants no access to the files beside it.
            return [Shard(self.store, file) for file in files]
        file_names_by_set: dict[str, list[str]] = {}
        for file in files:
            file_names_by_set.setdefault(names.get_set_name(file.name), []).append(file.name)
        if self._metadata_files is None:
            self._try_remote_listing(len(file_names_by_set))
        if self._metadata_files is None or self._metadata_files:
            self._load_sidecars(file_names_by_set)
            self._load_single_shard_sidecars(file_names_by_set)
        shards = [self._create_shard(file, strict) for file in files]
        if self.store.is_local:
            self._attach_symlink_sidecars([shard for shard in shards if not shard.manifest_entry])
        return shards

    def _attach_symlink_sidecars(self, shards: list[Shard]) -> None:
        """Find the manifest beside the target of each symlink, for its specs and class names."""
        symlinks: dict[str, dict[str, list[Shard]]] = {}  # by the target's directory and name
        for shard in shards:
            target_path = resolve_symlink(self.store, shard.file_info.path)
            if target_path != shard.file_info.path:
                directory, name = split_path(target_path)
                symlinks.setdefault(directory, {}).setdefault(name, []).append(shard)
        for directory, symlinks_by_name in symlinks.items():
            paths_by_name = {name: join_path(directory, name) for name in symlinks_by_name}
            snapshot = DirectorySnapshot(self.store, directory, errors=[])
            snapshot.load_paths(paths_by_name, self.store.stat)
            existing_files = [file for file in snapshot.entries.values() if file.ctime_ns]
            for target in snapshot.create_shards(existing_files, strict=False):
                if target.has_manifest_size:
                    for shard in symlinks_by_name[target.file_info.name]:
                        shard.symlink_target_sidecar = target.sidecar

    def _load_single_shard_sidecars(self, file_names_by_set: dict[str, list[str]]) -> None:
        """Load the sidecars of numbered shards that were each written by a separate `Writer`."""
        if self._metadata_files is not None:
            manifest_count = len(self._metadata_files.keys() - {INFO_FILE_NAME})
            loaded_count = sum(sidecar is not None for sidecar in self._sidecars.values())
            if manifest_count > loaded_count:
                self._load_sidecars(name for group in file_names_by_set.values() for name in group)
            return
        # Each lookup is a request, so probe the first shard of a set before the others.
        for set_name, file_names in file_names_by_set.items():
            if not self._sidecars[set_name] and file_names[0] not in self._tfds_shards:
                self._load_sidecars(file_names[:1])
                if self._sidecars[file_names[0]]:
                    self._load_sidecars(file_names)

    def _create_shard(self, file: FileInfo, strict: bool) -> Shard:
        name = file.name
        split, tfds_sidecar = self._tfds_shards.get(name, (None, None))
        tfds_entry = tfds_sidecar.manifest_entries[name] if tfds_sidecar else None
        sidecar = self._sidecars.get(name) or self._sidecars.get(names.get_set_name(name))
        entry = sidecar.manifest_entries.get(name) if sidecar else None
        shard = Shard(
            self.store, file, split, sidecar if entry else tfds_sidecar, entry or tfds_entry
        )
        if sidecar is None:
            return shard
        if entry is None:
            manifest_path = escape_unprintable(redact_url(sidecar.file_info.path))
            message = f"{manifest_path} doesn't list this shard. Remove whichever is stale."
            self._errors.append(DataError(message, shard.path, kind="manifest"))
        elif strict and tfds_entry and entry.records != tfds_entry.records:
            message = f"{INFO_FILE_NAME} and the manifest have different record counts for it."
            self._errors.append(DataError(message, shard.path, kind="manifest"))
        if not strict and not names.parse_shard_name(name) and _is_replaced(shard, sidecar):
            _log.warning(
                "%s was replaced; its manifest is ignored.", escape_unprintable(shard.path)
            )
            return Shard(self.store, file, split)
        return shard

    def list_expected_shards(self) -> list[str]:
        """Return the names of all numbered shards that the metadata lists.

        This is the only way to detect that every shard of a set is missing.
        """
        file_names = list(self._tfds_shards)
        for metadata_name, file in (self._metadata_files or {}).items():
            if metadata_name != INFO_FILE_NAME:
                with contextlib.suppress(DataError):
                    file_names += (entry.name for entry in read_manifest(self.store, file).shards)
        return [name for name in dict.fromkeys(file_names) if names.parse_shard_name(name)]


def _select_metadata_files(listing: dict[str, FileInfo]) -> dict[str, FileInfo]:
    return {name: entry for name, entry in listing.items() if is_metadata_name(name)}


def _is_replaced(shard: Shard, sidecar: Sidecar) -> bool:
    """Return whether a standalone file has new content, as opposed to being truncated."""
    entry, file, manifest_file = shard.manifest_entry, shard.file_info, sidecar.file_info
    predates_manifest = (
        file.mtime_ns <= manifest_file.mtime_ns and file.ctime_ns <= manifest_file.ctime_ns
    )
    if not entry or (shard.has_manifest_size and predates_manifest):
        return False
    first_event = next(Shard(shard.store, file).iter_events(), None)
    if not isinstance(first_event, FrameBlock):
        return False
    return int(first_event.get_payload_crcs()[0]) != entry.first or file.size > (entry.size or 0)
