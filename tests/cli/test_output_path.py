"""-o/--output, and the rule that a positional output beside a source is never replaced."""

from pathlib import Path

import pytest
from support.files import create_symlink, read_directory, write_file
from support.images import create_image
from support.shards import write_records

import recordio

# The name of each command's output.
OUTPUT_NAMES = {
    "repair": "z.tfrecord",
    "reshard": "z",
    "extract": "z",
    "export": "z.parquet",
    "import": "z",
    "view": "z.png",
}
parametrize_commands = pytest.mark.parametrize("command", OUTPUT_NAMES)


def create_source(command, directory, stem="a"):
    if command == "import":
        return write_file(Path(directory, f"{stem}.csv"), "x,y\n1,2\n")
    return write_records(
        Path(directory, f"{stem}.tfrecord"), [{"image": create_image(), "name": stem}]
    )


@parametrize_commands
@pytest.mark.parametrize("flags", [[], ["--overwrite"]], ids=str)
def test_existing_file_beside_a_source_is_not_replaced(run_cli, tmp_path, command, flags):
    source = create_source(command, "data")
    last_match = write_file(Path("data", OUTPUT_NAMES[command]), "content")
    original_files = read_directory(tmp_path)
    assert f"-o {last_match}" in run_cli(command, source, last_match, *flags, expected_status=2)
    assert read_directory(tmp_path) == original_files


@pytest.mark.parametrize("command", sorted(OUTPUT_NAMES.keys() - {"view"}))
@pytest.mark.parametrize("flags", [[], ["--overwrite"]], ids=str)
@pytest.mark.parametrize(
    "directories",
    [
        ("data/cats", "data/dogs"),
        ("data/cats/", "data/dogs/"),
        ("a/x", "b/x"),
        ("a/x", "b/x", "c/x"),
    ],
    ids=str,
)
def test_last_directory_of_a_glob_is_unchanged(run_cli, tmp_path, command, flags, directories):
    for directory in directories:
        create_source(command, directory)
    original_files = read_directory(tmp_path)
    assert "add -o OUT" in run_cli(command, *directories, *flags, expected_status=2)
    assert read_directory(tmp_path) == original_files


@pytest.mark.parametrize("directories", [("a", "b"), ("a/1", "b/2")], ids=str)
def test_file_with_the_name_of_a_source_is_replaced_only_with_output_option(
    run_cli, tmp_path, directories
):
    source, last_match = (
        write_records(Path(directory, "data.tfrecord"), [{"name": directory}])
        for directory in directories
    )
    original_files = read_directory(tmp_path)
    assert "add -o OUT" in run_cli("repair", source, last_match, "--overwrite", expected_status=2)
    assert read_directory(tmp_path) == original_files
    run_cli("repair", source, "-o", last_match, "--overwrite")
    assert list(recordio.read_records(last_match)) == list(recordio.read_records(source))


@pytest.mark.parametrize("directory", ["./data", "data/../data", "{}/data", "alias"])
def test_directory_is_compared_after_normalization(run_cli, tmp_path, directory):
    source = create_source("repair", "data")
    create_source("repair", "data", "b")
    if directory == "alias":
        create_symlink(tmp_path / "alias", tmp_path / "data")
    output = f"{directory.format(tmp_path)}/b.tfrecord"
    assert "add -o OUT" in run_cli("repair", source, output, "--overwrite", expected_status=2)


@parametrize_commands
@pytest.mark.parametrize("flag", ["-o", "--output"])
def test_output_option_replaces_output_beside_a_source(run_cli, tmp_path, command, flag):
    source = create_source(command, "data")
    output = Path("data", OUTPUT_NAMES[command])
    run_cli(command, source, output)
    original_files = read_directory(tmp_path)
    run_cli(command, source, flag, output, "--overwrite")
    assert read_directory(tmp_path) == original_files


@parametrize_commands
def test_positional_output_in_another_directory_is_replaced(run_cli, command):
    source = create_source(command, "data")
    output = Path("out", OUTPUT_NAMES[command])
    first_message = run_cli(command, source, output)
    assert run_cli(command, source, output, "--overwrite") == first_message


def test_empty_directory_beside_a_source_is_a_valid_output(run_cli):
    create_source("reshard", "in")
    Path("out").mkdir()
    run_cli("reshard", "in", "out")
    assert recordio.count("out") == 1


def test_every_positional_argument_is_a_source_with_output_option(run_cli):
    run_cli("reshard", *(create_source("reshard", "data", stem) for stem in "ab"), "-o", "out/x")
    assert recordio.count("out") == 2


def test_output_option_does_not_replace_a_source(run_cli):
    source = create_source("repair", "data")
    assert "source" in run_cli("repair", source, "-o", source, "--overwrite", expected_status=2)


def test_missing_output_is_a_usage_error(run_cli):
    assert "Missing OUT" in run_cli("repair", create_source("repair", "data"), expected_status=2)


def test_convert_rejects_two_outputs(run_cli):
    assert "not both" in run_cli("convert", "photos", "a", "-o", "b", expected_status=2)


def test_convert_replaces_positional_output_beside_the_source(run_cli):
    write_file(Path("photos/a.jpg"), create_image())
    assert run_cli("convert", "photos", "out") == run_cli("convert", "photos", "out", "--overwrite")


@pytest.mark.parametrize("command", [*OUTPUT_NAMES, "convert", "inspect"])
def test_dash_is_rejected_as_output(run_cli, command):
    assert "standard output" in run_cli(
        command, create_source(command, "data"), "-o", "-", expected_status=2
    )
    assert not list(Path().glob("-*"))


def test_dash_is_rejected_as_positional_output_and_in_python(run_cli):
    source = create_source("export", "data")
    assert "standard output" in run_cli("export", source, "-", expected_status=2)
    with pytest.raises(recordio.UsageError, match="standard output"):
        recordio.export(source, "-")


@pytest.mark.parametrize("command", [*OUTPUT_NAMES, "convert"])
def test_empty_output_path_is_rejected(run_cli, tmp_path, command):
    source = create_source(command, "data")
    original_files = read_directory(tmp_path)
    assert "is empty" in run_cli(command, source, "-o", "", "--overwrite", expected_status=2)
    assert read_directory(tmp_path) == original_files


@pytest.mark.parametrize("command", ["export", "view"])
def test_path_suggested_for_directory_output_is_valid(run_cli, command):
    source = create_source(command, "data")
    suggested_path = (
        run_cli(command, source, "-o", "data", expected_status=2).split()[-1].removesuffix(".")
    )
    run_cli(command, source, "-o", suggested_path)
    assert Path(suggested_path).is_file()
