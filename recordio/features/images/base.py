"""The base class of `Image` and `Mask`."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from recordio.errors import UsageError
from recordio.features.columns.containers import ArrayList, BytesColumn, Column, Ragged
from recordio.features.columns.errors import RowError
from recordio.features.columns.indexing import make_row_lookup
from recordio.features.columns.parser import Layout, ParsedColumn
from recordio.features.specs.arrays import BytesSpec, Raw
from recordio.features.specs.base import STRING_COLUMN_TYPES, DecodeContext, Spec
from recordio.features.specs.lists import FeatureList
from recordio.imaging.geometry import CropTable
from recordio.imaging.resize import PixelBatch
from recordio.system.buffer_pool import BufferPool
from recordio.types import Array, Bytes, Element, ImageSize, Ints


class BaseImageSpec(BytesSpec):
    """Pixels that are stored as image files or, with `raw`, as arrays.

    `build_column` returns them as they are stored, because their crop can depend on other columns.
    `JointTransform` then decodes them, and calls `resample_batch`.
    """

    raw: Any
    like: str | Literal[False] | None
    channels: Any
    dtype: Any
    fill: float

    def _validate_arguments(self) -> None:
        super()._validate_arguments()
        if not isinstance(self.fill, int | float | np.number):
            raise UsageError(f"fill must be a number; got {self.fill!r:.60}.")
        self._set_fields(fill=np.asarray(self.fill).item())
        if self.raw is not None and not isinstance(self.raw, Spec):
            try:
                self._set_fields(raw=Raw("uint8", self.raw).shape)
            except UsageError as error:
                raise UsageError(f"raw is invalid: {error.args[0]}") from None
        if self.key and getattr(self.raw, "key", None) not in (None, self.key):
            raise UsageError(
                f"key={self.key!r} conflicts with raw={self.raw!r}. Pass only one key."
            )
        _ = self.array_spec  # raises now if `raw` is invalid

    @functools.cached_property
    def array_spec(self) -> Spec | None:
        """The spec that reads the stored arrays, or None if files are stored."""
        raw = self.raw
        if raw is None:
            return None
        if not isinstance(raw, Spec):
            return Raw("uint16" if self.dtype == "uint16" else "uint8", raw, many=self.many)
        if not isinstance(raw, BaseImageSpec | FeatureList):
            if isinstance(raw, BytesSpec):
                return replace(raw, many=self.many)  # type: ignore[call-arg]
            is_numeric = getattr(raw, "dtype", "bytes") not in STRING_COLUMN_TYPES
            is_sequence = bool(getattr(raw, "sequences", 0))  # only a TfdsFeature can be one
            if is_numeric and is_sequence == self.many:
                return raw
        raise UsageError(f"raw must be a shape, a Raw or a Tensor; got {raw!r}.")

    @functools.cached_property
    def buffer_pool(self) -> BufferPool:
        return BufferPool()

    @property
    def layout(self) -> Layout:
        return self.array_spec.layout if self.array_spec else super().layout

    def get_stored_key(self, name: str) -> str:
        key = super().get_stored_key(name)
        return self.array_spec.get_stored_key(key) if self.array_spec else key

    def get_dependencies(self, name: str) -> dict[str, Spec]:
        if not self.array_spec:
            return {}
        return self.array_spec.get_dependencies(super().get_stored_key(name))

    def build_column(self, parsed: ParsedColumn, row_count: int, context: DecodeContext) -> Column:
        if not self.array_spec:
            return super().build_column(parsed, row_count, context)
        if self.key is not None:
            context = context._replace(key=self.key)
        column = self.array_spec.build_column(parsed, row_count, context)
        if not isinstance(column, Ragged):
            return self._normalize_axes(column, find_row=lambda index: index)
        values = self._normalize_axes(column.values, make_row_lookup(column.offsets))
        return Ragged(values, column.offsets, column.present)

    def _normalize_axes(self, arrays: Element, find_row: Callable[[int], int]) -> Column:
        """Return each array as (height, width, channels). `find_row` maps its index to its row."""
        if isinstance(arrays, np.ndarray):
            return self._to_channels_last(arrays, find_row(0))
        return ArrayList(
            self._to_channels_last(array[None], find_row(index))[0]
            for index, array in enumerate(arrays)
        )

    def _to_channels_last(self, images: Array, row: int) -> Array:
        """Return `images` as (image_count, height, width, channels). An error names `row`."""
        shape = images.shape[1:]
        if len(shape) not in (2, 3) or 0 in shape or images.dtype.kind not in "iubf":
            message = (
                f"has dtype {images.dtype} and shape {shape}, which is not an image. "
                "Pass raw=(height, width, channels)."
            )
            raise RowError(row, message, "image")
        if len(shape) == 2:
            return images[..., None]
        is_planar = getattr(self, "planar", None)
        if is_planar is None:
            first_size, middle_size, last_size = shape
            is_planar = last_size > 4 and first_size < min(middle_size, last_size)
            if is_planar and first_size > 4 and middle_size != last_size:
                message = (
                    f"has the ambiguous shape {shape}. Pass planar=True if the channels are the "
                    "first axis, and planar=False if they are the last."
                )
                raise RowError(row, message, "image")
        return np.ascontiguousarray(images.transpose(0, 2, 3, 1)) if is_planar else images

    def decode(self, values: BytesColumn, row_offsets: Ints, context: DecodeContext) -> Column:
        return values

    def prepare_value(self, value: Element) -> object:
        if self.array_spec:
            return self.array_spec.prepare_value(value)
        return super().prepare_value(value)

    @abstractmethod
    def decode_file(self, data: Bytes) -> Array:
        """Return the (height, width, channels) pixels of one file, without cropping."""

    @abstractmethod
    def get_fast_path_channels(self, format_code: int, stored_channels: int) -> int:
        """Return the channel count of `decode_file` for 8-bit files with this header, or 0.

        0 means that `ImageBatchDecoder` cannot reproduce the result of `decode_file`, since it only
        copies or drops channels. `image_headers` defines the values of `format_code`.
        """

    @abstractmethod
    def get_output_shape(self, size: ImageSize) -> tuple[int, ...] | None:
        """Return the shape of one output, or None if it or the dtype depends on the stored data."""

    @abstractmethod
    def resample_batch(
        self, batch: PixelBatch, crops: CropTable, needs_padding: bool, output: Array | None
    ) -> Array:
        """Return the transformed images, in `output` if given. All `crops` have one output size."""

    def _fill_with_padding(self, output: Array) -> None:
        if output.dtype.kind in "iu":
            limits = np.iinfo(output.dtype)
            if self.fill % 1 or not limits.min <= self.fill <= limits.max:
                raise UsageError(
                    f"{type(self).__name__}(): fill={self.fill} is invalid for {output.dtype} "
                    f"pixels: it must be an integer from {limits.min} to {limits.max}."
                )
        output.fill(self.fill)


def get_image_spec(spec: Spec | None) -> BaseImageSpec | None:
    """Return `spec`, or a feature list's frame spec, if that is an `Image` or a `Mask`."""
    spec = spec.frame_spec if isinstance(spec, FeatureList) else spec
    return spec if isinstance(spec, BaseImageSpec) else None
