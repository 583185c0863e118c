"""Executing a pipeline: thread lifetime, error propagation, skipped records and batch memory."""

import gc
import gzip
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time

import numpy as np
import psutil
import pytest
from support.datasets import collect_until_error, create_range, get_flat_ids, get_ids
from support.files import write_file
from support.frames import encode_frames, flip_bit
from support.processes import run_python
from support.protobuf_messages import serialize_example
from support.shards import write_numbered_shards, write_records

from recordio import Dataset, Image, Ragged, Raw, VarLen

FRAME_SIZE = 30  # bytes, for a record that contains only a small integer "i"
VALID_IDS = [0, 1, 3, 4, 5, 6, 8, 9]  # of `skipping_dataset`


def test_threads_can_iterate_after_main_thread_exits(tmp_path):
    code = """
        import sys, threading, recordio

        def read_new_iterator():
            threading.main_thread().join()
            batches = recordio.Dataset(sys.argv[1]).shuffle().batch(7)
            print(sum(len(batch["i"]) for batch in batches))

        def finish_started_iterator():
            threading.main_thread().join()
            list(started_iterator)

        started_iterator = iter(recordio.Dataset(sys.argv[1]).options(prefetch=1))
        next(started_iterator)
        threading.Thread(target=read_new_iterator).start()
        threading.Thread(target=finish_started_iterator).start()
    """
    directory = write_numbered_shards(tmp_path, [50, 50], compressed=True)
    result = run_python(code, directory, timeout=60)
    assert result.stdout == "100\n"
    assert result.stderr == ""


@pytest.mark.parametrize("spec", [Raw("uint8", 48 * 48 * 3), VarLen("bytes"), Image(48)], ids=repr)
def test_view_of_batch_prevents_buffer_reuse(tmp_path, spec):
    def create_first_row_view(column):
        row = column.values.view(0) if isinstance(column, Ragged) else column[0]
        return row[...]

    # A batch of 64 of these images is large enough to be allocated from the buffer pool.
    images = np.random.default_rng(0).integers(0, 256, (640, 48, 48, 3), np.uint8)
    stored_spec = Image() if isinstance(spec, Image) else Raw("uint8", (48, 48, 3))
    write_records(tmp_path / "x", ({"x": image} for image in images), features={"x": stored_spec})
    dataset = Dataset(tmp_path, {"x": spec}).repeat(3).batch(64).options(prefetch=1)
    views = [create_first_row_view(batch["x"]) for batch in dataset]
    assert [view.tobytes() for view in views] == [image.tobytes() for image in images[::64]] * 3


def test_batches_stay_valid_and_writable_after_iteration(tmp_path):
    batches = list(Dataset(write_numbered_shards(tmp_path, [5000], pad=b"x" * 50)).batch(7))
    assert get_flat_ids(batches) == list(range(5000))
    assert all(batch["i"].flags.writeable for batch in batches)


@pytest.mark.parametrize("method_name", ["map", "filter"])
def test_exception_is_raised_after_all_preceding_elements(method_name):
    def raise_on_one_record(record):
        if record["i"] == 3333:
            raise ZeroDivisionError
        return record

    dataset = getattr(create_range(5000), method_name)(raise_on_one_record)
    records, _ = collect_until_error(dataset, ZeroDivisionError)
    assert get_ids(records) == list(range(3333))


def test_stop_iteration_in_map_function_becomes_runtime_error():
    def raise_stop_iteration(record):
        raise StopIteration

    with pytest.raises(RuntimeError, match="StopIteration"):
        list(create_range(3).map(raise_stop_iteration))


@pytest.fixture(params=[bytes, gzip.compress], ids=["uncompressed", "gzip"])
def skipping_dataset(tmp_path, request):
    """Ten records, read with on_error="skip". Record 2 is corrupt, and 7 has the wrong dtype."""
    frames = encode_frames(serialize_example(i=b"text" if i == 7 else i) for i in range(10))
    corrupt_frames = flip_bit(frames, 2 * FRAME_SIZE + 15)
    return Dataset(write_file(tmp_path / "x", request.param(corrupt_frames)), on_error="skip")


def test_skipped_records_shorten_batches(skipping_dataset):
    assert get_ids(skipping_dataset.batch(4)) == [[0, 1, 3], [4, 5, 6], [8, 9]]


def test_skipped_records_are_counted_and_logged(skipping_dataset, caplog):
    iterator = iter(skipping_dataset.batch(4))
    list(iterator)
    assert iterator.skipped == 2
    assert "record 2, offset 60" in caplog.text
    assert "record 7" in caplog.text


def test_skipped_records_do_not_depend_on_order(skipping_dataset):
    assert sorted(get_ids(skipping_dataset.shuffle().map(dict))) == VALID_IDS
    assert sorted(get_ids(skipping_dataset.shuffle(3))) == VALID_IDS
    assert get_flat_ids(skipping_dataset.batch(1)) == VALID_IDS


def test_fixed_size_batches_mask_skipped_records(skipping_dataset):
    batches = list(skipping_dataset.batch(5, drop_remainder=True))
    ids_by_batch = [batch["i"][batch["_valid"]].tolist() for batch in batches]
    assert ids_by_batch == [VALID_IDS[:4], VALID_IDS[4:]]
    assert batches[0]["i"].shape == (5,)


def count_open_files():
    process = psutil.Process()
    return process.num_fds() if os.name == "posix" else process.num_handles()


@pytest.mark.parametrize("is_compressed", [False, True])
def test_breaking_out_of_loop_leaks_no_threads_or_files(tmp_path, is_compressed):
    directory = write_numbered_shards(tmp_path, [900] * 4, is_compressed, pad=bytes(900))
    dataset = Dataset(directory).shuffle(50).repeat().batch(3)
    next(iter(dataset))
    gc.collect()
    initial_threads = set(threading.enumerate())
    initial_file_count = count_open_files()
    for _ in range(5):
        for step, _ in enumerate(dataset):
            if step == 20:
                break
    assert set(threading.enumerate()) <= initial_threads
    assert count_open_files() <= initial_file_count


def test_sigint_interrupts_wait_for_batch():
    code = """
        import os, signal, threading, time, recordio

        def delay_record(record):
            time.sleep(0.05)  # A batch would take over an hour.
            return record

        # A background job ignores SIGINT by default.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        dataset = recordio.Dataset.from_arrays({"i": range(10**6)}).map(delay_record).batch(10**5)
        if os.name == "nt":  # Windows cannot send a signal to a single other process.
            threading.Timer(2, signal.raise_signal, [signal.SIGINT]).start()
        print("ready", flush=True)
        for batch in dataset:
            pass
    """
    command = [sys.executable, "-c", textwrap.dedent(code)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        time.sleep(0.5)
        if os.name == "posix":
            process.send_signal(signal.SIGINT)
        _, stderr = process.communicate(timeout=60)
    assert b"KeyboardInterrupt" in stderr
