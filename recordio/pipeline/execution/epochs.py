"""Numbers the epochs of all datasets in this process.

Each dataset has an `EpochCounter`, and each iteration takes the counter's next epoch. The registry
stores, for each source and pipeline, the latest epoch that was started. A new counter continues
from there, unless a `seed=` has put it in a new scope, which counts from 0. The workers of
PyTorch's DataLoader use copies of a counter, so they report to their parent through shared files.

Every `set_epoch` has a version, higher than all earlier ones. Of two epoch numbers, the one with
the higher version applies.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from recordio.concurrency.shutdown import register_exit_handler
from recordio.errors import UsageError
from recordio.pipeline.core.bounded_cache import BoundedCache
from recordio.pipeline.core.stage import Stage
from recordio.pipeline.core.traversal import iterate_stages
from recordio.pipeline.distributed.rank_detection import WorkerInfo, get_torch_worker
from recordio.pipeline.execution.shared_state import SharedStateFile
from recordio.types import Json

_MAX_PEEK_COUNT = 16  # consecutive next(iter(dataset)) calls on a partition
_MAX_PIPELINE_COUNT = 10_000


def create_token() -> str:
    """Return a string that no other call returns, in any process."""
    return os.urandom(8).hex()


class _EpochProgress(NamedTuple):
    """The latest epoch that a pipeline has started. Later progress compares greater."""

    version: int = 0
    next_epoch: int = 0
    is_finished: bool = True


@dataclass
class _EpochSetting:
    """The argument of the latest `set_epoch` on one dataset."""

    epoch: int = 0
    version: int = 0
    token: str = field(default_factory=create_token)


@dataclass
class EpochCounter:
    """The epoch state of one dataset. Only the registry changes it."""

    key: str  # a hash of the sources and the stage types
    scope: str  # empty, unless a `seed=` has restarted the count
    settings: tuple[_EpochSetting, ...]  # those of the input datasets, then this dataset's
    version: int = 0  # of the `set_epoch` call or loaded state that `next_epoch` counts from
    next_epoch: int = 0
    is_explicit: bool = False  # `set_epoch` or a loaded state has set this counter
    skipped_from: EpochCounter | None = None  # skip() also advances the dataset it is called on
    peek_count: int = 0
    sampled_positions: list[int] = field(default_factory=list)  # a DataLoader's first indices
    worker_iteration_count: int | None = None  # None until a worker uses this copy
    token: str = field(default_factory=create_token)
    pid: int = field(default_factory=os.getpid)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        setting_versions = [setting.version for setting in self.settings]
        EPOCH_REGISTRY.observe_version(max(self.version, *setting_versions))

    def get_worker(self) -> WorkerInfo | None:
        """Return the DataLoader worker that this counter was copied to, if any."""
        return get_torch_worker() if self.pid != os.getpid() else None

    @property
    def scoped_key(self) -> str:
        return self.key + self.scope


def _compute_pipeline_key(root: Stage, worker: WorkerInfo | None) -> str:
    """Return a hash of the sources' identities and the stage types.

    `worker` is the DataLoader worker that built the dataset, if any. Each worker counts epochs
    under a separate key, so that one worker's start does not advance the epoch of the others.
    """
    stage_keys = [key for stage in iterate_stages(root) if (key := stage.get_registry_key())]
    return hashlib.sha256(ascii((stage_keys, worker and worker.id)).encode()).hexdigest()[:16]


class EpochRegistry:
    """The progress of every pipeline in this process, and the operations on counters."""

    def __init__(self) -> None:
        self._version = 0
        self._shared_progress = SharedStateFile("progress")
        self._shared_settings = SharedStateFile("settings")
        self._shared_iterations = SharedStateFile("iterations")
        self.clear()

    def clear(self) -> None:
        """Reset the registry to its state in a new process."""
        self._progress: BoundedCache[_EpochProgress] = BoundedCache(_MAX_PIPELINE_COUNT)
        self._fetch_counts: BoundedCache[int] = BoundedCache(_MAX_PIPELINE_COUNT)
        self._slice_counts: BoundedCache[dict[str, set[int]]] = BoundedCache(_MAX_PIPELINE_COUNT)
        self.remove_shared_files()

    def remove_shared_files(self) -> None:
        for file in (self._shared_progress, self._shared_settings, self._shared_iterations):
            file.remove_file()

    def observe_version(self, version: int) -> None:
        """Make later versions higher than `version`, which comes from another process."""
        self._version = max(self._version, version)

    def _create_version(self) -> int:
        self._version += 1
        return self._version

    def _get_progress(self, counter: EpochCounter) -> _EpochProgress:
        """Return the latest progress of the pipeline, in this process or in its workers."""
        local_progress = self._progress.get(counter.scoped_key) or _EpochProgress()
        worker_progress = _EpochProgress(
            *self._shared_progress.read_values().get(counter.scoped_key, ())
        )
        return max(local_progress, worker_progress)

    def _record_progress(self, counter: EpochCounter, progress: _EpochProgress) -> None:
        key = counter.scoped_key
        self._progress.put(key, max(progress, self._progress.get(key) or _EpochProgress()))
        if get_torch_worker():
            self._shared_progress.update_value(
                key, lambda stored: max(list(progress), stored or [])
            )

    # Counters

    def create_counter(
        self, root: Stage, inputs: Sequence[EpochCounter] = (), scope: str | None = None
    ) -> EpochCounter:
        """Return the counter of a new dataset that is built on the datasets of `inputs`.

        `scope` restarts the count. By default it is that of the first input that has one.
        """
        scope = scope or next((counter.scope for counter in inputs if counter.scope), "")
        settings = {setting.token: setting for counter in inputs for setting in counter.settings}
        key = _compute_pipeline_key(root, get_torch_worker())
        counter = EpochCounter(key, scope, (*settings.values(), _EpochSetting()))
        counter.version, counter.next_epoch, _ = self._get_progress(counter)
        if inputs and inputs[0].scoped_key == counter.scoped_key:
            counter.skipped_from = inputs[0].skipped_from
        return counter

    def change_rank(self, counter: EpochCounter, root: Stage) -> None:
        """Move `counter` to the pipeline `root` of another rank. Only an explicit epoch is kept."""
        # For a copy in a DataLoader worker, `begin_epoch` adds the number of earlier iterations.
        is_copy = counter.get_worker() is not None
        counter.key = _compute_pipeline_key(root, None if is_copy else get_torch_worker())
        if not counter.is_explicit:
            progress = _EpochProgress() if is_copy else self._get_progress(counter)
            counter.version, counter.next_epoch, _ = progress

    def set_epoch(self, counter: EpochCounter, epoch: int) -> None:
        """Set the next epoch of `counter`, and of the counters of datasets built on its dataset."""
        setting = counter.settings[-1]
        setting.epoch, setting.version = epoch, self._create_version()
        if self._shared_settings.exists():  # persistent workers have older copies
            self._shared_settings.update_value(setting.token, lambda _: [epoch, setting.version])
        self.apply_settings(counter)

    def apply_settings(self, counter: EpochCounter) -> None:
        """Apply the latest `set_epoch` of this counter's dataset, or of one that it is built on."""
        for setting in counter.settings:
            if setting.version > counter.version:
                counter.version, counter.next_epoch = setting.version, setting.epoch
                counter.is_explicit = True
                counter.peek_count = 0

    def load_shared_settings(self, counter: EpochCounter) -> None:
        """In a worker, load the parent's `set_epoch` calls since this copy was first used."""
        if counter.worker_iteration_count is None:
            counter.worker_iteration_count = 0
            # Create the file, because the parent writes to it only if it exists.
            self._shared_settings.update_value("", lambda _: None)
            return
        shared_settings = self._shared_settings.read_values()
        for setting in counter.settings:
            epoch, version = shared_settings.get(setting.token, (0, 0))
            if version > setting.version:
                setting.epoch, setting.version = epoch, version

    # Iterations

    def begin_epoch(self, counter: EpochCounter) -> int:
        """Return the epoch of a new iteration."""
        if worker := counter.get_worker():
            return counter.next_epoch + self._register_worker_iteration(counter, worker)
        counter.next_epoch += 1
        return counter.next_epoch - 1

    def _register_worker_iteration(self, counter: EpochCounter, worker: WorkerInfo) -> int:
        """Return the index of the DataLoader iteration that `worker` is starting.

        The index counts from the latest `set_epoch`, and is the same in all workers. The shared
        file has the counter's version, and the latest iteration's index, id and registered workers.
        """
        counter.worker_iteration_count = (counter.worker_iteration_count or 0) + 1
        # The workers of one iteration have the same base seed, and each registers once.
        base_seed = worker.seed - worker.id
        iteration_id = [base_seed, worker.num_workers, counter.worker_iteration_count]

        def register_worker(entry: Json) -> Json:
            if entry is None:
                return [counter.version, 0, iteration_id, [worker.id]]
            version, index, latest_iteration_id, worker_ids = entry
            if version > counter.version:  # a newer iteration has replaced this one
                return entry
            if version < counter.version:
                return [counter.version, 0, iteration_id, [worker.id]]
            if latest_iteration_id != iteration_id or worker.id in worker_ids:
                return [version, index + 1, iteration_id, [worker.id]]
            return [version, index, iteration_id, [*worker_ids, worker.id]]

        _, iteration_index, _, _ = self._shared_iterations.update_value(
            counter.token, register_worker
        )
        return int(iteration_index)

    def check_previous_epoch_finished(self, counter: EpochCounter, epoch: int) -> None:
        """Raise if `epoch` follows an unfinished epoch, which other ranks may not have started."""
        progress = self._get_progress(counter)
        is_later = progress.version == counter.version and epoch >= progress.next_epoch
        if is_later and not progress.is_finished:
            raise UsageError(
                f"next(): the loop over epoch {progress.next_epoch - 1} of this shuffled dataset "
                "ended early. Unless every rank started that loop, the ranks would now use "
                "different orders, and repeat some records and omit others. Call set_epoch(epoch) "
                "on every rank before each loop. To read a few batches on one rank, use "
                "dataset.take(count)."
            )

    def record_peek(self, counter: EpochCounter, epoch: int) -> None:
        """Undo `begin_epoch`, because one rank may read a first element without the others."""
        if counter.next_epoch == epoch + 1 and counter.get_worker() is None:
            counter.next_epoch = epoch
            counter.peek_count += 1
        if counter.peek_count > _MAX_PEEK_COUNT:
            raise UsageError(
                "next(): on multiple ranks, next(iter(dataset)) returns the same element each "
                "time. Create the iterator once, with batches = iter(dataset.repeat()), and call "
                "next(batches)."
            )

    def record_epoch(
        self, counter: EpochCounter, version: int, epoch: int, is_finished: bool
    ) -> None:
        """Record the start or end of `epoch`, which began when `counter` was at `version`."""
        self._record_progress(counter, _EpochProgress(version, epoch + 1, is_finished))
        if counter.get_worker() or version < counter.version:
            return
        if (version, epoch + 1) > (counter.version, counter.next_epoch):
            counter.version, counter.next_epoch = version, epoch + 1
        counter.peek_count = 0
        if counter.skipped_from:
            self.record_epoch(counter.skipped_from, version, epoch, is_finished=True)

    def resume_epoch(self, counter: EpochCounter, epoch: int) -> None:
        """Continue the count after `epoch`, from a loaded state. All ranks have started it."""
        counter.version, counter.next_epoch = self._create_version(), epoch + 1
        counter.is_explicit = True
        self.record_epoch(counter, counter.version, epoch, is_finished=True)

    def create_fetch_id(self, counter: EpochCounter) -> tuple[int, int]:
        """Return an id that differs for each indexing operation on a pipeline, in any worker."""
        count = (self._fetch_counts.get(counter.scoped_key) or 0) + 1
        self._fetch_counts.put(counter.scoped_key, count)
        worker = get_torch_worker()
        return (worker.seed if worker else 0), count

    def get_slice_counts(self, counter: EpochCounter) -> dict[str, set[int]]:
        """Return the counts passed to take() and skip() on this pipeline, in any scope."""
        counts = self._slice_counts.get(counter.key) or {"take": set(), "skip": set()}
        self._slice_counts.put(counter.key, counts)
        return counts


EPOCH_REGISTRY = EpochRegistry()
register_exit_handler(EPOCH_REGISTRY.remove_shared_files)
