"""`RemoteStore`: file operations through fsspec, with retries, read-ahead and redacted errors."""

from __future__ import annotations

import contextlib
import errno
import gzip
import os
import random
import re
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from recordio.arguments import import_optional
from recordio.concurrency.thread_pool import ThreadPool, wait_for_result
from recordio.errors import Error, StorageError, UsageError
from recordio.formatting import escape_unprintable
from recordio.redaction import redact_text
from recordio.storage.file_objects import FileReader, FileWriter
from recordio.storage.paths import join_path, redact_url
from recordio.storage.store import FileInfo, Store, build_file_changed_error
from recordio.types import Json

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem as FileSystem

T = TypeVar("T")
FsspecInfo = dict[str, Json]  # what fsspec's `info` and `ls` return for one path

MAX_ATTEMPTS = 7
INITIAL_RETRY_DELAY = 0.1  # seconds before the first retry; the delay doubles with each attempt
_RETRY_TIMEOUT = 60  # seconds for all attempts, because some backends also retry internally
_PERMISSION_STATUSES = (401, 403)
_THROTTLING_STATUSES = (429, 503)

_CHUNK_SIZE = 4 << 20
_FIRST_CHUNK_SIZE = _CHUNK_SIZE // 8  # many readers need only the first records
_MAX_PREFETCHED_CHUNKS = 12

_INITIAL_PART_SIZE = 16 << 20
# S3 allows 10,000 parts. The part size doubles whenever an upload reaches this multiple of it,
# so an object of 5 TiB has about 6,000 parts.
_PART_GROWTH_RATIO = 1000
_MAX_PART_SIZE = 2 << 30

# The keys of an `FsspecInfo` that can identify an object's version, in order of preference.
_VERSION_KEYS = (
    "ETag",
    "etag",
    "generation",
    "blob_id",
    "xet_hash",
    "LastModified",
    "created",
    "mtime",
)


