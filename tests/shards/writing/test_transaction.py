"""One commit protocol for all writers: atomicity, recovery, conflicts and derived files."""

import errno
import json
import operator
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.files import list_visible_files, read_directory, write_file
from support.images import create_image, write_class_directories
from support.paths import ROOT
from support.processes import needs_fork, run_python

import recordio
from recordio import DataError, Dataset, ShardedWriter, StorageError, UsageError, Writer, system
from recordio.storage.journal import Journal
from recordio.storage.store import Store

GOLDEN = ROOT / "tests/golden/journals"


def read_filenames(source, split):
    return sorted(record["filename"].decode() for record in Dataset(source, split=split))


def write_set(path, record_count, shard_count=1, version=0, **options):
    with ShardedWriter(path, shard_count, overwrite=True, **options) as writer:
        for _ in range(record_count):
            writer.write({"version": version})


def read_versions(source, split="all"):
    return [int(record["version"]) for record in Dataset(source, split=split)]


def count_lines(path):
    return len(path.read_text().splitlines())


def read_shard_lengths(directory):
    info = json.loads((directory / "dataset_info.json").read_text())
    return {split["name"]: [*map(int, split["shardLengths"])] for split in info["splits"]}


def make_nth_call_fail(monkeypatch, owner, name, call_index):
    function = getattr(owner, name)
    calls = []

    def call_or_fail(*arguments):
        calls.append(arguments)
        if len(calls) == call_index + 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        return function(*arguments)

    monkeypatch.setattr(owner, name, call_or_fail)


def run_until_success(monkeypatch, name, command):
    """Fail the first call of `system.NAME`, then the second, and so on. Yield after each failure."""
    for call_index in range(200):
        with monkeypatch.context() as patch:
            make_nth_call_fail(patch, system, name, call_index)
            try:
                command()
            except StorageError:
                pass
            else:
                return
        yield call_index
    pytest.fail("The command never succeeded.")


@pytest.fixture
def interrupted_output(tmp_path):
    """The output of an earlier release that was killed after replacing train and removing val."""
    return shutil.copytree(GOLDEN / "pending-convert", tmp_path / "output")


@pytest.mark.parametrize("split", ["train", "val"])
def test_interrupted_commit_reads_as_old_dataset(interrupted_output, split):
    dataset = Dataset(interrupted_output, split=split)
    assert [record["filename"].decode() for record in dataset] == [f"{split}/a/old.png"]
    assert dataset.class_names == ["a"]


def test_set_written_after_interrupted_convert_is_read_and_retained(tmp_path, interrupted_output):
    write_file(tmp_path / "images/a/resharded.png", create_image(1, kind="PNG"))
    write_file(tmp_path / "additions/a/appended.png", create_image(2, kind="PNG"))
    recordio.convert_images(tmp_path / "images", tmp_path / "shards")
    recordio.reshard(tmp_path / "shards", interrupted_output / "train.tfrecord", overwrite=True)
    assert read_filenames(interrupted_output, "train") == ["a/resharded.png"]
    recordio.convert_images(tmp_path / "additions", interrupted_output, append=True)
    assert read_filenames(interrupted_output, "train") == ["a/appended.png", "a/resharded.png"]
    assert read_filenames(interrupted_output, "val") == ["val/a/old.png"]


def test_unrelated_set_is_readable_beside_interrupted_commit(interrupted_output):
    with ShardedWriter(interrupted_output / "test.tfrecord", 1) as writer:
        writer.write({"filename": "test.png"})
    assert len(list(recordio.read_records(interrupted_output, split="all"))) == 3
    assert recordio.validate(interrupted_output)["problems"] == []


def test_index_recovers_interrupted_commit(interrupted_output):
    recordio.index(interrupted_output)
    assert not list(interrupted_output.glob(".*.old"))
    assert read_filenames(interrupted_output, "all") == ["train/a/old.png", "val/a/old.png"]


def test_source_in_recovered_directory_stays_readable(interrupted_output):
    recordio.reshard(
        interrupted_output, interrupted_output / "train.tfrecord", split="val", overwrite=True
    )
    assert read_filenames(interrupted_output, "train") == ["val/a/old.png"]


