"""Tests how table files are decompressed and decoded."""

import gzip

import pytest
from support.files import write_file

from recordio import DataError
from recordio.storage.resolver import resolve_store
from recordio.tables.table_file import TableFile


def read_lines(path):
    store, store_path = resolve_store(path)
    return list(TableFile(store, store.stat(store_path)).iter_lines())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz"])
def test_lines_are_decoded_with_their_terminators(tmp_path, name, encoding):
    lines = ["a,é\r\n", "b\r", "c\n", "d"]
    data = "".join(lines).encode(encoding)
    path = write_file(tmp_path / name, gzip.compress(data) if name.endswith(".gz") else data)
    assert read_lines(path) == lines


@pytest.mark.parametrize("line_terminator", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("valid_line_count", [0, 2, 5000])
def test_invalid_utf8_error_names_the_line(tmp_path, valid_line_count, line_terminator):
    valid_text = f"a,é{line_terminator}" * valid_line_count
    path = write_file(tmp_path / "t.csv", valid_text.encode() + "b,é\nc,d\n".encode("cp1252"))
    with pytest.raises(DataError, match=f"Line {valid_line_count + 1} .*UTF-8"):
        read_lines(path)
