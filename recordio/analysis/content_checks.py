"""Checks the contents of parsed records: images, their stated sizes, labels and boxes."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from recordio.errors import DataError
from recordio.features.columns.containers import BytesColumn
from recordio.features.columns.errors import RowError
from recordio.features.columns.indexing import make_row_lookup
from recordio.features.columns.parser import ParsedColumn
from recordio.features.images.base import BaseImageSpec
from recordio.features.images.boxes import BOX_SIDES
from recordio.features.key_roles import (
    KeyRoles,
    SizeKeys,
    classify_bytes,
    is_image_key,
    is_main_image_key,
    is_text,
)
from recordio.features.schema import Features
from recordio.features.specs.arrays import Raw, describe_size_mismatch
from recordio.features.specs.lists import Fixed
from recordio.format.decompression import detect_compression
from recordio.format.file_signatures import detect_foreign_format, detect_image_format
from recordio.formatting import format_count
from recordio.imagesets.core.image_set import UNLABELED
from recordio.imaging import codec
from recordio.types import Ints

ParsedColumns = Mapping[str, ParsedColumn]
# The (height, width, channels) that each record's size keys state, with -1 for a missing value.
StatedShapes = Ints

# The keys that a manifest's class names are known to describe.
LABEL_KEYS = ("label", "labels", "image/class/label", "image/object/class/label")
_IGNORE_INDEX = -100  # the label that PyTorch's loss functions ignore
# Under these prefixes, box coordinates are normalized to [0, 1] by convention.
_NORMALIZED_BOX_PREFIXES = ("object/bbox/", "region/bbox/")
_SIGNATURE_SAMPLE_COUNT = 16


@dataclass(frozen=True)
class DeclaredSchema:
    """The specs and class counts that the manifest or the TFDS metadata declares."""

    features: Features
    class_counts: Mapping[str, int]  # the number of classes, by label key


def detect_image_keys(
    columns: ParsedColumns, schema: DeclaredSchema, known_keys: set[str]
) -> list[str]:
    """Return the keys that are declared as images, or whose values mostly have image signatures.

    They are added to `known_keys`, so that they also count as images in later blocks.
    """
    for key, column in columns.items():
        spec, values = schema.features.get(key), column.values
        if key in known_keys or isinstance(spec, Raw):
            continue
        if not isinstance(values, BytesColumn) or not len(values):
            continue
        sample_count = min(len(values), _SIGNATURE_SAMPLE_COUNT)
        headers = [values.view(index)[:32].tobytes() for index in range(sample_count)]
        image_count = sum(
            bool(detect_image_format(header)) and not is_text(header) for header in headers
        )
        if isinstance(spec, BaseImageSpec) or 2 * image_count >= sample_count:
            known_keys.add(key)
    return sorted(known_keys & columns.keys())


def find_content_errors(
    columns: ParsedColumns,
    feature_list_keys: Collection[str],
    row_count: int,
    roles: KeyRoles,
    image_keys: list[str],
    schema: DeclaredSchema,
) -> list[RowError]:
    """Run every check on the `columns` of one block, and return the errors in row order."""
    columns = {
        key: _flatten_steps(column) if key in feature_list_keys else column
        for key, column in columns.items()
    }
    errors = [
        *_check_encoded_images(columns, row_count, image_keys),
        *_check_raw_values(columns, row_count, image_keys, schema.features),
        *_check_value_counts(columns, row_count, schema.features),
        *_check_labels(columns, schema.class_counts),
        *_check_boxes(columns, feature_list_keys, roles),
    ]
    return sorted(errors, key=lambda error: (error.row, error.kind, error.message))


def _flatten_steps(column: ParsedColumn) -> ParsedColumn:
    """Return the column of a feature list with the values of all steps of a record in one row."""
    return column._replace(row_offsets=column.step_offsets[column.row_offsets])


def _has_dtype(column: ParsedColumn, dtype: type[np.generic]) -> bool:
    return isinstance(column.values, np.ndarray) and column.values.dtype == dtype


def _read_int_scalars(column: ParsedColumn | None, row_count: int) -> Ints:
    """Return each row's value if it has exactly one int64 value, and otherwise -1."""
    scalars = np.full(row_count, -1)
    if column is not None and _has_dtype(column, np.int64):
        is_scalar = np.diff(column.row_offsets) == 1
        scalars[is_scalar] = column.values[column.row_offsets[:-1][is_scalar]]
    return scalars


