"""Detects the data-parallel rank of this process. It imports no framework."""

import functools
import math
import os
import sys
from typing import Any, Protocol

from recordio.arguments import validate_integer
from recordio.errors import UsageError

Rank = tuple[int, int]  # a rank and its world size

# The rank and world size variables of torchrun, Open MPI, MVAPICH, MPICH, LSF's jsrun and srun.
# An inner launcher inherits the variables of the scheduler, so the schedulers come last.
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_SLURM_INTERACTIVE_STEP_ID = "4294967290"  # the step of the shell that salloc starts
# The innermost dimensions of Accelerate's device mesh. Ranks along them get the same batches.
_MODEL_PARALLEL_DIMENSIONS = ("cp", "tp")

_data_parallel_ranks: dict[Rank | None, Rank] = {}  # keyed by the rank in torch.distributed


def validate_rank(rank: object, world_size: object) -> Rank:
    rank = validate_integer("rank", rank)
    world_size = validate_integer("world_size", world_size, 1)
    if rank >= world_size:
        raise UsageError(f"rank must be less than world_size ({world_size}); got {rank}.")
    return rank, world_size


def detect_rank() -> Rank | None:
    """Return the data-parallel rank and world size, or None if no launcher defines them."""
    return _get_framework_rank() or _get_environment_rank()


def set_data_parallel_rank(rank: int, world_size: int) -> None:
    """Replace the rank of the current torch.distributed process group in `detect_rank`."""
    _data_parallel_ranks[_get_torch_rank()] = rank, world_size


def _get_torch_rank() -> Rank | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def _get_framework_rank() -> Rank | None:
    if global_rank := _get_torch_rank():
        return _data_parallel_ranks.get(global_rank) or _apply_accelerate_mesh(*global_rank)
    jax = sys.modules.get("jax")
    if jax and hasattr(jax, "distributed") and getattr(jax.distributed, "is_initialized", bool)():
        return jax.process_index(), jax.process_count()
    return None


def _get_accelerator_state() -> Any:
    """Return Accelerate's AcceleratorState, or None if no Accelerator has been created."""
    module = sys.modules.get("accelerate.state")
    return module.AcceleratorState() if module and module.is_initialized() else None


def _apply_accelerate_mesh(rank: int, world_size: int) -> Rank:
    """Return the data-parallel rank for a global rank, under Accelerate's model parallelism."""
    state = _get_accelerator_state()
    mesh = getattr(state, "ds_device_mesh", None) or getattr(state, "device_mesh", None)
    sizes = dict(zip(mesh.mesh_dim_names, mesh.shape, strict=True)) if mesh else {}
    group_size = math.prod(sizes.get(name, 1) for name in _MODEL_PARALLEL_DIMENSIONS)
    return rank // group_size, world_size // group_size


def _get_environment_rank() -> Rank | None:
    for rank_name, size_name in _RANK_VARIABLES:
        rank, size = os.environ.get(rank_name, ""), os.environ.get(size_name, "")
        if rank_name == "SLURM_PROCID" and not _is_slurm_task(rank, size):
            continue
        if rank.isdecimal() and size.isdecimal():
            return validate_rank(int(rank), int(size))
        if rank or size:
            raise UsageError(
                f"{rank_name} and {size_name} must both be integers; got {rank!r} and {size!r}. "
                "Iterate after the ranks are initialized, or call distribute(rank, world_size)."
            )
    return None


def _is_slurm_task(rank: str, task_count: str) -> bool:
    """Return False for a program that a batch script or an interactive shell runs once."""
    if not task_count:
        return False
    if "SLURM_PTY_PORT" not in os.environ or rank != "0":
        return True
    # An interactive shell is task 0 of its step, and nested steps inherit its SLURM_PTY_PORT.
    step_id = os.environ.get("SLURM_STEP_ID", _SLURM_INTERACTIVE_STEP_ID)
    if task_count == "1" or step_id == _SLURM_INTERACTIVE_STEP_ID:
        return False
    return not _is_interactive_shell(os.environ.get("SLURM_TASK_PID", ""))


@functools.cache
def _is_interactive_shell(task_pid: str) -> bool:
    """Return whether the process that srun started has a terminal and no script argument."""
    import psutil

    try:
        task = psutil.Process(int(task_pid))
        return bool(task.terminal()) and all(item.startswith("-") for item in task.cmdline()[1:])
    except (ValueError, psutil.Error) as error:
        raise UsageError(
            f"SLURM_TASK_PID={task_pid!r} is not a visible process, so it is unknown whether this "
            "is task 0 of an srun step or an interactive shell. Unset SLURM_PTY_PORT before "
            "srun, or call distribute(rank, world_size)."
        ) from error


def detect_distributed_framework() -> str | None:
    """Return "Accelerate" or "Lightning" if that framework runs several data-parallel ranks."""
    _, world_size = _get_framework_rank() or (0, 1)
    if world_size == 1:
        return None
    if _get_accelerator_state():
        return "Accelerate"
    return "Lightning" if {"lightning", "pytorch_lightning"} & sys.modules.keys() else None


class WorkerInfo(Protocol):
    """The result of `torch.utils.data.get_worker_info()`."""

    id: int
    num_workers: int
    seed: int


def get_torch_worker() -> WorkerInfo | None:
    """Return the DataLoader worker that this process is, or None."""
    get_worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    return get_worker_info() if get_worker_info else None
