"""split(): seeded and stratified parts of a dataset."""

from collections import Counter

import numpy as np
import pytest
from support.datasets import create_range, get_ids
from support.files import write_file
from support.frames import encode_frames
from support.protobuf_messages import serialize_example

from recordio import Dataset, Fixed, Image, UsageError

FRACTIONS = {"train": 0.7, "val": 0.2, "test": 0.1}


@pytest.fixture
def ids_by_part():
    return {name: get_ids(part) for name, part in create_range().split(FRACTIONS).items()}


def test_part_sizes_match_the_fractions(ids_by_part):
    assert [len(ids) for ids in ids_by_part.values()] == [35, 10, 5]


def test_each_record_is_in_exactly_one_part(ids_by_part):
    assert sorted(sum(ids_by_part.values(), [])) == list(range(50))


def test_part_has_the_same_records_in_every_epoch(ids_by_part):
    train = create_range().split(FRACTIONS)["train"].shuffle()
    assert [sorted(get_ids(train)) for _ in range(2)] == [ids_by_part["train"]] * 2


def test_parts_depend_on_the_seed(ids_by_part):
    assert get_ids(create_range().split(FRACTIONS, seed=1)["test"]) != ids_by_part["test"]


def test_counts_in_any_order_select_the_same_parts_as_fractions(ids_by_part):
    parts = create_range().split({"val": 10, "test": 5, "train": 35})
    assert get_ids(parts["test"]) == ids_by_part["test"]


@pytest.mark.parametrize("classes", [(0, 1, 2), (b"class 0", b"class 1", b"class 2")])
@pytest.mark.parametrize("is_mapped", [False, True])
def test_stratify_preserves_class_proportions(classes, is_mapped):
    labels = [classes[0]] * 150 + [classes[1]] * 40 + [classes[2]] * 10
    dataset = Dataset.from_arrays({"label": labels})
    if is_mapped:
        dataset = dataset.map(dict)
    parts = dataset.split({"train": 0.8, "val": 0.2}, stratify="label")
    label_counts = Counter(record["label"] for record in parts["val"])
    assert label_counts == {classes[0]: 30, classes[1]: 8, classes[2]: 2}


def test_stratify_assigns_small_classes_to_every_part():
    labels = np.concatenate([np.zeros(800, int), np.repeat(np.arange(1, 51), 4)])
    dataset = Dataset.from_arrays({"label": labels})
    parts = dataset.split({"train": 0.8, "val": 0.1, "test": 0.1}, stratify="label")
    for name, expected_count in {"train": 160, "val": 20, "test": 20}.items():
        assert abs(np.count_nonzero(parts[name][:]["label"]) - expected_count) <= 2


def test_stratify_does_not_decode_images(tmp_path):
    payloads = [serialize_example(image=b"not an image", label=index % 2) for index in range(8)]
    write_file(tmp_path / "x", encode_frames(payloads))
    dataset = Dataset(tmp_path, {"image": Image(8), "label": Fixed("int64")})
    assert len(dataset.split({"a": 0.5, "b": 0.5}, stratify="label")["a"]) == 4


@pytest.mark.parametrize(
    ("parts", "stratify", "pattern"),
    [
        ({"a": 0.5, "b": 0.4}, None, "parts.*got {'a': 0.5, 'b': 0.4}"),
        ([0.5, 0.5], None, r"parts.*got \[0.5, 0.5\]"),
        ({"a": 0.999, "b": 0.001}, None, r"parts\['b'\] is 0.001"),
        ({"a": 1.0}, "j", "stratify='j'.*the keys are i"),
        ({"a": 1.0}, np.zeros(50), "stratify.*got array"),
    ],
)
def test_invalid_arguments_raise(parts, stratify, pattern):
    with pytest.raises(UsageError, match=pattern):
        create_range().split(parts, stratify=stratify)


@pytest.mark.parametrize("transform", [Dataset.shuffle, lambda dataset: dataset.repeat(2)])
def test_split_after_shuffle_or_repeat_raises(transform):
    with pytest.raises(UsageError, match=r"Dataset\(...\).split\(...\)"):
        transform(create_range()).split({"a": 1.0})
