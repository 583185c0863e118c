"""Converts values to a dtype without silent overflow or truncation."""

from __future__ import annotations

import numpy as np

from recordio.errors import UsageError
from recordio.types import Array, Element


def cast_checked(value: Element, dtype: str) -> Array:
    """Return `value` as an array of `dtype`. Floats may be rounded; any other change raises.

    A Python integer that is out of range may raise `OverflowError` instead of `UsageError`.
    """
    array = np.asarray(value)
    # NumPy infers object or float64 for Python integers that do not all fit int64.
    if array.dtype == object or (array.dtype == np.float64 and not hasattr(value, "dtype")):
        objects = np.array(value, object)
        if np.dtype(dtype).kind in "iu" and all(type(item) is int for item in objects.flat):
            return objects.astype(dtype)
    if array.dtype.kind not in "iubfc" or (array.dtype.kind == "c" and dtype[0] != "c"):
        raise UsageError(f"the values must be numbers that fit {dtype}; got dtype {array.dtype}.")
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
    if result.dtype.kind in "fc":
        is_preserved = np.array_equal(np.isfinite(result), np.isfinite(array))
    else:
        is_preserved = np.array_equal(result, array) and np.array_equal(result < 0, array < 0)
    if not is_preserved:
        raise UsageError(f"{dtype} cannot represent all of the values.")
    return result
