"""Guesses which keys of third-party records contain the image, size, label and boxes."""

from __future__ import annotations

import base64
import contextlib
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from recordio.errors import DataError
from recordio.features.images.boxes import BOX_SIDES
from recordio.features.schema import Features
from recordio.features.specs.arrays import Raw
from recordio.features.specs.base import Spec
from recordio.format.example_decoder import FeatureValues
from recordio.format.file_signatures import detect_image_format
from recordio.format.tensor import decode_tensor, parse_tensor_metadata
from recordio.formatting import format_name_list, format_option
from recordio.imaging import codec
from recordio.types import Array

_Record: TypeAlias = Mapping[str, FeatureValues]

_PIXEL_KEY = re.compile(
    r"(?i)(.*[/_])?(image|img|pixels|data|frame)([/_]?(raw|bytes|data|encoded))?"
)
_MAIN_IMAGE_KEY = re.compile(
    r"(?i)((raw|encoded)_)?(image|img|pixels|photo|picture|frame|data|jpe?g|png)"
    r"([/_]?(raw|bytes|data|encoded))?"
)
_CHANNEL_COUNTS = (1, 3, 4)
_MAX_DISPLAYED_LABELS = 8


def _find_key(keys: Iterable[str], *patterns: str) -> str | None:
    """Return the shortest key that matches the earliest possible pattern, or None.

    A pattern must match the entire key or its end after a `/`, so `num_labels` is not a label.
    """
    sorted_keys = sorted(keys, key=lambda key: (len(key), key))
    for pattern in patterns:
        for key in sorted_keys:
            if re.fullmatch(rf"(?i)(.*/)?({pattern})", key):
                return key
    return None


class SizeKeys(NamedTuple):
    """The keys that store an image's dimensions. Each is None if the record has no such key."""

    height: str | None = None
    width: str | None = None
    channels: str | None = None
    shape: str | None = None

    @classmethod
    def from_keys(cls, image_key: str, keys: Collection[str], is_main: bool = True) -> SizeKeys:
        """Find the keys that are named after `image_key` or, for the main image, have no prefix.

        `image/height` applies to `image/encoded`, but `crop_height` and `mask/shape` do not.
        """
        stem = re.sub(r"(?i)[/_]?(raw|bytes|data|encoded)\Z", "", image_key) or image_key
        prefixes = [name + separator for name in (image_key, stem) for separator in "/_"]
        if is_main:
            parent_prefix = image_key[: image_key.rfind("/") + 1]
            prefixes += ["image/", "image_", "img_", parent_prefix, ""]
        keys_by_lowercase = {key.lower(): key for key in keys}

        def find_key(*names: str) -> str | None:
            candidates = (prefix.lower() + name for prefix in prefixes for name in names)
            return next(filter(None, map(keys_by_lowercase.get, candidates)), None)

        return cls(
            find_key("height"), find_key("width"), find_key("channels", "depth"), find_key("shape")
        )


class KeyRoles(NamedTuple):
    """The key for each role, or None if no key has that role."""

    label: str | None
    label_text: str | None
    filename: str | None
    box_prefix: str | None  # precedes each of `BOX_SIDES`
    box_label: str | None
    box_text: str | None

    @classmethod
    def from_keys(cls, keys: Iterable[str]) -> KeyRoles:
        keys = list(keys)
        object_keys = [key for key in keys if re.search(r"(^|/)objects?/|bbox", key)]
        non_object_keys = [key for key in keys if key not in object_keys]
        box_prefix = None
        if xmin_key := _find_key(object_keys, "xmin", ".*_xmin"):
            prefix = xmin_key[: -len("xmin")]
            if all(prefix + side in keys for side in BOX_SIDES):
                box_prefix = prefix
            object_prefix = xmin_key.partition("bbox")[0]
            object_keys = [key for key in object_keys if key.startswith(object_prefix)]
        label_patterns = "labels?", "class|class_id|category|target|species", "(image|class)_label"
        return cls(
            label=_find_key(non_object_keys, *label_patterns),
            label_text=_find_key(non_object_keys, "class/text|label_text|label_name|class_name"),
            filename=_find_key(non_object_keys, "(image_)?file_?name|image_name"),
            box_prefix=box_prefix,
            box_label=_find_key(object_keys, "class/label", "label"),
            box_text=_find_key(object_keys, "class/text"),
        )


def is_possible_pixel_key(key: str) -> bool:
    """Return whether `key` may name pixels. This includes generic names such as `data`."""
    return bool(_PIXEL_KEY.fullmatch(key))


def is_image_key(key: str) -> bool:
    """Return whether `key` explicitly names an image, as `mask_image` does and `data` does not."""
    return is_possible_pixel_key(key) and bool(re.search("(?i)image|img|pixels", key))


def is_main_image_key(key: str) -> bool:
    """Return True for a key like `image_raw`, and False for `thumbnail` or `mask_image`."""
    return bool(_MAIN_IMAGE_KEY.fullmatch(key))


def is_text(value: bytes) -> bool:
    """Return whether `value` is UTF-8 without control characters other than whitespace."""
    try:
        return not re.search(r"[\0-\x08\x0e-\x1f]", value.decode())
    except UnicodeDecodeError:
        return False


def classify_bytes(value: bytes) -> str:
    """Return the name of an image format, or "tensor", "empty", "text" or "raw"."""
    if image_format := detect_image_format(value):
        return image_format
    if re.match(rb"\x08[\x01-\x17]\x12", value):  # a TensorProto's dtype, and the tag of its shape
        with contextlib.suppress(DataError):
            parse_tensor_metadata(value)
            return "tensor"
    if not value:
        return "empty"
    return "text" if is_text(value) else "raw"


