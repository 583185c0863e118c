"""The hidden directory in which a writer creates its files before it commits them."""

import contextlib
import os
import stat

from recordio.concurrency.thread_pool import map_in_order
from recordio.errors import UsageError
from recordio.formatting import escape_unprintable
from recordio.storage.locks import DirectoryLock
from recordio.storage.paths import get_hidden_name, join_path, redact_url, split_path
from recordio.storage.store import Store


class StagingDirectory:
    """The staging directory of the output `output_name` in `output_directory`.

    Files are staged under `path` in `store`, which is usually `output_store`. A lock rejects a
    second writer of the same output. With `resume`, the files of an earlier run are retained.
    """

    def __init__(
        self, output_store: Store, output_directory: str, output_name: str, *, resume: bool = False
    ) -> None:
        self.output_store = output_store
        self.output_directory = output_directory
        default_path = join_path(output_directory, get_hidden_name(output_name, "tmp"))
        self.store, self.path = output_store.get_staging_location(default_path)
        self._lock = DirectoryLock(self.store, self.path)
        self._is_released = False
        if self.store.is_local:
            # Only the lock creates `path`, because the previous writer can still be removing it.
            self.store.create_directory(split_path(self.path)[0])
            if not self._lock.try_acquire():
                directory = (
                    escape_unprintable(redact_url(output_directory)) or "the current directory"
                )
                raise UsageError(
                    f"Another writer ({escape_unprintable(output_name)}) is writing to "
                    f"{directory}. Wait for it to finish, or close it."
                )
        else:
            self.store.create_directory(self.path)
        try:
            if not resume:
                self._remove_stale_files()
        except BaseException:
            self.discard()
            raise

    def _remove_stale_files(self) -> None:
        paths = [join_path(self.path, name) for name in self.store.list_names(self.path)]
        list(map_in_order(self.store.remove_file, paths, self.store.thread_count))

    @property
    def is_on_other_store(self) -> bool:
        return self.store is not self.output_store

    def inherit_private_mode(self, file_name: str) -> None:
        """Make the staging directory private if the existing output `file_name` is private."""
        if self.output_store.is_local:
            path = self.store.get_absolute_path(join_path(self.output_directory, file_name))
            with contextlib.suppress(OSError):
                if not os.stat(path).st_mode & stat.S_IROTH:
                    os.chmod(self.store.get_absolute_path(self.path), 0o700)

    def discard(self) -> None:
        """Remove the staged files, and unlock."""
        if not self._is_released:  # after a release, the directory can belong to another writer
            with contextlib.suppress(OSError):
                self.store.remove_directory(self.path)
        self.release()

    def release(self) -> None:
        """Unlock, and keep the staged files for a later run."""
        self._is_released = True
        self._lock.release()