def test_repair_of_interrupted_commit_writes_visible_files(tmp_path, interrupted_output):
    recordio.repair([interrupted_output], tmp_path / "copy")
    expected = ["train.tfrecord-00000-of-00001", "val.tfrecord-00000-of-00001"]
    assert list_visible_files(tmp_path / "copy") == expected


def test_commit_record_makes_remaining_journal_obsolete(tmp_path):
    output = shutil.copytree(GOLDEN / "committed-repair", tmp_path / "output")
    assert read_filenames(output, "all") == ["a/new.png"] * 2
    recordio.index(output)
    assert read_filenames(output, "all") == ["a/new.png"] * 2
    assert [*output.rglob("*.old"), *output.rglob("*.committed")] == []


def test_journal_with_name_outside_directory_is_rejected(tmp_path, interrupted_output):
    outside_file = write_file(tmp_path / "outside", b"data")
    next(interrupted_output.glob(".*.old/.under-way")).write_bytes(b"../outside")
    with pytest.raises(DataError, match="outside the directory"):
        write_set(interrupted_output / "train.tfrecord", 1)
    assert outside_file.exists()


@pytest.fixture(params=["{}.tfrecord", "{}/data.tfrecord"])
def repair_paths(tmp_path, request):
    for version, name in enumerate(("output", "source")):
        for split in ("train", "val"):
            write_set(tmp_path / name / request.param.format(split), 2, 2, version)
    return tmp_path / "source", tmp_path / "output"


@pytest.mark.parametrize("operation", ["replace_file", "sync_path"])
def test_failed_repair_publishes_no_split(repair_paths, monkeypatch, operation):
    source, output = repair_paths
    expected = read_directory(output)
    attempts = run_until_success(
        monkeypatch, operation, lambda: recordio.repair(source, output, overwrite=True)
    )
    assert {read_directory(output) == expected for _ in attempts} == {True}
    assert read_versions(output) == [1] * 4


@pytest.mark.slow
@needs_fork
def test_killed_repair_publishes_all_splits_or_none(tmp_path, repair_paths):
    code = """
        import itertools, shutil, sys, recordio
        sys.path.insert(0, sys.argv[1])
        from interrupt_commits import StoppedProcess
        source, original, output = sys.argv[2:]
        recordio.system.sync_path = lambda path: None
        def read_versions():
            return {int(record["version"][0]) for record in recordio.read_examples(output, split="all")}
        recordio.repair(source, output)
        for operation_index in itertools.count():
            shutil.rmtree(output)
            shutil.copytree(original, output)
            process = StoppedProcess(lambda: recordio.repair(source, output, overwrite=True, threads=1), operation_index)
            if process.status is not None:
                break
            process.kill()
            states = [read_versions()]
            for split in ("train", "val") if operation_index % 2 else ("val", "train"):
                recordio.index(output, split=split)
                states.append(read_versions())
            print(*set.union(*states))
    """
    versions = run_python(
        code, ROOT / "tests/stress", *repair_paths, tmp_path / "copy"
    ).stdout.splitlines()
    assert set(versions) == {"0", "1"}
    assert versions == sorted(versions)


@pytest.mark.parametrize("operation", ["replace_file", "sync_path"])
def test_failed_extract_retains_every_old_file(
    tmp_path, converted_directory, monkeypatch, operation
):
    images = tmp_path / "images"
    expected = read_directory(write_class_directories(images, 50, "ant", "cat"))
    attempts = run_until_success(
        monkeypatch,
        operation,
        lambda: recordio.extract(converted_directory, images, overwrite=True, threads=1),
    )
    assert {read_directory(images) == expected for _ in attempts} == {True}
    assert read_directory(images).items() >= read_directory(tmp_path / "train2017").items()


def test_failed_extract_can_be_rerun_without_overwrite(tmp_path, converted_directory, monkeypatch):
    images = tmp_path / "images"
    attempts = run_until_success(
        monkeypatch, "replace_file", lambda: recordio.extract(converted_directory, images)
    )
    assert {tuple(os.listdir(images)) for _ in attempts} == {()}
    assert read_directory(images) == read_directory(tmp_path / "train2017")


def test_convert_is_rejected_while_writer_locks_split(tmp_path, converted_directory):
    with ShardedWriter(converted_directory / "train.tfrecord", 1, overwrite=True):
        with pytest.raises(UsageError, match="Another writer"):
            recordio.convert_images(
                write_class_directories(tmp_path / "new", 50, "ant"),
                converted_directory,
                append=True,
            )


