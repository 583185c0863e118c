"""batch() and padded_batch() of rows that differ in length."""

import numpy as np
import pytest
from support.files import write_file
from support.frames import encode_frames
from support.protobuf_messages import serialize_example
from support.shards import write_records

from recordio import Dataset, Fixed, UsageError, VarLen


def test_length_by_key_pads_rows_of_equal_length(tmp_path):
    payloads = [serialize_example(ids=[1, 2], other=[3] * length, y=0) for length in (1, 2)]
    write_file(tmp_path / "without_manifest/x", encode_frames(payloads))
    datasets = [
        Dataset(tmp_path / "without_manifest"),
        Dataset(write_records(tmp_path / "with_manifest", [{"ids": [1, 2], "y": 0}] * 2)),
        Dataset.from_arrays({"ids": [[1, 2]] * 2, "y": [0, 0]}),
        Dataset.from_arrays({"ids": [[1, 2]] * 2, "y": [0, 0]}).map(dict),
    ]
    for dataset in datasets:
        (batch,) = dataset.padded_batch(2, length={"ids": 4}, value=-1)
        assert batch["ids"].tolist() == [[1, 2, -1, -1]] * 2
        assert batch["ids_length"].tolist() == [2, 2]
        assert batch["y"].shape == (2,)


def test_padding_value_for_a_scalar_key_is_ignored():
    dataset = Dataset.from_arrays({"ids": [[1], [1, 2]], "label": np.array([3, 4])})
    (batch,) = dataset.padded_batch(2, length=4, value={"ids": 0, "label": -100})
    assert batch["label"].tolist() == [3, 4]
    assert batch["ids"].shape == (2, 4)


@pytest.fixture
def nested_dataset():
    dataset = Dataset.from_arrays({"target": [[1], [2, 3]]})
    return dataset.map(lambda record: ({"inputs": record}, 0))


def test_keys_of_a_nested_dict_are_padded(nested_dataset):
    features, _ = nested_dataset.padded_batch(2, value={"target": -1})[0]
    assert features["inputs"]["target"][0].tolist() == [1, -1]


def test_misspelled_key_of_a_nested_dict_gets_a_suggestion(nested_dataset):
    with pytest.raises(UsageError, match="Did you mean 'target'"):
        list(nested_dataset.padded_batch(2, value={"targets": -1}))


def test_scalar_length_does_not_pad_a_fixed_spec(tmp_path):
    payloads = [serialize_example(box=[1, 2], ids=[3] * length) for length in (1, 2)]
    write_file(tmp_path / "x", encode_frames(payloads))
    dataset = Dataset(tmp_path, {"box": Fixed("int64", 2), "ids": VarLen("int64")})
    assert dataset.padded_batch(2, length=4)[0]["box"].shape == (2, 2)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"value": {"targets": -100}}, "Did you mean 'target'"),
        ({"length": {"targets": 4}}, "Did you mean 'target'"),
        ({"value": 0.5}, "value=0.5"),
        ({"value": {"target": b""}}, "must be a number; got b''"),
        ({"length": -1}, "length.*got -1"),
    ],
)
def test_invalid_padding_options_raise(options, pattern):
    with pytest.raises(UsageError, match=pattern):
        list(Dataset.from_arrays({"target": [[1], [2, 3]]}).padded_batch(2, **options))


@pytest.fixture
def documents():
    return Dataset.from_arrays({"tokens": [[1], [2, 3], []], "i": [0, 1, 2]})


def test_batch_returns_a_ragged_column_for_ragged_rows(documents):
    for dataset in (documents, documents.map(dict)):
        assert dataset.batch(3)[0]["tokens"].offsets.tolist() == [0, 1, 3, 3]


def test_padded_batch_pads_rows_and_adds_their_lengths(documents):
    for dataset in (documents, documents.map(dict)):
        batch = dataset.padded_batch(3, length=3, value=-1)[0]
        assert batch.keys() == {"i", "tokens", "tokens_length"}
        assert batch["tokens"].tolist() == [[1, -1, -1], [2, 3, -1], [-1] * 3]
        assert batch["tokens_length"].tolist() == [1, 2, 0]


def test_row_longer_than_length_raises(documents):
    with pytest.raises(UsageError, match="'tokens'.*more than"):
        documents.padded_batch(3, length=1)[0]


def test_arrays_returned_by_map_are_padded(documents):
    dataset = documents.map(lambda record: {"tokens": record["tokens"] * 2})
    assert dataset.padded_batch(2)[0]["tokens"].tolist() == [[2, 0], [4, 6]]


def test_batch_of_unequal_arrays_suggests_padded_batch(documents):
    with pytest.raises(UsageError, match="padded_batch"):
        documents.map(lambda record: {"ones": np.ones(record["i"])}).batch(2)[0]