def get_single_value(record: _Record, key: str | None) -> float | bytes | None:
    """Return the value of `key` if it has exactly one, and otherwise None."""
    values = record.get(key) if key else None
    if values is None or len(values) != 1:
        return None
    return values[0] if isinstance(values, list) else values.item()


class RecordImage(NamedTuple):
    """An image in a record. Either `file_bytes` or `raw_pixels` is set."""

    key: str
    file_bytes: bytes | None
    raw_pixels: Array | None

    def decode_pixels(self) -> Array:
        if self.raw_pixels is not None:
            return self.raw_pixels
        return codec.decode_image(np.frombuffer(self.file_bytes or b"", np.uint8), 3)


def find_record_images(
    record: _Record, features: Features | None, selected_key: str | None = None
) -> list[RecordImage]:
    """Return the images of `selected_key` or, by default, of the most likely key that has any."""
    if selected_key is None:
        keys = sorted(record, key=lambda key: ("mask" in key, not is_possible_pixel_key(key), key))
    else:
        keys = [selected_key]
    for key in keys:
        if not isinstance(values := record.get(key), list):
            continue
        spec = (features or {}).get(key)
        images = []
        for value in values:
            if not isinstance(spec, Raw) and detect_image_format(value):
                images.append(RecordImage(key, value, None))
                continue
            pixels = _decode_raw_pixels(value, record, key, spec, is_selected=bool(selected_key))
            if pixels is not None:
                images.append(RecordImage(key, None, pixels))
        if images:
            return images
    return []


def format_no_image_message(keys: list[str], selected_key: str | None) -> str:
    """Return the error message for an empty result of `find_record_images`."""
    key_list = format_name_list(keys, 20)
    if selected_key is None:
        return (
            f"No image was found. The keys are {key_list}; select one with {format_option('key')}."
        )
    return f"No image was found in {selected_key!r}. The keys are {key_list}."


def _decode_raw_pixels(
    value: bytes, record: _Record, key: str, spec: Spec | None, is_selected: bool
) -> Array | None:
    """Return `value` as uint8 (height, width, channels), or None unless its shape is certain."""
    shape: Sequence[int] | None = None
    if classify_bytes(value) == "tensor":
        dtype, shape = parse_tensor_metadata(value)
        if dtype != np.uint8 or math.prod(shape) > len(value):
            return None
        value = decode_tensor(value).tobytes()
    elif isinstance(spec, Raw) and spec.dtype != "uint8":
        return None
    elif isinstance(spec, Raw) and spec.layout.byte_count >= 0:
        shape = spec.shape
    elif is_selected or is_possible_pixel_key(key):
        value, shape = _resolve_raw_shape(value, record, SizeKeys.from_keys(key, record))
    if not shape or len(shape) not in (2, 3) or min(shape) < 1 or math.prod(shape) != len(value):
        return None
    pixels = np.frombuffer(value, np.uint8).reshape(*shape[:2], -1)
    if pixels.shape[2] not in _CHANNEL_COUNTS:
        pixels = pixels.transpose(1, 2, 0)
    return pixels if pixels.shape[2] in _CHANNEL_COUNTS else None


def _resolve_raw_shape(
    value: bytes, record: _Record, size_keys: SizeKeys
) -> tuple[bytes, Sequence[int] | None]:
    """Return `value`, decoded from base64 if necessary, and the shape that `size_keys` store."""
    height = get_single_value(record, size_keys.height)
    width = get_single_value(record, size_keys.width)
    if isinstance(height, int) and isinstance(width, int):
        stored_channels = get_single_value(record, size_keys.channels)
        # Four bytes for each pixel could also be one float, so the record must state that count.
        channel_counts = (stored_channels,) if stored_channels in _CHANNEL_COUNTS else (1, 3)
        shapes_by_size = {
            height * width * count: (height, width, count) for count in channel_counts
        }
        is_base64 = len(value) % 4 == 0 and re.fullmatch(rb"[\w+/-]+=?=?", value)
        if len(value) not in shapes_by_size and is_base64:
            value = base64.urlsafe_b64decode(value)
        return value, shapes_by_size.get(len(value))
    stored_shape = record.get(size_keys.shape) if size_keys.shape else None
    if isinstance(stored_shape, np.ndarray) and stored_shape.dtype.kind == "i":
        return value, tuple(stored_shape.tolist())
    return value, None


def format_record_label(
    record: _Record, roles: KeyRoles, class_names: list[str] | None
) -> str | None:
    """Return the text for the record's label or labels, or None if it has none."""
    if isinstance(text := get_single_value(record, roles.label_text), bytes):
        return text.decode("utf-8", "replace")
    labels = record.get(roles.label) if roles.label else None
    if labels is None or not len(labels):
        return None
    is_float = getattr(labels, "dtype", None) == np.float32
    if is_float and class_names and len(labels) == len(class_names):  # multi-hot labels
        labels = np.flatnonzero(np.asarray(labels) > 0)
    return " ".join(format_label(label, class_names) for label in labels[:_MAX_DISPLAYED_LABELS])


def format_label(label: object, class_names: list[str] | None) -> str:
    """Return the class name of `label` if it has one, and otherwise its value as text."""
    if isinstance(label, bytes):
        return label.decode("utf-8", "replace")
    if class_names and isinstance(label, int | np.integer) and 0 <= label < len(class_names):
        return class_names[label]
    return str(label)
