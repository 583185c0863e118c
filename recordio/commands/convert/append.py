"""Makes appended shards consistent with a split's existing ones, which are not rewritten."""

import os
from dataclasses import asdict, replace

from recordio.commands.convert.existing_splits import ExistingSplit
from recordio.errors import UsageError
from recordio.features.schema import Features, merge_serialized_features, serialize_features
from recordio.features.specs.arrays import Raw
from recordio.features.specs.base import Spec
from recordio.features.specs.lists import Fixed, VarLen
from recordio.formatting import escape_unprintable, format_name_list, format_option
from recordio.imagesets.core.image_set import ImageSet
from recordio.imagesets.encoding.pixel_format import read_pixel_formats
from recordio.imagesets.encoding.transcoder import ImageTranscoder
from recordio.shards.writing.shard_writer import StagedShard, write_shard
from recordio.storage.paths import join_path
from recordio.storage.staging import StagingDirectory
from recordio.types import ImageLayout


def inherit_encoding(
    images: ImageSet,
    splits: list[ExistingSplit],
    requested_layout: ImageLayout | None,
    requested_transcoder: ImageTranscoder,
    requested_compression: str | None,
) -> tuple[ImageLayout, ImageTranscoder, str | None]:
    """Return the layout, transcoder and compression of the first of `splits`.

    A requested option that differs is an error. If the manifest records no encoding options, the
    requested ones are used.
    """
    for split in splits:
        if split.shard_set.errors:
            raise split.shard_set.errors[0]
        if not split.features:
            raise _build_append_error(f"the split {escape_unprintable(split.name)} has no manifest")
    split = splits[0]
    compression = split.shard_set.shards[0].compression
    transcoder = split.transcoder or replace(requested_transcoder, raw=_get_raw_channels(split))
    if transcoder.raw == 1:
        if any(pixel_format.channels > 1 for pixel_format in read_pixel_formats(images)):
            raise _build_append_error(
                "the dataset stores raw grayscale pixels, and these images have color"
            )

    existing_options = _to_option_dict(split.layout, transcoder, compression or "none")
    requested_options = _to_option_dict(
        requested_layout, requested_transcoder, requested_compression
    )
    for name, value in requested_options.items():
        existing_value = existing_options[name]
        if value and value != existing_value:
            existing_text = "without it"
            if existing_value:
                existing_text = f"with {format_option(name, existing_value)}"
            raise UsageError(
                f"{format_option(name, value)} conflicts with the dataset, which was converted "
                f"{existing_text}. Remove the option: appended images are encoded like the "
                "existing ones."
            )
    return split.layout, transcoder, compression


def _to_option_dict(
    layout: ImageLayout | None, transcoder: ImageTranscoder, compression: str | None
) -> dict[str, object]:
    """Return the arguments of `convert_images` that select this encoding."""
    transcoder_options = asdict(transcoder) | {"raw": bool(transcoder.raw)}
    return {"layout": layout, "compression": compression, **transcoder_options}


def _get_raw_channels(split: ExistingSplit) -> int:
    """Return the channel count of the raw pixels of `split`, or 0 if it stores image files."""
    is_raw = isinstance(split.get_spec(split.image_key), Raw)
    return split.read_first_integer("channels") if is_raw else 0


def merge_features(split: ExistingSplit, new_features: Features) -> dict[str, Spec]:
    """Return specs that read both the records of `split` and those with `new_features`."""
    existing_features = dict(split.features or {})
    if isinstance(new_features[split.image_key], Raw):  # it was inferred from both sets of images
        existing_features[split.image_key] = new_features[split.image_key]
    merged_features = {}
    conflicts = []
    for key in sorted(existing_features.keys() | new_features.keys()):
        existing_spec, new_spec = existing_features.get(key), new_features.get(key)
        if existing_spec and new_spec and (spec := _merge_specs(key, existing_spec, new_spec)):
            merged_features[key] = spec
        else:
            conflicts.append(
                f"{key} is {existing_spec or 'absent'} in the dataset but {new_spec or 'absent'} "
                "in the source"
            )
    if conflicts:
        raise _build_append_error(
            f"the features of the split {escape_unprintable(split.name)} differ: "
            f"{format_name_list(conflicts, 3)}"
        )
    return merged_features


def _merge_specs(key: str, existing_spec: Spec, new_spec: Spec) -> Spec | None:
    """Return a spec that decodes values as both specs do, or None if there is none."""
    specs = existing_spec, new_spec
    if isinstance(existing_spec, Fixed) and isinstance(new_spec, Fixed):
        # Each position of a float vector has a meaning, such as a class, so lengths must be equal.
        if existing_spec.dtype == "float32" and existing_spec != new_spec:
            return None
    merged_features = merge_serialized_features(serialize_features({key: spec}) for spec in specs)
    merged_spec = merged_features.get(key) if merged_features else None
    # A merge of incompatible decoding specs falls back to a spec for the undecoded bytes.
    are_list_specs = all(isinstance(spec, Fixed | VarLen) for spec in specs)
    return merged_spec if are_list_specs or type(merged_spec) is type(existing_spec) else None


def stage_existing_shards(split: ExistingSplit, staging: StagingDirectory) -> list[StagedShard]:
    """Add the shards of `split` to `staging`. On a local disk they are hard links, not copies."""
    staged_shards = []
    for shard in split.shard_set.shards:
        name = f"{os.urandom(8).hex()}.part"
        entry = shard.manifest_entry
        if entry and entry.checksum is not None and not staging.is_on_other_store:
            index_entries = shard.get_index().entries
            staging.store.copy_file(shard.file_info.path, join_path(staging.path, name))
            staged_shard = StagedShard(replace(entry, name=name), index_entries)
        else:
            blocks = shard.iter_blocks()
            staged_shard = write_shard(staging.store, staging.path, name, shard.compression, blocks)
        staged_shards.append(staged_shard)
    return staged_shards


def _build_append_error(reason: str) -> UsageError:
    return UsageError(
        f"{format_option('append', True)} is not possible, because {reason}. Convert all images "
        f"again with {format_option('overwrite', True)}."
    )
