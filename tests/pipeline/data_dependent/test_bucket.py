"""Tests of bucket_by_length()."""

import itertools

import pytest
from support.datasets import create_range

from recordio import UsageError


def test_distribute_pads_with_entire_batches(write_documents, draw_lengths):
    dataset = write_documents(draw_lengths(50, 64)).bucket_by_length("tokens", [4, 9], [8, 4, 2])
    batches_by_rank = [list(dataset.distribute(rank, 4)) for rank in range(4)]
    assert len({len(batches) for batches in batches_by_rank}) == 1
    all_batches = itertools.chain.from_iterable(batches_by_rank)
    valid_ids = [i for batch in all_batches for i in batch["i"][batch["_valid"]]]
    assert sorted(valid_ids) == list(range(50))


def test_pad_to_boundary_pads_to_the_maximum_length_of_the_bucket(write_documents):
    documents = write_documents([1, 5, 2, 8])
    dataset = documents.bucket_by_length("tokens", [4, 9], 2, pad_to_boundary=True)
    assert [batch["tokens"].shape for batch in dataset] == [(2, 3), (2, 8)]


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        (([4], [4], 8), r"key .*got \[4\]"),
        (("i", 4, 8), "boundaries .*got 4"),
        (("i", [4, 2], 8), r"boundaries .*got \[4, 2\]"),
        (("i", [4], [8]), r"batch_sizes .*got \[8\]"),
    ],
)
def test_invalid_arguments_raise(arguments, pattern):
    with pytest.raises(UsageError, match=rf"bucket_by_length\(\): {pattern}"):
        create_range().bucket_by_length(*arguments)
