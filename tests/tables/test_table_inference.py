"""Tests how `import_table` infers headers, quoting and column types."""

import csv
import io

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.files import write_file

from recordio import DataError, export, import_table


def import_columns(directory, source, **options):
    """Import `source`, which is CSV text or paths, and return the stored columns as lists."""
    if isinstance(source, str):
        source = write_file(directory / "t.csv", source)
    import_table(source, directory / "out/x", overwrite=True, **options)
    export(directory / "out", directory / "exported.parquet", overwrite=True)
    return pq.read_table(directory / "exported.parquet").to_pydict()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Exported,today,,,\na,b,c,d,e\n1,2,3,4,5\n", {k: [n] for n, k in enumerate("abcde", 1)}),
        ("# one, comment\nname,city\nbob,rome\n", {"name": ["bob"], "city": ["rome"]}),
        ("name,2020,2021\nbob,1,2\n", {"name": ["bob"], "2020": [1], "2021": [2]}),
        ('a, b, c\n1, x, "y, z"\n', {"a": [1], "b": ["x"], "c": ["y, z"]}),
        ("name,city\nbob,Paris,\nann,Rome,\n", {"name": ["bob", "ann"], "city": ["Paris", "Rome"]}),
        ("phone\n+15551234567\n", {"phone": ["+15551234567"]}),
        ("a,b\n1,2\na,b\n3,4\n", {"a": [1, 3], "b": [2, 4]}),
        ('a,b\nx,""\ny,\n', {"a": ["x", "y"], "b": ["", None]}),
        ("a,b\n12E3,1e3\n45E1,2.5\n", {"a": ["12E3", "45E1"], "b": [1000, 2.5]}),
        ("a;b\n1.200;1,200\n0.5;3\n", {"a": [1.2, 0.5], "b": [1.2, 3]}),
        ("ticket\n113803\nPC 17599\n373450\n", {"ticket": ["113803", "PC 17599", "373450"]}),
        ('a\tb\n"x\t1\ny\t2\nz"\t3\n', {"a": ['"x', "y", 'z"'], "b": [1, 2, 3]}),
        ('a\tb\n"say ""hi"""\t1\ny\t2\n', {"a": ['say "hi"', "y"], "b": [1, 2]}),
        ('a\tb\n1\t"two\nlines"\n2\ty\n', {"a": [1, 2], "b": ["two\nlines", "y"]}),
    ],
)
def test_unambiguous_table_needs_no_options(tmp_path, text, expected):
    assert import_columns(tmp_path, text) == expected


# Each case is (text, error pattern, the options that resolve it, expected columns).
AMBIGUOUS_TABLES = [
    ("a\n1\n#DIV/0!\n", "missing=", {"missing": "#DIV/0!"}, {"a": [1, None]}),
    ("a\n" + "1\n" * 30 + "l\n", "Line 32 .*'l'", {"text_column": "a"}, {"a": [*"1" * 30, "l"]}),
    ("a;b\nx;1.200\n", "decimal=", {"decimal": ","}, {"a": ["x"], "b": [1200]}),
    ('a,b\nx,"1,200.5"\n', "decimal=", {"decimal": "."}, {"a": ["x"], "b": [1200.5]}),
    (
        "a,b\nx,1\nTotal,1\n",
        "Line 3 .*'Total'.*text_column='a'",
        {"text_column": "a"},
        {"a": ["x", "Total"], "b": [1, 1]},
    ),
    (
        "My,pets\na,b,c\nx,y,z\n",
        "Line 1 .*header_line=2",
        {"header_line": 2},
        {"a": ["x"], "b": ["y"], "c": ["z"]},
    ),
    ("1,2\n3,4\n", "header_line=0", {"header_line": 0}, {"column_1": [1, 3], "column_2": [2, 4]}),
    ("a,b\nkg,m\n1,2\n3,4\n", "Line 2 .*'kg'", {"header_line": 2}, {"kg": [1, 3], "m": [2, 4]}),
]


@pytest.mark.parametrize(("text", "error_pattern"), [case[:2] for case in AMBIGUOUS_TABLES])
def test_ambiguous_table_raises(tmp_path, text, error_pattern):
    with pytest.raises(DataError, match=error_pattern):
        import_columns(tmp_path, text)


@pytest.mark.parametrize(("text", "_", "options", "expected"), AMBIGUOUS_TABLES)
def test_option_resolves_ambiguous_table(tmp_path, text, _, options, expected):
    assert import_columns(tmp_path, text, **options) == expected


def test_text_from_csv_writer_round_trips(tmp_path):
    cells = st.text('xy ,;"\n', min_size=1, max_size=7).filter(str.strip)

    @settings(max_examples=60, deadline=None, derandomize=True)
    @given(st.lists(st.tuples(cells, cells), min_size=1, max_size=3))
    def check_round_trip(rows):
        buffer = io.StringIO()
        csv.writer(buffer).writerows([("one", "two"), *rows])
        columns = import_columns(tmp_path, buffer.getvalue(), separator=",")
        assert list(zip(*columns.values(), strict=True)) == rows

    check_round_trip()


def test_long_cell_is_imported_without_changing_the_csv_field_size_limit(tmp_path):
    original_limit = csv.field_size_limit(1000)
    try:
        long_text = "x" * 200_000
        assert import_columns(tmp_path, f"a,b\n{long_text},1\n") == {"a": [long_text], "b": [1]}
        assert csv.field_size_limit() == 1000
    finally:
        csv.field_size_limit(original_limit)


def test_column_has_the_same_type_in_all_files(tmp_path):
    paths = [write_file(tmp_path / "1.csv", "a\n1\n"), write_file(tmp_path / "2.csv", "a\n007\n")]
    assert import_columns(tmp_path, paths) == {"a": ["1", "007"]}


@pytest.mark.parametrize("glob_suffix", ["", "**"])
def test_hive_partitions_become_columns(tmp_path, glob_suffix):
    expected = {"label": ["a b", "c", None], "x": [1, 2, 3], "year": [2020, 2021, 2021]}
    pq.write_to_dataset(pa.table(expected), tmp_path / "run=1", ["year", "label"])
    columns = import_columns(tmp_path, tmp_path / "run=1" / glob_suffix)
    assert columns.keys() == expected.keys()
    rows = set(zip(*(columns[name] for name in expected), strict=True))
    assert rows == set(zip(*expected.values(), strict=True))


def test_workbook_without_formula_results_raises(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["a", "b"])
    workbook.active.append([1, "=A2*2"])
    workbook.save(tmp_path / "t.xlsx")
    with pytest.raises(DataError, match="formulas have no values"):
        import_columns(tmp_path, tmp_path / "t.xlsx")
