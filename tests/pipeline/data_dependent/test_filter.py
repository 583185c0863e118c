"""Tests of the records that filter() passes to its predicate."""

import json

import pytest
from support.datasets import create_range, get_ids
from support.files import write_file
from support.frames import encode_frames
from support.protobuf_messages import serialize_example

from recordio import Dataset, Fixed, UsageError


def test_scan_decodes_only_the_accessed_keys(tmp_path):
    payloads = [serialize_example(i=i, other=1 if i % 2 else b"wrong type") for i in range(6)]
    path = write_file(tmp_path / "x", encode_frames(payloads))
    dataset = Dataset(path, {"i": Fixed("int64"), "other": Fixed("int64")})
    assert get_ids(dataset.filter(lambda record: record["i"] % 2)) == [1, 3, 5]


@pytest.mark.parametrize(
    "copy_record",
    [
        dict,
        lambda record: {**record},
        lambda record: record | {},
        lambda record: dict(record.items()),
        lambda record: record.copy(),
        lambda record: {key: record.get(key) for key in ("i", "tokens") if key in record},
    ],
)
def test_predicate_receives_a_dict_with_all_keys(write_documents, copy_record):
    def check_record(record):
        assert isinstance(record, dict)
        assert record.get("missing") is None
        assert sorted(copy_record(record)) == ["i", "tokens"]
        return True

    assert len(write_documents([1, 2]).filter(check_record)) == 2


def test_predicate_may_bypass_the_methods_of_a_dict_subclass(write_documents):
    dataset = write_documents([1] * 5)
    assert len(dataset.filter(lambda record: "tokens" in json.dumps(record, default=str))) == 5
    assert len(dataset.filter(lambda record: type(record) is dict and record["i"] > 2)) == 2


def test_predicate_cannot_modify_the_yielded_element():
    assert list(create_range(2).map(dict).filter(lambda record: record.pop("i"))) == [{"i": 1}]


@pytest.fixture
def languages_path(tmp_path):
    payloads = [
        serialize_example(i=i, lang=language, tags=[language] * (i + 1))
        for i, language in enumerate([b"en", b"fr", b"de"])
    ]
    return write_file(tmp_path / "x", encode_frames(payloads))


@pytest.mark.parametrize(
    "predicate",
    [
        lambda record: record["lang"] != "en",
        lambda record: "en" == record["lang"],
        lambda record: record.get("lang") in ("en", "de"),
        lambda record: record["lang"] in {"en", "de"},
        lambda record: record["lang"].lower()[:2] == "en",
        lambda record: "en" in record["tags"],
        lambda record: dict(record)["tags"][0] == "en",
    ],
)
@pytest.mark.parametrize("is_mapped", [False, True])
def test_predicate_that_compares_bytes_with_str_raises(languages_path, predicate, is_mapped):
    dataset = Dataset(languages_path).map(dict) if is_mapped else Dataset(languages_path)
    with pytest.raises(UsageError, match=r"b'en'.*'en'.*Fixed\('str'\)"):
        list(dataset.filter(predicate))


def test_predicate_that_compares_a_row_of_a_batch_with_str_raises():
    batches = Dataset.from_arrays({"lang": [b"en", b"fr"]}).batch(2)
    with pytest.raises(UsageError, match="b'en'.*'en'"):
        list(batches.filter(lambda batch: batch["lang"][0] == "en"))


def test_predicate_compares_bytes_with_bytes(languages_path):
    records = list(Dataset(languages_path).filter(lambda record: record["lang"] != b"en"))
    assert get_ids(records) == [1, 2]
    assert type(records[0]["lang"]) is bytes


def test_predicate_compares_str_only_with_str(languages_path):
    dataset = Dataset(languages_path, {"i": Fixed("int64"), "lang": Fixed("str")})
    assert get_ids(dataset.filter(lambda record: record["lang"] != "en")) == [1, 2]
    with pytest.raises(UsageError, match="'en' with b'en'"):
        list(dataset.filter(lambda record: record["lang"] != b"en"))
