"""Reads the rows of a delimited text file or a workbook as lists of strings."""

import datetime
import functools
import itertools
import warnings
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal

from recordio.errors import DataError, Error, UsageError
from recordio.formatting import escape_unprintable, format_name_list, format_option
from recordio.tables.delimited import (
    SEPARATORS,
    Row,
    collapse_whitespace,
    is_quoted_tsv,
    normalize_quoted_cells,
    parse_rows,
)
from recordio.tables.options import TableOptions, parse_separator
from recordio.tables.table_file import TableFile

WORKBOOK_EXTENSIONS = (".xlsx", ".xlsm")
UNSUPPORTED_WORKBOOK_EXTENSIONS = (".xls", ".ods", ".numbers")
_SAMPLE_ROW_COUNT = 200

_WorksheetValues = list[tuple[object, ...]]  # one tuple for each row


class Sheet(ABC):
    """Rows of text cells, before the header and the column types are detected."""

    path: str
    separator: str | None = None  # None for a workbook

    @abstractmethod
    def iter_rows(self, skip_line_count: int = 0) -> Iterator[Row]:
        """Yield the non-blank rows after `skip_line_count` lines, which must end with a row."""

    @functools.cached_property
    def sample_rows(self) -> list[Row]:
        """The first rows, for format detection."""
        return list(itertools.islice(self.iter_rows(), _SAMPLE_ROW_COUNT))


class TextSheet(Sheet):
    """A delimited text file. With `mark_quoted_empty`, the cell `""` is read as `QUOTED_EMPTY`."""

    separator: str

    def __init__(self, file: TableFile, separator: str, mark_quoted_empty: bool = False) -> None:
        self.file = file
        self.path = file.display_path
        self.separator = separator
        self._mark_quoted_empty = mark_quoted_empty

    @functools.cached_property
    def uses_quoting(self) -> bool:
        return self.separator != "\t" or is_quoted_tsv(self.file.iter_lines)

    def iter_rows(self, skip_line_count: int = 0) -> Iterator[Row]:
        lines: Iterator[str] = itertools.islice(self.file.iter_lines(), skip_line_count, None)
        if self.separator == " ":
            lines = map(collapse_whitespace, lines)
        if self.uses_quoting:
            lines = normalize_quoted_cells(lines, self.separator, self._mark_quoted_empty)
        return parse_rows(
            lines,
            self.separator,
            self.path,
            uses_quoting=self.uses_quoting,
            first_line_number=skip_line_count + 1,
        )

    def read_lenient_sample(self) -> list[Row]:
        """Return the first rows, tolerating invalid quoting because the separator may be wrong."""
        lines = itertools.islice(self.file.iter_lines(), 10 * _SAMPLE_ROW_COUNT)
        normalized_lines = normalize_quoted_cells(lines, self.separator, mark_quoted_empty=False)
        rows = parse_rows(normalized_lines, self.separator, self.path, strict=False)
        return list(itertools.islice(rows, _SAMPLE_ROW_COUNT))


