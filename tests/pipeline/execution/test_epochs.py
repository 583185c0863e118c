"""The epoch number of each iteration, and the orders and random crops that depend on it."""

import itertools
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.datasets import create_range, get_flat_ids, get_ids
from support.files import write_file
from support.frames import encode_frames
from support.images import create_image
from support.paths import SAMPLE_DATA
from support.protobuf_messages import serialize_example
from support.shards import write_numbered_shards

from recordio import Dataset, Fixed, Image, UsageError
from recordio.pipeline.execution.epochs import EPOCH_REGISTRY


def read_epoch_ids(dataset, epoch):
    dataset.set_epoch(epoch)
    return get_ids(dataset)


@pytest.fixture
def random_crop_dataset(tmp_path):
    """Four records in `tmp_path`, whose images are randomly cropped and flipped."""
    payloads = [serialize_example(image=create_image(), i=i) for i in range(4)]
    write_file(tmp_path / "x", encode_frames(payloads))
    return Dataset(tmp_path, {"image": Image(16, crop="random", flip=True), "i": Fixed("int64")})


@pytest.fixture
def expected_orders():
    """The ids of epochs 0, 1 and 2 of a shuffle with seed 0, which is the default."""
    return [read_epoch_ids(create_range().shuffle(seed=0), epoch) for epoch in range(3)]


# Advancing and setting the epoch


def test_consecutive_epochs_have_different_orders(expected_orders):
    assert expected_orders[0] != expected_orders[1]
    assert expected_orders[1] != expected_orders[2]


def test_pipeline_rebuilt_for_each_epoch_advances_the_epoch(expected_orders):
    source = create_range()
    shuffled = create_range().shuffle(seed=0)
    assert [get_flat_ids(shuffled.batch(4 + epoch)) for epoch in range(3)] == expected_orders
    assert [get_flat_ids(source.shuffle().batch(4)) for _ in range(3)] == expected_orders


def test_rebuilt_seeded_shuffle_restarts_at_epoch_zero(expected_orders):
    source = create_range()
    # Unseeded shuffles advance the epoch first, which must not affect the seeded ones.
    assert [get_flat_ids(source.shuffle().batch(4)) for _ in range(3)] == expected_orders
    seeded_orders = [get_flat_ids(source.shuffle(seed=0).batch(4)) for _ in range(3)]
    assert seeded_orders == [expected_orders[0]] * 3


def test_rebuilt_pipeline_yields_new_crops(random_crop_dataset):
    batches = [next(iter(random_crop_dataset.batch(4))) for _ in range(3)]
    assert len({batch["image"].tobytes() for batch in batches}) == 3


def test_set_epoch_propagates_to_derived_datasets():
    source = create_range()
    derived = source.shuffle(seed=3).options(threads=1).batch(5)
    mixed = Dataset.mix([create_range(), source], seed=1)
    source.set_epoch(7)
    expected = read_epoch_ids(create_range().shuffle(seed=3), 7)
    assert get_flat_ids(derived) == expected
    assert get_flat_ids(source.shuffle(seed=3).batch(5)) == expected
    assert get_flat_ids(derived) == read_epoch_ids(create_range().shuffle(seed=3), 8)
    assert iter(mixed).number == 7


def test_set_epoch_applies_to_unpickled_dataset():
    dataset = create_range().shuffle()
    for epoch in range(5):
        dataset.set_epoch(epoch)
    pickled_dataset = pickle.dumps(dataset)
    EPOCH_REGISTRY.__init__()  # Simulate a new process.
    unpickled_dataset = pickle.loads(pickled_dataset)
    unpickled_dataset.set_epoch(2)
    assert iter(unpickled_dataset).number == 2


def test_sibling_pipelines_count_epochs_independently():
    shuffled = create_range().shuffle()
    indexed_order = shuffled[:]["i"].tolist()
    left, right = shuffled.map(dict), shuffled.map(dict)
    for _ in range(3):
        assert get_ids(left) == get_ids(right)
    left.set_epoch(1)
    right.set_epoch(5)
    assert iter(left).number == 1
    assert iter(right).number == 5
    assert shuffled[:]["i"].tolist() == indexed_order


