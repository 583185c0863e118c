"""The first phase of a conversion: decides how images are encoded, and which shard gets each."""

from dataclasses import dataclass

from recordio.commands.convert.append import inherit_encoding
from recordio.commands.convert.class_alignment import align_classes
from recordio.commands.convert.duplicate_images import check_no_shared_images, drop_existing_images
from recordio.commands.convert.output_directory import OutputDirectory
from recordio.commands.convert.shard_assignment import (
    Fractions,
    ShardAssignment,
    assign_shards,
    assign_splits,
)
from recordio.formatting import format_name_list
from recordio.imagesets.core.image_set import ImageSet
from recordio.imagesets.encoding.record_builder import ImageRecordBuilder
from recordio.imagesets.encoding.transcoder import ImageTranscoder
from recordio.types import ImageLayout


@dataclass(frozen=True, kw_only=True)
class ConversionOptions:
    """The validated arguments of `convert_images`. None means that an argument was not passed."""

    fractions: Fractions | None
    layout: ImageLayout | None
    transcoder: ImageTranscoder
    compression: str | None  # "none", "gzip" or "zlib"
    shard_count: int | None
    shuffle: bool
    seed: int
    append: bool
    overwrite: bool
    has_explicit_classes: bool
    thread_count: int


@dataclass(frozen=True)
class ConversionPlan:
    """The images to convert, their encoding, and their shards."""

    images: ImageSet
    record_builder: ImageRecordBuilder
    compression: str | None
    shards_by_split: ShardAssignment


def plan_conversion(
    images: ImageSet, output: OutputDirectory, options: ConversionOptions
) -> ConversionPlan:
    """Claim the splits in `output`, and check the images against the splits that it contains.

    This updates `images`: labels take the class indices of the existing splits, and an append
    removes the files that the dataset already contains.
    """
    files_by_split = assign_splits(images, options.fractions, options.seed, options.append)
    output.claim_splits(files_by_split, options.append, options.overwrite)
    append_targets = output.converted_splits if options.append else []

    layout, transcoder = options.layout, options.transcoder
    compression = None if options.compression == "none" else options.compression
    if append_targets:
        layout, transcoder, compression = inherit_encoding(
            images, append_targets, layout, transcoder, options.compression
        )
    layout = ImageRecordBuilder.from_image_set(images, layout, transcoder).layout
    align_classes(
        images, files_by_split, output.retained_splits, layout, options.has_explicit_classes
    )
    if append_targets:
        drop_existing_images(images, append_targets, transcoder, options.thread_count)
    if output.retained_splits:  # the labels or the files may have changed
        files_by_split = assign_splits(images, options.fractions, options.seed, options.append)
    if options.append:
        output.claim_splits_for_append(files_by_split)

    unchecked_splits = [split for split in output.retained_splits if split not in append_targets]
    check_no_shared_images(images, unchecked_splits, transcoder, options.thread_count)
    if output.retained_splits:
        split_names = format_name_list(split.name for split in output.retained_splits)
        images.notes.append(f"These existing splits are unchanged: {split_names}.")

    shuffle_seed = options.seed if options.shuffle else None
    return ConversionPlan(
        images,
        ImageRecordBuilder.from_image_set(images, layout, transcoder),
        compression,
        assign_shards(files_by_split, options.shard_count, transcoder, shuffle_seed),
    )
