"""Advisory locks on local directories. Object stores and some file systems have none."""

import contextlib
import errno
import os
import threading
import time
from collections.abc import Callable, Iterator

from recordio import system
from recordio.errors import StorageError, UsageError
from recordio.formatting import escape_unprintable
from recordio.storage.paths import join_path, redact_url, split_path
from recordio.storage.store import Store, is_permission_error, translate_os_errors

COMMIT_TIMEOUT = 60.0  # seconds that a writer waits for another writer's commit
LISTING_TIMEOUT = 10.0  # seconds; after that, a reader relies on the journal alone
_COMMIT_LOCK_NAME = ".recordio-commit.lock"
_POLL_INTERVAL = 0.001  # seconds
_open_descriptors: set[int] = set()
_thread_state = threading.local()  # its `locked_directories` lists this thread's commit locks


class DirectoryLock:
    """An exclusive lock on the hidden directory `path`, which is created if it is missing."""

    def __init__(self, store: Store, path: str) -> None:
        self._store = store
        self._path = path
        self._descriptor: int | None = None

    def try_acquire(self) -> bool:
        """Take the lock without blocking. Return False if another writer holds it."""
        path = self._store.get_absolute_path(self._path)
        while self._descriptor is None:
            with translate_os_errors("write in", split_path(path)[0]):
                with contextlib.suppress(FileExistsError):
                    os.mkdir(path)
                try:
                    self._descriptor = system.open_directory_lock(path, is_owned=True)
                except OSError as error:
                    if error.errno not in (errno.ENOENT, errno.ESTALE):
                        raise
                    continue  # the previous holder has just removed the directory
            _open_descriptors.add(self._descriptor)
            try:
                system.lock_file(self._descriptor, wait=False)
                if not system.is_lock_current(self._descriptor, path):
                    self.release()
            except FileNotFoundError:  # a lock on a removed directory excludes no other writer
                self.release()
            except BlockingIOError:
                self.release()
                return False
            except OSError:  # the file system does not support locks
                pass
        return True

    def release(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor in _open_descriptors:
            _open_descriptors.discard(descriptor)
            with contextlib.suppress(OSError):
                system.unlock_file(descriptor)
            os.close(descriptor)


def _close_inherited_descriptors() -> None:
    """Prevent a forked child from holding its parent's locks after the parent has exited."""
    _thread_state.locked_directories = []
    while _open_descriptors:
        os.close(_open_descriptors.pop())


system.register_at_fork(after_in_child=_close_inherited_descriptors)


def _wait_until(condition: Callable[[], bool], timeout: float) -> bool:
    """Poll `condition`, and return whether it became true within `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_INTERVAL)
    return True


@contextlib.contextmanager
def lock_commits(store: Store, directory: str) -> Iterator[None]:
    """Serialize all commits and recoveries in `directory`.

    The lock is reentrant, because garbage collection can close another writer during a commit.
    """
    locked_directories: list[str] = getattr(_thread_state, "locked_directories", [])
    if not store.is_local or any(
        store.get_real_path(path) == store.get_real_path(directory) for path in locked_directories
    ):
        yield
        return
    lock_path = join_path(directory, _COMMIT_LOCK_NAME)
    lock = DirectoryLock(store, lock_path)
    try:
        if not _wait_until(lock.try_acquire, COMMIT_TIMEOUT):
            display_path = escape_unprintable(redact_url(directory)) or "."
            raise UsageError(
                f"Another writer has been committing to {display_path} for over "
                f"{COMMIT_TIMEOUT:g} seconds, so nothing was written. Resume or stop that process, "
                "and run this command again."
            )
    except StorageError as error:
        # In a shared directory such as /tmp, the lock can be private to another user.
        if not is_permission_error(error):
            raise
    try:
        _thread_state.locked_directories = [*locked_directories, store.get_absolute_path(directory)]
        yield
    finally:
        _thread_state.locked_directories = locked_directories
        with contextlib.suppress(OSError):
            os.rmdir(store.get_absolute_path(lock_path))
        lock.release()


@contextlib.contextmanager
def lock_listing(store: Store, directory: str, *, shared: bool) -> Iterator[None]:
    """Prevent readers (`shared`) from listing `directory` while a writer renames files in it.

    This locks the directory itself, so readers need no write permission. Any program can hold such
    a lock, so it is skipped after `LISTING_TIMEOUT`, and writers never rely on it for exclusion.
    """

    def try_lock() -> bool:
        try:
            system.lock_file(descriptor, shared=shared, wait=False)
        except BlockingIOError:
            return False
        return True

    with contextlib.ExitStack() as stack:
        if store.is_local:
            with contextlib.suppress(OSError):
                path = store.get_absolute_path(directory)
                descriptor = system.open_directory_lock(path, is_owned=False)
                stack.callback(os.close, descriptor)
                if _wait_until(try_lock, LISTING_TIMEOUT):
                    stack.callback(system.unlock_file, descriptor)
        yield
