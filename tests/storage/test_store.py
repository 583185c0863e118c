"""Open datasets and writers stay valid if the working directory or a file's inode changes."""

import os
import pickle

import numpy as np
import pytest
from support.datasets import get_ids
from support.files import write_file
from support.images import create_image
from support.shards import write_numbered_shards, write_records

import recordio
from recordio import Dataset, Writer


@pytest.mark.parametrize(
    "open_source",
    [
        lambda: Dataset("uncompressed").shuffle(),
        lambda: Dataset("gz*/data*"),
        lambda: recordio.read_records("gzip/data@1"),
        lambda: Dataset.from_npy("x.npy"),
        lambda: Dataset.from_lines("x.txt"),
        lambda: Dataset.from_images("images"),
    ],
)
def test_relative_source_is_readable_after_chdir(tmp_path, monkeypatch, open_source):
    write_numbered_shards(tmp_path / "uncompressed", [3])
    write_numbered_shards(tmp_path / "gzip", [3], compressed=True)
    np.save(tmp_path / "x.npy", np.arange(3))
    write_file(tmp_path / "x.txt", "a\nb\nc\n")
    for name in "abc":
        write_file(tmp_path / f"images/{name}.jpg", create_image())
    monkeypatch.chdir(tmp_path)
    records = open_source()
    monkeypatch.chdir("/")
    assert len(list(records)) == 3


def test_relative_output_path_is_unaffected_by_chdir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Writer("x") as writer:
        monkeypatch.chdir("/")
        writer.write({"i": 1})
    assert get_ids(Dataset(tmp_path / "x")) == [1]


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("has_manifest", [False, True])
def test_unpickled_dataset_accepts_new_inode(tmp_path, compression, has_manifest):
    path = write_records(tmp_path / "x", ({"i": i} for i in range(9)), compression=compression)
    if not has_manifest:
        for sidecar in tmp_path.glob(".*"):
            sidecar.unlink()
    pickled_dataset = pickle.dumps(Dataset(path))
    status = path.stat()
    write_file(tmp_path / "copy", path.read_bytes()).replace(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert get_ids(pickle.loads(pickled_dataset)) == list(range(9))
