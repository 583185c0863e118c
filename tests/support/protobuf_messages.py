"""Builds Example messages without recordio's encoder, as an independent reference."""

from recordio import proto

_LIST_FIELD_NAMES = {int: "int64_list", float: "float_list", bytes: "bytes_list"}


def serialize_example(**values_by_key):
    """Return a serialized Example. Each value is an int, a float, bytes, or a list of one type."""
    features = {}
    for key, value in values_by_key.items():
        values = value if isinstance(value, list) else [value]
        field_name = _LIST_FIELD_NAMES[type(values[0])]
        features[key] = proto.Feature(**{field_name: {"value": values}})
    return proto.Example(features={"feature": features}).SerializeToString(deterministic=True)


def encode_field(field_number, content):
    """Return a length-delimited field. The length of `content` must fit in one byte."""
    assert len(content) < 128
    return bytes([field_number << 3 | 2, len(content)]) + content


def encode_map_entry(feature, key=b"a"):
    """Return the field of a Features message that maps `key` to the serialized `feature`."""
    return encode_field(1, encode_field(1, key) + encode_field(2, feature))


def encode_int64_list(*fields):
    """Return a serialized Feature whose Int64List consists of `fields`."""
    return encode_field(3, b"".join(fields))


def _encode_example(*fields):
    """Return a serialized Example whose Features message consists of `fields`."""
    return encode_field(1, b"".join(fields))


PACKED = encode_field(1, b"\x01\x02")  # the values 1 and 2 of an Int64List
_UNKNOWN_FIELD = b"\x28\x07"
_FEATURE = encode_int64_list(PACKED)
_ENTRY = encode_map_entry(_FEATURE)
_KEY_FIELD = encode_field(1, b"a")
_VALUE_FIELD = encode_field(2, _FEATURE)

# Examples that are not in the canonical layout, each with the values that it has for the key "a".
WIRE_LAYOUTS = {
    "unpacked": (_encode_example(encode_map_entry(encode_int64_list(b"\x08\x01\x08\x02"))), [1, 2]),
    "packed, unpacked, packed": (
        _encode_example(encode_map_entry(encode_int64_list(PACKED, b"\x08\x03", PACKED))),
        [1, 2, 3, 1, 2],
    ),
    "two lists of one type": (_encode_example(encode_map_entry(_FEATURE + _FEATURE)), [1, 2, 1, 2]),
    "unpacked, then packed": (
        _encode_example(encode_map_entry(encode_int64_list(b"\x08\x03", PACKED))),
        [3, 1, 2],
    ),
    "two lists of different types": (
        _encode_example(encode_map_entry(encode_field(1, encode_field(1, b"x")) + _FEATURE)),
        [1, 2],
    ),
    "duplicate key": (_encode_example(encode_map_entry(encode_field(1, b"")), _ENTRY), [1, 2]),
    "concatenated": (serialize_example(a=9) + _encode_example(_ENTRY), [1, 2]),
    "value before key": (_encode_example(encode_field(1, _VALUE_FIELD + _KEY_FIELD)), [1, 2]),
    "unknown field in Example": (_UNKNOWN_FIELD + _encode_example(_ENTRY), [1, 2]),
    "unknown field in Features": (_encode_example(_UNKNOWN_FIELD, _ENTRY), [1, 2]),
    "unknown field in Feature": (
        _encode_example(encode_map_entry(_UNKNOWN_FIELD + _FEATURE)),
        [1, 2],
    ),
    "unknown field in a list": (
        _encode_example(encode_map_entry(encode_int64_list(_UNKNOWN_FIELD, PACKED))),
        [1, 2],
    ),
    "unknown field in a map entry": (
        _encode_example(encode_field(1, _KEY_FIELD + _UNKNOWN_FIELD + _VALUE_FIELD)),
        [1, 2],
    ),
    "after a key that is not UTF-8": (
        _encode_example(encode_map_entry(encode_int64_list(), b"\xff"), _ENTRY),
        [1, 2],
    ),
    "no value": (_encode_example(encode_field(1, _KEY_FIELD)), None),
    "last value is null": (serialize_example(a=9) + _encode_example(encode_map_entry(b"")), None),
}
