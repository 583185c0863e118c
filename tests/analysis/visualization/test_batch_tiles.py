"""The images, masks and boxes that view() finds in datasets and batches."""

import numpy as np
import pytest
from support.annotated_images import create_aligned_features, write_annotated_records

import recordio
from recordio import Dataset, UsageError

AUGMENTATION = {"size": 96, "crop": "random", "flip": True}


@pytest.fixture
def shard_path(tmp_path):
    """15 records with an image, masks and boxes."""
    return write_annotated_records(tmp_path)


@pytest.fixture
def draw_sheet(tmp_path):
    def draw_sheet(source, **options):
        return recordio.view(source, tmp_path / "sheet.png", overwrite=True, **options)

    return draw_sheet


def test_dataset_is_drawn_like_the_next_batch(shard_path, draw_sheet):
    all_features = create_aligned_features(**AUGMENTATION)
    features = {key: all_features[key] for key in ("image", "mask", "boxes", "labels")}
    dataset = Dataset(shard_path, features).shuffle().batch(12)
    sheet = draw_sheet(dataset, count=12)
    assert sheet.image_count == 12
    assert sheet.image == draw_sheet(next(iter(dataset))).image


@pytest.mark.parametrize("key", ["mask", "boxes", "objects"])
def test_masks_and_boxes_are_drawn_on_their_images(shard_path, draw_sheet, key):
    batch = Dataset(shard_path, create_aligned_features(**AUGMENTATION))[:]
    image_sheet = draw_sheet({"image": batch["image"]})
    annotated_sheet = draw_sheet({"image": batch["image"], key: batch[key]})
    assert image_sheet.image_count == 15
    assert annotated_sheet.image_count == 15
    assert annotated_sheet.image != image_sheet.image


def test_normalized_channels_first_images_look_like_the_pixels(shard_path, draw_sheet):
    normalization = {"dtype": "float32", "mean": (0.1, 0.5, 0.9), "std": 0.2}
    uint8_features = create_aligned_features(**AUGMENTATION)
    float_features = create_aligned_features(**AUGMENTATION, **normalization, channels_first=True)
    # Both datasets are created before either is read, so that both are at epoch 0.
    datasets = Dataset(shard_path, uint8_features), Dataset(shard_path, float_features)
    expected, actual = (np.asarray(draw_sheet(dataset).image, int) for dataset in datasets)
    assert np.abs(actual - expected).max() <= 1


def test_all_views_of_a_record_are_drawn_or_none(shard_path, draw_sheet):
    features = {name: recordio.Image(key="image/encoded", **AUGMENTATION) for name in "ab"}
    assert draw_sheet(Dataset(shard_path, features), count=7).image_count == 6


def test_batch_without_images_raises(draw_sheet):
    with pytest.raises(UsageError, match=r"^view\(\): source .*Image spec"):
        draw_sheet({"label": np.arange(4)})


def test_list_of_records_is_drawn_as_a_batch(shard_path, draw_sheet):
    dataset = Dataset(shard_path, create_aligned_features(size=64))
    assert draw_sheet(list(dataset)).image == draw_sheet(dataset[:]).image


def test_list_of_channels_first_images_is_drawn_as_a_batch(shard_path, draw_sheet):
    dataset = Dataset(shard_path, create_aligned_features(size=64))
    images = [record["image"].transpose(2, 0, 1) for record in dataset]
    assert draw_sheet(images).image_count == 15
