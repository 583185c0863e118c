"""repair(): the records and metadata that it recovers from corrupt shards."""

import pytest
from support.files import read_directory, write_file
from support.frames import encode_frames, flip_bit
from support.paths import SAMPLE_DATA
from support.protobuf_messages import serialize_example

import recordio
from recordio import Dataset, UsageError, Writer

FULL_FLUSH_MARKER = b"\0\0\xff\xff"


@pytest.fixture
def corrupt_shard(tmp_path):
    """The second of three converted shards, whose first record is corrupt."""
    recordio.convert_images(SAMPLE_DATA / "images", tmp_path / "in", shards=3)
    path = tmp_path / "in/train.tfrecord-00001-of-00003"
    return write_file(path, flip_bit(path.read_bytes(), 500))


def test_source_is_never_modified(tmp_path, corrupt_shard):
    original_files = read_directory(corrupt_shard.parent)
    for source in (corrupt_shard.parent, corrupt_shard):
        with pytest.raises(UsageError, match="source"):
            recordio.repair(source, source, overwrite=True)
    recordio.repair(corrupt_shard.parent, tmp_path / "out")
    assert read_directory(corrupt_shard.parent) == original_files


def test_report_has_the_record_count_and_the_corrupt_range(tmp_path, corrupt_shard):
    report = recordio.repair(corrupt_shard.parent, tmp_path / "out")
    assert report["records"] == 35
    assert report["losses"] == 1
    assert report["lost"][0]["offset"] == 0


def test_repaired_directory_is_valid(tmp_path, corrupt_shard):
    recordio.repair(corrupt_shard.parent, tmp_path / "out")
    assert recordio.validate(tmp_path / "out", deep=True)["ok"]


def test_repaired_directory_keeps_class_names_and_specs(tmp_path, corrupt_shard):
    recordio.repair(corrupt_shard.parent, tmp_path / "out")
    dataset = Dataset(tmp_path / "out")
    assert dataset.class_names == ["circle", "square", "triangle"]
    assert dataset[34]["image"].ndim == 3


@pytest.mark.parametrize("period", [1, 50])
def test_bit_flip_in_gzip_with_repeated_records_loses_up_to_one_megabyte(tmp_path, period):
    payloads = [serialize_example(i=index % period) for index in range(300_000)]
    with Writer(tmp_path / "original", compression="gzip") as writer:
        for payload in payloads:
            writer.write(payload)
    data = (tmp_path / "original").read_bytes()
    records_per_megabyte = 2**20 // len(encode_frames(payloads[:1])) + 2
    flush_offset = data.index(FULL_FLUSH_MARKER, len(data) // 3)
    offsets = [0, 2, 3, len(data) // 20, len(data) // 2]
    offsets += [flush_offset + distance for distance in (-9, -2, 1, 9)]
    for offset in offsets:
        path = write_file(tmp_path / "corrupt", flip_bit(data, offset, 3))
        report = recordio.repair(path, tmp_path / "repaired", overwrite=True)
        assert report["records"] >= len(payloads) - records_per_megabyte, offset
