"""The orders of shuffle() and interleave(), also in combination with batch() and repeat()."""

import numpy as np
import pytest
from support.datasets import create_range, get_flat_ids, get_ids
from support.files import write_file
from support.frames import encode_frames
from support.protobuf_messages import serialize_example

from recordio import Dataset
from recordio.kernels.permutation import hash_integers


def list_batches_by_seed(*method_names):
    """Apply the methods to ids 0 to 3, and return the batches of ids for each of 12 seeds."""
    batches_by_seed = []
    for seed in range(12):
        arguments = {"shuffle": (100, seed), "batch": (3,), "repeat": (2,)}
        dataset = create_range(4)
        for method_name in method_names:
            dataset = getattr(dataset, method_name)(*arguments[method_name])
        batches_by_seed.append(get_ids(dataset))
    return batches_by_seed


def test_shuffle_batch_repeat_ends_each_epoch_with_a_partial_batch():
    for batches in list_batches_by_seed("shuffle", "batch", "repeat"):
        assert list(map(len, batches)) == [3, 1, 3, 1]
        assert sorted(batches[0] + batches[1]) == [0, 1, 2, 3]
        assert sorted(batches[2] + batches[3]) == [0, 1, 2, 3]


def test_shuffle_repeat_batch_fills_batches_across_epochs():
    for batches in list_batches_by_seed("shuffle", "repeat", "batch"):
        ids = sum(batches, [])
        assert list(map(len, batches)) == [3, 3, 2]
        assert sorted(ids[:4]) == sorted(ids[4:]) == [0, 1, 2, 3]


def test_batch_repeat_shuffle_reorders_entire_batches():
    for batches in list_batches_by_seed("batch", "repeat", "shuffle"):
        assert sorted(batches) == [[0, 1, 2], [0, 1, 2], [3], [3]]


def test_batch_shuffle_repeat_keeps_batches_in_their_epoch():
    for batches in list_batches_by_seed("batch", "shuffle", "repeat"):
        assert sorted(batches[:2]) == sorted(batches[2:]) == [[0, 1, 2], [3]]


def test_repeat_shuffle_batch_mixes_the_epochs():
    batches_by_seed = list_batches_by_seed("repeat", "shuffle", "batch")
    for batches in batches_by_seed:
        assert list(map(len, batches)) == [3, 3, 2]
    leading_ids_by_seed = [sum(batches, [])[:4] for batches in batches_by_seed]
    assert any(len(set(leading_ids)) < 4 for leading_ids in leading_ids_by_seed)


def test_repeat_batch_shuffle_reorders_batches_that_span_epochs():
    for batches in list_batches_by_seed("repeat", "batch", "shuffle"):
        assert sorted(batches) == [[0, 1, 2], [2, 3], [3, 0, 1]]


@pytest.fixture(params=[None, 20])
def buffer_size(request):
    return request.param


def test_each_epoch_has_a_different_order(buffer_size):
    dataset = create_range(50).shuffle(buffer_size, seed=1)
    first_order, second_order = get_ids(dataset), get_ids(dataset)
    assert sorted(first_order) == sorted(second_order) == list(range(50))
    assert first_order != second_order


def test_seed_determines_the_order(buffer_size):
    dataset = create_range(50).shuffle(buffer_size, seed=1)
    orders = [get_ids(dataset) for _ in range(2)]
    assert get_ids(create_range(50).shuffle(buffer_size, seed=1)) == orders[0]
    assert get_ids(create_range(50).shuffle(buffer_size, seed=2)) not in orders


def test_set_epoch_restores_the_order_of_an_epoch(buffer_size):
    dataset = create_range(50).shuffle(buffer_size, seed=1)
    orders = [get_ids(dataset) for _ in range(2)]
    dataset.set_epoch(1)
    assert dataset[3]["i"] == orders[1][3]
    assert get_ids(dataset) == orders[1]


def test_all_epochs_have_the_same_order_without_reshuffle(buffer_size):
    ids = get_ids(create_range(50).shuffle(buffer_size, reshuffle=False).repeat(2))
    assert ids[:50] == ids[50:]
    assert ids[:50] != list(range(50))


def test_first_batch_of_sorted_data_contains_every_class():
    dataset = Dataset.from_arrays({"label": np.repeat(np.arange(10), 5000)})
    batch = next(iter(dataset.shuffle().batch(200)))
    assert len(set(batch["label"])) == 10


@pytest.mark.parametrize(("record_count", "capacity"), [(300, 1), (300, 7), (5000, 1500), (20, 50)])
def test_buffer_shuffle_matches_a_simulated_buffer(record_count, capacity):
    dataset = create_range(record_count).shuffle(capacity, seed=3)
    order_key, _ = dataset._root.derive_keys(0)
    buffer = list(range(min(capacity, record_count)))
    refill_count = record_count - len(buffer)
    expected_ids = []
    for step, slot in enumerate(hash_integers(order_key, np.arange(refill_count)) % len(buffer)):
        expected_ids.append(buffer[slot])
        buffer[slot] = step + len(buffer)

    positions = np.random.default_rng(0).integers(record_count, size=30)
    indexed_ids = dataset[positions]["i"].tolist()
    ids = get_flat_ids(dataset.batch(64))
    assert ids[:refill_count] == expected_ids
    assert sorted(ids[refill_count:]) == sorted(buffer)
    assert indexed_ids == [ids[position] for position in positions]


def test_interleave_replaces_an_exhausted_shard_with_the_next(tmp_path):
    for shard_index, ids in enumerate(([0], [10, 11, 12], [20, 21])):
        payloads = [serialize_example(i=record_id) for record_id in ids]
        write_file(tmp_path / f"part-{shard_index}", encode_frames(payloads))
    assert get_ids(Dataset(tmp_path).interleave(2)) == [0, 10, 11, 20, 12, 21]
