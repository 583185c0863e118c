"""Finds the header row of a sheet, below any title and comments, and derives the column names."""

import itertools
import re
from collections import Counter

from recordio.errors import DataError, UsageError
from recordio.formatting import escape_unprintable, format_count, format_name_list, format_option
from recordio.tables.delimited import QUOTED_EMPTY, Row
from recordio.tables.sheets import Sheet, find_most_common_column_count, is_comment_row
from recordio.tables.type_inference import is_number


def read_header_line(sheet: Sheet, header_line: int) -> Row | None:
    """Return the row that starts on line `header_line`, or None if that is 0."""
    if header_line == 0:
        return None
    row = next((row for row in sheet.iter_rows() if row[0] >= header_line), None)
    if row is None or row[0] != header_line:
        raise UsageError(
            f"{format_option('header_line', header_line)} is invalid: no row starts on line "
            f"{header_line} of {escape_unprintable(sheet.path)}."
        )
    return row


def infer_column_count(sheet: Sheet) -> int:
    """Return the number of columns in the sample rows. Raise if there are no rows."""
    column_count, row_count = find_most_common_column_count(sheet.sample_rows)
    if not row_count:
        raise DataError("The table is empty.", sheet.path, kind="empty")
    if sheet.separator is None:  # a workbook omits the empty cells at the end of a row
        return max(len(cells) for _, cells in sheet.sample_rows if not is_comment_row(cells))
    return column_count


def detect_header(sheet: Sheet) -> Row:
    """Return the first full-width row that is mostly non-empty. Raise if it looks like data."""
    column_count = infer_column_count(sheet)
    rows = [
        (line_number, cells)
        for line_number, cells in sheet.sample_rows
        if len(cells) == column_count or sheet.separator is None
    ]
    max_filled_count = max(
        _count_filled_cells(cells) for _, cells in rows if not is_comment_row(cells)
    )
    min_filled_count = min(max_filled_count, max(2, max_filled_count // 2 + 1))
    for index, (line_number, cells) in enumerate(rows):
        rows_below = [cells for _, cells in rows[index + 1 :]]
        if is_comment_row(cells) and not _is_commented_header(cells, rows_below):
            continue
        if _count_filled_cells(cells) < min_filled_count:  # a title
            continue
        if not _has_text_above_numbers(cells, rows_below):
            if short_header := _find_short_header(sheet, line_number):
                return short_header
            _check_header_is_not_data(sheet, line_number, cells)
        return line_number, cells
    raise AssertionError("The row with the most non-empty cells is always accepted as a header.")


def _find_short_header(sheet: Sheet, line_number: int) -> Row | None:
    """Return the row above `line_number` if it is the header of rows with trailing separators."""
    rows_above = [
        row for row in sheet.sample_rows if row[0] < line_number and not is_comment_row(row[1])
    ]
    if not rows_above:
        return None
    header_line, header = rows_above[-1]
    if len(header) < 2 or not all(map(str.strip, header)):
        return None
    data_rows = (cells for row_line, cells in sheet.sample_rows if row_line >= line_number)
    if any("".join(cells[len(header) :]).strip() for cells in data_rows):
        raise DataError(
            f"Line {header_line} has fewer cells than the lines below it. Pass "
            f"{format_option('header_line', line_number)} if it is a title. If it is the header, "
            "name every column, and quote any cell that contains the separator.",
            sheet.path,
            kind="table",
        )
    return header_line, header


def _has_text_above_numbers(cells: list[str], rows_below: list[list[str]]) -> bool:
    """Return whether a non-numeric cell is above a column whose first value is a number."""
    columns = itertools.zip_longest(*rows_below, fillvalue="")
    return any(
        cell.strip() and not is_number(cell) and is_number(next(filter(None, column), ""))
        for cell, column in zip(cells, columns, strict=False)
    )


def _count_filled_cells(cells: list[str]) -> int:
    """Count the non-empty cells. The unnamed index column that pandas writes counts as filled."""
    is_filled = [bool(cell.strip(" " + QUOTED_EMPTY)) for cell in cells]
    return len(cells) if all(is_filled[1:]) else sum(is_filled)


def _is_commented_header(cells: list[str], rows_below: list[list[str]]) -> bool:
    """Return whether a comment row is a header, as NumPy writes it or as in `# of rooms`."""
    if cells[0].startswith("sep=") or not rows_below or is_comment_row(rows_below[0]):
        return False
    return cells[0].lower().startswith("# of ") or any(map(is_number, rows_below[0]))


def _check_header_is_not_data(sheet: Sheet, line_number: int, cells: list[str]) -> None:
    """Raise if `cells` contains numbers, unless they are years or column indices."""
    numbers = [cell.strip() for cell in cells if is_number(cell)]
    are_years = len(numbers) > 1 and all(re.fullmatch(r"(19|20)\d\d", text) for text in numbers)
    are_indices = len(numbers) > 2 and numbers == list(map(str, range(len(numbers))))
    if numbers and not are_years and not are_indices:
        raise DataError(
            f"Line {line_number} ({format_name_list(cells, 4)}) looks like data, not a header. "
            f"Pass {format_option('header_line', 0)} if the table has no header, or "
            f"{format_option('header_line', line_number)} if this line is the header.",
            sheet.path,
            kind="table",
        )


def parse_column_names(header: list[str], path: str) -> list[str]:
    """Return the unique column names. An unnamed column is called `column_N`, counting from 1."""
    names = [cell.strip(" \t\x1a" + QUOTED_EMPTY) for cell in header]
    if names:
        names[0] = re.sub(r"(?i)\A# (?!of )", "", names[0])  # NumPy's comment marker
    names = [name or f"column_{number}" for number, name in enumerate(names, 1)]
    if len(set(names)) < len(names):
        duplicate_name = Counter(names).most_common(1)[0][0]
        message = f"Two columns are named {duplicate_name!r}. Rename one."
        raise DataError(message, path, kind="table")
    return names


def resize_row(row: Row, column_count: int, path: str, allow_short: bool) -> list[str]:
    """Return exactly `column_count` cells, by dropping or appending empty cells.

    Raise if a dropped cell is not empty, or if the row is too short and `allow_short` is false.
    """
    line_number, cells = row
    has_extra_values = bool("".join(cells[column_count:]).strip())
    if has_extra_values or (len(cells) < column_count and not allow_short):
        raise DataError(
            f"Line {line_number} has {format_count(len(cells), 'cell')}, but the header has "
            f"{column_count}. Quote any cell that contains the separator, or pass "
            f"{format_option('separator')} or {format_option('header_line')}.",
            path,
            kind="table",
        )
    return cells[:column_count] + [""] * (column_count - len(cells))
