"""Parses and formats the names of numbered shards."""

import re
from typing import NamedTuple

_SHARD_NAME_PATTERN = re.compile(r"(.*)-(\d+)-of-(\d+)(\D.*)?", re.S)
_DEFAULT_INDEX_WIDTH = 5


class ShardName(NamedTuple):
    """The parts of a name such as `train-00003-of-00008.tfrecord`."""

    prefix: str
    shard_index: int
    total_text: str  # the shard count as it appears in the name, with leading zeros
    suffix: str
    index_width: int

    def format_sibling(self, shard_index: int) -> str:
        """Return the name of the shard at `shard_index` in the same set."""
        return f"{self.prefix}-{shard_index:0{self.index_width}}-of-{self.total_text}{self.suffix}"


def parse_shard_name(file_name: str) -> ShardName | None:
    """Return the parts of `file_name`, or None if it is not numbered."""
    match = _SHARD_NAME_PATTERN.fullmatch(file_name)
    if not match:
        return None
    prefix, index_text, total_text, suffix = match.groups(default="")
    index_width = min(len(index_text), _DEFAULT_INDEX_WIDTH)
    return ShardName(prefix, int(index_text), total_text, suffix, index_width)


def format_shard_name(prefix: str, shard_index: int, shard_count: int, suffix: str = "") -> str:
    return f"{prefix}-{shard_index:05}-of-{shard_count:05}{suffix}"


def get_set_name(file_name: str) -> str:
    """Return `prefix*suffix` for a numbered shard, and `file_name` for a standalone file.

    The `*` distinguishes a set from a standalone file that has the same prefix and suffix.
    """
    shard_name = parse_shard_name(file_name)
    return f"{shard_name.prefix}*{shard_name.suffix}" if shard_name else file_name
