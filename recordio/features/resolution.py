"""Fills in the arguments that specs leave open: `like`, `raw`, and the keys and format of boxes."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from recordio.errors import UsageError
from recordio.features.images.base import BaseImageSpec, get_image_spec
from recordio.features.images.boxes import BOX_SIDES, Boxes, Geometry
from recordio.features.images.image import Image
from recordio.features.images.mask import Mask
from recordio.features.specs.arrays import Raw, Tensor
from recordio.features.specs.base import STRING_COLUMN_TYPES, Spec
from recordio.features.specs.lists import FeatureList, Fixed, VarLen
from recordio.features.tfds_feature import TfdsFeature
from recordio.formatting import format_name_list, format_suggestion
from recordio.kernels.records.protobuf_wire import BYTES, INT64
from recordio.types import BoxOrder

_FORMAT_BY_SIDES: dict[tuple[str, ...], BoxOrder] = {
    BOX_SIDES: "xyxy",
    ("ymin", "xmin", "ymax", "xmax"): "yxyx",
}


class StoredSchema(NamedTuple):
    """Describes the stored features. Each field is a function, which is called only if needed."""

    get_declared_features: Callable[[], Mapping[str, Spec]] = dict  # from a manifest or TFDS
    get_features: Callable[[], Mapping[str, Spec]] = dict  # declared, or inferred from a sample
    is_tfds: Callable[[], bool] = bool
    get_box_keys: Callable[[], Collection[str]] = list  # the keys that TFDS declares as boxes


def resolve_features(
    features: Mapping[str, Spec], schema: StoredSchema, is_stored_schema: bool = False
) -> dict[str, Spec]:
    """Return `features` with all open arguments filled in and validated.

    `is_stored_schema` means that `features` come from the data, and not from the user.
    """
    images = find_primary_images(features)
    if is_stored_schema and len(images) > 1:
        # A manifest does not say which image a mask belongs to, so no mask is transformed.
        images = {}
    resolved_features = {}
    for name, spec in features.items():
        if image_spec := get_image_spec(spec):
            raw = _resolve_raw(image_spec, spec.key or name, schema)
            if not is_stored_schema:
                _check_raw_options(name, image_spec, raw)
            like = _resolve_reference(name, image_spec, features, images)
            spec = _replace_arguments(spec, raw=raw, like=like)
        elif isinstance(spec, Boxes | Geometry):
            spec = _replace_arguments(spec, like=_resolve_reference(name, spec, features, images))
        if isinstance(spec, Boxes):
            drop = spec.drop and images[str(spec.like)].can_discard_pixels
            spec = _resolve_boxes(name, spec, schema.get_features(), schema.is_tfds())
            spec = replace(spec, drop=drop)
        elif isinstance(spec, VarLen) and spec.like:
            if not isinstance(features.get(spec.like), Boxes):
                raise UsageError(
                    f"In the spec of {name!r}, like must name a Boxes feature; "
                    f"got like={spec.like!r}."
                )
        resolved_features[name] = spec
    return resolved_features


def find_primary_images(features: Mapping[str, Spec]) -> dict[str, Image]:
    """Return the `Image` specs that define their own geometry, which `like` can refer to."""
    image_specs = {name: get_image_spec(spec) for name, spec in features.items()}
    return {
        name: spec
        for name, spec in image_specs.items()
        if isinstance(spec, Image) and not spec.reference_name
    }


def _replace_arguments(spec: Any, **changes: object) -> Spec:
    """Return `spec` with `changes` applied to it or, for a feature list, to its frames."""
    if isinstance(spec, FeatureList):
        return replace(spec, dtype=replace(spec.dtype, **changes))
    return replace(spec, **changes)  # type: ignore[no-any-return]


def _resolve_reference(
    name: str, spec: Spec, features: Mapping[str, Spec], images: Mapping[str, Image]
) -> str | Literal[False] | None:
    """Return the value of `like` for the feature `name`. `images` are the primary images."""
    if spec.is_independent:
        return False
    like = spec.reference_name
    if like is None:
        return None if isinstance(spec, Image) else _get_default_reference(name, spec, images)
    if isinstance(spec, BaseImageSpec) and isinstance(features.get(like), Boxes):
        if not spec.many:
            raise UsageError(
                f"With like={like!r}, {name!r} must have one image for each box. Pass many=True."
            )
    elif like not in images:
        hint = format_suggestion(like, images)
        hint = hint or f" The choices are: {format_name_list(map(repr, images))}."
        raise UsageError(
            f"In the spec of {name!r}, like must name an Image that has no like= of its own; got "
            f"like={like!r}.{hint}"
        )
    return like


def _get_default_reference(name: str, spec: Spec, images: Mapping[str, Image]) -> str | None:
    """Return the name of the only primary image, or None for a mask if no image is transformed."""
    if isinstance(spec, Mask) and not any(image.size or image.flip for image in images.values()):
        return None
    if len(images) == 1:
        return next(iter(images))
    if not images:
        raise UsageError(
            f"{name!r} is transformed with an image, so features must include an Image."
        )
    raise UsageError(
        f"{name!r} could belong to any of {format_name_list(map(repr, images))}. "
        "Name one with like=."
    )


def _resolve_raw(spec: BaseImageSpec, key: str, schema: StoredSchema) -> object:
    """Return the value of `raw`, with the declared dtype and, unless `spec` has one, shape."""
    if isinstance(spec.raw, Spec):
        return spec.raw
    declared_spec = schema.get_declared_features().get(key)
    if isinstance(declared_spec, FeatureList):
        declared_spec = declared_spec.frame_spec
    if isinstance(declared_spec, Raw | Fixed) and declared_spec.dtype not in STRING_COLUMN_TYPES:
        if spec.raw is not None:
            if declared_spec.layout.kind == BYTES:
                return replace(declared_spec, shape=spec.raw)
            return Fixed(declared_spec.dtype, spec.raw)
        if isinstance(declared_spec, Fixed) and len(declared_spec.shape) > 1:
            return declared_spec
    return declared_spec if isinstance(declared_spec, Raw | Tensor | TfdsFeature) else spec.raw


def _check_raw_options(name: str, spec: BaseImageSpec, resolved_raw: object) -> None:
    if resolved_raw is None and (planar := getattr(spec, "planar", None)) is not None:
        raise UsageError(
            f"planar={planar!r} has no effect on {name!r}: it requires raw pixels. Remove planar, "
            "or pass raw=. For the layout of the output, use channels_first."
        )
    if getattr(spec.raw, "many", False) and not spec.many:
        raise UsageError(
            f"many=True has no effect in raw={spec.raw!r}. Pass it to the spec of {name!r}."
        )


def find_box_keys(keys: Collection[str]) -> list[str | tuple[str, ...]]:
    """Return the box keys that `Boxes()` detects: groups of four keys, and TFDS's single keys."""
    prefixes = [key.removesuffix("xmin") for key in keys if key.endswith("xmin")]
    groups = [tuple(prefix + side for side in BOX_SIDES) for prefix in prefixes]
    complete_groups = [group for group in groups if all(key in keys for key in group)]
    return [*complete_groups, *(key for key in keys if key.rpartition("/")[2] == "bbox")]


