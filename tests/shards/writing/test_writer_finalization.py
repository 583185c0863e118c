"""A writer that is never closed commits after a normal exit, and aborts after a failure."""

import gc
import os
import sys
import textwrap

import pytest
from support.datasets import get_ids
from support.processes import needs_fork, run_python

from recordio import Dataset, ShardedWriter, Writer, read_records

PRELUDE = """
import contextlib, gc, multiprocessing, os, sys, threading, recordio
from concurrent.futures import ThreadPoolExecutor

def open_writer():
    writer = recordio.Writer(sys.argv[1], compression="gzip", overwrite=True)
    writer.write(b"new")
    return writer

def write_records():
    writer = open_writer()

def write_and_raise():
    writer = open_writer()
    raise KeyError

def write_and_exit(status):
    writer = open_writer()
    sys.exit(status)

def open_global_writer():
    global writer
    writer = open_writer()

def open_global_writer_and_raise():
    open_global_writer()
    raise KeyError

def run_task(target):
    with ThreadPoolExecutor(1) as executor:
        executor.submit(target).exception()

def run_worker(worker_type, target):
    worker = worker_type(target=target)
    worker.start()
    worker.join()
"""

NORMAL_EXITS = {
    "end of script": "writer = open_writer()",
    "sys.exit()": "writer = open_writer(); sys.exit()",
    "sys.exit(0) in a function": "write_and_exit(0)",
    "exit()": "writer = open_writer(); exit()",
    "quit(code=0)": "writer = open_writer(); quit(code=0)",
    "raise SystemExit": "writer = open_writer(); raise SystemExit",
    "return": "write_records()",
    "reference cycle": "cycle = [open_writer()]; cycle.append(cycle); del cycle",
    "thread": "run_worker(threading.Thread, write_records)",
    "task of a thread pool": "run_task(write_records)",
    "global variable set by a task": "run_task(open_global_writer)",
    "cycle collected on a daemon thread": """
        cycle = [open_writer()]; cycle.append(cycle); del cycle
        thread = threading.Thread(target=gc.collect, daemon=True); thread.start(); thread.join()
    """,
    "unrelated handled exception": """
        writer = open_writer()
        with contextlib.suppress(KeyError):
            raise KeyError
    """,
    "function called by a handler": """
        try:
            raise KeyError
        except KeyError:
            write_records()
    """,
}
FAILURES = {
    "exception": "writer = open_writer(); raise KeyError",
    "KeyboardInterrupt": "writer = open_writer(); raise KeyboardInterrupt",
    "exception in a function": "write_and_raise()",
    "exception in a thread": "run_worker(threading.Thread, write_and_raise)",
    "exception stored in a future": "run_task(write_and_raise)",
    "sys.exit(1)": "writer = open_writer(); sys.exit(1)",
    "sys.exit(message) in a function": "write_and_exit('failed')",
    "exit(1)": "writer = open_writer(); exit(1)",
    "quit(message)": "writer = open_writer(); quit('failed')",
    "unfinished with block": "stack = contextlib.ExitStack(); stack.enter_context(open_writer())",
    "except": """
        try:
            write_and_raise()
        except KeyError:
            pass
    """,
    "except as": """
        try:
            write_and_raise()
        except KeyError as error:
            print(error)
    """,
    "finally": """
        try:
            writer = open_writer()
            raise KeyError
        finally:
            del writer
    """,
}


WORKER_TARGETS = [
    ("write_records", b"new"),
    ("open_global_writer", b"new"),
    ("write_and_raise", b"old"),
]


@pytest.fixture
def path(tmp_path):
    with Writer(tmp_path / "data") as writer:
        writer.write(b"old")
    return tmp_path / "data"


def run_script(code, path):
    return run_python(PRELUDE + textwrap.dedent(code), path, check=False, timeout=120)


@pytest.mark.parametrize("name", NORMAL_EXITS)
def test_unclosed_writer_commits_after_normal_exit(path, name):
    result = run_script(NORMAL_EXITS[name], path)
    assert result.stderr == ""
    assert list(read_records(path)) == [b"new"]


