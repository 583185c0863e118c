"""Builds the report of `convert`: the detected input format, and what was or would be written."""

from collections import Counter

from recordio.commands.convert.plan import ConversionPlan
from recordio.commands.convert.shard_converter import ConversionResult, get_reported_classes
from recordio.features.images.boxes import BOX_SIDES
from recordio.formatting import format_name_list
from recordio.imagesets.core.class_numbering import sort_class_names
from recordio.imagesets.core.image_set import (
    SEGMENTATION_MASK_KEY,
    UNLABELED,
    ImageFile,
    ImageProblem,
    ImageSet,
)
from recordio.imagesets.files.directory_index import DirectoryIndex
from recordio.reports import ConversionReport, SkippedImage, SplitReport

_PREVIEW_ROW_COUNT = 3  # for each split, in a dry run


def add_label_coverage(images: ImageSet, directory_index: DirectoryIndex) -> None:
    """Count the unlabeled images, and those in no label file, in `images.detected_format`."""
    images.detected_format["unlabelled"] = _count_unlabeled_images(images)
    if "files" in images.detected_format:
        listed_names = {problem.file for problem in images.problems}
        for file in images.files:
            listed_names.add(file.name)
            if SEGMENTATION_MASK_KEY in file.fields:
                listed_names.add(file.fields[SEGMENTATION_MASK_KEY].name)
        images.detected_format["unlisted"] = sum(
            name not in listed_names for name in directory_index.iter_image_names()
        )


def _count_unlabeled_images(images: ImageSet) -> int:
    label_key = images.label_key
    if label_key is None:
        return 0
    # In a regression target, -1 is an ordinary value, and only NaN means that it is missing.
    label_dtype = getattr(images.columns.get("label"), "dtype", None)
    has_classes = bool(images.class_names) or label_dtype == "int64"

    def is_unlabeled(file: ImageFile) -> bool:
        label = file.fields[label_key]
        values = label if isinstance(label, list) else [label]
        # Only NaN differs from itself.
        return all(value != value or (has_classes and value == UNLABELED) for value in values)

    return sum(map(is_unlabeled, images.files))


def build_conversion_report(plan: ConversionPlan, result: ConversionResult) -> ConversionReport:
    report = _build_empty_report(plan, result.problems)
    if not result.record_count:  # no shard was published
        return report
    for split_name, shards in result.shards_by_split.items():
        class_counts: Counter[str] = Counter()
        for shard in shards:
            class_counts.update(shard.stats.class_counts)
        record_count = sum(shard.record_count for shard in shards)
        report["splits"][split_name] = _build_split_report(record_count, len(shards), class_counts)
    change_counts: Counter[str] = Counter()
    for shard in result.shards:
        report["bytes_in"] += shard.stats.input_bytes
        report["bytes_out"] += shard.staged_shard.manifest_entry.size or 0
        report["reused_shards"] += shard.is_reused
        change_counts.update(shard.stats.change_counts)
    report["records"] = result.record_count
    report["changed"] = dict(change_counts.most_common())
    return report


def build_dry_run_report(plan: ConversionPlan) -> ConversionReport:
    """Report what `plan` would write, with the first rows of each split. No image is decoded."""
    images = plan.images
    report = _build_empty_report(plan, sorted(images.problems))
    report["rows"] = []
    for split_name, shards in plan.shards_by_split.items():
        files = [file for shard_files in shards for file in shard_files]
        class_counts = Counter(
            name for file in files for name in get_reported_classes(images, file)
        )
        report["splits"][split_name] = _build_split_report(len(files), len(shards), class_counts)
        report["records"] += len(files)
        report["bytes_in"] += sum(file.size for file in files)
        for file in files[:_PREVIEW_ROW_COUNT]:
            report["rows"].append(_format_preview_row(images, split_name, file))
    return report


def _build_empty_report(plan: ConversionPlan, problems: list[ImageProblem]) -> ConversionReport:
    images = plan.images
    return {
        "records": 0,
        "splits": {},
        "class_names": plan.record_builder.class_names,
        "bytes_in": 0,
        "bytes_out": 0,
        "changed": {},
        "skipped": _describe_problems(problems),
        "dropped_boxes": _describe_problems(images.dropped_boxes),
        "reused_shards": 0,
        "reading": images.detected_format,
        "columns": {key: repr(spec) for key, spec in images.columns.items()},
        "notes": images.notes,
    }


def _describe_problems(problems: list[ImageProblem]) -> list[SkippedImage]:
    return [{"file": file_name, "message": message} for file_name, message in problems]


def _build_split_report(
    record_count: int, shard_count: int, class_counts: Counter[str]
) -> SplitReport:
    return {
        "records": record_count,
        "shards": shard_count,
        "classes": {name: class_counts[name] for name in sort_class_names(class_counts)},
    }


def _format_preview_row(images: ImageSet, split_name: str, file: ImageFile) -> dict[str, str]:
    row = {"split": split_name, "image": file.name}
    class_names = images.get_class_names(file)
    if images.has_boxes:
        coordinate_lists = [file.fields[f"image/object/bbox/{side}"] for side in BOX_SIDES]
        box_texts = []
        for class_name, *box in zip(class_names, *coordinate_lists, strict=True):
            coordinates = ", ".join(f"{coordinate:.2f}" for coordinate in box)
            box_texts.append(f"{class_name} ({coordinates})")
        row["boxes"] = format_name_list(box_texts, 2)
    for key in images.columns:
        if not key.startswith("image/"):
            row[key] = f"{file.fields[key]}"
    if "label" in row and images.class_names:
        row["label"] += f" ({format_name_list(class_names)})"
    if SEGMENTATION_MASK_KEY in file.fields:
        row["mask"] = file.fields[SEGMENTATION_MASK_KEY].name
    return row
