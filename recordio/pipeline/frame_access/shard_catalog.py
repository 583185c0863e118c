"""The record counts, indexes and paths of a dataset's shards."""

import itertools

import numpy as np

from recordio.format.scanner import CorruptRange
from recordio.shards.index import ShardIndex
from recordio.shards.shard import Shard
from recordio.storage import disk_cache
from recordio.system import encode_kernel_path

# The columns of `ShardCatalog.path_offsets`.
SHARD_PATH = 0
COPY_PATH = 1  # the shard's copy in the disk cache
INDEX_PATH = 2

_MAX_LOADED_INDEX_ENTRIES = 1 << 27  # 1 GiB
# Loading this many index entries costs about as much as reading one of them separately.
_ENTRIES_PER_RANDOM_READ = 128


class ShardCatalog:
    """Metadata that all iterations over `shards` share. Only complete indexes are added to it.

    With `recover`, a corrupt range counts as a record instead of raising.
    """

    def __init__(self, shards: list[Shard], recover: bool) -> None:
        self.shards = shards
        self.recover = recover
        counts = (shard.get_metadata_count(recover) for shard in shards)
        # -1 for a shard that has not been counted yet.
        self.record_counts = np.array(
            [-1 if count is None else count for count in counts], np.int64
        )
        self.indexes: dict[int, ShardIndex] = {}
        # Both are keyed by (shard index, record index). A shifting range is not exactly one frame,
        # so it may have shifted the indices of later records.
        self.corrupt_stream_records: dict[tuple[int, int], CorruptRange] = {}
        self.shifting_ranges: dict[tuple[int, int], CorruptRange] = {}
        self._loads_large_indexes = False
        self._random_read_count = 0

        # Kernels open a file by the offset of its path in `paths`.
        paths = [encode_kernel_path(path) for shard in shards for path in _list_paths(shard)]
        distinct_paths = list(dict.fromkeys(paths))
        offsets = itertools.accumulate(map(len, distinct_paths), initial=0)
        offsets_by_path = dict(zip(distinct_paths, offsets, strict=False))
        self.paths = np.frombuffer(b"".join(distinct_paths), np.uint8)
        path_offsets = [offsets_by_path[path] for path in paths]
        self.path_offsets = np.array(path_offsets, np.int64).reshape(-1, 3)

    def __getstate__(self) -> object:
        """Pickle the indexes that needed a scan. Those from index files are read again."""
        scanned_indexes = {
            shard_index: index
            for shard_index, index in self.indexes.items()
            if index.entries.flags.writeable
        }
        return vars(self) | {"indexes": scanned_indexes}

    def get_index_file_offset(self, shard_index: int) -> int | None:
        """Return the offset of the shard's entries, if its index file is too large to load."""
        shard = self.shards[shard_index]
        if self._loads_large_indexes or shard_index in self.indexes:
            return None
        if not (shard.sidecar and shard.has_manifest_size) or shard.compression:
            return None
        return shard.sidecar.get_index_file_offset(shard.file_info.name)

    def add_random_reads(self, read_count: int) -> bool:
        """Count reads of single index entries. Return True once loading all entries is cheaper."""
        self._random_read_count += read_count
        entry_count = int(self.record_counts.sum())
        self._loads_large_indexes = (
            entry_count <= _MAX_LOADED_INDEX_ENTRIES
            and self._random_read_count > entry_count // _ENTRIES_PER_RANDOM_READ
        )
        return self._loads_large_indexes

    def load_index(self, shard_index: int) -> ShardIndex | None:
        """Return the shard's complete index from memory or a file, or None if it needs a scan."""
        shard = self.shards[shard_index]
        if shard_index not in self.indexes:
            matches_manifest = shard.get_metadata_count(self.recover) is not None
            if (index := shard.load_index(matches_manifest)) is not None:
                self.store_index(shard_index, index)
        return self.indexes.get(shard_index)

    def store_index(self, shard_index: int, index: ShardIndex) -> None:
        self.indexes[shard_index] = index
        if self.record_counts[shard_index] < 0:
            self.record_counts[shard_index] = len(index)

    def add_corrupt_range(self, shard_index: int, corrupt_range: CorruptRange) -> None:
        """Store `corrupt_range` if it may have shifted the indices of later records."""
        if not corrupt_range.is_single_frame:
            self.shifting_ranges[shard_index, corrupt_range.first_record] = corrupt_range


def _list_paths(shard: Shard) -> tuple[str, str, str]:
    """Return the SHARD_PATH, COPY_PATH and INDEX_PATH of `shard`, with "" for an unused one."""
    if not shard.supports_direct_reads:
        return "", disk_cache.get_copy_path(shard.cache_key), ""
    index_path = shard.sidecar.index_path if shard.sidecar else ""
    shard_path = shard.store.get_absolute_path(shard.file_info.path)
    return shard_path, "", shard.store.get_absolute_path(index_path)
