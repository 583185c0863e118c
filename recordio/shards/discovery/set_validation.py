"""Checks a group of shards for missing members, mixed sets, duplicates and nested datasets."""

import fnmatch
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from recordio.errors import DataError, UsageError
from recordio.formatting import escape_unprintable, format_name_list, format_option
from recordio.shards import names
from recordio.shards.shard import Shard
from recordio.storage.paths import join_path, redact_url, split_path, to_absolute_path

_PARTIAL_DOWNLOAD_PATTERN = re.compile(r".*\.(gstmp|crdownload|download|partial|part)", re.S)
# Removing one of these from the name of a copy gives the name of the original.
_COPY_EXTENSION_PATTERN = re.compile(r"(\.(bak|old|orig))?\.[a-zA-Z]\w*\Z")
_COPY_SUFFIX_PATTERN = re.compile(r"((\.~\d+)?~|[-_](old|bak|orig|copy))\Z")
_COPY_NUMBER_PATTERN = re.compile(r"\.\d+\Z| \(\d+\)| copy")
_VERSION_DIRECTORY_PATTERN = re.compile(r"(?:(.*)/)?(\d{1,3}\.\d+\.\d+)/", re.S)
_MAX_MISSING_SHARD_COUNT = 100_000  # reported for one set


def group_by_set(shards: Iterable[Shard]) -> list[list[Shard]]:
    """Group numbered shards by directory and set. A standalone file forms a group of one."""
    groups = defaultdict(list)
    for shard in shards:
        directory, name = split_path(shard.file_info.final_path)
        groups[directory, names.get_set_name(name)].append(shard)
    return list(groups.values())


def is_complete_set(group: list[Shard]) -> bool:
    """Return whether a group from `group_by_set` has as many shards as its names state."""
    shard_name = names.parse_shard_name(group[0].file_info.name)
    return shard_name is None or int(shard_name.total_text) == len(group)


def build_missing_shard_error(path: str) -> DataError:
    message = f"This shard is missing. Copy it, or pass {format_option('allow_partial', True)}."
    return DataError(message, redact_url(path), kind="missing_shard")


def find_set_errors(group: list[Shard], pattern: str = "*") -> Iterator[DataError]:
    """Yield the errors of one set. A shard is missing only if the glob `pattern` matches it."""
    directory, first_name = split_path(group[0].file_info.final_path)
    parsed_names = (names.parse_shard_name(shard.file_info.name) for shard in group)
    shard_names = list(filter(None, parsed_names))
    totals = sorted({shard_name.total_text for shard_name in shard_names})
    if len(totals) > 1:
        suffixes = format_name_list(f"-of-{total}" for total in totals)
        message = f"Sets with different shard counts are mixed: {suffixes}. Remove the stale set."
        set_path = join_path(directory, names.get_set_name(first_name))
        yield DataError(message, redact_url(set_path), kind="mixed_sets")
    if len(totals) != 1:
        return
    shard_count = int(totals[0])
    existing_indices = {shard_name.shard_index for shard_name in shard_names}
    is_one_based = shard_count in existing_indices and 0 not in existing_indices
    first_index = 1 if is_one_based else 0
    if not fnmatch.fnmatch(first_name, pattern):  # the glob matched the directory, not the files
        pattern = "*"
    checked_count = min(shard_count, len(existing_indices) + _MAX_MISSING_SHARD_COUNT)
    for shard_index in range(first_index, first_index + checked_count):
        if shard_index not in existing_indices:
            name = shard_names[0].format_sibling(shard_index)
            if fnmatch.fnmatch(name, pattern):
                yield build_missing_shard_error(join_path(directory, name))


def find_errors(shards: list[Shard], pattern: str) -> Iterator[DataError]:
    """Yield an error for each partial download or copy in `shards`, then `find_set_errors`."""
    shards_by_path = {shard.file_info.final_path: shard for shard in shards}
    valid_shards = []
    for shard in shards:
        if _PARTIAL_DOWNLOAD_PATTERN.fullmatch(shard.file_info.name):
            message = "This is named like an unfinished download. Finish it, or remove it."
            yield DataError(message, shard.path, kind="mixed_sets")
        elif original := _find_original(shard, shards_by_path):
            message = (
                f"This looks like a copy of {escape_unprintable(original.file_info.name)}, whose "
                "records would then be read twice. Move one of them, or pass a list of files."
            )
            yield DataError(message, shard.path, kind="mixed_sets")
        else:
            valid_shards.append(shard)
    for group in group_by_set(valid_shards):
        yield from find_set_errors(group, pattern)


