"""Detects whether the program has failed since an object was created, for use in finalizers."""

import builtins
import functools
import opcode
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import NoReturn

_POP_EXCEPT = opcode.opmap["POP_EXCEPT"]
# The exception of an `except` clause is released by POP_EXCEPT or by the next two instructions.
_HANDLER_END_LENGTH = 3
# The pools of these modules store the exception of a task, and release it after the task has ended.
_POOL_MODULES = ("multiprocessing.pool", "concurrent.futures.thread")
_EXIT_FUNCTIONS = ((sys, "exit"), (builtins, "exit"), (builtins, "quit"))


class FailureMonitor:
    """Observes exceptions and `sys.exit` from its creation until `stop_monitoring`.

    Exit handlers can't read the exit status, so an active monitor wraps `_EXIT_FUNCTIONS`.
    """

    def __init__(self) -> None:
        self._earlier_exceptions = _get_unhandled_exception(), sys.exception()
        self.thread = threading.current_thread()
        self.is_exit_successful: bool | None = None  # None until sys.exit() is called
        self._task_calls = []  # the (code, instruction) of each pool frame on the current stack
        self._worker_frame: FrameType | None = None  # set in a multiprocessing worker
        for frame in _walk_stack(sys._getframe(1)):
            if frame.f_globals.get("__name__") in _POOL_MODULES:
                self._task_calls.append((frame.f_code, frame.f_lasti))
            elif frame.f_code.co_qualname == "BaseProcess._bootstrap":
                self._worker_frame = self._worker_frame or frame
        _monitors.add(self)
        for module, name in _EXIT_FUNCTIONS:
            function = getattr(module, name, None)  # `python -S` has no exit or quit
            if function and not isinstance(function, _ExitRecorder):
                setattr(module, name, _ExitRecorder(function))

    def stop_monitoring(self) -> None:
        _monitors.discard(self)
        for module, name in _EXIT_FUNCTIONS:
            if not _monitors and isinstance(recorder := getattr(module, name, None), _ExitRecorder):
                setattr(module, name, recorder.original_function)

    def has_program_failed(self) -> bool:
        """Return whether an exception was unhandled, or the exit status will be nonzero."""
        if self._is_new_failure(_get_unhandled_exception()) or self.is_exit_successful is False:
            return True
        if self._worker_frame is None:
            return False
        # A multiprocessing worker runs its finalizers before or after it handles the exception,
        # depending on the Python version.
        return self._is_new_failure(sys.exception()) or bool(
            self._worker_frame.f_locals.get("exitcode")
        )

    def is_released_by_exception(self, frame: FrameType | None) -> bool:
        """Return whether `frame` is releasing the monitor's owner because of an exception.

        A traceback holds the local variables of the functions that its exception interrupted.
        """
        if frame is None or self.is_exit_successful:
            return False
        opcodes = frame.f_code.co_code[: frame.f_lasti + 1 : 2]
        if self._is_new_failure(sys.exception()) or _POP_EXCEPT in opcodes[-_HANDLER_END_LENGTH:]:
            return True
        # If the pool task that created this monitor has ended, its stored exception held the owner.
        active_calls = [(caller.f_code, caller.f_lasti) for caller in _walk_stack(frame)]
        return any(call not in active_calls for call in self._task_calls)

    def _is_new_failure(self, exception: BaseException | None) -> bool:
        """Return whether `exception` is a failure that occurred after this monitor was created."""
        if isinstance(exception, SystemExit) and exception.code in (None, 0):
            return False
        return exception is not None and exception not in self._earlier_exceptions


class _ExitRecorder:
    """Wraps an exit function, and reports its status to the active monitors."""

    def __init__(self, original_function: Callable[[str | int | None], NoReturn]) -> None:
        functools.update_wrapper(self, original_function, updated=())
        self.original_function = original_function

    def __call__(self, code: str | int | None = None) -> NoReturn:
        thread = threading.current_thread()
        for monitor in _monitors.copy():
            if thread in (monitor.thread, threading.main_thread()):
                monitor.is_exit_successful = code in (None, 0)
        self.original_function(code)


def _walk_stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _get_unhandled_exception() -> BaseException | None:
    return getattr(sys, "last_value", None)


_monitors: weakref.WeakSet[FailureMonitor] = weakref.WeakSet()
