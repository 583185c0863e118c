"""The report of inspect() on shards, keys and classes."""

import gzip

import pytest
from support.files import write_file
from support.frames import encode_frames
from support.images import create_image
from support.protobuf_messages import serialize_example

import recordio


@pytest.fixture
def shard_path(tmp_path):
    """A gzip shard of 90 records, sorted by label. Only the first 9 have a note."""
    payloads = []
    for index in range(90):
        example = {"label": index // 30, "x": [0.5] * (index % 3 + 1), "image": create_image()}
        if index < 9:
            example["note"] = b"hi"
        payloads.append(serialize_example(**example))
    return write_file(tmp_path / "x", gzip.compress(encode_frames(payloads)))


@pytest.fixture
def report(shard_path):
    return recordio.inspect(shard_path)


def test_payloads_are_counted_by_type(report):
    assert report["payloads"] == {"Example": 90}


def test_compression_is_reported(report):
    assert report["shards"][0]["compression"] == "gzip"


def test_classes_are_counted_and_reported_as_sorted(report):
    assert report["classes"] == {
        "key": "label",
        "counts": {"0": 30, "1": 30, "2": 30},
        "sorted_by_label": True,
    }


def test_keys_have_their_lengths_range_and_record_count(report):
    assert report["keys"]["x"]["lengths"] == [1, 3]
    assert report["keys"]["label"]["range"] == [0, 2]
    assert report["keys"]["note"]["records"] == 9


def test_bytes_values_are_classified_by_content(report):
    assert report["keys"]["image"]["looks_like"] == ["JPEG"]
    assert report["keys"]["note"]["looks_like"] == ["text"]


def test_a_spec_is_suggested_for_each_key(report):
    assert "'image': Image()" in report["features"]
    assert "'x': VarLen('float32')" in report["features"]


def test_shuffled_classes_are_not_reported_as_sorted(tmp_path, shard_path):
    recordio.reshard(shard_path, tmp_path / "shuffled", shuffle=True)
    assert not recordio.inspect(tmp_path / "shuffled")["classes"]["sorted_by_label"]
