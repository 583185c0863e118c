"""Finds the images, masks, boxes and labels of one decoded record, and draws them together.

A `map` may have changed any value, so shapes, dtypes and key names identify them. The specs, where
they are known, resolve ambiguous cases, and say which image a mask or box belongs to.
"""

import itertools
import re
from collections.abc import Iterator

import numpy as np
import PIL.Image

from recordio.analysis.visualization.contact_sheet import TILE_SIZE, LabeledBox, Tile, draw_image
from recordio.features.columns.containers import VALIDITY_MASK_KEY
from recordio.features.images.base import get_image_spec
from recordio.features.images.boxes import Boxes, Geometry
from recordio.features.images.image import Image
from recordio.features.images.mask import Mask
from recordio.features.key_roles import KeyRoles, format_label
from recordio.features.schema import Features
from recordio.types import Array, Element

Row = dict[str, Element]  # one record as a flat dict of NumPy or Python values

_MAX_FRAME_COUNT = 6  # drawn from each video clip
_MAX_CHANNEL_COUNT = 4  # a longer axis is a height or a width
_MASK_KEY_PATTERN = re.compile("(?i)mask|seg|label|target")
_CLASS_KEY_PATTERN = re.compile("(?i)label|class|categor|name|text")


def reshape_to_clip(value: Element, channels_first: bool = False) -> Array | None:
    """Return `value` as (frames, height, width, channels), or None if it has no such shape."""
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        value = value[0]
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "iubf":
        return None
    if not value.size or value.ndim not in (2, 3, 4):
        return None
    clip = value[None, ..., None] if value.ndim == 2 else value.reshape(-1, *value.shape[-3:])
    _, first_size, _, last_size = clip.shape
    if first_size <= _MAX_CHANNEL_COUNT < last_size or (channels_first and first_size < last_size):
        clip = clip.transpose(0, 2, 3, 1)
    _, height, width, channel_count = clip.shape
    return clip if min(height, width) > max(_MAX_CHANNEL_COUNT, channel_count) else None


def convert_colors_to_ids(masks: Array) -> Array:
    """Hash the channels on the last axis of `masks` to one id for each pixel. Black gives 0."""
    return np.asarray(masks.astype(np.int64) @ 7 ** np.arange(masks.shape[-1]))


def _merge_instance_masks(masks: Array) -> Array:
    """Merge (objects, height, width) masks into one, in which the objects have ids from 1."""
    instance_ids = np.arange(1, len(masks) + 1)[:, None, None]
    return np.asarray(((masks != 0) * instance_ids).max(0, initial=0))


def _convert_to_uint8(pixels: Array, spec: Image | None) -> Array:
    """Undo the normalization of `spec`. Values that are then not in [0, 1] are min-max scaled."""
    pixels = pixels[..., :3] if pixels.shape[-1] > 2 else pixels[..., :1]
    if pixels.dtype == np.uint8:
        return pixels
    values = np.nan_to_num(pixels.astype(np.float64), posinf=0, neginf=0)
    if spec and spec.dtype == "float32":
        channel_count = values.shape[-1]
        values = values * (spec.std or (1,))[:channel_count] + (spec.mean or (0,))[:channel_count]
    minimum, maximum = values.min(), values.max()
    is_unit_range = minimum > -0.01 and 0.25 < maximum < 1.01
    if not is_unit_range:
        values = (values - minimum) / (maximum - minimum or 1)
    return np.asarray((values.clip(0, 1) * 255).round().astype(np.uint8))


