"""The stage of pack(), which fills fixed-length rows with documents, by first-fit decreasing.

A *piece* is the part of a document that goes into one row. A document has several pieces only with
too_long="split".
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import get_args

import numpy as np

from recordio.arguments import validate_choice, validate_integer
from recordio.errors import DataError, UsageError
from recordio.features.columns.casting import cast_checked
from recordio.features.columns.containers import Columns, Ragged, as_ragged
from recordio.features.columns.indexing import compute_offsets, select_spans
from recordio.formatting import format_name_list
from recordio.kernels.packing import LengthTable, copy_spans, fill_segment_ids, pack_first_fit
from recordio.pipeline.core.composite_jobs import GroupingJob
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.job import Job
from recordio.pipeline.core.properties import StageProperties
from recordio.pipeline.core.results import Result, Table
from recordio.pipeline.core.source import ReadOptions
from recordio.pipeline.core.stage import Stage
from recordio.pipeline.data_dependent.base import DataDependentStage
from recordio.pipeline.data_dependent.element_values import get_value_lengths, get_values
from recordio.pipeline.indexing.output_index import Metadata, OutputIndex
from recordio.pipeline.indexing.verification import check_member_sizes
from recordio.system.buffer_pool import BufferPool
from recordio.types import Array, Element, Ints, TooLong

# The columns of a piece's details: its index within its document, then its length in each key.
_PIECE_INDEX, _FIRST_LENGTH = range(2)
_OUTPUT_KEY_SUFFIXES = "", "_segment_ids", "_positions"
_MIN_DEFAULT_WINDOW = 1024
_MAX_DEFAULT_WINDOW = 8192


@dataclass(frozen=True, eq=False)
class Pack(DataDependentStage):
    """Packs each `window` consecutive documents independently of the others.

    The metadata of a document is its length in each key. The output index has a member for each
    piece, and the array "details" has a row for each member.
    """

    keys: tuple[str, ...]
    row_lengths: tuple[int, ...]  # for each key
    too_long: TooLong
    padding_values: tuple[float, ...]  # for each key
    window: int
    # For each key, a pool for each of its output columns. Copies of the stage share them.
    buffer_pools: list[list[BufferPool]] = field(default_factory=list)

    method_name = "pack"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.buffer_pools:
            self.buffer_pools.extend(
                [BufferPool() for _ in _OUTPUT_KEY_SUFFIXES] for _ in self.keys
            )

    def compute_properties(self) -> StageProperties:
        return super().compute_properties().with_elements(is_mapped=True)

    @property
    def fixed_chunk_size(self) -> int:
        # After another data-dependent stage, a segment may have a few documents more than one
        # window. They would pack poorly as a chunk of their own.
        has_variable_length = self.segment_output_index and any(
            isinstance(stage, DataDependentStage) for stage in self.parent.list_stages()
        )
        return 4 * self.window if has_variable_length else self.window

    @property
    def min_segment_length(self) -> int:
        return self.window

    @property
    def splits_inputs(self) -> bool:
        return self.too_long == "split"

    def get_scanned_keys(self) -> set[str]:
        return set(self.keys)

    def extract_metadata(self, context: ExecutionContext, job: Job, result: Result) -> Metadata:
        lengths = np.column_stack([get_value_lengths(result, key, "pack") for key in self.keys])
        is_too_long = lengths > self.row_lengths
        if result.skipped_mask is not None:
            is_too_long[result.skipped_mask] = False
        if self.too_long == "error" and is_too_long.any():
            row, key_index = np.argwhere(is_too_long)[0].tolist()
            origin = job.slice_rows(row, row + 1).describe_origin()
            raise DataError(
                f"pack(): {self.keys[key_index]!r} has {lengths[row, key_index]:,} values in "
                f"{origin}, but the row length is {self.row_lengths[key_index]:,}. Pass "
                "too_long='split' or too_long='cut'.",
                kind="feature",
            )
        return lengths

    def count_uses(self, metadata: Metadata) -> Ints:
        piece_counts: Ints = (-(-metadata // self.row_lengths)).max(1)
        return piece_counts if self.splits_inputs else np.minimum(piece_counts, 1)

    def compute_piece_lengths(
        self, document_lengths: LengthTable, piece_indices: Ints
    ) -> LengthTable:
        """Return the lengths of piece `piece_indices[i]` of the document in row `i`."""
        row_lengths = np.array(self.row_lengths)
        remaining_lengths = document_lengths - piece_indices[:, None] * row_lengths
        return np.asarray(np.clip(remaining_lengths, 0, row_lengths))

    def update_index(self, index: OutputIndex, metadata: Metadata, use_counts: Ints) -> None:
        document_indices = np.repeat(np.arange(len(use_counts)), use_counts)  # for each piece
        first_pieces = compute_offsets(use_counts)[document_indices]
        piece_indices = np.arange(len(document_indices)) - first_pieces
        piece_lengths = self.compute_piece_lengths(metadata[document_indices], piece_indices)
        rows = self._assign_rows(piece_lengths)
        order = np.argsort(rows, kind="stable")
        index.append_groups(index.input_count + document_indices[order], np.bincount(rows))
        index.append_values("details", np.column_stack((piece_indices, piece_lengths))[order])

    def _assign_rows(self, piece_lengths: LengthTable) -> Ints:
        """Return the output row of each piece, counted from 0."""
        piece_count = len(piece_lengths)
        longest_first = np.argsort(-(piece_lengths / self.row_lengths).max(1), kind="stable")
        min_lengths = piece_lengths.min(0, initial=1 << 40)
        capacities = np.tile(self.row_lengths, (piece_count, 1))
        first_fit_rows = np.empty(piece_count, np.int64)
        pack_first_fit(piece_lengths[longest_first], min_lengths, capacities, first_fit_rows)
        # Sort the rows by the input position of their longest piece. In first-fit order, the
        # documents would become shorter from row to row.
        _, first_indices = np.unique(first_fit_rows, return_index=True)
        row_ranks = np.argsort(np.argsort(longest_first[first_indices]))
        rows = np.empty(piece_count, np.int64)
        rows[longest_first] = row_ranks[first_fit_rows]
        return rows

    def get_members(self, index: OutputIndex, start: int, stop: int) -> tuple[Ints, Ints]:
        return index.get_group_members(start, stop)

    def plan_outputs(
        self,
        context: ExecutionContext,
        epoch_key: int,
        index: OutputIndex,
        positions: Ints,
        read_options: ReadOptions,
    ) -> Job:
        all_members = index["members"]
        member_indices, bounds = select_spans(index["bounds"], positions)
        inputs, member_rows, use_counts = np.unique(
            all_members[member_indices], return_inverse=True, return_counts=True
        )
        keys = self.get_scanned_keys() if self.parent.properties.yields_source_records else None
        read_options = read_options._replace(defers_images=False, required_keys=keys)

        stop = index["bounds"][positions.max() + 1]
        distance = 2 * self.fixed_chunk_size
        earlier_members = all_members[max(stop - distance, 0) : stop]
        later_members = all_members[stop : stop + distance]
        self.reserve_pending_inputs(
            context, epoch_key, inputs, earlier_members, later_members, read_options
        )

        inner = self.plan_inputs(context, epoch_key, index, inputs, read_options, use_counts)
        details = index["details"].reshape(len(all_members), -1)[member_indices]
        return _PackJob(
            inner, member_rows, bounds, details, has_seed_independent_lengths=False, stage=self
        )

    def describe(self) -> str:
        pairs = zip(self.keys, self.row_lengths, strict=True)
        lengths = ", ".join(f"{key}={length}" for key, length in pairs)
        return f"pack({lengths}, {self.too_long}, window={self.window})"


@dataclass
class _PackJob(GroupingJob):
    """Copies pieces into rows. Each member is one piece."""

    stage: Pack

    def execute(self, context: ExecutionContext) -> Result:
        stage = self.stage
        result = self.inner.execute(context)
        input_columns = [_to_ragged(key, get_values(result, key, "pack")) for key in stage.keys]
        lengths = np.column_stack([column.lengths for column in input_columns])[self.member_rows]
        piece_lengths = stage.compute_piece_lengths(lengths, self.member_details[:, _PIECE_INDEX])
        check_member_sizes(self, piece_lengths, "pack")
        columns: Columns = {}
        for key_index, key in enumerate(stage.keys):
            arrays = self._pack_column(key_index, input_columns[key_index])
            for suffix, array in zip(_OUTPUT_KEY_SUFFIXES, arrays, strict=True):
                columns[f"{key}{suffix}"] = array
        return Table(columns, len(self))

    def _pack_column(self, key_index: int, documents: Ragged) -> tuple[Array, Array, Array]:
        """Return the packed tokens, segment ids and positions of one key."""
        values = np.ascontiguousarray(documents.values)
        row_length = self.stage.row_lengths[key_index]
        shape = len(self), row_length
        token_shape = values.shape[1:]

        # These arrays have an item for each piece. Lengths and starts count tokens.
        lengths = np.ascontiguousarray(self.member_details[:, _FIRST_LENGTH + key_index])
        rows = np.repeat(np.arange(len(self)), np.diff(self.bounds))
        first_pieces = self.bounds[rows]
        offsets = compute_offsets(lengths)
        target_starts = rows * row_length + offsets[:-1] - offsets[first_pieces]
        source_starts = documents.offsets[self.member_rows]
        source_starts = source_starts + self.member_details[:, _PIECE_INDEX] * row_length
        source_starts *= lengths > 0  # an empty piece may start beyond the end of `values`

        token_count = len(self) * row_length
        values_per_token = math.prod(token_shape)
        token_pool, segment_id_pool, position_pool = self.stage.buffer_pools[key_index]
        tokens = token_pool.allocate_array(token_count * values_per_token, values.dtype)
        segment_ids = segment_id_pool.allocate_array(token_count, np.int32)
        positions = position_pool.allocate_array(token_count, np.int32)
        self._fill_padding(tokens, key_index)
        segment_ids[:] = positions[:] = 0

        token_bytes = values_per_token * values.itemsize
        copy_spans(
            values.reshape(-1).view(np.uint8),
            source_starts * token_bytes,
            lengths * token_bytes,
            tokens.view(np.uint8),
            target_starts * token_bytes,
        )
        piece_ids = np.arange(len(rows)) - first_pieces + 1
        fill_segment_ids(
            target_starts, lengths, piece_ids, segment_ids.view(np.uint8), positions.view(np.uint8)
        )
        tokens = tokens.reshape(*shape, *token_shape)
        return tokens, segment_ids.reshape(shape), positions.reshape(shape)

    def _fill_padding(self, tokens: Array, key_index: int) -> None:
        value = self.stage.padding_values[key_index]
        try:
            tokens.fill(cast_checked(value, tokens.dtype.name))
        except (UsageError, OverflowError):
            raise UsageError(
                f"pack(): value must be representable as {tokens.dtype}, the dtype of "
                f"{self.stage.keys[key_index]!r}; got {value!r}."
            ) from None


def _to_ragged(key: str, documents: Element) -> Ragged:
    """Return the column or list `documents` as a `Ragged`, or raise unless it is numeric."""
    if isinstance(documents, Ragged):
        column = documents
    elif isinstance(documents, np.ndarray):
        column = as_ragged(documents)
    else:
        # NumPy would convert an empty list to float64.
        dtypes = (None if len(row) or hasattr(row, "dtype") else np.int64 for row in documents)
        column = Ragged.from_rows([*map(np.asarray, documents, dtypes)])
    if not isinstance(column.values, np.ndarray) or column.values.dtype.kind not in "iubf":
        raise UsageError(
            f"pack(): the values of {key!r} must be numbers. Tokenize them with map()."
        )
    return column


def create_pack_factory(
    lengths: Mapping[str, int],
    too_long: TooLong,
    value: float | Mapping[str, float],
    window: int | None,
) -> Callable[[Stage], Pack]:
    """Validate the arguments of pack(), and return a function that adds its stage."""
    if not isinstance(lengths, Mapping) or not lengths:
        raise UsageError(
            "lengths must be a dict with the row length of each key, as in "
            f"pack({{'tokens': 2048}}); got {lengths!r:.60}."
        )
    validate_choice("too_long", too_long, *get_args(TooLong))
    keys = tuple(lengths)
    row_lengths = tuple(validate_integer(f"lengths[{key!r}]", lengths[key], 1) for key in keys)
    if not isinstance(value, Mapping):
        padding_values = (value,) * len(keys)
    elif unknown_keys := value.keys() - set(keys):
        raise UsageError(
            f"value has keys that are not in lengths: {format_name_list(sorted(unknown_keys))}."
        )
    else:
        padding_values = tuple(value.get(key, 0) for key in keys)
    if window is None:
        window_size = min(max(max(row_lengths) // 2, _MIN_DEFAULT_WINDOW), _MAX_DEFAULT_WINDOW)
    else:
        window_size = validate_integer("window", window, 1)
    return lambda parent: Pack(parent, keys, row_lengths, too_long, padding_values, window_size)
