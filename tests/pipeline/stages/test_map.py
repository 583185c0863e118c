"""map(): its order, its random generator, the validity mask, and exceptions in functions."""

import random
import time

import numpy as np
import pytest
from support.datasets import create_range
from support.files import write_file
from support.shards import write_numbered_shards

from recordio import Dataset, UsageError


@pytest.fixture
def distributed_batches():
    """The batches of rank 0. Only rank 1 has padding, in its last batch."""
    return create_range(5).distribute(0, 2).batch(2)


def test_map_that_drops_the_validity_mask_raises(distributed_batches):
    with pytest.raises(UsageError, match=r"map\(\).*'_valid'"):
        next(iter(distributed_batches.map(lambda batch: (batch["i"], batch["i"]))))


@pytest.mark.parametrize(
    "function",
    [
        lambda batch: (batch["i"], batch["_valid"] * 1.0),
        lambda batch: (batch, 0),
        lambda batch: batch,
    ],
)
def test_map_may_return_the_validity_mask_in_any_form(distributed_batches, function):
    assert len(list(distributed_batches.map(function))) == 2


def test_batch_returned_by_map_is_not_a_dict_subclass(distributed_batches):
    batch, _ = next(iter(distributed_batches.map(lambda batch: (batch, 0))))
    assert type(batch) is dict


@pytest.mark.parametrize(("record_count", "remainder"), [(4, "pad"), (5, "drop")])
def test_map_may_drop_the_validity_mask_if_no_rank_has_padding(record_count, remainder):
    dataset = create_range(record_count).distribute(0, 2, remainder)
    assert list(dataset.map(lambda record: record["i"])) == [0, 2]


@pytest.mark.parametrize("method_name", ["map", "filter"])
def test_exception_in_a_function_names_its_record(tmp_path, method_name):
    dataset = Dataset(write_numbered_shards(tmp_path, [7, 15])).shuffle()
    with pytest.raises(ZeroDivisionError) as exception_info:
        list(getattr(dataset, method_name)(lambda record: 1 / int(record["i"] - 9)))
    (note,) = exception_info.value.__notes__
    assert note.startswith(f"{method_name}()")
    assert f"record 2 of {tmp_path.as_posix()}/data-00001-of-00002" in note


def test_exception_in_a_function_names_the_origin_for_other_sources(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((2, 3)))
    write_file(tmp_path / "a.txt", "one")
    for dataset, expected_origin in (
        (create_range().batch(4), "the batch that starts with record 0 of the arrays"),
        (Dataset.from_npy(tmp_path / "a.npy"), "a.npy"),
        (Dataset.from_lines(tmp_path / "a.txt"), "a.txt"),
        (Dataset.from_files(tmp_path / "a.txt"), "a.txt"),
    ):
        with pytest.raises(KeyError) as exception_info:
            list(dataset.map(lambda element: element["absent"]))
        assert expected_origin in exception_info.value.__notes__[0]


def draw_integer(record, rng):
    """Return the id and a random integer, after a delay that makes tasks finish out of order."""
    time.sleep(random.random() / 2000)
    return record["i"], rng.integers(1 << 40)


def create_draws(seed=4):
    return create_range(60).map(draw_integer, seed=seed)


def test_map_preserves_the_order():
    assert [record_id for record_id, _ in iter(create_draws())] == list(range(60))


def test_draws_differ_for_each_record_and_epoch():
    dataset = create_draws()
    draws = {draw for _ in range(2) for _, draw in iter(dataset)}
    assert len(draws) == 120


def test_draws_depend_on_the_seed_and_not_on_the_thread_count():
    expected = list(iter(create_draws()))
    assert list(iter(create_draws().options(threads=5))) == expected
    assert list(iter(create_draws(seed=5))) != expected


def test_tuple_items_are_batched_separately():
    ids, _ = create_draws().batch(4)[0]
    assert ids.tolist() == [0, 1, 2, 3]
