"""The specs for coordinates that are transformed with an image: `Boxes` and `Geometry`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, get_args

import numpy as np

from recordio.arguments import validate_choice
from recordio.errors import UsageError
from recordio.features.columns.containers import Column, Ragged
from recordio.features.columns.errors import RowError
from recordio.features.columns.indexing import compute_offsets, make_row_lookup
from recordio.features.columns.parser import Layout, ParsedColumn
from recordio.features.specs.base import DecodeContext, Spec
from recordio.features.specs.lists import VarLen
from recordio.formatting import format_count
from recordio.imaging.geometry import CropTable, compute_affine_matrices
from recordio.kernels.images import crop_geometry
from recordio.kernels.records.protobuf_wire import FLOAT
from recordio.types import Array, BoxOrder, BoxUnits, Element, Ints

BOX_SIDES = ("xmin", "ymin", "xmax", "ymax")
_MAX_FRACTION = 1.5  # A box may extend beyond its image, but a larger coordinate must be in pixels.
_MIN_VISIBLE_SIDE = 1e-3  # in output pixels; a smaller side is the rounding error of fractions


@dataclass(frozen=True, repr=False)
class Boxes(Spec):
    """Bounding boxes, transformed with their image. A batch is `Ragged`, with (n, 4) float32 rows.

    Each box is (left, top, right, bottom) in output pixels, clipped to the visible image.

    like: the name of the `Image`. It defaults to the only one.
    key: one key with four numbers for each box, or four keys. It defaults to the object-detection
        keys, such as `image/object/bbox/xmin`, or to TFDS's `bbox`.
    format: the meaning of the four stored numbers: "xyxy", "yxyx", "xywh" or "cxcywh".
    units: of the stored numbers: "fractions" of the image's sides, or "pixels". By default, floats
        are fractions, and values that are too large for that raise `DataError`.
    drop: whether to drop the boxes outside the crop. Otherwise they remain, with zero area.
    dtype: of the stored numbers: "float32" or "int64". By default it is inferred from the data.
    """

    _: KW_ONLY
    key: Any = None
    like: str | None = None
    format: BoxOrder | None = None
    units: BoxUnits | None = None
    drop: bool = True
    dtype: str | None = None

    def _validate_arguments(self) -> None:
        validate_choice("format", self.format, None, *get_args(BoxOrder))
        validate_choice("units", self.units, None, *get_args(BoxUnits))
        validate_choice("dtype", self.dtype, None, "float32", "int64")
        if self.is_independent:
            raise UsageError(
                "like must be the name of an Image; got False. To read the stored coordinates, use "
                "VarLen(..., like=False)."
            )
        if not isinstance(self.key, list | tuple):
            super()._validate_arguments()
        elif len(set(self.key)) == 4 and all(isinstance(key, str) for key in self.key):
            self._set_fields(key=tuple(self.key))
            self._validate_shared_options()
        else:
            raise UsageError(f"key must be one name or four different names; got {self.key!r:.80}.")

    @functools.cached_property
    def _list_spec(self) -> VarLen:
        """The spec that reads each of the stored keys."""
        return VarLen(self.dtype or "float32", () if isinstance(self.key, tuple) else 4)

    @property
    def layout(self) -> Layout:
        return self._list_spec.layout

    def get_stored_key(self, name: str) -> str:
        return self.key[0] if isinstance(self.key, tuple) else super().get_stored_key(name)

    def get_dependencies(self, name: str) -> dict[str, Spec]:
        return dict.fromkeys(self.key[1:], self._list_spec) if isinstance(self.key, tuple) else {}

    def build_column(self, parsed: ParsedColumn, row_count: int, context: DecodeContext) -> Column:
        """Return (xmin, ymin, xmax, ymax) in the stored units, for `transform_boxes`."""
        column: Element = self._list_spec.build_column(parsed, row_count, context)
        coordinates = column.values.astype(np.float64)
        if isinstance(self.key, tuple):
            other_columns = [context.columns[key] for key in self.key[1:]]
            for key, other_column in zip(self.key[1:], other_columns, strict=True):
                message = f"has different numbers of values in {self.key[0]!r} and {key!r}."
                _reject_invalid(column.lengths != other_column.lengths, lambda row: row, message)
            coordinates = np.column_stack([coordinates, *(item.values for item in other_columns)])
        find_row = make_row_lookup(column.offsets)
        is_finite = np.isfinite(coordinates).all(1)
        _reject_invalid(~is_finite, find_row, "has a box whose coordinates are not all finite.")
        if self.units is None:
            message = (
                "has a box whose coordinates are too large for fractions of the image size. If "
                "they are pixels, pass units='pixels', and check format=."
            )
            _reject_invalid((np.abs(coordinates) > _MAX_FRACTION).any(1), find_row, message)
        corners = _convert_to_xyxy(coordinates, self.format)
        message = f"has a box with a negative width or height, when read as format={self.format!r}."
        _reject_invalid((corners[:, 2:] < corners[:, :2]).any(1), find_row, message)
        return Ragged(corners, column.offsets, column.present)

    def transform_boxes(self, boxes: Ragged, record_crops: CropTable) -> tuple[Ragged, Array]:
        """Return `boxes` in output pixels, and whether each of them is still visible."""
        crops = record_crops.repeat(boxes.lengths, 0)

        def get_xy_columns(x_column: int, y_column: int) -> Array:
            return crops[:, None, [x_column, y_column]]

        corners = boxes.values.reshape(-1, 2, 2)  # box, corner, (x, y)
        if self.units != "pixels":
            corners = corners * get_xy_columns(
                crop_geometry.IMAGE_WIDTH, crop_geometry.IMAGE_HEIGHT
            )
        matrices = compute_affine_matrices(crops)
        scales = matrices[:, None, [0, 1], [0, 1]]
        translations = matrices[:, None, :, 2]
        corners = np.sort(corners * scales + translations, 1)  # A flip swaps left and right.
        image_start = get_xy_columns(crop_geometry.OFFSET_X, crop_geometry.OFFSET_Y)
        scaled_size = get_xy_columns(crop_geometry.SCALED_WIDTH, crop_geometry.SCALED_HEIGHT)
        output_size = get_xy_columns(crop_geometry.OUTPUT_WIDTH, crop_geometry.OUTPUT_HEIGHT)
        corners = corners.clip(image_start, image_start + scaled_size).clip(0, output_size)
        values = corners.reshape(-1, 4).astype(np.float32)
        is_visible = (values[:, 2:] - values[:, :2]).min(1) > _MIN_VISIBLE_SIDE
        return Ragged(values, boxes.offsets, boxes.present), is_visible

    def prepare_value(self, value: Element) -> object:
        raise UsageError("Boxes supports only reading. Write the coordinates with VarLen.")


def list_per_object_keys(features: Mapping[str, Spec] | None) -> list[str]:
    """Return the names of the `Boxes` features, and of the features whose `like` names them."""
    items = (features or {}).items()
    box_names = [name for name, spec in items if type(spec) is Boxes]
    if not box_names:
        return []
    return box_names + [name for name, spec in items if spec.reference_name in box_names]


def _convert_to_xyxy(coordinates: Array, box_format: BoxOrder | None) -> Array:
    if box_format == "yxyx":
        return coordinates[:, [1, 0, 3, 2]]
    positions, sizes = coordinates[:, :2], coordinates[:, 2:]
    if box_format == "cxcywh":
        return np.hstack((positions - sizes / 2, positions + sizes / 2))
    if box_format == "xywh":
        return np.hstack((positions, positions + sizes))
    return coordinates


def _reject_invalid(
    is_invalid: Array | np.bool_, find_row: Callable[[int], int], message: str
) -> None:
    """Raise `RowError` for the first true item of `is_invalid`. `find_row` maps it to its row."""
    if is_invalid.any():
        raise RowError(find_row(int(np.argmax(is_invalid))), message, "feature")


def filter_objects(name: str, column: Ragged, box_counts: Ints, is_retained: Array) -> Ragged:
    """Return `column` with only the items of the retained boxes.

    Each row must have an item for each of its boxes, or be empty.
    """
    is_mismatched = (column.lengths != box_counts) & (column.lengths > 0)
    if is_mismatched.any():
        row = int(np.argmax(is_mismatched))
        item_count = int(column.lengths[row])
        box_count = int(box_counts[row])
        message = (
            f"{name!r} must have one item for each box; got {format_count(item_count, 'item')} for "
            f"{format_count(box_count, 'box')}."
        )
        if box_count and item_count % box_count == 0:
            values_per_box = item_count // box_count
            message += f" If each box has {values_per_box} values, pass shape={values_per_box}."
        raise RowError(row, message, "feature")
    if is_retained.all():
        return column
    is_item_retained = is_retained[np.repeat(column.lengths > 0, box_counts)]
    values = column.values[np.flatnonzero(is_item_retained)]
    return Ragged(values, compute_offsets(is_item_retained)[column.offsets], column.present)


@dataclass(frozen=True, repr=False)
class Geometry(Spec):
    """An image's affine transform, for you to apply to other coordinates, such as keypoints.

    A batch is (rows, 2, 3) float32: the matrix that maps (x, y, 1) in stored pixels to (x, y) in
    output pixels. The origin is the image's top left corner, so the first pixel's center is at 0.5.

    like: the name of the `Image`. It defaults to the only one.
    """

    _: KW_ONLY
    like: str | None = None

    def _validate_arguments(self) -> None:
        super()._validate_arguments()
        if self.key is not None:
            raise UsageError(
                f"key must be None, because the matrix is not stored; got {self.key!r}. Name the "
                "Image with like=."
            )
        if self.is_independent:
            raise UsageError("like must be the name of an Image; got False.")

    @property
    def layout(self) -> Layout:
        return Layout(FLOAT, is_optional=True)

    def build_column(self, parsed: ParsedColumn, row_count: int, context: DecodeContext) -> Column:
        raise NotImplementedError("JointTransform computes this column; no record stores it.")

    def prepare_value(self, value: Element) -> object:
        raise UsageError("Geometry supports only reading.")
