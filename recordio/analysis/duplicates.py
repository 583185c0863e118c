"""Hashes records, and finds those that repeat an earlier one, for `validate` and `reshard`."""

import numpy as np

from recordio.analysis.profiles import BlockHashes, ShardProfile
from recordio.features.columns.containers import BytesColumn
from recordio.features.columns.indexing import group_indices_by_value
from recordio.features.columns.parser import ParsedColumn
from recordio.format.scanner import FrameBlock
from recordio.kernels.records.framing import FOOTER_SIZE, HEADER_SIZE
from recordio.kernels.statistics import hash_spans
from recordio.reports import Duplicates, RecordLocation
from recordio.types import Array, Ints

_MAX_LISTED_DUPLICATE_COUNT = 10


def hash_records(
    block: FrameBlock, rows: Ints, image_column: ParsedColumn | None
) -> tuple[Ints, int]:
    """Return a 64-bit hash for each of `rows` of `block`, and how many are hashes of an image.

    A record with exactly one non-empty value in `image_column` is hashed by that value. Any other
    record is hashed by its payload.
    """
    hashes = np.empty(len(rows), np.int64)
    has_image = np.zeros(len(rows), bool)
    if image_column is not None and isinstance(image_column.values, BytesColumn):
        images = image_column.values
        has_image = np.diff(image_column.row_offsets) == 1
        value_indices = image_column.row_offsets[:-1][has_image]
        starts, stops = images.offsets[value_indices], images.offsets[value_indices + 1]
        hashes[has_image] = _compute_hashes(images.data, starts, stops)
        has_image[has_image] = starts < stops
    payload_rows = rows[~has_image]
    starts = block.bounds[payload_rows] + HEADER_SIZE
    stops = block.bounds[payload_rows + 1] - FOOTER_SIZE
    hashes[~has_image] = _compute_hashes(block.data, starts, stops)
    return hashes, int(has_image.sum())


def _compute_hashes(data: Array, starts: Ints, stops: Ints) -> Ints:
    hashes = np.empty(len(starts), np.int64)
    hash_spans(data, starts, stops, hashes)
    return hashes


class DuplicateFinder:
    """Finds the records of `shards` whose hash equals that of an earlier record.

    A hash index is a position in the concatenated hashes of all shards. `duplicate_indices` holds
    the hash index of each such record, and `original_indices` that of its first occurrence.
    """

    def __init__(self, shards: list[ShardProfile]) -> None:
        self._shards = shards
        self._blocks: list[tuple[int, BlockHashes]] = [
            (shard_index, block)
            for shard_index, shard in enumerate(shards)
            for block in shard.block_hashes
        ]
        hash_arrays = [block.hashes for _, block in self._blocks]
        self._block_starts = np.cumsum([0, *map(len, hash_arrays)])
        hashes = np.concatenate([np.empty(0, np.int64), *hash_arrays])

        sorted_hashes = np.sort(hashes)
        repeated_hashes = sorted_hashes[1:][sorted_hashes[1:] == sorted_hashes[:-1]]
        repeated_indices = np.flatnonzero(np.isin(hashes, repeated_hashes))
        _, first_in_group, group_ids = np.unique(
            hashes[repeated_indices], return_index=True, return_inverse=True
        )
        first_indices = repeated_indices[first_in_group][group_ids]
        is_duplicate = repeated_indices != first_indices
        self.duplicate_indices = repeated_indices[is_duplicate]
        self.original_indices = first_indices[is_duplicate]

    def locate_records(self, hash_indices: Ints) -> tuple[Ints, Ints]:
        """Return the shard index, and the record index in that shard, for each hash index."""
        shard_indices, record_indices = np.empty((2, len(hash_indices)), np.int64)
        block_indices = self._block_starts.searchsorted(hash_indices, "right") - 1
        for block_index, selection in group_indices_by_value(block_indices):
            shard_index, block = self._blocks[block_index]
            rows = hash_indices[selection] - self._block_starts[block_index]
            if block.rows is not None:
                rows = block.rows[rows]
            shard_indices[selection] = shard_index
            record_indices[selection] = block.first_record + rows
        return shard_indices, record_indices

    def summarize_duplicates(self) -> Duplicates:
        return self._build_summary(self.duplicate_indices, self.original_indices)

    def summarize_cross_split_duplicates(self) -> Duplicates:
        """Summarize the duplicates whose first occurrence is in another split."""
        splits = np.array([shard.split or "" for shard in self._shards])
        duplicate_shards, _ = self.locate_records(self.duplicate_indices)
        original_shards, _ = self.locate_records(self.original_indices)
        is_cross_split = splits[duplicate_shards] != splits[original_shards]
        return self._build_summary(
            self.duplicate_indices[is_cross_split], self.original_indices[is_cross_split]
        )

    def _build_summary(self, duplicate_indices: Ints, original_indices: Ints) -> Duplicates:
        duplicates = self._describe_locations(duplicate_indices[:_MAX_LISTED_DUPLICATE_COUNT])
        originals = self._describe_locations(original_indices[:_MAX_LISTED_DUPLICATE_COUNT])
        return {
            "count": len(duplicate_indices),
            "examples": [
                {**duplicate, "same_as": original}
                for duplicate, original in zip(duplicates, originals, strict=True)
            ],
        }

    def _describe_locations(self, hash_indices: Ints) -> list[RecordLocation]:
        return [
            {"file": self._shards[shard_index].path, "record": int(record_index)}
            for shard_index, record_index in zip(*self.locate_records(hash_indices), strict=True)
        ]
