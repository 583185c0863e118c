"""Reads and generates the metadata files of a TensorFlow Datasets (TFDS) directory."""

from __future__ import annotations

import functools
import json
import re
from dataclasses import dataclass

from recordio.errors import DataError
from recordio.shards import names
from recordio.shards.manifest import RECORD_COUNT_LIMIT, ManifestEntry
from recordio.storage.journal import Backups
from recordio.storage.json_files import find_optional_file, parse_json, read_json
from recordio.storage.paths import join_path, redact_url
from recordio.storage.store import FileInfo, Store
from recordio.types import Json

INFO_FILE_NAME = "dataset_info.json"
FEATURES_FILE_NAME = "features.json"
_LABELS_SUFFIX = ".labels.txt"
_DEFAULT_PATH_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
# What accessing JSON of an unexpected structure can raise.
_STRUCTURE_ERRORS = KeyError, TypeError, ValueError, IndexError, AttributeError, OverflowError


def get_labels_file_name(key: str) -> str:
    return key.replace("/", "-") + _LABELS_SUFFIX


def is_tfds_file_name(file_name: str) -> bool:
    return file_name in (INFO_FILE_NAME, FEATURES_FILE_NAME) or file_name.endswith(_LABELS_SUFFIX)


def _read_json(store: Store, file_info: FileInfo) -> Json:
    try:
        return read_json(store, file_info)
    except ValueError as error:
        message = f"This isn't valid JSON ({error}). Restore it, or move it to another directory."
        raise DataError(message, redact_url(file_info.path), kind="manifest") from None


@dataclass
class TfdsMetadata:
    """The shards of each split of a prepared TFDS dataset, and its features and class names."""

    store: Store
    directory: str
    splits: dict[str, list[ManifestEntry]]
    backups: Backups

    @classmethod
    def from_info_file(
        cls, store: Store, directory: str, info_file: FileInfo, backups: Backups
    ) -> TfdsMetadata | None:
        """Read `dataset_info.json`. Return None unless it describes a TFRecord dataset."""
        info = _read_json(store, info_file)
        try:
            formats = [info.get("fileFormat", ""), *info.get("alternativeFileFormats", ())]
            if not {"", "tfrecord"} & {name.lower() for name in formats}:
                return None
            splits = {str(split["name"]): _list_shards(info, split) for split in info["splits"]}
        except _STRUCTURE_ERRORS:
            return None  # other tools use this file name too
        return cls(store, directory, splits, backups)

    def _find_file(self, file_name: str) -> FileInfo | None:
        directory = self.backups.get(file_name, self.directory)
        return find_optional_file(self.store, join_path(directory, file_name))

    @functools.cached_property
    def features(self) -> Json:
        """The parsed content of `features.json`, or None if there is no such file."""
        file_info = self._find_file(FEATURES_FILE_NAME)
        return _read_json(self.store, file_info) if file_info else None

    def read_class_names(self, key: str) -> list[str] | None:
        """Return the lines of the labels file of `key`, or None if there is no such file."""
        # In the file name, TFDS writes "-" between nested keys, and "." for a "/" within one key.
        file_names = dict.fromkeys(map(get_labels_file_name, (key, key.replace("/", "."))))
        for file_name in file_names:
            if file_info := self._find_file(file_name):
                text = self.store.read_file(file_info).decode("utf-8-sig", "replace")
                return [line.strip() for line in re.split("[\r\n]", text) if line.strip()]
        return None


def _list_shards(info: dict[str, Json], split: dict[str, Json]) -> list[ManifestEntry]:
    """Return the name and record count of each shard of `split`, an item of `info["splits"]`."""
    record_counts = [int(length) for length in split.get("shardLengths", ())]
    if not all(0 <= count < RECORD_COUNT_LIMIT for count in record_counts):
        raise ValueError("a shard length is out of range")
    template = split.get("filepathTemplate") or _DEFAULT_PATH_TEMPLATE
    substitutions = {
        "{DATASET}": info["name"],
        "{SPLIT}": split["name"],
        "{FILEFORMAT}": "tfrecord",
        "{SHARD_X_OF_Y}": "{SHARD_INDEX}-of-{NUM_SHARDS}",
        "{NUM_SHARDS}": f"{len(record_counts):05}",
    }
    for placeholder, value in substitutions.items():
        template = template.replace(placeholder, value)
    return [
        ManifestEntry(template.replace("{SHARD_INDEX}", f"{shard_index:05}"), record_count)
        for shard_index, record_count in enumerate(record_counts)
    ]


def replace_shard_lengths(
    info_json: bytes, replacements: dict[str, list[ManifestEntry]]
) -> bytes | None:
    """Return a `dataset_info.json` with new shard lengths, or None if it needs no change.

    Each key of `replacements` is the name of a set or of one shard.
    """
    is_changed = False
    try:
        info = parse_json(info_json)
        for split in info["splits"]:
            if not (old_entries := _list_shards(info, split)):
                continue
            new_entries = replacements.get(names.get_set_name(old_entries[0].name))
            if not new_entries:
                new_entries = [replacements.get(entry.name, [entry])[0] for entry in old_entries]
            record_counts = [entry.records for entry in new_entries]
            if record_counts != [entry.records for entry in old_entries]:
                split["shardLengths"] = list(map(str, record_counts))
                split.pop("statistics", None)  # they describe the old records
                is_changed = True
    except _STRUCTURE_ERRORS:
        return None
    return json.dumps(info, indent=2).encode() + b"\n" if is_changed else None


def build_info_json(shard_lengths_by_split: dict[str, list[int]]) -> bytes:
    """Return a `dataset_info.json` for shards named `SPLIT.tfrecord-00000-of-00001`."""
    template = "{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
    splits = [
        {"name": name, "shardLengths": list(map(str, lengths)), "filepathTemplate": template}
        for name, lengths in shard_lengths_by_split.items()
    ]
    info = {"name": "images", "version": "1.0.0", "fileFormat": "tfrecord", "splits": splits}
    return json.dumps(info, indent=1).encode() + b"\n"
