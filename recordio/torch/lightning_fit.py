"""Keeps the epochs, states and lengths of recordio's loaders consistent with Lightning's fit loop.

Lightning's epoch number is only a lower bound for a loader's: a second `fit`, a cycled loader and a
stop at `max_steps` all make the two differ. Lightning creates a loader's iterator right after its
first `len()`, with no hook in between, so the loaders notify the coordinator from `__len__`.
"""

from __future__ import annotations

import importlib
import inspect
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from recordio.errors import UsageError
from recordio.torch import lightning_internals as internals
from recordio.torch.lightning_internals import FitProgress, Trainer
from recordio.types import Json

if TYPE_CHECKING:
    from recordio.pipeline.core.properties import StageProperties


class EpochSource(ABC):
    """The interface through which the coordinator controls DataLoader and IterableDataset."""

    @abstractmethod
    def _get_properties(self) -> StageProperties: ...

    @abstractmethod
    def _get_epoch(self) -> int:
        """Return the epoch of the running loop or, outside a loop, of the next one."""

    @abstractmethod
    def _get_next_epoch(self) -> int: ...

    @abstractmethod
    def _set_next_epoch(self, epoch: int) -> None:
        """Select the epoch of the next loop. A loaded state takes precedence."""

    def _count_resumed_batches(self) -> float | None:
        """Return how many batches a resumed epoch had left, or None for a complete epoch."""
        return None

    def _report_progress(self, prefetch_count: int, is_epoch_complete: bool) -> None:  # noqa: B027
        """Record that the last `prefetch_count` batches are unused, or that the loop has ended."""


@dataclass
class _TrainingSource:
    """An EpochSource that is, or is inside, one of the Trainer's training loaders."""

    source: EpochSource
    loader_index: int
    is_wrapped: bool  # the loader is another object, such as PyTorch's DataLoader
    epoch: int = 0  # of the running loop or, between epochs, of the next one


