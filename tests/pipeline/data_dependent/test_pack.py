"""Tests of pack()."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.datasets import create_range

from recordio import DataError, Dataset, Ragged, UsageError


def unpack_rows(rows, key="tokens"):
    """Return the tokens of each piece in `rows`, and check the segment ids and positions."""
    pieces = []
    for row in rows:
        segment_ids = row[f"{key}_segment_ids"]
        is_padding = segment_ids == 0
        assert (np.diff(segment_ids[~is_padding]) >= 0).all()
        assert not row[key][is_padding].any()
        for segment_id in np.unique(segment_ids[~is_padding]):
            is_in_piece = segment_ids == segment_id
            assert row[f"{key}_positions"][is_in_piece].tolist() == list(range(is_in_piece.sum()))
            pieces.append(row[key][is_in_piece].tolist())
    return pieces


@pytest.mark.parametrize("is_mapped", [False, True])
def test_rows_are_full_and_contain_every_token(write_documents, draw_lengths, is_mapped):
    lengths = draw_lengths(3000, 512)
    dataset = write_documents(lengths)
    if is_mapped:
        dataset = dataset.map(lambda record: {"tokens": record["tokens"].tolist()})
    packed = dataset.pack({"tokens": 512}, too_long="split")
    tokens = np.concatenate([batch["tokens"] for batch in packed.batch(32)])
    assert len(tokens) == len(packed)
    assert (tokens > 0).mean() > 0.99
    assert np.bincount(tokens.ravel())[1:].tolist() == lengths.tolist()


@given(
    documents=st.lists(st.lists(st.integers(1, 99), max_size=20), min_size=1),
    too_long=st.sampled_from(["split", "cut"]),
    window=st.integers(1, 9),
)
def test_each_piece_has_a_distinct_segment_id(documents, too_long, window):
    column = Ragged.from_rows([np.array(document, int) for document in documents])
    dataset = Dataset.from_arrays({"tokens": column})
    packed = dataset.pack({"tokens": 8}, too_long=too_long, window=window)
    expected_pieces = []
    for document in documents:
        pieces = [document[start : start + 8] for start in range(0, len(document), 8)]
        expected_pieces += pieces if too_long == "split" else pieces[:1]
    assert sorted(unpack_rows(packed)) == sorted(expected_pieces)


def test_all_keys_have_the_same_documents_in_a_row():
    lengths = np.random.default_rng(0).integers(1, 7, (200, 2))
    columns = {
        key: [[i + 1] * length for i, length in enumerate(key_lengths)]
        for key, key_lengths in zip("xy", lengths.T, strict=True)
    }
    rows = list(Dataset.from_arrays(columns).pack({"x": 16, "y": 8}, value={"y": 0}))
    x_pieces, y_pieces = unpack_rows(rows, "x"), unpack_rows(rows, "y")
    assert [piece[0] for piece in x_pieces] == [piece[0] for piece in y_pieces]
    assert sorted(y_pieces) == columns["y"]


def test_error_for_a_long_document_names_the_record(write_documents):
    with pytest.raises(DataError, match=r"9 values in record 1 of .*too_long='split'"):
        list(write_documents([3, 9]).pack({"tokens": 8}))


def test_padding_uses_value_and_preserves_the_dtype():
    dataset = Dataset.from_arrays({"tokens": np.ones((1, 2), np.int16)})
    tokens = dataset.pack({"tokens": 4}, value=-100)[0]["tokens"]
    assert tokens.tolist() == [1, 1, -100, -100]
    assert tokens.dtype == np.int16


def test_padding_value_outside_the_dtype_raises():
    dataset = Dataset.from_arrays({"tokens": np.ones((1, 2), np.uint8)})
    with pytest.raises(UsageError, match=r"pack\(\): value .*uint8.*-100"):
        list(dataset.pack({"tokens": 4}, value=-100))


def test_empty_array_preserves_the_dtype():
    dataset = create_range(2).map(
        lambda record: {"a": np.ones(4, np.int32), "b": np.ones(record["i"], np.int32)}
    )
    assert dataset.pack({"a": 4, "b": 4})[0]["b"].dtype == np.int32


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda dataset: dataset.pack(2048), "lengths .*got 2048"),
        (lambda dataset: dataset.pack({"i": 0}), r"lengths\['i'\] .*got 0"),
        (lambda dataset: dataset.pack({"i": 8}, value={"other": 1}), "value .*other"),
        (lambda dataset: dataset.batch(2).pack({"i": 8}), "batch"),
        (lambda dataset: list(dataset.pack({"i": 8})), "'i' .*scalar"),
        (lambda dataset: list(dataset.pack({"j": 8})), "no key 'j'"),
    ],
)
def test_invalid_usage_raises(call, pattern):
    with pytest.raises(UsageError, match=rf"pack\(\): .*{pattern}"):
        call(create_range())
