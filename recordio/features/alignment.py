"""Rejects features that a crop or flip would silently misalign with their image or their boxes."""

from __future__ import annotations

import re
from collections.abc import Mapping

from recordio.errors import UsageError
from recordio.features.images.base import get_image_spec
from recordio.features.images.boxes import BOX_SIDES, Boxes, Geometry
from recordio.features.images.mask import Mask
from recordio.features.resolution import StoredSchema, find_box_keys, find_primary_images
from recordio.features.specs.arrays import Raw, Tensor
from recordio.features.specs.base import Spec
from recordio.features.specs.lists import Fixed, VarLen
from recordio.features.tfds_feature import TfdsFeature
from recordio.kernels.records.protobuf_wire import BYTES

# TensorFlow's object-detection and DeepLab formats define these keys, and `convert` writes them.
_STANDARD_MASK_KEYS = {"image/segmentation/class/encoded", "image/object/mask"}
_STANDARD_BOX_KEYS = {f"image/object/bbox/{side}" for side in BOX_SIDES}
_STANDARD_KEYPOINT_KEYS = {"image/object/keypoint/x", "image/object/keypoint/y"}
# Matches the prefix of a box key if it groups the features that have one item for each object.
_OBJECT_PREFIX = re.compile(r"(?i)(.*/)?(objects?|faces|instances|annotations?|detections?)/")


def check_alignment(features: Mapping[str, Spec], schema: StoredSchema) -> None:
    """Raise `UsageError` if any of `features`, from `resolve_features`, could be misaligned."""
    images = find_primary_images(features)
    for name, image in images.items():
        if image.size and image.interpolation != "nearest" and not image.is_independent:
            _check_not_mask(name, features[name].get_stored_key(name), schema)
    if transformed_names := [name for name, image in images.items() if image.crop or image.flip]:
        _check_other_images(features, transformed_names)
        if not any(isinstance(spec, Geometry) for spec in features.values()):
            _check_coordinates(features, transformed_names[0], schema)
    for name, spec in features.items():
        if isinstance(spec, Boxes) and spec.drop:
            _check_per_object_features(name, features)


def _list_stored_keys(name: str, spec: Spec) -> list[str]:
    return [spec.get_stored_key(name), *spec.get_dependencies(name)]


def _check_not_mask(name: str, key: str, schema: StoredSchema) -> None:
    if key in _STANDARD_MASK_KEYS or isinstance(
        get_image_spec(schema.get_declared_features().get(key)), Mask
    ):
        raise UsageError(
            f"{name!r} is stored as a mask, and Image would interpolate its class IDs. Read it "
            "with Mask() or, if interpolation is intended, with Image(like=NAME) or "
            "Image(..., like=False)."
        )


def _check_other_images(features: Mapping[str, Spec], transformed_names: list[str]) -> None:
    """Require `like` for each stored image key, except for one that is cropped or flipped."""
    keys = {name: spec.get_stored_key(name) for name, spec in features.items()}
    independent_keys = {keys[name] for name, spec in features.items() if spec.is_independent}
    aligned_keys = {keys[name] for name, spec in features.items() if spec.reference_name}
    reference_name = min(transformed_names, key=lambda name: keys[name] in independent_keys)
    exempt_keys = {keys[reference_name], *independent_keys, *aligned_keys}
    for name, spec in features.items():
        is_tfds_image = isinstance(spec, TfdsFeature) and spec.encoding == "image"
        if (get_image_spec(spec) or is_tfds_image) and keys[name] not in exempt_keys:
            raise UsageError(
                f"{reference_name!r} is cropped or flipped, so the image {name!r} must set like. "
                f"For the same crop and flip, read {name!r} with Image(like={reference_name!r}) "
                f"or, if it contains class IDs that must not be interpolated, with "
                f"Mask(like={reference_name!r}). To keep it independent, pass like=False to it."
            )


def _check_coordinates(features: Mapping[str, Spec], image_name: str, schema: StoredSchema) -> None:
    """Require `like=False` for known box and keypoint keys that are read as ordinary numbers."""
    numeric_keys = {
        name: spec.get_stored_key(name)
        for name, spec in features.items()
        if (spec.layout.kind != BYTES or isinstance(spec, Raw | Tensor))
        and not (get_image_spec(spec) or isinstance(spec, Boxes) or spec.is_independent)
    }
    if not numeric_keys:
        return
    aligned_keys = {
        key
        for name, spec in features.items()
        if spec.reference_name
        for key in _list_stored_keys(name, spec)
    }
    box_keys = {*_STANDARD_BOX_KEYS, *schema.get_box_keys()}
    for key_group in find_box_keys({*numeric_keys.values(), *schema.get_declared_features()}):
        box_keys.update([key_group] if isinstance(key_group, str) else key_group)
    for name, key in numeric_keys.items():
        is_box = key in box_keys and (features[name].reference_name or key not in aligned_keys)
        if is_box or key in _STANDARD_KEYPOINT_KEYS:
            remedy = f"Read the boxes with Boxes(like={image_name!r}), or add" if is_box else "Add"
            raise UsageError(
                f"{name!r} contains coordinates, which would not get the crop or flip of "
                f"{image_name!r}. {remedy} a Geometry(like={image_name!r}) and transform them with "
                "it. To keep the stored values, read them with VarLen(..., like=False) or "
                "Fixed(..., like=False)."
            )


def _check_per_object_features(boxes_name: str, features: Mapping[str, Spec]) -> None:
    """Require `like` for each feature that may have one item for each of the droppable boxes."""
    aligned_keys = _list_stored_keys(boxes_name, features[boxes_name])
    object_prefix = _OBJECT_PREFIX.match(aligned_keys[0])
    for name, spec in features.items():
        if isinstance(features.get(spec.reference_name or ""), Boxes):
            aligned_keys += _list_stored_keys(name, spec)
    for name, spec in features.items():
        key = spec.get_stored_key(name)
        if key in aligned_keys or spec.is_independent or isinstance(spec, Boxes | Geometry):
            continue
        if object_prefix:
            may_be_per_object = key.startswith(object_prefix[0])
        else:
            is_list = isinstance(spec, VarLen | Fixed) and spec.layout.value_count != 1
            may_be_per_object = is_list or (isinstance(spec, Mask) and spec.many)
        if may_be_per_object:
            remedy = (
                "pass" if isinstance(spec, VarLen) or get_image_spec(spec) else "use VarLen with"
            )
            raise UsageError(
                f"The crop can drop boxes from {boxes_name!r}, so {name!r} must state whether its "
                f"items are dropped too. If it has one item for each box, {remedy} "
                f"like={boxes_name!r}; if not, pass like=False. To keep every box, pass "
                "Boxes(drop=False)."
            )
