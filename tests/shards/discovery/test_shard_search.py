"""Which files a directory, a glob or a list of paths resolves to."""

import gzip
import json
import os

import pytest
from support.datasets import get_ids, read_sorted_ids
from support.files import create_symlink, write_file
from support.frames import encode_frames, flip_bit
from support.images import create_image
from support.protobuf_messages import serialize_example
from support.shards import write_named_shards, write_numbered_shards, write_numbers

import recordio
from recordio import DataError, Dataset, StorageError, UsageError

# ArrayRecord files use the Riegeli format.
RIEGELI_DATA = bytes.fromhex("83af70d10d884a3f0000000000000000400000000000000091bac23c9287e1a9") * 9


def list_ignored_names(source):
    ignored_files = recordio.validate(source)["passed_over"]
    return sorted(os.path.basename(entry["file"]) for entry in ignored_files)


@pytest.mark.parametrize("extension", [".tfrecord", ".bin"])
@pytest.mark.parametrize("pattern", ["", "*", "*.*"])
def test_shard_names_can_start_with_underscore(tmp_path, extension, pattern):
    stems = ["_0", "__", "ab", "_temporary/0/ab"]
    write_named_shards(tmp_path, *(stem + extension for stem in stems))
    write_file(tmp_path / "_SUCCESS", b"")
    assert read_sorted_ids(tmp_path / pattern) == [0, 1, 2]
    assert recordio.validate(tmp_path / pattern)["records"] == 3


@pytest.mark.parametrize("name", ["data.json", "README", "photo.jpg", "notes.txt.gz"])
def test_shard_is_detected_by_content(tmp_path, name):
    write_named_shards(tmp_path, "a.tfrecord", name)
    write_file(tmp_path / "other.json", "{}")
    write_file(tmp_path / "other.jpg", create_image())
    assert read_sorted_ids(tmp_path) == [0, 1]


@pytest.mark.parametrize("marker_name", ["DONE", "train_$folder$"])
def test_empty_marker_beside_subdirectories_is_ignored(tmp_path, marker_name):
    write_named_shards(tmp_path, "day1/x", "day2/x")
    write_file(tmp_path / marker_name, b"")
    assert read_sorted_ids(tmp_path) == [0, 1]


def test_nested_shard_directories_require_glob(tmp_path):
    write_named_shards(tmp_path, "dt=1/x.tfrecord", "dt=1/late/x.tfrecord")
    with pytest.raises(UsageError, match=r"dt=1, .*dt=1/late\. .*\*\*"):
        Dataset(tmp_path)
    assert read_sorted_ids(tmp_path / "**") == [0, 1]
    assert read_sorted_ids(tmp_path / "dt=*") == [0, 1]
    assert recordio.validate(tmp_path)["problem_counts"] == {"mixed_sets": 1}


@pytest.mark.parametrize("pattern", ["**", "**/*", "**/*.tfrecord", "**/**", "*/**"])
def test_recursive_glob_reads_each_record_once(tmp_path, pattern):
    write_named_shards(tmp_path, "a/b/x.tfrecord", "a/c/x.tfrecord", "_temporary/a/x.tfrecord")
    assert read_sorted_ids(tmp_path / pattern) == [0, 1]


def test_overlapping_sources_are_read_once(tmp_path, caplog):
    write_named_shards(tmp_path, "a.tfrecord", "b.tfrecord")
    assert read_sorted_ids([tmp_path, tmp_path / "a*", tmp_path / "b.tfrecord"]) == [0, 1]
    assert "read once" in caplog.text


def test_file_listed_twice_is_read_twice(tmp_path):
    write_named_shards(tmp_path, "a.tfrecord", "b.tfrecord")
    assert read_sorted_ids([tmp_path / "a.tfrecord"] * 2) == [0, 0]


def test_symlinks_do_not_duplicate_shards(tmp_path):
    write_named_shards(tmp_path, "day1/a.tfrecord", "day2/a.tfrecord")
    create_symlink(tmp_path / "latest", "day2")
    create_symlink(tmp_path / "day1/parent", "..")
    create_symlink(tmp_path / "day1/alias.tfrecord", "a.tfrecord")
    assert read_sorted_ids(tmp_path) == [0, 1]
    assert list_ignored_names(tmp_path) == ["a.tfrecord", "alias.tfrecord", "parent"]


def test_shards_of_one_set_can_link_to_same_file(tmp_path):
    write_named_shards(tmp_path, "blobs/1")
    write_file(tmp_path / "set/README", "text")
    for shard_index in range(2):
        create_symlink(tmp_path / f"set/x-0000{shard_index}-of-00002", "../blobs/1")
    assert read_sorted_ids(tmp_path / "set") == [0, 0]


