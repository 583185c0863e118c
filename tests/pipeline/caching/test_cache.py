"""Tests of cache(), in memory and on disk."""

import gc
import os

import numpy as np
import pytest
from support.datasets import create_range, get_ids

from recordio import Dataset


@pytest.fixture(params=["in memory", "on disk"])
def cache_directory(tmp_path, request):
    return tmp_path if request.param == "on disk" else None


def add_array_and_bytes(record):
    return {**record, "array": np.full((2, 2), record["i"]), "bytes": b"%d" % record["i"] * 300}


def create_cached_batches(function, cache_directory):
    return create_range(40).map(function).cache(cache_directory).shuffle().batch(8)


def test_modifying_a_batch_does_not_change_the_cache(cache_directory):
    dataset = create_cached_batches(add_array_and_bytes, cache_directory)
    for _ in range(3):
        for batch in dataset:
            assert (batch["array"][:, 1, 1] == batch["i"]).all()
            assert batch["bytes"][0] == b"%d" % batch["i"][0] * 300
            batch["array"][:] = -1


def test_each_record_is_computed_once(cache_directory):
    mapped_ids = []

    def record_call(record):
        mapped_ids.append(record["i"])
        return add_array_and_bytes(record)

    dataset = create_cached_batches(record_call, cache_directory)
    for _ in range(3):
        list(dataset)
    assert sorted(mapped_ids) == list(range(40))


def test_cache_leaves_no_file_in_the_directory(tmp_path, cache_directory):
    dataset = create_cached_batches(add_array_and_bytes, cache_directory)
    for _ in range(3):
        list(dataset)
    if os.name == "nt":  # a temporary file has a name until it is closed
        del dataset
        gc.collect()
    assert os.listdir(tmp_path) == []


def test_earlier_shuffle_has_the_same_order_in_every_epoch(cache_directory):
    ids = get_ids(create_range(30).shuffle().cache(cache_directory).repeat(3))
    assert ids == ids[:30] * 3


def test_ragged_batches_are_cached(cache_directory):
    tags = [[b"a"], [b"b", b"c"], [b"d"]]
    dataset = Dataset.from_arrays({"tags": tags}).batch(2).cache(cache_directory)
    for _ in range(2):
        assert [batch["tags"].tolist() for batch in dataset] == [tags[:2], tags[2:]]
