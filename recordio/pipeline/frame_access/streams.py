"""Reads shards sequentially, to count their records or because they have no direct reads."""

from collections import OrderedDict, deque

from recordio.errors import StorageError
from recordio.format.scanner import CorruptRange, FrameBlock
from recordio.kernels.compiler.jit import get_array_address
from recordio.kernels.records.frame_reading import (
    ADDRESS,
    BUFFER_ID,
    LENGTH,
    OFFSET,
    PATH_OFFSET,
    RECORD,
    TAG,
    FrameTable,
)
from recordio.kernels.records.framing import TAG_MASK
from recordio.pipeline.core.bounded_cache import BoundedCache
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.source import BufferReference
from recordio.pipeline.frame_access.frame_buffer import FrameBuffer
from recordio.pipeline.frame_access.shard_catalog import ShardCatalog
from recordio.shards.index import compute_index_entries
from recordio.shards.shard import Shard
from recordio.storage.store import build_file_changed_error

_MAX_SCANNED_BYTES = 64 << 20
_MAX_OPEN_STREAMS = 256


class ShardCursor:
    """An iterator over a shard's blocks and corrupt ranges, which prefetches the next one.

    Without `recover`, a corrupt range raises.
    """

    def __init__(self, context: ExecutionContext, shard: Shard, recover: bool) -> None:
        self._events = context.prefetch_stream(shard.iter_events(recover))
        self._path = shard.path
        self._recover = recover
        self._error: Exception | None = None
        self.current_event: FrameBlock | CorruptRange | None = None
        self.next_record = 0  # the index of the first record after `current_event`

    def read_event(self) -> FrameBlock | CorruptRange | None:
        """Return the next event, or None at the end. Later calls repeat any error."""
        if self._error:
            raise self._error
        try:
            event = self._events.get_next()
            if isinstance(event, CorruptRange) and not self._recover:
                raise event.to_error(self._path)
        except Exception as error:
            self._error = error
            raise
        if event is not None:
            self.current_event = event
            record_count = len(event) if isinstance(event, FrameBlock) else 1
            self.next_record = event.first_record + record_count
        return event


