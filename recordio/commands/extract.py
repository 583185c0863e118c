"""Writes the images in shards back to files, in a directory for each class."""

import posixpath
import re
from collections.abc import Iterator

from recordio.arguments import check_output_path, public_api
from recordio.concurrency.task_runner import show_progress
from recordio.concurrency.thread_pool import map_in_order, resolve_thread_count
from recordio.errors import DataError, UsageError
from recordio.features.key_roles import (
    KeyRoles,
    RecordImage,
    find_record_images,
    format_no_image_message,
    format_record_label,
    get_single_value,
)
from recordio.format.file_signatures import detect_image_format
from recordio.formatting import escape_unprintable, format_name_list, format_option
from recordio.imaging import codec
from recordio.reader import iter_records_with_locations
from recordio.reports import ExtractionReport
from recordio.shards.discovery.declared_features import load_class_names, load_features
from recordio.shards.discovery.shard_search import ShardSet, open_shards
from recordio.shards.writing.transaction import FILE_TREE_TRANSACTION, Transaction
from recordio.storage.paths import casefold_name, join_path, redact_url
from recordio.storage.resolver import resolve_store
from recordio.storage.store import translate_os_errors
from recordio.types import PathLike, Paths, StorageOptions

# The first extension of a format is its default.
_EXTENSIONS_BY_FORMAT = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"),
    "TIFF": (".tif", ".tiff"),
}
_RESERVED_CHARACTERS = '/\\<>:"|?*'
_WINDOWS_DEVICE_PATTERN = re.compile(r"(?i)(con(in\$|out\$)?|prn|aux|nul|(com|lpt)[\d¹²³]) *(\.|$)")
_MAX_NAME_BYTES = 200
_MAX_SUBDIRECTORY_DEPTH = 8
_REMOTE_WRITE_THREAD_COUNT = 16


@public_api
def extract(
    source: Paths,
    out: PathLike,
    *,
    split: str | None = None,
    key: str | None = None,
    allow_partial: bool = False,
    overwrite: bool = False,
    threads: int | None = None,
    storage_options: StorageOptions = None,
) -> ExtractionReport:
    """Write each image to `out/[SPLIT/]CLASS/NAME`: encoded images unchanged, raw pixels as PNG.

    `out` must be empty unless `overwrite` is set, which replaces only files with the same names.
    All files are staged first, and then published in one commit.
    """
    check_output_path(out)
    shard_set = open_shards(
        source, split, allow_partial, storage_options, allow_multiple_splits=True
    )
    reader = _ImageReader(shard_set, key)
    store, directory = resolve_store(out, storage_options)

    with Transaction(store, directory, FILE_TREE_TRANSACTION, overwrite) as transaction:
        transaction.claim_outputs()
        staging = transaction.staging
        existing_names = [
            name for name in store.list_names(directory) if not name.startswith(".recordio-")
        ]
        if existing_names and not overwrite:
            raise UsageError(
                f"The output directory {escape_unprintable(redact_url(directory))} is not empty: "
                f"it contains {format_name_list(existing_names, 3)}. Extract into a new directory, "
                f"or pass {format_option('overwrite', True)} to replace files with the same names."
            )

        def stage_image(task: tuple[int, tuple[str, RecordImage]]) -> tuple[str, str]:
            image_index, (final_name, image) = task
            data = image.file_bytes or codec.encode_image(image.decode_pixels())
            staged_name = str(image_index)
            path = join_path(staging.path, staged_name)
            if existing_names or not staging.store.is_local:
                staging.store.write_file(path, data)
            else:  # the file replaces nothing, so it needs no fsync
                with (
                    translate_os_errors("write", path),
                    open(staging.store.get_absolute_path(path), "xb") as file,
                ):
                    file.write(data)
            return final_name, staged_name

        if threads is None and not staging.store.is_local:
            thread_count = _REMOTE_WRITE_THREAD_COUNT
        else:
            thread_count = resolve_thread_count(threads)
        image_count = 0
        with show_progress("Extracting", None, " images") as update_progress:
            tasks = enumerate(reader.iter_images())
            for final_name, staged_name in map_in_order(stage_image, tasks, thread_count):
                transaction.add_file(final_name, staged_name)
                image_count += 1
                update_progress(1)
        if not image_count:
            raise DataError(format_no_image_message(reader.last_keys, key), kind="empty")
        transaction.commit()
    return {
        "images": image_count,
        "records": reader.record_count,
        "records_without_image": reader.imageless_record_count,
    }


