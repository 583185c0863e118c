"""The dtype "str", which decodes bytes values as UTF-8."""

import pickle

import numpy as np
import pytest
from support.datasets import collect_until_error
from support.files import write_file
from support.frames import encode_frames
from support.paths import ROOT
from support.protobuf_messages import serialize_example

import recordio
from recordio import DataError, Dataset, FeatureList, Fixed, Tensor, UsageError, VarLen, Writer

FEATURES = {"lang": Fixed("str"), "words": VarLen("str")}
LANGUAGES = ["en", "日本語", "", "nul\0"]
WORDS = [["a", "é"], ["語"], [], ["", "😀", "z"]]
RECORDS = [
    {"lang": language, "words": words} for language, words in zip(LANGUAGES, WORDS, strict=True)
]


@pytest.fixture
def dataset(tmp_path):
    with Writer(tmp_path / "in/data.tfrecord", features=FEATURES) as writer:
        for record in RECORDS:
            writer.write(record)
    return Dataset(tmp_path / "in")


def test_manifest_keeps_dtype(dataset):
    assert dataset.features == FEATURES


def test_golden_manifest_opens():
    assert list(Dataset(ROOT / "tests/golden/v1/strings")) == RECORDS


def test_records_contain_str(dataset):
    assert list(dataset) == RECORDS
    assert [dataset[index] for index in range(4)] == RECORDS


def test_predicate_compares_str(dataset):
    assert [
        record["lang"] for record in dataset.filter(lambda record: record["lang"] != "en")
    ] == LANGUAGES[1:]


@pytest.mark.parametrize(
    "transform",
    [
        lambda dataset: dataset,
        lambda dataset: dataset.map(dict),
        lambda dataset: dataset.map(
            lambda record: {"lang": record["lang"].lower(), "words": list(record["words"])}
        ),
        lambda dataset: dataset.cache(),
        lambda dataset: dataset.batch(3).unbatch(),
        lambda dataset: dataset.batch(3).cache().unbatch(),
        lambda dataset: dataset.select([0, 1, 2, 3]),
        lambda dataset: Dataset.concatenate([dataset.take(1), dataset.skip(1)]),
    ],
)
def test_batches_contain_str(dataset, transform):
    batches = transform(dataset).batch(4)
    for _ in range(2):
        (batch,) = pickle.loads(pickle.dumps(list(batches)))
        assert isinstance(batch["lang"], recordio.StringColumn)
        assert batch["lang"].tolist() == LANGUAGES
        assert batch["words"].tolist() == WORDS


@pytest.mark.parametrize(
    ("value", "expected_padding"), [(None, ""), ("<é>", "<é>"), (b"_", "_"), (-1, "")]
)
def test_padded_batch_pads_with_str(dataset, value, expected_padding):
    words = dataset.padded_batch(2, value=value)[0]["words"]
    assert words.tolist() == [["a", "é"], ["語", expected_padding]]


def test_fixed_with_shape_and_default_contains_str(tmp_path):
    payloads = [serialize_example(pair=[b"a", "é".encode()]), serialize_example(other=1)]
    path = write_file(tmp_path / "x", encode_frames(payloads))
    batch = Dataset(path, {"pair": Fixed("str", 2, default=["x", "ü"])})[:]
    assert batch["pair"].tolist() == [["a", "é"], ["x", "ü"]]


@pytest.mark.parametrize(
    ("shape", "steps"), [((), ["é", "b"]), (None, [["é"], ["b", "c"]])], ids=["scalar", "ragged"]
)
def test_feature_list_round_trips_str(tmp_path, shape, steps):
    with Writer(tmp_path / "x", features={"steps": FeatureList("str", shape)}) as writer:
        writer.write({"steps": steps})
    assert Dataset(tmp_path / "x")[:]["steps"].tolist() == [steps]
    assert Dataset(tmp_path / "x").map(dict)[:]["steps"].tolist() == [steps]


@pytest.mark.parametrize("spec", [Fixed("str"), VarLen("str")], ids=repr)
@pytest.mark.parametrize(
    "values",
    [[b"ok", b"caf\xe9", b"ok"], [b"ok", b"\xc3", b"\xa9"]],
    ids=["latin-1", "character split across records"],
)
def test_invalid_utf8_names_file_and_record(tmp_path, spec, values):
    path = write_file(
        tmp_path / "x", encode_frames(serialize_example(text=value) for value in values)
    )
    _, error = collect_until_error(Dataset(path, {"text": spec}).batch(3), DataError)
    assert error.record == 1
    assert path.as_posix() in str(error)
    assert "'text' is not valid UTF-8" in str(error)


@pytest.mark.parametrize("value", [b"\xff", "\udcff"], ids=["bytes", "surrogate"])
def test_writer_rejects_invalid_utf8(tmp_path, value):
    with Writer(tmp_path / "x", features=FEATURES) as writer:
        with pytest.raises(UsageError, match="UTF-8"):
            writer.write({"lang": value})


def test_write_batch_accepts_batch(dataset, tmp_path):
    with Writer(tmp_path / "out/data.tfrecord", features=FEATURES) as writer:
        writer.write_batch(dataset[:])
    assert list(Dataset(tmp_path / "out")) == RECORDS


@pytest.mark.parametrize(
    "function", [dict, lambda record: record | {"lang": record["lang"].upper()}]
)
@pytest.mark.parametrize("batch_size", [None, 3])
def test_save_keeps_dtype(dataset, tmp_path, function, batch_size):
    mapped_dataset = dataset.map(function)
    (mapped_dataset.batch(batch_size) if batch_size else mapped_dataset).save(tmp_path / "out/data")
    assert list(Dataset(tmp_path / "out")) == [*map(function, RECORDS)]


def test_append_keeps_dtype(dataset, tmp_path):
    with Writer(tmp_path / "in/data.tfrecord", append=True) as writer:
        writer.write(RECORDS[0])
    assert list(Dataset(tmp_path / "in")) == [*RECORDS, RECORDS[0]]


def test_arrow_and_export_have_string_columns(dataset, tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    assert recordio.to_arrow(dataset[:]).to_pylist() == RECORDS
    recordio.export(tmp_path / "in", tmp_path / "out.parquet")
    assert parquet.read_table(tmp_path / "out.parquet").to_pylist() == RECORDS


def test_pytorch_loader_returns_str(dataset):
    pytest.importorskip("torch")
    (batch,) = recordio.torch.DataLoader(dataset.batch(4))
    assert list(batch["lang"]) == LANGUAGES
    assert batch["words"].tolist() == WORDS


def test_stratified_split_groups_by_str(dataset):
    splits = Dataset.concatenate([dataset] * 2).split({"a": 0.5, "b": 0.5}, stratify="lang")
    assert sorted(np.asarray(splits["a"][:]["lang"])) == sorted(LANGUAGES)


@pytest.mark.parametrize("dtype", ["string", str])
def test_other_spellings_still_mean_bytes(dtype):
    assert repr(Fixed(dtype)) == "Fixed('bytes')"


def test_tensor_rejects_str():
    with pytest.raises(UsageError, match="dtype='bytes'"):
        Tensor("str")
