"""Reports every problem of a dataset in one scan."""

from recordio.analysis.content_checks import LABEL_KEYS, DeclaredSchema
from recordio.analysis.duplicates import DuplicateFinder
from recordio.analysis.index_checks import check_indexes
from recordio.analysis.problems import MAX_PROBLEM_COUNT
from recordio.analysis.profiler import ScanOptions, profile_dataset
from recordio.arguments import public_api, validate_integer
from recordio.errors import DataError
from recordio.reports import ValidationReport
from recordio.shards.discovery import declared_features
from recordio.shards.discovery.shard_search import ShardSet, discover_shards
from recordio.types import Paths, StorageOptions


@public_api
def validate(
    source: Paths,
    *,
    deep: bool = False,
    split: str | None = None,
    allow_partial: bool = False,
    max_problems: int | None = MAX_PROBLEM_COUNT,
    threads: int | None = None,
    ray: bool | str = False,
    storage_options: StorageOptions = None,
) -> ValidationReport:
    """Verify every record's CRCs, the manifest and the indexes; with `deep`, also the contents.

    The report has "ok", the number of intact "records", the first `max_problems` "problems"
    (None for all), "problem_counts" by kind, and under "passed_over" the files that were ignored
    because they are not shards. With `deep`, it also counts non-finite values and duplicates.
    """
    if max_problems is not None:
        max_problems = validate_integer("max_problems", max_problems, 1)
    shard_set = discover_shards(
        source, split, storage_options, allow_multiple_splits=True, strict=True
    )
    if allow_partial:
        shard_set.errors = [error for error in shard_set.errors if error.kind != "missing_shard"]
    schema = _load_schema(shard_set, deep)
    options = ScanOptions(parse_payloads=deep, schema=schema, max_problem_count=max_problems)
    profile = profile_dataset(shard_set, options, threads, ray)

    problems = profile.problems
    corrupt_paths = {shard.path for shard in profile.shards if shard.problems.counts_by_kind}
    intact_shards = [shard for shard in shard_set.shards if shard.path not in corrupt_paths]
    for error in check_indexes(intact_shards):
        problems.add_error(error)
    if not profile.record_count and not problems.counts_by_kind:
        path = profile.shards[0].path if profile.shards else None
        problems.add_problem(path, None, None, "empty", "The dataset contains no records.")

    report: ValidationReport = {
        "ok": not problems.counts_by_kind,
        "records": profile.record_count,
        "files": len(profile.shards),
        "problems": sorted(
            problems.entries, key=lambda problem: (problem["file"] or "", problem["offset"] or 0)
        ),
        "problem_counts": dict(problems.counts_by_kind.most_common()),
        "passed_over": [
            {"file": path, "what": reason} for path, reason in shard_set.ignored_files.items()
        ],
    }
    if deep:
        report["not_finite"] = {
            key: stats.non_finite_count
            for key, stats in profile.key_stats.items()
            if stats.non_finite_count
        }
        duplicate_finder = DuplicateFinder(profile.shards)
        report["duplicates"] = duplicate_finder.summarize_duplicates()
        report["shared_between_splits"] = duplicate_finder.summarize_cross_split_duplicates()
    return report


def _load_schema(shard_set: ShardSet, deep: bool) -> DeclaredSchema | None:
    """Check the metadata, and append any error to `shard_set.errors`. Return None unless `deep`."""
    features = None
    class_counts: dict[str, int] = {}
    try:
        declared_features.check_class_names(shard_set)
        if deep or shard_set.manifests:
            features = declared_features.load_features(shard_set)
        if deep:
            class_names = declared_features.load_class_names(shard_set) or []
            default_counts = dict.fromkeys(LABEL_KEYS, len(class_names))
            class_counts = declared_features.load_class_counts(shard_set) or default_counts
    except DataError as error:
        shard_set.errors.append(error)
    return DeclaredSchema(features or {}, class_counts) if deep else None
