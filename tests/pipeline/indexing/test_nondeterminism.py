"""Data-dependent stages, with a user function that is nondeterministic or changes."""

import itertools
import random

import numpy as np
import pytest
from support.datasets import create_range, get_ids
from support.files import write_file
from support.frames import encode_frames
from support.images import create_image
from support.protobuf_messages import serialize_example
from support.shards import write_numbered_shards

from recordio import Dataset, Fixed, Image, UsageError


@pytest.fixture
def draw_number():
    """A function that returns another number at each call, as `random.random` does."""
    return random.Random(0).random


@pytest.fixture(params=["cached", "evicted"])
def result_cache_mode(request, monkeypatch):
    """Runs a test with and without the cached results of the scan."""
    if request.param == "evicted":
        monkeypatch.setattr("recordio.pipeline.indexing.result_cache._MAX_CHUNK_COUNT", 0)


def create_scored_records(draw_number, count=200):
    return create_range(count).map(lambda record: {**record, "score": draw_number()})


def has_high_score(record):
    return record["score"] > 0.5


LATER_TRANSFORMATIONS = {
    "none": lambda dataset: dataset,
    "shuffle": lambda dataset: dataset.shuffle(),
    "buffer shuffle": lambda dataset: dataset.shuffle(16),
    "repeat": lambda dataset: dataset.repeat(3),
    "shuffle and repeat": lambda dataset: dataset.shuffle().repeat(3),
    "infinite repeat": lambda dataset: dataset.repeat().take(500),
    "mix": lambda dataset: Dataset.mix([dataset, dataset]),
    "cache": lambda dataset: dataset.cache().shuffle(),
}


@pytest.mark.parametrize("transformation_name", LATER_TRANSFORMATIONS)
@pytest.mark.parametrize(
    "read_epoch", [list, lambda dataset: list(iter(dataset))], ids=["len", "no len"]
)
def test_yielded_records_satisfy_the_predicate_in_every_epoch(
    draw_number, result_cache_mode, transformation_name, read_epoch
):
    dataset = LATER_TRANSFORMATIONS[transformation_name](
        create_scored_records(draw_number).filter(has_high_score)
    )
    for _ in range(3):
        records = read_epoch(dataset)
        assert len(records) > 60
        assert all(map(has_high_score, records))


def test_each_epoch_selects_other_records(draw_number):
    dataset = create_scored_records(draw_number).filter(has_high_score)
    ids_by_epoch = [set(get_ids(iter(dataset))) for _ in range(12)]
    assert len(set().union(*ids_by_epoch)) > 190


def test_length_is_that_of_the_next_epoch(draw_number):
    dataset = create_scored_records(draw_number).filter(has_high_score).repeat(3)
    for _ in range(3):
        length = len(dataset)
        assert len(dataset) == length
        assert sum(1 for _ in dataset) == length


def test_batch_spans_many_nondeterministic_epochs(draw_number):
    batches = (
        create_scored_records(draw_number, 3).filter(has_high_score).repeat().batch(200).take(3)
    )
    scores = np.concatenate([batch["score"] for batch in iter(batches)])
    assert len(scores) == 600
    assert scores.min() > 0.5


def test_random_predicate_selects_other_records_in_each_epoch(draw_number):
    dataset = create_range(200).filter(lambda record: draw_number() < 0.5)
    assert len({tuple(get_ids(iter(dataset))) for _ in range(3)}) == 3


