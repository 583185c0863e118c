"""Loads class names from a text, JSON or YAML file, or from an existing dataset."""

import os
import unicodedata
from collections import Counter
from collections.abc import Sequence

from recordio.errors import DataError, StorageError, UsageError
from recordio.formatting import escape_unprintable, format_option
from recordio.imagesets.core.class_numbering import BACKGROUND_CLASS
from recordio.imagesets.core.image_set import BOX_LABEL_KEY
from recordio.shards.discovery import declared_features
from recordio.shards.discovery.shard_search import open_shards
from recordio.storage.paths import is_glob, redact_url
from recordio.storage.resolver import resolve_store
from recordio.tables.table_file import TableFile
from recordio.types import Json, PathLike, StorageOptions


def read_yaml(file: TableFile) -> Json:
    """Parse `file` with every scalar as a string, to preserve classes such as `no` and `007`."""
    import yaml

    try:
        return yaml.load(file.read_text(), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        reason = escape_unprintable(" ".join(str(error).split()))
        message = f"The file can't be parsed: {reason}"
        raise DataError(message, file.display_path, kind="labels") from None


def read_class_names(file: TableFile) -> list[str]:
    """Return the class names in `file`, in index order.

    A text file has one name on each line. A JSON or YAML file has a list, or a mapping between
    indices and names in either direction, optionally under YOLO's key `names`.
    """
    if not file.has_extension(".yaml", ".yml", ".json"):
        return [line.strip() for line in file.iter_lines() if line.strip(" \t\r\n\x1a")]
    content = read_yaml(file)
    names = content.get("names", content) if isinstance(content, dict) else content
    if isinstance(names, dict):
        name_by_index = names if "0" in names else {str(i): name for name, i in names.items()}
        names = [name_by_index.get(str(index)) for index in range(len(names))]
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        message = "Expected a list of class names, or a mapping of consecutive indices from 0."
        raise DataError(message, file.display_path, kind="labels")
    return names


def resolve_classes_option(
    classes: PathLike | Sequence[str], storage_options: StorageOptions
) -> list[str]:
    """Return the unique class names that the `classes` option lists or refers to."""
    if isinstance(classes, str | os.PathLike):
        names = _load_from_path(classes, storage_options)
    else:
        names = list(map(str, classes))
    if not names:
        raise UsageError(f"{format_option('classes')} must have at least one name; got none.")
    names = [unicodedata.normalize("NFC", name) for name in names]
    if len(set(names)) < len(names):
        duplicate_name = Counter(names).most_common(1)[0][0]
        raise UsageError(
            f"{format_option('classes')} must have unique names; got {duplicate_name!r} twice."
        )
    return names


def _load_from_path(source: PathLike, storage_options: StorageOptions) -> list[str]:
    """Return the class names of the file or the dataset at `source`."""
    store, path = resolve_store(source, storage_options)
    display_path = escape_unprintable(redact_url(path))
    file_info = store.stat_file(path)
    if file_info and ".tfrec" not in file_info.name:
        names = read_class_names(TableFile(store, file_info))
    elif file_info or store.stat(path) or is_glob(path) or ".tfrec" in path or "@" in path:
        names = _load_from_dataset(source, storage_options)
    else:
        raise StorageError(
            f"{format_option('classes')} must be a file of class names or a dataset, but "
            f"{display_path} doesn't exist."
        )
    if not names:
        raise UsageError(
            f"{format_option('classes')} refers to {display_path}, which has no class names."
        )
    return names


def _load_from_dataset(source: PathLike, storage_options: StorageOptions) -> list[str]:
    """Return a dataset's class names, without the background class that its layout has added."""
    shard_set = open_shards(source, storage_options=storage_options, allow_multiple_splits=True)
    names = declared_features.load_class_names(shard_set) or []
    features = declared_features.load_features(shard_set) or {}
    has_tensorflow_layout = BOX_LABEL_KEY in features or "image/class/label" in features
    return names[1:] if has_tensorflow_layout and names[:1] == [BACKGROUND_CLASS] else names
