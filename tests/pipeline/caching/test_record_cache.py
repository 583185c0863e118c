"""With random crops, cache() stores the decoded images and crops them again in each epoch."""

import numpy as np
import pytest
from support.annotated_images import (
    assert_same_columns,
    create_aligned_features,
    encode_image,
    write_annotated_records,
)
from support.datasets import get_ids
from support.files import write_file
from support.frames import encode_frames
from support.images import create_image
from support.protobuf_messages import serialize_example

from recordio import Dataset, Fixed, Image, UsageError
from recordio.pipeline.caching import element_store

RANDOM_CROP = {"size": 32, "crop": "random", "flip": True}


def darken_image(record):
    return {"image": record["image"] // 2}


def has_zero_or_several_boxes(record):
    return len(record["boxes"]) != 1


# Each function builds a pipeline, and calls `cache` where the cache belongs.
PIPELINES = {
    "only cache": lambda dataset, cache: cache(dataset),
    "before shuffle": lambda dataset, cache: cache(dataset).shuffle().batch(4),
    "before repeat": lambda dataset, cache: cache(dataset).repeat(2).batch(4),
    "after batch": lambda dataset, cache: cache(dataset.batch(4)),
    "after map": lambda dataset, cache: cache(dataset.map(darken_image)),
    "after skip and take": lambda dataset, cache: cache(dataset.skip(4).take(6)).batch(4),
    "after filter": lambda dataset, cache: cache(dataset.filter(has_zero_or_several_boxes)),
    "after cache": lambda dataset, cache: cache(cache(dataset)).batch(4),
    "after distribute": lambda dataset, cache: cache(dataset.distribute(1, 2)).batch(4),
}


def open_with_random_crops(path, **crop_options):
    return Dataset(path, create_aligned_features(**RANDOM_CROP | crop_options))


@pytest.mark.parametrize("is_on_disk", [False, True])
@pytest.mark.parametrize("pipeline_name", PIPELINES)
def test_each_epoch_equals_the_uncached_epoch(
    tmp_path, decoded_image_indices, pipeline_name, is_on_disk
):
    path = write_annotated_records(tmp_path)
    cache_directory = tmp_path / "cache" if is_on_disk else None
    build_pipeline = PIPELINES[pipeline_name]
    uncached = build_pipeline(open_with_random_crops(path), lambda dataset: dataset)
    cached = build_pipeline(
        open_with_random_crops(path), lambda dataset: dataset.cache(cache_directory)
    )
    for epoch in range(3):
        expected = list(uncached)
        decoded_image_indices.clear()
        assert_same_columns(cached, expected)
        if epoch == 0:
            assert decoded_image_indices
        elif pipeline_name == "after filter":  # new crops make it accept some uncached records
            assert len(decoded_image_indices) < 8
        else:
            assert not decoded_image_indices


@pytest.mark.parametrize("raw_shape", [None, (8, 8, 3)])
def test_small_images_of_one_size_equal_the_uncached_images(tmp_path, raw_shape):
    images = np.random.default_rng(0).integers(0, 256, (300, 8, 8, 3), np.uint8)
    payloads = [
        serialize_example(image=pixels.tobytes() if raw_shape else encode_image(pixels), i=i)
        for i, pixels in enumerate(images)
    ]
    path = write_file(tmp_path / "x", encode_frames(payloads))
    features = {"image": Image(8, crop="shift", raw=raw_shape), "i": Fixed("int64")}
    uncached = Dataset(path, features).shuffle().batch(64)
    cached = Dataset(path, features).cache().shuffle().batch(64)
    for _ in range(3):
        assert_same_columns(cached, uncached)


def test_modifying_a_record_does_not_change_the_cache(tmp_path):
    dataset = Dataset(write_annotated_records(tmp_path), create_aligned_features(flip=True)).cache()
    for _ in range(2):
        for record in dataset:
            assert record["image"].any()
            assert record["labels"].all()
            record["image"][:] = 0
            record["labels"][:] = 0


def test_empty_cache_resumes_exactly_from_the_state_of_a_filled_one(tmp_path):
    path = write_annotated_records(tmp_path, kind="JPEG")
    dataset, new_dataset = (
        open_with_random_crops(path).cache().shuffle().repeat(3).batch(4) for _ in range(2)
    )
    iterator = iter(dataset)
    for _ in range(6):
        next(iterator)
    assert_same_columns(iter(new_dataset).load_state_dict(iterator.state_dict()), iterator)


def test_earlier_shuffle_is_replayed_with_new_crops(tmp_path):
    features = create_aligned_features(**RANDOM_CROP) | {"number": Fixed("int64")}
    dataset = Dataset(write_annotated_records(tmp_path), features).shuffle().cache().batch(15)
    (first_batch,) = dataset
    (second_batch,) = dataset
    assert (first_batch["number"] == second_batch["number"]).all()
    has_other_crop = (first_batch["moved"] != second_batch["moved"]).any((1, 2))
    assert has_other_crop.all()


def test_each_input_of_a_concatenation_is_cached(tmp_path, decoded_image_indices):
    inputs = [
        open_with_random_crops(write_annotated_records(tmp_path / str(size)), size=size)
        for size in (8, 16)
    ]
    dataset = Dataset.concatenate(inputs).cache()
    expected_shapes = [record["image"].shape for record in dataset]
    decoded_image_indices.clear()
    assert [record["image"].shape for record in dataset] == expected_shapes
    assert not decoded_image_indices


def test_corrupt_records_are_skipped_in_every_epoch(tmp_path):
    image = create_image()
    payloads = [serialize_example(image=image if i % 3 else image[:500], i=i) for i in range(9)]
    path = write_file(tmp_path / "x", encode_frames(payloads))
    features = {"image": Image(**RANDOM_CROP), "i": Fixed("int64")}
    dataset = Dataset(path, features, on_error="skip").cache()
    for _ in range(2):
        assert get_ids(dataset) == [1, 2, 4, 5, 7, 8]


@pytest.mark.parametrize("spec", [Image(**RANDOM_CROP), Image(128)], ids=repr)
def test_insufficient_memory_raises_early(tmp_path, monkeypatch, decoded_image_indices, spec):
    monkeypatch.setattr(element_store, "get_available_memory", lambda: 10_000_000)
    payload = serialize_example(image=encode_image(np.zeros((128, 128, 3), np.uint8)))
    path = write_file(tmp_path / "x", encode_frames([payload] * 2000))
    with pytest.raises(UsageError, match=r"about 9\d.*MB.*10.* MB of memory.*cache\(folder\)"):
        list(Dataset(path, {"image": spec}).cache())
    assert len(decoded_image_indices) < 1000
