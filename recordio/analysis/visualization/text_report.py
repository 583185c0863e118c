"""The sentences and table rows of an `inspect` report, for the terminal and the HTML page."""

from collections.abc import Callable, Sequence

from recordio.formatting import escape_unprintable, format_count, format_size
from recordio.kernels.records.protobuf_wire import KIND_NAMES, NO_KIND
from recordio.reports import InspectionReport, KeyReport

TableRow = tuple[str, ...]

KEY_HEADINGS = ("key", "dtype", "present in", "length", "values")
SHARD_HEADINGS = ("shard", "compression", "records", "size", "record size")


def _format_number(number: float) -> str:
    return f"{number:.6g}" if isinstance(number, float) else str(number)


def _format_range(
    bounds: Sequence[float], format_bound: Callable[[float], str] = _format_number
) -> str:
    """Return "MIN to MAX", or one value if both have the same text."""
    return " to ".join(dict.fromkeys(map(format_bound, bounds)))


def _format_dtype(kind_name: str) -> str:
    return "null" if kind_name == KIND_NAMES[NO_KIND] else kind_name


def format_summary(report: InspectionReport) -> str:
    records = format_count(report["records"], "record")
    shards = format_count(len(report["shards"]), "shard")
    summary = f"{records} in {shards}, {format_size(report['bytes'])}."
    payload_counts = report["payloads"]
    if len(payload_counts) == 1:
        summary += f" Record type: {next(iter(payload_counts))}."
    elif payload_counts:
        counts = ", ".join(f"{count:,} {name}" for name, count in payload_counts.items())
        summary += f" Record types: {counts}."
    return summary


def format_shard_rows(report: InspectionReport) -> list[TableRow]:
    """Return a row of cells under `SHARD_HEADINGS` for each shard."""
    return [
        (
            escape_unprintable(shard["file"]),
            shard["compression"] or "none",
            f"{shard['records']:,}",
            format_size(shard["bytes"]),
            _format_range(shard["record_bytes"], format_size),
        )
        for shard in report["shards"]
    ]


def format_key_rows(report: InspectionReport) -> list[TableRow]:
    """Return a row of cells under `KEY_HEADINGS` for each key."""
    return [
        (
            escape_unprintable(key),
            _format_dtype(key_report["kind"]),
            _format_presence(key_report, report["records"]),
            _format_range(key_report["lengths"]) + (" steps" if key_report["feature_list"] else ""),
            _format_values(key_report),
        )
        for key, key_report in report["keys"].items()
    ]


def _format_presence(key_report: KeyReport, total_record_count: int) -> str:
    """Return how many records have the key with its usual dtype, and how many with others."""
    record_count = key_report["records"]
    text = "all" if record_count == total_record_count else f"{record_count:,}"
    for kind_name, count in key_report["other_kinds"].items():
        text += f" (+{count:,} {_format_dtype(kind_name)})"
    return text


def _format_values(key_report: KeyReport) -> str:
    if "sizes" in key_report:
        parts = [*key_report["looks_like"], _format_range(key_report["sizes"], format_size)]
        if key_report["examples"]:
            parts.append(repr(key_report["examples"][0][:30]))
    else:
        parts = [_format_range(key_report["range"])]
        if key_report["not_finite"]:
            parts.append(f"{key_report['not_finite']:,} NaN or infinite")
    return ", ".join(filter(None, parts))


def format_warnings(report: InspectionReport) -> list[str]:
    warnings = []
    if report["classes"] and report["classes"]["sorted_by_label"]:
        warnings.append(
            "The records are sorted by label. Shuffle them globally: use shuffle() without a "
            "buffer, or `recordio reshard --shuffle`."
        )
    if not report["keys_complete"]:
        warnings.append(f"Only the first {len(report['keys']):,} keys were analyzed.")
    if problem_count := sum(report["problem_counts"].values()):
        kinds = ", ".join(report["problem_counts"])
        warnings.append(
            f"Found {format_count(problem_count, 'problem')} ({kinds}). Run "
            "`recordio validate --deep` for details."
        )
    return warnings
