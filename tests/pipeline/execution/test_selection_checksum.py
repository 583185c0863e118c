"""Detecting that a changed function or new corruption has shifted the records of a pipeline."""

import itertools
import json

import numpy as np
import pytest
from support.datasets import create_range, get_ids
from support.frames import flip_bit
from support.golden_pipelines import PIPELINES, V1, hash_elements
from support.shards import write_numbered_shards

from recordio import DataError, Dataset, ShardedWriter, UsageError

# The remedies that only the error for a mismatched selection checksum names.
SELECTION_MISMATCH = r"set_epoch\(\d+\).*'selection'"
SECOND_PAYLOAD_OFFSET = 44  # a byte in the payload of record 1, if records contain only "i"


def create_documents(modulus):
    """Return records with 1 to `modulus` tokens each."""
    return create_range(300).map(
        lambda record: {**record, "tokens": np.ones(1 + record["i"] % modulus, int)}
    )


def create_filtered_range(modulus):
    """Return the records whose id is not a multiple of `modulus`."""
    return create_range(300).filter(lambda record: record["i"] % modulus)


# Each builder returns a pipeline whose selection of records depends on `modulus`.
BUILDERS = {
    "filter": create_filtered_range,
    "filter, shuffle": lambda modulus: create_filtered_range(modulus).shuffle().batch(2),
    "filter, buffer shuffle": lambda modulus: create_filtered_range(modulus).shuffle(5),
    "filter, repeat": lambda modulus: create_filtered_range(modulus).take(6).repeat(),
    "filter, skip": lambda modulus: create_filtered_range(modulus).skip(9),
    "filter, cache": lambda modulus: create_filtered_range(modulus).cache(),
    "filter, filter": lambda modulus: create_filtered_range(modulus).filter(lambda record: True),
    "filter, mix": lambda modulus: Dataset.mix([create_range(), create_filtered_range(modulus)]),
    "filter, zip": lambda modulus: Dataset.zip([create_filtered_range(modulus)] * 2),
    "filter, concatenate": lambda modulus: Dataset.concatenate(
        [create_filtered_range(modulus)] * 2
    ),
    "filter, round-robin ranks": lambda modulus: create_filtered_range(modulus).distribute(1, 2),
    "filter, contiguous ranks": lambda modulus: (
        create_filtered_range(modulus).shuffle(5).distribute(1, 2)
    ),
    "infinite filter": lambda modulus: create_filtered_range(modulus).repeat().distribute(1, 2),
    "flat_map": lambda modulus: create_range(300).flat_map(
        lambda record: [record] * (record["i"] % modulus)
    ),
    "windows": lambda modulus: create_documents(modulus).windows(2, "tokens"),
    "pack": lambda modulus: create_documents(modulus).pack({"tokens": 8}),
    "infinite pack": lambda modulus: (
        create_documents(modulus).repeat().pack({"tokens": 8}, window=20)
    ),
    "bucket": lambda modulus: create_documents(modulus).bucket_by_length("tokens", [3], 2),
}


def save_state(dataset, step_count):
    """Return the state after `step_count` elements, round-tripped through JSON, and the iterator."""
    iterator = iter(dataset)
    list(itertools.islice(iterator, step_count))
    return json.loads(json.dumps(iterator.state_dict())), iterator


@pytest.mark.parametrize("pipeline_name", BUILDERS)
def test_changed_function_is_rejected(pipeline_name):
    state, _ = save_state(BUILDERS[pipeline_name](3), 10)
    with pytest.raises(UsageError, match=SELECTION_MISMATCH):
        iter(BUILDERS[pipeline_name](4)).load_state_dict(state)


@pytest.mark.parametrize("pipeline_name", BUILDERS)
def test_state_does_not_depend_on_prefetching(pipeline_name):
    states = []
    for prefetch in (1, 1000):
        dataset = BUILDERS[pipeline_name](3).options(prefetch=prefetch)
        dataset.set_epoch(0)
        states.append(save_state(dataset, 10)[0])
    assert states[0] == states[1]