@pytest.mark.parametrize("suffix", [".bak", ".gz", "~", ".1", ".~1~", "_old", ".orig.gz"])
def test_copy_beside_original_raises(tmp_path, suffix):
    write_named_shards(tmp_path, "x.tfrecord", f"x.tfrecord{suffix}")
    with pytest.raises(DataError, match="copy of x.tfrecord"):
        Dataset(tmp_path)
    assert read_sorted_ids(tmp_path / "*.tfrecord") == [0]


@pytest.mark.parametrize("shard_name", ["x.tfrecord", "part-00000", "x-00000-of-00001", "x.gz"])
def test_files_of_other_formats_are_ignored_and_reported(tmp_path, shard_name):
    write_named_shards(tmp_path, shard_name)
    other_files = {
        "model.ckpt": bytes(range(256)) * 9,
        "vocab": "caf\xe9\n".encode() * 30,
        "clip.mp4": b"\0\0\0\x18ftypmp42" + bytes(200),
        "words.txt.gz": gzip.compress(b"some words, and more words"),
        "stats.csv-00000-of-00001": b"count,mean\n3,0.5\n",
    }
    for name, content in other_files.items():
        write_file(tmp_path / name, content)
    assert read_sorted_ids(tmp_path) == [0]
    assert recordio.validate(tmp_path)["ok"]
    assert list_ignored_names(tmp_path) == sorted(other_files)


@pytest.mark.parametrize(
    ("valid_name", "corrupt_name"),
    [("a.tfrecord", "b.tfrecord"), ("part-1", "part-22"), ("a.bin", "b.bin"), ("train", "val")],
)
@pytest.mark.parametrize("content", [bytes(99), b"version https://git-lfs.github.com/spec/v1\n"])
def test_corrupt_file_named_like_shard_is_reported(tmp_path, valid_name, corrupt_name, content):
    write_named_shards(tmp_path, valid_name)
    write_file(tmp_path / corrupt_name, content)
    (problem,) = recordio.validate(tmp_path)["problems"]
    assert problem["file"].endswith(corrupt_name)
    with pytest.raises(DataError):
        read_sorted_ids(tmp_path / "*")


def test_file_with_corrupt_first_frame_is_detected_by_later_frame(tmp_path):
    write_named_shards(tmp_path, "first")
    frames = encode_frames([serialize_example(i=1), serialize_example(i=2)])
    write_file(tmp_path / "second", flip_bit(frames, 2))
    assert read_sorted_ids(tmp_path, on_error="skip") == [0, 2]


def test_error_identifies_array_record_format(tmp_path):
    path = write_file(tmp_path / "toy-train.array_record-00000-of-00001", RIEGELI_DATA)
    splits = [{"name": "train", "shardLengths": ["3"]}]
    info = {"name": "toy", "fileFormat": "array_record", "splits": splits}
    write_file(tmp_path / "dataset_info.json", json.dumps(info))
    for source in (path, tmp_path):
        with pytest.raises(DataError, match="ArrayRecord") as error_info:
            len(Dataset(source))
        assert "repair" not in str(error_info.value)
        assert recordio.validate(source)["problem_counts"] == {"not_tfrecord": 1}
    write_file(tmp_path / "standalone/data.array_record", RIEGELI_DATA)
    with pytest.raises(StorageError, match="ArrayRecord"):
        Dataset(tmp_path / "standalone")


@pytest.mark.parametrize(
    ("valid_name", "unreadable_name", "content"),
    [
        ("cats", "dogs", flip_bit(encode_frames([bytes(20_000)] * 2), 1)),
        ("alpha.bin", "beta.bin", b"Access denied"),
        ("a.tfrecord", "b.tfrecord.xz", b"\xfd7zXZ" + bytes(40)),
        ("a.tfrecord", "b.tfrecord_.gstmp", encode_frames([b"x"])),
        ("day1/a.tfrecord", "day2", None),
    ],
    ids=["corrupt", "error response", "archive", "partial download", "dangling symlink"],
)
def test_unreadable_data_is_never_ignored(tmp_path, valid_name, unreadable_name, content):
    write_named_shards(tmp_path, valid_name)
    if content is None:
        create_symlink(tmp_path / unreadable_name, "/nonexistent/target")
    else:
        write_file(tmp_path / unreadable_name, content)
    with pytest.raises(recordio.Error, match=unreadable_name):
        list(recordio.read_records(tmp_path))


