"""import_table(): the effect of `missing`, `text_column` and `decimal` on typed cells."""

import numpy as np
import openpyxl
import pytest
from support.files import write_file

import recordio


def import_json_lines(directory, text, **options):
    recordio.import_table(write_file(directory / "a.jsonl", text), directory / "out/x", **options)
    return [
        {key: None if value is None else np.asarray(value).tolist() for key, value in row.items()}
        for row in recordio.read_examples(directory / "out")
    ]


@pytest.mark.parametrize(
    ("value", "marker"),
    [("-999", "-999"), ("-999.0", "-999"), ('"-999"', "-999"), ('"NA"', "NA"), ("true", "true")],
)
def test_missing_value_in_json_lines_becomes_null(tmp_path, value, marker):
    text = f'{{"x": {value}, "y": {{"z": {value}}}}}\n{{"x": 1, "y": {{"z": 2}}}}\n'
    expected = [{"x": None, "y/z": None}, {"x": [1], "y/z": [2]}]
    assert import_json_lines(tmp_path, text, missing=marker) == expected


def test_missing_number_does_not_match_a_json_boolean(tmp_path):
    assert import_json_lines(tmp_path, '{"x": true}\n', missing="1") == [{"x": [1]}]


def test_text_column_stores_mixed_json_values_as_text(tmp_path):
    records = import_json_lines(tmp_path, '{"id": 7}\n{"id": "a"}\n', text_column="ID")
    assert records == [{"id": [b"7"]}, {"id": [b"a"]}]


def test_decimal_comma_does_not_change_numeric_workbook_cells(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["x"], [1.125], ["2,5"]):
        workbook.active.append(row)
    workbook.save(tmp_path / "a.xlsx")
    recordio.import_table(tmp_path / "a.xlsx", tmp_path / "out/x", decimal=",")
    assert recordio.Dataset(tmp_path / "out")[:]["x"].tolist() == [1.125, 2.5]
