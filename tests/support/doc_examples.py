"""Runs the code blocks of a documentation page, and checks their output."""

import contextlib
import doctest
import io
import re
import shlex
import shutil

from recordio import cli
from support.files import write_file
from support.paths import ROOT, SAMPLE_DATA

PAGES_NEEDING_EXTRAS = ["docs/frameworks.md", "docs/pytorch.md", "docs/scale.md"]
DOC_PAGES = [
    "README.md",
    "CONTRIBUTING.md",
    *(f"docs/{path.name}" for path in sorted((ROOT / "docs").glob("*.md"))),
]
# The groups are a fenced block's language, title and content.
CODE_BLOCK_PATTERN = re.compile(
    r'^```(python|sh|text|output)(?: title="(.*?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL
)


def _run_code_block(language, code, page, namespace):
    """Execute a Python block, or the `recordio` commands of a shell block. Return the output."""
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        if language == "python":
            exec(compile(code, page, "exec"), namespace)
        elif language == "sh":
            for command in re.findall(r"^recordio (.*)", code, re.MULTILINE):
                expected_status = 1 if "# exits with 1" in command else 0
                assert cli.run_command(shlex.split(command, comments=True)) == expected_status, (
                    command
                )
    return stdout.getvalue()


def run_doc_examples(page, directory, monkeypatch):
    """Run the code blocks of `page` in order, in `directory`, with a copy of sample_data.

    A block with a title is written to the file of that name. An `output` block must match what the
    preceding block printed; "..." in it matches any text.
    """
    shutil.copytree(SAMPLE_DATA, directory / "sample_data")
    monkeypatch.chdir(directory)
    namespace = {}
    output = ""
    for language, title, code in CODE_BLOCK_PATTERN.findall((ROOT / page).read_text("utf-8")):
        if title:
            write_file(directory / title, code)
        if language == "output":
            flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
            assert doctest.OutputChecker().check_output(code, output, flags), output
        output = _run_code_block(language, code, page, namespace)
