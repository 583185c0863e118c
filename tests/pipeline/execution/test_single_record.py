"""The fast path of `dataset[i]` returns the same records and errors as the general path."""

import gc

import numpy as np
import pytest
from support.files import write_file
from support.frames import encode_frames, flip_bit
from support.images import create_image
from support.protobuf_messages import serialize_example

from recordio import DataError, Dataset, Fixed, Image, Raw, ShardedWriter, VarLen

FEATURE_SETS = {
    "int64": {"i": Fixed("int64")},
    "uint8": {"i": Fixed("uint8")},
    "arrays": {"matrix": Fixed("float32", (3, 4)), "vector": Fixed("float32", 2)},
    "default": {"i": Fixed("int64"), "missing": Fixed("int64", default=7)},
    "raw": {"raw": Raw("uint16", (2, 3)), "i": Fixed("int64")},
    "big-endian": {"raw": Raw(">u2", (2, 3))},
    "bytes": {"text": Fixed("bytes"), "renamed": Fixed("bytes", key="raw")},
    "lists": {"tokens": VarLen("int64"), "matrix": VarLen("float32"), "text": Fixed("bytes")},
    "key read twice": {"i": Fixed("int64"), "renamed": VarLen("int64", key="i")},
    "image": {"image": Image(8), "i": Fixed("int64")},
}


def create_payload(index):
    """Return a serialized Example. Its size varies widely, and every fifth has no "tokens"."""
    values = {
        "i": index,
        "matrix": [index + offset / 2 for offset in range(12)],
        "vector": [1.5, float(index)],
        "raw": bytes(range(index, index + 12)),
        "text": b"x" * (index**3 // 2) + b"%d" % index,
        "image": create_image(index),
    }
    if index % 5:
        values["tokens"] = [1] * (index * 97 % 3000)
    return serialize_example(**values)


@pytest.fixture(scope="module")
def shard_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("single_record")
    with ShardedWriter(directory / "train", max_records=17) as writer:
        for index in range(60):
            writer.write(create_payload(index))
    return directory


def describe_record(record):
    """Return the key, type, shape, dtype and contents of each value, for comparison with ==."""
    return [
        (key, type(value), np.shape(value), np.asarray(value).dtype, np.asarray(value).tolist())
        for key, value in record.items()
    ]


@pytest.mark.parametrize("split", [None, "train[10:50]"])
@pytest.mark.parametrize("feature_set", FEATURE_SETS)
def test_indexed_records_equal_iterated_records_after_later_reads(
    shard_directory, feature_set, split
):
    dataset = Dataset(shard_directory, FEATURE_SETS[feature_set], split=split)
    expected = [describe_record(record) for record in dataset]
    indices = np.random.default_rng(0).permutation(len(dataset)).tolist() * 3
    records = []
    for index in indices:
        records.append(dataset[index])
        gc.collect(0)
    # The comparison comes after all reads, to detect a record that aliases a reused buffer.
    assert list(map(describe_record, records)) == [expected[index] for index in indices]
    assert any(dataset._random_access.try_fast_read(index) for index in indices)
    assert describe_record(dataset[-1]) == expected[-1]
    with pytest.raises(IndexError):
        dataset[len(dataset)]


def test_fast_path_raises_for_missing_key_and_corrupt_record(tmp_path):
    payloads = [serialize_example(j=i) if i == 8 else serialize_example(i=i) for i in range(10)]
    frames = encode_frames(payloads)
    path = write_file(tmp_path / "x", frames)
    dataset = Dataset(path, {"i": Fixed("int64")})
    assert len(dataset) == 10
    assert [dataset[index]["i"] for index in range(7)] == list(range(7))
    assert dataset._random_access.try_fast_read(7)
    with pytest.raises(DataError, match="record 8.*'i'"):
        dataset[8]
    with open(path, "r+b") as file:
        file.write(flip_bit(frames, 20))
    with pytest.raises(DataError):
        dataset[0]


def test_each_read_yields_new_random_crop(shard_directory):
    dataset = Dataset(shard_directory, {"image": Image(8, crop="random")})
    assert len(dataset) == 60
    assert len({dataset[0]["image"].tobytes() for _ in range(20)}) > 15
