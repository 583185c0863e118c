"""The fixture that runs the command line in this process."""

import pytest

from recordio import cli


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch):
    """A function that runs a command in `tmp_path`, and returns its stdout and stderr.

    It asserts the exit status, and that no terminal escape sequence was printed.
    """
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, expected_status=0):
        exit_status = cli.run_command([str(argument) for argument in arguments])
        output = "".join(capsys.readouterr())
        assert exit_status == expected_status, output
        assert "\x1b" not in output
        return output

    return run_command
