"""Formats a record for `head`, with long values abbreviated."""

import base64
from collections.abc import Iterator

from recordio.errors import DataError
from recordio.format.file_signatures import detect_image_format
from recordio.format.tensor import decode_tensor
from recordio.formatting import escape_unprintable, format_count, format_size
from recordio.reports import ShownFeature, ShownRecord

_MAX_VALUE_COUNT = 8
_MAX_TEXT_LENGTH = 100
_MAX_KEY_WIDTH = 40


def format_record(record: ShownRecord) -> Iterator[str]:
    path = escape_unprintable(record["file"])
    yield f"{path}, record {record['record']}, offset {record['offset']}"
    if "base64" in record:
        payload = base64.b64decode(record["base64"])
        yield f"  not an Example: {format_size(len(payload))}, {payload[:80]!r}"
        return
    rows = [
        (escape_unprintable(key), _format_feature(feature))
        for key, feature in record["features"].items()
    ]
    for key, steps in record.get("feature_lists", {}).items():
        text = format_count(len(steps), "step")
        if steps:
            text += f", first {_format_feature(steps[0])}"
        rows.append((escape_unprintable(key), text))
    key_width = min(max((len(key) for key, _ in rows), default=0), _MAX_KEY_WIDTH)
    for key, text in rows:
        yield f"  {key:{key_width}}  {text}"


def _format_feature(feature: ShownFeature) -> str:
    if feature is None:
        return "null"
    ((json_type, values),) = feature.items()
    texts = [str(value) for value in values[:_MAX_VALUE_COUNT]]
    if json_type == "base64":
        texts = [_format_binary(base64.b64decode(text)) for text in texts]
    elif json_type == "text":
        texts = [_format_text(text) for text in texts]
    if len(values) > _MAX_VALUE_COUNT:
        texts.append("...")
    dtype = "bytes" if json_type in ("base64", "text") else json_type
    type_text = f"{dtype}[{len(values)}]"
    return f"{type_text:12} {', '.join(texts)}".rstrip()


def _format_text(text: str) -> str:
    """Quote `text`, unless it is binary data that happens to be valid UTF-8."""
    is_binary = "\0" in text[:200] and len(text) > 16
    if is_binary or _format_tensor(text.encode()):
        return _format_binary(text.encode())
    return repr(text[:_MAX_TEXT_LENGTH]) + ("..." if len(text) > _MAX_TEXT_LENGTH else "")


def _format_binary(value: bytes) -> str:
    if tensor_text := _format_tensor(value):
        return tensor_text
    return f"<{detect_image_format(value) or 'bytes'}, {format_size(len(value))}>"


def _format_tensor(value: bytes) -> str | None:
    """Return the dtype, shape and first values of a serialized tensor, or None for other bytes."""
    has_dtype_and_shape_tags = value[:1] == b"\x08" and value[2:3] == b"\x12"
    if not has_dtype_and_shape_tags:
        return None
    try:
        array = decode_tensor(value)
    except DataError:
        return None
    texts = [
        repr(item[:40]) if isinstance(item, bytes) else str(item)
        for item in array.flat[:_MAX_VALUE_COUNT]
    ]
    if array.size > _MAX_VALUE_COUNT:
        texts.append("...")
    dtype = "bytes" if array.dtype == object else array.dtype.name
    return f"<{dtype} tensor {array.shape}: {', '.join(texts)}>"
