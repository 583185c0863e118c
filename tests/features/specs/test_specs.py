"""The values that specs read, and the errors for records that do not match them."""

import pytest
from support.datasets import collect_until_error
from support.files import write_file
from support.frames import encode_frames
from support.protobuf_messages import (
    encode_field,
    encode_int64_list,
    encode_map_entry,
    serialize_example,
)

import recordio
from recordio import DataError, Dataset, FeatureList, Fixed, Raw, UsageError, VarLen, proto


def write_payloads(directory, payloads):
    return write_file(directory / "x", encode_frames(payloads))


@pytest.fixture
def path_with_bytes_label(tmp_path):
    """A file with int64 labels, except that record 57 has bytes."""
    labels = [b"cat" if index == 57 else index for index in range(100)]
    return write_payloads(tmp_path, [serialize_example(label=label) for label in labels])


@pytest.mark.parametrize("features", [{"label": Fixed("int64")}, None])
def test_error_names_the_record_with_another_kind(path_with_bytes_label, features):
    records, error = collect_until_error(Dataset(path_with_bytes_label, features), DataError)
    assert (len(records), error.record) == (57, 57)
    assert "'label' contains bytes" in str(error)


def test_misspelled_key_gets_a_suggestion(path_with_bytes_label):
    with pytest.raises(DataError, match="Did you mean 'label'"):
        Dataset(path_with_bytes_label, {"lable": Fixed("int64")})[0]


@pytest.mark.parametrize("key", ["lable", "labels", "Label"])
@pytest.mark.parametrize("spec", [VarLen("int64"), Fixed("int64", default=0)])
def test_misspelled_optional_key_raises_unless_both_are_requested(tmp_path, key, spec):
    path = write_payloads(tmp_path, [serialize_example(label=1)])
    with pytest.raises(UsageError, match="Did you mean 'label'"):
        list(Dataset(path, {key: spec}, on_error="skip"))
    assert len(list(Dataset(path, {key: spec, "label": spec}))) == 1


def test_rare_or_absent_key_is_not_treated_as_misspelled(tmp_path):
    payloads = [serialize_example(click=1, feature1=1), serialize_example(clicks=2)]
    features = {"clicks": VarLen("int64"), "feature2": VarLen("int64")}
    batch = Dataset(write_payloads(tmp_path, payloads), features)[:]
    assert batch["clicks"].tolist() == [[], [2]]
    assert batch["feature2"].tolist() == [[], []]


def test_varlen_for_a_feature_list_suggests_feature_list(tmp_path):
    path = write_payloads(tmp_path, [recordio.encode_sequence_example({"i": 1}, {"steps": [1]})])
    with pytest.raises(UsageError, match="use FeatureList"):
        Dataset(path, {"steps": VarLen("int64")})[0]


def test_record_that_contradicts_the_sample_suggests_working_features(tmp_path):
    payloads = [serialize_example(a=1, padding=bytes(3000))] * 2000
    path = write_payloads(tmp_path, [*payloads, serialize_example(a=[1, 2], b=0.5)])
    records, error = collect_until_error(Dataset(path), DataError)
    assert len(records) == error.record == 2000
    features = eval(str(error).partition("features=")[2], {"Fixed": Fixed, "VarLen": VarLen})
    assert Dataset(path, features)[2000]["b"].tolist() == [0.5]


def test_raw_size_mismatch_suggests_a_dtype_or_image(tmp_path):
    jpeg_prefix = b"\xff\xd8\xff\xe0" + bytes(99)
    path = write_payloads(tmp_path, [serialize_example(array=bytes(48), jpeg=jpeg_prefix)])
    with pytest.raises(DataError, match=r"48 bytes.*24.*8-byte type"):
        Dataset(path, {"array": Raw("float32", (2, 3))})[0]
    with pytest.raises(DataError, match="use Image"):
        Dataset(path, {"jpeg": Raw("uint8", (8, 8, 3))})[0]


def test_raw_reads_shape_from_other_keys(tmp_path):
    payloads = [
        serialize_example(pixels=bytes(range(height * 6)), height=height, width=2, channels=3)
        for height in (1, 2, 2)
    ]
    features = {"pixels": Raw("uint8", ("height", "width", "channels"))}
    dataset = Dataset(write_payloads(tmp_path, payloads), features)
    assert [array.shape for array in dataset[:]["pixels"]] == [(1, 2, 3), (2, 2, 3), (2, 2, 3)]
    assert dataset[1:]["pixels"].shape == (2, 2, 2, 3)
    assert list(dataset[0]) == ["pixels"]


@pytest.fixture
def sparse_path(tmp_path):
    payloads = [serialize_example(numbers=[1, 300], text=b"x"), serialize_example(other=0)]
    return write_payloads(tmp_path, payloads)


def test_default_replaces_an_absent_key(sparse_path):
    features = {"numbers": Fixed("int64", 2, [7, 8]), "text": Fixed("bytes", default="none")}
    batch = Dataset(sparse_path, features)[:]
    assert batch["numbers"].tolist() == [[1, 300], [7, 8]]
    assert batch["text"] == [b"x", b"none"]


def test_value_out_of_range_for_dtype_raises(sparse_path):
    with pytest.raises(DataError, match="300.*uint8"):
        Dataset(sparse_path, {"numbers": VarLen("uint8")})[:]


def test_default_does_not_replace_an_empty_list(tmp_path):
    path = write_payloads(tmp_path, [encode_field(1, encode_map_entry(encode_int64_list()))])
    with pytest.raises(DataError, match="0 values"):
        Dataset(path, {"a": Fixed("int64", default=1)})[0]


@pytest.fixture
def sequence_payloads():
    return [
        recordio.encode_sequence_example(
            {"id": step_count},
            {
                "xy": [[step_count, 1.5]] * step_count,
                "words": [["a"] * step for step in range(step_count)],
            },
        )
        for step_count in (2, 0, 3)
    ]


@pytest.fixture
def sequence_dataset(tmp_path, sequence_payloads):
    return Dataset(write_payloads(tmp_path, sequence_payloads))


def test_sequence_example_decodes_to_context_and_feature_lists(sequence_payloads):
    context, feature_lists = recordio.decode_sequence_example(sequence_payloads[0])
    assert context["id"] == [2]
    assert feature_lists["words"] == [[], [b"a"]]


def test_protobuf_reads_the_steps_of_a_sequence_example(sequence_payloads):
    message = proto.SequenceExample.FromString(sequence_payloads[2])
    assert len(message.feature_lists.feature_list["xy"].feature) == 3


def test_feature_list_is_inferred(sequence_dataset):
    assert sequence_dataset.features["xy"] == FeatureList("float32", 2)


def test_feature_list_is_padded_to_the_largest_step_count(sequence_dataset):
    (batch,) = sequence_dataset.padded_batch(3)
    assert batch["xy"].shape == (3, 3, 2)
    assert batch["xy_length"].tolist() == [2, 0, 3]
    assert batch["xy"][0].tolist() == [[2, 1.5], [2, 1.5], [0, 0]]


def test_steps_of_different_lengths_are_padded(sequence_dataset):
    (batch,) = sequence_dataset.padded_batch(3)
    assert batch["words"][2].tolist() == [[b"", b""], [b"a", b""], [b"a", b"a"]]
