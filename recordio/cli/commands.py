"""Defines the commands. Each calls its function in `recordio`, and prints the report.

A command's docstring is its help text: a summary, a blank line and an example. Modules that import
NumPy are imported inside functions, so that `--help` and shell completion start quickly.
"""

import json
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import click

import recordio
from recordio.cli import options
from recordio.cli.conversion_output import format_conversion_report
from recordio.cli.label_options import label_options, table_options
from recordio.cli.output import (
    CountReport,
    ViewReport,
    format_count_report,
    format_extraction_report,
    format_import_report,
    format_index_report,
    format_inspection_report,
    format_repair_report,
    format_validation_report,
    format_view_report,
    format_write_report,
)
from recordio.cli.output_path import (
    add_sources_and_output,
    output_option,
    paths_argument,
    split_paths,
)

Report = TypeVar("Report")

EXIT_INVALID_DATA = 1
_DEFAULT_PRINTED_PROBLEM_COUNT = 20


def _print_report(
    report: Report, format_lines: Callable[[Report], Iterable[str]], as_json: bool
) -> None:
    click.echo(json.dumps(report, allow_nan=False) if as_json else "\n".join(format_lines(report)))


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(recordio.__version__, message="recordio %(version)s")
def cli() -> None:
    """Create, inspect, validate and repair TFRecord files.

    SRC is a file, a directory, a glob or a URL; name@4 means the four shards name-00000-of-00004
    to name-00003-of-00004. OUT is the last argument, or -o OUT. Use -o to overwrite a path in a
    source's directory, which could otherwise be another match of a shell glob. Exit status: 0 for
    success, 1 for corrupt or invalid data, 2 for a usage or I/O error.
    """


@cli.command("convert")
@click.argument("source", metavar="SRC", type=options.PATH)
@click.argument("out", metavar="[OUT]", required=False, type=options.PATH)
@output_option
@label_options
@table_options
@options.fractions_option
@click.option(
    "--layout",
    type=click.Choice(["default", "imagenet", "detection", "segmentation"]),
    help="Schema of the records. Default: chosen from the annotations.",
)
@click.option("--raw", is_flag=True, help="Store raw pixels instead of encoded images.")
@options.size_option
@click.option(
    "--max-side",
    type=options.POSITIVE_INTEGER,
    metavar="N",
    help="Downscale images whose longer side exceeds N pixels, keeping the aspect ratio.",
)
@click.option(
    "--quality",
    type=click.IntRange(1, 100),
    metavar="N",
    help="Re-encode every image as a JPEG of this quality.",
)
@options.compression_option
@options.shards_option
@click.option(
    "--shuffle/--no-shuffle", default=True, help="Shuffle records across shards. Default: yes."
)
@options.seed_option
@click.option(
    "--skip-bad",
    is_flag=True,
    help="Skip corrupt or invalid images, and list them in the manifest.",
)
@click.option("--append", is_flag=True, help="Add the images that OUT does not contain yet.")
@click.option(
    "--dry-run", is_flag=True, help="Print the detected format and the first rows. Write nothing."
)
@options.overwrite_option
@options.threads_option
@options.ray_option
@options.json_option
def run_convert(out: str | None, output: str | None, as_json: bool, **arguments: Any) -> None:
    """Convert a directory of images to shards.

    recordio convert photos shards --fractions 0.9,0.1
    """
    if out is not None and output is not None:
        raise click.UsageError(f"Pass OUT ({out!r}) or --output ({output!r}), not both.")
    report = recordio.convert_images(out=out if output is None else output, **arguments)
    _print_report(report, format_conversion_report, as_json)


@cli.command("validate")
@options.source_argument
@click.option(
    "--deep",
    is_flag=True,
    help="Also parse every record, check dtypes, images, labels and boxes, and count duplicates.",
)
@click.option(
    "--max-problems",
    type=options.NON_NEGATIVE_INTEGER,
    metavar="N",
    help="Maximum number of problems to list, or 0 for all. Default: 20, or 10,000 with --json.",
)
@options.split_option
@options.allow_partial_option
@options.threads_option
@options.ray_option
@options.json_option
def run_validate(as_json: bool, max_problems: int | None, **arguments: Any) -> int:
    """Verify every record, and report all corruption.

    recordio validate shards --deep
    """
    if max_problems is not None:
        arguments["max_problems"] = max_problems or None
    elif not as_json:
        arguments["max_problems"] = _DEFAULT_PRINTED_PROBLEM_COUNT
    report = recordio.validate(**arguments)
    _print_report(report, format_validation_report, as_json)
    return 0 if report["ok"] else EXIT_INVALID_DATA


@cli.command("count")
@options.source_argument
@options.split_option
@options.allow_partial_option
@options.threads_option
@options.json_option
def run_count(as_json: bool, **arguments: Any) -> None:
    """Print the number of records.

    recordio count "shards/train*"
    """
    from recordio.commands.count import count_records_by_file

    record_counts = count_records_by_file(**arguments)
    report = CountReport(records=sum(record_counts.values()), files=record_counts)
    _print_report(report, format_count_report, as_json)


@cli.command("head")
@options.source_argument
@click.option(
    "-n",
    "--count",
    type=options.NON_NEGATIVE_INTEGER,
    default=5,
    metavar="N",
    help="Number of records. Default: 5.",
)
@options.split_option
@options.json_option
def run_head(as_json: bool, **arguments: Any) -> None:
    """Print the first records. With --json, the output is lossless JSON Lines.

    recordio head shards -n 2
    """
    from recordio.cli.record_output import format_record

    for record in recordio.head(**arguments):
        _print_report(record, format_record, as_json)