@pytest.mark.parametrize("pattern", ["", "**"])
def test_auxiliary_files_of_other_tools_are_ignored(tmp_path, pattern):
    temporary_files = ["_tmp/x", "beam-temp-x-1f/x", "incomplete.AB_1.0.0/x"]
    tensorboard_log = "logs/events.out.tfevents.1.h"
    write_named_shards(tmp_path, "x-00000-of-00001", *temporary_files, tensorboard_log)
    write_file(tmp_path / "idx_files/x-00000-of-00001", "0 30\n")
    write_file(tmp_path / "tools/1.0.0/notes.txt", "old")
    write_file(tmp_path / "tools/1.1.0/notes.txt", "new")
    assert read_sorted_ids(tmp_path / pattern) == [0]


@pytest.mark.parametrize("pattern", ["", "**"])
def test_multiple_version_directories_raise(tmp_path, pattern):
    write_named_shards(tmp_path, "1.0.0/x", "1.1.0/x")
    with pytest.raises(UsageError, match="versions 1.0.0, 1.1.0"):
        Dataset(tmp_path / pattern)


@pytest.mark.parametrize("pattern", ["", "**"])
def test_date_directories_are_not_versions(tmp_path, pattern):
    write_named_shards(tmp_path, "2024.01.01/x", "2024.01.02/x")
    assert read_sorted_ids(tmp_path / pattern) == [0, 1]


@pytest.fixture
def incomplete_set(tmp_path):
    """The directory of a set of four shards that lacks the third."""
    write_numbered_shards(tmp_path, [1, 1, 1, 1])
    (tmp_path / "data-00002-of-00004").unlink()
    return tmp_path


@pytest.mark.parametrize("pattern", ["data*", "", "data@4"])
def test_missing_shard_requires_allow_partial(incomplete_set, pattern):
    with pytest.raises(DataError, match="data-00002-of-00004"):
        Dataset(incomplete_set / pattern)
    assert get_ids(Dataset(incomplete_set / pattern, allow_partial=True)) == [0, 1, 3]


def test_glob_can_select_part_of_set(incomplete_set):
    assert get_ids(Dataset(incomplete_set / "data-0000[01]-of-00004")) == [0, 1]


def test_explicit_files_are_read_in_list_order(incomplete_set):
    assert get_ids(Dataset(sorted(incomplete_set.iterdir(), reverse=True))) == [3, 1, 0]


@pytest.fixture
def two_split_directory(tmp_path):
    write_numbers(tmp_path / "train.tfrecord", 3, 1)
    write_numbers(tmp_path / "val.tfrecord", 2, 1)
    return tmp_path


def test_error_for_unmatched_glob_lists_directory(two_split_directory):
    with pytest.raises(StorageError, match="train.tfrecord-00000"):
        Dataset(two_split_directory / "tran*")


def test_multiple_splits_require_split_argument(two_split_directory):
    with pytest.raises(UsageError, match="train, val.*split="):
        Dataset(two_split_directory)


def test_error_for_misspelled_split_suggests_name(two_split_directory):
    with pytest.raises(UsageError, match="Did you mean 'val'"):
        Dataset(two_split_directory, split="vall")


def test_split_argument_selects_one_split(two_split_directory):
    assert len(Dataset(two_split_directory, split="val")) == 2


def test_count_includes_all_splits(two_split_directory):
    assert recordio.count(two_split_directory) == 5


def test_sets_with_different_shard_counts_raise(tmp_path):
    write_numbered_shards(tmp_path, [1, 1])
    write_numbered_shards(tmp_path, [1, 1, 1])
    with pytest.raises(DataError, match="-of-00002, -of-00003") as error_info:
        Dataset(tmp_path)
    assert error_info.value.kind == "mixed_sets"


def test_spark_output_directory_is_readable(tmp_path):
    files = {
        "part-00000-abc.tfrecord": encode_frames([serialize_example(i=0)]),
        "part-00001-abc.tfrecord": b"",
        "part-00002-abc.tfrecord.gz": gzip.compress(encode_frames([serialize_example(i=1)])),
        "_SUCCESS": b"",
        ".part-00000-abc.tfrecord.crc": b"crc",
    }
    for name, content in files.items():
        write_file(tmp_path / name, content)
    assert get_ids(Dataset(tmp_path)) == [0, 1]
    assert recordio.validate(tmp_path)["ok"]


@pytest.mark.parametrize("pattern", ["", "data@2", "d*"])
def test_brackets_in_existing_directory_name_are_literal(tmp_path, pattern):
    directory = write_numbered_shards(tmp_path / "run[1]", [2, 2])
    assert len(Dataset(directory / pattern)) == 4
