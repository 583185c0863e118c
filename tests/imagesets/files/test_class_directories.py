"""Tests the conversion of images whose classes and splits come from their directories."""

import json

import pytest
from support.files import create_symlink, list_visible_files, write_file
from support.images import create_image, write_images
from support.shards import read_by_filename

from recordio import DataError, Dataset, convert_images

VALID_IMAGES = {
    "a.jpg": create_image(),
    "png.jpg": create_image(kind="PNG"),
    "cmyk.jpg": create_image(mode="CMYK"),
    "b.JPG": create_image(1),
}


@pytest.fixture
def conversion_error(tmp_path):
    """The error from converting a directory of valid images, corrupt images and system files."""
    corrupt_images = {"half.jpg": create_image()[:800], "empty.jpg": b""}
    system_names = [".DS_Store", "._a.jpg", "Thumbs.db", "../__MACOSX/c/a.jpg"]
    system_files = dict.fromkeys(system_names, b"metadata")
    for name, data in (VALID_IMAGES | corrupt_images | system_files).items():
        write_file(tmp_path / "in/c" / name, data)
    with pytest.raises(DataError) as exception_info:
        convert_images(tmp_path / "in", tmp_path / "out")
    return exception_info


@pytest.fixture
def skip_bad_report(tmp_path, conversion_error):
    """The report from repeating the failed conversion with `skip_bad`."""
    return convert_images(tmp_path / "in", tmp_path / "out", skip_bad=True)


def test_one_error_names_every_corrupt_image(conversion_error):
    assert conversion_error.match(r"(?s)c/empty.jpg.*c/half.jpg.*skip_bad=")
    assert len(conversion_error.value.problems) == 2


def test_failed_conversion_leaves_no_shard(tmp_path, conversion_error):
    assert list_visible_files(tmp_path / "out") == []


def test_skip_bad_converts_only_the_valid_images(tmp_path, skip_bad_report):
    assert read_by_filename(tmp_path / "out").keys() == {f"c/{name}" for name in VALID_IMAGES}


def test_report_mentions_only_the_transcoded_image(skip_bad_report):
    ((description, image_count),) = skip_bad_report["changed"].items()
    assert "CMYK" in description
    assert image_count == 1
    assert skip_bad_report["notes"] == []


def test_skip_bad_reuses_the_shard_of_the_failed_conversion(skip_bad_report):
    assert skip_bad_report["reused_shards"] == 1


def test_manifest_lists_the_skipped_images(tmp_path, skip_bad_report):
    (manifest_path,) = (tmp_path / "out").glob(".*.json")
    skipped_images = json.loads(manifest_path.read_text())["notes"]["skipped"]
    assert [image["file"] for image in skipped_images] == ["c/empty.jpg", "c/half.jpg"]


@pytest.fixture
def three_split_directory(tmp_path):
    return write_images(
        tmp_path / "in",
        "train/ant/1.jpg",
        "train/bee/1.jpg",
        "train/cat/1.jpg",
        "Val/ant/1.jpg",
        "Val/cat/1.jpg",
        "test/1.jpg",
    )


def test_splits_share_class_indices(tmp_path, three_split_directory):
    convert_images(three_split_directory, tmp_path / "out")
    assert read_by_filename(tmp_path / "out", "train")["train/cat/1.jpg"]["label"] == 2
    assert read_by_filename(tmp_path / "out", "val")["Val/cat/1.jpg"]["label"] == 2


def test_split_without_class_directories_is_unlabeled(tmp_path, three_split_directory):
    convert_images(three_split_directory, tmp_path / "out")
    assert Dataset(tmp_path / "out", split="test")[0]["label"] == -1


def test_class_missing_from_the_training_split_raises(tmp_path, three_split_directory):
    write_images(three_split_directory, "Val/dog/1.jpg")
    with pytest.raises(DataError, match="dog"):
        convert_images(three_split_directory, tmp_path / "out")


@pytest.mark.parametrize(
    ("paths", "expected_classes"),
    [
        (["x/y/cat/1.jpg", "x/y/dog/1.jpg"], ["cat", "dog"]),
        (["cat/images/1.jpg", "dog/a/b/1.jpg"], ["cat", "dog"]),
        (["data/train/cat/1.jpg", "data/train/dog/1"], ["cat", "dog"]),
        (["bus/1.jpg", "train/1.jpg"], ["bus", "train"]),
        (["1.jpg", "2.jpg"], None),
    ],
)
def test_class_level_is_inferred(tmp_path, paths, expected_classes):
    report = convert_images(write_images(tmp_path / "in", *paths), tmp_path / "out")
    assert report["records"] == 2
    assert Dataset(tmp_path / "out").class_names == expected_classes


