"""Scans every record once, for `validate`, `inspect`, `export` and `reshard`."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from recordio.analysis import content_checks
from recordio.analysis.content_checks import DeclaredSchema
from recordio.analysis.duplicates import hash_records
from recordio.analysis.key_stats import KeyStats, merge_ranges
from recordio.analysis.problems import MAX_PROBLEM_COUNT, ProblemCollector, describe_corrupt_range
from recordio.analysis.profiles import MAX_KEY_COUNT, BlockHashes, DatasetProfile, ShardProfile
from recordio.concurrency.task_runner import TaskContext, run_tasks
from recordio.concurrency.thread_pool import map_in_order
from recordio.errors import DataError, Location
from recordio.features.columns.errors import RowError
from recordio.features.columns.indexing import compute_offsets
from recordio.features.columns.parser import ParsedColumn, get_payload
from recordio.features.key_roles import KeyRoles, is_image_key
from recordio.features.schema_inference import SchemaInferrer
from recordio.features.specs.arrays import Raw
from recordio.format.example_decoder import decode_sequence_example, get_feature_kind
from recordio.format.scanner import FrameBlock
from recordio.format.stream_buffer import DEFAULT_READ_SIZE
from recordio.kernels.records.framing import FRAME_OVERHEAD
from recordio.kernels.records.protobuf_wire import FLOAT, NO_KIND
from recordio.shards.discovery.shard_search import ShardSet
from recordio.shards.shard import Shard
from recordio.types import Ints

# Parsed blocks are large, because each key of each block has a fixed cost in Python.
_PARSED_BLOCK_BYTES = 4 << 20
# A TensorBoard Event message starts with its time, as a double.
_EVENT_PATTERN = re.compile(rb"\x09.{8}([\x10\x1a\x22\x2a\x32\x3a\x42\x4a]|\Z)", re.S)


@dataclass(frozen=True)
class ScanOptions:
    """Selects what a scan computes. Every scan verifies the CRCs and counts the records."""

    parse_payloads: bool = True  # collect key statistics; the options below require it
    collect_distributions: bool = False  # sample the values, and count the classes
    schema: DeclaredSchema | None = None  # if set, check the contents and hash the records
    hash_only: bool = False  # skip those checks, and use `schema` only to identify the images
    hash_images: bool = True  # hash a record's only image, and not its payload
    max_problem_count: int | None = MAX_PROBLEM_COUNT


def profile_dataset(
    shard_set: ShardSet,
    options: ScanOptions,
    threads: int | None = None,
    ray: bool | str = False,
) -> DatasetProfile:
    """Scan all shards in parallel. Corruption is reported in the result, and does not raise."""
    problems = ProblemCollector(options.max_problem_count)
    for error in shard_set.errors:
        problems.add_error(error)
    shards = [shard.detach_from_set() for shard in shard_set.shards]
    file_sizes = [shard.file_info.size for shard in shards]
    profile_shard = functools.partial(_profile_shard, options)
    profiles = run_tasks(profile_shard, shards, file_sizes, "Reading", threads=threads, ray=ray)
    return DatasetProfile(profiles, problems)


def _profile_shard(options: ScanOptions, shard: Shard, context: TaskContext) -> ShardProfile:
    return _ShardScanner(shard, options, context).scan_shard()


class _ParsedBlock(NamedTuple):
    """The input of the content checks for one block."""

    block: FrameBlock
    rows: Ints  # the index in `block` of each parsed record; all indices if none was parsed
    columns: dict[str, ParsedColumn]
    roles: KeyRoles
    image_keys: list[str] | None  # None if no record was parsed


class _CheckedBlock(NamedTuple):
    """The result of the content checks for one block."""

    problems: list[tuple[Location, RowError]]
    hashes: BlockHashes
    image_hash_count: int


class _ShardScanner:
    """Builds the profile of one shard. Blocks are parsed in order, and checked in parallel."""

    def __init__(self, shard: Shard, options: ScanOptions, context: TaskContext) -> None:
        self._shard = shard
        self._options = options
        self._context = context
        self._profile = ShardProfile(
            shard.path,
            shard.split,
            shard.file_info.size,
            ProblemCollector(options.max_problem_count),
        )

    def scan_shard(self) -> ShardProfile:
        profile = self._profile
        if not self._options.parse_payloads:
            for _ in self._iter_intact_blocks(DEFAULT_READ_SIZE):
                pass
            return profile

        collector = _StatsCollector(profile, self._options.collect_distributions)
        parsed_blocks = self._parse_blocks(collector)
        for result in map_in_order(self._check_block, parsed_blocks, self._context.thread_count):
            for location, error in result.problems:
                profile.problems.add_problem(*location, error.kind, error.message)
            profile.block_hashes.append(result.hashes)
            profile.image_hash_count += result.image_hash_count
        # A shard without any Example holds another message type, which is not a problem.
        if profile.payload_counts["Example"] or profile.payload_counts["SequenceExample"]:
            profile.problems.merge_problems(collector.parse_problems)
        if self._options.hash_only:  # the statistics would take memory for each shard
            profile.key_stats.clear()
        return profile

    def _iter_intact_blocks(self, read_size: int) -> Iterator[FrameBlock]:
        """Yield the blocks that pass their CRCs, and add all corruption to the profile."""
        shard, profile = self._shard, self._profile
        try:
            profile.compression = shard.compression
            for event in shard.iter_events(recover=True, max_read_size=read_size):
                if isinstance(event, FrameBlock):
                    profile.record_count += len(event)
                    self._context.report_progress(shard.estimate_stored_size(event))
                    yield event
                else:
                    profile.problems.add_problem(**describe_corrupt_range(event, shard.path))
                    self._context.report_progress(0)  # raises if the scan was canceled
        except DataError as error:
            profile.problems.add_error(error)

    def _parse_blocks(self, collector: "_StatsCollector") -> Iterator[_ParsedBlock]:
        """Pass every block to `collector`, and yield it if there is a schema for the checks."""
        schema = self._options.schema
        known_image_keys: set[str] = set()
        for block in self._iter_intact_blocks(_PARSED_BLOCK_BYTES):
            columns, rows = collector.add_block(block)
            if schema is None:
                continue
            if len(rows):
                image_keys = content_checks.detect_image_keys(columns, schema, known_image_keys)
                yield _ParsedBlock(block, rows, columns, collector.roles, image_keys)
            else:
                yield _ParsedBlock(block, np.arange(len(block)), {}, collector.roles, None)

    def _check_block(self, parsed_block: _ParsedBlock) -> _CheckedBlock:
        block, rows, columns, roles, image_keys = parsed_block
        schema = self._options.schema
        assert schema is not None
        feature_list_keys = {key for key in columns if self._profile.key_stats[key].is_feature_list}

        problems = []
        if image_keys is not None and not self._options.hash_only:
            errors = content_checks.find_content_errors(
                columns, feature_list_keys, len(rows), roles, image_keys, schema
            )
            for error in errors:
                location = _locate_row(self._profile.path, block, int(rows[error.row]))
                problems.append((location, error))

        # Without encoded images, raw pixels count as the record's image.
        image_keys = image_keys or [
            key
            for key, spec in schema.features.items()
            if isinstance(spec, Raw) and is_image_key(key) and key in columns
        ]
        image_column = None
        if self._options.hash_images and len(image_keys) == 1 and not feature_list_keys:
            image_column = columns[image_keys[0]]
        hashes, image_hash_count = hash_records(block, rows, image_column)
        hashed_rows = rows if len(rows) < len(block) else None
        block_hashes = BlockHashes(block.first_record, hashed_rows, hashes)
        return _CheckedBlock(problems, block_hashes, image_hash_count)


def _locate_row(path: str, block: FrameBlock, row: int) -> Location:
    return Location(path, block.first_record + row, block.get_frame_offset(row))


class _StatsCollector:
    """Parses a shard's blocks into columns, and adds their statistics to `profile`."""

    def __init__(self, profile: ShardProfile, collect_distributions: bool) -> None:
        self._profile = profile
        self._generator = np.random.default_rng(0) if collect_distributions else None
        self._inferrer = SchemaInferrer(max_key_count=MAX_KEY_COUNT)
        self.roles = KeyRoles.from_keys(())
        self.parse_problems = ProblemCollector(profile.problems.max_count)

    def add_block(self, block: FrameBlock) -> tuple[dict[str, ParsedColumn], Ints]:
        """Return the columns of the records that could be parsed, and their rows in `block`."""
        profile = self._profile
        sizes = np.diff(block.bounds) - FRAME_OVERHEAD
        size_range = [int(sizes.min()), int(sizes.max())]
        profile.payload_size_range = merge_ranges(profile.payload_size_range, size_range)

        columns, rows = self._parse_block(block)

        @functools.cache  # shared by all keys
        def locate_row(row: int) -> Location:
            return _locate_row(profile.path, block, int(rows[row]))

        # Row 0 marks the records that have a feature, and row 1 those that have a feature list.
        presence_flags = np.zeros((2, len(rows)), np.int64)
        label_key = self.roles.label or self.roles.box_label
        for key, column in columns.items():
            layout = self._inferrer.layouts[key]
            stats = profile.key_stats[key]
            flags = presence_flags[int(layout.is_feature_list)]
            stats.add_column(layout.kind, column, locate_row, flags)
            if self._generator:
                stats.sample_values(column.values, self._generator)
                if key == label_key and layout.kind != FLOAT:
                    stats.count_labels(column.values)

        has_features, has_feature_lists = presence_flags.astype(bool)
        profile.payload_counts["SequenceExample"] += int(has_feature_lists.sum())
        profile.payload_counts["Example"] += int((has_features & ~has_feature_lists).sum())
        profile.payload_counts["empty"] += int((~has_features & ~has_feature_lists).sum())
        return columns, rows

    def _parse_block(self, block: FrameBlock) -> tuple[dict[str, ParsedColumn], Ints]:
        columns, rejected_rows = self._inferrer.parse(block.data, block.bounds)
        layouts = self._inferrer.layouts
        key_stats = self._profile.key_stats
        if len(key_stats) < len(layouts):
            for key, layout in layouts.items():
                if key not in key_stats:
                    key_stats[key] = KeyStats(layout.is_feature_list)
            self.roles = KeyRoles.from_keys(layouts)

        rows = np.arange(len(block))
        if rejected_rows:
            for row in rejected_rows:
                self._add_rejected_record(block, int(row))
            rows = np.delete(rows, rejected_rows)
            frames = [block.data[block.bounds[row] : block.bounds[row + 1]] for row in rows]
            data = np.concatenate([block.data[:0], *frames])
            bounds = compute_offsets([len(frame) for frame in frames])
            columns, _ = self._inferrer.parse(data, bounds, max_round_count=0)
        return dict(zip(layouts, columns, strict=True)), rows

    def _add_rejected_record(self, block: FrameBlock, row: int) -> None:
        """Count a record that is not an Example, or in which a key has a new dtype."""
        profile = self._profile
        payload = get_payload(block.data, block.bounds, row)
        location = _locate_row(profile.path, block, row)
        try:
            features, feature_lists = decode_sequence_example(payload)
        except DataError as error:
            payload_type = "TensorBoard event" if _EVENT_PATTERN.match(payload) else "other"
            profile.payload_counts[payload_type] += 1
            message = (
                "This record is not an Example, unlike other records in the file. Its payload "
                f"starts with {payload[:16]!r}."
            )
            self.parse_problems.add_problem(*location, error.kind, message)
            return
        profile.payload_counts["SequenceExample" if feature_lists else "Example"] += 1
        steps_by_key = {key: [values] for key, values in features.items()} | feature_lists
        for key, steps in steps_by_key.items():
            if key in profile.key_stats:
                kind = max(map(get_feature_kind, steps), default=NO_KIND)
                profile.key_stats[key].add_records(kind, 1, [location])
