"""`Shard`: sequential reading, counting and indexing of one file of records."""

from __future__ import annotations

import functools
import hashlib
import io
import os
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import BinaryIO, NamedTuple

from fastcrc import crc32

from recordio.format.decompression import (
    DETECTION_SIZE,
    Decompressor,
    SyncPoint,
    detect_compression,
    find_sync_points_if_corrupt,
)
from recordio.format.scanner import CorruptRange, FrameBlock, scan_frames
from recordio.format.spurious_frames import filter_spurious_frames
from recordio.format.stream_buffer import DEFAULT_READ_SIZE, ReadableStream
from recordio.formatting import escape_unprintable, format_count
from recordio.shards.index import ShardChecksum, ShardIndex, read_index_entries, serialize_index
from recordio.shards.manifest import ManifestEntry
from recordio.shards.sidecar import Sidecar
from recordio.storage import disk_cache
from recordio.storage.file_objects import FileReader
from recordio.storage.paths import redact_url
from recordio.storage.store import FileInfo, Store, build_file_changed_error
from recordio.system import open_for_reading

_MIN_SIZE_FOR_CACHED_INDEX = 1 << 18  # a smaller local shard is scanned again instead
_FINGERPRINT_SAMPLE_SIZE = 1 << 16  # checkpoints store fingerprints, so this must not change
_DOWNLOAD_CHUNK_SIZE = 1 << 20
_TYPICAL_COMPRESSION_RATIO = 3


class FilePrefix(NamedTuple):
    """The compression that the first `DETECTION_SIZE` bytes of a file indicate, and their CRC."""

    compression: str | None
    crc: int

    @classmethod
    def from_bytes(cls, data: bytes) -> FilePrefix:
        return cls(detect_compression(data), crc32.iscsi(data))


