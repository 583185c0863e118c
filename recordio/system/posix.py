"""The system interface for Linux and macOS. Its docstrings also apply to `win32`."""

import contextlib
import fcntl
import os
import resource
import stat
import sys
import tempfile
import weakref
from typing import Any

IS_WINDOWS = False
# The argument of posix_fadvise() that starts read-ahead, or None if the system has no such call.
READ_AHEAD_ADVICE: int | None = getattr(os, "POSIX_FADV_WILLNEED", None)
# The encoding of redirected standard output. None selects that of the locale.
PIPED_ENCODING: str | None = None
# The timeout that lets a blocking wait respond to Ctrl-C. None if Ctrl-C interrupts waits.
MAX_WAIT_SECONDS: float | None = None

register_at_fork = os.register_at_fork
read_bytes_at = os.pread
write_at = os.pwrite
close_kernel_file = os.close  # closes a file that a compiled kernel opened


def normalize_separators(path: str) -> str:
    """Return a local path with "/" as its only separator, as recordio represents every path."""
    return path


def encode_kernel_path(path: str) -> bytes:
    """Return `path` as the null-terminated string that a compiled kernel needs to open it."""
    return os.fsencode(path) + b"\0"


def open_for_reading(path: str, flags: int = os.O_RDONLY) -> int:
    """Return a descriptor that lets other processes replace or remove the file while it is open.

    This function can also be the `opener` argument of `open`.
    """
    return os.open(path, flags)


def get_change_time(path: str, status: os.stat_result) -> int:
    """Return when the file's content or metadata last changed, in nanoseconds.

    Unlike the modification time, tools can't set it back.
    """
    return status.st_ctime_ns


def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
    """Read into `buffer` from `offset`, and return the number of bytes read."""
    return os.preadv(descriptor, [buffer], offset)


def replace_file(source: str, target: str) -> None:
    """Rename `source` to `target`, even if `target` exists and is open."""
    os.replace(source, target)


def remove_file(path: str) -> None:
    """Remove a file, even if it is open."""
    os.unlink(path)


def sync_path(path: str) -> None:
    """Flush the content of a file, or the entries of a directory, to durable storage."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if hasattr(fcntl, "F_FULLFSYNC"):  # on macOS, fsync() does not flush the drive's cache
            with contextlib.suppress(OSError):  # some file systems support only fsync()
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
                return
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def allocate_file_space(descriptor: int, size: int) -> None:
    """Preallocate `size` bytes of disk space, if the system supports that."""
    if sys.platform == "linux":
        os.posix_fallocate(descriptor, 0, size)


def open_directory_lock(directory: str, is_owned: bool) -> int:
    """Return a descriptor to pass to `lock_file` in order to lock `directory`.

    `is_owned` means that recordio created the directory, so a lock file may be created next to it.
    """
    return os.open(directory, os.O_RDONLY)


def is_lock_current(descriptor: int, directory: str) -> bool:
    """Return whether a descriptor from `open_directory_lock` still refers to `directory`.

    If the directory has been removed, this may raise FileNotFoundError instead of returning False.
    """
    return os.path.samestat(os.fstat(descriptor), os.stat(directory))


def lock_file(descriptor: int, *, shared: bool = False, wait: bool = True) -> None:
    """Acquire an advisory lock. With `wait=False`, raise BlockingIOError if it is unavailable."""
    operation = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    fcntl.flock(descriptor, operation if wait else operation | fcntl.LOCK_NB)


def unlock_file(descriptor: int) -> None:
    """Release a lock. Closing the descriptor is not enough if a forked child has inherited it."""
    fcntl.flock(descriptor, fcntl.LOCK_UN)


def copy_permissions(source: str, target: str) -> None:
    """Copy the mode and the group and, if this process runs as root, the owner."""
    status = os.stat(source)
    os.chmod(target, stat.S_IMODE(status.st_mode))
    os.chown(target, status.st_uid if os.geteuid() == 0 else -1, status.st_gid)


def get_descriptor_limit() -> int:
    """Return the soft limit on open files, or a negative number if there is none."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def get_block_read_count() -> int:
    """Return the number of blocks that this thread has read from disk, not from the page cache."""
    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_inblock


def is_broken_pipe(error: OSError) -> bool:
    return isinstance(error, BrokenPipeError)


class SharedFile:
    """An anonymous file that is deleted when the last process closes it. It is in memory on Linux.

    A child process shares the file if it receives this object at startup. Unlike a memory mapping,
    the file grows as it is written, and running out of space raises an error instead of a signal.
    """

    def __init__(self, inherited_descriptor: Any = None) -> None:
        if inherited_descriptor is not None:
            self.descriptor: int = inherited_descriptor.detach()
        elif hasattr(os, "memfd_create"):
            self.descriptor = os.memfd_create("recordio")
        else:
            with tempfile.TemporaryFile() as file:
                self.descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.descriptor).atexit = False

    def __reduce__(self) -> tuple[object, ...]:
        from multiprocessing.reduction import DupFd

        return SharedFile, (DupFd(self.descriptor),)
