"""The command line: its exit statuses, error messages, option conventions and imports."""

import ast
import json
import os
import re
import subprocess
import sys
from collections import defaultdict

import click
import pytest
from support.files import write_file
from support.frames import FRAMES, flip_bit
from support.paths import ROOT, SAMPLE_DATA
from support.processes import run_python

import recordio
from recordio import cli


@pytest.fixture
def corrupt_file(tmp_path):
    """The relative path of five frames, of which the one at bytes 52-77 is corrupt."""
    write_file(tmp_path / "corrupt", flip_bit(FRAMES, 66))
    return "corrupt"


@pytest.mark.parametrize("command", cli.cli.commands)
def test_help_shows_an_example(run_cli, command):
    assert f"  recordio {command} " in run_cli(command, "--help")


@pytest.mark.parametrize("command", ["validate", "count"])
def test_corruption_exits_with_1_and_the_location(run_cli, corrupt_file, command):
    assert "corrupt, record 2, offset 52" in run_cli(command, corrupt_file, expected_status=1)


def test_corruption_exits_with_1_after_a_json_report(run_cli, corrupt_file):
    output = run_cli("validate", corrupt_file, "--json", expected_status=1)
    assert json.loads(output)["records"] == 4


def test_repair_exits_with_0_and_prints_the_corrupt_range(run_cli, corrupt_file):
    output = run_cli("repair", corrupt_file, "repaired")
    assert "52-77" in output
    assert "Skipped 1 corrupt range (26 B)." in output


def test_existing_output_exits_with_2(run_cli, corrupt_file):
    run_cli("repair", corrupt_file, "repaired")
    assert "--overwrite" in run_cli("repair", corrupt_file, "-o", "repaired", expected_status=2)


def test_missing_source_exits_with_2(run_cli):
    assert "absent" in run_cli("validate", "absent", expected_status=2)


def test_invalid_option_value_exits_with_2_and_an_example(run_cli):
    assert "36x136" in run_cli("convert", "a", "b", "--size", "big", expected_status=2)


def test_unwritable_output_exits_with_2(run_cli, corrupt_file):
    output_path = f"{corrupt_file}/below/a/file"
    assert "corrupt/below" in run_cli("repair", corrupt_file, output_path, expected_status=2)


def test_unknown_command_exits_with_2(run_cli):
    run_cli("unknown", expected_status=2)


def test_closed_pipe_prints_no_error(tmp_path):
    path = write_file(tmp_path / "x", FRAMES * 9999)
    command = [sys.executable, "-m", "recordio", "head", "-n", "99999", path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == b""


def test_keyboard_interrupt_exits_with_130(run_cli, monkeypatch):
    def raise_interrupt(**arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("recordio.validate", raise_interrupt)
    assert run_cli("validate", "x", expected_status=130) == "Interrupted.\n"


def test_commands_on_small_files_import_no_heavy_package():
    code = """
        import sys, recordio.cli
        from recordio import Dataset, Writer
        for command in ("count", "head", "validate"):
            recordio.cli.run_command([command, sys.argv[1]])
        print(sorted({"numba", "PIL", "torch", "pyarrow", "fsspec", "tqdm"} & sys.modules.keys()))
    """
    assert run_python(code, SAMPLE_DATA / "tensorflow-gzip").stdout.endswith("[]\n")


def test_help_does_not_import_numpy():
    code = """
        import sys, recordio.cli
        recordio.cli.run_command(["--help"])
        print("numpy" in sys.modules)
    """
    assert run_python(code).stdout.endswith("False\n")


def test_missing_extra_prints_the_install_command(run_cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    output = run_cli("count", "s3://bucket/x", expected_status=2)
    assert "pip install 'recordio-tfrecord[s3]'" in output


def test_error_spells_an_option_for_the_interface_that_was_called(run_cli, corrupt_file):
    run_cli("repair", corrupt_file, "repaired")
    cli_message = run_cli("repair", corrupt_file, "-o", "repaired", expected_status=2)
    assert "--overwrite" in cli_message
    assert "=" not in cli_message
    assert "repair()" not in cli_message

    with pytest.raises(recordio.UsageError, match=r"^repair\(\): .*overwrite=True") as raised:
        recordio.repair(corrupt_file, "repaired")
    assert "--" not in str(raised.value)


def test_no_string_outside_the_cli_package_contains_a_flag():
    """Such messages must use `format_option`. Code spans and style sheets are exempt."""
    for path in (ROOT / "recordio").rglob("*.py"):
        if path.parent.name == "cli":
            continue
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                prose = re.sub(r"(?s)`.*?`|<style>.*", "", node.value)
                assert not re.search(r"(^| )--[a-z]", prose), path


@pytest.mark.parametrize("command", cli.cli.commands)
def test_command_has_json_and_has_overwrite_if_it_writes(command):
    flags = {flag for parameter in cli.cli.commands[command].params for flag in parameter.opts}
    assert "--json" in flags
    if "--output" in flags:
        assert "--overwrite" in flags


def test_option_has_the_same_syntax_in_all_commands():
    syntaxes_by_name = defaultdict(set)
    for command in cli.cli.commands.values():
        for parameter in command.params:
            if isinstance(parameter, click.Option):
                syntaxes_by_name[parameter.name].add((parameter.metavar, parameter.is_flag))
    assert [name for name, syntaxes in syntaxes_by_name.items() if len(syntaxes) > 1] == []


@pytest.mark.parametrize(
    ("partial_line", "expected_completion"),
    [("val", "plain,validate"), ("view x --ov", "plain,--overwrite"), ("count sh", "file,sh")],
)
def test_shell_completes_commands_options_and_paths(partial_line, expected_completion):
    environment = os.environ | {
        "COMP_WORDS": f"recordio {partial_line}",
        "COMP_CWORD": str(len(partial_line.split())),
        "_RECORDIO_COMPLETE": "bash_complete",
    }
    process = run_python("import recordio.cli; recordio.cli.main()", env=environment)
    assert process.stdout.split() == [expected_completion]


@pytest.mark.parametrize(
    "command", ["count", "validate", "inspect", "index", "reshard", "export", "extract"]
)
def test_allow_partial_accepts_a_missing_shard(run_cli, tmp_path, command):
    run_cli("convert", SAMPLE_DATA / "images", "in", "--shards", "3")
    next(tmp_path.glob("in/*-00001-of-00003")).unlink()
    output_arguments = ["out"] if command in ("reshard", "export", "extract") else []
    assert "missing" not in run_cli(command, "in", *output_arguments, "--allow-partial")
