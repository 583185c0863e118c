"""Builds a `LabelTable` from typed rows: JSON, Parquet, a data frame or a list of dicts."""

import json
from collections.abc import Iterable, Iterator, Mapping

from recordio.arguments import import_optional
from recordio.errors import DataError, UsageError
from recordio.formatting import escape_unprintable
from recordio.imagesets.core.options import DataFrame
from recordio.imagesets.label_tables.label_table import LabelTable
from recordio.tables.sheets import format_cell
from recordio.tables.table_file import TableFile
from recordio.types import Element

IN_MEMORY_PATH = "labels"  # what messages and reports call a table that is not a file


def convert_rows(
    numbered_rows: Iterable[tuple[int, Mapping[str, Element]]],
    path: str,
    row_unit: str,
    decimal: str | None,
) -> LabelTable:
    """Return a table of (row number, dict) pairs. Nested dicts become columns `outer/inner`."""
    row_numbers: list[int] = []
    table = LabelTable(path, row_numbers, {}, row_unit=row_unit)
    string_columns: set[str] = set()
    non_string_columns: set[str] = set()
    for row_number, row in numbered_rows:
        if not isinstance(row, Mapping):
            raise table.build_error(f"{row_unit} {row_number} isn't a dict of columns.")
        for name, value in _flatten_row(row, ""):
            if name not in table.columns:
                table.columns[name] = [""] * len(row_numbers)
            if hasattr(value, "tolist"):
                value = value.tolist()
            if isinstance(value, list | tuple):
                table.list_columns.add(name)
                cell = json.dumps(value, ensure_ascii=False, default=_convert_to_json)
            else:
                is_nan = isinstance(value, float) and value != value
                cell = "" if is_nan else format_cell(value, decimal).strip()
                if cell:
                    (string_columns if isinstance(value, str) else non_string_columns).add(name)
            # This appends, or overwrites if two keys of the row flatten to the same name.
            table.columns[name][len(row_numbers) :] = [cell]
        row_numbers.append(row_number)
        for cells in table.columns.values():
            if len(cells) < len(row_numbers):
                cells.append("")
    table.string_columns = string_columns - non_string_columns
    return table


def _convert_to_json(value: Element) -> Element:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _flatten_row(row: Mapping[str, Element], prefix: str) -> Iterator[tuple[str, Element]]:
    """Yield the column name and value of each leaf of `row`, with bytes decoded as UTF-8."""
    for key, value in row.items():
        if type(value) is dict:
            yield from _flatten_row(value, f"{prefix}{key}/")
        elif type(value) is bytes:
            yield f"{prefix}{key}", value.decode("utf-8", "replace")
        else:
            yield f"{prefix}{key}", value


def read_parquet_table(file: TableFile, decimal: str | None) -> LabelTable:
    parquet = import_optional("pyarrow.parquet", "arrow")
    try:
        rows = parquet.read_table(file.open()).to_pylist()
    except import_optional("pyarrow", "arrow").ArrowException as error:
        message = f"The file isn't valid Parquet: {escape_unprintable(str(error))}"
        raise DataError(message, file.display_path) from None
    return convert_rows(enumerate(rows), file.display_path, "Row", decimal)


def convert_data_frame(frame: DataFrame, decimal: str | None) -> LabelTable:
    """Return the table of a pandas, Polars or Arrow table, or of an iterable of dicts."""
    rows = frame
    if hasattr(frame, "iloc"):  # pandas
        if any(frame.index.names):
            frame = frame.reset_index()
        rows = frame.astype(object).where(frame.notna(), None).to_dict("records")
    elif hasattr(frame, "to_dicts"):  # Polars
        rows = frame.to_dicts()
    elif hasattr(frame, "to_pylist"):  # Arrow
        rows = frame.to_pylist()
    if isinstance(rows, Mapping) or not isinstance(rows, Iterable):
        raise UsageError(
            "labels must be a path, a data frame, a list of dicts, or a dict with one of those for "
            f"each split; got {type(frame).__name__}."
        )
    return convert_rows(enumerate(rows), IN_MEMORY_PATH, "Row", decimal)
