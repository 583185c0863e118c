"""Draws tiles of what a model would receive: the elements of a dataset, a loader or a batch."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Generator, Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from recordio.analysis.visualization.contact_sheet import Tile
from recordio.analysis.visualization.rows import Row, RowRenderer, reshape_to_clip
from recordio.errors import UsageError
from recordio.features.columns.containers import VALIDITY_MASK_KEY, Ragged
from recordio.features.schema import Features
from recordio.formatting import format_name_list, format_suggestion
from recordio.pipeline.core.execution_context import ExecutionOptions
from recordio.pipeline.core.results import has_rows
from recordio.types import Element

if TYPE_CHECKING:
    from recordio.pipeline.dataset import Dataset


def draw_batch_tiles(
    source: Element, max_count: int, image_key: str | None
) -> tuple[list[Tile], int]:
    """Return about `max_count` tiles of `source`, and the number of tiles for each record.

    That number is 1 if it varies. Otherwise only whole records are drawn, and at least one.
    """
    rows, features, class_names = _read_rows(source, max_count)
    if not rows:
        raise UsageError("source is empty, so there is nothing to draw.")
    if image_key is not None and image_key not in rows[0]:
        raise UsageError(
            f"key must be one of {format_name_list(rows[0])}; got {image_key!r}."
            f"{format_suggestion(image_key, rows[0])}"
        )
    tiles_by_row = [
        list(RowRenderer(row, features, class_names).draw_tiles(image_key, row_index))
        for row_index, row in enumerate(rows)
    ]
    if not any(tiles_by_row):
        shapes = (f"{key} {getattr(value, 'shape', '')}".strip() for key, value in rows[0].items())
        raise UsageError(
            f"source has no decoded image; its keys and shapes are "
            f"{format_name_list(shapes, 20)}. Decode the images with an Image spec."
        )
    tile_counts = {len(row_tiles) for row_tiles in tiles_by_row}
    group_size = tile_counts.pop() if len(tile_counts) == 1 else 1
    group_count = max(max_count // group_size, 1)
    tiles = list(itertools.chain.from_iterable(tiles_by_row))
    return tiles[: group_count * group_size], group_size


def _read_rows(source: Element, max_count: int) -> tuple[list[Row], Features, list[str] | None]:
    """Return the first rows of `source`, with its specs and class names if it has any."""
    dataset: Element = getattr(source, "_batches", source)  # unwrap a `recordio.torch` loader
    if hasattr(dataset, "_get_record_dataset"):  # a `Dataset`, whose module is slow to import
        decoder = dataset._root.properties.sources[0].decoder
        features = decoder.resolved_features if decoder else {}
        with contextlib.closing(_iter_dataset_rows(dataset)) as dataset_rows:
            return list(itertools.islice(dataset_rows, max_count)), features, dataset.class_names
    element = _flatten_element(_get_first_element(source))
    rows = _iter_batch_rows(element) if _is_batch(element) else [element]
    return list(itertools.islice(rows, max_count)), {}, None


def _iter_dataset_rows(dataset: Dataset) -> Generator[Row, None, None]:
    """Yield the rows of the next epoch of `dataset`, except padding, without advancing it."""
    batch_depth = dataset._root.properties.elements.batch_depth
    # The copy has its own epoch counter.
    options = ExecutionOptions(threads=dataset._options.threads, prefetch=2)
    dataset_copy = dataset._from_stage(dataset._root, None, options)
    dataset_copy.set_epoch(dataset._refresh_counter().next_epoch)
    with contextlib.closing(iter(dataset_copy)) as elements:
        for element in elements:
            rows = [_flatten_element(element)]
            for _ in range(batch_depth):
                rows = [row for batch in rows for row in _iter_batch_rows(batch)]
            yield from (row for row in rows if np.all(row.get(VALIDITY_MASK_KEY, True)))


def _get_first_element(source: Element) -> Element:
    """Return `source` as one record or batch.

    A list of dicts or of images is collated. Any other iterable, such as another library's loader,
    supplies its first element.
    """
    if isinstance(source, list | tuple):
        if all(isinstance(item, Mapping) for item in source):
            return _collate_rows([_flatten_element(item) for item in source])
        if all(getattr(item, "ndim", 0) == 3 for item in source):
            return {"image": list(source)}
        return source
    if isinstance(source, Mapping) or hasattr(source, "shape"):
        return source
    return _get_first_element(next(iter(source)))


def _collate_rows(rows: list[Row]) -> Row:
    return {key: [row[key] for row in rows] for key in rows[0]}


def _flatten_element(element: Element, key: str = "") -> Row:
    """Convert nested dicts, tuples and tensors to one dict of arrays. `key` is the key prefix."""
    if hasattr(element, "offsets") and hasattr(element, "pin_memory"):  # a RaggedTensor
        return {key: Ragged(_convert_tensor(element.values), _convert_tensor(element.offsets))}
    # PyTorch's default collation turns a top-level tuple into a list.
    if isinstance(element, Mapping | tuple) or (isinstance(element, list) and not key):
        children = element.items() if isinstance(element, Mapping) else enumerate(element)
        row: Row = {}
        for child_key, child in children:
            row |= _flatten_element(child, f"{key}/{child_key}" if key else str(child_key))
        return row
    if isinstance(element, list):
        rows = [_flatten_element(item, key) for item in element]
        if element and isinstance(element[0], Mapping):  # the targets of a detection model
            return _collate_rows(rows)
        return {key: [row.get(key) for row in rows]}
    return {key: _convert_tensor(element)}


def _convert_tensor(value: Element) -> Element:
    """Return a tensor of any framework as a NumPy array, and any other value unchanged."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if value.is_floating_point():
            value = value.float()  # NumPy has no bfloat16
    return np.asarray(value) if hasattr(value, "shape") else value


def _is_batch(element: Row) -> bool:
    """Return whether all values of `element` have the same length, and it is not one image."""
    values = list(element.values())
    if not all(map(has_rows, values)) or len({len(value) for value in values}) != 1:
        return False
    if len(values) > 1 or getattr(values[0], "ndim", 4) > 3:
        return True
    return reshape_to_clip(values[0]) is None


def _iter_batch_rows(batch: Row) -> Iterator[Row]:
    for values in zip(*batch.values(), strict=False):
        yield dict(zip(batch, values, strict=True))
