"""Builds the report of `inspect` from a dataset's profile."""

import math
from collections import Counter

import numpy as np

from recordio.analysis.key_stats import KeyStats
from recordio.analysis.profiler import ScanOptions, profile_dataset
from recordio.analysis.profiles import MAX_KEY_COUNT, DatasetProfile, ShardProfile
from recordio.analysis.spec_suggestions import suggest_features
from recordio.features.key_roles import KeyRoles, format_label
from recordio.features.schema import format_features_as_code
from recordio.kernels.records.protobuf_wire import BYTES, KIND_NAMES, NO_KIND
from recordio.reports import ClassReport, InspectionReport, KeyReport, ShardReport
from recordio.shards.discovery.declared_features import load_features
from recordio.shards.discovery.shard_search import ShardSet

_MAX_BIN_COUNT = 20
_MAX_PROBLEM_COUNT = 20
_MAX_EXAMPLE_VALUE_BYTES = 80


def build_inspection_report(
    shard_set: ShardSet, class_names: list[str] | None, threads: int | None
) -> InspectionReport:
    """Scan every record of `shard_set`, and describe its shards, keys and classes."""
    options = ScanOptions(collect_distributions=True, max_problem_count=_MAX_PROBLEM_COUNT)
    profile = profile_dataset(shard_set, options, threads)
    features = load_features(shard_set) or suggest_features(profile)
    return {
        "records": profile.record_count,
        "bytes": sum(shard.file_size for shard in profile.shards),
        "payloads": dict(profile.payload_counts.most_common()),
        "shards": [_describe_shard(shard) for shard in profile.shards],
        "keys": {key: _describe_key(stats) for key, stats in profile.key_stats.items()},
        "keys_complete": len(profile.key_stats) < MAX_KEY_COUNT,
        "classes": _describe_classes(profile, class_names),
        "features": format_features_as_code(features) if features else None,
        "problems": profile.problems.entries,
        "problem_counts": dict(profile.problems.counts_by_kind),
    }


def _describe_shard(shard: ShardProfile) -> ShardReport:
    return {
        "file": shard.path,
        "split": shard.split,
        "compression": shard.compression,
        "records": shard.record_count,
        "bytes": shard.file_size,
        "record_bytes": shard.payload_size_range,
    }


def _describe_key(stats: KeyStats) -> KeyReport:
    majority_kind = stats.majority_kind
    record_counts = stats.record_counts_by_kind
    report: KeyReport = {
        "kind": KIND_NAMES[majority_kind],
        "feature_list": stats.is_feature_list,
        "records": 0 if majority_kind == NO_KIND else record_counts[majority_kind],
        "other_kinds": {
            KIND_NAMES[kind]: record_count
            for kind, record_count in record_counts.items()
            if kind != majority_kind or kind == NO_KIND
        },
        "lengths": stats.length_range,
        "values": stats.value_count,
        "histogram": _compute_histogram(stats),
    }
    if majority_kind == BYTES:
        text_values = stats.example_values if stats.is_text else []
        report["sizes"] = stats.value_range
        report["looks_like"] = [name for name, _ in stats.content_types.most_common()]
        report["examples"] = [
            value[:_MAX_EXAMPLE_VALUE_BYTES].decode("utf-8", "replace") for value in text_values
        ]
    else:
        report["range"] = stats.value_range
        report["not_finite"] = stats.non_finite_count
    return report


def _compute_histogram(stats: KeyStats) -> list[int]:
    """Count the sampled values, or sizes, in equal bins over their range."""
    if not stats.value_range:
        return []
    minimum, maximum = stats.value_range
    if float(minimum) == float(maximum):  # the sample is float64
        return []
    bin_count = _MAX_BIN_COUNT
    if isinstance(minimum, int):
        bin_count = min(bin_count, maximum - minimum + 1)
    scaled_sample = (stats.sample - minimum) / (maximum - minimum) * bin_count
    bin_indices = np.clip(scaled_sample, 0, bin_count - 1).astype(int)
    return [int(count) for count in np.bincount(bin_indices, minlength=bin_count)]


def _describe_classes(profile: DatasetProfile, class_names: list[str] | None) -> ClassReport | None:
    roles = KeyRoles.from_keys(profile.key_stats)
    label_key = roles.label or roles.box_label
    if label_key is None:
        return None
    stats = profile.key_stats[label_key]
    if not stats.class_counts:
        return None
    counts_by_name: Counter[str] = Counter()
    # Shards can disagree on the dtype, so integers sort before bytes.
    for label in sorted(stats.class_counts, key=lambda label: (type(label) is bytes, label)):
        counts_by_name[format_label(label, class_names)] += stats.class_counts[label]
    return {
        "key": label_key,
        "counts": dict(counts_by_name),
        "sorted_by_label": _is_sorted_by_label(stats, len(profile.shards)),
    }


def _is_sorted_by_label(stats: KeyStats, shard_count: int) -> bool:
    """Return whether consecutive labels differ far less often than they would after a shuffle."""
    label_count = stats.class_counts.total()
    repeat_probability = sum((count / label_count) ** 2 for count in stats.class_counts.values())
    expected_change_count = (label_count - shard_count) * (1 - repeat_probability)
    is_single_label = stats.length_range[1] == 1
    if not is_single_label or expected_change_count < 4:
        return False
    # The count must be at most half of the expectation, and three standard deviations below it.
    margin = max(expected_change_count / 2, 3 * math.sqrt(expected_change_count))
    return bool(stats.label_change_count <= expected_change_count - margin)
