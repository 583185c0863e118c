"""The Lightning callback. Entry points add it to every Trainer, so it imports no pipeline code."""

import functools
import importlib
import sys
import traceback
from typing import Any

from recordio.errors import UsageError
from recordio.pipeline.distributed.rank_detection import set_data_parallel_rank
from recordio.torch.lightning_fit import FitCoordinator
from recordio.torch.lightning_internals import Trainer

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")

# The callback and coordinator of each running Trainer, the innermost last. If a Trainer has several
# instances of the callback, only the one that is stored here handles its hooks.
_running_trainers: dict[Trainer, tuple[object, FitCoordinator]] = {}


def create_callback(package: str = "lightning.pytorch") -> Any:
    """Return the callback for a Trainer of `package`: lightning.pytorch or pytorch_lightning."""
    return _create_callback_class(package)()


def create_pytorch_lightning_callback() -> Any:
    """Return the callback for pytorch_lightning, whose entry point takes no arguments."""
    return create_callback("pytorch_lightning")


def get_coordinator() -> FitCoordinator | None:
    """Return the coordinator of the running Trainer, if there is one."""
    return next((coordinator for _, coordinator in reversed(_running_trainers.values())), None)


def check_callback_is_registered() -> None:
    """Raise UsageError if the caller is a Trainer's loop. Call this if there is no coordinator."""
    for package in filter(sys.modules.__contains__, _PACKAGES):
        loop_functions = {
            frame.f_code.co_name
            for frame, _ in traceback.walk_stack(sys._getframe())
            if frame.f_globals.get("__name__", "").startswith(f"{package}.loops")
        }
        # A loop's teardown runs after on_exception, which has removed the coordinator.
        if loop_functions and "teardown" not in loop_functions:
            raise UsageError(
                "The Trainer does not have recordio's callback, so epochs, ranks and checkpoints "
                "would be incorrect. Reinstall recordio to register its entry point, or add "
                f"recordio.torch.lightning.create_callback({package!r}) to the Trainer's callbacks."
            )


def _create_hook(method: Any) -> Any:
    """Return a hook that calls `method` of the Trainer's coordinator with the hook's arguments."""

    def call_coordinator(callback: object, trainer: Trainer, _: object, *arguments: Any) -> None:
        active_callback, coordinator = _running_trainers.get(trainer, (None, None))
        if active_callback is callback:
            method(coordinator, *arguments)

    return call_coordinator


@functools.cache
def _create_callback_class(package: str) -> type:
    """Return the callback class for `package`. Each package has a separate Callback base class."""

    class RecordioCallback(importlib.import_module(package).Callback):  # type: ignore[misc]
        def __reduce__(self) -> tuple[object, ...]:
            return create_callback, (package,)

        def setup(self, trainer: Trainer, pl_module: object, stage: str) -> None:
            _running_trainers[trainer] = self, FitCoordinator(trainer, package, stage == "fit")
            sampler_options = trainer.distributed_sampler_kwargs or {}
            if {"rank", "num_replicas"} <= sampler_options.keys():
                set_data_parallel_rank(sampler_options["rank"], sampler_options["num_replicas"])

        def teardown(self, trainer: Trainer, *_: object, **__: object) -> None:
            _running_trainers.pop(trainer, None)

        on_exception = teardown  # Lightning calls only one of the two
        on_load_checkpoint = _create_hook(FitCoordinator.read_checkpoint)
        on_train_start = _create_hook(FitCoordinator.start_training)
        on_train_epoch_start = _create_hook(FitCoordinator.start_epoch)
        on_train_batch_start = _create_hook(FitCoordinator.start_batch)
        on_train_batch_end = _create_hook(FitCoordinator.finish_batch)
        on_train_epoch_end = _create_hook(FitCoordinator.finish_epoch)
        on_validation_end = _create_hook(FitCoordinator.finish_validation)

    RecordioCallback.__qualname__ = RecordioCallback.__name__  # profilers print it
    return RecordioCallback
