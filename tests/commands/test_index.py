"""index(): manifests and DALI indexes for shards that other tools wrote."""

import pytest
from support.datasets import get_ids
from support.files import list_visible_files
from support.shards import write_numbered_shards

import recordio
from recordio import DataError, Dataset


@pytest.fixture
def directory(tmp_path):
    return write_numbered_shards(tmp_path, [3, 0, 2])


@pytest.fixture
def indexed_directory(directory):
    recordio.index(directory)
    recordio.index(directory, dali=True)
    return directory


def test_report_counts_the_records(directory):
    assert recordio.index(directory)["records"] == 5


def test_index_adds_no_visible_file(directory):
    recordio.index(directory)
    assert len(list_visible_files(directory)) == 3


def test_dali_index_lists_offsets_and_sizes(indexed_directory):
    content = (indexed_directory / "data-00000-of-00003.idx").read_text()
    assert content == "0 30\n30 30\n60 30\n"


def test_checkpoint_saved_before_indexing_resumes_at_the_same_record(directory):
    iterator = iter(Dataset(directory))
    assert get_ids([next(iterator), next(iterator)]) == [0, 1]
    state = iterator.state_dict()
    recordio.index(directory)
    recordio.index(directory, dali=True)

    resumed_iterator = iter(Dataset(directory / "data*"))
    resumed_iterator.load_state_dict(state)
    assert get_ids(resumed_iterator) == [2, 3, 4]


def test_indexed_shards_are_counted_without_a_scan(indexed_directory, monkeypatch):
    monkeypatch.setattr("recordio.shards.shard.scan_frames", None)  # a scan would now fail
    assert recordio.count(indexed_directory) == 5
    assert len(Dataset(indexed_directory)) == 5


def test_shards_changed_since_indexing_raise(indexed_directory):
    write_numbered_shards(indexed_directory, [3, 1, 2])
    with pytest.raises(DataError) as raised:
        recordio.count(indexed_directory)
    assert raised.value.kind == "manifest"


def test_overwrite_indexes_changed_shards_again(indexed_directory):
    write_numbered_shards(indexed_directory, [3, 1, 2])
    recordio.index(indexed_directory, overwrite=True)
    assert get_ids(Dataset(indexed_directory)) == list(range(6))
