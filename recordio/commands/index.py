"""Builds manifests and indexes for shards that have none."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from recordio.arguments import public_api
from recordio.concurrency.task_runner import TaskContext, run_tasks
from recordio.errors import StorageError, UsageError
from recordio.format.scanner import FrameBlock
from recordio.formatting import escape_unprintable, format_option
from recordio.reports import IndexReport
from recordio.shards.discovery.declared_features import build_inherited_manifest
from recordio.shards.discovery.set_validation import group_by_set, is_complete_set
from recordio.shards.discovery.shard_search import ShardSet, open_shards
from recordio.shards.index import ShardChecksum, ShardIndex
from recordio.shards.manifest import Manifest, ManifestEntry
from recordio.shards.names import get_set_name
from recordio.shards.shard import Shard
from recordio.shards.writing.derived_files import DALI_SUFFIX, StagedSet, build_dali_index
from recordio.shards.writing.destination import check_not_dataset_file
from recordio.shards.writing.shard_writer import StagedShard
from recordio.shards.writing.transaction import Transaction, update_recovered_shards
from recordio.storage.paths import is_http_url, join_path, redact_url, split_path
from recordio.types import Paths, StorageOptions

# The manifest entry and the index entries that a scan computed for each shard.
_ScanResults = dict[Shard, StagedShard]


@public_api
def index(
    source: Paths,
    *,
    dali: bool = False,
    split: str | None = None,
    allow_partial: bool = False,
    overwrite: bool = False,
    threads: int | None = None,
    ray: bool | str = False,
    storage_options: StorageOptions = None,
) -> IndexReport:
    """Verify the shards, and write a hidden manifest and index beside each shard set.

    For a read-only directory or an incomplete set, the indexes go to the user's cache. `dali`
    instead writes `SHARD.idx`, the text index of DALI and `tfrecord`. `overwrite` accepts shards
    that differ from their manifest.
    """
    shard_set = open_shards(
        source, split, allow_partial, storage_options, allow_multiple_splits=True
    )
    # A sliced split can select several ranges of one file, which is indexed once, as a whole.
    shards_by_path = {shard.file_info.path: shard.to_full_shard() for shard in shard_set.shards}
    shards = list(shards_by_path.values())
    tasks = [
        replace(shard, sidecar=None, manifest_entry=None) if overwrite else shard.detach_from_set()
        for shard in shards
    ]
    file_sizes = [shard.file_info.size for shard in shards]
    results = run_tasks(_scan_shard, tasks, file_sizes, "Indexing", threads=threads, ray=ray)
    results_by_shard = dict(zip(shards, results, strict=True))

    written_paths: list[str] = []
    cached_count = 0
    for set_shards in group_by_set(shards):
        if dali:
            written_paths += _write_dali_indexes(set_shards, results_by_shard, overwrite)
        elif sidecar_paths := _write_sidecars(set_shards, results_by_shard):
            written_paths += sidecar_paths
        else:
            _cache_indexes(set_shards, results_by_shard)
            cached_count += len(set_shards)
    return {
        "records": sum(result.manifest_entry.records for result in results),
        "shards": len(results),
        "files": [redact_url(path) for path in written_paths],
        "cached": cached_count,
    }


def _scan_shard(shard: Shard, context: TaskContext) -> StagedShard:
    totals = ShardChecksum()

    def add_block(block: FrameBlock) -> None:
        totals.add_block(block)
        context.report_progress(shard.estimate_stored_size(block))

    index_entries = shard.build_index(add_block).entries
    manifest_entry = ManifestEntry(
        shard.file_info.name,
        totals.record_count,
        shard.file_info.size,
        shard.compression,
        totals.checksum,
        totals.first_crc,
    )
    return StagedShard(manifest_entry, index_entries)


@contextlib.contextmanager
def _claim_set(shards: list[Shard]) -> Iterator[Transaction]:
    """Open a transaction whose commit raises unless `shards` are still the files that were read."""
    store, first_file = shards[0].store, shards[0].file_info
    set_name = get_set_name(first_file.name)
    with Transaction(store, first_file.directory, set_name, overwrite=True) as transaction:
        transaction.claim_outputs([set_name], numbered=set_name != first_file.name)
        update_recovered_shards(shards)
        claimed_files = {file.name: file for file in transaction.get_claimed_shards(set_name)}
        for shard in shards:
            claimed_file = claimed_files.get(shard.file_info.name)
            if not (claimed_file and claimed_file.is_same_version(shard.file_info)):
                shard.check_unchanged()
        yield transaction


def _write_sidecars(shards: list[Shard], results: _ScanResults) -> list[str]:
    """Write the manifest and index of one set. Return their paths, or [] if that fails."""
    directory = shards[0].file_info.directory
    if not is_complete_set(shards) or is_http_url(directory):
        return []
    staged_set = StagedSet(
        get_set_name(shards[0].file_info.name),
        {shard.file_info.name: results[shard] for shard in shards},
        _select_base_manifest(shards),
    )
    with contextlib.ExitStack() as stack:
        try:
            transaction = stack.enter_context(_claim_set(shards))
        except StorageError:  # the directory is read-only
            return []
        file_names = transaction.add_sidecars(staged_set)
        transaction.commit()
    return [join_path(directory, name) for name in file_names]


def _select_base_manifest(shards: list[Shard]) -> Manifest:
    """Return the manifest whose features, class names and notes the new manifest keeps."""
    shard_set = ShardSet(shards)
    if len(shard_set.manifests) == 1:
        return shard_set.manifests[0]
    if shard_set.manifests:  # one for each shard, from writers in several processes
        return build_inherited_manifest(shard_set)
    sidecar = shards[0].sidecar
    if sidecar and sidecar.index_path:
        return sidecar.manifest
    return Manifest([], notes={"indexed_later": True})  # the note means another tool wrote them


def _cache_indexes(shards: list[Shard], results: _ScanResults) -> None:
    for shard in shards:
        if not shard.cache_index(ShardIndex(results[shard].index_entries), force=True):
            raise StorageError(
                "Neither the shards' directory nor the cache directory is writable. Set "
                "RECORDIO_CACHE to a writable directory."
            )


def _write_dali_indexes(shards: list[Shard], results: _ScanResults, overwrite: bool) -> list[str]:
    """Write the DALI indexes of one set that are missing or stale, and return the paths of all."""
    store = shards[0].store
    paths = [shard.file_info.final_path + DALI_SUFFIX for shard in shards]
    with _claim_set(shards) as transaction:
        staging = transaction.staging
        has_changes = False
        for path, shard in zip(paths, shards, strict=True):
            content = build_dali_index(results[shard].index_entries)
            if existing_file := store.stat_file(path):
                if store.read_file(existing_file) == content:
                    continue
                if not overwrite:
                    raise UsageError(
                        f"{escape_unprintable(redact_url(path))} exists, and does not match its "
                        f"shard. Pass {format_option('overwrite', True)} to replace it."
                    )
            check_not_dataset_file(store, path)
            _, name = split_path(path)
            staging.store.write_file(join_path(staging.path, name), content)
            transaction.add_file(name, name)
            has_changes = True
        if has_changes:
            transaction.commit()
    return paths