def test_directory_without_images_raises(tmp_path):
    write_file(tmp_path / "in/deep/notes.txt", "hello")
    with pytest.raises(DataError, match="deep/notes.txt"):
        convert_images(tmp_path / "in", tmp_path / "out")


def test_skip_bad_raises_if_every_image_is_corrupt(tmp_path):
    write_file(tmp_path / "in/deep/a.jpg", b"")
    with pytest.raises(DataError, match="a.jpg"):
        convert_images(tmp_path / "in", tmp_path / "out", skip_bad=True)


def test_image_outside_the_class_directories_raises(tmp_path):
    image_directory = write_images(tmp_path / "in", "deep/a.jpg", "loose.jpg")
    with pytest.raises(DataError, match="loose.jpg") as exception_info:
        convert_images(image_directory, tmp_path / "out")
    assert exception_info.value.kind == "layout"


def test_symlink_loop_is_not_followed(tmp_path):
    image_directory = write_images(tmp_path / "in", "a/1.jpg", "b/1.jpg")
    create_symlink(image_directory / "a/loop", image_directory)
    assert convert_images(image_directory, tmp_path / "out")["records"] == 2


def test_integer_directory_names_are_sorted_by_value(tmp_path):
    write_images(tmp_path, *(f"{index}/a.jpg" for index in range(12)))
    labels = {record["filename"]: record["label"] for record in Dataset.from_images(tmp_path)}
    assert labels == {f"{index}/a.jpg".encode(): index for index in range(12)}


def test_nfc_and_nfd_directory_names_are_one_class(tmp_path):
    write_images(tmp_path, "caf\u00e9/a.jpg", "cafe\u0301/b.jpg", "tea/c.jpg")
    assert Dataset.from_images(tmp_path).class_names == ["café", "tea"]


@pytest.mark.parametrize(
    ("directories", "expected_splits", "expected_classes"),
    [
        (
            "seg_train/seg_train/x seg_train/seg_train/y seg_test/seg_test/y",
            ["test", "train"],
            ["x", "y"],
        ),
        ("seg_train/x seg_train/y seg_pred/seg_pred", ["pred", "train"], ["x", "y"]),
        ("toy_train old_train", ["train"], ["old_train", "toy_train"]),
        ("train/images val2017/images", ["train", "val"], None),
        ("mask no_mask", ["train"], ["mask", "no_mask"]),
    ],
)
def test_directory_names_are_told_apart_as_splits_or_classes(
    tmp_path, directories, expected_splits, expected_classes
):
    write_images(tmp_path, *(f"{directory}/1.jpg" for directory in directories.split()))
    report = convert_images(tmp_path, dry_run=True)
    assert list(report["splits"]) == expected_splits
    assert report["class_names"] == expected_classes


@pytest.fixture
def two_level_directory(tmp_path):
    paths = (f"{name}/{split}/1.jpg" for name in ("cat", "dog") for split in ("test", "train"))
    return write_images(tmp_path, *paths)


def test_directories_with_the_same_subdirectories_are_ambiguous(two_level_directory):
    with pytest.raises(DataError, match="class_depth=1"):
        Dataset.from_images(two_level_directory)


def test_class_depth_selects_the_class_level(two_level_directory):
    dataset = Dataset.from_images(two_level_directory, class_depth=1, split="test")
    assert dataset[:]["filename"] == [b"cat/test/1.jpg", b"dog/test/1.jpg"]


def test_single_split_directory_uses_the_class_indices_of_training(tmp_path):
    write_images(tmp_path, "train/ant/1.jpg", "train/bee/1.jpg", "train/cat/1.jpg")
    write_images(tmp_path, "val/ant/1.jpg", "val/cat/1.jpg")
    assert Dataset.from_images(tmp_path / "val")[:]["label"].tolist() == [0, 2]


def test_no_label_raises_instead_of_merging_splits(tmp_path):
    write_images(tmp_path, "train/1.jpg", "test/1.jpg", "extra/1.jpg")
    with pytest.raises(DataError, match="test, train.*extra") as exception_info:
        Dataset.from_images(tmp_path, no_label=True)
    assert exception_info.value.kind == "layout"
