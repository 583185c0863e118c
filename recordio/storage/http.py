"""`HttpStore`: read-only access to web servers.

fsspec provides the session and its settings, and parses directory index pages. This module sends
the other requests itself, because fsspec re-quotes URLs, reports a permission error as a missing
file, and buffers a whole file in memory if the server ignores range requests.
"""

import contextlib
import glob
import hashlib
import os
import threading
import time
import urllib.parse
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, BinaryIO

from recordio import system
from recordio.arguments import import_optional
from recordio.concurrency.thread_pool import IO_THREAD_COUNT, map_in_order
from recordio.errors import StorageError, UsageError
from recordio.storage import disk_cache
from recordio.storage.paths import redact_url
from recordio.storage.remote import FsspecInfo, RemoteStore, get_http_status
from recordio.storage.store import FileInfo
from recordio.types import Json

_DOWNLOAD_CHUNK_SIZE = 1 << 20
_IDLE_TIMEOUT = 300  # seconds
_CACHE_POLL_INTERVAL = 0.05  # seconds
_SAFE_URL_CHARACTERS = "%/:?#[]@!$&'()*+,;="
_PARTIAL_CONTENT = 206
_RANGE_NOT_SATISFIABLE = 416
# A server that answers HEAD with one of these can still accept GET, as for a presigned URL.
_HEAD_REJECTION_STATUSES = (400, 401, 403, 404, 405, 501)


