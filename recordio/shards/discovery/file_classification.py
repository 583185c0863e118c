"""Separates the shards in a directory or glob from the other files.

A file is a shard if it contains records, or if its name follows the same pattern as one that does,
so that a corrupt shard is reported instead of ignored. Reading one file therefore classifies all
files with the same name pattern, and only a sample of the files in a bucket is read.
"""

from __future__ import annotations

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from recordio.errors import UsageError
from recordio.format.decompression import DETECTION_SIZE, CorruptStreamError, Decompressor
from recordio.format.file_signatures import (
    PLAIN_TEXT_DESCRIPTION,
    detect_foreign_format,
    is_failed_download,
)
from recordio.kernels.records.framing import HEADER_SIZE, find_frame_header, has_valid_header
from recordio.shards import names
from recordio.shards.dali_index import is_dali_index
from recordio.shards.discovery import set_validation
from recordio.shards.discovery.splits import SPLIT_WORDS_REGEX
from recordio.shards.shard import FilePrefix, Shard

_COMPRESSION_REGEX = r"(\.(gz|gzip|zz|zlib|deflate|bz2|zst|snappy))?"
_TFRECORD_NAME_PATTERN = re.compile(
    rf".*\.(tfrecords?|tfrec|records?)([-_.]\d+)*{_COMPRESSION_REGEX}", re.I | re.S
)
_EXTENSION_PATTERN = re.compile(rf"(\.[^.]*)?{_COMPRESSION_REGEX}\Z", re.I)
_VARIABLE_PART_PATTERN = re.compile(rf"[0-9a-f]*\d[0-9a-f]*|{SPLIT_WORDS_REGEX}")
_TEXT_EXTENSION_PATTERN = re.compile(r"(\.(jsonl?|txt|md|[ct]sv|log|ya?ml|html|py))?(\.gz)?")
_ARCHIVE_PATTERN = re.compile(r"(.*)\.(xz|lz4|zip|7z)", re.I | re.S)
# Other tools write such files, which can contain records, beside the data.
_AUXILIARY_PREFIXES = ("_", "events.out.tfevents")
_MAX_REMOTE_SAMPLE_COUNT = 8  # files that are read for each extension


class _ContentInfo(NamedTuple):
    """What the first bytes of a file indicate."""

    description: str  # reported if the file is ignored
    has_records: bool = False
    is_foreign_format: bool = False
    is_text: bool = False


class _NameInfo(NamedTuple):
    """What the name of a file indicates."""

    template: str  # with "#" for numbers and split names, so `part-07` and `part-12` are equal
    extension: str  # including a compression extension
    suggests_records: bool

    @classmethod
    def from_name(cls, file_name: str) -> _NameInfo:
        shard_name = names.parse_shard_name(file_name)
        unnumbered_name = shard_name.prefix + shard_name.suffix if shard_name else file_name
        extension = next(_EXTENSION_PATTERN.finditer(unnumbered_name))[0]
        is_set_without_extension = shard_name and re.fullmatch(_COMPRESSION_REGEX, extension)
        has_tfrecord_extension = _TFRECORD_NAME_PATTERN.fullmatch(unnumbered_name)
        return cls(
            template=_VARIABLE_PART_PATTERN.sub("#", file_name),
            extension=re.sub(r"\d+", "#", extension.lower()),
            suggests_records=bool(is_set_without_extension or has_tfrecord_extension),
        )


def classify_files(files: list[Shard]) -> tuple[list[Shard], dict[Shard, str]]:
    """Return the shards among `files`, and a description of each other file."""
    if all(file.manifest_entry for file in files):
        return files, {}
    classifier = _FileClassifier(files)
    ignored_files = {
        file: classifier.describe_file(file) for file in files if not classifier.is_shard(file)
    }
    candidates = [file for file in files if file not in ignored_files]
    ignored_files |= dict.fromkeys(_find_nested_dali_indexes(candidates), "a text index")
    return [file for file in candidates if file not in ignored_files], ignored_files


def has_records(file: Shard) -> bool:
    return bool(file.file_info.size) and _inspect_content(file).has_records


