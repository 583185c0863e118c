"""The last phase of a conversion: publishes the staged shards with their manifests and metadata."""

from dataclasses import asdict

from recordio.commands.convert.append import merge_features, stage_existing_shards
from recordio.commands.convert.existing_splits import (
    ENCODING_OPTIONS_NOTE,
    SOURCE_CHECKSUM_NOTE,
    ExistingSplit,
)
from recordio.commands.convert.output_directory import OutputDirectory, format_set_name
from recordio.commands.convert.plan import ConversionPlan
from recordio.commands.convert.shard_converter import ConversionResult
from recordio.features.class_names import merge_class_names
from recordio.features.images.image import Image
from recordio.features.schema import serialize_features
from recordio.features.specs.arrays import Raw
from recordio.features.specs.base import Spec
from recordio.imagesets.encoding.pixel_format import PixelFormat, infer_image_spec
from recordio.shards.discovery.set_validation import is_complete_set
from recordio.shards.manifest import Manifest
from recordio.shards.names import format_shard_name
from recordio.shards.writing.dataset_metadata import (
    MetadataChanges,
    SplitDescription,
    build_metadata,
    plan_metadata,
    read_metadata,
)
from recordio.shards.writing.derived_files import StagedSet
from recordio.types import Json


def commit_conversion(
    plan: ConversionPlan, result: ConversionResult, output: OutputDirectory
) -> None:
    """Publish the shards of all splits, and the directory's metadata files, in one transaction."""
    transaction = output.transaction
    staged_sets = []
    descriptions: dict[str, SplitDescription] = {}
    for split_name in result.shards_by_split:
        staged_set, descriptions[split_name] = _stage_split(split_name, plan, result, output)
        transaction.add_set(staged_set)
        staged_sets.append(staged_set)
    retained_splits = output.retained_splits
    for split in output.converted_splits:
        if split in retained_splits:
            descriptions[split.name] = _describe_existing_split(split)
    class_names = plan.record_builder.class_names or merge_class_names(
        [(split.name, split.class_names) for split in retained_splits if split.has_labels], ""
    )
    generated_metadata = build_metadata(descriptions, class_names)

    def plan_metadata_changes() -> MetadataChanges:
        """Compare the generated files with the current ones. This runs under the commit's lock."""
        only_adds_splits = 0 < len(retained_splits) == len(output.existing_splits)
        changes, notes = plan_metadata(
            read_metadata(output.store, output.path, {}),
            generated_metadata,
            [split.class_names or [] for split in output.existing_splits],
            staged_sets,
            replaces_split=not only_adds_splits,
        )
        plan.images.notes[:] = dict.fromkeys([*plan.images.notes, *notes])  # without duplicates
        return changes

    # The class indices, the metadata and the check for shared images depend on these splits.
    input_splits = [*retained_splits, *output.appended_splits.values()]
    transaction.require_unchanged(
        shard for split in input_splits for shard in split.shard_set.shards
    )
    transaction.metadata_planner = plan_metadata_changes
    transaction.commit()


def _stage_split(
    split_name: str, plan: ConversionPlan, result: ConversionResult, output: OutputDirectory
) -> tuple[StagedSet, SplitDescription]:
    """Return the split's shard set, with its existing shards first, and its TFDS description."""
    existing_split = output.appended_splits.get(split_name)
    features = _infer_features(plan, result, existing_split)
    shards = [shard.staged_shard for shard in result.shards_by_split[split_name]]
    if existing_split:
        shards = stage_existing_shards(existing_split, output.transaction.staging) + shards
    shards_by_name = {
        format_shard_name(f"{split_name}.tfrecord", shard_index, len(shards)): shard
        for shard_index, shard in enumerate(shards)
    }
    notes = _build_manifest_notes(split_name, plan, result, existing_split)
    manifest = Manifest([], serialize_features(features), plan.record_builder.class_names, notes)

    entries = [shard.manifest_entry for shard in shards]
    is_compressed = any(entry.compression for entry in entries)
    shard_lengths = None if is_compressed else [entry.records for entry in entries]
    staged_set = StagedSet(format_set_name(split_name), shards_by_name, manifest)
    return staged_set, SplitDescription(features, shard_lengths)


def _infer_features(
    plan: ConversionPlan, result: ConversionResult, existing_split: ExistingSplit | None
) -> dict[str, Spec]:
    """Return specs that read the new images of every split, and the records of `existing_split`."""
    pixel_formats: dict[PixelFormat, str] = {}
    if existing_split and (existing_format := _get_pixel_format(existing_split)):
        pixel_formats[existing_format] = "the dataset"
    for shard in result.shards:
        pixel_formats |= shard.stats.pixel_formats
    image_spec = infer_image_spec(pixel_formats, plan.record_builder.key_prefix, plan.images.notes)
    features = plan.record_builder.get_features(image_spec)
    return merge_features(existing_split, features) if existing_split else features


def _get_pixel_format(split: ExistingSplit) -> PixelFormat | None:
    """Return the pixel format that the image spec of `split` declares."""
    spec = split.get_spec(split.image_key)
    if isinstance(spec, Image):
        return PixelFormat(spec.channels, spec.dtype, False, spec.size)
    if not isinstance(spec, Raw):
        return None
    # Each dimension is an integer, or the key that holds it in each record.
    height, width, channels = spec.shape
    if isinstance(channels, str):
        channels = split.read_first_integer(channels)
    size = (height, width) if isinstance(height, int) else None
    return PixelFormat(channels, spec.dtype, True, size)


def _build_manifest_notes(
    split_name: str,
    plan: ConversionPlan,
    result: ConversionResult,
    existing_split: ExistingSplit | None,
) -> dict[str, Json]:
    notes: dict[str, Json] = {SOURCE_CHECKSUM_NOTE: "0"}
    if existing_split:
        notes = dict(existing_split.shard_set.manifests[0].notes)

    # If the options of the existing images are unknown, and the caller passed none, they remain
    # unknown. Recording the defaults would let a later append duplicate resized images.
    transcoder = plan.record_builder.transcoder
    has_explicit_options = transcoder.size or transcoder.max_side or transcoder.quality
    if not existing_split or existing_split.transcoder or has_explicit_options:
        notes[ENCODING_OPTIONS_NOTE] = asdict(transcoder)

    problems_by_key = {"skipped": result.problems, "dropped_boxes": plan.images.dropped_boxes}
    for note_key, problems in problems_by_key.items():
        if problems:
            notes[note_key] = [problem._asdict() for problem in problems]

    if isinstance(checksum := notes.get(SOURCE_CHECKSUM_NOTE), str):
        new_shards = result.shards_by_split[split_name]
        new_checksum = sum(shard.stats.source_checksum for shard in new_shards)
        notes[SOURCE_CHECKSUM_NOTE] = f"{int(checksum, 16) + new_checksum:x}"
    return notes


def _describe_existing_split(split: ExistingSplit) -> SplitDescription:
    shards = split.shard_set.shards
    is_tfds_readable = is_complete_set(shards) and not any(shard.compression for shard in shards)
    shard_lengths = [shard.count_records() for shard in shards] if is_tfds_readable else None
    return SplitDescription(split.features or {}, shard_lengths)
