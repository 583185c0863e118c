"""Aliases of URL schemes, HDFS, Azure, and the limits of multipart uploads."""

import traceback

import fsspec
import pyarrow.fs
import pytest
import s3fs
from fsspec.implementations.arrow import ArrowFSWrapper
from support import servers
from support.datasets import get_ids
from support.frames import encode_frames
from support.processes import run_python
from support.protobuf_messages import serialize_example
from support.shards import write_numbers

import recordio
from recordio import Dataset, StorageError, UsageError
from recordio.storage.resolver import resolve_store


def assert_urls_are_equivalent(url, alias, **options):
    """Assert that reads and writes treat `url` and `alias` as one directory, which starts empty."""
    write_numbers(f"{alias}/data.tfrecord", 10, 2, **options)
    for sources in ([url, alias], [alias, f"{alias}/data.tfrecord-00000-of-00002"], f"{alias}/d*"):
        assert sorted(get_ids(Dataset(sources, **options))) == list(range(10))
    for source, output in ((url, alias), (alias, url), (alias, alias)):
        with pytest.raises(UsageError, match="replace the source"):
            recordio.reshard(source, f"{output}/data.tfrecord", shards=2, overwrite=True, **options)


@pytest.mark.parametrize("scheme", ["s3a", "S3"])
def test_s3_scheme_aliases_are_equivalent(s3_port, tmp_path, scheme):
    key = f"data/{tmp_path.name}"
    options = servers.get_s3_options(s3_port)
    assert_urls_are_equivalent(f"s3://{key}", f"{scheme}://{key}", storage_options=options)


def test_s3a_directory_marker_object_is_ignored(s3_port, tmp_path):
    key = f"{tmp_path.name}/train.tfrecord/"
    options = servers.get_s3_options(s3_port)
    file_system = s3fs.S3FileSystem(**options)
    file_system.call_s3("put_object", Bucket="data", Key=key, Body=b"")
    file_system.pipe(f"data/{key}part-00000.tfrecord", encode_frames([serialize_example(i=7)]))
    assert get_ids(Dataset(f"s3a://data/{key[:-1]}", storage_options=options)) == [7]


def test_gcs_scheme_aliases_are_equivalent():
    with servers.run_gcs_emulator() as server:
        assert_urls_are_equivalent(
            "gs://data/a", "gcs://data/a", storage_options=server.storage_options
        )


@pytest.mark.parametrize("prefix", ["FILE://", "file://localhost", "local://"])
def test_file_urls_are_equivalent_to_paths(tmp_path, prefix):
    assert_urls_are_equivalent(str(tmp_path), f"{prefix}{tmp_path}")


@pytest.fixture
def azure():
    pytest.importorskip("adlfs")
    with servers.AzureBlobServer() as server:
        yield server


@pytest.mark.parametrize("alias", ["az://data/a", "abfss://data@account.dfs.core.windows.net/a"])
def test_azure_scheme_aliases_are_equivalent(azure, alias):
    azure.pending_poll_count = 0
    assert_urls_are_equivalent("abfs://data/a", alias, storage_options=azure.storage_options)


def test_azure_commit_waits_for_pending_copy(azure):
    write_numbers("az://data/a/data.tfrecord", 10, 1, storage_options=azure.storage_options)
    assert get_ids(Dataset("az://data/a", storage_options=azure.storage_options)) == list(range(10))


def test_failed_azure_copy_is_an_error(azure):
    azure.copy_fails = True
    with pytest.raises(StorageError, match="copy status 'failed'"):
        write_numbers("az://data/a/data.tfrecord", 10, 1, storage_options=azure.storage_options)


class LocalArrowFileSystem(ArrowFSWrapper):
    """fsspec's HDFS backend is this wrapper around another pyarrow file system."""

    protocol = "hdfs"

    def __init__(self, **options):
        super().__init__(pyarrow.fs.LocalFileSystem())


@pytest.fixture
def hdfs():
    original_class = fsspec.get_filesystem_class("hdfs")
    fsspec.register_implementation("hdfs", LocalArrowFileSystem, clobber=True)
    yield
    fsspec.register_implementation("hdfs", original_class, clobber=True)


@pytest.mark.parametrize("authority", ["", "localhost:8020"])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_hdfs_round_trip(hdfs, tmp_path, authority, compression):
    url = f"hdfs://{authority}{tmp_path}/set"
    assert_urls_are_equivalent(url, url)
    paths = write_numbers(f"{url}/data.tfrecord", 20, 3, overwrite=True, compression=compression)
    assert sorted(get_ids(Dataset(url).shuffle())) == list(range(20))
    assert [shard["file"] for shard in recordio.inspect(url)["shards"]] == paths


@pytest.fixture
def s3_requests(monkeypatch):
    """The names of the calls to a mock S3 client, which reports 5 TiB for every object."""
    requests = []

    async def call_s3(self, method, *arguments, **parameters):
        requests.append(method)
        etag = {"ETag": "1"}
        return {**etag, "UploadId": "1", "CopyPartResult": etag, "ContentLength": 5 << 40}

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", call_s3)
    monkeypatch.setattr(s3fs.S3FileSystem, "call_s3", fsspec.asyn.sync_wrapper(call_s3))
    monkeypatch.setattr(s3fs.S3FileSystem, "cachable", False)
    return requests


def test_s3_upload_stays_within_part_limit(s3_requests):
    store, path = resolve_store("s3://data/large", servers.get_s3_options(1))
    sink = store.create_file(path)
    part = bytes(16)
    sink._file.blocksize = sink._part_size = len(part)  # scales 16 MiB down to 16 bytes
    for _ in range((5 << 40) // (16 << 20)):
        sink.write(part)
    sink.finish()
    assert 1000 < s3_requests.count("upload_part") <= 10_000


def test_s3_copy_stays_within_part_limit(s3_requests):
    store, path = resolve_store("s3://data/large", servers.get_s3_options(1))
    store.copy_file(path, "s3://data/copy")
    assert 1000 < s3_requests.count("upload_part_copy") <= 10_000


def test_unclosed_s3_writer_commits_at_exit(s3_port, tmp_path):
    url = f"s3://data/{tmp_path.name}/data.tfrecord"
    options = servers.get_s3_options(s3_port) | {"endpoint_url": f"http://localhost:{s3_port}"}
    # Every request resolves the host name again, as the first one after a pause does.
    connector = {"use_dns_cache": False, "force_close": True, "keepalive_timeout": None}
    writer_options = options | {"config_kwargs": {"connector_args": connector}}
    code = f"""
        import recordio
        writer = recordio.Writer({url!r}, storage_options={writer_options!r})
        writer.write({{"i": 7}})
    """
    assert run_python(code).stderr == ""
    assert get_ids(Dataset(url, storage_options=options)) == [7]


def test_backend_error_contains_no_part_of_the_password():
    password = "SECRET1/SECRET2"
    with pytest.raises(recordio.Error) as exception_info:
        recordio.count(f"http://localhost:{password}@127.0.0.1:1/a.tfrecord")
    assert "SECRET" not in "".join(traceback.format_exception(exception_info.value))
