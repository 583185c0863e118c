"""Holds in memory the frames of compressed and remote shards, which have no direct reads.

The planning thread loads them in file order. A shuffle buffer reserves the frames that it will
yield later, and only those are retained. So memory is proportional to the shuffle buffer's size,
for any rank and resume position.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from recordio.kernels.compiler.jit import get_array_address
from recordio.kernels.records.frame_reading import (
    ADDRESS,
    ALL_ROWS_VALID,
    BUFFER_ID,
    LENGTH,
    OFFSET,
    PATH_OFFSET,
    FrameTable,
)
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.source import BufferReference, get_record_ids
from recordio.shards.frame_reader import FrameReader
from recordio.shards.shard import Shard
from recordio.types import Buffer, Ints

_MAX_GAP_BYTES = 32 << 10  # downloading this many unused bytes is cheaper than another request
_MAX_RANGE_BYTES = 4 << 20


class _Reservation(NamedTuple):
    record_ids: Ints  # ascending
    frames: FrameTable


class FrameBuffer:
    """The frames that are in memory during the planning rounds of one iteration."""

    def __init__(self) -> None:
        self._buffers: dict[int, BufferReference] = {}
        self._buffer_ids = itertools.count()
        self._previous_reservations: list[_Reservation] = []
        self._reservations: list[_Reservation] = []  # of the current round

    def add_buffer(self, buffer: BufferReference) -> int:
        """Keep `buffer` alive for this round, and return its BUFFER_ID."""
        buffer_id = next(self._buffer_ids)
        self._buffers[buffer_id] = buffer
        return buffer_id

    def resolve_addresses(
        self, frames: FrameTable, fetch_frames: Callable[[FrameTable], None], reserve: bool
    ) -> tuple[FrameTable, dict[int, BufferReference]]:
        """Return `frames` with their memory addresses, and the buffers that contain them.

        `fetch_frames` fills in the rows of the frames that are not yet in memory, which it receives
        in file order. With `reserve`, the frames stay in memory during the next round too.
        """
        record_ids = get_record_ids(frames)
        original_order = None
        if not (record_ids[1:] > record_ids[:-1]).all():
            record_ids, distinct_rows, original_order = np.unique(
                record_ids, return_index=True, return_inverse=True
            )
            frames = frames.take(distinct_rows, 0)
        is_missing = np.ones(len(frames), bool)
        for reserved_ids, reserved_frames in (*self._reservations, *self._previous_reservations):
            if not is_missing.any():
                break
            candidates = np.minimum(reserved_ids.searchsorted(record_ids), len(reserved_ids) - 1)
            matches = np.flatnonzero((reserved_ids[candidates] == record_ids) & is_missing)
            frames[matches] = reserved_frames.take(candidates[matches], 0)
            is_missing[matches] = False
        if is_missing.all():
            fetch_frames(frames)
        elif is_missing.any():
            missing_frames = frames[is_missing]
            fetch_frames(missing_frames)
            frames[is_missing] = missing_frames
        if reserve:
            self._reservations.append(_Reservation(record_ids, frames.copy()))
        if original_order is not None:
            frames = frames.take(original_order, 0)
        return frames, dict(self._buffers)

    def finish_round(self) -> None:
        """Release all frames except those that this planning round has reserved."""
        self._previous_reservations = self._reservations
        self._reservations = []
        old_buffers = self._buffers
        self._buffers = {}
        for reservation in self._previous_reservations:
            self._retain_frames(reservation.frames, old_buffers)

    def _retain_frames(self, frames: FrameTable, buffers: dict[int, BufferReference]) -> None:
        """Keep the `buffers` that contain `frames`, and compact those that are mostly unused."""
        valid_rows = np.flatnonzero(frames[:, LENGTH])  # a corrupt record has no frame
        buffer_ids, buffer_indices = np.unique(frames[valid_rows, BUFFER_ID], return_inverse=True)
        used_buffers = [buffers[buffer_id] for buffer_id in buffer_ids.tolist()]
        self._buffers.update(zip(buffer_ids.tolist(), used_buffers, strict=True))
        used_sizes = np.bincount(buffer_indices, frames[valid_rows, LENGTH], len(used_buffers))
        is_sparse = np.array(
            [
                _is_downloaded(buffer) and 2 * used_size < len(buffer.data)
                for buffer, used_size in zip(used_buffers, used_sizes, strict=True)
            ]
        )
        if not is_sparse.any():
            return
        is_compacted = self._compact_frames(frames, valid_rows[is_sparse[buffer_indices]])
        # Another reservation could still refer to the sparse buffers.
        if is_compacted and len(self._previous_reservations) == 1:
            for buffer_id in buffer_ids[is_sparse].tolist():
                del self._buffers[buffer_id]

    def _compact_frames(self, frames: FrameTable, rows: Ints) -> bool:
        """Copy these `rows` of `frames` to a new buffer. Return False if one of them is corrupt."""
        data, bounds, status = FrameReader(np.zeros(1, np.uint8), 0).read(frames.take(rows, 0))
        if status != ALL_ROWS_VALID:
            return False
        frames[rows, ADDRESS] = bounds[:-1] + get_array_address(data)
        frames[rows, BUFFER_ID] = self.add_buffer(BufferReference(data))
        return True

    def request_ranges(self, context: ExecutionContext, shard: Shard, frames: FrameTable) -> None:
        """Start downloading the `frames` of a remote `shard`, with one request for nearby ones."""
        starts = frames[:, OFFSET]
        stops = starts + frames[:, LENGTH]
        gaps = starts[1:] - stops[:-1]
        chunk_indices = starts // _MAX_RANGE_BYTES
        starts_request = (gaps > _MAX_GAP_BYTES) | (gaps < 0) | (np.diff(chunk_indices) != 0)
        request_bounds = [0, *(np.flatnonzero(starts_request) + 1).tolist(), len(frames)]
        for start_row, stop_row in itertools.pairwise(request_bounds):
            rows = slice(start_row, stop_row)
            offset = int(starts[start_row])
            data = np.empty(int(stops[stop_row - 1]) - offset, np.uint8)
            download = context.io_pool.submit(_download_range, shard, offset, data)
            frames[rows, ADDRESS] = starts[rows] + (get_array_address(data) - offset)
            frames[rows, BUFFER_ID] = self.add_buffer(BufferReference(data, download))
        frames[:, PATH_OFFSET] = -1


def _is_downloaded(buffer: BufferReference) -> bool:
    download = buffer.pending_download
    if download is None:
        return True
    return download.done() and not download.cancelled() and not download.exception()


def _download_range(shard: Shard, offset: int, output: Buffer) -> None:
    """Fill `output` from `offset`. Bytes after the end of the file are 0, and fail the CRC."""
    data = shard.store.read_range(shard.file_info, offset, offset + len(output))
    output[: len(data)] = np.frombuffer(data, np.uint8)
    output[len(data) :] = 0
