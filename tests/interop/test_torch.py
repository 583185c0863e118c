"""recordio.torch.DataLoader: its tensors, epochs and states."""

import copy
import json
import os
import sys
import threading

import numpy as np
import pytest
import torch
from support.datasets import create_range, get_flat_ids, get_ids
from support.doc_examples import run_doc_examples
from support.files import write_file
from support.processes import run_command
from support.servers import find_free_ports
from support.shards import write_numbered_shards

from recordio import Dataset, UsageError
from recordio.torch import DataLoader

# Tensors and batches


@pytest.mark.parametrize("pin_memory", [False, True])
def test_tensors_share_memory_with_arrays_unless_they_are_pinned(pin_memory):
    arrays = []

    def record_array(batch):
        arrays.append(batch["i"])
        return batch

    loader = DataLoader(create_range(5).batch(2).map(record_array), pin_memory=pin_memory)
    tensor = next(iter(loader))["i"]
    is_pinned = pin_memory and torch.cuda.is_available()
    shares_memory = tensor.data_ptr() in [array.ctypes.data for array in arrays]
    assert tensor.tolist() == [0, 1]
    assert tensor.is_pinned() == is_pinned
    assert shares_memory != is_pinned


@pytest.mark.parametrize("pin_memory", [False, True])
def test_ragged_columns_are_converted_and_bytes_columns_are_not(pin_memory):
    dataset = Dataset.from_arrays({"tokens": [[1], [2, 3], [], [], []], "text": list("abcde")})
    loader = DataLoader(dataset.batch(2), pin_memory=pin_memory)
    batch = next(iter(loader))
    assert len(loader) == 3
    assert batch["text"] == [b"a", b"b"]
    assert batch["tokens"].padded().tolist() == [[1, 0], [2, 3]]


def test_tensors_are_moved_to_the_device():
    batch = next(iter(DataLoader(create_range(5).batch(2), device="meta")))
    assert batch["i"].device.type == "meta"


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_integer_device_requires_cuda():
    with pytest.raises(UsageError, match=r"DataLoader\(\): device='cuda:0'"):
        DataLoader(create_range(10), device=0)


def test_collate_fn_matches_pytorch():
    def collate_ids(records):
        return torch.utils.data.default_collate(records)["i"] * 2

    actual = DataLoader(create_range(10).batch(4).take(9), collate_fn=collate_ids)
    expected = torch.utils.data.DataLoader(create_range(10), 4, collate_fn=collate_ids)
    assert [batch.tolist() for batch in actual] == [batch.tolist() for batch in expected]
    with pytest.raises(UsageError, match="collate_fn"):
        DataLoader(create_range(10), collate_fn=collate_ids)


@pytest.mark.parametrize("container_type", [list, tuple])
@pytest.mark.parametrize("shapes", [[(3,), (3,)], [(2, 2), (5,), ()]])
def test_lists_and_tuples_are_batched_as_in_pytorch(container_type, shapes):
    dataset = create_range(10).map(
        lambda record: container_type(np.full(shape, record["i"]) for shape in shapes)
    )
    loaders = DataLoader(dataset.batch(4)), torch.utils.data.DataLoader(dataset, 4)
    for actual, expected in zip(*loaders, strict=True):
        assert [tensor.tolist() for tensor in actual] == [tensor.tolist() for tensor in expected]


def test_dataset_attribute_has_the_records_of_all_ranks_and_shares_the_epoch():
    loader = DataLoader(create_range(10).shuffle().distribute(0, 2).batch(3))
    assert len(loader) == 2
    assert len(loader.dataset) == 10
    first_epoch = get_flat_ids(loader)
    assert get_flat_ids(loader) != first_epoch
    loader.dataset.set_epoch(0)
    assert get_flat_ids(loader) == first_epoch


def test_copy_of_a_loader_has_no_running_loop():
    loader = DataLoader(create_range(10).batch(2))
    next(iter(loader))
    assert get_flat_ids(copy.deepcopy(loader)) == list(range(10))


