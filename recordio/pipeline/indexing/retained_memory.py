"""Estimates the memory that elements retain. A view retains the entire buffer that it refers to."""

import weakref
from collections.abc import Sequence

import numpy as np

from recordio.features.columns.containers import Ragged
from recordio.types import Element

_MIN_BUFFER_BYTES = 64 << 10  # smaller buffers cannot make a queue exceed its bound noticeably
# Elements with many values are slow to inspect, so this many tasks are not inspected after one that
# retains no extra memory.
_SKIPPED_TASK_COUNT = 15


class RetainedMemoryCounter:
    """Estimates the retained bytes of each task of one iteration. Threads may share one."""

    def __init__(self) -> None:
        # A buffer that outlives its task, like a lookup table, is counted for the first task only.
        self._counted_buffers: weakref.WeakValueDictionary[int, Element]
        self._counted_buffers = weakref.WeakValueDictionary()
        self._tasks_to_skip = 0

    def estimate_element_bytes(self, elements: Sequence[Element], visible_bytes: int) -> int:
        """Return the bytes that each of a task's `elements` retains, at least `visible_bytes`.

        `visible_bytes` is the size of one element's values, without the buffers that they view.
        """
        if self._tasks_to_skip > 0:
            self._tasks_to_skip -= 1
            return visible_bytes
        retained_bytes = self._count_bytes_per_element(elements)
        is_compact = retained_bytes <= visible_bytes * 3 // 2
        self._tasks_to_skip = _SKIPPED_TASK_COUNT if is_compact else 0
        return visible_bytes if is_compact else retained_bytes

    def _count_bytes_per_element(self, elements: Sequence[Element]) -> int:
        """Return the size of the middle element's buffers that have not been counted before.

        A buffer that an adjacent element shares is divided among all `elements`.
        """
        middle = len(elements) // 2
        new_buffers = {
            buffer_id: buffer
            for buffer_id, buffer in _find_buffers(elements[middle], {}).items()
            if buffer_id not in self._counted_buffers
        }
        if not new_buffers:
            return 0
        self._counted_buffers.update(new_buffers)
        neighbors = (*elements[max(middle - 1, 0) : middle], *elements[middle + 1 : middle + 2])
        neighbor_buffers = _find_buffers(neighbors, {})
        return sum(
            _get_byte_count(buffer) // (len(elements) if buffer_id in neighbor_buffers else 1)
            for buffer_id, buffer in new_buffers.items()
        )


def _find_buffers(value: Element, buffers: dict[int, Element]) -> dict[int, Element]:
    """Add the large buffers of the arrays and tensors in `value` to `buffers`, and return it."""
    buffer = None
    if isinstance(value, np.ndarray):
        while value is not None:
            if isinstance(value, np.ndarray):  # not every base of a strided view is an array
                buffer = value
            value = getattr(value, "base", None)
    elif isinstance(value, Ragged):
        _find_buffers(value.values, buffers)
    elif isinstance(value, dict | tuple | list):
        is_scalar_list = type(value) is list and value and np.isscalar(value[0])
        if not is_scalar_list:
            for child in value.values() if isinstance(value, dict) else value:
                _find_buffers(child, buffers)
    elif hasattr(value, "untyped_storage") and str(value.layout) == "torch.strided":
        buffer = value.untyped_storage()
    is_in_memory = buffer is not None and not isinstance(buffer, np.memmap)
    if is_in_memory and _get_byte_count(buffer) >= _MIN_BUFFER_BYTES:
        buffers[id(buffer)] = buffer
    return buffers


def _get_byte_count(buffer: Element) -> int:
    """Return the size of a NumPy array or a PyTorch storage."""
    return buffer.nbytes if isinstance(buffer, np.ndarray) else int(buffer.nbytes())
