"""Validates the specs, values and columns that a writer receives, and converts them for storage."""

import numpy as np

from recordio.errors import UsageError
from recordio.features.columns.casting import cast_checked
from recordio.features.columns.containers import VALIDITY_MASK_KEY, BytesColumn, Ragged
from recordio.features.images.boxes import Boxes, Geometry
from recordio.features.images.image import Image
from recordio.features.schema import Features
from recordio.features.specs.arrays import Raw
from recordio.features.specs.base import Spec
from recordio.features.specs.lists import Fixed
from recordio.features.specs.payload import Payload
from recordio.format.example_encoder import build_encoding_error, is_missing, reject_typed_pair
from recordio.types import Array, Element


def to_writer_specs(features: Features) -> dict[str, Spec]:
    """Return `features` without the options that apply only to reading, such as a random crop."""
    specs = {}
    for key, spec in features.items():
        if isinstance(spec, Boxes | Geometry | Payload) or spec.key not in (None, key):
            raise UsageError(
                f"features[{key!r}] is {spec!r}, which is only for reading. Pass each spec under "
                "its stored key, without key=, and use VarLen for box coordinates."
            )
        specs[key] = (
            spec.to_deterministic_spec() if isinstance(spec, Image) else spec.to_stored_spec()
        )
    return specs


def reject_padding(validity_mask: Element) -> None:
    """Raise `UsageError` if the mask of a record or batch marks any row as padding."""
    if getattr(validity_mask, "dtype", None) == np.bool_ and not validity_mask.all():
        raise UsageError(
            f"A record whose {VALIDITY_MASK_KEY!r} is False is padding from distribute(), and "
            "would be written twice. To divide writing among ranks, use shard(world_size, rank)."
        )


def prepare_value(key: str, spec: Spec, value: object) -> Element:
    """Return `value` in the form in which `spec` stores it."""
    try:
        reject_typed_pair(value)
        return spec.prepare_value(value)
    except (UsageError, OverflowError, ValueError, TypeError) as error:
        raise build_encoding_error(key, error) from None


def to_sliceable_column(key: str, column: Element) -> Element:
    """Return `column` as a container that supports `len` and slicing by row."""
    try:
        reject_typed_pair(column)
    except UsageError as error:
        raise build_encoding_error(key, error) from None
    if isinstance(column, list | tuple | BytesColumn | Ragged | np.ma.MaskedArray):
        return column
    if isinstance(column, range):
        return np.arange(column.start, column.stop, column.step)
    if not hasattr(column, "__array__") or not np.ndim(column):
        raise UsageError(
            f"columns[{key!r}] must be an array or a list with one item for each record; got a "
            f"value of type {type(column).__name__}."
        )
    return np.asarray(column)


def prepare_column(key: str, spec: Spec, column: Element) -> Element:
    """Apply `prepare_value` to each row of `column`, vectorized where possible."""
    is_numeric_array = type(column) is np.ndarray and column.dtype.kind in "iubf"
    if is_numeric_array and isinstance(spec, Fixed | Raw):
        has_fixed_width = spec.layout.row_width >= 0
        if has_fixed_width and not spec.dtype.startswith((">", "float16")):
            return _prepare_array(key, spec, column)
    rows = list(column)
    missing_mask = [row is None or is_missing(row) for row in rows]
    if not spec.layout.is_optional and any(missing_mask):
        raise UsageError(f"A row has no value for {key!r}, which {spec!r} requires.")
    return [
        row if is_row_missing else prepare_value(key, spec, row)
        for row, is_row_missing in zip(rows, missing_mask, strict=True)
    ]


def _prepare_array(key: str, spec: Fixed | Raw, column: Array) -> Element:
    prepare_value(key, spec, column[0])  # validates the shape, which all rows share
    try:
        values = np.ascontiguousarray(cast_checked(column, spec.dtype)).reshape(len(column), -1)
    except UsageError as error:
        raise build_encoding_error(key, error) from None
    if isinstance(spec, Fixed):
        return values
    offsets = np.arange(len(values) + 1) * values[0].nbytes
    return BytesColumn(values.reshape(-1).view(np.uint8), offsets)
