"""The kernel that parses a batch of Examples or SequenceExamples into columns.

It supports only the canonical wire layout, with keys in any order: each map entry has its key, then
its value, and numbers are in one packed field. Any other record is marked invalid, so that the
caller can retry it with protobuf.

A context feature is parsed like a feature list with one step. An item is one number or byte string.
"""

from __future__ import annotations

from typing import TypeAlias

from recordio.kernels.compiler.intrinsics import (
    copy_bytes,
    count_leading_zeros,
    count_ones,
    count_trailing_zeros,
    find_varint_ends,
    load_i64,
    load_u8,
    load_u32,
    shift_right,
    store_i64,
    store_u8,
    store_u32,
    view_bytes,
)
from recordio.kernels.compiler.jit import inline_function, kernel
from recordio.kernels.records.framing import FOOTER_SIZE, HEADER_SIZE
from recordio.kernels.records.protobuf_wire import (
    BYTES,
    CONTINUATION_BITS,
    FIELD_1_TAG,
    FIELD_2_TAG,
    FLOAT,
    INT64,
    LENGTH_DELIMITED,
    MAX_VARINT_SIZE,
)
from recordio.types import Buffer, Bytes, Ints, IntTable

# One row for each requested feature.
FeatureTable: TypeAlias = IntTable
# The request:
KEY_OFFSET = 0  # in `keys`
KEY_SIZE = 1
SECTION_TAG = 2  # CONTEXT_TAG or FEATURE_LISTS_TAG
KIND = 3  # BYTES, FLOAT or INT64
ITEMS_PER_STEP = 4  # the required number of items, or -1 for any
ITEM_SIZE = 5  # the required size of each byte string, or -1 for any
IS_OPTIONAL = 6
IS_SCALAR = 7  # every record must have exactly one number
MAY_BE_SCALAR = 8  # a record can have exactly one number, so the fast path is worth trying
# The addresses of the outputs, or 0 to omit one. Offsets are int64, and start with the caller's 0.
VALUES_ADDRESS = 9
ROW_OFFSETS_ADDRESS = 10  # where each record ends: in steps for a feature list, or else in items
STATES_ADDRESS = 11  # the uint8 FeatureState of each record; written with the row offsets
STEP_OFFSETS_ADDRESS = 12  # where each step ends, in items
ITEM_OFFSETS_ADDRESS = 13  # where each byte string ends, in bytes
# The capacities of the outputs whose size varies:
VALUES_CAPACITY = 14  # in bytes
STEPS_CAPACITY = 15
ITEMS_CAPACITY = 16
# Set by the kernel to the capacities that the batch needs, which may exceed those above:
VALUES_USED = 17
STEPS_USED = 18
ITEMS_USED = 19
# Scratch space: the last record that had the key, and the range of its value in `data`.
_LAST_ROW = 20
_VALUE_START = 21
_VALUE_END = 22
COLUMN_COUNT = 23

# The tags of the two fields of a SequenceExample. An Example has only the first.
CONTEXT_TAG = FIELD_1_TAG
FEATURE_LISTS_TAG = FIELD_2_TAG

# Whether a record has a feature.
FeatureState: TypeAlias = int
ABSENT = 0
UNTYPED = 1  # the key exists, but its Feature has no list
PRESENT = 2

# Six bytes precede a single number: the tags and lengths of the Feature, its list and the packed
# field. As a little-endian integer, they equal `_SCALAR_HEADERS` if the kind and the number's size
# are 0. Each byte of the number increments all three lengths, by `_SCALAR_HEADERS_PER_BYTE`.
_SCALAR_HEADERS = 0x000A02020412
_SCALAR_HEADERS_PER_BYTE = 0x010001000100


