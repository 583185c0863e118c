"""The output file of view(), inspect() and export() never replaces a dataset's file."""

import shutil

import pytest
from support.files import create_symlink, read_directory, write_file
from support.paths import SAMPLE_DATA

import recordio
from recordio import UsageError


@pytest.mark.parametrize(
    ("command", "output_parameter"),
    [(recordio.view, "out"), (recordio.inspect, "html"), (recordio.export, "out")],
)
@pytest.mark.parametrize("output_name", ["source", "other_shard", "link", "dataset_info.json"])
def test_overwrite_does_not_replace_a_dataset_file(
    tmp_path, command, output_parameter, output_name
):
    for shard_name in ("source", "other_shard"):
        shutil.copy(min((SAMPLE_DATA / "tensorflow").iterdir()), tmp_path / shard_name)
    if output_name == "link":
        create_symlink(tmp_path / "link", "source")
    write_file(tmp_path / "dataset_info.json", "{}")
    original_files = read_directory(tmp_path)
    with pytest.raises(UsageError, match="replace"):
        command(tmp_path / "source", overwrite=True, **{output_parameter: tmp_path / output_name})
    assert read_directory(tmp_path) == original_files
