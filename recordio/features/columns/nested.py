"""Traverses elements and batches that are nested dicts, tuples and lists."""

from collections.abc import Callable, Iterable, Mapping

from recordio.features.columns.containers import BytesColumn, Ragged
from recordio.types import Element

_DEFAULT_OBJECT_SIZE = 32


def estimate_nbytes(value: object) -> int:
    """Return the approximate size of `value`. A list's size is extrapolated from its first item."""
    if hasattr(value, "nbytes"):
        return int(value.nbytes)
    if isinstance(value, dict):
        return sum(map(estimate_nbytes, value.values()))
    if isinstance(value, tuple):
        return sum(map(estimate_nbytes, value))
    if isinstance(value, list):
        return len(value) * estimate_nbytes(value[0]) if value else 0
    if isinstance(value, Ragged):
        return estimate_nbytes(value.values)
    if isinstance(value, BytesColumn):
        return int(value.offsets[-1] - value.offsets[0])
    return len(value) if isinstance(value, bytes | str) else _DEFAULT_OBJECT_SIZE


def list_children(container: object) -> Iterable[tuple[object, Element]]:
    """Return a mapping's items or a tuple's (index, value) pairs. Other types have no children."""
    if isinstance(container, Mapping):
        return container.items()
    return enumerate(container) if isinstance(container, tuple) else ()


def map_children(function: Callable[[Element], Element], container: Element) -> Element:
    """Return a copy of a dict, list, tuple or named tuple with `function` applied to each child."""
    if isinstance(container, dict):
        return {key: function(child) for key, child in container.items()}
    constructor = getattr(container, "_make", type(container))
    return constructor(map(function, container))
