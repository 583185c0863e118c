"""Reading and writing s3:// URLs, through a proxy that can inject failures."""

import itertools
import os
import sys

import pytest
import s3fs
from padded_records import write_padded_shards
from support import servers
from support.datasets import collect_until_error, get_flat_ids, get_ids
from support.files import read_directory
from support.paths import SAMPLE_DATA
from support.processes import run_command
from support.shards import write_numbered_shards

import recordio
from recordio import DataError, Dataset, StorageError


class S3Directory:
    """An empty directory at `url`. `options` connect through `proxy`; `file_system` bypasses it."""

    def __init__(self, url, proxy, s3_port):
        self.url = url
        self.proxy = proxy
        retry_options = {"config_kwargs": {"retries": {"max_attempts": 1}}}
        self.options = {"storage_options": servers.get_s3_options(proxy.port) | retry_options}
        direct_options = servers.get_s3_options(s3_port)
        self.file_system = s3fs.S3FileSystem(**direct_options, use_listings_cache=False)

    def write_shards(self, record_count, shard_count, **options):
        write_padded_shards(f"{self.url}/x", record_count, shard_count, **self.options, **options)

    def list_files(self):
        return self.file_system.find(self.url)

    def read_files(self):
        """Return the content of every file, keyed by its path relative to the directory."""
        directory = self.url.removeprefix("s3://")
        return {
            os.path.relpath(path, directory): self.file_system.cat(path)
            for path in self.list_files()
        }


@pytest.fixture
def s3(s3_port, tmp_path):
    with servers.ProxyServer(s3_port) as proxy:
        yield S3Directory(f"s3://data/{tmp_path.name}", proxy, s3_port)


def test_converted_dataset_equals_local_one_and_accepts_local_states(s3, tmp_path):
    recordio.convert_images(SAMPLE_DATA / "images", tmp_path / "local", shards=3)
    recordio.convert_images(SAMPLE_DATA / "images", s3.url, shards=3, **s3.options)
    assert s3.read_files() == read_directory(tmp_path / "local")
    assert recordio.validate(s3.url, deep=True, **s3.options)["ok"]
    local_dataset = Dataset(tmp_path / "local")
    remote_dataset = Dataset(s3.url, **s3.options)
    assert remote_dataset.class_names == local_dataset.class_names
    for build_pipeline in (
        lambda dataset: dataset.shuffle().repeat(2).batch(5),
        lambda dataset: dataset.shuffle_shards().shuffle(4).repeat(2).batch(5),
    ):
        iterator = iter(build_pipeline(local_dataset))
        next(iterator)
        resumed = iter(build_pipeline(remote_dataset)).load_state_dict(iterator.state_dict())
        assert [batch["filename"] for batch in resumed] == [batch["filename"] for batch in iterator]


def test_every_command_accepts_urls(s3):
    url = s3.url
    s3.file_system.put(str(SAMPLE_DATA), f"{url}/sample", recursive=True)
    environment = os.environ | {"FSSPEC_S3_ENDPOINT_URL": s3.proxy.url}
    expected_outputs = {
        f"convert {url}/sample/images {url}/out --labels {url}/sample/labels.txt": "Converted 36",
        f"count {url}/sample/tensorflow/shapes*": "36",
        f"index {url}/sample/tensorflow": ".index",
        f"head {url}/sample/tensorflow-gzip/shapes.tfrecord@2": "PNG",
        f"inspect {url}/out --html {url}/page.html": "circle",
        f"view {url}/out {url}/sheet.png": "24 images",
        f"extract {url}/out {url}/extracted": "36 images",
        f"reshard {url}/sample/tensorflow-gzip {url}/new/x --shuffle --shards 3": "36 records",
        f"repair {url}/new {url}/repaired": "No corruption",
        f"export {url}/repaired {url}/x.parquet": "36 records",
        f"import {url}/x.parquet {url}/table/": "36 records",
        f"validate {url}/table": "OK: 36",
    }
    for command, expected_output in expected_outputs.items():
        result = run_command(sys.executable, "-m", "recordio", *command.split(), env=environment)
        assert expected_output in result.stdout, command
    assert [path for path in s3.list_files() if ".tmp/" in path or ".old/" in path] == []


