"""Corrupts shards and kills writers at random, and checks what readers get afterward.

python tests/stress/inject_corruption.py [--corruptions 10000] [--kills 40] [--seed 0]

The last line of the output is a JSON object that counts the corruptions and kills of each kind.
"""

import argparse
import functools
import io
import itertools
import json
import logging
import os
import random
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import PIL.Image

import recordio
from recordio.format.scanner import FrameBlock, scan_frames

CORRUPTION_KINDS = ("bit flip", "truncation", "zero fill", "deletion", "insertion")
MAX_CORRUPTIONS_PER_SHARD = 25
FRAME_OVERHEAD = 16  # a record's length and its two CRCs


def corrupt_bytes(rng, data, kind):
    """Return the corrupt data, and the start and stop offsets of the affected part of `data`."""
    start = rng.randrange(len(data))
    size = rng.choice((1, 4, 26, 300, 4096))
    if kind == "bit flip":
        flipped_byte = bytes([data[start] ^ (1 << rng.randrange(8))])
        return data[:start] + flipped_byte + data[start + 1 :], start, start + 1
    if kind == "truncation":
        return data[:start], start, len(data)
    if kind == "insertion":
        return data[:start] + rng.randbytes(size) + data[start:], start, start
    stop = min(start + size, len(data))
    if kind == "zero fill":
        return data[:start] + bytes(stop - start) + data[stop:], start, stop
    # If the bytes after a deletion equal the deleted ones, it is ambiguous which were deleted.
    ambiguous_size = len(os.path.commonprefix([data[start:stop], data[stop:]]))
    return data[:start] + data[stop:], start, stop + ambiguous_size


def is_subsequence(records, payloads):
    remaining_payloads = iter(payloads)
    return all(record in remaining_payloads for record in records)


def find_intact_payloads(payloads, start, stop):
    """Return the payloads whose frames don't overlap the bytes from `start` to `stop`."""
    intact_payloads = set()
    frame_start = 0
    for payload in payloads:
        frame_stop = frame_start + len(payload) + FRAME_OVERHEAD
        if frame_stop <= start or frame_start >= stop:
            intact_payloads.add(payload)
        frame_start = frame_stop
    return intact_payloads


def check_corruption(rng, path, payloads, valid_data, is_compressed):
    """Write a corrupt copy of `valid_data` to `path`, and check reading, `repair` and `validate`.

    Return the kind of corruption.
    """
    kind = rng.choice(CORRUPTION_KINDS)
    corrupt_data, start, stop = corrupt_bytes(rng, valid_data, kind)
    if corrupt_data == valid_data:
        return "no change"
    path.write_bytes(corrupt_data)

    records = []
    try:
        records.extend(recordio.read_records(path))
    except recordio.DataError:
        assert is_subsequence(records, payloads), "the reader yielded an incorrect record"
    else:
        assert records == payloads, "the reader lost records without an error"

    repaired_path = path.with_name("repaired")
    recordio.repair(path, repaired_path, overwrite=True)
    recovered_records = list(recordio.read_records(repaired_path))
    assert is_subsequence(recovered_records, payloads), "repair added or reordered a record"
    assert recovered_records == list(recordio.read_records(path, on_error="skip"))

    # Some bytes of a gzip file, such as its timestamp, don't affect its content.
    is_harmless = is_compressed and recovered_records == payloads
    assert not recordio.validate(path)["ok"] or is_harmless, "validate missed the corruption"
    if is_compressed:
        return f"gzip {kind}"
    lost_payloads = find_intact_payloads(payloads, start, stop) - set(recovered_records)
    assert not lost_payloads, f"repair lost an intact record after {kind} at {start}-{stop}"
    return kind


def run_corruption_campaign(directory, corruption_count, seed):
    """Return the number of corruptions of each kind that were checked."""
    rng = random.Random(seed)
    kind_counts = Counter()
    shard_path = directory / "x.tfrecord-00000-of-00001"
    while kind_counts.total() < corruption_count:
        payload_sizes = rng.choice(((10,), (8, 40, 200), (8, 3000, 9000)))
        payloads = [rng.randbytes(rng.choice(payload_sizes)) for _ in range(rng.randint(2, 40))]
        compression = rng.choice((None, None, None, "gzip"))
        with recordio.ShardedWriter(
            directory / "x.tfrecord", 1, compression=compression, overwrite=True
        ) as writer:
            for payload in payloads:
                writer.write(payload)
        valid_data = shard_path.read_bytes()
        for _ in range(min(MAX_CORRUPTIONS_PER_SHARD, corruption_count - kind_counts.total())):
            kind = check_corruption(rng, shard_path, payloads, valid_data, compression is not None)
            kind_counts[kind] += 1
    return kind_counts


