"""The readers and writers of every store behave as raw binary files."""

import io
import os
import random

import pytest

from recordio.storage.resolver import resolve_store

DATA = random.Random(0).randbytes(6_000_000)  # three chunks of a remote reader


@pytest.fixture(params=["local", "remote"])
def store_and_path(request, tmp_path):
    if request.param == "local":
        return resolve_store(tmp_path / "file")
    pytest.importorskip("fsspec")
    store, path = resolve_store(f"memory://{tmp_path.name}/file")
    request.addfinalizer(lambda: store.remove_file(path))
    return store, path


@pytest.fixture(params=["open_reader", "open_range_reader"])
def reader(request, store_and_path):
    store, path = store_and_path
    store.write_file(path, DATA)
    with getattr(store, request.param)(store.stat(path)) as reader:
        yield reader


def test_read_is_short_only_at_end_of_file(reader):
    assert reader.read(5_000_000) == DATA[:5_000_000]
    assert reader.read(5_000_000) == DATA[5_000_000:]
    assert reader.read(1) == b""


def test_read_prefix_keeps_position(reader):
    assert reader.read_prefix(10) == DATA[:10]
    assert reader.read(700_000) == DATA[:700_000]
    assert reader.read_prefix(10) == DATA[:10]
    assert reader.read() == DATA[700_000:]


def test_buffered_reader_can_seek(reader):
    file = io.BufferedReader(reader)
    file.seek(-8, os.SEEK_END)
    assert file.read() == DATA[-8:]
    file.seek(600_000)
    assert file.read(20) == DATA[600_000:600_020]
    file.seek(-500_000, os.SEEK_CUR)
    assert file.tell() == 100_020
    assert file.read() == DATA[100_020:]


def test_writer_can_finish_after_buffered_wrapper_is_closed(store_and_path):
    store, path = store_and_path
    writer = store.create_file(path)
    with io.BufferedWriter(writer) as file:
        file.write(DATA)
        file.write(b"end")
        assert file.tell() == len(DATA) + 3
    writer.finish()
    assert store.read_file(store.stat(path)) == DATA + b"end"


def test_abort_leaves_no_local_file(tmp_path):
    store, path = resolve_store(tmp_path / "file")
    writer = store.create_file(path)
    writer.write(b"partial")
    writer.abort()
    assert store.stat(path) is None
