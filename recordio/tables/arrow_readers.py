"""Streams CSV files, workbooks and JSON Lines files as Arrow record batches.

Each reader first scans every row of every file to infer the column types.
"""

from __future__ import annotations

import functools
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from recordio.arguments import import_optional
from recordio.errors import DataError
from recordio.formatting import escape_unprintable, format_option
from recordio.tables.delimited import QUOTED_EMPTY, Row
from recordio.tables.fast_csv import iter_simple_blocks
from recordio.tables.header_detection import (
    detect_header,
    infer_column_count,
    parse_column_names,
    read_header_line,
    resize_row,
)
from recordio.tables.json_lines import iter_json_rows
from recordio.tables.options import TableOptions, as_list, get_text_columns
from recordio.tables.sheets import TextSheet, open_sheet
from recordio.tables.table_file import TableFile
from recordio.tables.type_inference import CellLocation, ColumnTypeInferrer, is_number
from recordio.types import Json

if TYPE_CHECKING:
    from pyarrow import Array, Field, RecordBatch

    _Chunk = tuple[Sequence[int], list[Array]]  # line numbers, and a string array for each column

_CHUNK_CELL_COUNT = 1 << 16  # small enough to stay in the CPU cache
_MIN_CHUNK_ROW_COUNT = 16
_JSON_CHUNK_ROW_COUNT = 4096
_LINE_TERMINATOR = re.compile(r"\r\n?|\n")
_JSON_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?", re.ASCII)
_TOTALS_LABEL = re.compile(r"(?i)((grand )?totals?|sum):?")


