"""Determines which columns of a table contain the labels, captions, masks and splits."""

import re

from recordio.errors import UsageError
from recordio.formatting import escape_unprintable, format_name_list, format_option
from recordio.imagesets.core.name_patterns import SPLIT_NAMES
from recordio.imagesets.label_tables.image_column import is_mask_column
from recordio.imagesets.label_tables.merged_table import MergedTable
from recordio.tables.options import as_list
from recordio.tables.type_inference import classify_cell, is_number

# The cells of an indicator column, which says whether an image has one class, and their values.
INDICATOR_VALUES = {"": 0.0, "0": 0.0, "1": 1.0, "-1": -1.0, "0.0": 0.0, "1.0": 1.0, "-1.0": -1.0}
INDICATOR_VALUES |= dict.fromkeys(("true", "True", "TRUE"), 1.0)
INDICATOR_VALUES |= dict.fromkeys(("false", "False", "FALSE"), 0.0)

NUMBERED_LABEL_HEADER = re.compile(r"labels?[ _-]?\d*")  # `label`, `labels`, `label1` and so on
_LABEL_HEADER = re.compile(r"(class|label|category)[ _-]?(name|id|label)?|classes|targets?")
_CAPTION_HEADER = re.compile(
    r"(.*[ _/-])?(caption|text|prompt|description|sentence|comment)s?[ _-]?\d*"
)
_METADATA_HEADER = re.compile(r"sex|gender|age|view|source|site|.*/.*|(.*[ _-])?(id|date)")
_SPLIT_HEADER = re.compile(r"(data[ _-]?)?(sub)?set|partition|usage|phase|(.*[ _-])?split")
_NON_LABEL_HEADER = re.compile(r"partition|fold|.*rle.*|encoded_?pixels|b?box(es)?")
_NOTE_HEADERS = ("notes", "note", "comment")
_STOP_WORD = re.compile(r"(?i)(\A|\s)(an?|the|is|are|of|on|in|with)\s")
_SAMPLE_CELL_COUNT = 200
_IDENTIFIER_SAMPLE_CELL_COUNT = 9


def find_split_column(table: MergedTable, infer_splits: bool) -> str | None:
    """Return the column `split` or, with `infer_splits`, another column that defines splits."""
    if "split" in table.columns:
        return "split"
    if not infer_splits:
        return None
    for name, cells in table.columns.items():
        if _SPLIT_HEADER.fullmatch(name) and set(map(str.lower, set(cells))) <= set(SPLIT_NAMES):
            return name
        if name == "is_valid" and _is_indicator_column(cells):  # fastai's convention
            return name
    return None


def find_mask_column(table: MergedTable) -> str | None:
    """Return the column of mask paths that the `masks` option selects, or else the only one."""
    primary = table.primary
    if (selector := table.options.get("masks")) is not None:
        by_number = {str(number): name for number, name in enumerate(primary.columns, 1)}
        name = by_number.get(str(selector), str(selector)).lower()
        return name if name in table.extra_image_columns else None
    names = [name for name in primary.extra_image_columns if is_mask_column(primary, name)]
    if len(names) > 1:
        raise UsageError(
            f"The mask column is ambiguous: {format_name_list(names)}. Pass "
            f"{format_option('masks')}."
        )
    return names[0].lower() if names else None


def are_sentences(cells: list[str]) -> bool:
    """Return whether most of the first cells are distinct English sentences, not class names."""
    sample = [cell for cell in cells[:_SAMPLE_CELL_COUNT] if cell]
    sentences = {cell for cell in sample if len(cell.split()) > 2 and _STOP_WORD.search(cell)}
    return 2 * len(sentences) > len(sample)


def find_caption_columns(table: MergedTable) -> list[str]:
    return [
        name
        for name, cells in table.columns.items()
        if _CAPTION_HEADER.fullmatch(name) or are_sentences(cells)
    ]


def _is_indicator_column(cells: list[str]) -> bool:
    return set(cells) <= INDICATOR_VALUES.keys()


