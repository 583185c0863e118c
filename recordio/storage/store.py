"""`Store`, the file system interface, and its implementation for local disks."""

from __future__ import annotations

import contextlib
import errno
import glob
import os
import pathlib
import re
import shutil
import stat
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from recordio import system
from recordio.concurrency.thread_pool import IO_THREAD_COUNT
from recordio.errors import DataError, StorageError
from recordio.formatting import escape_unprintable
from recordio.storage.file_objects import FileReader, FileWriter
from recordio.storage.paths import join_path, redact_url, split_path
from recordio.system import normalize_separators, read_at, read_bytes_at
from recordio.system.limits import release_descriptors, reserve_descriptors

_JOURNAL_COMPONENT_PATTERN = re.compile(r"(?<![^/])\.recordio-[^/]*\.old/(?=[^/]*\Z)")
_MAX_READ_SIZE = 1 << 30  # in bytes, for one system call


class FileInfo(NamedTuple):
    """The metadata of a file or directory at the time of a `stat` or a listing."""

    path: str
    size: int
    is_directory: bool = False
    version_id: str = ""  # a remote object's version, such as its ETag
    mtime_ns: int = 0
    ctime_ns: int = 0  # cannot be set back, unlike mtime; 0 for remote files and dangling symlinks
    inode: int = 0
    content_encoding: str = ""  # a remote object's Content-Encoding header

    def __reduce__(self) -> tuple[object, ...]:
        """Omit the inode, which differs between processes for a mounted bucket."""
        return FileInfo, tuple(self._replace(inode=0))

    @property
    def name(self) -> str:
        return split_path(self.path)[1]

    @property
    def final_path(self) -> str:
        """The path in the dataset. `path` differs while the file is read from a journal."""
        return _JOURNAL_COMPONENT_PATTERN.sub("", self.path) if ".old/" in self.path else self.path

    @property
    def directory(self) -> str:
        return split_path(self.final_path)[0]

    def has_different_inode(self, other: FileInfo) -> bool:
        """Return whether both inodes are known, and differ."""
        return bool(self.inode and other.inode and self.inode != other.inode)

    def is_same_version(self, other: FileInfo) -> bool:
        """Return whether size, version ID, mtime and inode all match those of `other`."""
        return (
            self.size == other.size
            and self.version_id == other.version_id
            and self.mtime_ns == other.mtime_ns
            and not self.has_different_inode(other)
        )


def build_file_changed_error(path: str) -> DataError:
    message = "The file was truncated, replaced or removed while it was being read. Open it again."
    return DataError(message, redact_url(path), kind="changed")


def is_permission_error(error: StorageError) -> bool:
    return error.errno in (errno.EACCES, errno.EPERM)


@contextlib.contextmanager
def translate_os_errors(action: str, path: str) -> Iterator[None]:
    """Re-raise an `OSError` as a `StorageError` that reads "Can't {action} {path}: ..."."""
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        raise _build_storage_error(action, path, error) from error


def _build_storage_error(action: str, path: str, cause: OSError) -> StorageError:
    error = StorageError(f"Can't {action} {escape_unprintable(path)}: {cause.strerror or cause}.")
    error.errno = cause.errno
    return error


