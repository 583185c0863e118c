"""Iteration, indexing and epoch numbers of a dataset. `dataset` adds the transformations."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from recordio.arguments import public_api, validate_integer
from recordio.concurrency.thread_pool import resolve_thread_count
from recordio.errors import UsageError
from recordio.features.schema import Features
from recordio.formatting import escape_unprintable, format_count
from recordio.kernels.permutation import derive_seed
from recordio.pipeline.core.execution_context import ExecutionOptions, ProcessLocalList
from recordio.pipeline.core.source import ReadOptions
from recordio.pipeline.core.stage import Stage
from recordio.pipeline.distributed.distribute import find_distribute_stage, update_distribute_stage
from recordio.pipeline.distributed.rank_detection import detect_rank
from recordio.pipeline.execution.epochs import EPOCH_REGISTRY, EpochCounter
from recordio.pipeline.execution.iterator import DatasetIterator
from recordio.pipeline.execution.random_access import RandomAccessReader
from recordio.pipeline.stages.slicing import Stride
from recordio.pipeline.usage_checks import check_seed_precedes_distribute, check_torch_sampling
from recordio.types import Element

_MAX_REPR_ITEMS = 20  # sources, and keys of each source
_INTEGER_TYPES = int, np.integer


class BaseDataset:
    """A pipeline of stages, with its execution options and its epoch counter."""

    def _initialize_fields(
        self, root: Stage, counter: EpochCounter | None, options: ExecutionOptions
    ) -> Self:
        self._counter = counter or EPOCH_REGISTRY.create_counter(root)
        self._options = options
        self._latest_iterator: ProcessLocalList[weakref.ref[DatasetIterator]] = ProcessLocalList()
        self._set_root(root)
        return self

    def _set_root(self, root: Stage) -> None:
        self._root = root
        self._distribute_stage = find_distribute_stage(root)
        self._varies_by_epoch = root.properties.varies_by_epoch
        self._random_access = RandomAccessReader(root, self._options)

    def _refresh_counter(self) -> EpochCounter:
        """Return the counter, after applying the launcher's rank and any pending set_epoch()."""
        counter = self._counter
        if self._distribute_stage:
            self._refresh_rank()
            check_seed_precedes_distribute(self._distribute_stage)
        if self._varies_by_epoch and counter.get_worker():
            EPOCH_REGISTRY.load_shared_settings(counter)
        EPOCH_REGISTRY.apply_settings(counter)
        return counter

    def _refresh_rank(self) -> None:
        """Move the pipeline to the detected rank, if distribute() was called without one."""
        stage = self._distribute_stage
        if not (stage and stage.detects_rank):
            return
        if stage.world_size > 1 and self._counter.get_worker():
            return  # a spawned worker can't query the framework, so the parent's rank applies
        current_rank = stage.rank, stage.world_size
        rank, world_size = detect_rank() or current_rank
        if (rank, world_size) != current_rank:
            self._set_root(update_distribute_stage(self._root, rank=rank, world_size=world_size))
            EPOCH_REGISTRY.change_rank(self._counter, self._root)

    def __getstate__(self) -> object:
        """Detect the rank before pickling, since a spawned worker can't query the framework."""
        with contextlib.suppress(UsageError):
            self._refresh_counter()
        return vars(self)

    @property
    def features(self) -> Features | None:
        """The specs that records are decoded with, or None for a source that has no specs."""
        return self._root.properties.sources[0].features

    @property
    def class_names(self) -> list[str] | None:
        """The class name for each label, or None if the data declares none."""
        names = self._root.get_class_names()
        return list(names) if names else None

    @public_api
    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the next epoch of this dataset, and of every dataset built on it.

        Without this call, each iteration takes the next epoch number, starting from 0.
        """
        EPOCH_REGISTRY.set_epoch(self._counter, validate_integer("epoch", epoch))

    def __iter__(self) -> DatasetIterator:
        iterator = self._create_iterator()
        self._latest_iterator[:] = [weakref.ref(iterator)]
        return iterator

    def _create_iterator(
        self, defers_images: bool = False, append_stage: Callable[[Stage], Stage] | None = None
    ) -> DatasetIterator:
        """Return an iterator over the next epoch. A DataLoader worker gets only its own part."""
        counter = self._refresh_counter()
        root = append_stage(self._root) if append_stage else self._root
        options = self._options
        worker = counter.get_worker()
        if worker and worker.num_workers > 1:
            root = Stride(root, worker.id, worker.num_workers)
            thread_count = options.threads or max(1, resolve_thread_count() // worker.num_workers)
            options = options._replace(threads=thread_count)
        read_options = ReadOptions(defers_images=defers_images)
        requires_same_epoch = self._root.properties.distribution.requires_same_epoch
        return DatasetIterator(root, counter, options, read_options, requires_same_epoch)

    def __len__(self) -> int:
        epoch = self._refresh_counter().next_epoch
        # list(dataset) requests the length after it has created its iterator.
        iterator = self._latest_iterator[0]() if self._latest_iterator else None
        if iterator and iterator._is_pending():
            epoch = iterator.number
        return self._random_access.get_length(epoch)

    def __bool__(self) -> bool:
        epoch = self._refresh_counter().next_epoch
        return self._random_access.get_length(epoch, 1) > 0

    def __getitem__(self, key: slice | ArrayLike) -> Element:
        """Return the element at position `key` of the next epoch.

        If `key` is a slice, a list of positions or a boolean mask, return a batch of those
        elements. Random crops and the values from `rng` differ at each call.
        """
        if isinstance(key, _INTEGER_TYPES):
            if record := self._random_access.try_fast_read(int(key)):
                return record
            epoch, seed = self._prepare_fetch(key)
            return self._random_access.read_element(epoch, int(key), seed)
        epoch, seed = self._prepare_fetch(key)
        positions = self._random_access.resolve_positions(epoch, key)
        return self._random_access.read_batch(epoch, positions, seed)

    def __getitems__(self, keys: Sequence[int]) -> list[Element]:
        """Return the elements at the positions `keys`. PyTorch's DataLoader calls this."""
        epoch, seed = self._prepare_fetch(keys)
        positions = self._random_access.resolve_positions(epoch, keys)
        return self._random_access.read_elements(epoch, positions, seed)

    def _prepare_fetch(self, keys: slice | ArrayLike) -> tuple[int, int | None]:
        """Return the epoch that indexing reads, and a new seed if the elements are stochastic.

        Only `__getitem__` and `__getitems__` may call this, because it inspects their caller.
        """
        counter = self._refresh_counter()
        if self._varies_by_epoch or self._distribute_stage:
            # With batch_size=None and no workers, PyTorch's DataLoader only calls `dataset[i]`.
            # Nothing but the calling module distinguishes that from a user's own valid loop.
            caller_module = sys._getframe(2).f_globals.get("__name__", "")
            if caller_module.startswith("torch.utils.data"):
                check_torch_sampling(self._root, counter, keys)
        if not self._root.properties.elements.is_stochastic:
            return counter.next_epoch, None
        return counter.next_epoch, derive_seed(*EPOCH_REGISTRY.create_fetch_id(counter))

    def __repr__(self) -> str:
        """Show the stages, the sources and their keys, without reading any record."""
        descriptions = (stage.describe_for_repr() for stage in self._root.list_stages())
        lines = [f"<recordio {'.'.join(filter(None, descriptions))}"]
        for source in self._root.properties.sources[:_MAX_REPR_ITEMS]:
            title, schema = source.describe_schema()
            lines.append(f"  {escape_unprintable(title)}")
            for key in list(schema)[:_MAX_REPR_ITEMS]:
                lines.append(f"    {escape_unprintable(key)}: {schema[key]}")
            if len(schema) > _MAX_REPR_ITEMS:
                lines.append(f"    and {format_count(len(schema) - _MAX_REPR_ITEMS, 'more key')}")
        return "\n".join(lines) + ">"
