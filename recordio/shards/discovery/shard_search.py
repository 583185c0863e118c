"""Resolves a source (files, directories, globs, `name@4`, and URLs of those) to shards."""

import fnmatch
import glob
import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, cast

from recordio.errors import DataError, StorageError, UsageError
from recordio.formatting import escape_unprintable, format_name_list
from recordio.shards import names
from recordio.shards.discovery import set_validation, splits
from recordio.shards.discovery.directory_snapshot import DirectorySnapshot
from recordio.shards.discovery.file_classification import classify_files
from recordio.shards.manifest import Manifest
from recordio.shards.shard import Shard
from recordio.shards.tfds_metadata import INFO_FILE_NAME, TfdsMetadata, is_tfds_file_name
from recordio.storage.paths import (
    is_glob,
    is_http_url,
    is_temporary_directory,
    join_path,
    redact_url,
    split_path,
)
from recordio.storage.resolver import list_paths, resolve_store
from recordio.storage.store import FileInfo, Store
from recordio.types import PathLike, Paths, StorageOptions

if TYPE_CHECKING:
    from recordio.storage.remote import RemoteStore

_SHARD_SPEC_PATTERN = re.compile(r"(.*)@(\d+)([^@/]*)", re.S)  # prefix@count, and a suffix
_MAX_SHARD_COUNT = 1 << 23
_log = logging.getLogger("recordio")


@dataclass
class ShardSet:
    """The result of discovery: the shards of a source in reading order, and their metadata.

    The shards can belong to several numbered sets, or be standalone files.
    """

    shards: list[Shard] = field(default_factory=list)
    errors: list[DataError] = field(default_factory=list)  # such as missing shards
    tfds_metadata: list[TfdsMetadata] = field(default_factory=list)  # of the shards' directories
    ignored_files: dict[str, str] = field(default_factory=dict)  # path -> description

    @property
    def manifests(self) -> list[Manifest]:
        """The distinct manifests, or an empty list unless every shard has a recordio manifest."""
        sidecars = dict.fromkeys(s.sidecar or s.symlink_target_sidecar for s in self.shards)
        manifests = [
            sidecar.manifest for sidecar in sidecars if sidecar and not sidecar.is_from_tfds
        ]
        return manifests if len(manifests) == len(sidecars) else []


def open_shards(
    source: Paths,
    split: str | None = None,
    allow_partial: bool = False,
    storage_options: StorageOptions = None,
    *,
    allow_multiple_splits: bool = False,
) -> ShardSet:
    """Like `discover_shards`, but raise the first error. `allow_partial` permits missing shards."""
    shard_set = discover_shards(
        source, split, storage_options, allow_multiple_splits=allow_multiple_splits
    )
    for error in shard_set.errors:
        if not (allow_partial and error.kind == "missing_shard"):
            raise error
    if not shard_set.shards:
        raise shard_set.errors[0]
    shard_set.errors = []
    return shard_set


def discover_shards(
    source: Paths,
    split: str | None = None,
    storage_options: StorageOptions = None,
    *,
    allow_multiple_splits: bool = False,
    strict: bool = False,
) -> ShardSet:
    """Return the shards of `source`, with data errors collected in `errors` instead of raised.

    Without `split`, a directory must contain one split, unless `allow_multiple_splits`. With
    `strict`, several explicit files of one set (as from a shell's glob) must be the complete set,
    every set that metadata lists must exist, and the manifest of a replaced file still applies.
    """
    paths = list_paths(source)
    if not paths:
        raise UsageError("The list of files is empty. Pass at least one path.")
    search = _ShardSearch(split, allow_multiple_splits, strict)
    return search.find_shards(_resolve_paths(paths, storage_options))


class _SourcePath(NamedTuple):
    """One item of a source, with its store."""

    store: Store
    path: str


def _resolve_paths(paths: list[PathLike], storage_options: StorageOptions) -> list[_SourcePath]:
    """Paths in one directory share a store, because it caches the server's capabilities."""
    stores_by_directory: dict[str, Store] = {}
    source_paths = []
    for path in paths:
        store, normalized_path = resolve_store(path, storage_options)
        store = stores_by_directory.setdefault(split_path(normalized_path)[0], store)
        source_paths.append(_SourcePath(store, normalized_path))
    return source_paths


