"""The results of a scan: the profile of one shard, and that of a whole dataset."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from recordio.analysis.key_stats import KeyStats
from recordio.analysis.problems import ProblemCollector, convert_problem_to_error
from recordio.errors import DataError
from recordio.features.schema import infer_spec_from_lengths
from recordio.features.specs.base import Spec
from recordio.formatting import format_count
from recordio.kernels.records.protobuf_wire import BYTES, KIND_NAMES, NO_KIND
from recordio.types import Ints

MAX_KEY_COUNT = 5000  # further keys get no statistics


class BlockHashes(NamedTuple):
    """The 64-bit hashes of the records of one block."""

    first_record: int  # the index in the shard of the block's first record
    rows: Ints | None  # the block's rows that were hashed; None, to save memory, if all were
    hashes: Ints


@dataclass
class ShardProfile:
    """The statistics and problems of one shard."""

    path: str
    split: str | None
    file_size: int
    problems: ProblemCollector
    compression: str | None = None
    record_count: int = 0  # intact records only
    payload_size_range: list[int] = field(default_factory=list)
    payload_counts: Counter[str] = field(default_factory=Counter)  # by type, such as "Example"
    key_stats: dict[str, KeyStats] = field(default_factory=dict)
    block_hashes: list[BlockHashes] = field(default_factory=list)
    image_hash_count: int = 0  # records that were hashed by their image, not by their payload


class DatasetProfile:
    """The merged profiles of all `shards`, whose problems are added to `problems`."""

    def __init__(self, shards: list[ShardProfile], problems: ProblemCollector) -> None:
        self.shards = shards
        self.problems = problems
        self.record_count = sum(shard.record_count for shard in shards)
        self.payload_counts: Counter[str] = Counter()
        key_stats: dict[str, KeyStats] = {}
        for shard in shards:
            problems.merge_problems(shard.problems)
            self.payload_counts.update(+shard.payload_counts)  # + drops counts of zero
            for key, stats in shard.key_stats.items():
                key_stats.setdefault(key, KeyStats(stats.is_feature_list)).merge_stats(stats)
        self.key_stats = dict(sorted(key_stats.items()))
        for key, stats in self.key_stats.items():
            self._report_minority_kinds(key, stats)

    def _report_minority_kinds(self, key: str, stats: KeyStats) -> None:
        """Add a problem for each record in which `key` has another dtype than in most records."""
        record_counts = stats.record_counts_by_kind
        majority_kind = stats.majority_kind
        for kind in record_counts.keys() - {NO_KIND, majority_kind}:
            message = (
                f"{key!r} has dtype {KIND_NAMES[kind]} in this record, but "
                f"{KIND_NAMES[majority_kind]} in "
                f"{format_count(record_counts[majority_kind], 'other record')}."
            )
            locations = stats.locations_by_kind[kind]
            for location in locations:
                self.problems.add_problem(*location, "kind", message)
            self.problems.counts_by_kind["kind"] += record_counts[kind] - len(locations)

    @property
    def example_count(self) -> int:
        """The number of records that parse as an Example or a SequenceExample."""
        return sum(self.payload_counts[name] for name in ("Example", "SequenceExample", "empty"))

    def check_all_examples_valid(self) -> None:
        """Raise `DataError` if the scan found a problem, or a record that is not an Example."""
        if self.problems.entries:
            raise convert_problem_to_error(self.problems.entries[0])
        if self.example_count < self.record_count:
            raise DataError(
                "Some records are not Example messages. Run `recordio inspect` to count them.",
                kind="not_example",
            )

    def infer_features(self) -> dict[str, Spec]:
        """Return specs that read every record without decoding. Keys of mixed dtype are omitted."""
        features: dict[str, Spec] = {}
        for key, stats in self.key_stats.items():
            if len(stats.record_counts_by_kind.keys() - {NO_KIND}) > 1:
                continue
            kind = stats.majority_kind
            if stats.is_feature_list:
                lengths = stats.step_length_range
            elif stats.record_counts_by_kind[kind] < self.example_count:  # some records lack it
                lengths = [0, *stats.length_range]
            else:
                lengths = stats.length_range
            features[key] = infer_spec_from_lengths(kind or BYTES, lengths, stats.is_feature_list)
        return features
