"""Runs readers and writers concurrently: no spurious error, and no lost or duplicate record.

python tests/stress/races.py [--runs 2000] [--seed 0] [--only SCENARIO]

The seed determines each run's data and tasks. The operating system determines the timing, and the
interpreter switches threads as often as it can. The last line of the output is a JSON object that
counts the runs of each scenario.
"""

import argparse
import contextlib
import gzip
import itertools
import json
import logging
import os
import pickle
import random
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import recordio
from recordio import DataError, Dataset, Fixed, ShardedWriter, UsageError, Writer
from recordio.kernels.records.framing import encode_frame_footer, encode_frame_header

FEATURES = {"i": Fixed("int64")}
PROCESS_TIMEOUT_SECONDS = 120
RECORDS_PER_VERSION = 60
# Transformations that read records in different orders.
READ_ORDERS = (
    lambda dataset: dataset,
    lambda dataset: dataset.shuffle(),
    lambda dataset: dataset.shuffle_shards().shuffle(40),
    lambda dataset: dataset.interleave(2),
)


def run_on_threads(tasks):
    """Call each task on a separate thread, and return the results."""
    with ThreadPoolExecutor(len(tasks)) as pool:
        futures = [pool.submit(task) for task in tasks]
        return [future.result() for future in futures]


def run_in_processes(tasks):
    """Call each task in a separate forked process, and return the results."""
    # The children block on this pipe until the parent closes it, so that they start together.
    read_descriptor, write_descriptor = os.pipe()
    with contextlib.ExitStack() as stack:
        result_files = [stack.enter_context(tempfile.TemporaryFile()) for _ in tasks]
        pids = []
        for task, result_file in zip(tasks, result_files, strict=True):
            pid = os.fork()
            if pid == 0:
                try:
                    signal.alarm(PROCESS_TIMEOUT_SECONDS)
                    os.close(write_descriptor)
                    os.read(read_descriptor, 1)
                    pickle.dump(task(), result_file)
                    result_file.flush()
                    os._exit(0)
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(1)
            pids.append(pid)
        os.close(write_descriptor)
        os.close(read_descriptor)
        wait_statuses = [os.waitpid(pid, 0)[1] for pid in pids]
        assert not any(wait_statuses), f"a process failed; wait statuses: {wait_statuses}"
        for result_file in result_files:
            result_file.seek(0)
        return [pickle.load(result_file) for result_file in result_files]


def run_concurrently(rng, tasks):
    return rng.choice((run_on_threads, run_in_processes))(tasks)


def read_ids(source):
    return [int(record["i"][0]) for record in recordio.read_examples(source)]


def write_unindexed_shards(rng, directory):
    """Write shards without a manifest or index, as TensorFlow does. Return the record count."""
    record_counts = [rng.choice((0, 3, 150, 400)) for _ in range(rng.randint(0, 2))]
    record_counts.append(rng.randint(90, 500))
    record_ids = itertools.count()
    padding = rng.randbytes(3000)
    is_compressed = rng.random() < 0.5
    for shard_index, record_count in enumerate(record_counts):
        frames = []
        for record_id in itertools.islice(record_ids, record_count):
            payload = recordio.encode_example({"i": record_id, "pad": padding})
            frames += [encode_frame_header(len(payload)), payload, encode_frame_footer(payload)]
        data = b"".join(frames)
        if is_compressed:
            # At level 0, the file remains large enough for its index to be cached.
            data = gzip.compress(data, rng.choice((0, 1)))
        (directory / f"data-{shard_index:05}-of-{len(record_counts):05}").write_bytes(data)
    return sum(record_counts)


