"""Kernels that locate frames through shard indexes, read them into one buffer and validate them.

They use pread instead of mmap, so that a file truncated during the read causes an error instead of
SIGBUS, and so that the process's memory does not grow with the data.

`paths` is always a concatenation of results of `system.encode_kernel_path`, and a path is
identified by its offset in `paths`.
"""

from __future__ import annotations

from typing import TypeAlias

from recordio.kernels.compiler.intrinsics import (
    close_file,
    copy_bytes,
    load_i64,
    load_u32,
    open_file,
    prefetch_range,
    read_file,
    view_bytes,
)
from recordio.kernels.compiler.jit import inline_function, kernel
from recordio.kernels.records.framing import (
    FOOTER_SIZE,
    FRAME_OVERHEAD,
    MAX_RECORD_SIZE,
    TAG_BITS,
    TAG_MASK,
    compute_record_tag,
    find_frame_end,
)
from recordio.types import Buffer, Bytes, Ints, IntTable

# One row for each record to read.
FrameTable: TypeAlias = IntTable
SHARD = 0  # the index of the shard
RECORD = 1  # the index of the record within the shard
OFFSET = 2  # the offset of the frame in the shard
LENGTH = 3  # the size of the frame, including its header and footer
TAG = 4  # the expected result of `compute_record_tag`
PATH_OFFSET = 5  # of the shard's path in `paths`, or negative if the frame is in memory
ADDRESS = 6  # the address of a frame that is in memory
BUFFER_ID = 7  # identifies the buffer that contains ADDRESS, so that the caller can keep it alive
FRAME_COLUMN_COUNT = 8

# One row for each shard. An index has one int64 entry for each record, and one for the shard's end.
IndexTable: TypeAlias = IntTable
INDEX_ADDRESS = 0  # the address of the entries, or 0 if they are not in memory
INDEX_RECORD_COUNT = 1
SHARD_PATH_OFFSET = 2  # the PATH_OFFSET of the shard's frames

# One row for each shard, for indexes that are too large to load.
IndexFileTable: TypeAlias = IntTable
INDEX_PATH_OFFSET = 0  # of the index file's path in `paths`, or -1 if the shard has no such file
ENTRIES_OFFSET = 1  # the offset of the shard's entries in that file
SHARD_SIZE = 2

# A cache of open files. A shard uses row `shard % len(table)`. An unused row is all -1.
OpenFileTable: TypeAlias = IntTable
OPEN_PATH_OFFSET = 0
DESCRIPTOR = 1

# The index of the first row that failed, or one of these codes.
RowStatus: TypeAlias = int
ALL_ROWS_VALID = -1
BUFFER_TOO_SMALL = -2

BUFFER_PADDING = 80  # kernels may read this many bytes after the last frame

_ENTRY_SIZE = 8
# Adjacent frames are read together up to this size, so that they are validated in the CPU's cache.
_MAX_COALESCED_SIZE = 1 << 18
_MAX_READ_SIZE = 1 << 30


@kernel
def locate_frames(
    shard_indices: Ints, record_indices: Ints, indexes: IndexTable, frames: FrameTable
) -> RowStatus:
    """Fill `frames` from the in-memory indexes. A row fails if its record is out of range.

    If a shard's INDEX_ADDRESS is 0, `locate_frames_in_index_files` must set OFFSET, LENGTH and TAG.
    """
    for row in range(len(shard_indices)):
        shard, record = shard_indices[row], record_indices[row]
        if record < 0 or record >= indexes[shard, INDEX_RECORD_COUNT]:
            return row
        path_offset = indexes[shard, SHARD_PATH_OFFSET]
        frames[row, SHARD], frames[row, RECORD] = shard, record
        frames[row, PATH_OFFSET] = path_offset
        if indexes[shard, INDEX_ADDRESS]:
            index_size = _ENTRY_SIZE * indexes[shard, INDEX_RECORD_COUNT] + _ENTRY_SIZE
            entries = view_bytes(indexes[shard, INDEX_ADDRESS], index_size)
            shard_size = load_i64(entries, len(entries) - _ENTRY_SIZE) >> TAG_BITS
            _decode_index_entry(frames, row, entries, _ENTRY_SIZE * record, shard_size)
    return ALL_ROWS_VALID


@kernel
def locate_frames_in_index_files(
    frames: FrameTable, index_files: IndexFileTable, paths: Bytes, scratch_buffer: Buffer
) -> None:
    """Set OFFSET, LENGTH and TAG in each row of `frames` whose shard uses an index file."""
    open_path_offset = descriptor = -1
    row = 0
    while row < len(frames):
        shard, record = frames[row, SHARD], frames[row, RECORD]
        path_offset = index_files[shard, INDEX_PATH_OFFSET]
        if path_offset < 0:
            row += 1
            continue
        if path_offset != open_path_offset:
            if descriptor >= 0:
                close_file(descriptor)
            open_path_offset = path_offset
            descriptor = open_file(paths, path_offset)

        # Read the entries of consecutive records together, and the entry that follows them.
        count = 1
        while row + count < len(frames) and _ENTRY_SIZE * (count + 2) <= len(scratch_buffer):
            if frames[row + count, SHARD] != shard or frames[row + count, RECORD] != record + count:
                break
            count += 1
        size = _ENTRY_SIZE * (count + 1)
        file_offset = index_files[shard, ENTRIES_OFFSET] + _ENTRY_SIZE * record
        read_size = read_file(descriptor, scratch_buffer, 0, size, file_offset)
        # After a failed read, the negative size makes every entry invalid.
        shard_size = index_files[shard, SHARD_SIZE] if read_size == size else -1
        for i in range(count):
            _decode_index_entry(frames, row + i, scratch_buffer, _ENTRY_SIZE * i, shard_size)
        row += count
    if descriptor >= 0:
        close_file(descriptor)


