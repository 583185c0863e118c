"""Writer(append=True)."""

import gzip
import os

import numpy as np
import pytest
from support.datasets import get_ids
from support.files import write_file
from support.frames import FRAMES, PAYLOADS, encode_frames
from support.shards import write_records

from recordio import DataError, Dataset, UsageError, Writer, read_records


def test_append_retains_existing_bytes(tmp_path):
    path = write_file(tmp_path / "x", FRAMES)
    write_records(path, [b"5", b"6"], append=True)
    assert path.read_bytes().startswith(FRAMES)
    assert list(read_records(path)) == [*PAYLOADS, b"5", b"6"]


def test_append_retains_compression_and_specs(tmp_path):
    path = tmp_path / "x"
    for i, compression in enumerate(["gzip", None, None]):
        record = {"i": i, "matrix": np.full((2, 2), i / 3)}
        write_records(path, [record], append=True, compression=compression)
    assert gzip.decompress(path.read_bytes())
    assert get_ids(Dataset(path)) == [0, 1, 2]
    assert Dataset(path)[2]["matrix"][0, 0] == 2 / 3


def test_append_to_truncated_file_raises(tmp_path):
    path = write_file(tmp_path / "x", FRAMES[:120])
    with pytest.raises(DataError, match="offset 104"):
        Writer(path, append=True)
    assert path.read_bytes() == FRAMES[:120]


def test_append_reads_file_after_acquiring_lock(tmp_path, monkeypatch):
    path = write_file(tmp_path / "x", encode_frames([b"0"]))

    def append_before_makedirs(*args, **kwargs):
        monkeypatch.undo()
        write_records(path, [b"1"], append=True)
        os.makedirs(*args, **kwargs)

    monkeypatch.setattr(os, "makedirs", append_before_makedirs)
    write_records(path, [b"2"], append=True)
    assert list(read_records(path)) == [b"0", b"1", b"2"]


def test_close_raises_if_another_tool_changed_file(tmp_path):
    path = write_file(tmp_path / "x", encode_frames([b"0"]))
    writer = Writer(path, append=True)
    write_file(path, encode_frames([b"0", b"1"]))
    with pytest.raises(UsageError, match="Another writer"):
        writer.close()
    with pytest.raises(UsageError, match="wrote nothing"):
        writer.close()
    assert list(read_records(path)) == [b"0", b"1"]