@pytest.mark.parametrize("name", FAILURES)
def test_unclosed_writer_aborts_after_failure(path, name):
    file_names = sorted(os.listdir(path.parent))
    result = run_script(FAILURES[name], path)
    assert "records were discarded" in result.stderr
    assert list(read_records(path)) == [b"old"]
    assert sorted(os.listdir(path.parent)) == file_names


@needs_fork
@pytest.mark.parametrize(
    ("target", "expected"), [*WORKER_TARGETS, ("open_global_writer_and_raise", b"old")]
)
def test_unclosed_writer_in_multiprocessing_worker(path, target, expected):
    run_script(f"run_worker(multiprocessing.get_context('fork').Process, {target})", path)
    assert list(read_records(path)) == [expected]


@needs_fork
@pytest.mark.parametrize(("target", "expected"), WORKER_TARGETS)
def test_unclosed_writer_in_process_pool_task(path, target, expected):
    code = f"""
        pool = multiprocessing.get_context("fork").Pool(1)
        pool.apply_async({target}).wait()
        pool.close()
        pool.join()
    """
    run_script(code, path)
    assert list(read_records(path)) == [expected]


@needs_fork
def test_forked_child_does_not_commit_inherited_writer(path):
    code = """
        writer = open_writer()
        if not os.fork():
            sys.exit()
        os.wait()
        print(list(recordio.read_records(sys.argv[1])))
        writer.write(b"last")
    """
    assert run_script(code, path).stdout.strip() == "[b'old']"
    assert list(read_records(path)) == [b"new", b"last"]


@pytest.mark.parametrize("last_statement", ["", "del writer", "sys.exit(0)"])
def test_failed_commit_is_logged_and_sets_exit_status(path, last_statement):
    code = f"""
        writer = recordio.Writer(sys.argv[1], append=True)
        os.remove(sys.argv[1])
        log_file = open(sys.argv[1] + ".log", "w")
        log_file.write("buffered")
        {last_statement}
    """
    result = run_script(code, path)
    assert "its commit failed" in result.stderr
    assert result.returncode == 120
    assert path.with_suffix(".log").read_text() == "buffered"


@pytest.mark.parametrize("has_cycle", [False, True])
@pytest.mark.parametrize("writer_type", [Writer, ShardedWriter])
def test_unreferenced_writer_commits_immediately(tmp_path, writer_type, has_cycle):
    writer = writer_type(tmp_path / "data")
    for _ in range(3):
        writer.write(bytes(700_000))
    writer.cycle = writer if has_cycle else None
    del writer
    gc.collect()
    assert list(read_records(tmp_path)) == [bytes(700_000)] * 3


def test_with_block_leaves_sys_exit_unwrapped(tmp_path):
    gc.collect()
    original_exit = sys.exit
    with Writer(tmp_path / "data"):
        assert sys.exit is original_exit


@pytest.mark.parametrize(
    ("setup_code", "closing_code"),
    [
        ("", "atexit.register(writer.close)"),
        ("atexit.register(lambda: writer.close())", ""),
        (
            "import tempfile; directory = tempfile.TemporaryDirectory()",
            "weakref.finalize(Logger, writer.close)",
        ),
        ("logger = Logger()", "logger.writer = writer"),
        (
            "logger = Logger()",
            "logger.writer, logger.cycle = writer, logger; del logger, writer; gc.collect()",
        ),
    ],
)
def test_writer_can_be_closed_by_exit_handler_or_finalizer(tmp_path, setup_code, closing_code):
    code = f"""
        import atexit, gc, sys, weakref
        class Logger:
            def __del__(self):
                self.writer.close()
        {setup_code}
        import recordio
        writer = recordio.Writer(sys.argv[1], compression="gzip")
        for i in range(5):
            writer.write({{"i": i, "padding": bytes(700_000)}})
        {closing_code}
    """
    assert run_python(code, tmp_path / "x", timeout=60).stderr == ""
    assert get_ids(Dataset(tmp_path)) == list(range(5))
