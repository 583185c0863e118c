"""The per-user disk cache: indexes of shards that have none, and local copies of shards.

The total size of the copies is limited, with LRU eviction. Processes can share the cache.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

import platformdirs

from recordio import system
from recordio.arguments import parse_size
from recordio.storage.paths import join_path, to_absolute_path
from recordio.storage.store import translate_os_errors

_PARTIAL_SUFFIX = ".part"
_MAX_PARTIAL_AGE = 3600  # seconds; an older partial copy was abandoned, and can be evicted
_EVICTION_LOCK_NAME = "room"  # a file name that other versions of recordio also lock


def get_directory(name: str) -> str:
    """Return the path of the cache's subdirectory `name`, without creating it."""
    root = os.environ.get("RECORDIO_CACHE") or platformdirs.user_cache_dir("recordio")
    return join_path(to_absolute_path(root), name)


def get_size_limit() -> int:
    """Return the maximum total size of the copies, in bytes."""
    return parse_size(os.environ.get("RECORDIO_CACHE_SIZE") or "20G", "RECORDIO_CACHE_SIZE")


def get_copy_path(key: str) -> str:
    return join_path(get_directory("copies"), key)


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)


def try_write_file(path: str, chunks: Iterable[bytes | memoryview]) -> bool:
    """Write a small file atomically. Return False on an I/O error, since the cache is optional."""
    temporary_path = f"{path}.{os.urandom(8).hex()}"
    try:
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        with open(temporary_path, "xb", opener=_open_private) as file:
            file.writelines(chunks)
        system.replace_file(temporary_path, path)
    except OSError:
        return False
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary_path)
    return True


@contextlib.contextmanager
def open_locked(path: str) -> Iterator[BinaryIO]:
    """Open or create a file, and hold an exclusive lock on it against threads and processes."""
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    with open(path, "r+b", buffering=0, opener=_open_private) as file:
        system.lock_file(file.fileno())
        try:
            yield file
        finally:
            system.unlock_file(file.fileno())


def ensure_copy(key: str, size: int, write_content: Callable[[BinaryIO], None]) -> bool:
    """Create the copy `key` with `write_content`, unless it exists.

    `key` is a hex digest, optionally followed by "-suffix". Return False if `size` bytes do not
    fit in the cache.
    """
    path = get_copy_path(key)
    partial_path = path + _PARTIAL_SUFFIX
    lock_directory = get_directory("locks")
    # Each suffix has separate locks, because `write_content` can need a copy with another suffix.
    lock_name = key[:2] + key.partition("-")[2]
    with (
        translate_os_errors("cache a shard (RECORDIO_CACHE sets the cache directory) at", path),
        open_locked(os.path.join(lock_directory, lock_name)),
    ):
        with contextlib.suppress(FileNotFoundError):
            os.utime(path)  # mark an existing copy as recently used
            return True
        with open_locked(os.path.join(lock_directory, _EVICTION_LOCK_NAME)):
            if not _evict_copies(size):
                return False
            with open(partial_path, "wb") as file:
                file.truncate(size)  # reserve the space, so that other processes count it
        try:
            with open(partial_path, "r+b") as file:
                write_content(file)
            system.replace_file(partial_path, path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(partial_path)
    return True


def _evict_copies(required_size: int) -> bool:
    """Remove the oldest copies until `required_size` more bytes fit. Return whether they do."""
    excess_size = required_size - get_size_limit()
    if excess_size > 0:
        return False
    directory = get_directory("copies")
    os.makedirs(directory, 0o700, exist_ok=True)
    candidates = []
    for entry in [entry for entry in os.scandir(directory) if entry.name[0] != "."]:
        try:
            status = entry.stat()
        except FileNotFoundError:  # a partial copy has just been renamed, so scan again
            return _evict_copies(required_size)
        excess_size += status.st_size
        is_old = status.st_mtime < time.time() - _MAX_PARTIAL_AGE
        if is_old or not entry.name.endswith(_PARTIAL_SUFFIX):
            candidates.append((status.st_mtime, status.st_size, entry.path))
    for _, size, path in sorted(candidates):
        if excess_size <= 0:
            break
        with contextlib.suppress(FileNotFoundError):
            system.remove_file(path)
        excess_size -= size
    return excess_size <= 0
