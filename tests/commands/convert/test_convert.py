"""convert_images() into an empty directory: the round trip, splits and layouts."""

import numpy as np
import pytest
from support.files import list_visible_files, read_directory
from support.images import decode_with_pillow
from support.paths import SAMPLE_DATA
from support.shards import read_by_filename

import recordio
from recordio import Dataset, Image, UsageError, convert_images

SOURCE = SAMPLE_DATA / "images"  # 12 images in each of 3 classes


def convert_with_three_splits(output_directory, seed=0):
    return convert_images(SOURCE, output_directory, fractions=(0.5, 0.25, 0.25), seed=seed)


@pytest.fixture
def report(tmp_path):
    return convert_images(SOURCE, tmp_path / "out", shards=2)


@pytest.fixture
def output_directory(tmp_path, report):
    return tmp_path / "out"


def test_report_counts_records_shards_and_classes(report):
    class_counts = dict.fromkeys(report["class_names"], 12)
    assert report["splits"] == {"train": {"records": 36, "shards": 2, "classes": class_counts}}


def test_report_shows_that_no_image_was_reencoded(report):
    assert report["changed"] == {}
    assert report["bytes_in"] == sum(map(len, read_directory(SOURCE).values()))


def test_shards_are_named_by_split_and_index(output_directory):
    assert "train.tfrecord-00001-of-00002" in list_visible_files(output_directory)


def test_labels_are_the_indices_of_the_class_directories(output_directory):
    dataset = Dataset(output_directory)
    assert dataset.class_names == ["circle", "square", "triangle"]
    for record in dataset:
        assert record["filename"].decode().startswith(dataset.class_names[record["label"]])


def test_classes_are_shuffled_together(output_directory):
    assert len(set(Dataset(output_directory)[:8]["label"])) > 1


def test_records_have_the_pixels_and_shape_of_their_files(output_directory):
    for record in Dataset(output_directory):
        expected_pixels = decode_with_pillow((SOURCE / record["filename"].decode()).read_bytes())
        assert np.array_equal(record["image"], expected_pixels)
        assert record["image"].shape == (record["height"], record["width"], record["channels"])


def test_converted_shards_are_valid(output_directory):
    assert recordio.validate(output_directory, deep=True)["ok"]


def test_extract_restores_the_source_files(tmp_path, output_directory):
    recordio.extract(output_directory, tmp_path / "extracted")
    assert read_directory(tmp_path / "extracted") == read_directory(SOURCE)


def test_second_conversion_requires_overwrite(output_directory):
    with pytest.raises(UsageError, match=r"^convert_images\(\): .*overwrite=True"):
        convert_images(SOURCE, output_directory)


def test_overwrite_replaces_the_whole_set(output_directory):
    convert_images(SOURCE, output_directory, overwrite=True, compression="gzip", seed=1)
    assert list_visible_files(output_directory) == ["train.tfrecord-00000-of-00001"]
    assert len(Dataset(output_directory)) == 36


def test_shards_have_the_same_records_as_from_images(tmp_path):
    convert_images(SOURCE, tmp_path, shuffle=False)
    image_dataset = Dataset.from_images(SOURCE, Image(16, crop="center"))
    shard_dataset = Dataset(tmp_path, image_dataset.features)
    assert shard_dataset.class_names == image_dataset.class_names
    for key, expected_column in image_dataset[:].items():
        assert np.array_equal(shard_dataset[:][key], expected_column)


def test_splits_are_stratified_by_class(tmp_path):
    splits = convert_with_three_splits(tmp_path)["splits"]
    class_sizes = {name: set(split["classes"].values()) for name, split in splits.items()}
    assert class_sizes == {"train": {6}, "val": {3}, "test": {3}}


def test_seed_determines_the_splits(tmp_path):
    for name, seed in {"first": 0, "same_seed": 0, "other_seed": 1}.items():
        convert_with_three_splits(tmp_path / name, seed)
    assert read_directory(tmp_path / "first") == read_directory(tmp_path / "same_seed")
    first_names = read_by_filename(tmp_path / "first", "val").keys()
    assert read_by_filename(tmp_path / "other_seed", "val").keys() != first_names


def test_every_image_is_in_a_split(tmp_path):
    convert_with_three_splits(tmp_path)
    splits = ("train", "val", "test")
    assert len({name for split in splits for name in read_by_filename(tmp_path, split)}) == 36


def test_imagenet_layout_has_prefixed_keys_and_labels_from_one(tmp_path):
    convert_images(SOURCE, tmp_path, layout="imagenet")
    record = read_by_filename(tmp_path, key="image/filename")["circle/01.jpg"]
    assert record["image/class/label"] == 1
    assert record["image/class/text"] == [b"circle"]
    assert record["image/format"] == [b"JPEG"]
    dataset = Dataset(tmp_path)
    assert dataset.class_names[1] == "circle"
    assert dataset[0]["image/encoded"].shape[2] == 3
