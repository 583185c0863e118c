"""Complete files, and lines of text, as sources."""

import codecs
import os
from typing import TypeAlias

import numpy as np

from recordio.errors import DataError, Location
from recordio.features.columns.containers import BytesColumn, Columns
from recordio.features.columns.indexing import group_indices_by_value
from recordio.formatting import format_name_list
from recordio.kernels.records.frame_reading import RECORD, SHARD
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.results import Table
from recordio.pipeline.core.source import ReadOptions, Source, SourceJob, hash_values
from recordio.storage.paths import redact_url, to_absolute_path
from recordio.storage.resolver import StoredFile
from recordio.storage.store import FileInfo, Store
from recordio.types import Ints, IntTable

# One row for each line of a file.
_LineTable: TypeAlias = IntTable
_LINE_NUMBER = 0  # starts at 1
_START = 1  # the offset of the line's first byte
_STOP = 2  # the offset of its terminator

_LINE_FEED = ord("\n")
_CARRIAGE_RETURN = ord("\r")
_GZIP_SIGNATURE = b"\x1f\x8b"
_SCAN_CHUNK_BYTES = 4 << 20
# Lines are fetched with one read, unless that would exceed either of these limits.
_MAX_UNUSED_BYTES_PER_LINE = 1 << 14
_MAX_COMBINED_READ_BYTES = 1 << 26


class _BaseFileSource(Source):
    """A source with one shard for each file."""

    keys: tuple[str, str]  # the two column names

    def __init__(self, files: list[StoredFile]) -> None:
        self._files = files
        paths = [_get_display_path(store, file_info) for store, file_info in files]
        common_directory = os.path.commonprefix(paths).rpartition("/")[0] + "/"
        self._relative_paths = [path.removeprefix(common_directory) for path in paths]

    def get_location(self, row: Ints) -> Location:
        _, file_info = self._files[row[SHARD]]
        return Location(redact_url(file_info.path), int(row[RECORD]))

    def describe_schema(self) -> tuple[str, dict[str, str]]:
        paths = [redact_url(file_info.path) for _, file_info in self._files]
        return format_name_list(paths, 1), dict.fromkeys(self.keys, "bytes")

    def get_fingerprint(self) -> str:
        sizes = [file_info.size for _, file_info in self._files]
        digest = hash_values(self._relative_paths, sizes)
        return f"{len(sizes)} files, {sum(sizes):,} bytes, {digest}"


class FileSource(_BaseFileSource):
    """One record for each file."""

    name = "from_files"
    keys = ("name", "content")

    def __init__(self, files: list[StoredFile]) -> None:
        super().__init__(files)
        self.record_counts = np.ones(len(files), np.int64)
        self._sizes = np.array([file_info.size for _, file_info in files], np.int64)

    def get_input_bytes(self, rows: IntTable) -> int:
        return int(self._sizes[rows[:, SHARD]].sum())

    def load_table(self, context: ExecutionContext, job: SourceJob) -> Table:
        file_indices = job.rows[:, SHARD].tolist()
        files = [self._files[index] for index in file_indices]
        names = BytesColumn.from_list([self._relative_paths[index] for index in file_indices])
        contents = BytesColumn.from_list([store.read_file(file_info) for store, file_info in files])
        return Table({"name": names, "content": contents}, len(job))


