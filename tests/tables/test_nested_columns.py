"""Tests how `import_table` stores nested columns."""

import json

import pytest
from support.files import write_file

from recordio import Dataset, import_table


@pytest.mark.parametrize(
    ("values", "key", "expected"),
    [
        ([[{"r": "u"}, {"r": "a"}], []], "m/r", [[b"u", b"a"], []]),
        ([[{"r": "u", "tool": "t"}, {"r": "a"}]], "m/tool", [[[b"t"], []]]),
        ([[[1, 2], [3]], [[4]]], "m", [[[1, 2], [3]], [[4]]]),
        ([[{"calls": [{"name": "f"}, {"name": "g"}]}, {}]], "m/calls/name", [[[b"f", b"g"], []]]),
        ([[{"c": "x"}, {"c": ["y"]}]], "m", [b'[{"c": "x"}, {"c": ["y"]}]']),
        ([[[0.1], [0.2, 0.3]]], "m", [b"[[0.1], [0.2, 0.3]]"]),
    ],
)
def test_nested_column_is_stored_as_list_feature_list_or_json(tmp_path, values, key, expected):
    text = "\n".join(json.dumps({"m": value}) for value in values)
    import_table(write_file(tmp_path / "t.jsonl", text), tmp_path / "out/x")
    assert Dataset(tmp_path / "out")[:][key].tolist() == expected
