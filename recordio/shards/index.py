"""Offset indexes: one int64 entry for each record, and a final entry for the end of the shard.

An entry is `frame_offset << TAG_BITS | tag`, where the tag is derived from the payload's CRC and
the record's index. Every read verifies the tag, so a stale or corrupt index cannot return the wrong
record. Index files are read, never memory-mapped, because truncating a mapped file would crash the
process.
"""

import struct
from collections.abc import Sequence

import numpy as np
from fastcrc import crc32

from recordio.errors import DataError
from recordio.format.scanner import CorruptRange, FrameBlock
from recordio.kernels.records.framing import TAG_BITS, compute_record_tag
from recordio.storage.store import FileInfo, Store
from recordio.types import Array, Ints

ENTRY_SIZE = 8
_FILE_HEADER = struct.Struct("<8sQQ")  # magic and version, entry count, checksum of the set
_MAGIC = b"RIOIDX\0\1"


def compute_index_entries(block: FrameBlock) -> Ints:
    """Return the index entry of each record in `block`."""
    record_indices = np.arange(block.first_record, block.first_record + len(block))
    crcs = block.get_payload_crcs()
    tags: Array = compute_record_tag(crcs, record_indices)  # type: ignore[assignment,arg-type]
    offsets = block.bounds[:-1] + block.data_offset
    return offsets << TAG_BITS | tags  # type: ignore[no-any-return]


class ShardChecksum:
    """Accumulates the record count and checksums of a `ManifestEntry`, block by block."""

    def __init__(self) -> None:
        self.record_count = 0
        self.checksum = 0
        self.first_crc: int | None = None

    def add_block(self, block: FrameBlock) -> None:
        crcs = block.get_payload_crcs()
        if not self.record_count and len(crcs):
            self.first_crc = int(crcs[0])
        self.checksum = crc32.iscsi(crcs.tobytes(), self.checksum)
        self.record_count += len(crcs)


class ShardIndex:
    """The index entries of one shard. A corrupt range occupies one entry, like a record."""

    def __init__(self, entries: Ints | None = None) -> None:
        self.entries = np.zeros(1, np.int64) if entries is None else entries
        self.corrupt_ranges: dict[int, CorruptRange] = {}  # by record index
        self._buffer = self.entries  # `entries` followed by spare capacity

    def __getstate__(self) -> dict[str, object]:
        """Omit the spare capacity."""
        return vars(self) | {"_buffer": self.entries}

    def __len__(self) -> int:
        return len(self.entries) - 1

    @property
    def uncompressed_size(self) -> int:
        return int(self.entries[-1]) >> TAG_BITS

    def find_record_index(self, offset: int) -> int:
        """Return the index of the first record that starts at or after `offset`."""
        return int(np.searchsorted(self.entries, offset << TAG_BITS))

    def add_event(self, event: FrameBlock | CorruptRange) -> None:
        """Append the entries for the next event of a scan."""
        if isinstance(event, FrameBlock):
            new_entries = compute_index_entries(event)
            end_offset = event.get_frame_offset(len(event))
        else:
            self.corrupt_ranges[len(self)] = event
            new_entries = np.array([event.offset << TAG_BITS])
            end_offset = event.end
        start = len(self)
        stop = start + len(new_entries)
        if stop >= len(self._buffer):  # grow by a factor of at least 1.5
            spare_capacity = np.empty(stop + 1 - start // 2, np.int64)
            self._buffer = np.concatenate((self.entries, spare_capacity))
        self._buffer[start:stop] = new_entries
        self._buffer[stop] = end_offset << TAG_BITS
        self.entries = self._buffer[: stop + 1]


def serialize_index(
    entries_by_shard: Sequence[Ints], set_checksum: int = 0
) -> list[bytes | memoryview]:
    """Return the chunks of an index file: the header, and then the entries of each shard."""
    header = _FILE_HEADER.pack(_MAGIC, sum(map(len, entries_by_shard)), set_checksum)
    return [header, *(entries.data.cast("B") for entries in entries_by_shard)]


def get_entry_offset(entry_index: int) -> int:
    """Return the byte offset of an entry in an index file."""
    return _FILE_HEADER.size + ENTRY_SIZE * entry_index


def read_index_entries(
    store: Store,
    file_info: FileInfo,
    set_checksum: int = 0,
    start: int = 0,
    count: int | None = None,
) -> Ints | None:
    """Return `count` entries (by default all) from the entry `start` of an index file.

    Return None if the file is invalid or has changed. The header, with `set_checksum`, is verified
    only if `start` is 0.
    """
    total_count, extra_size = divmod(file_info.size - _FILE_HEADER.size, ENTRY_SIZE)
    count = total_count if count is None else count
    if extra_size or count < 1 or start + count > total_count:
        return None
    includes_header = start == 0
    start_offset = 0 if includes_header else get_entry_offset(start)
    try:
        data = store.read_range(file_info, start_offset, get_entry_offset(start + count))
    except DataError:  # the file no longer matches `file_info`
        return None
    if not includes_header:
        return np.frombuffer(data, np.int64)
    if not data.startswith(_FILE_HEADER.pack(_MAGIC, total_count, set_checksum)):
        return None
    return np.frombuffer(data, np.int64, offset=_FILE_HEADER.size)
