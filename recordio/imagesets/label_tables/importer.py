"""Fills an `ImageSet` from label tables, which have a row for each image, caption or box."""

import re
from collections import defaultdict

from recordio.features.specs.lists import Fixed, VarLen
from recordio.formatting import format_option
from recordio.imagesets.core.image_set import (
    SEGMENTATION_MASK_KEY,
    ImageFile,
    ImageProblem,
    ImageSet,
)
from recordio.imagesets.files.class_directories import assign_classes_from_directories
from recordio.imagesets.label_tables.box_table import find_box_columns, load_box_table
from recordio.imagesets.label_tables.column_roles import (
    INDICATOR_VALUES,
    are_sentences,
    find_caption_columns,
    find_label_columns,
    find_mask_column,
    find_split_column,
)
from recordio.imagesets.label_tables.extra_columns import (
    TypedColumn,
    get_record_key,
    parse_extra_column,
)
from recordio.imagesets.label_tables.label_parser import parse_labels
from recordio.imagesets.label_tables.merged_table import MergedTable
from recordio.tables.options import as_list, check_text_columns
from recordio.types import Element


def load_label_table(
    images: ImageSet, table: MergedTable, infer_splits: bool, require_boxes: bool | None
) -> None:
    """Add the images and columns of `table` to `images`.

    `require_boxes` says whether the requested record layout has boxes. None detects that.
    """
    primary = table.primary
    options = table.options
    images.detected_format |= {"format": "label table", "image_column": primary.image_column}
    if primary.separator:
        images.detected_format["separator"] = primary.separator
    files = table.resolve_images(images)  # None for a row whose image is unusable

    has_split_files = any(part.split for part in table.parts)
    split_column = None if has_split_files else find_split_column(table, infer_splits)
    selected_label_columns = map(table.resolve_label_column, as_list(options.get("label_column")))
    if split_column and split_column not in selected_label_columns:
        splits = _parse_splits(table, split_column)
        files = [
            file and file._replace(split=split) for file, split in zip(files, splits, strict=True)
        ]
        images.detected_format["splits"] = f"column {table.display_names[split_column]!r}"
    else:
        splits = [part.split or "train" for part in table.parts for _ in part.table.row_numbers]

    if require_boxes is not False:
        if box_columns := find_box_columns(table, files, is_required=bool(require_boxes)):
            load_box_table(images, table, files, box_columns)
            return

    mask_column = find_mask_column(table)
    _join_word_columns(table, mask_column)
    check_text_columns(options, [*table.columns, primary.image_column])
    table.used_options.add("text_column")
    special_columns = {name for name in (split_column, mask_column) if name}
    label_columns = find_label_columns(table, special_columns)
    caption_columns = find_caption_columns(table)
    if options.get("label_type") == "text":
        caption_columns += label_columns
        label_columns = []
        table.used_options.add("label_type")

    columns: dict[str, TypedColumn] = {}
    if label_columns:
        columns["label"] = _build_label_column(images, table, label_columns, splits)
    _add_extra_columns(columns, table, {*special_columns, *label_columns}, caption_columns)
    if mask_column:
        columns[SEGMENTATION_MASK_KEY] = _build_mask_column(images, table, mask_column, files)
    has_captions = any(name not in label_columns for name in caption_columns)
    _add_rows(images, table, files, columns, has_captions)

    class_depth = options.get("class_depth")
    lists_only_images = not table.columns and not options.get("no_label")
    if not label_columns and (class_depth or lists_only_images):
        assign_classes_from_directories(images, class_depth)
        if images.class_names:
            table.used_options.add("class_depth")


def _parse_splits(table: MergedTable, column_name: str) -> list[str]:
    cells = table.columns[column_name]
    if column_name == "is_valid":
        return ["val" if INDICATOR_VALUES[cell] else "train" for cell in cells]
    for cell in dict.fromkeys(cells):
        if not re.fullmatch(r"[a-z0-9_]+", cell.lower()):
            message = f"has the invalid split name {cell!r}. Use a word such as train or val."
            raise table.build_row_error(cells.index(cell), message)
    return [cell.lower() for cell in cells]


def _join_word_columns(table: MergedTable, mask_column: str | None) -> None:
    """Join the columns of a space-separated file if they are the words of one caption or name."""
    names = [name for name in table.columns if name in table.unnamed_columns - {mask_column}]
    if not table.primary.is_space_separated or table.primary.has_header or len(names) < 2:
        return
    rows = zip(*(table.columns[name] for name in names), strict=True)
    joined_cells = [" ".join(filter(None, row)) for row in rows]
    has_no_separator = table.options.get("label_separator") == "none"
    is_single_value = table.options.get("label_type") in ("text", "class")
    if has_no_separator:
        table.used_options.add("label_separator")
    if has_no_separator or is_single_value or are_sentences(joined_cells):
        table.columns[names[0]] = joined_cells
        for name in names[1:]:
            del table.columns[name]


def _build_label_column(
    images: ImageSet, table: MergedTable, column_names: list[str], splits: list[str]
) -> TypedColumn:
    """Return the labels, and set the class names and detected format of `images`."""
    labels = parse_labels(table, column_names, splits)
    images.class_names = labels.class_names
    images.detected_format["label_columns"] = [table.display_names[name] for name in column_names]
    images.detected_format["labels"] = labels.task
    if labels.separator:
        images.detected_format["label_separator"] = labels.separator
    values = [labels.fill_value if value is None else value for value in labels.values]
    return TypedColumn(labels.spec, values)


