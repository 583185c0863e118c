"""Reuses the memory of large arrays after they are garbage collected."""

import contextlib
import weakref
from collections import deque

import numpy as np
from numpy.typing import DTypeLike

from recordio.types import Array, Buffer

_MIN_POOLED_SIZE = 1 << 18
_MAX_POOLED_SIZE = 256 << 20


class BufferPool:
    """Allocates arrays in recently freed buffers.

    The page faults of newly mapped memory cost more than decoding a batch into it.
    """

    def __init__(self) -> None:
        self._free_buffers: deque[Buffer] = deque(maxlen=2)

    def __reduce__(self) -> tuple[object, ...]:
        return BufferPool, ()

    def allocate_array(self, item_count: int, dtype: DTypeLike) -> Array:
        """Return an uninitialized array. Its buffer is reused after its last view is released."""
        size = item_count * np.dtype(dtype).itemsize
        if not _MIN_POOLED_SIZE <= size <= _MAX_POOLED_SIZE:
            return np.empty(item_count, dtype)
        buffer = None
        with contextlib.suppress(IndexError):
            buffer = self._free_buffers.pop()
        if buffer is None or not size <= len(buffer) <= 2 * size:
            buffer = np.empty(size + size // 4, np.uint8)
        # The memoryview makes `array`, rather than `buffer`, the base object of every later view.
        array = np.frombuffer(buffer.data, dtype, item_count)
        weakref.finalize(array, self._free_buffers.append, buffer).atexit = False
        return array
