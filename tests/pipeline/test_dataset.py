"""The repr, indexing and pickling of a Dataset, and the pipelines that it rejects."""

import pickle

import numpy as np
import pytest
from support.datasets import create_range, get_ids
from support.files import write_file
from support.shards import write_numbered_shards

from recordio import Dataset, UsageError, Writer


def test_repr_shows_pipeline_and_manifest_without_reading_records(tmp_path):
    with Writer(tmp_path / "x") as writer:
        writer.write({"box": [1, 2]})
    dataset = Dataset(tmp_path).distribute(1, 2).batch(8)
    (tmp_path / "x").unlink()
    assert repr(dataset).splitlines() == [
        "<recordio Dataset.distribute(1, 2, pad).batch(8)",
        f"  {tmp_path.as_posix()}/x, 1 record",
        "    box: Fixed('int64', shape=(2,))>",
    ]


def test_repr_does_not_infer_features(tmp_path):
    dataset = Dataset(write_numbered_shards(tmp_path, [3]))
    (tmp_path / "data-00000-of-00001").unlink()
    assert "first read" in repr(dataset)


def test_repr_shows_dtype_and_shape_of_arrays():
    assert "i: int64 ()" in repr(create_range())


@pytest.fixture
def dataset(tmp_path):
    return Dataset(write_numbered_shards(tmp_path, [7, 0, 1, 15]))


@pytest.mark.parametrize(
    ("index", "expected_ids"),
    [
        (7, 7),
        (-1, 22),
        ([7, 0, 7], [7, 0, 7]),
        (slice(2, 9, 3), [2, 5, 8]),
        (np.arange(23) > 20, [21, 22]),
        ([], []),
    ],
)
def test_integers_lists_slices_and_masks_select_records(dataset, index, expected_ids):
    assert get_ids([dataset[index]]) == [expected_ids]


@pytest.mark.parametrize("index", [23, -24, [0, 23]])
def test_index_out_of_range_raises(dataset, index):
    with pytest.raises(IndexError):
        dataset[index]


def test_unpickled_pipeline_returns_the_same_record(dataset):
    unpickled_dataset = pickle.loads(pickle.dumps(dataset.shuffle().cache()))
    assert unpickled_dataset[3] == dataset.shuffle().cache()[3]


def test_infinite_repeat_of_an_empty_dataset_ends(tmp_path):
    assert list(Dataset(write_file(tmp_path / "x", b"")).shuffle().repeat().batch(2)) == []
    assert list(create_range(2).batch(3, drop_remainder=True).repeat()) == []


@pytest.mark.parametrize(
    ("transform", "pattern"),
    [
        (lambda dataset: dataset.repeat().shuffle(), r"shuffle\(\).repeat\(\)"),
        (lambda dataset: dataset.repeat().cache(), r"cache\(\).repeat\(\)"),
        (lambda dataset: dataset.batch(2).distribute(0, 2), r"before batch\(\)"),
        (lambda dataset: dataset.distribute(0, 2).distribute(0, 2), "once"),
        (
            lambda dataset: dataset.distribute(0, 2).batch(2).filter(bool),
            r"filter\(...\).distribute",
        ),
        (lambda dataset: dataset.take(3).interleave(), r"Dataset\(...\).interleave"),
        (lambda dataset: dataset.distribute(2, 2), "rank.*world_size.*got 2"),
        (lambda dataset: dataset.batch(0), "size.*got 0"),
        (lambda dataset: len(dataset.repeat()), r"len\(\).*infinite"),
        (lambda dataset: dataset.select([True]), "mask"),
        (lambda dataset: dataset.one_hot("i"), "classes="),
    ],
)
def test_invalid_pipeline_raises_before_iteration(transform, pattern):
    with pytest.raises(UsageError, match=pattern):
        transform(create_range(5))