class RemoteStore(Store):
    """A store for any fsspec file system.

    `object_stores`, `huggingface` and `http` have the subclasses for specific backends.
    """

    is_local = False
    module_name = "fsspec"  # the optional dependency that implements the backend
    extra_name = "http"  # the package extra that installs it
    forced_options: ClassVar[dict[str, Json]] = {}  # these override the user's storage options

    def __init__(self, url: str, options: dict[str, Json]) -> None:
        super().__init__()
        self._url = url
        self._options = options
        self._pid_and_fs: tuple[int, FileSystem] | None = None
        self._verified_versions: dict[FileInfo, str] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._url, self._options)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._url.partition('://')[0]})"

    @property
    def fs(self) -> FileSystem:
        """The fsspec file system. It is not fork-safe, so a child process creates a new one."""
        if self._pid_and_fs is None or self._pid_and_fs[0] != os.getpid():
            fs = self._create_file_system(self._options | self.forced_options)
            self._pid_and_fs = os.getpid(), fs
        return self._pid_and_fs[1]

    @property
    def has_fixed_part_size(self) -> bool:
        """Whether s3fs is configured for a server that requires equal parts, such as R2."""
        return bool(getattr(self.fs, "fixed_upload_size", False))

    def _create_file_system(self, options: dict[str, Json]) -> FileSystem:
        """Return fsspec's instance for `options`, which it caches for each process."""
        import_optional(self.module_name, self.extra_name)
        fsspec = import_optional("fsspec", self.extra_name)
        try:
            return fsspec.core.url_to_fs(self._url, **{"use_listings_cache": False, **options})[0]
        except (ValueError, ImportError, TypeError) as error:
            reason = self._format_error(error)
            raise UsageError(f"Can't open {redact_url(self._url)}: {reason}") from None

    def prepare_for_exit(self) -> None:
        """Keep host names resolvable in an exit handler, where asyncio's executor is shut down."""
        if self.fs.async_impl:
            self.fs.loop.set_default_executor(_InlineExecutor())

    def get_absolute_path(self, path: str) -> str:
        return path

    def get_real_path(self, path: str) -> str:
        """Return one canonical URL for all schemes and address forms that refer to `path`."""
        protocols = self.fs.protocol
        scheme = protocols if isinstance(protocols, str) else protocols[0]
        name = self.fs._strip_protocol(path).strip("/")
        return f"{scheme}://{self._get_host_prefix(path)}{name}"

    def _get_host_prefix(self, url: str) -> str:
        """Return "host/" if the backend omits the host from its paths, and "" for a bucket."""
        origin, root_path = self._get_origin_and_root_path(url)
        return "" if root_path else redact_url(origin).partition("://")[2]

    def _get_origin_and_root_path(self, url: str) -> tuple[str, str]:
        """Return `scheme://authority/` of `url`, and the backend's path prefix for it."""
        origin = "/".join(url.split("/", 3)[:3]) + "/"
        return origin, self.fs._strip_protocol(origin + "_").lstrip("/").removesuffix("_")

    def _format_error(self, error: BaseException) -> str:
        """Return the type and message of `error` without credentials.

        A backend can quote a storage option or a fragment of the URL, which `redact_text` would
        not recognize.
        """
        redacted_url = redact_url(self._url)
        text = redact_text(f"{type(error).__name__}: {error}".replace(self._url, redacted_url))
        public_parts = _split_url(redacted_url)
        secret_parts = [part for part in _split_url(self._url) if part not in public_parts]
        for secret in (*_iter_strings(self._options), *secret_parts):
            if len(secret) > 3:
                text = text.replace(secret, "***")
        return escape_unprintable(text)

    def send_request(
        self, action: str, path: str, request: Callable[[], T], *, retry: bool = True
    ) -> T:
        """Return `request()`, retrying transient errors with exponential backoff.

        A persistent failure raises `StorageError` ("Can't {action} {path}"), never `DataError`.
        """
        max_attempts = MAX_ATTEMPTS if retry else 1
        deadline = time.monotonic() + _RETRY_TIMEOUT
        for attempt in range(1, max_attempts + 1):
            try:
                return request()
            except Error:
                raise
            except Exception as error:
                reason = self._format_error(error)
                status = get_http_status(error)
                if _is_permanent(error) or attempt == max_attempts or time.monotonic() > deadline:
                    break
                backoff = INITIAL_RETRY_DELAY * 2 ** (attempt - 1) * random.uniform(0.5, 1.5)
                time.sleep(max(backoff, _get_retry_after(error)))
        # Raise outside the `except` block, because a chained backend error would expose the URL.
        message = f"Can't {action} {escape_unprintable(redact_url(path))}: {reason}"
        if status not in _PERMISSION_STATUSES:
            raise StorageError(message)
        message = f"{message.rstrip('.')}. Access was denied, so check the credentials."
        if action in ("read", "list"):
            message += " Without permission to list the directory, name the shards, as in name@4."
        permission_error = StorageError(message)
        permission_error.errno = errno.EACCES
        raise permission_error

    def _request_file_info(self, path: str, request: Callable[[], FsspecInfo]) -> FileInfo | None:
        """Return the result of `request` as a `FileInfo`, or None if `path` does not exist."""

        def fetch_file_info() -> FileInfo | None:
            with _skip_missing_path():
                return _to_file_info(path, request())
            return None

        return self.send_request("read", path, fetch_file_info)

    def stat(self, path: str) -> FileInfo | None:
        return self._request_file_info(path, lambda: self.fs.info(path))

    def _request_listing(
        self, path: str, request: Callable[[], Iterable[FsspecInfo]]
    ) -> list[FileInfo]:
        """Return the results of `request` sorted by URL, or [] if `path` does not exist."""

        def fetch_listing() -> list[FsspecInfo]:
            with _skip_missing_path():
                return list(request())
            return []

        def build_url(name: str) -> str:
            """Restore the scheme and authority of `path`, which the backend's names can lack."""
            if name.lstrip("/").startswith(root_path):
                return origin + name.lstrip("/").removeprefix(root_path)
            return str(self.fs.unstrip_protocol(name))

        origin, root_path = self._get_origin_and_root_path(path)
        listing = self.send_request("list", path, fetch_listing)
        info_by_url = {build_url(info["name"]): info for info in listing}
        return [_to_file_info(url.rstrip("/"), info_by_url[url]) for url in sorted(info_by_url)]

    def list_all_entries(self, directory: str) -> list[FileInfo]:
        """Return the files and subdirectories of `directory`, including hidden ones."""
        entries = self._request_listing(directory, lambda: self.fs.ls(directory, detail=True))
        return [entry for entry in entries if entry.path.rstrip("/") != directory.rstrip("/")]

    def list_names(self, directory: str) -> list[str]:
        return [entry.name for entry in self.list_all_entries(directory)]

    def list_entries(self, directory: str) -> list[FileInfo]:
        entries = self.list_all_entries(directory)
        return [entry for entry in entries if not entry.name.startswith(".")]

    def _request_glob(self, pattern: str) -> list[FileInfo]:
        return self._request_listing(pattern, lambda: self.fs.glob(pattern, detail=True).values())

    def expand_glob(self, pattern: str) -> list[FileInfo]:
        # Unlike the standard library, fsspec matches hidden files and staging directories.
        entries = self._request_glob(pattern)
        return [entry for entry in entries if not re.search(r"/\.recordio-|/\.[^/]*$", entry.path)]

    def find_journals(self, directory_pattern: str) -> list[FileInfo]:
        """Return the commit journals in the directories that match `directory_pattern`."""
        return self._request_glob(join_path(directory_pattern, ".recordio-*.old"))

    def check_unchanged(self, file_info: FileInfo) -> None:
        """Raise a `DataError` of kind "changed" if the object no longer matches `file_info`."""
        current_info = self.stat_file(file_info.path)
        if current_info is None or not current_info.is_same_version(file_info):
            raise build_file_changed_error(file_info.path)

    def _verify_version(self, file_info: FileInfo, response_version: str | None) -> None:
        """Raise if the object has changed. Only a new `response_version` needs a request."""
        if response_version and self._verified_versions.get(file_info) != response_version:
            if response_version.strip('"') != file_info.version_id:
                self.check_unchanged(file_info)
            self._verified_versions[file_info] = response_version

    def _fetch_range(self, file_info: FileInfo, start: int, stop: int) -> bytes:
        """Request a range of the stored bytes once, without retries."""
        return self.fs.cat_file(file_info.path, start=start, end=stop)  # type: ignore[no-any-return]

    def read_range(self, file_info: FileInfo, start: int, stop: int) -> bytes:
        stop = min(stop, file_info.size)

        def fetch_complete_range() -> bytes:
            try:
                data = self._fetch_range(file_info, start, stop)
                if len(data) == file_info.size:  # the backend may have ignored the range
                    return data[start:stop]
                if len(data) != stop - start:
                    raise ConnectionError(f"expected {stop - start} bytes; got {len(data)}")
            except Exception as error:
                # If the object was replaced or removed, report that instead of retrying.
                is_throttled = get_http_status(error) in _THROTTLING_STATUSES
                if not isinstance(error, Error) and not is_throttled:
                    with contextlib.suppress(StorageError):
                        self.check_unchanged(file_info)
                raise
            return data

        if start >= stop:
            return b""
        return self.send_request("read", file_info.path, fetch_complete_range)

    def read_verified_range(self, file_info: FileInfo, start: int, stop: int) -> bytes:
        """Like `read_range`, but also verify the object's version.

        Frame CRCs alone cannot detect that consecutive ranges came from two versions.
        """
        data = self.read_range(file_info, start, stop)
        if len(data) < file_info.size and file_info not in self._verified_versions:
            self.check_unchanged(file_info)
        return data

    def read_file(self, file_info: FileInfo) -> bytes:
        """Return the content, decompressed if it was uploaded with `gsutil cp -Z`."""
        data = self.read_range(file_info, 0, file_info.size)
        is_text = file_info.name.endswith((".json", ".txt"))  # S3 listings omit the encoding
        if data.startswith(b"\x1f\x8b") and (file_info.content_encoding == "gzip" or is_text):
            return self.send_request(
                "decompress", file_info.path, lambda: gzip.decompress(data), retry=False
            )
        return data

    def open_reader(self, file_info: FileInfo) -> FileReader:
        return _PrefetchingReader(self, file_info)

    def create_file(self, path: str) -> FileWriter:
        return _UploadWriter(self, path)

    def create_directory(self, directory: str) -> None:
        """Do nothing, because object stores have no directories."""

    def copy_file(self, source: str, target: str) -> None:
        self.send_request("write", target, lambda: self.fs.cp_file(source, target))

    def move_file(self, source: str, target: str) -> None:
        self.copy_file(source, target)
        self.remove_file(source)

    def remove_file(self, path: str) -> None:
        self._request_removal(path, lambda: self.fs.rm_file(path))

    def remove_directory(self, directory: str) -> None:
        self._request_removal(directory, lambda: self.fs.rm(directory, recursive=True))

    def _request_removal(self, path: str, request: Callable[[], object]) -> None:
        def remove_if_exists() -> None:
            with contextlib.suppress(FileNotFoundError):
                request()

        self.send_request("remove", path, remove_if_exists)

    def sync_path(self, path: str) -> None:
        """Do nothing, because a finished upload is already durable."""