class StreamReader:
    """Loads the frames of shards that can only be read sequentially.

    It uses the blocks that a counting scan has just read if they are still in memory, and otherwise
    a cursor of its own. So an epoch usually reads a shard once, and at most twice.
    """

    def __init__(self, catalog: ShardCatalog, frame_buffer: FrameBuffer) -> None:
        self._catalog = catalog
        self._frame_buffer = frame_buffer
        # A queue for each shard index. Blocks are consumed in order, and the oldest shard's are
        # discarded first.
        self._scanned_blocks: OrderedDict[int, deque[FrameBlock]] = OrderedDict()
        self._scanned_bytes = 0
        self._cursors: BoundedCache[ShardCursor] = BoundedCache(_MAX_OPEN_STREAMS)

    def add_scanned_block(self, shard_index: int, block: FrameBlock) -> None:
        """Retain a `block` that a counting scan has read, so that it need not be read again."""
        self._scanned_blocks.setdefault(shard_index, deque()).append(block)
        self._scanned_bytes += len(block.data)
        while self._scanned_bytes > _MAX_SCANNED_BYTES + len(block.data):
            self._discard_first_block(next(iter(self._scanned_blocks)))

    def has_scanned_blocks(self, shard_index: int, min_record: int = 0) -> bool:
        """Return whether a retained block of the shard has a record from `min_record` on."""
        blocks = self._scanned_blocks.get(shard_index)
        return bool(blocks and blocks[-1].first_record + len(blocks[-1]) > min_record)

    def fetch_frames(self, context: ExecutionContext, shard_index: int, frames: FrameTable) -> None:
        """Load `frames` of one shard, which are in ascending order, and fill in their rows."""
        frames[:, PATH_OFFSET] = -1
        # Records before the cursor belong to the next epoch, so finish the shard first.
        cursor = self._cursors.get(shard_index)
        cursor_row = 0
        if cursor and cursor.current_event:
            cursor_row = int(frames[:, RECORD].searchsorted(cursor.current_event.first_record))
        for part in (frames[cursor_row:], frames[:cursor_row]):
            self._fill_rows(context, shard_index, part)
            if len(part) and part[-1, RECORD] == self._catalog.record_counts[shard_index] - 1:
                self._finish_shard(shard_index)

    def _discard_first_block(self, shard_index: int) -> None:
        blocks = self._scanned_blocks[shard_index]
        self._scanned_bytes -= len(blocks.popleft().data)
        if not blocks:
            del self._scanned_blocks[shard_index]

    def _fill_rows(self, context: ExecutionContext, shard_index: int, frames: FrameTable) -> None:
        record_indices = frames[:, RECORD].copy()
        row = 0
        while row < len(frames):
            record_index = int(record_indices[row])
            event = self._seek_record(context, shard_index, record_index)
            if isinstance(event, CorruptRange):
                self._catalog.corrupt_stream_records[shard_index, record_index] = event
                self._catalog.add_corrupt_range(shard_index, event)
                # An empty frame fails when it is read, and the error is then looked up.
                frames[row, [OFFSET, LENGTH, BUFFER_ID]] = event.offset, 0, -1
                row += 1
                continue
            rows = slice(row, int(record_indices.searchsorted(event.first_record + len(event))))
            block_indices = record_indices[rows] - event.first_record
            starts = event.bounds[block_indices]
            frames[rows, OFFSET] = starts + event.data_offset
            frames[rows, LENGTH] = event.bounds[block_indices + 1] - starts
            frames[rows, TAG] = compute_index_entries(event)[block_indices] & TAG_MASK
            frames[rows, ADDRESS] = starts + get_array_address(event.data)
            frames[rows, BUFFER_ID] = self._frame_buffer.add_buffer(BufferReference(event.data))
            row = rows.stop

    def _finish_shard(self, shard_index: int) -> None:
        """Read past the last record, which verifies the compression trailer and the manifest."""
        while shard_index in self._scanned_blocks:
            self._discard_first_block(shard_index)
        cursor = self._cursors.pop(shard_index)
        if cursor is None or self._catalog.recover:
            return
        if cursor.next_record >= self._catalog.record_counts[shard_index]:
            while cursor.read_event() is not None:
                pass

    def _seek_record(
        self, context: ExecutionContext, shard_index: int, record_index: int
    ) -> FrameBlock | CorruptRange:
        """Return the block or corrupt range that contains record `record_index` of the shard."""
        blocks = self._scanned_blocks.get(shard_index)
        while blocks and blocks[0].first_record <= record_index:
            if record_index < blocks[0].first_record + len(blocks[0]):
                return blocks[0]
            self._discard_first_block(shard_index)

        shard = self._catalog.shards[shard_index]
        recover = self._catalog.recover
        cursor = self._cursors.pop(shard_index)
        if cursor and cursor.current_event and record_index < cursor.current_event.first_record:
            cursor = None  # A cursor cannot seek backward.
        cursor = cursor or ShardCursor(context, shard, recover)
        self._cursors.put(shard_index, cursor)
        try:
            while record_index >= cursor.next_record:
                context.raise_if_cancelled()
                if cursor.read_event() is None:
                    if not recover:
                        raise build_file_changed_error(shard.file_info.path)
                    return create_missing_record_range(record_index)
        except StorageError:
            self._cursors.pop(shard_index)  # The error may be transient, so a retry reopens it.
            raise
        assert cursor.current_event is not None
        return cursor.current_event


def create_missing_record_range(record_index: int, offset: int = 0) -> CorruptRange:
    """Return an empty range for a record that the manifest counts but the scan did not find."""
    message = "An earlier corrupt range also contained this record."
    return CorruptRange("truncated", message, record_index, offset, offset)
