"""Assigns a split to each shard, and selects the records that a `split` argument refers to."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from recordio.errors import DataError, UsageError
from recordio.formatting import (
    escape_unprintable,
    format_count,
    format_name_list,
    format_option,
    format_suggestion,
)
from recordio.shards import names
from recordio.shards.shard import Shard

SPLIT_WORDS_REGEX = "training|train|validation|valid|val|testing|test|eval|dev"
_SPLIT_WORD_PATTERN = re.compile(rf"(?<![a-z])({SPLIT_WORDS_REGEX})(?![a-z])", re.I)
_BOUND_REGEX = r"(-?[\d_]+(?:\.\d*)?)(%|shard)?"  # groups: value, unit
# `name[start:stop]` or `name[3shard]`, as in TFDS.
_SLICE_PATTERN = re.compile(rf"(.+)\[(?:(?:{_BOUND_REGEX})?:(?:{_BOUND_REGEX})?|(-?\d+)shard)\]")
_NO_SPLIT = "(others)"  # stands for the shards without a split in messages


def _detect_split_names(relative_paths: Sequence[str]) -> list[list[str]]:
    """Return the split names in each path, from the file name to the outermost directory.

    A Hive partition such as `arm=test` counts only if every value of that column is a split name.
    """
    directories_by_path = {path: path.split("/")[:-1] for path in relative_paths}
    values_by_column = defaultdict(set)
    for directory in set(itertools.chain.from_iterable(directories_by_path.values())):
        column, _, value = directory.partition("=")
        values_by_column[column].add(value)
    split_columns = {
        column
        for column, values in values_by_column.items()
        if all(map(_SPLIT_WORD_PATTERN.fullmatch, values))
    }

    def detect_in_path(path: str) -> list[str]:
        split_names = _find_last_split_word(path.rpartition("/")[2])
        for directory in reversed(directories_by_path[path]):
            column, is_partition, value = directory.partition("=")
            if is_partition and column.lower() == "split":
                split_names.append(value.lower())
            elif not is_partition or column in split_columns:
                split_names += _find_last_split_word(directory)
        return split_names

    return list(map(detect_in_path, relative_paths))


def _find_last_split_word(name: str) -> list[str]:
    """Return a list with the last split name in `name`, or an empty list."""
    return [word.lower() for word in _SPLIT_WORD_PATTERN.findall(name)[-1:]]


def assign_splits(shards: list[Shard], relative_paths: list[str]) -> None:
    """Set the `split` of each shard that TFDS metadata does not list, based on its path.

    If the path of a numbered shard contains no split name, its prefix becomes the split.
    """
    for shard, split_names in zip(shards, _detect_split_names(relative_paths), strict=True):
        if shard.split is not None:
            continue
        if split_names:
            shard.split = split_names[0]
        elif shard_name := names.parse_shard_name(shard.file_info.name):
            shard.split = shard_name.prefix.partition(".")[0]


def _list_splits(shards: list[Shard]) -> list[str]:
    return sorted({shard.split or _NO_SPLIT for shard in shards})


def check_single_split(shards: list[Shard], directory: str) -> None:
    """Raise `UsageError` if `shards` belong to more than one split."""
    split_names = _list_splits(shards)
    if len(split_names) > 1:
        example = split_names[-1] if split_names[0] == _NO_SPLIT else split_names[0]
        raise UsageError(
            f"{escape_unprintable(directory)} contains several splits: "
            f"{format_name_list(split_names)}. Choose one with {format_option('split', example)}, "
            f"read them as one dataset with {format_option('split', 'all')}, or select the files "
            "with a glob."
        )


def select_split(
    shards: list[Shard],
    relative_paths: list[str],
    split: str,
    source_path: str,
    deduplicate: Callable[[list[Shard]], list[Shard]],
) -> list[Shard]:
    """Return the shards of `split`: a name, or a TFDS expression such as `train[:95%]+val`.

    `source_path` appears in messages. `deduplicate` removes shards that are aliases of others.
    """
    if not isinstance(split, str):
        raise UsageError(f"split must be a string such as 'train'; got {split!r:.60}.")
    if any(shard.split == split for shard in shards):
        return deduplicate(_select_by_name(shards, relative_paths, split, source_path))
    selected_shards = []
    record_counts: list[int] = []
    for term in re.split(r"\s*\+\s*", split.strip()):
        slice_match = _SLICE_PATTERN.fullmatch(term)
        if term == "all":
            term_shards = deduplicate(shards)
        else:
            name = slice_match[1] if slice_match else term
            term_shards = deduplicate(_select_by_name(shards, relative_paths, name, source_path))
        if slice_match:
            record_counts = list(map(_count_records, term_shards))
            start, stop = _parse_slice(slice_match, record_counts)
            term_shards = _slice_shards(term_shards, record_counts, start, stop)
        selected_shards += term_shards
    if not selected_shards:
        raise UsageError(
            f"{format_option('split', split)} selects no records; the split has "
            f"{sum(record_counts):,}."
        )
    return selected_shards


def _count_records(shard: Shard) -> int:
    try:
        return shard.count_records()
    except DataError as error:
        message = (
            "A split slice needs the record count, which is unknown because this file is corrupt. "
            "Use the whole split, or slice the output of `recordio repair`."
        )
        raise DataError(message, error.path, error.record, error.offset, error.kind) from error


def _select_by_name(
    shards: list[Shard], relative_paths: list[str], split: str, source_path: str
) -> list[Shard]:
    if ambiguous_paths := _find_ambiguous_paths(shards, relative_paths, split):
        raise UsageError(
            f"In {escape_unprintable(source_path)}, it is ambiguous whether "
            f"{format_name_list(ambiguous_paths, 3)} belong to the split {split!r}. Select its "
            f"files with a glob, such as {escape_unprintable(split)}*, and omit "
            f"{format_option('split')}."
        )
    selected_shards = [shard for shard in shards if shard.split == split]
    if not selected_shards:
        split_names = _list_splits(shards)
        if "[" in split:
            hint = " A slice is written like train[:95%]."
        else:
            hint = format_suggestion(split, split_names)
        raise UsageError(
            f"{escape_unprintable(source_path)} has no split {split!r}; it has "
            f"{format_name_list(split_names)}.{hint}"
        )
    return selected_shards


def _find_ambiguous_paths(shards: list[Shard], paths: list[str], split: str) -> list[str]:
    """Return the paths that may or may not belong to `split`.

    Either the split name has no delimiter (`trainab.tfrecord`), or the components of the path name
    different splits (`train/test_tube.rec`).
    """
    while len({path.partition("/")[0] for path in paths}) == 1 and "/" in paths[0]:
        paths = [path.partition("/")[2] for path in paths]  # strip the common directory
    word = re.escape(split)
    undelimited_pattern = re.compile(rf"(?i:^(?!trainval){word})|[a-z]{word.capitalize()}")
    ambiguous_paths = []
    for shard, path, split_names in zip(shards, paths, _detect_split_names(paths), strict=True):
        if shard.sidecar and shard.sidecar.is_from_tfds:
            continue
        components = [component for component in path.split("/") if "=" not in component]
        if not split_names:
            is_unassigned = shard.split != split and not shard.sidecar
            if is_unassigned and any(map(undelimited_pattern.search, components)):
                ambiguous_paths.append(path)
        elif split in split_names and len(set(split_names)) > 1:
            word_lists = (_SPLIT_WORD_PATTERN.findall(part.lower()) for part in components)
            if any(words and shard.split not in words for words in word_lists):
                ambiguous_paths.append(path)
    return ambiguous_paths


def _parse_slice(match: re.Match[str], record_counts: list[int]) -> tuple[int, int]:
    """Return the start and stop record index for a match of `_SLICE_PATTERN`."""
    _, start_text, start_unit, stop_text, stop_unit, shard_index_text = match.groups()
    unit = start_unit or stop_unit
    total_count = sum(record_counts)
    if shard_index_text is not None:
        unit = "shard"
        start_text = shard_index_text
        stop_text = str(int(shard_index_text) + 1 or len(record_counts))  # -1 is the last shard

    def parse_bound(text: str) -> int:
        if unit == "shard":
            return sum(record_counts[: int(text)])
        index = round(float(text) * total_count / 100) if unit == "%" else int(text)
        if abs(index) > total_count or (unit == "%" and abs(float(text)) > 100):
            raise ValueError("the bound is out of range")
        return index + total_count if index < 0 else index

    try:
        if start_unit and stop_unit and start_unit != stop_unit:
            raise ValueError("the bounds have different units")
        start = parse_bound(start_text) if start_text else 0
        stop = parse_bound(stop_text) if stop_text else total_count
    except ValueError:
        raise UsageError(
            f"{format_option('split', match[0])} is not a valid slice of "
            f"{format_count(total_count, 'record')}."
        ) from None
    return start, stop


def _slice_shards(
    shards: list[Shard], record_counts: list[int], start: int, stop: int
) -> list[Shard]:
    """Return the shards, or parts of shards, that contain the records from `start` up to `stop`."""
    sliced_shards = []
    first_record = 0
    for shard, record_count in zip(shards, record_counts, strict=True):
        local_start = max(start - first_record, 0)
        local_stop = min(stop - first_record, record_count)
        if local_start < local_stop:
            if local_stop - local_start < record_count:
                shard = replace(shard, record_range=(local_start, local_stop))
            sliced_shards.append(shard)
        first_record += record_count
    return sliced_shards
