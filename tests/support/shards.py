"""Writes small shards, and reads them back."""

import gzip

import numpy as np

import recordio
from recordio import Writer, read_examples, read_records
from support.files import write_file
from support.frames import encode_frames
from support.protobuf_messages import serialize_example


def write_numbered_shards(directory, record_counts, compressed=False, **extra_values):
    """Write a shard for each of `record_counts`, with no manifest, and return `directory`.

    The records have consecutive ids in "i", and each also has `extra_values`.
    """
    first_id = 0
    for shard_index, record_count in enumerate(record_counts):
        ids = range(first_id, first_id + record_count)
        data = encode_frames(serialize_example(i=i, **extra_values) for i in ids)
        path = directory / f"data-{shard_index:05}-of-{len(record_counts):05}"
        write_file(path, gzip.compress(data) if compressed else data)
        first_id += record_count
    return directory


def read_by_filename(source, split=None, key="filename"):
    """Return the examples of `source`, keyed by the file name that each has in `key`."""
    return {example[key][0].decode(): example for example in read_examples(source, split=split)}


def write_named_shards(directory, *names):
    """Write a shard for each of `names`, whose only record has its index as "i"."""
    for index, name in enumerate(names):
        write_file(directory / name, encode_frames([serialize_example(i=index)]))
    return directory


def repair_and_read(directory, data):
    """Repair a file that contains `data`. Return its records and the skipped byte ranges.

    It also asserts that reading with on_error="skip" yields the same records.
    """
    input_path = write_file(directory / "in", data)
    output_path = directory / "out"
    report = recordio.repair(input_path, output_path, overwrite=True)
    records = list(read_records(output_path))
    assert list(read_records(input_path, on_error="skip")) == records
    return records, [(skipped["offset"], skipped["end"]) for skipped in report["lost"]]


def write_records(path, records, **options):
    with Writer(path, **options) as writer:
        for record in records:
            writer.write(record)
    return path


def write_set_with_manifest(directory, record_count=6000):
    """Write the set "x", with a third of the records in each shard, and return `directory`."""
    with recordio.ShardedWriter(directory / "x", max_records=record_count // 3) as writer:
        writer.write_batch({"i": np.arange(record_count)})
    return directory


def write_numbers(path, record_count, shard_count, **options):
    """Write records with consecutive ids in "i" through ShardedWriter. Return the shard paths."""
    with recordio.ShardedWriter(path, shard_count, **options) as writer:
        writer.write_batch({"i": np.arange(record_count)})
    return writer.paths
