"""distribute(): the partition of each rank, padding, and resuming with a new world size."""

import itertools
import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.datasets import ORDERS, create_range, get_flat_ids, get_ids
from support.files import write_file
from support.frames import encode_frames, flip_bit
from support.protobuf_messages import serialize_example
from support.shards import write_numbered_shards

from recordio import Dataset, UsageError, Writer
from recordio.pipeline.execution.epochs import EPOCH_REGISTRY

FRAME_SIZE = 30  # bytes, for a record that contains only a small integer "i"


def get_valid_ids(batches):
    """Return the ids of the rows of `batches` that are not padding."""
    return [record_id for batch in batches for record_id in batch["i"][batch["_valid"]].tolist()]


# Partitions and padding


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("record_counts", [[10], [3], [7, 0, 1, 15]])
def test_remainder_pad_yields_equal_batch_sizes_and_each_record_once(
    tmp_path, order, record_counts
):
    dataset = ORDERS[order](Dataset(write_numbered_shards(tmp_path, record_counts)))
    batches_by_rank = [list(dataset.distribute(rank, 4).batch(2)) for rank in range(4)]
    sizes_by_rank = [[len(batch["i"]) for batch in batches] for batches in batches_by_rank]
    assert sizes_by_rank == [sizes_by_rank[0]] * 4
    record_ids = get_valid_ids(itertools.chain(*batches_by_rank))
    assert sorted(record_ids) == list(range(sum(record_counts)))


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("record_counts", [[10], [3], [7, 0, 1, 15]])
def test_remainder_drop_yields_disjoint_partitions_of_equal_size(tmp_path, order, record_counts):
    dataset = ORDERS[order](Dataset(write_numbered_shards(tmp_path, record_counts)))
    partition_size = sum(record_counts) // 4
    partitions = [
        get_flat_ids(dataset.distribute(rank, 4, remainder="drop").batch(2)) for rank in range(4)
    ]
    assert [len(partition) for partition in partitions] == [partition_size] * 4
    assert len(set(itertools.chain(*partitions))) == partition_size * 4


def test_writer_rejects_padding(tmp_path):
    dataset = create_range(5).distribute(1, 2)
    with Writer(tmp_path / "x") as writer:
        with pytest.raises(UsageError, match="padding"):
            writer.write(dataset[2])
        with pytest.raises(UsageError, match="padding"):
            writer.write_batch(dataset[:])


def test_skipped_record_does_not_change_step_count(tmp_path):
    frames = encode_frames(serialize_example(i=i) for i in range(12))
    path = write_file(tmp_path / "x", flip_bit(frames, 5 * FRAME_SIZE + 15))
    batches_by_rank = [
        list(Dataset(path, on_error="skip").distribute(rank, 3, remainder="drop").batch(1))
        for rank in range(3)
    ]
    assert [len(batches) for batches in batches_by_rank] == [4, 4, 4]
    record_ids = get_valid_ids(itertools.chain(*batches_by_rank))
    assert sorted(record_ids) == [i for i in range(12) if i != 5]


# Transformations after distribute()


def test_seed_after_distribute_raises_on_multiple_ranks():
    with pytest.raises(UsageError, match=r"seed=.*distribute\(\)"):
        list(create_range().distribute(3, 8).shuffle(seed=3))


def test_seed_after_distribute_is_allowed_on_single_rank():
    record_ids = get_ids(create_range().distribute().shuffle(seed=3))
    assert record_ids == get_ids(create_range().shuffle(seed=3))


def test_cache_after_distribute_stores_only_partition_and_padding():
    mapped_ids = []

    def record_call(record):
        mapped_ids.append(record["i"])
        return record

    dataset = create_range(5).map(record_call).distribute(1, 2).cache()
    for _ in range(3):
        assert dataset[:]["_valid"].tolist() == [True, True, False]
    assert mapped_ids == [1, 3, 4]


def test_buffer_shuffle_after_distribute_and_repeat_keeps_epochs_complete():
    datasets = [create_range(12).distribute(rank, 2).repeat().shuffle(5) for rank in range(2)]
    ids_by_rank = np.array([get_ids(dataset.take(12)) for dataset in datasets])
    first_epoch, second_epoch = ids_by_rank[:, :6], ids_by_rank[:, 6:]
    assert sorted(first_epoch.flat) == list(range(12))
    assert sorted(second_epoch.flat) == list(range(12))
    assert (first_epoch != second_epoch).any()


def test_validity_mask_is_correct_after_map_and_shuffle():
    source = Dataset.from_arrays({"i": range(5)})
    batches = [
        source.distribute(rank, 2).map(lambda record: {"i": record["i"]}).shuffle().batch(3)[0]
        for rank in range(2)
    ]
    assert sorted(get_valid_ids(batches)) == [0, 1, 2, 3, 4]


# Resuming


def simulate_training(create_dataset, runs):
    """Return the ids that all ranks read in `runs`, each resumed from the state of the previous.

    `create_dataset` takes a rank and a world size. Each run is a pair of a world size and a step
    count, which is None to finish the epoch. After each run, all ranks must have the same step
    count and the same small state.
    """
    state_json = None
    record_ids = []
    for world_size, step_count in runs:
        iterators = [iter(create_dataset(rank, world_size)) for rank in range(world_size)]
        batch_counts = set()
        for iterator in iterators:
            if state_json:
                iterator.load_state_dict(json.loads(state_json))
            batches = list(itertools.islice(iterator, step_count))
            record_ids += get_valid_ids(batches)
            batch_counts.add(len(batches))
        assert len(batch_counts) == 1
        distinct_states = {json.dumps(iterator.state_dict()) for iterator in iterators}
        assert len(distinct_states) == 1
        state_json = distinct_states.pop()
        assert len(state_json) < 1000
    return record_ids


