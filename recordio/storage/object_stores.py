"""The stores for S3, Google Cloud Storage, Azure and HDFS, and the store class of each scheme."""

import contextlib
import time
from abc import ABC, abstractmethod

from recordio.arguments import import_optional
from recordio.errors import StorageError
from recordio.formatting import escape_unprintable
from recordio.storage.http import HttpStore
from recordio.storage.huggingface import HuggingFaceStore
from recordio.storage.paths import redact_url
from recordio.storage.remote import FsspecInfo, RemoteStore
from recordio.storage.store import FileInfo
from recordio.types import Json

_S3_MAX_PART_COUNT = 10_000
_S3_COPY_PART_SIZE = 50 << 20  # the default of s3fs
_MIN_POLL_INTERVAL = 0.05  # seconds
_MAX_POLL_INTERVAL = 5


class _BucketStore(RemoteStore, ABC):
    """An object store whose readers can have permission to get objects and nothing else."""

    @abstractmethod
    def _fetch_object_info(self, bucket: str, key: str) -> FsspecInfo:
        """Return an object's metadata with one request that needs only permission to get it."""

    def _is_directory_url(self, path: str) -> bool:
        """Return whether `path` ends with a slash or is the root of a bucket."""
        return path.endswith("/") or not self.fs.split_path(path)[1]

    def stat(self, path: str) -> FileInfo | None:
        # Readers of public data lack the permission to request a bucket's metadata.
        if self._is_directory_url(path):
            return FileInfo(path, size=0, is_directory=True)
        return super().stat(path)

    def stat_file(self, path: str) -> FileInfo | None:
        bucket, key, version = self.fs.split_path(path)
        if version or not key:
            return super().stat_file(path)
        return self._request_file_info(
            path, lambda: self._fetch_object_info(bucket, key) | {"type": "file"}
        )


class S3Store(_BucketStore):
    """Amazon S3 and compatible servers."""

    module_name = "s3fs"
    extra_name = "s3"

    def _fetch_object_info(self, bucket: str, key: str) -> FsspecInfo:
        fs = self.fs
        response = fs.call_s3("head_object", fs.kwargs, Bucket=bucket, Key=key, **fs.req_kw)
        return {**response, "size": response["ContentLength"]}

    def copy_file(self, source: str, target: str) -> None:
        def copy_object() -> None:
            min_part_size = -(-self.fs.size(source) // _S3_MAX_PART_COUNT)  # rounded up
            options = {"block": min_part_size} if min_part_size > _S3_COPY_PART_SIZE else {}
            self.fs.cp_file(source, target, **options)

        self.send_request("write", target, copy_object)

    def remove_directory(self, directory: str) -> None:
        """Also abort the multipart uploads of a killed writer, which are invisible but billed."""
        super().remove_directory(directory)
        with contextlib.suppress(Exception):
            bucket, prefix, _ = self.fs.split_path(directory)
            response = self.fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix + "/")
            for upload in response.get("Uploads", ()):
                self.fs.call_s3(
                    "abort_multipart_upload",
                    Bucket=bucket,
                    Key=upload["Key"],
                    UploadId=upload["UploadId"],
                )


class GcsStore(_BucketStore):
    """Google Cloud Storage."""

    module_name = "gcsfs"
    extra_name = "gcs"

    def _fetch_object_info(self, bucket: str, key: str) -> FsspecInfo:
        return dict(self.fs.call("GET", "b/{}/o/{}", bucket, key, json_out=True))

    def stat(self, path: str) -> FileInfo | None:
        # Try the object first: gcsfs's `info` also lists, and logs a traceback if that is denied.
        if not self._is_directory_url(path):
            with contextlib.suppress(OSError):
                if file_info := self.stat_file(path):
                    return file_info
        return super().stat(path)

    def _fetch_range(self, file_info: FileInfo, start: int, stop: int) -> bytes:
        if not file_info.content_encoding:
            return super()._fetch_range(file_info, start, stop)
        # A range refers to the compressed bytes, which the client cannot decompress in isolation.
        session_kwargs = {**self._options.get("session_kwargs", {}), "auto_decompress": False}
        fs = self._create_file_system(self._options | {"session_kwargs": session_kwargs})
        return fs.cat_file(file_info.path, start=start, end=stop)  # type: ignore[no-any-return]


class AzureStore(RemoteStore):
    """Azure Blob Storage, as `az://container/name` or `abfss://container@account.../name`."""

    def _get_host_prefix(self, url: str) -> str:
        client = getattr(self.fs, "service_client", None)
        return f"{client.account_name}/" if client else ""

    def copy_file(self, source: str, target: str) -> None:
        """Wait for the copy: adlfs only starts it, and it fails if the source is removed first."""
        super().copy_file(source, target)
        poll_interval: float = _MIN_POLL_INTERVAL
        while True:
            status = self.send_request("write", target, lambda: self._fetch_copy_status(target))
            if status != "pending":
                break
            time.sleep(poll_interval)
            poll_interval = min(2 * poll_interval, _MAX_POLL_INTERVAL)
        if status in ("failed", "aborted"):
            raise StorageError(
                f"Can't write {escape_unprintable(redact_url(target))}: Azure reports the copy "
                f"status {status!r}. Run the command again."
            )

    def _fetch_copy_status(self, path: str) -> str | None:
        if (client := getattr(self.fs, "service_client", None)) is None:
            return None
        blob_client = client.get_blob_client(*self.fs.split_path(path)[:2])
        run_async = import_optional("fsspec.asyn", self.extra_name).sync
        status: str | None = run_async(self.fs.loop, blob_client.get_blob_properties).copy.status
        return status


class HdfsStore(RemoteStore):
    """HDFS through pyarrow. Unlike an object store, it has directories and renames."""

    def _fetch_range(self, file_info: FileInfo, start: int, stop: int) -> bytes:
        # If `start` is 0, `cat_file` opens a stream that is not seekable, and then seeks in it.
        with self.fs.open(file_info.path, "rb") as file:
            file.seek(start)
            return bytes(file.read(stop - start))

    def create_directory(self, directory: str) -> None:
        self.send_request("create", directory, lambda: self.fs.makedirs(directory, exist_ok=True))

    def move_file(self, source: str, target: str) -> None:
        self.send_request("write", target, lambda: self.fs.mv(source, target))


_STORE_CLASS_BY_SCHEME: dict[str, type[RemoteStore]] = {
    "s3": S3Store,
    "gs": GcsStore,
    "http": HttpStore,
    "https": HttpStore,
    "hf": HuggingFaceStore,
    "abfs": AzureStore,
    "abfss": AzureStore,
    "az": AzureStore,
    "hdfs": HdfsStore,
    "arrow_hdfs": HdfsStore,
}


def create_remote_store(url: str, options: dict[str, Json]) -> RemoteStore:
    scheme = url.partition("://")[0]
    return _STORE_CLASS_BY_SCHEME.get(scheme, RemoteStore)(url, options)
