"""Reading from HTTP servers, including those that fail or ignore range requests."""

import gc
import gzip
import itertools
import json
import os
import pickle
import shutil
import subprocess
import sys
import traceback

import pytest
from padded_records import create_padding, write_padded_shards
from support.datasets import collect_until_error, get_flat_ids, get_ids
from support.files import read_directory, write_file
from support.frames import encode_frames, flip_bit
from support.processes import run_python
from support.protobuf_messages import serialize_example
from support.shards import write_numbered_shards

import recordio
from recordio import DataError, Dataset, StorageError

PADDING = create_padding(50_000)


def get_directory_size(directory):
    return sum(map(len, read_directory(directory).values()))


# URLs


def test_urls_that_differ_only_in_their_query_are_different_files(http_server, tmp_path):
    urls = []
    for index, name in enumerate(("train", "val")):
        path = write_file(tmp_path / name, encode_frames([serialize_example(i=index)]))
        os.utime(path, (1, 1))  # Both files get the same ETag.
        urls.append(f"{http_server.url}/get?file={name}")
    assert [get_ids(Dataset(url, local_cache=True).shuffle()) for url in urls] == [[0], [1]]
    assert get_ids(Dataset(urls)) == [0, 1]


def test_signed_url_is_sent_unchanged(http_server, tmp_path):
    write_file(tmp_path / "a b=c", encode_frames([serialize_example(i=7)]))
    signed_path = "/a%20b%3Dc?X-Credential=key%2F2026%2Fs3&Expires=12%3A00&Signature=a%2Bb%7E%3d"
    http_server.inject_failure = lambda method, path: (
        None if (method, path) == ("GET", signed_path) else 403
    )
    assert get_ids(Dataset(http_server.url + signed_path)) == [7]


def test_space_and_non_ascii_characters_are_percent_encoded(http_server, tmp_path):
    write_file(tmp_path / "caf\xe9 one", encode_frames([serialize_example(i=7)]))
    assert get_ids(Dataset(f"{http_server.url}/caf\xe9 one")) == [7]


def test_query_is_sent_for_each_shard_of_a_set(http_server, tmp_path):
    write_numbered_shards(tmp_path, [2, 3])
    http_server.inject_failure = lambda method, path: None if path.endswith("?sig=abc") else 403
    assert get_ids(Dataset(f"{http_server.url}/data@2?sig=abc")) == list(range(5))


def test_credentials_are_absent_from_reports_errors_and_logs(http_server, tmp_path, caplog):
    shard = write_numbered_shards(tmp_path, [5]) / "data-00000-of-00001"
    write_file(shard, flip_bit(shard.read_bytes(), 45))
    url = f"http://user:hunter2@127.0.0.1:{http_server.port}/{shard.name}?signature=hunter2"
    iterator = iter(Dataset(url, on_error="skip"))
    assert get_ids(iterator) == [0, 2, 3, 4]
    reports = json.dumps([iterator.state_dict(), recordio.validate(url), recordio.inspect(url)])
    assert shard.name in reports
    assert "hunter2" not in reports
    for failure in (None, 403, 503, "disconnect"):
        http_server.inject_failure = lambda method, path, failure=failure: failure
        with pytest.raises(recordio.Error) as exception_info:
            list(recordio.read_records(url))
        assert "hunter2" not in "".join(traceback.format_exception(exception_info.value))
    assert "hunter2" not in caplog.text


# Discovery and metadata


