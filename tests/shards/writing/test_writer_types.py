"""A writer stores each key as one type, and rejects large Python floats that float32 rounds."""

import numpy as np
import pytest
from support.files import write_file
from support.frames import encode_frames
from support.protobuf_messages import serialize_example
from support.shards import write_records

import recordio
from recordio import Dataset, FeatureList, Fixed, ShardedWriter, UsageError, Writer

TIMESTAMP = 1700000123.5


@pytest.mark.parametrize("method", ["write", "write_batch"])
@pytest.mark.parametrize(
    ("first", "second"), [(1, 2.5), (2.5, 1), (1, "one"), (0.5, np.float64(0.5)), ([1], [0.5])]
)
def test_second_type_is_rejected_in_any_shard(tmp_path, first, second, method):
    with ShardedWriter(tmp_path / "data", 2) as writer:
        writer.write({"y": first})
        for _ in range(2):
            with pytest.raises(UsageError, match="'y'.*other records"):
                getattr(writer, method)({"y": second if method == "write" else [second]})
        writer.write({"y": first})
    assert Dataset(tmp_path)[:]["y"].tolist() == [first, first]


def test_rejected_record_does_not_change_features(tmp_path):
    with Writer(tmp_path / "data") as writer:
        writer.write({"y": 1})
        with pytest.raises(UsageError):
            writer.write({"a": 1, "y": 2.5})
    assert Dataset(tmp_path).features == {"y": Fixed("int64")}


def test_declared_type_accepts_integers_and_floats(tmp_path):
    write_records(tmp_path / "data", [{"y": 1}, {"y": 2.5}], features={"y": Fixed("float32")})
    assert Dataset(tmp_path)[:]["y"].tolist() == [1, 2.5]


@pytest.fixture(params=["with manifest", "without manifest"])
def integer_file(request, tmp_path):
    records = [{"i": i} for i in range(100)] + [{"i": 100, "y": 1}]
    if request.param == "with manifest":
        return write_records(tmp_path / "data", records)
    return write_file(
        tmp_path / "data", encode_frames(serialize_example(**record) for record in records)
    )


def test_append_rejects_second_type(integer_file):
    with Writer(integer_file, append=True) as writer, pytest.raises(UsageError, match="'y'"):
        writer.write({"i": 101, "y": 2.5})


@pytest.mark.parametrize("spec", [Fixed("float32"), FeatureList("int64")])
def test_append_rejects_conflicting_features(integer_file, spec):
    with pytest.raises(UsageError, match="'y'"):
        Writer(integer_file, append=True, features={"y": spec})


def test_appended_empty_list_has_existing_type(integer_file):
    write_records(integer_file, [{"i": 101, "y": []}], append=True)
    assert list(recordio.read_examples(integer_file))[-1]["y"].dtype == np.int64


def test_append_sets_type_of_null_key(tmp_path):
    write_records(tmp_path / "data", [{"y": None}])
    write_records(tmp_path / "data", [{"y": 1}], append=True)
    assert Dataset(tmp_path)[:]["y"].tolist() == [[], [1]]


def test_batch_of_empty_lists_has_type_of_later_batch(tmp_path):
    with Writer(tmp_path / "data") as writer:
        writer.write_batch({"y": [[], []]})
        writer.write_batch({"y": [[0.5]]})
    assert Dataset(tmp_path)[:]["y"].tolist() == [[], [], [0.5]]


@pytest.mark.parametrize("method", ["write", "write_batch"])
@pytest.mark.parametrize(
    "value", [TIMESTAMP, -TIMESTAMP, 2**23 + 0.5, 2.0**53 - 1, [0.5, TIMESTAMP], (1, -TIMESTAMP)]
)
def test_rounded_python_float_is_rejected(tmp_path, method, value):
    with Writer(tmp_path / "data") as writer:
        with pytest.raises(UsageError, match="'time'.*np.float64.*np.float32"):
            getattr(writer, method)({"time": value if method == "write" else [value]})


def test_sequence_example_rejects_rounded_python_float():
    with pytest.raises(UsageError, match="np.float64"):
        recordio.encode_sequence_example({}, {"time": [[TIMESTAMP]]})


@pytest.mark.parametrize(
    "value", [0.1, 2**23 - 0.25, 2**23 + 0.25, 2.0**40, 1e30, float("inf"), np.float32(TIMESTAMP)]
)
def test_other_floats_are_stored_as_float32(tmp_path, value):
    with Writer(tmp_path / "data") as writer:
        writer.write({"y": value})
        writer.write_batch({"y": [value]})
    assert Dataset(tmp_path)[:]["y"].tolist() == [np.float32(value)] * 2


def test_float64_is_stored_exactly(tmp_path):
    write_records(tmp_path / "data", [{"time": np.float64(TIMESTAMP)}])
    assert Dataset(tmp_path)[0]["time"] == TIMESTAMP