class _ShardSearch:
    """The state of one call of `discover_shards`."""

    def __init__(self, split: str | None, allow_multiple_splits: bool, strict: bool) -> None:
        self._split = split
        self._allow_multiple_splits = allow_multiple_splits
        self._strict = strict
        self._result = ShardSet()
        self._snapshots: list[DirectorySnapshot] = []
        self._visited_directories: set[str] = set()  # while expanding the current source path

    def find_shards(self, sources: list[_SourcePath]) -> ShardSet:
        files, directories = self._classify_sources(sources)
        is_explicit = [source in files for source in sources]
        groups = [
            [files[source]]
            if source in files
            else self._expand_source(source, source in directories)
            for source in sources
        ]
        explicit_shards = [files[source] for source in sources if source in files]
        if explicit_shards and self._split is not None:
            # The split is selected from all explicit files, and takes the position of the first.
            groups = [
                [] if source in files else group
                for source, group in zip(sources, groups, strict=True)
            ]
            file_names = [shard.file_info.name for shard in explicit_shards]
            groups[is_explicit.index(True)] = splits.select_split(
                explicit_shards, file_names, self._split, explicit_shards[0].path, deduplicate=list
            )
        self._result.shards = _merge_groups(groups, is_explicit)
        if self._strict:
            for group in set_validation.group_by_set(dict.fromkeys(explicit_shards)):
                if len(group) > 1:
                    self._result.errors += set_validation.find_set_errors(group)
        self._result.tfds_metadata = self._collect_tfds_metadata()
        return self._result

    def _collect_tfds_metadata(self) -> list[TfdsMetadata]:
        shards = self._result.shards
        directories = {shard.file_info.directory for shard in shards if shard.manifest_entry}
        metadata_by_directory = {
            snapshot.path: snapshot.tfds_metadata
            for snapshot in self._snapshots
            if snapshot.path in directories and snapshot.tfds_metadata
        }
        return list(metadata_by_directory.values())

    def _create_snapshot(self, store: Store, directory: str) -> DirectorySnapshot:
        # Normalize trailing slashes, so that the path equals `FileInfo.directory` of its files.
        directory = split_path(join_path(directory, "name"))[0]
        snapshot = DirectorySnapshot(store, directory, self._result.errors)
        self._snapshots.append(snapshot)
        return snapshot

    def _classify_sources(
        self, sources: list[_SourcePath]
    ) -> tuple[dict[_SourcePath, Shard], set[_SourcePath]]:
        """Return the sources that are files, and those that are directories.

        Files in the same directory share one snapshot.
        """
        files: dict[_SourcePath, Shard] = {}
        directories = set()
        lookups: dict[tuple[Store, str], dict[str, str]] = defaultdict(dict)  # paths by name
        for source in sources:
            store, path = source
            directory, name = split_path(path)
            if store.is_local and os.path.isdir(store.get_absolute_path(path)):
                directories.add(source)
            elif not store.is_local and path.endswith("/") and not is_glob(path):
                directories.add(source)
            elif is_http_url(path) and "?" in path:  # URLs can differ only in their queries
                lookups[store, path][name] = path
            elif store.is_local or not (is_glob(path) or _SHARD_SPEC_PATTERN.fullmatch(name)):
                lookups[store, directory][name] = path
        for (store, _), paths_by_name in lookups.items():
            first_path = next(iter(paths_by_name.values()))
            snapshot = self._create_snapshot(store, split_path(first_path)[0])
            file_infos = {}
            for name, entry in snapshot.load_paths(paths_by_name, store.stat).entries.items():
                source = _SourcePath(store, paths_by_name[name])
                if entry.is_directory:
                    directories.add(source)
                else:
                    file_infos[source] = entry
            shards = snapshot.create_shards(list(file_infos.values()), self._strict)
            files.update(zip(file_infos, shards, strict=True))
        splits.assign_splits(list(files.values()), [file.file_info.name for file in files.values()])
        return files, directories

    def _expand_source(self, source: _SourcePath, is_directory: bool) -> list[Shard]:
        """Return the selected shards of a directory, a glob or the name of a set."""
        store, path = source
        display_path = redact_url(path)
        self._visited_directories = set()
        initial_error_count = len(self._result.errors)
        root = path if is_directory else _get_glob_root(store, path)
        display_root = redact_url(root)
        name_pattern = "*"
        if is_directory:
            files = list(self._walk_directory(store, path))
        elif is_glob(display_path.removeprefix(display_root)):
            files = list(self._expand_glob(source, root))
            name_pattern = split_path(path)[1]
        else:
            files = self._expand_set_name(source)

        unique_files = list({file.file_info.path: file for file in files}.values())
        shards, other_files = classify_files(unique_files)
        self._record_ignored_files(other_files)
        if is_directory or "**" in path:
            set_validation.check_single_version(shards)
        if "all" in str(self._split):
            self._sort_by_tfds_split(shards)
        relative_paths = [
            redact_url(shard.file_info.final_path).removeprefix(display_root).lstrip("/")
            for shard in shards
        ]
        splits.assign_splits(shards, relative_paths)

        if is_directory and self._split is None:
            if not self._allow_multiple_splits:
                splits.check_single_split(shards, display_path)
            if self._strict:
                self._check_expected_shards(shards)
        if shards and self._split is not None:
            selected_shards = splits.select_split(
                shards, relative_paths, self._split, display_path, self._remove_aliases
            )
            # Validate each selected split in full, even if only a slice of it is read.
            selected_splits = {shard.split for shard in selected_shards}
            shards = [shard for shard in shards if shard.split in selected_splits]
        else:
            selected_shards = self._remove_aliases(shards)

        if not selected_shards and len(self._result.errors) == initial_error_count:
            raise _build_no_shards_error(source, root, other_files)
        if is_directory:
            self._check_nesting(shards, display_path)
        self._result.errors += set_validation.find_errors(shards, name_pattern)
        return selected_shards

    def _record_ignored_files(self, descriptions: dict[Shard, str]) -> None:
        """Add these files to `ignored_files`, except for TFDS's metadata files."""
        tfds_directories = {
            file.file_info.directory
            for file in descriptions
            if file.file_info.name == INFO_FILE_NAME
        }
        for file, description in descriptions.items():
            directory, name = split_path(file.file_info.final_path)
            if not (directory in tfds_directories and is_tfds_file_name(name)):
                self._result.ignored_files[file.path] = description

    def _sort_by_tfds_split(self, shards: list[Shard]) -> None:
        """Order the splits as their metadata lists them, which is how TFDS reads "all"."""
        order = [
            split
            for snapshot in self._snapshots
            if snapshot.tfds_metadata
            for split in snapshot.tfds_metadata.splits
        ]
        shards.sort(key=lambda s: order.index(s.split) if s.split in order else len(order))

    def _walk_directory(
        self, store: Store, directory: str, ancestor_real_paths: tuple[str, ...] = ()
    ) -> Iterator[Shard]:
        """Yield the visible files of `directory`, and then those of each subdirectory."""
        ignored_files = self._result.ignored_files
        real_path = store.get_real_path(directory)
        if real_path in ancestor_real_paths:
            ignored_files[redact_url(directory)] = "a link to a parent directory"
            return
        if directory.rstrip("/") in self._visited_directories:
            return
        self._visited_directories.add(directory.rstrip("/"))
        snapshot = self._create_snapshot(store, directory)
        entries = snapshot.load_listing(lambda name: not name.startswith(".")).entries.values()
        for name in snapshot.hidden_names:
            ignored_files[redact_url(join_path(directory, name))] = "hidden"
        files = _sort_files(entry for entry in entries if not entry.is_directory)
        yield from snapshot.create_shards(files, self._strict)
        for entry in entries:
            if not entry.is_directory:
                continue
            if is_temporary_directory(entry.name):
                ignored_files[redact_url(entry.path)] = "a temporary directory"
            else:
                yield from self._walk_directory(
                    store, entry.path, (*ancestor_real_paths, real_path)
                )

    def _expand_glob(self, source: _SourcePath, root: str) -> Iterator[Shard]:
        """Yield the matching files, and the files in matching directories, in path order."""
        match_glob = self._match_local_glob if source.store.is_local else self._match_remote_glob
        matches: list[tuple[FileInfo, Shard | None]] = []  # None for a directory
        for snapshot, entries in match_glob(source, root):
            files = [entry for entry in entries if not entry.is_directory]
            matches += zip(files, snapshot.create_shards(files, self._strict), strict=True)
            for entry in entries:
                if entry.is_directory and not is_temporary_directory(entry.name):
                    matches.append((entry, None))
        for entry, shard in sorted(matches, key=lambda match: match[0].final_path):
            if shard:
                yield shard
            else:
                yield from self._walk_directory(source.store, entry.path)

    def _match_local_glob(
        self, source: _SourcePath, root: str
    ) -> Iterator[tuple[DirectorySnapshot, list[FileInfo]]]:
        """Yield the snapshot and the matching entries of each directory that can have matches."""
        store, path = source
        directory_pattern, name_pattern = _split_glob(path, root)
        is_match = _compile_name_pattern(name_pattern)
        directories = [root]
        if directory_pattern:
            directories = store.find_matching_paths(
                join_path(glob.escape(root), directory_pattern) + "/"
            )
        for directory in directories:
            if any(map(is_temporary_directory, directory.removeprefix(root).split("/"))):
                continue
            snapshot = self._create_snapshot(store, directory).load_listing(is_match)
            entries = list(snapshot.entries.values())
            if path.endswith("/"):
                entries = [entry for entry in entries if entry.is_directory]
            yield snapshot, entries

    def _match_remote_glob(
        self, source: _SourcePath, root: str
    ) -> Iterator[tuple[DirectorySnapshot, list[FileInfo]]]:
        """Like `_match_local_glob`, but list a directory only if it has a journal."""
        store, path = source
        directory_pattern, name_pattern = _split_glob(path, root)
        matches_by_directory = defaultdict(list)
        for entry in store.expand_glob(path):
            is_root = join_path(entry.path, "") == root
            if not is_root and _is_visible(entry.path.removeprefix(root)):
                matches_by_directory[entry.directory].append(entry)
        # A pending commit can have removed every match in its directory, so search for journals.
        journal_directories = set()
        if store.can_list:
            if "**" in name_pattern:
                directory_pattern = join_path(directory_pattern, "**")
            remote_store = cast("RemoteStore", store)
            for journal in remote_store.find_journals(join_path(root, directory_pattern)):
                if _is_visible(join_path(journal.directory, "name").removeprefix(root)):
                    journal_directories.add(journal.directory)
        for directory in sorted({*matches_by_directory, *journal_directories}):
            snapshot = self._create_snapshot(store, directory)
            matches = matches_by_directory[directory]
            if directory in journal_directories:
                snapshot.load_listing(_compile_name_pattern(name_pattern))
                matches = [
                    entry
                    for entry in snapshot.entries.values()
                    if not entry.is_directory or entry in matches
                ]
            yield snapshot, matches

    def _expand_set_name(self, source: _SourcePath) -> list[Shard]:
        """Return the files of `name@4`, or of the path that was passed to a `ShardedWriter`."""
        store, path = source
        directory, name = split_path(path)
        snapshot = self._create_snapshot(store, directory)
        if match := _SHARD_SPEC_PATTERN.fullmatch(name):
            prefix, shard_count, suffix = match[1], int(match[2]), match[3]
            if shard_count > _MAX_SHARD_COUNT:
                raise UsageError(
                    f"{escape_unprintable(name)} exceeds the limit of {_MAX_SHARD_COUNT:,} shards."
                )
            file_names = (
                names.format_shard_name(prefix, shard_index, shard_count, suffix)
                for shard_index in range(shard_count)
            )
            query = "".join(path.partition("?")[1:]) if is_http_url(path) else ""
            paths_by_name = {n: join_path(directory, n) + query for n in file_names}
            snapshot.load_paths(paths_by_name, store.stat_file)
            if not snapshot.entries and not store.is_local:  # "@4" can be part of a literal name
                entry = store.stat(path)
                if entry and entry.is_directory:
                    return list(self._walk_directory(store, path))
                snapshot.entries = {name: entry} if entry else {}
        elif store.can_list:
            snapshot.load_listing(lambda file_name: names.get_set_name(file_name) == name + "*")
        return snapshot.create_shards(_sort_files(snapshot.entries.values()), self._strict)

    def _remove_aliases(self, shards: list[Shard]) -> list[Shard]:
        aliases = set_validation.find_aliases(shards)
        for alias, primary in aliases.items():
            self._result.ignored_files[alias.path] = f"the same file as {primary.path}"
        return [shard for shard in shards if shard not in aliases]

    def _check_nesting(self, shards: list[Shard], directory: str) -> None:
        if message := set_validation.describe_nested_shards(
            self._remove_aliases(shards), directory
        ):
            if not self._strict:
                raise UsageError(message)
            self._result.errors.append(DataError(message, directory, kind="mixed_sets"))

    def _check_expected_shards(self, shards: list[Shard]) -> None:
        """Report the sets that metadata lists but that are absent, and conflicting metadata."""
        errors = self._result.errors
        shard_by_set = {
            (shard.file_info.directory, names.get_set_name(shard.file_info.name)): shard
            for shard in shards
        }
        for snapshot in self._snapshots:
            if snapshot.path not in self._visited_directories:
                continue
            conflicting_names: dict[Shard, str] = {}  # one name for each set
            for name in snapshot.list_expected_shards():
                if name in snapshot.entries:
                    continue
                sibling = shard_by_set.get((snapshot.path, names.get_set_name(name)))
                if sibling is None:
                    path = join_path(snapshot.path, name)
                    errors.append(set_validation.build_missing_shard_error(path))
                elif (sidecar := sibling.sidecar) and not sidecar.is_from_tfds:
                    if name not in sidecar.manifest_entries:
                        conflicting_names[sibling] = name
            for sibling, name in conflicting_names.items():
                message = (
                    f"Other metadata in this directory, such as {INFO_FILE_NAME}, lists {name!r}. "
                    "Remove whichever is stale."
                )
                errors.append(DataError(message, sibling.path, kind="manifest"))