@cli.command("inspect")
@options.source_argument
@click.option(
    "-o",
    "--output",
    "--html",
    "html",
    metavar="FILE",
    type=options.PATH,
    help="Also write an HTML report with histograms and thumbnails.",
)
@options.split_option
@options.allow_partial_option
@options.overwrite_option
@options.threads_option
@options.json_option
def run_inspect(as_json: bool, **arguments: Any) -> int:
    """Print the schema and statistics. The output includes a features= argument for Dataset.

    recordio inspect shards --html report.html
    """
    report = recordio.inspect(**arguments)
    _print_report(report, format_inspection_report, as_json)
    return EXIT_INVALID_DATA if report["problems"] and not report["records"] else 0


@cli.command("view")
@paths_argument
@output_option
@click.option(
    "-n",
    "--count",
    type=click.IntRange(1, 1024),
    default=24,
    metavar="N",
    help="Number of images. Default: 24.",
)
@options.key_option
@options.split_option
@options.overwrite_option
@options.json_option
def run_view(paths: tuple[str, ...], output: str | None, as_json: bool, **arguments: Any) -> None:
    """Draw a grid of images with their labels, boxes and masks. OUT is view.png by default.

    recordio view shards sheet.png
    """
    from recordio.commands.view import DEFAULT_OUTPUT_PATH, is_likely_output_path
    from recordio.storage.paths import redact_url

    has_positional_output = len(paths) > 1 and is_likely_output_path(paths[-1])
    if output is None and not has_positional_output:
        output = DEFAULT_OUTPUT_PATH
    sources, output_path = split_paths(paths, output)
    sheet = recordio.view(sources, output_path, **arguments)
    report = ViewReport(images=sheet.image_count, file=redact_url(output_path))
    _print_report(report, format_view_report, as_json)


@cli.command("extract")
@add_sources_and_output
@options.key_option
@options.split_option
@options.allow_partial_option
@options.overwrite_option
@options.threads_option
@options.json_option
def run_extract(as_json: bool, **arguments: Any) -> None:
    """Write the images to files, in one directory per class.

    recordio extract shards extracted
    """
    _print_report(recordio.extract(**arguments), format_extraction_report, as_json)


@cli.command("index")
@options.source_argument
@click.option(
    "--dali",
    is_flag=True,
    help="Write SHARD.idx, the index format of NVIDIA DALI and the tfrecord package.",
)
@options.split_option
@options.allow_partial_option
@click.option(
    "--overwrite",
    is_flag=True,
    help="Replace a manifest or .idx file that does not match the shards.",
)
@options.threads_option
@options.ray_option
@options.json_option
def run_index(as_json: bool, **arguments: Any) -> None:
    """Build indexes for random access, beside the shards.

    recordio index "data/train*"
    """
    _print_report(recordio.index(**arguments), format_index_report, as_json)


@cli.command("reshard")
@add_sources_and_output
@options.shards_option
@options.max_bytes_option
@click.option(
    "--max-records",
    type=options.POSITIVE_INTEGER,
    metavar="N",
    help="Maximum number of records in a shard.",
)
@options.compression_option
@click.option(
    "--shuffle/--no-shuffle", default=False, help="Shuffle records across shards. Default: no."
)
@click.option(
    "--dedupe", is_flag=True, help="Drop records that are byte-identical to an earlier record."
)
@click.option(
    "--dedupe-images",
    is_flag=True,
    help="Also drop records whose image repeats an earlier one, even if other features differ.",
)
@options.seed_option
@options.split_option
@options.allow_partial_option
@options.overwrite_option
@options.threads_option
@options.ray_option
@options.json_option
def run_reshard(as_json: bool, **arguments: Any) -> None:
    """Merge, split, recompress or shuffle shards. The output is OUT-00000-of-0000m.

    recordio reshard "data/train*" shuffled/train.tfrecord --shards 64 --shuffle
    """
    _print_report(recordio.reshard(**arguments), format_write_report, as_json)


@cli.command("repair")
@add_sources_and_output
@options.split_option
@options.overwrite_option
@options.threads_option
@options.json_option
def run_repair(as_json: bool, **arguments: Any) -> int:
    """Copy every intact record to OUT, and report corrupt ranges.

    recordio repair shards repaired
    """
    report = recordio.repair(**arguments)
    _print_report(report, format_repair_report, as_json)
    return 0 if report["records"] else EXIT_INVALID_DATA


@cli.command("export")
@add_sources_and_output
@options.split_option
@options.allow_partial_option
@options.overwrite_option
@options.threads_option
@options.json_option
def run_export(as_json: bool, **arguments: Any) -> None:
    """Write the records as a Parquet file.

    recordio export shards table.parquet
    """
    _print_report(recordio.export(**arguments), format_write_report, as_json)


@cli.command("import")
@add_sources_and_output
@click.option(
    "--float32",
    is_flag=True,
    help="Cast float64 columns to float32, and store them as float lists instead of tensors.",
)
@table_options
@options.shards_option
@options.max_bytes_option
@options.compression_option
@options.overwrite_option
@options.json_option
def run_import(as_json: bool, **arguments: Any) -> None:
    """Convert Parquet, CSV, .xlsx or JSON Lines to shards. The output is OUT-00000-of-0000m.

    recordio import table.csv shards/table.tfrecord
    """
    _print_report(recordio.import_table(**arguments), format_import_report, as_json)
