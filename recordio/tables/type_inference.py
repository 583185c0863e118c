"""Infers the type of a column of text cells: integer, float, boolean or text."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Literal, NamedTuple

from recordio.errors import DataError
from recordio.formatting import format_option
from recordio.tables.delimited import QUOTED_EMPTY
from recordio.tables.options import TableOptions, as_list, get_text_columns

ColumnDtype = Literal["bool", "int64", "float64", "text"]
CellLocation = tuple[str, str]  # the file's path, and a description such as "Line 3"

# These cells are null in a numeric or boolean column, and ordinary values in a text column.
DEFAULT_NULL_VALUES = frozenset(
    ("", QUOTED_EMPTY, "NA", "N/A", "#N/A", "n/a", "null", "NULL", "None")
)

_GROUPED_DIGITS = r"[-+]?[1-9]\d{0,2}(?:%s\d{3})+"  # %s is the thousands separator
_SPACE_OR_APOSTROPHE = "[ '\u00a0\u202f\u2019]"
# The category of a cell is the first one whose pattern matches.
_CATEGORY_PATTERNS = {
    "phone_number": r"\+\d{8,}",
    "integer": r"[-+]?(?:0|[1-9]\d{0,14})",
    "long_integer": r"[-+]?[1-9]\d{15,18}",  # too long for float64 to represent exactly
    "identifier": r"[-+]?\d+|\d+[eE]\d{3,}",  # has a leading zero, or is out of numeric range
    "identifier_or_float": r"\d+E\d+",
    "float_or_grouped": r"[-+]?[1-9]\d{0,2}\.\d{3}",  # 1.200 is 1200 in European notation
    "float": r"[-+]?(?:\d+\.\d*|\.\d+|\d+(?=[eE]))(?:[eE][-+]?\d+)?",
    "non_finite": r"(?i:[-+]?(?:nan|inf|infinity))",
    "decimal_comma": r"[-+]?\d*,\d+(?:[eE][-+]?\d+)?",
    "grouped": _GROUPED_DIGITS % "," + r"(?:\.\d+)?|" + _GROUPED_DIGITS % r"\." + r"(?:,\d+)?",
    "space_grouped": _GROUPED_DIGITS % _SPACE_OR_APOSTROPHE + r"(?:[.,]\d+)?",
    "bool": "(?i:true|false)",
    "placeholder": r"(?i:[-?.*_\u2013\u2014]+|#[a-z/0]+[!?]?|n\.?/?a\.?|null|none|missing|\\N)",
    "text": "(?s:.*)",
}
_CATEGORY_BY_GROUP = ("", *_CATEGORY_PATTERNS)  # regular expression groups count from 1
_CATEGORY_PATTERN = re.compile(
    "|".join(f"({pattern})" for pattern in _CATEGORY_PATTERNS.values()), re.ASCII
)
_FRACTIONAL_CATEGORIES = ("float", "float_or_grouped", "decimal_comma")
_NUMERIC_CATEGORIES = (
    "integer",
    "long_integer",
    "identifier_or_float",
    "grouped",
    *_FRACTIONAL_CATEGORIES,
)
# Most numeric columns are in canonical notation, which one match over all their cells can verify.
_INTEGER_LINES = re.compile(r"(?:(?:-?(?:0|[1-9]\d{0,14}))?\n)*+", re.ASCII)
_FLOAT_LINES = re.compile(
    r"(?:(?:-?\d{1,15}\.\d+(?:e[-+]\d+)?|-?(?:0|[1-9]\d{0,14}))?\n)*+", re.ASCII
)
# Above this fraction of text cells, a column is text. Otherwise they are errors among numbers.
_MAX_TEXT_FRACTION = 0.05
# Inference stops early once text cells are the majority and exceed this count.
_EARLY_STOP_TEXT_COUNT = 1000


def classify_cell(cell: str) -> str:
    """Return the key of `_CATEGORY_PATTERNS` that describes the notation of `cell`."""
    return _CATEGORY_BY_GROUP[_CATEGORY_PATTERN.fullmatch(cell.strip()).lastindex]  # type: ignore[index, union-attr]


def is_number(cell: str) -> bool:
    return classify_cell(cell) in _NUMERIC_CATEGORIES


class _ExampleCell(NamedTuple):
    """The first cell of a category, for error messages."""

    text: str
    location: CellLocation


class ColumnTypeInferrer:
    """Infers a column's `dtype` from all its cells, which `add_cells` receives in chunks.

    Attributes:
        missing_values: The values of the `missing` option, which are null in any column.
        null_values: The cells that are null if the column is not text.
        is_text: Whether the column is already known to be text, so that more cells don't matter.
    """

    def __init__(
        self, name: str, options: TableOptions, null_values: Collection[str] = DEFAULT_NULL_VALUES
    ) -> None:
        self.name = name
        self.missing_values: frozenset[str] = frozenset(as_list(options.get("missing")))
        self.null_values = self.missing_values.union(null_values)
        self.is_text = name.lower() in get_text_columns(options)
        self._decimal = options.get("decimal")
        self._is_semicolon_separated = False
        self._category_counts: Counter[str] = Counter()
        self._examples: dict[str, _ExampleCell] = {}
        self._first_cell: str | None = None

    @property
    def is_all_null(self) -> bool:
        return not self._category_counts.total() and not self.is_text

    @property
    def needs_normalization(self) -> bool:
        """Whether the numbers must pass through `normalize_number` before they are parsed."""
        return bool(self._decimal or self._category_counts["decimal_comma"])

    def add_cells(
        self,
        cells: Sequence[str],
        separator: str | None,
        locate_cell: Callable[[int], CellLocation],
    ) -> None:
        """Count the categories of `cells`.

        `separator` is the field separator of their file. `locate_cell` maps an index in `cells`
        to its location.
        """
        self._is_semicolon_separated |= separator == ";"
        if self.is_text or not cells:
            return
        if self._first_cell is None:
            self._first_cell = cells[0].strip()
        if not self.missing_values and self._try_add_canonical_numbers(cells):
            return
        counts = self._category_counts
        for cell, cell_count in Counter(cells).items():
            if cell.strip() in self.null_values:
                continue
            text = self._apply_decimal_option(cell)
            category = classify_cell(text)
            overflows_int64 = category == "long_integer" and not -(2**63) <= int(text) < 2**63
            if category == "phone_number" or overflows_int64:
                category = "identifier"
            counts[category] += cell_count
            if category not in self._examples:
                location = locate_cell(cells.index(cell))
                self._examples[category] = _ExampleCell(cell.strip(), location)
        self.is_text = counts["text"] > max(_EARLY_STOP_TEXT_COUNT, counts.total() // 2)

    def _try_add_canonical_numbers(self, cells: Sequence[str]) -> bool:
        """Count `cells` and return True if each is empty or a number in canonical notation."""
        non_empty_count = len(cells) - cells.count("")
        if not non_empty_count:
            return True
        text = "\n".join(cells) + "\n"
        if text.count("\n") != len(cells):  # a cell has several lines
            return False
        is_point_ambiguous = self._is_semicolon_separated or self._decimal
        if _INTEGER_LINES.fullmatch(text):
            self._category_counts["integer"] += non_empty_count
        elif not is_point_ambiguous and _FLOAT_LINES.fullmatch(text):
            self._category_counts["float"] += non_empty_count
        else:
            return False
        return True

    def _apply_decimal_option(self, cell: str) -> str:
        """Strip `cell`. With `decimal`, also drop thousands separators and use a decimal point."""
        cell = cell.strip()
        if not self._decimal:
            return cell
        punctuation = "," if self._decimal == "." else "[.]"
        thousands_separator = f"(?:{_SPACE_OR_APOSTROPHE}|{punctuation})"
        if re.fullmatch(
            _GROUPED_DIGITS % thousands_separator + rf"(?:[{self._decimal}]\d+)?", cell
        ):
            cell = re.sub(thousands_separator, "", cell)
        return cell.replace(self._decimal, ".")

    def normalize_number(self, cell: str) -> str:
        """Return a cell of a numeric column in the notation that `int` and `float` parse."""
        return self._apply_decimal_option(cell).replace(",", ".")

    @functools.cached_property
    def dtype(self) -> ColumnDtype:
        """The inferred type. It is cached, so add every cell before reading it.

        Raises `DataError` for a few text cells among numbers, and for ambiguous separators.
        """
        counts = +self._category_counts  # without zero counts
        if self.is_text or counts["identifier"]:
            return "text"
        if counts.keys() == {"bool"}:
            return "bool"
        number_count = sum(counts[category] for category in _NUMERIC_CATEGORIES)
        if not number_count and counts.keys() != {"non_finite"}:
            return "text"
        text_count = counts["text"] + counts["bool"]
        first_text = self._examples.get("text")
        starts_with_text = first_text is not None and first_text.text == self._first_cell
        # One text cell above numbers, such as a unit, is reported even in a short column.
        has_second_header = text_count == 1 and number_count > 1 and starts_with_text
        if text_count > _MAX_TEXT_FRACTION * counts.total() and not has_second_header:
            return "text"
        self._check_no_text_cells()
        self._check_number_separators()
        has_fractions = any(counts[category] for category in _FRACTIONAL_CATEGORIES)
        if counts["identifier_or_float"] and not has_fractions:
            return "text"
        if has_fractions or counts["non_finite"]:
            return "text" if counts["long_integer"] else "float64"
        return "int64"

    def _check_no_text_cells(self) -> None:
        for category in ("text", "bool", "placeholder"):
            if self._category_counts[category]:
                remedy = f"{format_option('missing', self._examples[category].text)} if it is null"
                raise self._build_error(category, "is not a number", remedy)

    def _check_number_separators(self) -> None:
        """Raise if the decimal and thousands separators can't be told apart."""
        counts = self._category_counts
        remedy = f"{format_option('decimal', '.')} or {format_option('decimal', ',')}"
        for category in ("grouped", "space_grouped"):
            if counts[category]:
                raise self._build_error(category, "has a thousands separator", remedy)
        expects_decimal_comma = (
            self._is_semicolon_separated and not self._decimal and not counts["float"]
        )
        if counts["float_or_grouped"] and expects_decimal_comma:
            problem = "has either a decimal point or a thousands separator"
            raise self._build_error("float_or_grouped", problem, remedy)
        if counts["decimal_comma"] and not expects_decimal_comma:
            problem = "has either a decimal comma or a thousands separator"
            raise self._build_error("decimal_comma", problem, remedy)

    def _build_error(self, category: str, problem: str, remedy: str) -> DataError:
        cell, (path, row_description) = self._examples[category]
        return DataError(
            f"{row_description} has {cell!r}, which {problem}, in the numeric column "
            f"{self.name!r}. Pass {remedy}, or {format_option('text_column', self.name)} to store "
            "the column as text.",
            path,
            kind="table",
        )
