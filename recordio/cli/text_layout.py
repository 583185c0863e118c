"""Lays out tables and long lists for the terminal."""

from collections.abc import Iterator, Sequence

MAX_ROW_COUNT = 20
_MAX_COLUMN_WIDTH = 120


def format_table(
    headings: Sequence[str], rows: Sequence[Sequence[str]], max_row_count: int = MAX_ROW_COUNT
) -> Iterator[str]:
    """Yield an empty line, and then the headings and the first rows in left-aligned columns."""
    printed_rows = [headings, *rows[:max_row_count]]
    columns = zip(*printed_rows, strict=True)
    widths = [min(max(map(len, column)), _MAX_COLUMN_WIDTH) for column in columns]
    yield ""
    for row in printed_rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
    yield from format_omitted_count(len(rows) - max_row_count)


def format_omitted_count(omitted_count: int) -> Iterator[str]:
    """Yield the last line of a truncated list, if `omitted_count` is positive."""
    if omitted_count > 0:
        yield f"... and {omitted_count:,} more"
