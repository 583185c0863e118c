"""The storage of cache(): in memory, or in unnamed temporary files."""

import copy
import io
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from recordio.errors import UsageError
from recordio.features.columns.containers import ArrayList, BytesColumn, Column, Columns, Ragged
from recordio.features.columns.nested import estimate_nbytes, map_children
from recordio.format.example_encoder import is_missing
from recordio.formatting import format_size
from recordio.pipeline.core.column_types import ColumnTypes
from recordio.pipeline.core.results import Elements, Result, Table
from recordio.storage.store import translate_os_errors
from recordio.system import allocate_file_space, read_at, write_at
from recordio.system.limits import get_available_memory
from recordio.types import Array, Element, Ints

# The states of a slot: it is empty, a row of the dense columns, or a separately stored element.
EMPTY_SLOT, _COLUMN_SLOT, _ELEMENT_SLOT = range(3)

# The total size is extrapolated once either of these has been stored.
_MIN_SAMPLE_COUNT = 64
_MIN_SAMPLE_BYTES = 1 << 30
_SPACE_CHECK_INTERVAL_BYTES = 64 << 20
_MAX_FREE_SPACE_FRACTION = 0.9
_MAX_INLINE_BYTES = 256  # longer bytes values go into the file, like arrays


@dataclass(frozen=True, slots=True)
class _FileArray:
    """A reference to an array in the store's file. The dtype `object` marks a bytes value."""

    offset: int
    dtype: np.dtype[np.generic]
    shape: tuple[int, ...]


