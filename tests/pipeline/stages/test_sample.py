"""Tests of sample()."""

import collections

import numpy as np
import pytest
from support.datasets import create_range

from recordio import Dataset, UsageError


def test_classes_are_balanced_by_default():
    labels = [b"rare"] * 10 + [b"common"] * 990
    dataset = Dataset.from_arrays({"label": labels}).sample(count=4000)
    first_epoch, second_epoch = (
        batch["label"].tolist() for _ in range(2) for batch in dataset.batch(4000)
    )
    assert 1850 < first_epoch.count(b"rare") < 2150
    assert first_epoch != second_epoch


def test_frequencies_follow_the_weights():
    counts = collections.Counter(create_range(4).sample([0, 1, 3, 0], count=4000)[:]["i"].tolist())
    assert counts.keys() == {1, 2}
    assert 2850 < counts[2] < 3150


def test_each_draw_of_an_element_has_a_distinct_seed():
    numbers = create_range(2).map(lambda record, rng: rng.random())
    assert len(set(numbers.sample([1, 1], count=20))) == 20


@pytest.mark.parametrize(
    "call",
    [
        lambda dataset: dataset.sample([1, 2]),
        lambda dataset: dataset.shuffle().sample(np.ones(50)),
        lambda dataset: dataset.sample(key="lable"),
    ],
    ids=["too few weights", "weights after shuffle", "unknown key"],
)
def test_invalid_usage_raises(call):
    with pytest.raises(UsageError, match="sample"):
        call(create_range())
