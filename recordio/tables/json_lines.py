"""Parses JSON Lines files, which have one JSON object on each line."""

from collections.abc import Iterator

from recordio.errors import DataError
from recordio.storage.json_files import parse_json
from recordio.tables.table_file import TableFile
from recordio.types import Json

_MAX_NESTING_DEPTH = 64  # Arrow crashes on deep JSON that recent Python versions can still parse


def iter_json_rows(file: TableFile) -> Iterator[tuple[int, dict[str, Json]]]:
    """Yield the line number and the object of each non-blank line."""
    for line_number, line in enumerate(file.iter_lines(), 1):
        if not line.strip(" \t\r\n\x1a"):
            continue
        try:
            row = parse_json(line)
            if not isinstance(row, dict):
                raise ValueError("the value is not an object")
            may_be_too_deep = line.count("{") + line.count("[") > _MAX_NESTING_DEPTH
            if may_be_too_deep and _compute_nesting_depth(row) > _MAX_NESTING_DEPTH:
                raise ValueError(f"it is nested more than {_MAX_NESTING_DEPTH} levels deep")
        except ValueError as error:
            message = f"Line {line_number} isn't a JSON object on one line ({error})."
            raise DataError(message, file.display_path, kind="table") from None
        yield line_number, row


def _compute_nesting_depth(row: Json) -> int:
    containers = [row]
    depth = 0
    while containers:
        containers = [
            child
            for container in containers
            for child in (container.values() if isinstance(container, dict) else container)
            if isinstance(child, dict | list)
        ]
        depth += 1
    return depth
