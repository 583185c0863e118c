"""Writer and ShardedWriter: the bytes that they write, and how those read back."""

import gzip
import os
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra import numpy as numpy_strategies
from support.datasets import get_flat_ids
from support.files import list_visible_files, read_directory
from support.frames import encode_frames
from support.protobuf_messages import serialize_example
from support.shards import write_records

import recordio
from recordio import Dataset, Fixed, Ragged, Raw, ShardedWriter, UsageError, VarLen, Writer, proto

EDGE_CASE_ARRAYS = [
    np.arange(6).reshape(2, 3).T,
    np.arange(6, dtype=">f4").reshape(2, 3),
    np.arange(3, dtype=">i2"),
    np.zeros((0, 4)),
    np.array([0.1, 1e300]),
    np.float64(0.1),
    np.array([True, False]),
    np.array([7], np.uint8),
    np.array([[b"a\0", b""]], object),
    np.int64(-(2**63)),
]
NUMERIC_DTYPES = numpy_strategies.scalar_dtypes().filter(
    lambda dtype: dtype.kind in "biufc" and dtype.name != "uint64"
)
IMAGE_SHAPE = (36, 136, 3)


@pytest.mark.parametrize("array", EDGE_CASE_ARRAYS, ids=repr)
def test_array_round_trips_exactly(tmp_path, array):
    result = Dataset(write_records(tmp_path / "x", [{"a": array}]))[0]["a"]
    assert result.shape == array.shape
    assert result.dtype == array.dtype.newbyteorder("=")
    assert result.tolist() == array.tolist()


@given(numpy_strategies.arrays(NUMERIC_DTYPES, numpy_strategies.array_shapes(min_side=0)))
def test_write_batch_matches_write_for_any_numeric_array(tmp_path, column):
    write_records(tmp_path / "rows", ({"a": row} for row in column), overwrite=True)
    with Writer(tmp_path / "columns", overwrite=True) as writer:
        writer.write_batch({"a": column})
    if not np.isnan(column).any():  # conversion to a Python float makes a signaling NaN quiet
        assert (tmp_path / "rows").read_bytes() == (tmp_path / "columns").read_bytes()
    if len(column):
        result = Dataset(tmp_path / "columns")[:]["a"]
        assert result.dtype == column.dtype.newbyteorder("=")
        np.testing.assert_array_equal(result, column)


@pytest.mark.parametrize("limits", [{"shards": 7}, {"max_bytes": 300_000}, {"max_records": 1700}])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_write_batch_matches_write_for_each_shard_limit(tmp_path, limits, compression):
    row_count = 5000
    columns = {
        "i": np.arange(row_count) - 5,
        "x": np.random.default_rng(0).random((row_count, 90), np.float32),
        "text": [f"é{i}" for i in range(row_count)],
        "ragged": Ragged.from_rows([np.arange(i % 4) for i in range(row_count)]),
        "mixed": [[] if i % 3 else [0.5] for i in range(row_count)],
    }
    with ShardedWriter(tmp_path / "rows/x", compression=compression, **limits) as writer:
        for row in zip(*columns.values(), strict=True):
            writer.write(dict(zip(columns, row, strict=True)))
    with ShardedWriter(tmp_path / "columns/x", compression=compression, **limits) as writer:
        for rows in (slice(0, 3), slice(3, 3), slice(3, row_count)):
            writer.write_batch({key: column[rows] for key, column in columns.items()})
    assert read_directory(tmp_path / "rows") == read_directory(tmp_path / "columns")
    assert sorted(get_flat_ids(Dataset(tmp_path / "rows").batch(999))) == columns["i"].tolist()
    if "max_bytes" in limits and not compression:
        assert all(299_000 < os.path.getsize(path) <= 300_000 for path in writer.paths[:-1])


@pytest.mark.parametrize(
    ("compression", "decompress"),
    [(None, bytes), ("gzip", gzip.decompress), ("ZLIB", zlib.decompress)],
)
def test_write_accepts_bytes_dicts_and_messages(tmp_path, compression, decompress):
    message = proto.Example.FromString(serialize_example(b=b"x"))
    records = [bytearray(b"any"), {"a": 1}, message]
    path = write_records(tmp_path / "x", records, compression=compression)
    expected = encode_frames([b"any", serialize_example(a=1), serialize_example(b=b"x")])
    assert decompress(path.read_bytes()) == expected