class Store:
    """File operations on a local disk. The subclass `RemoteStore` implements them for URLs.

    A failed operation raises `StorageError`. Reading a file that no longer matches its `FileInfo`
    raises a `DataError` of kind "changed". Relative paths are resolved against `base_directory`,
    so they stay valid after `os.chdir` and on Ray workers.
    """

    is_local = True
    can_list = True

    def __init__(self, base_directory: str = "") -> None:
        self.base_directory = base_directory

    @property
    def thread_count(self) -> int:
        """The number of small operations to run concurrently."""
        return 1 if self.is_local else IO_THREAD_COUNT

    def get_absolute_path(self, path: str) -> str:
        return normalize_separators(os.path.join(self.base_directory, path)) or "."

    def get_real_path(self, path: str) -> str:
        """Return the canonical form of `path`, with symlinks resolved."""
        return normalize_separators(os.path.realpath(self.get_absolute_path(path)))

    def stat(self, path: str) -> FileInfo | None:
        """Return the metadata of the file or directory at `path`, or None if there is none."""
        absolute_path = self.get_absolute_path(path)
        try:
            status = os.stat(absolute_path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            if error.errno == errno.EINVAL:  # on Windows, an invalid file name such as a glob
                return None
            raise _build_storage_error("read", path, error) from error
        is_directory = stat.S_ISDIR(status.st_mode)
        if not is_directory and not stat.S_ISREG(status.st_mode):
            raise StorageError(
                f"{escape_unprintable(path)} is a pipe or a device. Save it to a file first."
            )
        ctime_ns = system.get_change_time(absolute_path, status)
        return FileInfo(
            path, status.st_size, is_directory, "", status.st_mtime_ns, ctime_ns, status.st_ino
        )

    def stat_file(self, path: str) -> FileInfo | None:
        """Like `stat`, but return None for a directory. Object stores need fewer requests."""
        file_info = self.stat(path)
        return None if file_info and file_info.is_directory else file_info

    def stat_all(self, paths: list[str]) -> list[FileInfo]:
        """Return the metadata of each of `paths` that exists.

        A dangling symlink is included, so that reading it fails instead of silently omitting it.
        """
        entries = []
        for path in paths:
            if file_info := self.stat(path):
                entries.append(file_info)
            elif os.path.islink(self.get_absolute_path(path)):
                entries.append(FileInfo(path, size=1))
        return entries

    def is_case_insensitive(self, path: str) -> bool:
        """Return whether the name of the file at `path` is case-insensitive, as on Windows."""
        directory, name = split_path(path)
        if not self.is_local or name == name.swapcase():
            return False
        file_info = self.stat(path)
        swapped_info = self.stat(join_path(directory, name.swapcase()))
        return swapped_info is not None and swapped_info._replace(path=path) == file_info

    def list_names(self, directory: str) -> list[str]:
        """Return the sorted names in `directory`, or an empty list if it does not exist."""
        with translate_os_errors("list", directory):
            try:
                return sorted(os.listdir(self.get_absolute_path(directory)))
            except (FileNotFoundError, NotADirectoryError):
                return []

    def list_entries(self, directory: str) -> list[FileInfo]:
        """Return the files and subdirectories of `directory`, except hidden ones."""
        names = self.list_names(directory)
        return self.stat_all([join_path(directory, name) for name in names if name[0] != "."])

    def find_matching_paths(self, pattern: str) -> list[str]:
        """Return the sorted local paths that match the glob `pattern`."""
        paths = glob.glob(pattern, root_dir=self.base_directory or None, recursive=True)
        return sorted(set(map(normalize_separators, paths)))

    def expand_glob(self, pattern: str) -> list[FileInfo]:
        """Return the files and directories that match `pattern`, sorted by path."""
        return self.stat_all(self.find_matching_paths(pattern))

    def open_descriptor(self, file_info: FileInfo) -> int:
        """Open a local file for reading, and return its file descriptor."""
        try:
            return system.open_for_reading(self.get_absolute_path(file_info.path))
        except FileNotFoundError:
            if file_info.ctime_ns:  # the file existed, unlike the target of a dangling symlink
                raise build_file_changed_error(file_info.path) from None
            raise

    def read_range(self, file_info: FileInfo, start: int, stop: int) -> bytes:
        """Return the bytes from offset `start` up to `stop` or the end of the file."""
        stop = min(stop, file_info.size)
        chunks = []
        with translate_os_errors("read", file_info.path):
            descriptor = self.open_descriptor(file_info)
            try:
                while start < stop and (chunk := read_bytes_at(descriptor, stop - start, start)):
                    chunks.append(chunk)
                    start += len(chunk)
                status = os.fstat(descriptor)
            finally:
                os.close(descriptor)
        # Both must differ: `touch` changes only the mtime, and remounting only the inode.
        has_new_inode = file_info.inode not in (0, status.st_ino)
        is_replaced = has_new_inode and status.st_mtime_ns != file_info.mtime_ns
        if status.st_size != file_info.size or is_replaced:
            raise build_file_changed_error(file_info.path)
        return b"".join(chunks)

    def read_file(self, file_info: FileInfo) -> bytes:
        return self.read_range(file_info, 0, file_info.size)

    def open_reader(self, file_info: FileInfo) -> FileReader:
        """Return a reader that is optimized for one sequential read of the whole file."""
        return _LocalReader(self, file_info)

    def open_range_reader(self, file_info: FileInfo) -> FileReader:
        """Return a reader for random access, which holds no resources and does not read ahead."""
        return _RangeReader(self, file_info)

    def get_staging_location(self, staging_directory: str) -> tuple[Store, str]:
        """Return the store and path that hold the files of the hidden `staging_directory`."""
        return self, staging_directory

    def commit_files(
        self, directory: str, local_paths: Mapping[str, str], removed_names: list[str]
    ) -> None:
        """Atomically upload `local_paths` (keyed by final name) and remove `removed_names`.

        Only a store that stages its files on another store implements this.
        """
        raise NotImplementedError

    def create_file(self, path: str) -> FileWriter:
        return _LocalWriter(self, path)

    def write_file(self, path: str, *chunks: bytes | memoryview) -> None:
        """Create a durable file from `chunks`. A failure leaves no partial file."""
        writer = self.create_file(path)
        try:
            for chunk in chunks:
                writer.write(chunk)
            writer.finish()
        except BaseException:
            writer.abort()
            raise

    def create_directory(self, directory: str) -> None:
        """Create `directory` and its parents, unless they exist."""
        with translate_os_errors("create", directory):
            os.makedirs(self.get_absolute_path(directory), exist_ok=True)

    def move_file(self, source: str, target: str) -> None:
        with translate_os_errors("write", target):
            system.replace_file(self.get_absolute_path(source), self.get_absolute_path(target))

    def copy_file(self, source: str, target: str) -> None:
        """Hard-link `source` to `target`, or copy it if the file system has no hard links."""
        source_path, target_path = self.get_absolute_path(source), self.get_absolute_path(target)
        with translate_os_errors("write", target):
            try:
                os.link(source_path, target_path, follow_symlinks=False)
            except (OSError, NotImplementedError):
                shutil.copy(source_path, target_path)

    def remove_file(self, path: str) -> None:
        """Remove the file at `path`, if it exists."""
        with translate_os_errors("remove", path), contextlib.suppress(FileNotFoundError):
            system.remove_file(self.get_absolute_path(path))

    def remove_directory(self, directory: str) -> None:
        """Remove `directory` recursively."""
        try:
            os.rmdir(self.get_absolute_path(directory))  # it is empty after most commits
        except OSError:
            shutil.rmtree(self.get_absolute_path(directory), ignore_errors=True)

    def sync_path(self, path: str) -> None:
        """Flush a file or directory to disk."""
        with translate_os_errors("sync", path):
            system.sync_path(self.get_absolute_path(path))


class _RangeReader(FileReader):
    """Serves each read with one call of `Store.read_range`."""

    def __init__(self, store: Store, file_info: FileInfo) -> None:
        super().__init__(file_info.size)
        self._store = store
        self._file_info = file_info

    def _read_at(self, buffer: memoryview, offset: int) -> int:
        data = self._store.read_range(self._file_info, offset, offset + len(buffer))
        buffer[: len(data)] = data
        return len(data)


class _LocalReader(FileReader):
    """Keeps the file open, because a mounted bucket restarts its download at each open."""

    _descriptor: int | None = None

    def __init__(self, store: Store, file_info: FileInfo) -> None:
        super().__init__(file_info.size)
        self._store = store
        self._file_info = file_info
        self._absolute_path = store.get_absolute_path(file_info.path)
        self._can_keep_open = reserve_descriptors(self, 1) > 0

    def _read_at(self, buffer: memoryview, offset: int) -> int:
        file_info = self._file_info
        try:
            if self._descriptor is None:
                self._descriptor = self._store.open_descriptor(file_info)
            byte_count = read_at(self._descriptor, buffer[:_MAX_READ_SIZE], offset)
            status = os.stat(self._absolute_path)  # `fstat` would not detect a replaced file
        except OSError as error:
            if isinstance(error, FileNotFoundError) and file_info.ctime_ns:
                raise build_file_changed_error(file_info.path) from None
            raise _build_storage_error("read", file_info.path, error) from error
        if not self._can_keep_open:
            self._close_descriptor()
        is_modified = status.st_size != file_info.size or status.st_mtime_ns != file_info.mtime_ns
        if is_modified or file_info.inode not in (0, status.st_ino):
            raise build_file_changed_error(file_info.path)
        return byte_count

    def _close_descriptor(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def close(self) -> None:
        super().close()
        self._close_descriptor()
        release_descriptors(self)


class _LocalWriter(FileWriter):
    """Reopens the file for each write, so the descriptor limit does not limit the shard count."""

    def __init__(self, store: Store, path: str) -> None:
        super().__init__()
        self._store = store
        self._path = path
        self._is_created = False

    def _append_bytes(self, data: bytes | bytearray | memoryview) -> None:
        # The built-in `open` no longer exists when a `__del__` closes a writer at exit.
        path = pathlib.Path(self._store.get_absolute_path(self._path))
        mode = "r+b" if self._is_created else "wb"
        with translate_os_errors("write", self._path), path.open(mode) as file:
            self._is_created = True
            file.seek(0, os.SEEK_END)
            file.write(data)

    def finish(self) -> None:
        if not self._is_created:
            self._append_bytes(b"")
        self._store.sync_path(self._path)

    def abort(self) -> None:
        with contextlib.suppress(OSError):
            self._store.remove_file(self._path)
