"""Infers, merges and serializes dicts of specs."""

import base64
import itertools
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeAlias

from recordio.errors import DataError, UsageError
from recordio.features.images.boxes import Boxes, Geometry
from recordio.features.images.image import Image
from recordio.features.images.mask import Mask
from recordio.features.specs.arrays import Raw, Tensor
from recordio.features.specs.base import Spec
from recordio.features.specs.lists import FeatureList, Fixed, VarLen
from recordio.features.tfds_feature import TfdsFeature
from recordio.format.example_decoder import FeatureValues, decode_sequence_example, get_feature_kind
from recordio.format.example_encoder import ValueType
from recordio.kernels.records.protobuf_wire import KIND_NAMES, NO_KIND
from recordio.types import Json

Features: TypeAlias = Mapping[str, Spec]

# The specs that manifests can store, by class name.
_SPEC_TYPES: dict[str, type[Spec]] = {
    spec_type.__name__: spec_type
    for spec_type in (
        Fixed, VarLen, FeatureList, Raw, Tensor, Image, Mask, Boxes, Geometry, TfdsFeature,
    )
}  # fmt: skip


def validate_features(features: object) -> dict[str, Spec]:
    """Validate the argument `features`, and return a copy of it."""
    if not isinstance(features, Mapping) or not features:
        raise UsageError(
            "features must be a non-empty dict of specs, such as {'label': Fixed('int64')}; got "
            f"{features!r:.60}."
        )
    for key, spec in features.items():
        if not isinstance(key, str):
            raise UsageError(f"The keys of features must be strings; got {key!r}.")
        if not isinstance(spec, Spec):
            raise UsageError(
                f"features[{key!r}] must be a spec ({', '.join(_SPEC_TYPES)}); got {spec!r}."
            )
    return dict(features)


def format_features_as_code(features: Features) -> str:
    """Return the Python source of the argument `features=`, for the user to paste."""
    lines = "".join(f"    {key!r}: {spec!r},\n" for key, spec in features.items())
    return f"features={{\n{lines}}}"


def serialize_features(features: Features) -> dict[str, Json]:
    """Return the JSON object that a manifest stores for `features`."""
    return {key: _serialize_value(spec) for key, spec in features.items()}


def _serialize_value(value: object) -> Json:
    if isinstance(value, Spec):
        arguments = {name: _serialize_value(item) for name, item in value.get_arguments().items()}
        return {"type": type(value).__name__, **arguments}
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, float) and not math.isfinite(value):  # JSON has no NaN or infinity.
        return {"float": str(value)}
    return [*map(_serialize_value, value)] if isinstance(value, tuple) else value


def deserialize_features(serialized: Mapping[str, Json]) -> dict[str, Spec]:
    """Return the specs for a result of `serialize_features`, or raise `DataError`."""
    try:
        return {key: _deserialize_spec(value) for key, value in serialized.items()}
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        message = f"The manifest's features are invalid ({error!r}). Pass features=."
        raise DataError(message, kind="manifest") from None


def _deserialize_spec(serialized: Json) -> Spec:
    arguments = {
        name: _deserialize_value(value) for name, value in serialized.items() if name != "type"
    }
    return _SPEC_TYPES[serialized["type"]].from_stored(arguments)


def _deserialize_value(value: Json) -> object:
    if isinstance(value, list):
        return tuple(map(_deserialize_value, value))
    if not isinstance(value, dict):
        return value
    if "type" in value:
        return _deserialize_spec(value)
    return float(value["float"]) if "float" in value else base64.b64decode(value["base64"])


def infer_spec_from_value_type(value_type: ValueType) -> Spec | None:
    """Return the spec that reads back a written value, or None if the value has no dtype."""
    if not value_type.dtype:
        return None
    spec_type = Tensor if value_type.is_tensor else Fixed
    return spec_type(value_type.dtype, value_type.shape)


def infer_spec_from_lengths(kind: int, lengths: Collection[int], is_feature_list: bool) -> Spec:
    """Return the spec for lists of `kind`, given their `lengths` in each record or each step."""
    dtype = KIND_NAMES[kind]
    if len(set(lengths)) != 1 or 0 in lengths:
        return FeatureList(dtype, None) if is_feature_list else VarLen(dtype)
    shape = () if 1 in lengths else min(lengths)
    return FeatureList(dtype, shape) if is_feature_list else Fixed(dtype, shape)


def _infer_spec_from_values(value_lists: list[FeatureValues], is_feature_list: bool) -> Spec | None:
    """Return the spec for `value_lists`, or None if they are all null."""
    kind = next(filter(None, map(get_feature_kind, value_lists)), NO_KIND)
    lengths = {0 if values is None else len(values) for values in value_lists}
    return infer_spec_from_lengths(kind, lengths, is_feature_list) if kind else None


def _make_optional(spec: Spec) -> Spec:
    """Return a spec that also accepts a record without the key."""
    if isinstance(spec, Fixed) and spec.default is None:
        return VarLen(spec.dtype)
    if isinstance(spec, Tensor | Raw | Image | Mask):
        return _replace_stored_arguments(spec, many=True)
    return spec