def test_manual_resume_with_skip_advances_epoch_of_input_dataset():
    dataset = create_range().shuffle().batch(5)
    dataset.set_epoch(1)
    remaining_ids = get_flat_ids(dataset.skip(2).map(dict))
    assert remaining_ids == read_epoch_ids(create_range().shuffle(), 1)[10:]
    assert get_flat_ids(dataset) == read_epoch_ids(create_range().shuffle(), 2)


@pytest.mark.parametrize("record_counts", [[7, 0, 1, 15, 2], [9]])
@pytest.mark.parametrize(
    "select_subset",
    [lambda dataset: dataset.shard(4, 1), lambda dataset: dataset.skip(8)],
    ids=["shard", "skip"],
)
def test_shuffle_shards_reorders_a_subset_in_each_epoch(tmp_path, record_counts, select_subset):
    subset = select_subset(Dataset(write_numbered_shards(tmp_path, record_counts, compressed=True)))
    dataset = subset.shuffle_shards().interleave(2)
    orders = {tuple(get_ids(dataset)) for _ in range(8)}
    for order in orders:
        assert sorted(order) == get_ids(subset)
    if len(record_counts) > 1:
        assert len(orders) > 1


# New datasets on the same data


def create_npy_dataset(directory):
    np.save(directory / "x.npy", np.arange(40))
    return Dataset.from_npy(directory / "x.npy")


SOURCES = {
    "shards": lambda directory: Dataset(write_numbered_shards(directory, [20, 20])),
    "arrays": lambda directory: create_range(),
    "npy": create_npy_dataset,
    "lines": lambda directory: Dataset.from_lines(SAMPLE_DATA / "labels.txt"),
    "files": lambda directory: Dataset.from_files(SAMPLE_DATA / "images/circle"),
    "images": lambda directory: Dataset.from_images(SAMPLE_DATA / "images", Image(4)),
}


@pytest.mark.parametrize("source_name", SOURCES)
@pytest.mark.parametrize(("seed", "order_count"), [(None, 3), (5, 1)])
def test_new_dataset_continues_epoch_count_unless_seeded(tmp_path, source_name, seed, order_count):
    orders = {repr(list(SOURCES[source_name](tmp_path).shuffle(seed=seed))) for _ in range(3)}
    assert len(orders) == order_count


@pytest.mark.usefixtures("random_crop_dataset")
def test_new_dataset_with_different_features_continues_epoch_count(tmp_path):
    def read_first_batch(image_size):
        features = {"image": Image(image_size, crop="random"), "i": Fixed("int64")}
        iterator = iter(Dataset(tmp_path, features).batch(4))
        return iterator.number, next(iterator)["image"].tobytes()

    epochs, images = zip(*map(read_first_batch, (16, 16, 24)), strict=True)
    assert epochs == (0, 1, 2)
    assert images[0] != images[1]


def test_dataset_in_another_directory_starts_at_epoch_zero(tmp_path):
    list(Dataset(write_numbered_shards(tmp_path / "a", [9])).shuffle())
    assert iter(Dataset(write_numbered_shards(tmp_path / "b", [9])).shuffle()).number == 0


def test_new_dataset_continues_after_set_epoch_and_after_resume():
    read_epoch_ids(create_range().shuffle(), 7)
    iterator = iter(create_range().shuffle())
    assert iterator.number == 8
    # A state stores the epoch under the key "pass".
    iter(create_range().shuffle()).load_state_dict(iterator.state_dict() | {"pass": 3})
    assert iter(create_range().shuffle()).number == 4


@pytest.mark.parametrize(("seed", "distinct_count"), [(None, 3), (5, 1)])
def test_seeded_map_restarts_only_on_new_source(seed, distinct_count):
    def draw_values(source):
        return tuple(source.map(lambda record, rng: rng.random(), seed=seed))

    assert len({draw_values(create_range()) for _ in range(3)}) == distinct_count
    source = create_range()
    assert len({draw_values(source) for _ in range(3)}) == 3


# Keeping ranks in the same epoch

