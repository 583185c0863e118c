"""RaggedTensor, compared with Ragged and passed through the frameworks' device transfers."""

import numpy as np
import pytest
import torch

from recordio import Dataset, Ragged
from recordio.torch import DataLoader

FLAT = Ragged(np.arange(6, dtype=np.float32), np.array([0, 2, 2, 3, 6]))
NESTED = Ragged(FLAT, np.array([0, 1, 1, 3, 4]))


def load_batch(column):
    return next(iter(DataLoader(Dataset.from_arrays({"x": column}).batch(4))))


@pytest.mark.parametrize("column", [FLAT, NESTED])
@pytest.mark.parametrize(
    "key",
    [0, 1, -1, np.int64(2), slice(1, 4), slice(3, 1), slice(None, None, -2), [3, 0, 3], []]
    + [[True, False, False, True]],
)
def test_indexing_matches_ragged(column, key):
    assert load_batch(column)["x"][key].tolist() == column[key].tolist()


@pytest.mark.parametrize("column", [FLAT, NESTED])
def test_length_and_iteration_refer_to_rows(column):
    tensor = load_batch(column)["x"]
    assert len(tensor) == 4
    assert [row.tolist() for row in tensor] == column.tolist()
    assert tensor[2:].padded().tolist() == column[2:].padded().tolist()
    with pytest.raises(IndexError, match="4"):
        tensor[4]


def test_tensors_can_be_indices_and_masks():
    tensor = load_batch(FLAT)["x"]
    assert tensor[tensor.lengths > 1].tolist() == [[0, 1], [3, 4, 5]]
    assert tensor[tensor.lengths.argsort()].tolist() == [[], [2], [0, 1], [3, 4, 5]]
    assert tensor[tensor.lengths.argmax()].tolist() == [3, 4, 5]


def test_to_casts_only_values():
    tensor = load_batch(NESTED)["x"].to(torch.float16)
    assert tensor.values.values.dtype == torch.float16
    assert tensor.values.offsets.dtype == torch.int64
    assert tensor.offsets.dtype == torch.int64


def test_frameworks_transfer_all_tensors():
    from accelerate.utils import send_to_device
    from lightning.fabric.utilities import move_data_to_device

    for transfer in (send_to_device, move_data_to_device):
        tensor = transfer(load_batch(NESTED), torch.device("meta"))["x"]
        tensors = tensor.offsets, tensor.values.offsets, tensor.values.values
        assert [item.device.type for item in tensors] == ["meta"] * 3


def test_lightning_precision_plugin_casts_values():
    from lightning.pytorch.plugins import HalfPrecision

    tensor = HalfPrecision("bf16-true").convert_input(load_batch(FLAT))["x"]
    assert tensor.values.dtype == torch.bfloat16
    assert tensor.tolist() == FLAT.tolist()


def test_pytorch_pins_all_tensors(monkeypatch):
    from torch.utils.data._utils.pin_memory import pin_memory

    # Pinning needs a GPU, so a transfer to the meta device marks each tensor that is pinned.
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor.to("meta"))
    tensor = pin_memory(load_batch(FLAT))["x"]
    assert [tensor.values.device.type, tensor.offsets.device.type] == ["meta", "meta"]
