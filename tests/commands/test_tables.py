"""import_table(), export() and to_arrow(): Parquet, CSV, JSON Lines and Arrow."""

import datetime
import decimal
import gzip

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.files import read_directory, write_file
from support.paths import CORPUS, SAMPLE_DATA, list_corpus_files, needs_shared

import recordio
from recordio import DataError, Dataset, UsageError, export, import_table, to_arrow

ARROW_COLUMNS = {
    "big": pa.array([2**63 - 1, None, -(2**63)]),
    "small": pa.array([1, 2, 3], pa.int8()),
    "double": pa.array([0.1, 1e300, -0.0]),
    "maybe_double": pa.array([None, 0.1, 2.0]),
    "single": pa.array([0.5, None, 1.5], pa.float32()),
    "flag": pa.array([True, None, False]),
    "text": pa.array(["é", None, ""]),
    "blob": pa.array([b"\xff\0", b"", b"x"]),
    "ints": pa.array([[1, 2], [], None]),
    "ones": pa.array([[1], [2], [3]]),
    "doubles": pa.array([[0.1], None, [0.2, 0.3]]),
    "words": pa.array([["a", "b"], None, []]),
    "pair": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.int32(), 2)),
    "grid": pa.array([[[1, 2]], [[3], [4]], None]),
    "when": pa.array([datetime.datetime(2027, 1, 2), None, datetime.datetime(1970, 1, 1)]),
    "day": pa.array([datetime.date(2027, 1, 2)] * 3),
    "money": pa.array([decimal.Decimal("1.10"), None, decimal.Decimal("2.25")]),
    "nothing": pa.array([None, None, None], pa.int64()),
}

CSV_TEXT = 'id,score,name,zip\n9007199254740993,0.1,"a, b",01234\n,2,é,99\n'
TSV_TEXT = "id\tscore\tname\tzip\n9007199254740993\t0.1\ta, b\t01234\n\t2\té\t99\n"
# Each of these files encodes `EXPECTED_COLUMNS`.
TABLE_FILES = {
    "x.csv": CSV_TEXT,
    "bom.CSV": "\ufeff" + CSV_TEXT.replace("\n", "\r\n"),
    "title.csv": "Report,,,\n,,,\n" + CSV_TEXT.replace("\n", "\n\n") + ",,,\n",
    "german.csv": "id;score;name;zip\n9007199254740993;0,1;a, b;01234\nNA;2;é;99\n",
    "utf16.tsv": TSV_TEXT.encode("utf-16"),
    "x.csv.gz": gzip.compress(CSV_TEXT.encode()),
    "x.jsonl": (
        '\ufeff{"id":9007199254740993,"score":0.1,"name":"a, b","zip":"01234"}\r\n\r\n'
        '{"score":2,"name":"é","zip":"99"}'
    ),
}
EXPECTED_COLUMNS = {
    "id": [9007199254740993, None],
    "score": [0.1, 2.0],
    "name": ["a, b", "é"],
    "zip": ["01234", "99"],
}


def import_and_export(directory, source):
    """Import `source` to `directory/shards`, export that, and return the exported table."""
    import_table(source, directory / "shards/x")
    export(directory / "shards", directory / "exported.parquet")
    return pq.read_table(directory / "exported.parquet")


@pytest.fixture
def late_change_path(tmp_path):
    """JSON Lines whose last row changes the type of "a", and adds "b"."""
    return write_file(tmp_path / "x.jsonl", '{"a": 1}\n' * 5000 + '{"a": 0.5, "b": {"c": [1]}}\n')


@pytest.mark.parametrize("depth", [65, 3000])
def test_json_row_too_deep_for_arrow_raises(tmp_path, depth):
    path = write_file(tmp_path / "x.jsonl", '{"a":' * depth + "1" + "}" * depth)
    with pytest.raises(DataError, match="nest"):
        import_table(path, tmp_path / "out")


