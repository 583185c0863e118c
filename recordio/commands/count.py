"""Counts records, using the manifest or an index where one exists."""

from recordio.arguments import public_api
from recordio.concurrency.task_runner import TaskContext, run_tasks
from recordio.shards.discovery.shard_search import open_shards
from recordio.shards.index import ShardIndex
from recordio.shards.shard import Shard
from recordio.types import Paths, StorageOptions


@public_api
def count(
    source: Paths,
    *,
    split: str | None = None,
    allow_partial: bool = False,
    threads: int | None = None,
    storage_options: StorageOptions = None,
) -> int:
    """Return the number of records. A shard without a manifest or an index is read and verified."""
    record_counts = count_records_by_file(source, split, allow_partial, threads, storage_options)
    return sum(record_counts.values())


def count_records_by_file(
    source: Paths,
    split: str | None,
    allow_partial: bool,
    threads: int | None,
    storage_options: StorageOptions = None,
) -> dict[str, int]:
    """Return the number of selected records for each path. A file that is listed twice adds up."""
    shard_set = open_shards(
        source, split, allow_partial, storage_options, allow_multiple_splits=True
    )
    counts_by_shard: dict[Shard, int] = {}
    for shard in shard_set.shards:
        if (record_count := shard.get_metadata_count(will_skip_read=True)) is not None:
            counts_by_shard[shard] = record_count
    uncounted_shards = [shard for shard in shard_set.shards if shard not in counts_by_shard]
    file_sizes = [shard.file_info.size for shard in uncounted_shards]
    scanned_counts = run_tasks(
        _count_shard, uncounted_shards, file_sizes, "Counting", threads=threads
    )
    counts_by_shard.update(zip(uncounted_shards, scanned_counts, strict=True))

    counts_by_path = dict.fromkeys((shard.path for shard in shard_set.shards), 0)
    for shard in shard_set.shards:
        counts_by_path[shard.path] += shard.count_in_range(counts_by_shard[shard])
    return counts_by_path


def get_index_with_progress(shard: Shard, context: TaskContext) -> ShardIndex:
    """Return the index of `shard`, and report progress to `context` if that requires a scan."""
    return shard.get_index(lambda block: context.report_progress(shard.estimate_stored_size(block)))


def _count_shard(shard: Shard, context: TaskContext) -> int:
    return len(get_index_with_progress(shard, context))
