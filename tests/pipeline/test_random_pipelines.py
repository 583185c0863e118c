"""Property tests on random pipelines.

A pipeline is a source and a list of steps. A step is the name of a transformation and an integer
argument. The reference model of a dataset is the list of its ids, with a nested list per batch.
"""

import itertools
import random

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from support.datasets import create_range, get_ids
from support.frames import flip_bit
from support.shards import write_numbered_shards

from recordio import DataError, Dataset, UsageError
from recordio.pipeline.stages.shuffle import Shuffle

ROW_CAPACITY = 5  # of pack(), in tokens
BUCKET_BOUNDARY = 3

SHUFFLE_STEPS = ["shuffle", "buffer_shuffle"]
BATCH_STEPS = ["batch", "batch_drop_remainder"]
REGROUPING_STEPS = ["flat_map", "unbatch", "windows", "pack", "bucket", "zip", "sample"]
VALUE_PRESERVING_STEPS = [*SHUFFLE_STEPS, "batch", "filter", "flat_map", "cache", "concatenate"]


def create_step_strategy(names, min_argument, max_argument):
    return st.tuples(st.sampled_from(names), st.integers(min_argument, max_argument))


def create_steps_strategy(*names):
    return st.lists(create_step_strategy(names, 1, 4), max_size=4)


ANY_STEP = st.one_of(
    create_step_strategy(["take", "skip", "repeat"], 0, 4),
    create_step_strategy(["take", "skip"], 0, 40),
    create_step_strategy(["batch", "shard", "filter", "select", "buffer_shuffle"], 1, 5),
    create_step_strategy(["batch_drop_remainder", "map", "cache", "shuffle"], 1, 3),
    create_step_strategy(["concatenate"], 0, 4),
    create_step_strategy(REGROUPING_STEPS, 1, 4),
    create_step_strategy(REGROUPING_STEPS, 1, 4),  # listed twice, to be drawn twice as often
)
PIPELINE_STRATEGIES = {
    "shard_sizes": st.lists(st.integers(0, 12), min_size=1, max_size=5),
    "is_compressed": st.booleans(),
    "interleave_arguments": st.tuples(st.integers(1, 3), st.integers(1, 3)),
    "steps": st.lists(ANY_STEP, max_size=5),
}


def create_tokens(record_id):
    return [int(record_id) + offset for offset in range(1 + record_id % 4)]


def simulate_interleave(shards, cycle_length, block_length):
    unopened_shards = [iter(shard) for shard in shards]
    slots = [None] * cycle_length
    while unopened_shards or any(slots):
        for index in range(cycle_length):
            if slots[index] is None and unopened_shards:
                slots[index] = unopened_shards.pop(0)
            block = list(itertools.islice(slots[index] or (), block_length))
            if len(block) < block_length:
                slots[index] = None
            yield from block


def simulate_windows(ids, window_length):
    """Yield the sum of the tokens of each window."""
    for tokens in map(create_tokens, ids):
        for start in range(len(tokens) - window_length + 1):
            yield sum(tokens[start : start + window_length])


def simulate_pack(ids, window_length):
    """Yield the sum of the tokens of each row, for first-fit-decreasing packing."""
    for start in range(0, len(ids), window_length):
        documents = enumerate(map(create_tokens, ids[start : start + window_length]))
        rows = {}  # by the index of their first document
        for index, tokens in sorted(documents, key=lambda item: -len(item[1])):
            for row in rows.values():
                if len(row) + len(tokens) <= ROW_CAPACITY:
                    row.extend(tokens)
                    break
            else:
                rows[index] = tokens
        yield from (sum(rows[index]) for index in sorted(rows))


def simulate_buckets(ids, batch_size):
    """Yield the sum of the ids of each batch of bucket_by_length()."""
    buckets = [], []
    for record_id in ids:
        bucket = buckets[len(create_tokens(record_id)) >= BUCKET_BOUNDARY]
        bucket.append(record_id)
        if len(bucket) == batch_size:
            yield sum(bucket)
            bucket.clear()
    yield from (sum(bucket) for bucket in buckets if bucket)


