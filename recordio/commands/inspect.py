"""Describes the shards, keys and classes of a dataset."""

import os

from recordio.analysis.inspection import build_inspection_report
from recordio.arguments import check_output_path, public_api, reject_option
from recordio.errors import DataError
from recordio.formatting import format_option
from recordio.reports import InspectionReport
from recordio.shards.discovery.declared_features import load_class_names
from recordio.shards.discovery.shard_search import ShardSet, discover_shards
from recordio.shards.writing.destination import (
    open_file_destination,
    validate_extension,
    write_output_file,
)
from recordio.storage.paths import redact_url
from recordio.types import PathLike, Paths, StorageOptions

_THUMBNAIL_COUNT = 24


@public_api
def inspect(
    source: Paths,
    *,
    split: str | None = None,
    html: PathLike | None = None,
    allow_partial: bool = False,
    overwrite: bool = False,
    threads: int | None = None,
    storage_options: StorageOptions = None,
) -> InspectionReport:
    """Read every record, and return statistics of the shards, keys and classes.

    If `html` is a path, the report is also written there as an HTML page.
    """
    check_output_path(html)
    if html is None:
        reject_option("overwrite", overwrite, f"without {format_option('html')}")
    shard_set = discover_shards(source, split, storage_options, allow_multiple_splits=True)
    if allow_partial:
        shard_set.errors = [error for error in shard_set.errors if error.kind != "missing_shard"]
    try:
        class_names = load_class_names(shard_set)
    except DataError as error:
        class_names = None
        shard_set.errors.append(error)
    if html is None:
        return build_inspection_report(shard_set, class_names, threads)

    # These modules import Pillow.
    from recordio.analysis.visualization.html_report import THUMBNAIL_SIZE, render_html_report
    from recordio.analysis.visualization.shard_tiles import draw_shard_tiles

    with open_file_destination(html, overwrite, storage_options, shard_set.shards) as destination:
        validate_extension(html, "An HTML report", ".html", ".htm")
        report = build_inspection_report(shard_set, class_names, threads)
        page = render_html_report(
            report,
            _format_title(shard_set, split),
            draw_shard_tiles(shard_set, _THUMBNAIL_COUNT, THUMBNAIL_SIZE),
            class_names or (),
            {"split": split, "allow_partial": allow_partial},
        )
        write_output_file(destination, page.encode())
    return report


def _format_title(shard_set: ShardSet, split: str | None) -> str:
    """Return the name of the only file, or of the directory that contains all files."""
    paths = [
        redact_url(shard.store.get_real_path(shard.file_info.path)) for shard in shard_set.shards
    ]
    path = paths[0] if len(paths) == 1 else os.path.commonprefix(paths).rpartition("/")[0]
    name = path.rpartition("/")[2] or "Shards"
    return name if split is None else f"{name}, split {split}"
