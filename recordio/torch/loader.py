"""recordio's DataLoader, and the IterableDataset adapter for torch.utils.data.DataLoader."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import NoReturn

import torch

from recordio.arguments import import_optional, public_api, validate_choice, validate_integer
from recordio.concurrency.thread_pool import resolve_thread_count
from recordio.errors import UsageError
from recordio.pipeline.core.properties import StageProperties
from recordio.pipeline.core.stage import Stage
from recordio.pipeline.dataset import Dataset
from recordio.pipeline.distributed.rank_detection import detect_distributed_framework
from recordio.pipeline.execution.checkpoint import remove_segment_offsets
from recordio.pipeline.execution.iterator import DatasetIterator
from recordio.pipeline.stages.collate import apply_collate_fn
from recordio.pipeline.stages.map import Map
from recordio.pipeline.usage_checks import (
    check_not_sharded_twice,
    check_ranks_get_different_batches,
)
from recordio.torch import lightning
from recordio.torch.lightning_fit import EpochSource, FitCoordinator
from recordio.torch.tensors import PendingElement, TensorConverter
from recordio.types import Decoding, Element, Json, State


class DataLoader(EpochSource):
    """Iterates over `dataset`, and converts its arrays to tensors that share their memory.

    The dataset determines the order, batch size and threads. Bytes columns are not converted.

    device: prefetch each batch to this device. CUDA transfers run on a side stream.
    pin_memory: copy batches to pinned memory, if there is a GPU. A CUDA `device` implies it.
    collate_fn: builds each batch from the list of its elements, as in PyTorch.
    decode: "device" decodes and resizes JPEGs on `device`, with the same crops as "cpu".
    """

    @public_api
    def __init__(
        self,
        dataset: Dataset,
        *,
        device: torch.device | str | int | None = None,
        pin_memory: bool = False,
        collate_fn: Callable[[list[Element]], Element] | None = None,
        decode: Decoding = "cpu",
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise UsageError(f"dataset must be a recordio.Dataset; got {type(dataset).__name__}.")
        validate_choice("decode", decode, "cpu", "device")
        # The pipeline that this loader iterates over. `recordio.view` also reads this attribute.
        self._batches = dataset._with_root(apply_collate_fn(dataset._root, collate_fn))
        self.dataset = dataset._get_record_dataset()
        self.collate_fn = collate_fn
        self.device = _resolve_device(device)
        self._decodes_on_device = decode == "device"
        if self._decodes_on_device:
            _check_device_decoding(dataset._root.properties, collate_fn is not None)
        pin_memory = (pin_memory or self.device.type == "cuda") and torch.cuda.is_available()
        thread_count = resolve_thread_count(dataset._options.threads)
        self._converter = TensorConverter(self.device, pin_memory, thread_count)
        self._skip_count = 0
        self._reset_loop()

    def _reset_loop(self) -> None:
        # The iterator of the latest or pending loop. It must not be named `_iterator`, because
        # Lightning clears that attribute.
        self._loop_iterator: DatasetIterator | None = None
        # The last stage when that iterator was created. Initializing the ranks replaces it.
        self._loop_root: Stage | None = None
        self._resumed_state: dict[str, Json] | None = None  # where `_loop_iterator` started
        self._has_started = False  # a loop has taken `_loop_iterator`, so it is not pending
        self._is_in_loop = False  # no epoch has been selected since that loop started
        self._is_epoch_complete = False
        self._prefetch_count = 0  # the batches that Lightning has fetched but not trained on
        self._cached_length: tuple[tuple[Stage, int], int] | None = None  # ((root, epoch), length)

    def __getstate__(self) -> object:
        """Return the attributes without the running loop, which a copy does not inherit."""
        idle_loader = object.__new__(DataLoader)
        idle_loader._reset_loop()
        return vars(self) | vars(idle_loader)

    def __len__(self) -> int:
        """Return the length of the running loop's epoch or, outside a loop, of the next epoch."""
        coordinator = _attach_to_lightning(self)
        epoch = self._get_epoch()
        cache_key = self._batches._root, epoch
        # A data-dependent length costs a scan, and loops request it many times for each epoch.
        if not (self._cached_length and self._cached_length[0] == cache_key):
            length = self._batches._random_access.get_length(epoch)
            if not (coordinator or self._is_running()):
                return length
            self._cached_length = cache_key, length
        return self._cached_length[1]

    @property
    def sampler(self) -> _Sampler:
        """Lightning, and loops written for DistributedSampler, call `loader.sampler.set_epoch`."""
        return _Sampler(self)

    # Accelerate's `skip_first_batches` reads these attributes.
    batch_sampler = sampler
    prefetch_factor = None

    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the next epoch. A state that was loaded for that epoch remains in effect."""
        is_same_epoch = self._loop_iterator is not None and self._loop_iterator.number == epoch
        if self._has_started or not is_same_epoch:
            self._batches.set_epoch(epoch)
        self._is_in_loop = False
        if self._loop_iterator and (self._loop_iterator._is_closed or not is_same_epoch):
            self._reset_loop()

    @public_api
    def skip(self, batches: int) -> DataLoader:
        """Make the next loop skip its first `batches` batches without reading them. Return self."""
        self._skip_count = validate_integer("batches", batches)
        return self

    def __iter__(self) -> _BatchIterator:
        if self._has_started:
            self._loop_iterator = None
            self._has_started = False
        return _BatchIterator(self)

    def state_dict(self) -> dict[str, Json]:
        """Return the state of the latest loop or, after a complete epoch, of the next one."""
        if self._skip_count:
            self._get_pending_iterator()._seek_to(self._skip_count)
        if not (self._loop_iterator and self._has_started):
            return self._get_pending_iterator().state_dict()
        if self._is_epoch_complete:
            return self._loop_iterator.get_next_epoch_state()
        state = self._loop_iterator.state_dict()
        if self._prefetch_count and state["position"]:
            return self._loop_iterator.get_state_at(state["position"] - self._prefetch_count)
        return state

    def load_state_dict(self, state: State) -> None:
        """Make the next loop resume from `state`."""
        if self._has_started:  # the state selects the epoch, even if a loop was abandoned
            self._batches.set_epoch(self._batches._refresh_counter().next_epoch)
        iterator = self._get_pending_iterator().load_state_dict(_adapt_to_lightning(state))
        self._resumed_state = iterator.state_dict()
        if lightning.get_coordinator() and iterator._is_at_end():
            self._loop_iterator = None  # otherwise Lightning would count an epoch with no batches

    def _is_running(self) -> bool:
        iterator = self._loop_iterator
        return bool(iterator and self._has_started and self._is_in_loop and not iterator._is_closed)

    def _get_pending_iterator(self) -> DatasetIterator:
        """Return the iterator of the next loop, creating it if necessary."""
        self._batches._refresh_counter()
        pending_iterator = None if self._has_started else self._loop_iterator
        if pending_iterator is None or self._loop_root is not self._batches._root:
            self._loop_iterator = self._batches._create_iterator(
                self._decodes_on_device, self._append_tensor_stage
            )
            self._loop_root = self._batches._root
            self._has_started = False
            self._resumed_state = None
            if pending_iterator:  # it was created before the ranks were initialized
                self.load_state_dict(pending_iterator.state_dict())
                return self._get_pending_iterator()
        assert self._loop_iterator
        self._loop_iterator._apply_set_epoch()
        if self._resumed_state and self._resumed_state["pass"] != self._loop_iterator.number:
            self._resumed_state = None
        return self._loop_iterator

    def _append_tensor_stage(self, root: Stage) -> Stage:
        check_ranks_get_different_batches(root)
        return Map(root, self._converter, "")

    def _start_loop(self) -> DatasetIterator:
        iterator = self._get_pending_iterator()
        self._has_started = self._is_in_loop = True
        self._report_progress(prefetch_count=0, is_epoch_complete=False)
        if self._skip_count:
            iterator._seek_to(self._skip_count)
            self._resumed_state = iterator.state_dict()
            self._skip_count = 0
        return iterator

    def _get_properties(self) -> StageProperties:
        return self._batches._root.properties

    def _get_epoch(self) -> int:
        if self._loop_iterator and self._is_running():
            return self._loop_iterator.number
        return self._get_next_epoch()

    def _get_next_epoch(self) -> int:
        if self._loop_iterator and not self._has_started:
            return self._get_pending_iterator().number
        return self._batches._refresh_counter().next_epoch

    def _set_next_epoch(self, epoch: int) -> None:
        self._is_in_loop = False
        is_pending = self._loop_iterator is not None and not self._has_started
        if not (is_pending and (self._get_next_epoch() == epoch or self._resumed_state)):
            self._batches.set_epoch(epoch)

    def _count_resumed_batches(self) -> float | None:
        state = self._resumed_state
        iterator = self._loop_iterator
        if not (state and iterator and state["pass"] == self._get_epoch()):
            return None
        if not (state["position"] or state.get("origin")):
            return None
        if self._get_properties().cardinality.is_infinite:
            return math.inf
        # After a change of the ranks or the batch size, positions are relative to "origin".
        length = iterator._get_length() if state.get("origin") else len(self)
        return length - int(state["position"])

    def _report_progress(self, prefetch_count: int, is_epoch_complete: bool) -> None:
        self._prefetch_count = prefetch_count
        self._is_epoch_complete = is_epoch_complete


class _Sampler:
    """Receives `set_epoch`. The dataset determines the order, so there are no indices."""

    def __init__(self, loader: DataLoader) -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        coordinator = lightning.get_coordinator()
        if not (coordinator and coordinator.handle_sampler_epoch(self._loader)):
            self._loader.set_epoch(epoch)

    def __iter__(self) -> NoReturn:
        raise UsageError(
            "DataLoader.sampler is not iterable, because the dataset determines the order. Instead "
            "of skip_first_batches(loader, n), call loader.skip(n)."
        )


def _adapt_to_lightning(state: State) -> State:
    """During `Trainer.fit`, make `state` loadable on all ranks: Lightning saves only rank 0's."""
    return remove_segment_offsets(state) if lightning.get_coordinator() else state


