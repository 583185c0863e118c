"""Commands and Ray Data on a Ray cluster of two local nodes."""

import gzip
import os
import sys
import threading
import time

import fsspec
import numpy as np
import pytest
import ray
from ray.cluster_utils import Cluster
from support.doc_examples import run_doc_examples
from support.files import read_directory, write_file
from support.frames import flip_bit
from support.images import create_image
from support.paths import SAMPLE_DATA
from support.processes import run_command
from support.servers import create_ray_environment, get_s3_options
from support.shards import write_numbered_shards

import recordio
import recordio.ray
from recordio import Dataset, Image
from recordio.shards.discovery.shard_search import open_shards

NODE_OPTIONS = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 400_000_000}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        for name, value in create_ray_environment(tmp_path_factory.mktemp("home")).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("RECORDIO_CACHE", str(tmp_path_factory.mktemp("cache")))
        head_options = NODE_OPTIONS | {"include_dashboard": False}
        cluster = Cluster(initialize_head=True, head_node_args=head_options)
        cluster.add_node(**NODE_OPTIONS)
        ray.init(cluster.address, _node_ip_address="127.0.0.1")
        yield cluster
        ray.shutdown()
        cluster.shutdown()


def corrupt_second_record(shard):
    write_file(shard, flip_bit(shard.read_bytes(), 45))


# Commands


def test_reshard_drops_duplicates_with_several_threads_per_task(cluster, tmp_path):
    Dataset.from_arrays({"i": np.arange(30) % 11}).save(tmp_path / "in/x", 3)
    recordio.reshard(tmp_path / "in", tmp_path / "out/x", dedupe=True, threads=2, ray=True)
    assert Dataset(tmp_path / "out")[:]["i"].tolist() == list(range(11))


def test_index_reshard_and_validate_match_local_results(cluster, tmp_path):
    for name, uses_ray in (("ray", True), ("local", False)):
        source = write_numbered_shards(tmp_path / name / "in", [40, 0, 9], compressed=True)
        recordio.index(source, ray=uses_ray)
        recordio.reshard(source, tmp_path / name / "out/x", shuffle=True, shards=4, ray=uses_ray)
    output_directory = tmp_path / "ray/out"
    assert read_directory(output_directory) == read_directory(tmp_path / "local/out")

    corrupt_second_record(output_directory / "x-00001-of-00004")
    expected_report = recordio.validate(output_directory, deep=True)
    assert recordio.validate(output_directory, deep=True, ray=True) == expected_report
    command = [sys.executable, "-m", "recordio", "index", "out", "--ray", cluster.address]
    result = run_command(*command, check=False, cwd=tmp_path / "ray")
    assert result.returncode == 1
    assert "record 1, offset 30" in result.stderr
    assert "Traceback" not in result.stderr