class _ImageReader:
    """Finds the images of `shard_set`, chooses their output paths, and counts the records."""

    def __init__(self, shard_set: ShardSet, image_key: str | None) -> None:
        self._shards = shard_set.shards
        self._image_key = image_key
        self._features = load_features(shard_set)
        self._class_names = load_class_names(shard_set)
        self._path_allocator = _PathAllocator()
        self.record_count = 0
        self.imageless_record_count = 0
        self.last_keys: list[str] = []  # the keys of the most recent record

    def iter_images(self) -> Iterator[tuple[str, RecordImage]]:
        """Yield each image with its path relative to the output directory."""
        has_several_splits = len({shard.split for shard in self._shards}) > 1
        roles = KeyRoles.from_keys(())
        for shard, _, _, record in iter_records_with_locations(self._shards):
            if record.keys() != set(self.last_keys):
                self.last_keys = list(record)
                roles = KeyRoles.from_keys(record)
            images = find_record_images(record, self._features, self._image_key)
            label = format_record_label(record, roles, self._class_names)
            stored_name = get_single_value(record, roles.filename)
            if isinstance(stored_name, bytes):
                original_path = stored_name.decode("utf-8", "replace")
            else:
                original_path = f"{self.record_count:08}"
            *original_directories, name = original_path.replace("\\", "/").split("/")

            directories = [shard.split or "other"] if has_several_splits else []
            if label is not None:
                directories.append(label)
                if label in original_directories:  # keep the subdirectories of the class directory
                    subdirectories = original_directories[original_directories.index(label) + 1 :]
                    directories += subdirectories[:_MAX_SUBDIRECTORY_DEPTH]
            stem, extension = posixpath.splitext(_sanitize_name(name))
            for image_index, image in enumerate(images):
                path = self._path_allocator.allocate_path(
                    self._path_allocator.get_directory(tuple(directories)),
                    f"{stem}-{image_index:03}" if len(images) > 1 else stem,
                    _select_extension(image, extension),
                )
                yield path, image
            self.record_count += 1
            self.imageless_record_count += not images


class _PathAllocator:
    """Allocates relative paths that are unique even on a case-insensitive file system."""

    def __init__(self) -> None:
        self._use_counts: dict[str, int] = {}  # by case-folded path
        self._directories: dict[tuple[str, ...], str] = {(): ""}

    def allocate_path(self, directory: str, stem: str, extension: str = "") -> str:
        """Return `directory/stem + extension`, with "-2", "-3" and so on if that is in use."""
        path = posixpath.join(directory, stem + extension)
        requested_key = key = casefold_name(path)
        while key in self._use_counts:
            self._use_counts[requested_key] += 1
            path = posixpath.join(directory, f"{stem}-{self._use_counts[requested_key]}{extension}")
            key = casefold_name(path)
        self._use_counts[key] = 1
        return path

    def get_directory(self, components: tuple[str, ...]) -> str:
        """Return the path for unsanitized `components`, and allocate it on first use."""
        if components not in self._directories:
            parent = self.get_directory(components[:-1])
            self._directories[components] = self.allocate_path(
                parent, _sanitize_name(components[-1])
            )
        return self._directories[components]


def _select_extension(image: RecordImage, original_extension: str) -> str:
    """Return `original_extension` if it matches the image's format, or else its default."""
    image_format = detect_image_format(image.file_bytes) if image.file_bytes else "PNG"
    extensions = _EXTENSIONS_BY_FORMAT.get(image_format or "", (f".{image_format}".lower(),))
    return original_extension if original_extension.lower() in extensions else extensions[0]


def _sanitize_name(text: str) -> str:
    """Return `text` as one path component that is valid and safe on any common file system."""
    name = "".join(
        character if character.isprintable() and character not in _RESERVED_CHARACTERS else "_"
        for character in text
    )
    name = name.strip(" ").encode()[:_MAX_NAME_BYTES].decode("utf-8", "ignore")
    name = re.sub(r"^[.-]|[. ]$", "_", name)
    return f"_{name}" if not name or _WINDOWS_DEVICE_PATTERN.match(name) else name
