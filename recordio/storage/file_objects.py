"""The raw binary file objects that every store returns.

Both are `io.RawIOBase` subclasses, so `io.BufferedReader`, `io.BufferedWriter`, gzip and pyarrow
accept them. A store subclasses them only to define how bytes are transferred.
"""

import io
import os
from abc import abstractmethod


class FileReader(io.RawIOBase):
    """A seekable reader of one version of a file that has `file_size` bytes."""

    def __init__(self, file_size: int) -> None:
        self._file_size = file_size
        self._offset = 0

    @abstractmethod
    def _read_at(self, buffer: memoryview, offset: int) -> int:
        """Read from `offset` into `buffer`, and return the byte count (0 at end of file)."""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._offset, os.SEEK_END: self._file_size}
        self._offset = origins[whence] + offset
        return self._offset

    def readinto(self, buffer: memoryview, /) -> int:  # type: ignore[override]
        byte_count = self._read_at(buffer, self._offset)
        self._offset += byte_count
        return byte_count

    def read(self, size: int = -1, /) -> bytes:
        """Return the next `size` bytes. Unlike in `RawIOBase`, fewer are returned only at EOF."""
        remaining_size = max(0, self._file_size - self._offset)
        size = remaining_size if size < 0 else min(size, remaining_size)
        buffer = memoryview(bytearray(size))
        filled_size = 0
        while filled_size < size and (byte_count := self.readinto(buffer[filled_size:])):
            filled_size += byte_count
        return buffer[:filled_size].tobytes()

    def read_prefix(self, size: int) -> bytes:
        """Return up to `size` bytes from the start of the file, without changing the position."""
        buffer = memoryview(bytearray(size))
        return buffer[: self._read_at(buffer, 0)].tobytes()


class FileWriter(io.RawIOBase):
    """An append-only writer of a new file. The caller must end with `finish` or `abort`.

    `close` does neither, because wrappers and the garbage collector call it after errors too.
    """

    def __init__(self) -> None:
        self._byte_count = 0

    @abstractmethod
    def _append_bytes(self, data: bytes | bytearray | memoryview) -> None:
        """Append all of `data` to the file."""

    @abstractmethod
    def finish(self) -> None:
        """Make the file complete and durable."""

    @abstractmethod
    def abort(self) -> None:
        """Remove the incomplete file, ignoring I/O errors."""

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._byte_count

    def write(self, data: bytes | bytearray | memoryview, /) -> int:  # type: ignore[override]
        self._append_bytes(data)
        self._byte_count += len(data)
        return len(data)