@kernel
def prefetch_frames(frames: FrameTable, paths: Bytes, open_files: OpenFileTable) -> None:
    """Advise the operating system to start reading `frames` into the page cache."""
    for row in range(len(frames)):
        if frames[row, PATH_OFFSET] >= 0 and frames[row, LENGTH] > 0:
            shard, path_offset = frames[row, SHARD], frames[row, PATH_OFFSET]
            descriptor = _get_descriptor(paths, open_files, shard, path_offset)
            prefetch_range(descriptor, frames[row, OFFSET], frames[row, LENGTH])


@kernel
def read_frames(
    frames: FrameTable, paths: Bytes, open_files: OpenFileTable, output: Buffer, bounds: Ints
) -> RowStatus:
    """Read frame `i` into `output[bounds[i] : bounds[i + 1]]`, and validate its CRCs and its tag.

    `bounds` is filled even if the result is BUFFER_TOO_SMALL.
    """
    row_count = len(frames)
    bounds[0] = 0
    for row in range(row_count):
        bounds[row + 1] = bounds[row] + frames[row, LENGTH]
    if bounds[row_count] + BUFFER_PADDING > len(output):
        return BUFFER_TOO_SMALL

    row = 0
    while row < row_count:
        # Read the rows from `row` up to `stop_row`, which are adjacent in one file.
        path_offset = frames[row, PATH_OFFSET]
        filled_size = bounds[row]
        stop_row = row + 1
        if path_offset < 0:
            frame = view_bytes(frames[row, ADDRESS], frames[row, LENGTH])
            copy_bytes(output, filled_size, frame, 0, frames[row, LENGTH])
            filled_size = bounds[stop_row]
        else:
            offset_delta = frames[row, OFFSET] - filled_size  # from `output` to the file
            while stop_row < row_count and bounds[stop_row] - filled_size < _MAX_COALESCED_SIZE:
                if frames[stop_row, PATH_OFFSET] != path_offset:
                    break
                if frames[stop_row, OFFSET] - bounds[stop_row] != offset_delta:
                    break
                stop_row += 1
            descriptor = _get_descriptor(paths, open_files, frames[row, SHARD], path_offset)
            while filled_size < bounds[stop_row]:
                size = min(bounds[stop_row] - filled_size, _MAX_READ_SIZE)
                file_offset = filled_size + offset_delta
                read_size = read_file(descriptor, output, filled_size, size, file_offset)
                if read_size <= 0:
                    break
                filled_size += read_size

        while row < stop_row:
            end = bounds[row + 1]
            if end > filled_size or find_frame_end(output, bounds[row], end) != end:
                return row
            payload_crc = load_u32(output, end - FOOTER_SIZE)
            if compute_record_tag(payload_crc, frames[row, RECORD]) != frames[row, TAG]:
                return row
            row += 1
    return ALL_ROWS_VALID


@inline_function
def _decode_index_entry(
    frames: FrameTable, row: int, entries: Bytes, entry_offset: int, shard_size: int
) -> None:
    """Set a row from the two entries at `entry_offset`. LENGTH is 0 if they are invalid."""
    entry = load_i64(entries, entry_offset)
    start = entry >> TAG_BITS
    end = load_i64(entries, entry_offset + _ENTRY_SIZE) >> TAG_BITS
    is_valid = 0 <= start <= end <= shard_size and end - start <= MAX_RECORD_SIZE + FRAME_OVERHEAD
    frames[row, OFFSET], frames[row, LENGTH] = start, end - start if is_valid else 0
    frames[row, TAG] = entry & TAG_MASK


@inline_function
def _get_descriptor(paths: Bytes, open_files: OpenFileTable, shard: int, path_offset: int) -> int:
    """Return a descriptor for a shard, after closing any other file that occupies its slot."""
    slot = shard % len(open_files)
    if open_files[slot, OPEN_PATH_OFFSET] != path_offset or open_files[slot, DESCRIPTOR] < 0:
        if open_files[slot, DESCRIPTOR] >= 0:
            close_file(open_files[slot, DESCRIPTOR])
        descriptor = open_file(paths, path_offset)
        open_files[slot, OPEN_PATH_OFFSET], open_files[slot, DESCRIPTOR] = path_offset, descriptor
    return open_files[slot, DESCRIPTOR]  # type: ignore[no-any-return]