def _add_extra_columns(
    columns: dict[str, TypedColumn],
    table: MergedTable,
    excluded_columns: set[str],
    caption_columns: list[str],
) -> None:
    """Add the remaining columns of `table` to `columns`, by record key."""
    for name in table.columns:
        is_unnamed = name in table.unnamed_columns
        is_row_index = is_unnamed and table.primary.has_header  # as pandas writes it
        if name in excluded_columns or is_row_index:
            continue
        key = "caption" if is_unnamed and caption_columns == [name] else get_record_key(name)
        if key in columns:
            raise table.primary.build_error(f"Two columns are named {key!r}. Rename one.")
        columns[key] = parse_extra_column(table, name, is_caption=name in caption_columns)


def _build_mask_column(
    images: ImageSet, table: MergedTable, column_name: str, files: list[ImageFile | None]
) -> TypedColumn:
    """Return the mask of each row. Replace the file of a row without a mask with None."""
    masks = []
    for row, cell in enumerate(table.columns[column_name]):
        part, _ = table.locate_row(row)
        match = part.matcher.resolve_image(cell)
        masks.append(match)
        if isinstance(match, str) and (file := files[row]):
            path, row_description = table.describe_row(row)
            message = f"has the mask {cell!r}, which {match} ({row_description.lower()} of {path})."
            images.problems.append(ImageProblem(file.name, message))
            files[row] = None
    images.detected_format["masks"] = f"column {table.display_names[column_name]!r}"
    return TypedColumn(Fixed("bytes"), masks)


def _add_rows(
    images: ImageSet,
    table: MergedTable,
    files: list[ImageFile | None],
    columns: dict[str, TypedColumn],
    has_captions: bool,
) -> None:
    """Add one image for each row. If rows for the same image differ, merge them into lists."""
    duplicate_rows = _find_duplicate_rows(table, files)
    list_keys = _find_differing_keys(table, files, columns, duplicate_rows, has_captions)
    images.columns = {key: column.spec for key, column in columns.items()}
    for key in list_keys:
        images.columns[key] = _convert_to_list_spec(images.columns[key])
    # Identical duplicates stay separate records, unless some image's rows need merging.
    merged_rows = {row for rows in duplicate_rows.values() for row in rows} if list_keys else set()
    keys = list(columns)
    value_rows = zip(files, *(column.values for column in columns.values()), strict=True)
    for row, (file, *values) in enumerate(value_rows):
        if file is None or row in merged_rows:
            continue
        fields = dict(zip(keys, values, strict=True))
        for key in list_keys:
            image_values = [columns[key].values[i] for i in (row, *duplicate_rows.get(row, ()))]
            fields[key] = _concatenate_values(image_values, deduplicate=key == "label")
        images.files.append(ImageFile(file.name, file.size, file.version, file.split, fields))


def _find_duplicate_rows(table: MergedTable, files: list[ImageFile | None]) -> dict[int, list[int]]:
    """Map the first row of each repeated image to its later rows in the same part."""
    first_rows: dict[tuple[int, str], int] = {}
    duplicate_rows: dict[int, list[int]] = defaultdict(list)
    part_indices = (i for i, part in enumerate(table.parts) for _ in part.table.row_numbers)
    for row, (part_index, file) in enumerate(zip(part_indices, files, strict=True)):
        if file and (first_row := first_rows.setdefault((part_index, file.name), row)) != row:
            duplicate_rows[first_row].append(row)
    return duplicate_rows


def _find_differing_keys(
    table: MergedTable,
    files: list[ImageFile | None],
    columns: dict[str, TypedColumn],
    duplicate_rows: dict[int, list[int]],
    has_captions: bool,
) -> set[str]:
    """Return the keys whose values differ between rows for the same image.

    Raise `DataError` if the rows can't be merged. The mask and the split must be equal. The label
    may differ with `label_type="classes"`, and other columns with that option or `has_captions`.
    """
    mergeable_keys: set[str] = set()
    if table.options.get("label_type") == "classes":
        mergeable_keys = columns.keys() - {SEGMENTATION_MASK_KEY}
        if duplicate_rows:
            table.used_options.add("label_type")
    elif has_captions:
        mergeable_keys = columns.keys() - {SEGMENTATION_MASK_KEY, "label"}
    differing_keys: set[str] = set()
    for first_row, rows in duplicate_rows.items():
        for row in rows:
            differing_keys |= {
                key
                for key, (_, values) in columns.items()
                if repr(values[first_row]) != repr(values[row])  # NaN must equal NaN
            }
            file = files[row]
            if file and (file != files[first_row] or not differing_keys <= mergeable_keys):
                part, first_number = table.locate_row(first_row)
                _, number = table.locate_row(row)
                raise part.table.build_error(
                    f"{part.table.row_unit}s {first_number} and {number} both name {file.name!r}, "
                    "but have different values. Put its labels in one row, or pass "
                    f"{format_option('label_type', 'classes')} to merge them, or "
                    f"{format_option('box_format')} if they are boxes."
                )
    return differing_keys


def _convert_to_list_spec(spec: Element) -> Element:
    """Return the spec for any number of the values of `spec`, which is Fixed, VarLen or Raw."""
    if isinstance(spec, Fixed | VarLen):
        return VarLen(spec.dtype)
    return type(spec)(spec.dtype, (None,))


def _concatenate_values(values: list[Element], deduplicate: bool) -> list[Element]:
    items = [item for value in values for item in (value if isinstance(value, list) else [value])]
    return list(dict.fromkeys(items)) if deduplicate else items
