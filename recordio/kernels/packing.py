"""Kernels for sequence packing: assigning sequences to rows, and copying spans of bytes."""

from __future__ import annotations

from typing import TypeAlias

from recordio.kernels.compiler.intrinsics import copy_bytes, store_u32, view_bytes
from recordio.kernels.compiler.jit import kernel
from recordio.types import Buffer, Bytes, Ints, IntTable

# Numbers of values, with one column for each packed feature key.
LengthTable: TypeAlias = IntTable


@kernel
def pack_first_fit(
    lengths: LengthTable, min_lengths: Ints, capacities: LengthTable, row_indices: Ints
) -> int:
    """Assign each sequence to the first row that it fits in every key. Return the row count.

    `lengths` has a row for each sequence, and `min_lengths` is its minimum in each key.
    `capacities` has as many rows, and is updated to the remaining capacity of each output row.
    `row_indices` receives the output row of each sequence.
    """
    key_count = len(min_lengths)
    row_count = first_open_row = 0
    for sequence in range(len(lengths)):
        row = first_open_row
        while True:
            has_capacity, is_full = True, False
            for key in range(key_count):
                has_capacity &= lengths[sequence, key] <= capacities[row, key]
                is_full |= capacities[row, key] < min_lengths[key]
            if has_capacity:
                break
            first_open_row += is_full and row == first_open_row
            row += 1
        for key in range(key_count):
            capacities[row, key] -= lengths[sequence, key]
        row_indices[sequence] = row
        row_count = max(row_count, row + 1)
    return row_count


@kernel
def copy_spans(
    source: Bytes, source_offsets: Ints, sizes: Ints, target: Buffer, target_offsets: Ints
) -> None:
    """Copy `sizes[i]` bytes from `source_offsets[i]` to `target_offsets[i]`, for each `i`."""
    for i in range(len(source_offsets)):
        copy_bytes(target, target_offsets[i], source, source_offsets[i], sizes[i])


@kernel
def copy_rows(addresses: Ints, row_size: int, target: Buffer) -> None:
    """Concatenate the `row_size` bytes at each of `addresses` into `target`."""
    for i in range(len(addresses)):
        copy_bytes(target, i * row_size, view_bytes(addresses[i], row_size), 0, row_size)


@kernel
def fill_segment_ids(
    starts: Ints, lengths: Ints, span_ids: Ints, segment_ids: Buffer, positions: Buffer
) -> None:
    """Fill each span of `segment_ids` with its id, and the same span of `positions` with 0, 1, ...

    Both outputs are int32 arrays viewed as bytes. `starts` and `lengths` count int32 values.
    """
    for span in range(len(starts)):
        start, span_id = starts[span], span_ids[span]
        for i in range(lengths[span]):
            store_u32(segment_ids, 4 * (start + i), span_id)
        for i in range(lengths[span]):
            store_u32(positions, 4 * (start + i), i)
