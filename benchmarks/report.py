"""Formats the results as the tables of docs/performance.md and the chart docs/speed.png."""

import importlib.metadata
import itertools
import platform
import re
from pathlib import Path
from typing import NamedTuple

import recordio_benchmarks
import workloads
from comparisons import GZIP_WRITE_LABEL, Comparison

from recordio.concurrency.thread_pool import resolve_thread_count

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
# The comparisons of the first table and the chart, by name, with labels that need no other context.
HEADLINE_LABELS = {
    "Batches: raw, in order: tf.data": "Small arrays (3 kB), in order",
    "Batches: raw, shuffled: tf.data": "Small arrays (3 kB), shuffled",
    "Batches: table, shuffled: tf.data": "Rows of 40 numbers, shuffled",
    "Batches: tokens, shuffled: tf.data": "Sequences of 2,048 tokens, shuffled",
    **{
        f"Images: photos, random crop: {baseline_name}": "JPEG photos, random crop to 224×224"
        for baseline_name in ("tf.data, antialiased", "tf.data, not antialiased", "DALI on CPU")
    },
    "Images: 64×64 JPEG: DALI on CPU": "64×64 JPEGs",
    "Images: 32×32 PNG: DALI on CPU": "32×32 PNGs",
    "Maps that hold the GIL: Python map (0.2 ms per record), in processes: PyTorch DataLoader": (
        "A map in pure Python, in processes"
    ),
    "Single records: random access with `ds[i]`, raw: ArrayRecord and protobuf": (
        "Random access to single records"
    ),
    "Commands: `convert`, photos: TensorFlow script": "Converting a directory of photos",
}
_COLUMN_NAMES = "| Benchmark | recordio | Baseline | Baseline rate | Ratio |"
_COLUMN_ALIGNMENT = "|---|--:|---|--:|--:|"
# The benchmarks whose peak memory is shown.
_PEAK_MEMORY_FUNCTIONS = (
    recordio_benchmarks.measure_batches,
    recordio_benchmarks.measure_unindexed_epoch,
    recordio_benchmarks.measure_command,
    recordio_benchmarks.measure_convert,
)


class Result(NamedTuple):
    """A comparison with its two measurements, whose keys measurement.py describes."""

    comparison: Comparison
    recordio: dict
    baseline: dict

    @property
    def ratio(self):
        return self.recordio["rate"] / self.baseline["rate"]


def _format_rate(rate):
    if rate >= 1e6:
        return f"{rate / 1e6:.2f}M"
    return f"{rate / 1e3:.0f}k" if rate >= 1e4 else f"{rate:,.0f}"


def format_result_row(result, label=None):
    """Return a Markdown table row. `label` replaces the comparison's label."""
    label = label or result.comparison.label
    if result.comparison.label == GZIP_WRITE_LABEL:
        label += f" (file size {result.recordio['size'] / result.baseline['size'] - 1:+.0%})"
    cells = [
        label,
        _format_rate(result.recordio["rate"]),
        result.comparison.baseline_name,
        _format_rate(result.baseline["rate"]),
        f"{result.ratio:.2f}×",
    ]
    return f"| {' | '.join(cells)} |"


def format_metric_row(label, value):
    return f"| {label} | {value} |"


def _describe_environment():
    cpu_match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu_name = cpu_match[1] if cpu_match else platform.machine()
    packages = "numba tensorflow tfrecord torch nvidia-dali-cuda120 array-record grain ray".split()
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    photo_sizes = [path.stat().st_size for path in workloads.ensure_photos()]
    return (
        f"Measured on {resolve_thread_count()} cores of an {cpu_name}, "
        f"with Python {platform.python_version()}, {versions}. "
        f"The photos average {sum(photo_sizes) / len(photo_sizes) / 1000:.0f} kB."
    )


def _is_slower_than_other_library(result):
    """Return whether recordio is slower than a baseline that isn't a part or a mode of recordio."""
    baseline_module = result.comparison.baseline_call.function.__module__
    return round(result.ratio, 2) < 1 and baseline_module != recordio_benchmarks.__name__


