"""Concatenates the label tables of all splits, so that they share column types and classes."""

import bisect
import functools
import itertools
from typing import NamedTuple

from recordio.errors import DataError
from recordio.imagesets.core.image_set import ImageFile, ImageProblem, ImageSet
from recordio.imagesets.core.options import ColumnSelector, LabelOptions
from recordio.imagesets.files.path_matching import ImageMatcher
from recordio.imagesets.label_tables.label_table import LabelTable
from recordio.tables.type_inference import DEFAULT_NULL_VALUES, CellLocation, ColumnTypeInferrer

# Manually written label tables use more placeholders for null than exported tables do.
LABEL_NULL_VALUES = DEFAULT_NULL_VALUES | {"-", "?", "nan", "NaN", "none", "na"}


class TablePart(NamedTuple):
    """One label table, with the matcher for its image paths, and its split if it has one."""

    table: LabelTable
    matcher: ImageMatcher
    split: str | None


class MergedTable:
    """The rows of all `parts`, in order. All column names are lowercase.

    Attributes:
        columns: The cells of each column. The image column and empty unnamed columns are omitted.
        display_names: Each column's name as its table spells it.
        primary: The table with the most columns, which defines the format and the column numbers.
        used_options: The names of the options that have had an effect. Readers add to it.
    """

    def __init__(self, parts: list[TablePart], options: LabelOptions) -> None:
        self.parts = parts
        self.options = options
        self.used_options = {"label_column", "no_label", "decimal", "missing"}
        tables = [part.table for part in parts]
        # The first row of each part, followed by the total row count.
        self._row_offsets = [0, *itertools.accumulate(len(table.row_numbers) for table in tables)]
        self.primary = max(tables, key=lambda table: len(table.columns))
        self.columns: dict[str, list[str]] = {}
        self.display_names: dict[str, str] = {}
        for table, row_offset in zip(tables, self._row_offsets, strict=False):
            self._add_columns(table, row_offset)
        self.unnamed_columns = {name.lower() for table in tables for name in table.unnamed_columns}
        self.string_columns = {name.lower() for table in tables for name in table.string_columns}
        self.list_columns = {name.lower() for table in tables for name in table.list_columns}
        self.extra_image_columns = {
            name.lower() for table in tables for name in table.extra_image_columns
        }

    def _add_columns(self, table: LabelTable, row_offset: int) -> None:
        if table.has_header != self.primary.has_header and len(table.columns) > 1:
            raise table.build_error("Some label tables have a header, and others have none.")
        names_by_lowercase: dict[str, str] = {}
        for name in table.columns:
            if (first_name := names_by_lowercase.setdefault(name.lower(), name)) != name:
                raise table.build_error(
                    f"The column names {first_name!r} and {name!r} differ only in case. Rename one."
                )
        for name, cells in table.columns.items():
            is_unused = name in table.unnamed_columns and not any(cells)
            if name != table.image_column and not is_unused:
                self.display_names.setdefault(name.lower(), name)
                column = self.columns.setdefault(name.lower(), [""] * self._row_offsets[-1])
                column[row_offset : row_offset + len(cells)] = cells

    def locate_row(self, row: int) -> tuple[TablePart, int]:
        """Return the part that contains `row`, and the line number or index in that part's file."""
        part_index = bisect.bisect_right(self._row_offsets, row) - 1
        part = self.parts[part_index]
        return part, part.table.row_numbers[row - self._row_offsets[part_index]]

    def describe_row(self, row: int) -> CellLocation:
        part, row_number = self.locate_row(row)
        return part.table.path, f"{part.table.row_unit} {row_number}"

    def build_row_error(self, row: int, message: str) -> DataError:
        """Return an error whose `message` continues a sentence that starts like "Line 3"."""
        path, row_description = self.describe_row(row)
        return DataError(f"{row_description} {message}", path, kind="labels")

    def resolve_label_column(self, selector: ColumnSelector) -> str:
        """Return the key of `columns` for one value of the `label_column` option."""
        name = self.primary.resolve_column("label_column", selector)
        if name.lower() not in self.columns:
            raise self.primary.build_error(
                f"The column {name!r} can't be the label, because it is the image column or empty."
            )
        return name.lower()

    def infer_column_type(self, name: str) -> ColumnTypeInferrer:
        """Return an inferrer that has seen all cells of the column `name`."""
        inferrer = ColumnTypeInferrer(self.display_names[name], self.options, LABEL_NULL_VALUES)

        def locate_cell(row_offset: int, index: int) -> CellLocation:
            return self.describe_row(row_offset + index)

        for part, (start, stop) in zip(
            self.parts, itertools.pairwise(self._row_offsets), strict=True
        ):
            cells = self.columns[name][start:stop]
            inferrer.add_cells(cells, part.table.separator, functools.partial(locate_cell, start))
        return inferrer

    def resolve_images(self, images: ImageSet) -> list[ImageFile | None]:
        """Return each row's image, in the split of its part.

        An unmatched path results in None, and is added to `images.problems` once.
        """
        files: list[ImageFile | None] = []
        for table, matcher, split in self.parts:
            file_by_path: dict[str, ImageFile | None] = {}
            paths = table.columns.get(table.image_column, ())
            for row_number, path in zip(table.row_numbers, paths, strict=True):
                if path not in file_by_path:
                    match = matcher.resolve_image(path)
                    if isinstance(match, str):
                        message = (
                            f"{match} ({table.row_unit.lower()} {row_number} of {table.path})."
                        )
                        images.problems.append(ImageProblem(path, message))
                        file_by_path[path] = None
                    else:
                        file_by_path[path] = match._replace(split=split) if split else match
                files.append(file_by_path[path])
        return files
