"""Drops the duplicate frames that a corrupt compressed stream can produce.

A corrupt back-reference can copy an entire earlier frame, including both CRCs. So from the point of
corruption to the next independent sync point, a frame that repeats a recent one is not trusted.
"""

import bisect
import functools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from recordio.format.decompression import SyncPoint
from recordio.format.scanner import CorruptRange, FrameBlock
from recordio.format.stream_codecs import HISTORY_SIZE

_REASON = "This record repeats an earlier one, which corruption of a compressed stream can cause."

# Returns None if the compressed stream is valid, so that the data was corrupt before compression.
_FindSyncPoints: TypeAlias = Callable[[], list[SyncPoint] | None]


def filter_spurious_frames(
    events: Iterable[FrameBlock | CorruptRange], find_sync_points: _FindSyncPoints
) -> Iterator[FrameBlock | CorruptRange]:
    """Yield `events`, with a `CorruptRange` in place of each frame that may be such a duplicate.

    `find_sync_points` is called at most once, and only if `events` has a corrupt range.
    """
    find_sync_points = functools.cache(find_sync_points)
    # The blocks that a back-reference can reach. The last is not yet yielded, because spurious
    # frames can precede the first failed CRC.
    recent_blocks: deque[FrameBlock] = deque()
    offset_by_crc: dict[int, int] = {}
    corrupt_offset = None  # set until the next independent sync point
    for event in events:
        if isinstance(event, CorruptRange):
            yield from _flush_last_block(recent_blocks, offset_by_crc, event, find_sync_points)
            recent_blocks.clear()
            corrupt_offset = event.offset
            yield event
            continue

        block = event
        if corrupt_offset is not None:
            trusted_offset = _find_trusted_offset(find_sync_points(), corrupt_offset)
            suspect_count = int(block.bounds[:-1].searchsorted(trusted_offset - block.data_offset))
            if len(offset_by_crc) > HISTORY_SIZE:
                min_offset = block.get_frame_offset(0) - HISTORY_SIZE
                offset_by_crc = {
                    crc: offset for crc, offset in offset_by_crc.items() if offset >= min_offset
                }
            yield from _split_at_duplicates(block.slice_frames(0, suspect_count), offset_by_crc)
            if suspect_count == len(block):
                continue
            block = block.slice_frames(suspect_count, len(block))
            corrupt_offset = None

        if recent_blocks:
            yield recent_blocks[-1]
        recent_blocks.append(block)
        min_offset = block.get_frame_offset(0) - HISTORY_SIZE
        while recent_blocks[0].get_frame_offset(len(recent_blocks[0])) < min_offset:
            recent_blocks.popleft()
    if recent_blocks:
        yield recent_blocks[-1]


def _find_trusted_offset(sync_points: list[SyncPoint] | None, corrupt_offset: int) -> float:
    """Return the first offset that the corruption at `corrupt_offset` can't affect."""
    if sync_points is None:
        return 0
    first_index = bisect.bisect_left(sync_points, (corrupt_offset, False))
    for index in range(first_index, len(sync_points)):
        if sync_points[index].is_independent:
            return sync_points[index].offset
    return math.inf


def _flush_last_block(
    recent_blocks: deque[FrameBlock],
    offset_by_crc: dict[int, int],
    corrupt_range: CorruptRange,
    find_sync_points: _FindSyncPoints,
) -> Iterator[FrameBlock | CorruptRange]:
    """Yield the block that precedes `corrupt_range`, with trailing duplicates marked corrupt."""
    if not recent_blocks:
        return
    # Every block adds its CRCs to `offset_by_crc`, but only the parts of the last are needed.
    for block in recent_blocks:
        parts = list(_split_at_duplicates(block, offset_by_crc))
    last_block = recent_blocks[-1]

    duplicates: list[CorruptRange] = []
    is_suspect = isinstance(parts[-1], CorruptRange) and corrupt_range.kind.endswith("_crc")
    if is_suspect and (sync_points := find_sync_points()):
        # Corrupt data does not decode across a sync point, so the data before one is valid.
        index = bisect.bisect_right(sync_points, (corrupt_range.offset, True)) - 1
        valid_end = sync_points[index].offset
        for part in reversed(parts):
            if not isinstance(part, CorruptRange) or part.end <= valid_end:
                break
            duplicates.append(part)
    if len(duplicates) < len(last_block):
        yield last_block.slice_frames(0, len(last_block) - len(duplicates))
    yield from reversed(duplicates)


def _split_at_duplicates(
    block: FrameBlock, offset_by_crc: dict[int, int]
) -> Iterator[FrameBlock | CorruptRange]:
    """Yield `block` in parts, with a `CorruptRange` for each frame whose CRC occurred recently.

    Each frame is added to `offset_by_crc`.
    """
    start = 0
    for index, crc in enumerate(block.get_payload_crcs().tolist()):
        offset = block.get_frame_offset(index)
        if crc in offset_by_crc and offset - offset_by_crc[crc] <= HISTORY_SIZE:
            if start < index:
                yield block.slice_frames(start, index)
            end = block.get_frame_offset(index + 1)
            yield CorruptRange("compression", _REASON, block.first_record + index, offset, end)
            start = index + 1
        offset_by_crc[crc] = offset
    if start < len(block):
        yield block.slice_frames(start, len(block))
