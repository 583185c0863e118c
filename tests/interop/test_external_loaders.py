"""Datasets inside the loaders of other libraries: torch.utils.data.DataLoader and Grain."""

import time

import pytest
import torch
from support.datasets import create_range, get_flat_ids, get_ids
from support.files import write_file
from support.frames import encode_frames
from support.images import create_image
from support.protobuf_messages import serialize_example
from support.shards import write_numbered_shards
from torch.utils.data import ConcatDataset
from torch.utils.data import DataLoader as TorchDataLoader

from recordio import Dataset, Image, UsageError
from recordio.torch import IterableDataset

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def create_worker_loader(dataset, **options):
    """Return a loader that passes on the elements of `dataset` from two worker processes."""
    return TorchDataLoader(dataset, batch_size=None, num_workers=2, **options)


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize(
    ("worker_count", "start_method", "persistent_workers"),
    [
        (0, None, False),
        (1, "fork", False),
        (2, "fork", False),
        (2, "fork", True),
        (8, "fork", False),
        (2, "spawn", False),
        (2, "spawn", True),
    ],
)
def test_order_is_independent_of_the_workers(
    tmp_path, worker_count, start_method, persistent_workers, compressed
):
    options = {
        "num_workers": worker_count,
        "multiprocessing_context": start_method,
        "persistent_workers": persistent_workers,
    }
    write_numbered_shards(tmp_path, [7, 0, 1, 15], compressed)
    reference = Dataset(tmp_path).shuffle(seed=0)
    expected_epochs = [get_ids(reference) for _ in range(2)]
    dataset = Dataset(tmp_path).shuffle(seed=0)
    loader = TorchDataLoader(IterableDataset(dataset), None, **options)
    for expected_ids in expected_epochs:
        torch.manual_seed(0)
        assert get_ids(loader) == expected_ids
    if not persistent_workers:
        map_style_loader = TorchDataLoader(dataset, 4, shuffle=True, **options)
        assert sorted(get_flat_ids(map_style_loader)) == list(range(23))


# Map-style datasets


@pytest.mark.parametrize("worker_count", [0, 2])
def test_map_style_dataset_has_new_crops_in_each_epoch(tmp_path, worker_count):
    path = write_file(tmp_path / "x", encode_frames([serialize_example(image=create_image())] * 4))
    dataset = Dataset(path, {"image": Image(8, crop="random")})
    loader = TorchDataLoader(dataset, 2, num_workers=worker_count)
    images = [image for _ in range(2) for batch in loader for image in batch["image"]]
    assert len({image.numpy().tobytes() for image in images}) == 8


@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize("is_concatenated", [False, True])
def test_shuffled_map_style_dataset_needs_a_random_sampler_or_set_epoch(
    is_concatenated, batch_size
):
    def create_loader(dataset, **options):
        dataset = ConcatDataset([dataset]) if is_concatenated else dataset
        return TorchDataLoader(dataset, batch_size, **options)

    dataset = create_range(30).shuffle()
    assert list(create_loader(create_range(30).shuffle(), shuffle=True))
    loader = create_loader(dataset)
    with pytest.raises(UsageError, match="shuffle=True"):
        list(loader)
    orders = []
    for epoch in range(2):
        dataset.set_epoch(epoch)
        orders.append(get_ids(loader))
    assert orders[0] != orders[1]


def test_dataset_is_a_grain_source(tmp_path):
    import grain

    source = grain.MapDataset.source(Dataset(write_numbered_shards(tmp_path, [7, 0, 1, 15])))
    batches = source.shuffle(seed=0).to_iter_dataset().batch(4)
    assert sorted(get_flat_ids(batches)) == list(range(23))


# Epochs, ranks and states in worker processes


class StateSavingDataset(IterableDataset):
    """Yields the initial state of the worker's iterator, in a list."""

    def __iter__(self):
        yield [iter(self.dataset).state_dict()]


class StateLoadingDataset(IterableDataset):
    def __init__(self, dataset, state):
        super().__init__(dataset)
        self.state = state

    def __iter__(self):
        return iter(self.dataset).load_state_dict(self.state)


