"""Finds and parses the small metadata files beside shards, whose content is untrusted."""

import json

from recordio.errors import StorageError
from recordio.storage.store import FileInfo, Store, is_permission_error
from recordio.types import Json


def find_optional_file(store: Store, path: str) -> FileInfo | None:
    """Like `Store.stat_file`, but treat a remote permission error as a missing file.

    Without permission to list a bucket, a missing object has status 403 instead of 404.
    """
    try:
        return store.stat_file(path)
    except StorageError as error:
        if not store.is_local and is_permission_error(error):
            return None
        raise


def parse_json(data: bytes | str) -> Json:
    """Like `json.loads`, but raise `ValueError` for excessive nesting too."""
    try:
        return json.loads(data)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def read_json(store: Store, file_info: FileInfo) -> Json:
    if not store.is_local:
        return parse_json(store.read_file(file_info))
    with store.open_reader(file_info) as reader:  # unlike `read_file`, it detects any modification
        return parse_json(reader.read())
