"""The source of all of a dataset's randomness: stateless hashes of seeds and positions.

Checkpoints depend on these results, so they must never change. Golden tests verify that.
"""

from __future__ import annotations

import hashlib

import numpy as np

from recordio.kernels.compiler.intrinsics import count_leading_zeros, shift_right
from recordio.kernels.compiler.jit import inline_function, kernel
from recordio.types import Ints

_GOLDEN_RATIO = -0x61C8864680B583EB  # 2**64 divided by the golden ratio, as an int64
_FEISTEL_ROUND_COUNT = 6
# Ranges up to this size are permuted by sorting, because a small Feistel network is biased.
_MAX_SORTED_SIZE = 1024


def derive_seed(*components: int | str) -> int:
    """Return a 63-bit seed that depends on all of `components`."""
    digest = hashlib.blake2b(repr(components).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


@inline_function
def hash_integer(seed: int, value: int) -> int:
    """Return a 63-bit hash of `value`, computed with the finalizer of SplitMix64."""
    value = seed + (value + 1) * _GOLDEN_RATIO
    value = (value ^ shift_right(value, 30)) * -0x40A7B892E31B1A47
    value = (value ^ shift_right(value, 27)) * -0x6B2FB644ECCEEE15
    return shift_right(value ^ shift_right(value, 31), 1)


def hash_integers(seed: int, values: Ints) -> Ints:
    """Return a 63-bit hash of each of `values`."""
    result = np.array(values, np.int64)
    _hash_or_permute(result, seed, 0)
    return result


def permute_positions(seed: int, size: int, positions: Ints) -> Ints:
    """Map `positions` through the permutation of `range(size)` that `seed` selects."""
    if size <= _MAX_SORTED_SIZE:
        return np.argsort(hash_integers(seed, np.arange(size)), kind="stable")[positions]
    result = np.array(positions, np.int64)
    _hash_or_permute(result, seed, size)
    return result


@kernel
def _hash_or_permute(values: Ints, seed: int, size: int) -> None:
    """Replace each value with its hash if `size` is 0, or else permute it within `range(size)`."""
    bit_count = 64 - count_leading_zeros(size - 1)
    low_bit_count = bit_count >> 1
    low_mask = (1 << low_bit_count) - 1
    high_mask = (1 << (bit_count - low_bit_count)) - 1
    for i in range(len(values)):
        value = values[i]
        if size == 0:
            value = hash_integer(seed, value)
        while size > 0:  # cycle walking: a result outside the range is permuted again
            low, high = value & low_mask, value >> low_bit_count
            for round_index in range(0, _FEISTEL_ROUND_COUNT, 2):
                high ^= hash_integer(seed, low * 8 + round_index) & high_mask
                low ^= hash_integer(seed, high * 8 + round_index + 1) & low_mask
            value = high << low_bit_count | low
            if value < size:
                break
        values[i] = value


@kernel
def trace_shuffle_buffer(
    seed: int, steps: Ints, slots: Ints, query_by_slot: Ints, input_positions: Ints
) -> None:
    """Set `input_positions[i]` to the position in buffer slot `slots[i]` before step `steps[i]`.

    At step `t`, the buffer yields slot `hash(t) % buffer_size` and refills it with input position
    `t + buffer_size`. Scanning the hashes backward therefore finds the content of any slot.

    `steps` must be sorted, and each (step, slot) query must be unique. A slot of -1 is replaced
    with the slot that its step yields. `query_by_slot` is scratch space with one entry for each
    slot. All entries must be -1, and are -1 again on return.
    """
    buffer_size = len(query_by_slot)
    query = len(steps) - 1
    pending_count = step = 0
    while query >= 0 or (pending_count > 0 and step > 0):
        if pending_count == 0:
            step = steps[query]
        if query >= 0 and steps[query] == step:
            slot = slots[query] if slots[query] >= 0 else hash_integer(seed, step) % buffer_size
            slots[query] = slot
            input_positions[query] = slot  # the initial content, if no earlier step refills it
            query_by_slot[slot] = query
            query -= 1
            pending_count += 1
            continue
        step -= 1
        slot = hash_integer(seed, step) % buffer_size
        if query_by_slot[slot] >= 0:
            input_positions[query_by_slot[slot]] = step + buffer_size
            query_by_slot[slot] = -1
            pending_count -= 1
    for query in range(len(slots)):
        query_by_slot[slots[query]] = -1
