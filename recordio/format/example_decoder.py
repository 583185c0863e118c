"""Decodes one Example or SequenceExample with protobuf, which accepts any valid wire layout."""

from typing import TypeAlias

import numpy as np
from google.protobuf.message import DecodeError

from recordio.errors import DataError
from recordio.format.messages import Message, Record
from recordio.kernels.records.protobuf_wire import BYTES, FLOAT, INT64, NO_KIND
from recordio.types import Array

FeatureValues: TypeAlias = Array | list[bytes] | None
# Maps each key to the values of its feature or, for a feature list, to the values of each step.
DecodedExample: TypeAlias = dict[str, FeatureValues | list[FeatureValues]]


def decode_example(data: bytes) -> DecodedExample:
    """Parse a serialized Example or SequenceExample into a dict with sorted keys.

    Each value is an int64 array, a float32 array, a list of bytes, or None if the feature has no
    type. A feature list is a list with one such value for each step. `decode_sequence_example`
    returns the context and the feature lists separately.
    """
    features: DecodedExample
    features, feature_lists = decode_sequence_example(data)  # type: ignore[assignment]
    for key, steps in feature_lists.items():
        if key in features:
            raise DataError(
                f"The key {key!r} is both a context feature and a feature list, so one dict can't "
                "hold the record. Use read_records() and decode_sequence_example().",
                kind="feature",
            )
        features[key] = steps
    return {key: features[key] for key in sorted(features)}


def decode_sequence_example(
    data: bytes,
) -> tuple[dict[str, FeatureValues], dict[str, list[FeatureValues]]]:
    """Parse a serialized SequenceExample, and return its context and its feature lists.

    Values are as in `decode_example`. A feature list has one value for each step.
    """
    message = _parse_record(data)
    context = {_decode_key(entry): _decode_feature(entry.value) for entry in message.context.entry}
    feature_lists = {
        _decode_key(entry): [*map(_decode_feature, entry.value.feature)]
        for entry in message.lists.entry
    }
    return context, feature_lists


def canonicalize_example(data: bytes) -> bytes:
    """Serialize a record again, in the wire layout that `parse_examples` supports."""
    message = _parse_record(data)
    message.DiscardUnknownFields()
    for entry in (*message.context.entry, *message.lists.entry):
        # Mark both fields as present, so that they are serialized even if they are empty.
        entry.key = entry.key
        entry.value.SetInParent()
    return bytes(message.SerializeToString())


def get_feature_kind(values: FeatureValues) -> int:
    """Return BYTES, FLOAT, INT64 or NO_KIND for the decoded values of a feature."""
    if values is None:
        return NO_KIND
    if isinstance(values, list):
        return BYTES
    return INT64 if values.dtype == np.int64 else FLOAT


def encode_utf8(text: str) -> bytes:
    """Encode `text`, and restore any bytes that were not valid UTF-8 when it was decoded."""
    return text.encode("utf-8", "surrogateescape")


def _decode_key(entry: Message) -> str:
    return str(entry.key, "utf-8", "surrogateescape")


def _decode_feature(feature: Message) -> FeatureValues:
    kind = feature.WhichOneof("kind")
    if kind == "int64_list":
        return np.array(feature.int64_list.value, np.int64)
    if kind == "float_list":
        return np.array(feature.float_list.value, np.float32)
    return list(feature.bytes_list.value) if kind else None


def _parse_record(data: bytes) -> Message:
    try:
        message = Record.FromString(data)
        if not _is_other_message_type(message, data):
            return message
    except DecodeError:
        pass
    raise DataError(
        f"The record isn't an Example or a SequenceExample (it starts with {bytes(data[:16])!r}). "
        "Read its bytes with read_records() or the spec Payload(), or run `recordio inspect` to "
        "identify it.",
        kind="not_example",
    )


def _is_other_message_type(message: Message, data: bytes) -> bool:
    """Return whether `data` is another type of message, which protobuf parsed without an error.

    Such a message has no values, and has unknown fields or a key that looks like a nested message.
    """
    if any(entry.value.WhichOneof("kind") for entry in message.context.entry):
        return False
    list_entries = message.lists.entry
    if any(step.WhichOneof("kind") for entry in list_entries for step in entry.value.feature):
        return False
    known_fields = Record.FromString(data)  # a copy, because pure-Python protobuf caches the size
    known_fields.DiscardUnknownFields()
    if message.ByteSize() != known_fields.ByteSize():
        return True
    # A nested message starts with a field tag, which is usually a control character.
    return any(b"" < entry.key[:1] < b" " for entry in (*message.context.entry, *list_entries))