class _SheetBody:
    """The data rows of one sheet, which are those below its header."""

    def __init__(self, file: TableFile, options: TableOptions) -> None:
        self._sheet = sheet = open_sheet(file, options, mark_quoted_empty=True)
        self._text_columns = get_text_columns(options)
        header_line = options.get("header_line")
        header = (
            detect_header(sheet) if header_line is None else read_header_line(sheet, header_line)
        )
        self._header_line, self._header = header or (0, [""] * infer_column_count(sheet))
        self.column_names = parse_column_names(self._header, sheet.path)
        self.unnamed_columns = {
            name for name, cell in zip(self.column_names, self._header, strict=True) if not cell
        }
        # If a space follows each separator in the header, leading spaces are not part of any cell.
        self._skip_initial_space = len(self._header) > 1 and all(
            cell.startswith(" ") for cell in self._header[1:]
        )

    def iter_chunks(self) -> Iterator[_Chunk]:
        """Yield all data rows in chunks, with the fast parser for as long as it applies."""
        sheet = self._sheet
        line_count = self._header_line  # the lines consumed so far
        if isinstance(sheet, TextSheet):  # a quoted header cell may span several lines
            line_count += sum(len(_LINE_TERMINATOR.findall(cell)) for cell in self._header)
        if isinstance(sheet, TextSheet) and not self._skip_initial_space:
            for columns in iter_simple_blocks(sheet, line_count, len(self.column_names)):
                if self._header_line and columns[0].index(self._header[0]).as_py() >= 0:
                    break  # possibly a repeated header, which only the general parser drops
                row_count = len(columns[0])
                yield range(line_count + 1, line_count + row_count + 1), columns
                line_count += row_count
        yield from self._iter_general_chunks(line_count)

    def _iter_general_chunks(self, skip_line_count: int) -> Iterator[_Chunk]:
        pa = import_optional("pyarrow", "arrow")
        rows = self._sheet.iter_rows(skip_line_count)
        column_count = len(self.column_names)
        row_count = _MIN_CHUNK_ROW_COUNT
        while chunk := list(itertools.islice(rows, row_count)):
            line_numbers, cell_rows = zip(*chunk, strict=True)
            if set(map(len, cell_rows)) != {column_count} or self._header in cell_rows:
                chunk = self._normalize_rows(chunk)
                if not chunk:
                    continue
                line_numbers, cell_rows = zip(*chunk, strict=True)
            columns: list[Sequence[str]] = list(zip(*cell_rows, strict=True))
            if self._skip_initial_space:
                columns = [[cell.lstrip(" ") for cell in column] for column in columns]
            yield line_numbers, [pa.array(column, pa.string()) for column in columns]
            # Count every 256 characters as another cell, so that long text makes smaller chunks.
            row_cost = column_count + sum(map(len, cell_rows[0])) // 256
            row_count = max(_MIN_CHUNK_ROW_COUNT, _CHUNK_CELL_COUNT // row_cost)

    def _normalize_rows(self, rows: list[Row]) -> list[Row]:
        """Resize `rows` to the header, and drop the header copies in concatenated files."""
        path = self._sheet.path
        is_workbook = self._sheet.separator is None
        return [
            (row[0], resize_row(row, len(self.column_names), path, allow_short=is_workbook))
            for row in rows
            if row[1] != self._header or len(row[1]) == 1
        ]

    def scan_columns(self, inferrers: dict[str, ColumnTypeInferrer]) -> None:
        """Add every cell to its column's inferrer. Raise if the last row contains totals."""
        last_row: Row = 0, []
        for line_numbers, columns in self.iter_chunks():
            last_row = line_numbers[-1], [column[-1].as_py().strip() for column in columns]
            locate_cell = functools.partial(self._locate_cell, line_numbers)
            for name, column in zip(self.column_names, columns, strict=True):
                if not inferrers[name].is_text:
                    cells = column.to_numpy(zero_copy_only=False).tolist()
                    inferrers[name].add_cells(cells, self._sheet.separator, locate_cell)
        self._check_not_totals_row(last_row)

    def _locate_cell(self, line_numbers: Sequence[int], index: int) -> CellLocation:
        return self._sheet.path, f"Line {line_numbers[index]}"

    def _check_not_totals_row(self, row: Row) -> None:
        """Raise if the only text cell among several columns is a word such as "Total"."""
        line_number, cells = row
        text_cells = [
            (name, cell)
            for name, cell in zip(self.column_names, cells, strict=False)
            if cell and not is_number(cell)
        ]
        if len(text_cells) != 1 or len(self.column_names) == 1:
            return
        name, cell = text_cells[0]
        if _TOTALS_LABEL.fullmatch(cell) and name.lower() not in self._text_columns:
            raise DataError(
                f"Line {line_number} ({cell!r}) looks like a totals row. Remove it, or pass "
                f"{format_option('text_column', name)} if it is a record.",
                self._sheet.path,
                kind="table",
            )


class SheetReader:
    """Reads CSV files and workbooks. Columns with the same name get the same type in all files."""

    def __init__(self, files: list[TableFile], options: TableOptions) -> None:
        self._bodies = {file.display_path: _SheetBody(file, options) for file in files}
        self.column_names = {name for body in self._bodies.values() for name in body.column_names}
        self._inferrers = {name: ColumnTypeInferrer(name, options) for name in self.column_names}
        for body in self._bodies.values():
            body.scan_columns(self._inferrers)

    def iter_batches(self, file: TableFile) -> Iterator[RecordBatch]:
        """Yield the typed rows of `file`, without the columns that have no name and no values."""
        pa = import_optional("pyarrow", "arrow")
        body = self._bodies[file.display_path]
        empty_columns = {name for name in body.unnamed_columns if self._inferrers[name].is_all_null}
        for _, columns in body.iter_chunks():
            arrays = {
                name: cast_text_column(column, self._inferrers[name])
                for name, column in zip(body.column_names, columns, strict=True)
                if name not in empty_columns
            }
            yield pa.RecordBatch.from_pydict(arrays)


def cast_text_column(cells: Array, inferrer: ColumnTypeInferrer) -> Array:
    """Cast the string array `cells` to the inferred type.

    An empty cell becomes null. In a text column, a cell written as `""` is an empty string.
    """
    pa = import_optional("pyarrow", "arrow")
    pc = import_optional("pyarrow.compute", "arrow")

    def replace_with_null(array: Array, null_values: frozenset[str]) -> Array:
        return pc.if_else(pc.is_in(array, pa.array(list(null_values), pa.string())), None, array)

    if inferrer.dtype == "text":
        cells = replace_with_null(cells, inferrer.missing_values | {""})
        return pc.if_else(pc.equal(cells, QUOTED_EMPTY), "", cells)
    cells = replace_with_null(pc.utf8_trim_whitespace(cells), inferrer.null_values)
    if inferrer.needs_normalization:
        numbers = [cell and inferrer.normalize_number(cell) for cell in cells.to_pylist()]
        cells = pa.array(numbers, pa.string())
    return pc.utf8_ltrim(cells, "+").cast(pa.type_for_alias(inferrer.dtype))


class JsonLinesReader:
    """Reads JSON Lines files. Keys with the same name get the same type in all files.

    Attributes:
        json_text_columns: The nested columns without a common type, which are stored as JSON text.
    """

    def __init__(self, files: list[TableFile], options: TableOptions) -> None:
        self._text_columns = get_text_columns(options)
        missing_texts = as_list(options.get("missing"))
        missing_numbers = map(json.loads, filter(_JSON_NUMBER.fullmatch, missing_texts))
        self._missing_values = {*missing_texts, *missing_numbers}
        self._fields: dict[str, Field] = {}
        self.json_text_columns: set[str] = set()
        for file in files:
            for line_numbers, rows in self._iter_chunks(file):
                for key in dict.fromkeys(key for row in rows for key in row):
                    if key not in self.json_text_columns:
                        values = [row.get(key) for row in rows]
                        self._update_field(key, values, line_numbers, file.display_path)

    @property
    def column_names(self) -> set[str]:
        return set(self._fields)

    def _iter_chunks(self, file: TableFile) -> Iterator[tuple[list[int], list[Json]]]:
        """Yield line numbers and rows, with `missing` and `text_column` applied."""
        numbered_rows = iter_json_rows(file)
        while chunk := list(itertools.islice(numbered_rows, _JSON_CHUNK_ROW_COUNT)):
            rows = [row for _, row in chunk]
            if self._missing_values:
                rows = list(map(self._replace_missing, rows))
            if self._text_columns:
                rows = [{key: self._convert_to_text(key, row[key]) for key in row} for row in rows]
            yield [line_number for line_number, _ in chunk], rows

    def _replace_missing(self, value: Json) -> Json:
        """Replace the `missing` values with None, recursively in objects, which become columns.

        Lists are unchanged, because a record's lists can't store a null.
        """
        if isinstance(value, dict):
            return {key: self._replace_missing(member) for key, member in value.items()}
        if isinstance(value, list):
            return value
        # The JSON text matches `true` and `NaN`. Numbers also match by value: -999.0 is -999.
        matches_by_value = type(value) is not bool and value in self._missing_values
        return None if matches_by_value or json.dumps(value) in self._missing_values else value

    def _convert_to_text(self, key: str, value: Json) -> Json:
        if value is None or isinstance(value, str) or key.lower() not in self._text_columns:
            return value
        return json.dumps(value, ensure_ascii=False)

    def _update_field(
        self, key: str, values: list[Json], line_numbers: list[int], path: str
    ) -> None:
        """Promote the type of the column `key` so that it also represents `values`."""
        pa = import_optional("pyarrow", "arrow")
        try:
            fields = [self._fields.get(key), pa.field(key, pa.array(values).type)]
            schemas = [pa.schema([field]) for field in fields if field]
            self._fields[key] = pa.unify_schemas(schemas, promote_options="permissive")[0]
        except (pa.ArrowException, OverflowError, UnicodeError) as error:
            if not any(isinstance(value, list | dict) for value in values):
                raise DataError(
                    f"The values of {key!r} have no common type in lines {line_numbers[0]} to "
                    f"{line_numbers[-1]} ({escape_unprintable(str(error))}). Pass "
                    f"{format_option('missing')} with any value that means null, or "
                    f"{format_option('text_column', key)} to store the column as text.",
                    path,
                    kind="table",
                ) from None
            self.json_text_columns.add(key)
            self._fields[key] = pa.field(key, pa.string())

    def iter_batches(self, file: TableFile) -> Iterator[RecordBatch]:
        """Yield the rows of `file`, with the schema that all the files share."""
        pa = import_optional("pyarrow", "arrow")
        for _, rows in self._iter_chunks(file):
            for row, key in itertools.product(rows, self.json_text_columns):
                if row.get(key) is not None:
                    row[key] = json.dumps(row[key], ensure_ascii=False)
            yield pa.RecordBatch.from_pylist(rows, pa.schema(self._fields.values()))
