"""The kernel that assembles framed Examples from columns of encoded values."""

from __future__ import annotations

from typing import TypeAlias

from recordio.kernels.compiler.intrinsics import copy_bytes, load_i64, store_u8, view_bytes
from recordio.kernels.compiler.jit import inline_function, kernel
from recordio.kernels.records.framing import (
    FOOTER_SIZE,
    HEADER_SIZE,
    MAX_RECORD_SIZE,
    write_header_and_footer,
)
from recordio.kernels.records.protobuf_wire import (
    BYTES,
    FIELD_1_TAG,
    FIELD_2_TAG,
    LENGTH_DELIMITED,
    NO_KIND,
    get_varint_size,
    write_varint,
)
from recordio.types import Buffer, Bytes, Ints, IntTable

# One row for each feature, in the order in which the features are written.
EncodedFeatureTable: TypeAlias = IntTable
KIND = 0  # with NO_KIND, each record's data is a complete map entry
KEY_START = 1  # `constants[KEY_START:PREFIX_START]` is the encoded key field
PREFIX_START = 2  # `constants[PREFIX_START:PREFIX_END]` precedes each value, as a tensor's header
PREFIX_END = 3
DATA_ADDRESS = 4  # the encoded values of all records
OFFSETS_ADDRESS = 5  # the int64 offset of each record in the data, then the end of the last


@kernel
def assemble_frames(
    features: EncodedFeatureTable, constants: Bytes, rows: Ints, output: Buffer, bounds: Ints
) -> int:
    """Write the record `rows[i]` as the frame `output[bounds[i] : bounds[i + 1]]`, for each `i`.

    Return 0, or the size of the first record that exceeds `MAX_RECORD_SIZE`.
    """
    bounds[0] = 0
    for i in range(len(rows)):
        map_size = 0
        for feature in range(len(features)):
            _, data_size, _, _, entry_size = _compute_sizes(features, feature, rows[i])
            is_complete_entry = features[feature, KIND] == NO_KIND
            map_size += data_size if is_complete_entry else _get_field_size(entry_size)
        if _get_field_size(map_size) > MAX_RECORD_SIZE:
            return _get_field_size(map_size)

        offset = _write_field_header(output, bounds[i] + HEADER_SIZE, FIELD_1_TAG, map_size)
        for feature in range(len(features)):
            sizes = _compute_sizes(features, feature, rows[i])
            data_start, data_size, list_size, feature_size, entry_size = sizes
            key_start = features[feature, KEY_START]
            prefix_start, prefix_end = (
                features[feature, PREFIX_START],
                features[feature, PREFIX_END],
            )
            if features[feature, KIND] != NO_KIND:
                offset = _write_field_header(output, offset, FIELD_1_TAG, entry_size)
                copy_bytes(output, offset, constants, key_start, prefix_start - key_start)
                key_end = offset + prefix_start - key_start
                offset = _write_field_header(output, key_end, FIELD_2_TAG, feature_size)
                list_tag = features[feature, KIND] << 3 | LENGTH_DELIMITED
                offset = _write_field_header(output, offset, list_tag, list_size)
                if list_size > 0:
                    values_size = data_size + prefix_end - prefix_start
                    offset = _write_field_header(output, offset, FIELD_1_TAG, values_size)
                if prefix_end > prefix_start:
                    copy_bytes(output, offset, constants, prefix_start, prefix_end - prefix_start)
                    offset += prefix_end - prefix_start
            data = view_bytes(features[feature, DATA_ADDRESS] + data_start, data_size)
            copy_bytes(output, offset, data, 0, data_size)
            offset += data_size
        bounds[i + 1] = offset + FOOTER_SIZE
        write_header_and_footer(output, bounds[i], offset + FOOTER_SIZE)
    return 0


@inline_function
def _compute_sizes(
    features: EncodedFeatureTable, feature: int, row: int
) -> tuple[int, int, int, int, int]:
    """Return a record's data offset, and the sizes of its data, list, Feature and map entry."""
    offsets = view_bytes(features[feature, OFFSETS_ADDRESS] + 8 * row, 16)
    kind = features[feature, KIND]
    data_start = load_i64(offsets, 0)
    data_size = load_i64(offsets, 8) - data_start
    values_size = data_size + features[feature, PREFIX_END] - features[feature, PREFIX_START]
    # An empty list of numbers has no field, but an empty byte string is still a value.
    list_size = _get_field_size(values_size) if values_size > 0 or kind == BYTES else 0
    feature_size = _get_field_size(list_size)
    key_size = features[feature, PREFIX_START] - features[feature, KEY_START]
    return data_start, data_size, list_size, feature_size, key_size + _get_field_size(feature_size)


@inline_function
def _get_field_size(content_size: int) -> int:
    """Return the size of a length-delimited field, including its tag and length."""
    return 1 + get_varint_size(content_size) + content_size


@inline_function
def _write_field_header(output: Buffer, offset: int, tag: int, content_size: int) -> int:
    """Write the tag and length of a field at `offset`, and return the offset of its content."""
    store_u8(output, offset, tag)
    if content_size < 128:
        store_u8(output, offset + 1, content_size)
        return offset + 2
    return write_varint(output, offset + 1, content_size)
