"""Usage errors of the top-level functions and classes name the function, parameter and value."""

import pytest
from support.datasets import create_range
from support.paths import SAMPLE_DATA

import recordio
from recordio import Dataset, Image, Ragged, Raw, UsageError, Writer


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Dataset(3), r"Dataset\(\): source must be a path.*got 3"),
        (lambda: Dataset.from_lines(None), r"from_lines\(\): source must be a path.*got None"),
        (lambda: Raw("uint8", (-1, -1)), r"Raw\(\): shape .*got \(-1, -1\)"),
        (lambda: recordio.to_arrow(create_range()), r"to_arrow\(\): batch .*got Dataset"),
        (lambda: Ragged.from_rows([[1, 2]]).padded(1), r"padded\(\): .*length=1"),
        (lambda: iter(create_range()).get_state_at(-1), r"get_state_at\(\): position .*got -1"),
        (lambda: create_range(3)[3], r"dataset\[index\]: position 3 "),
    ],
)
def test_message_names_function_parameter_and_value(call, message):
    with pytest.raises(UsageError, match=message):
        call()


@pytest.mark.parametrize("function", [Dataset, recordio.validate, recordio.count])
def test_infinite_dataset_as_source_raises_at_its_first_element(function):
    with pytest.raises(UsageError, match="got Dataset with dict items"):
        function(create_range().repeat())


def test_writer_rejects_one_string_as_class_names(tmp_path):
    with pytest.raises(UsageError, match=r"Writer\(\): class_names .*got 'cat'"):
        Writer(tmp_path / "data.tfrecord", class_names="cat")
    assert list(tmp_path.iterdir()) == []


def test_writer_rejects_a_path_as_image(tmp_path):
    with Writer(tmp_path / "data.tfrecord", features={"image": Image()}) as writer:
        with pytest.raises(UsageError, match="got 'x.jpg'"):
            writer.write({"image": "x.jpg"})


def test_single_small_fraction_is_ambiguous(tmp_path):
    with pytest.raises(UsageError, match=r"fractions=0.2 .*'train': 0.8, 'val': 0.2"):
        recordio.convert_images(SAMPLE_DATA / "images", tmp_path / "shards", fractions=[0.2])


def test_single_large_fraction_is_the_training_split(tmp_path):
    recordio.convert_images(SAMPLE_DATA / "images", tmp_path, fractions=[0.75])
    assert recordio.count(tmp_path, split="train") == 27
