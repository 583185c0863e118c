"""A write is atomic, whichever step fails."""

import os
import textwrap

import pytest
from support.files import list_visible_files, read_directory
from support.processes import LIMIT_OPEN_FILES, needs_fork, needs_posix_permissions, run_python

from recordio import Dataset, ShardedWriter, UsageError, Writer


def write_set(path, record_count, **options):
    with ShardedWriter(path, **options) as writer:
        for i in range(record_count):
            writer.write({"i": i})


def test_existing_set_requires_overwrite(tmp_path):
    write_set(tmp_path / "x", 8, shards=8)
    original_files = read_directory(tmp_path)
    with pytest.raises(UsageError, match="overwrite=True"):
        ShardedWriter(tmp_path / "x", 4)
    assert read_directory(tmp_path) == original_files


def test_overwrite_removes_all_shards_of_larger_set(tmp_path):
    write_set(tmp_path / "x", 8, shards=8)
    write_set(tmp_path / "x", 5, shards=4, overwrite=True)
    assert list_visible_files(tmp_path) == [f"x-0000{index}-of-00004" for index in range(4)]
    assert len(Dataset(tmp_path / "x*")) == 5
    assert len(os.listdir(tmp_path)) == 6  # with the manifest and the index


def test_exception_in_with_block_retains_old_files(tmp_path):
    write_set(tmp_path / "x", 8, shards=2)
    original_files = read_directory(tmp_path)
    with pytest.raises(KeyError), ShardedWriter(tmp_path / "x", 2, overwrite=True) as writer:
        writer.write(bytes(3_000_000))
        raise KeyError
    assert read_directory(tmp_path) == original_files


@needs_fork
@pytest.mark.parametrize("shard_count", [1, 3])
@pytest.mark.parametrize("failure", ["raise OSError(28, 'No space left on device')", "os._exit(9)"])
def test_overwrite_is_atomic_if_any_rename_or_sync_fails(tmp_path, shard_count, failure):
    write_set(tmp_path / "x", 6, shards=shard_count)
    code = f"""
        import itertools, os, sys, recordio
        def overwrite_with_failure(failing_call_index):
            call_indices = itertools.count()
            def inject_failure(function):
                def call_or_fail(*args):
                    if next(call_indices) == failing_call_index:
                        {failure}
                    return function(*args)
                return call_or_fail
            os.replace, os.fsync = inject_failure(os.replace), inject_failure(os.fsync)
            with recordio.ShardedWriter(sys.argv[1], {shard_count}, overwrite=True) as writer:
                writer.write(b"new")
        for call_index in range(39):
            if not (child_pid := os.fork()):
                try:
                    overwrite_with_failure(call_index)
                except recordio.StorageError:
                    os._exit(9)
                os._exit(0)
            exit_status = os.waitpid(child_pid, 0)[1]
            record_count = len(list(recordio.read_records(sys.argv[1])))
            print("failed" if exit_status else "succeeded", record_count, flush=True)
            if not exit_status:
                break
    """
    *failed_attempts, last_attempt = run_python(code, tmp_path / "x").stdout.splitlines()
    if "_exit" in failure:  # the last sync comes after the commit point
        assert failed_attempts.pop() == "failed 1"
    assert len(failed_attempts) > 4
    assert set(failed_attempts) == {"failed 6"}
    assert last_attempt == "succeeded 1"


@needs_posix_permissions
def test_full_disk_raises_and_retains_old_files(tmp_path):
    write_set(tmp_path / "x", 8, shards=2)
    original_files = read_directory(tmp_path)
    code = """
        import resource, signal, sys, recordio
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, 2_000_000))
        try:
            with recordio.ShardedWriter(sys.argv[1], 2, overwrite=True) as writer:
                for _ in range(100):
                    writer.write(bytes(100_000))
        except recordio.StorageError as error:
            print(error)
    """
    assert "too large" in run_python(code, tmp_path / "x").stdout
    assert read_directory(tmp_path) == original_files


def test_second_writer_of_same_path_is_rejected(tmp_path):
    with Writer(tmp_path / "x"), pytest.raises(UsageError, match="Another writer"):
        Writer(tmp_path / "x")


def test_2000_shards_work_with_descriptor_limit_of_64(tmp_path):
    code = LIMIT_OPEN_FILES + textwrap.dedent("""
        import sys, numpy as np, recordio
        with recordio.ShardedWriter(sys.argv[1], 2000) as writer:
            writer.write_batch({"i": np.arange(6000)})
        dataset = recordio.Dataset(sys.argv[1])
        for pipeline in (dataset.shuffle(), dataset.interleave(500)):
            print(sorted(i for batch in pipeline.batch(100) for i in batch["i"]) == list(range(6000)))
        print(recordio.validate(sys.argv[1])["ok"])
    """)
    assert run_python(code, tmp_path / "x").stdout.split() == ["True"] * 3


def test_lock_error_names_the_current_directory_for_a_bare_file_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Writer("x"), pytest.raises(UsageError, match="is writing to the current directory"):
        Writer("x")
