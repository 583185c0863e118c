"""convert_images() into a directory that already contains shards.

The fixture `converted_directory` has a train split of `tmp_path/train2017`: ant, bee and cat.
"""

import json

import pytest
from support.files import list_visible_files, read_directory, write_file
from support.frames import FRAMES
from support.images import create_image, write_class_directories

import recordio
from recordio import DataError, Dataset, ShardedWriter, UsageError, convert_images


def read_train_files(directory):
    return {name: data for name, data in read_directory(directory).items() if "train" in name}


def read_labels_by_directory(directory, split):
    """Return the label of the images of each source directory."""
    return {
        record["filename"].decode().split("/")[0]: record["label"]
        for record in Dataset(directory, split=split)
    }


def add_val_split(output_directory, *class_names, **options):
    """Convert four new images of each class into the split "val"."""
    source = write_class_directories(output_directory.parent / "val2017", 100, *class_names)
    convert_images(source, output_directory, fractions={"val": 1}, **options)


@pytest.mark.parametrize("overwrite", [False, True])
def test_added_split_keeps_other_splits_and_uses_their_class_indices(
    converted_directory, overwrite
):
    original_files = read_train_files(converted_directory)
    add_val_split(converted_directory, "ant", "cat", overwrite=overwrite)
    assert read_train_files(converted_directory) == original_files
    assert read_labels_by_directory(converted_directory, "val") == {"ant": 0, "cat": 2}
    dataset_info = json.loads((converted_directory / "dataset_info.json").read_text())
    assert [split["name"] for split in dataset_info["splits"]] == ["train", "val"]
    assert recordio.validate(converted_directory, deep=True)["ok"]


def test_overwriting_train_keeps_the_class_indices_of_val(tmp_path, converted_directory):
    add_val_split(converted_directory, "cat")
    source = write_class_directories(tmp_path / "new", 200, "aphid", "cat")
    with pytest.raises(UsageError, match="train.*overwrite=True"):
        convert_images(source, converted_directory)
    convert_images(source, converted_directory, overwrite=True)
    assert read_labels_by_directory(converted_directory, "train") == {"aphid": 3, "cat": 2}
    assert read_labels_by_directory(converted_directory, "val") == {"cat": 2}


def test_added_split_with_a_class_that_train_lacks_raises(converted_directory):
    original_files = read_directory(converted_directory)
    with pytest.raises(DataError, match="dog") as raised:
        add_val_split(converted_directory, "dog")
    assert raised.value.kind == "layout"
    assert read_directory(converted_directory) == original_files
    assert not list(converted_directory.glob(".*.tmp"))


def test_added_split_without_classes_is_unlabeled(tmp_path, converted_directory):
    source = write_class_directories(tmp_path / "new", 100, "x") / "x"
    convert_images(source, converted_directory, fractions={"test": 1})
    assert Dataset(converted_directory, split="test")[:]["label"].tolist() == [-1] * 4


@pytest.mark.parametrize("first_options", [{}, {"size": 16}, {"raw": True}], ids=str)
@pytest.mark.parametrize("second_options", [{}, {"max_side": 20}], ids=str)
def test_images_that_a_retained_split_contains_raise(tmp_path, first_options, second_options):
    source = write_class_directories(tmp_path / "photos", 0, "ant", "bee")
    convert_images(source, tmp_path / "out", fractions=[0.75, 0.25], **first_options)
    original_files = read_directory(tmp_path / "out")
    (source / "ant").rename(source / "renamed")
    with pytest.raises(UsageError, match="val already contains 2 of"):
        convert_images(source, tmp_path / "out", overwrite=True, **second_options)
    assert read_directory(tmp_path / "out") == original_files


def test_overwrite_keeps_other_sets_and_unrelated_files(tmp_path, converted_directory):
    with ShardedWriter(converted_directory / "extra.tfrecord", 2, class_names=["x"]) as writer:
        writer.write({"i": 1})
    write_file(converted_directory / "foreign.tfrecord-00000-of-00001", FRAMES)
    write_file(converted_directory / "label_map.pbtxt", "item { id: 7 name: 'custom' }")
    original_files = read_directory(converted_directory)
    convert_images(tmp_path / "train2017", converted_directory, overwrite=True)
    assert read_directory(converted_directory) == original_files