def test_directory_listings_of_python_http_server(tmp_path):
    write_numbered_shards(tmp_path / "set/day 1", [40, 2], pad=bytes(50_000))
    write_file(tmp_path / "set/README", "Some notes on the data.")
    command = [sys.executable, "-u", "-m", "http.server", "0", "--bind", "127.0.0.1"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            port = process.stdout.readline().split()[5]  # "Serving HTTP on 127.0.0.1 port N"
            url = f"http://127.0.0.1:{port}/set"
            for source in (url, f"{url}/", f"{url}/day 1/data@2", f"{url}/day%201/data*"):
                assert get_ids(Dataset(source)) == list(range(42)), source
        finally:
            process.kill()


def test_files_with_gzip_content_encoding_are_decompressed(http_server, tmp_path):
    write_padded_shards(tmp_path / "x", 300, 1, padding_size=5000, class_names=["a"])
    for path in tmp_path.iterdir():
        path.write_bytes(gzip.compress(path.read_bytes()))
    http_server.extra_headers["Content-Encoding"] = "gzip"
    dataset = Dataset(f"{http_server.url}/x@1")
    assert get_ids(dataset) == list(range(300))
    assert dataset.class_names == ["a"]


def test_manifests_of_separately_written_shards_are_read(http_server, tmp_path):
    for index in range(2):
        with recordio.Writer(tmp_path / f"x-0000{index}-of-00002", class_names=["a"]) as writer:
            writer.write({"i": index})
    assert Dataset(f"{http_server.url}/x@2").class_names == ["a"]


# Failures and corruption


@pytest.mark.parametrize("failure", ["disconnect", "truncate", 503, 403])
def test_persistent_failure_is_not_reported_as_corruption(http_server, tmp_path, failure):
    write_padded_shards(tmp_path / "x", 100, 1)
    http_server.inject_failure = lambda method, path: (
        failure if "-of-" in path and method == "GET" else None
    )
    url = f"{http_server.url}/x@1"
    with pytest.raises(StorageError, match="x-00000-of-00001"):
        list(Dataset(url, on_error="skip"))
    with pytest.raises(StorageError, match="x-00000-of-00001"):
        recordio.validate(url)


def test_corruption_is_detected(http_server, tmp_path):
    write_padded_shards(tmp_path / "x", 100, 1)
    shard = tmp_path / "x-00000-of-00001"
    write_file(shard, flip_bit(shard.read_bytes(), 11_000))
    url = f"{http_server.url}/x@1"
    records, error = collect_until_error(Dataset(url), DataError)
    assert len(records) == 5
    assert error.record == 5
    assert error.kind == "payload_crc"
    assert len(get_ids(iter(Dataset(url, on_error="skip").shuffle()))) == 99


def test_first_url_is_opened_after_the_main_thread_has_returned(http_server, tmp_path):
    write_numbered_shards(tmp_path, [5])
    code = """
        import sys, threading, recordio

        def count_records():
            threading.main_thread().join()
            print(len(list(recordio.Dataset(sys.argv[1]))))

        threading.Thread(target=count_records).start()
    """
    result = run_python(code, f"{http_server.url}/data@1")
    # Python 3.12 cannot start a thread after the main thread has returned, and fsspec needs one.
    if sys.version_info[:2] == (3, 12) and "can't create new thread" in result.stderr:
        pytest.skip("this release of Python 3.12 starts no threads during shutdown")
    assert result.stdout == "5\n", result.stderr


# Transferred bytes


def test_each_rank_downloads_only_one_partition(http_server, tmp_path):
    write_padded_shards(tmp_path / "x", 24_000, 8)
    for rank in range(4):
        shuffled = Dataset(f"{http_server.url}/x@8").shuffle_shards().shuffle(100)
        assert len(get_flat_ids(shuffled.distribute(rank, 4).batch(100))) == 6000
    assert http_server.bytes_sent <= 1.2 * get_directory_size(tmp_path)


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_local_cache_is_shared_and_limited_in_size(
    http_server, tmp_path, cache_directory, monkeypatch, compression
):
    write_padded_shards(tmp_path / "x", 2000, 4, compression=compression)
    url = f"{http_server.url}/x@4"
    code = (
        "import recordio, sys; batches = recordio.Dataset(sys.argv[1], local_cache=True).batch(50);"
        "print(sum(batch['i'].sum() for batch in batches))"
    )
    command = [sys.executable, "-c", code, url]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    assert {process.communicate()[0] for process in processes} == {b"1999000\n"}
    assert http_server.bytes_sent < 4_500_000

    http_server.log.clear()
    assert len(get_flat_ids(Dataset(url, local_cache=True).shuffle().batch(50))) == 2000
    assert http_server.bytes_sent < 50_000

    shutil.rmtree(cache_directory / "copies")
    monkeypatch.setenv("RECORDIO_CACHE_SIZE", "2.5M")
    ids = get_flat_ids(Dataset(url, local_cache=True).repeat(2).batch(50))
    assert sorted(ids) == sorted([*range(2000)] * 2)
    assert get_directory_size(cache_directory / "copies") <= 2_500_000


# Servers that ignore range requests


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_server_without_ranges_sends_each_file_once(
    http_server, tmp_path, cache_directory, compressed, is_shuffled
):
    write_numbered_shards(tmp_path, [150] * 3, compressed, pad=PADDING)
    http_server.ignores_ranges = True
    dataset = Dataset(f"{http_server.url}/data@3")
    if is_shuffled:
        dataset = dataset.shuffle()
    assert sorted(get_flat_ids(dataset.batch(9))) == list(range(450))
    assert http_server.bytes_sent == get_directory_size(tmp_path)
    del dataset
    gc.collect()
    assert list(cache_directory.glob("copies/*-download")) == []


def test_failed_download_from_server_without_ranges_is_retried(http_server, tmp_path):
    write_numbered_shards(tmp_path, [150], pad=PADDING)
    failures = itertools.chain(["disconnect", "truncate", 503], itertools.repeat(None))
    http_server.ignores_ranges = True
    http_server.inject_failure = lambda method, path: next(failures) if method == "GET" else None
    assert get_ids(Dataset(f"{http_server.url}/data@1")) == list(range(150))


def test_downloads_wait_for_free_space_in_the_cache(http_server, tmp_path, monkeypatch):
    write_numbered_shards(tmp_path, [40] * 6, pad=PADDING)
    http_server.ignores_ranges = True
    monkeypatch.setenv("RECORDIO_CACHE_SIZE", "5M")
    assert get_ids(Dataset(f"{http_server.url}/data@6")) == list(range(240))
    monkeypatch.setenv("RECORDIO_CACHE_SIZE", "1M")
    with pytest.raises(StorageError, match="RECORDIO_CACHE_SIZE"):
        get_ids(Dataset(f"{http_server.url}/data@6"))


def test_other_processes_share_the_downloads(http_server, tmp_path, cache_directory):
    shard_directory = write_numbered_shards(tmp_path / "in", [40] * 3, pad=PADDING)
    http_server.ignores_ranges = True
    dataset = Dataset(f"{http_server.url}/in/data@3", {"i": recordio.Fixed("int64")}).shuffle()
    pickle_path = write_file(tmp_path / "dataset.pickle", pickle.dumps(dataset))
    code = "import pickle, sys; print(len(list(pickle.load(open(sys.argv[1], 'rb')))))"
    for _ in range(2):
        assert run_python(code, pickle_path).stdout == "120\n"
    assert http_server.bytes_sent == get_directory_size(shard_directory)
    del dataset
    gc.collect()
    assert list(cache_directory.glob("copies/*-download")) == []