def _read_stated_shapes(
    columns: ParsedColumns, row_count: int, image_key: str, is_main_image: bool
) -> StatedShapes:
    """Read the size keys of `image_key`.

    An unprefixed key such as `height` describes only the main image, not a thumbnail or a mask.
    """
    height_key, width_key, channels_key, _ = SizeKeys.from_keys(image_key, columns, is_main_image)
    if channels_key and not channels_key.lower().endswith("channels"):
        channels_key = None  # `depth` could also be a bit depth or a distance
    size_columns = (columns.get(key or "") for key in (height_key, width_key, channels_key))
    return np.stack([_read_int_scalars(column, row_count) for column in size_columns], 1)


def _check_encoded_images(
    columns: ParsedColumns, row_count: int, image_keys: list[str]
) -> Iterator[RowError]:
    """Yield an error for each image that does not decode, or differs from its stated size."""
    main_keys = [key for key in image_keys if is_main_image_key(key)]
    for key in image_keys:
        images = columns[key].values
        get_row = make_row_lookup(columns[key].row_offsets)
        stated_shapes = _read_stated_shapes(columns, row_count, key, main_keys == [key])
        for index in range(len(images)):
            try:
                height, width = codec.verify_image(images.view(index))
            except DataError as error:
                yield RowError(get_row(index), f"{key!r} {error.message}", "image")
                continue
            stated_height, stated_width = stated_shapes[get_row(index), :2].tolist()
            is_stated = stated_height > 0 and stated_width > 0
            if is_stated and (stated_height, stated_width) != (height, width):
                message = (
                    f"{key!r} is {width} x {height} pixels, but the record's width and height "
                    f"are {stated_width} x {stated_height}."
                )
                yield RowError(get_row(index), message, "image_size")


def _check_raw_values(
    columns: ParsedColumns, row_count: int, image_keys: list[str], features: Features
) -> Iterator[RowError]:
    """Check the sizes of bytes values that are declared as `Raw`, or named like raw pixels."""
    bytes_keys = [
        key
        for key, column in columns.items()
        if isinstance(column.values, BytesColumn) and key not in image_keys
    ]
    pixel_keys = [] if image_keys else [key for key in bytes_keys if is_image_key(key)]
    for key in bytes_keys:
        spec = features.get(key)
        if isinstance(spec, Raw) and spec.layout.byte_count >= 0:
            yield from _check_declared_size(key, columns[key], spec)
        elif key in pixel_keys and not (isinstance(spec, Raw) and spec.compression):
            is_main_image = pixel_keys == [key] and is_main_image_key(key)
            stated_shapes = _read_stated_shapes(columns, row_count, key, is_main_image)
            yield from _check_raw_pixels(key, columns[key], stated_shapes)


def _check_declared_size(key: str, column: ParsedColumn, spec: Raw) -> Iterator[RowError]:
    get_row = make_row_lookup(column.row_offsets)
    for index in np.flatnonzero(column.values.lengths != spec.layout.byte_count).tolist():
        mismatch = describe_size_mismatch(column.values[index], spec.dtype, spec.shape)
        yield RowError(get_row(index), f"{key!r} {mismatch}", "raw_size")


def _check_raw_pixels(
    key: str, column: ParsedColumn, stated_shapes: StatedShapes
) -> Iterator[RowError]:
    """Yield an error for each value whose size is not a multiple of its stated item count."""
    byte_counts = column.values.lengths
    value_rows = np.repeat(np.arange(len(stated_shapes)), np.diff(column.row_offsets))
    heights, widths, channels = stated_shapes[value_rows].T
    is_stated = (heights > 0) & (widths > 0)
    item_counts = np.where(is_stated, heights * widths * np.maximum(channels, 1), 0)
    is_multiple = byte_counts % np.maximum(item_counts, 1) == 0
    is_yuv420 = 2 * byte_counts == 3 * heights * widths
    for index in np.flatnonzero((item_counts > 0) & ~is_multiple & ~is_yuv420).tolist():
        if _is_raw_data(column.values[index]):
            row = int(value_rows[index])
            shape = " x ".join(str(size) for size in stated_shapes[row] if size > 0)
            message = (
                f"{key!r} has {format_count(byte_counts[index], 'byte')}, which does not match "
                f"the shape {shape}."
            )
            yield RowError(row, message, "raw_size")


