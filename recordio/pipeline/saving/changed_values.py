"""Detects the values that a `map` changed, and chooses how to store them."""

from __future__ import annotations

import hashlib
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from recordio.errors import UsageError
from recordio.features.columns.containers import BytesColumn, Ragged
from recordio.features.images.image import Image
from recordio.features.images.mask import Mask
from recordio.features.key_roles import SizeKeys, is_main_image_key
from recordio.features.specs.arrays import BytesSpec, Raw
from recordio.features.specs.base import STRING_COLUMN_TYPES, Spec
from recordio.features.specs.lists import FeatureList, Fixed, VarLen
from recordio.format.example_encoder import check_float_rounding, is_missing
from recordio.format.file_signatures import detect_image_format
from recordio.types import Element

_MAX_PNG_CHANNELS = 4


def is_unchanged(value: Element, original: Element) -> bool:
    """Return whether `value` has the dtype, shape and content of `original`. NaN equals NaN."""
    if isinstance(original, np.generic | bytes | str):
        return _is_unchanged_scalar(value, original)
    if isinstance(original, np.ndarray) and original.dtype != object:
        return (
            isinstance(value, np.ndarray)
            and (value.dtype, value.shape) == (original.dtype, original.shape)
            and value.tobytes() == original.tobytes()
        )
    return (
        isinstance(value, list | np.ndarray | Ragged | BytesColumn)
        and getattr(value, "ndim", 1) > 0
        and hasattr(original, "__len__")
        and len(value) == len(original)
        and all(map(is_unchanged, value, original))
    )


def _is_unchanged_scalar(value: Element, original: Element) -> bool:
    if isinstance(value, np.generic):
        if isinstance(original, np.generic) and value.dtype != original.dtype:
            return False
    elif not isinstance(value, bytes | type(np.asarray(original).item())):
        return False
    are_both_nan = value != value and original != original
    return bool(value == original or are_both_nan)


def prepare_changed_value(
    key: str, value: Element, stored_spec: Spec | None
) -> tuple[Element, Spec | None]:
    """Return the value to encode under `key`, and the spec that reads it back.

    The value is stored as `stored_spec` stored the key, if that loses nothing. Otherwise it is
    returned as it is, with the spec None, and the encoder infers its type.
    """
    if isinstance(value, BytesColumn):
        value = value.tolist()
    spec = _choose_spec(key, value, stored_spec)
    if is_missing(value):
        return value, spec
    if spec is None or value is None:
        return value, None
    try:
        is_python_value = getattr(value, "dtype", None) is None
        if is_python_value and isinstance(spec, Fixed | VarLen) and spec.dtype == "float32":
            check_float_rounding(np.ravel(value).tolist())
        return spec.prepare_value(value), spec
    except (UsageError, ValueError, TypeError, OverflowError):
        return value, None


def _choose_spec(key: str, value: Element, stored_spec: Spec | None) -> Spec | None:
    """Return the spec that is closest to `stored_spec` and can store `value`, if there is one."""
    dtype: Element = getattr(value, "dtype", None)
    shape: tuple[int, ...] = getattr(value, "shape", ())
    if isinstance(stored_spec, Image):
        if isinstance(value, bytes) and detect_image_format(value):
            return stored_spec.to_stored_spec()
        if not stored_spec.many and dtype in (np.uint8, np.uint16):
            channel_count = _get_channel_count(shape) if len(shape) in (2, 3) else 0
            is_encodable = value.size and 1 <= channel_count <= _MAX_PNG_CHANNELS
            return Image(channels=channel_count, dtype=dtype.name) if is_encodable else None
    if isinstance(stored_spec, Raw) and not stored_spec.many:
        if dtype == np.dtype(stored_spec.dtype):
            # If other keys store the sizes of an image, `update_image_metadata` updates them.
            has_size_keys = (
                stored_spec.get_dependencies(key)
                and not isinstance(stored_spec.shape, str)
                and len(shape) == len(stored_spec.shape)
                and len(shape) in (2, 3)
            )
            return stored_spec if has_size_keys else replace(stored_spec, shape=shape)
    if isinstance(stored_spec, Mask | FeatureList):
        return stored_spec.to_stored_spec()
    if isinstance(stored_spec, BytesSpec) and stored_spec.many:
        return stored_spec.to_stored_spec()
    if isinstance(stored_spec, Fixed | VarLen):
        return stored_spec if _has_list_dtype(value, stored_spec.dtype) else None
    if isinstance(value, Ragged):
        item_dtype = getattr(value.values, "dtype", None)
        return FeatureList(getattr(item_dtype, "name", "bytes"), None)
    return None


def _has_list_dtype(value: Element, list_dtype: str) -> bool:
    """Return whether a list of `list_dtype` can store `value` without changing its type."""
    dtype = getattr(value, "dtype", None)
    if dtype is not None:
        return list_dtype in STRING_COLUMN_TYPES or bool(dtype == np.dtype(list_dtype))
    return isinstance(value, float) == (list_dtype == "float32") or np.ndim(value) > 0


def _get_channel_count(shape: tuple[int, ...]) -> int:
    return shape[2] if len(shape) == 3 else 1


def update_image_metadata(
    features: dict[str, Element],
    image_key: str,
    shape: tuple[int, ...],
    spec: Image | Raw,
    changed_keys: Collection[str],
) -> None:
    """Update the `features` that describe the changed image `image_key`, such as its height.

    `shape` is the image's new shape. The `changed_keys`, which a `map` has set, are not updated.
    """
    size_keys = SizeKeys.from_keys(image_key, features, is_main_image_key(image_key))
    channel_count = _get_channel_count(shape)
    metadata: dict[str | None, object] = {
        size_keys.height: shape[0],
        size_keys.width: shape[1],
        size_keys.channels: channel_count,
    }
    if isinstance(spec, Raw):
        dependencies = spec.get_dependencies(image_key)
        if not dependencies and list(features.get(size_keys.channels or "", ())) != [channel_count]:
            return  # The last axis may no longer be the channel axis.
        for dimension, size in zip(spec.shape, shape, strict=True):
            if isinstance(dimension, str):
                metadata[dimension] = size
        for key in dependencies:
            features.setdefault(key, 0)
    elif image_key == "image/encoded":
        metadata["image/format"] = "png"
        metadata["image/key/sha256"] = hashlib.sha256(features[image_key]).hexdigest()
    for key in (features.keys() & metadata.keys()) - set(changed_keys):
        features[key] = metadata[key]
