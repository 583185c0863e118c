"""Tests of padded_batch(cut=True)."""

import pytest
from support.datasets import create_range
from support.files import write_file
from support.frames import encode_frames
from support.protobuf_messages import serialize_example

from recordio import Dataset, UsageError, VarLen


def test_cut_truncates_values_and_lengths(tmp_path):
    payloads = [serialize_example(tokens=[1]), serialize_example(tokens=[2] * 5)]
    path = write_file(tmp_path / "x", encode_frames(payloads))
    batch = Dataset(path, {"tokens": VarLen("int64")}).padded_batch(2, length=3, cut=True)[0]
    assert batch["tokens"].tolist() == [[1, 0, 0], [2, 2, 2]]
    assert batch["tokens_length"].tolist() == [1, 3]


def test_cut_without_length_raises():
    with pytest.raises(UsageError, match="cut.*length"):
        create_range().padded_batch(2, cut=True)
