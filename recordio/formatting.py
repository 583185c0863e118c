"""Formats names, counts, sizes and options for messages."""

from __future__ import annotations

import contextlib
import difflib
import shlex
from collections.abc import Iterable, Iterator

_uses_command_line_syntax = False


def escape_unprintable(text: str) -> str:
    """Escape the characters of `text` that a terminal would interpret instead of displaying."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def format_name_list(names: Iterable[object], max_count: int = 8) -> str:
    """Join the first `max_count` names with commas, and append the number omitted."""
    escaped_names = [escape_unprintable(str(name)) for name in names]
    if not escaped_names:
        return "nothing"
    text = ", ".join(escaped_names[:max_count])
    omitted_count = len(escaped_names) - max_count
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the valid name closest to `name`, or "" if none is close."""
    matches = difflib.get_close_matches(name, list(valid_names), n=1, cutoff=0.7)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def format_size(size: float) -> str:
    """Format a size in bytes with a decimal unit, as in "2.7 kB"."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:,.0f} {unit}" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by the singular or plural of `noun`, as in "1,024 boxes"."""
    plural_suffix = "es" if noun.endswith(("s", "x")) else "s"
    return f"{count:,} {noun}{'' if count == 1 else plural_suffix}"


@contextlib.contextmanager
def use_command_line_syntax() -> Iterator[None]:
    """Make `format_option` return command-line flags within this context.

    The setting is process-wide, because any worker thread may format an error message.
    """
    global _uses_command_line_syntax
    _uses_command_line_syntax = True
    try:
        yield
    finally:
        _uses_command_line_syntax = False


def format_option(name: str, value: object = None) -> str:
    """Format an option as the caller would write it: `header_line=0` or `--header-line 0`.

    If `value` is None, only the name is included.
    """
    if not _uses_command_line_syntax:
        return f"{name}={'' if value is None else repr(value)}"
    flag = "--" + name.replace("_", "-")
    if value is None or value is True:
        return flag
    if isinstance(value, dict):
        text = ",".join(f"{key}={item}" for key, item in value.items())
    elif isinstance(value, tuple):
        text = "x".join(map(str, value))
    else:
        text = str(value)
    return f"{flag} {escape_unprintable(shlex.quote(text))}"
