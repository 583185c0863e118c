"""Everything that depends on Lightning's checkpoint layout or on its private attributes.

Lightning computes the length of an epoch once, and has no public way to change it. The functions
that change it run only if that length is wrong, and only on versions whose loops were checked.
"""

import math
import re
import sys
from typing import Any, NamedTuple, TypeAlias

from recordio.errors import UsageError
from recordio.types import Json

Trainer: TypeAlias = Any  # of lightning.pytorch or pytorch_lightning; neither is imported here

_MAX_PRIVATE_API_VERSION = (2, 6)


class FitProgress(NamedTuple):
    """The progress of the fit loop that a checkpoint stores."""

    epoch: int  # the epoch that continues if `is_mid_epoch`, and otherwise the next one
    batch_count: int  # the batches that Lightning started in its last epoch
    is_last_batch: bool
    is_mid_epoch: bool  # Lightning will continue an epoch that has batches left
    was_saved_in_epoch: bool  # before on_train_epoch_end
    loader_states: list[Json]  # one for each training loader that has state_dict()


def read_fit_progress(trainer: Trainer, saved_loops: Json) -> FitProgress | None:
    """Parse `checkpoint["loops"]`. Return None if it predates the first training batch."""
    loop = saved_loops and saved_loops.get("fit_loop")
    if not loop or not loop["epoch_loop.batch_progress"]["total"]["ready"]:
        return None
    epoch_counts = loop["epoch_progress"]["current"]
    batch_progress = loop["epoch_loop.batch_progress"]
    batch_count = batch_progress["current"]["ready"]
    is_last_batch = batch_progress["is_last_batch"]
    was_saved_in_epoch = epoch_counts["ready"] > epoch_counts["processed"]
    # After an early stop, Lightning continues the interrupted epoch only if max_steps is set.
    continues_epoch = epoch_counts["started"] > epoch_counts["processed"] or trainer.max_steps != -1
    is_mid_epoch = continues_epoch and batch_count > 0 and not is_last_batch
    epoch = max(epoch_counts["started"] - is_mid_epoch, epoch_counts["processed"])
    loader_states = loop["state_dict"].get("combined_loader", [])
    return FitProgress(
        epoch, batch_count, is_last_batch, is_mid_epoch, was_saved_in_epoch, loader_states
    )


def will_create_iterator(trainer: Trainer) -> bool:
    """Return False in the first epoch of a run, which uses the iterator from Lightning's setup."""
    # Before 2.5.3 there is no `is_resuming`, and a resumed run discards that iterator.
    return trainer.current_epoch > 0 and not getattr(trainer.fit_loop, "is_resuming", False)


def check_loader_support(package: str, progress: FitProgress | None) -> None:
    """Raise UsageError if this version of Lightning cannot save or resume a loader correctly."""
    if _get_version(package) < (2, 2):
        raise UsageError(
            "Trainer.fit(): recordio's loaders require Lightning 2.2 or later, which saves their "
            f"state; got {_get_version_text(package)}."
        )
    if _get_version(package) < (2, 5) and progress and progress.was_saved_in_epoch:
        raise UsageError(
            f"Trainer.fit(): Lightning {_get_version_text(package)} miscounts the batches of a "
            "checkpoint that was saved during an epoch. Upgrade to 2.5 or later, or pass a "
            "ckpt_path from the end of an epoch."
        )


def _check_private_api_version(package: str) -> None:
    if _get_version(package) > _MAX_PRIVATE_API_VERSION:
        max_version = ".".join(map(str, _MAX_PRIVATE_API_VERSION))
        raise UsageError(
            "Trainer.fit(): the length of this epoch differs from the length that Lightning has "
            f"cached. Updating it requires Lightning {max_version} or earlier; "
            f"got {_get_version_text(package)}. Upgrade recordio, install that version of "
            "Lightning, or use repeat() with limit_train_batches."
        )


def _get_version_text(package: str) -> str:
    return str(sys.modules[package.partition(".")[0]].__version__)


def _get_version(package: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", _get_version_text(package))[:2]))


def set_loader_limits(trainer: Trainer, package: str, limits: list[float]) -> float:
    """Set the batch limit of each training loader, and return their combined length."""
    _check_private_api_version(package)
    combined_loader = trainer.fit_loop._combined_loader
    combined_loader.limits[:] = limits  # its iterator holds the same list
    try:
        return len(combined_loader)
    except TypeError:  # the length is infinite
        return math.inf


def set_epoch_length(trainer: Trainer, package: str, batch_count: int, is_in_batch: bool) -> None:
    """Make the current epoch end, and schedule its validation, after `batch_count` batches."""
    _check_private_api_version(package)
    loop = trainer.fit_loop
    fetcher = loop._data_fetcher
    loop.max_batches = fetcher.length = batch_count
    if is_in_batch:
        fetcher.done = fetcher.fetched >= batch_count
        loop.epoch_loop.batch_progress.is_last_batch = fetcher.done
    # val_check_batch is None for a time interval, and fixed for an integer interval.
    if isinstance(trainer.val_check_interval, float) and trainer.val_check_batch is not None:
        trainer.val_check_batch = max(1, int(batch_count * trainer.val_check_interval))
