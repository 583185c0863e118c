"""The images, masks and boxes that view() finds in stored records."""

import numpy as np
import pytest
from support.annotated_images import (
    create_aligned_features,
    encode_image,
    write_annotated_records,
)
from support.images import create_image
from support.shards import write_records

import recordio
from recordio import Dataset
from recordio.analysis.visualization.contact_sheet import TILE_SIZE
from recordio.analysis.visualization.shard_tiles import draw_shard_tiles
from recordio.shards.discovery.shard_search import open_shards

MASK_KEY = "image/segmentation/class/encoded"


def create_box(xmin, ymin, xmax, ymax):
    coordinates = {"xmin": xmin, "ymin": ymin, "xmax": xmax, "ymax": ymax}
    return {f"image/object/bbox/{side}": [value] for side, value in coordinates.items()}


def draw_tiles(directory, *records):
    path = write_records(directory / "x", records)
    return draw_shard_tiles(open_shards(path), len(records), TILE_SIZE)


def test_stored_records_are_drawn_like_the_decoded_ones(tmp_path):
    path = write_annotated_records(tmp_path)
    all_features = create_aligned_features()
    features = {key: all_features[key] for key in ("image", "mask", "boxes", "names")}
    stored_sheet = recordio.view(path, tmp_path / "stored.png", count=6)
    decoded_sheet = recordio.view(Dataset(path, features), tmp_path / "decoded.png", count=6)
    without_captions = 0, 0, stored_sheet.image.width, TILE_SIZE
    assert stored_sheet.image.crop(without_captions) == decoded_sheet.image.crop(without_captions)


def test_mask_with_a_lower_resolution_is_scaled_to_the_image(tmp_path):
    mask = np.eye(20, 28, dtype=np.uint8)
    small_tile, full_size_tile, unmasked_tile = draw_tiles(
        tmp_path,
        {"image": create_image(), MASK_KEY: encode_image(mask)},
        {"image": create_image(), MASK_KEY: encode_image(mask.repeat(2, 0).repeat(2, 1))},
        {"image": create_image()},
    )
    assert small_tile.image == full_size_tile.image
    assert small_tile.image != unmasked_tile.image


def test_inverted_box_is_drawn(tmp_path):
    inverted_tile, valid_tile = draw_tiles(
        tmp_path,
        {"image": create_image(), **create_box(0.75, 0.75, 0.25, 0.25)},
        {"image": create_image(), **create_box(0.25, 0.25, 0.75, 0.75)},
    )
    assert inverted_tile.image == valid_tile.image


@pytest.mark.parametrize(
    "annotation",
    [create_box(2.0, 2.0, 30.0, 30.0), create_box(0.1, np.nan, 0.5, 0.5), {MASK_KEY: b"not a PNG"}],
    ids=["box in pixels", "NaN box", "corrupt mask"],
)
def test_unusable_annotation_is_omitted(tmp_path, annotation):
    annotated_tile, image_tile = draw_tiles(
        tmp_path, {"image": create_image(), **annotation}, {"image": create_image()}
    )
    assert annotated_tile.image == image_tile.image


def test_corrupt_image_gets_a_placeholder_and_tiny_image_is_drawn(tmp_path):
    tiles = draw_tiles(
        tmp_path, {"image": create_image()[:700]}, {"image": create_image(0, (1, 1))}
    )
    assert [tile.caption for tile in tiles] == ["record 0: corrupt", "record 1"]