@kernel
def parse_examples(
    data: Bytes,
    bounds: Ints,
    keys: Bytes,
    table: FeatureTable,
    hash_slots: Ints,
    is_strict: bool,
    is_row_invalid: Buffer,
) -> int:
    """Parse each frame `data[bounds[i] : bounds[i + 1]]`, and return the number of invalid records.

    `data` needs 72 bytes of padding after the last frame, and `keys` needs 8. `hash_slots` is
    scratch space, whose length must be a power of two above `len(table)`. With `is_strict`, a
    record that has an unrequested key is invalid. Values that exceed an output's capacity are
    counted but not stored.
    """
    row_count = len(bounds) - 1
    invalid_count = 0
    for slot in range(len(hash_slots)):
        hash_slots[slot] = -1
    for feature in range(len(table)):
        key_start = table[feature, KEY_OFFSET]
        key_end = key_start + table[feature, KEY_SIZE]
        section_tag = table[feature, SECTION_TAG]
        slot = _find_slot(keys, key_start, key_end, section_tag, keys, table, hash_slots)
        hash_slots[slot] = feature
        table[feature, VALUES_USED] = table[feature, STEPS_USED] = table[feature, ITEMS_USED] = 0
        table[feature, _LAST_ROW] = -1

    for row in range(row_count):
        # First locate all requested entries, because the last entry of a repeated key takes effect.
        offset = bounds[row] + HEADER_SIZE
        payload_end = bounds[row + 1] - FOOTER_SIZE
        is_valid = True
        while is_valid and offset < payload_end:
            is_list = load_u8(data, offset) == FEATURE_LISTS_TAG
            section_tag = FEATURE_LISTS_TAG if is_list else CONTEXT_TAG
            offset, section_end = _read_field(data, offset, payload_end, section_tag)
            is_valid = section_end >= 0
            while is_valid and offset < section_end:
                entry_start, entry_end = _read_field(data, offset, section_end, FIELD_1_TAG)
                key_start, key_end = _read_field(data, entry_start, entry_end, FIELD_1_TAG)
                offset = entry_end
                is_valid = key_end >= 0
                if is_valid:
                    value_start, value_end = _read_field(data, key_end, entry_end, FIELD_2_TAG)
                    slot = _find_slot(
                        data, key_start, key_end, section_tag, keys, table, hash_slots
                    )
                    feature = hash_slots[slot]
                    is_valid = value_end == entry_end and (feature >= 0 or not is_strict)
                    if is_valid and feature >= 0:
                        table[feature, _LAST_ROW] = row
                        table[feature, _VALUE_END] = value_end
                        # The entry's value field itself is the one step of a context feature.
                        table[feature, _VALUE_START] = (
                            value_start if section_tag == FEATURE_LISTS_TAG else key_end
                        )

        for feature in range(len(table)):
            # The fast paths for a single number.
            if table[feature, IS_SCALAR] != 0:
                value_start, value_end = table[feature, _VALUE_START], table[feature, _VALUE_END]
                kind = table[feature, KIND]
                if table[feature, _LAST_ROW] == row and _copy_scalar(
                    data, value_start, value_end, kind, table[feature, VALUES_ADDRESS], row
                ):
                    continue
                table[feature, VALUES_USED] = row * (4 if kind == FLOAT else 8)
            elif table[feature, MAY_BE_SCALAR] != 0 and table[feature, _LAST_ROW] == row:
                if _append_scalar(data, table, feature, row, row_count):
                    continue

            # The general path: each step has a list, and each list has fields with the items.
            kind = table[feature, KIND]
            is_list = table[feature, SECTION_TAG] == FEATURE_LISTS_TAG
            state = ABSENT
            output = view_bytes(table[feature, VALUES_ADDRESS], table[feature, VALUES_CAPACITY])
            output_size = table[feature, VALUES_USED]
            item_count = table[feature, ITEMS_USED]
            step_end = value_end = 0
            if is_valid and table[feature, _LAST_ROW] == row:
                step_end, value_end = table[feature, _VALUE_START], table[feature, _VALUE_END]
                state = PRESENT if is_list else UNTYPED
            while is_valid and step_end < value_end:
                step_tag = FIELD_1_TAG if is_list else FIELD_2_TAG
                offset, step_end = _read_field(data, step_end, value_end, step_tag)
                is_valid = step_end >= 0
                first_item = item_count
                if offset < step_end:
                    list_tag = kind << 3 | LENGTH_DELIMITED
                    offset, list_end = _read_field(data, offset, step_end, list_tag)
                    is_valid = list_end == step_end
                    state = PRESENT
                while is_valid and offset < step_end:
                    start, offset = _read_field(data, offset, step_end, FIELD_1_TAG)
                    size = offset - start
                    if kind == BYTES:
                        is_valid = offset >= 0 and (
                            table[feature, ITEM_SIZE] < 0 or size == table[feature, ITEM_SIZE]
                        )
                    else:
                        is_valid = offset == step_end and (kind == INT64 or size & 3 == 0)
                    if is_valid and kind == INT64:
                        new_size = _decode_varints(data, start, offset, output, output_size)
                        is_valid = new_size >= 0
                        if is_valid:
                            item_count += (new_size - output_size) >> 3
                            output_size = new_size
                    elif is_valid:
                        if output_size + size <= len(output):
                            if size == 4:
                                store_u32(output, output_size, load_u32(data, start))
                            else:
                                copy_bytes(output, output_size, data, start, size)
                        item_count += size >> 2 if kind == FLOAT else 1
                        output_size += size
                        if item_count <= table[feature, ITEMS_CAPACITY] and item_count > 0:
                            address = table[feature, ITEM_OFFSETS_ADDRESS] + 8 * item_count
                            store_i64(view_bytes(address, 8), 0, output_size)
                if state == PRESENT and table[feature, ITEMS_PER_STEP] >= 0:
                    is_valid = (
                        is_valid and item_count - first_item == table[feature, ITEMS_PER_STEP]
                    )
                if is_list:
                    table[feature, STEPS_USED] += 1
                    step_count = table[feature, STEPS_USED]
                    if step_count <= table[feature, STEPS_CAPACITY]:
                        address = table[feature, STEP_OFFSETS_ADDRESS] + 8 * step_count
                        store_i64(view_bytes(address, 8), 0, item_count)
            is_valid = is_valid and (state == PRESENT or table[feature, IS_OPTIONAL] != 0)
            table[feature, VALUES_USED] = output_size
            table[feature, ITEMS_USED] = item_count
            if table[feature, ROW_OFFSETS_ADDRESS] != 0:
                row_offsets = view_bytes(table[feature, ROW_OFFSETS_ADDRESS], 8 * row_count + 8)
                row_end = table[feature, STEPS_USED] if is_list else item_count
                store_i64(row_offsets, 8 * row + 8, row_end)
                store_u8(view_bytes(table[feature, STATES_ADDRESS], row_count), row, state)
        store_u8(is_row_invalid, row, 0 if is_valid else 1)
        invalid_count += 0 if is_valid else 1
    return invalid_count


