"""gs:// and hf:// URLs, through their real clients, against servers on loopback."""

import gzip
import os
import time

import gcsfs
import huggingface_hub.constants
import pytest
from padded_records import write_padded_shards
from support import servers
from support.datasets import collect_until_error, get_flat_ids, get_ids
from support.files import read_directory
from support.frames import encode_frames
from support.paths import SAMPLE_DATA
from support.protobuf_messages import serialize_example

import recordio
from recordio import DataError, Dataset, StorageError
from recordio.shards.discovery.shard_search import open_shards


class RemoteDirectory:
    """The directory `url` on `server`. The file methods of its subclasses bypass recordio."""

    url = None

    def __init__(self, server):
        self.server = server
        self.options = {"storage_options": server.storage_options}

    def write_shards(self, record_count, shard_count, **options):
        write_padded_shards(f"{self.url}/x", record_count, shard_count, **self.options, **options)

    def open_dataset(self, suffix="", **options):
        return Dataset(self.url + suffix, **self.options, **options)


class GcsDirectory(RemoteDirectory):
    url = "gs://data/set"

    def __init__(self, server):
        super().__init__(server)
        self._file_system = gcsfs.GCSFileSystem(**server.storage_options, use_listings_cache=False)

    def is_download(self, request_path):
        return "alt=media" in request_path

    def write_file(self, name, data):
        self._file_system.pipe(f"data/set/{name}", data)

    def read_files(self):
        paths = self._file_system.find("data/set")
        return {path.removeprefix("data/set/"): self._file_system.cat(path) for path in paths}


class HubDirectory(RemoteDirectory):
    url = "hf://datasets/team/data/set"

    def is_download(self, request_path):
        return "/content/" in request_path

    def write_file(self, name, data):
        self.server.files[f"set/{name}"] = data

    def read_files(self):
        return {path.removeprefix("set/"): data for path, data in self.server.files.items()}


@pytest.fixture
def gcs(monkeypatch):
    original_sleep = gcsfs.retry.asyncio.sleep  # gcsfs waits up to 30 seconds between attempts
    monkeypatch.setattr(
        gcsfs.retry.asyncio, "sleep", lambda seconds: original_sleep(seconds / 1000)
    )
    with servers.run_gcs_emulator() as server:
        yield GcsDirectory(server)


@pytest.fixture
def hub(monkeypatch):
    with servers.HubServer() as server:
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        yield HubDirectory(server)


@pytest.fixture(params=["gcs", "hub"])
def remote(request):
    return request.getfixturevalue(request.param)


def encode_shard(*ids):
    return encode_frames(serialize_example(i=i) for i in ids)


def test_converted_dataset_equals_local_one(remote, tmp_path):
    recordio.convert_images(SAMPLE_DATA / "images", tmp_path / "local", shards=3)
    recordio.convert_images(SAMPLE_DATA / "images", remote.url, shards=3, **remote.options)
    assert remote.read_files() == read_directory(tmp_path / "local")
    assert recordio.validate(remote.url, deep=True, **remote.options)["ok"]
    expected = [record["filename"] for record in Dataset(tmp_path / "local").shuffle()]
    for suffix in ("", "/", "/train*", "/train.tfrecord", "/train.tfrecord@3", "/**"):
        shuffled = remote.open_dataset(suffix).shuffle(seed=0)
        assert [record["filename"] for record in shuffled] == expected


def test_commands_write_to_urls(remote):
    url, options = remote.url, remote.options
    recordio.reshard(SAMPLE_DATA / "tensorflow-gzip", f"{url}/a/x", shards=2, **options)
    recordio.repair(f"{url}/a", f"{url}/b", **options)
    recordio.index(f"{url}/b", **options)
    recordio.view(f"{url}/b", f"{url}/sheet.png", **options)
    assert recordio.extract(f"{url}/b", f"{url}/c", **options)["images"] == 36
    assert recordio.export(f"{url}/b", f"{url}/t.parquet", **options)["records"] == 36
    assert len(remote.read_files()) == 4 + 4 + 1 + 36 + 1
    if isinstance(remote, HubDirectory):
        assert remote.server.commit_count <= 6


def test_overwrite_is_visible_immediately(remote):
    for record_count, shard_count in ((10, 3), (20, 2), (30, 2)):
        remote.write_shards(record_count, shard_count, overwrite=True)
        assert sorted(get_ids(remote.open_dataset())) == list(range(record_count))
    assert len(remote.read_files()) == 4


def test_change_by_another_client_is_visible(remote):
    for record_count in (3, 5):
        expected = list(range(record_count))
        remote.write_file("x", encode_shard(*expected))
        assert get_ids(remote.open_dataset()) == expected
        assert get_ids(remote.open_dataset("/x")) == expected


def test_object_that_changes_during_a_read_raises(remote):
    remote.write_shards(5000, 1)
    records = recordio.read_records(remote.url, **remote.options)
    next(records)
    remote.write_shards(5000, 1, seed=1, overwrite=True)
    _, error = collect_until_error(records, DataError)
    assert error.kind == "changed"


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_throttled_disconnected_and_truncated_downloads_are_retried(remote, compression):
    remote.write_shards(3000, 2, compression=compression)
    failures = iter([None, 429, "disconnect", None, "truncate", 503, None, "disconnect", 429])
    remote.server.inject_failure = lambda method, path: (
        next(failures, None) if remote.is_download(path) else None
    )
    batches = remote.open_dataset().shuffle(100).batch(50)
    assert sorted(get_flat_ids(batches)) == list(range(3000))


