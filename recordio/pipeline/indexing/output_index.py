"""The index that a data-dependent stage builds for one epoch of its input."""

from array import array
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from recordio.kernels.permutation import hash_integers
from recordio.types import Array, Ints, IntTable

# A row for each scanned input. Each stage defines its columns, in `extract_metadata`.
Metadata: TypeAlias = IntTable

# The inputs that are scanned again to detect a nondeterministic function: the first 50, then
# positions that grow by 2% each. That is about 550 of a million. `np.unique` would import
# `numpy.ma`, which slows startup.
_SAMPLE_POSITIONS = np.array(sorted(set(np.geomspace(1, 2**40, 1400).astype(np.int64)))) - 1
_MAX_OUTPUTS_PER_HASH_CHUNK = 1 << 18


class _HashedPrefix(NamedTuple):
    """The checksum of the first `output_count` outputs, and the number of inputs that they span."""

    output_count: int = 0
    checksum: int = 0
    input_count: int = 0


class OutputIndex:
    """Maps output positions to the first `input_count` input positions of one epoch.

    The stage stores the mapping in named, append-only arrays of integers. The inputs that one
    output uses are called its members.

    `predicate_state` is a hash of the state that the predicates had before the first input.
    """

    def __init__(self, predicate_state: bytes = b"") -> None:
        self.predicate_state = predicate_state
        self.input_count = 0
        self.output_count = 0
        self.input_count_at_last_output = 0
        self.is_complete = False
        self.element_bytes = 1  # the size of one input, in the most recently cached chunk
        self.stage_state: Any = None  # carried by the stage from one chunk of a scan to the next
        self.sample_count = 0
        self.checked_sample_count = 0
        self._arrays: dict[str, array[int]] = {}
        self._metadata_width = 1
        self._hashed_prefix = _HashedPrefix()

    def append_values(self, name: str, values: Array) -> None:
        """Append the flattened `values` to the array `name`, which is created on first use."""
        self._arrays.setdefault(name, array("q")).frombytes(values.astype(np.int64).tobytes())

    def __getitem__(self, name: str) -> Ints:
        """Return a view of the array `name`. Appending raises `BufferError` while a view exists."""
        return np.frombuffer(self._arrays[name], np.int64)

    def has_equal_outputs(self, other: "OutputIndex") -> bool:
        return self._arrays == other._arrays

    def append_groups(self, members: Ints, member_counts: Ints) -> None:
        """Add an output for each of `member_counts`, which divide the input positions `members`.

        The members of output `i` are then `self["members"][bounds[i]:bounds[i + 1]]`, where
        `bounds` is `self["bounds"]`.
        """
        bounds = self._arrays.setdefault("bounds", array("q", [0]))
        self.append_values("bounds", bounds[-1] + member_counts.cumsum())
        self.append_values("members", members)
        self.output_count += len(member_counts)

    def get_group_members(self, start: int, stop: int) -> tuple[Ints, Ints]:
        """Implement a stage's `get_members` for the outputs that `append_groups` has added."""
        bounds = self["bounds"][start : stop + 1]
        output_positions = np.repeat(np.arange(start, stop), np.diff(bounds))
        return self["members"][bounds[0] : bounds[-1]], output_positions

    def append_metadata(self, metadata: Metadata, stores_all_rows: bool) -> None:
        """Store the sampled rows of the next inputs' `metadata`, and optionally all of its rows."""
        sample_count = int(_SAMPLE_POSITIONS.searchsorted(self.input_count + len(metadata)))
        sampled_rows = _SAMPLE_POSITIONS[self.sample_count : sample_count] - self.input_count
        self.append_values("samples", metadata[sampled_rows])
        self.sample_count = sample_count
        self._metadata_width = metadata.shape[1]
        if stores_all_rows:
            self.append_values("metadata", metadata)

    def get_metadata(self, positions: Ints) -> Metadata:
        """Return the metadata of the inputs at `positions`. All rows must have been stored."""
        return self["metadata"].reshape(-1, self._metadata_width)[positions]

    def get_unchecked_samples(self, max_position: int) -> tuple[Ints, Metadata]:
        """Return the positions and metadata of the unchecked samples below `max_position`."""
        stop = min(self.sample_count, int(_SAMPLE_POSITIONS.searchsorted(max_position)))
        rows = np.arange(self.checked_sample_count, stop)
        return _SAMPLE_POSITIONS[rows], self["samples"].reshape(-1, self._metadata_width)[rows]

    def hash_outputs(
        self, counts: Ints, get_members: Callable[[int, int], tuple[Ints, Ints]]
    ) -> tuple[Ints, Ints]:
        """Return a checksum of the first `count` outputs' members, and the number of inputs that
        those span, for each of the sorted `counts`. Checkpoints store the checksums.

        `get_members(start, stop)` is the stage's method. Hashing resumes from the previous call.
        """
        prefix = self._hashed_prefix
        if prefix.output_count > counts[0]:
            prefix = _HashedPrefix()
        checksums = np.full(len(counts), prefix.checksum)
        input_counts = np.full(len(counts), prefix.input_count)
        while (start := prefix.output_count) < counts[-1]:
            stop = min(start + _MAX_OUTPUTS_PER_HASH_CHUNK, int(counts[-1]))
            members, output_positions = get_members(start, stop)
            member_hashes = hash_integers(0, hash_integers(0, members) ^ output_positions)
            running_checksums = np.bitwise_xor.accumulate(member_hashes) ^ prefix.checksum
            running_counts = np.maximum(np.maximum.accumulate(members) + 1, prefix.input_count)
            is_pending = counts > start
            last_members = output_positions.searchsorted(counts[is_pending]) - 1
            checksums[is_pending] = running_checksums[last_members]
            input_counts[is_pending] = running_counts[last_members]
            prefix = _HashedPrefix(stop, int(running_checksums[-1]), int(running_counts[-1]))
        self._hashed_prefix = _HashedPrefix(int(counts[0]), int(checksums[0]), int(input_counts[0]))
        return checksums, input_counts