def _get_glob_root(store: Store, path: str) -> str:
    """Return the leading directories of `path` that have no wildcards, with a trailing slash.

    Brackets in the name of an existing local directory are literal.
    """
    root = split_path(path.rstrip("/"))[0]
    while is_glob(root) and not (store.is_local and os.path.isdir(store.get_absolute_path(root))):
        root = split_path(root)[0]
    return join_path(root, "")


def _split_glob(pattern: str, root: str) -> tuple[str, str]:
    """Return the pattern for the directories below `root`, and the pattern for the names."""
    return split_path(pattern.removeprefix(root).rstrip("/"))


def _compile_name_pattern(pattern: str) -> Callable[[str], bool]:
    """Return a predicate that matches one name as `glob` does, so `*` excludes hidden files."""
    regex = re.compile(fnmatch.translate(os.path.normcase(pattern)))

    def is_match(name: str) -> bool:
        is_hidden = name.startswith(".") and not pattern.startswith(".")
        return bool(regex.match(os.path.normcase(name))) and not is_hidden

    return is_match


def _is_visible(relative_path: str) -> bool:
    """Return whether no component is hidden, and no parent is a temporary directory."""
    components = relative_path.split("/")
    is_hidden = any(component.startswith(".") for component in components)
    return not is_hidden and not any(map(is_temporary_directory, components[:-1]))


