"""Formats the report of `convert` as lines of text."""

from collections.abc import Iterator

from recordio.cli.text_layout import MAX_ROW_COUNT, format_omitted_count, format_table
from recordio.formatting import escape_unprintable, format_count, format_name_list, format_size
from recordio.reports import ConversionReport, SkippedImage

_MAX_CELL_LENGTH = 60


def format_conversion_report(report: ConversionReport) -> Iterator[str]:
    is_dry_run = "rows" in report
    for name, value in _describe_input(report):
        yield escape_unprintable(f"{name}: {value}")
    yield _format_totals(report)
    for name, split in report["splits"].items():
        records = format_count(split["records"], "record")
        yield f"  {name}: {records} in {format_count(split['shards'], 'shard')}"

    class_table = list(_format_class_table(report))
    yield from class_table
    if preview_rows := report.get("rows"):
        headings = [escape_unprintable(heading) for heading in preview_rows[0]]
        rows = [
            [escape_unprintable(cell)[:_MAX_CELL_LENGTH] for cell in row.values()]
            for row in preview_rows
        ]
        yield from format_table(headings, rows)
    elif report["splits"]:
        if class_table:
            yield ""
        changes = ", ".join(f"{count:,} {reason}" for reason, count in report["changed"].items())
        yield f"Re-encoded images: {changes}." if changes else "No image was re-encoded."

    if report["reused_shards"]:
        yield f"Reused {format_count(report['reused_shards'], 'shard')} from an unfinished run."
    yield from report["notes"]
    yield from _format_problems(
        "Cannot be converted" if is_dry_run else "Skipped", report["skipped"]
    )
    yield from _format_problems("Dropped box", report["dropped_boxes"])


def _describe_input(report: ConversionReport) -> Iterator[tuple[str, str]]:
    """Yield the name and the value of each detected property of the input."""
    detected = report["reading"]
    format_name = detected.get("format", "label files")
    if "files" in detected:
        format_name += f" ({format_name_list(detected['files'], 3)})"
    yield "Input format", format_name

    if "labels" in detected:
        class_count = len(_list_used_classes(report))
        classes = f", {format_count(class_count, 'class')}" if class_count else ""
        yield "Task", detected["labels"] + classes
    else:
        yield "Labels", "none"
    if "separator" in detected:
        yield "Delimiter", repr(detected["separator"])
    if "image_column" in detected:
        yield "Image column", repr(detected["image_column"])
    if label_columns := detected.get("label_columns"):
        name = "Label column" if len(label_columns) == 1 else "Label columns"
        yield name, format_name_list(map(repr, label_columns))
    if separator := detected.get("label_separator"):
        yield "Label separator", "list syntax" if separator == "list" else repr(separator)

    other_columns = [
        key for key in report["columns"] if key != "label" and not key.startswith("image/")
    ]
    optional_properties = {
        "Boxes": detected.get("boxes"),
        "Masks": detected.get("masks"),
        "Captions": detected.get("captions"),
        "Other columns": format_name_list(other_columns) if other_columns else None,
        "Splits from": detected.get("splits"),
    }
    yield from ((name, value) for name, value in optional_properties.items() if value)
    if "labels" in detected:
        yield "Unlabeled images", f"{detected.get('unlabelled', 0):,}"
    if unlisted_count := detected.get("unlisted"):
        yield "Images in no label file (ignored)", f"{unlisted_count:,}"


def _format_totals(report: ConversionReport) -> str:
    images = format_count(report["records"], "image")
    if "rows" in report:
        return f"Dry run: would convert {images}. No image was validated, and nothing was written."
    sizes = f"{format_size(report['bytes_in'])} read, {format_size(report['bytes_out'])} written"
    if "kept_records" in report:
        existing_records = format_count(report["kept_records"], "existing record")
        return f"Appended {images} to {existing_records} ({sizes})."
    return f"Converted {images} ({sizes})."


def _format_class_table(report: ConversionReport) -> Iterator[str]:
    """Yield the number of images of each class in each split, in order of class index."""
    class_indices = {name: index for index, name in enumerate(report["class_names"] or ())}
    splits = report["splits"]
    counted_names = dict.fromkeys(name for split in splits.values() for name in split["classes"])
    rows = []
    for name in sorted(counted_names, key=lambda name: class_indices.get(name, len(class_indices))):
        counts = [f"{split['classes'].get(name, 0):,}" for split in splits.values()]
        rows.append([escape_unprintable(name), *counts])
    if rows:
        yield from format_table(["class", *splits], rows)


def _list_used_classes(report: ConversionReport) -> list[str]:
    """Return the class names that at least one image has, which excludes the background class."""
    counted_names = {name for split in report["splits"].values() for name in split["classes"]}
    return [name for name in report["class_names"] or () if name in counted_names]


def _format_problems(prefix: str, problems: list[SkippedImage]) -> Iterator[str]:
    for problem in problems[:MAX_ROW_COUNT]:
        yield escape_unprintable(f"{prefix}: {problem['file']} {problem['message']}")
    yield from format_omitted_count(len(problems) - MAX_ROW_COUNT)
