"""Reads the specs and class names of a dataset from its manifests, or else from TFDS metadata."""

import functools
from collections.abc import Sequence

from recordio.errors import DataError
from recordio.features import schema
from recordio.features.class_names import merge_class_names
from recordio.features.schema import Features
from recordio.features.tfds_json import list_tfds_box_keys, parse_tfds_features
from recordio.shards.discovery.shard_search import ShardSet
from recordio.shards.manifest import Manifest
from recordio.shards.shard import Shard
from recordio.shards.tfds_metadata import TfdsMetadata
from recordio.storage.paths import redact_url
from recordio.types import Json

_CLASS_CONFLICT_ADVICE = (
    "Convert them into one directory, which numbers their classes consistently, or open each one "
    "separately and renumber its labels with map()."
)
# The stored keys of `Manifest.notes` that remain valid for any subset of the records: the Arrow
# column types, and the image encoding options.
_INHERITED_NOTE_KEYS = ("arrow", "storing")


def load_features(shard_set: ShardSet) -> Features | None:
    """Return the specs that the metadata declares, or None if it declares none."""
    if features := _load_manifest_features(shard_set):
        return features
    tfds_features = _get_tfds_features(shard_set)
    return parse_tfds_features(tfds_features)[0] if tfds_features else None


def has_external_features(shard_set: ShardSet) -> bool:
    """Return whether the specs come from TFDS, or from the manifest of a symlink's target."""
    if _load_manifest_features(shard_set):
        return any(shard.symlink_target_sidecar for shard in shard_set.shards)
    return bool(_get_tfds_features(shard_set))


def _load_manifest_features(shard_set: ShardSet) -> Features | None:
    manifests = shard_set.manifests
    # A writer that received no records has inferred no specs.
    nonempty_manifests = [
        manifest for manifest in manifests if any(entry.records for entry in manifest.shards)
    ]
    try:
        return schema.merge_serialized_features(
            manifest.features for manifest in nonempty_manifests or manifests
        )
    except DataError as error:
        sidecar = shard_set.shards[0].sidecar
        if sidecar and len(manifests) == 1:
            raise error.with_location(redact_url(sidecar.file_info.path)) from None
        raise


def _get_tfds_features(shard_set: ShardSet) -> object:
    """Return the content of `features.json` if all shards belong to one TFDS dataset."""
    if len(shard_set.tfds_metadata) != 1:
        return None
    has_all_entries = all(shard.manifest_entry for shard in shard_set.shards)
    return shard_set.tfds_metadata[0].features if has_all_entries else None


def load_class_names(shard_set: ShardSet) -> list[str] | None:
    """Return the name of each class. Raise if two sets number their classes differently."""
    tfds_by_directory = {metadata.directory: metadata for metadata in shard_set.tfds_metadata}

    @functools.cache
    def load_directory_names(directory: str) -> list[str] | None:
        metadata = tfds_by_directory.get(directory)
        return _load_tfds_class_names(metadata) if metadata else None

    def load_shard_names(shard: Shard) -> list[str] | None:
        sidecar = shard.sidecar or shard.symlink_target_sidecar
        if sidecar and sidecar.manifest.class_names:
            return sidecar.manifest.class_names
        return load_directory_names(shard.file_info.directory) if shard.sidecar else None

    # Iterating in reverse retains the first shard of each set.
    shard_by_sidecar = {
        shard.sidecar or shard.symlink_target_sidecar: shard for shard in reversed(shard_set.shards)
    }
    names_by_path = (
        (shard.path, load_shard_names(shard)) for shard in reversed(shard_by_sidecar.values())
    )
    return merge_class_names(names_by_path, _CLASS_CONFLICT_ADVICE)


def check_class_names(shard_set: ShardSet) -> None:
    """Raise like `load_class_names`, but read no files if there is only one source of names."""
    sidecars = {shard.sidecar or shard.symlink_target_sidecar for shard in shard_set.shards}
    manifest_count = sum(not sidecar.is_from_tfds for sidecar in sidecars if sidecar)
    if manifest_count + len(shard_set.tfds_metadata) > 1:
        load_class_names(shard_set)


def _load_tfds_class_names(metadata: TfdsMetadata) -> list[str] | None:
    """Return the class names of the key "label", or else of the first label key that has any."""
    try:
        class_counts = parse_tfds_features(metadata.features)[1] if metadata.features else {}
    except DataError:  # with explicit `features`, the labels are readable without their names
        return None
    for key in sorted(class_counts, key=lambda key: key != "label"):
        if class_names := metadata.read_class_names(key):
            return class_names
    return None


def load_class_counts(shard_set: ShardSet) -> dict[str, int]:
    """Return the class count that TFDS declares for each label key."""
    tfds_features = None if _load_manifest_features(shard_set) else _get_tfds_features(shard_set)
    return parse_tfds_features(tfds_features)[1] if tfds_features else {}


def list_box_keys(shard_set: ShardSet) -> list[str]:
    """Return the keys that TFDS declares as bounding boxes, or [] if its metadata is invalid."""
    try:
        tfds_features = _get_tfds_features(shard_set)
        return list_tfds_box_keys(tfds_features) if tfds_features else []
    except DataError:
        return []


def build_inherited_manifest(shard_set: ShardSet) -> Manifest:
    """Return a manifest without entries that has the metadata for a copy of `shard_set`."""
    class_names = load_class_names(shard_set)
    try:
        features = load_features(shard_set)
    except DataError:
        features = None
    serialized_features = schema.serialize_features(features) if features else None
    return Manifest([], serialized_features, class_names, get_common_notes(shard_set.manifests))


def get_common_notes(manifests: Sequence[Manifest]) -> dict[str, Json]:
    """Return the notes that are equal in all `manifests`, and valid for any of their records."""
    first_notes = manifests[0].notes if manifests else {}
    return {
        key: first_notes[key]
        for key in _INHERITED_NOTE_KEYS
        if key in first_notes
        and all(key in other.notes and other.notes[key] == first_notes[key] for other in manifests)
    }
