"""Maintains the files that describe all splits of a directory to other tools.

These are the TFDS metadata and the TensorFlow Object Detection label map. `convert` generates them,
and any later commit that changes a described split updates them.
"""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from recordio.errors import DataError, UsageError
from recordio.features import schema
from recordio.features.class_names import merge_class_names
from recordio.features.schema import Features
from recordio.features.tfds_json import serialize_tfds_features
from recordio.format.example_decoder import encode_utf8
from recordio.formatting import escape_unprintable, format_name_list
from recordio.shards import names
from recordio.shards.discovery.directory_snapshot import DirectorySnapshot
from recordio.shards.manifest import Manifest, ManifestEntry
from recordio.shards.tfds_metadata import (
    FEATURES_FILE_NAME,
    INFO_FILE_NAME,
    build_info_json,
    get_labels_file_name,
    replace_shard_lengths,
)
from recordio.shards.writing.derived_files import StagedSet
from recordio.storage.json_files import find_optional_file, parse_json
from recordio.storage.paths import join_path
from recordio.storage.store import Store

SPLIT_SET_PATTERN = re.compile(r"([a-z0-9_]+)\.tfrecord\*")  # the set names that `convert` uses
_BOX_LABEL_KEY = "image/object/class/label"
_LABEL_MAP_FILE_NAME = "label_map.pbtxt"
_LABELS_FILE_NAME = get_labels_file_name("label")
_TFDS_FILE_NAMES = (INFO_FILE_NAME, FEATURES_FILE_NAME, _LABELS_FILE_NAME)
METADATA_FILE_NAMES = {*_TFDS_FILE_NAMES, _LABEL_MAP_FILE_NAME}

MetadataChanges = dict[str, bytes | None]  # new content by file name; None removes the file


class SplitDescription(NamedTuple):
    """What the metadata states about one split."""

    features: Features
    shard_lengths: list[int] | None  # None if TFDS cannot read the shards


class _SplitState(NamedTuple):
    """The files of one split, as they are on disk or will be after a commit."""

    entries: dict[str, ManifestEntry | None]  # by shard name; None if it has no manifest
    manifests: list[Manifest]

    def apply_staged_set(self, staged_set: StagedSet) -> "_SplitState":
        """Return the state after `staged_set` has been committed."""
        new_entries: dict[str, ManifestEntry | None] = {
            entry.name: entry for entry in staged_set.list_manifest_entries()
        }
        if staged_set.name in new_entries:  # a `Writer` replaces only one shard
            return _SplitState(self.entries | new_entries, [*self.manifests, staged_set.manifest])
        return _SplitState(new_entries, [staged_set.manifest])

    def has_box_labels(self) -> bool:
        return any(_BOX_LABEL_KEY in (manifest.features or ()) for manifest in self.manifests)

    def to_description(self) -> SplitDescription:
        manifest_features = (manifest.features for manifest in self.manifests)
        features = schema.merge_serialized_features(manifest_features) or {}
        entries = [self.entries[name] for name in sorted(self.entries)]
        shard_lengths = [entry.records for entry in entries if entry and not entry.compression]
        shard_names = filter(None, map(names.parse_shard_name, self.entries))
        is_complete = {int(name.total_text) for name in shard_names} == {len(shard_lengths)}
        return SplitDescription(features, shard_lengths if is_complete else None)


def build_metadata(
    splits: Mapping[str, SplitDescription], class_names: list[str] | None
) -> dict[str, bytes]:
    """Return the content of each metadata file that can describe `splits`, by file name."""
    files = {}
    features = _merge_features([split.features for split in splits.values()])
    shard_lengths = {
        name: split.shard_lengths for name, split in sorted(splits.items()) if split.shard_lengths
    }
    if features and "image" in features and len(shard_lengths) == len(splits):
        class_counts = {"label": len(class_names)} if class_names else {}
        files[INFO_FILE_NAME] = build_info_json(shard_lengths)
        files[FEATURES_FILE_NAME] = serialize_tfds_features(features, class_counts)
        if class_names:
            files[_LABELS_FILE_NAME] = _format_labels(class_names)
    if class_names and any(_BOX_LABEL_KEY in split.features for split in splits.values()):
        files[_LABEL_MAP_FILE_NAME] = _format_label_map(class_names)
    return files


