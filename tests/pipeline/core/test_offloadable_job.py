"""options(processes=) has the same results as threads, and leaks no process or file."""

import glob
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import textwrap
import threading
import time
from collections import namedtuple

import numpy as np
import psutil
import pytest
from support.datasets import collect_until_error
from support.files import write_file
from support.frames import encode_frames, flip_bit
from support.images import create_image
from support.processes import SEND_CTRL_C, run_python
from support.protobuf_messages import serialize_example
from support.shards import write_numbered_shards

from recordio import Dataset, Error, Fixed, Image, UsageError, VarLen, read_examples

Pair = namedtuple("Pair", "x y")

# Its module is "__main__", as for a generator class that a training script defines.
ScriptRandom = type("ScriptRandom", (random.Random,), {"__module__": "__main__"})


def add_noise(record, rng):
    noise = rng.random(3)
    random_prefix = np.arange(record["i"] % 5)[: rng.integers(5)]
    return record | {"noise": noise, "prefix_sum": random_prefix.sum()}


def add_noise_to_batch(batch, rng):
    return batch["noise"] + rng.random()


def repeat_random_value(record, rng):
    return [rng.random()] * (record["i"] % 3)


PIPELINES = {
    "map": lambda dataset: dataset.map(lambda record: record["i"] * 2),
    "seeded map": lambda dataset: dataset.shuffle(seed=3).map(add_noise, seed=1).batch(7),
    "map after batch": lambda dataset: dataset.map(add_noise).batch(4).map(add_noise_to_batch),
    "named tuples": lambda dataset: dataset.map(
        lambda record: Pair(record["i"], record["values"])
    ).padded_batch(6),
    "ragged": lambda dataset: dataset.map(lambda record: record | {"j": record["i"] + 1}).batch(6),
    "padding": lambda dataset: dataset.distribute(2, 3).map(add_noise).batch(4).one_hot("i", 100),
    "flat_map": lambda dataset: dataset.flat_map(repeat_random_value).batch(5),
    "filter": lambda dataset: (
        dataset.map(add_noise).filter(lambda record: record["noise"][0] < 0.5).batch(5)
    ),
    "cache": lambda dataset: dataset.map(add_noise).cache().shuffle().map(add_noise).batch(9),
    "mix": lambda dataset: Dataset.mix(
        [dataset.map(add_noise), dataset.shuffle().map(add_noise, 5)]
    ).batch(8),
    "buffer shuffle": lambda dataset: dataset.repeat(2).map(add_noise).shuffle(16).batch(8),
}


