"""Cases in which Windows or macOS differs from Linux. Each test must pass on every system."""

import os

import numpy as np
import pytest
from support.files import list_visible_files, write_file
from support.frames import encode_frames
from support.images import create_image, write_images
from support.shards import write_numbers

import recordio
from recordio import DataError, Dataset, StorageError, UsageError


@pytest.fixture
def is_case_insensitive(tmp_path):
    write_file(tmp_path / ".probe", b"")
    return (tmp_path / ".PROBE").exists()


def test_final_control_z_byte_is_preserved(tmp_path):
    candidates = (b"%d" % number for number in range(9999))
    payload = next(data for data in candidates if encode_frames([data]).endswith(b"\x1a"))
    with recordio.Writer(tmp_path / "x") as writer:
        writer.write(payload)
    assert (tmp_path / "x").read_bytes() == encode_frames([payload])


def test_shard_set_that_differs_only_in_case_requires_overwrite(tmp_path, is_case_insensitive):
    write_numbers(tmp_path / "train", 4, 2)
    if is_case_insensitive:
        with pytest.raises(UsageError, match="train-00000-of-00002"):
            write_numbers(tmp_path / "Train", 6, 2)
    write_numbers(tmp_path / "Train", 6, 2, overwrite=is_case_insensitive)
    assert len(list_visible_files(tmp_path)) == (2 if is_case_insensitive else 4)
    assert recordio.validate(tmp_path)["ok"]
    assert recordio.count(tmp_path) == (6 if is_case_insensitive else 10)


@pytest.mark.parametrize("name", ["DATA@1", "Data-00000-of-00001"])
def test_name_in_different_case_never_opens_without_manifest(tmp_path, is_case_insensitive, name):
    write_numbers(tmp_path / "data", 2, 1, class_names=["a", "b"])
    if is_case_insensitive:
        assert Dataset(tmp_path / name).class_names == ["a", "b"]
    else:
        with pytest.raises(StorageError, match=name):
            Dataset(tmp_path / name)


def test_label_rows_that_differ_only_in_case_are_duplicates(tmp_path):
    write_images(tmp_path, "Pets/Cat.jpg")
    labels = write_file(tmp_path / "labels.csv", "file,label\npets/cat.JPG,cat\nPETS/Cat.jpg,dog\n")
    with pytest.raises(DataError, match="'Pets/Cat.jpg'"):
        Dataset.from_images(tmp_path, labels=labels)


def test_resumed_conversion_detects_edit_that_preserves_size_and_modification_time(tmp_path):
    image_directory, output_directory = tmp_path / "in", tmp_path / "out"
    image_path = write_file(image_directory / "a.bmp", create_image(1, kind="BMP"))
    write_file(image_directory / "b.jpg", b"bad")
    with pytest.raises(DataError, match="b.jpg"):
        recordio.convert_images(image_directory, output_directory, shards=2)

    original_status = image_path.stat()
    image_path.write_bytes(create_image(2, kind="BMP"))
    os.utime(image_path, ns=(original_status.st_atime_ns, original_status.st_mtime_ns))
    recordio.convert_images(image_directory, output_directory, shards=2, skip_bad=True)
    expected = Dataset.from_images(image_directory, on_error="skip")[0]["image"]
    assert np.array_equal(Dataset(output_directory)[0]["image"], expected)


def test_absolute_path_in_labels_is_stored_relative_to_image_directory(tmp_path):
    write_images(tmp_path, "big dog/1.jpg")
    labels = [{"file": str(tmp_path / "big dog/1.jpg"), "label": "a"}]
    assert Dataset.from_images(tmp_path, labels=labels)[0]["filename"] == b"big dog/1.jpg"


def test_glob_has_same_case_sensitivity_as_python(tmp_path):
    write_numbers(tmp_path / "a", 2, 2)
    write_numbers(tmp_path / "Ab", 3, 1)
    assert recordio.count(tmp_path / "A*") == (5 if os.name == "nt" else 3)