def test_state_of_a_worker_is_rejected_with_another_world_size():
    def build_pipeline(world_size):
        return create_range(10).distribute(0, world_size).batch(1)

    saving_loader = create_worker_loader(StateSavingDataset(build_pipeline(2)), collate_fn=list)
    (state,) = next(iter(saving_loader))
    loader = create_worker_loader(StateLoadingDataset(build_pipeline(4), state), collate_fn=list)
    with pytest.raises(UsageError, match="only with the world size"):
        list(loader)


def test_workers_detect_a_rank_that_is_set_after_the_pipeline_is_built(monkeypatch):
    dataset = IterableDataset(create_range(10).shuffle().distribute().batch(1))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    loader = create_worker_loader(dataset)
    reference = create_range(10).shuffle()
    for _ in range(2):
        assert get_flat_ids(loader) == get_ids(reference)[1::2]


def test_two_loaders_whose_workers_start_alternately_each_read_one_epoch():
    def delay_worker(worker_id):
        time.sleep(0.3 * worker_id)

    dataset = create_range(40).shuffle()
    loaders = [
        create_worker_loader(
            IterableDataset(dataset.batch(2)),
            worker_init_fn=delay_worker,
            generator=torch.Generator().manual_seed(0),
        )
        for _ in range(2)
    ]
    batch_pairs = list(zip(*loaders, strict=True))
    for batches in zip(*batch_pairs, strict=True):
        assert sorted(get_flat_ids(batches)) == list(range(40))


def test_loader_that_is_created_for_each_epoch_advances_the_epoch():
    dataset = create_range(10).shuffle()
    reference = create_range(10).shuffle()
    for _ in range(3):
        loader = create_worker_loader(IterableDataset(dataset.batch(2)))
        assert get_flat_ids(loader) == get_ids(reference)


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
@pytest.mark.parametrize("is_iterable", [True, False])
def test_set_epoch_reaches_persistent_workers(is_iterable, start_method):
    source = create_range(30)
    reference = create_range(30).shuffle()
    pipeline = source.shuffle().batch(3)
    loader = create_worker_loader(
        IterableDataset(pipeline) if is_iterable else pipeline,
        persistent_workers=True,
        multiprocessing_context=start_method,
    )
    for epoch in (4, 9, 4):
        source.set_epoch(epoch)
        reference.set_epoch(epoch)
        assert get_flat_ids(loader) == get_ids(reference)


def test_forked_ranks_count_the_epochs_of_an_inherited_dataset_independently():
    dataset = IterableDataset(create_range(30).shuffle().batch(3))
    reference = create_range(30).shuffle()
    context = torch.multiprocessing.get_context("fork")
    results = context.SimpleQueue()

    def read_two_epochs():
        loader = create_worker_loader(dataset)
        results.put([get_flat_ids(loader) for _ in range(2)])

    expected_epochs = [get_ids(reference) for _ in range(2)]
    for _ in range(2):
        process = context.Process(target=read_two_epochs)
        process.start()
        process.join()
        assert process.exitcode == 0
        assert results.get() == expected_epochs


class RebuildingDataset(torch.utils.data.IterableDataset):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return iter(create_range(40).shuffle().shard(worker.num_workers, worker.id).batch(2))


@pytest.mark.parametrize("persistent_workers", [False, True])
def test_dataset_that_is_built_in_a_worker_has_a_new_order_in_each_epoch(persistent_workers):
    loader = create_worker_loader(RebuildingDataset(), persistent_workers=persistent_workers)
    orders = {tuple(get_flat_ids(loader)) for _ in range(3)}
    assert len(orders) == 3
    assert all(sorted(order) == list(range(40)) for order in orders)


def test_loop_after_an_abandoned_one_needs_set_epoch():
    dataset = IterableDataset(create_range(400).shuffle().distribute(0, 2).batch(2))
    loader = create_worker_loader(dataset)
    next(iter(loader))
    with pytest.raises(UsageError, match="set_epoch"):
        list(loader)
    dataset.set_epoch(0)
    assert [len(list(loader)) for _ in range(2)] == [100, 100]