def test_doc_examples_run(cluster, s3_port, tmp_path, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", get_s3_options(s3_port))
    run_doc_examples("docs/scale.md", tmp_path, monkeypatch)


# Ray Data


def test_ray_data_round_trip(cluster, tmp_path):
    rows = [{"i": i, "x": i / 3, "s": f"é{i}", "v": list(range(i % 3 + 1))} for i in range(100)]
    input_dataset = ray.data.from_items(rows, override_num_blocks=3)
    recordio.ray.write_tfrecords(input_dataset, tmp_path / "x", compression="gzip")
    assert recordio.validate(tmp_path)["records"] == 100
    assert len(os.listdir(tmp_path)) == 5
    dataset = recordio.ray.read_tfrecords(tmp_path)
    actual_rows = sorted(dataset.take_all(), key=lambda row: row["i"])
    assert dataset.count() == 100
    assert [{**row, "s": row["s"].decode(), "v": list(row["v"])} for row in actual_rows] == rows
    with pytest.raises(recordio.UsageError, match=r"write_tfrecords\(\): .*overwrite"):
        recordio.ray.write_tfrecords(dataset, tmp_path / "x")


def test_failed_write_commits_nothing(cluster, tmp_path):
    numbers = ray.data.range(40, override_num_blocks=4)
    failing_dataset = numbers.map(lambda row: {"x": 1 // (int(row["id"]) - 35)})
    with pytest.raises(Exception, match="ZeroDivision"):
        recordio.ray.write_tfrecords(failing_dataset, tmp_path / "x")
    assert read_directory(tmp_path) == {}


def test_write_rejects_tasks_with_different_types(cluster, tmp_path):
    dataset = ray.data.from_items([{"y": 1}]).union(ray.data.from_items([{"y": b"one"}]))
    with pytest.raises(recordio.UsageError, match="'y'"):
        recordio.ray.write_tfrecords(dataset, tmp_path / "data")
    assert os.listdir(tmp_path) == []


def test_read_decodes_images(cluster):
    source, features = SAMPLE_DATA / "tensorflow", {"image": Image(8)}
    actual = recordio.ray.read_tfrecords(source, features).take_batch(36)["image"]
    expected = Dataset(source, features)[:]["image"]
    assert sorted(map(bytes, actual)) == sorted(map(bytes, expected))


def test_read_reports_or_skips_a_corrupt_record(cluster, tmp_path):
    corrupt_second_record(write_numbered_shards(tmp_path, [9]) / "data-00000-of-00001")
    with pytest.raises(Exception, match="record 1, offset 30"):
        recordio.ray.read_tfrecords(tmp_path).take_all()
    assert recordio.ray.read_tfrecords(tmp_path, on_error="skip").count() == 8


def test_skipping_in_corrupt_gzip_shard_ignores_the_manifest_count(cluster, tmp_path):
    """A corrupt range has a position too, so stopping at that count would omit the last record."""
    shard = tmp_path / "x"
    with recordio.Writer(shard, compression="gzip") as writer:
        writer.write_batch({"i": range(100)})
    original_data = shard.read_bytes()
    frames = gzip.decompress(original_data)
    frame_size = len(frames) // 100
    corrupt_data = gzip.compress(frames[:frame_size] + bytes(40) + frames[frame_size:], 9)
    shard.write_bytes(corrupt_data)
    (manifest,) = tmp_path.glob(".*.json")
    old_size, new_size = str(len(original_data)), str(len(corrupt_data))
    manifest.write_text(manifest.read_text().replace(old_size, new_size))
    rows = recordio.ray.read_tfrecords(tmp_path, on_error="skip").take_all()
    assert sorted(row["i"] for row in rows) == list(range(100))


def test_large_indexed_shard_is_split_into_several_tasks(tmp_path, monkeypatch):
    monkeypatch.setattr("recordio.ray._MIN_TASK_BYTES", 1000)
    with recordio.Writer(tmp_path / "x") as writer:
        writer.write_batch({"i": np.arange(1001)})
    tasks = recordio.ray._Datasource(open_shards(tmp_path), None, False).get_read_tasks(4)
    assert [task.metadata.num_rows for task in tasks] == [250, 250, 250, 251]
    ids = [i for task in tasks for table in task() for i in table["i"].to_pylist()]
    assert ids == list(range(1001))


# This test is last, because Ray reports the dead node on stdout some seconds later, which would
# become part of the output of a doc example.
def test_conversion_completes_after_a_node_is_killed(cluster, tmp_path):
    for index in range(600):
        image = create_image(index % 9, (200, 200), "PNG")
        write_file(tmp_path / f"in/{index % 3}/{index}.png", image)
    options = {"shards": 30, "size": 300}
    (worker_node,) = cluster.worker_nodes
    finished_counts = []

    def kill_worker_node():
        while len(shard_results := list(tmp_path.glob("ray/.*.tmp/*.json"))) < 6:
            time.sleep(0.01)
        cluster.remove_node(worker_node, allow_graceful=False)
        finished_counts.append(len(shard_results))

    thread = threading.Thread(target=kill_worker_node, daemon=True)
    thread.start()
    recordio.convert_images(tmp_path / "in", tmp_path / "ray", ray=True, **options)
    thread.join(60)
    cluster.add_node(**NODE_OPTIONS)
    recordio.convert_images(tmp_path / "in", tmp_path / "local", **options)
    assert finished_counts[0] < 30
    assert read_directory(tmp_path / "ray") == read_directory(tmp_path / "local")