@dataclass(eq=False)
class Shard:
    """One file of records or, with `record_range`, a contiguous range of its records.

    All sequential reading uses `iter_events`. `get_metadata_count` and `load_index` use only
    metadata, whereas `count_records` and `get_index` scan the file if necessary.
    """

    store: Store
    file_info: FileInfo
    split: str | None = None
    sidecar: Sidecar | None = None
    manifest_entry: ManifestEntry | None = None  # this file's entry in `sidecar`
    local_cache: bool = False  # download a remote file to the disk cache before reading it
    record_range: tuple[int, int] | None = None  # (start, stop)
    symlink_target_sidecar: Sidecar | None = None  # used only for specs and class names
    file_prefix: FilePrefix | None = None  # set when the start of the file is first read

    @property
    def path(self) -> str:
        """The path for messages, without credentials."""
        return redact_url(self.file_info.path)

    @property
    def has_manifest_size(self) -> bool:
        """Whether the file has the size that its manifest entry states."""
        return self.manifest_entry is not None and self.manifest_entry.size == self.file_info.size

    @property
    def supports_direct_reads(self) -> bool:
        """Whether any record can be read at its offset in a local file."""
        return self.store.is_local and not self.compression

    @property
    def compression(self) -> str | None:
        if self.manifest_entry and self.has_manifest_size:
            return self.manifest_entry.compression
        self.file_prefix = self.file_prefix or self._read_prefix(self.file_info)
        return self.file_prefix.compression

    def _read_prefix(self, file_info: FileInfo) -> FilePrefix:
        return FilePrefix.from_bytes(self.store.read_range(file_info, 0, DETECTION_SIZE))

    @functools.cached_property
    def cache_key(self) -> str:
        """The key of this version of the file in the disk cache. It includes a URL's query."""
        file_info = self.file_info
        # If nothing identifies the version, a random one prevents reuse of cached data.
        version = file_info.version_id or file_info.ctime_ns or os.urandom(8).hex()
        real_path = self.store.get_real_path(file_info.path)
        identity = ascii((real_path, file_info.size, version, file_info.mtime_ns))
        return hashlib.sha256(identity.encode()).hexdigest()[:32]

    def to_full_shard(self) -> Shard:
        """Return this shard without its `record_range`."""
        return replace(self, record_range=None) if self.record_range else self

    def detach_from_set(self) -> Shard:
        """Return a copy that is cheap to pickle, because it omits the other shards' metadata."""
        sidecar = self.sidecar.select_shard(self.file_info.name) if self.sidecar else None
        return replace(self, sidecar=sidecar, symlink_target_sidecar=None)

    def get_metadata_count(self, recover: bool = False, will_skip_read: bool = False) -> int | None:
        """Return the file's record count from its metadata, or None if only a scan is reliable.

        A normal read verifies the count at the end of the file. If the caller will not read the
        file (`will_skip_read`), or will `recover` from corruption, the file size must match the
        manifest instead. With `recover`, a compressed file's count is never reliable, because
        corruption can shift every later record.
        """
        if self.manifest_entry is None:
            return None
        if self.has_manifest_size:
            is_reliable = not (recover and self.compression)
        else:
            is_from_tfds = self.manifest_entry.size is None
            is_reliable = is_from_tfds and not (recover or will_skip_read)
        return self.manifest_entry.records if is_reliable else None

    def count_records(self) -> int:
        """Return the file's record count from its metadata, its index or a scan."""
        record_count = self.get_metadata_count()
        return len(self.get_index()) if record_count is None else record_count

    def count_in_range(self, record_count: int) -> int:
        """Return how many of the file's first `record_count` records are in `record_range`."""
        if self.record_range is None:
            return record_count
        return len(range(record_count)[slice(*self.record_range)])

    def get_index(self, on_block: Callable[[FrameBlock], object] | None = None) -> ShardIndex:
        """Return the whole file's index. If none is stored, build and cache it."""
        if (index := self.load_index()) is None:
            index = self.build_index(on_block)
            self.cache_index(index)
        return index

    def build_index(self, on_block: Callable[[FrameBlock], object] | None = None) -> ShardIndex:
        """Scan the whole file, calling `on_block` with each block, and return its index."""
        index = ShardIndex()
        for block in self.to_full_shard().iter_blocks():
            index.add_event(block)
            if on_block:
                on_block(block)
        return index

    def load_index(self, use_sidecar: bool = True) -> ShardIndex | None:
        """Return the whole file's index from the sidecar or the disk cache, if either has it."""
        entries = None
        if use_sidecar and self.sidecar and self.has_manifest_size:
            entries = self.sidecar.load_index_entries(self.file_info.name)
        if entries is None and self._should_cache_index:
            cache_store = Store()
            with suppress(OSError):
                if index_file := cache_store.stat(self._cached_index_path):
                    entries = read_index_entries(cache_store, index_file)
        if entries is None:
            return None
        index = ShardIndex(entries)
        return None if self.manifest_entry and self.manifest_entry.records != len(index) else index

    def cache_index(self, index: ShardIndex, force: bool = False) -> bool:
        """Save a complete `index` in the disk cache, and return whether it was saved.

        A small local file is cached only with `force`. A corrupt file is always scanned again.
        """
        if index.corrupt_ranges or not (force or self._should_cache_index):
            return False
        return disk_cache.try_write_file(self._cached_index_path, serialize_index([index.entries]))

    @property
    def _should_cache_index(self) -> bool:
        return self.file_info.size >= _MIN_SIZE_FOR_CACHED_INDEX or not self.store.is_local

    @property
    def _cached_index_path(self) -> str:
        return os.path.join(disk_cache.get_directory("indexes"), self.cache_key)

    def check_unchanged(self) -> None:
        """Raise if the file's content has changed. If only its metadata has, update `file_info`."""
        current_info = self.store.stat_file(self.file_info.path)
        if current_info and current_info.is_same_version(self.file_info):
            return
        if not (current_info and self.store.is_local and self._has_same_content(current_info)):
            raise build_file_changed_error(self.file_info.path)
        self.file_info = current_info

    def _has_same_content(self, current_info: FileInfo) -> bool:
        """Return whether a new mtime or inode is harmless, as after `touch` or a remount."""
        if current_info.size != self.file_info.size:
            return False
        if self.has_manifest_size:  # a full scan verifies the manifest's checksum
            events = replace(self, file_info=current_info, record_range=None).iter_events()
            return not any(isinstance(event, CorruptRange) for event in events)
        if self.file_prefix and self.file_prefix != self._read_prefix(current_info):
            return False
        if current_info.mtime_ns == self.file_info.mtime_ns:
            return True
        return self.file_prefix is not None and not current_info.has_different_inode(self.file_info)

    def iter_blocks(self) -> Iterator[FrameBlock]:
        """Yield blocks of verified frames, and raise `DataError` at the first corruption."""
        for event in self.iter_events():
            if isinstance(event, CorruptRange):
                raise event.to_error(self.path)
            yield event

    def iter_events(
        self, recover: bool = False, max_read_size: int = DEFAULT_READ_SIZE
    ) -> Generator[FrameBlock | CorruptRange, None, None]:
        """Yield blocks of verified frames and corrupt ranges, in file order.

        With `recover`, the scan continues after a corrupt range. If the records of an otherwise
        valid file contradict its manifest, the last event is a `CorruptRange` of kind "manifest".
        """
        with self._open_reader() as reader:
            events = self._scan_file(reader, recover, max_read_size)
            if self.record_range:
                events = self._slice_events(events, *self.record_range)
            yield from events

    def _slice_events(
        self, events: Iterator[FrameBlock | CorruptRange], start: int, stop: int
    ) -> Iterator[FrameBlock | CorruptRange]:
        """Yield the records from `start` up to `stop`, and every corrupt range before `stop`.

        Corruption before `start` is reported too, because it can shift the following records.
        """
        index = None
        for event in events:
            if isinstance(event, CorruptRange):
                if index is None and self.get_metadata_count(recover=True) is not None:
                    index = self.load_index()  # it shows how many records the range contained
                yield event
                continue
            if index is None:
                first_record = event.first_record
            else:
                first_record = index.find_record_index(event.get_frame_offset(0))
            if first_record >= stop:
                return
            if first_record + len(event) > start:
                yield event.slice_frames(
                    max(start - first_record, 0), min(stop - first_record, len(event))
                )

    def _open_reader(self) -> FileReader:
        if self.local_cache:
            # The key without a suffix is for uncompressed frames; see `ensure_cached_copy`.
            key = f"{self.cache_key}-stored" if self.compression else self.cache_key
            if disk_cache.ensure_copy(key, self.file_info.size, self._download_file):
                with suppress(FileNotFoundError):  # the copy has already been evicted
                    file = io.FileIO(disk_cache.get_copy_path(key), opener=open_for_reading)
                    return _CachedCopyReader(file, self.file_info.size)
        if self.store.is_local and self.file_info.ctime_ns:
            self.check_unchanged()
        return self.store.open_reader(self.file_info)

    def _download_file(self, output: BinaryIO) -> None:
        with self.store.open_reader(self.file_info) as reader:
            while chunk := reader.read(_DOWNLOAD_CHUNK_SIZE):
                output.write(chunk)

    def _scan_file(
        self, reader: FileReader, recover: bool, max_read_size: int
    ) -> Iterator[FrameBlock | CorruptRange]:
        if not (self.file_prefix or self.has_manifest_size):
            self.file_prefix = FilePrefix.from_bytes(reader.read_prefix(DETECTION_SIZE))
        compression = self.compression
        stream: ReadableStream = Decompressor(reader.read, compression) if compression else reader
        events: Iterator[FrameBlock | CorruptRange] = scan_frames(
            stream,
            stream_size=None if compression else self.file_info.size,
            recover=recover,
            max_read_size=max_read_size,
        )
        if compression:
            events = filter_spurious_frames(events, self._find_sync_points)
        checksum = ShardChecksum()
        end_offset = 0
        is_corrupt = False
        for event in events:
            if isinstance(event, CorruptRange):
                is_corrupt = True
            elif self.manifest_entry:
                checksum.add_block(event)
                end_offset = event.get_frame_offset(len(event))
            yield event
        if not is_corrupt and (message := self._describe_manifest_mismatch(checksum)):
            yield CorruptRange("manifest", message, checksum.record_count, end_offset, end_offset)

    def _find_sync_points(self) -> list[SyncPoint] | None:
        with self._open_reader() as reader:
            return find_sync_points_if_corrupt(reader.read, self.compression or "")

    def _describe_manifest_mismatch(self, actual: ShardChecksum) -> str | None:
        expected = self.manifest_entry
        if expected is None or self.sidecar is None:
            return None
        if actual.record_count != expected.records:
            actual_count = format_count(actual.record_count, "record")
            difference = f"has {actual_count}, not the {expected.records:,}"
        elif expected.checksum not in (None, actual.checksum):
            difference = "has different records from those"
        else:
            return None
        manifest_path = escape_unprintable(redact_url(self.sidecar.file_info.path))
        return (
            f"The shard {difference} that {manifest_path} lists. Copy the shard again or, if the "
            "change was intended, delete that file."
        )

    def estimate_stored_size(self, block: FrameBlock) -> int:
        """Return approximately how many bytes of the file `block` occupies, for progress bars."""
        return len(block.frames) // (_TYPICAL_COMPRESSION_RATIO if self.compression else 1)

    def ensure_cached_copy(self, uncompressed_size: int) -> bool:
        """Copy the uncompressed frames to the disk cache. Return False if they do not fit."""

        def decompress_frames(output: BinaryIO) -> None:
            for event in self.iter_events(recover=True):
                if isinstance(event, FrameBlock):
                    output.seek(event.get_frame_offset(0))  # a corrupt range leaves a gap
                    output.write(event.frames.data)

        write_content = decompress_frames if self.compression else self._download_file
        return disk_cache.ensure_copy(self.cache_key, uncompressed_size, write_content)

    def compute_fingerprint(self) -> str:
        """Return a string that identifies the content at any path, without reading all of it.

        Checkpoints depend on the result, so its format must not change.
        """
        if self.record_range:
            return f"{self.to_full_shard().compute_fingerprint()}{list(self.record_range)}"
        entry = self.manifest_entry
        if entry and self.has_manifest_size and self.sidecar:
            # A manifest that `recordio index` added must not invalidate existing checkpoints.
            if not self.sidecar.manifest.notes.get("indexed_later"):
                return f"{entry.records}:{entry.checksum}"
        file_size = self.file_info.size
        middle_offset = max(0, file_size // 2 - _FINGERPRINT_SAMPLE_SIZE // 2)
        last_offset = max(0, file_size - _FINGERPRINT_SAMPLE_SIZE)
        samples = [
            self.store.read_range(self.file_info, offset, offset + _FINGERPRINT_SAMPLE_SIZE)
            for offset in sorted({0, middle_offset, last_offset})
        ]
        return f"{file_size}:{crc32.iscsi(b''.join(samples))}"


class _CachedCopyReader(FileReader):
    """Reads an open copy from the disk cache, which stays readable after its eviction."""

    def __init__(self, file: io.FileIO, file_size: int) -> None:
        super().__init__(file_size)
        self._file = file

    def _read_at(self, buffer: memoryview, offset: int) -> int:
        self._file.seek(offset)
        return self._file.readinto(buffer)

    def close(self) -> None:
        super().close()
        self._file.close()