def are_multi_hot_columns(table: MergedTable, names: list[str]) -> bool:
    """Return whether the columns `names` are indicator columns, one for each class."""
    if len(names) < 2 or not table.primary.has_header:
        return False
    values = {cell for name in names for cell in set(table.columns[name])}
    if not values <= INDICATOR_VALUES.keys():
        return False
    # The columns `label1,label2` with a number in every cell are two integer labels instead.
    return "" in values or not all(map(NUMBERED_LABEL_HEADER.fullmatch, names))


def find_label_columns(table: MergedTable, excluded_columns: set[str]) -> list[str]:
    """Return the columns that `label_column` selects, or else infer them. Raise if ambiguous."""
    if selectors := as_list(table.options.get("label_column")):
        return list(map(table.resolve_label_column, selectors))
    if table.options.get("no_label"):
        return []
    excluded_columns = excluded_columns | table.extra_image_columns
    names = [name for name in table.columns if name not in excluded_columns]
    if not table.primary.has_header:
        names = [name for name in names if not are_sentences(table.columns[name])]
        _check_columns_have_one_type(table, names)
        return names
    named_columns = [name for name in names if name not in table.unnamed_columns]
    label_columns = _infer_from_headers(table, named_columns)
    if table.primary.is_space_separated and label_columns[-1:] == named_columns[-1:]:
        # In a space-separated file, the cells after the last named column are further labels.
        return label_columns + [name for name in names if name in table.unnamed_columns]
    return label_columns


def _check_columns_have_one_type(table: MergedTable, names: list[str]) -> None:
    """Raise if a table without a header mixes numeric and text columns, so not all are labels."""
    columns = [table.columns[name] for name in names]
    is_numeric = {
        all(map(is_number, filter(None, cells[:_SAMPLE_CELL_COUNT]))) for cells in columns
    }
    filled_counts = {sum(map(bool, row)) for row in zip(*columns, strict=True)}
    has_identifiers = any(
        classify_cell(cell) == "identifier"
        for cells in columns
        for cell in cells[:_IDENTIFIER_SAMPLE_CELL_COUNT]
    )
    if len(is_numeric) > 1 and len(filled_counts) == 1 and not has_identifiers:
        hint = f" If four of them are a box, pass {format_option('box_format')}."
        raise _build_ambiguous_label_error(table, names, hint)


def _infer_from_headers(table: MergedTable, names: list[str]) -> list[str]:
    """Return the label columns among `names`, which are none in a table of captions."""
    if numbered_columns := list(filter(NUMBERED_LABEL_HEADER.fullmatch, names)):
        return numbered_columns
    label_columns = list(filter(_LABEL_HEADER.fullmatch, names))
    if len(label_columns) == 1:
        return label_columns
    if not label_columns:
        indicators = [name for name in names if _is_indicator_column(table.columns[name])]
        while indicators and indicators[-1] in _NOTE_HEADERS:
            if any(table.columns[indicators[-1]]):
                break
            indicators.pop()  # an empty column for notes is not a class
        captions = find_caption_columns(table)
        others = [name for name in names if name not in indicators and name not in captions]
        are_others_metadata = all(map(_METADATA_HEADER.fullmatch, others))
        if are_multi_hot_columns(table, indicators):
            if not others or (len(indicators) > 2 and are_others_metadata):
                return indicators
        if captions and not indicators and are_others_metadata:
            return []
        if captions and all(_is_caption_index_column(table, name) for name in others):
            return []
    if len(names) > 1 or (names and _NON_LABEL_HEADER.fullmatch(names[0])):
        has_boxes = any("box" in name for name in names)
        hint = f" For boxes, pass {format_option('box_format')}." if has_boxes else ""
        raise _build_ambiguous_label_error(table, label_columns or names, hint)
    is_nested_list = bool(names) and names[0] in table.list_columns and "/" in names[0]
    return [] if is_nested_list else names


def _is_caption_index_column(table: MergedTable, name: str) -> bool:
    return is_number(table.columns[name][0]) and ("number" in name or "index" in name)


def _build_ambiguous_label_error(table: MergedTable, names: list[str], hint: str) -> UsageError:
    return UsageError(
        f"The label column of {escape_unprintable(table.primary.path)} is ambiguous: "
        f"{format_name_list(table.display_names[name] for name in names)}. Pass "
        f"{format_option('label_column')} with each label column, or "
        f"{format_option('no_label', True)}.{hint}"
    )
