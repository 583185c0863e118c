"""A Dataset of shards: indexes, cached copies, corruption, and files that change."""

import gzip
import os
import subprocess
import sys
from unittest import mock

import pytest
from support.datasets import collect_until_error, get_flat_ids, get_ids
from support.files import read_directory, write_file
from support.frames import encode_frames, flip_bit
from support.processes import measure_peak_megabytes, run_python
from support.protobuf_messages import serialize_example
from support.shards import (
    write_numbered_shards,
    write_numbers,
    write_records,
    write_set_with_manifest,
)

import recordio
from recordio import DataError, Dataset, system
from recordio.shards.shard import Shard


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize(
    "action",
    [
        lambda dataset, path: len(dataset),
        lambda dataset, path: recordio.count(path),
        lambda dataset, path: list(dataset),
    ],
)
def test_index_built_during_an_epoch_changes_no_record(tmp_path, compressed, action):
    dataset = Dataset(write_numbered_shards(tmp_path, [6000], compressed, pad=bytes(3000))).batch(
        32
    )
    ids = []
    for step, batch in enumerate(dataset.options(prefetch=2)):
        ids += batch["i"].tolist()
        if step == 1:
            action(dataset, tmp_path)
            Dataset(tmp_path)[5999]
    assert ids == list(range(6000))


@pytest.mark.parametrize("has_manifest", [False, True])
def test_gzip_rewritten_with_the_same_size_and_mtime_is_reread(tmp_path, has_manifest):
    def compress_records(first_id):
        return gzip.compress(
            encode_frames(
                serialize_example(i=first_id + index, pad=bytes(9000)) for index in range(40)
            ),
            0,
        )

    path = write_file(tmp_path / "x", compress_records(0))
    if has_manifest:
        recordio.index(path)
    assert sorted(get_ids(Dataset(path).shuffle())) == list(range(40))
    old_status = path.stat()
    write_file(path, compress_records(50))
    os.utime(path, ns=(old_status.st_atime_ns, old_status.st_mtime_ns))
    assert sorted(get_ids(Dataset(path).shuffle())) == list(range(50, 90))


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("has_manifest", [False, True])
def test_changed_mtime_alone_is_not_an_error(tmp_path, compression, has_manifest):
    path = write_records(tmp_path / "x", ({"i": i} for i in range(99)), compression=compression)
    if not has_manifest:
        for sidecar in tmp_path.glob(".*"):
            sidecar.unlink()
    dataset = Dataset(path)
    os.utime(path, (1, 1))
    assert get_ids(dataset) == list(range(99))


def test_shard_rewritten_in_place_with_the_same_size_raises(tmp_path):
    write_numbered_shards(tmp_path, [5, 5])
    records = recordio.read_records(tmp_path)
    next(records)
    os.utime(
        write_file(tmp_path / "data-00001-of-00002", encode_frames([serialize_example(i=77)] * 5)),
        (1, 1),
    )
    with pytest.raises(DataError, match="replaced"):
        list(records)


@pytest.mark.parametrize("max_loaded_size", [0, 128 << 20])
@pytest.mark.parametrize("pipeline", ["dataset", "dataset.shuffle()"])
def test_index_truncated_during_an_epoch_changes_no_record(tmp_path, max_loaded_size, pipeline):
    code = f"""
        import glob, os, sys, recordio
        from recordio.shards import sidecar
        sidecar._MAX_IN_MEMORY_INDEX_SIZE = {max_loaded_size}
        dataset = recordio.Dataset(sys.argv[1])
        total = 0
        for step, batch in enumerate({pipeline}.batch(1000)):
            total += int(batch["i"].sum())
            if step == 1:
                os.truncate(*glob.glob(sys.argv[1] + "/.*.index"), 100)
        print(total)
    """
    assert int(run_python(code, write_set_with_manifest(tmp_path, 900_000)).stdout) == sum(
        range(900_000)
    )


