"""Draws stored records, or the output of a pipeline, on a contact sheet."""

import os
import sys
from collections.abc import Iterable, Iterator

from recordio.analysis.visualization.batch_tiles import draw_batch_tiles
from recordio.analysis.visualization.contact_sheet import (
    TILE_SIZE,
    ContactSheet,
    build_contact_sheet,
)
from recordio.analysis.visualization.shard_tiles import draw_shard_tiles
from recordio.arguments import check_output_path, public_api, validate_integer
from recordio.errors import DataError, UsageError
from recordio.features.key_roles import format_no_image_message
from recordio.imagesets.files.directory_index import IMAGE_NAME_PATTERN
from recordio.reader import iter_records_with_locations
from recordio.shards.discovery.shard_search import ShardSet, open_shards
from recordio.shards.writing.destination import (
    open_file_destination,
    validate_extension,
    write_output_file,
)
from recordio.types import Element, PathLike, StorageOptions

DEFAULT_OUTPUT_PATH = "view.png"
_FORMATS_BY_EXTENSION = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}


@public_api
def view(
    source: Element,
    out: PathLike | None = None,
    *,
    split: str | None = None,
    key: str | None = None,
    count: int = 24,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> ContactSheet:
    """Draw `count` images with their labels, boxes and masks in a grid, and return that image.

    The result has the Pillow `image` and the `image_count`, and a notebook displays it.

    source: paths, as for `Dataset`, to draw the stored records. Or a `Dataset`, or a batch of
        arrays or tensors, to draw a model's input. This does not advance the dataset's epoch.
    out: a PNG, JPEG or WebP file, by default view.png. In a notebook, a dataset or a batch is
        written to a file only if `out` is passed.
    """
    check_output_path(out)
    if isinstance(source, Iterator):  # of paths, as from `Path.glob`, or of batches
        first_item = next(source, ())
        source = [first_item, *source] if isinstance(first_item, str | os.PathLike) else first_item
    count = validate_integer("count", count, 1)
    shard_set = None
    if _is_path_source(source):
        shard_set = open_shards(
            source,
            split,
            allow_partial=True,
            storage_options=storage_options,
            allow_multiple_splits=True,
        )
    elif split is not None:
        raise UsageError(f"split={split!r} applies only to paths. Pass it to the Dataset instead.")
    elif out is None and "ipykernel" in sys.modules:
        return _draw_batch_sheet(source, count, key)

    if out is None:
        out = DEFAULT_OUTPUT_PATH
    source_shards = shard_set.shards if shard_set else []
    with open_file_destination(out, overwrite, storage_options, source_shards) as destination:
        extension = validate_extension(out, "The image grid", *_FORMATS_BY_EXTENSION)
        if shard_set:
            sheet = _draw_shard_sheet(shard_set, count, key)
        else:
            sheet = _draw_batch_sheet(source, count, key)
        write_output_file(destination, sheet.encode_image(_FORMATS_BY_EXTENSION[extension]))
    return sheet


def is_likely_output_path(path: str) -> bool:
    """Return whether `path` names an image or a document, even in a format that is unsupported."""
    is_document = path.lower().endswith((".pdf", ".svg", ".txt", ".html"))
    return is_document or bool(IMAGE_NAME_PATTERN.fullmatch(path))


def _is_path_source(source: Element) -> bool:
    if not isinstance(source, Iterable):
        return True  # a `Path`, or an invalid value for `open_shards` to reject
    items = source if isinstance(source, list | tuple | set) else [source]
    return all(isinstance(item, str | os.PathLike) for item in items)


def _draw_batch_sheet(source: Element, max_count: int, image_key: str | None) -> ContactSheet:
    tiles, tiles_per_record = draw_batch_tiles(source, max_count, image_key)
    return build_contact_sheet(tiles, tiles_per_record)


def _draw_shard_sheet(shard_set: ShardSet, max_count: int, image_key: str | None) -> ContactSheet:
    if tiles := draw_shard_tiles(shard_set, max_count, TILE_SIZE, image_key):
        return build_contact_sheet(tiles)
    records = (record for *_, record in iter_records_with_locations(shard_set.shards))
    message = format_no_image_message(list(next(records, {})), image_key)
    raise DataError(message, shard_set.shards[0].path, kind="empty")
