"""Encoding and decoding serialized tensors, and the limits on their size."""

import struct

import numpy as np
import pytest
from support.files import write_file
from support.frames import encode_frames
from support.processes import run_python
from support.protobuf_messages import encode_field, serialize_example

from recordio import DataError, Dataset, Tensor, decode_tensor, encode_tensor
from recordio.format.messages import TensorProto

# Serialized fields of TensorProto.
FLOAT32, INT32, STRING, BFLOAT16 = b"\x08\x01", b"\x08\x03", b"\x08\x07", b"\x08\x0e"
SCALAR_SHAPE = encode_field(2, b"")
SHAPE_OF_THREE = encode_field(2, encode_field(2, b"\x08\x03"))
# Field numbers of TensorProto.
TENSOR_CONTENT, INT_VAL, STRING_VAL = 4, 7, 8


def write_tensors(path, tensors):
    """Write one record for each of `tensors`, under the key "t"."""
    return write_file(path, encode_frames([serialize_example(t=tensor) for tensor in tensors]))


def serialize_implicit_zeros(count):
    """Return a float32 tensor of `count` values that stores none of them."""
    return TensorProto(dtype=1, tensor_shape={"dim": [{"size": count}]}).SerializeToString()


def test_tensor_is_encoded_to_known_bytes():
    assert encode_tensor(np.float32(1.5)).hex() == "0801120022040000c03f"


def test_last_value_is_repeated_to_fill_the_shape():
    tensor = INT32 + SHAPE_OF_THREE + encode_field(INT_VAL, b"\x01\x02")
    assert decode_tensor(tensor).tolist() == [1, 2, 2]


def test_tensor_without_values_is_zeros():
    assert decode_tensor(FLOAT32 + SHAPE_OF_THREE).tolist() == [0, 0, 0]


def test_bfloat16_is_decoded():
    tensor = BFLOAT16 + SCALAR_SHAPE + encode_field(TENSOR_CONTENT, struct.pack("<H", 0x3FC0))
    assert decode_tensor(tensor) == 1.5


def test_shape_over_the_size_limit_is_rejected():
    with pytest.raises(DataError, match="2 GiB"):
        decode_tensor(serialize_implicit_zeros(2**43 - 1))


def test_error_for_spec_mismatch_names_the_stored_dtype_and_shape(tmp_path):
    path = write_tensors(tmp_path / "x", [encode_tensor(np.zeros((2, 3)))])
    with pytest.raises(DataError, match=r"float64.*\(2, 3\)"):
        Dataset(path, {"t": Tensor("float64", (3, 2))})[0]


@pytest.mark.parametrize(("value_count", "limit"), [(10**8, "64 MiB"), (16 * 10**6, "1 GiB")])
def test_implicit_values_are_limited_per_tensor_and_per_batch(tmp_path, value_count, limit):
    code = """
        import os, sys, recordio
        dataset = recordio.Dataset(sys.argv[1], {"t": recordio.Tensor("float32")}).options(threads=1)
        if os.name == "posix":
            import resource
            resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
        try:
            list(dataset.batch(64))
        except recordio.DataError as error:
            print(error)
        recordio.inspect(sys.argv[1])
    """
    path = write_tensors(tmp_path / "x", [serialize_implicit_zeros(value_count)] * 64)
    assert limit in run_python(code, path).stdout


def test_small_tensor_of_implicit_values_is_read(tmp_path):
    path = write_tensors(tmp_path / "x", [serialize_implicit_zeros(1000)])
    assert Dataset(path, {"t": Tensor()})[0]["t"].tolist() == [0] * 1000


def test_scalar_string_tensors_are_batched_as_bytes_objects(tmp_path):
    tensors = [STRING + SCALAR_SHAPE + encode_field(STRING_VAL, value) for value in (b"a", b"bc")]
    path = write_tensors(tmp_path / "x", tensors)
    [batch] = Dataset(path, {"t": Tensor("bytes")}).batch(2)
    assert [(type(item), item) for item in batch["t"]] == [(bytes, b"a"), (bytes, b"bc")]
