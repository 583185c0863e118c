"""Validates the arguments of public functions, and imports optional dependencies."""

import functools
import importlib
import re
from collections.abc import Callable
from types import ModuleType
from typing import ParamSpec, SupportsIndex, TypeVar

from recordio.errors import UsageError
from recordio.formatting import format_name_list, format_option

P = ParamSpec("P")
R = TypeVar("R")

_SIZE_EXPONENTS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def public_api(function: Callable[P, R]) -> Callable[P, R]:
    """Prefix each `UsageError` from `function` with its name, or with its class for a constructor.

    If public functions call each other, the outermost one is named, since the user called it.
    """
    is_constructor = function.__name__ in ("__init__", "__post_init__")

    @functools.wraps(function)
    def call_function(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except UsageError as error:
            error.function_name = type(args[0]).__name__ if is_constructor else function.__name__
            raise

    return call_function


def validate_integer(name: str, value: object, min_value: int = 0) -> int:
    """Return `value` as an int, or raise unless it is an integer of at least `min_value`."""
    if isinstance(value, SupportsIndex) and not isinstance(value, bool):
        if (integer := value.__index__()) >= min_value:
            return integer
    raise UsageError(f"{name} must be an integer of at least {min_value}; got {value!r}.")


def validate_choice(name: str, value: object, *choices: object) -> None:
    """Raise unless the argument `name` is one of `choices`."""
    if value not in choices:
        choice_list = format_name_list(map(repr, choices), 20)
        raise UsageError(f"{name} must be one of {choice_list}; got {value!r}.")


def reject_option(name: str, value: object, reason: str) -> None:
    """Raise if the option `name` is set. `reason` completes the sentence "... has no effect"."""
    values = list(value) if isinstance(value, list | tuple | set | frozenset) else [value]
    if values and values[0] is not None and values[0] is not False:
        raise UsageError(f"{format_option(name, values[0])} has no effect {reason}. Remove it.")


def check_output_path(path: object) -> None:
    """Reject "", the value of an unset shell variable, and "-", which means standard output."""
    if path == "":
        raise UsageError("The output path is empty. Pass a path; '.' is the current directory.")
    if path == "-":
        raise UsageError(
            "The output path is '-', but writing to standard output is not supported. Pass a path "
            "or a URL; './-' is the file of that name."
        )


def import_optional(module_name: str, extra_name: str) -> ModuleType:
    """Import an optional dependency, or raise an error that names the pip extra to install."""
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise UsageError(
            f"This operation requires {module_name} ({error}). Install it with: "
            f"pip install 'recordio-tfrecord[{extra_name}]'"
        ) from error


def parse_size(text: str, name: str = "A size") -> int:
    """Return the number of bytes in a size such as `500M` or `1.5GB`.

    Units are powers of 1,000, or of 1,024 if they contain `i`, as in `2GiB`. `name` is the
    subject of the error message.
    """
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i)?)?b?\s*", text, re.IGNORECASE)
    if not match:
        raise UsageError(
            f"{name} must be a number with an optional unit, such as 500M or 20G; got {text!r}."
        )
    number, prefix, binary_marker = match.groups("")
    base = 1024 if binary_marker else 1000
    return int(float(number) * base ** _SIZE_EXPONENTS[prefix.lower()])
