"""Worker processes, for user functions that hold the GIL. Importing this module imports loky.

A task and its result are pickled directly into a `SharedFile`, so loky's pipes carry only the index
of that file. Workers take seconds to import a framework, so a pool is reused across epochs.
"""

from __future__ import annotations

import atexit
import contextlib
import itertools
import os
import pickle
import signal
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, wait
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.util import Finalize
from queue import SimpleQueue
from typing import Any, BinaryIO, Literal, TypeVar

import loky

from recordio.concurrency.serialization import deserialize_function, dump_value, serialize_function
from recordio.concurrency.shutdown import register_exit_handler
from recordio.errors import Error, UsageError
from recordio.system import SharedFile, register_at_fork

R = TypeVar("R")

_IDLE_TIMEOUT_SECONDS = 300
_CANCEL_TIMEOUT_SECONDS = 1.0  # how long a canceled task may run before its pool is shut down
_POLL_INTERVAL_SECONDS = 0.05
# There is one worker for each core, so a worker's libraries should use a single thread.
_THREAD_COUNT_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "RAYON_NUM_THREADS",
)
# Makes the hash of a str equal in all workers. The hash seed of this process can't be read.
_HASH_SEED = str(int.from_bytes(os.urandom(3)) + 1)

_function_ids = itertools.count()
_running_pools: set[ProcessPool] = set()
_idle_pools: list[ProcessPool] = []


class WorkerError(Error):
    """A task raised an exception in a worker. The message is the worker's traceback."""


class PoolUnavailableError(Exception):
    """The pool accepts no more tasks, for example because the interpreter is exiting."""


@dataclass(frozen=True)
class FunctionHandle:
    """Refers to a registered function in a task, so that a worker receives it once per epoch."""

    function_id: int

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return _worker_functions[self.function_id](*args, **kwargs)


class ProcessPool:
    """A fixed number of worker processes, which one iterator at a time uses.

    There are two shared files for each worker, so that its next task is always ready.
    """

    def __init__(self, worker_count: int) -> None:
        self._worker_count = worker_count
        self._is_shut_down = False
        self._files = [SharedFile() for _ in range(2 * worker_count)]
        self._free_file_indices: SimpleQueue[int] = SimpleQueue()
        for file_index in range(len(self._files)):
            self._free_file_indices.put(file_index)
        # The key is the function's id(). The value references the function, so the id isn't reused.
        self._handles: dict[int, tuple[object, FunctionHandle]] = {}
        self._serialized_functions: dict[int, bytes] = {}
        self._registration_lock = threading.Lock()
        self._idle_timer: threading.Timer | None = None
        # Nothing is written to this pipe. It closes when this process dies, and the workers exit.
        parent_pipe_reader, self._parent_pipe_writer = Pipe(duplex=False)
        self._executor = loky.ProcessPoolExecutor(
            worker_count,
            initializer=_initialize_worker,
            initargs=(self._files, parent_pipe_reader),
            env=_build_worker_environment(),
        )
        _running_pools.add(self)
        # A multiprocessing child joins its own children before any `atexit` handler runs.
        self._finalizer = Finalize(None, self.shutdown, exitpriority=100)

    @staticmethod
    def acquire(worker_count: int) -> ProcessPool:
        """Return an idle pool or a new one, for the caller's exclusive use until `release`."""
        for pool in _idle_pools[::-1]:
            if pool._worker_count == worker_count and _remove_idle_pool(pool):
                assert pool._idle_timer
                pool._idle_timer.cancel()
                with contextlib.suppress(loky.BrokenProcessPool, PoolUnavailableError):
                    pool._submit_call(int).result()  # a no-op that fails if a worker has died
                    return pool
                pool.shutdown()
        return ProcessPool(worker_count)

    def release(self) -> None:
        """Make the pool idle, and discard its registered functions. No task may be running."""
        self._handles.clear()
        self._serialized_functions.clear()
        if self._is_shut_down:
            return
        for file in self._files:
            os.ftruncate(file.descriptor, 0)
        # loky's `timeout=` would also stop workers during a pause within an epoch, which resets the
        # state of their functions. It would also leave the shared files and loky's threads open.
        timer = self._idle_timer = threading.Timer(_IDLE_TIMEOUT_SECONDS, self._shutdown_if_idle)
        timer.daemon = True
        _idle_pools.append(self)
        with contextlib.suppress(RuntimeError):  # the interpreter is exiting
            timer.start()

    def shutdown(self) -> None:
        """Kill the workers."""
        self._is_shut_down = True
        _running_pools.discard(self)
        self._finalizer.cancel()
        self._executor.shutdown(kill_workers=True)

    def register_function(self, function: Callable[..., object]) -> FunctionHandle:
        """Serialize `function` once, and return a handle that a task can call in its place."""
        with self._registration_lock:
            if id(function) not in self._handles:
                function_id = next(_function_ids)
                try:
                    self._serialized_functions[function_id] = serialize_function(function)
                except Exception as error:
                    raise _build_pickling_error(
                        "an object that a function refers to", error
                    ) from None
                self._handles[id(function)] = function, FunctionHandle(function_id)
            return self._handles[id(function)][1]

    def run_task(self, task: Callable[[], R], cancel_event: threading.Event) -> R:
        """Run `task` in a worker and return its result, or raise CancelledError if canceled."""
        file_index = self._free_file_indices.get()
        try:
            if cancel_event.is_set():
                raise CancelledError
            try:
                _write_value(task, self._files[file_index])
            except (pickle.PicklingError, TypeError) as error:
                raise _build_pickling_error("an element", error) from None
            functions = self._serialized_functions.copy()
            # Send only the ids at first, since the worker usually has the functions already.
            future = self._submit_call(_execute_task, file_index, dict.fromkeys(functions))
            has_run = self._wait_for_task(future, cancel_event)
            if not has_run:
                future = self._submit_call(_execute_task, file_index, functions)
                self._wait_for_task(future, cancel_event)
            return _read_value(self._files[file_index])  # type: ignore[no-any-return]
        except loky.BrokenProcessPool as error:
            self.shutdown()
            # The chained exception reports the exit codes of the workers.
            raise Error(
                "A worker process of options(processes=) died. A function may have crashed it, or "
                "it may have run out of memory."
            ) from error
        finally:
            self._free_file_indices.put(file_index)

    def _shutdown_if_idle(self) -> None:
        if _remove_idle_pool(self):
            self.shutdown()

    def _submit_call(self, function: Callable[..., R], *arguments: object) -> Future[R]:
        try:
            return self._executor.submit(function, *arguments)  # type: ignore[no-any-return]
        except loky.BrokenProcessPool:  # a subclass of RuntimeError
            raise
        except RuntimeError:
            raise PoolUnavailableError from None

    def _wait_for_task(self, future: Future[R], cancel_event: threading.Event) -> R:
        try:
            while not (wait([future], _POLL_INTERVAL_SECONDS).done or cancel_event.is_set()):
                pass
            wait([future], _CANCEL_TIMEOUT_SECONDS)
        finally:
            if not future.done():  # the task would later overwrite the file of another task
                self.shutdown()
        if cancel_event.is_set():
            raise CancelledError
        return future.result()