class _BatchIterator:
    """Iterates over one epoch, selected on first use because Lightning calls iter() early."""

    def __init__(self, loader: DataLoader) -> None:
        self._loader = loader

    @functools.cached_property
    def _loop_iterator(self) -> DatasetIterator:
        iterator = self._loader._start_loop()
        # The loader retains the iterator for its state, so stop its threads when the loop is left.
        weakref.finalize(self, iterator.close).atexit = False
        return iterator

    def state_dict(self) -> dict[str, Json]:
        return self._loop_iterator.state_dict()

    def load_state_dict(self, state: State) -> _BatchIterator:
        self._loop_iterator.load_state_dict(_adapt_to_lightning(state))
        return self

    def __iter__(self) -> _BatchIterator:
        return self

    def __next__(self) -> Element:
        try:
            element = next(self._loop_iterator)
        except StopIteration:
            if self._loader._loop_iterator is self._loop_iterator:
                self._loader._reset_loop()
            raise
        if type(element) is PendingElement:
            return element.wait_for_transfer(self._loader.device)
        return element


class IterableDataset(torch.utils.data.IterableDataset[Element], EpochSource):
    """Adapts `dataset` to PyTorch's DataLoader. Each of n workers reads every nth element."""

    _latest_iterator: weakref.ref[DatasetIterator] | None = None  # of this process

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    def __getstate__(self) -> object:
        return vars(self) | {"_latest_iterator": None}

    def __iter__(self) -> Iterator[Element]:
        # Lightning does not partition an iterable dataset among the ranks.
        if detect_distributed_framework() == "Lightning":
            check_ranks_get_different_batches(self.dataset._root)
        iterator = iter(self.dataset)
        self._latest_iterator = weakref.ref(iterator)
        return iterator

    def __len__(self) -> int:
        _attach_to_lightning(self)
        epoch = self._get_epoch()
        return self.dataset._random_access.get_length(epoch)

    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the next epoch. Accelerate and Hugging Face's `Trainer` call this."""
        self._set_next_epoch(epoch)
        if detect_distributed_framework() == "Accelerate":
            self.dataset._refresh_counter()
            check_not_sharded_twice(self.dataset._root)

    def _get_properties(self) -> StageProperties:
        return self.dataset._root.properties

    def _get_epoch(self) -> int:
        iterator = self._latest_iterator() if self._latest_iterator else None
        return iterator.number if iterator and not iterator._is_closed else self._get_next_epoch()

    def _get_next_epoch(self) -> int:
        return self.dataset._refresh_counter().next_epoch

    def _set_next_epoch(self, epoch: int) -> None:
        self._latest_iterator = None
        self.dataset.set_epoch(epoch)


