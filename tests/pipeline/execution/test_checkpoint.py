"""Resuming with state_dict() and load_state_dict(), and rejecting incompatible states."""

import numpy as np
import pytest
from support.datasets import ORDERS, create_range, get_flat_ids, get_ids
from support.files import write_file
from support.frames import encode_frames
from support.images import create_image, write_images
from support.protobuf_messages import serialize_example
from support.shards import write_numbered_shards

from recordio import Dataset, Fixed, Image, Ragged, UsageError


@pytest.mark.parametrize("order", ORDERS)
def test_resume_at_large_position_yields_complete_epoch(tmp_path, order):
    source = Dataset(write_numbered_shards(tmp_path, [500, 500]))
    dataset = ORDERS[order](source).repeat().batch(10)
    state = iter(dataset).state_dict() | {"position": 10**9}
    iterator = iter(dataset).load_state_dict(state)
    assert sorted(get_flat_ids(next(iterator) for _ in range(100))) == list(range(1000))


def test_resume_reproduces_random_crops(tmp_path):
    payloads = [serialize_example(i=i, image=create_image(i)) for i in range(6)]
    path = write_file(tmp_path / "x", encode_frames(payloads))
    features = {"i": Fixed("int64"), "image": Image(8, crop="random", flip=True)}

    def create_dataset():
        return Dataset(path, features).shuffle().repeat(3).batch(2)

    iterator = iter(create_dataset())
    first_batches = [next(iterator) for _ in range(4)]
    state = iterator.state_dict()
    resumed_iterator = iter(create_dataset().options(threads=3)).load_state_dict(state)
    remaining_batches = list(iterator)
    for expected, actual in zip(remaining_batches, resumed_iterator, strict=True):
        np.testing.assert_array_equal(actual["image"], expected["image"])
    all_batches = first_batches + remaining_batches
    assert len({image.tobytes() for batch in all_batches for image in batch["image"]}) == 18


def test_next_epoch_follows_resumed_epoch():
    dataset = Dataset.from_arrays({"i": range(20)}).shuffle()
    resumed_dataset = Dataset.from_arrays({"i": range(20)}).shuffle()
    list(dataset)
    state = iter(dataset).state_dict()
    iter(resumed_dataset).load_state_dict(state)
    assert get_ids(resumed_dataset) == get_ids(dataset)


@pytest.fixture
def original_iterator(tmp_path):
    """An iterator that has yielded two of its five batches."""
    source = Dataset(write_numbered_shards(tmp_path / "original", [5, 5]))
    iterator = iter(source.shuffle(seed=1).batch(2))
    for _ in range(2):
        next(iterator)
    return iterator


@pytest.fixture
def copy_directory(tmp_path):
    """A second directory with the shards that `original_iterator` reads."""
    return write_numbered_shards(tmp_path / "copy", [5, 5])


def test_state_resumes_on_same_data_in_another_directory(original_iterator, copy_directory):
    state = original_iterator.state_dict()
    expected = get_ids(original_iterator)
    dataset = Dataset(copy_directory).shuffle(seed=1).batch(2)
    assert len(expected) == 3
    assert get_ids(iter(dataset).load_state_dict(state)) == expected


def test_state_of_different_pipeline_is_rejected(original_iterator, copy_directory):
    dataset = Dataset(copy_directory).shuffle(seed=2).batch(2)
    with pytest.raises(UsageError, match=r"(?s)seed=1.*seed=2"):
        iter(dataset).load_state_dict(original_iterator.state_dict())


def test_state_of_different_data_is_rejected(original_iterator, copy_directory):
    state = original_iterator.state_dict()
    payloads = [serialize_example(i=i) for i in range(5)]
    write_file(copy_directory / "data-00001-of-00002", encode_frames(payloads))
    with pytest.raises(UsageError) as exception_info:
        iter(Dataset(copy_directory).shuffle(seed=1).batch(2)).load_state_dict(state)
    assert state["data"] in str(exception_info.value)