def to_comparable(value):
    """Return the types, dtypes and content of `value` in a form that supports `==`."""
    if isinstance(value, dict):
        return {key: to_comparable(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return type(value), list(map(to_comparable, value))
    content = value.tolist() if hasattr(value, "tolist") else value
    return type(value), getattr(value, "dtype", None), content


def create_slow_function(get_value):
    """Return a function for map() that is slow enough for every worker to receive tasks."""

    def sleep_and_get_value(record):
        time.sleep(0.002)
        return get_value()

    return sleep_and_get_value


def run_script(directory, script, *arguments):
    """Run `script` from a file, so that child processes are able to import it."""
    path = write_file(directory / "train.py", textwrap.dedent(script))
    command = [sys.executable, path, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.fixture
def open_dataset(tmp_path):
    payloads = [serialize_example(i=i, values=list(range(i % 4 + 1))) for i in range(100)]
    path = write_file(tmp_path / "x", encode_frames(payloads))
    return lambda: Dataset(path, {"i": Fixed("int64"), "values": VarLen("int64")})


@pytest.mark.parametrize("name", PIPELINES)
def test_elements_and_checkpoints_match_those_of_threads(open_dataset, name):
    thread_dataset = PIPELINES[name](open_dataset())
    process_dataset = PIPELINES[name](open_dataset()).options(processes=2)
    for _ in range(2):
        assert len(process_dataset) == len(thread_dataset)
        assert list(map(to_comparable, process_dataset)) == list(map(to_comparable, thread_dataset))
    process_iterator, thread_iterator = iter(process_dataset), iter(thread_dataset)
    for _ in range(3):
        next(process_iterator)
        next(thread_iterator)
    assert process_iterator.state_dict() == thread_iterator.state_dict()
    resumed_iterator = iter(process_dataset).load_state_dict(thread_iterator.state_dict())
    assert list(map(to_comparable, resumed_iterator)) == list(map(to_comparable, thread_iterator))


def test_iteration_runs_functions_in_workers_that_are_reused_across_epochs(open_dataset):
    dataset = open_dataset().map(create_slow_function(os.getpid)).options(processes=2)
    pids = {pid for _ in range(3) for pid in dataset}
    assert os.getpid() not in pids
    assert len(pids) <= 2
    assert dataset[0] == os.getpid()
    assert set(dataset.options(processes=0)) == {os.getpid()}


def test_large_arrays_are_returned_unchanged_and_writable(tmp_path):
    payloads = [serialize_example(image=create_image(seed)) for seed in range(6)]
    path = write_file(tmp_path / "x", encode_frames(payloads))
    images = Dataset(path, {"image": Image(1024, crop="random")})
    dataset = images.map(lambda record: record["image"] / 2).batch(3)
    for batch, expected_batch in zip(dataset.options(processes=2), dataset, strict=True):
        assert batch.nbytes > 64 << 20
        assert batch.flags.carray
        assert np.array_equal(batch, expected_batch)


def test_closure_is_serialized_again_for_each_epoch(open_dataset):
    scale = 1
    dataset = open_dataset().map(lambda record: record["i"] * scale).options(processes=2)
    assert sum(dataset) == 4950
    scale = 3
    assert sum(dataset) == 3 * 4950


def test_each_epoch_gets_a_new_copy_of_the_function_and_environment(open_dataset, monkeypatch):
    calls = []

    def count_calls(record):
        calls.append(record)
        return len(calls), os.environ["TEST_SETTING"]

    dataset = open_dataset().take(3).map(count_calls)
    for setting in ("a", "a", "b"):
        monkeypatch.setenv("TEST_SETTING", setting)
        assert sorted(dataset.options(processes=1)) == [(1, setting), (2, setting), (3, setting)]


def test_all_workers_have_the_same_hash_seed(open_dataset):
    dataset = open_dataset().map(create_slow_function(lambda: hash("cat")))
    assert len({*dataset.options(processes=2), *dataset.options(processes=3)}) == 1


@pytest.mark.parametrize(
    "create_generator", [np.random.default_rng, np.random.RandomState, ScriptRandom]
)
def test_captured_generator_draws_different_values_in_each_worker(open_dataset, create_generator):
    generator = create_generator(0)
    draw_value = create_slow_function(lambda: generator.random())
    dataset = open_dataset().map(draw_value).options(processes=2)
    assert len({*dataset, *dataset}) == 200


class UnpicklableError(Exception):
    def __init__(self, prefix, suffix):  # unpickling would pass only one argument
        super().__init__(prefix + suffix)


def test_exception_and_preceding_elements_match_those_of_threads(open_dataset):
    def fail_at_record_61(record):
        if record["i"] == 61:
            raise UnpicklableError("invalid ", "record")
        return record["i"]

    def collect_batches(process_count):
        dataset = open_dataset().map(fail_at_record_61).batch(4).options(processes=process_count)
        return collect_until_error(dataset, UnpicklableError)

    expected_batches, expected_error = collect_batches(0)
    batches, error = collect_batches(2)
    assert len(batches) == 15
    assert np.array_equal(batches, expected_batches)
    assert error.__notes__ == expected_error.__notes__
    assert "record 61" in error.__notes__[0]


def test_skipped_records_are_counted_in_the_parent_process(tmp_path):
    data = encode_frames([serialize_example(i=i) for i in range(20)])
    path = write_file(tmp_path / "x", flip_bit(data, len(data) // 2 + 14))
    dataset = Dataset(path, on_error="skip").map(lambda record: record["i"])
    iterator = iter(dataset.options(processes=2))
    assert list(iterator) == [*range(10), *range(11, 20)]
    assert iterator.skipped == 1


def test_save_runs_functions_in_workers(open_dataset, tmp_path):
    dataset = open_dataset().map(lambda record: record | {"pid": os.getpid()}).options(processes=2)
    saved_records = list(read_examples(dataset.save(tmp_path / "output")["files"]))
    assert [record["i"][0] for record in saved_records] == list(range(100))
    assert saved_records[0]["pid"][0] != os.getpid()


def test_error_names_an_unpicklable_object_in_a_closure(open_dataset):
    lock = threading.Lock()
    with pytest.raises(UsageError, match="function refers to.*lock"):
        list(open_dataset().map(lambda record: lock.locked()).options(processes=2))


def test_error_names_an_unpicklable_result(open_dataset):
    with pytest.raises(Error, match="(?s)works in this process.*lock"):
        list(open_dataset().map(lambda record: threading.Lock()).options(processes=2))


def test_error_includes_an_exception_that_only_workers_raise(open_dataset):
    parent_pid = os.getpid()
    dataset = open_dataset().map(lambda record: 1 / (os.getpid() == parent_pid))
    with pytest.raises(Error, match="(?s)works in this process.*ZeroDivisionError"):
        list(dataset.options(processes=2))


def test_worker_exit_raises_and_the_next_iteration_succeeds(open_dataset):
    parent_pid = os.getpid()

    def exit_worker_at_record_50(record):
        if record["i"] == 50 and os.getpid() != parent_pid:
            os._exit(3)
        return 1

    dataset = open_dataset().map(exit_worker_at_record_50)
    elements, error = collect_until_error(dataset.options(processes=2), Error)
    assert len(elements) <= 50
    assert "died" in str(error)
    assert sum(dataset.take(40).options(processes=2)) == 40


def test_worker_killed_between_epochs_is_replaced(open_dataset):
    dataset = open_dataset().map(lambda record: os.getpid()).options(processes=1)
    (pid,) = set(dataset)
    psutil.Process(pid).kill()
    assert pid not in set(dataset)


def test_script_without_main_guard_can_iterate_after_its_main_thread_exits(tmp_path):
    write_numbered_shards(tmp_path / "data", [30])
    script = """
        import functools, sys, threading, recordio
        get_depth = functools.lru_cache(None)(lambda depth: depth and get_depth(depth - 1) + 1)
        dataset = recordio.Dataset(sys.argv[1]).map(lambda record: get_depth(record["i"]))
        dataset = dataset.options(processes=2)
        print(sum(dataset))
        def iterate_after_main_thread():
            threading.main_thread().join()
            print(sum(dataset))
        threading.Thread(target=iterate_after_main_thread).start()
    """
    result = run_script(tmp_path, script, tmp_path / "data")
    assert result.stderr == ""
    assert result.stdout.split() == ["435", "435"]
    assert result.returncode == 0


@pytest.mark.parametrize(
    "start_method", sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods()))
)
def test_multiprocessing_child_can_use_workers_and_exit(tmp_path, start_method):
    script = """
        import multiprocessing, sys, recordio
        def run_rank():
            print(sum(recordio.Dataset.from_arrays({"i": [1, 2]}).map(len).options(processes=1)))
        if __name__ == "__main__":
            run_rank()
            child = multiprocessing.get_context(sys.argv[1]).Process(target=run_rank)
            sys.stdout.flush()
            child.start()
            child.join()
            run_rank()
            sys.exit(child.exitcode)
    """
    result = run_script(tmp_path, script, start_method)
    assert "Traceback" not in result.stderr
    assert result.stdout.split() == ["2"] * 3
    assert result.returncode == 0


@pytest.mark.parametrize("termination", ["interrupt", "kill"])
def test_terminated_parent_leaks_no_process_or_file(tmp_path, termination):
    write_numbered_shards(tmp_path / "shards", [30])
    script = f"""
        import os, signal, sys, threading, time, recordio
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def interrupt_when_stdin_closes():
            os.read(0, 1)
            {SEND_CTRL_C}
        def block_from_record_8(record):
            time.sleep(0 if record["i"] < 8 else 1000)
        dataset = recordio.Dataset(sys.argv[1]).map(block_from_record_8).options(processes=2)
        for index, _ in enumerate(dataset):
            if index == 0:
                threading.Thread(target=interrupt_when_stdin_closes, daemon=True).start()
                print(flush=True)
    """
    with subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(script), tmp_path / "shards"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        env=os.environ | {"TMPDIR": str(tmp_path)},
    ) as parent:
        parent.stdout.readline()
        time.sleep(1)
        children = psutil.Process(parent.pid).children(recursive=True)
        if termination == "kill":
            parent.kill()
        elif os.name == "posix":
            os.killpg(parent.pid, signal.SIGINT)  # as a terminal does
        else:
            parent.stdin.close()
        parent.wait(60)
        stderr = parent.stderr.read().decode()  # returns once the children have closed it too
    _, remaining_children = psutil.wait_procs(children, 10)
    assert len(children) >= 2
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in remaining_children)
    assert os.listdir(tmp_path) == ["shards"]
    assert glob.glob(f"/dev/shm/*-{parent.pid}-*") == []
    assert stderr.count("Traceback") == (1 if termination == "interrupt" else 0)


def test_loky_is_not_imported_without_processes(tmp_path):
    write_numbered_shards(tmp_path, [3])
    code = """
        import sys, recordio
        list(recordio.Dataset(sys.argv[1]).map(len))
        print("loky" in sys.modules)
    """
    assert run_python(code, tmp_path).stdout.strip() == "False"
