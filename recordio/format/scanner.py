"""Splits a stream into blocks of validated frames and corrupt ranges.

Sequential readers, the indexer, `validate` and `repair` all use `scan_frames`. Each `FrameBlock`
or `CorruptRange` that it yields is called an event.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator
from dataclasses import dataclass

import numpy as np

from recordio.errors import DataError
from recordio.format.file_signatures import detect_foreign_format
from recordio.format.recovery import find_next_frame
from recordio.format.stream_buffer import DEFAULT_READ_SIZE, ReadableStream, StreamBuffer
from recordio.kernels.compiler.intrinsics import load_u32
from recordio.kernels.records.framing import (
    FOOTER_SIZE,
    FRAME_OVERHEAD,
    HEADER_SIZE,
    MAX_RECORD_SIZE,
    has_valid_header,
    walk_frames,
)
from recordio.types import Array, Bytes, Ints

_MAX_FRAMES_PER_BLOCK = 1 << 16
_REPAIR_HINT = "`recordio validate` lists all errors; `recordio repair` saves the valid records."


@dataclass(frozen=True, slots=True)
class FrameBlock:
    """Consecutive valid frames. Frame `i` is `data[bounds[i] : bounds[i + 1]]`."""

    data: Bytes
    bounds: Ints
    first_record: int = 0  # the record index of frame 0
    data_offset: int = 0  # the stream offset of `data[0]`

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @property
    def frames(self) -> Bytes:
        """The bytes of all frames."""
        return self.data[self.bounds[0] : self.bounds[-1]]

    def slice_frames(self, start: int, stop: int) -> FrameBlock:
        """Return the frames in `range(start, stop)`, without copying them."""
        return FrameBlock(
            self.data, self.bounds[start : stop + 1], self.first_record + start, self.data_offset
        )

    def get_frame_offset(self, index: int) -> int:
        """Return the stream offset of a frame, or of the block's end if `index` is its length."""
        return self.data_offset + int(self.bounds[index])

    def iter_payloads(self) -> Iterator[bytes]:
        """Copy the payloads lazily, so that each can reuse the memory of the previous one."""
        bounds = self.bounds.tolist()
        view = self.data.data
        spans = zip(bounds, bounds[1:], strict=False)
        return (view[start + HEADER_SIZE : stop - FOOTER_SIZE].tobytes() for start, stop in spans)

    def get_payload_crcs(self) -> Array:
        """Return the masked CRC in each frame's footer."""
        return view_unaligned_uint32(self.data)[self.bounds[1:] - FOOTER_SIZE]


def view_unaligned_uint32(data: Bytes) -> Array:
    """Return a view in which item `i` is the little-endian uint32 that starts at `data[i]`."""
    return np.ndarray((max(len(data) - 3, 0),), "<u4", data.data, 0, (1,))


@dataclass(frozen=True, slots=True)
class CorruptRange:
    """The bytes from `offset` up to `end`, which have no valid record. They count as one record."""

    kind: str  # as in `DataError`
    reason: str
    first_record: int
    offset: int
    end: int  # equal to `offset` if the end was not searched for
    is_single_frame: bool = False  # if so, the indices of later records are unaffected

    @property
    def message(self) -> str:
        if self.end <= self.offset:
            return self.reason
        return f"{self.reason} Bytes {self.offset}-{self.end - 1} can't be recovered."

    def to_error(self, path: str) -> DataError:
        hint = "" if self.kind in ("not_tfrecord", "manifest") else f" {_REPAIR_HINT}"
        return DataError(self.message + hint, path, self.first_record, self.offset, self.kind)


def scan_frames(
    stream: ReadableStream,
    *,
    stream_size: int | None = None,
    recover: bool = False,
    max_read_size: int = DEFAULT_READ_SIZE,
) -> Generator[FrameBlock | CorruptRange, None, None]:
    """Yield the valid frames and the corrupt ranges of `stream`, in order.

    The scan ends at the first corrupt range, unless `recover` is set. If `stream_size` is known, a
    length that exceeds it is rejected without reading the rest of the stream.
    """
    buffer = StreamBuffer(stream, max_read_size)
    offset = record_index = 0
    bounds = np.empty(_MAX_FRAMES_PER_BLOCK + 1, np.int64)
    while (
        buffer.load_range(offset, offset + HEADER_SIZE)
        or offset < buffer.end
        or buffer.compression_error
    ):
        frame_count = walk_frames(buffer.data, offset - buffer.start, bounds)
        if frame_count:
            yield FrameBlock(
                buffer.data, bounds[: frame_count + 1].copy(), record_index, buffer.start
            )
            offset = buffer.start + int(bounds[frame_count])
            record_index += frame_count
            continue

        # The next frame is either corrupt, or not completely in the buffer.
        length = _read_declared_length(buffer.data[offset - buffer.start :])
        declared_end = None
        if length is not None and length <= MAX_RECORD_SIZE:
            declared_end = offset + FRAME_OVERHEAD + length
            may_be_complete = not stream_size or declared_end <= stream_size
            if declared_end > buffer.end and may_be_complete:
                if buffer.load_range(offset, declared_end):
                    continue

        kind, reason = diagnose_corruption(
            buffer.data[offset - buffer.start :], offset, stream_size
        )
        if kind == "truncated" and buffer.compression_error:
            kind, reason = "compression", buffer.compression_error
        end = find_next_frame(buffer, offset, declared_end) if recover else offset
        yield CorruptRange(kind, reason, record_index, offset, end, end == declared_end)
        if not recover:
            return
        offset = end
        record_index += 1

        # Report consecutive decompression errors once, and continue after them.
        while buffer.compression_error and offset == buffer.end:
            if kind != "compression":
                kind = "compression"
                yield CorruptRange(kind, buffer.compression_error, record_index, offset, offset)
                record_index += 1
            buffer.resume_after_error()
            offset = find_next_frame(buffer, offset, None, start=offset)


def diagnose_corruption(
    data: Bytes, offset: int, stream_size: int | None = None
) -> tuple[str, str]:
    """Return the error kind and message for `data`, the bytes from an invalid frame at `offset`."""
    length = _read_declared_length(data)
    if length is None and offset == 0:
        if description := detect_foreign_format(data[:512].tobytes()):
            return "not_tfrecord", f"This isn't a TFRecord file: it looks like {description}."
    if len(data) < HEADER_SIZE:
        return "truncated", f"The file is truncated: a header has 12 bytes, and {len(data)} remain."
    if length is None:
        reason = f"The length doesn't match its CRC (header {data[:HEADER_SIZE].tobytes().hex()})."
        if offset == 0:
            reason += " Either the start of the file is corrupt, or it isn't a TFRecord file."
        return "length_crc", reason
    if length > MAX_RECORD_SIZE:
        return "too_large", f"The header declares a length of {length:,} bytes; the limit is 2 GiB."
    frame_size = FRAME_OVERHEAD + length
    if len(data) < frame_size:
        remaining_size = len(data)
        if stream_size is not None:
            remaining_size = min(stream_size - offset, frame_size - 1)
        sizes = f"this frame has {frame_size:,} bytes, and {remaining_size:,} remain"
        return "truncated", f"The file is truncated: {sizes}."
    stored_crc = load_u32(data, HEADER_SIZE + length)
    return "payload_crc", f"The {length:,}-byte payload doesn't match its CRC ({stored_crc:08x})."


def _read_declared_length(data: Bytes) -> int | None:
    """Return the payload length in the header that `data` starts with, or None if it is invalid."""
    if len(data) < HEADER_SIZE or not has_valid_header(data, 0):
        return None
    return int.from_bytes(data[:8].tobytes(), "little")
