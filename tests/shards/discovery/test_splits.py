"""The `split` argument: detection of split names in paths, and TFDS slice expressions."""

import json

import pytest
from support.datasets import get_ids, read_sorted_ids
from support.files import create_symlink, write_file
from support.shards import write_named_shards, write_numbered_shards

import recordio
from recordio import DataError, Dataset, UsageError, Writer


def test_split_name_without_delimiter_is_ambiguous(tmp_path):
    write_named_shards(tmp_path, "train00.tfrecord", "trainab.tfrecord", "testab.tfrecord")
    with pytest.raises(UsageError, match=r"trainab.tfrecord.*train\*"):
        Dataset(tmp_path, split="train")
    assert read_sorted_ids(tmp_path / "train*") == [0, 1]


@pytest.mark.parametrize("split", ["train", "test"])
def test_conflicting_file_and_directory_names_are_ambiguous(tmp_path, split):
    names = ["train/cat.tfrecord", "train/test_tube.tfrecord", "test/cat.tfrecord"]
    write_named_shards(tmp_path, *names)
    with pytest.raises(UsageError, match="test_tube"):
        Dataset(tmp_path, split=split)


def test_trainval_is_not_part_of_train(tmp_path):
    names = ["training/train.record", "training/trainval.record", "training/val.record"]
    write_named_shards(tmp_path, *names)
    assert read_sorted_ids(tmp_path, split="train") == [0]


def test_file_name_selects_split_if_directory_names_two(tmp_path):
    names = ["train_val/train.record", "train_val/val.record", "test/test.record"]
    write_named_shards(tmp_path, *names)
    assert read_sorted_ids(tmp_path, split="train") == [0]
    assert read_sorted_ids(tmp_path, split="val") == [1]


def test_partition_column_with_other_values_is_not_split(tmp_path):
    write_named_shards(tmp_path, "arm=control/x", "arm=test/x")
    assert read_sorted_ids(tmp_path) == [0, 1]


@pytest.mark.parametrize(("column", "split"), [("split", "extra"), ("stage", "test")])
def test_partition_column_can_define_splits(tmp_path, column, split):
    write_named_shards(tmp_path, f"{column}=train/x", f"{column}={split}/x")
    assert read_sorted_ids(tmp_path, split=split) == [1]


def test_symlinks_from_other_splits_do_not_remove_shards(tmp_path):
    write_named_shards(tmp_path, "all/0.tfrecord", "train/city/1.tfrecord", "val/2.tfrecord")
    create_symlink(tmp_path / "train/city/0.tfrecord", "../../all/0.tfrecord")
    create_symlink(tmp_path / "mini", "train/city")
    create_symlink(tmp_path / "test", "val")
    expected = {"train": [0, 1], "val": [2], "test": [2], "all": [0, 1, 2]}
    assert {split: read_sorted_ids(tmp_path, split=split) for split in expected} == expected


IDS_BY_SLICE = {
    "data[:95%]": range(22),
    "data[95%:]": range(22, 23),
    "data[5:9]": range(5, 9),
    "data[-3:] + data[:2]": [20, 21, 22, 0, 1],
    "data[2shard]": [7],
    "data[:1shard]": range(7),
    "all": range(23),
}


@pytest.mark.parametrize("split", IDS_BY_SLICE)
@pytest.mark.parametrize("compressed", [False, True])
def test_every_reader_applies_slice(tmp_path, split, compressed):
    source = write_numbered_shards(tmp_path / "input", [7, 0, 1, 15], compressed)
    expected_ids = list(IDS_BY_SLICE[split])
    dataset = Dataset(source, split=split)
    assert get_ids(dataset) == expected_ids
    assert len(dataset) == len(expected_ids)
    assert recordio.count(source, split=split) == len(expected_ids)
    for pipeline in (dataset.shuffle(), dataset.shuffle_shards().interleave(2).shuffle(4)):
        assert sorted(get_ids(pipeline)) == sorted(expected_ids)
    examples = recordio.read_examples(source, split=split)
    assert [example["i"][0] for example in examples] == expected_ids
    recordio.reshard(source, tmp_path / "output/x", split=split, shards=2)
    assert get_ids(Dataset(tmp_path / "output")) == expected_ids


def test_all_uses_split_order_of_tfds_metadata(tmp_path):
    split_names = ["train", "test", "validation"]
    write_named_shards(tmp_path, *(f"x-{name}.tfrecord-00000-of-00001" for name in split_names))
    splits = [{"name": name, "shardLengths": ["1"]} for name in split_names]
    write_file(tmp_path / "dataset_info.json", json.dumps({"name": "x", "splits": splits}))
    assert get_ids(Dataset(tmp_path, split="all")) == [0, 1, 2]


def test_sum_accepts_empty_slice_and_all(tmp_path):
    write_numbered_shards(tmp_path, [4])
    assert get_ids(Dataset(tmp_path, split="data[:0%]+data[50%:]")) == [2, 3]
    assert get_ids(Dataset(tmp_path, split="all+data[:1]")) == [0, 1, 2, 3, 0]


@pytest.fixture
def corrupt_directory(tmp_path):
    """A directory with one file of 1,000 records, of which several in the first half are zeroed."""
    path = tmp_path / "train.tfrecord"
    with Writer(path) as writer:
        writer.write_batch({"i": list(range(1000))})
    data = path.read_bytes()
    path.write_bytes(data[:2000] + bytes(700) + data[2700:])
    return tmp_path


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("split", "first_id", "last_id"), [("train[:500]", 0, 499), ("train[500:]", 500, 999)]
)
def test_corruption_does_not_shift_slice_bounds(corrupt_directory, split, first_id, last_id):
    ids = get_ids(Dataset(corrupt_directory, split=split, on_error="skip"))
    assert ids[0] == first_id
    assert ids[-1] == last_id
    examples = recordio.read_examples(corrupt_directory, split=split, on_error="skip")
    assert [example["i"][0] for example in examples] == ids


@pytest.mark.filterwarnings("ignore")
def test_slice_of_corrupt_file_requires_manifest(corrupt_directory):
    for sidecar in corrupt_directory.glob(".recordio-*"):
        sidecar.unlink()
    with pytest.raises(DataError, match="slice needs the record count"):
        Dataset(corrupt_directory, split="train[:500]", on_error="skip")


def test_checkpoint_of_different_slice_is_rejected(tmp_path):
    write_numbered_shards(tmp_path, [10])
    state = iter(Dataset(tmp_path, split="data[:5]")).state_dict()
    iter(Dataset(tmp_path, split="data[:5]")).load_state_dict(state)
    iterator = iter(Dataset(tmp_path, split="data[5:]"))
    with pytest.raises(UsageError, match="(another|different) dataset"):
        iterator.load_state_dict(state)


@pytest.mark.parametrize("split", ["data[:101%]", "data[3]", "data[:11]", "data[4:2]", "data+"])
def test_invalid_slice_raises(tmp_path, split):
    write_numbered_shards(tmp_path, [10])
    with pytest.raises(UsageError):
        Dataset(tmp_path, split=split)