def test_empty_dict_is_rejected(copy_directory):
    with pytest.raises(UsageError, match=r"\bstate_dict\(\)"):
        iter(Dataset(copy_directory)).load_state_dict({})


@pytest.mark.parametrize(
    ("changes", "invalid_key"),
    [
        ({"world": None}, "world"),
        ({"world": [0, 2]}, "world"),
        ({"world": [3]}, "world"),
        ({"world": ["3", 2]}, "world"),
        ({"world": [3, None]}, "world"),
        ({"origin": "x"}, "origin"),
        ({"origin": [0, [[0, 2, 1, 1]]]}, "origin"),
        ({"origin": [5, None]}, "origin"),
        ({"position": 7}, "position"),
        ({"position": 7, "world": [4, 2]}, "position"),
        ({"position": 10**30}, "position"),
        ({"version": "1"}, "version"),
    ],
)
def test_state_with_invalid_value_is_rejected(changes, invalid_key):
    dataset = create_range(10).distribute(0, 2).repeat(2).batch(2)
    with pytest.raises(UsageError, match=invalid_key):
        iter(dataset).load_state_dict(iter(dataset).state_dict() | changes)


@pytest.mark.parametrize(
    ("slice_dataset", "expected"),
    [
        pytest.param(lambda dataset: dataset.take(4), range(24), id="take"),
        pytest.param(lambda dataset: dataset.skip(1), range(6, 48), id="skip"),
    ],
)
def test_slice_of_batches_resumes_with_new_world_size_and_batch_size(slice_dataset, expected):
    def create_iterator(rank, world_size, batch_size):
        return iter(slice_dataset(create_range(48).distribute(rank, world_size).batch(batch_size)))

    iterators = [create_iterator(rank, world_size=2, batch_size=3) for rank in range(2)]
    record_ids = get_flat_ids(next(iterator) for iterator in iterators)
    state = iterators[0].state_dict()
    for rank in range(3):
        iterator = create_iterator(rank, world_size=3, batch_size=2)
        record_ids += get_flat_ids(iterator.load_state_dict(state))
    assert sorted(record_ids) == list(expected)


FILE_SOURCES = {
    "npy": lambda directory: Dataset.from_npy(directory / "x.npy"),
    "lines": lambda directory: Dataset.from_lines(directory / "x.txt"),
    "files": lambda directory: Dataset.from_files(directory / "*.jpg"),
    "images": Dataset.from_images,
}


@pytest.mark.parametrize("source_name", FILE_SOURCES)
def test_file_source_resumes_on_copy_and_rejects_different_data(tmp_path, source_name):
    def create_dataset(directory_name, record_count):
        file_names = [f"{index}.jpg" for index in range(record_count)]
        directory = write_images(tmp_path / directory_name, *file_names)
        np.save(directory / "x.npy", np.arange(record_count))
        write_file(directory / "x.txt", "line\n" * record_count)
        return FILE_SOURCES[source_name](directory).shuffle()

    iterator = iter(create_dataset("original", 5))
    next(iterator)
    state = iterator.state_dict()
    resumed_iterator = iter(create_dataset("copy", 5)).load_state_dict(state)
    np.testing.assert_equal(list(resumed_iterator), list(iterator))
    with pytest.raises(UsageError) as exception_info:
        iter(create_dataset("longer", 6)).load_state_dict(state)
    assert state["data"] in str(exception_info.value)


@pytest.mark.parametrize(
    "create_column",
    [
        lambda: [[b"ab", b"cd" * 9], [b"ef"]],
        lambda: Ragged(Ragged.from_rows([[1], [2, 3], [4]]), np.array([0, 2, 3])),
    ],
    ids=["lists of bytes", "nested Ragged"],
)
def test_source_with_nested_column_resumes(create_column):
    iterator = iter(Dataset.from_arrays({"x": create_column()}))
    next(iterator)
    resumed_iterator = iter(Dataset.from_arrays({"x": create_column()}))
    assert len(list(resumed_iterator.load_state_dict(iterator.state_dict()))) == 1
