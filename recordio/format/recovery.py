"""Finds the next valid record after a corrupt range. All offsets are offsets in the stream.

Two valid CRCs prove that bytes are a frame, but not that the frame is a record of this file: the
payload of a corrupt record may itself contain TFRecord data. So each sequence of consecutive valid
frames is accepted or rejected according to what follows it.
"""

import numpy as np

from recordio.format.stream_buffer import StreamBuffer
from recordio.kernels.records.framing import (
    FOOTER_SIZE,
    FRAME_OVERHEAD,
    HEADER_SIZE,
    find_frame_header,
    has_valid_header,
    has_valid_payload,
    walk_frames,
)

_LOOKAHEAD_SIZE = 16 << 20  # how far a sequence of frames is followed
_SEARCH_CHUNK_SIZE = 1 << 17  # limits the duration of one interpreted kernel call
_MAX_FRAMES_PER_WALK = 4096
_MAX_CRC_ATTEMPTS = 4


def find_next_frame(
    buffer: StreamBuffer, corrupt_offset: int, declared_end: int | None, start: int | None = None
) -> int:
    """Return the offset of the first record after the corrupt frame, or of the stream's end.

    `declared_end` is the end of the frame at `corrupt_offset` according to its header, or None if
    the header is invalid. The search begins at `start`, by default `corrupt_offset + 1`.
    """
    offset = corrupt_offset + 1 if start is None else start
    while True:
        if buffer.end < offset + _LOOKAHEAD_SIZE:
            is_near_corruption = offset - corrupt_offset <= _LOOKAHEAD_SIZE
            retained_start = corrupt_offset if is_near_corruption else offset
            buffer.load_range(retained_start, offset + 2 * _LOOKAHEAD_SIZE)
        stop = min(offset + _SEARCH_CHUNK_SIZE, buffer.end)
        header_offset = _find_header(buffer, offset, stop)
        if header_offset is None:
            if stop == buffer.end:
                return stop
            offset = stop
        elif header_offset == declared_end:
            return header_offset
        else:
            frames_end = _skip_valid_frames(buffer, header_offset)
            if not _are_frames_nested(
                buffer, corrupt_offset, declared_end, header_offset, frames_end
            ):
                return header_offset
            offset = max(frames_end, header_offset + 1)


def _find_header(buffer: StreamBuffer, start: int, stop: int) -> int | None:
    """Return the first offset in `range(start, stop)` that has a valid header, or None."""
    for chunk_start in range(start, stop, _SEARCH_CHUNK_SIZE):
        chunk_stop = min(chunk_start + _SEARCH_CHUNK_SIZE, stop)
        index = find_frame_header(
            buffer.data, chunk_start - buffer.start, chunk_stop - buffer.start
        )
        if index >= 0:
            return buffer.start + index
    return None


def _skip_valid_frames(buffer: StreamBuffer, start: int) -> int:
    """Return the end of the consecutive valid frames in `buffer` that begin at `start`."""
    bounds = np.empty(_MAX_FRAMES_PER_WALK + 1, np.int64)
    index = start - buffer.start
    while frame_count := walk_frames(buffer.data, index, bounds):
        index = int(bounds[frame_count])
    return buffer.start + index


def _is_frame_boundary(buffer: StreamBuffer, offset: int) -> bool:
    """Return whether `offset` has a valid header, or is the end of the stream."""
    if offset + HEADER_SIZE > buffer.end:
        return buffer.is_at_eof and offset == buffer.end
    return has_valid_header(buffer.data, offset - buffer.start)


def _are_frames_nested(
    buffer: StreamBuffer, corrupt_offset: int, declared_end: int | None, start: int, end: int
) -> bool:
    """Return whether the frames from `start` to `end` are in the payload of the corrupt frame."""
    if end > start and _is_frame_boundary(buffer, end + FOOTER_SIZE):
        return True  # they are followed by just the footer of the outer frame
    if declared_end is None:
        return _has_enclosing_payload_crc(buffer, corrupt_offset, end)
    if start > declared_end:
        return False
    # If bytes were deleted, real records start before `declared_end` and continue to the EOF.
    is_at_payload_start = start == corrupt_offset + HEADER_SIZE
    reaches_eof = end > start and buffer.is_at_eof and end == buffer.end
    return end <= declared_end - FOOTER_SIZE and (is_at_payload_start or not reaches_eof)


def _has_enclosing_payload_crc(buffer: StreamBuffer, corrupt_offset: int, frames_end: int) -> bool:
    """Return whether the corrupt frame, whose length is unknown, ends after `frames_end`.

    The next few headers are candidates for its end, and a matching payload CRC confirms one.
    """
    for _ in range(_MAX_CRC_ATTEMPTS):
        is_buffered = corrupt_offset >= buffer.start and (
            buffer.is_at_eof or frames_end + FRAME_OVERHEAD <= buffer.end
        )
        if not is_buffered or _is_frame_boundary(buffer, frames_end):
            return False
        candidate_end = _find_header(buffer, frames_end + 1, buffer.end) or buffer.end
        if candidate_end - corrupt_offset >= FRAME_OVERHEAD and has_valid_payload(
            buffer.data, corrupt_offset - buffer.start, candidate_end - buffer.start
        ):
            return True
        if candidate_end == buffer.end:
            return False
        frames_end = _skip_valid_frames(buffer, candidate_end)
    return False