RANK_ZERO_ACTIONS = ["peek", "peek and keep iterator", "evaluate", "index"]
ALL_RANK_ACTIONS = ["rebuild", "set_epoch", "break and set_epoch"]
EPOCH_ACTIONS = st.lists(st.sampled_from(RANK_ZERO_ACTIONS + ALL_RANK_ACTIONS), max_size=4)


@given(
    actions_by_epoch=st.lists(EPOCH_ACTIONS, min_size=1, max_size=4), has_duplicates=st.booleans()
)
def test_ranks_stay_in_same_epoch_after_extra_reads_on_rank_zero(actions_by_epoch, has_duplicates):
    EPOCH_REGISTRY.clear()
    indices = [*range(23), 3, 3] if has_duplicates else list(range(23))
    sources = [create_range(23).select(indices).shuffle() for _ in range(3)]

    def build_rank_datasets(batch_size):
        return [source.distribute(rank, 3).batch(batch_size) for rank, source in enumerate(sources)]

    def set_epoch_on_all_ranks(epoch):
        for source in sources:
            source.set_epoch(epoch)

    datasets = build_rank_datasets(batch_size=2)
    open_iterators = []
    epoch = 0
    for actions in actions_by_epoch:
        for action in actions:
            if action == "peek":
                next(iter(datasets[0]))
            elif action == "peek and keep iterator":
                open_iterators.append(iter(datasets[0]))
                next(open_iterators[-1])
            elif action == "evaluate":
                list(sources[0].batch(5))
            elif action == "index":
                datasets[0][1]
            elif action == "rebuild":
                datasets = build_rank_datasets(batch_size=3)
            elif action == "set_epoch":
                epoch += 5
                set_epoch_on_all_ranks(epoch)
            elif action == "break and set_epoch":
                for dataset in datasets:
                    assert len(list(itertools.islice(dataset, 2))) == 2
                epoch += 1
                set_epoch_on_all_ranks(epoch)
        ids_by_rank = [
            [record_id for batch in dataset for record_id in batch["i"][batch["_valid"]].tolist()]
            for dataset in datasets
        ]
        global_order = read_epoch_ids(create_range(23).select(indices).shuffle(), epoch)
        assert ids_by_rank == [global_order[rank::3] for rank in range(3)]
        epoch += 1


@pytest.mark.parametrize(
    "select_partition",
    [lambda dataset: dataset.distribute(0, 2), lambda dataset: dataset.shard(2, 0)],
    ids=["distribute", "shard"],
)
def test_peek_and_state_dict_do_not_advance_epoch_of_partition(select_partition):
    dataset = select_partition(create_range().shuffle())
    next(iter(dataset))
    iter(dataset).state_dict()
    assert iter(dataset.batch(5)).number == 0
    assert iter(dataset).number == 0


def test_reading_the_only_batch_advances_the_epoch():
    dataset = create_range().shuffle().distribute(0, 2).batch(25)
    assert len({tuple(next(iter(dataset))["i"]) for _ in range(20)}) == 20


def test_concurrent_iterators_use_different_epochs():
    dataset = create_range().shuffle().distribute(0, 2)
    assert any(left["i"] != right["i"] for left, right in zip(dataset, dataset, strict=True))


def test_repeated_peeks_yield_new_records_on_single_rank():
    dataset = create_range().shuffle()
    assert len({next(iter(dataset))["i"] for _ in range(40)}) > 10


def test_repeated_peeks_raise_on_multiple_ranks():
    dataset = create_range().shuffle().distribute(0, 2)
    with pytest.raises(UsageError, match=r"next\(iter\(dataset\)\)"):
        for _ in range(40):
            next(iter(dataset))


def create_rank_dataset(rank):
    """Return the five batches of one of two ranks."""
    return create_range(100).shuffle().distribute(rank, 2).batch(10)


@pytest.mark.parametrize("is_rebuilt", [False, True])
def test_iteration_after_abandoned_epoch_requires_set_epoch(is_rebuilt):
    datasets = [create_rank_dataset(0), create_rank_dataset(1)]
    list(itertools.islice(datasets[0], 3))
    if is_rebuilt:
        datasets[0] = create_rank_dataset(0)
    for _ in range(2):
        with pytest.raises(UsageError, match="set_epoch"):
            list(datasets[0])
    for dataset in datasets:
        dataset.set_epoch(0)
    assert sorted(get_flat_ids(datasets[0]) + get_flat_ids(datasets[1])) == list(range(100))


