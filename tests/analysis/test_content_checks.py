"""The checks of validate(deep=True): dtypes, images, boxes, labels, NaNs and duplicates."""

import pytest
from support.files import write_file
from support.frames import encode_frames
from support.images import create_image
from support.protobuf_messages import serialize_example

from recordio import ShardedWriter, validate

MIXED_DTYPE_PAYLOADS = [
    serialize_example(label=b"cat" if index in (0, 57) else index) for index in range(100)
]


def get_kinds_and_records(report):
    return [(problem["kind"], problem["record"]) for problem in report["problems"]]


def validate_payloads(directory, payloads, deep=True):
    return validate(write_file(directory / "x", encode_frames(payloads)), deep=deep)


def serialize_box(xmax):
    coordinates = {"xmin": 0.1, "ymin": 0.1, "xmax": xmax, "ymax": 0.2}
    example = {f"image/object/bbox/{side}": value for side, value in coordinates.items()}
    return serialize_example(**example)


@pytest.fixture
def two_split_report(tmp_path):
    """The report on two splits with two classes. Label 2 is out of range, and its "x" is NaN."""
    for split, labels in {"train": [0, 1, 1, 2], "val": [0]}.items():
        values = [float("nan") if label == 2 else 0.0 for label in labels]
        with ShardedWriter(tmp_path / split, 1, class_names=["a", "b"]) as writer:
            writer.write_batch({"label": labels, "x": values})
    return validate(tmp_path, deep=True)


def test_minority_dtype_and_other_message_type_are_problems(tmp_path):
    report = validate_payloads(tmp_path, [*MIXED_DTYPE_PAYLOADS, b"\xff"])
    assert get_kinds_and_records(report) == [("kind", 0), ("kind", 57), ("not_example", 100)]


def test_file_without_any_example_is_valid(tmp_path):
    assert validate_payloads(tmp_path, [b"any", b"payload"])["ok"]


def test_dtypes_are_not_checked_without_deep(tmp_path):
    assert validate_payloads(tmp_path, MIXED_DTYPE_PAYLOADS, deep=False)["ok"]


def test_truncated_image_and_wrong_stated_size_are_problems(tmp_path):
    payloads = [
        serialize_example(image=create_image(), height=40, width=56),
        serialize_example(image=create_image()[:700], height=40, width=56),
        serialize_example(image=create_image(1), height=56, width=40),
    ]
    report = validate_payloads(tmp_path, payloads)
    assert get_kinds_and_records(report) == [("image", 1), ("image_size", 2)]


def test_raw_pixels_of_the_wrong_size_are_a_problem(tmp_path):
    payloads = [
        serialize_example(image_raw=bytes(byte_count), height=2, width=3, depth=3)
        for byte_count in (18, 17, 72)
    ]
    assert get_kinds_and_records(validate_payloads(tmp_path, payloads)) == [("raw_size", 1)]


def test_out_of_range_inverted_and_incomplete_boxes_are_problems(tmp_path):
    payloads = [serialize_box(xmax) for xmax in (0.5, 1.5, 0.05, [0.5, 0.6])]
    report = validate_payloads(tmp_path, payloads)
    assert get_kinds_and_records(report) == [("box", 1), ("box", 2), ("box", 3)]


def test_label_without_a_class_name_is_a_problem(two_split_report):
    assert get_kinds_and_records(two_split_report) == [("label", 3)]


def test_nans_are_counted(two_split_report):
    assert two_split_report["not_finite"] == {"x": 1}


def test_duplicates_are_counted(two_split_report):
    assert two_split_report["duplicates"]["count"] == 2


def test_duplicate_across_splits_is_reported_with_both_locations(two_split_report):
    (duplicate,) = two_split_report["shared_between_splits"]["examples"]
    assert duplicate["file"].endswith("val-00000-of-00001")
    assert duplicate["same_as"]["file"].endswith("train-00000-of-00001")
    assert duplicate["same_as"]["record"] == 0


def test_duplicate_after_an_unparsed_record_has_the_correct_record_index(tmp_path):
    payloads = [serialize_example(i=0), b"\xff", serialize_example(i=1), serialize_example(i=1)]
    (duplicate,) = validate_payloads(tmp_path, payloads)["duplicates"]["examples"]
    assert duplicate["record"] == 3
    assert duplicate["same_as"]["record"] == 2