def test_listing_of_more_than_1000_objects_takes_few_requests(s3, tmp_path):
    files = read_directory(write_numbered_shards(tmp_path, [1] * 1100))
    s3.file_system.pipe({f"{s3.url}/{name}": data for name, data in files.items()})
    for source in (s3.url, f"{s3.url}/data*", f"{s3.url}/data@1100"):
        s3.proxy.log.clear()
        dataset = Dataset(source, **s3.options)
        assert len(s3.proxy.log) <= 6
    assert sorted(get_flat_ids(dataset.shuffle().batch(100))) == list(range(1100))


def test_shards_are_readable_without_list_permission(s3):
    s3.write_shards(10, 2, class_names=["a"])
    readable_paths = {f"/{path}" for path in s3.list_files()}
    s3.proxy.inject_failure = lambda method, path: None if path in readable_paths else 403
    dataset = Dataset(f"{s3.url}/x@2", **s3.options)
    assert len(get_ids(dataset)) == 10
    assert dataset.class_names == ["a"]
    with pytest.raises(StorageError, match="credentials.*name@4"):
        Dataset(s3.url, **s3.options)


def test_append_raises_if_another_writer_committed_first(s3):
    url = f"{s3.url}/log"
    late_writer = recordio.Writer(url, append=True, **s3.options)
    with recordio.Writer(url, append=True, **s3.options) as first_writer:
        first_writer.write(b"first")
    late_writer.write(b"late")
    with pytest.raises(recordio.UsageError, match="Another writer"):
        late_writer.close()
    assert list(recordio.read_records(url, **s3.options)) == [b"first"]


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_disconnected_truncated_and_throttled_reads_are_retried(s3, compression):
    s3.write_shards(6000, 2, compression=compression)
    failures = itertools.chain(
        ["disconnect", "truncate", 503],
        itertools.cycle([None, None, None, "disconnect", None, None, "truncate", None, None, 503]),
    )
    s3.proxy.inject_failure = lambda method, path: (
        next(failures) if "-of-" in path and method == "GET" else None
    )
    batches = Dataset(s3.url, **s3.options).shuffle(100).batch(50)
    assert sorted(get_flat_ids(batches)) == list(range(6000))
    assert len(set(recordio.read_records(s3.url, **s3.options))) == 6000


def read_batches(url, **options):
    return Dataset(url, **options).batch(10).options(prefetch=1)


@pytest.mark.parametrize("read_elements", [recordio.read_records, read_batches])
def test_object_that_changes_during_a_read_raises(s3, read_elements):
    s3.write_shards(5000, 1)
    iterator = iter(read_elements(s3.url, **s3.options))
    next(iterator)
    s3.write_shards(5000, 1, seed=1, overwrite=True)
    _, error = collect_until_error(iterator, DataError)
    assert error.kind == "changed"


def test_failed_multipart_upload_is_aborted_and_preserves_existing_files(s3):
    s3.write_shards(10, 2)
    original_files = s3.read_files()
    s3.proxy.inject_failure = lambda method, path: 403 if "partNumber=2" in path else None
    with pytest.raises(StorageError):
        s3.write_shards(50, 1, padding_size=1_000_000, overwrite=True)
    assert any("partNumber=1" in request.path for request in s3.proxy.log)
    assert s3.read_files() == original_files
    assert not s3.file_system.call_s3("list_multipart_uploads", Bucket="data").get("Uploads")

    s3.proxy.inject_failure = lambda method, path: None
    s3.write_shards(10, 3, overwrite=True)
    uploaded_paths = [request.path for request in s3.proxy.log if request.method == "PUT"]
    assert uploaded_paths[-1].endswith(".json")  # The manifest is written last.