def test_different_selection_of_equal_size_is_rejected():
    state, _ = save_state(create_range().filter(lambda record: record["i"] != 2), 10)
    with pytest.raises(UsageError, match=SELECTION_MISMATCH):
        iter(create_range().filter(lambda record: record["i"] != 3)).load_state_dict(state)


def test_selection_may_differ_after_saved_position():
    state, _ = save_state(create_range().filter(lambda record: record["i"] != 30), 10)
    dataset = create_range().filter(lambda record: record["i"] != 40)
    assert get_ids(iter(dataset).load_state_dict(state)) == [i for i in range(10, 50) if i != 40]


def test_state_without_selection_key_is_not_verified():
    state, _ = save_state(create_filtered_range(3), 10)
    del state["selection"]
    assert next(iter(create_filtered_range(4)).load_state_dict(state))["i"] == 14


@pytest.mark.parametrize("selection", ["x", [0], [0, -1], [0.5, 1], [7, 1]])
def test_malformed_selection_is_rejected(selection):
    state, _ = save_state(create_filtered_range(3), 10)
    with pytest.raises(UsageError, match="'selection'"):
        iter(create_filtered_range(3)).load_state_dict(state | {"selection": selection})


@pytest.mark.parametrize("repeat_count", [1, None])
def test_changed_function_is_rejected_after_world_size_change(repeat_count):
    def create_dataset(modulus, rank, world_size):
        return (
            create_filtered_range(modulus)
            .repeat(repeat_count)
            .distribute(rank, world_size)
            .batch(2)
        )

    states = [save_state(create_dataset(3, rank, 2), 4)[0] for rank in range(2)]
    with pytest.raises(UsageError, match=SELECTION_MISMATCH):
        iter(create_dataset(4, 2, 3)).load_state_dict(states)


def test_checksum_covers_records_read_before_world_size_change():
    state, _ = save_state(create_filtered_range(3).distribute(0, 2), 4)
    state = iter(create_filtered_range(3).distribute(2, 3)).load_state_dict(state).state_dict()
    with pytest.raises(UsageError, match=SELECTION_MISMATCH):
        iter(create_filtered_range(4).distribute(2, 3)).load_state_dict(state)


def test_finite_pipeline_has_equal_states_on_all_ranks():
    dataset = create_filtered_range(3).shuffle(5)
    states = [save_state(dataset.distribute(rank, 3).batch(2), 5)[0] for rank in range(3)]
    assert states == [states[0]] * 3


def test_new_corrupt_record_is_rejected_only_before_saved_position(tmp_path):
    create_range(200).save(tmp_path / "x")

    def create_dataset():
        return Dataset(tmp_path, on_error="skip").flat_map(lambda record: [record])

    state, _ = save_state(create_dataset(), 100)
    (path,) = tmp_path.glob("x*")
    valid_data = path.read_bytes()
    path.write_bytes(flip_bit(valid_data, len(valid_data) - 6))  # in the last record
    assert get_ids(iter(create_dataset()).load_state_dict(state)) == list(range(100, 199))
    path.write_bytes(flip_bit(valid_data, 14))  # in the first record
    with pytest.raises(UsageError, match=SELECTION_MISMATCH):
        iter(create_dataset()).load_state_dict(state)


def write_random_records(directory, compression, shard_count=1):
    """Write 600 incompressible records of about 2 kB each, and return the shard paths."""
    with ShardedWriter(directory / "x", shard_count, compression=compression) as writer:
        for index in range(600):
            writer.write({"i": index, "payload": np.random.default_rng(index).bytes(2000)})
    return sorted(directory.glob("x*"))


def overwrite_with_zeros(path, offset, byte_count=9000):
    data = path.read_bytes()
    path.write_bytes(data[:offset] + bytes(byte_count) + data[offset + byte_count :])


