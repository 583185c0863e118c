"""Checks that the index files of intact shards describe those shards."""

from collections import defaultdict
from collections.abc import Iterator

from recordio.errors import DataError, StorageError
from recordio.shards import names
from recordio.shards.dali_index import is_dali_index
from recordio.shards.discovery.directory_snapshot import DirectorySnapshot
from recordio.shards.shard import Shard
from recordio.shards.writing.derived_files import DALI_SUFFIX, build_dali_index
from recordio.storage.paths import redact_url
from recordio.storage.store import FileInfo, Store, is_permission_error


def check_indexes(shards: list[Shard]) -> Iterator[DataError]:
    """Yield an error for each stale hidden index or DALI index of `shards`."""
    shards_by_directory: dict[tuple[Store, str], dict[str, Shard]] = defaultdict(dict)
    for shard in shards:
        shards_by_name = shards_by_directory[shard.store, shard.file_info.directory]
        shards_by_name[shard.file_info.name] = shard.to_full_shard()
    for (store, directory), shards_by_name in shards_by_directory.items():
        try:
            yield from _check_hidden_indexes(list(shards_by_name.values()))
            yield from _check_dali_indexes(store, directory, shards_by_name)
        except DataError as error:  # from `check_unchanged`: a writer has replaced the files
            yield error


def _check_hidden_indexes(shards: list[Shard]) -> Iterator[DataError]:
    shards_by_sidecar = {shard.sidecar: shard for shard in shards}
    for sidecar, shard in shards_by_sidecar.items():
        if sidecar and sidecar.has_stale_index():
            shard.check_unchanged()
            message = "This index does not match its manifest. Run `recordio index` to rebuild it."
            yield DataError(message, redact_url(sidecar.index_path), kind="index")


def _check_dali_indexes(
    store: Store, directory: str, shards_by_name: dict[str, Shard]
) -> Iterator[DataError]:
    if not store.can_list:
        return
    index_set_names = {names.get_set_name(name) + DALI_SUFFIX for name in shards_by_name}
    try:
        snapshot = DirectorySnapshot(store, directory, []).load_listing(
            lambda name: names.get_set_name(name) in index_set_names
        )
    except StorageError as error:
        if is_permission_error(error):  # shards can be readable in an unlistable directory
            return
        raise
    shard_names = filter(None, map(names.parse_shard_name, shards_by_name))
    current_sets = {(shard_name.prefix, shard_name.total_text) for shard_name in shard_names}
    for name, index_file in snapshot.entries.items():
        if index_file.is_directory or not is_dali_index(store, index_file):
            continue
        shard = shards_by_name.get(name.removesuffix(DALI_SUFFIX))
        parsed_name = names.parse_shard_name(name)
        if shard and not _is_dali_index_current(index_file, shard):
            shard.check_unchanged()
            message = (
                "This DALI index does not match its shard. Run `recordio index --dali --overwrite`."
            )
            yield DataError(message, redact_url(index_file.path), kind="index")
        elif parsed_name and (parsed_name.prefix, parsed_name.total_text) not in current_sets:
            next(iter(shards_by_name.values())).check_unchanged()
            message = "This DALI index belongs to a shard that was replaced. Remove it."
            yield DataError(message, redact_url(index_file.path), kind="index")


def _is_dali_index_current(index_file: FileInfo, shard: Shard) -> bool:
    """Compare `index_file` with the stored index of `shard`, and scan it only if they differ."""
    content = shard.store.read_file(index_file).replace(b"\r\n", b"\n")
    stored_index = shard.load_index()
    if stored_index is not None and build_dali_index(stored_index.entries) == content:
        return True
    return build_dali_index(shard.build_index().entries) == content