class RowRenderer:
    """Draws the images of `row` with their masks and boxes. `features` may lack any key."""

    def __init__(self, row: Row, features: Features, class_names: list[str] | None) -> None:
        self._row = row
        self._features = features
        self._class_names = class_names
        self._box_keys = [key for key in row if self._is_box_key(key)]
        self._masks = {
            key: mask
            for key in row
            if key not in self._box_keys and (mask := self._read_mask(key)) is not None
        }

    def draw_tiles(self, image_key: str | None, row_index: int) -> Iterator[Tile]:
        """Yield a tile for each image, or for a few frames of each clip, or only of `image_key`."""
        clips = self._find_clips(image_key)
        for key, clip in clips.items():
            spec = get_image_spec(self._features.get(key))
            evenly_spaced = np.linspace(0, len(clip) - 1, _MAX_FRAME_COUNT)
            frame_indices = np.unique(evenly_spaced.round().astype(int)).tolist()
            frames = _convert_to_uint8(
                clip[frame_indices], spec if isinstance(spec, Image) else None
            )
            for frame_index, pixels in zip(frame_indices, frames, strict=True):
                caption = self._format_caption(row_index)
                if len(clips) > 1:
                    caption += f", {key}"
                if len(clip) > 1:
                    caption += f", frame {frame_index}"
                yield Tile(self.draw_frame(key, pixels, TILE_SIZE, frame_index, len(clip)), caption)

    def draw_frame(
        self,
        image_key: str,
        pixels: Array,
        tile_size: int,
        frame_index: int = 0,
        frame_count: int = 1,
    ) -> PIL.Image.Image:
        """Draw the uint8 `pixels` of one frame of `image_key`, with that image's mask and boxes."""
        height, width = pixels.shape[:2]
        mask = self._find_mask(image_key, height, width)
        if mask is not None and mask.ndim == 3:
            is_per_frame = len(mask) == frame_count > 1
            mask = mask[frame_index] if is_per_frame else _merge_instance_masks(mask)
        return draw_image(pixels, tile_size, self._find_boxes(image_key, height, width), mask)

    def _find_clips(self, image_key: str | None) -> dict[str, Array]:
        candidate_keys = [image_key] if image_key else filter(self._can_be_image, self._row)
        clips = {}
        for key in candidate_keys:
            spec = get_image_spec(self._features.get(key))
            clip = reshape_to_clip(self._row[key], getattr(spec, "channels_first", False))
            if clip is not None:
                clips[key] = clip
        return clips

    def _can_be_image(self, key: str) -> bool:
        is_geometry = isinstance(self._features.get(key), Geometry)
        return not (is_geometry or key in self._masks or key in self._box_keys)

    def _is_box_key(self, key: str) -> bool:
        is_candidate = isinstance(self._features.get(key), Boxes) or key.lower().endswith("boxes")
        return is_candidate and getattr(self._row[key], "shape", ())[1:] == (4,)

    def _read_mask(self, key: str) -> Array | None:
        """Return the ids of `key` if it is a mask: (height, width), or a stack of such masks."""
        spec = get_image_spec(self._features.get(key))
        is_mask = isinstance(spec, Mask) if spec else self._is_likely_mask(key)
        if not is_mask:
            return None
        try:
            mask = np.asarray(self._row[key])
        except ValueError:  # a list of masks of different sizes
            return None
        has_color_axis = mask.ndim == 3 and mask.shape[2] <= 3
        return convert_colors_to_ids(mask) if has_color_axis else mask

    def _is_likely_mask(self, key: str) -> bool:
        """Guess whether `key`, which has no image spec, is the mask of another value of the row."""
        value = self._row[key]
        if not isinstance(value, np.ndarray) or value.ndim not in (2, 3):
            return False
        other_values = (self._row[other_key] for other_key in self._row if other_key != key)
        if not any(getattr(other_value, "ndim", 0) >= 3 for other_value in other_values):
            return False  # there is no image to draw it on
        if _MASK_KEY_PATTERN.search(key):
            return True
        if value.dtype.kind == "f":
            return False
        is_binary_stack = value.shape[-1] > _MAX_CHANNEL_COUNT and value.max(initial=0) < 2
        return value.ndim == 2 or bool(is_binary_stack)

    def _get_reference_key(self, key: str) -> str | None:
        """Return the key that the `like=` of the spec of `key` refers to."""
        spec = self._features.get(key)
        return spec.reference_name if spec else None

    def _is_aligned_with(self, key: str, image_key: str) -> bool:
        """Return whether the mask or boxes of `key` were cropped like `image_key`, or may be."""
        reference_key = self._get_reference_key(key)
        if reference_key and isinstance(self._features.get(reference_key), Boxes):
            return self._is_aligned_with(reference_key, image_key)
        image_reference_key = self._get_reference_key(image_key) or image_key
        return reference_key == image_reference_key or reference_key not in self._row

    def _find_mask(self, image_key: str, height: int, width: int) -> Array | None:
        for key, mask in self._masks.items():
            has_image_size = mask.shape[-2:] == (height, width)
            if key != image_key and has_image_size and self._is_aligned_with(key, image_key):
                return mask
        return None

    def _find_boxes(self, image_key: str, height: int, width: int) -> list[LabeledBox]:
        boxes = []
        for key in self._box_keys:
            if not self._is_aligned_with(key, image_key):
                continue
            coordinates = self._row[key] / (width, height, width, height)
            for corners, label in zip(coordinates, self._find_box_labels(key), strict=False):
                xmin, ymin, xmax, ymax = corners.tolist()
                if np.isfinite(corners).all() and xmax > xmin:  # padding boxes have no width
                    boxes.append(LabeledBox(xmin, min(ymin, ymax), xmax, max(ymin, ymax), label))
        return boxes

    def _find_box_labels(self, box_key: str) -> Iterator[str]:
        """Yield a label for each box, from the first list of classes with the same length."""
        for key, value in self._row.items():
            is_list = isinstance(value, list) or getattr(value, "ndim", 0) == 1
            if not is_list or self._get_reference_key(key) not in (None, box_key):
                continue
            spec = self._features.get(key)
            stored_key = spec.get_stored_key(key) if spec else key
            is_class_key = _CLASS_KEY_PATTERN.search(f"{key} {stored_key}")
            if is_class_key and len(value) == len(self._row[box_key]):
                return (format_label(label, self._class_names) for label in value)
        return itertools.repeat("")

    def _format_caption(self, row_index: int) -> str:
        """Return the row's label, or else its file name, or else its index."""
        scalars = {
            key: value
            for key, value in self._row.items()
            if key != VALIDITY_MASK_KEY
            and (isinstance(value, bytes | str | int) or getattr(value, "ndim", 1) == 0)
        }
        roles = KeyRoles.from_keys(scalars)
        # "1" is the key of the label in a flattened (image, label) tuple.
        key = roles.label_text or roles.label or roles.filename or "1"
        if key not in scalars:
            return f"row {row_index}"
        value = scalars[key]
        return format_label(value.item() if hasattr(value, "item") else value, self._class_names)