def test_parquet_round_trip_keeps_values_and_types(tmp_path):
    pq.write_table(pa.table(ARROW_COLUMNS), tmp_path / "in.parquet", row_group_size=2)
    original_table = pq.read_table(tmp_path / "in.parquet")
    exported_table = import_and_export(tmp_path, tmp_path / "in.parquet")
    assert exported_table.to_pydict() == original_table.to_pydict()
    assert exported_table.schema == original_table.schema
    record = list(recordio.read_examples(tmp_path / "shards"))[1]
    assert record["big"] is None
    assert record["ints"].dtype == np.int64


def test_to_arrow_shares_memory_with_the_batch():
    columns = {
        "vector": np.ones((4, 3)),
        "matrix": np.ones((4, 2, 2)),
        "ragged": [[1], [], [2, 3], [4]],
        "text": list("abcd"),
    }
    batch = Dataset.from_arrays(columns).batch(2)[1]
    arrow_batch = to_arrow(batch)
    arrow_batch.validate(full=True)
    assert arrow_batch["ragged"].to_pylist() == [[2, 3], [4]]
    assert arrow_batch["text"].to_pylist() == [b"c", b"d"]
    buffers = {
        "vector": batch["vector"],
        "matrix": batch["matrix"],
        "ragged": batch["ragged"].values,
        "text": batch["text"].data,
    }
    for key, buffer in buffers.items():
        assert arrow_batch[key].buffers()[-1].address == buffer.ctypes.data


@pytest.mark.parametrize("file_name", TABLE_FILES)
def test_text_formats_import_to_the_same_columns(tmp_path, file_name):
    path = write_file(tmp_path / file_name, TABLE_FILES[file_name])
    assert import_and_export(tmp_path, path).to_pydict() == EXPECTED_COLUMNS


def test_column_types_are_inferred_from_all_rows(tmp_path, late_change_path):
    rows = import_and_export(tmp_path, late_change_path).to_pylist()
    assert rows[-2:] == [{"a": 1.0, "b/c": None}, {"a": 0.5, "b/c": [1]}]


def test_float32_stores_floats_as_float_lists(tmp_path, late_change_path):
    import_table(late_change_path, tmp_path / "out/x", float32=True)
    assert next(recordio.read_examples(tmp_path / "out"))["a"].dtype == np.float32


@pytest.mark.parametrize(
    ("file_name", "content", "pattern"),
    [
        ("x.csv", "a,b\n1,2\n3,4\n5\n", "Line 4 has 1 "),
        ("x.csv", 'a,b\n1,2\n3,"1,200.5"\n', "thousands"),
        ("x.csv", "a,a\n1,2\n", "column.*'a'"),
        ("x.csv", "a\né\n".encode("cp1252"), "UTF-8"),
        ("x.jsonl", '{"a": 1}\n[2]\n', "Line 2"),
        ("x.jsonl", '{"a": [1, null]}\n', "'a'.*null"),
    ],
)
def test_invalid_table_raises_and_writes_no_file(tmp_path, file_name, content, pattern):
    with pytest.raises((DataError, UsageError), match=pattern):
        import_table(write_file(tmp_path / file_name, content), tmp_path / "out/x")
    assert read_directory(tmp_path / "out") == {}


def test_images_are_exported_as_encoded_files(tmp_path):
    recordio.convert_images(SAMPLE_DATA / "images", tmp_path / "shards")
    export(tmp_path / "shards", tmp_path / "x.parquet")
    rows = pq.read_table(tmp_path / "x.parquet").to_pylist()
    assert {row["filename"]: row["image"] for row in rows} == read_directory(SAMPLE_DATA / "images")


@needs_shared
@pytest.mark.parametrize(
    "corpus_file",
    [entry for entry in list_corpus_files() if "example" in str(entry["payload"])],
    ids=lambda entry: entry["path"],
)
def test_export_of_corpus_file_has_every_record_and_feature(tmp_path, corpus_file):
    export(CORPUS / corpus_file["path"], tmp_path / "x.parquet")
    table = pq.read_table(tmp_path / "x.parquet")
    assert len(table) == corpus_file["records"]
    for feature in corpus_file.get("features", []):
        if feature["kind"] != "none":
            assert len(table) - table[feature["key"]].null_count == feature["records"]
