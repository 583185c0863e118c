"""Decides whether a writer commits or discards its output: on close, `__del__`, exit and fork."""

from __future__ import annotations

import atexit
import logging
import sys
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Self

from recordio.concurrency.shutdown import (
    register_exit_handler,
    register_worker_exit_handler,
    set_failure_exit_status,
)
from recordio.errors import Error, UsageError
from recordio.formatting import escape_unprintable
from recordio.shards.manifest import Manifest
from recordio.shards.writing.shard_set_writer import ShardSetWriter
from recordio.storage.paths import redact_url
from recordio.system import register_at_fork
from recordio.system.failures import FailureMonitor

_FAILED_MESSAGE = "Closing this writer failed, so it wrote nothing."
_OTHER_PROCESS_MESSAGE = (
    "A writer works only in the process that created it. Create one in each process, such as "
    "Writer('train-00001-of-00004')."
)
_log = logging.getLogger("recordio")


class ManagedWriter(ABC):
    """Owns the `ShardSetWriter` that `open_set_writer` returns, and commits or aborts it once."""

    paths: list[str]
    """The paths of the written files. It is empty until the writer is closed."""

    _set_writer: ShardSetWriter | None = None  # None once closed, or if `__init__` has raised

    def __init__(self, open_set_writer: Callable[[], ShardSetWriter]) -> None:
        self.paths = []
        self._lock = threading.RLock()
        self._closed_message = "This writer is closed."
        self._has_failed = False
        self._is_in_with_block = False
        set_writer = open_set_writer()
        self._failure_monitor = FailureMonitor()
        self._set_writer = _open_writers[self] = set_writer
        register_worker_exit_handler(_finalize_writers)
        if not set_writer.destination.store.is_local:
            # Exit handlers run in reverse order, and this one must precede fsspec's shutdown.
            atexit.unregister(_finalize_remote_writers)
            atexit.register(_finalize_remote_writers)

    def __reduce__(self) -> tuple[object, ...]:
        raise UsageError(_OTHER_PROCESS_MESSAGE)

    @abstractmethod
    def _finish_records(self) -> Manifest:
        """Write any buffered records, and return the manifest, without its shard entries."""

    def _get_set_writer(self) -> ShardSetWriter:
        """Return the `ShardSetWriter`, or raise `UsageError` if this writer is closed."""
        if self._set_writer is None:
            raise UsageError(_FAILED_MESSAGE if self._has_failed else self._closed_message)
        return self._set_writer

    def close(self) -> None:
        """Flush the files to disk, and atomically rename them to their final names."""
        with self._lock:
            if (set_writer := self._set_writer) is None:
                if self._has_failed:
                    raise UsageError(_FAILED_MESSAGE)
                return
            try:
                self.paths = set_writer.close(self._finish_records())
            except BaseException:
                self._has_failed = True
                raise
            finally:
                self.abort()  # after a commit, this only releases resources

    def abort(self) -> None:
        """Discard the written records. Existing files are unchanged."""
        with self._lock:
            set_writer, self._set_writer = self._set_writer, None
            if set_writer:
                _open_writers.pop(self, None)
                self._failure_monitor.stop_monitoring()
                set_writer.abort()

    def _finalize_unclosed(self, is_interrupted: bool = False) -> None:
        """Commit a writer that was never closed, unless the code that used it did not finish."""
        if (set_writer := self._set_writer) is None:
            return
        path = escape_unprintable(redact_url(set_writer.destination.path))
        if is_interrupted or self._is_in_with_block or self._failure_monitor.has_program_failed():
            self.abort()
            self._has_failed = True
            _log.error(
                "The writer of %s was never closed, and the code that used it did not finish, so "
                "its records were discarded. Call close() to commit them.",
                path,
            )
            return
        try:
            self.close()
        except (Error, OSError) as error:
            _log.error("The writer of %s was never closed, and its commit failed: %s", path, error)
            set_failure_exit_status()

    def __del__(self) -> None:
        if self._set_writer is None:
            return
        # The cycle collector clears weak references first, so a writer that is still registered
        # was released by the caller's frame.
        if self in _open_writers:
            caller_frame = sys._getframe().f_back
            self._finalize_unclosed(self._failure_monitor.is_released_by_exception(caller_frame))
        elif threading.current_thread().daemon:
            # The cycle collector may be running on an I/O thread that the commit waits for.
            threading.Thread(target=self._finalize_unclosed, daemon=False).start()
        else:
            self._finalize_unclosed()

    def __enter__(self) -> Self:
        self._is_in_with_block = True
        self._failure_monitor.stop_monitoring()
        return self

    def __exit__(self, error_type: object, *exc_details: object) -> None:
        if error_type is None:
            self.close()
        else:
            self.abort()


# The strong reference to each value stops the cycle collector from finalizing it before its key.
_open_writers: weakref.WeakKeyDictionary[ManagedWriter, ShardSetWriter]
_open_writers = weakref.WeakKeyDictionary()


def _finalize_writers() -> None:
    for writer in list(_open_writers):
        writer._finalize_unclosed()


def _finalize_remote_writers() -> None:
    from recordio.storage.remote import RemoteStore

    for writer, set_writer in list(_open_writers.items()):
        if isinstance(store := set_writer.destination.store, RemoteStore):
            store.prepare_for_exit()
            writer._finalize_unclosed()


def _reset_after_fork() -> None:
    """Mark inherited writers as closed, because only the parent process can commit them."""
    while _open_writers:
        writer, _ = _open_writers.popitem()
        writer._failure_monitor.stop_monitoring()
        writer._set_writer = None
        writer._closed_message = _OTHER_PROCESS_MESSAGE
        writer._lock = threading.RLock()


register_exit_handler(_finalize_writers)
register_at_fork(after_in_child=_reset_after_fork)
