"""Interprets an output path: its directory, its file names, and the compression that it implies."""

from __future__ import annotations

import os
from collections.abc import Sequence

from recordio.arguments import validate_choice
from recordio.errors import UsageError
from recordio.formatting import escape_unprintable, format_option
from recordio.shards import names
from recordio.shards.discovery.directory_snapshot import is_metadata_name, resolve_symlink
from recordio.shards.discovery.file_classification import has_records
from recordio.shards.manifest import Manifest
from recordio.shards.shard import Shard
from recordio.shards.writing.derived_files import StagedSet
from recordio.shards.writing.shard_writer import StagedShard
from recordio.shards.writing.transaction import Transaction
from recordio.storage.paths import join_path, redact_url, split_path
from recordio.storage.resolver import resolve_store
from recordio.storage.store import Store
from recordio.types import PathLike, StorageOptions

_COMPRESSION_BY_EXTENSION = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".zz": "zlib",
    ".zlib": "zlib",
    ".deflate": "zlib",
}
UNSUPPORTED_COMPRESSION_EXTENSIONS = tuple(".bz2 .zst .zstd .snappy .xz .lz4 .zip .tgz".split())
_OTHER_FORMAT_EXTENSIONS = tuple(".csv .tsv .json .jsonl .parquet .npy .html .png .jpg".split())


def resolve_set_path(output: PathLike, default_name: str, storage_options: StorageOptions) -> str:
    """Return `output` as the path of a set: `output/DEFAULT_NAME.tfrecord` for a directory."""
    store, path = resolve_store(output, storage_options)
    if path.endswith("/") or _is_directory(store, path):
        return join_path(path, f"{default_name}.tfrecord")
    return path


def _is_directory(store: Store, path: str) -> bool:
    file_info = store.stat(path)
    return file_info is not None and file_info.is_directory


class OutputDestination:
    """An open `transaction` that has claimed one file or, with `is_numbered`, one set.

    The caller creates files in `staging_directory` of `store`, and then commits or discards them.
    `suffix` follows the numbers in each shard name. `sources` are the shards that the caller
    reads, which must not be replaced. `example_name` is suggested if `path` is a directory.
    """

    def __init__(
        self,
        path: PathLike,
        is_numbered: bool,
        overwrite: bool,
        storage_options: StorageOptions,
        suffix: str = "",
        sources: Sequence[Shard] = (),
        example_name: str = "data.tfrecord",
    ) -> None:
        output_store, self.path = resolve_store(path, storage_options)
        if not is_numbered:  # write to the target of a symlink, as `open` does
            self.path = resolve_symlink(output_store, self.path)
        self._directory, self._name = split_path(self.path)
        if not self._name or _is_directory(output_store, self.path):
            display_path = escape_unprintable(redact_url(self.path))
            raise UsageError(
                f"{display_path} is a directory. Pass a file name, such as "
                f"{join_path(display_path, example_name)}."
            )
        self._is_numbered = is_numbered
        self._suffix = suffix
        self._set_name = f"{self._name}*{suffix}" if is_numbered else self._name
        self.transaction = Transaction(output_store, self._directory, self._set_name, overwrite)
        self.store = self.transaction.staging.store
        self.staging_directory = self.transaction.staging.path
        try:
            self.transaction.claim_outputs([self._set_name], numbered=is_numbered, sources=sources)
        except BaseException:
            self.discard()
            raise

    def __enter__(self) -> OutputDestination:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.discard()

    @property
    def has_existing_shards(self) -> bool:
        """Whether the output existed when it was claimed. If it changes later, the commit fails."""
        return bool(self.transaction.get_claimed_shards(self._set_name))

    def discard(self) -> None:
        self.transaction.discard()

    def get_final_names(self, shard_count: int) -> list[str]:
        if not self._is_numbered:
            return [self._name]
        return [
            names.format_shard_name(self._name, shard_index, shard_count, self._suffix)
            for shard_index in range(shard_count)
        ]

    def add_shards(self, shards: list[StagedShard], manifest: Manifest) -> list[str]:
        """Add the staged `shards` to `transaction`, and return their final paths."""
        shards_by_name = dict(zip(self.get_final_names(len(shards)), shards, strict=True))
        self.transaction.add_set(StagedSet(self._set_name, shards_by_name, manifest))
        return [join_path(self._directory, name) for name in shards_by_name]

    def commit_shards(self, shards: list[StagedShard], manifest: Manifest) -> list[str]:
        """Commit the staged `shards`, and return their final paths."""
        paths = self.add_shards(shards, manifest)
        self.transaction.commit()
        return paths

    def commit_file(self, staged_name: str) -> None:
        """Commit one staged file that is not a shard."""
        self.transaction.add_file(self._name, staged_name)
        self.transaction.commit()