def _resolve_device(device: torch.device | str | int | None) -> torch.device:
    """Return the torch.device for `device`. The index of a CUDA device is always set."""
    torch_device = torch.device(f"cuda:{device}" if isinstance(device, int) else device or "cpu")
    if torch_device.type != "cuda":
        return torch_device
    if not torch.cuda.is_available():
        raise UsageError(
            f"device={str(torch_device)!r} requires CUDA, but torch.cuda.is_available() is False. "
            "Pass device='cpu'."
        )
    if torch_device.index is None:  # The current device is per thread, so record the caller's.
        return torch.device("cuda", torch.cuda.current_device())
    return torch_device


def _check_device_decoding(properties: StageProperties, has_collate_fn: bool) -> None:
    """Raise UsageError if TorchCodec is missing, or if the pipeline needs pixels on the CPU."""
    import_optional("torchcodec.decoders", "gpu")
    if properties.elements.is_mapped or properties.skips_errors or has_collate_fn:
        raise UsageError(
            "decode='device' cannot be combined with map(), cache(), collate_fn or "
            "on_error='skip', which need the pixels on the CPU. Transform the batch in the "
            "training loop, or pass decode='cpu'."
        )


def _attach_to_lightning(source: EpochSource) -> FitCoordinator | None:
    """Notify the running Trainer's coordinator of a len() call, and return it, if there is one."""
    if coordinator := lightning.get_coordinator():
        coordinator.handle_length_request(source)
    else:
        lightning.check_callback_is_registered()
    return coordinator