def _resolve_boxes(
    name: str, spec: Boxes, stored_features: Mapping[str, Spec], is_tfds: bool
) -> Boxes:
    """Return `spec` with the key, format, dtype and units that `stored_features` imply."""
    key = _resolve_box_key(name, spec, stored_features)
    keys = [key] if isinstance(key, str) else key
    missing_keys = [stored_key for stored_key in keys if stored_key not in stored_features]
    if missing_keys and spec.dtype is None:
        hint = format_suggestion(missing_keys[0], stored_features)
        hint = hint or " If only later records have it, pass dtype=."
        raise UsageError(f"None of the sampled records has the key {missing_keys[0]!r}.{hint}")
    box_format = spec.format or _infer_box_format(keys, is_tfds)
    if box_format is None:
        raise UsageError(
            f"The box format of {format_name_list(map(repr, keys))} cannot be inferred. Pass "
            "Boxes(format=) with 'xyxy', 'yxyx', 'xywh' or 'cxcywh'."
        )
    dtype = spec.dtype or ("int64" if stored_features[keys[0]].layout.kind == INT64 else "float32")
    units = spec.units or ("pixels" if dtype == "int64" else None)
    if len(keys) == 1 and spec.format is None and units == "pixels":
        raise UsageError(
            f"{key!r} is in pixels, so it does not have TFDS's box format. Pass Boxes(format=)."
        )
    return replace(spec, key=key, format=box_format, dtype=dtype, units=units)


def _resolve_box_key(name: str, spec: Boxes, stored_keys: Collection[str]) -> str | tuple[str, ...]:
    """Return one key, or four. `spec.key` may also be the common prefix of four keys."""
    candidates = find_box_keys(stored_keys)
    # A group of four keys is named by its common prefix.
    candidate_names = [
        key if isinstance(key, str) else key[0].removesuffix("xmin") for key in candidates
    ]
    key: str | tuple[str, ...] | None = spec.key
    if key is None:
        if name in stored_keys:
            return name
        if len(candidates) == 1:
            return candidates[0]
        if candidates:
            contents = f"boxes in {format_name_list(map(repr, candidate_names))}"
        else:
            contents = f"the keys {format_name_list(stored_keys, 12)}"
        raise UsageError(
            f"The key of {name!r} cannot be inferred. Pass Boxes(key=). The data has {contents}."
        )
    if isinstance(key, str) and key not in stored_keys:
        for candidate, prefix in zip(candidates, candidate_names, strict=True):
            if isinstance(candidate, tuple) and prefix.rstrip("/_") == key.rstrip("/_"):
                return candidate
    return key


def _infer_box_format(keys: Sequence[str], is_tfds: bool) -> BoxOrder | None:
    if len(keys) == 1:
        is_tfds_box = keys[0].endswith("bbox") if is_tfds else keys[0] == "objects/bbox"
        return "yxyx" if is_tfds_box else None
    # Names such as `x_min` and `xmins` also match.
    sides = tuple(re.sub(r"_|s\Z", "", key.lower())[-4:] for key in keys)
    return _FORMAT_BY_SIDES.get(sides)
