"""`ShardSetWriter`: distributes encoded records to the shards of one set, and commits them."""

from __future__ import annotations

import os
from typing import NamedTuple, Protocol

import numpy as np

from recordio.arguments import validate_integer
from recordio.errors import UsageError
from recordio.format.scanner import FrameBlock
from recordio.formatting import format_count, format_option
from recordio.kernels.records.framing import FRAME_OVERHEAD
from recordio.shards.manifest import Manifest
from recordio.shards.writing.shard_writer import (
    DEFAULT_CHUNK_SIZE,
    ShardWriter,
    StagedShard,
    WriteQueue,
)
from recordio.storage.store import Store
from recordio.types import Ints

DEFAULT_MAX_SHARD_SIZE = 256_000_000
_UNLIMITED = 2**62
_TOTAL_BUFFER_SIZE = 64 << 20  # divided among all open shards
_MIN_CHUNK_SIZE = 1 << 14


class ShardLimits(NamedTuple):
    """Either a fixed `shard_count`, or the maximum size and record count of each shard."""

    shard_count: int | None
    max_bytes: int = _UNLIMITED
    max_records: int = _UNLIMITED

    @classmethod
    def from_arguments(
        cls, shards: int | None, max_bytes: int | None, max_records: int | None
    ) -> ShardLimits:
        """Validate the public options of these names, and apply the default size."""
        options = {"max_bytes": max_bytes, "max_records": max_records}
        size_limits = {
            name: validate_integer(name, value, 1)
            for name, value in options.items()
            if value is not None
        }
        if shards is None:
            return cls(None, **size_limits) if size_limits else cls(None, DEFAULT_MAX_SHARD_SIZE)
        if size_limits:
            name, value = min(size_limits.items())
            raise UsageError(
                f"Pass {format_option('shards', shards)} or {format_option(name, value)}, not both."
            )
        return cls(validate_integer("shards", shards, 1))


class ShardSetDestination(Protocol):
    """Where the shards of the set `path` are staged, and how they are committed."""

    store: Store
    path: str
    staging_directory: str

    def commit_shards(self, shards: list[StagedShard], manifest: Manifest, /) -> list[str]: ...
    def discard(self) -> None: ...


class ShardSetWriter:
    """Writes a fixed number of shards round-robin, or fills one shard after another."""

    def __init__(
        self, destination: ShardSetDestination, limits: ShardLimits, compression: str | None
    ) -> None:
        self.destination = destination
        self.shard_count, self._max_bytes, self._max_records = limits
        self._compression = compression
        open_shard_count = self.shard_count or 1
        buffer_size = _TOTAL_BUFFER_SIZE // open_shard_count
        self._chunk_size = min(DEFAULT_CHUNK_SIZE, max(_MIN_CHUNK_SIZE, buffer_size))
        self._file_prefix = os.urandom(4).hex()  # several writers can share a staging directory
        self._queue = WriteQueue()
        self._shard_writers: list[ShardWriter] = []
        self._next_shard_index = 0  # in round-robin order
        self._is_open = True
        for _ in range(open_shard_count):
            self._start_shard()

    def _start_shard(self) -> ShardWriter:
        writer = ShardWriter(
            self.destination.store,
            self.destination.staging_directory,
            f"{self._file_prefix}-{len(self._shard_writers)}.part",
            self._compression,
            self._queue,
            self._chunk_size,
        )
        self._shard_writers.append(writer)
        return writer

    def _ensure_capacity(self, frame_size: int) -> ShardWriter:
        """Return the last shard, or start a new one if another frame would exceed its limits."""
        writer = self._shard_writers[-1]
        is_full = (
            writer.uncompressed_size + frame_size > self._max_bytes
            or writer.record_count >= self._max_records
        )
        if writer.record_count and is_full:
            writer.finish_async()
            return self._start_shard()
        return writer

    def check_shard_index(self, shard_index: int | None) -> None:
        """Raise `UsageError` unless `shard_index` is None or the index of a shard."""
        if shard_index is not None:
            self._get_shard_writer(shard_index)

    def _get_shard_writer(self, shard_index: int) -> ShardWriter:
        if self.shard_count is None:
            raise UsageError(f"shard={shard_index!r} requires a writer created with shards=.")
        if validate_integer("shard", shard_index) >= self.shard_count:
            raise UsageError(
                f"shard={shard_index} is out of range: the writer has "
                f"{format_count(self.shard_count, 'shard')}."
            )
        return self._shard_writers[shard_index]

    def add_payload(self, payload: bytes, shard_index: int | None = None) -> None:
        if shard_index is not None:
            self._get_shard_writer(shard_index).add_payload(payload)
        elif self.shard_count:
            self._shard_writers[self._next_shard_index].add_payload(payload)
            self._next_shard_index = (self._next_shard_index + 1) % self.shard_count
        else:
            self._ensure_capacity(len(payload) + FRAME_OVERHEAD).add_payload(payload)

    def add_block(self, block: FrameBlock, shard_index: int | None = None) -> None:
        """Add frames to the shard `shard_index`, or else to the last shard and any new ones."""
        if shard_index is not None:
            self._get_shard_writer(shard_index).add_block(block)
            return
        while len(block):
            cumulative_sizes = block.bounds[1:] - block.bounds[0]
            writer = self._ensure_capacity(int(cumulative_sizes[0]))
            free_size = self._max_bytes - writer.uncompressed_size
            fitting_count = int(np.searchsorted(cumulative_sizes, free_size, "right"))
            frame_count = max(1, min(fitting_count, self._max_records - writer.record_count))
            writer.add_block(block.slice_frames(0, frame_count))
            block = block.slice_frames(frame_count, len(block))

    def get_round_robin_order(self, record_count: int) -> Ints:
        """Return `range(record_count)` grouped by shard: 0, 2, 4, 1, 3 for two shards."""
        shard_count = len(self._shard_writers)
        first_rows = range(min(record_count, shard_count))
        return np.concatenate([np.arange(row, record_count, shard_count) for row in first_rows])

    def add_round_robin_block(self, block: FrameBlock) -> None:
        """Assign frames as `add_payload` would. `block` must be in `get_round_robin_order`."""
        shard_count = len(self._shard_writers)
        record_count = len(block)
        start = 0
        for first_row in range(min(record_count, shard_count)):
            stop = start + len(range(first_row, record_count, shard_count))
            shard_index = (self._next_shard_index + first_row) % shard_count
            self._shard_writers[shard_index].add_block(block.slice_frames(start, stop))
            start = stop
        self._next_shard_index = (self._next_shard_index + record_count) % shard_count

    def close(self, manifest: Manifest) -> list[str]:
        """Commit the shards with the metadata in `manifest`, and return their final paths."""
        open_writers = self._shard_writers if self.shard_count else self._shard_writers[-1:]
        try:
            for writer in open_writers:
                writer.finish_async()
            staged_shards = [writer.wait_until_finished() for writer in self._shard_writers]
            paths = self.destination.commit_shards(staged_shards, manifest)
        except BaseException:
            self.abort()
            raise
        self._is_open = False
        self._queue.close()
        return paths

    def abort(self) -> None:
        """Discard the staged shards. After `close`, this does nothing."""
        if self._is_open:
            self._is_open = False
            self._queue.close()
            for writer in self._shard_writers:
                writer.abort()
            self.destination.discard()
