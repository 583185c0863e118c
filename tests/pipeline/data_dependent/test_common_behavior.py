"""The behavior that all data-dependent stages share."""

import itertools
import pickle

import pytest
from support.annotated_images import assert_same_columns
from support.datasets import collect_until_error, create_range
from support.files import write_file
from support.frames import encode_frames
from support.protobuf_messages import serialize_example

from recordio import Dataset, Fixed, UsageError, VarLen
from recordio.pipeline.indexing import result_cache
from recordio.shards.shard import Shard


def drop_every_third(dataset):
    return dataset.filter(lambda record: record["i"] % 3)


TRANSFORMATIONS = {
    "filter": drop_every_third,
    "pack": lambda dataset: dataset.pack({"tokens": 64}, too_long="cut", window=300),
    "bucket": lambda dataset: dataset.bucket_by_length("tokens", [4, 9], 8),
    "flat_map": lambda dataset: dataset.flat_map(lambda record: [record] * int(record["i"] % 3)),
    "windows": lambda dataset: dataset.windows(2, "tokens", stride=400),
    "unbatch": lambda dataset: dataset.padded_batch(7, length=9, cut=True).unbatch(),
    "filter and pack": lambda dataset: drop_every_third(dataset).pack(
        {"tokens": 64}, too_long="cut"
    ),
}


@pytest.fixture(params=TRANSFORMATIONS)
def transformation_name(request):
    return request.param


@pytest.fixture
def transform(transformation_name):
    return TRANSFORMATIONS[transformation_name]


def record_mapped_ids(dataset):
    """Return `dataset` with an identity map, and the list of the ids that the map receives."""
    mapped_ids = []

    def record_id(record):
        mapped_ids.append(record["i"])
        return record

    return dataset.map(record_id), mapped_ids


def test_earlier_map_runs_once_for_each_record(write_documents, draw_lengths, transform):
    dataset, mapped_ids = record_mapped_ids(write_documents(draw_lengths(2000, 64)).shuffle())
    assert list(iter(transform(dataset)))
    assert sorted(mapped_ids) == list(range(2000))


def test_iteration_reuses_the_results_of_len(tmp_path, write_documents, draw_lengths, transform):
    def draw_number(element, rng):
        return {"number": rng.random()}

    dataset, mapped_ids = record_mapped_ids(write_documents(draw_lengths(500, 64)))
    expected = iter(transform(Dataset(tmp_path).map(dict)).map(draw_number))
    # list() calls len() on a dataset, but not on an iterator.
    assert list(transform(dataset).map(draw_number)) == list(expected)
    assert sorted(mapped_ids) == list(range(500))


def test_evicted_results_are_recomputed(monkeypatch, write_documents, draw_lengths, transform):
    def truncate_randomly(record, rng):
        return record | {"tokens": record["tokens"][: rng.integers(1, 9)]}

    dataset = write_documents(draw_lengths(700, 64)).map(truncate_randomly)
    expected = list(transform(dataset).shuffle(seed=0))
    monkeypatch.setattr(result_cache, "_MAX_CHUNK_COUNT", 0)
    assert_same_columns(transform(dataset).shuffle(seed=0), expected)


def test_compressed_shards_are_read_sequentially(
    tmp_path, monkeypatch, write_documents, draw_lengths, transformation_name, transform
):
    lengths = draw_lengths(1200, 2000)
    compressed = write_documents(lengths, tmp_path / "compressed", compression="gzip")
    opened_shards = []
    iter_events = Shard.iter_events

    def record_open(shard, *args):
        opened_shards.append(shard)
        return iter_events(shard, *args)

    monkeypatch.setattr(Shard, "iter_events", record_open)
    elements = list(iter(transform(compressed).options(prefetch=32)))
    shard_count = 3
    scan_count = 2 if transformation_name == "filter and pack" else 1
    assert len(opened_shards) <= shard_count * (scan_count + 1)
    assert_same_columns(elements, transform(write_documents(lengths, tmp_path / "uncompressed")))


def test_skipped_records_are_omitted(tmp_path, transform):
    payloads = [serialize_example(tokens=[i + 1] * 3, i=i) for i in range(9)]
    features = {"tokens": VarLen("int64"), "i": Fixed("int64")}
    corrupt_frames = encode_frames([*payloads[:4], b"\xff", *payloads[5:]])
    valid_frames = encode_frames(payloads[:4] + payloads[5:])
    corrupt = Dataset(write_file(tmp_path / "corrupt", corrupt_frames), features, on_error="skip")
    valid = Dataset(write_file(tmp_path / "valid", valid_frames), features)
    assert_same_columns(transform(corrupt), transform(valid))


def test_dataset_can_be_saved_and_pickled(
    tmp_path, write_documents, draw_lengths, transformation_name, transform
):
    dataset = transform(write_documents(draw_lengths(50, 64), tmp_path / "input"))
    expected_count = 50 if transformation_name == "bucket" else len(dataset)
    assert dataset.save(tmp_path / "output/x")["records"] == expected_count
    if transformation_name in ("pack", "bucket", "windows", "unbatch"):  # these have no lambda
        assert_same_columns(pickle.loads(pickle.dumps(dataset)), dataset)


def test_function_that_never_reproduces_a_length_raises(monkeypatch):
    monkeypatch.setattr(result_cache, "_MAX_CHUNK_COUNT", 0)
    lengths = itertools.count(1)
    documents = create_range(3).map(lambda record: {"tokens": [1] * next(lengths)})
    with pytest.raises(UsageError, match=r"pack\(\).*another length"):
        list(documents.pack({"tokens": 9999}))


def test_all_outputs_before_a_failing_input_are_yielded():
    dataset = create_range(50).flat_map(lambda record: [1 // int(record["i"] != 30)] * 2)
    elements, error = collect_until_error(dataset, ZeroDivisionError)
    assert len(elements) == 60
    assert "record 30" in error.__notes__[0]
