"""Pipelines over the `Payload` spec, whose records need not be Examples."""

from google.protobuf.timestamp_pb2 import Timestamp
from support.datasets import collect_until_error
from support.files import write_file
from support.frames import encode_frames
from support.protobuf_messages import serialize_example

from recordio import DataError, Dataset, Fixed, Payload, read_records


def write_payloads(directory, payloads):
    return write_file(directory / "x", encode_frames(payloads))


def test_transformations_preserve_raw_payloads(tmp_path):
    payloads = [b"\xff" * length for length in range(9)]
    dataset = Dataset(write_payloads(tmp_path, payloads), {"data": Payload()})
    assert sorted(dataset.cache().shuffle().distribute(0, 1).batch(9)[0]["data"]) == payloads

    filtered = dataset.filter(lambda record: len(record["data"]) % 2)
    filtered.map(lambda record: {"data": record["data"] + b"!"}).save(tmp_path / "output/x")
    assert list(read_records(tmp_path / "output")) == [data + b"!" for data in payloads[1::2]]


def test_payloads_are_parsed_as_the_message_type(tmp_path):
    payloads = [Timestamp(seconds=seconds).SerializeToString() for seconds in range(4)]
    dataset = Dataset(write_payloads(tmp_path, [*payloads, b"\xff"]), {"time": Payload(Timestamp)})
    batch = dataset.take(4).cache().map(dict).batch(4)[0]
    assert [message.seconds for message in batch["time"]] == [0, 1, 2, 3]
    _, error = collect_until_error(dataset.batch(5), DataError)
    assert error.record == 4


def test_payload_can_be_read_together_with_features(tmp_path):
    payload = serialize_example(i=3)
    dataset = Dataset(write_payloads(tmp_path, [payload]), {"data": Payload(), "i": Fixed("int64")})
    assert dataset[0] == {"data": payload, "i": 3}
