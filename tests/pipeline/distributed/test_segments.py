"""Infinite data-dependent pipelines: each rank scans only its segments, and can be resumed."""

import collections
import gc
import itertools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.datasets import create_range, get_ids
from support.shards import write_numbered_shards

from recordio import Dataset, Fixed, UsageError
from recordio.pipeline.indexing.output_index import OutputIndex
from recordio.shards.shard import Shard

# The state key that stores a rank's segment offsets.
SEGMENT_OFFSETS_KEY = "lane"


def add_unique_tokens(record, rng):
    """Return `record` with 1 to 7 copies of a token that is unique to this record and epoch."""
    return {"i": record["i"], "tokens": np.full(1 + record["i"] % 7, rng.integers(1, 2**62))}


def expand_record(record):
    """Return 0 to 2 records, with distinct tokens."""
    return [{"tokens": record["tokens"] + offset} for offset in range(record["i"] % 3)]


def pack_unique_tokens(dataset):
    return dataset.map(add_unique_tokens).pack({"tokens": 16}, window=10)


PIPELINES = {
    "repeat, pack": lambda source: pack_unique_tokens(source.repeat()),
    "pack, repeat": lambda source: pack_unique_tokens(source).repeat(),
    "filter": lambda source: (
        source.map(add_unique_tokens).filter(lambda record: record["i"] % 3).repeat()
    ),
    "flat_map": lambda source: source.map(add_unique_tokens).flat_map(expand_record).repeat(),
    "buffer shuffle": lambda source: pack_unique_tokens(source).shuffle(5).repeat(),
    "bucket": lambda source: (
        source.map(add_unique_tokens).bucket_by_length("tokens", [4], 1).repeat()
    ),
}


def get_first_tokens(elements):
    """Return the first token of each element, which identifies the element."""
    return [int(np.ravel(element["tokens"])[0]) for element in elements]


# Resuming


def check_world_size_changes(directory, pipeline_name, runs):
    """Assert that `runs`, each resumed from the previous one, neither omit nor repeat elements.

    Each run is a pair of a world size and a step count. After a final run of 250 steps on one
    rank, the first 150 elements of an uninterrupted run must all have been read.
    """

    def create_dataset(rank, world_size):
        source = Dataset(directory).shuffle_shards()
        return PIPELINES[pipeline_name](source).distribute(rank, world_size)

    states = None
    tokens = []
    for world_size, step_count in (*runs, (1, 250)):
        iterators = [iter(create_dataset(rank, world_size)) for rank in range(world_size)]
        for iterator in iterators:
            if states:
                iterator.load_state_dict(states)
            tokens += get_first_tokens(itertools.islice(iterator, step_count))
        states = json.loads(json.dumps([iterator.state_dict() for iterator in iterators]))
    reference_tokens = get_first_tokens(create_dataset(0, 1).take(900))
    assert len(set(tokens)) == len(tokens)
    assert set(reference_tokens[:150]) <= set(tokens)
    assert set(tokens) <= set(reference_tokens)


@pytest.mark.parametrize(
    ("pipeline_name", "is_compressed"),
    [("repeat, pack", False), ("filter", False), ("buffer shuffle", True)],
)
def test_world_size_change_neither_omits_nor_repeats_elements(
    tmp_path, pipeline_name, is_compressed
):
    write_numbered_shards(tmp_path, [20, 13, 9], is_compressed)
    check_world_size_changes(tmp_path, pipeline_name, runs=[(3, 4), (2, 5)])


@pytest.mark.slow
@settings(max_examples=25)
@given(
    pipeline_name=st.sampled_from(list(PIPELINES)),
    runs=st.lists(st.tuples(st.integers(1, 4), st.integers(0, 25)), min_size=1, max_size=3),
    is_compressed=st.booleans(),
)
def test_random_world_size_changes_neither_omit_nor_repeat_elements(
    tmp_path_factory, pipeline_name, runs, is_compressed
):
    directory = write_numbered_shards(tmp_path_factory.mktemp("shards"), [20, 13, 9], is_compressed)
    check_world_size_changes(directory, pipeline_name, runs)


