"""Dataset.concatenate(): its order, checkpoints, lazy scanning and argument checks."""

import itertools

import numpy as np
import pytest
from support.datasets import create_range, get_flat_ids, get_ids
from support.files import write_file
from support.images import write_class_directories
from support.shards import write_numbered_shards

from recordio import DataError, Dataset, UsageError


def create_id_range(start, stop):
    return Dataset.from_arrays({"i": np.arange(start, stop)})


def get_first_ids(elements, count):
    return get_ids(itertools.islice(elements, count))


def get_valid_ids(elements):
    return get_ids(element for element in elements if element["_valid"])


def add_logging_filter(dataset, scanned_ids):
    """Add a filter that accepts every record, and appends its id to `scanned_ids`."""

    def log_record(record):
        scanned_ids.append(record["i"])
        return True

    return dataset.filter(log_record)


@pytest.fixture(params=["uncompressed", "gzip"])
def create_dataset(request, tmp_path):
    """A factory for ids 0 to 29, from unindexed shards, a filter, arrays and empty inputs."""
    directory = write_numbered_shards(tmp_path, [4, 0, 7], request.param == "gzip")

    def concatenate_inputs(reorder_shards=lambda dataset: dataset):
        empty = create_range(0)
        shards = reorder_shards(Dataset(directory))
        filtered_range = create_range(20).filter(lambda record: record["i"] > 10)
        inputs = [empty, shards, empty, empty, filtered_range, create_id_range(20, 30), empty]
        return Dataset.concatenate(inputs)

    return concatenate_inputs


def test_inputs_are_yielded_in_order(create_dataset):
    assert get_ids(iter(create_dataset())) == list(range(30))


def test_length_is_the_sum_of_input_lengths(create_dataset):
    assert len(create_dataset()) == 30


def test_empty_inputs_yield_nothing():
    assert list(Dataset.concatenate([create_range(0), create_range(0)])) == []


def test_indexing_selects_from_all_inputs(create_dataset):
    assert create_dataset()[[29, 0, 11, 10, -10]]["i"].tolist() == [29, 0, 11, 10, 20]


def test_batches_span_inputs():
    dataset = Dataset.concatenate([create_id_range(0, 3), create_id_range(3, 5)])
    assert get_ids(dataset.batch(2)) == [[0, 1], [2, 3], [4]]


@pytest.mark.parametrize("buffer_size", [None, 8])
def test_shuffle_has_the_same_order_as_for_one_dataset(create_dataset, buffer_size):
    ids = get_ids(create_dataset().shuffle(buffer_size))
    assert ids == get_ids(create_range(30).shuffle(buffer_size))


def test_filter_and_repeat_apply_to_all_inputs(create_dataset):
    odd_records = create_dataset().filter(lambda record: record["i"] % 2)
    assert get_flat_ids(odd_records.repeat(2).batch(4)) == list(range(1, 30, 2)) * 2


def test_dataset_used_twice_is_shuffled_differently():
    ids = get_ids(Dataset.concatenate([create_range(20).shuffle()] * 2))
    assert ids[:20] != ids[20:]


def test_set_epoch_selects_the_order_of_that_epoch(create_dataset):
    reference_dataset = create_dataset(Dataset.shuffle)
    dataset = create_dataset(Dataset.shuffle)
    ids_by_epoch = [get_ids(reference_dataset) for _ in range(3)]
    dataset.set_epoch(2)
    assert get_ids(dataset) == ids_by_epoch[2]
    assert ids_by_epoch[2] != ids_by_epoch[0]


def test_iteration_resumes_at_every_position(create_dataset):
    iterator = iter(create_dataset().shuffle(5))
    expected_ids = get_ids(create_dataset().shuffle(5))
    for position in range(30):
        resumed_iterator = iter(create_dataset().shuffle(5)).load_state_dict(iterator.state_dict())
        assert get_ids(resumed_iterator) == expected_ids[position:]
        next(iterator)


def test_state_with_another_input_order_raises():
    inputs = [create_range(5), create_range(9).take(7)]
    state = iter(Dataset.concatenate(inputs)).state_dict()
    with pytest.raises(UsageError):
        iter(Dataset.concatenate(inputs[::-1])).load_state_dict(state)


@pytest.mark.parametrize("position", [0, 3, 7, 15])
@pytest.mark.parametrize(
    "reorder_shards", [lambda dataset: dataset, Dataset.shuffle, Dataset.shuffle_shards]
)
def test_resume_with_another_world_size_yields_each_record_once(
    create_dataset, reorder_shards, position
):
    iterators = [iter(create_dataset(reorder_shards).distribute(rank, 2)) for rank in range(2)]
    ids = []
    for iterator in iterators:
        ids += get_valid_ids(itertools.islice(iterator, position))
    state = iterators[0].state_dict()
    for rank in range(3):
        dataset = create_dataset(reorder_shards).distribute(rank, 3)
        ids += get_valid_ids(iter(dataset).load_state_dict(state))
    assert sorted(ids) == list(range(30))


