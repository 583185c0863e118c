"""A Lightning module that records its batches, and the pipelines that the tests train it on."""

import itertools

import lightning
import numpy as np
import torch

from recordio import Dataset, Ragged
from recordio.torch import IterableDataset


def build_constant_pipeline(record_count=24, batch_size=4):
    """Return a pipeline whose epochs all have the same length."""
    numbers = Dataset.from_arrays({"i": np.arange(record_count)})
    return numbers.shuffle(seed=0).distribute().batch(batch_size)


def build_packed_pipeline(data_seed=38, rank=None, world_size=None):
    """Return a pipeline whose length varies by epoch.

    With the default `data_seed`, the first epochs have 7, 6, 8 and 7 batches on one rank.
    """
    offsets = np.r_[0, np.cumsum(np.random.default_rng(data_seed).integers(2, 9, 12))]
    documents = Dataset.from_arrays({"i": Ragged(np.arange(offsets[-1]) + 1, offsets)})
    return documents.shuffle(seed=0).pack({"i": 10}, window=3).distribute(rank, world_size).batch(1)


def read_epochs(pipeline, epoch_count, max_batch_count=None):
    """Return the batches of each epoch, read without Lightning."""
    epochs = []
    for epoch in range(epoch_count):
        pipeline.set_epoch(epoch)
        epochs.append(
            [batch["i"].tolist() for batch in itertools.islice(pipeline, max_batch_count)]
        )
    return epochs


def wrap_in_pytorch_loader(dataset, worker_count=0):
    return torch.utils.data.DataLoader(IterableDataset(dataset), None, num_workers=worker_count)


class RecordingModule(lightning.LightningModule):
    """Records the ids of each training batch or, of a combined loader, those of "short"."""

    def __init__(self, create_loader):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.create_loader = create_loader
        self.batches = []
        self.validations = []  # the batches of each validation loop
        self.validation_steps = []  # the global step of each validation loop

    def train_dataloader(self):
        return self.create_loader()

    def training_step(self, batch):
        self.batches.append(batch.get("short", batch)["i"].tolist())
        return self.weight.sum()

    def on_validation_start(self):
        if not self.trainer.sanity_checking:
            self.validations.append([])
            self.validation_steps.append(self.global_step)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class ValidatingModule(RecordingModule):
    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            self.validations[-1].append(batch["i"].tolist())


class HookCheckpointSaver(lightning.Callback):
    """Saves a checkpoint in each hook where Lightning or a program usually saves one."""

    def __init__(self, directory):
        self.directory = directory
        self.checkpoints = []  # the path, hook name and trained batch count of each checkpoint

    def save_checkpoint(self, trainer, module, hook_name):
        path = f"{self.directory}/{hook_name}-{len(module.batches)}.ckpt"
        trainer.save_checkpoint(path)
        self.checkpoints.append((path, hook_name, len(module.batches)))

    def on_train_epoch_start(self, trainer, module):
        self.save_checkpoint(trainer, module, "epoch_start")

    def on_train_batch_end(self, trainer, module, *_):
        self.save_checkpoint(trainer, module, "batch_end")

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.save_checkpoint(trainer, module, "validation_end")

    def on_train_epoch_end(self, trainer, module):
        self.save_checkpoint(trainer, module, "epoch_end")


def create_trainer(*callbacks, **options):
    defaults = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
    defaults |= {"enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(callbacks=list(callbacks), **defaults | options)
