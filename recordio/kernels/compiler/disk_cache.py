"""Caches compiled kernels on disk. Importing this module imports Numba.

Numba's cache detects changes only in the file that defines a kernel, although the machine code
also contains functions and constants from other files. It also does not validate what it reads.
Here, each cache file starts with a digest of its content and of all sources in `recordio.kernels`.
If the digest does not match, the kernel is compiled again.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

from recordio.kernels.compiler.lowering import JIT_OPTIONS
from recordio.system import get_change_time

_KERNELS_DIRECTORY = Path(__file__).parents[1]
_DIGEST_SIZE = 32
_CacheKey = tuple[object, object, object]  # Numba's: the signature, the target CPU, a bytecode hash


def enable_disk_cache(dispatcher: Any, import_time_ns: int) -> None:
    """Attach the cache to a Numba dispatcher, unless no cache directory is writable."""
    with contextlib.suppress(OSError, RuntimeError):
        if sources_digest := _hash_sources(import_time_ns):
            dispatcher._cache = _KernelCache(dispatcher.py_func, sources_digest)


@functools.cache
def _hash_sources(import_time_ns: int) -> bytes | None:
    """Return a digest of all kernel sources.

    Return None if they may differ from the running code, for example after an upgrade.
    """
    paths = sorted(_KERNELS_DIRECTORY.rglob("*.py"))
    digest = hashlib.sha256()
    for path in paths:
        digest.update(path.read_bytes())
        if get_change_time(str(path), path.stat()) > import_time_ns:
            return None
    return digest.digest() if paths else None


class _KernelCache(FunctionCache):  # type: ignore[misc]
    """Numba's cache with different storage. Numba still chooses the directory and serializes."""

    def __init__(self, function: Callable[..., object], sources_digest: bytes) -> None:
        super().__init__(function)
        kernel_name = f"{function.__module__}.{function.__name__}"
        self._cache_file = _KernelStore(self.cache_path, kernel_name, sources_digest)

    def save_overload(self, signature: object, kernel: object) -> None:
        with contextlib.suppress(OSError):  # for example, the disk is full
            super().save_overload(signature, kernel)


class _KernelStore:
    """Stores a kernel in one file for each CPU and set of versions, which can share a directory.

    Numba calls `load` and `save`.
    """

    def __init__(self, directory: str, kernel_name: str, sources_digest: bytes) -> None:
        self._directory = directory
        self._kernel_name = kernel_name
        self._sources_digest = sources_digest

    def load(self, key: _CacheKey) -> object:
        """Return the cached kernel, or None if its file is missing, stale or corrupt."""
        try:
            data = self._get_path(key).read_bytes()
        except OSError:
            return None
        stored_digest, content = data[:_DIGEST_SIZE], data[_DIGEST_SIZE:]
        return pickle.loads(content) if stored_digest == self._compute_digest(content) else None

    def save(self, key: _CacheKey, kernel: object) -> None:
        path = self._get_path(key)
        content = dumps(kernel)
        temporary_path = path.with_suffix(f".{os.urandom(8).hex()}")
        try:
            temporary_path.write_bytes(self._compute_digest(content) + content)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)

    def _get_path(self, key: _CacheKey) -> Path:
        signature, target_cpu, _ = key
        build = (str(signature), target_cpu, JIT_OPTIONS, sys.version, numba.__version__)
        build_hash = hashlib.sha256(repr((build, llvmlite.__version__)).encode()).hexdigest()
        return Path(self._directory, f"{self._kernel_name}-{build_hash[:16]}.kernel")

    def _compute_digest(self, content: bytes) -> bytes:
        return hashlib.sha256(self._sources_digest + content).digest()
