"""`FrameReader`: reads frames at known offsets into one buffer, and caches file descriptors."""

import weakref
from collections.abc import Callable

import numpy as np

from recordio.kernels.compiler.jit import bind_kernel
from recordio.kernels.records.frame_reading import (
    BUFFER_PADDING,
    BUFFER_TOO_SMALL,
    DESCRIPTOR,
    RECORD,
    OpenFileTable,
    RowStatus,
    prefetch_frames,
    read_frames,
)
from recordio.system import close_kernel_file, get_block_read_count
from recordio.system.limits import get_open_file_limit, reserve_descriptors
from recordio.types import Bytes, Ints, IntTable

_MAX_ROWS_WITHOUT_PREFETCH = 8


class FrameReader:
    """The open files and the read buffer of one thread.

    `paths` contains the encoded file paths that the rows of a frame table refer to. The descriptor
    budget is divided among `thread_count` such readers.
    """

    def __init__(self, paths: Bytes, shard_count: int, thread_count: int = 1) -> None:
        self._paths = paths
        descriptor_budget = max(1, get_open_file_limit() // 4 // thread_count)
        descriptor_count = reserve_descriptors(self, min(shard_count, descriptor_budget))
        self.keeps_files_open = descriptor_count > 0
        self._descriptors = np.full((max(1, descriptor_count), 2), -1, np.int64)
        self._buffer = np.empty(BUFFER_PADDING, np.uint8)
        self._is_page_cache_cold = False
        weakref.finalize(self, _close_descriptors, self._descriptors).atexit = False

    def read(self, rows: IntTable) -> tuple[Bytes, Ints, RowStatus]:
        """Read the frames of the frame table `rows`, and verify their CRCs.

        Return the buffer, the bounds of the frames in it, and the first invalid row or
        `ALL_ROWS_VALID`. The next call overwrites the buffer.
        """
        row_count = len(rows)
        bounds = np.empty(row_count + 1, np.int64)
        is_random_access = (
            row_count > _MAX_ROWS_WITHOUT_PREFETCH
            and rows[-1, RECORD] - rows[0, RECORD] != row_count - 1
        )
        initial_disk_read_count = get_block_read_count() if is_random_access else 0
        if is_random_access and self._is_page_cache_cold:
            # Without read-ahead advice, the disk would receive these reads one at a time.
            prefetch_frames(rows, self._paths, self._descriptors)
        while True:
            result = read_frames(rows, self._paths, self._descriptors, self._buffer, bounds)
            if result != BUFFER_TOO_SMALL:
                break
            required_size = bounds[-1]
            self._buffer = np.empty(int(required_size * 1.25) + BUFFER_PADDING, np.uint8)
        if is_random_access:
            disk_read_count = get_block_read_count() - initial_disk_read_count
            self._is_page_cache_cold = disk_read_count > row_count // 16
        if not self.keeps_files_open:
            _close_descriptors(self._descriptors)
        return self._buffer, bounds, result

    def bind_single_read(
        self, rows: IntTable, max_frame_size: int
    ) -> tuple[Callable[[], int], Bytes, Ints]:
        """Return a function that reads the only row of `rows`, and its output buffer and bounds."""
        buffer = np.empty(max_frame_size + BUFFER_PADDING, np.uint8)
        bounds = np.zeros(2, np.int64)
        read_frame = bind_kernel(read_frames, rows, self._paths, self._descriptors, buffer, bounds)
        return read_frame, buffer, bounds


def _close_descriptors(descriptors: OpenFileTable) -> None:
    for descriptor in descriptors[:, DESCRIPTOR].tolist():
        if descriptor >= 0:
            close_kernel_file(descriptor)
    descriptors[:] = -1
