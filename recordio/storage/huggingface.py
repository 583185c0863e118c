"""`HuggingFaceStore`: repositories and buckets on the Hugging Face Hub.

The Hub's fsspec file system caches every listing, reads megabytes beyond each range, and creates a
commit for each file. It is therefore used only for paths and listings, and `huggingface_hub`'s
client does the reads and writes.
"""

import hashlib
import posixpath
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any

from recordio.arguments import import_optional
from recordio.storage import disk_cache
from recordio.storage.paths import split_path
from recordio.storage.remote import FsspecInfo, RemoteStore
from recordio.storage.store import FileInfo, Store

_IDLE_TIMEOUT = 60  # seconds


class HuggingFaceStore(RemoteStore):
    """Stages a repository's files on the local disk, and uploads them as one Hub commit."""

    module_name = "huggingface_hub"
    extra_name = "hf"
    forced_options = {"skip_instance_cache": True}  # cached instances have stale listings

    @property
    def _hub(self) -> ModuleType:
        return import_optional(self.module_name, self.extra_name)

    @property
    def _api(self) -> Any:
        return self._hub.HfApi(endpoint=self.fs.endpoint, token=self.fs.token)

    def _resolve_repository(self, path: str) -> tuple[dict[str, str] | None, str]:
        """Return the API arguments that identify the repository, and the path inside it.

        For a bucket, which has no commits, the arguments are None.
        """
        location = self.fs.resolve_path(path)
        if not hasattr(location, "repo_id"):
            return None, path
        repository = {key: getattr(location, key) for key in ("repo_id", "repo_type", "revision")}
        return repository, location.path_in_repo.strip("/")

    def _fetch_info(self, path: str) -> FsspecInfo:
        repository, path_in_repo = self._resolve_repository(path)
        if repository is None or not path_in_repo:
            return dict(self.fs.info(path, refresh=True))
        matches = self._api.get_paths_info(paths=[path_in_repo], **repository)
        if not matches:
            raise FileNotFoundError(path)
        entry_type = "file" if hasattr(matches[0], "blob_id") else "directory"
        return {"type": entry_type, **vars(matches[0])}

    def stat(self, path: str) -> FileInfo | None:
        return self._request_file_info(path, lambda: self._fetch_info(path))

    def _request_listing(
        self, path: str, request: Callable[[], Iterable[FsspecInfo]]
    ) -> list[FileInfo]:
        self.fs.dircache.clear()
        return super()._request_listing(path, request)

    def _fetch_range(self, file_info: FileInfo, start: int, stop: int) -> bytes:
        hub = self._hub
        repository, path_in_repo = self._resolve_repository(file_info.path)
        if repository is None:
            url = self.fs.url(file_info.path)
        else:
            url = hub.hf_hub_url(filename=path_in_repo, endpoint=self.fs.endpoint, **repository)
        headers = hub.utils.build_hf_headers(token=self.fs.token)
        headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        response = hub.utils.get_session().get(url, headers=headers, timeout=_IDLE_TIMEOUT)
        hub.utils.hf_raise_for_status(response)
        self._verify_version(file_info, response.headers.get("ETag"))
        return response.content  # type: ignore[no-any-return]

    def get_staging_location(self, staging_directory: str) -> tuple[Store, str]:
        output_directory = split_path(staging_directory)[0]
        repository, _ = self.send_request(
            "write in", output_directory, lambda: self._resolve_repository(staging_directory)
        )
        if repository is None:
            return self, staging_directory
        digest = hashlib.sha256(f"{self.fs.endpoint} {staging_directory}".encode()).hexdigest()
        return Store(), posixpath.join(disk_cache.get_directory("uploads"), digest[:32])

    def commit_files(
        self, directory: str, local_paths: Mapping[str, str], removed_names: list[str]
    ) -> None:
        def create_commit() -> None:
            hub = self._hub
            repository, path_in_repo = self._resolve_repository(directory)
            additions = [
                hub.CommitOperationAdd(posixpath.join(path_in_repo, name), local_path)
                for name, local_path in local_paths.items()
            ]
            deletions = [
                hub.CommitOperationDelete(posixpath.join(path_in_repo, name))
                for name in removed_names
            ]
            first_visible_name = min(local_paths, key=lambda name: (name.startswith("."), name))
            self._api.create_commit(
                operations=additions + deletions,
                commit_message=f"Write {first_visible_name}",
                **(repository or {}),
            )

        self.send_request("write in", directory, create_commit)
