"""Formats the reports of most commands as lines of text.

Text from the data is passed through `escape_unprintable` or `repr`, so that it cannot control the
terminal.
"""

import re
from collections.abc import Iterator
from typing import TypedDict

from recordio.cli.text_layout import MAX_ROW_COUNT, format_omitted_count, format_table
from recordio.formatting import escape_unprintable, format_count, format_name_list, format_size
from recordio.reports import (
    Duplicates,
    ExtractionReport,
    ImportReport,
    IndexReport,
    InspectionReport,
    Problem,
    RecordLocation,
    RepairReport,
    ValidationReport,
    WriteReport,
)

_MAX_KEY_ROW_COUNT = 200
_MAX_LISTED_ITEM_COUNT = 3  # duplicates for `validate`, and problems for `inspect`
_DTYPES_BY_ARROW_NAME = {"float": "float32", "double": "float64"}
_REPAIRABLE_KINDS = {"length_crc", "payload_crc", "truncated", "compression"}


class CountReport(TypedDict):
    """What `count --json` prints."""

    records: int
    files: dict[str, int]


class ViewReport(TypedDict):
    """What `view --json` prints."""

    images: int
    file: str


def _format_problem(problem: Problem) -> str:
    from recordio.analysis.problems import convert_problem_to_error

    return escape_unprintable(str(convert_problem_to_error(problem)))


def _format_location(location: RecordLocation) -> str:
    return f"{escape_unprintable(location['file'])}, record {location['record']}"


def _format_duplicates(duplicates: Duplicates, qualifier: str) -> Iterator[str]:
    if duplicates["count"]:
        yield f"Note: {format_count(duplicates['count'], 'duplicate record')} {qualifier}, such as:"
        for example in duplicates["examples"][:_MAX_LISTED_ITEM_COUNT]:
            yield f"  {_format_location(example)} = {_format_location(example['same_as'])}"


def format_validation_report(report: ValidationReport) -> Iterator[str]:
    problem_counts = report["problem_counts"]
    problem_count = sum(problem_counts.values())
    yield from map(_format_problem, report["problems"])
    yield from format_omitted_count(problem_count - len(report["problems"]))
    for ignored_file in report["passed_over"][:MAX_ROW_COUNT]:
        first_sentence = ignored_file["what"].partition(". ")[0]
        yield escape_unprintable(f"Ignored {ignored_file['file']}: {first_sentence}.")
    yield from format_omitted_count(len(report["passed_over"]) - MAX_ROW_COUNT)
    if "duplicates" in report:  # the results of `deep`
        for key, value_count in report["not_finite"].items():
            yield f"Note: {key!r} has {format_count(value_count, 'NaN or infinite value')}."
        yield from _format_duplicates(report["duplicates"], "in total")
        yield from _format_duplicates(report["shared_between_splits"], "across splits")

    files = format_count(report["files"], "file")
    if report["ok"]:
        yield f"OK: {format_count(report['records'], 'record')} in {files}."
        return
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in problem_counts.items())
    records = format_count(report["records"], "intact record")
    yield f"FAILED: {format_count(problem_count, 'problem')} ({kinds}); {records} in {files}."
    if report["records"] and not _REPAIRABLE_KINDS.isdisjoint(problem_counts):
        yield "To recover the intact records, run: recordio repair SRC OUT"


def format_inspection_report(report: InspectionReport) -> Iterator[str]:
    from recordio.analysis.visualization import text_report

    yield text_report.format_summary(report)
    yield from format_table(text_report.SHARD_HEADINGS, text_report.format_shard_rows(report))
    if report["keys"]:
        key_rows = text_report.format_key_rows(report)
        yield from format_table(text_report.KEY_HEADINGS, key_rows, _MAX_KEY_ROW_COUNT)
    if classes := report["classes"]:
        total_count = sum(classes["counts"].values())
        class_rows = [
            (escape_unprintable(name)[:60], f"{count:,}", f"{count / total_count:.1%}")
            for name, count in classes["counts"].items()
        ]
        headings = f"class ({escape_unprintable(classes['key'])})", "count", "percent"
        yield from format_table(headings, class_rows)
    warnings = text_report.format_warnings(report)
    warnings += map(_format_problem, report["problems"][:_MAX_LISTED_ITEM_COUNT])
    if warnings:
        yield ""
        yield from warnings
    if report["features"]:
        yield ""
        yield report["features"]


def format_count_report(report: CountReport) -> Iterator[str]:
    yield str(report["records"])


def format_view_report(report: ViewReport) -> Iterator[str]:
    images = format_count(report["images"], "image")
    yield f"Wrote a grid of {images} to {escape_unprintable(report['file'])}."


def format_extraction_report(report: ExtractionReport) -> Iterator[str]:
    images = format_count(report["images"], "image")
    yield f"Extracted {images} from {format_count(report['records'], 'record')}."
    if report["records_without_image"]:
        yield f"{format_count(report['records_without_image'], 'record')} had no image."


def format_index_report(report: IndexReport) -> Iterator[str]:
    records = format_count(report["records"], "record")
    yield f"Indexed {records} in {format_count(report['shards'], 'shard')}."
    if report["files"]:
        yield f"Wrote {format_name_list(report['files'], 4)}."
    if report["cached"]:
        shards = format_count(report["cached"], "shard")
        yield f"Stored the index of {shards} in the cache directory."


def format_write_report(report: WriteReport) -> Iterator[str]:
    records = format_count(report["records"], "record")
    yield f"Wrote {records} to {format_name_list(report['files'], 2)}."
    if "duplicates" in report:
        yield f"Dropped {format_count(report['duplicates'], 'duplicate')}."


def format_import_report(report: ImportReport) -> Iterator[str]:
    yield from format_write_report(report)
    rows = [
        (escape_unprintable(name), escape_unprintable(_format_arrow_type(arrow_type)))
        for name, arrow_type in report["columns"].items()
    ]
    yield from format_table(("column", "type"), rows)
    yield from report["notes"]


def _format_arrow_type(arrow_type: str) -> str:
    """Spell Arrow's float types as NumPy does. A word before a colon is a field name."""
    return re.sub(
        r"\b(float|double)\b(?!:)", lambda match: _DTYPES_BY_ARROW_NAME[match[0]], arrow_type
    )


def format_repair_report(report: RepairReport) -> Iterator[str]:
    yield from map(_format_problem, report["lost"][:MAX_ROW_COUNT])
    yield from format_omitted_count(report["losses"] - MAX_ROW_COUNT)
    if report["missing"]:
        missing_paths = format_name_list(report["missing"])
        yield f"Renumbered the shards, because these are missing: {missing_paths}."
    yield from format_write_report(report)
    if report["losses"]:
        corrupt_ranges = format_count(report["losses"], "corrupt range")
        yield f"Skipped {corrupt_ranges} ({format_size(report['lost_bytes'])})."
        if any(skipped["kind"] == "truncated" for skipped in report["lost"]):
            yield "The input is truncated, so an unknown number of later records is also missing."
    elif not report["missing"]:
        yield "No corruption was found."