def _is_raw_data(value: bytes) -> bool:
    """Return whether `value` is not text, a tensor, a compressed stream or a known file format."""
    return (
        classify_bytes(value) == "raw"
        and not detect_foreign_format(value[:512])
        and detect_compression(value[:4096]) not in ("gzip", "zlib", "zstd")
    )


def _check_value_counts(
    columns: ParsedColumns, row_count: int, features: Features
) -> Iterator[RowError]:
    """Yield an error for each required feature that is missing or has the wrong length."""
    for key, spec in features.items():
        if not isinstance(spec, Fixed | Raw | BaseImageSpec) or spec.layout.is_optional:
            continue
        if key in columns:
            value_counts = np.diff(columns[key].row_offsets)
        else:
            value_counts = np.zeros(row_count, np.int64)
        for row in np.flatnonzero(value_counts != spec.layout.value_count).tolist():
            count_text = format_count(value_counts[row], "value")
            yield RowError(
                row, f"{key!r} has {count_text}, but is declared as {spec!r}.", "feature"
            )


def _check_labels(columns: ParsedColumns, class_counts: Mapping[str, int]) -> Iterator[RowError]:
    label_keys = [key for key, count in class_counts.items() if count and key in columns]
    if set(class_counts) == set(LABEL_KEYS):
        # The counts come from one list of class names, which cannot describe both an image's label
        # and the labels of its boxes.
        label_keys = label_keys[:1]
    for key in label_keys:
        if not _has_dtype(columns[key], np.int64):
            continue
        labels = columns[key].values
        get_row = make_row_lookup(columns[key].row_offsets)
        is_out_of_range = (labels < UNLABELED) | (labels >= class_counts[key])
        for index in np.flatnonzero(is_out_of_range & (labels != _IGNORE_INDEX)).tolist():
            message = (
                f"{key!r} is {labels[index]}, which is out of range for "
                f"{format_count(class_counts[key], 'class')}."
            )
            yield RowError(get_row(index), message, "label")


def _check_boxes(
    columns: ParsedColumns, feature_list_keys: Collection[str], roles: KeyRoles
) -> Iterator[RowError]:
    if roles.box_prefix is None:
        return
    coordinate_columns = [columns[roles.box_prefix + side] for side in BOX_SIDES]
    if not all(_has_dtype(column, np.float32) for column in coordinate_columns):
        return

    coordinate_counts = np.stack([np.diff(column.row_offsets) for column in coordinate_columns])
    box_counts = coordinate_counts[0]
    has_length_mismatch = (coordinate_counts != box_counts).any(0)
    has_boxes_in_steps = roles.box_prefix + BOX_SIDES[0] in feature_list_keys
    for key in filter(None, (roles.box_label, roles.box_text)):
        # If only the boxes are a feature list, a label describes a whole track, and not one box.
        if (key in feature_list_keys) == has_boxes_in_steps:
            label_counts = np.diff(columns[key].row_offsets)
            has_length_mismatch |= (label_counts > 0) & (label_counts != box_counts)
    for row in np.flatnonzero(has_length_mismatch).tolist():
        yield RowError(row, "The lists of box coordinates and labels differ in length.", "box")

    is_consistent = ~has_length_mismatch
    xmin, ymin, xmax, ymax = (
        column.values[np.repeat(is_consistent, counts)]
        for column, counts in zip(coordinate_columns, coordinate_counts, strict=True)
    )
    box_rows = np.repeat(np.flatnonzero(is_consistent), box_counts[is_consistent])
    is_valid = (xmin <= xmax) & (ymin <= ymax)
    requirement = "xmin <= xmax and ymin <= ymax"
    if roles.box_prefix.endswith(_NORMALIZED_BOX_PREFIXES):
        is_valid &= (xmin >= 0) & (xmax <= 1) & (ymin >= 0) & (ymax <= 1)
        requirement += ", all between 0 and 1"
    for i in np.flatnonzero(~is_valid).tolist():
        box = f"xmin={xmin[i]:g}, xmax={xmax[i]:g}, ymin={ymin[i]:g}, ymax={ymax[i]:g}"
        yield RowError(int(box_rows[i]), f"A box has {box}; expected {requirement}.", "box")
