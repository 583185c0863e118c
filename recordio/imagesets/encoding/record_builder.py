"""Builds the record for an image file, in each of the layouts that `convert` writes."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np

from recordio.arguments import validate_choice
from recordio.errors import DataError, UsageError
from recordio.features.specs.arrays import Raw
from recordio.features.specs.base import Spec
from recordio.features.specs.lists import Fixed
from recordio.format.example_encoder import encode_example
from recordio.formatting import format_option
from recordio.imagesets.annotations.objects import DECLARED_SIZE_KEY, OBJECT_MASKS_KEY
from recordio.imagesets.core.class_numbering import BACKGROUND_CLASS
from recordio.imagesets.core.image_set import SEGMENTATION_MASK_KEY, UNLABELED, ImageFile, ImageSet
from recordio.imagesets.encoding.masks import encode_object_masks, transcode_mask
from recordio.imagesets.encoding.transcoder import ImageTranscoder, StoredImage
from recordio.types import Element, ImageLayout

_EMPTY_ARRAYS = {
    "int64": np.empty(0, np.int64),
    "float32": np.empty(0, np.float32),
    "bytes": np.empty(0, object),
}
_ANNOTATIONS_BY_LAYOUT = {"detection": "boxes", "segmentation": "masks and no boxes"}
_AREA_KEY = "image/object/area"


def prepare_field_value(spec: Element, value: Element) -> object:
    """Return a value of `ImageFile.fields` in the form that `encode_example` needs for `spec`."""
    if type(spec) is Raw:
        return spec.encode(value)
    return _EMPTY_ARRAYS[spec.dtype] if type(value) is list and not value else value


@dataclass(frozen=True)
class ImageRecordBuilder:
    """Builds the record for each image. `images` has no file list, so this is cheap to pickle."""

    images: ImageSet
    layout: ImageLayout
    transcoder: ImageTranscoder = ImageTranscoder()

    @classmethod
    def from_image_set(
        cls, images: ImageSet, layout: ImageLayout | None, transcoder: ImageTranscoder
    ) -> ImageRecordBuilder:
        """Return a builder for `layout`, or for the layout that the annotations require if None."""
        layout = _resolve_layout(images, layout)
        if layout != "default" and transcoder.raw:
            raise UsageError(
                f"The {layout} layout stores encoded images, not raw pixels. "
                f"Remove {format_option('raw', True)}."
            )
        if layout == "imagenet" and images.columns.get("label") != Fixed("int64"):
            raise UsageError(
                f"{format_option('layout', layout)} requires one class for each image."
            )
        return cls(replace(images, files=[], problems=[], dropped_boxes=[]), layout, transcoder)

    @property
    def key_prefix(self) -> str:
        """The prefix of the keys that describe the image."""
        return "" if self.layout == "default" else "image/"

    @property
    def image_key(self) -> str:
        return "image" if self.layout == "default" else "image/encoded"

    @property
    def class_names(self) -> list[str] | None:
        """The class names by stored label. TensorFlow's layouts reserve 0 for the background."""
        names = self.images.class_names
        return [BACKGROUND_CLASS, *names] if names and self.layout == "imagenet" else names

    def build_record(
        self, file: ImageFile, data: bytes, verify: bool = True
    ) -> tuple[bytes, StoredImage]:
        """Return the serialized Example for `file`, whose content is `data`, and its image."""
        image = self.transcoder.transcode_file(data, verify)
        declared_size = file.fields.get(DECLARED_SIZE_KEY, image.original_size)
        if declared_size != image.original_size:
            height, width = image.original_size
            declared_height, declared_width = declared_size
            raise DataError(
                f"is {width} x {height}, but its annotation says "
                f"{declared_width} x {declared_height}.",
                kind="image",
            )
        fields = {
            key: self._encode_field(key, spec, file.fields[key], image)
            for key, spec in self.images.columns.items()
        }
        return encode_example(self._apply_layout(file.name, fields, image)), image

    def get_features(self, image_spec: Spec) -> dict[str, Spec]:
        """Return the specs of all keys of a record, with `image_spec` for the image."""
        columns = self.images.columns
        placeholder_fields: dict[str, object] = {
            key: 0 if key == "label" else [] for key in columns
        }
        placeholder_image = StoredImage(b"", 1, 1, 3, "", None, (1, 1))
        record = self._apply_layout("", placeholder_fields, placeholder_image)
        features = {
            key: columns.get(key) or Fixed("int64" if isinstance(value, int) else "bytes")
            for key, value in sorted(record.items())
        }
        return {**features, self.image_key: image_spec}

    def _encode_field(self, key: str, spec: Element, value: Element, image: StoredImage) -> object:
        size = image.height, image.width
        if key == SEGMENTATION_MASK_KEY:
            try:
                return transcode_mask(self.images.read_file(value), spec, image.original_size, size)
            except DataError as error:
                message = f"has the mask {value.name!r}, which {error.message}"
                raise DataError(message, kind="image") from None
        if key == OBJECT_MASKS_KEY:
            segmentations, is_normalized = value[:2]
            masks = encode_object_masks(segmentations, is_normalized, image.original_size, size)
            return masks or _EMPTY_ARRAYS["bytes"]
        return prepare_field_value(spec, value)

    def _apply_layout(
        self, file_name: str, fields: dict[str, Any], image: StoredImage
    ) -> dict[str, object]:
        """Return `fields`, which this may modify, with the layout's keys for the image."""
        image_fields = {
            "filename": file_name,
            "height": image.height,
            "width": image.width,
            "channels": image.channels,
        }
        if self.layout == "default":
            return fields | image_fields | {"image": image.data}
        image_fields |= {"encoded": image.data, "format": image.format.lower()}
        if SEGMENTATION_MASK_KEY in fields:
            image_fields["segmentation/class/format"] = "png"
        if self.layout == "detection":
            image_fields["key/sha256"] = hashlib.sha256(image.data).hexdigest()
            del image_fields["channels"]
            if (areas := fields.get(_AREA_KEY)) is not None and len(areas):
                original_height, original_width = image.original_size
                area_scale = image.height * image.width / (original_height * original_width)
                fields[_AREA_KEY] = [area * area_scale for area in areas]
        elif self.layout == "imagenet":
            label = fields.pop("label")
            class_names = self.images.class_names
            has_class_name = class_names is not None and label != UNLABELED
            class_text = class_names[label] if class_names and has_class_name else str(label)
            image_fields |= {
                "class/label": label + 1 if has_class_name else label,  # 0 is the background.
                "class/text": class_text,
                "class/synset": class_text,
                "colorspace": "RGB" if image.channels == 3 else "GRAY",
                "format": image.format,
            }
        return fields | {f"image/{key}": value for key, value in image_fields.items()}


def _resolve_layout(images: ImageSet, layout: ImageLayout | None) -> ImageLayout:
    """Return `layout` or its default. Raise if it conflicts with the annotations of `images`."""
    required_layout: ImageLayout | None = None
    if images.has_boxes:
        required_layout = "detection"
    elif SEGMENTATION_MASK_KEY in images.columns:
        required_layout = "segmentation"
    layout = layout or required_layout or "default"
    validate_choice("layout", layout, *get_args(ImageLayout))
    if required_layout and layout != required_layout:
        raise UsageError(
            f"These images have {_ANNOTATIONS_BY_LAYOUT[required_layout]}, so they require the "
            f"{required_layout} layout. Remove {format_option('layout', layout)}."
        )
    if not required_layout and layout in _ANNOTATIONS_BY_LAYOUT:
        raise UsageError(
            f"The {layout} layout requires images with {_ANNOTATIONS_BY_LAYOUT[layout]}. "
            f"Remove {format_option('layout', layout)}."
        )
    return layout
