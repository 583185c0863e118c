"""The system interface for Windows. `posix` documents each name; docstrings here add differences.

On Windows, a file that Python has opened can't be replaced or removed, and `os.pread` does not
exist. This module therefore opens and reads files through the Win32 API.
"""

import codecs
import contextlib
import ctypes
import errno
import functools
import hashlib
import importlib
import msvcrt
import os
import re
import sys
import tempfile
import time
import weakref
from collections.abc import Callable
from ctypes.wintypes import DWORD, HANDLE, INT, LPCWSTR, LPDWORD, LPVOID
from types import ModuleType
from typing import TypeVar

assert sys.platform == "win32"

T = TypeVar("T")

IS_WINDOWS = True
READ_AHEAD_ADVICE: int | None = None
PIPED_ENCODING: str | None = "utf-8"  # the locale's code page can't encode most scripts
MAX_WAIT_SECONDS: float | None = 0.1  # Ctrl-C does not interrupt a wait for a lock

# Constants of the Win32 API.
_GENERIC_READ = 0x80000000
_FILE_READ_ATTRIBUTES = 0x80
_FILE_SHARE_ALL = 7  # FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE
_OPEN_EXISTING = 3
_FILE_FLAG_BACKUP_SEMANTICS = 0x02000000  # required to open a directory
_INVALID_HANDLE_VALUE = HANDLE(-1).value
_ERROR_HANDLE_EOF = 38
_FILE_BASIC_INFO = 0

_UNIX_EPOCH_TICKS = 116444736 * 10**9  # in units of 100 ns since 1601
_RETRY_TIMEOUT_SECONDS = 2.0
# With these flags, a file is deleted when the last process closes it or is killed.
_TEMPORARY_FILE_FLAGS = os.O_RDWR | os.O_BINARY | os.O_TEMPORARY


class _Overlapped(ctypes.Structure):
    """The OVERLAPPED structure, which passes a file offset to ReadFile and WriteFile."""

    _pack_ = 1
    _layout_ = "ms"
    _fields_ = [("status", ctypes.c_uint64 * 2), ("offset", ctypes.c_uint64), ("event", HANDLE)]


_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.CreateFileW.restype = HANDLE
_kernel32.CreateFileW.argtypes = (LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE)
_kernel32.CloseHandle.argtypes = (HANDLE,)
_kernel32.GetFileInformationByHandleEx.argtypes = (HANDLE, INT, LPVOID, DWORD)
_kernel32.ReadFile.argtypes = (HANDLE, LPVOID, DWORD, LPDWORD, ctypes.POINTER(_Overlapped))
_kernel32.WriteFile.argtypes = _kernel32.ReadFile.argtypes


def register_at_fork(**handlers: Callable[[], object]) -> None:
    """Do nothing, because Windows has no fork."""


def normalize_separators(path: str) -> str:
    path = path.replace("\\", "/")
    # Remove the "/" of file:///C:/, or the extended-length prefix "//?/", before a drive letter.
    path = re.sub(r"^/(/\?/)?(?=[A-Za-z]:)", "", path)
    if re.match(r"[A-Za-z]:(?!/)", path):  # relative to the current directory of that drive
        return os.path.abspath(path).replace("\\", "/")
    return re.sub(r"^//\?/UNC/", "//", path)


def encode_kernel_path(path: str) -> bytes:
    # `str.encode` can't look up a codec by name while the interpreter is exiting.
    return codecs.utf_16_le_encode(path + "\0", "surrogatepass")[0]


def close_kernel_file(handle: int) -> None:
    _kernel32.CloseHandle(handle)


def open_for_reading(path: str, flags: int = os.O_RDONLY) -> int:
    handle = _open_handle(path, _GENERIC_READ)
    if handle == _INVALID_HANDLE_VALUE:
        raise ctypes.WinError(ctypes.get_last_error())
    return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)


def get_change_time(path: str, status: os.stat_result) -> int:
    """Query the change time, since `st_ctime` is the creation time. FAT has only `st_mtime`."""
    basic_info = (ctypes.c_int64 * 5)()  # creation, access, write and change times; attributes
    handle = _open_handle(path, _FILE_READ_ATTRIBUTES, _FILE_FLAG_BACKUP_SEMANTICS)
    if handle != _INVALID_HANDLE_VALUE:
        _kernel32.GetFileInformationByHandleEx(
            handle, _FILE_BASIC_INFO, basic_info, ctypes.sizeof(basic_info)
        )
        _kernel32.CloseHandle(handle)
    change_ticks: int = basic_info[3]
    if not change_ticks:
        return status.st_mtime_ns or 1
    return 100 * (change_ticks - _UNIX_EPOCH_TICKS)


def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
    if not buffer.nbytes:
        return 0
    pointer = ctypes.byref(ctypes.c_char.from_buffer(buffer))
    return _run_positional_io(_kernel32.ReadFile, descriptor, pointer, buffer.nbytes, offset)


def read_bytes_at(descriptor: int, size: int, offset: int) -> bytes:
    """Read like `os.pread`, except that the file position changes."""
    buffer = memoryview(bytearray(size))
    return buffer[: read_at(descriptor, buffer, offset)].tobytes()


def write_at(descriptor: int, data: memoryview, offset: int) -> int:
    return _run_positional_io(_kernel32.WriteFile, descriptor, bytes(data), data.nbytes, offset)