def _sort_files(files: Iterable[FileInfo]) -> list[FileInfo]:
    """Sort by name, and numerically within a set."""

    def get_sort_key(file: FileInfo) -> tuple[str, int]:
        if shard_name := names.parse_shard_name(file.name):
            return names.get_set_name(file.name), shard_name.shard_index
        return file.name, 0

    return sorted(files, key=get_sort_key)


def _merge_groups(groups: list[list[Shard]], is_explicit: list[bool]) -> list[Shard]:
    """Concatenate the shards of each source path, without the duplicates from overlapping paths.

    A file is read more than once only if it is listed explicitly (`is_explicit`) each time.
    """
    if len(groups) == 1 or all(is_explicit):
        return [shard for group in groups for shard in group]
    shards: list[Shard] = []
    all_paths: set[str] = set()
    expanded_paths: set[str] = set()  # from directories, globs and set names
    for group, is_explicit_file in zip(groups, is_explicit, strict=True):
        paths = list(map(_get_canonical_path, group))
        excluded_paths = expanded_paths if is_explicit_file else all_paths
        duplicates = []
        for shard, path in zip(group, paths, strict=True):
            if path in excluded_paths:
                duplicates.append(shard.path)
            else:
                shards.append(shard)
        if duplicates:
            _log.warning(
                "These files match several source paths, and are read once: %s.",
                format_name_list(duplicates, 3),
            )
        all_paths.update(paths)
        if not is_explicit_file:
            expanded_paths.update(paths)
    return shards


def _get_canonical_path(shard: Shard) -> str:
    """Return the path with its directory resolved. An HTTP URL keeps its query."""
    file_info = shard.file_info
    if is_http_url(file_info.path):
        return file_info.path
    return join_path(shard.store.get_real_path(file_info.directory), file_info.name)


def _build_no_shards_error(
    source: _SourcePath, directory: str, other_files: dict[Shard, str]
) -> StorageError:
    message = f"No shards at {escape_unprintable(redact_url(source.path))}."
    if source.store.can_list:
        file_names = [n for n in source.store.list_names(directory) if not n.startswith(".")]
        display_path = escape_unprintable(redact_url(directory)) or "The current directory"
        message += f" {display_path} contains {format_name_list(file_names)}."
    if other_files:
        largest = max(other_files, key=lambda file: file.file_info.size)
        message += f" {escape_unprintable(largest.file_info.name)} is {other_files[largest]}."
    return StorageError(message)
