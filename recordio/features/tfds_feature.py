"""The spec for features that use the custom encodings of TensorFlow Datasets (TFDS)."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, cast

import numpy as np

from recordio.arguments import validate_choice, validate_integer
from recordio.errors import UsageError
from recordio.features.columns.containers import ArrayList, BytesColumn, Column, Ragged
from recordio.features.columns.errors import RowError
from recordio.features.columns.indexing import compute_offsets, make_row_lookup
from recordio.features.columns.parser import Layout, ParsedColumn
from recordio.features.images.image import Image
from recordio.features.images.image_column import ImageColumn, ImageView
from recordio.features.specs.arrays import Raw
from recordio.features.specs.base import DecodeContext, Spec, normalize_shape, reject_reference
from recordio.features.specs.lists import VarLen
from recordio.types import Array, Element, PixelType

_FLAT_VALUES_SUFFIX = "/ragged_flat_values"
_MAX_SEQUENCE_DEPTH = 32


def get_list_dtype(dtype: str) -> str:
    """Return the dtype for reading a list of `dtype`. NumPy has no bfloat16; float32 is exact."""
    return "float32" if dtype == "bfloat16" else dtype


@dataclass(frozen=True, repr=False)
class TfdsFeature(Spec):
    """A feature of a TFDS directory that no other spec reads. It is created from `features.json`.

    These features are nested sequences, which become nested `Ragged` columns; arrays with an
    unknown dimension after the first, or with several; and float32 depth images.

    shape: the shape of one item, with None for a dimension that varies.
    sequences: the number of nested sequences around the items.
    encoding: "none", "bytes", "zlib" or "image".
    like: False keeps images or boxes as they are stored, even if an `Image` is cropped or flipped.
    """

    dtype: str
    shape: Any = ()
    sequences: int = 0
    encoding: str = "none"
    like: Literal[False] | None = field(default=None, kw_only=True)

    def _validate_arguments(self) -> None:
        super()._validate_arguments()
        reject_reference(self, "Image(like=) or Boxes")
        validate_choice("encoding", self.encoding, "none", "bytes", "zlib", "image")
        if validate_integer("sequences", self.sequences) > _MAX_SEQUENCE_DEPTH:
            raise UsageError(
                f"sequences must be at most {_MAX_SEQUENCE_DEPTH}; got {self.sequences}."
            )
        self._set_fields(shape=normalize_shape(self.shape, allow_unknown=True))
        _ = self.flat_spec  # raises now if the dtype or the shape is invalid

    @functools.cached_property
    def flat_spec(self) -> Spec:
        """The spec that reads all items of a record as one list, without the nesting."""
        many = self.sequences > 0
        if self.encoding == "image":
            height, width, channels = self.shape
            size = (height, width) if height and width and channels else None
            if self.dtype == "float32":  # The four bytes of each float are stored as RGBA.
                return Image(size, channels=4, many=many)
            dtype = cast(PixelType, self.dtype)
            return Image(size, channels=channels or None, dtype=dtype, many=many)
        if self.encoding == "none":
            return VarLen(get_list_dtype(self.dtype), () if None in self.shape else self.shape)
        return Raw(
            "uint16" if self.dtype == "bfloat16" else self.dtype,
            (None,) if self._has_stored_shape else self.shape,
            many=many,
            compression="zlib" if self.encoding == "zlib" else None,
        )

    @property
    def _has_stored_shape(self) -> bool:
        """Whether each item is stored under two keys, `value` and `shape`."""
        return self.encoding in ("bytes", "zlib") and self.shape.count(None) > 1

    @property
    def layout(self) -> Layout:
        return self.flat_spec.layout

    def get_stored_key(self, name: str) -> str:
        key = super().get_stored_key(name)
        return self._add_ragged_suffix(f"{key}/value" if self._has_stored_shape else key)

    def _add_ragged_suffix(self, key: str) -> str:
        return key + _FLAT_VALUES_SUFFIX if self.sequences > 1 else key

    def get_dependencies(self, name: str) -> dict[str, Spec]:
        """Return the specs of the inner sequences' lengths, outermost first, then of the shapes."""
        stem = self.get_stored_key(name).removesuffix(_FLAT_VALUES_SUFFIX)
        keys = [f"{stem}/ragged_row_lengths_{level}" for level in range(self.sequences - 1)]
        if self._has_stored_shape:
            keys.append(self._add_ragged_suffix(f"{super().get_stored_key(name)}/shape"))
        return {key: VarLen("int64") for key in keys}

    def build_column(self, parsed: ParsedColumn, row_count: int, context: DecodeContext) -> Element:
        column: Element = self.flat_spec.build_column(parsed, row_count, context)
        if isinstance(self.flat_spec, Image):
            column = _decode_images(column, self.flat_spec, context)
        if self.encoding == "none" and not self.sequences:
            return ArrayList(
                _reshape_item(row, item, self.shape) for row, item in enumerate(column)
            )
        dependencies = [context.columns[key] for key in self.get_dependencies(context.key)]
        items = column.values if self.sequences else column
        if self._has_stored_shape:
            row_offsets = column.offsets if self.sequences else np.arange(row_count + 1)
            items = self._apply_stored_shapes(items, row_offsets, dependencies.pop())
        if self.encoding != "none" and self.dtype in ("float32", "bfloat16"):
            if isinstance(items, np.ndarray):
                items = self._reinterpret_as_float32(items)
            else:
                items = ArrayList(map(self._reinterpret_as_float32, items))
        if not self.sequences:
            return items
        row_offsets = column.offsets
        for lengths in reversed(dependencies):
            sequence_offsets = compute_offsets(lengths.values)
            _reject_invalid_offsets(sequence_offsets[lengths.offsets] != row_offsets)
            if (is_negative := lengths.values < 0).any():
                _reject_invalid_offsets(compute_offsets(is_negative)[lengths.offsets] != 0)
            items = Ragged(items, sequence_offsets)
            row_offsets = lengths.offsets
        return Ragged(items, row_offsets, column.present)

    def _apply_stored_shapes(
        self, items: ArrayList, row_offsets: Array, shapes: Ragged
    ) -> ArrayList:
        rank = len(self.shape)
        _reject_invalid_offsets(shapes.offsets != row_offsets * rank)
        find_row = make_row_lookup(row_offsets)
        return ArrayList(
            _reshape_item(find_row(index), items[index], shape)
            for index, shape in enumerate(shapes.values.reshape(-1, rank).tolist())
        )

    def _reinterpret_as_float32(self, array: Array) -> Array:
        if self.dtype == "bfloat16":
            array = array.astype(np.uint32) << 16
        return np.ascontiguousarray(array).view(np.float32)

    def prepare_value(self, value: Element) -> object:
        if self.sequences or self._has_stored_shape or self.dtype == "bfloat16":
            raise UsageError(f"only TFDS can write {self!r}. Use another spec for this key.")
        if self.encoding == "image":
            value = np.ascontiguousarray(value, np.float32).view(np.uint8)
        return self.flat_spec.prepare_value(value)


def _decode_images(files: Column, spec: Image, context: DecodeContext) -> Column:
    view = ImageView("", spec, spec.size)
    images = ImageColumn(files, [view], context._replace(defers_images=False))
    crops = images.compute_crop_parameters(view, images.read_sizes())
    return images.resample_views({view.name: crops})[view.name]


def _reshape_item(row: int, values: Element, shape: Sequence[int | None]) -> Array:
    """Return `values` as an array of `shape`, or raise `RowError` for `row`."""
    array = np.array(values, object) if isinstance(values, list | BytesColumn) else values
    try:
        return np.asarray(array).reshape([-1 if size is None else size for size in shape])
    except ValueError:
        message = f"has {len(array)} values, which cannot be reshaped to {tuple(shape)}."
        raise RowError(row, message) from None


def _reject_invalid_offsets(is_invalid_offset: Array) -> None:
    """Raise `RowError` for the first row `i` for which `is_invalid_offset[i + 1]` is true."""
    if is_invalid_offset.any():
        row = int(np.argmax(is_invalid_offset)) - 1
        raise RowError(row, "does not match its stored sequence lengths or shapes.")