def test_index_too_large_for_memory_is_read_from_its_file(tmp_path, monkeypatch):
    expected = get_ids(Dataset(write_set_with_manifest(tmp_path)).shuffle(seed=0))
    monkeypatch.setattr("recordio.shards.sidecar._MAX_IN_MEMORY_INDEX_SIZE", 0)
    monkeypatch.setattr("recordio.shards.shard.scan_frames", None)
    assert (
        get_ids(Dataset(tmp_path).shuffle(seed=0)) == expected
    )  # loads the index after some reads
    monkeypatch.setattr("recordio.pipeline.frame_access.shard_catalog._MAX_LOADED_INDEX_ENTRIES", 0)
    monkeypatch.setattr("recordio.shards.shard.Shard.load_index", None)
    dataset = Dataset(tmp_path)
    assert get_ids(dataset.shuffle(seed=0)) == expected
    assert get_flat_ids(dataset.batch(99)) == list(range(6000))
    assert dataset[-1]["i"] == 5999


def test_sequential_read_opens_its_file_once(tmp_path, monkeypatch):
    path = write_file(tmp_path / "x", encode_frames([bytes(100_000)] * 100))
    open_file = mock.Mock(wraps=system.open_for_reading)
    monkeypatch.setattr(system, "open_for_reading", open_file)
    assert len(list(recordio.read_records(path))) == 100
    assert open_file.call_args_list.count(mock.call(path.as_posix())) == 1


PADDING = b"x" * 3000


def test_records_before_a_corrupt_shard_are_yielded(tmp_path):
    write_numbered_shards(tmp_path, [50, 50, 50])
    write_file(
        tmp_path / "data-00002-of-00003",
        flip_bit((tmp_path / "data-00002-of-00003").read_bytes(), 14 + 30 * 7),
    )
    batches, error = collect_until_error(Dataset(tmp_path).batch(10), DataError)
    assert get_flat_ids(batches) == list(range(100))
    assert (error.record, error.offset) == (7, 210)


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_corruption_in_a_set_with_manifest_raises(tmp_path, compression):
    (path,) = write_numbers(tmp_path / "x", 3000, 1, compression=compression)
    with open(path, "r+b") as file:
        file.seek(os.path.getsize(path) - (3 if compression else 40))
        file.write(b"\xff")
    rows, error = collect_until_error(Dataset(tmp_path), DataError)
    assert get_ids(rows) == list(range(len(rows)))
    assert len(rows) >= 2998
    assert error.path == path


def test_readers_of_a_read_only_directory_share_one_cached_index(tmp_path, cache_directory):
    write_numbered_shards(tmp_path, [200], pad=PADDING)
    tmp_path.chmod(0o555)
    code = "import recordio, sys; dataset = recordio.Dataset(sys.argv[1]); print(len(dataset), dataset[-1]['i'])"
    readers = [
        subprocess.Popen([sys.executable, "-c", code, tmp_path], stdout=subprocess.PIPE)
        for _ in range(8)
    ]
    assert {reader.communicate()[0].strip() for reader in readers} == {b"200 199"}
    assert os.listdir(tmp_path) == ["data-00000-of-00001"]
    assert len(read_directory(cache_directory)) == 1
    tmp_path.chmod(0o755)


def test_stale_cached_index_is_detected(tmp_path, cache_directory):
    write_numbered_shards(tmp_path, [200], pad=PADDING)
    assert Dataset(tmp_path)[-1]["i"] == 199
    assert len(read_directory(cache_directory)) == 1
    write_numbered_shards(tmp_path, [300], pad=PADDING[:2000])
    assert sorted(get_ids(Dataset(tmp_path).shuffle())) == list(range(300))


@pytest.mark.parametrize(
    "corrupt_index",
    [
        lambda data: data[:-8],
        lambda data: data[:40] + data[48:] + data[-8:],
        lambda data: flip_bit(data, 99),
        lambda data: data[:24] + b"\xff" * (len(data) - 24),
    ],
)
def test_corrupt_index_is_rebuilt(tmp_path, corrupt_index):
    write_numbers(tmp_path / "x", 100, 2)
    (index,) = tmp_path.glob(".*.index")
    write_file(index, corrupt_index(index.read_bytes()))
    assert get_ids(Dataset(tmp_path)) == [*range(0, 100, 2), *range(1, 100, 2)]


@pytest.mark.parametrize("change", ["truncate", "replace", "remove"])
@pytest.mark.parametrize(
    "open_reader",
    [recordio.read_records, lambda path: Dataset(path).shuffle().batch(8).options(prefetch=2)],
)
def test_shard_changed_during_an_epoch_raises(tmp_path, change, open_reader):
    path = write_numbered_shards(tmp_path, [3000], pad=PADDING) / "data-00000-of-00001"
    iterator = iter(open_reader(path))
    next(iterator)
    if change == "truncate":
        os.truncate(path, 3046 * 10)
    elif change == "replace":
        system.replace_file(
            write_file(
                tmp_path / "new", encode_frames([serialize_example(i=-1, pad=PADDING)] * 3000)
            ),
            path,
        )
    else:
        system.remove_file(path)
    collect_until_error(iterator, recordio.Error)