@pytest.mark.parametrize("count", [50, 30_000])
def test_predicate_that_changes_between_epochs_is_evaluated_again(count):
    limit = count // 2
    dataset = create_range(count).filter(lambda record: record["i"] < limit).batch(count)
    for limit in (count // 2, count // 2, count // 4, count):
        assert get_ids(iter(dataset)) == [list(range(limit))]


class CallCounter:
    """Records calls in a class attribute, which is not hashed as part of a predicate's state."""

    calls = []


def test_deterministic_predicate_is_only_sampled_in_later_epochs():
    def count_and_filter(record):
        CallCounter.calls.append(1)
        return record["i"] % 2

    CallCounter.calls.clear()
    dataset = create_range(20_000).filter(count_and_filter)
    for _ in range(3):
        list(iter(dataset.batch(999)))
    assert len(CallCounter.calls) < 21_000


EXCLUDED_IDS = set()


def is_included(record):
    return record["i"] not in EXCLUDED_IDS


@pytest.mark.parametrize("transformation_name", ["none", "shuffle", "filter"])
def test_change_for_a_few_records_is_applied_in_the_next_epoch(transformation_name):
    transformations = LATER_TRANSFORMATIONS | {
        "filter": lambda dataset: dataset.filter(lambda record: True)
    }
    dataset = transformations[transformation_name](create_range(5000).filter(is_included))
    for excluded_ids in (set(), {4321, 4322}, {4322}, {4323}, set()):
        EXCLUDED_IDS.clear()
        EXCLUDED_IDS.update(excluded_ids)
        assert set(range(5000)) - set(get_ids(dataset)) == excluded_ids


@pytest.mark.parametrize("is_mapped", [False, True])
def test_stateful_predicate_sees_each_record_once_in_each_epoch(is_mapped):
    seen_groups = set()

    def is_first_of_group(record):
        group = record["i"] // 3
        is_first = group not in seen_groups
        seen_groups.add(group)
        return is_first

    records = create_range(900).map(dict) if is_mapped else create_range(900)
    dataset = records.filter(is_first_of_group).shuffle().options(threads=1)
    for _ in range(3):
        seen_groups.clear()
        assert sorted(get_ids(dataset)) == list(range(0, 900, 3))


def test_split_allows_a_predicate_with_side_effects_until_the_selection_changes():
    calls = []
    excluded_ids = set()

    def count_and_filter(record):
        calls.append(1)
        return record["i"] not in excluded_ids

    dataset = create_range(900).filter(count_and_filter)
    part = dataset.split({"train": 0.5, "val": 0.5})["val"]
    assert get_ids(part) == get_ids(part)
    excluded_ids.add(801)
    with pytest.raises(UsageError, match="selects other elements"):
        list(part)


def test_split_of_a_cached_random_selection_is_disjoint(draw_number):
    parts = (
        create_scored_records(draw_number)
        .filter(has_high_score)
        .cache()
        .split({"a": 0.5, "b": 0.5})
    )
    assert set(get_ids(parts["a"])).isdisjoint(get_ids(parts["b"]))


def test_batches_match_their_bucket_in_every_epoch(draw_number, result_cache_mode):
    documents = create_range(300).map(
        lambda record: {"tokens": np.ones(1 + int(draw_number() * 8), int)}
    )
    dataset = documents.bucket_by_length("tokens", [5], [8, 4])
    for _ in range(3):
        lengths = [batch["tokens_length"] for batch in dataset]
        assert sum(map(len, lengths)) == 300
        assert all(batch.max() < 5 or batch.min() >= 5 for batch in lengths)


def test_flat_map_of_random_lengths_yields_complete_groups(draw_number):
    def expand_record(record):
        count = 1 + int(draw_number() * 4)
        return [(int(record["i"]), index, count) for index in range(count)]

    dataset = create_range(100).flat_map(expand_record)
    for _ in range(3):
        rows = list(dataset)
        counts = {i: count for i, _, count in rows}
        assert rows == [(i, index, counts[i]) for i in range(100) for index in range(counts[i])]


@pytest.mark.parametrize("transformation_name", ["none", "shuffle"])
def test_rows_of_a_batch_come_from_one_call(transformation_name):
    generator = np.random.default_rng(0)
    batches = (
        create_range(600).batch(50).map(lambda batch: {"i": generator.permutation(batch["i"])})
    )
    dataset = LATER_TRANSFORMATIONS[transformation_name](batches.unbatch()).options(prefetch=7)
    for _ in range(3):
        assert sorted(get_ids(iter(dataset))) == list(range(600))


def test_indexing_satisfies_the_predicate_after_rng():
    scored = create_range(200).map(lambda record, rng: {"score": rng.random()})
    dataset = scored.filter(lambda record: record["score"] > 0.9)
    assert min(dataset[index]["score"] for index in range(len(dataset))) > 0.9
    assert dataset[[0, 0, 1] * 9]["score"].min() > 0.9
    assert min(record["score"] for record in dataset.select([0] * 30)) > 0.9


def test_indexing_satisfies_the_predicate_after_a_global_generator(draw_number):
    dataset = create_scored_records(draw_number).filter(has_high_score)
    assert all(has_high_score(dataset[index % 5]) for index in range(100))


def test_indexing_satisfies_a_predicate_on_random_crops(tmp_path):
    payloads = [serialize_example(image=create_image(i), i=i) for i in range(12)]
    write_file(tmp_path / "x", encode_frames(payloads))
    features = {"image": Image(8, crop="random"), "i": Fixed("int64")}
    dataset = Dataset(tmp_path, features).filter(lambda record: record["image"].mean() > 128)
    images = [dataset[0]["image"] for _ in range(30)]
    assert min(image.mean() for image in images) > 128
    assert len({image.tobytes() for image in images}) > 5


def test_saved_records_satisfy_the_predicate(tmp_path, draw_number):
    report = create_scored_records(draw_number).filter(has_high_score).save(tmp_path / "x")
    scores = Dataset(tmp_path)[:]["score"]
    assert len(scores) == report["records"]
    assert scores.min() > 0.5


@pytest.mark.parametrize(
    "select_by_position",
    [
        lambda dataset: dataset.distribute(1, 2),
        lambda dataset: dataset.cache().distribute(1, 2),
        lambda dataset: dataset.shard(2, 0),
        lambda dataset: dataset.split({"train": 0.5, "val": 0.5})["val"],
        lambda dataset: dataset.sample(np.ones(len(dataset))),
    ],
)
@pytest.mark.parametrize("random_function", ["map", "predicate"])
def test_positions_of_a_nondeterministic_selection_are_rejected(
    draw_number, select_by_position, random_function
):
    if random_function == "map":
        dataset = create_scored_records(draw_number).filter(has_high_score)
    else:
        dataset = create_range(200).filter(lambda record: draw_number() < 0.5)
    with pytest.raises(UsageError, match="selects other elements"):
        list(select_by_position(dataset))


def test_random_values_with_a_deterministic_selection_are_distributed(draw_number):
    dataset = create_scored_records(draw_number).filter(lambda record: record["i"] % 4)
    ids = [i for rank in range(2) for i in get_ids(dataset.distribute(rank, 2))]
    assert sorted(ids) == [i for i in range(200) if i % 4]


def test_epoch_that_is_empty_by_chance_does_not_end_a_repeat():
    scored = create_range(2).map(lambda record, rng: {"score": rng.random()})
    rare = scored.filter(lambda record: record["score"] > 0.8)
    assert len(list(itertools.islice(rare.repeat(), 50))) == 50
    assert 20 < len(rare.repeat(100)) < 60


def reject_all(record):
    return False


@pytest.mark.parametrize(
    "build_pipeline",
    [
        lambda dataset: dataset.repeat().filter(reject_all),
        lambda dataset: dataset.filter(reject_all).repeat(),
        lambda dataset: dataset.shuffle().repeat().filter(reject_all).distribute(1, 2),
        lambda dataset: dataset.flat_map(lambda record: []).repeat(),
        lambda dataset: Dataset.mix([dataset.repeat()] * 2, [1, 9]).filter(reject_all),
        lambda dataset: Dataset.zip([dataset.repeat()] * 2).filter(reject_all),
        lambda dataset: Dataset.concatenate([dataset, dataset.repeat()]).filter(reject_all),
        lambda dataset: dataset.repeat().flat_map(lambda x: [x, x]).skip(1).filter(reject_all),
        lambda dataset: Dataset.mix([dataset.filter(reject_all).repeat(), dataset.repeat()]),
    ],
)
def test_infinite_pipeline_without_elements_raises(build_pipeline):
    with pytest.raises(UsageError, match="yields no element"):
        list(itertools.islice(build_pipeline(create_range(500)), 1000))


def test_infinite_mix_is_searched_to_the_end_of_the_rarest_input():
    rare = Dataset.from_arrays({"i": np.arange(-900, 0)}).repeat()
    mixed = Dataset.mix([create_range().repeat(), rare], [99, 1])
    assert next(iter(mixed.filter(lambda record: record["i"] == -1)))["i"] == -1


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_few_filtered_documents_fill_packed_rows(world_size, is_shuffled):
    def compute_fill_ratio(repeat_count):
        records = create_range(200).shuffle(seed=0) if is_shuffled else create_range(200)
        documents = records.repeat(repeat_count).filter(lambda record: record["i"] % 20 == 1)
        rows = documents.map(lambda record: {"tokens": np.ones(7, int)}).pack(
            {"tokens": 128}, window=128
        )
        return rows.distribute(world_size - 1, world_size).batch(30)[0]["tokens"].mean()

    assert compute_fill_ratio(None) >= compute_fill_ratio(1000)


def test_nondeterministic_filter_on_compressed_shards(tmp_path, draw_number):
    records = Dataset(write_numbered_shards(tmp_path, [900, 900], compressed=True))
    dataset = records.map(lambda record: {"score": draw_number()}).filter(has_high_score)
    for _ in range(2):
        assert all(map(has_high_score, dataset))
