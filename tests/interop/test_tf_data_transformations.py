"""Transformations that also exist in tf.data produce the same elements."""

import re

import numpy as np
import pytest
import tensorflow as tf
from support.paths import ROOT

from recordio import Dataset

SEQUENCES = [
    list(range(start, start + length))
    for start, length in enumerate(np.random.default_rng(0).integers(1, 30, 3000))
]


def create_datasets():
    """Return a recordio dataset and a tf.data dataset, both with SEQUENCES in "tokens"."""
    rows = tf.data.Dataset.from_tensor_slices(tf.ragged.constant(SEQUENCES, tf.int64))
    return Dataset.from_arrays({"tokens": SEQUENCES}), rows.map(lambda row: {"tokens": row})


def get_tokens(elements):
    return [np.asarray(element["tokens"]).tolist() for element in elements]


@pytest.mark.parametrize("drop_remainder", [False, True])
@pytest.mark.parametrize("pad_to_boundary", [False, True])
def test_bucket_by_length_matches_tf_data(drop_remainder, pad_to_boundary):
    dataset, tf_dataset = create_datasets()
    boundaries, batch_sizes = [5, 12, 30], [16, 7, 3, 2]
    actual = dataset.bucket_by_length(
        "tokens", boundaries, batch_sizes, drop_remainder, pad_to_boundary=pad_to_boundary
    )
    expected = tf_dataset.bucket_by_sequence_length(
        lambda record: tf.size(record["tokens"]),
        boundaries,
        batch_sizes,
        pad_to_bucket_boundary=pad_to_boundary,
        drop_remainder=drop_remainder,
    )
    assert get_tokens(actual) == get_tokens(expected)


def test_unbatch_and_flat_map_match_tf_data():
    dataset, tf_dataset = (source.take(300) for source in create_datasets())
    assert get_tokens(dataset.unbatch()) == get_tokens(tf_dataset.unbatch())
    actual = dataset.flat_map(lambda record: ({"tokens": token} for token in record["tokens"][::2]))
    expected = tf_dataset.flat_map(
        lambda record: tf.data.Dataset.from_tensor_slices({"tokens": record["tokens"][::2]})
    )
    assert get_tokens(actual) == get_tokens(expected)


@pytest.mark.parametrize(("size", "stride"), [(1, 1), (4, 1), (3, 5)])
def test_windows_match_tf_data(size, stride):
    def create_windows(episode):
        steps = tf.data.Dataset.from_tensor_slices(episode["tokens"])
        windows = steps.window(size, stride, drop_remainder=True)
        return windows.flat_map(lambda window: window.batch(size))

    dataset, tf_dataset = (source.take(100) for source in create_datasets())
    expected = tf_dataset.flat_map(create_windows).map(lambda window: {"tokens": window})
    assert get_tokens(dataset.windows(size, stride=stride)) == get_tokens(expected)


def test_zip_and_concatenate_match_tf_data():
    dataset, tf_dataset = (source.take(20) for source in create_datasets())
    actual = Dataset.zip([dataset.skip(3), Dataset.concatenate([dataset.take(5), dataset])])
    expected = tf.data.Dataset.zip(tf_dataset.skip(3), tf_dataset.take(5).concatenate(tf_dataset))
    assert [get_tokens(pair) for pair in actual] == [get_tokens(pair) for pair in expected]


def test_manual_lists_every_method_of_tf_data():
    page = (ROOT / "docs/tf-data.md").read_text()
    first_column = re.findall(r"^\| (.*?) \|", page, re.MULTILINE)
    documented_names = set(re.findall(r"\w+", " ".join(first_column)))
    method_names = {name for name in dir(tf.data.Dataset) if not name.startswith("_")}
    assert method_names - documented_names == set()
