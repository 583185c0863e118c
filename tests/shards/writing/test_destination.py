"""How writers interpret the output path: symlinks, numbered names and extensions."""

import gzip
import os
import stat
import zlib

import pytest
from support.datasets import get_ids
from support.files import create_symlink, list_visible_files, write_file
from support.frames import encode_frames
from support.paths import SAMPLE_DATA
from support.processes import needs_posix_permissions
from support.protobuf_messages import serialize_example
from support.shards import write_records

import recordio
from recordio import Dataset, Raw, ShardedWriter, UsageError, Writer

SAMPLE_SOURCE = SAMPLE_DATA / "tensorflow"


@pytest.fixture
def private_file(tmp_path):
    path = write_file(tmp_path / "store/x", encode_frames([serialize_example(i=0)]))
    path.chmod(0o600)
    return path


@pytest.fixture
def symlink(tmp_path, private_file):
    return create_symlink(tmp_path / "link", private_file)


@pytest.mark.parametrize(("mode", "expected_ids"), [("append", [0, 1]), ("overwrite", [1])])
def test_writing_to_symlink_replaces_target(private_file, symlink, mode, expected_ids):
    write_records(symlink, [{"i": 1}], class_names=["a"], **{mode: True})
    assert symlink.is_symlink()
    assert get_ids(Dataset(private_file)) == expected_ids
    assert Dataset(symlink).class_names == ["a"]


@needs_posix_permissions
@pytest.mark.parametrize("mode", ["append", "overwrite"])
def test_private_file_stays_private_during_and_after_write(private_file, symlink, mode):
    directory = private_file.parent
    with Writer(symlink, class_names=["a"], **{mode: True}) as writer:
        writer.write({"i": 1})
        assert not any(path.stat().st_mode & 0o077 for path in directory.iterdir())
    assert {stat.S_IMODE(path.stat().st_mode) for path in directory.iterdir()} == {0o600}


def test_shards_from_separate_writers_form_one_set(tmp_path):
    for shard_index in range(3):
        write_records(
            tmp_path / f"train-{shard_index:05}-of-00003.tfrecord",
            [{"i": i, "x": [shard_index, i]} for i in range(shard_index)],
            features={"x": Raw("uint8", (2,))},
            class_names=["a", "b"],
        )
    for _ in range(2):  # before and after `index` has merged the manifests
        for source in (tmp_path, tmp_path / "train@3.tfrecord", sorted(tmp_path.glob("t*"))):
            dataset = Dataset(source)
            assert dataset.class_names == ["a", "b"]
            assert dataset[:]["x"].tolist() == [[1, 0], [2, 0], [2, 1]]
        assert recordio.validate(tmp_path, deep=True)["ok"]
        recordio.index(tmp_path)
        assert len(list(tmp_path.glob(".*.json"))) == 1


def test_overwriting_set_removes_single_shard_manifests(tmp_path):
    write_records(tmp_path / "x-00000-of-00001", [{"i": 0}])
    with ShardedWriter(tmp_path / "x", 1, overwrite=True) as writer:
        writer.write({"i": 1})
    assert get_ids(Dataset(tmp_path)) == [1]
    assert len(os.listdir(tmp_path)) == 3  # the shard, its manifest and its index


@pytest.mark.parametrize(
    ("extension", "decompress"), [(".gz", gzip.decompress), (".ZZ", zlib.decompress)]
)
def test_extension_selects_compression(tmp_path, extension, decompress):
    frames = encode_frames([b"x"])
    source = write_file(tmp_path / "source", frames)
    write_records(tmp_path / f"a.tfrecord{extension}", [b"x"])
    recordio.repair(source, tmp_path / f"b{extension}")
    recordio.reshard(source, tmp_path / f"c{extension}")
    output_paths = [tmp_path / name for name in list_visible_files(tmp_path) if name != "source"]
    assert [decompress(path.read_bytes()) for path in output_paths] == [frames] * 3


@pytest.mark.parametrize(
    "write_output",
    [
        lambda directory: Writer(directory / "a.tfrecord.zst"),
        lambda directory: Writer(directory / "a.parquet"),
        lambda directory: Writer(directory / "a.gz", compression="zlib"),
        lambda directory: ShardedWriter(directory / "a.gz", compression="none"),
        lambda directory: recordio.export(SAMPLE_SOURCE, directory / "a.csv"),
        lambda directory: recordio.view(SAMPLE_SOURCE, directory / "a.svg"),
        lambda directory: recordio.inspect(SAMPLE_SOURCE, html=directory / "a.pdf"),
    ],
)
def test_extension_of_other_format_is_rejected(tmp_path, write_output):
    with pytest.raises(UsageError):
        write_output(tmp_path)
    assert os.listdir(tmp_path) == []
