"""Pickles functions and elements for worker processes. These pickles are never stored."""

import functools
import io
import os
import pickle
import random
import sys
from collections.abc import Callable
from typing import Any, BinaryIO

import cloudpickle
import numpy as np

_CachedFunction = type(functools.cache(len))


def dump_value(value: object, file: BinaryIO) -> None:
    """Pickle a task or its result into `file`."""
    _ValuePickler(file, protocol=5).dump(value)  # protocol 5 writes arrays without copying them


def serialize_function(function: Callable[..., object]) -> bytes:
    """Pickle `function`, with the process settings that most often affect its results.

    These are the working directory, `sys.path`, the environment and PyTorch's default dtype.
    """
    torch = sys.modules.get("torch")
    dtype_name = torch and str(torch.get_default_dtype()).removeprefix("torch.")
    file = io.BytesIO()
    pickle.dump((os.getcwd(), sys.path, dict(os.environ), dtype_name), file)
    _FunctionPickler(file).dump(function)
    return file.getvalue()


def deserialize_function(data: bytes) -> Callable[..., object]:
    """Apply the settings from `serialize_function` to this process, and return the function."""
    file = io.BytesIO(data)
    working_directory, import_paths, environment, dtype_name = pickle.load(file)
    sys.path[:] = import_paths
    os.chdir(working_directory)
    os.environ.update(environment)
    function: Callable[..., object] = pickle.load(file)
    if dtype_name and (torch := sys.modules.get("torch")):
        torch.set_default_dtype(getattr(torch, dtype_name))
    return function


class _ValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles tensors as NumPy arrays. PyTorch would copy a view's entire storage, twice."""

    def reducer_override(self, value: Any) -> object:
        if (torch := sys.modules.get("torch")) and type(value) is torch.Tensor:
            try:
                return torch.from_numpy, (value.numpy(),)
            except (TypeError, RuntimeError):  # NumPy can't represent this tensor
                pass
        return super().reducer_override(value)


class _FunctionPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Reseeds random generators, whose copies would produce the same numbers in every worker."""

    def reducer_override(self, value: Any) -> object:
        if isinstance(value, np.random.Generator):
            return _create_numpy_generator, (type(value.bit_generator),)
        if isinstance(value, np.random.RandomState | random.Random):
            return _create_reseeded_generator, (type(value),)
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Generator):
            factory = functools.partial(torch.Generator, str(value.device))
            return _create_reseeded_generator, (factory,)
        if isinstance(value, _CachedFunction) and value.__module__ == "__main__":
            # Workers do not import the main script, so the function can't be pickled by reference.
            return _wrap_in_lru_cache, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


def _create_numpy_generator(
    bit_generator_type: Callable[[], np.random.BitGenerator],
) -> np.random.Generator:
    return np.random.Generator(bit_generator_type())


def _create_reseeded_generator(factory: Callable[[], Any]) -> object:
    generator = factory()
    generator.seed()
    return generator


def _wrap_in_lru_cache(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)