def test_specs_round_floats_and_reject_other_mismatches(tmp_path):
    features = {"f": Fixed("float32", (2, 2)), "r": Raw("uint8", 2)}
    with Writer(tmp_path / "x", features=features) as writer:
        writer.write({"f": np.eye(2) / 3, "r": [1, 255]})
        for invalid_record in (
            {"f": np.eye(2), "r": [1, 256]},
            {"f": np.eye(2) * 1e40, "r": [1, 2]},
            {"f": np.eye(3), "r": [1, 2]},
            {"r": [1, 2]},
        ):
            with pytest.raises(UsageError):
                writer.write(invalid_record)
    (record,) = Dataset(tmp_path / "x")
    assert record["f"][0, 0] == np.float32(1 / 3)
    assert record["r"].tolist() == [1, 255]


@pytest.mark.parametrize("features", [None, {"n": VarLen("int64"), "s": VarLen("bytes")}])
@pytest.mark.parametrize(
    ("method", "read_elements"),
    [
        ("write", lambda dataset: dataset),
        ("write", lambda dataset: (dataset[i] for i in range(4))),
        ("write", lambda dataset: dataset.map(dict).cache()),
        ("write_batch", lambda dataset: dataset.batch(3)),
        ("write_batch", lambda dataset: dataset.map(dict).batch(3)),
    ],
)
def test_copy_distinguishes_missing_from_empty(tmp_path, features, method, read_elements):
    records = [
        {"i": 0, "n": [1], "s": [b"a"]},
        {"i": 1},
        {"i": 2, "n": np.zeros(0, int)},
        {"i": 3, "s": np.zeros(0, object)},
    ]
    source = write_records(tmp_path / "source", records)
    with Writer(tmp_path / "copy", features=features) as writer:
        for element in read_elements(Dataset(source)):
            getattr(writer, method)(element)
    assert (tmp_path / "copy").read_bytes() == source.read_bytes()
    assert Dataset(tmp_path / "copy", {"n": Fixed("int64", (), 9)})[1] == {"n": 9}


@pytest.mark.parametrize(
    "column",
    [
        [0] * 100_000 + [0.5],
        [[0, 1]] * 50_000 + [[0.5]],
        [1, None, 0.5],
        np.array([0, 0.5], object),
        [np.int64(1), np.float32(0.5)],
    ],
)
def test_column_of_integers_and_floats_is_stored_as_float32(tmp_path, column):
    with Writer(tmp_path / "x") as writer:
        writer.write_batch({"x": column})
    rows = [record["x"] for record in recordio.read_examples(tmp_path)]
    assert {str(row.dtype) for row in rows if row is not None} == {"float32"}
    assert rows[-1] == [0.5]


@pytest.mark.parametrize("column", [[1, "one"], [1_700_000_031, 0.5], [[1_700_000_031, 0.5]]])
def test_column_without_common_dtype_is_rejected(tmp_path, column):
    with Writer(tmp_path / "x") as writer, pytest.raises(UsageError, match="'x'"):
        writer.write_batch({"x": column})


@pytest.mark.parametrize("pair", [(b"abc", "byte"), (3, "int"), ([0.5], "float")])
def test_value_and_type_pair_of_tfrecord_package_is_rejected(tmp_path, pair):
    with Writer(tmp_path / "x") as writer:
        for encode_record in (writer.write, writer.write_batch, recordio.encode_example):
            with pytest.raises(UsageError, match="'img'.*Pass (only )?the value"):
                encode_record({"img": pair})


@pytest.fixture
def deferred_records(tmp_path):
    """Records whose first two were deferred until the dtype of "boxes" was known."""
    reused_array = np.array([1])
    with Writer(tmp_path / "x") as writer:
        for boxes in ([], [], [0.5], []):
            writer.write({"boxes": boxes, "n": reused_array})
            reused_array += 1
    return list(recordio.read_examples(tmp_path / "x"))