def _format_group_tables(results, metrics):
    """Return the lines of one table for each group of `results`, and one for `metrics`."""
    lines = []
    for group, group_results in itertools.groupby(results, lambda result: result.comparison.group):
        lines += [f"### {group}", ""]
        lines += [f"{_COLUMN_NAMES} Peak memory (MB) |", f"{_COLUMN_ALIGNMENT}--:|"]
        for result in group_results:
            shows_peak = result.comparison.recordio_call.function in _PEAK_MEMORY_FUNCTIONS
            peak_memory = f"{result.recordio['peak']:.0f}" if shows_peak else ""
            lines.append(f"{format_result_row(result)} {peak_memory} |")
        lines.append("")
    lines += ["### Startup, scaling, the GIL and object storage", ""]
    lines += ["| Metric | Result |", "|---|---|"]
    return lines + [format_metric_row(label, value) for label, value in metrics]


def write_docs(results, metrics):
    """Update the page and the chart.

    Each result appears once: as a headline, among the slower results, or else in its group.
    """
    results_by_name = {result.comparison.name: result for result in results}
    headlines = [(results_by_name.pop(name), label) for name, label in HEADLINE_LABELS.items()]
    slower_results, other_results = [], []
    for result in results_by_name.values():
        is_slower = _is_slower_than_other_library(result)
        (slower_results if is_slower else other_results).append(result)

    header = [_COLUMN_NAMES, _COLUMN_ALIGNMENT]
    headline_rows = [format_result_row(result, label) for result, label in headlines]
    # In the page, each block is between `<!-- KEY -->` and the next `<!-- end -->`.
    blocks = {
        "headlines": [*header, *headline_rows, "", _describe_environment()],
        "slower results": [*header, *map(format_result_row, slower_results)],
        "other results": _format_group_tables(other_results, metrics),
    }
    page_path = DOCS_DIRECTORY / "performance.md"
    text = page_path.read_text("utf-8")
    for key, lines in blocks.items():
        start_marker = f"<!-- {key} -->\n"
        start = text.index(start_marker) + len(start_marker)
        stop = text.index("\n<!-- end -->", start)
        text = text[:start] + "\n".join(lines) + text[stop:]
    page_path.write_text(text, "utf-8")
    draw_chart(headlines)


def draw_chart(headlines):
    """Write docs/speed.png, with one bar for each pair of a Result and a label in `headlines`."""
    import matplotlib

    matplotlib.use("Agg")
    from matplotlib import pyplot

    ratios = [result.ratio for result, _ in headlines]
    colors = ["#2f6fc4" if ratio >= 1 else "#c9662a" for ratio in ratios]
    axis_labels = [f"{label}\nvs. {result.comparison.baseline_name}" for result, label in headlines]
    bar_labels = [
        f"{result.ratio:.2f}×   ({_format_rate(result.recordio['rate'])} records/s)"
        for result, _ in headlines
    ]
    positions = range(len(headlines))

    figure, axes = pyplot.subplots(figsize=(9, 0.46 * len(headlines) + 1.3), layout="constrained")
    bars = axes.barh(positions, ratios, color=colors, height=0.66)
    axes.bar_label(bars, bar_labels, padding=5, fontsize=9)
    axes.set_yticks(positions, axis_labels, fontsize=9)
    axes.axvline(1, color="#333", linestyle="--", linewidth=1)
    axes.xaxis.set_major_formatter("{x:.0f}×")
    axes.set(xlim=(0, max(ratios) * 1.45), ylim=(len(headlines) - 0.4, -0.6))
    axes.set_xlabel("recordio's throughput divided by the baseline's (dashed line: equal)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    title = f"Speedup of recordio over other tools, on {resolve_thread_count()} CPU cores"
    figure.suptitle(title, fontweight="bold")
    figure.savefig(DOCS_DIRECTORY / "speed.png", dpi=110)
