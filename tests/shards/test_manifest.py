"""Manifests that are edited, corrupt or stale."""

import json
import shutil

import pytest
from support.datasets import get_ids
from support.files import write_file
from support.frames import encode_frames
from support.protobuf_messages import serialize_example
from support.shards import write_numbers, write_records, write_set_with_manifest

import recordio
from recordio import DataError, Dataset


@pytest.fixture
def manifest_path(tmp_path):
    """The manifest of a set that has three shards of 10 records."""
    (path,) = write_set_with_manifest(tmp_path, 30).glob(".*.json")
    return path


def update_manifest(path, apply_edit):
    manifest = json.loads(path.read_text())
    apply_edit(manifest)
    path.write_text(json.dumps(manifest))


def make_entry_edit(**changes):
    """Return a function that applies `changes` to the first shard entry of a manifest."""
    return lambda manifest: manifest["shards"][0].update(changes)


@pytest.mark.parametrize(
    "apply_edit",
    [
        lambda manifest: manifest.update(notes=None),
        lambda manifest: manifest.update(version="1"),
        lambda manifest: manifest.update(format="other"),
        lambda manifest: manifest.update(class_names="cat"),
        lambda manifest: manifest.update(class_names=[1, None]),
        lambda manifest: manifest.update(features=[1]),
        lambda manifest: manifest.update(features={"i": {"type": "Fixed", "dtype": 7}}),
        lambda manifest: manifest["features"]["i"].update(shape=[10**30]),
        lambda manifest: manifest["features"]["i"].update(type="TfdsFeature", sequences=10**30),
        lambda manifest: manifest["features"]["i"].update(type="TfdsFeature", encoding="image"),
        lambda manifest: manifest.update(shards={}),
        make_entry_edit(compression="lz9"),
        make_entry_edit(compression=["gzip"]),
        make_entry_edit(records=10**30),
        make_entry_edit(records=0),
        make_entry_edit(records=True),
        make_entry_edit(size="9"),
        make_entry_edit(name=None),
        make_entry_edit(checksum=None),
    ],
)
def test_invalid_field_is_reported_with_manifest_path(tmp_path, manifest_path, apply_edit):
    update_manifest(manifest_path, apply_edit)
    with pytest.raises(DataError, match=manifest_path.name):
        list(Dataset(tmp_path))
    assert "manifest" in recordio.validate(tmp_path)["problem_counts"]


@pytest.mark.parametrize("record_count", [9, 11])
@pytest.mark.parametrize("shuffle", [False, True])
def test_wrong_record_count_raises(tmp_path, manifest_path, record_count, shuffle):
    update_manifest(manifest_path, make_entry_edit(records=record_count))
    with pytest.raises(DataError, match="has 10 records"):
        list(Dataset(tmp_path).shuffle() if shuffle else Dataset(tmp_path))


@pytest.mark.parametrize(
    ("file_name", "read_file"),
    [
        ("dataset_info.json", lambda path: Dataset(path.parent)),
        ("table.jsonl", lambda path: recordio.import_table(path, path.parent / "output")),
        ("coco.json", lambda path: Dataset.from_images(path.parent, labels=path)),
        (None, lambda path: Dataset(path.parent)),
    ],
)
def test_deeply_nested_json_raises_data_error(tmp_path, manifest_path, file_name, read_file):
    path = tmp_path / file_name if file_name else manifest_path
    write_file(path, '{"a":' * 10**6 + "1" + "}" * 10**6)
    with pytest.raises(DataError):
        read_file(path)


def test_shard_replaced_by_sibling_fails_checksum(tmp_path):
    first_path, second_path = write_numbers(tmp_path / "x", 100, 2)
    shutil.copyfile(second_path, first_path)
    with pytest.raises(DataError, match="different records") as error_info:
        list(Dataset(tmp_path).shuffle())
    assert error_info.value.kind == "manifest"


def test_manifest_of_replaced_standalone_file_is_ignored(tmp_path):
    path = write_records(tmp_path / "x", [{"other": 0.5}])
    write_file(path, encode_frames([serialize_example(i=4), serialize_example(i=5)]))
    assert get_ids(Dataset(path)) == [4, 5]