def test_resume_with_new_batch_size_yields_each_record_once():
    iterators = [iter(create_range().shuffle().distribute(rank, 2).batch(4)) for rank in range(2)]
    record_ids = get_flat_ids(next(iterator) for iterator in iterators for _ in range(3))
    state = iterators[0].state_dict()
    for rank in range(2):
        iterator = iter(create_range().shuffle().distribute(rank, 2).batch(5))
        record_ids += get_valid_ids(iterator.load_state_dict(state))
    assert sorted(record_ids) == list(range(50))


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("is_compressed", [False, True])
def test_resume_on_more_ranks_with_smaller_batches(tmp_path, order, is_compressed):
    write_numbered_shards(tmp_path, [40, 50, 6], is_compressed)

    def create_dataset(rank, world_size):
        return ORDERS[order](Dataset(tmp_path)).distribute(rank, world_size).batch(8 // world_size)

    assert sorted(simulate_training(create_dataset, [(2, 5), (4, None)])) == list(range(96))


@given(
    record_count=st.integers(1, 40),
    order=st.sampled_from(list(ORDERS)),
    repeat_position=st.sampled_from(["before distribute", "before batch", "after batch"]),
    runs=st.lists(st.tuples(st.integers(1, 4), st.integers(0, 9)), max_size=4),
    final_world_size=st.integers(1, 4),
)
def test_each_record_is_read_once_per_repeat_for_any_sequence_of_world_sizes(
    record_count, order, repeat_position, runs, final_world_size
):
    EPOCH_REGISTRY.clear()

    def create_dataset(rank, world_size):
        dataset = ORDERS[order](Dataset.from_arrays({"i": range(record_count)}))
        if repeat_position == "before distribute":
            return dataset.repeat(3).distribute(rank, world_size).batch(2)
        if repeat_position == "before batch":
            return dataset.distribute(rank, world_size).repeat(3).batch(2)
        return dataset.distribute(rank, world_size).batch(2).repeat(3)

    record_ids = simulate_training(create_dataset, [*runs, (final_world_size, None)])
    assert Counter(record_ids) == dict.fromkeys(range(record_count), 3)


@pytest.mark.parametrize("order", ORDERS)
def test_state_stays_small_after_many_world_size_changes(order):
    def create_dataset(rank, world_size):
        dataset = ORDERS[order](Dataset.from_arrays({"i": range(60)}))
        return dataset.repeat().distribute(rank, world_size).batch(2)

    read_counts = Counter(simulate_training(create_dataset, [(2, 3), (3, 3)] * 30))
    assert len(read_counts) == 60
    assert max(read_counts.values()) - min(read_counts.values()) <= 2


# Sequentially read shards


def test_each_rank_streams_mostly_from_two_of_eight_shards(tmp_path):
    source = Dataset(write_numbered_shards(tmp_path, [100] * 8))
    dataset = source.shuffle_shards().shuffle(10).repeat()
    for rank in range(4):
        record_ids = get_ids(dataset.distribute(rank, 4).take(200))
        counts_by_shard = Counter(record_id // 100 for record_id in record_ids)
        assert sum(count for _, count in counts_by_shard.most_common(2)) >= 190


def create_mix_inputs(directory, is_compressed=True):
    """Return two buffer-shuffled datasets with disjoint ids, each of 16 shards of 100 records."""
    source = Dataset(write_numbered_shards(directory, [100] * 16, is_compressed))
    dataset = source.shuffle_shards().shuffle(10)
    return dataset, dataset.map(lambda record: {"i": record["i"] + 1600})


@pytest.mark.parametrize("repeat_target", ["nothing", "inputs", "mix"])
def test_each_rank_reads_few_shards_of_compressed_mix(tmp_path, repeat_target):
    inputs = create_mix_inputs(tmp_path)
    if repeat_target == "inputs":
        inputs = [dataset.repeat() for dataset in inputs]
    mixed = Dataset.mix(inputs)
    if repeat_target == "mix":
        mixed = mixed.repeat()
    partitions = [get_ids(mixed.distribute(rank, 8).take(380)) for rank in range(8)]
    assert len(set(itertools.chain(*partitions))) == 8 * 380
    for partition in partitions:
        assert len({record_id // 100 for record_id in partition}) <= 8  # of 32 shards


@pytest.mark.parametrize("runs", [[(3, 7), (2, None)], [(2, 100), (4, 9), (1, 3), (3, None)]])
def test_compressed_mix_resumes_with_new_world_size(tmp_path, runs):
    inputs = create_mix_inputs(tmp_path)

    def create_dataset(rank, world_size):
        return Dataset.mix(inputs, [1, 3], seed=0).distribute(rank, world_size).batch(4)

    record_ids = simulate_training(create_dataset, runs)
    assert sorted(record_ids) == sorted(get_valid_ids(create_dataset(0, 1)))


def test_mix_of_uncompressed_local_shards_is_assigned_round_robin(tmp_path):
    mixed = Dataset.mix(create_mix_inputs(tmp_path, is_compressed=False), seed=1)
    second_partition = mixed.distribute(1, 4).take(50)
    assert get_ids(mixed.take(200))[1::4] == get_ids(second_partition)