@pytest.mark.parametrize("world_size", [None, 1, 3])
@pytest.mark.parametrize("pipeline_name", PIPELINES)
def test_resume_at_every_step_yields_remaining_elements(pipeline_name, world_size):
    dataset = PIPELINES[pipeline_name](create_range(23).shuffle())
    if world_size is not None:
        dataset = dataset.distribute(world_size - 1, world_size)
    iterator = iter(dataset)
    states = []
    expected = []
    for _ in range(30):
        states.append(iterator.state_dict())
        expected += get_first_tokens([next(iterator)])
    for step, state in enumerate(states):
        resumed_iterator = iter(dataset).load_state_dict(state)
        assert get_first_tokens(itertools.islice(resumed_iterator, 30 - step)) == expected[step:]


def test_states_of_wrong_ranks_or_different_steps_are_rejected():
    dataset = PIPELINES["repeat, pack"](create_range())
    state = iter(dataset.distribute(0, 2)).state_dict()
    with pytest.raises(UsageError, match="rank 0.*rank 1"):
        iter(dataset.distribute(1, 2)).load_state_dict(state)
    with pytest.raises(UsageError, match="rank 0.*list"):
        iter(dataset.distribute(0, 3)).load_state_dict(state)
    with pytest.raises(UsageError, match="step"):
        iter(dataset.distribute(0, 3)).load_state_dict([state, state | {"position": 1}])


@pytest.mark.parametrize("pipeline_name", ["repeat, pack", "filter"])
def test_state_without_segment_offsets_resumes_on_another_rank(pipeline_name):
    def create_iterator(rank):
        return iter(PIPELINES[pipeline_name](create_range()).distribute(rank, 2))

    iterators = [create_iterator(rank) for rank in range(2)]
    for iterator in iterators:
        list(itertools.islice(iterator, 29))
    state = iterators[0].state_dict()
    assert SEGMENT_OFFSETS_KEY in state
    del state[SEGMENT_OFFSETS_KEY]
    resumed_iterator = create_iterator(1).load_state_dict(state)
    np.testing.assert_array_equal(next(resumed_iterator)["tokens"], next(iterators[1])["tokens"])


# The amount of input that a rank scans


def track_calls(function):
    """Return a wrapper of `function`, and a list to which each call appends the record's id."""
    called_ids = []

    def call_function(record):
        called_ids.append(record["i"])
        return function(record)

    return call_function, called_ids


def create_tokens(record):
    return {"tokens": np.ones(1 + record["i"] % 99, int)}


@pytest.mark.parametrize("repeats_before_pack", [False, True])
def test_rank_tokenizes_only_assigned_records(repeats_before_pack):
    tokenize, tokenized_ids = track_calls(create_tokens)
    source = create_range(100_000).shuffle()
    if repeats_before_pack:
        dataset = source.repeat().map(tokenize).pack({"tokens": 512})
    else:
        dataset = source.map(tokenize).pack({"tokens": 512}).repeat()
    batches = itertools.islice(dataset.distribute(3, 8).batch(8).options(prefetch=2), 125)
    packed_record_count = sum(batch["tokens_segment_ids"].max(axis=1).sum() for batch in batches)
    assert len(tokenized_ids) <= 1.3 * packed_record_count


@pytest.mark.parametrize("is_distributed", [False, True])
def test_resume_does_not_scan_earlier_segments(is_distributed):
    tokenize, tokenized_ids = track_calls(create_tokens)
    dataset = create_range(5000).repeat().map(tokenize).pack({"tokens": 512}, window=100)
    if is_distributed:
        dataset = dataset.distribute(1, 2)
    dataset = dataset.batch(8).options(prefetch=1)
    with iter(dataset) as iterator:
        list(itertools.islice(iterator, 200))
    tokenized_ids.clear()
    next(iter(dataset).load_state_dict(iterator.state_dict()))
    assert len(tokenized_ids) <= 3 * 1024


