"""Tests of flat_map() and unbatch()."""

import numpy as np
import pytest
from support.annotated_images import assert_same_columns
from support.datasets import create_range, get_ids

from recordio import UsageError


def test_flat_map_accepts_a_generator_with_rng():
    def repeat_record(record, rng):
        for _ in range(record["i"]):
            yield {"i": record["i"], "number": rng.random()}

    dataset = create_range(4).flat_map(repeat_record)
    first_epoch, second_epoch = list(dataset), list(dataset)
    assert get_ids(first_epoch) == [1, 2, 2, 3, 3, 3]
    assert len({element["number"] for element in first_epoch + second_epoch}) == 12


def test_each_output_has_a_distinct_seed():
    dataset = create_range(3).flat_map(lambda record: ["a", "b", "c"])
    assert len(set(dataset.map(lambda element, rng: rng.random()))) == 9


def test_outputs_share_no_dict_or_array():
    def yield_overlapping_views(record):
        steps = np.arange(3)
        for start in range(2):
            record["steps"] = steps[start : start + 2]
            yield record

    def add_one_to_steps(element):
        element["steps"] += 1
        return element["steps"].tolist()

    dataset = create_range(1).flat_map(yield_overlapping_views).map(add_one_to_steps)
    assert list(dataset) == [[1, 2], [2, 3]]


def test_function_that_returns_a_dict_raises():
    with pytest.raises(UsageError, match=r"flat_map\(\): function .*got dict.*unbatch"):
        list(create_range(3).flat_map(lambda record: record))


def test_unbatch_inverts_batch(write_documents):
    dataset = write_documents([1, 0, 3, 2, 5])
    assert_same_columns(dataset.batch(2).unbatch().batch(3), dataset.batch(3))


def test_unbatch_of_a_scalar_raises(write_documents):
    with pytest.raises(UsageError, match="'i' is a scalar"):
        list(write_documents([2, 2]).unbatch())


def test_unbatch_of_distributed_batches_raises():
    with pytest.raises(UsageError, match="unbatch.*distribute"):
        create_range().distribute(0, 2).batch(2).unbatch()