def _build_worker_environment() -> dict[str, str]:
    """Return the environment variables to override in the workers."""
    environment = {name: "1" for name in _THREAD_COUNT_VARIABLES if name not in os.environ}
    environment["LOKY_MAX_MEMORY_LEAK_SIZE"] = "1e18"  # loading a model would count as a leak
    if not os.environ.get("PYTHONHASHSEED", "").isdigit():
        environment["PYTHONHASHSEED"] = _HASH_SEED
    return environment


def _build_pickling_error(description: str, error: Exception) -> UsageError:
    return UsageError(
        f"options(processes=) can't pickle {description}: {error}. Create that object inside the "
        "function, or remove processes=."
    )


def _remove_idle_pool(pool: ProcessPool) -> bool:
    """Atomically remove `pool` from the idle list. Return False if another thread did so first."""
    try:
        _idle_pools.remove(pool)
    except ValueError:
        return False
    return True


def _shutdown_all_pools() -> None:
    for pool in list(_running_pools):
        pool.shutdown()


def _reset_after_fork() -> None:
    """Drop the parent's pools in a forked child, which must not keep their workers alive."""
    for pool in _running_pools:
        pool._parent_pipe_writer.close()
    _running_pools.clear()
    _idle_pools.clear()


register_exit_handler(_shutdown_all_pools)
register_at_fork(after_in_child=_reset_after_fork)


def _open_from_start(shared_file: SharedFile, mode: Literal["rb", "wb"]) -> BinaryIO:
    """Rewind and open the file. Its position can be shared, so one process at a time uses it."""
    os.lseek(shared_file.descriptor, 0, os.SEEK_SET)
    return open(shared_file.descriptor, mode, closefd=False)


def _write_value(value: object, shared_file: SharedFile) -> None:
    with _open_from_start(shared_file, "wb") as file:
        dump_value(value, file)


def _read_value(shared_file: SharedFile) -> Any:
    with _open_from_start(shared_file, "rb") as file:
        return pickle.load(file)


# The rest of this module runs in the workers.

_worker_files: list[SharedFile] = []
_worker_functions: dict[int, Callable[..., object]] = {}


def _initialize_worker(files: Sequence[SharedFile], parent_pipe: Any) -> None:
    def wait_for_parent_exit() -> None:
        with contextlib.suppress(EOFError, OSError):
            parent_pipe.recv_bytes()
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # only the parent handles Ctrl-C
    atexit.register(os._exit, 0)  # tearing down a framework would add seconds to the parent's exit
    _worker_files[:] = files
    threading.Thread(target=wait_for_parent_exit, daemon=True).start()


def _execute_task(file_index: int, functions: dict[int, bytes | None]) -> bool:
    """Run the task in a shared file, and overwrite the task with its result.

    `functions` maps the id of each function of this epoch to its pickle, or to None. If this worker
    lacks a function whose pickle is None, return False without running the task.
    """
    for function_id, data in functions.items():
        if data is None and function_id not in _worker_functions:
            return False
    for function_id in list(_worker_functions):
        if function_id < min(functions):  # it belongs to an earlier epoch
            del _worker_functions[function_id]
    try:
        for function_id, data in functions.items():
            if data and function_id not in _worker_functions:
                _worker_functions[function_id] = deserialize_function(data)
        file = _worker_files[file_index]
        result = _read_value(file)()
        _write_value(result, file)
    except BaseException:
        raise WorkerError(traceback.format_exc()) from None
    return True
