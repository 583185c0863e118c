"""Defines and validates the options that override the detection of a table's format."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal, TypedDict

from recordio.arguments import reject_option, validate_choice, validate_integer
from recordio.errors import UsageError
from recordio.formatting import format_name_list, format_option, format_suggestion
from recordio.types import Json

_SEPARATOR_ALIASES = {"tab": "\t", "\\t": "\t", "space": " "}  # easier to type in a shell


class TableOptions(TypedDict, total=False):
    """Overrides for format detection. An option that is absent or None is detected."""

    separator: str | None
    header_line: int | None  # counted from 1; 0 if there is no header
    sheet: str | None
    decimal: Literal[".", ","] | None
    missing: str | Iterable[str] | None  # cell values that mean null
    text_column: str | Iterable[str] | None


def as_list(value: object) -> list[Any]:
    """Return an option that accepts None, one value or an iterable of values as a list."""
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def parse_separator(text: str) -> str:
    """Return the character for an alias such as "tab", or else `text` unchanged."""
    return _SEPARATOR_ALIASES.get(text, text)


def get_text_columns(options: TableOptions) -> set[str]:
    """Return the lowercase names in the `text_column` option."""
    return {name.lower() for name in as_list(options.get("text_column"))}


def check_table_options(options: Mapping[str, Json], valid_names: Collection[str]) -> None:
    """Raise if an option is not in `valid_names`, or if a `TableOptions` value is invalid."""
    for name in options:
        if name not in valid_names:
            raise UsageError(f"Unknown option {name!r}.{format_suggestion(name, valid_names)}")
    validate_choice("decimal", options.get("decimal"), None, ".", ",")
    if options.get("header_line") is not None:
        validate_integer("header_line", options["header_line"])
    for name in ("missing", "text_column"):
        if not all(isinstance(value, str) for value in as_list(options.get(name))):
            raise UsageError(f"{name} must be a str or a list of str; got {options[name]!r}.")
    separator = options.get("separator")
    if separator is not None and (len(parse_separator(separator)) != 1 or separator in '"\r\n'):
        raise UsageError(
            f"{format_option('separator')} must be one character other than a quote or a line "
            f"terminator, or 'tab' or 'space'; got {separator!r}."
        )


def reject_unused_options(
    options: Mapping[str, object], used_names: Collection[str], input_description: str
) -> None:
    """Raise for the first option that is set although no reader of this input has used it."""
    for name, value in options.items():
        if name not in used_names:
            reject_option(name, value, f"on {input_description}")


def check_text_columns(options: TableOptions, column_names: Collection[str]) -> None:
    """Raise unless each `text_column` is one of `column_names`, ignoring case."""
    for name in as_list(options.get("text_column")):
        if name.lower() not in map(str.lower, column_names):
            raise UsageError(
                f"{format_option('text_column', name)} matches no column whose type is inferred. "
                f"Those columns are: {format_name_list(sorted(column_names))}."
            )
