"""Resolves the paths, URLs and globs that a user passes to stores and files."""

import glob
import os
from collections.abc import Iterable

from recordio.errors import StorageError, UsageError
from recordio.formatting import escape_unprintable
from recordio.storage.paths import (
    is_glob,
    is_temporary_directory,
    is_url,
    join_path,
    normalize_url,
    redact_url,
)
from recordio.storage.store import FileInfo, Store
from recordio.system import normalize_separators
from recordio.types import PathLike, StorageOptions

StoredFile = tuple[Store, FileInfo]


def list_paths(source: object) -> list[PathLike]:
    """Return `source`, one path or an iterable of paths, as a list.

    The first item of another type raises, so a `Dataset` is never read to its end by mistake.
    """
    if isinstance(source, str | os.PathLike):
        return [source]
    paths: list[PathLike] = []
    items = source if isinstance(source, Iterable) and not isinstance(source, bytes) else [source]
    for item in items:
        if not isinstance(item, str | os.PathLike):
            description = f"{source!r:.60}"
            if item is not source:
                description = f"{type(source).__name__} with {type(item).__name__} items"
            raise UsageError(f"source must be a path, a URL or a list of them; got {description}.")
        paths.append(item)
    return paths


def resolve_store(path: PathLike, storage_options: StorageOptions = None) -> tuple[Store, str]:
    """Return the store that handles `path`, and the normalized path."""
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"A path must be a str or an os.PathLike; got {path!r:.60}.")
    path = normalize_url(os.fspath(path))
    if is_url(path):
        from recordio.storage.object_stores import create_remote_store

        return create_remote_store(path, dict(storage_options or {})), path
    path = normalize_separators(os.path.expanduser(path))
    base_directory = "" if os.path.isabs(path) else normalize_separators(os.getcwd())
    return Store(base_directory), path


def list_files(
    source: PathLike | Iterable[PathLike], storage_options: StorageOptions, extension: str = ""
) -> list[StoredFile]:
    """Expand each path, glob or directory of `source` to its files, sorted by path.

    `extension` filters only the contents of directories.
    """
    files: list[StoredFile] = []
    for item in list_paths(source):
        store, path = resolve_store(item, storage_options)
        file_info = store.stat(path) if store.is_local or not is_glob(path) else None
        if file_info is None:
            entries = store.expand_glob(path)
        elif file_info.is_directory:
            entries = _list_directory(store, path, extension)
        else:
            entries = [file_info]
        matches = [(store, entry) for entry in entries if not entry.is_directory]
        if not matches:
            description = f"{extension} files" if extension else "files"
            raise StorageError(f"No {description} at {escape_unprintable(redact_url(path))}.")
        files += matches
    if not files:
        raise UsageError("The list of files is empty. Pass at least one path.")
    return files


def _list_directory(store: Store, directory: str, extension: str) -> list[FileInfo]:
    """Return the entries with `extension`. Raise if that would omit files in a subdirectory."""

    def has_extension(entry: FileInfo) -> bool:
        return entry.name.lower().endswith(extension)

    entries = store.list_entries(directory)
    for entry in entries:
        if not entry.is_directory or is_temporary_directory(entry.name):
            continue
        descendants = store.expand_glob(join_path(glob.escape(entry.path), "**"))
        if any(not file.is_directory and has_extension(file) for file in descendants):
            recursive_glob = redact_url(join_path(directory, "**/*" + extension))
            raise UsageError(
                f"{escape_unprintable(redact_url(directory))} has files in the subdirectory "
                f"{escape_unprintable(redact_url(entry.path))}. Pass "
                f"{escape_unprintable(recursive_glob)!r} to include all subdirectories, or a glob "
                "with a single * to exclude them."
            )
    return list(filter(has_extension, entries))
