"""The files that are derived from the shards of one set, and that each commit rewrites.

To add a hidden sidecar, add its extension and builder to `_SIDECAR_BUILDERS`. Every commit then
stages it, replaces it and rolls it back together with the shards.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from recordio.kernels.records.framing import TAG_BITS
from recordio.shards.index import serialize_index
from recordio.shards.manifest import Manifest, ManifestEntry
from recordio.shards.sidecar import compute_set_checksum
from recordio.shards.writing.shard_writer import StagedShard
from recordio.storage.paths import get_hidden_name
from recordio.types import Ints

DALI_SUFFIX = ".idx"
Chunks = Iterable[bytes | memoryview]  # the content of one file


class StagedSet(NamedTuple):
    """A numbered set or one standalone file, ready to be committed."""

    name: str  # the set name, or the name of the standalone file
    shards: dict[str, StagedShard]  # by final name
    manifest: Manifest  # its `shards` is ignored

    @property
    def first_shard_name(self) -> str:
        return next(iter(self.shards))

    def list_manifest_entries(self) -> list[ManifestEntry]:
        """Return the manifest entry of each shard, with its final name."""
        return [replace(shard.manifest_entry, name=name) for name, shard in self.shards.items()]


def _build_index(staged_set: StagedSet) -> Chunks:
    shards = staged_set.shards.values()
    set_checksum = compute_set_checksum([shard.manifest_entry for shard in shards])
    return serialize_index([shard.index_entries for shard in shards], set_checksum)


def _build_manifest(staged_set: StagedSet) -> Chunks:
    return [replace(staged_set.manifest, shards=staged_set.list_manifest_entries()).to_bytes()]


# By file extension. A builder returns None if the set needs no such file.
_SIDECAR_BUILDERS: dict[str, Callable[[StagedSet], Chunks | None]] = {
    "index": _build_index,
    "json": _build_manifest,
}


def get_sidecar_names(set_name: str) -> list[str]:
    """Return the names of all possible sidecars of a set.

    For a file that was written by a `Writer`, `set_name` is its file name, even if it is numbered.
    """
    return [get_hidden_name(set_name, extension) for extension in _SIDECAR_BUILDERS]


def build_sidecars(staged_set: StagedSet) -> dict[str, Chunks]:
    """Return the content of each sidecar of `staged_set`, by file name."""
    return {
        get_hidden_name(staged_set.name, extension): chunks
        for extension, build_sidecar in _SIDECAR_BUILDERS.items()
        if (chunks := build_sidecar(staged_set)) is not None
    }


def build_dali_index(index_entries: Ints) -> bytes:
    """Return the text index of DALI and `tfrecord`, which has each frame's offset and size."""
    offsets = index_entries >> TAG_BITS
    lines = map("{} {}\n".format, offsets[:-1].tolist(), np.diff(offsets).tolist())
    return "".join(lines).encode()
