"""Which keys are recognized as images, sizes, labels and boxes."""

import gzip

import numpy as np
import pytest
from support.files import write_file
from support.frames import encode_frames
from support.images import create_image
from support.shards import write_records

import recordio
from recordio import DataError


def list_problem_kinds(path):
    return [problem["kind"] for problem in recordio.validate(path, deep=True)["problems"]]


@pytest.mark.parametrize(("xmax", "expected_kinds"), [(0.5, []), (0.05, ["box"] * 3)])
def test_boxes_in_feature_lists_are_validated(tmp_path, xmax, expected_kinds):
    sides = {"xmin": 0.1, "ymin": 0.1, "xmax": xmax, "ymax": 0.5}
    feature_lists = {
        f"region/bbox/{side}": [np.full(count, value, np.float32) for count in (0, 2, 0, 1)]
        for side, value in sides.items()
    }
    feature_lists["image/encoded"] = [create_image()] * 4
    payload = recordio.encode_sequence_example(
        {"image/height": 40, "image/width": 56}, feature_lists
    )
    assert (
        list_problem_kinds(write_file(tmp_path / "x", encode_frames([payload]))) == expected_kinds
    )


@pytest.mark.parametrize(
    "record",
    [
        {"image": create_image(), "crop_height": 7, "crop_width": 7},
        {"image": create_image(), "person/height": 180, "person/width": 50},
        {"image": create_image(), "rows": 3, "cols": 4},
        {"data": bytes(range(200, 250)), "height": 7, "width": 3},
        {"image": bytes(range(200, 242)), "height": 7, "width": 3, "depth": 16},
        {"image": gzip.compress(bytes(21)), "height": 70, "width": 3},
        {"thumbnail": create_image(), "image/height": 8, "image/width": 8},
        {"lr_image": create_image(), "hr": create_image(), "height": 8, "width": 8},
        {"image/embedding_data": bytes(range(200, 250)), "image/height": 7, "image/width": 3},
        {"image_raw": bytes(range(150, 246)), "height": 8, "width": 8},
        {"labels": [0, -100, 1], "text": "GIF89a is the second version of the format."},
        {"num_labels": 30, "target": 30, "shipping_label": 30},
        {"bbox/xmin": 3.0, "bbox/ymin": 3.0, "bbox/xmax": 9.0, "bbox/ymax": 9.0},
    ],
)
def test_keys_that_only_resemble_a_convention_cause_no_problems(tmp_path, record):
    assert list_problem_kinds(write_records(tmp_path / "x", [record], class_names=["a", "b"])) == []


@pytest.mark.parametrize(
    "record",
    [
        {"image": bytes(range(200, 224)), "mask_shape": [6, 4]},
        {"image": np.ones(6, np.float32).tobytes(), "height": 2, "width": 3},
        {"image": bytes(range(200, 224)), "height": 2, "width": 4, "channels": 1},
    ],
)
def test_bytes_with_an_uncertain_shape_are_not_an_image(tmp_path, record):
    with pytest.raises(DataError, match="No image"):
        recordio.view(write_records(tmp_path / "x", [record]), tmp_path / "sheet.png")