def check_cold_cache(rng, directory):
    """Ranks read unindexed shards while other commands count, validate and index them."""
    record_count = write_unindexed_shards(rng, directory)
    world_size = rng.randint(1, 3)
    apply_order = rng.choice(READ_ORDERS)
    on_error = rng.choice(("raise", "skip"))
    ranks_share_dataset = rng.random() < 0.5
    if rng.random() < 0.2:  # too small for all the decompressed copies
        os.environ["RECORDIO_CACHE_SIZE"] = "1.6M"
    open_dataset = partial(Dataset, directory, FEATURES, on_error=on_error)
    shared_dataset = open_dataset()

    def read_rank(rank, step_delay, length_check_step):
        dataset = shared_dataset if ranks_share_dataset else open_dataset()
        batches = apply_order(dataset).distribute(rank, world_size).batch(16)
        iterator = iter(batches.options(prefetch=2))
        ids = []
        for step, batch in enumerate(iterator):
            ids += batch["i"][batch["_valid"]].tolist()
            time.sleep(step_delay)
            if step == length_check_step:
                assert len(dataset) == record_count
        assert not iterator.skipped
        return ids

    def check_record_count(count_records, delay):
        time.sleep(delay)
        assert count_records() == record_count
        return []

    # Each function returns the record count if it succeeds.
    count_functions = (
        lambda: recordio.count(directory),
        lambda: recordio.validate(directory)["ok"] and record_count,
        lambda: recordio.index(directory)["records"],
        lambda: len(shared_dataset),
        lambda: int(shared_dataset[record_count - 1]["i"]) + 1,
        lambda: len(read_ids(directory)),
    )
    tasks = [
        partial(read_rank, rank, rng.choice((0, 0.001)), rng.randint(0, 9))
        for rank in range(world_size)
    ]
    for count_records in rng.sample(count_functions, 2):
        tasks.append(partial(check_record_count, count_records, rng.uniform(0, 0.01)))
    ids = itertools.chain.from_iterable(run_concurrently(rng, tasks))
    assert sorted(ids) == list(range(record_count))


def check_shared_writer(rng, directory):
    """Threads write records and batches to one writer, which another thread may close."""
    shard_options = rng.choice(({"shards": 1}, {"shards": 3}, {"max_records": 70}))
    writer = ShardedWriter(directory / "x", compression=rng.choice((None, "gzip")), **shard_options)
    padding = bytes(rng.choice((0, 5000, 40_000)))
    close_started = threading.Event()

    def write_records(first_id, batch_size):
        """Return the IDs of the records that the writer accepted. "e" is usually an empty list."""
        accepted_ids = []
        for start_id in range(first_id, first_id + 60, batch_size):
            ids = list(range(start_id, start_id + batch_size))
            try:
                if batch_size > 1:
                    batch = {"i": ids, "pad": [padding] * batch_size, "e": [[]] * batch_size}
                    writer.write_batch(batch)
                else:
                    values = [0.5] if start_id % 7 == 6 else []
                    writer.write({"i": start_id, "pad": padding, "e": values})
            except UsageError as error:
                assert close_started.is_set(), error
                assert "closed" in str(error), error
                break
            accepted_ids += ids
        return accepted_ids

    def close_writer(delay):
        time.sleep(delay)
        close_started.set()
        writer.close()
        return []

    tasks = [
        partial(write_records, 1000 * thread_index, rng.choice((1, 1, 10)))
        for thread_index in range(rng.randint(2, 8))
    ]
    close_delay = rng.uniform(0, 0.02)
    if rng.random() < 0.3:
        tasks.append(partial(close_writer, close_delay))
    accepted_ids = itertools.chain.from_iterable(run_on_threads(tasks))
    writer.close()
    assert sorted(read_ids(directory)) == sorted(accepted_ids)


def try_write(write):
    """Call `write`. Return False if another writer is active or has already created the output."""
    try:
        write()
    except UsageError as error:
        # These errors have no exception type of their own.
        assert "another writer" in str(error).lower() or "overwrite=True" in str(error), error
        return False
    return True


def check_appends(rng, directory):
    """Several writers append to one file, and retry after a conflict."""
    path = directory / "log"
    compression = rng.choice((None, "gzip"))

    def append_record(record_id):
        with Writer(path, append=True, compression=compression) as writer:
            writer.write({"i": record_id})

    def append_with_retries(first_id):
        for record_id in range(first_id, first_id + 3):
            while not try_write(partial(append_record, record_id)):
                time.sleep(0)

    writer_count = rng.randint(2, 4)
    tasks = [partial(append_with_retries, 3 * index) for index in range(writer_count)]
    run_concurrently(rng, tasks)
    assert sorted(read_ids(path)) == list(range(3 * writer_count))
    assert recordio.validate(path)["ok"]


def get_version_ids(version):
    return range(1000 * version, 1000 * version + RECORDS_PER_VERSION)


def write_version(path, version, shard_count, overwrite=True, compression=None):
    with ShardedWriter(path, shard_count, overwrite=overwrite, compression=compression) as writer:
        writer.write_batch({"i": get_version_ids(version)})


def check_single_version(ids):
    """Assert that `ids` are exactly the records of one version, and return that version."""
    version = min(ids) // 1000
    assert sorted(ids) == list(get_version_ids(version)), "versions are mixed or incomplete"
    return version