@inline_function
def _read_field(data: Bytes, offset: int, max_end: int, expected_tag: int) -> tuple[int, int]:
    """Return the start and end of the content of the length-delimited field at `offset`.

    The end is -1 if the field has another tag, or ends after `max_end`.
    """
    size = load_u8(data, offset + 1)
    start = offset + 2
    if size > 127:
        byte = size
        size &= 127
        shift = 7
        while byte > 127 and shift < 35:
            byte = load_u8(data, start)
            size |= (byte & 127) << shift
            start += 1
            shift += 7
        if byte > 127:
            return start, -1
    end = start + size
    return start, end if load_u8(data, offset) == expected_tag and end <= max_end else -1


@inline_function
def _load_key_word(data: Bytes, offset: int, end: int) -> int:
    """Return the eight bytes at `offset`, with zeros in place of those from `end` on."""
    return load_i64(data, offset) & shift_right(-1, 64 - 8 * min(end - offset, 8))


@inline_function
def _hash_key(data: Bytes, start: int, end: int) -> int:
    value = end - start
    while start < end:
        value = (value ^ _load_key_word(data, start, end)) * -0x61C8864680B583EB
        value ^= shift_right(value, 32)
        start += 8
    return value


@inline_function
def _find_slot(
    data: Bytes, start: int, end: int, section_tag: int, keys: Bytes, table: FeatureTable,
    hash_slots: Ints,
) -> int:  # fmt: skip
    """Return the hash slot of the key `data[start:end]`, or the empty slot where it belongs.

    A slot holds a row of `table`, or -1. Collisions are resolved by linear probing.
    """
    mask = len(hash_slots) - 1
    slot = shift_right(_hash_key(data, start, end), 16) & mask
    while hash_slots[slot] >= 0:
        feature = hash_slots[slot]
        if table[feature, KEY_SIZE] == end - start and table[feature, SECTION_TAG] == section_tag:
            offset = start
            delta = table[feature, KEY_OFFSET] - start  # from `data` to `keys`
            while offset < end and (
                _load_key_word(data, offset, end)
                == _load_key_word(keys, offset + delta, end + delta)
            ):
                offset += 8
            if offset >= end:
                break
        slot = (slot + 1) & mask
    return slot


@inline_function
def _decode_varint_word(word: int) -> int:
    """Return the low 56 bits of the varint that `word` starts with, ignoring any bytes after it."""
    end_bits = ~word & CONTINUATION_BITS
    word &= end_bits ^ (end_bits - 1)
    # Compact eight groups of 7 bits.
    word = word & 0x7F007F007F007F | (word & 0x7F007F007F007F00) >> 1
    word = word & 0x3FFF00003FFF | (word & 0x3FFF00003FFF0000) >> 2
    return word & 0xFFFFFFF | (word & 0xFFFFFFF00000000) >> 4