class WorkbookSheet(Sheet):
    """One worksheet of an .xlsx file: `sheet_name`, or else the only non-empty worksheet."""

    def __init__(self, file: TableFile, sheet_name: str | None, decimal: str | None) -> None:
        self._file = file
        self.path = file.display_path
        self._sheet_name = sheet_name
        self._decimal = decimal

    def iter_rows(self, skip_line_count: int = 0) -> Iterator[Row]:
        return (row for row in self._rows if row[0] > skip_line_count)

    @functools.cached_property
    def _rows(self) -> list[Row]:
        try:
            rows = (
                (line_number, [format_cell(value, self._decimal) for value in values])
                for line_number, values in enumerate(self._read_selected_worksheet(), 1)
            )
            return [(line_number, cells) for line_number, cells in rows if "".join(cells).strip()]
        except Error:
            raise
        except Exception as error:  # zipfile, the XML parser and openpyxl raise unrelated types
            message = f"The file isn't an .xlsx workbook ({escape_unprintable(str(error))})."
            raise DataError(message, self.path, kind="table") from None

    def _read_selected_worksheet(self) -> _WorksheetValues:
        worksheets = {
            title: rows
            for title, rows in self._load_worksheets(data_only=True).items()
            if any(map(any, rows))
        }
        needs_selection = self._sheet_name is not None or len(worksheets) > 1
        if needs_selection and self._sheet_name not in worksheets:
            actual_value = "" if self._sheet_name is None else f"; got {self._sheet_name!r}"
            raise UsageError(
                f"{escape_unprintable(self.path)} has the sheets {format_name_list(worksheets)}. "
                f"Select one with {format_option('sheet')}{actual_value}."
            )
        if not worksheets:
            return []
        title, rows = next(iter(worksheets.items()))
        if any(None in row for row in rows):
            self._check_formula_results(title, rows)
        return rows

    def _load_worksheets(self, data_only: bool) -> dict[str, _WorksheetValues]:
        """Return the requested worksheet by title, or all worksheets if it doesn't exist.

        A formula cell contains its cached result with `data_only`, and its formula without.
        """
        import openpyxl

        with warnings.catch_warnings(action="ignore"):  # openpyxl warns about unknown styles
            workbook = openpyxl.load_workbook(
                self._file.open(), read_only=True, data_only=data_only
            )
            worksheets = [sheet for sheet in workbook if self._sheet_name in (None, sheet.title)]
            worksheets = worksheets or list(workbook)
            for worksheet in worksheets:
                worksheet.reset_dimensions()  # some programs write incorrect dimensions
            return {worksheet.title: list(worksheet.values) for worksheet in worksheets}

    def _check_formula_results(self, title: str, value_rows: _WorksheetValues) -> None:
        """Raise if no formula has a cached result, which only spreadsheet programs write."""
        formula_rows = self._load_worksheets(data_only=False)[title]
        results = [
            value
            for value_row, formula_row in zip(value_rows, formula_rows, strict=False)
            for value, formula in zip(value_row, formula_row, strict=False)
            if value != formula
        ]
        if results and all(result is None for result in results):
            raise DataError(
                "The workbook's formulas have no values. Open it in a spreadsheet program, and "
                "save it.",
                self.path,
                kind="table",
            )


def format_cell(value: object, decimal: str | None) -> str:
    """Return `value` as the text of a CSV cell, with `decimal` as the decimal separator."""
    if decimal and isinstance(value, float | Decimal):
        return str(value).replace(".", decimal)
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return "" if value is None else str(value)


def get_layout_options(file: TableFile) -> set[str]:
    """Return the names of the options that locate the cells of a workbook or a text table."""
    return {"header_line", "sheet" if file.has_extension(*WORKBOOK_EXTENSIONS) else "separator"}


def open_sheet(file: TableFile, options: TableOptions, mark_quoted_empty: bool = False) -> Sheet:
    """Return the sheet in `file`, and detect its separator unless `options` specifies one."""
    if file.has_extension(*WORKBOOK_EXTENSIONS):
        return WorkbookSheet(file, options.get("sheet"), options.get("decimal"))
    if file.has_extension(*UNSUPPORTED_WORKBOOK_EXTENSIONS):
        raise UsageError(
            f"The format of {escape_unprintable(file.display_path)} is not supported. Save it as "
            ".xlsx or .csv."
        )
    if separator := options.get("separator"):
        return TextSheet(file, parse_separator(separator), mark_quoted_empty)
    candidates = (TextSheet(file, separator, mark_quoted_empty) for separator in SEPARATORS)
    return max(candidates, key=_score_separator)


def _score_separator(sheet: TextSheet) -> tuple[bool, int, int, bool]:
    """Return a sort key that is highest if the most rows have the same number of cells."""
    column_count, row_count = find_most_common_column_count(sheet.read_lenient_sample())
    # With one column any separator works, so prefer the comma. With several, a comma that ties
    # with another separator is a decimal comma.
    wins_tie = (sheet.separator == ",") == (column_count == 1)
    return column_count > 1, row_count, column_count, wins_tie


def find_most_common_column_count(rows: list[Row]) -> tuple[int, int]:
    """Return the most common column count and how many rows have it, ignoring comment rows.

    Later rows win a tie, because titles come first. The result is (0, 0) without rows.
    """
    column_counts = Counter(len(cells) for _, cells in reversed(rows) if not is_comment_row(cells))
    return column_counts.most_common(1)[0] if column_counts else (0, 0)


def is_comment_row(cells: list[str]) -> bool:
    """Return whether the row is a `# ` comment or Excel's `sep=` directive."""
    return cells[0].startswith(("sep=", "# "))
