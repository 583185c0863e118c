"""A sliding buffer over a stream, for the scanner."""

from typing import Protocol

import numpy as np

from recordio.format.decompression import CorruptStreamError
from recordio.system.buffer_pool import BufferPool
from recordio.types import Bytes

DEFAULT_READ_SIZE = 1 << 20
_INITIAL_READ_SIZE = 1 << 16


class ReadableStream(Protocol):
    """A binary file or a `Decompressor`."""

    def readinto(self, buffer: memoryview, /) -> int | None: ...


class StreamBuffer:
    """Holds the bytes of a stream from offset `start` up to `end`, in `data`.

    Each read replaces `data` with a new array, so earlier arrays stay valid. Reads double in size
    up to `max_read_size`. Corrupt compressed data sets `is_at_eof`, and also `compression_error`.
    """

    def __init__(self, stream: ReadableStream, max_read_size: int = DEFAULT_READ_SIZE) -> None:
        self._stream = stream
        self._max_read_size = max_read_size
        self._read_size = _INITIAL_READ_SIZE
        self._buffer_pool = BufferPool()
        self.data: Bytes = np.empty(0, np.uint8)
        self.start = 0
        self.is_at_eof = False
        self.compression_error: str | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.data)

    def load_range(self, start: int, stop: int) -> bool:
        """Read up to offset `stop`, and return False if the stream ends before it.

        Bytes before offset `start` may be discarded.
        """
        while self.end < stop and not self.is_at_eof:
            retained_data = self.data[start - self.start :]
            # `stop` may come from a corrupt length, so the buffer grows only as data arrives.
            max_growth = max(7 * len(retained_data), 64 << 20)
            growth = max(min(stop - self.end + _INITIAL_READ_SIZE, max_growth), self._read_size)
            data = self._buffer_pool.allocate_array(len(retained_data) + growth, np.uint8)
            data[: len(retained_data)] = retained_data
            filled_size = self._fill_buffer(data.data, len(retained_data))
            self.data, self.start = data[:filled_size], start
            self._read_size = min(2 * self._read_size, self._max_read_size)
        return self.end >= stop

    def resume_after_error(self) -> None:
        """Discard `data` and clear `compression_error`, so that reading can continue."""
        self.start, self.data = self.end, self.data[:0]
        self.is_at_eof = False
        self.compression_error = None

    def _fill_buffer(self, buffer: memoryview, filled_size: int) -> int:
        """Fill `buffer[filled_size:]` as far as possible, and return the new `filled_size`."""
        try:
            while filled_size < len(buffer) and not self.is_at_eof:
                read_size = self._stream.readinto(buffer[filled_size:])
                filled_size += read_size or 0
                self.is_at_eof = not read_size
        except CorruptStreamError as error:
            self.is_at_eof = True
            self.compression_error = str(error)
        return filled_size
