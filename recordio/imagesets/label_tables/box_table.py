"""Reads bounding boxes from a table with one row for each box, or a list of boxes in each row."""

import re
from collections import Counter
from typing import NamedTuple

from recordio.arguments import reject_option
from recordio.errors import Error, UsageError
from recordio.formatting import escape_unprintable, format_name_list, format_option
from recordio.imagesets.annotations.objects import (
    AnnotatedObject,
    AnnotationSet,
    ImageAnnotation,
    add_annotations,
    are_boxes_normalized,
    convert_to_xyxy,
)
from recordio.imagesets.core.image_set import ImageFile, ImageSet
from recordio.imagesets.core.name_patterns import get_stem
from recordio.imagesets.core.options import BoxFormat
from recordio.imagesets.label_tables.merged_table import MergedTable
from recordio.storage.json_files import parse_json
from recordio.tables.options import as_list
from recordio.tables.type_inference import is_number
from recordio.types import Json

_SIZE_HEADERS = ("w(idth)?", "h(eight)?")
_CENTER = "c(ent(er|re))?"
# The patterns of the four normalized column names in each box format. None is an ambiguous format.
_COORDINATE_HEADERS: dict[BoxFormat | None, tuple[str, ...]] = {
    "xyxy": ("xmin|minx|x1|left", "ymin|miny|y1|top", "xmax|maxx|x2|right", "ymax|maxy|y2|bottom"),
    "cxcywh": (f"x{_CENTER}|{_CENTER}x", f"y{_CENTER}|{_CENTER}y", *_SIZE_HEADERS),
    "xywh": ("xmin|x1|left", "ymin|y1|top", *_SIZE_HEADERS),
    None: ("x", "y", *_SIZE_HEADERS),
}
_BOX_LIST_HEADER = re.compile(r"(.*/)?b?box(es)?")
_CLASS_HEADER = re.compile(r"(.*/)?(class|label|categor(y|ie))(e?s)?[ _-]?(name|id)?|name|target")
_TENSORFLOW_CSV_COLUMNS = {"width", "height", "class", "xmin", "ymin", "xmax", "ymax"}


class BoxColumns(NamedTuple):
    """The four coordinate columns, or the one column of JSON lists, and their format."""

    names: list[str]
    box_format: BoxFormat


def find_box_columns(
    table: MergedTable, files: list[ImageFile | None], is_required: bool
) -> BoxColumns | None:
    """Return the box columns, or None if `table` is not a detection table.

    If each image has only one row, a box is treated as metadata, unless `is_required`, the option
    `box_format` is set, or the columns are those of TensorFlow's detection CSV.
    """
    requested_format = table.options.get("box_format")
    is_required = is_required or bool(requested_format)
    names, header_format = _match_box_headers(table)
    if not names and requested_format and not table.primary.has_header:
        numeric_columns = [
            name
            for name, cells in table.columns.items()
            if is_number(next(filter(None, cells), ""))
        ]
        names = numeric_columns if len(numeric_columns) == 4 else []
    if not names:
        if is_required:
            raise table.primary.build_error(
                "The table has no box columns. Name them xmin, ymin, xmax and ymax."
            )
        return None
    row_counts = Counter((file.split, file.name) for file in files if file)
    has_repeated_images = any(count > 1 for count in row_counts.values())
    if not (is_required or has_repeated_images or table.columns.keys() >= _TENSORFLOW_CSV_COLUMNS):
        return None
    box_format = requested_format or header_format
    if box_format is None:
        raise UsageError(
            f"The box format of {format_name_list(names)} in "
            f"{escape_unprintable(table.primary.path)} is ambiguous. Pass "
            f"{format_option('box_format')}: xyxy for two corners, xywh for a corner and a size, "
            "or cxcywh for a center and a size."
        )
    return BoxColumns(names, box_format)


def _normalize_header(name: str) -> str:
    """Return a lowercase column name without punctuation or a `box` or `bbox` prefix."""
    return re.sub(r"\Ab?box|[][ _./-]", "", name)


def _find_columns(names: list[str], patterns: tuple[str, ...]) -> list[str]:
    """Return the first of `names` that matches each pattern, or [] unless all patterns match."""
    matches = [
        [name for name in names if re.fullmatch(pattern, _normalize_header(name))]
        for pattern in patterns
    ]
    return [candidates[0] for candidates in matches] if all(matches) else []


def _match_box_headers(table: MergedTable) -> tuple[list[str], BoxFormat | None]:
    """Return the columns that are named like a box, and the format that the names imply."""
    # Prefer `bbox_width` to `width`, which may be the width of the image.
    names = sorted(table.columns, key=lambda name: ("box" not in name, len(name)))
    for box_format, patterns in _COORDINATE_HEADERS.items():
        if coordinate_columns := _find_columns(names, patterns):
            return coordinate_columns, box_format
    return list(filter(_BOX_LIST_HEADER.fullmatch, names))[:1], None