@inline_function
def _decode_varints(data: Bytes, offset: int, end: int, output: Buffer, output_size: int) -> int:
    """Append the varints in `data[offset:end]` to `output` as int64, while they fit.

    Return the new `output_size`, or -1 if a varint is malformed. The ends of the varints are found
    64 bytes at a time, which avoids a branch for each byte.
    """
    while offset < end:
        # The bulk path copies the raw bytes of each varint, then decodes them in a vectorized loop.
        bulk_start = output_size
        while end - offset >= 64 and output_size + 512 <= len(output):
            end_mask = find_varint_ends(data, offset)
            # Eight consecutive continuation bytes mean that a varint does not fit in one word.
            continuations = ~end_mask & (~end_mask << 1)
            continuations &= continuations << 2
            if continuations & (continuations << 4) != 0:
                break
            start_mask = end_mask << 1 | 1
            new_size = output_size + 8 * count_ones(end_mask)
            while output_size < new_size:
                for lane in range(8):
                    word = load_i64(data, offset + count_trailing_zeros(start_mask))
                    store_i64(output, output_size + 8 * lane, word)
                    start_mask &= start_mask - 1
                output_size += 64
            offset = offset + 64 - count_leading_zeros(end_mask)
            output_size = new_size
        for i in range((output_size - bulk_start) >> 3):
            word = load_i64(output, bulk_start + 8 * i)
            store_i64(output, bulk_start + 8 * i, _decode_varint_word(word))

        # The scalar path decodes the varints that end in the next 64 bytes.
        first_possible_end = offset + 1
        end_mask = 0
        if offset < end:
            end_mask = find_varint_ends(data, offset) & shift_right(-1, 64 - min(end - offset, 64))
        if end_mask == 0 and offset < end:
            return -1
        while end_mask != 0:
            varint_end = first_possible_end + count_trailing_zeros(end_mask)
            size = varint_end - offset
            value = _decode_varint_word(load_i64(data, offset))
            if size > 8:
                if size > MAX_VARINT_SIZE:
                    return -1
                ninth_byte = load_u8(data, offset + 8) & 127
                sign_bit = load_u8(data, offset + 9) & (size - 9)  # 0 without a tenth byte
                value |= ninth_byte << 56 | sign_bit << 63
            if output_size < len(output):
                store_i64(output, output_size, value)
            offset = varint_end
            output_size += 8
            end_mask &= end_mask - 1
    return output_size


@inline_function
def _copy_scalar(
    data: Bytes, start: int, end: int, kind: int, values_address: int, item_index: int
) -> bool:
    """Store the feature `data[start:end]`. Return False unless it is one number of up to 8 bytes.

    Tabular data consists mostly of these, and one comparison validates their three field headers.
    """
    size = end - start - 6
    word = load_i64(data, start + 6)
    expected_headers = _SCALAR_HEADERS + (kind << 19) + size * _SCALAR_HEADERS_PER_BYTE
    if load_i64(data, start) & 0xFFFFFFFFFFFF != expected_headers:
        return False
    if kind == FLOAT:
        store_u32(view_bytes(values_address + 4 * item_index, 4), 0, word)
        return size == 4
    store_i64(view_bytes(values_address + 8 * item_index, 8), 0, _decode_varint_word(word))
    return count_trailing_zeros(~word & CONTINUATION_BITS) == 8 * size - 1


@inline_function
def _append_scalar(
    data: Bytes, table: FeatureTable, feature: int, row: int, row_count: int
) -> bool:
    """Apply `_copy_scalar` to an optional or variable-length feature, and update its offsets."""
    kind = table[feature, KIND]
    item_count = table[feature, ITEMS_USED]
    output_size = table[feature, VALUES_USED]
    if output_size + 8 > table[feature, VALUES_CAPACITY]:
        return False
    start, end = table[feature, _VALUE_START], table[feature, _VALUE_END]
    if not _copy_scalar(data, start, end, kind, table[feature, VALUES_ADDRESS], item_count):
        return False
    table[feature, VALUES_USED] = output_size + (4 if kind == FLOAT else 8)
    table[feature, ITEMS_USED] = item_count + 1
    row_offsets = view_bytes(table[feature, ROW_OFFSETS_ADDRESS], 8 * row_count + 8)
    store_i64(row_offsets, 8 * row + 8, item_count + 1)
    store_u8(view_bytes(table[feature, STATES_ADDRESS], row_count), row, PRESENT)
    return True