class HttpStore(RemoteStore):
    """Reads with range requests, or from a cached download if the server ignores them."""

    module_name = "aiohttp"
    extra_name = "http"
    can_list = False  # few servers have index pages, and those omit hidden files

    def __init__(self, url: str, options: dict[str, Json]) -> None:
        # Re-quoting would invalidate a signature in the URL that a server redirects to.
        client_kwargs = {"requote_redirect_url": False, **options.get("client_kwargs", {})}
        super().__init__(url, options | {"client_kwargs": client_kwargs})
        self._supports_ranges: bool | None = None  # None until a response shows it
        self._range_probe_lock = threading.Lock()
        self._download_suffix = f"{os.urandom(8).hex()}-download"
        weakref.finalize(self, _remove_downloads, self._download_suffix, os.getpid())

    def __reduce__(self) -> tuple[object, ...]:
        """Let worker processes share this store's downloads, which only this process removes."""
        state = {
            "_download_suffix": self._download_suffix,
            "_supports_ranges": self._supports_ranges,
        }
        return *super().__reduce__(), state

    def get_real_path(self, path: str) -> str:
        return path.rstrip("/")

    def create_directory(self, directory: str) -> None:
        raise UsageError(f"Can't write to {redact_url(directory)}: HTTP URLs are read-only.")

    def _run_async(self, coroutine_function: Callable[..., object], *args: object) -> Any:
        """Run `coroutine_function` on fsspec's event loop, and return its result."""
        return import_optional("fsspec.asyn", "http").sync(self.fs.loop, coroutine_function, *args)

    @contextlib.contextmanager
    def _open_response(self, method: str, url: str, headers: dict[str, str]) -> Iterator[Any]:
        """Yield an aiohttp response whose body is not decompressed.

        For status 206, the body has already been read into the attribute `body`.
        """
        fs = self.fs
        aiohttp = import_optional("aiohttp", "http")
        yarl = import_optional("yarl", "http")
        options = {"allow_redirects": True, **fs.kwargs, "auto_decompress": False}
        options["headers"] = {**options.get("headers", {}), **headers}
        if "timeout" not in fs.client_kwargs:  # no total timeout, as long as data keeps arriving
            timeout = aiohttp.ClientTimeout(sock_connect=30, sock_read=_IDLE_TIMEOUT)
            options.setdefault("timeout", timeout)

        async def fetch_response() -> Any:
            encoded_url = yarl.URL(urllib.parse.quote(url, _SAFE_URL_CHARACTERS), encoded=True)
            session = await fs.set_session()
            response = await session.request(method, encoded_url, **options)
            response.raise_for_status()
            response.body = await response.read() if response.status == _PARTIAL_CONTENT else None
            return response

        response = self._run_async(fetch_response)
        try:
            yield response
        finally:
            if response.status != _PARTIAL_CONTENT:
                fs.loop.call_soon_threadsafe(response.release)

    def _fetch_file_info(
        self, method: str, url: str, accept_encoding: str = "identity"
    ) -> FileInfo | None:
        """Return the metadata from one HEAD or GET request, or None if it has no size."""
        request_headers = {"Accept-Encoding": accept_encoding}
        if method == "GET":
            request_headers["Range"] = "bytes=0-0"
        with self._open_response(method, url, request_headers) as response:
            headers = response.headers
        is_gzip_on_gcs = headers.get("x-goog-stored-content-encoding") == "gzip"
        if is_gzip_on_gcs and accept_encoding == "identity":
            # Unless the client accepts gzip, Google decompresses the object and ignores ranges.
            return self._fetch_file_info(method, url, "gzip")
        if response.content_type == "text/html" and response.url.path.endswith("/"):
            return FileInfo(url.rstrip("/"), size=0, is_directory=True)
        if response.status == _PARTIAL_CONTENT:
            size = headers.get("Content-Range", "").rpartition("/")[2]
        else:
            size = headers.get("Content-Length", "")
        if not size.isdigit():
            return None
        if response.status == _PARTIAL_CONTENT or headers.get("Accept-Ranges") == "bytes":
            if self._supports_ranges is None:
                self._supports_ranges = True
        return FileInfo(
            url,
            size=int(size),
            version_id=_get_version_header(headers).strip('"'),
            content_encoding="gzip" if headers.get("Content-Encoding") == "gzip" else "",
        )

    def stat(self, path: str) -> FileInfo | None:
        def try_head_then_get() -> FileInfo | None:
            for method in ("HEAD", "GET"):
                try:
                    if file_info := self._fetch_file_info(method, path):
                        return file_info
                except Exception as error:
                    status = get_http_status(error)
                    if status == _RANGE_NOT_SATISFIABLE:  # an empty file has no byte 0
                        return FileInfo(path, size=0)
                    if status in (404, 410) and (method == "GET" or "?" not in path):
                        return None
                    if method == "GET" or status not in _HEAD_REJECTION_STATUSES:
                        raise
            raise StorageError(
                f"The server reports no size for {redact_url(path)}. Download the file first."
            )

        return self.send_request("read", path, try_head_then_get)

    def _request_listing(
        self, path: str, request: Callable[[], Iterable[FsspecInfo]]
    ) -> list[FileInfo]:
        """Stat each link of an index page, because the page has no sizes."""
        links = super()._request_listing(path, request)
        urls = {link.path for link in links if "?" not in link.path}  # a query only sorts the page
        return list(filter(None, map_in_order(self.stat, sorted(urls), IO_THREAD_COUNT)))

    def _fetch_range(self, file_info: FileInfo, start: int, stop: int) -> bytes:
        if self._supports_ranges is None and not self._is_downloaded(file_info):
            # Probe with one request, because each concurrent request could start a full download.
            with self._range_probe_lock:
                if self._supports_ranges is None:
                    return self._send_range_request(file_info, start, stop)
        if self._supports_ranges:
            return self._send_range_request(file_info, start, stop)
        return self._read_from_download(file_info, start, stop)

    def _send_range_request(self, file_info: FileInfo, start: int, stop: int) -> bytes:
        headers = _build_encoding_header(file_info) | {"Range": f"bytes={start}-{stop - 1}"}
        with self._open_response("GET", file_info.path, headers) as response:
            self._verify_version(file_info, _get_version_header(response.headers))
            if response.status == _PARTIAL_CONTENT:
                self._supports_ranges = True
                return response.body  # type: ignore[no-any-return]
            if stop - start == file_info.size and file_info.size < _DOWNLOAD_CHUNK_SIZE:
                return self._run_async(response.read)  # type: ignore[no-any-return]
            self._supports_ranges = False
            return self._read_from_download(file_info, start, stop, response)

    def _get_cache_key(self, file_info: FileInfo) -> str:
        version = ascii((file_info.path, file_info.size, file_info.version_id)).encode()
        return hashlib.sha256(version).hexdigest()[:16] + self._download_suffix

    def _is_downloaded(self, file_info: FileInfo) -> bool:
        return os.path.exists(disk_cache.get_copy_path(self._get_cache_key(file_info)))

    def _read_from_download(
        self, file_info: FileInfo, start: int, stop: int, open_response: Any = None
    ) -> bytes:
        """Read a range from the cached download of the file, which lasts as long as this store.

        If there is no download yet, create it from `open_response` or from a new request.
        """

        def save_body(response: Any, file: BinaryIO) -> None:
            while chunk := self._run_async(response.content.read, _DOWNLOAD_CHUNK_SIZE):
                file.write(chunk)
            if file.tell() != file_info.size:
                raise EOFError(f"expected {file_info.size} bytes; got {file.tell()}")

        def download_file(file: BinaryIO) -> None:
            aiohttp = import_optional("aiohttp", "http")
            headers = _build_encoding_header(file_info)
            try:
                if open_response is not None:
                    save_body(open_response, file)
                    return
                with self._open_response("GET", file_info.path, headers) as response:
                    self._verify_version(file_info, _get_version_header(response.headers))
                    save_body(response, file)
            except (ConnectionError, TimeoutError, aiohttp.ClientOSError) as error:
                raise EOFError(error) from None  # an OSError would be reported as a cache failure

        cache_key = self._get_cache_key(file_info)
        deadline = time.monotonic() + _IDLE_TIMEOUT
        while not disk_cache.ensure_copy(cache_key, file_info.size, download_file):
            if file_info.size > disk_cache.get_size_limit() or time.monotonic() > deadline:
                raise StorageError(
                    f"The server of {redact_url(file_info.path)} ignores range requests, and the "
                    "file doesn't fit in the cache. Increase RECORDIO_CACHE_SIZE, or download the "
                    "file first."
                )
            time.sleep(_CACHE_POLL_INTERVAL)  # unfinished downloads cannot be evicted
        copy_path = disk_cache.get_copy_path(cache_key)
        try:
            with open(copy_path, "rb", opener=system.open_for_reading) as file:
                file.seek(start)
                return file.read(stop - start)
        except FileNotFoundError:
            raise EOFError("the download was evicted from the cache") from None


def _build_encoding_header(file_info: FileInfo) -> dict[str, str]:
    """Return the header that requests the stored bytes, without transcoding."""
    return {"Accept-Encoding": file_info.content_encoding or "identity"}


def _get_version_header(headers: Mapping[str, str]) -> str:
    return str(headers.get("ETag") or headers.get("Last-Modified") or "")


def _remove_downloads(suffix: str, owner_pid: int) -> None:
    if owner_pid != os.getpid():  # a forked child must not remove its parent's downloads
        return
    for path in glob.glob(glob.escape(disk_cache.get_copy_path("")) + "*" + suffix):
        with contextlib.suppress(OSError):
            system.remove_file(path)
