"""The fast path of CSV import: Arrow's parser, for the leading lines that have simple syntax.

Arrow is several times faster than `TextSheet.iter_rows`, but treats blank rows, padded quotes and
other irregular text differently. So a regular expression checks each block of lines first, and
the caller parses the rest of the file from the first block that fails. Results never depend on
this module.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from recordio.arguments import import_optional
from recordio.tables.delimited import build_quoted_text_pattern
from recordio.tables.sheets import TextSheet

if TYPE_CHECKING:
    from pyarrow import Array

_FIRST_BLOCK_LINE_COUNT = 16
_BLOCK_CHARACTER_COUNT = 1 << 20


def iter_simple_blocks(
    sheet: TextSheet, skip_line_count: int, column_count: int
) -> Iterator[list[Array]]:
    """Yield the string columns of consecutive blocks of lines, until a block is not simple.

    The first block follows `skip_line_count` lines. Each row of a block is exactly one line.
    """
    if sheet.separator == " " or not sheet.separator.isascii():
        return
    simple_lines = _compile_simple_lines_pattern(sheet, column_count)
    lines = itertools.islice(sheet.file.iter_lines(), skip_line_count, None)
    line_count = _FIRST_BLOCK_LINE_COUNT
    while block := list(itertools.islice(lines, line_count)):
        text = "".join(block)
        if not simple_lines.fullmatch(text):
            return
        yield _parse_with_arrow(text, sheet.separator, column_count)
        line_count = 1 + len(block) * _BLOCK_CHARACTER_COUNT // len(text)


def _compile_simple_lines_pattern(sheet: TextSheet, column_count: int) -> re.Pattern[str]:
    """Return a pattern for non-blank lines of `column_count` cells that all parsers split alike."""
    separator = re.escape(sheet.separator)
    control_characters = r"\r\n\0\x1a"
    cell = rf'[^"{control_characters}\ufeff{separator}]*+'
    if sheet.uses_quoting:
        non_empty_quoted_cell = build_quoted_text_pattern(control_characters) + '(?<!"")'
        cell = f"(?:{non_empty_quoted_cell}|{cell})"
    not_blank = rf'(?![ \t"{separator}]*+[\r\n])'
    return re.compile(rf"(?:{not_blank}(?:{cell}{separator}){{{column_count - 1}}}{cell}\r?\n)*+")


def _parse_with_arrow(text: str, separator: str, column_count: int) -> list[Array]:
    pa = import_optional("pyarrow", "arrow")
    csv = import_optional("pyarrow.csv", "arrow")
    data = text.encode()
    names = list(map(str, range(column_count)))
    table = csv.read_csv(
        pa.py_buffer(data),
        csv.ReadOptions(column_names=names, block_size=len(data) + 1, use_threads=False),
        csv.ParseOptions(delimiter=separator),
        csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    return [column.combine_chunks() for column in table.columns]
