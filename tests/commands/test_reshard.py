"""reshard(): the sizes of the new shards, the order of their records, and deduplication."""

import os
import pickle

import numpy as np
import pytest
from support.datasets import get_flat_ids, get_ids
from support.files import read_directory, write_file
from support.images import create_image
from support.processes import measure_peak_megabytes
from support.shards import write_numbered_shards, write_numbers, write_records

import recordio
from recordio import Dataset
from recordio.shards.discovery.shard_search import open_shards

parametrize_shard_sizes = pytest.mark.parametrize(
    ("options", "expected_counts"),
    [
        ({"shards": 1}, [100]),
        ({"shards": 3}, [33, 33, 34]),
        ({"max_records": 40}, [40, 40, 20]),
        ({"max_bytes": 1000}, [33, 33, 33, 1]),
    ],
)


@pytest.fixture(params=[False, True], ids=["uncompressed", "gzip"])
def source(tmp_path, request):
    return write_numbered_shards(tmp_path / "in", [70, 0, 30], request.param)


@parametrize_shard_sizes
def test_shards_have_the_requested_sizes_and_keep_the_order(
    tmp_path, source, options, expected_counts
):
    paths = recordio.reshard(source, tmp_path / "out/x", compression="zlib", **options)["files"]
    assert [recordio.count(path) for path in paths] == expected_counts
    assert get_ids(Dataset(tmp_path / "out")) == list(range(100))


@parametrize_shard_sizes
def test_shuffle_writes_each_record_once_in_a_new_order(tmp_path, source, options, expected_counts):
    recordio.reshard(source, f"{tmp_path}/out/", shuffle=True, seed=3, threads=1, **options)
    ids = get_flat_ids(Dataset(tmp_path / "out").batch(9))
    assert sorted(ids) == list(range(100))
    assert ids != sorted(ids)


@parametrize_shard_sizes
def test_shuffled_output_is_independent_of_the_thread_count(
    tmp_path, source, options, expected_counts
):
    for threads in (1, 4):
        output = f"{tmp_path}/out{threads}/"
        recordio.reshard(source, output, shuffle=True, seed=3, threads=threads, **options)
    assert read_directory(tmp_path / "out1") == read_directory(tmp_path / "out4")
    assert len(os.listdir(tmp_path / "out1")) == len(expected_counts) + 2  # a manifest and an index


@pytest.mark.parametrize(
    "options", [{}, {"shards": 3}, {"max_records": 4, "shuffle": True}], ids=str
)
def test_dedupe_keeps_one_copy_of_each_record(tmp_path, options):
    Dataset.from_arrays({"i": np.arange(30) % 11}).save(tmp_path / "in/x", 3, compression="gzip")
    report = recordio.reshard(tmp_path / "in", tmp_path / "out/x", dedupe=True, **options)
    assert report["duplicates"] == 19
    assert sorted(get_ids(Dataset(tmp_path / "out"))) == list(range(11))


@pytest.mark.parametrize("raw", [False, True])
def test_dedupe_images_drops_the_duplicates_that_validate_counts(tmp_path, raw):
    for name, seed in {"a/1.jpg": 1, "a/2.jpg": 2, "b/1.jpg": 1}.items():
        write_file(tmp_path / "in" / name, create_image(seed))
    recordio.convert_images(tmp_path / "in", tmp_path / "shards", raw=raw)
    assert recordio.validate(tmp_path / "shards", deep=True)["duplicates"]["count"] == 1
    report = recordio.reshard(tmp_path / "shards", tmp_path / "out/x", dedupe_images=True)
    assert report["duplicates"] == 1


def test_dedupe_keeps_records_that_share_only_an_image(tmp_path):
    records = [{"image": create_image(), "i": i} for i in (0, 1, 0, 2, 1)]
    recordio.reshard(write_records(tmp_path / "in", records), tmp_path / "out/x", dedupe=True)
    assert get_ids(Dataset(tmp_path / "out")) == [0, 1, 2]


def test_dedupe_keeps_different_records_with_equal_hashes(tmp_path, monkeypatch):
    def fill_with_zeros(data, starts, stops, hashes):
        hashes.fill(0)

    monkeypatch.setattr("recordio.analysis.duplicates.hash_spans", fill_with_zeros)
    source = write_records(tmp_path / "in", [{"i": i} for i in (0, 1, 0, 300)])
    recordio.reshard(source, tmp_path / "out/x", dedupe=True)
    assert get_ids(Dataset(tmp_path / "out")) == [0, 1, 300]


def test_dedupe_images_matches_records_without_an_image_by_payload(tmp_path):
    images = [create_image(), create_image(), [], create_image(1), [], b"", b""]
    records = [{"image": image, "i": i} for i, image in enumerate(images)]
    source = write_records(tmp_path / "in", [*records, records[2]])
    recordio.reshard(source, tmp_path / "out/x", dedupe_images=True)
    ids = [record["i"][0] for record in recordio.read_examples(tmp_path / "out")]
    assert ids == [0, 2, 3, 4, 5, 6]


def test_shard_copy_for_a_task_retains_no_index_entries_of_other_shards(tmp_path):
    write_numbers(tmp_path / "x", 10_000, 10)
    for shard in open_shards(tmp_path).shards:
        entries = pickle.loads(pickle.dumps(shard.detach_from_set())).load_index().entries
        assert np.array_equal(entries, shard.build_index().entries)
        buffer = entries
        while isinstance(buffer, np.ndarray):
            buffer = buffer.base
        assert len(buffer) < 9_000  # bytes: 8 for each of 1,001 entries, and a header


@pytest.mark.slow
@pytest.mark.parametrize("dedupe", [False, True])
def test_peak_memory_is_independent_of_the_shard_count(tmp_path, dedupe):
    code = f"import sys, recordio; recordio.reshard(*sys.argv[1:], threads=2, dedupe={dedupe})"
    peak_megabytes = {}
    for shard_count in (4, 400):
        source = tmp_path / f"in{shard_count}"
        with recordio.ShardedWriter(source / "x", max_records=400_000 // shard_count) as writer:
            writer.write_batch({"i": np.arange(400_000)})
        output = tmp_path / f"out{shard_count}/x"
        _, peak_megabytes[shard_count] = measure_peak_megabytes(code, source, output)
    assert peak_megabytes[400] < peak_megabytes[4] + 30
