"""The text and JSON that each command prints."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from support.files import read_directory, write_file
from support.frames import encode_frames
from support.paths import SAMPLE_DATA
from support.protobuf_messages import serialize_example
from support.shards import write_records


@pytest.fixture
def convert_output(run_cli):
    """The text that `convert` printed when it wrote the sample images to "out"."""
    options = ["--fractions", "train=75%,val=25%", "--size", "32x24", "--raw"]
    return run_cli("convert", SAMPLE_DATA / "images", "out", *options)


def test_convert_prints_the_task_the_splits_and_the_classes(convert_output):
    assert "Task: single-label classification, 3 classes\n" in convert_output
    assert "  val: 9 records in 1 shard\n" in convert_output
    assert "circle" in convert_output


def test_count_prints_only_the_number(run_cli, convert_output):
    assert run_cli("count", "out") == "36\n"


def test_count_of_a_split_as_json(run_cli, convert_output):
    report = json.loads(run_cli("count", "out", "--split", "val", "--json"))
    assert report == {"records": 9, "files": {"out/val.tfrecord-00000-of-00001": 9}}


def test_validate_prints_one_line_for_valid_shards(run_cli, convert_output):
    assert run_cli("validate", "out", "--deep") == "OK: 36 records in 2 files.\n"


def test_head_as_json_prints_a_line_for_each_record(run_cli, convert_output):
    assert len(run_cli("head", "out", "--json", "-n", 7).splitlines()) == 7


@pytest.mark.parametrize(
    ("command_line", "expected_text"),
    [
        ("head out", "<bytes, 2.3 kB>"),
        ("inspect out --html report.html", "Raw('uint8', shape=(32, 24, 3))"),
        ("view out", "24 images"),
        ("extract out extracted", "36 images"),
        ("reshard out new/x --split train --max-bytes 20k --shuffle", "27 records"),
        ("index out --dali", "36 records"),
        ("repair out repaired", "No corruption"),
    ],
)
def test_command_prints_the_result(run_cli, convert_output, command_line, expected_text):
    assert expected_text in run_cli(*command_line.split())


def test_extract_creates_directories_for_splits_and_classes(run_cli, convert_output, tmp_path):
    run_cli("extract", "out", "extracted")
    assert (tmp_path / "extracted/val/circle").is_dir()


def test_extract_overwrites_only_files_with_the_same_names(run_cli, convert_output, tmp_path):
    directory = tmp_path / "extracted"
    run_cli("extract", "out", "extracted")
    original_files = read_directory(directory)
    next((directory / "val/circle").iterdir()).write_bytes(b"changed")
    write_file(directory / "unrelated.txt", "text")
    assert "--overwrite" in run_cli("extract", "out", "-o", "extracted", expected_status=2)
    run_cli("extract", "out", "-o", "extracted", "--overwrite")
    assert read_directory(directory) == original_files | {"unrelated.txt": b"text"}


def test_exported_split_can_be_imported(run_cli, convert_output):
    assert "9 records" in run_cli("export", "out", "x.parquet", "--split", "val")
    assert "9 records" in run_cli("import", "x.parquet", "table/")


def test_view_uses_the_last_argument_as_output_only_if_it_is_an_image_name(
    run_cli, convert_output, tmp_path
):
    report = json.loads(run_cli("view", "out", "a.jpg", "-n", 1, "--json"))
    assert report == {"images": 1, "file": "a.jpg"}
    shard_paths = sorted((tmp_path / "out").glob("*-of-*"))
    assert run_cli("view", *shard_paths, "-n", 1) == "Wrote a grid of 1 image to view.png.\n"


def test_head_prints_the_values_of_a_tensor(run_cli, tmp_path):
    record = {"floats": np.eye(3) / 2, "integers": np.array([[1, 2]], np.int32)}
    output = run_cli("head", write_records(tmp_path / "x", [record]))
    assert "<float64 tensor (3, 3): 0.5, 0.0, 0.0, 0.0, 0.5, 0.0, 0.0, 0.0, ...>" in output
    assert "<int32 tensor (1, 2): 1, 2>" in output


def test_escape_sequences_in_the_data_are_not_printed(run_cli, tmp_path):
    """`run_cli` asserts that the output has no escape character."""
    payload = serialize_example(**{"\x1b[31m": b"\x1b[0m", "label": b"\x1b]0;x"})
    file_name = "\x9b2Jx" if os.name == "nt" else "\x1b[2Jx"
    path = write_file(tmp_path / file_name, encode_frames([payload]) + b"junk")
    run_cli("inspect", path)
    run_cli("head", path, "-n", 1)
    run_cli("validate", path, "--deep", expected_status=1)
    run_cli("view", path, expected_status=1)


def test_non_ascii_names_are_written_to_a_pipe_as_utf8(tmp_path):
    payload = serialize_example(**{"ключ": 1})
    path = write_file(tmp_path / "données" / "写真.tfrecord", encode_frames([payload]))
    command = [sys.executable, "-m", "recordio", "head", path.parent]
    output = subprocess.run(command, capture_output=True, check=True).stdout.decode()
    assert "données/写真.tfrecord" in output
    assert "ключ" in output


def test_repair_of_a_truncated_file_says_that_later_records_are_missing(run_cli, tmp_path):
    write_file(tmp_path / "truncated", encode_frames([bytes(100)] * 3)[:200])
    output = run_cli("repair", "truncated", "repaired")
    assert "unknown number of later records" in output