@pytest.fixture
def expected(tmp_path):
    """The shuffled order of the same records in uncompressed shards."""
    return get_ids(
        Dataset(
            write_numbered_shards(tmp_path / "uncompressed", [70, 0, 130], pad=PADDING)
        ).shuffle(seed=0)
    )


def shuffle_new_gzip(directory):
    return get_ids(
        Dataset(write_numbered_shards(directory, [70, 0, 130], True, pad=PADDING)).shuffle(seed=0)
    )


@pytest.fixture
def full_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RECORDIO_CACHE_SIZE", "1M")
    for name in "abc":
        shuffle_new_gzip(tmp_path / name)


def test_global_shuffle_of_gzip_uses_a_bounded_cache(
    tmp_path, cache_directory, monkeypatch, expected
):
    monkeypatch.setenv("RECORDIO_CACHE_SIZE", "1M")
    for name in "abc":
        assert shuffle_new_gzip(tmp_path / name) == expected
        assert 0 < sum(map(len, read_directory(cache_directory / "copies").values())) <= 1_000_000


def test_corrupt_cached_copy_changes_no_record(tmp_path, cache_directory, full_cache, expected):
    for copy in (cache_directory / "copies").iterdir():
        write_file(copy, flip_bit(copy.read_bytes(), 5000))
    assert get_ids(Dataset(tmp_path / "c").shuffle(seed=0)) == expected


def test_cache_that_is_too_small_only_logs_a_warning(
    tmp_path, monkeypatch, caplog, full_cache, expected
):
    monkeypatch.setenv("RECORDIO_CACHE_SIZE", "10k")
    assert get_ids(Dataset(tmp_path / "a").shuffle(seed=0)) == expected
    assert "RECORDIO_CACHE_SIZE" in caplog.text


def test_buffer_shuffle_streams_gzip_once(tmp_path, cache_directory, monkeypatch):
    opened_paths = []
    iter_events = Shard.iter_events

    def record_path(shard, *arguments):
        opened_paths.append(shard.path)
        return iter_events(shard, *arguments)

    monkeypatch.setattr(Shard, "iter_events", record_path)
    dataset = Dataset(
        write_numbered_shards(tmp_path, [900] * 6, True, pad=PADDING),
        {"i": recordio.Fixed("int64")},
    )
    pipeline = dataset.shuffle_shards().shuffle(100).batch(10)
    batches = iter(pipeline.options(prefetch=1))
    next(batches)
    assert len(opened_paths) == 1
    batches.close()
    for _ in range(2):
        opened_paths.clear()
        assert sorted(get_flat_ids(pipeline)) == list(range(5400))
        assert len(opened_paths) == 6
    assert not (cache_directory / "copies").exists()


def test_memory_does_not_grow_with_a_stream(tmp_path):
    member = gzip.compress(encode_frames([serialize_example(i=1, pad=bytes(50_000))] * 200), 1)
    code = """
        import recordio, sys
        print(sum(len(batch["i"]) for batch in recordio.Dataset(sys.argv[1]).shuffle(500).batch(16)))
    """
    output, peak_megabytes = measure_peak_megabytes(code, write_file(tmp_path / "x", member * 100))
    assert output == ["20000"]
    assert peak_megabytes < 500


def test_every_order_skips_the_same_records_of_corrupt_gzip(tmp_path):
    first_path, _ = write_numbers(tmp_path / "x", 5000, 2, compression="gzip")
    data = (tmp_path / first_path).read_bytes()
    for offset in (3000, 9000, 15_000):
        write_file(tmp_path / first_path, flip_bit(data, offset))
        expected = sorted(
            int(record["i"][0]) for record in recordio.read_examples(tmp_path, on_error="skip")
        )
        dataset = Dataset(tmp_path, on_error="skip")
        for pipeline in (dataset.shuffle(), dataset, dataset.shuffle(50)):
            assert sorted(get_flat_ids(pipeline.batch(70))) == expected