class FitCoordinator:
    """Coordinates the loaders during one run of a Trainer. It has no effect outside `fit`."""

    def __init__(self, trainer: Trainer, package: str, is_fitting: bool) -> None:
        self._trainer = trainer
        self._package = package
        self._is_fitting = is_fitting
        self._training_loaders: list[Any] = []  # in Lightning's order, including other libraries'
        self._training_entries: list[_TrainingSource] = []
        self._validation_loaders: list[Any] = []
        self._validation_sources: list[EpochSource] = []
        self._probed_sources: list[EpochSource] | None = None  # None outside `_find_sources`
        self._saved_loops: Json = None  # from the checkpoint, until the first batch
        self._has_started = False
        self._prefetch_count = 0
        self._trained_batch_count = 0  # in the current epoch of this run
        self._lengths: list[float] = []  # of `_training_loaders`, as Lightning has cached them
        self._combined_length: float | None = None

    @property
    def _progress(self) -> FitProgress | None:
        """The checkpoint's progress. It is parsed on use, so never in a run without a source."""
        return internals.read_fit_progress(self._trainer, self._saved_loops)

    # Calls from the loaders

    def handle_length_request(self, source: EpochSource) -> None:
        """Attach the loaders that Lightning has just requested, before it iterates over them."""
        if self._probed_sources is not None:
            self._probed_sources.append(source)
        elif self._is_fitting:
            self._attach_training_loaders()
            self._attach_validation_loaders()

    def handle_sampler_epoch(self, source: EpochSource) -> bool:
        """Select the epoch of `source` when Lightning calls `sampler.set_epoch`.

        Return False if Lightning's epoch applies instead. That call precedes every callback, so
        progress bars show the new length.
        """
        if self._trainer.training and (entry := self._find_entry(source)):
            entry.epoch = self._trainer.strategy.broadcast(source._get_next_epoch())
            source._set_next_epoch(entry.epoch)
            if not self._progress:
                self._update_epoch_length(0)
            return True
        if source in self._validation_sources and self._has_fixed_epoch(source):
            source._set_next_epoch(0)
            return True
        return False

    # Hooks

    def read_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if not self._is_fitting or self._has_started:  # a tuner restores its own checkpoint
            return
        self._saved_loops = checkpoint.get("loops")
        if not (self._training_entries and self._progress):
            return
        # Sharded strategies read the checkpoint after configure_optimizers().
        is_prefetching = self._trainer.num_training_batches == math.inf
        if is_prefetching or any(entry.is_wrapped for entry in self._training_entries):
            raise UsageError(
                "Trainer.fit(): estimated_stepping_batches started the training loader before the "
                "strategy read ckpt_path, so the loader would restart at epoch 0. Use "
                "recordio.torch.DataLoader with a finite dataset or limit_train_batches."
            )
        self._select_first_epochs({})

    def start_training(self) -> None:
        self._has_started = True
        if not self._training_entries:
            return
        # Without a length, Lightning reads one batch ahead to detect the last one.
        parameters = inspect.signature(self._trainer.lightning_module.training_step).parameters
        is_unsized = self._trainer.num_training_batches == math.inf
        self._prefetch_count = int(is_unsized and "dataloader_iter" not in parameters)
        self._report_progress(is_epoch_complete=False)
        if progress := self._progress:
            self._update_epoch_length(progress.batch_count, is_complete=progress.is_last_batch)

    def start_epoch(self) -> None:
        if self._training_entries:  # a reload may have replaced them with other loaders
            self._attach_training_loaders()
        for entry in self._training_entries:
            # An iterator that Lightning has created and discarded may have consumed the epoch.
            if entry.is_wrapped and internals.will_create_iterator(self._trainer):
                entry.epoch = self._trainer.strategy.broadcast(entry.epoch)
                entry.source._set_next_epoch(entry.epoch)
        self._update_epoch_length(0)

    def start_batch(self, _: object, batch_index: int) -> None:
        if not self._training_entries:
            return
        if not self._trained_batch_count:
            # Only now are the epoch of each source and Lightning's batch index certain.
            for entry in self._training_entries:
                entry.epoch = entry.source._get_epoch()
            self._update_epoch_length(batch_index, is_in_batch=True)
            self._saved_loops = None
        self._trained_batch_count += 1
        self._report_progress(self._trainer.is_last_batch)

    def finish_batch(self, *_: object) -> None:
        if self._training_entries:
            self._report_progress(self._trainer.is_last_batch)

    def finish_epoch(self) -> None:
        if not self._trained_batch_count:  # a resumed epoch had no batches left
            return
        self._report_progress(self._trainer.is_last_batch)
        for entry in self._training_entries:
            cycle_count = self._trained_batch_count / max(1, self._lengths[entry.loader_index])
            next_epoch = entry.epoch + max(1, math.ceil(cycle_count))
            entry.epoch = max(next_epoch, entry.source._get_next_epoch())
            entry.source._set_next_epoch(entry.epoch)
        self._trained_batch_count = 0

    def finish_validation(self) -> None:
        """Select the next epoch of each validation source.

        Lightning sets no epoch for an IterableDataset, and may abandon its iterator.
        """
        for source in self._validation_sources:
            if self._has_fixed_epoch(source):
                source._set_next_epoch(0)
            elif source._get_properties().ordering.is_reshuffled and not self._find_entry(source):
                is_epoch_used = not self._trainer.sanity_checking
                source._set_next_epoch(self._trainer.current_epoch + is_epoch_used)

    # Epochs and states

    def _flatten_loaders(self, iterables: object) -> list[Any]:
        utilities = importlib.import_module(f"{self._package}.utilities")
        return [] if iterables is None else utilities.CombinedLoader(iterables).flattened

    def _find_entry(self, source: EpochSource) -> _TrainingSource | None:
        return next((entry for entry in self._training_entries if entry.source is source), None)

    def _has_fixed_epoch(self, source: EpochSource) -> bool:
        """Return whether the validation source `source` must stay at epoch 0.

        It must if its length varies by epoch, because Lightning caches the first length.
        """
        properties = source._get_properties()
        return (
            properties.varies_by_epoch
            and not properties.cardinality.has_constant_length
            and not self._find_entry(source)
        )

    def _find_sources(self, loader: object) -> list[EpochSource]:
        """Return `loader` itself, or the sources whose length it requests, through any wrapper."""
        if isinstance(loader, EpochSource):
            return [loader]
        sources: list[EpochSource] = []
        self._probed_sources = sources
        try:
            _get_length(loader)
        finally:
            self._probed_sources = None
        return list(dict.fromkeys(sources))

    def _attach_validation_loaders(self) -> None:
        loaders = self._flatten_loaders(self._trainer.val_dataloaders)
        if _are_identical(loaders, self._validation_loaders):
            return
        self._validation_loaders = loaders
        self._validation_sources = [
            source for loader in loaders for source in self._find_sources(loader)
        ]
        for source in filter(self._has_fixed_epoch, self._validation_sources):
            source._set_next_epoch(0)

    def _attach_training_loaders(self) -> None:
        loaders = self._flatten_loaders(self._trainer.train_dataloader)
        if _are_identical(loaders, self._training_loaders):
            return
        # A loader that Lightning has reloaded continues from the one that it replaces.
        previous_epochs = {index: entry.epoch for index, entry in enumerate(self._training_entries)}
        self._training_loaders = loaders
        self._combined_length = None
        self._training_entries = [
            _TrainingSource(source, index, is_wrapped=source is not loader)
            for index, loader in enumerate(loaders)
            for source in self._find_sources(loader)
        ]
        if self._training_entries:
            self._select_first_epochs(previous_epochs)
            self._lengths = [_get_length(loader) for loader in loaders]

    def _select_first_epochs(self, previous_epochs: dict[int, int]) -> None:
        """Load the saved states, which Lightning skips at an epoch's end, or set the epochs."""
        progress = self._progress
        internals.check_loader_support(self._package, progress)
        stateful_loaders = [loader for loader in self._training_loaders if _is_stateful(loader)]
        saved_states = progress.loader_states if progress else []
        if saved_states and len(saved_states) != len(stateful_loaders):
            raise UsageError(
                f"Trainer.fit(): ckpt_path has {len(saved_states)} loader states, but "
                f"{len(stateful_loaders)} training loaders have state_dict(). Resume with the "
                "loaders that saved the checkpoint."
            )
        states_by_id = dict(zip(map(id, stateful_loaders), saved_states, strict=False))
        first_epoch = progress.epoch if progress else self._trainer.current_epoch
        for index, entry in enumerate(self._training_entries):
            source = entry.source
            loader = self._training_loaders[entry.loader_index]
            if id(source) in states_by_id:
                loader.load_state_dict(states_by_id[id(source)])
                entry.epoch = source._get_next_epoch()
                continue
            if progress and progress.is_mid_epoch and id(loader) not in states_by_id:
                raise UsageError(
                    "Trainer.fit(): ckpt_path is from the middle of an epoch and has no loader "
                    "state, so that epoch would restart. Resume from the end of an epoch, and "
                    "train with recordio.torch.DataLoader."
                )
            epoch = max(previous_epochs.get(index, first_epoch), source._get_next_epoch())
            entry.epoch = self._trainer.strategy.broadcast(epoch)
            source._set_next_epoch(entry.epoch)

    def _report_progress(self, is_epoch_complete: bool) -> None:
        for entry in self._training_entries:
            entry.source._report_progress(self._prefetch_count, is_epoch_complete)

    # Lengths

    def _update_epoch_length(
        self, batch_index: int, is_complete: bool = False, is_in_batch: bool = False
    ) -> None:
        """Make Lightning end the epoch at the loaders' last batch.

        batch_index: Lightning's index for the first batch of this epoch in this run.
        is_complete: the resumed epoch has no batches left.
        is_in_batch: Lightning has already fetched that first batch.
        """
        trainer = self._trainer
        if not self._training_entries or trainer.num_training_batches == math.inf:
            return
        lengths = [_get_length(loader) for loader in self._training_loaders]
        if has_changed := lengths != self._lengths:
            self._check_sources_are_unshared()
            limits = [self._apply_limit(length) for length in lengths]
            self._combined_length = internals.set_loader_limits(trainer, self._package, limits)
            self._lengths = lengths
        elif self._combined_length is None:
            self._combined_length = trainer.num_training_batches
        remaining_count = 0 if is_complete else self._count_remaining_batches(batch_index)
        batch_count = batch_index + remaining_count
        if has_changed or batch_count != trainer.num_training_batches:
            internals.set_epoch_length(trainer, self._package, max(1, batch_count), is_in_batch)

    def _count_remaining_batches(self, batch_index: int) -> int:
        """Return the number of batches from `batch_index` to the end of the epoch."""
        assert self._combined_length is not None
        limit = int(self._combined_length)
        for entry in self._training_entries:
            length = self._lengths[entry.loader_index]
            loader = self._training_loaders[entry.loader_index]
            has_stateful_wrapper = entry.is_wrapped and _is_stateful(loader)
            if self._apply_limit(length) != limit or has_stateful_wrapper:
                continue  # another loader determines the length or the position
            remaining_count = entry.source._count_resumed_batches()
            if remaining_count is None:
                return limit
            if limit < length:
                remaining_count = min(remaining_count, limit - batch_index % limit)
            return int(remaining_count)
        return limit - batch_index

    def _apply_limit(self, length: float) -> float:
        """Return the number of batches that `limit_train_batches` allows of a loader's `length`."""
        limit = self._trainer.limit_train_batches
        if isinstance(limit, int):
            return min(length, limit)
        return length if length == math.inf else max(1, int(length * limit))

    def _check_sources_are_unshared(self) -> None:
        if any(self._find_entry(source) for source in self._validation_sources):
            raise UsageError(
                "Trainer.fit(): a loader whose length varies by epoch cannot be in both "
                "train_dataloaders and val_dataloaders. Create a second loader for validation."
            )


def _are_identical(first: list[Any], second: list[Any]) -> bool:
    return list(map(id, first)) == list(map(id, second))


def _is_stateful(loader: object) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def _get_length(loader: Any) -> float:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return math.inf