def _find_class_column(table: MergedTable, box_columns: BoxColumns) -> str | None:
    """Return the column with the class of each box, or None if the boxes have no classes."""
    if selectors := as_list(table.options.get("label_column")):
        reject_option("label_column", selectors[1:], "because a box has one class column")
        return table.resolve_label_column(selectors[0])
    other_columns = [name for name in table.columns if name not in box_columns.names]
    class_columns = [
        name
        for name in other_columns
        if _CLASS_HEADER.fullmatch(name)
        or (name in table.unnamed_columns and not table.primary.has_header)
    ]
    candidates = class_columns or [
        name for name in other_columns if not re.search("width|height|split|column_", name)
    ]
    if table.options.get("no_label") or not candidates:
        return None
    if len(class_columns) != 1:
        raise UsageError(
            f"The class column of the boxes in {escape_unprintable(table.primary.path)} is "
            f"ambiguous: {format_name_list(candidates)}. Pass {format_option('label_column')}, or "
            f"{format_option('no_label', True)}."
        )
    return class_columns[0]


def load_box_table(
    images: ImageSet, table: MergedTable, files: list[ImageFile | None], box_columns: BoxColumns
) -> None:
    """Add the images and boxes of `table` to `images`. `files` has the image of each row."""
    table.used_options.add("box_format")
    class_column = _find_class_column(table, box_columns)
    size_columns = _find_columns(list(table.columns), ("(image|img)?height", "(image|img)?width"))
    if set(size_columns).intersection(box_columns.names):
        size_columns = []
    annotations = _parse_annotations(table, files, box_columns, class_column, size_columns)
    is_normalized = are_boxes_normalized(annotations)
    if is_normalized:
        annotations = [annotation._replace(is_normalized=True) for annotation in annotations]
    add_annotations(images, AnnotationSet("bounding box table", annotations), include_masks=False)

    display_names = table.display_names
    images.detected_format["boxes"] = (
        f"{format_name_list(display_names[name] for name in box_columns.names)}, as "
        f"{box_columns.box_format} in {'normalized coordinates' if is_normalized else 'pixels'}"
    )
    images.detected_format["label_columns"] = [display_names[class_column]] if class_column else []
    used_columns = {
        *box_columns.names,
        *size_columns,
        class_column,
        "split",
        *table.unnamed_columns,
    }
    if ignored := [display_names[name] for name in table.columns if name not in used_columns]:
        images.notes.append(
            f"Ignored the columns that are not part of a box: {format_name_list(ignored)}."
        )


def _parse_annotations(
    table: MergedTable,
    files: list[ImageFile | None],
    box_columns: BoxColumns,
    class_column: str | None,
    size_columns: list[str],
) -> list[ImageAnnotation]:
    """Group the rows by image. `size_columns` are the image's height and width, or empty."""
    inferrers = {
        name: table.infer_column_type(name) for name in (*box_columns.names, *size_columns)
    }
    box_inferrer = inferrers[box_columns.names[0]]

    def parse_number(name: str, row: int) -> float:
        cell = table.columns[name][row]
        inferrer = inferrers[name]
        if cell in inferrer.null_values:
            return 0.0
        return float(cell if inferrer.dtype == "text" else inferrer.normalize_number(cell))

    def parse_objects(row: int) -> list[AnnotatedObject]:
        class_cell = table.columns[class_column][row] if class_column else "object"
        cells = [table.columns[name][row] for name in box_columns.names]
        is_null = [cell in box_inferrer.null_values for cell in cells]
        if all(is_null):  # an image without objects
            return []
        if any(is_null) or not class_cell or class_cell in box_inferrer.missing_values:
            raise ValueError("a cell is empty")
        if len(cells) == 1:
            return _build_objects(parse_json(cells[0]), class_cell, box_columns.box_format)
        coordinates = [parse_number(name, row) for name in box_columns.names]
        return _build_objects(coordinates, class_cell, box_columns.box_format)

    annotations: dict[tuple[str, str], ImageAnnotation] = {}  # by split and image name
    for row, file in enumerate(files):
        if file is None:
            continue
        key = file.split, file.name
        try:
            if key not in annotations:
                height, width = [int(parse_number(name, row)) for name in size_columns] or (0, 0)
                path, _ = table.describe_row(row)
                annotations[key] = ImageAnnotation(
                    file, path, get_stem(file.name), [], height, width
                )
            annotations[key].objects.extend(parse_objects(row))
        except Error:  # a UsageError is also a ValueError
            raise
        except (ValueError, TypeError, OverflowError) as error:
            raise table.build_row_error(row, f"has an invalid box or class ({error}).") from None
    return list(annotations.values())


def _build_objects(boxes: Json, class_cell: str, box_format: BoxFormat) -> list[AnnotatedObject]:
    """Return the objects for one box, or for a list of boxes with one class or a JSON list."""
    if boxes and not isinstance(boxes[0], list):
        return [AnnotatedObject(class_cell, convert_to_xyxy(boxes, box_format))]
    classes = parse_json(class_cell) if class_cell.startswith("[") else [class_cell] * len(boxes)
    return [
        AnnotatedObject(str(class_name), convert_to_xyxy(box, box_format))
        for class_name, box in zip(classes, boxes, strict=True)
    ]