def test_empty_list_has_dtype_of_later_record(deferred_records):
    assert [record["boxes"].dtype for record in deferred_records] == [np.float32] * 4


def test_deferred_record_is_unaffected_by_array_reuse(deferred_records):
    assert [record["n"].tolist() for record in deferred_records] == [[1], [2], [3], [4]]


def test_invalid_shard_index_raises_before_record_is_deferred(tmp_path):
    with ShardedWriter(tmp_path / "x", 2) as writer:
        with pytest.raises(UsageError, match="shard=2"):
            writer.write({"boxes": []}, shard=2)
        writer.write({"boxes": []})
    assert recordio.count(tmp_path) == 1


@pytest.fixture
def set_directory(tmp_path):
    """A directory with two shards. Record `j` of shard `i` is {"i": i, "j": j}."""
    with ShardedWriter(tmp_path / "data.tfrecords", shards=2) as writer:
        for i in range(2):
            for j in range(2):
                writer.write({"i": i, "j": j}, shard=i)
    return tmp_path


def test_globs_for_shards_do_not_match_sidecars(set_directory):
    shard_names = ["data.tfrecords-00000-of-00002", "data.tfrecords-00001-of-00002"]
    assert list_visible_files(set_directory) == shard_names
    for pattern in ("data.tfrecords*", "*.tfrecord*"):
        assert sorted(path.name for path in set_directory.glob(pattern)) == shard_names


@pytest.mark.parametrize("source", ["", "data*", "data.tfrecords@2", "data.tfrecords"])
def test_every_form_of_set_path_reads_shards_in_order(set_directory, source):
    records = Dataset(set_directory / source).repeat().take(6)
    expected = [(0, 0), (0, 1), (1, 0), (1, 1), (0, 0), (0, 1)]
    assert [(record["i"], record["j"]) for record in records] == expected


def test_batches_span_shards_and_epochs(set_directory):
    batches = Dataset(set_directory / "data.tfrecords").repeat().batch(3).take(2)
    columns = [(batch["i"].tolist(), batch["j"].tolist()) for batch in batches]
    assert columns == [([0, 0, 1], [0, 1, 0]), ([1, 0, 0], [1, 0, 1])]


def write_raw_images(directory):
    """Write 50 raw images in random order. Return the pixels by label, and the label order."""
    pixels = np.random.default_rng(0).integers(0, 256, (50, *IMAGE_SHAPE), np.uint8)
    labels = np.random.default_rng(1).permutation(50)
    features = {"img_raw": Raw("uint8", IMAGE_SHAPE)}
    with ShardedWriter(directory / "x", 3, features=features) as writer:
        writer.write_batch({"img_raw": pixels[labels], "label": labels})
    return pixels, labels


def test_shuffled_raw_images_match_their_labels(tmp_path):
    pixels, _ = write_raw_images(tmp_path)
    for batch in Dataset(tmp_path).shuffle().batch(4, drop_remainder=True):
        assert batch["img_raw"].shape == (4, *IMAGE_SHAPE)
        assert batch["img_raw"].dtype == np.uint8
        assert (batch["img_raw"] == pixels[batch["label"]]).all()


def test_raw_image_is_stored_without_header(tmp_path):
    pixels, labels = write_raw_images(tmp_path)
    assert next(recordio.read_examples(tmp_path))["img_raw"] == [pixels[labels[0]].tobytes()]


@pytest.mark.parametrize(
    "create_writer",
    [
        lambda path: ShardedWriter(path, 0),
        lambda path: ShardedWriter(path, 2, max_bytes=5),
        lambda path: Writer(path, compression="lzma"),
        lambda path: Writer(path.parent),
        lambda path: Writer(path, features={"a": "int64"}),
    ],
)
def test_invalid_arguments_create_no_files(tmp_path, create_writer):
    with pytest.raises(UsageError, match=r"^(Sharded)?Writer\(\): "):
        create_writer(tmp_path / "x")
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(("method", "argument"), [("write", 5), ("write_batch", {"x": 5})])
def test_usage_error_names_method(tmp_path, method, argument):
    with Writer(tmp_path / "x") as writer:
        with pytest.raises(UsageError, match=rf"^{method}\(\): .*int"):
            getattr(writer, method)(argument)
