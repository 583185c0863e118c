"""Writers with threads, child processes and KeyboardInterrupt."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.processes import needs_fork, run_python

from recordio import ShardedWriter, UsageError, Writer, read_examples, read_records
from recordio.shards.writing.shard_writer import WriteQueue


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_writer_is_thread_safe(tmp_path, compression):
    def write_record(i):
        if i % 100:
            writer.write({"i": i, "padding": bytes(5000)})
        else:
            writer.write_batch({"i": [i], "padding": [b""]})

    original_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with (
            ShardedWriter(tmp_path / "x", 2, compression=compression) as writer,
            ThreadPoolExecutor(8) as pool,
        ):
            list(pool.map(write_record, range(6000)))
    finally:
        sys.setswitchinterval(original_interval)
    assert sorted(record["i"][0] for record in read_examples(tmp_path)) == list(range(6000))


@needs_fork
def test_forked_child_cannot_use_writer(tmp_path):
    code = """
        import os, sys, recordio
        with recordio.Writer(sys.argv[1]) as writer:
            writer.write(b"parent")
            if not os.fork():
                try:
                    writer.write(b"child")
                except recordio.UsageError as error:
                    print(error)
                sys.exit()
            os.wait()
    """
    assert "only in the process that created it" in run_python(code, tmp_path / "x").stdout
    assert list(read_records(tmp_path / "x")) == [b"parent"]


def test_writer_cannot_be_pickled(tmp_path):
    with Writer(tmp_path / "x") as writer, pytest.raises(UsageError, match="each process"):
        pickle.dumps(writer)


def test_interrupt_while_waiting_for_queue_loses_no_record(tmp_path, monkeypatch):
    def raise_interrupt_once(queue):
        monkeypatch.undo()
        raise KeyboardInterrupt

    acknowledged_count = 0
    with Writer(tmp_path / "x") as writer:
        monkeypatch.setattr(WriteQueue, "_wait_for_oldest", raise_interrupt_once)
        with pytest.raises(KeyboardInterrupt):
            while True:
                writer.write(bytes(300_000))
                acknowledged_count += 1
    record_count = len(list(read_records(tmp_path / "x")))
    assert record_count in (acknowledged_count, acknowledged_count + 1)
