"""validate(): corruption, missing shards and record counts."""

import gzip

import numpy as np
import pytest
from support.files import write_file
from support.frames import FRAMES, encode_frames, flip_bit
from support.paths import SAMPLE_DATA
from support.processes import measure_peak_megabytes

import recordio
from recordio import DataError, Dataset, read_records, validate


def get_kinds_and_records(report):
    return [(problem["kind"], problem["record"]) for problem in report["problems"]]


@pytest.fixture
def corrupt_directory(tmp_path):
    """Five shards: corrupt, truncated gzip, empty, missing and valid."""
    write_file(tmp_path / "x-00000-of-00005", flip_bit(flip_bit(FRAMES, 14), 80)[:-3])
    write_file(tmp_path / "x-00001-of-00005", gzip.compress(FRAMES)[:-4])
    write_file(tmp_path / "x-00002-of-00005", b"")
    write_file(tmp_path / "x-00004-of-00005", FRAMES)
    return tmp_path


@pytest.fixture
def truncated_dataset(tmp_path):
    """A converted dataset whose train shard lacks the last of its 18 records."""
    recordio.convert_images(SAMPLE_DATA / "images", tmp_path, fractions=(0.5, 0.5))
    shard_path = tmp_path / "train.tfrecord-00000-of-00001"
    write_file(shard_path, encode_frames(list(read_records(shard_path))[:-1]))
    return tmp_path


@pytest.fixture
def truncated_tfds_dataset(truncated_dataset):
    """The same with only the TFDS metadata, and without the val shard."""
    for sidecar_path in truncated_dataset.glob(".recordio*"):
        sidecar_path.unlink()
    (truncated_dataset / "val.tfrecord-00000-of-00001").unlink()
    return truncated_dataset


def test_one_scan_reports_every_problem(corrupt_directory):
    report = validate(corrupt_directory)
    assert report["ok"] is False
    assert report["records"] == 12
    assert get_kinds_and_records(report) == [
        ("payload_crc", 0),
        ("length_crc", 3),
        ("truncated", 4),
        ("compression", 5),
        ("missing_shard", None),
    ]


def test_problem_has_a_location_a_kind_and_a_message(corrupt_directory):
    problem = validate(corrupt_directory)["problems"][0]
    assert problem.keys() == {"file", "record", "offset", "kind", "message"}


def test_list_of_files_has_the_same_problems_as_their_directory(corrupt_directory):
    paths = sorted(corrupt_directory.iterdir())
    assert validate(paths)["problems"] == validate(corrupt_directory)["problems"]


def test_valid_shard_of_a_corrupt_set_is_valid_by_itself(corrupt_directory):
    assert validate(corrupt_directory / "x-00004-of-00005")["ok"]


def test_empty_shard_is_a_problem_by_itself(corrupt_directory):
    report = validate(corrupt_directory / "x-00002-of-00005")
    assert get_kinds_and_records(report) == [("empty", None)]


def test_record_counts_are_checked_against_the_manifest(truncated_dataset):
    assert get_kinds_and_records(validate(truncated_dataset)) == [("manifest", 17)]


def test_record_counts_are_checked_against_tfds_metadata(truncated_tfds_dataset):
    report = validate(truncated_tfds_dataset)
    assert get_kinds_and_records(report) == [("manifest", 17), ("missing_shard", None)]
    assert "dataset_info.json" in report["problems"][0]["message"]


def test_dataset_raises_if_tfds_metadata_has_another_record_count(truncated_tfds_dataset):
    with pytest.raises(DataError, match="17 records"):
        list(Dataset(truncated_tfds_dataset))


def test_max_problems_limits_the_list_but_not_the_counts(tmp_path):
    path = write_file(tmp_path / "x", flip_bit(FRAMES[:52], 14) * 3000)
    report = validate(path, max_problems=5)
    assert len(report["problems"]) == 5
    assert report["problem_counts"] == {"payload_crc": 3000}
    assert report["records"] == 3000


def test_decompression_bomb_and_random_bytes_use_bounded_memory(tmp_path):
    write_file(tmp_path / "zeros", gzip.compress(bytes(50_000_000), 1) * 14)
    write_file(tmp_path / "random", np.random.default_rng(0).bytes(80_000_000))
    code = """
        import recordio, sys
        directory = sys.argv[1]
        print(recordio.validate(f"{directory}/zeros")["problem_counts"])
        print(recordio.repair(f"{directory}/random", f"{directory}/out")["lost_bytes"])
    """
    output_lines, peak_megabytes = measure_peak_megabytes(code, tmp_path)
    assert output_lines == ["{'length_crc': 1}", "80000000"]
    assert peak_megabytes < 500