def _replace_stored_arguments(spec: Spec, **changes: object) -> Spec:
    """Like `dataclasses.replace`, but allow options without effect, which a manifest may have."""
    return spec.from_stored(spec.get_arguments() | changes)


def _merge_specs(left: Any, right: Any) -> Spec | None:
    """Return a spec that reads every value that `left` or `right` reads, or None if none does."""
    if left == right:
        return left  # type: ignore[no-any-return]
    left_layout, right_layout = left.layout, right.layout
    if left_layout.kind != right_layout.kind:
        return None
    if left_layout.is_feature_list != right_layout.is_feature_list:
        return None
    if isinstance(left, Tensor) and isinstance(right, Tensor):
        return _merge_tensor_specs(left, right)
    if isinstance(left, Mask) and isinstance(right, Mask) and left.many == right.many:
        mask_dtype = "uint16" if "uint16" in (left.dtype, right.dtype) else None
        return Mask(channels=max(left.channels, right.channels), dtype=mask_dtype, many=left.many)
    if isinstance(left, Image) and isinstance(right, Image):
        if image_spec := _merge_image_specs(left, right):
            return image_spec
    has_common_dtype = isinstance(left, Fixed | VarLen | FeatureList) and left.dtype == right.dtype
    dtype = left.dtype if has_common_dtype else KIND_NAMES[left_layout.kind]
    if isinstance(left, FeatureList):
        return FeatureList(dtype, left.shape if left.shape == right.shape else None)
    is_optional = left_layout.is_optional or right_layout.is_optional
    if is_optional or left_layout.value_count != right_layout.value_count:
        return VarLen(dtype)
    return Fixed(
        dtype, left.shape if isinstance(left, Fixed) and left_layout.value_count != 1 else ()
    )


def _merge_tensor_specs(left: Tensor, right: Tensor) -> Tensor:
    shape = None
    if left.shape is not None and right.shape is not None and len(left.shape) == len(right.shape):
        shape = tuple(
            left_size if left_size == right_size else None
            for left_size, right_size in zip(left.shape, right.shape, strict=True)
        )
    dtype = left.dtype if left.dtype == right.dtype else None
    return Tensor(dtype, shape, many=left.many or right.many)


def _merge_image_specs(left: Image, right: Image) -> Spec | None:
    """Merge specs that differ only in size or as gray and RGB, like separately converted sets."""
    if not {left.channels, right.channels} <= {1, 3}:
        return None
    left_arguments, right_arguments = (
        _replace_stored_arguments(spec, size=None, crop=None, channels=3).get_arguments()
        for spec in (left, right)
    )
    if left_arguments != right_arguments:
        return None
    size = left.size if left.size == right.size else None
    channels = max(left.channels, right.channels)
    return _replace_stored_arguments(left, size=size, crop=size and left.crop, channels=channels)


class Schema:
    """Accumulates the specs that match all added records.

    A key keeps its first stored type. If a later record has another, it is in `conflicting_keys`.
    """

    def __init__(self) -> None:
        self._specs: dict[str, Spec | None] = {}
        self._optional_keys: set[str] = set()
        self._feature_list_keys: set[str] = set()
        self._has_records = False
        self.conflicting_keys: set[str] = set()

    def add_record(self, record: Mapping[str, Spec | None]) -> None:
        """Add the spec of each key of one record. None is a null value."""
        if self._has_records:
            self._optional_keys |= self._specs.keys() ^ record.keys()
        self._has_records = True
        for key, spec in record.items():
            previous_spec = self._specs.get(key)
            if spec is None:
                self._optional_keys.add(key)
            elif previous_spec is not None:
                spec = _merge_specs(previous_spec, spec)
                if spec is None:
                    self.conflicting_keys.add(key)
            self._specs[key] = spec or previous_spec

    def add_payload(self, payload: bytes) -> None:
        """Add a serialized Example or SequenceExample."""
        context, feature_lists = decode_sequence_example(payload)
        self._feature_list_keys |= feature_lists.keys()
        specs = {key: _infer_spec_from_values([values], False) for key, values in context.items()}
        specs |= {key: _infer_spec_from_values(steps, True) for key, steps in feature_lists.items()}
        self.add_record(specs)

    def get_typed_specs(self) -> dict[str, Spec]:
        """Return the specs of the keys that have a non-null value in some record."""
        return {key: spec for key, spec in self._specs.items() if spec}

    def get_features(self) -> dict[str, Spec]:
        """Return a spec for each key, sorted by key. A key that is always null is read as bytes."""
        features = {}
        for key, spec in sorted(self._specs.items()):
            if spec is None:
                is_feature_list = key in self._feature_list_keys
                spec = FeatureList("bytes", None) if is_feature_list else VarLen("bytes")
            features[key] = _make_optional(spec) if key in self._optional_keys else spec
        return features


def merge_serialized_features(
    manifest_features: Iterable[Mapping[str, Json] | None],
) -> dict[str, Spec] | None:
    """Return specs that match all manifests, or None if any has no specs or they conflict."""
    schema = Schema()
    for serialized, _ in itertools.groupby(manifest_features):  # skips consecutive duplicates
        if not serialized:
            return None
        schema.add_record(deserialize_features(serialized))
    return None if schema.conflicting_keys else schema.get_features()