def test_throttled_listing_is_retried(remote):
    remote.write_shards(10, 2)
    failures = iter([429, 503, None, 429, None, 503])
    remote.server.inject_failure = lambda method, path: (
        None if remote.is_download(path) or "/resolve/" in path else next(failures, None)
    )
    assert len(get_ids(remote.open_dataset())) == 10


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize("denies_all_requests", [False, True])
def test_permission_error_is_not_retried(remote, monkeypatch, status, denies_all_requests):
    remote.write_file("x.tfrecord", encode_shard(1))
    remote.server.inject_failure = lambda method, path: (
        status if denies_all_requests or remote.is_download(path) else None
    )
    delays = []
    original_sleep = time.sleep

    def record_delay(seconds):
        delays.append(seconds)
        original_sleep(0)

    monkeypatch.setattr("recordio.storage.remote.INITIAL_RETRY_DELAY", 0.125)
    monkeypatch.setattr(time, "sleep", record_delay)
    with pytest.raises(StorageError, match="credentials"):
        list(remote.open_dataset("/x.tfrecord", on_error="skip"))
    assert not any(delays)


@pytest.mark.parametrize("failure", ["disconnect", 503])
def test_persistent_failure_is_not_skipped_as_corruption(remote, failure):
    remote.write_shards(10, 1)
    remote.server.inject_failure = lambda method, path: (
        failure if remote.is_download(path) and "-of-" in path else None
    )
    with pytest.raises(StorageError, match="x-00000-of-00001"):
        list(remote.open_dataset(on_error="skip"))


@pytest.mark.parametrize("status", [401, 403])
def test_gcs_shards_are_readable_without_list_permission(gcs, status):
    for index in range(2):
        gcs.write_file(f"x-0000{index}-of-00002", encode_shard(index))
    gcs.server.inject_failure = lambda method, path: (
        None if "-of-" in path.partition("?")[0] else status
    )
    assert get_ids(gcs.open_dataset("/x@2")) == [0, 1]
    assert get_ids(gcs.open_dataset("/x-00001-of-00002")) == [1]
    with pytest.raises(StorageError, match="name@4"):
        gcs.open_dataset()


def test_gcs_bucket_is_readable_without_access_to_bucket_metadata(gcs):
    gcs.write_file("x.tfrecord", encode_shard(1))
    gcs.server.inject_failure = lambda method, path: None if "/data/o" in path else 401
    assert get_ids(Dataset("gs://data", **gcs.options)) == [1]


def test_gcs_objects_with_gzip_content_encoding_are_decompressed_once(gcs, tmp_path):
    write_padded_shards(tmp_path / "x", 600, 2, padding_size=5000, class_names=["a"])
    for name, data in read_directory(tmp_path).items():
        gcs.write_file(name, gzip.compress(data))
    gcs.server.has_gzip_encoding = True
    dataset = gcs.open_dataset()
    assert sorted(get_ids(dataset.shuffle())) == list(range(600))
    assert dataset.class_names == ["a"]
    gcs.write_file("double_gzip", gzip.compress(gzip.compress(encode_shard(1))))
    with pytest.raises(DataError, match="compressed again"):
        list(gcs.open_dataset("/double_gzip"))


def test_hub_transfers_little_more_than_the_requested_records(hub):
    hub.write_shards(600, 2, padding_size=100_000)
    hub.server.log.clear()
    assert len(get_flat_ids(hub.open_dataset().shuffle().take(100).batch(10))) == 100
    assert hub.server.bytes_sent < 11_000_000


def test_hub_receives_one_commit_for_each_writer(hub, cache_directory):
    hub.write_shards(100, 8)
    hub.write_shards(100, 4, overwrite=True)
    assert hub.server.commit_count == 2
    assert len(hub.server.files) == 6
    assert os.listdir(cache_directory / "uploads") == []


def test_rejected_hub_commit_preserves_existing_files(hub):
    hub.write_shards(10, 2)
    original_files = hub.read_files()
    hub.server.inject_failure = lambda method, path: 403 if "/commit/" in path else None
    with pytest.raises(StorageError, match="credentials"):
        hub.write_shards(20, 3, overwrite=True)
    assert hub.read_files() == original_files


@pytest.mark.parametrize(
    "name_template", ["x-{:05}-of-10000", "part-{:05}", "{:x}.bin", "_{}.tfrecord"]
)
def test_opening_10000_hub_shards_takes_few_requests(hub, name_template):
    for index in range(10_000):
        hub.write_file(name_template.format(index), encode_shard(index))
    hub.write_file("README.md", b"Some notes on the data.")
    assert len(open_shards(hub.url, **hub.options).shards) == 10_000
    assert sum(hub.is_download(request.path) for request in hub.server.log) <= 9
    assert len(hub.server.log) < 40
