"""Decorators for functions that Numba compiles on first use, and that run without the GIL.

A kernel's signature is derived from the text of its parameter annotations; see
`lowering.get_numba_type`.
"""

import ctypes
import functools
import inspect
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar, cast

from recordio.errors import UsageError
from recordio.system import register_at_fork
from recordio.types import Array

F = TypeVar("F", bound=Callable[..., object])
R = TypeVar("R")

# How long a tiered kernel is interpreted. Importing Numba takes several times as long, so a small
# job finishes sooner without it.
INTERPRETER_SECONDS = 0.08
_IMPORT_TIME_NS = time.time_ns()

_view_first_byte: Callable[[Array], ctypes.c_char] = ctypes.c_char.from_buffer  # type: ignore[assignment]
_unregistered_functions: list[Callable[..., object]] = []
_compile_lock = threading.RLock()
# A child forked during compilation would inherit Numba's own lock, which nothing would release.
register_at_fork(
    before=_compile_lock.acquire,
    after_in_parent=_compile_lock.release,
    after_in_child=_compile_lock.release,
)


def kernel(function: F) -> F:
    """Compile `function` on its first call."""
    dispatcher: Callable[..., object] | None = None

    @functools.wraps(function)
    def call_kernel(*arguments: object) -> object:
        nonlocal dispatcher
        if dispatcher is None:
            dispatcher = _get_dispatcher(function)
        return dispatcher(*arguments)

    return cast(F, call_kernel)


def tiered_kernel(function: F) -> F:
    """Interpret `function` until it has run for `INTERPRETER_SECONDS` in total, then compile it."""
    compiled_function = kernel(function)
    interpreted_seconds = 0.0

    @functools.wraps(function)
    def call_kernel(*arguments: object) -> object:
        nonlocal interpreted_seconds
        if interpreted_seconds >= INTERPRETER_SECONDS:
            return compiled_function(*arguments)
        start_time = time.perf_counter()
        result = function(*arguments)
        interpreted_seconds += time.perf_counter() - start_time
        return result

    return cast(F, call_kernel)


def inline_function(function: F) -> F:
    """Inline `function` into each kernel that calls it. Python code can still call it directly."""
    _unregistered_functions.append(function)
    return function


def bind_kernel(function: Callable[..., R], *arguments: object) -> Callable[[], R]:
    """Return a callable that runs a kernel on `arguments`, whose types are checked only once."""
    dispatcher = _get_dispatcher(inspect.unwrap(function))
    ((parameter_types, compile_result),) = dispatcher.overloads.items()
    for argument, expected_type in zip(arguments, parameter_types, strict=True):
        actual_type = dispatcher.typeof_pyval(argument)
        assert dispatcher.typingctx.can_convert(actual_type, expected_type), (
            actual_type,
            expected_type,
        )
    return functools.partial(compile_result.entry_point, *arguments)


def get_array_address(array: Array) -> int:
    try:
        return ctypes.addressof(_view_first_byte(array))  # three times as fast as `array.ctypes`
    except (TypeError, ValueError):  # the array is read-only or empty
        return int(array.ctypes.data)


def _get_dispatcher(function: Callable[..., object]) -> Any:
    with _compile_lock:
        return _compile_kernel(function)


@functools.cache
def _compile_kernel(function: Callable[..., object]) -> Any:
    """Return a Numba dispatcher for `function`, with its one signature compiled or loaded."""
    import numba
    from numba.extending import register_jitable

    from recordio.kernels.compiler import disk_cache, lowering

    if numba.config.DISABLE_JIT:
        raise UsageError(
            f"NUMBA_DISABLE_JIT is {numba.config.DISABLE_JIT}, but recordio's kernels use LLVM "
            "intrinsics and must be compiled. Unset NUMBA_DISABLE_JIT, or set it to 0."
        )
    while _unregistered_functions:
        register_jitable(forceinline=True, **lowering.JIT_OPTIONS)(_unregistered_functions.pop())
    signature = tuple(
        lowering.get_numba_type(annotation)
        for name, annotation in function.__annotations__.items()
        if name != "return"
    )
    dispatcher: Any = numba.njit(nogil=True, **lowering.JIT_OPTIONS)(function)
    disk_cache.enable_disk_cache(dispatcher, _IMPORT_TIME_NS)
    dispatcher.compile(signature)
    dispatcher.disable_compile()
    return dispatcher
