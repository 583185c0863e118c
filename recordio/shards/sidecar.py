"""`Sidecar`: the manifest of a set of shards, and access to the index file beside it."""

import functools

from fastcrc import crc32

from recordio.shards.index import ENTRY_SIZE, get_entry_offset, read_index_entries
from recordio.shards.manifest import Manifest, ManifestEntry
from recordio.storage.json_files import find_optional_file
from recordio.storage.store import FileInfo, Store
from recordio.types import Ints

_MAX_PRELOADED_INDEX_SIZE = 8 << 20  # a larger index file is read one shard at a time
_MAX_IN_MEMORY_INDEX_SIZE = (
    128 << 20
)  # bytes; a larger local index file is read one record at a time


def compute_set_checksum(entries: list[ManifestEntry]) -> int:
    """Return the checksum that an index file stores to identify its manifest."""
    return crc32.iscsi(repr([(entry.records, entry.checksum) for entry in entries]).encode())


class Sidecar:
    """The `manifest` that was read from `file_info`, and the index file at `index_path`.

    The record counts of one TFDS split are represented as a `Sidecar` with no `index_path`.
    """

    def __init__(
        self, store: Store, file_info: FileInfo, manifest: Manifest, index_path: str = ""
    ) -> None:
        self.store = store
        self.file_info = file_info
        self.manifest = manifest
        self.index_path = index_path
        self.manifest_entries = {entry.name: entry for entry in manifest.shards}
        self._set_checksum = compute_set_checksum(manifest.shards)
        self._should_preload_index = True
        self._index_starts: dict[str, int] = {}  # each shard's first entry in the index file
        self._index_entry_count = 0
        for entry in manifest.shards:
            self._index_starts[entry.name] = self._index_entry_count
            self._index_entry_count += entry.records + 1

    def __getstate__(self) -> object:
        return {name: value for name, value in vars(self).items() if name != "_preloaded_index"}

    @property
    def is_from_tfds(self) -> bool:
        return not self.index_path

    def select_shard(self, shard_name: str) -> "Sidecar":
        """Return a copy that describes only `shard_name`, and never loads the whole index."""
        sidecar = Sidecar(self.store, self.file_info, Manifest([]), self.index_path)
        sidecar.manifest_entries = {shard_name: self.manifest_entries[shard_name]}
        sidecar._set_checksum = self._set_checksum
        sidecar._should_preload_index = False
        sidecar._index_starts = {shard_name: self._index_starts[shard_name]}
        sidecar._index_entry_count = self._index_entry_count
        return sidecar

    def _find_index_file(self) -> FileInfo | None:
        return find_optional_file(self.store, self.index_path) if self.index_path else None

    @functools.cached_property
    def _preloaded_index(self) -> tuple[FileInfo, Ints] | None:
        """The index file, if its header is valid, with all entries or (if large) only the first."""
        if (index_file := self._find_index_file()) is None:
            return None
        should_load_all = (
            self._should_preload_index and index_file.size <= _MAX_PRELOADED_INDEX_SIZE
        )
        count = self._index_entry_count if should_load_all else 1
        entries = read_index_entries(self.store, index_file, self._set_checksum, 0, count)
        return None if entries is None else (index_file, entries)

    def has_stale_index(self) -> bool:
        """Return whether an index file exists whose header or size contradicts the manifest."""
        if (index_file := self._find_index_file()) is None:
            return False
        first_entry = read_index_entries(self.store, index_file, self._set_checksum, 0, 1)
        return first_entry is None or index_file.size != get_entry_offset(self._index_entry_count)

    def load_index_entries(self, shard_name: str) -> Ints | None:
        """Return the index entries of one shard, or None if there is no valid index file."""
        if self._preloaded_index is None:
            return None
        index_file, preloaded_entries = self._preloaded_index
        start = self._index_starts[shard_name]
        count = self.manifest_entries[shard_name].records + 1
        if len(preloaded_entries) == self._index_entry_count:
            return preloaded_entries[start : start + count]
        return read_index_entries(self.store, index_file, self._set_checksum, start, count)

    def get_index_file_offset(self, shard_name: str) -> int | None:
        """Return the byte offset of a shard's entries in an index file that is read in place.

        Return None unless the index file is local, valid, and too large to keep in memory.
        """
        fits_in_memory = ENTRY_SIZE * self._index_entry_count <= _MAX_IN_MEMORY_INDEX_SIZE
        if not self.store.is_local or fits_in_memory or not self._preloaded_index:
            return None
        return get_entry_offset(self._index_starts[shard_name])
