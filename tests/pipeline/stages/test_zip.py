"""Tests of Dataset.zip()."""

import pytest
from support.datasets import create_range
from support.files import write_file
from support.frames import encode_frames
from support.protobuf_messages import serialize_example

from recordio import Dataset, Fixed, UsageError, VarLen


def write_documents(directory, count):
    """Return a dataset in which record `i` has `i + 1` tokens."""
    payloads = [serialize_example(i=i, tokens=[1] * (i + 1)) for i in range(count)]
    features = {"i": Fixed("int64"), "tokens": VarLen("int64")}
    return Dataset(write_file(directory / "x", encode_frames(payloads)), features)


def test_zip_ends_with_the_shortest_input(tmp_path):
    dataset = Dataset.zip([create_range(3).repeat(), write_documents(tmp_path, 4)])
    numbers, documents = dataset.batch(9)[0]
    assert numbers["i"].tolist() == [0, 1, 2, 0]
    assert documents["tokens"].lengths.tolist() == [1, 2, 3, 4]


def test_inputs_shuffled_with_the_same_seed_stay_aligned():
    seeds = {"a": 0, "b": 0, "c": 1}
    dataset = Dataset.zip({name: create_range().shuffle(seed=seed) for name, seed in seeds.items()})
    for batch in dataset.batch(50).repeat(2):
        assert (batch["a"]["i"] == batch["b"]["i"]).all()
        assert (batch["a"]["i"] != batch["c"]["i"]).any()


def test_each_part_has_the_validity_mask(tmp_path):
    dataset = Dataset.zip([create_range(3), write_documents(tmp_path, 3)]).distribute(1, 2)
    assert [part["_valid"].tolist() for part in dataset.batch(2)[0]] == [[True, False]] * 2
    mapped = dataset.map(lambda pair: {"i": pair[0]["i"]})
    assert [element["_valid"] for element in mapped] == [True, False]
    with pytest.raises(UsageError, match="_valid"):
        list(dataset.map(lambda pair: pair[0]["i"]))


def test_zip_called_on_an_instance_raises():
    dataset = create_range()
    with pytest.raises(UsageError, match="zip"):
        dataset.zip([dataset])