def test_custom_label_map_is_not_replaced_by_a_detection_conversion(tmp_path):
    write_file(tmp_path / "in/a.jpg", create_image())
    annotations = {
        "images": [{"id": 1, "file_name": "a.jpg", "height": 40, "width": 56}],
        "categories": [{"id": 5, "name": "ant"}],
    }
    labels_path = write_file(tmp_path / "coco.json", json.dumps(annotations))
    label_map_path = write_file(tmp_path / "out/label_map.pbtxt", "# custom")
    report = convert_images(tmp_path / "in", tmp_path / "out", labels=labels_path, overwrite=True)
    assert label_map_path.read_text() == "# custom"
    assert "label_map.pbtxt" in report["notes"][-1]


def test_tfds_metadata_is_removed_with_the_shards_that_it_describes(tmp_path, converted_directory):
    convert_images(tmp_path / "train2017", converted_directory, overwrite=True, compression="gzip")
    assert list_visible_files(converted_directory) == ["train.tfrecord-00000-of-00001"]


@pytest.mark.parametrize("set_name", ["train", "train.tfrecord.gz"])
def test_added_split_uses_the_class_indices_of_a_resharded_split(
    tmp_path, converted_directory, set_name
):
    recordio.reshard(converted_directory, tmp_path / "resharded" / set_name)
    add_val_split(tmp_path / "resharded", "cat")
    assert read_labels_by_directory(tmp_path / "resharded", "val") == {"cat": 2}


@pytest.mark.parametrize("options", [{}, {"max_side": 30, "quality": 80}, {"raw": True}], ids=str)
def test_images_are_not_shared_with_a_split_that_has_no_encoding_options(tmp_path, options):
    source = write_class_directories(tmp_path / "photos", 0, "ant", "cat")
    output = tmp_path / "out"
    convert_images(source, output, **options)
    (manifest_path,) = output.glob(".*.json")
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text()) | {"notes": {}}))

    with pytest.raises(UsageError, match="train already contains 8 of"):
        convert_images(source, output, fractions={"val": 1}, **options)
    with pytest.raises(UsageError, match="train .*ant/0.jpg"):
        convert_images(source, output, fractions={"val": 1})

    # Other images with the same names are ambiguous. In a "val" directory, their names differ.
    with pytest.raises(UsageError, match="ant/0.jpg.*rename"):
        add_val_split(output, "ant", "cat")
    write_class_directories(tmp_path / "new/val", 100, "ant", "cat")
    convert_images(tmp_path / "new", output)
    assert recordio.count(output) == 16
    assert (output / "dataset_info.json").exists()


def test_edited_tfds_label_names_are_not_replaced(converted_directory):
    labels_path = write_file(converted_directory / "label.labels.txt", "Ant\nBee\nCat\n")
    add_val_split(converted_directory, "cat")
    assert labels_path.read_text() == "Ant\nBee\nCat\n"


def test_integer_labels_match_class_directories_with_those_names(tmp_path):
    output = tmp_path / "out"
    convert_images(write_class_directories(tmp_path / "photos", 0, "1", "10", "2"), output)
    labels_path = write_file(tmp_path / "val.txt", "a/0.jpg 2\nb/0.jpg 10\n")
    add_val_split(output, "a", "b", labels=labels_path)
    class_names = Dataset(output, split="train").class_names
    labels = read_labels_by_directory(output, "val")
    assert class_names[labels["a"]] == "2"
    assert class_names[labels["b"]] == "10"


@pytest.mark.parametrize("options", [{"append": True}, {"fractions": {"val": 1}}], ids=str)
def test_class_name_that_differs_only_in_case_raises(tmp_path, converted_directory, options):
    source = write_class_directories(tmp_path / "new", 50, "CAT", "bee")
    with pytest.raises(DataError, match="CAT.*case|case.*CAT"):
        convert_images(source, converted_directory, **options)


def test_stale_tfds_metadata_is_reported(tmp_path, converted_directory):
    info_path = converted_directory / "dataset_info.json"
    stale_content = info_path.read_bytes()
    recordio.reshard(converted_directory, tmp_path / "copy/x")
    output = converted_directory / "train.tfrecord"
    recordio.reshard(tmp_path / "copy", output, shards=3, overwrite=True)
    write_file(info_path, stale_content)
    assert recordio.validate(converted_directory)["problem_counts"] == {"manifest": 1}
