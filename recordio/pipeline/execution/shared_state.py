"""A JSON object that a process shares with the workers of its PyTorch DataLoaders."""

import contextlib
import functools
import json
import os
import sys
import tempfile
from collections.abc import Callable

from recordio.pipeline.distributed.rank_detection import get_torch_worker
from recordio.storage.disk_cache import open_locked
from recordio.types import Json


class SharedStateFile:
    """A temporary JSON file. Its path identifies the workers' parent, so ranks don't share it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _get_path(self) -> str:
        parent = sys.modules["multiprocessing"].parent_process() if get_torch_worker() else None
        return f"{_get_path_prefix(parent.pid if parent else os.getpid())}-{self._name}"

    def exists(self) -> bool:
        return "torch" in sys.modules and os.path.exists(self._get_path())

    def read_values(self) -> dict[str, Json]:
        """Return the object, which is empty if no process has written to it."""
        if not self.exists():
            return {}
        with open_locked(self._get_path()) as file:
            return dict(json.loads(file.read() or "{}"))

    def update_value(self, key: str, function: Callable[[Json], Json]) -> Json:
        """Atomically set `key` to `function(value)`, and return that. A missing value is None."""
        with open_locked(self._get_path()) as file:
            values = json.loads(file.read() or "{}")
            values[key] = function(values.get(key))
            file.seek(0)
            file.write(json.dumps(values).encode())
            file.truncate()
        return values[key]

    def remove_file(self) -> None:
        """Delete the file, unless this process is a worker."""
        if self.exists() and get_torch_worker() is None:
            with contextlib.suppress(OSError):
                os.unlink(self._get_path())


@functools.cache
def _get_path_prefix(pid: int) -> str:
    """Return the path prefix of the files of process `pid`.

    It includes the start time, because a killed process with the same PID may have left its files.
    """
    import psutil

    process = psutil.Process(pid)
    start_time = round((process.create_time() - psutil.boot_time()) * 100)
    return os.path.join(tempfile.gettempdir(), f"recordio-epochs-{pid}-{start_time}")