class _FileClassifier:
    """Infers the name templates and extensions of the shards among `files`."""

    def __init__(self, files: list[Shard]) -> None:
        self._paths = {file.file_info.path for file in files}
        self._names = {file: _NameInfo.from_name(file.file_info.name) for file in files}
        self._contents: dict[Shard, _ContentInfo] = {}  # only of the sampled files
        self._shard_templates: set[str] = set()
        self._shard_extensions: set[str] = set()
        for file, name in self._names.items():
            if file.manifest_entry or name.suggests_records:
                self._add_shard_name(name)
        self._inspect_unknown_files()
        self._non_foreign_extensions = {
            self._names[file].extension
            for file, content in self._contents.items()
            if not content.is_foreign_format
        }

    def _add_shard_name(self, name: _NameInfo) -> None:
        self._shard_templates.add(name.template)
        self._shard_extensions.add(name.extension)

    def _inspect_unknown_files(self) -> None:
        """Read a sample of the files that their names do not identify as shards."""
        files_by_extension = defaultdict(list)
        for file, name in self._names.items():
            if name.template not in self._shard_templates and file.file_info.size:
                files_by_extension[name.extension].append(file)
        for extension, files in files_by_extension.items():
            for file in _select_sample(files):
                if self._names[file].template in self._shard_templates:
                    continue
                content = self._contents[file] = _inspect_content(file)
                has_shard_extension = extension and extension in self._shard_extensions
                has_auxiliary_name = file.file_info.name.startswith(_AUXILIARY_PREFIXES)
                if content.has_records and (has_shard_extension or not has_auxiliary_name):
                    self._add_shard_name(self._names[file])

    def is_shard(self, file: Shard) -> bool:
        name = self._names[file]
        content = self._contents.get(file)
        if name.template in self._shard_templates or self._is_unreadable_shard(file):
            return True
        if not self._shard_templates:
            # There is no valid shard to compare with. Accept any plausible file, so that reading
            # it reports a specific error.
            if names.parse_shard_name(file.file_info.name):
                return True
            if content is None:
                return name.extension in self._non_foreign_extensions and file.file_info.size > 0
            return not content.is_foreign_format
        if name.extension not in self._shard_extensions:
            return False
        if content is None or content.has_records:
            return bool(name.extension or file.file_info.size)
        if content.is_text and not _TEXT_EXTENSION_PATTERN.fullmatch(name.extension):
            return True  # possibly a server's error response that was saved as the shard
        return not content.is_foreign_format

    def _is_unreadable_shard(self, file: Shard) -> bool:
        """Return whether `file` is a dangling symlink to, or an unextracted archive of, a shard.

        It counts as a shard, because reading it raises an error that explains the fix.
        """
        if _is_dangling_symlink(file):
            extension = self._names[file].extension
            return not (extension and _TEXT_EXTENSION_PATTERN.fullmatch(extension))
        if not (match := _ARCHIVE_PATTERN.fullmatch(file.file_info.path)):
            return False
        extracted_path = match[1]
        is_extracted = extracted_path in self._paths
        return bool(_TFRECORD_NAME_PATTERN.fullmatch(extracted_path)) and not is_extracted

    def describe_file(self, file: Shard) -> str:
        if file in self._contents:
            return self._contents[file].description
        return "named like other files that contain no records" if file.file_info.size else "empty"


def _is_dangling_symlink(file: Shard) -> bool:
    return file.store.is_local and not file.file_info.ctime_ns


def _find_nested_dali_indexes(candidates: list[Shard]) -> list[Shard]:
    """Return the DALI indexes that have the same names as their shards, in a subdirectory."""
    if not (nested_directories := set_validation.find_nested_directories(candidates)):
        return []
    files_by_directory = defaultdict(list)
    for file in candidates:
        directory = file.file_info.directory
        if directory in nested_directories and not file.manifest_entry:
            files_by_directory[directory].append(file)
    indexes = []
    for files in files_by_directory.values():
        largest = max(files, key=lambda file: file.file_info.size)
        if largest.file_info.size and is_dali_index(largest.store, largest.file_info):
            indexes += files
    return indexes


def _select_sample(files: list[Shard]) -> Iterable[Shard]:
    """Return the files to read: all local files, or remote files of a range of sizes."""
    if files[0].store.is_local or len(files) <= _MAX_REMOTE_SAMPLE_COUNT:
        return files
    # Start at the median: READMEs and markers are the smallest, and models or archives the largest.
    by_size = sorted(files, key=lambda file: file.file_info.size)
    sample = [by_size[len(by_size) * quartile // 4] for quartile in (2, 1, 3)] + [by_size[-1]]
    return dict.fromkeys(sample + by_size[: _MAX_REMOTE_SAMPLE_COUNT - len(sample)])


def _inspect_content(file: Shard) -> _ContentInfo:
    if _is_dangling_symlink(file):
        return _ContentInfo("a broken link", is_foreign_format=True)
    prefix = file.store.read_range(file.file_info, 0, DETECTION_SIZE)
    file.file_prefix = FilePrefix.from_bytes(prefix)
    if compression := file.file_prefix.compression:
        try:
            prefix = _decompress_prefix(file, compression)
        except UsageError:  # the codec is not installed; reading the file names the package
            return _ContentInfo("compressed", has_records=compression != "snappy")
    data = np.frombuffer(prefix, np.uint8)
    if len(data) >= HEADER_SIZE and has_valid_header(data, 0):
        return _ContentInfo("another tool's records, named unlike the shards", has_records=True)
    if description := detect_foreign_format(prefix[:512]):
        return _ContentInfo(
            description,
            is_foreign_format=not is_failed_download(prefix),
            is_text=description == PLAIN_TEXT_DESCRIPTION,
        )
    if prefix and re.fullmatch(rb"[^\0-\x08]*", prefix):
        return _ContentInfo("text", is_foreign_format=True, is_text=True)
    has_later_frame = find_frame_header(data, 1, len(data)) >= 0
    return _ContentInfo("in an unknown format", has_records=has_later_frame)


def _decompress_prefix(file: Shard, compression: str) -> bytes:
    """Return up to `DETECTION_SIZE` decompressed bytes, stopping at any corruption."""
    buffer = memoryview(bytearray(DETECTION_SIZE))
    filled_size = 0
    with file.store.open_reader(file.file_info) as reader:
        stream = Decompressor(reader.read, compression)
        with contextlib.suppress(CorruptStreamError):
            while filled_size < len(buffer) and (count := stream.readinto(buffer[filled_size:])):
                filled_size += count
    return buffer[:filled_size].tobytes()