# Epochs and states


def test_state_resumes_after_a_break_and_between_epochs():
    def create_loader():
        return DataLoader(create_range(12).shuffle().batch(3))

    reference_loader = create_loader()
    loader = create_loader()
    initial_threads = set(threading.enumerate())
    epochs = [get_ids(reference_loader) for _ in range(3)]
    get_ids(loader)
    state_between_epochs = loader.state_dict()
    for _ in loader:
        break
    assert set(threading.enumerate()) <= initial_threads
    state_after_break = loader.state_dict()
    for state, expected in ((state_between_epochs, epochs[1]), (state_after_break, epochs[1][1:])):
        resumed_loader = create_loader()
        resumed_loader.load_state_dict(state)
        resumed_loader.set_epoch(1)
        assert get_ids(resumed_loader) == expected
        assert get_ids(resumed_loader) == epochs[2]
    iterator = iter(create_loader().dataset.batch(3))
    assert get_ids(iterator.load_state_dict(state_between_epochs)) == epochs[1]


def test_set_epoch_during_an_infinite_loop_preserves_the_position():
    loader = DataLoader(create_range(10).shuffle().repeat().batch(2))
    iterator = iter(loader)
    next(iterator)
    loader.sampler.set_epoch(0)
    next(iterator)
    assert loader.state_dict()["position"] == 2


def test_state_includes_skipped_batches():
    assert DataLoader(create_range(10).batch(2)).skip(3).state_dict()["position"] == 3


def test_set_epoch_applies_after_state_dict():
    dataset = create_range(10).shuffle()
    reference = create_range(10).shuffle()
    loader = DataLoader(dataset.batch(2))
    loader.state_dict()
    dataset.set_epoch(3)
    reference.set_epoch(3)
    for _ in range(2):
        assert get_flat_ids(loader) == get_ids(reference)


DDP_SCRIPT = """
import json, os, signal, sys, torch, torch.distributed as distributed
from recordio import Dataset
from recordio.torch import DataLoader

shard_directory, checkpoint_path, kill_step = sys.argv[1], sys.argv[2], int(sys.argv[3])
distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
loader = DataLoader(Dataset(shard_directory).shuffle().distribute().batch(3))
trained_ids = []
if os.path.exists(checkpoint_path):
    state, trained_ids = json.load(open(checkpoint_path))
    loader.load_state_dict(state)
for step, batch in enumerate(loader):
    model(batch["i"][:, None].float()).sum().backward()
    ids_by_rank = [None] * distributed.get_world_size()
    distributed.all_gather_object(ids_by_rank, batch["i"][batch["_valid"]].tolist())
    trained_ids += sum(ids_by_rank, [])
    if step == kill_step:
        os.kill(os.getpid(), signal.SIGKILL)
    if distributed.get_rank() == 0:
        with open(checkpoint_path, "w") as file:
            json.dump([loader.state_dict(), trained_ids], file)
distributed.destroy_process_group()
"""


def test_job_killed_on_two_ranks_resumes_on_one(tmp_path):
    script = write_file(tmp_path / "train.py", DDP_SCRIPT)
    shard_directory = write_numbered_shards(tmp_path / "shards", [31, 0, 2, 20])
    checkpoint_path = tmp_path / "state.json"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    for world_size, kill_step, expected_count in ((2, 4, 24), (1, -1, 53)):
        (port,) = find_free_ports(1)
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={world_size}"]
        command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
        command += [script, shard_directory, checkpoint_path, kill_step]
        result = run_command(*command, check=False, timeout=300, env=environment)
        assert (result.returncode == 0) == (kill_step < 0), result.stderr
        _, trained_ids = json.loads(checkpoint_path.read_text())
        assert len(trained_ids) == expected_count
        assert len(set(trained_ids)) == expected_count


def test_doc_examples_run(tmp_path, monkeypatch):
    run_doc_examples("docs/pytorch.md", tmp_path, monkeypatch)