class ElementStore:
    """The cached elements of one process, in `slot_count` numbered slots.

    Tables of dense arrays are copied into preallocated columns. Other elements are stored one by
    one. With a `directory`, the columns and the elements' arrays are in temporary files.

    image_keys: keys whose arrays the caller never modifies or exposes, so `load_elements` need not
        copy them.
    is_count_exact: False if `slot_count` is only an upper bound. No columns are then allocated.
    """

    def __init__(
        self,
        slot_count: int,
        directory: str | None,
        image_keys: Collection[str] = (),
        is_count_exact: bool = True,
    ) -> None:
        self.pid = os.getpid()
        self.slot_count = slot_count
        self.slot_states = np.zeros(slot_count, np.uint8)
        self._directory = directory
        self._image_keys = image_keys
        self._is_count_exact = is_count_exact
        self._columns: dict[str, Array] | None = None
        self._elements: dict[int, Element] = {}
        self._column_types: ColumnTypes = {}
        self._stored_count = 0
        self._stored_bytes = 0
        self._next_check_bytes = 0
        self._lock = threading.Lock()
        self._file: io.FileIO | None = None
        self._file_size = 0
        if directory is not None:
            with translate_os_errors("create a cache in", directory):
                os.makedirs(directory, exist_ok=True)
                self._file = tempfile.TemporaryFile(dir=directory, buffering=0)
            weakref.finalize(self, self._file.close).atexit = False

    def store_elements(self, slots: Ints, result: Result) -> None:
        """Copy the elements of `result` into `slots`, except those that were skipped as corrupt."""
        if result.skipped_mask is not None:
            valid_rows = np.flatnonzero(~result.skipped_mask)
            slots, result = slots[valid_rows], result.take(valid_rows)
        if isinstance(result, Table):
            if len(result) and (columns := self._get_matching_columns(result)):
                for key, column in columns.items():
                    column[slots] = result.columns[key]
                self.slot_states[slots] = _COLUMN_SLOT
                return
            # The images of one task may have equal shapes by chance, so always store them as lists.
            image_columns = {key: _to_array_list(result.columns[key]) for key in self._image_keys}
            result = Table(result.columns | image_columns, len(result))
        elements = result.to_elements()
        self._check_projected_size(elements.items)
        self._column_types = elements.column_types
        stored_elements = (_copy_element(element, self._store_leaf) for element in elements.items)
        self._elements.update(zip(slots.tolist(), stored_elements, strict=True))
        self.slot_states[slots] = _ELEMENT_SLOT

    def load_elements(self, slots: Ints, slot_state: int) -> Table | Elements:
        """Return copies of the elements in `slots`, all of which are in `slot_state`."""
        if slot_state == _COLUMN_SLOT and self._columns:
            columns: Columns = {key: column.take(slots, 0) for key, column in self._columns.items()}
            return Table(columns, len(slots))
        elements = [self._load_element(self._elements[slot]) for slot in slots.tolist()]
        return Elements(elements, self._column_types)

    # Dense columns

    def _get_matching_columns(self, table: Table) -> dict[str, Array] | None:
        """Return the columns, if `table` has their schema. The first dense table allocates them."""
        arrays = {
            key: column
            for key, column in table.columns.items()
            if isinstance(column, np.ndarray) and column.dtype != object
        }
        if not self._is_count_exact or len(arrays) < len(table.columns):
            return None
        with self._lock:
            if not self._columns:
                row_bytes = sum(array[0].nbytes for array in arrays.values())
                self._check_free_space(self.slot_count * row_bytes)
                self._columns = {key: self._allocate_column(array) for key, array in arrays.items()}
        return self._columns if _get_schema(self._columns) == _get_schema(arrays) else None

    def _allocate_column(self, template: Array) -> Array:
        """Return an array with a row for each slot, and the dtype and row shape of `template`."""
        shape = (self.slot_count, *template.shape[1:])
        if not self._file or not template.size:
            return np.empty(shape, template.dtype)
        with (
            translate_os_errors("write the cache in", str(self._directory)),
            tempfile.TemporaryFile(dir=self._directory) as file,
        ):
            # Writing to a sparse memory-mapped file on a full disk would raise SIGBUS.
            allocate_file_space(file.fileno(), self.slot_count * template[0].nbytes)
            return np.asarray(np.memmap(file, template.dtype, "w+", shape=shape))

    # Separately stored elements

    def _load_element(self, element: Element) -> Element:
        if self._file or not self._image_keys:
            return _copy_element(element, self._load_leaf)
        return {
            key: value if key in self._image_keys else _copy_element(value, self._load_leaf)
            for key, value in element.items()
        }

    def _store_leaf(self, leaf: Array | bytes) -> Element:
        """Return the stored form of `leaf`: a copy in memory, or a `_FileArray`."""
        if not self._file or (isinstance(leaf, np.ndarray) and leaf.dtype == object):
            return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
        array = np.frombuffer(leaf, np.uint8) if isinstance(leaf, bytes) else leaf
        dtype = np.dtype(object) if isinstance(leaf, bytes) else array.dtype
        return _FileArray(self._append_to_file(array), dtype, array.shape)

    def _append_to_file(self, array: Array) -> int:
        """Write the bytes of `array` at the end of the file, and return their offset."""
        assert self._file
        with self._lock:
            start = self._file_size
            self._file_size += array.nbytes
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        written_count = 0
        with translate_os_errors("write the cache in", str(self._directory)):
            while written_count < len(data):
                offset = start + written_count
                written_count += write_at(self._file.fileno(), data[written_count:].data, offset)
        return start

    def _load_leaf(self, leaf: Element) -> Element:
        """Return a copy of the value for which `_store_leaf` returned `leaf`."""
        if not isinstance(leaf, _FileArray):
            return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
        assert self._file
        is_bytes = leaf.dtype == object
        array = np.empty(leaf.shape, np.uint8 if is_bytes else leaf.dtype)
        unfilled_bytes = array.reshape(-1).view(np.uint8)
        offset = leaf.offset
        while len(unfilled_bytes):
            read_count = read_at(self._file.fileno(), unfilled_bytes.data, offset)
            unfilled_bytes = unfilled_bytes[read_count:]
            offset += read_count
        return array.tobytes() if is_bytes else array

    # Free space

    def _check_projected_size(self, new_elements: list[Element]) -> None:
        """Count `new_elements`, and raise as soon as the remaining elements are too large."""
        self._stored_count += len(new_elements)
        self._stored_bytes += sum(map(estimate_nbytes, new_elements))
        if self._stored_count < _MIN_SAMPLE_COUNT and self._stored_bytes < _MIN_SAMPLE_BYTES:
            return
        if self._stored_bytes < self._next_check_bytes:
            return
        if self._is_count_exact:
            remaining_count = int(np.count_nonzero(self.slot_states == EMPTY_SLOT))
        else:
            remaining_count = self._stored_count  # assume that the store will double
        self._check_free_space(remaining_count * self._stored_bytes // self._stored_count)
        self._next_check_bytes = self._stored_bytes + _SPACE_CHECK_INTERVAL_BYTES

    def _check_free_space(self, required_bytes: int) -> None:
        if self._directory:
            free_bytes = shutil.disk_usage(self._directory).free
            location = f"in {self._directory}"
            advice = "Pass a directory on a larger disk"
        else:
            free_bytes = get_available_memory()
            location = "of memory"
            advice = "Store them on disk with cache(folder)"
        if required_bytes > _MAX_FREE_SPACE_FRACTION * free_bytes:
            raise UsageError(
                f"cache(): storing {self.slot_count:,} elements needs about "
                f"{format_size(required_bytes)} more, and {format_size(free_bytes)} {location} is "
                f"free. {advice}, or remove cache()."
            )


def _get_schema(columns: dict[str, Array]) -> dict[str, object]:
    """Return the dtype and row shape of each column."""
    return {key: (column.dtype, column.shape[1:]) for key, column in columns.items()}


def _to_array_list(images: Column) -> Column:
    """Return `images` with a separate array for each image."""
    if isinstance(images, Ragged):
        return Ragged(ArrayList(images.values), images.offsets, images.present)
    return ArrayList(images)


def _copy_element(value: Element, copy_leaf: Callable[[Element], Element]) -> Element:
    """Return a deep copy of `value`, with `copy_leaf` applied to each array and long bytes."""
    if is_missing(value):
        return copy.copy(value)
    is_long_bytes = isinstance(value, bytes) and len(value) > _MAX_INLINE_BYTES
    if isinstance(value, np.ndarray | _FileArray) or is_long_bytes:
        return copy_leaf(value)
    if value is None or isinstance(value, np.generic | int | float | str | bytes):
        return value
    if hasattr(value, "SerializeToString"):  # a protobuf message
        return copy.deepcopy(value)
    if isinstance(value, dict | list | tuple):
        return map_children(lambda child: _copy_element(child, copy_leaf), value)
    if isinstance(value, BytesColumn):
        start, stop = value.offsets[[0, -1]]
        data = value.data if isinstance(value.data, _FileArray) else value.data[start:stop]
        return type(value)(copy_leaf(data), value.offsets - start)
    if isinstance(value, Ragged):
        return Ragged(*_copy_element((value.values, value.offsets, value.present), copy_leaf))
    raise UsageError(
        f"cache(): a value of type {type(value).__name__} cannot be stored. Create it in a map() "
        "after cache()."
    )
