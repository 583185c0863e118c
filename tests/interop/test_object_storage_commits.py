"""Commits to S3 that an outage interrupts at any request."""

import itertools

import pytest
from support import servers
from support.images import write_class_directories

import recordio
from recordio import Dataset, ShardedWriter, StorageError, UsageError

CLASS_NAMES = ["ant", "bee"]


@pytest.fixture
def proxy(s3_port):
    with servers.ProxyServer(s3_port) as proxy:
        yield proxy


@pytest.fixture
def proxy_options(proxy):
    return {"storage_options": servers.get_s3_options(proxy.port)}


@pytest.fixture
def direct_options(s3_port):
    return {"storage_options": servers.get_s3_options(s3_port)}


def start_outage(proxy, is_first_failure):
    """Reject every request from the first one for which `is_first_failure(method, path)`."""
    failed_paths = []

    def get_status(method, path):
        if failed_paths or is_first_failure(method, path):
            failed_paths.append(path)
            return 403
        return None

    proxy.inject_failure = get_status


def start_outage_at_write(proxy, write_index):
    """Reject every request from the PUT or DELETE request with the index `write_index`."""
    write_indices = itertools.count()
    start_outage(
        proxy,
        lambda method, path: method in ("PUT", "DELETE") and next(write_indices) == write_index,
    )


@pytest.mark.slow
def test_append_leaves_old_or_new_dataset_at_each_request(
    proxy, proxy_options, direct_options, tmp_path
):
    def read_summary(source):
        dataset = Dataset(source, **direct_options)
        return len(list(dataset)), dataset.class_names

    old_summary, new_summary = (8, CLASS_NAMES), (12, CLASS_NAMES)
    old_images = write_class_directories(tmp_path / "old", 0, *CLASS_NAMES)
    new_images = write_class_directories(tmp_path / "new", 50, "bee")
    unchanged_count = 0
    for write_index in itertools.count():
        url = f"s3://data/{tmp_path.name}/{write_index}/set"
        recordio.convert_images(old_images, url, **direct_options)
        start_outage_at_write(proxy, write_index)
        try:
            recordio.convert_images(new_images, url, append=True, **proxy_options)
        except StorageError:
            pass
        else:
            break
        summary = read_summary(url)
        assert summary in (old_summary, new_summary)
        for suffix in ("/train*", "*/train*", "/**", "/train.tfrecord"):
            assert read_summary(url + suffix) == summary, suffix
        if summary == old_summary:
            assert read_summary(f"{url}/train.tfrecord@1") == summary
            unchanged_count += 1
        assert recordio.validate(url, **direct_options)["problems"] == []
        recordio.convert_images(new_images, url, append=True, **direct_options)
        assert recordio.count(url, **direct_options) == 12
    assert unchanged_count > 20


def test_interrupted_commit_says_to_rerun_and_blocks_other_split(
    proxy, proxy_options, direct_options, tmp_path
):
    url = f"s3://data/{tmp_path.name}"
    old_images = write_class_directories(tmp_path / "old", 0, *CLASS_NAMES)
    new_images = write_class_directories(tmp_path / "new", 50, "bee")
    recordio.convert_images(old_images, url, fractions=[0.5, 0.5], **direct_options)
    start_outage(proxy, lambda method, path: method == "PUT" and path.endswith("00000-of-00002"))
    with pytest.raises(StorageError, match="Rerun the command"):
        recordio.convert_images(new_images, url, append=True, **proxy_options)
    assert Dataset(url, split="train", **direct_options).class_names == CLASS_NAMES
    # S3 has no locks, so that commit could still be running, and this writer must not undo it.
    with pytest.raises(UsageError, match="rerun it first"):
        ShardedWriter(f"{url}/val.tfrecord", 1, overwrite=True, **direct_options).close()