@pytest.mark.parametrize("cycle_length", [1, 2])
def test_corrupt_range_that_shifts_records_is_rejected_only_before_saved_position(
    tmp_path, cycle_length
):
    def create_dataset():
        return Dataset(tmp_path, on_error="skip").interleave(cycle_length, 3)

    paths = write_random_records(tmp_path, "gzip", 2)
    state, iterator = save_state(create_dataset(), 100)
    expected = get_ids(itertools.islice(iterator, 20))
    iterator.close()
    overwrite_with_zeros(paths[0], 400_000)
    resumed_iterator = iter(create_dataset()).load_state_dict(state)
    assert get_ids(itertools.islice(resumed_iterator, 20)) == expected
    resumed_iterator.close()
    overwrite_with_zeros(paths[0], 20_000)
    with pytest.raises(UsageError, match=SELECTION_MISMATCH):
        iter(create_dataset()).load_state_dict(state)


@pytest.mark.parametrize(
    ("compression", "deleted_pattern"),
    [
        pytest.param("gzip", None, id="gzip"),
        pytest.param(None, ".recordio-*", id="no manifest"),
        pytest.param(None, ".*.index", id="no index"),
    ],
)
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_zip_raises_if_corrupt_range_shifts_records(
    tmp_path, compression, deleted_pattern, is_shuffled
):
    (path,) = write_random_records(tmp_path, compression)
    overwrite_with_zeros(path, 500_000)
    if deleted_pattern:
        for metadata_path in tmp_path.glob(deleted_pattern):
            metadata_path.unlink()
    inputs = [Dataset(tmp_path, on_error="skip"), create_range(600)]
    if is_shuffled:
        inputs = [dataset.shuffle(seed=1) for dataset in inputs]
    pairs = Dataset.zip(inputs)
    with pytest.raises(DataError, match="dataset 0") as exception_info:
        for left, right in pairs:
            assert left["i"] == right["i"]
    assert exception_info.value.kind == "alignment"


@pytest.mark.parametrize("is_indexed", [False, True])
def test_zip_skips_pair_with_corrupt_record(tmp_path, is_indexed):
    if is_indexed:
        create_range(20).save(tmp_path / "data")
    else:
        write_numbered_shards(tmp_path, [20])
    (path,) = tmp_path.glob("data*")
    path.write_bytes(flip_bit(path.read_bytes(), SECOND_PAYLOAD_OFFSET))
    pairs = Dataset.zip([Dataset(tmp_path, on_error="skip"), create_range(20)])
    id_pairs = [(left["i"], right["i"]) for left, right in pairs]
    assert id_pairs == [(i, i) for i in range(20) if i != 1]


@pytest.mark.parametrize(
    "drop_skipped_records",
    [lambda dataset: dataset.batch(4), lambda dataset: dataset.filter(lambda record: True)],
    ids=["batch", "filter"],
)
def test_zip_raises_if_input_has_dropped_corrupt_record(tmp_path, drop_skipped_records):
    create_range(20).save(tmp_path / "x")
    (path,) = tmp_path.glob("x*")
    path.write_bytes(flip_bit(path.read_bytes(), SECOND_PAYLOAD_OFFSET))
    inputs = [Dataset(tmp_path, on_error="skip"), create_range(20)]
    with pytest.raises(DataError, match=r"batch\(\).*filter\(\)") as exception_info:
        list(Dataset.zip([drop_skipped_records(dataset) for dataset in inputs]))
    assert exception_info.value.kind == "alignment"


def read_golden_cases():
    """Return, by pipeline name, a stored "state" and the hash of the elements after it ("rest")."""
    return json.loads((V1.parent / "v2/stages.json").read_text())


@pytest.mark.parametrize("pipeline_name", read_golden_cases())
def test_golden_state_with_selection_or_version_2_resumes(pipeline_name):
    case = read_golden_cases()[pipeline_name]
    iterator = iter(PIPELINES[pipeline_name]()).load_state_dict(case["state"])
    assert hash_elements(iterator) == case["rest"]
