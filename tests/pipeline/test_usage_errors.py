"""Invalid arguments of `Dataset` methods raise a `UsageError` that names the parameter and value."""

import numpy as np
import pytest

from recordio import Dataset, UsageError

SPLIT_FRACTIONS = {"train": 0.5, "val": 0.5}


@pytest.fixture
def dataset():
    tokens = [np.arange(length) for length in (1, 2, 3, 4)]
    return Dataset.from_arrays({"label": np.arange(4)}).map(
        lambda record: {**record, "tokens": tokens[record["label"]]}
    )


@pytest.mark.parametrize(
    ("call", "expected_message"),
    [
        (lambda d: d.cache(True), r"cache\(\): folder must be .*; got True"),
        (lambda d: d.pack(8), r"pack\(\): lengths must be .*; got 8"),
        (lambda d: d.one_hot(10), r"one_hot\(\): key must be a str.*; got 10"),
        (lambda d: d.one_hot("label", 4, "x"), r"one_hot\(\): dtype must be .*; got 'x'"),
        (lambda d: d.split(SPLIT_FRACTIONS, stratify="y"), r"split\(\): stratify='y' is not a key"),
        (lambda d: d.sample(key="y"), r"sample\(\): key='y' is not a key"),
        (lambda d: d.sample(key=3), r"sample\(\): key must be a str.*; got 3"),
        (lambda d: Dataset.mix([d, d], ["a", "b"]), r"mix\(\): weights .*; got \['a', 'b'\]"),
        (lambda d: d.bucket_by_length("tokens", [2], [1, 2, 3]), r"batch_sizes .*got \[1, 2, 3\]"),
    ],
)
def test_error_names_parameter_and_value(dataset, call, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        call(dataset)


@pytest.mark.parametrize("method_name", ["zip", "concatenate", "mix"])
def test_separate_datasets_are_rejected(dataset, method_name):
    with pytest.raises(UsageError, match=rf"as in Dataset\.{method_name}\(\[a, b\]\)"):
        getattr(Dataset, method_name)(dataset, dataset)


def test_local_cache_rejects_path(tmp_path):
    with pytest.raises(UsageError, match="local_cache must be True or False; got 'cache'"):
        Dataset(tmp_path, local_cache="cache")


def test_from_npy_rejects_list_of_columns_and_empty_source(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((2, 3)))
    with pytest.raises(UsageError, match=r"columns must be a dict .*; got \['x'\]"):
        Dataset.from_npy(tmp_path / "x.npy", ["x"])
    with pytest.raises(UsageError, match="source must have files"):
        Dataset.from_npy({})


@pytest.mark.parametrize(
    "add_padding",
    [
        lambda d: d.padded_batch(2, value="a"),
        lambda d: d.padded_batch(2, length=4, value=b"a"),
        lambda d: d.padded_batch(2, length={"tokens": 4}, value="a"),
        lambda d: d.bucket_by_length("tokens", [3], 2, value="a"),
    ],
)
def test_string_padding_value_is_rejected_for_numeric_keys(dataset, add_padding):
    with pytest.raises(UsageError, match=r"value must be a number.*'tokens'.*; got b?'a'"):
        list(add_padding(dataset))


def test_string_padding_value_applies_only_to_string_keys(dataset):
    # The first batch has only empty lists of words, whose type is unknown.
    dataset = dataset.map(lambda record: {**record, "words": [b"w"] * int(record["label"] == 2)})
    _, batch = dataset.padded_batch(2, value=b"a")
    assert batch["words"].tolist() == [[b"w"], [b"a"]]
    assert batch["tokens"].tolist() == [[0, 1, 2, 0], [0, 1, 2, 3]]