def test_set_writer_does_not_discard_shard_committed_meanwhile(tmp_path):
    write_set(tmp_path / "x", 2, 2)
    set_writer = ShardedWriter(tmp_path / "x", 1, overwrite=True)
    with Writer(tmp_path / "x-00001-of-00002", overwrite=True) as writer:
        writer.write({"version": 1})
    with pytest.raises(UsageError, match="Another writer has changed"):
        set_writer.close()
    assert read_versions(tmp_path) == [0, 1]


def run_on_thread(function):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(function).result()


def close_writer_during_other_commit(directory, monkeypatch, run_close=operator.call):
    writers = [Writer(directory / f"x-0000{index}-of-00002") for index in range(2)]
    for version, writer in enumerate(writers):
        writer.write({"version": version})
    replace = system.replace_file

    def replace_and_commit_second(source, target):
        replace(source, target)
        if target.endswith("x-00000-of-00002"):
            run_close(writers[1].close)

    monkeypatch.setattr(system, "replace_file", replace_and_commit_second)
    writers[0].close()


def test_writers_of_different_shards_need_no_shared_lock(tmp_path, monkeypatch):
    """As on NFS, a second writer commits in the middle of the first one's commit."""

    def raise_lock_error(*arguments, **options):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(system, "lock_file", raise_lock_error)
    close_writer_during_other_commit(tmp_path, monkeypatch, run_on_thread)
    assert read_versions(tmp_path) == [0, 1]


def test_writer_can_be_closed_during_commit_on_same_thread(tmp_path, monkeypatch):
    """Garbage collection does this to a writer that was never closed."""
    monkeypatch.setattr("recordio.storage.locks.LISTING_TIMEOUT", 0)
    monkeypatch.setattr("recordio.storage.locks.COMMIT_TIMEOUT", 0)
    close_writer_during_other_commit(tmp_path, monkeypatch)
    assert read_versions(tmp_path) == [0, 1]


def test_commit_of_one_file_does_not_list_output_directory(tmp_path, monkeypatch):
    listed_paths = []
    list_names = Store.list_names

    def record_listing(store, directory):
        listed_paths.append(directory)
        return list_names(store, directory)

    monkeypatch.setattr(Store, "list_names", record_listing)
    for _ in range(2):
        with Writer(tmp_path / "x-00000-of-00002", overwrite=True) as writer:
            writer.write(b"x")
    assert {os.path.splitext(path)[1] for path in listed_paths} == {".tmp"}


@pytest.mark.parametrize(("mode", "expected"), [("overwrite", 10), ("append", 13)])
def test_writer_rewrites_dali_index(tmp_path, mode, expected):
    with Writer(tmp_path / "a.tfrecord") as writer:
        writer.write_batch({"x": range(3)})
    recordio.index(tmp_path, dali=True)
    with Writer(tmp_path / "a.tfrecord", **{mode: True}) as writer:
        writer.write_batch({"x": range(10)})
    assert count_lines(tmp_path / "a.tfrecord.idx") == expected


def test_dali_indexes_follow_new_shard_count(tmp_path):
    write_set(tmp_path / "x", 6, 3)
    recordio.index(tmp_path, dali=True)
    write_set(tmp_path / "x", 7, 2)
    line_counts = {path.name: count_lines(path) for path in tmp_path.glob("*.idx")}
    assert line_counts == {"x-00000-of-00002.idx": 4, "x-00001-of-00002.idx": 3}


def test_convert_append_extends_dali_indexes(tmp_path, converted_directory):
    recordio.index(converted_directory, dali=True)
    recordio.convert_images(
        write_class_directories(tmp_path / "new", 50, "ant"), converted_directory, append=True
    )
    assert [count_lines(path) for path in sorted(converted_directory.glob("*.idx"))] == [12, 4]


def test_idx_file_of_other_format_is_retained(tmp_path):
    other_index = write_file(tmp_path / "x-00000-of-00001.idx", b"0\t0\n1\t40\n")
    write_set(tmp_path / "x", 2)
    assert other_index.read_bytes() == b"0\t0\n1\t40\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x-00000-of-00001.idx", b"0 36\n"),
        ("x-00000-of-00001.idx", b""),
        ("x-00002-of-00003.idx", b"0 36\n"),
    ],
)
def test_validate_reports_stale_dali_index(tmp_path, name, content):
    write_set(tmp_path / "x", 3)
    write_file(tmp_path / name, content)
    assert recordio.validate(tmp_path)["problem_counts"] == {"index": 1}


