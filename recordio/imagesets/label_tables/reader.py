"""Reads a text file or a workbook as a `LabelTable`.

Unlike `recordio import`, it detects the separator and the header from which cells name images.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterator

from recordio.errors import DataError
from recordio.formatting import format_name_list, format_option
from recordio.imagesets.core.options import LabelOptions
from recordio.imagesets.files.directory_index import IMAGE_EXTENSION_REGEX, IMAGE_NAME_PATTERN
from recordio.imagesets.files.path_matching import ImageMatcher
from recordio.imagesets.label_tables.image_column import (
    get_image_predicates,
    is_image_header,
    select_image_column,
)
from recordio.imagesets.label_tables.label_table import SAMPLE_ROW_COUNT, LabelTable
from recordio.tables.delimited import SEPARATORS, Row, build_unclosed_quote_error
from recordio.tables.header_detection import parse_column_names, read_header_line, resize_row
from recordio.tables.sheets import (
    UNSUPPORTED_WORKBOOK_EXTENSIONS,
    WORKBOOK_EXTENSIONS,
    Sheet,
    TextSheet,
    open_sheet,
)
from recordio.tables.table_file import TableFile
from recordio.tables.type_inference import is_number

# The path is quoted, or extends to an image extension, or is the first word.
_LIST_LINE = re.compile(
    rf'(?:"(?P<quoted>[^"]+)"|(?P<path>.*?{IMAGE_EXTENSION_REGEX})|(?P<word>\S+))'
    r"(?:\s+(?P<labels>.*))?",
    re.IGNORECASE,
)
_LIST_TOKEN = re.compile(r'"([^"]*)"|((?:#|//).*)|(\S+)')  # a quoted label, a comment or a word


def read_label_table(file: TableFile, matcher: ImageMatcher, options: LabelOptions) -> LabelTable:
    """Return the table in `file`, with its image column selected."""
    sheet, image_column_index = _detect_sheet(file, matcher, options)
    splitter = _HeaderSplitter(sheet, image_column_index, matcher)
    header, rows = splitter.split_rows(options.get("header_line"))
    column_count = max((len(cells) for _, cells in rows), default=0)
    if header is not None and sheet.separator != " " and column_count > len(header):
        for row in rows:  # raise for the first row that is longer than the header
            resize_row(row, len(header), sheet.path, allow_short=True)
    if header and sheet.separator == " " and len(header) == column_count - 1:
        if image_column_index == 0 and not is_image_header(header[0]):
            header = ["", *header]  # the header names only the label columns
    padded_header = list(header or ())
    padded_header += [""] * (column_count - len(padded_header))
    names = parse_column_names(padded_header, sheet.path)
    columns = itertools.zip_longest(names, *(cells for _, cells in rows), fillvalue="")
    table = LabelTable(
        sheet.path,
        row_numbers=[line_number for line_number, _ in rows],
        columns={name: cells for name, *cells in columns},
        has_header=header is not None,
        separator=sheet.separator,
        unnamed_columns={name for name, cell in zip(names, padded_header, strict=True) if not cell},
    )
    select_image_column(table, matcher, options)
    if sheet.separator and rows:
        _check_no_rows_inside_cells(table, sheet.separator, matcher)
    return table


class _ListSheet(Sheet):
    """Lines of `path label ...`, where the path may contain spaces and a comment may follow."""

    separator = " "

    def __init__(self, file: TableFile) -> None:
        self._file = file
        self.path = file.display_path

    def iter_rows(self, skip_line_count: int = 0) -> Iterator[Row]:
        numbered_lines = enumerate(self._file.iter_lines(), 1)
        for line_number, line in itertools.islice(numbered_lines, skip_line_count, None):
            match = _LIST_LINE.fullmatch(line.strip().rstrip("\x1a"))
            if not match:
                continue
            if match["word"] == "#":  # a comment line, which may be the header
                labels = (match["labels"] or "").split()
            else:
                tokens = _LIST_TOKEN.findall(match["labels"] or "")
                labels = [quoted or word for quoted, comment, word in tokens if not comment]
            yield line_number, [match["quoted"] or match["path"] or match["word"], *labels]


def _detect_sheet(
    file: TableFile, matcher: ImageMatcher, options: LabelOptions
) -> tuple[Sheet, int]:
    """Return the sheet and the column index for which the most sample rows name an image."""
    sheets: list[Sheet]
    is_workbook = file.has_extension(*WORKBOOK_EXTENSIONS, *UNSUPPORTED_WORKBOOK_EXTENSIONS)
    if options.get("separator") or is_workbook:
        sheets = [open_sheet(file, options)]
    else:
        sheets = [*(TextSheet(file, separator) for separator in SEPARATORS), _ListSheet(file)]
    samples = {sheet: _read_sample(sheet) for sheet in sheets}
    for refers_to_image in get_image_predicates(matcher):
        scores: Counter[tuple[Sheet, int]] = Counter()
        for sheet, rows in samples.items():
            column_count = 1 if isinstance(sheet, _ListSheet) else max(map(len, rows), default=0)
            for index in range(column_count):
                # Count distinct paths, because repeated labels such as 1 and 2 can name images too.
                cell_counts = {
                    cells[index]: len(cells)
                    for cells in rows
                    if index < len(cells) and refers_to_image(cells[index])
                }
                # A row that also has a label scores higher than a path alone.
                scores[sheet, index] = sum(3 if count > 1 else 2 for count in cell_counts.values())
        if any(scores.values()):
            return scores.most_common(1)[0][0]
    raise DataError(
        "No line names an image. Each line should be `path label`, with the path relative to the "
        "image directory. For a table without images, use `recordio import`.",
        file.display_path,
        kind="labels",
    )


def _read_sample(sheet: Sheet) -> list[list[str]]:
    rows = sheet.read_lenient_sample() if isinstance(sheet, TextSheet) else sheet.sample_rows
    return [_trim_cells(cells) for _, cells in rows[:SAMPLE_ROW_COUNT]]


def _trim_cells(raw_cells: list[str]) -> list[str]:
    """Strip each cell, and drop the empty cells at the end."""
    cells = [cell.strip().rstrip("\x1a\0") for cell in raw_cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


class _HeaderSplitter:
    """Separates the header of a sheet from its data rows, and drops titles and comments."""

    def __init__(self, sheet: Sheet, image_column_index: int, matcher: ImageMatcher) -> None:
        self._sheet = sheet
        self._image_column_index = image_column_index
        self._matcher = matcher
        self._rows = [
            (line_number, cells)
            for line_number, raw_cells in sheet.iter_rows()
            if (cells := _trim_cells(raw_cells))
        ]

    def split_rows(self, header_line: int | None) -> tuple[list[str] | None, list[Row]]:
        """Return the header, if any, and the data rows. A `header_line` of None is detected."""
        if header_line is None:
            header, rows = self._detect_header()
        else:
            header_row = read_header_line(self._sheet, header_line)
            header = _trim_cells(header_row[1]) if header_row else None
            rows = [row for row in self._rows if row[0] > header_line]
        lowercase_header = [cell.lower() for cell in header or [""]]
        data_rows = []
        for line_number, cells in rows:
            is_repeated_header = (
                cells[0].lower() == lowercase_header[0]
                and [cell.lower() for cell in cells] == lowercase_header
            )
            is_comment = cells[0].startswith("#") and not self._is_data_row(cells)
            if not is_repeated_header and not is_comment:
                data_rows.append((line_number, cells))
        if header and header[0] == "#" and isinstance(self._sheet, _ListSheet):
            header = header[1:]
        return header, data_rows

    def _get_image_cell(self, cells: list[str]) -> str:
        return cells[self._image_column_index] if self._image_column_index < len(cells) else ""

    def _is_data_row(self, cells: list[str]) -> bool:
        path = self._get_image_cell(cells)
        if path.startswith("#"):
            return self._matcher.find_exact_match(path) is not None
        return bool(IMAGE_NAME_PATTERN.fullmatch(path) or self._matcher.find_candidates(path))

    def _detect_header(self) -> tuple[list[str] | None, list[Row]]:
        """Return the header above the first row that names an image, and the rows below it."""
        cell_rows = [cells for _, cells in self._rows]
        data_start = next((i for i, cells in enumerate(cell_rows) if self._is_data_row(cells)), 0)
        first_data_row = cell_rows[data_start]
        column_count = max(2, len(first_data_row))
        # These three lists are indices of rows above the data, nearest first.
        rows_above = [
            i for i in reversed(range(data_start)) if self._image_column_index < len(cell_rows[i])
        ]
        full_rows = [i for i in rows_above if len(cell_rows[i]) >= column_count]
        header_rows = [i for i in rows_above if is_image_header(self._get_image_cell(cell_rows[i]))]

        if not IMAGE_NAME_PATTERN.fullmatch(self._get_image_cell(first_data_row)):
            # The paths have no extensions, so a full row above may be data with a missing image.
            full_rows = [i for i in full_rows if not cell_rows[i][0].startswith("#")]
            if full_rows and not header_rows:
                if self._is_header_row(self._rows[full_rows[-1]], cell_rows[data_start:]):
                    header_rows = [full_rows[-1]]
            header_index = header_rows[0] if header_rows else -1
            data_start = min((i for i in full_rows if i > header_index), default=data_start)
        elif self._sheet.separator != " ":
            header_rows += full_rows
        elif not header_rows and data_start > 0:
            # CelebA's header names its attribute columns, but not the image column.
            previous_row = cell_rows[data_start - 1]
            omits_one_column = column_count > 2 and len(previous_row) == column_count - 1
            if omits_one_column and set(first_data_row[1:]) <= {"-1", "0", "1"}:
                header_rows = [data_start - 1]
        return cell_rows[header_rows[0]] if header_rows else None, self._rows[data_start:]

    def _is_header_row(self, row: Row, data_rows: list[list[str]]) -> bool:
        """Return whether `row` is a header or a missing image's row. Raise if that is ambiguous."""
        line_number, cells = row
        for index, cell in enumerate(cells):
            column = [data_row[index] for data_row in data_rows if index < len(data_row)]
            if index != self._image_column_index and cell and column:
                if is_number(cell) or cell in column:
                    return False
                if all(map(is_number, column[:SAMPLE_ROW_COUNT])):
                    return True
        raise DataError(
            f"Line {line_number} ({format_name_list(cells, 4)}) could be a header, or name a "
            f"missing image. Pass {format_option('header_line', line_number)} if it is the header, "
            f"or {format_option('header_line', 0)} if the table has none.",
            self._sheet.path,
            kind="labels",
        )


def _check_no_rows_inside_cells(table: LabelTable, separator: str, matcher: ImageMatcher) -> None:
    """Raise if a multiline cell contains data rows, because two unmatched quotes enclose them."""
    image_index = list(table.columns).index(table.image_column)
    for cells in table.columns.values():
        if not re.search("[\r\n]", "".join(cells)):
            continue
        for line_number, cell in zip(table.row_numbers, cells, strict=True):
            for line in cell.splitlines()[1:]:
                parts = line.split(separator)
                has_row_shape = len(parts) > max(image_index, 1)
                if has_row_shape and matcher.find_candidates(parts[image_index].strip()):
                    raise build_unclosed_quote_error(line_number, table.path)
