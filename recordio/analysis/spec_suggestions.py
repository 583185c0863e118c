"""Suggests the `features=` that `inspect` prints for a dataset that declares none."""

import math

from recordio.analysis.key_stats import KeyStats
from recordio.analysis.profiles import DatasetProfile
from recordio.errors import DataError
from recordio.features.images.image import Image
from recordio.features.key_roles import SizeKeys, is_possible_pixel_key
from recordio.features.schema import Features
from recordio.features.specs.arrays import Raw, Tensor
from recordio.features.specs.base import Spec
from recordio.features.specs.lists import Fixed, VarLen
from recordio.format.file_signatures import detect_image_format
from recordio.format.tensor import parse_tensor_metadata
from recordio.imaging import codec
from recordio.kernels.records.protobuf_wire import BYTES


def suggest_features(profile: DatasetProfile) -> Features:
    """Return a spec for each key, which decodes its bytes if all records seem to allow that."""
    stored_features = profile.infer_features()
    return {
        key: _suggest_decoding_spec(key, stored_features, profile.key_stats) or stored_spec
        for key, stored_spec in stored_features.items()
    }


def _suggest_decoding_spec(
    key: str, stored_features: Features, key_stats: dict[str, KeyStats]
) -> Spec | None:
    """Return an `Image`, `Tensor` or `Raw` spec for `key`, or None if none fits."""
    stats = key_stats[key]
    if not isinstance(stored_features[key], Fixed | VarLen) or stats.majority_kind != BYTES:
        return None
    if not stats.value_range or stats.value_range[0] == 0:  # no values, or an empty one
        return None
    size_keys = SizeKeys.from_keys(key, key_stats, is_possible_pixel_key(key))
    is_list = stored_features[key] != Fixed("bytes")
    first_value = stats.example_values[0]
    content_types = stats.content_types.keys()
    try:
        if detect_image_format(first_value) and content_types.isdisjoint({"raw", "text", "tensor"}):
            is_grayscale = all(map(codec.is_grayscale, map(codec.open_image, stats.example_values)))
            channel_range = key_stats[size_keys.channels].value_range if size_keys.channels else []
            return Image(
                channels=1 if is_grayscale and channel_range == [1, 1] else 3, many=is_list
            )
        if content_types == {"tensor"}:
            dtype = parse_tensor_metadata(first_value)[0]
            return Tensor("bytes" if dtype.kind == "O" else dtype.name, many=is_list)
    except DataError:
        return None
    if is_list or stats.is_text or not is_possible_pixel_key(key):
        return None
    return _suggest_raw_pixels(stats, size_keys, stored_features, key_stats)


def _suggest_raw_pixels(
    stats: KeyStats, size_keys: SizeKeys, stored_features: Features, key_stats: dict[str, KeyStats]
) -> Raw | None:
    """Return a `Raw` spec if the byte counts in `stats` agree with the values of `size_keys`."""
    if not (size_keys.height and size_keys.width):
        return None
    shape_keys = [key for key in (size_keys.height, size_keys.width, size_keys.channels) if key]
    if any(stored_features.get(key) != Fixed("int64") for key in shape_keys):
        return None
    min_shape, max_shape = zip(*(key_stats[key].value_range for key in shape_keys), strict=True)
    min_bytes, max_bytes = stats.value_range
    channel_factor = 1 if size_keys.channels else 3  # without a channels key, allow RGB
    if min_shape != max_shape:
        if math.prod(min_shape) <= min_bytes and max_bytes <= math.prod(max_shape) * channel_factor:
            return Raw("uint8", (size_keys.height, size_keys.width, -1))
        return None
    if min_bytes != max_bytes or min(min_shape) <= 0:
        return None
    if min_bytes == math.prod(min_shape):
        return Raw("uint8", min_shape)
    if min_bytes == math.prod(min_shape) * channel_factor:
        return Raw("uint8", (*min_shape, 3))
    return None