def test_validate_reports_stale_hidden_index(tmp_path):
    write_set(tmp_path / "x", 3)
    (index_path,) = tmp_path.glob(".*.index")
    stale_index = index_path.read_bytes()
    write_set(tmp_path / "x", 3, version=1)
    index_path.write_bytes(stale_index)
    assert recordio.validate(tmp_path)["problem_counts"] == {"index": 1}
    recordio.index(tmp_path)
    assert recordio.validate(tmp_path)["ok"]


@pytest.fixture
def source(tmp_path, converted_directory):
    return shutil.copytree(converted_directory, tmp_path / "source")


def test_save_over_converted_split_updates_tfds_metadata(source, converted_directory):
    Dataset(source).take(10).save(converted_directory / "train.tfrecord", 2, overwrite=True)
    assert read_shard_lengths(converted_directory) == {"train": [5, 5]}
    assert recordio.validate(converted_directory, deep=True)["ok"]


def test_new_class_names_replace_tfds_labels(source, converted_directory):
    Dataset(source).save(
        converted_directory / "train.tfrecord", class_names=["x", "y", "z"], overwrite=True
    )
    assert (converted_directory / "label.labels.txt").read_text() == "x\ny\nz\n"


def test_metadata_is_removed_if_it_cannot_describe_new_split(converted_directory):
    write_set(converted_directory / "train.tfrecord", 1)
    assert list_visible_files(converted_directory) == ["train.tfrecord-00000-of-00001"]


def test_backups_of_interrupted_cleanup_are_removed_by_next_commit(
    converted_directory, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "remove_backups", lambda journal: None)
        write_set(converted_directory / "train.tfrecord", 2)
    assert list(converted_directory.glob(".recordio-convert-*.old/train*"))
    write_set(converted_directory / "train.tfrecord", 3)
    assert not list(converted_directory.glob("*.old"))


def test_metadata_of_other_tool_retains_all_but_shard_lengths(source, converted_directory):
    info_path = converted_directory / "dataset_info.json"
    info_path.write_text(json.dumps(json.loads(info_path.read_text()) | {"citation": "edited"}))
    recordio.reshard(source, converted_directory, shards=3, overwrite=True)
    assert read_shard_lengths(converted_directory) == {"train": [4, 4, 4]}
    assert json.loads(info_path.read_text())["citation"] == "edited"


def test_replacing_one_shard_updates_shard_length(source, converted_directory):
    with Writer(converted_directory / "train.tfrecord-00000-of-00001", overwrite=True) as writer:
        writer.write(next(iter(recordio.read_records(source))))
    assert recordio.validate(converted_directory)["problems"] == []


def test_label_map_follows_new_class_names(tmp_path):
    write_file(tmp_path / "images/a.jpg", create_image())
    coco = {
        "images": [{"id": 1, "file_name": "a.jpg", "height": 40, "width": 56}],
        "categories": [{"id": 1, "name": "ant"}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [1, 1, 5, 5]}],
    }
    labels = write_file(tmp_path / "coco.json", json.dumps(coco))
    output = tmp_path / "output"
    recordio.convert_images(tmp_path / "images", output, labels=labels)
    dataset = Dataset(shutil.copytree(output, tmp_path / "source"))
    dataset.save(output / "train.tfrecord", class_names=["background", "bee"], overwrite=True)
    assert (output / "label_map.pbtxt").read_text() == 'item {\n  id: 1\n  name: "bee"\n}\n'


def run_campaign(*arguments):
    command = [sys.executable, ROOT / "tests/stress/interrupt_commits.py", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=3000)
    assert result.stdout.startswith("Every reader got the last commit"), result.stderr[-4000:]


@needs_fork
def test_sample_of_command_pairs():
    run_campaign("--sample", "12", *(f"--first={name}" for name in ("convert", "repair", "Writer")))


@pytest.mark.slow
@needs_fork
def test_every_command_pair_at_every_file_operation():
    run_campaign()