def _merge_features(split_features: list[Features]) -> Features | None:
    """Return the one set of features that TFDS requires for all splits, or None if they differ."""
    if any(features.keys() != split_features[0].keys() for features in split_features):
        return None
    merged = schema.merge_serialized_features(map(schema.serialize_features, split_features))
    if not merged:
        return None
    image_type = type(merged.get("image"))
    has_one_image_type = all(type(specs.get("image")) is image_type for specs in split_features)
    return merged if has_one_image_type else None


def _format_labels(class_names: list[str]) -> bytes:
    return "".join(f"{escape_unprintable(name)}\n" for name in class_names).encode()


def _format_label_map(class_names: list[str]) -> bytes:
    items = (
        f"item {{\n  id: {class_id}\n  name: {json.dumps(name, ensure_ascii=False)}\n}}\n"
        for class_id, name in enumerate(class_names[1:], start=1)  # 0 is the background
    )
    return encode_utf8("".join(items))


def read_metadata(
    store: Store, directory: str, backups: Mapping[str, str], file_names: Sequence[str] = ()
) -> dict[str, bytes]:
    """Return the committed content of each of `file_names` (by default all) that exists."""
    contents = {}
    for name in file_names or METADATA_FILE_NAMES:
        if file_info := find_optional_file(store, join_path(backups.get(name, directory), name)):
            contents[name] = store.read_file(file_info)
    return contents


def plan_metadata(
    existing_files: dict[str, bytes],
    generated_files: dict[str, bytes],
    old_class_names: list[list[str]],
    staged_sets: Sequence[StagedSet],
    replaces_split: bool,
) -> tuple[MetadataChanges, list[str]]:
    """Return the changes that turn `existing_files` into `generated_files`, and user messages.

    A file that recordio did not generate is retained, except for the shard lengths that it lists.
    `old_class_names` has the class names of each existing manifest. An obsolete file is removed
    only if the commit `replaces_split`.
    """
    foreign_names = _find_foreign_names(existing_files, old_class_names)
    changes: MetadataChanges = {
        name: data for name, data in generated_files.items() if name not in foreign_names
    }
    messages = []
    if retained_names := sorted(foreign_names & generated_files.keys()):
        messages.append(
            f"Kept these files, which convert didn't generate: {format_name_list(retained_names)}."
        )
    if obsolete_names := sorted(existing_files.keys() - foreign_names - generated_files.keys()):
        if replaces_split:
            changes |= dict.fromkeys(obsolete_names)
        action = "Removed" if replaces_split else "Kept"
        messages.append(
            f"{action} these files, which can't describe this data: "
            f"{format_name_list(obsolete_names)}."
        )
    if INFO_FILE_NAME in foreign_names:
        changes |= _update_shard_lengths(existing_files, staged_sets)
    return changes, messages


def _find_foreign_names(
    existing_files: dict[str, bytes], old_class_names: list[list[str]]
) -> set[str]:
    """Return the names of the files whose content differs from what recordio would generate."""
    foreign_names = set()
    label_map = existing_files.get(_LABEL_MAP_FILE_NAME)
    if label_map is not None and label_map not in map(_format_label_map, old_class_names):
        foreign_names.add(_LABEL_MAP_FILE_NAME)
    labels = existing_files.get(_LABELS_FILE_NAME)
    if labels is not None and old_class_names:
        if labels not in map(_format_labels, old_class_names):
            foreign_names.add(_LABELS_FILE_NAME)
    if info_json := existing_files.get(INFO_FILE_NAME):
        has_foreign_tfds_files = not _list_generated_splits(info_json)
    else:
        has_foreign_tfds_files = any(map(existing_files.get, _TFDS_FILE_NAMES))
    if has_foreign_tfds_files:
        foreign_names.update(_TFDS_FILE_NAMES)
    return foreign_names


