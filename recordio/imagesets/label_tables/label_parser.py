"""Parses the label columns of a table as classes, numbers or multi-hot vectors."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from recordio.errors import DataError
from recordio.features.specs.arrays import Raw
from recordio.features.specs.base import Spec
from recordio.features.specs.lists import Fixed, VarLen
from recordio.formatting import format_option
from recordio.imagesets.core.class_numbering import sort_class_names
from recordio.imagesets.core.image_set import UNLABELED
from recordio.imagesets.label_tables.column_roles import (
    INDICATOR_VALUES,
    NUMBERED_LABEL_HEADER,
    are_multi_hot_columns,
)
from recordio.imagesets.label_tables.merged_table import LABEL_NULL_VALUES, MergedTable
from recordio.storage.json_files import parse_json
from recordio.tables.options import as_list, get_text_columns, parse_separator
from recordio.tables.type_inference import (
    CellLocation,
    ColumnTypeInferrer,
    classify_cell,
    is_number,
)
from recordio.types import Element

_LabelCells = tuple[str, ...]  # one row's cell in each label column

_INTEGER = re.compile(r"[-+]?\d{1,18}", re.ASCII)
_LIST_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^,\s'"]+(?: +[^,\s'"\d]+)*)""")
_NULL_LABEL = re.compile(r"(?i)\?+|nan|#?n/a|null|#[a-z/0]+[!?]")
_ENDS_WITH_COMMENT = re.compile(r".*\s(#|//)\s*[^\W\d].*", re.DOTALL)
# A JSON or Python object, a name followed by four numbers, or a list of boxes with classes.
_STRUCTURED_VALUE = re.compile(r"\[?\s*\{.*:|[^\W\d]\S*( -?[\d.]+){4}|(\d+,){4}\d+ ", re.DOTALL)
_BOX_COORDINATES = re.compile(r"(\d+,){3,4}\d+")
# Above this many distinct labels, two spellings of one decimal number don't imply class names.
_MAX_NUMERIC_CLASS_COUNT = 200


class ParsedLabels(NamedTuple):
    """The label column of an image set."""

    spec: Spec
    values: list[Element]  # None for a row without a label
    fill_value: Element  # what is stored for a row without a label
    task: str  # a description for the report
    class_names: list[str] | None = None
    separator: str | None = None  # between the labels in one cell; "list" for a list literal


def parse_labels(table: MergedTable, column_names: list[str], splits: list[str]) -> ParsedLabels:
    """Return the labels in the columns `column_names`. `splits` has the split of each row."""
    rows = list(zip(*(table.columns[name] for name in column_names), strict=True))
    # An entire split may have no labels, as a competition's test set does.
    labeled_splits = {split for split, row in zip(splits, rows, strict=True) if any(row)}
    is_unlabeled = [bool(labeled_splits) and split not in labeled_splits for split in splits]
    label_type = table.options.get("label_type")
    if label_type != "number" and are_multi_hot_columns(table, column_names):
        if label_type == "classes":
            table.used_options.add("label_type")
        return _parse_multi_hot_labels(table, column_names, rows, is_unlabeled)
    table.used_options |= {"label_type", "label_separator"}
    return _LabelParser(table, column_names, rows, is_unlabeled).parse_rows()


def _parse_multi_hot_labels(
    table: MergedTable, column_names: list[str], rows: list[_LabelCells], is_unlabeled: list[bool]
) -> ParsedLabels:
    cells = {cell for row, skip in zip(rows, is_unlabeled, strict=True) if not skip for cell in row}
    # An empty cell means 0, unless the table writes its zeros explicitly. Then it means unknown.
    has_explicit_zeros = any(cell and not INDICATOR_VALUES[cell] for cell in cells)
    values = INDICATOR_VALUES | {"": math.nan if has_explicit_zeros else 0.0}
    values |= dict.fromkeys(as_list(table.options.get("missing")), math.nan)
    vectors = {row: [values[cell] for cell in row] for row in set(rows)}
    empty_cell_note = f"; an empty cell is {values['']:g}" if "" in cells else ""
    return ParsedLabels(
        Fixed("float32", len(column_names)),
        [None if skip else vectors[row] for row, skip in zip(rows, is_unlabeled, strict=True)],
        fill_value=[float(UNLABELED)] * len(column_names),
        task=f"multi-label classification (multi-hot vectors{empty_cell_note})",
        class_names=[
            unicodedata.normalize("NFC", table.display_names[name]) for name in column_names
        ],
    )


