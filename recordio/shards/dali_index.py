"""Recognizes the index files of NVIDIA DALI."""

import re
from collections.abc import Collection

from recordio.storage.store import FileInfo, Store


def is_dali_index(store: Store, file_info: FileInfo) -> bool:
    """Return whether the file starts with "offset size" lines. MXNet also uses `.idx`."""
    return bool(re.fullmatch(rb"(\d+ \d+\s[\d\s]*)?", store.read_range(file_info, 0, 256)))


def find_dali_indexes(store: Store, idx_files: Collection[FileInfo]) -> list[str]:
    """Return the names of one set's `idx_files` if the largest is a DALI index, or else []."""
    largest_file = max(idx_files, key=lambda file: file.size, default=None)
    if largest_file and is_dali_index(store, largest_file):
        return [file.name for file in idx_files]
    return []