def _list_generated_splits(info_json: bytes) -> list[str]:
    """Return the splits of a `dataset_info.json`, or [] if recordio did not generate it."""
    try:
        splits = parse_json(info_json)["splits"]
        shard_lengths = {split["name"]: split["shardLengths"] for split in splits}
        return list(shard_lengths) if info_json == build_info_json(shard_lengths) else []
    except (ValueError, LookupError, TypeError):
        return []


def _update_shard_lengths(
    existing_files: dict[str, bytes], staged_sets: Sequence[StagedSet]
) -> MetadataChanges:
    replacements = {staged.name: staged.list_manifest_entries() for staged in staged_sets}
    info_json = replace_shard_lengths(existing_files.get(INFO_FILE_NAME, b""), replacements)
    return {INFO_FILE_NAME: info_json} if info_json else {}


def refresh_metadata(
    store: Store, directory: str, backups: Mapping[str, str], staged_sets: Sequence[StagedSet]
) -> MetadataChanges:
    """Return the changes to the existing metadata files that describe any of `staged_sets`."""
    existing_files = read_metadata(
        store, directory, backups, (INFO_FILE_NAME, _LABEL_MAP_FILE_NAME)
    )
    if not existing_files:
        return {}
    tfds_splits = set(_list_generated_splits(existing_files.get(INFO_FILE_NAME, b"")))
    staged_splits = {_get_split_name(staged.first_shard_name) for staged in staged_sets}
    can_affect_label_map = _LABEL_MAP_FILE_NAME in existing_files and any(staged_splits)
    states: dict[str, _SplitState] = {}
    if staged_splits & tfds_splits or can_affect_label_map:
        states = {
            name: state
            for name, state in _read_split_states(store, directory).items()
            if name in tfds_splits or state.has_box_labels()
        }
    described_splits = tfds_splits | states.keys()
    if staged_splits.isdisjoint(described_splits):
        return _update_shard_lengths(existing_files, staged_sets)

    old_class_names = [
        manifest.class_names or [] for state in states.values() for manifest in state.manifests
    ]
    for staged_set in staged_sets:
        name = _get_split_name(staged_set.first_shard_name)
        if name in described_splits:
            states[name] = states.get(name, _SplitState({}, [])).apply_staged_set(staged_set)
    existing_files = read_metadata(store, directory, backups)
    changes, _ = plan_metadata(
        existing_files, _rebuild_metadata(states), old_class_names, staged_sets, replaces_split=True
    )
    return {name: data for name, data in changes.items() if data != existing_files.get(name)}


def _get_split_name(shard_name: str) -> str:
    """Return the split of a shard that is named as `convert` names them, and otherwise ""."""
    match = SPLIT_SET_PATTERN.fullmatch(names.get_set_name(shard_name))
    return match[1] if match else ""


def _read_split_states(store: Store, directory: str) -> dict[str, _SplitState]:
    snapshot = DirectorySnapshot(store, directory, errors=[])
    snapshot.load_listing(lambda name: bool(_get_split_name(name)))
    states: dict[str, _SplitState] = defaultdict(lambda: _SplitState({}, []))
    for shard in snapshot.create_shards(list(snapshot.entries.values()), strict=True):
        entries, manifests = states[_get_split_name(shard.file_info.name)]
        entries[shard.file_info.name] = shard.manifest_entry
        if shard.sidecar and not any(shard.sidecar.manifest is other for other in manifests):
            manifests.append(shard.sidecar.manifest)
    return states


def _rebuild_metadata(states: dict[str, _SplitState]) -> dict[str, bytes]:
    """Like `build_metadata`, but return no files if the splits conflict or TFDS can't read them."""
    class_names_by_split = [
        (name, manifest.class_names)
        for name, state in states.items()
        for manifest in state.manifests
        if manifest.class_names
    ]
    try:
        splits = {name: state.to_description() for name, state in states.items()}
        return build_metadata(splits, merge_class_names(class_names_by_split, ""))
    except (DataError, UsageError):
        return {}