class _InlineExecutor(ThreadPoolExecutor):
    """Runs each task on the calling thread. asyncio accepts only a `ThreadPoolExecutor`."""

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        future.set_result(function(*args, **kwargs))
        return future


def _to_file_info(path: str, info: FsspecInfo) -> FileInfo:
    version_id = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
    return FileInfo(
        path,
        size=int(info.get("size") or 0),
        is_directory=info["type"] == "directory",
        version_id=version_id.strip('"'),
        content_encoding=info.get("contentEncoding") or "",
    )


def _split_url(url: str) -> list[str]:
    return re.split(r"[/:@?#&]", url)


def _iter_strings(value: object) -> Iterator[str]:
    """Yield every string in a nested structure of dicts, lists and tuples."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_strings(item)


@contextlib.contextmanager
def _skip_missing_path() -> Iterator[None]:
    """Suppress `FileNotFoundError`, unless the backend raised it for a permission error."""
    try:
        yield
    except FileNotFoundError as error:
        if get_http_status(error) in _PERMISSION_STATUSES:
            raise


def get_http_status(error: BaseException) -> int | None:
    """Return the HTTP status of a backend's error. Each backend uses a different attribute."""
    # s3fs and gcsfs raise these for a 403. A `PermissionError` with an errno is about a local file.
    is_remote_permission_error = isinstance(error, PermissionError) and not error.errno
    if is_remote_permission_error or str(error).startswith("Forbidden"):
        return 403
    for source in (error, getattr(error, "response", None)):
        for attribute in ("status", "status_code", "code"):
            if isinstance(status := getattr(source, attribute, None), int):
                return status
    # The Hugging Face Hub reports a private repository as a missing one.
    cause = error.__cause__ if isinstance(error, FileNotFoundError) else None
    return get_http_status(cause) if cause else None


