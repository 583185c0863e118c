"""The type of a batch's column after map() and windows()."""

import numpy as np
import pytest
from support.annotated_images import create_aligned_features, write_annotated_records
from support.files import write_file
from support.frames import encode_frames
from support.images import create_image
from support.protobuf_messages import serialize_example

from recordio import Dataset, Image, Ragged


@pytest.fixture(scope="module")
def detections(tmp_path_factory):
    path = write_annotated_records(tmp_path_factory.mktemp("detections"), 10)
    return Dataset(path, create_aligned_features(size=32))


@pytest.fixture
def documents():
    return Dataset.from_arrays({"tokens": [[1, 2], [3, 4], [5], [6, 7, 8]]})


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize(
    ("key", "function"),
    [
        ("boxes", lambda boxes: boxes / 32),
        ("boxes", lambda boxes: boxes[boxes[:, 0] < 16]),
        ("labels", lambda labels: labels - 1),
        ("labels", lambda labels: labels[:1].tolist()),
    ],
)
def test_map_keeps_per_object_column_ragged(detections, key, function, batch_size):
    dataset = detections.map(lambda record: record | {key: function(record[key])})
    batches = list(dataset.batch(batch_size))
    assert {type(batch[key]) for batch in batches} == {Ragged}
    assert {batch[key].values.dtype for batch in batches} == {detections[1][key].dtype}
    expected = [np.asarray(function(record[key])).tolist() for record in detections]
    assert [row for batch in batches for row in batch[key].tolist()] == expected


@pytest.mark.parametrize("batch_size", [1, 2])
def test_elementwise_map_keeps_equal_lengths_ragged(documents, batch_size):
    dataset = documents.map(lambda record: {"tokens": record["tokens"] + 1}).batch(batch_size)
    assert {type(batch["tokens"]) for batch in dataset} == {Ragged}


def test_map_that_appends_keeps_column_ragged(documents):
    batch = documents.map(lambda record: {"tokens": [*record["tokens"], 0]}).batch(4)[0]
    assert batch["tokens"].tolist() == [[1, 2, 0], [3, 4, 0], [5, 0], [6, 7, 8, 0]]


@pytest.mark.parametrize("batch_size", [1, 2, 4])
@pytest.mark.parametrize("length", [2, 5])
def test_map_that_pads_to_fixed_length_returns_array(documents, batch_size, length):
    dataset = documents.map(lambda record: {"tokens": np.resize(record["tokens"], length)})
    assert {batch["tokens"].shape for batch in dataset.batch(batch_size)} == {(batch_size, length)}


def test_map_that_reduces_returns_array(documents):
    batch = documents.map(lambda record: {"tokens": record["tokens"].sum()}).batch(4)[0]
    assert batch["tokens"].tolist() == [3, 7, 5, 21]


def test_map_keeps_type_of_renamed_and_nested_columns(detections):
    dataset = detections.map(
        lambda record: (record["image"], {"boxes": record["boxes"] / 32, "y": record["labels"]})
    )
    _, target = dataset.batch(4)[0]
    assert type(target["boxes"]) is Ragged
    assert type(target["y"]) is Ragged


def test_map_that_assigns_in_place_keeps_column_ragged(documents):
    def increment_tokens(record):
        record["tokens"] = record["tokens"] + 1
        return record

    assert isinstance(documents.map(increment_tokens).batch(2)[0]["tokens"], Ragged)


def test_map_on_images_of_different_sizes_batches_as_list(tmp_path):
    payloads = [serialize_example(image=create_image(size=(height, 9))) for height in (8, 16)]
    dataset = Dataset(write_file(tmp_path / "x", encode_frames(payloads)), {"image": Image()})
    batch = dataset.map(lambda record: {"image": record["image"] / 255}).batch(2)[0]
    assert [image.shape for image in batch["image"]] == [(8, 9, 3), (16, 9, 3)]


def open_episodes(directory, heights_by_episode, size=None):
    payloads = (
        serialize_example(
            camera=[create_image(seed, (height, 8)) for seed, height in enumerate(heights)]
        )
        for heights in heights_by_episode
    )
    path = write_file(directory / "x", encode_frames(payloads))
    return Dataset(path, {"camera": Image(size, many=True)})


@pytest.mark.parametrize("is_mapped", [False, True])
def test_windows_of_equal_images_are_one_array(tmp_path, is_mapped):
    dataset = open_episodes(tmp_path, [[8] * 4] * 2)
    windows = (dataset.map(dict) if is_mapped else dataset).windows(3)
    expected = open_episodes(tmp_path, [[8] * 4] * 2, size=8).windows(3)[:4]["camera"]
    assert isinstance(windows[0]["camera"], np.ndarray)
    assert isinstance(windows[:4]["camera"], np.ndarray)
    np.testing.assert_array_equal(windows[:4]["camera"], expected)


@pytest.mark.parametrize("is_mapped", [False, True])
def test_windows_of_unequal_images_are_a_list(tmp_path, is_mapped):
    heights = [[8, 8], [16, 16], [8, 16]]
    dataset = open_episodes(tmp_path, heights)
    windows = (dataset.map(dict) if is_mapped else dataset).windows(2)
    assert [[len(frame) for frame in window] for window in windows[:]["camera"]] == heights
    assert windows.padded_batch(3)[0]["camera_length_1"].tolist() == heights
