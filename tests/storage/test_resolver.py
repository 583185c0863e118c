"""Which files of a directory the text and table readers select."""

import pytest
from support.files import write_file

import recordio
from recordio import Dataset, UsageError


def test_files_in_subdirectory_require_recursive_glob(tmp_path):
    write_file(tmp_path / "a.txt", "a")
    write_file(tmp_path / "nested/b.txt", "b")
    with pytest.raises(UsageError, match="/nested"):
        Dataset.from_lines(tmp_path)
    assert Dataset.from_lines(tmp_path / "**")[:]["text"] == [b"a", b"b"]


def test_import_table_reads_file_with_leading_underscore(tmp_path):
    for name, text in {"_0.csv": "i\n0\n", "a.csv": "i\n1\n", "_SUCCESS": ""}.items():
        write_file(tmp_path / "input" / name, text)
    assert recordio.import_table(tmp_path / "input", tmp_path / "output/")["records"] == 2