def test_last_input_may_be_infinite():
    dataset = Dataset.concatenate([create_id_range(5, 7), create_range(3).repeat()])
    assert get_first_ids(dataset, 9) == [5, 6, 0, 1, 2, 0, 1, 2, 0]


def test_ranks_partition_the_inputs_before_an_infinite_input():
    dataset = Dataset.concatenate([create_id_range(10, 110), create_range(10).repeat()]).shuffle(4)
    assert max(get_first_ids(dataset.distribute(1, 2), 20)) >= 10


def test_unindexed_shards_of_a_later_input_are_not_read_early(tmp_path):
    inputs = [
        Dataset(write_numbered_shards(tmp_path / name, [3, 3], compressed=True)) for name in "ab"
    ]
    write_file(tmp_path / "b" / "data-00000-of-00002", b"corrupt")
    assert get_ids(iter(Dataset.concatenate(inputs).take(6))) == list(range(6))


def test_filter_scans_no_further_than_the_requested_position():
    scanned_ids = []
    dataset = add_logging_filter(create_range(1000), scanned_ids)
    Dataset.concatenate([create_range(4), dataset, dataset])[6]
    assert max(scanned_ids) == 2


def test_completed_inputs_are_not_scanned_again():
    scanned_ids = []
    dataset = add_logging_filter(create_range(200).shuffle(), scanned_ids)
    get_flat_ids(iter(Dataset.concatenate([dataset] * 8).batch(10).options(threads=1, prefetch=1)))
    assert len(scanned_ids) <= 2 * 8 * 200


@pytest.mark.parametrize(
    ("create_argument", "pattern"),
    [
        (lambda: [], "datasets.*got none"),
        (lambda: None, "datasets.*got NoneType"),
        (lambda: create_range(), "datasets.*got Dataset"),
        (lambda: "shards", r"datasets.*got \[?str"),
        (lambda: [create_range(), "shards"], r"datasets.*got \[Dataset.*str\]"),
        (lambda: iter([create_range()]), "datasets.*got list_iterator"),
        (
            lambda: [create_range(), create_range().repeat(), create_range()],
            r"datasets\[1\] is infinite",
        ),
        (
            lambda: [create_range(), create_range().distribute(0, 2)],
            r"datasets\[1\] is already distributed",
        ),
    ],
)
def test_invalid_datasets_argument_raises(create_argument, pattern):
    with pytest.raises(UsageError, match=pattern):
        Dataset.concatenate(create_argument())


@pytest.fixture
def datasets_with_different_classes(tmp_path):
    write_class_directories(tmp_path / "a", 0, "cat", "dog")
    write_class_directories(tmp_path / "b", 50, "ant", "cat")
    return [Dataset.from_images(tmp_path / name) for name in "ab"]


def test_different_class_names_raise(datasets_with_different_classes):
    with pytest.raises(DataError, match=r"concatenate\(\).*class_names="):
        Dataset.concatenate(datasets_with_different_classes)


def test_explicit_class_names_override_those_of_the_inputs(datasets_with_different_classes):
    class_names = ["ant", "cat", "dog"]
    dataset = Dataset.concatenate(datasets_with_different_classes, class_names=class_names)
    assert dataset.class_names == class_names


@pytest.mark.parametrize("method_name", ["concatenate", "mix"])
def test_calling_the_static_method_on_an_instance_raises(method_name):
    with pytest.raises(UsageError, match=rf"Dataset.{method_name}\(\[a, b\]\)"):
        getattr(create_range(), method_name)([create_range()])


@pytest.mark.parametrize("combine_datasets", [Dataset.concatenate, Dataset.mix])
def test_string_as_class_names_raises(combine_datasets):
    with pytest.raises(UsageError, match="class_names.*got 'cat'"):
        combine_datasets([create_range()], class_names="cat")


@pytest.mark.parametrize("is_concatenated", [False, True])
def test_ranks_partition_an_infinite_mix_whose_epochs_require_a_scan(is_concatenated):
    odd_records = create_range(20).shuffle().filter(lambda record: record["i"] % 2).repeat()
    dataset = Dataset.mix([odd_records, odd_records])
    if is_concatenated:
        dataset = Dataset.concatenate([dataset])
    ids = get_first_ids(dataset.shuffle(4).distribute(1, 2), 30)
    assert [record_id % 2 for record_id in ids] == [1] * 30
