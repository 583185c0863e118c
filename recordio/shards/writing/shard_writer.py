"""`ShardWriter`: frames, compresses, indexes and writes the records of one staged shard."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np
from fastcrc import crc32

from recordio.concurrency.thread_pool import ThreadPool, wait_for_result
from recordio.errors import StorageError, UsageError
from recordio.format.compression import DeflateContainer, deflate_chunk
from recordio.format.scanner import FrameBlock, view_unaligned_uint32
from recordio.kernels.records.framing import (
    FOOTER_SIZE,
    FRAME_OVERHEAD,
    MAX_RECORD_SIZE,
    encode_frame_header,
    mask_crc,
)
from recordio.shards.index import ShardChecksum, ShardIndex
from recordio.shards.manifest import ManifestEntry
from recordio.storage.file_objects import FileWriter
from recordio.storage.paths import join_path
from recordio.storage.store import Store
from recordio.types import Ints

DEFAULT_CHUNK_SIZE = 1 << 20
_MAX_QUEUED_SIZE = 32 << 20


def build_record_size_error(payload_size: int) -> UsageError:
    return UsageError(
        f"A record of {payload_size:,} bytes exceeds the limit of 2 GiB. Split it into several."
    )


def build_frames(payloads: list[bytes]) -> FrameBlock:
    """Return a block with the frame of each payload."""
    sizes = list(map(len, payloads))
    blank_footers = itertools.repeat(bytes(FOOTER_SIZE))
    frames = zip(map(encode_frame_header, sizes), payloads, blank_footers, strict=False)
    data = np.frombuffer(bytearray().join(itertools.chain.from_iterable(frames)), np.uint8)
    bounds = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(np.array(sizes, np.int64) + FRAME_OVERHEAD, out=bounds[1:])
    # Filling in all footers with one vectorized operation is faster for small records.
    crcs: Any = np.fromiter(map(crc32.iscsi, payloads), np.int64, len(payloads))
    view_unaligned_uint32(data)[bounds[1:] - FOOTER_SIZE] = mask_crc(crcs)
    return FrameBlock(data, bounds)


class WriteQueue:
    """Runs writes in order on one background thread, and has a thread pool for compression."""

    def __init__(self, thread_count: int | None = None) -> None:
        self.compression_pool = ThreadPool(thread_count, drain_at_exit=True)
        self._io_pool = ThreadPool(1, "recordio-io", drain_at_exit=True)
        self._pending_writes: deque[tuple[Future[object], int]] = deque()  # with their sizes
        self._pending_size = 0

    def __enter__(self) -> WriteQueue:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def submit_write(self, write: Callable[[], object], size: int = 0) -> None:
        self._pending_writes.append((self._io_pool.submit(write), size))
        self._pending_size += size

    def wait_for_capacity(self) -> None:
        """Block while the queue is full, and raise the error of any completed write.

        Call this before changing any state, because `KeyboardInterrupt` is most likely here.
        """
        while self._pending_writes and (
            self._pending_size > _MAX_QUEUED_SIZE or self._pending_writes[0][0].done()
        ):
            self._wait_for_oldest()

    def wait_until_empty(self) -> None:
        while self._pending_writes:
            self._wait_for_oldest()

    def _wait_for_oldest(self) -> None:
        future, size = self._pending_writes[0]
        wait_for_result(future)  # a failed write stays in the queue, so every later wait raises too
        self._pending_writes.popleft()
        self._pending_size -= size

    def close(self) -> None:
        """Cancel the queued writes, and wait for the running ones."""
        self._io_pool.shutdown(None)
        self.compression_pool.shutdown(None)


@dataclass
class StagedShard:
    """A complete shard in a staging directory. `manifest_entry.name` is its staged file name."""

    manifest_entry: ManifestEntry
    index_entries: Ints


class ShardWriter:
    """Writes one shard through `queue`. Its bytes depend only on the records and `chunk_size`."""

    def __init__(
        self,
        store: Store,
        directory: str,
        file_name: str,
        compression: str | None,
        queue: WriteQueue,
        chunk_size: int = DEFAULT_CHUNK_SIZE,
    ) -> None:
        self.record_count = 0
        self.uncompressed_size = 0
        self._store = store
        self._path = join_path(directory, file_name)
        self._file_name = file_name
        self._compression = compression
        self._container = DeflateContainer(compression) if compression else None
        self._queue = queue
        self._chunk_size = chunk_size
        self._index = ShardIndex()
        self._checksum = ShardChecksum()
        self._payloads: list[bytes] = []  # not yet framed
        self._flush_threshold = chunk_size  # the `uncompressed_size` at which they are framed
        self._buffer = bytearray()  # frames that are not yet queued

        # Only the I/O thread changes these.
        self._file: FileWriter | None = None
        self._file_size = 0
        self._written_size = 0  # before compression
        self._finish_count = 0

    def add_payload(self, payload: bytes) -> None:
        size = len(payload)
        if size > MAX_RECORD_SIZE:
            raise build_record_size_error(size)
        self._payloads.append(payload)
        self.record_count += 1
        self.uncompressed_size += size + FRAME_OVERHEAD
        if self.uncompressed_size >= self._flush_threshold:
            self._flush_payloads()

    def add_block(self, block: FrameBlock) -> None:
        """Add existing frames. The caller must not modify the bytes of `block` afterward."""
        self._flush_payloads()
        self.record_count += len(block)
        self.uncompressed_size += len(block.frames)
        self._append_frames(block)

    def _flush_payloads(self) -> None:
        self._queue.wait_for_capacity()
        if self._payloads:
            block = build_frames(self._payloads)
            self._payloads = []
            self._flush_threshold = self.uncompressed_size + self._chunk_size
            self._append_frames(block)

    def _append_frames(self, block: FrameBlock) -> None:
        data_offset = self._index.uncompressed_size - int(block.bounds[0])
        self._index.add_event(FrameBlock(block.data, block.bounds, len(self._index), data_offset))
        self._checksum.add_block(block)
        frames = block.frames.data
        if not self._container and len(self._buffer) + len(frames) >= self._chunk_size:
            self._flush_buffer()
            self._submit_chunk(frames)  # without compression, chunk boundaries do not matter
            return
        while len(self._buffer) + len(frames) >= self._chunk_size:
            free_size = self._chunk_size - len(self._buffer)
            self._buffer += frames[:free_size]
            self._flush_buffer()
            frames = frames[free_size:]
        self._buffer += frames

    def _flush_buffer(self) -> None:
        chunk, self._buffer = self._buffer, bytearray()
        self._submit_chunk(chunk)

    def _submit_chunk(self, chunk: bytearray | memoryview) -> None:
        if not len(chunk):
            return
        compressed_chunk = None
        if self._container:
            self._container.update_checksum(chunk)
            compressed_chunk = self._queue.compression_pool.submit(deflate_chunk, chunk)

        def write_chunk() -> None:
            self._write_bytes(compressed_chunk.result() if compressed_chunk else chunk)
            self._written_size += len(chunk)

        self._queue.submit_write(write_chunk, len(chunk))

    def _write_bytes(self, data: bytes | bytearray | memoryview) -> FileWriter:
        """Append `data`, creating the file first if necessary, and return the file."""
        if self._file is None:
            self._file = self._store.create_file(self._path)
            if self._container:
                self._file_size += self._file.write(self._container.header)
        self._file_size += self._file.write(data)
        return self._file

    def finish_async(self) -> None:
        """Queue the remaining records, the compression trailer and the final sync."""

        def finish_file() -> None:
            self._finish_count += 1
            trailer = self._container.build_trailer() if self._container else b""
            self._write_bytes(trailer).finish()

        self._flush_payloads()
        self._flush_buffer()
        self._queue.submit_write(finish_file)

    def wait_until_finished(self) -> StagedShard:
        """Wait for the writes of `finish_async`, and return the complete shard."""
        self._queue.wait_until_empty()
        # A caught `KeyboardInterrupt` may have dropped a chunk, or repeated `finish_async`.
        is_complete = (
            self._written_size == self.uncompressed_size
            and self._checksum.record_count == self.record_count
            and self._finish_count == 1
        )
        if not is_complete:
            raise StorageError("An interruption left a shard incomplete, so nothing was written.")
        manifest_entry = ManifestEntry(
            name=self._file_name,
            records=self.record_count,
            size=self._file_size,
            compression=self._compression,
            checksum=self._checksum.checksum,
            first=self._checksum.first_crc,
        )
        return StagedShard(manifest_entry, self._index.entries)

    def abort(self) -> None:
        """Remove the incomplete file. The queue must have been closed."""
        if self._file:
            self._file.abort()


def write_shard(
    store: Store,
    directory: str,
    file_name: str,
    compression: str | None,
    content: Iterable[bytes | FrameBlock],
    thread_count: int | None = None,
) -> StagedShard:
    """Write a complete staged shard from the payloads and blocks in `content`."""
    with WriteQueue(thread_count) as queue:
        writer = ShardWriter(store, directory, file_name, compression, queue)
        try:
            for item in content:
                if isinstance(item, FrameBlock):
                    writer.add_block(item)
                else:
                    writer.add_payload(item)
            writer.finish_async()
            return writer.wait_until_finished()
        except BaseException:
            queue.close()
            writer.abort()
            raise