class _LabelParser:
    """Parses labels that are class names or numbers. Each distinct row is parsed only once.

    A token is the text of one label. A cell may contain several.
    """

    def __init__(
        self,
        table: MergedTable,
        column_names: list[str],
        rows: list[_LabelCells],
        is_unlabeled: list[bool],
    ) -> None:
        self._table = table
        self._column_names = column_names
        self._rows = rows
        self._is_unlabeled = is_unlabeled  # whether each row is in a split without labels
        self._label_type = table.options.get("label_type")
        if not self._label_type and get_text_columns(table.options).intersection(column_names):
            self._label_type = "class"
        self._missing_values: set[str] = set(as_list(table.options.get("missing")))
        self._tokens_by_row: dict[_LabelCells, list[str]] = {}
        distinct_rows = dict.fromkeys(rows)
        cells = {cell for row in distinct_rows for cell in row if cell}
        self._separator, split_cell = self._select_tokenizer(cells)
        for row in distinct_rows:
            self._tokens_by_row[row] = [
                unicodedata.normalize("NFC", token.strip())
                for cell in row
                if cell and cell not in self._missing_values
                for token in split_cell(cell)
                if token.strip()
            ]

    def parse_rows(self) -> ParsedLabels:
        tokens = {token for row_tokens in self._tokens_by_row.values() for token in row_tokens}
        may_vary_in_length = bool(self._separator) or self._label_type == "classes"
        is_scalar = not may_vary_in_length and max(map(len, self._tokens_by_row.values())) <= 1
        if is_scalar:
            self._check_no_empty_labels()
        self._check_no_null_tokens(tokens)

        class_names = None
        value_by_token = self._parse_numbers(tokens)
        if value_by_token is None:
            self._check_no_box_tokens(tokens)
            class_names = sort_class_names(tokens)
            value_by_token = {name: index for index, name in enumerate(class_names)}
        values_by_row = {
            row: [value_by_token[token] for token in row_tokens]
            for row, row_tokens in self._tokens_by_row.items()
        }
        values = [
            None if skip else values_by_row[row]
            for row, skip in zip(self._rows, self._is_unlabeled, strict=True)
        ]
        is_integer = all(type(value) is int for value in value_by_token.values())
        dtype, fill_value = ("int64", UNLABELED) if is_integer else ("float32", math.nan)
        task = _describe_task(bool(class_names), is_integer, is_scalar)

        if is_scalar:
            spec = Raw("float64", ()) if _needs_float64(value_by_token.values()) else Fixed(dtype)
            scalars = [row_values[0] if row_values else None for row_values in values]
            return ParsedLabels(spec, scalars, fill_value, task, class_names)
        lengths = {len(row_values) for row_values in values if row_values is not None}
        if not class_names and self._are_columns_separate_targets():
            length = len(self._column_names)
            if min(lengths, default=length) < length:  # a missing value must not shift later ones
                dtype, fill_value = "float32", math.nan
                values = [
                    [float(value_by_token.get(cell, math.nan)) for cell in row]
                    for row in self._rows
                ]
            return ParsedLabels(Fixed(dtype, length), values, [fill_value] * length, task)
        if len(lengths) == 1 and not may_vary_in_length:
            (length,) = lengths
            return ParsedLabels(
                Fixed(dtype, length), values, [fill_value] * length, task, class_names
            )
        return ParsedLabels(VarLen(dtype), values, [], task, class_names, self._separator)

    def _are_columns_separate_targets(self) -> bool:
        """Return whether each column has its own meaning, as `age` and `height` do."""
        primary = self._table.primary
        return (
            primary.has_header
            and not primary.is_space_separated
            and not self._separator
            and not all(map(NUMBERED_LABEL_HEADER.fullmatch, self._column_names))
        )

    def _build_error(self, text: str, message: str) -> DataError:
        """Return an error for the first row that has `text` as a cell or a token."""
        row_index = next(
            index
            for index, row in enumerate(self._rows)
            if text in row or text in self._tokens_by_row.get(row, ())
        )
        return self._table.build_row_error(row_index, message)

    def _select_tokenizer(self, cells: set[str]) -> tuple[str | None, Callable[[str], list[str]]]:
        """Return the label separator, and a function that splits a cell into tokens."""
        separator = self._table.options.get("label_separator")
        if self._label_type != "class":
            if cell := min(filter(_STRUCTURED_VALUE.match, cells), default=None):
                raise self._build_error(
                    cell,
                    f"has {cell[:60]!r}, which looks like boxes or other structured data, not a "
                    f"label. Pass {format_option('label_type', 'text')} to store it as text, or "
                    f"{format_option('label_type', 'class')} if it is a class name.",
                )
            are_lists = cells and all(cell[0] + cell[-1] in ("[]", "{}") for cell in cells)
            if separator is None and are_lists:
                return "list", _parse_list_literal
        separator = (
            self._infer_separator(cells) if separator is None else parse_separator(separator)
        )
        if not separator or separator == "none":
            return None, lambda cell: [cell]
        return separator, lambda cell: cell.split(separator)

    def _infer_separator(self, cells: set[str]) -> str | None:
        """Return the separator between several labels in a cell, if any. Raise if ambiguous."""
        if self._label_type in ("class", "number") or len(self._column_names) > 1:
            return None
        if any("|" in cell for cell in cells):
            return "|"
        for separator in ";, ":
            compound_cells = sorted(cell for cell in cells if separator in cell)
            if not compound_cells or (separator == "," and all(map(is_number, cells))):
                continue
            tokens = {token.strip() for cell in cells for token in cell.split(separator)} - {""}
            are_numbers = all(
                _INTEGER.fullmatch(token) or classify_cell(token) == "float" for token in tokens
            )
            if are_numbers or self._label_type:
                return separator
            if cell := next(filter(_ENDS_WITH_COMMENT.fullmatch, compound_cells), None):
                raise self._build_error(
                    cell,
                    f"has the label {cell!r}, which ends in a comment. Remove the comment, or pass "
                    f"{format_option('label_type', 'class')} if it is part of the class name.",
                )
            if not self._table.primary.is_space_separated and _are_label_sets(cells, separator):
                alias = "space" if separator == " " else separator
                raise self._build_error(
                    compound_cells[0],
                    f"has {compound_cells[0]!r}, which could be one label or several. Pass "
                    f"{format_option('label_separator', alias)} for multi-label classification, "
                    f"or {format_option('label_separator', 'none')} if it is one label.",
                )
        return None

    def _check_no_empty_labels(self) -> None:
        if "" in self._missing_values:
            return
        for index, (row, skip) in enumerate(zip(self._rows, self._is_unlabeled, strict=True)):
            if not skip and not any(row):
                message = f"has no label. {_format_missing_label_remedy('')}"
                raise self._table.build_row_error(index, message)

    def _check_no_null_tokens(self, tokens: set[str]) -> None:
        """Raise for a placeholder such as `N/A`, which would otherwise become a class."""
        if self._label_type == "class":
            return
        null_tokens = set(filter(_NULL_LABEL.fullmatch, tokens))
        value_tokens = tokens - LABEL_NULL_VALUES
        if value_tokens and all(map(is_number, value_tokens)):
            null_tokens |= tokens & LABEL_NULL_VALUES
        if token := min(null_tokens, default=None):
            raise self._build_error(
                token,
                f"has no label ({token!r}). {_format_missing_label_remedy(token)} If it is a class "
                f"name, pass {format_option('label_type', 'class')}.",
            )

    def _check_no_box_tokens(self, tokens: set[str]) -> None:
        if self._label_type == "class":
            return
        if token := min(filter(_BOX_COORDINATES.fullmatch, tokens), default=None):
            message = f"has {token!r}, which looks like a box. Put each box in its own row."
            raise self._build_error(token, message)

    def _parse_numbers(self, tokens: set[str]) -> dict[str, Element] | None:
        """Return the numeric value of each token, or None if the tokens are class names."""
        if self._label_type == "class":
            return None
        are_integers = all(map(_INTEGER.fullmatch, tokens))
        values: dict[str, Element]
        if are_integers:
            values = {token: int(token) for token in tokens}
        elif inferrer := self._infer_numeric_type(tokens):
            parse_number = int if inferrer.dtype == "int64" else float
            values = {token: parse_number(inferrer.normalize_number(token)) for token in tokens}
        else:
            return None
        if self._label_type == "number":
            return values
        # Two spellings of one number, such as `007` and `7`, or `1.1` and `1.10`, suggest names.
        spelling_by_value: dict[Element, str] = {}
        for token in sorted(tokens):
            spelling = re.sub(r"[.,]0*\Z|\A\+", "", token)
            first_spelling = spelling_by_value.setdefault(values[token], spelling)
            if first_spelling == spelling:
                continue
            if are_integers or len(tokens) <= _MAX_NUMERIC_CLASS_COUNT:
                return None
            raise self._build_error(
                token,
                f"has {token!r}, and another row has {first_spelling!r}. Pass "
                f"{format_option('label_type', 'number')} if they are equal, or "
                f"{format_option('label_type', 'class')} if they are different classes.",
            )
        return values

    def _infer_numeric_type(self, tokens: set[str]) -> ColumnTypeInferrer | None:
        """Return an inferrer for `tokens` if they are numbers. Raise for a few words among them."""
        words = {
            token
            for token in tokens
            if not is_number(token) and classify_cell(token) != "space_grouped"
        }
        if words:
            float_count = sum(not _INTEGER.fullmatch(token) for token in tokens - words)
            if self._label_type != "number" and float_count <= 2 * len(words):
                return None
            word = min(words)
            raise self._build_error(
                word,
                f"has {word!r} among numeric labels. Pass {format_option('missing', word)} if it "
                f"means unlabeled, or {format_option('label_type', 'class')} if all the labels are "
                "class names.",
            )
        sorted_tokens = sorted(tokens)

        def locate_token(token_index: int) -> CellLocation:
            token = sorted_tokens[token_index]
            row_index = next(
                index for index, row in enumerate(self._rows) if token in self._tokens_by_row[row]
            )
            return self._table.describe_row(row_index)

        name = self._table.display_names[self._column_names[0]]
        inferrer = ColumnTypeInferrer(name, self._table.options)
        inferrer.add_cells(sorted_tokens, self._table.primary.separator, locate_token)
        return None if inferrer.dtype == "text" else inferrer