def _is_permanent(error: Exception) -> bool:
    """Return whether the request itself is invalid, so that a retry cannot succeed."""
    if status := get_http_status(error):
        return 400 <= status < 500 and status not in (408, 429)
    return (
        isinstance(error, FileNotFoundError | PermissionError | TypeError | NotImplementedError)
        or type(error) is ValueError  # its subclasses indicate a malformed response
        or "Credentials" in type(error).__name__
    )


def _get_retry_after(error: Exception) -> int:
    """Return the delay in seconds from the response's Retry-After header, or 0."""
    headers = getattr(getattr(error, "response", error), "headers", None) or {}
    seconds = headers.get("Retry-After", "")
    return min(int(seconds), _RETRY_TIMEOUT) if seconds.isdigit() else 0


class _PrefetchingReader(FileReader):
    """Fetches one small chunk first, and then keeps several chunk requests in flight."""

    def __init__(self, store: RemoteStore, file_info: FileInfo) -> None:
        super().__init__(file_info.size)
        self._store = store
        self._file_info = file_info
        self._pool = ThreadPool(_MAX_PREFETCHED_CHUNKS, "recordio-io")
        self._pending_chunks: deque[Future[bytes]] = deque()
        self._next_request_offset = 0
        self._chunk = memoryview(b"")
        self._chunk_offset = 0

    def _read_at(self, buffer: memoryview, offset: int) -> int:
        if offset >= self._file_size:
            return 0
        if not self._chunk_offset <= offset < self._chunk_offset + len(self._chunk):
            self._load_chunk(offset)
        start = offset - self._chunk_offset
        data = self._chunk[start : start + len(buffer)]
        buffer[: len(data)] = data
        return len(data)

    def _load_chunk(self, offset: int) -> None:
        """Make the chunk that starts at `offset` current, and request the following chunks."""
        if offset != self._chunk_offset + len(self._chunk):  # a non-sequential read
            self._pending_chunks.clear()
            self._next_request_offset = offset
        self._chunk = memoryview(b"")
        self._chunk_offset = offset
        max_pending_count = _MAX_PREFETCHED_CHUNKS if offset else 1
        while (
            self._next_request_offset < self._file_size
            and len(self._pending_chunks) < max_pending_count
        ):
            start = self._next_request_offset
            stop = start + (_CHUNK_SIZE if start else _FIRST_CHUNK_SIZE)
            self._pending_chunks.append(
                self._pool.submit(self._store.read_verified_range, self._file_info, start, stop)
            )
            self._next_request_offset = stop
        self._chunk = memoryview(wait_for_result(self._pending_chunks[0]))
        self._pending_chunks.popleft()

    def close(self) -> None:
        super().close()
        self._pool.shutdown()


class _UploadWriter(FileWriter):
    """A multipart upload. The backend retries each part, and the object appears at `finish`."""

    def __init__(self, store: RemoteStore, path: str) -> None:
        super().__init__()
        self._store = store
        self._path = path
        self._part_size = _INITIAL_PART_SIZE
        self._file = store.send_request(
            "write", path, lambda: store.fs.open(path, "wb", _INITIAL_PART_SIZE)
        )

    def _append_bytes(self, data: bytes | bytearray | memoryview) -> None:
        store = self._store
        store.send_request(
            "write", self._path, lambda: self._file.write(memoryview(data)), retry=False
        )
        should_grow = self.tell() + len(data) >= _PART_GROWTH_RATIO * self._part_size
        if should_grow and self._part_size < _MAX_PART_SIZE and not store.has_fixed_part_size:
            self._part_size *= 2
            self._file.blocksize = self._part_size

    def finish(self) -> None:
        self._store.send_request("write", self._path, self._file.close, retry=False)

    def abort(self) -> None:
        with contextlib.suppress(Exception):
            self._file.discard()
            self._file.closed = True  # otherwise fsspec's finalizer would complete the upload
