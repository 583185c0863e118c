"""Reads one key from all elements of a result, with errors that name the calling method."""

from collections.abc import Mapping

import numpy as np

from recordio.errors import UsageError
from recordio.features.columns.containers import Ragged
from recordio.formatting import format_name_list, format_suggestion
from recordio.pipeline.core.results import Result, Table, has_rows
from recordio.types import Element, Ints


def get_values(result: Result, key: str, method_name: str) -> Element:
    """Return each element's value of `key`, as a column or a list."""
    if isinstance(result, Table):
        if key not in result.columns:
            raise _build_missing_key_error(result.columns, key, method_name)
        return result.columns[key]
    elements = result.to_elements().items
    for element in elements:
        if not isinstance(element, Mapping):
            raise build_element_type_error(element, method_name)
        if key not in element:
            raise _build_missing_key_error(element, key, method_name)
    return [element[key] for element in elements]


def get_value_lengths(result: Result, key: str, method_name: str) -> Ints:
    """Return the length of each element's value of `key`, which must be a list or an array."""
    values = get_values(result, key, method_name)
    if isinstance(values, Ragged):
        return values.lengths
    if isinstance(values, np.ndarray) and values.ndim > 1:
        return np.full(len(values), values.shape[1])
    if not all(map(has_rows, values)):
        raise UsageError(
            f"{method_name}(): the value of {key!r} must be a list or an array; got a scalar. "
            "Read it with VarLen, or create a list with map()."
        )
    return np.array([*map(len, values)], np.int64)


def build_element_type_error(element: Element, method_name: str) -> UsageError:
    return UsageError(
        f"{method_name}(): each element must be a dict; got {type(element).__name__}."
    )


def _build_missing_key_error(
    element: Mapping[str, Element], key: str, method_name: str
) -> UsageError:
    keys = [*map(str, element)]
    return UsageError(
        f"{method_name}(): an element has no key {key!r}. Its keys are {format_name_list(keys)}."
        f"{format_suggestion(key, keys)}"
    )