def remove_file(path: str) -> None:
    """Rename the file first, because a deleted file can keep its name until it is closed."""
    if os.path.isdir(path) and not os.path.islink(path):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    temporary_path = os.path.join(os.path.dirname(path), f".recordio-{os.urandom(8).hex()}.gone")
    _retry_on_permission_error(lambda: os.rename(path, temporary_path))
    with contextlib.suppress(OSError):
        os.chmod(temporary_path, 0o666)  # a read-only file can't be removed
        os.unlink(temporary_path)


def replace_file(source: str, target: str) -> None:
    """Remove `target` first if it is open, because a rename can't replace an open file."""
    try:
        os.replace(source, target)
    except PermissionError:
        with contextlib.suppress(FileNotFoundError):
            remove_file(target)
        _retry_on_permission_error(lambda: os.replace(source, target))


def sync_path(path: str) -> None:
    if os.path.isdir(path):  # a directory can't be flushed, but NTFS journals its entries
        return
    # Opening a file in text mode would remove a final 0x1A byte.
    descriptor = _retry_on_permission_error(lambda: os.open(path, os.O_RDWR | os.O_BINARY))
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def allocate_file_space(descriptor: int, size: int) -> None:
    """Do nothing, because mapping a file allocates its space."""


def open_directory_lock(directory: str, is_owned: bool) -> int:
    """Open a lock file, because a directory can't be locked.

    The file is next to an owned directory, and otherwise in the user's temporary directory.
    """
    # `gettempdir` fails during exit unless its result is cached, so call it for every lock.
    temporary_directory = tempfile.gettempdir()
    if is_owned:
        path = f"{directory}.lock"
    else:
        digest = hashlib.sha256(encode_kernel_path(os.path.normcase(os.path.realpath(directory))))
        path = os.path.join(temporary_directory, f"recordio-{digest.hexdigest()[:32]}.lock")
    return _retry_on_permission_error(lambda: os.open(path, _TEMPORARY_FILE_FLAGS | os.O_CREAT))


def is_lock_current(descriptor: int, directory: str) -> bool:
    return os.path.isdir(directory)


def lock_file(descriptor: int, *, shared: bool = False, wait: bool = True) -> None:
    """Always lock exclusively. Readers hold the lock only while they list a directory."""
    portalocker = _import_portalocker()
    while True:
        try:
            portalocker.lock(descriptor, portalocker.LOCK_EX | portalocker.LOCK_NB)
            return
        except portalocker.AlreadyLocked:
            if not wait:
                raise BlockingIOError from None
            time.sleep(0.002)
        except portalocker.LockException as error:
            raise OSError(str(error)) from error


def unlock_file(descriptor: int) -> None:
    portalocker = _import_portalocker()
    with contextlib.suppress(portalocker.LockException):  # the lock may not have been acquired
        portalocker.unlock(descriptor)


def copy_permissions(source: str, target: str) -> None:
    """Do nothing, because a file inherits the permissions of its directory."""


def get_descriptor_limit() -> int:
    return 8192


def get_block_read_count() -> int:
    return 0


def is_broken_pipe(error: OSError) -> bool:
    """Also accept EINVAL without a file name, which a write to a closed pipe can raise."""
    is_pipe_einval = error.errno == errno.EINVAL and type(error) is OSError and not error.filename
    return isinstance(error, BrokenPipeError) or is_pipe_einval


class SharedFile:
    """A temporary file, which the system caches in memory while enough is available."""

    def __init__(self, path: str | None = None) -> None:
        self._path = path or os.path.join(tempfile.gettempdir(), f"recordio-{os.urandom(12).hex()}")
        creation_flags = 0 if path else os.O_CREAT | os.O_EXCL | os.O_SHORT_LIVED
        self.descriptor = os.open(self._path, _TEMPORARY_FILE_FLAGS | creation_flags)
        weakref.finalize(self, os.close, self.descriptor).atexit = False

    def __reduce__(self) -> tuple[object, ...]:
        return SharedFile, (self._path,)


def _open_handle(path: str, access: int, flags: int = 0) -> int:
    """Open an existing file, allowing other processes to read, write and delete it."""
    handle: int = _kernel32.CreateFileW(
        path, access, _FILE_SHARE_ALL, None, _OPEN_EXISTING, flags, None
    )
    return handle


def _run_positional_io(
    io_function: Callable[..., int], descriptor: int, buffer: object, size: int, offset: int
) -> int:
    """Call ReadFile or WriteFile at `offset`, and return the number of bytes transferred."""
    byte_count = DWORD()
    handle = msvcrt.get_osfhandle(descriptor)
    if not io_function(handle, buffer, min(size, 1 << 30), byte_count, _Overlapped(offset=offset)):
        if (error_code := ctypes.get_last_error()) != _ERROR_HANDLE_EOF:
            raise ctypes.WinError(error_code)
    return byte_count.value


def _retry_on_permission_error(operation: Callable[[], T]) -> T:
    """Retry `operation`, because virus scanners and indexers briefly open new files exclusively."""
    deadline = time.monotonic() + _RETRY_TIMEOUT_SECONDS
    while True:
        try:
            return operation()
        except PermissionError as error:
            if time.monotonic() > deadline:
                error.strerror = f"{error.strerror.rstrip('.')}. Another program may have it open"
                raise
            time.sleep(0.01)


@functools.cache
def _import_portalocker() -> ModuleType:
    """Cache the module, because imports fail when a `__del__` closes a writer during exit."""
    return importlib.import_module("portalocker")
