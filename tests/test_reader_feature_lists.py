"""read_examples() and decode_example() of SequenceExamples."""

import pytest
from support.datasets import collect_until_error
from support.files import write_file
from support.frames import encode_frames
from support.protobuf_messages import serialize_example

from recordio import DataError, decode_example, proto, read_examples


def serialize_sequence(context_keys, steps):
    features = [proto.Feature(int64_list={"value": step}) for step in steps]
    return proto.SequenceExample(
        context={
            "feature": {key: proto.Feature(int64_list={"value": [1]}) for key in context_keys}
        },
        feature_lists={"feature_list": {"frames": proto.FeatureList(feature=features)}},
    ).SerializeToString()


@pytest.mark.parametrize("context_keys", [["id"], []])
def test_decode_example_returns_feature_lists(context_keys):
    record = decode_example(serialize_sequence(context_keys, [[1], [2, 3]]))
    assert list(record) == ["frames", *context_keys]
    assert [step.tolist() for step in record["frames"]] == [[1], [2, 3]]


@pytest.mark.parametrize("uses_kernel", [False, True])
@pytest.mark.parametrize("steps", [[], [[1], [2, 3]]])
def test_read_examples_returns_feature_lists(tmp_path, monkeypatch, uses_kernel, steps):
    monkeypatch.setattr("recordio.reader._MAX_PROTOBUF_SECONDS", -1 if uses_kernel else 1e9)
    payloads = [*[serialize_example(id=1)] * 20, serialize_sequence(["id"], steps)]
    *_, record = read_examples(write_file(tmp_path / "x", encode_frames(payloads)))
    assert [step.tolist() for step in record["frames"]] == steps


def test_key_in_context_and_feature_lists_raises(tmp_path):
    payloads = [serialize_example(id=1), serialize_sequence(["frames"], [[1]])]
    path = write_file(tmp_path / "x", encode_frames(payloads))
    _, error = collect_until_error(read_examples(path), DataError)
    assert error.record == 1
    assert "decode_sequence_example" in str(error)