def apply_regrouping_step(dataset, ids, name, count):
    """Return the dataset and model after a step on unbatched elements.

    Each result is reduced to one id again, so that any step can follow.
    """

    def add_tokens(record):
        return {"i": record["i"], "tokens": np.array(create_tokens(record["i"]))}

    def sum_tokens(element):
        return {"i": np.sum(element["tokens"])}

    documents = dataset.map(add_tokens)
    if name == "flat_map":
        copies = dataset.flat_map(lambda record: [record] * (record["i"] % (count + 1)))
        return copies, [record_id for record_id in ids for _ in range(record_id % (count + 1))]
    if name == "windows":
        return documents.windows(count).map(sum_tokens), list(simulate_windows(ids, count))
    if name == "pack":
        rows = documents.pack({"tokens": ROW_CAPACITY}, window=2 * count)
        return rows.map(sum_tokens), list(simulate_pack(ids, 2 * count))
    if name == "bucket":
        batches = documents.bucket_by_length("tokens", [BUCKET_BOUNDARY], count)
        sums = batches.map(lambda batch: {"i": np.sum(batch["i"], keepdims=True)})
        return sums.unbatch(), list(simulate_buckets(ids, count))
    if name == "zip":
        pairs = Dataset.zip([dataset, create_range(count).repeat()])
        sums = pairs.map(lambda pair: {"i": pair[0]["i"] + pair[1]["i"]})
        return sums, [record_id + index % count for index, record_id in enumerate(ids)]
    properties = dataset._root.properties
    has_fixed_order = properties.cardinality.has_constant_length and not (
        properties.cardinality.is_repeated or properties.ordering.is_reshuffled
    )
    if name == "sample" and ids and has_fixed_order:
        position = count % len(ids)
        weights = np.arange(len(ids)) == position
        return dataset.sample(weights, count=count), [ids[position]] * count
    return dataset, ids


