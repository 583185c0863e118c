"""Hashes the state that user functions refer to, in order to detect a change between epochs."""

import hashlib
import os
from collections.abc import Callable, Sequence
from types import FunctionType, SimpleNamespace


def hash_function_state(functions: Sequence[Callable[..., object]]) -> bytes:
    """Return a hash of the closures, globals and attributes of `functions`.

    Modules and importable classes are hashed only by name. If the state cannot be pickled, each
    call returns a different hash.
    """
    import cloudpickle

    hasher = hashlib.sha256()
    try:
        cloudpickle.dump([*map(_copy_function, functions)], SimpleNamespace(write=hasher.update))
    except Exception:  # any `__reduce__` may raise anything
        return os.urandom(hasher.digest_size)
    return hasher.digest()


def _copy_function(function: Callable[..., object]) -> Callable[..., object]:
    """Return a copy that can't be imported by name, so that it is pickled with its globals."""
    if not isinstance(function, FunctionType):
        return function
    return FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
