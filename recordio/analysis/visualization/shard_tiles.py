"""Draws tiles of the records that shards store, which need not declare any specs.

Each record is decoded to the row that a `Dataset` with `Image`, `Mask` and `Boxes` specs would
yield, and `RowRenderer` draws that row.
"""

import itertools
from collections.abc import Iterator, Mapping

import numpy as np
import PIL.Image

from recordio.analysis.visualization.contact_sheet import Tile, draw_error_placeholder
from recordio.analysis.visualization.rows import Row, RowRenderer, convert_colors_to_ids
from recordio.errors import DataError
from recordio.features.images.boxes import BOX_SIDES
from recordio.features.images.mask import Mask
from recordio.features.key_roles import (
    KeyRoles,
    RecordImage,
    find_record_images,
    format_record_label,
)
from recordio.format.example_decoder import FeatureValues
from recordio.imagesets.annotations.objects import OBJECT_MASKS_KEY
from recordio.imagesets.core.image_set import SEGMENTATION_MASK_KEY
from recordio.reader import iter_records_with_locations
from recordio.shards.discovery.declared_features import load_class_names, load_features
from recordio.shards.discovery.shard_search import ShardSet
from recordio.shards.shard import Shard
from recordio.types import Array

StoredRecord = Mapping[str, FeatureValues]

_MAX_RECORDS_WITHOUT_IMAGE = 200  # the search in a shard stops after this many
_MAX_NORMALIZED_COORDINATE = 1.5  # a normalized box may extend beyond the image


def draw_shard_tiles(
    shard_set: ShardSet, max_count: int, tile_size: int, image_key: str | None = None
) -> list[Tile]:
    """Draw the first images of evenly spaced shards, taking one from each shard round-robin."""
    features = load_features(shard_set) or {}
    mask_keys = [key for key, spec in features.items() if isinstance(spec, Mask)]
    mask_keys += [SEGMENTATION_MASK_KEY, OBJECT_MASKS_KEY]

    def iter_tiles(shard: Shard) -> Iterator[Tile]:
        class_names = load_class_names(ShardSet([shard], [], shard_set.tfds_metadata))
        skipped_count = 0
        try:
            for _, record_index, _, record in iter_records_with_locations([shard]):
                images = find_record_images(record, features, image_key)
                if not images:
                    skipped_count += 1
                    if skipped_count > _MAX_RECORDS_WITHOUT_IMAGE:
                        return
                    continue
                roles = KeyRoles.from_keys(record)
                try:
                    image = _draw_record(
                        record, images[0], roles, mask_keys, class_names, tile_size
                    )
                except DataError:
                    yield Tile(draw_error_placeholder(tile_size), f"record {record_index}: corrupt")
                else:
                    label = format_record_label(record, roles, class_names)
                    yield Tile(image, label or f"record {record_index}")
        except DataError:  # a corrupt record ends this shard's tiles; `validate` reports it
            return

    shards = shard_set.shards[:: max(1, len(shard_set.shards) // max_count)]
    round_robin = itertools.chain.from_iterable(itertools.zip_longest(*map(iter_tiles, shards)))
    return list(itertools.islice(filter(None, round_robin), max_count))


def _draw_record(
    record: StoredRecord,
    image: RecordImage,
    roles: KeyRoles,
    mask_keys: list[str],
    class_names: list[str] | None,
    tile_size: int,
) -> PIL.Image.Image:
    pixels = image.decode_pixels()
    height, width = pixels.shape[:2]
    row = _decode_boxes(record, roles, height, width)
    if image.key not in mask_keys:
        row |= _decode_mask(record, mask_keys, height, width)
    return RowRenderer(row, {"mask": Mask()}, class_names).draw_frame("image", pixels, tile_size)


def _decode_boxes(record: StoredRecord, roles: KeyRoles, height: int, width: int) -> Row:
    """Return "boxes" in pixels and their "labels", or nothing if the boxes are not normalized."""
    if roles.box_prefix is None:
        return {}
    stored_lists = [record[roles.box_prefix + side] for side in BOX_SIDES]
    coordinate_lists = [values for values in stored_lists if isinstance(values, np.ndarray)]
    if len(coordinate_lists) < len(BOX_SIDES):
        return {}
    box_count = min(map(len, coordinate_lists))
    boxes = np.stack([values[:box_count] for values in coordinate_lists], 1).astype(np.float64)
    if (np.abs(boxes[np.isfinite(boxes)]) > _MAX_NORMALIZED_COORDINATE).any():
        return {}  # the unit of the coordinates is unknown
    corners = np.sort(boxes.reshape(-1, 2, 2), 1)  # an inverted box is drawn too
    return {
        "boxes": (corners * (width, height)).reshape(-1, 4),
        "labels": record.get(roles.box_text or roles.box_label or ""),
    }


def _decode_mask(record: StoredRecord, mask_keys: list[str], height: int, width: int) -> Row:
    """Return the "mask" of the first of `mask_keys` that has files, scaled to the image's size."""
    candidates = (record.get(key) for key in mask_keys)
    files = next((values for values in candidates if isinstance(values, list) and values), [])
    try:
        masks = np.stack([Mask().decode_file(np.frombuffer(file, np.uint8)) for file in files])
    except (DataError, ValueError):  # no files, or invalid ones, which `validate` reports
        return {}
    ids = convert_colors_to_ids(masks)
    if ids.shape[1:] != (height, width):
        ids = ids[:, _scale_indices(ids.shape[1], height)]
        ids = ids[:, :, _scale_indices(ids.shape[2], width)]
    return {"mask": ids[0] if len(ids) == 1 else ids}


def _scale_indices(input_size: int, output_size: int) -> Array:
    """Return the input index of each output index in a nearest-neighbor resize."""
    return ((np.arange(output_size) + 0.5) * input_size / output_size).astype(int)