def apply_step(dataset, ids, batch_depth, name, count):
    """Return the dataset, model and batch depth after a step. An inapplicable step is ignored."""
    if name == "unbatch" and batch_depth:
        return dataset.unbatch(), [row for batch in ids for row in batch], batch_depth - 1
    if name in REGROUPING_STEPS:
        if not batch_depth:
            dataset, ids = apply_regrouping_step(dataset, ids, name, count)
        return dataset, ids, batch_depth
    if name in BATCH_STEPS:
        has_unequal_batches = batch_depth and len({np.shape(batch) for batch in ids}) > 1
        if has_unequal_batches or batch_depth > 1:
            return dataset, ids, batch_depth
        drop_remainder = name == "batch_drop_remainder"
        batches = [ids[start : start + count] for start in range(0, len(ids), count)]
        if drop_remainder:
            batches = [batch for batch in batches if len(batch) == count]
        return dataset.batch(count, drop_remainder), batches, batch_depth + 1
    if name == "select":
        positions = [index * 7 % len(ids) for index in range(count)] if ids else []
        return dataset.select(positions), [ids[position] for position in positions], batch_depth
    transformations = {
        "take": lambda: (dataset.take(count), ids[:count]),
        "skip": lambda: (dataset.skip(count), ids[count:]),
        "repeat": lambda: (dataset.repeat(count), ids * count),
        "shard": lambda: (dataset.shard(count, count // 2), ids[count // 2 :: count]),
        "filter": lambda: (
            dataset.filter(lambda element: np.sum(element["i"]) % count == 0),
            [value for value in ids if np.sum(value) % count == 0],
        ),
        "map": lambda: (
            dataset.map(lambda element: {"i": element["i"] + count}),
            [(np.array(value) + count).tolist() for value in ids],
        ),
        "cache": lambda: (dataset.cache(), ids),
        "concatenate": lambda: (
            Dataset.concatenate([dataset.take(count), dataset]),
            ids[:count] + ids,
        ),
    }
    return *transformations[name](), batch_depth


def get_buffer_size(name, count):
    return count if name == "buffer_shuffle" else None


def apply_fixed_shuffle(dataset, ids, name, count):
    """Return the dataset and model after a shuffle that has the same order in every epoch."""
    options = {"buffer_size": get_buffer_size(name, count), "seed": count, "reshuffle": False}
    # Shuffling a range reveals the order, which also depends on the number of earlier shuffles.
    positions = create_range(len(ids))
    for stage in dataset._root.list_stages():
        if isinstance(stage, Shuffle):
            positions = positions.shuffle(1)
    shuffled_ids = [ids[position] for position in get_ids(positions.shuffle(**options))]
    return dataset.shuffle(**options), shuffled_ids


def apply_steps(dataset, steps):
    """Apply each of `steps` that needs no model, and leave the elements unbatched."""
    for name, count in steps:
        if name in SHUFFLE_STEPS:
            dataset = dataset.shuffle(get_buffer_size(name, count), seed=count)
        elif name in BATCH_STEPS:
            dataset = dataset.batch(count, name == "batch_drop_remainder").unbatch()
        elif name not in ("select", "skip"):
            dataset, _, _ = apply_step(dataset, [], 0, name, count)
    return dataset


def apply_record_steps(dataset, steps):
    """Like `apply_steps`, but ignore batches, and pass no seed, which would restart the epochs."""
    for name, count in steps:
        if name in SHUFFLE_STEPS:
            dataset = dataset.shuffle(get_buffer_size(name, count))
        elif name not in BATCH_STEPS:
            dataset = apply_steps(dataset, [(name, count)])
    return dataset


@given(**PIPELINE_STRATEGIES)
def test_pipeline_matches_the_reference_model(
    tmp_path_factory, shard_sizes, is_compressed, interleave_arguments, steps
):
    directory = write_numbered_shards(tmp_path_factory.mktemp("shards"), shard_sizes, is_compressed)
    dataset = Dataset(directory).interleave(*interleave_arguments)
    shard_bounds = itertools.pairwise(itertools.accumulate(shard_sizes, initial=0))
    shards = [range(start, stop) for start, stop in shard_bounds]
    expected_ids = list(simulate_interleave(shards, *interleave_arguments))
    batch_depth = 0
    for name, count in steps:
        if name in SHUFFLE_STEPS:
            dataset, expected_ids = apply_fixed_shuffle(dataset, expected_ids, name, count)
        else:
            dataset, expected_ids, batch_depth = apply_step(
                dataset, expected_ids, batch_depth, name, count
            )
    assert get_ids(iter(dataset)) == expected_ids
    assert get_ids(dataset.options(threads=1)) == expected_ids
    assert len(dataset) == len(expected_ids)
    if expected_ids:
        for position in (-1, len(expected_ids) // 2):
            assert get_ids([dataset[position]]) == [expected_ids[position]]


@given(**PIPELINE_STRATEGIES)
def test_pipeline_resumes_at_every_position(
    tmp_path_factory, shard_sizes, is_compressed, interleave_arguments, steps
):
    def create_dataset(compressed):
        directory = write_numbered_shards(
            tmp_path_factory.mktemp("shards"), shard_sizes, compressed
        )
        dataset = Dataset(directory).shuffle_shards().interleave(*interleave_arguments)
        batch_depth = 0
        for name, count in steps:
            if name in SHUFFLE_STEPS:
                dataset = dataset.shuffle(get_buffer_size(name, count))
            elif name != "select" and not (batch_depth and name in BATCH_STEPS):
                dataset, _, batch_depth = apply_step(dataset, [], batch_depth, name, count)
        return dataset.map(dict).shuffle(1, reshuffle=False).take(14)

    dataset = create_dataset(is_compressed)
    iterator = iter(dataset)
    states = [iterator.state_dict()]
    ids = []
    for element in iterator:
        ids += get_ids([element])
        states.append(iterator.state_dict())
    assert ids == get_ids(iter(create_dataset(not is_compressed)))
    for position, state in enumerate(states):
        resumed_iterator = iter(dataset.options(threads=1 + position % 3)).load_state_dict(state)
        assert get_ids(resumed_iterator) == ids[position:]


EPOCH_ACTIONS = st.lists(
    st.sampled_from(["rebuild", "peek", "index", "set_epoch", "resume"]), max_size=3
)


@given(**PIPELINE_STRATEGIES, actions_by_epoch=st.lists(EPOCH_ACTIONS, min_size=2, max_size=3))
def test_ranks_partition_the_same_epoch_after_any_action_between_epochs(
    tmp_path_factory, shard_sizes, is_compressed, interleave_arguments, steps, actions_by_epoch
):
    shard_sizes = [*shard_sizes, 9]
    directory = write_numbered_shards(tmp_path_factory.mktemp("shards"), shard_sizes, is_compressed)

    def create_pipeline(source):
        dataset = source.shuffle_shards().interleave(*interleave_arguments)
        dataset = dataset.select([*range(sum(shard_sizes)), 1, 1])
        dataset = apply_record_steps(dataset, steps)
        return dataset.map(lambda record, rng: {**record, "draw": rng.random()})

    def create_rank_datasets(sources):
        return [create_pipeline(source).distribute(rank, 2) for rank, source in enumerate(sources)]

    def read_valid_rows(dataset):
        return [(record["i"], record["draw"]) for record in dataset if record.get("_valid", True)]

    sources = [Dataset(directory), Dataset(directory)]
    reference_dataset = create_pipeline(Dataset(directory))
    rank_datasets = create_rank_datasets(sources)
    epoch = 0
    for actions in actions_by_epoch:
        for action in actions:
            if action == "rebuild":
                rank_datasets = create_rank_datasets(sources)
            elif action == "set_epoch":
                epoch += 3
                for source in sources:
                    source.set_epoch(epoch)
            elif action == "resume":
                state = iter(create_rank_datasets(sources)[0]).state_dict() | {"pass": epoch}
                sources = [Dataset(directory), Dataset(directory)]
                rank_datasets = create_rank_datasets(sources)
                for dataset in rank_datasets:
                    iter(dataset).load_state_dict(state)
                epoch += 1
            elif len(rank_datasets[0]) > 1:
                if action == "peek":
                    next(iter(rank_datasets[0]))
                else:
                    rank_datasets[0][1]
        reference_dataset.set_epoch(epoch)
        rows = read_valid_rows(rank_datasets[0]) + read_valid_rows(rank_datasets[1])
        assert sorted(rows) == sorted(read_valid_rows(reference_dataset))
        assert len({draw for _, draw in rows}) == len(rows)  # also for duplicates of a record
        epoch += 1


# The world size of a training run, and the number of batches after which it saves its state.
INTERRUPTED_RUN = st.tuples(st.integers(1, 4), st.integers(0, 4))


@given(**PIPELINE_STRATEGIES, runs=st.lists(INTERRUPTED_RUN, min_size=1, max_size=3))
def test_pipeline_resumes_with_another_world_size(
    tmp_path_factory, shard_sizes, is_compressed, interleave_arguments, steps, runs
):
    shard_sizes = [*shard_sizes, 9]
    directory = write_numbered_shards(tmp_path_factory.mktemp("shards"), shard_sizes, is_compressed)

    def create_dataset():
        source = Dataset(directory).shuffle_shards().interleave(*interleave_arguments)
        return apply_record_steps(source, steps)

    state = None
    ids = []
    for world_size, batch_count in (*runs, (2, None)):
        iterators = [
            iter(create_dataset().distribute(rank, world_size).batch(2))
            for rank in range(world_size)
        ]
        batches_by_rank = []
        for iterator in iterators:
            if state:
                iterator.load_state_dict(state)
            batches_by_rank.append(list(itertools.islice(iterator, batch_count)))
        assert len(set(map(len, batches_by_rank))) == 1
        for batch in itertools.chain.from_iterable(batches_by_rank):
            ids.extend(batch["i"][batch["_valid"]])
        state = iterators[-1].state_dict()
    assert sorted(ids) == sorted(get_ids(create_dataset()))


@settings(max_examples=50)
@given(
    **PIPELINE_STRATEGIES,
    later_steps=create_steps_strategy(*VALUE_PRESERVING_STEPS, "repeat", "take"),
    seed=st.integers(0, 99),
    calls_len=st.booleans(),
)
def test_filter_after_a_nondeterministic_map_yields_only_matching_elements(
    tmp_path_factory,
    shard_sizes,
    is_compressed,
    interleave_arguments,
    steps,
    later_steps,
    seed,
    calls_len,
):
    shard_sizes = [*shard_sizes, 60]
    directory = write_numbered_shards(tmp_path_factory.mktemp("shards"), shard_sizes, is_compressed)
    inputs = apply_steps(Dataset(directory).interleave(*interleave_arguments), steps)
    draw_bits = random.Random(seed).getrandbits
    random_values = inputs.map(lambda record: {"i": 2 * record["i"] + draw_bits(1)})
    dataset = apply_steps(random_values.filter(lambda record: record["i"] % 2), later_steps)
    for _ in range(3):
        length = len(dataset) if calls_len else None
        values = get_ids(iter(dataset))
        assert all(value % 2 for value in values)
        assert length in (None, len(values))


@given(
    shard_sizes=st.lists(st.integers(3, 12), min_size=1, max_size=3),
    interleave_arguments=PIPELINE_STRATEGIES["interleave_arguments"],
    steps=create_steps_strategy(*SHUFFLE_STEPS, "repeat", "shard", "batch", "flat_map", "cache"),
    offset=st.integers(30, 80),
    zeroed_count=st.sampled_from([0, 0, 40, 70]),
)
def test_zip_over_a_corrupt_input_is_aligned_or_raises(
    tmp_path_factory, shard_sizes, interleave_arguments, steps, offset, zeroed_count
):
    directories = [
        write_numbered_shards(tmp_path_factory.mktemp("shards"), shard_sizes) for _ in range(2)
    ]
    path = min(directories[0].iterdir())
    data = flip_bit(path.read_bytes(), offset)
    corrupt_data = data[:offset] + bytes(zeroed_count) + data[offset + zeroed_count :]
    path.write_bytes(corrupt_data[: len(data)])
    inputs = [
        Dataset(directory, on_error="skip").interleave(*interleave_arguments)
        for directory in directories
    ]
    pairs = Dataset.zip([apply_steps(dataset, steps) for dataset in inputs])
    try:
        for left, right in pairs:
            assert left["i"] == right["i"]
    except DataError as error:
        assert error.kind == "alignment"


REJECTED_IDS = st.sets(st.integers(0, 30), max_size=4)


@settings(max_examples=80)
@given(
    **PIPELINE_STRATEGIES
    | {"steps": create_steps_strategy(*VALUE_PRESERVING_STEPS, "shard", "windows", "pack", "zip")},
    old_rejected_ids=REJECTED_IDS,
    new_rejected_ids=REJECTED_IDS,
    position=st.integers(1, 20),
)
def test_resume_with_a_changed_predicate_is_consistent_or_raises(
    tmp_path_factory,
    shard_sizes,
    is_compressed,
    interleave_arguments,
    steps,
    old_rejected_ids,
    new_rejected_ids,
    position,
):
    shard_sizes = [*shard_sizes, 20]
    directory = write_numbered_shards(tmp_path_factory.mktemp("shards"), shard_sizes, is_compressed)

    def create_iterator(rejected_ids):
        records = Dataset(directory).interleave(*interleave_arguments)
        dataset = apply_steps(records.filter(lambda record: record["i"] not in rejected_ids), steps)
        dataset.set_epoch(0)
        return iter(dataset)

    iterator = create_iterator(old_rejected_ids)
    consumed_ids = get_ids(itertools.islice(iterator, position))
    try:
        resumed_iterator = create_iterator(new_rejected_ids).load_state_dict(iterator.state_dict())
    except UsageError:
        assert old_rejected_ids != new_rejected_ids
    else:
        expected_ids = get_ids(create_iterator(new_rejected_ids))
        assert consumed_ids + get_ids(resumed_iterator) == expected_ids