@pytest.mark.parametrize("prefetch", [1, None])
def test_reading_last_element_finishes_epoch_without_stop_iteration(prefetch):
    dataset = create_rank_dataset(0).options(prefetch=prefetch)
    assert len({str(get_ids(itertools.islice(dataset, 5))) for _ in range(4)}) == 4


@pytest.mark.parametrize(
    "create_dataset",
    [
        lambda: create_range().shuffle(),
        lambda: create_range().shuffle().distribute(0, 1),
        lambda: create_range().distribute(0, 2),
        lambda: create_range().shard(2, 0).shuffle(),
        lambda: create_range().shuffle().distribute(0, 2).take(3),
    ],
    ids=["not distributed", "one rank", "not shuffled", "shuffled after shard", "take"],
)
def test_abandoned_epoch_is_allowed_if_ranks_cannot_diverge(create_dataset):
    dataset = create_dataset()
    assert [len(list(itertools.islice(dataset, 3))) for _ in range(3)] == [3] * 3


# Randomness of elements that are read more than once


def test_each_read_of_same_record_yields_new_crop(random_crop_dataset):
    indices = [3] * 8
    for images in (
        [random_crop_dataset[index]["image"] for index in indices],
        random_crop_dataset[indices]["image"],
        [record["image"] for record in random_crop_dataset.__getitems__(indices)],
        [record["image"] for record in random_crop_dataset.select(indices)],
    ):
        assert len({image.tobytes() for image in images}) >= 7


def test_map_gets_new_rng_for_each_duplicate_index():
    for source in (
        create_range(),
        create_range().cache(),
        Dataset.mix([create_range(), create_range()]).batch(2),
    ):
        random_values = source.select([3] * 8).map(lambda element, rng: rng.random())
        assert len(set(random_values)) == 8


def test_zip_of_dataset_with_itself_yields_independent_crops(random_crop_dataset):
    for left, right in Dataset.zip([random_crop_dataset, random_crop_dataset]):
        assert left["i"] == right["i"]
        assert (left["image"] != right["image"]).any()


# Pipelines that would depend on the order of one epoch


def test_take_and_skip_of_same_shuffle_raise():
    shuffled = create_range().shuffle()
    # These three calls do not split the dataset, so they are allowed.
    shuffled.take(40)
    shuffled.take(40)
    shuffled.skip(7)
    with pytest.raises(UsageError, match=r"take\(40\).*skip\(40\).*split"):
        shuffled.map(dict).skip(40)
    with pytest.raises(UsageError, match=r"take\(40\).*skip\(45\).*split"):
        shuffled.skip(45)


def test_take_and_skip_of_shuffles_with_equal_seeds_raise():
    source = create_range()
    source.shuffle(seed=1).take(40)
    with pytest.raises(UsageError, match=r"take\(40\).*skip\(40\).*split"):
        source.shuffle(seed=1).skip(40)


def test_take_and_skip_of_separate_datasets_on_same_files_raise(tmp_path):
    Dataset(write_numbered_shards(tmp_path, [50])).shuffle().take(40)
    with pytest.raises(UsageError, match=r"take\(40\).*skip\(40\).*split"):
        Dataset(tmp_path).shuffle().skip(40)


def test_take_and_skip_partition_records_if_reshuffle_is_false():
    dataset = create_range().shuffle(reshuffle=False)
    assert sorted(get_ids(dataset.take(40)) + get_ids(dataset.skip(40))) == list(range(50))


@pytest.mark.parametrize(
    "shuffle",
    [Dataset.shuffle, Dataset.shuffle_shards, lambda dataset: dataset.shuffle(9, reshuffle=False)],
)
def test_zip_of_unseeded_shuffles_raises(shuffle):
    with pytest.raises(UsageError, match="seed="):
        Dataset.zip([shuffle(create_range()), shuffle(create_range()).map(dict)])
