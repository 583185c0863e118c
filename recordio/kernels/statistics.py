"""Kernels for `inspect` and `validate`: statistics of parsed columns, and content hashes."""

from __future__ import annotations

import math

from recordio.kernels.compiler.intrinsics import compute_crc32c, load_i64, load_u8
from recordio.kernels.compiler.jit import kernel
from recordio.kernels.permutation import hash_integer
from recordio.kernels.records.example_parsing import ABSENT, PRESENT, UNTYPED
from recordio.types import Bytes, Floats, Ints, ReadOnlyInts

_INT64_MAX = 2**63 - 1


@kernel
def summarize_rows(
    states: Bytes, row_offsets: ReadOnlyInts, has_any_key: Ints
) -> tuple[int, int, int, int]:
    """Return the counts of present and untyped rows, and the min and max length of present rows.

    Also set `has_any_key[row]` to 1 for each row that is not absent.
    """
    present_count = untyped_count = 0
    min_length, max_length = _INT64_MAX, 0
    for row in range(len(states)):
        state = load_u8(states, row)
        length = row_offsets[row + 1] - row_offsets[row]
        present_count += state == PRESENT
        untyped_count += state == UNTYPED
        min_length = min(min_length, length if state == PRESENT else _INT64_MAX)
        max_length = max(max_length, length)
        has_any_key[row] |= state != ABSENT
    return present_count, untyped_count, min_length, max_length


@kernel
def compute_int_range(values: ReadOnlyInts) -> tuple[int, int, int]:
    """Return the minimum, the maximum and the count of `values`."""
    minimum, maximum = _INT64_MAX, -_INT64_MAX - 1
    for i in range(len(values)):
        minimum, maximum = min(minimum, values[i]), max(maximum, values[i])
    return minimum, maximum, len(values)


@kernel
def compute_float_range(values: Floats) -> tuple[float, float, int]:
    """Return the minimum, the maximum and the count of the finite items of `values`."""
    minimum, maximum = math.inf, -math.inf
    finite_count = 0
    for value in values:
        if math.isfinite(value):
            minimum = value if value < minimum else minimum
            maximum = value if value > maximum else maximum
            finite_count += 1
    return minimum, maximum, finite_count


@kernel
def hash_spans(data: Bytes, starts: ReadOnlyInts, stops: ReadOnlyInts, hashes: Ints) -> None:
    """Set `hashes[i]` to a 64-bit hash of `data[starts[i] : stops[i]]`.

    Deduplication drops records without comparing their bytes, so every word is fully mixed.
    """
    for span in range(len(starts)):
        offset, stop = starts[span], stops[span]
        # Four independent lanes, which the CPU can pipeline.
        lane0 = compute_crc32c(data, offset, stop)
        lane1 = stop - offset
        lane2 = lane3 = 0
        while stop - offset >= 32:
            lane0 = hash_integer(lane0, load_i64(data, offset))
            lane1 = hash_integer(lane1, load_i64(data, offset + 8))
            lane2 = hash_integer(lane2, load_i64(data, offset + 16))
            lane3 = hash_integer(lane3, load_i64(data, offset + 24))
            offset += 32
        while stop - offset >= 8:
            lane1 = hash_integer(lane1, load_i64(data, offset))
            offset += 8
        last_bytes = 0
        for i in range(offset, stop):
            last_bytes = last_bytes << 8 | load_u8(data, i)
        combined = hash_integer(hash_integer(0, lane0), lane1)
        combined = hash_integer(hash_integer(combined, lane2), lane3)
        # `hash_integer` returns 63 bits, so the top bit comes from a lane.
        hashes[span] = hash_integer(combined, last_bytes) | lane0 << 63