def check_same_output(rng, directory):
    """Several writers create the same shard set. Without `overwrite`, exactly one succeeds."""
    overwrite = rng.random() < 0.5
    writes = [
        partial(write_version, directory / "x", version, rng.randint(1, 3), overwrite)
        for version in range(4)
    ]
    succeeded = run_concurrently(rng, [partial(try_write, write) for write in writes])
    assert succeeded[check_single_version(read_ids(directory))]
    if not overwrite:
        assert sum(succeeded) == 1
    assert recordio.validate(directory)["ok"]


def check_writer_per_shard(rng, directory):
    """Each writer writes one shard of the same set."""
    shard_count = rng.randint(2, 4)

    def write_shard(shard_index):
        path = directory / f"x-{shard_index:05}-of-{shard_count:05}"
        with Writer(path, class_names=["a"]) as writer:
            writer.write({"i": shard_index})

    run_concurrently(rng, [partial(write_shard, index) for index in range(shard_count)])
    assert read_ids(directory) == list(range(shard_count))
    assert Dataset(directory).class_names == ["a"]


def check_reads_during_overwrite(rng, directory):
    """A reader gets one complete version, or a DataError that says that the files have changed."""
    compression = rng.choice((None, "gzip"))
    shard_counts = rng.choice(((3, 3), (1, 1), (2, 4)))  # successive versions alternate
    source = rng.choice((directory, directory / "x", directory / "x-*"))
    write_version(directory / "x", 0, shard_counts[0], compression=compression)

    def write_versions():
        for version in range(1, 7):
            shard_count = shard_counts[version % 2]
            write_version(directory / "x", version, shard_count, compression=compression)

    def check_validate():
        assert recordio.validate(source)["problem_counts"].keys() <= {"changed"}

    def check_count():
        assert recordio.count(source) == RECORDS_PER_VERSION

    def check_read_examples():
        check_single_version(read_ids(source))

    def check_batches(apply_order):
        batches = apply_order(Dataset(source, FEATURES)).batch(7)
        check_single_version([record_id for batch in batches for record_id in batch["i"].tolist()])

    def run_repeatedly(check):
        for _ in range(8):
            try:
                check()
            except DataError as error:
                assert error.kind == "changed", error

    checks = [check_validate, check_count, check_read_examples]
    checks += [partial(check_batches, apply_order) for apply_order in READ_ORDERS]
    read_tasks = [partial(run_repeatedly, check) for check in rng.sample(checks, 2)]
    run_concurrently(rng, [write_versions, *read_tasks])
    assert check_single_version(read_ids(source)) == 6


# Runs cycle through these scenarios. The first is listed twice, so that it runs twice as often.
SCENARIOS = (
    check_cold_cache,
    check_shared_writer,
    check_appends,
    check_cold_cache,
    check_same_output,
    check_reads_during_overwrite,
    check_writer_per_shard,
)


def get_scenario_name(scenario):
    return scenario.__name__.removeprefix("check_")


def run_campaign(scenarios, run_count, seed):
    """Return the number of runs of each scenario. The first failure raises."""
    run_counts = Counter()
    for run_index in range(run_count):
        scenario = scenarios[run_index % len(scenarios)]
        scenario_name = get_scenario_name(scenario)
        with (
            tempfile.TemporaryDirectory() as data_directory,
            tempfile.TemporaryDirectory() as cache_directory,
        ):
            os.environ.update(RECORDIO_CACHE=cache_directory, RECORDIO_CACHE_SIZE="20G")
            try:
                scenario(random.Random(f"{seed} {run_index}"), Path(data_directory))
            except BaseException as error:
                error.add_note(f"Scenario {scenario_name}, run {run_index}, seed {seed}.")
                raise
        run_counts[scenario_name] += 1
    return run_counts


def load_kernels():
    """Load the kernels in the parent, so that each forked process doesn't load them again."""
    with tempfile.TemporaryDirectory() as directory:
        write_version(Path(directory, "x"), version=0, shard_count=2)
        for apply_order in READ_ORDERS:
            list(apply_order(Dataset(directory)).batch(7))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=sorted(set(map(get_scenario_name, SCENARIOS))))
    options = parser.parse_args()
    scenarios = [
        scenario for scenario in SCENARIOS if options.only in (None, get_scenario_name(scenario))
    ]
    logging.getLogger("recordio").setLevel(logging.ERROR)
    load_kernels()
    sys.setswitchinterval(1e-6)
    run_counts = run_campaign(scenarios, options.runs, options.seed)
    print("No spurious errors, and no lost or duplicate records. Runs:")
    print(json.dumps(run_counts, sort_keys=True))


if __name__ == "__main__":
    main()