def _describe_task(has_class_names: bool, is_integer: bool, is_scalar: bool) -> str:
    classification = "single-label classification" if is_scalar else "multi-label classification"
    regression = "regression" if is_scalar else "multi-output regression"
    if has_class_names:
        return classification
    return f"{classification} or {regression} (integer labels)" if is_integer else regression


def _format_missing_label_remedy(cell: str) -> str:
    return (
        f"Add one, remove the line, or pass {format_option('missing', cell)} to store the image as "
        "unlabeled."
    )


def _parse_list_literal(cell: str) -> list[str]:
    """Return the items of a list in JSON, Python or NumPy notation."""
    try:
        return [str(item) for item in parse_json(cell)]
    except ValueError:
        return ["".join(groups) for groups in _LIST_ITEM.findall(cell[1:-1])]


def _are_label_sets(cells: Collection[str], separator: str) -> bool:
    """Return whether at least half of the cells with several tokens reuse tokens of other cells.

    `a b` does so if `a` is also a cell, or if `a c` and `b c` are.
    """
    token_sets = [{token.strip() for token in cell.split(separator)} for cell in cells]
    cell_counts = Counter(token for tokens in token_sets for token in tokens)
    compound_sets = [tokens for tokens in token_sets if len(tokens) > 1]
    reuse_count = sum(
        any(token in cells for token in tokens)
        or sum(cell_counts[token] > 1 for token in tokens) > 1
        for tokens in compound_sets
    )
    return bool(compound_sets) and 2 * reuse_count >= len(compound_sets)


def _needs_float64(values: Collection[Element]) -> bool:
    """Return whether a float label is so large that float32 would change it by more than 0.01."""
    floats = np.array([value for value in values if type(value) is float])
    with np.errstate(over="ignore"):
        return bool((np.abs(floats.astype(np.float32) - floats) > 0.01).any())
