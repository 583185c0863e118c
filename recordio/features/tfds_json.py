"""Converts specs to and from the `features.json` of TensorFlow Datasets (TFDS)."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from recordio.errors import DataError, UsageError
from recordio.features.images.image import Image
from recordio.features.images.mask import Mask
from recordio.features.schema import Features
from recordio.features.specs.arrays import Raw
from recordio.features.specs.base import STRING_COLUMN_TYPES, Spec
from recordio.features.specs.lists import Fixed, VarLen
from recordio.features.tfds_feature import TfdsFeature, get_list_dtype
from recordio.types import Array, Json

_Shape: TypeAlias = tuple[int | None, ...]

_TFDS_PACKAGE = "tensorflow_datasets.core.features."
# The legacy file format names a feature's class, and the current one has a field for each type.
_FIELD_BY_CLASS_NAME = {
    "FeaturesDict": "featuresDict",
    "Sequence": "sequence",
    "Dataset": "sequence",
    "Tensor": "tensor",
    "Scalar": "tensor",
    "Image": "image",
    "LabeledImage": "image",
    "ClassLabel": "classLabel",
    "Text": "text",
    "BBox": "boundingBox",
    "BoundingBox": "boundingBox",
    "Audio": "audio",
    "Video": "video",
    "Translation": "translation",
    "TranslationVariableLanguages": "translation",
}
_MIN_FLOAT_VALUES = {
    "float16": np.finfo("float16").min,
    "float32": np.finfo("float32").min,
    "bfloat16": -3.3895313892515355e38,
}


class _FeatureMetadata(NamedTuple):
    """The information in `features.json` that specs do not contain. Parsing fills it in."""

    class_counts: dict[str, int]
    box_keys: list[str]


def parse_tfds_features(root: Json) -> tuple[dict[str, Spec], dict[str, int]]:
    """Return the specs, with nested keys joined by `/`, and the class count of each label key."""
    specs, metadata = _parse_root(root)
    return specs, metadata.class_counts


def list_tfds_box_keys(root: Json) -> list[str]:
    """Return the keys that the parsed `features.json` declares as bounding boxes."""
    _, metadata = _parse_root(root)
    return metadata.box_keys


def _parse_root(root: Json) -> tuple[dict[str, Spec], _FeatureMetadata]:
    metadata = _FeatureMetadata({}, [])
    try:
        leaves = sorted(_iter_leaf_specs("", root, (), metadata), key=lambda leaf: leaf[0])
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        message = f"TFDS's features.json has an unsupported feature ({error!r}). Pass features=."
        raise DataError(message, kind="manifest") from None
    return dict(leaves), metadata


def _convert_keys_to_camel_case(content: dict[str, Json]) -> dict[str, Json]:
    return {
        re.sub("_(.)", lambda match: match[1].upper(), key): value for key, value in content.items()
    }


def _unwrap_node(node: dict[str, Json]) -> tuple[str, dict[str, Json]]:
    """Return a feature's field name and content, as the current file format has them."""
    node = _convert_keys_to_camel_case(node)
    for field in _FIELD_BY_CLASS_NAME.values():
        if field in node:
            return field, _convert_keys_to_camel_case(node[field])
    content = node["jsonFeature"]["json"] if "jsonFeature" in node else node["content"]
    if isinstance(content, str):
        content = json.loads(content)
    qualified_name = node.get("protoCls") or node.get("type") or node["pythonClassName"]
    class_name = qualified_name.rpartition(".")[2].removesuffix("Feature")
    field = _FIELD_BY_CLASS_NAME[class_name]
    if class_name == "FeaturesDict" and not node.get("protoCls"):
        return field, {"features": content}
    content = _convert_keys_to_camel_case(content)
    if "VariableLanguages" in class_name:
        content["variableLanguagesPerExample"] = True
    return field, content


def _parse_shape(content: dict[str, Json]) -> _Shape:
    shape = content.get("shape") or ()
    sizes = shape.get("dimensions", ()) if isinstance(shape, dict) else shape
    return tuple(None if size is None or int(size) < 0 else int(size) for size in sizes)


def _iter_leaf_specs(
    key: str, node: Json, sequence_lengths: _Shape, metadata: _FeatureMetadata
) -> Iterator[tuple[str, Spec]]:
    """Yield the key and spec of each leaf. `sequence_lengths` describes the enclosing sequences."""
    field, content = _unwrap_node(node)
    prefix = f"{key}/" if key else ""
    if field == "featuresDict":
        for name, child in content.get("features", {}).items():
            yield from _iter_leaf_specs(prefix + name, child, sequence_lengths, metadata)
    elif field == "sequence":
        length = int(content.get("length") or 0)
        child_lengths = (*sequence_lengths, length if length > 0 else None)
        yield from _iter_leaf_specs(key, content["feature"], child_lengths, metadata)
    elif field == "translation":
        if content.get("variableLanguagesPerExample"):
            for name in ("language", "translation"):
                yield prefix + name, _create_tensor_spec("string", (), (*sequence_lengths, None))
        else:
            for name in content["languages"]:
                yield prefix + name, _create_tensor_spec("string", (), sequence_lengths)
    elif field in ("image", "video"):
        shape = _parse_shape(content)[-3:] or (None, None, 3)
        sequence_depth = len(sequence_lengths) + (field == "video")
        yield key, _create_image_spec(content.get("dtype") or "uint8", shape, sequence_depth)
    elif field == "classLabel":
        metadata.class_counts[key] = int(content.get("numClasses") or 0)
        yield key, _create_tensor_spec("int64", (), sequence_lengths)
    elif field == "text" and content.get("useEncoder"):
        yield key, _create_tensor_spec("int64", (None,), sequence_lengths)
    elif field == "text" or content.get("lazyDecode"):
        yield key, _create_tensor_spec("string", (), sequence_lengths)
    elif field == "boundingBox":
        metadata.box_keys.append(key)
        yield key, _create_tensor_spec("float32", (4,), sequence_lengths)
    else:
        encoding = (content.get("encoding") or "none").lower()
        dtype = content.get("dtype", "int64") if field == "audio" else content["dtype"]
        is_optional = bool(content.get("optional"))
        shape = _parse_shape(content)
        yield key, _create_tensor_spec(dtype, shape, sequence_lengths, encoding, is_optional)


