"""Converts batches of arrays to batches of tensors, on the worker threads."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from recordio.arguments import public_api
from recordio.errors import UsageError
from recordio.features.columns.containers import ArrayList, BytesColumn, Ragged
from recordio.features.columns.nested import map_children
from recordio.features.images.deferred import EncodedImage, has_encoded_images
from recordio.torch.gpu_jpeg import decode_on_device, supports_device_decoding
from recordio.types import Element


# Lightning's precision plugins cast the fields of a dataclass, and reject a frozen one.
@dataclass(eq=False)
class RaggedTensor:
    """A `Ragged` column as two tensors. Row i is values[offsets[i]:offsets[i + 1]]."""

    values: Any  # a tensor, or a RaggedTensor if the rows are ragged too
    offsets: torch.Tensor

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, key: int | slice | ArrayLike | torch.Tensor) -> Any:
        """Return a row for an integer, or a RaggedTensor for a slice, indices or a mask."""
        key = key.cpu().numpy() if isinstance(key, torch.Tensor) else key
        selection = Ragged(self.values, self.offsets.cpu().numpy())[key]
        if not isinstance(selection, Ragged):
            return selection
        offsets = torch.as_tensor(selection.offsets, device=self.offsets.device)
        return RaggedTensor(selection.values, offsets)

    def __iter__(self) -> Iterator[Any]:
        return (self.values[start:stop] for start, stop in pairwise(self.offsets.tolist()))

    @property
    def lengths(self) -> torch.Tensor:
        return self.offsets.diff()

    @property
    def device(self) -> torch.device:
        return self.offsets.device

    @property
    def nbytes(self) -> int:
        return int(self.values.nbytes + self.offsets.nbytes)

    def to(self, *arguments: Any, **options: Any) -> "RaggedTensor":
        """Apply `Tensor.to` to `values`. `offsets` moves to the same device and keeps its dtype."""
        values = self.values.to(*arguments, **options)
        non_blocking = options.get("non_blocking", False)
        return RaggedTensor(values, self.offsets.to(values.device, non_blocking=non_blocking))

    def pin_memory(self) -> "RaggedTensor":
        return RaggedTensor(self.values.pin_memory(), self.offsets.pin_memory())

    def tolist(self) -> list[Any]:
        return [row.tolist() for row in self]

    def rows(self) -> list[torch.Tensor]:
        """Return a tensor for each row, the format of boxes and labels in torchvision."""
        return list(self)

    @public_api
    def padded(self, length: int | None = None, value: float = 0) -> torch.Tensor:
        """Return a dense tensor, with rows padded by `value` to `length` or to the longest row."""
        lengths = self.lengths
        values = self.values
        if isinstance(values, RaggedTensor):
            values = values.padded(None, value)
        max_length = int(lengths.max()) if len(lengths) else 0
        if length is not None and max_length > length:
            raise UsageError(
                f"length must be at least {max_length}, the length of the longest row; "
                f"got {length}."
            )
        shape = (len(lengths), length or max_length, *values.shape[1:])
        result: torch.Tensor = values.new_full(shape, value)
        is_value = torch.arange(result.shape[1], device=result.device) < lengths[:, None]
        result[is_value] = values
        return result


class PendingElement(NamedTuple):
    """An element whose tensors a side stream may still be writing."""

    element: Element
    tensors: list[torch.Tensor]
    ready_event: torch.cuda.Event

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def wait_for_transfer(self, device: torch.device) -> Element:
        """Make the current stream of `device` wait for the element, and return it at once."""
        stream = torch.cuda.current_stream(device)
        stream.wait_event(self.ready_event)
        for tensor in self.tensors:
            # Otherwise the allocator could reuse the memory while this stream still reads it.
            tensor.record_stream(stream)
        return self.element


class TensorConverter:
    """The function of a loader's last stage: converts an element's arrays to tensors on `device`.

    For a CUDA device it returns a PendingElement. `thread_count` threads may call it concurrently.
    """

    def __init__(self, device: torch.device, pin_memory: bool, thread_count: int) -> None:
        self._device = device
        self._pin_memory = pin_memory
        self._thread_count = thread_count
        self._is_zero_copy = device.type == "cpu" and not pin_memory
        self._thread_state = threading.local()

    def __reduce__(self) -> tuple[object, ...]:
        return TensorConverter, (self._device, self._pin_memory, self._thread_count)

    def __call__(self, element: Element) -> Element:
        if self._is_zero_copy and isinstance(element, dict):
            # This fast path dominates the time for tables with many columns. `from_numpy` raises
            # for a dtype or stride that tensors do not support, which the general path handles.
            with contextlib.suppress(TypeError, ValueError):
                from_numpy, convert_value = torch.from_numpy, self._convert_value
                return {
                    key: from_numpy(column)
                    if type(column) is np.ndarray and column.flags.writeable
                    else convert_value(column, [])
                    for key, column in element.items()
                }
        tensors: list[torch.Tensor] = []
        if self._device.type != "cuda":
            return self._convert_value(element, tensors)
        thread_state = self._thread_state
        if not hasattr(thread_state, "stream"):
            torch.cuda.set_device(self._device)  # Otherwise this thread allocates memory on GPU 0.
            thread_state.stream = torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]
        with torch.cuda.stream(thread_state.stream):
            device_element = self._convert_value(element, tensors)
            return PendingElement(device_element, tensors, thread_state.stream.record_event())

    def _convert_value(self, value: Element, tensors: list[torch.Tensor]) -> Element:
        """Return `value` with its arrays as tensors. Append transferred tensors to `tensors`."""
        if isinstance(value, dict):
            return {key: self._convert_value(item, tensors) for key, item in value.items()}
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            if not (value.ndim and value.flags.carray and value.dtype.isnative):
                value = np.array(value, value.dtype.newbyteorder("="), order="C")
            value = torch.from_numpy(value)
            if self._is_zero_copy:
                return value
        if isinstance(value, EncodedImage):
            return self._convert_value([value], tensors)[0]
        if has_encoded_images(value):
            if not supports_device_decoding(value[0]):
                pixels = ArrayList(image.decode_pixels() for image in value).stack_if_uniform()
                return self._convert_value(pixels, tensors)
            value = decode_on_device(value, self._device, self._thread_count)
        if isinstance(value, torch.Tensor):
            if self._pin_memory and value.device.type == "cpu":
                value = value.pin_memory()
            tensor = value.to(self._device, non_blocking=self._device.type == "cuda")
            tensors.append(tensor)
            return tensor
        if isinstance(value, Ragged) and not _has_bytes_values(value):
            values = self._convert_value(value.values, tensors)
            return RaggedTensor(values, self._convert_value(value.offsets, tensors))
        if isinstance(value, list | tuple):
            children = value if isinstance(value, tuple) else list(value)
            return map_children(lambda child: self._convert_value(child, tensors), children)
        return value


def _has_bytes_values(column: object) -> bool:
    while isinstance(column, Ragged):
        column = column.values
    return isinstance(column, BytesColumn)
