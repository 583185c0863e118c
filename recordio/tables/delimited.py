"""Parses delimited text, such as CSV and TSV, and defines its quoting rules.

An unclosed quote raises an error, because it would otherwise merge the following rows into a cell.
"""

import functools
import importlib.util
import re
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType

from recordio.errors import DataError

Row = tuple[int, list[str]]  # the number of the row's first line, from 1, and its cells

SEPARATORS = (",", ";", "\t", "|")
QUOTED_EMPTY = "\0"  # replaces the cell `""` where an empty string must differ from null
_BLANK_CHARACTERS = " \t\x1a\0"  # \x1a is the DOS end-of-file marker
_MAX_CELL_LENGTH = 1 << 30


def build_quoted_text_pattern(excluded_characters: str = "") -> str:
    """Return a regular expression for quoted text without quotes or `excluded_characters`."""
    return f'"[^"{excluded_characters}]*+"'


# A quote inside a cell is doubled, so `"a""b"` is a sequence of quoted texts.
_QUOTED_CELL = f"(?:{build_quoted_text_pattern()})+"
_INDENTED_QUOTED_CELL = re.compile(f" *{_QUOTED_CELL}")
_QUOTED_CELL_OR_WHITESPACE = re.compile(rf"({_QUOTED_CELL})|\s+")


@functools.cache
def _load_csv_parser() -> ModuleType:
    """Return a separate instance of the C module that implements `csv.reader`.

    The default field size limit rejects long cells. The limit is module state, so raising it in
    `csv` itself would affect every other reader in the process.
    """
    spec = importlib.util.find_spec("_csv")
    assert spec is not None and spec.loader is not None
    parser = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(parser)
    parser.field_size_limit(_MAX_CELL_LENGTH)
    return parser


def parse_rows(
    lines: Iterable[str],
    separator: str,
    path: str,
    *,
    uses_quoting: bool = True,
    strict: bool = True,
    first_line_number: int = 1,
) -> Iterator[Row]:
    """Yield the non-blank rows of `lines`.

    If `uses_quoting` is false, quotes are ordinary characters. If `strict` is false, invalid
    quoting is tolerated.
    """
    parser = _load_csv_parser()
    quoting = parser.QUOTE_MINIMAL if uses_quoting else parser.QUOTE_NONE
    reader = parser.reader(lines, delimiter=separator, quoting=quoting, strict=strict)
    line_number = first_line_number
    blanks = _BLANK_CHARACTERS
    try:
        for cells in reader:
            if cells and (cells[0].strip(blanks) or "".join(cells).strip(blanks)):
                yield line_number, cells
            line_number = first_line_number + reader.line_num
    except parser.Error:
        raise build_unclosed_quote_error(line_number, path) from None


def build_unclosed_quote_error(line_number: int, path: str) -> DataError:
    return DataError(
        f"Line {line_number} opens a quote that isn't closed at the end of its cell. Close it, or "
        'escape a quote inside a quoted cell as "".',
        path,
        kind="table",
    )


def collapse_whitespace(line: str) -> str:
    """Strip `line`, and replace each run of whitespace outside quotes with one space."""
    return _QUOTED_CELL_OR_WHITESPACE.sub(lambda match: match[1] or " ", line.strip())


def normalize_quoted_cells(
    lines: Iterable[str], separator: str, mark_quoted_empty: bool
) -> Iterator[str]:
    """Yield `lines` without the spaces between quoted cells and their separators.

    With `mark_quoted_empty`, the cell `""` is replaced with `QUOTED_EMPTY`.
    """
    delimiter = re.escape(separator)
    padded_cell = re.compile(
        rf"(?:^|(?<={delimiter})) *({_QUOTED_CELL}) *(?={delimiter}|[\r\n]|\Z)"
    )

    def normalize_cell(match: re.Match[str]) -> str:
        return QUOTED_EMPTY if mark_quoted_empty and match[1] == '""' else match[1]

    is_in_multiline_cell = False  # the text of such a cell must not be changed
    for line in lines:
        if '"' not in line:
            yield line
            continue
        if not is_in_multiline_cell and (' "' in line or '" ' in line or '""' in line):
            yield padded_cell.sub(normalize_cell, line)
        else:
            yield line
        is_in_multiline_cell ^= line.count('"') % 2 == 1


def is_quoted_tsv(iter_lines: Callable[[], Iterable[str]]) -> bool:
    """Return whether a TSV file uses CSV quoting. In most, a quote is an ordinary character."""
    line_count = quoted_line_count = 0
    has_cell_that_needs_quoting = False
    has_unmatched_quote = False
    tab_counts = set()  # of the lines from the one before the first unmatched quote onward
    for line in iter_lines():
        if not line.strip():
            continue
        line_count += 1
        if '"' in line:
            quoted_line_count += 1
            for cell in line.rstrip("\r\n").split("\t"):
                if _INDENTED_QUOTED_CELL.fullmatch(cell):
                    has_cell_that_needs_quoting |= "," in cell or '""' in cell
                elif '"' in cell:
                    has_unmatched_quote = True
        if has_unmatched_quote:
            tab_counts.add(line.count("\t"))
        else:
            tab_counts = {line.count("\t")}
    if not has_unmatched_quote:
        return has_cell_that_needs_quoting or 2 * quoted_line_count > line_count
    # A quoted cell may contain tabs or line terminators. Assume so only if the lines differ in
    # their cell counts, and parsing the quotes makes the counts equal.
    if len(tab_counts) == 1:
        return False
    try:
        return len({len(cells) for _, cells in parse_rows(iter_lines(), "\t", "")}) == 1
    except DataError:
        return False