def _create_image_spec(dtype: str, shape: _Shape, sequence_depth: int) -> Spec:
    """Return an `Image` if that decodes the feature as TFDS does, and otherwise a `TfdsFeature`."""
    tfds_spec = TfdsFeature(dtype, shape, sequence_depth, "image")
    return tfds_spec.flat_spec if sequence_depth < 2 and dtype != "float32" else tfds_spec


def _create_tensor_spec(
    dtype: str,
    shape: _Shape,
    sequence_lengths: _Shape,
    encoding: str = "none",
    is_optional: bool = False,
) -> Spec:
    """Return a basic spec if one decodes the feature as TFDS does, or else a `TfdsFeature`."""
    if dtype in ("string", "str", "object"):
        dtype = "bytes"
    tfds_spec = TfdsFeature(dtype, shape, len(sequence_lengths), encoding)
    if len(sequence_lengths) > 1:
        return tfds_spec
    if encoding != "none":
        return tfds_spec.flat_spec if shape.count(None) < 2 and dtype != "bfloat16" else tfds_spec
    record_shape = (*sequence_lengths, *shape)
    list_dtype = get_list_dtype(dtype)
    if None not in record_shape:
        default = _create_default_value(dtype, record_shape) if is_optional else None
        return Fixed(list_dtype, record_shape, default)
    if None not in record_shape[1:]:
        return VarLen(list_dtype, record_shape[1:])
    return TfdsFeature(dtype, record_shape) if record_shape.count(None) == 1 else VarLen(list_dtype)


def _create_default_value(dtype: str, shape: Json) -> Array:
    """Return TFDS's substitute for a missing optional value, which is the minimum of `dtype`."""
    if dtype == "bytes":
        return np.full(shape, b"", object)
    if dtype == "bool":
        return np.zeros(shape, bool)
    if "int" in dtype:
        return np.full(shape, np.iinfo(dtype).min, dtype)
    # The value passes through a float32 list, where the minimum of float64 overflows.
    return np.full(shape, _MIN_FLOAT_VALUES.get(dtype, -np.inf))


def serialize_tfds_features(features: Features, class_counts: dict[str, int]) -> bytes:
    """Return the content of `features.json`. Only the specs that `convert` writes are supported."""
    nodes = {key: _serialize_spec(spec, class_counts.get(key)) for key, spec in features.items()}
    root = _create_node("features_dict.FeaturesDict", featuresDict={"features": nodes})
    return json.dumps(root, indent=1, sort_keys=True).encode() + b"\n"


def _create_node(class_name: str, **content: Json) -> dict[str, Json]:
    return {"pythonClassName": _TFDS_PACKAGE + class_name, **content}


def _serialize_shape(shape: Iterable[object]) -> dict[str, Json]:
    return {"dimensions": [str(size if isinstance(size, int) else -1) for size in shape]}


def _serialize_spec(spec: Spec, class_count: int | None) -> dict[str, Json]:
    if isinstance(spec, VarLen):
        item = _serialize_spec(Fixed(spec.dtype, spec.shape), class_count)
        return _create_node("sequence_feature.Sequence", sequence={"feature": item, "length": "-1"})
    if isinstance(spec, Image):
        shape = _serialize_shape((*(spec.size or (None, None)), spec.channels))
        return _create_node("image_feature.Image", image={"dtype": spec.dtype, "shape": shape})
    if isinstance(spec, Mask):
        return _serialize_spec(Image(channels=spec.channels, dtype=spec.dtype or "uint8"), None)
    if isinstance(spec, Raw):
        # TFDS cannot read dimensions from other keys.
        shape = _serialize_shape((None,) if spec.get_dependencies("") else spec.shape)
        tensor = {"dtype": spec.dtype, "shape": shape, "encoding": "bytes"}
        return _create_node("tensor_feature.Tensor", tensor=tensor)
    if not isinstance(spec, Fixed):
        raise UsageError(f"TFDS has no feature type that is equivalent to {spec!r}.")
    if class_count is not None and not spec.shape:
        class_label = {"numClasses": str(class_count)}
        return _create_node("class_label_feature.ClassLabel", classLabel=class_label)
    dtype = "string" if spec.dtype in STRING_COLUMN_TYPES else spec.dtype
    tensor = {"dtype": dtype, "shape": _serialize_shape(spec.shape), "encoding": "none"}
    return _create_node("tensor_feature.Tensor", tensor=tensor)
