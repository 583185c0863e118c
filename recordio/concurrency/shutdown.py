"""Runs recordio's exit handlers after the program's threads and exit handlers have finished.

Python runs exit handlers in reverse order of registration, and `import recordio` registers this
module's. So a program's handler, such as `atexit.register(writer.close)`, can still use recordio.
"""

import atexit
import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import TextIO

# Asyncio and pyarrow import this lazily, which fails once the main thread has returned.
with contextlib.suppress(RuntimeError):
    import concurrent.futures.thread  # noqa: F401

_exit_handlers: list[Callable[[], None]] = []
_failed_process_ids: set[int] = set()  # a forked child inherits the set, but not the failure


def register_exit_handler(handler: Callable[[], None]) -> None:
    """Run `handler` at exit, in reverse order, so a module shuts down before its dependencies."""
    _exit_handlers.append(handler)


def register_worker_exit_handler(handler: Callable[[], None]) -> None:
    """Run `handler` when this process exits, if it is a multiprocessing worker.

    A forked worker exits with `os._exit`, which runs no `atexit` handler.
    """
    if (multiprocessing := sys.modules.get("multiprocessing")) and multiprocessing.parent_process():
        _register_finalizer(handler, os.getpid())


@functools.cache
def _register_finalizer(handler: Callable[[], None], process_id: int) -> None:
    """Register `handler` once in each process. `process_id` is only part of the cache key."""
    from multiprocessing.util import Finalize

    Finalize(None, handler, exitpriority=0)


def set_failure_exit_status() -> None:
    """Make this process exit with status 120, for an error that no caller can receive.

    Python exits with 120 if its final flush of `sys.stderr` fails. Unlike `os._exit`, that lets
    the remaining exit handlers run and the program's open files be flushed.
    """
    _failed_process_ids.add(os.getpid())


class _FailingStream:
    """Delegates to `stream`, and fails the flush that follows the exit handlers."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    def flush(self) -> None:
        self._stream.flush()
        if sys.is_finalizing():
            raise OSError("A finalizer of recordio failed.")


@atexit.register
def _run_exit_handlers() -> None:
    while _exit_handlers:
        handler = _exit_handlers.pop()
        handler()
    if os.getpid() in _failed_process_ids:
        sys.stderr = _FailingStream(sys.stderr)