def test_rank_filters_only_assigned_records_of_sorted_data():
    # The predicate accepts one record in 8: the first 100 of each block of 800.
    predicate, tested_ids = track_calls(lambda record: record["i"] % 800 < 100)
    dataset = create_range(6400).filter(predicate).repeat().distribute(5, 8).options(prefetch=8)
    record_ids = get_ids(itertools.islice(dataset, 1000))
    assert len(tested_ids) < 2.5 * 8 * len(record_ids)
    assert len({record_id // 800 for record_id in record_ids}) > 2


def test_rank_filters_only_assigned_records_before_batched_map():
    def create_batch_tokens(batch):
        return {"tokens": np.ones((len(batch["i"]), 8), int)}

    predicate, tested_ids = track_calls(lambda record: record["i"] % 9)
    batches = create_range(50_000).repeat().filter(predicate).batch(100)
    dataset = batches.map(create_batch_tokens).unbatch().pack({"tokens": 64})
    list(itertools.islice(dataset.distribute(3, 8).options(prefetch=8), 1000))
    # 1,000 rows contain 8,000 records, which the predicate selects from 9,000.
    assert len(tested_ids) < 1.5 * 9000


def test_rank_opens_only_assigned_compressed_shards(tmp_path, monkeypatch):
    directory = write_numbered_shards(tmp_path, [1000] * 16, compressed=True)
    source = Dataset(directory, {"i": Fixed("int64")})
    len(source)  # Counting opens every shard, so it precedes the patch.
    dataset = source.shuffle_shards().repeat().map(add_unique_tokens)
    dataset = dataset.pack({"tokens": 64}, window=250)
    opened_paths = set()
    original_iter_events = Shard.iter_events

    def record_and_iter_events(shard, *arguments, **options):
        opened_paths.add(shard.path)
        return original_iter_events(shard, *arguments, **options)

    monkeypatch.setattr(Shard, "iter_events", record_and_iter_events)
    list(itertools.islice(dataset.distribute(2, 4).options(prefetch=2), 150))
    assert 0 < len(opened_paths) <= 5


def test_indexes_of_consumed_segments_are_released():
    dataset = create_range().repeat().flat_map(lambda record: [record])
    iterator = iter(dataset.batch(500).options(prefetch=1))
    collections.deque(itertools.islice(iterator, 200), maxlen=0)
    gc.collect()
    assert sum(type(instance) is OutputIndex for instance in gc.get_objects()) < 50


# Segments with few or no outputs


def add_mostly_short_tokens(record):
    """Return `record` with 50 tokens, or with 300 for one record in 200."""
    token_count = 300 if record["i"] % 200 == 0 else 50
    return {"i": record["i"], "tokens": np.ones(token_count, int)}


def test_incomplete_batch_of_rare_bucket_is_padded_instead_of_dropped():
    source = create_range(4096).map(add_mostly_short_tokens)
    dataset = source.bucket_by_length("tokens", [100], 32, drop_remainder=True).repeat()
    batches = list(dataset.distribute(0, 1).take(129))
    assert {len(batch["i"]) for batch in batches} == {32}
    valid_ids = np.concatenate([batch["i"][batch["_valid"]] for batch in batches])
    assert sorted(valid_ids) == list(range(4096))


def test_pack_fills_rows_after_selective_filter():
    source = create_range(90_000).shuffle().repeat().filter(lambda record: record["i"] % 50 == 1)
    batch = source.map(add_mostly_short_tokens).pack({"tokens": 2000}).batch(60)[0]
    assert (batch["tokens"] > 0).mean() > 0.95


def test_repeat_of_empty_source_is_empty():
    dataset = create_range(5).take(0).flat_map(list).repeat()
    assert list(dataset) == []
    assert list(dataset.distribute(1, 2)) == []


@pytest.mark.parametrize(
    ("method_name", "drop_all_elements"),
    [
        ("windows", lambda dataset: dataset.windows(9)),
        ("flat_map", lambda dataset: dataset.flat_map(lambda record: []).distribute(0, 2).batch(2)),
        ("filter", lambda dataset: dataset.map(dict).filter(lambda record: False)),
    ],
)
def test_infinite_pipeline_without_output_raises(method_name, drop_all_elements):
    episodes = Dataset.from_arrays({"x": np.arange(120).reshape(40, 3)})
    with pytest.raises(UsageError, match=f"(?=.*{method_name}).*infinite"):
        next(iter(drop_all_elements(episodes.shuffle().repeat())))


def test_infinite_pipeline_scans_complete_epoch_for_first_output():
    source = create_range(70_000).repeat()
    dataset = source.flat_map(lambda record: [7] if record["i"] == 69_999 else [])
    assert next(iter(dataset)) == 7
