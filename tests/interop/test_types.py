"""mypy's results for a program that uses recordio."""

import sys

import pytest
from support.paths import ROOT
from support.processes import run_command

INVALID_STATEMENTS = [
    'recordio.Image(8, crop="centre")',
    'recordio.Dataset("x", on_error="ignore")',
    'recordio.validate("x")["okk"]',
    'recordio.Dataset("x").distribute(remainder="keep")',
    'recordio.Writer("x", compression="zip")',
    'recordio.convert_images("x", "y")["splits"]["train"]["record"]',
    "recordio.Datasett",
]
VALID_CODE = """
features = {"image": recordio.Image(8, crop="center"), "label": recordio.Fixed("int64")}
for batch in recordio.Dataset("x", features, on_error="skip").shuffle().padded_batch(2, length=3):
    print(batch["image"].shape, recordio.to_arrow(batch))
is_ok: bool = recordio.validate("x")["ok"]
with recordio.Writer("x", compression="gzip") as writer:
    writer.write({"label": 3})
    writer.write_batch({"label": [3, 4], "name": ["a", "b"]})
print(recordio.Dataset.from_arrays({"x": [[1], [2, 3]]})[0], recordio.proto.Example())
"""


@pytest.fixture(scope="module")
def rejected_lines(tmp_path_factory):
    """The source lines for which mypy reports an error."""
    lines = ["import recordio", *INVALID_STATEMENTS, *VALID_CODE.splitlines()]
    program = tmp_path_factory.mktemp("user") / "program.py"
    program.write_text("\n".join(lines))
    output = run_command(sys.executable, "-m", "mypy", program, cwd=ROOT, check=False).stdout
    errors = [message.split(":") for message in output.splitlines() if ": error:" in message]
    assert {path for path, *_ in errors} == {str(program)}, output
    return {lines[int(line_number) - 1] for _, line_number, *_ in errors}


@pytest.mark.parametrize("statement", INVALID_STATEMENTS)
def test_invalid_statement_is_rejected(rejected_lines, statement):
    assert statement in rejected_lines


def test_valid_code_is_accepted(rejected_lines):
    assert rejected_lines <= set(INVALID_STATEMENTS)
