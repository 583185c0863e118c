"""Datasets in PyTorch training loops.

Reading order: `loader` (DataLoader and IterableDataset), `tensors` (conversion of batches), then
`gpu_jpeg` and `gpu_resize` (decode="device"). For Lightning: `lightning` (the callback),
`lightning_fit` (its logic) and `lightning_internals` (its uses of private API).

Every Lightning Trainer loads the callback through an entry point, so the public names are imported
on first use.
"""

import importlib
from typing import TYPE_CHECKING

from recordio.arguments import import_optional

import_optional("torch", "torch")

__all__ = ["DataLoader", "IterableDataset", "RaggedTensor"]

if TYPE_CHECKING:
    from recordio.torch.loader import DataLoader, IterableDataset
    from recordio.torch.tensors import RaggedTensor
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module_name = ".tensors" if name == "RaggedTensor" else ".loader"
        return getattr(importlib.import_module(module_name, __name__), name)
