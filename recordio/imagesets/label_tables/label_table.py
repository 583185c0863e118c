"""Defines `LabelTable`, the cells of one label file as columns of text."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from recordio.errors import DataError, UsageError
from recordio.formatting import (
    escape_unprintable,
    format_name_list,
    format_option,
    format_suggestion,
)
from recordio.imagesets.core.options import ColumnSelector

SAMPLE_ROW_COUNT = 64  # the rows that are examined to detect the separator and the image column


@dataclass
class LabelTable:
    """The cells of one table. Without a header, the columns are named `column_N`, from 1."""

    path: str
    row_numbers: Sequence[int]  # each row's line number or index, for messages
    columns: dict[str, list[str]]
    has_header: bool = True
    separator: str | None = None  # None unless the file is delimited text
    row_unit: str = "Line"  # what `row_numbers` counts: "Line" or "Row"
    unnamed_columns: set[str] = field(default_factory=set)
    # Only a typed source, such as JSON or a data frame, has string and list columns.
    string_columns: set[str] = field(default_factory=set)  # every value was a string
    list_columns: set[str] = field(default_factory=set)  # the cells are JSON arrays
    image_column: str = ""
    extra_image_columns: list[str] = field(default_factory=list)  # other paths, such as masks

    @property
    def is_space_separated(self) -> bool:
        return self.separator == " "

    def build_error(self, message: str) -> DataError:
        return DataError(message, self.path, kind="labels")

    def resolve_column(self, option_name: str, selector: ColumnSelector) -> str:
        """Return the column that an option selects by case-insensitive name or by number."""
        names = list(self.columns)
        by_lowercase_name = {name.lower(): name for name in reversed(names)}
        by_number = {str(number): name for number, name in enumerate(names, 1)}
        text = str(selector)
        if name := by_lowercase_name.get(text.strip().lower()) or by_number.get(text):
            return name
        raise UsageError(
            f"{format_option(option_name, selector)} matches no column of "
            f"{escape_unprintable(self.path)}. Its columns are: "
            f"{format_name_list(names)}.{format_suggestion(text, names)}"
        )