class LineSource(_BaseFileSource):
    """One record for each line, as bytes. A file is scanned when it is first needed."""

    keys = ("key", "text")

    def __init__(self, files: list[StoredFile], skip_header: int, skip_blank: bool) -> None:
        super().__init__(files)
        self.name = f"from_lines({skip_header}, {skip_blank})"
        self.record_counts = np.full(len(files), -1, np.int64)
        self._skip_header = skip_header
        self._skip_blank = skip_blank
        self._line_tables: dict[int, _LineTable] = {}  # by shard index

    def count_records(self, context: ExecutionContext, shard_index: int, limit: int) -> int:
        self._ensure_line_table(context, shard_index)
        return super().count_records(context, shard_index, limit)

    def _ensure_line_table(self, context: ExecutionContext, shard_index: int) -> None:
        if shard_index in self._line_tables:
            return
        lines = _find_lines(context, *self._files[shard_index])[self._skip_header :]
        if self._skip_blank:
            lines = lines[lines[:, _STOP] > lines[:, _START]]
        self._line_tables[shard_index] = lines
        self.record_counts[shard_index] = len(lines)

    def plan_read(
        self,
        context: ExecutionContext,
        epoch_key: int,
        shard_indices: Ints,
        record_indices: Ints,
        read_options: ReadOptions,
    ) -> SourceJob:
        for shard_index in np.unique(shard_indices).tolist():
            self._ensure_line_table(context, shard_index)
        return super().plan_read(context, epoch_key, shard_indices, record_indices, read_options)

    def load_table(self, context: ExecutionContext, job: SourceJob) -> Table:
        keys = [""] * len(job)
        texts = [b""] * len(job)
        for shard_index, rows in group_indices_by_value(job.rows[:, SHARD]):
            lines = self._line_tables[shard_index][job.rows[rows, RECORD]]
            line_numbers = lines[:, _LINE_NUMBER].tolist()
            line_texts = _read_lines(*self._files[shard_index], lines)
            path = self._relative_paths[shard_index]
            for row, line_number, text in zip(rows.tolist(), line_numbers, line_texts, strict=True):
                keys[row] = f"{path}:{line_number}"
                texts[row] = text
        columns: Columns = {
            "key": BytesColumn.from_list(keys),
            "text": BytesColumn.from_list(texts),
        }
        return Table(columns, len(job))


def _get_display_path(store: Store, file_info: FileInfo) -> str:
    if store.is_local:
        return to_absolute_path(store.get_absolute_path(file_info.path))
    return redact_url(file_info.path)


def _find_lines(context: ExecutionContext, store: Store, file_info: FileInfo) -> _LineTable:
    """Return all lines of a file. A line ends with LF, CRLF, CR or the end of the file."""
    signature = store.read_range(file_info, 0, len(codecs.BOM_UTF8))
    path = redact_url(file_info.path)
    if signature.startswith(_GZIP_SIGNATURE):
        raise DataError("This file is compressed. Decompress it.", path, kind="text")
    if signature.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise DataError("This file is UTF-16. Save it as UTF-8.", path, kind="text")

    start_chunks = [np.array([len(signature) if signature == codecs.BOM_UTF8 else 0])]
    stop_chunks = []
    for offset in range(0, file_info.size, _SCAN_CHUNK_BYTES):
        context.raise_if_cancelled()
        # Read one more byte on each side, to detect a CRLF that spans two chunks.
        data = store.read_range(file_info, max(offset - 1, 0), offset + _SCAN_CHUNK_BYTES + 1)
        padded = np.frombuffer((b" " if offset == 0 else b"") + data + b" ", np.uint8)
        previous_bytes, next_bytes = padded, padded[2:]
        chunk = padded[1 : 1 + min(_SCAN_CHUNK_BYTES, file_info.size - offset)]
        # The index of the last byte of each terminator.
        ends = np.flatnonzero((chunk == _LINE_FEED) | (chunk == _CARRIAGE_RETURN))
        ends = ends[(chunk[ends] == _LINE_FEED) | (next_bytes[ends] != _LINE_FEED)]
        is_crlf = (chunk[ends] == _LINE_FEED) & (previous_bytes[ends] == _CARRIAGE_RETURN)
        start_chunks.append(offset + ends + 1)
        stop_chunks.append(offset + ends - is_crlf)
    starts = np.concatenate(start_chunks)
    stops = np.concatenate([*stop_chunks, [file_info.size]])
    lines = np.stack((np.arange(1, len(starts) + 1), starts, stops), 1)
    return lines[:-1] if starts[-1] == file_info.size else lines


def _read_lines(store: Store, file_info: FileInfo, lines: _LineTable) -> list[bytes]:
    """Return the text of these `lines` of a file, without terminators."""
    starts, stops = lines[:, _START], lines[:, _STOP]
    ranges = zip(starts.tolist(), stops.tolist(), strict=True)
    offset = int(starts.min())
    size = int(stops.max()) - offset
    unused_size = size - (stops - starts).sum()
    if unused_size > _MAX_UNUSED_BYTES_PER_LINE * len(lines) or size >= _MAX_COMBINED_READ_BYTES:
        return [store.read_range(file_info, start, stop) for start, stop in ranges]
    data = store.read_range(file_info, offset, offset + size)
    return [data[start - offset : stop - offset] for start, stop in ranges]
