"""Datasets from arrays, .npy files, complete files and lines of text."""

import gc

import numpy as np
import pytest
from support.datasets import get_ids
from support.files import write_file
from support.processes import measure_peak_megabytes, run_python

from recordio import DataError, Dataset, UsageError


def test_npy_truncated_after_opening_raises(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((9, 99_999)))
    code = """
        import os, sys, recordio
        dataset = recordio.Dataset.from_npy(sys.argv[1])
        os.truncate(sys.argv[1], 200)
        print(len(dataset[8]["data"]))
    """
    result = run_python(code, tmp_path / "x.npy", check=False)
    if (tmp_path / "x.npy").stat().st_size == 200:
        assert "DataError" in result.stderr
    else:  # Windows does not truncate a mapped file.
        assert result.stdout.strip() == "99999"


def test_npy_can_be_overwritten_after_its_dataset_is_released(tmp_path):
    for value in (1, 2):
        np.save(tmp_path / "x.npy", np.full(4 - value, value))
        assert Dataset.from_npy(tmp_path / "x.npy")[:]["data"].tolist() == [value] * (4 - value)
        gc.collect()


def test_array_batches_span_repeats():
    dataset = Dataset.from_arrays({"x": np.arange(20).reshape(10, 2), "i": np.arange(10)})
    assert get_ids(dataset.repeat().batch(6).take(2)) == [[0, 1, 2, 3, 4, 5], [6, 7, 8, 9, 0, 1]]


def test_lists_of_text_and_ragged_rows_are_columns():
    batch = Dataset.from_arrays({"s": ["a", "é"], "r": [[1], [2, 3]]})[[1, 0]]
    assert batch["s"] == ["é".encode(), b"a"]
    assert batch["r"].tolist() == [[2, 3], [1]]


def test_columns_of_different_lengths_raise():
    with pytest.raises(UsageError, match="from_arrays.*{'a': 1, 'b': 2}"):
        Dataset.from_arrays({"a": [1], "b": [1, 2]})


@pytest.fixture
def npy_directory(tmp_path):
    for index, values in enumerate(np.arange(15.0).reshape(3, 5, 1)):
        np.save(tmp_path / f"{index}.npy", values * [1, 10, 100])
    return tmp_path


@pytest.fixture
def batches(npy_directory):
    return Dataset.from_npy(npy_directory, {"i": 0, "x": slice(1, None)}).repeat().batch(8).take(3)


def test_npy_batches_span_files_and_repeats(batches):
    assert get_ids(batches) == [[*range(8)], [*range(8, 15), 0], [*range(1, 9)]]


def test_npy_column_supports_one_hot(batches):
    assert batches.one_hot("i", 15)[1]["i"].tolist() == np.eye(15)[[*range(8, 15), 0]].tolist()


def test_npy_without_columns_uses_the_key_data(npy_directory):
    assert Dataset.from_npy(npy_directory / "*.npy")[7]["data"].tolist() == [7, 70, 700]


def test_pickled_npy_raises(npy_directory):
    np.save(npy_directory / "pickled.npy", np.array([{}]))
    with pytest.raises(DataError, match="pickled.npy"):
        Dataset.from_npy(npy_directory)


def test_npy_is_not_loaded_into_memory(tmp_path):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.uint8, (1000, 2_000_000))
    code = "import recordio, sys; print(recordio.Dataset.from_npy(sys.argv[1])[999]['data'].shape)"
    output, peak_megabytes = measure_peak_megabytes(code, tmp_path)
    assert output == ["(2000000,)"]
    assert peak_megabytes < 400


@pytest.fixture
def text_directory(tmp_path):
    for name in "ABC":
        write_file(tmp_path / f"{name}.csv", f"{name}1\n{name}2\n{name}3\n")
    return tmp_path


def test_each_file_is_a_record(text_directory):
    assert Dataset.from_files(text_directory)[1] == {"name": b"B.csv", "content": b"B1\nB2\nB3\n"}


def test_each_line_is_a_record(text_directory):
    lines = Dataset.from_lines(text_directory / "*.csv")
    assert len(lines) == 9
    assert lines[3] == {"key": b"B.csv:1", "text": b"B1"}


def test_shuffle_shards_keeps_the_lines_of_a_file_together(text_directory):
    shuffled = Dataset.from_lines(text_directory / "*.csv").shuffle_shards()
    orders = {b"".join(record["text"] for record in shuffled) for _ in range(12)}
    assert len(orders) > 2
    assert all(b"A1A2A3" in order for order in orders)


@pytest.mark.parametrize(
    "data", [b"a\n\nbc\n", b"a\r\n\r\nbc", b"a\r\rbc\r", b"\xef\xbb\xbfa\n\r\nbc\r\n"]
)
@pytest.mark.parametrize("scan_size", [1, 2, 1000])
def test_line_terminators_are_detected_across_chunks(tmp_path, monkeypatch, data, scan_size):
    monkeypatch.setattr("recordio.pipeline.sources.files._SCAN_CHUNK_BYTES", scan_size)
    path = write_file(tmp_path / "t", data)
    assert Dataset.from_lines(path)[:]["text"] == [b"a", b"", b"bc"]
    assert Dataset.from_lines(path, skip_header=1, skip_blank=True)[:]["key"] == [b"t:3"]