def _find_original(shard: Shard, shards_by_path: dict[str, Shard]) -> Shard | None:
    """Return `x.tfrecord` if `shard` is named like its copy: `x.tfrecord.bak`, `x (1).tfrecord`."""
    directory, name = split_path(shard.file_info.final_path)
    for pattern in (_COPY_EXTENSION_PATTERN, _COPY_SUFFIX_PATTERN, _COPY_NUMBER_PATTERN):
        original = shards_by_path.get(join_path(directory, pattern.sub("", name)), shard)
        if original is shard or original.split != shard.split:
            continue
        # `log.1` can also be a rotated part of `log`, so a numbered copy must have the same size.
        if pattern is not _COPY_NUMBER_PATTERN or original.file_info.size == shard.file_info.size:
            return original
    return None


def find_aliases(shards: list[Shard]) -> dict[Shard, Shard]:
    """Map each shard that a symlink duplicates to the shard that is read instead."""
    inode_counts = Counter(shard.file_info.inode for shard in shards)
    shards_by_real_path = defaultdict(list)
    for shard in shards:
        if shard.file_info.inode and inode_counts[shard.file_info.inode] > 1:
            shards_by_real_path[shard.store.get_real_path(shard.file_info.path)].append(shard)
    aliases: dict[Shard, Shard] = {}
    for real_path, group in shards_by_real_path.items():
        aliases |= _find_aliases_of_file(real_path, group)
    return aliases


def _find_aliases_of_file(real_path: str, shards: list[Shard]) -> dict[Shard, Shard]:
    """Return the aliases among `shards`, which all resolve to `real_path`.

    Shards with different indices are not aliases, because the Hugging Face cache links the
    identical shards of a set to one file.
    """

    def get_sort_key(shard: Shard) -> tuple[bool, bool]:
        """Prefer numbered names, and then paths without symlinks."""
        absolute_path = to_absolute_path(shard.store.get_absolute_path(shard.file_info.path))
        return not names.parse_shard_name(shard.file_info.name), absolute_path != real_path

    aliases = {}
    primary_by_index: dict[int | None, Shard] = {}
    for shard in sorted(shards, key=get_sort_key):
        shard_name = names.parse_shard_name(shard.file_info.name)
        # An unnumbered file is an alias of the first shard, whatever index that has.
        shard_index = shard_name.shard_index if shard_name else next(iter(primary_by_index), None)
        primary = primary_by_index.setdefault(shard_index, shard)
        if primary is not shard:
            aliases[shard] = primary
    return aliases


def find_nested_directories(shards: Iterable[Shard]) -> dict[str, str]:
    """Map each directory of `shards` to its outermost ancestor that also has shards, if any."""
    directories = {shard.file_info.directory for shard in shards}
    ancestors = {}
    for directory in sorted(directories):
        path = directory
        while (parent := split_path(path)[0]) != path:
            if parent in directories:
                ancestors[directory] = parent
            path = parent
    return ancestors


def describe_nested_shards(shards: list[Shard], root_directory: str) -> str | None:
    """Return an error message if there are shards in both a directory and its subdirectory.

    The subdirectory can contain more data, a backup or a repaired copy, so the user must choose.
    """
    # Exclude dangling symlinks, which have a more specific error.
    existing_shards = [s for s in shards if not s.store.is_local or s.file_info.inode]
    if not (ancestors := find_nested_directories(existing_shards)):
        return None
    subdirectory, ancestor = next(iter(ancestors.items()))
    recursive_glob = escape_unprintable(join_path(root_directory, "**"))
    return (
        f"There are shards in {escape_unprintable(redact_url(ancestor))}, and more in its "
        f"subdirectory {escape_unprintable(redact_url(subdirectory))}. Read them all with "
        f"{recursive_glob!r}, or select some with a glob."
    )


def check_single_version(shards: list[Shard]) -> None:
    """Raise `UsageError` if `shards` span sibling TFDS version directories, such as `1.0.0`."""
    versions_by_parent = defaultdict(set)
    for directory in {shard.file_info.directory for shard in shards}:
        if match := _VERSION_DIRECTORY_PATTERN.match(f"{directory}/"):
            versions_by_parent[match[1] or "."].add(match[2])
    for parent, versions in sorted(versions_by_parent.items()):
        if len(versions) > 1:
            raise UsageError(
                f"{escape_unprintable(redact_url(parent))} has versions "
                f"{format_name_list(sorted(versions))}. Pass the directory of one version."
            )