def kill_writer(write_version, delay):
    """Call `write_version` with 1, 2, ... in a child process, and kill it after `delay` seconds.

    Return whether the child was still running then, as it is unless `write_version` has raised.
    """
    pid = os.fork()
    if pid == 0:
        try:
            for version in itertools.count(1):
                write_version(version)
        finally:
            os._exit(1)
    time.sleep(delay)
    os.kill(pid, signal.SIGKILL)
    _, wait_status = os.waitpid(pid, 0)
    return os.WIFSIGNALED(wait_status)


def write_shard_set(directory, version):
    with recordio.ShardedWriter(directory / "set", 3 + version % 2, overwrite=True) as writer:
        for index in range(60):
            writer.write(b"%d %d " % (version, index) * 300)


def check_killed_overwrites(directory, attempt_count, rng):
    """Check that one complete version of a shard set survives. Return the number of kills."""
    write_version = functools.partial(write_shard_set, directory)
    write_version(0)
    kill_count = 0
    for _ in range(attempt_count):
        kill_count += kill_writer(write_version, rng.uniform(0, 0.05))
        for path in directory.glob("set-*"):  # the files that another tool would read
            events = list(scan_frames(io.BytesIO(path.read_bytes())))
            assert all(isinstance(event, FrameBlock) for event in events), f"{path} is corrupt"
            assert sum(map(len, events)) in (15, 20), f"{path} is incomplete"
        records = list(recordio.read_records(directory / "set"))
        assert len(records) == 60
        assert len({record.split()[0] for record in records}) == 1, "versions are mixed"
    return kill_count


def check_killed_saves(directory, attempt_count, rng):
    """Check that one complete output of `Dataset.save` survives. Return the number of kills."""
    recordio.Dataset.from_arrays({"i": np.arange(60)}).save(directory / "source/x")

    def save_version(version):
        dataset = recordio.Dataset(directory / "source")
        dataset = dataset.map(lambda record: {**record, "version": version})
        dataset.save(directory / "output/x", 3 + version % 2, overwrite=True)

    save_version(0)
    kill_count = 0
    for _ in range(attempt_count):
        kill_count += kill_writer(save_version, rng.uniform(0, 0.08))
        columns = recordio.Dataset(directory / "output")[:]
        assert columns["i"].tolist() == list(range(60))
        assert len(set(columns["version"])) == 1, "versions are mixed"
    return kill_count


def check_killed_appends(directory, attempt_count, rng):
    """Check that an append changes both splits or neither. Return the number of kills."""
    output_directory = directory / "output"

    def count_classes(split):
        return len(recordio.Dataset(output_directory, split=split).class_names)

    def append_class(version):
        """Append one class, with two images in each split. Version 0 creates the dataset."""
        label = count_classes("val") if version else 0
        source_directory = directory / f"source{label}"
        for index, split in enumerate(["train", "train", "val", "val"]):
            path = source_directory / split / f"c{label}" / f"{index}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            PIL.Image.new("RGB", (4, 4), (label % 256, label // 256, index)).save(path)
        recordio.convert_images(source_directory, output_directory, append=True)

    append_class(0)
    kill_count = 0
    for _ in range(attempt_count):
        kill_count += kill_writer(append_class, rng.uniform(0, 0.1))
        expected_labels = sorted(list(range(count_classes("train"))) * 2)
        for split in ("train", "val"):
            labels = recordio.Dataset(output_directory, split=split)[:]["label"]
            assert labels.tolist() == expected_labels
    append_class(1)
    assert recordio.validate(output_directory, deep=True)["ok"]
    return kill_count


KILL_CHECKS = {
    "overwrite": check_killed_overwrites,
    "save": check_killed_saves,
    "append": check_killed_appends,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corruptions", type=int, default=10_000)
    parser.add_argument("--kills", type=int, default=40, help="kills for each kind of writer")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.getLogger("recordio").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as directory:
        kill_counts = {
            name: check_kills(Path(directory, name), options.kills, random.Random(options.seed))
            for name, check_kills in KILL_CHECKS.items()
        }
    with tempfile.TemporaryDirectory() as directory:
        kind_counts = run_corruption_campaign(Path(directory), options.corruptions, options.seed)
    print("All checks passed. Injected failures:")
    print(json.dumps({"corruptions": kind_counts, "kills": kill_counts}, sort_keys=True))


if __name__ == "__main__":
    main()
