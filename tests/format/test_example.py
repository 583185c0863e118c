"""Encoding and decoding Examples, against protobuf and known bytes."""

import os
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.datasets import collect_until_error
from support.files import write_file
from support.frames import encode_frames
from support.processes import run_python
from support.protobuf_messages import (
    PACKED,
    WIRE_LAYOUTS,
    encode_field,
    encode_int64_list,
    serialize_example,
)

import recordio
from recordio import DataError, Dataset, UsageError, VarLen, decode_example, encode_example, proto

FEATURE_VALUES = st.one_of(
    st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1),
    st.lists(st.floats(width=32, allow_nan=False), min_size=1),
    st.lists(st.binary(max_size=200), min_size=1),
)


@pytest.mark.parametrize("layout_name", WIRE_LAYOUTS)
def test_valid_wire_layout_is_decoded_alone_and_in_a_batch(tmp_path, layout_name):
    payload, expected = WIRE_LAYOUTS[layout_name]
    values = decode_example(payload)["a"]
    assert (None if values is None else values.tolist()) == expected
    payloads = [serialize_example(a=5), payload, serialize_example(a=[6, 7])]
    path = write_file(tmp_path / "x", encode_frames(payloads))
    assert Dataset(path, {"a": VarLen("int64")})[:]["a"].tolist() == [[5], expected or [], [6, 7]]


def test_map_entry_without_key_field_has_the_empty_key():
    entry = encode_field(1, encode_field(2, encode_int64_list(PACKED)))
    assert decode_example(encode_field(1, entry))[""].tolist() == [1, 2]


def test_example_is_encoded_to_known_bytes():
    assert encode_example({"a": [1]}).hex() == "0a0c0a0a0a016112051a030a0101"


@given(st.dictionaries(st.text(max_size=12), FEATURE_VALUES, min_size=1, max_size=5))
def test_encoding_and_decoding_agree_with_protobuf(values_by_key):
    message = proto.Example.FromString(encode_example(values_by_key))
    parsed_by_protobuf = {
        key: list(getattr(feature, feature.WhichOneof("kind")).value)
        for key, feature in message.features.feature.items()
    }
    assert parsed_by_protobuf == values_by_key
    decoded = decode_example(message.SerializeToString())
    assert {key: list(values) for key, values in decoded.items()} == values_by_key


def test_proto_message_can_be_pickled():
    message = proto.Example.FromString(serialize_example(a=1))
    assert pickle.loads(pickle.dumps(message)) == message


@pytest.fixture
def empty_values_path(tmp_path):
    """A file in which "k" is absent, None, an empty list, empty bytes, and null-terminated bytes."""
    records = [{"z": 0}, {"k": None}, {"k": []}, {"k": b""}, {"k": b"ends\0"}]
    with recordio.Writer(tmp_path / "x") as writer:
        for record in records:
            writer.write(record)
    return tmp_path / "x"


def test_read_examples_distinguishes_empty_values(empty_values_path):
    values = [record.get("k", "absent") for record in recordio.read_examples(empty_values_path)]
    assert values == ["absent", None, [], [b""], [b"ends\0"]]


def test_empty_values_are_encoded_to_their_original_bytes(empty_values_path):
    payloads = [encode_example(record) for record in recordio.read_examples(empty_values_path)]
    assert payloads == list(recordio.read_records(empty_values_path))


def test_column_distinguishes_absent_from_empty(empty_values_path):
    column = Dataset(empty_values_path)[:]["k"]
    assert column.tolist() == [[], [], [], [b""], [b"ends\0"]]
    assert column.present.tolist() == [False, False, True, True, True]


@pytest.mark.parametrize(
    "payload",
    [
        b"\x09" + bytes(8) + encode_field(3, b"brain.Event:2"),
        b"plain text",
        encode_field(1, b"name"),
    ],
)
def test_other_message_type_is_not_read_as_an_empty_example(tmp_path, payload):
    path = write_file(tmp_path / "x", encode_frames([payload]))
    assert list(recordio.read_records(path)) == [payload]
    readers = [recordio.read_examples(path), Dataset(path), Dataset(path, {"a": VarLen("int64")})]
    for reader in readers:
        _, error = collect_until_error(reader, DataError)
        assert error.kind == "not_example"
        assert error.record == 0


def test_other_message_type_is_detected_with_pure_python_protobuf():
    code = r"""
        import recordio
        try:
            recordio.decode_example(b"\x28\x07")
        except recordio.DataError as error:
            print(error.kind)
    """
    environment = os.environ | {"PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION": "python"}
    assert run_python(code, env=environment).stdout.strip() == "not_example"


@pytest.mark.parametrize(
    "value",
    [
        2**63,
        [1, 2**63],
        [-1, 2**63],
        np.uint64(2**63),
        1e40,
        [0.5, 1e40],
        {"x": 1},
        [1, "a"],
        [[1], [1, 2]],
        [[-1], [2**63]],
    ],
    ids=repr,
)
def test_error_for_unsupported_value_names_the_key(tmp_path, value):
    with pytest.raises(UsageError, match=r"^encode_example\(\): .*'big'"):
        encode_example({"big": value})
    with pytest.raises(UsageError, match="'big'"), recordio.Writer(tmp_path / "x") as writer:
        writer.write_batch({"big": [value]})
