"""The `convert_images` function: plan, convert, commit."""

import contextlib
from typing import Unpack

from recordio.arguments import check_output_path, public_api, reject_option, validate_integer
from recordio.commands.convert.commit import commit_conversion
from recordio.commands.convert.output_directory import OutputDirectory
from recordio.commands.convert.plan import ConversionOptions, plan_conversion
from recordio.commands.convert.report import (
    add_label_coverage,
    build_conversion_report,
    build_dry_run_report,
)
from recordio.commands.convert.shard_assignment import Fractions
from recordio.commands.convert.shard_converter import convert_shards
from recordio.concurrency.thread_pool import resolve_thread_count
from recordio.errors import DataError, UsageError
from recordio.formatting import escape_unprintable, format_count, format_option
from recordio.imagesets.core.image_set import ImageProblem, ImageSet
from recordio.imagesets.core.options import LabelOptions
from recordio.imagesets.encoding.pixel_format import read_pixel_formats
from recordio.imagesets.encoding.record_builder import ImageRecordBuilder
from recordio.imagesets.encoding.transcoder import ImageTranscoder
from recordio.imagesets.loader import load_image_set
from recordio.reports import ConversionReport
from recordio.shards.writing.destination import normalize_compression
from recordio.storage.paths import redact_url
from recordio.types import Compression, ImageLayout, PathLike, StorageOptions


class InvalidImagesError(DataError):
    """Some images cannot be converted. `problems` has the file name and the reason for each."""

    problems: list[ImageProblem]


@public_api
def convert_images(
    source: PathLike,
    out: PathLike | None = None,
    *,
    fractions: Fractions | None = None,
    layout: ImageLayout | None = None,
    raw: bool = False,
    size: int | tuple[int, int] | None = None,
    max_side: int | None = None,
    quality: int | None = None,
    compression: Compression | None = None,
    shards: int | None = None,
    shuffle: bool = True,
    seed: int | None = None,
    skip_bad: bool = False,
    append: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    threads: int | None = None,
    ray: bool | str = False,
    storage_options: StorageOptions = None,
    **reading: Unpack[LabelOptions],
) -> ConversionReport:
    """Validate every image under `source`, and write `out/SPLIT.tfrecord-00000-of-0000m`.

    The arguments are the options of `recordio convert`, and the result is what `--json` prints.
    `reading` takes `labels` and the other options that control how labels are read. `labels` may
    also be a data frame, a list of dicts, or a dict that maps each split to its labels.

    Other splits in `out` are left unchanged, and the new images use their class indices. A run that
    fails or is interrupted leaves its finished shards in a hidden directory, for the next to reuse.
    """
    _check_output_options(out, append, overwrite, dry_run)
    if not shuffle and fractions is None:
        reject_option("seed", seed, f"without shuffling or {format_option('fractions')}")
    compression_name = (normalize_compression(compression) or "none") if compression else None
    seed = 0 if seed is None else validate_integer("seed", seed)
    shard_count = None if shards is None else validate_integer("shards", shards, 1)

    images = _load_images(source, reading, storage_options, fractions, layout)
    raw_channel_count = _detect_channel_count(images) if raw else 0
    transcoder = ImageTranscoder(raw_channel_count, size, max_side, quality)
    ImageRecordBuilder.from_image_set(images, layout, transcoder)  # validates `layout`
    if not images.files:
        raise _build_invalid_images_error(images, images.problems)
    options = ConversionOptions(
        fractions=fractions,
        layout=layout,
        transcoder=transcoder,
        compression=compression_name,
        shard_count=shard_count,
        shuffle=shuffle,
        seed=seed,
        append=append,
        overwrite=overwrite,
        has_explicit_classes=reading.get("classes") is not None,
        thread_count=resolve_thread_count(threads),
    )

    with contextlib.closing(OutputDirectory(out, storage_options, dry_run)) as output:
        plan = plan_conversion(images, output, options)
        if dry_run:
            return build_dry_run_report(plan)
        result = convert_shards(plan, output.transaction.staging, threads, ray)
        # `skip_bad` must not produce an empty dataset, but an append may add nothing.
        is_dataset_empty = not result.record_count and not (append and output.converted_splits)
        if result.problems and (not skip_bad or is_dataset_empty):
            raise _build_invalid_images_error(images, result.problems)
        if result.record_count:
            commit_conversion(plan, result, output)
        else:
            output.transaction.discard()

    report = build_conversion_report(plan, result)
    if append:
        report["kept_records"] = sum(split.count_records() for split in output.converted_splits)
    return report


def _check_output_options(
    out: PathLike | None, append: bool, overwrite: bool, dry_run: bool
) -> None:
    check_output_path(out)
    if out is None:
        reject_option("append", append, "without an output directory")
        reject_option("overwrite", overwrite, "without an output directory")
        if not dry_run:
            raise UsageError(
                f"The output directory is missing. Pass one, or {format_option('dry_run', True)}."
            )
    if append and overwrite:
        raise UsageError(
            f"Pass {format_option('append', True)} or {format_option('overwrite', True)}, not both."
        )


def _load_images(
    source: PathLike,
    label_options: LabelOptions,
    storage_options: StorageOptions,
    fractions: Fractions | None,
    layout: ImageLayout | None,
) -> ImageSet:
    """List the images with their labels. The large directory index is freed on return."""
    images, directory_index = load_image_set(
        source,
        label_options,
        storage_options,
        infer_splits=fractions is None,
        require_boxes=None if layout is None else layout == "detection",
    )
    add_label_coverage(images, directory_index)
    return images


def _detect_channel_count(images: ImageSet) -> int:
    """Return the channel count for raw pixels: 1 if all images are grayscale, and otherwise 3."""
    max_channel_count = max(pixel_format.channels for pixel_format in read_pixel_formats(images))
    return 1 if max_channel_count == 1 else 3


def _build_invalid_images_error(
    images: ImageSet, problems: list[ImageProblem]
) -> InvalidImagesError:
    lines = [
        f"{format_count(len(problems), 'file')} cannot be converted:",
        *(escape_unprintable(f"  {file_name} {message}") for file_name, message in problems),
        f"Fix or remove them and run again, or pass {format_option('skip_bad', True)}.",
    ]
    error = InvalidImagesError("\n".join(lines), redact_url(images.directory), kind="image")
    error.problems = problems
    return error