def open_file_destination(
    path: PathLike, overwrite: bool, storage_options: StorageOptions, sources: Sequence[Shard]
) -> OutputDestination:
    """Claim `path` for an image, a report or a table. It must not replace part of a dataset."""
    check_not_dataset_file(*resolve_store(path, storage_options))
    return OutputDestination(
        path,
        is_numbered=False,
        overwrite=overwrite,
        storage_options=storage_options,
        sources=sources,
        example_name="output",
    )


def check_not_dataset_file(store: Store, path: str) -> None:
    """Raise `UsageError` if `path` contains records, or has the name of a metadata file."""
    file_info = store.stat_file(path)
    is_shard = file_info is not None and has_records(Shard(store, file_info))
    if is_shard or is_metadata_name(split_path(path)[1]):
        raise UsageError(
            f"The output would replace {escape_unprintable(redact_url(path))}, which is part of a "
            "dataset. Choose another name."
        )


def write_output_file(destination: OutputDestination, data: bytes) -> None:
    """Stage and commit `data` as the only file of `destination`."""
    staged_name = "file.part"
    destination.store.write_file(join_path(destination.staging_directory, staged_name), data)
    destination.commit_file(staged_name)


def validate_extension(path: PathLike, description: str, *allowed_extensions: str) -> str:
    """Return the extension of `path`, or the first of `allowed_extensions` if it has none.

    `description`, such as "A table", starts the error message.
    """
    extension = os.path.splitext(redact_url(str(path)))[1].lower() or allowed_extensions[0]
    if extension not in allowed_extensions:
        raise UsageError(
            f"{description} can't be written as {escape_unprintable(extension)}. Use the extension "
            f"{' or '.join(allowed_extensions)}."
        )
    return extension


def normalize_compression(compression: str | None) -> str | None:
    """Validate the `compression` option, and return "gzip", "zlib" or None."""
    name = compression.lower() if isinstance(compression, str) else compression
    validate_choice("compression", name or None, None, "none", "gzip", "zlib")
    return None if name in ("", "none") else name


def _get_extension(path: str) -> str:
    """Return the lowercase extension of `path`, ignoring any shard numbers."""
    unnumbered_name = names.get_set_name(os.path.basename(path)).replace("*", "")
    return os.path.splitext(unnumbered_name)[1].lower()


def infer_compression(path: str) -> str | None:
    """Return the compression that the extension of `path` implies, if any."""
    return _COMPRESSION_BY_EXTENSION.get(_get_extension(path))


def resolve_compression(path: PathLike, compression: str | None) -> str | None:
    """Return the compression from the option or the extension of `path`, which must agree."""
    requested_compression = normalize_compression(compression)
    path = redact_url(str(path))
    extension = _get_extension(path)
    if extension in UNSUPPORTED_COMPRESSION_EXTENSIONS:
        raise UsageError(f"Shards can't be written as {extension}. Use the extension .gz for gzip.")
    if extension in _OTHER_FORMAT_EXTENSIONS:
        raise UsageError(f"Shards are TFRecord, not {extension}. Use the extension .tfrecord.")
    implied_compression = infer_compression(path)
    if implied_compression is None:
        return requested_compression
    if compression is not None and requested_compression != implied_compression:
        raise UsageError(
            f"The extension of {escape_unprintable(path)} implies {implied_compression}, which "
            f"conflicts with {format_option('compression', compression)}. Change one of them."
        )
    return implied_compression
