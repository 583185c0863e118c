"""Rank detection from the environment variables of launchers and schedulers."""

import os
import pickle
import subprocess
import sys

import pytest
from support.datasets import create_range, get_flat_ids, get_ids

from recordio import Dataset, UsageError

ALL_IDS = [0, 1, 2, 3]
# Task 0 of a step with two tasks, started from an interactive allocation.
INTERACTIVE_TASK = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_ID=1 SLURM_PTY_PORT=34889"


def set_variables(monkeypatch, variables):
    """Set the environment variables in `variables`, a string of NAME=value assignments."""
    for assignment in variables.split():
        monkeypatch.setenv(*assignment.split("="))


def read_partition(monkeypatch, variables):
    """Return the ids that the detected rank reads from a dataset of four records."""
    set_variables(monkeypatch, variables)
    return get_ids(create_range(4).distribute())


def test_distribute_uses_one_rank_unless_variables_are_set(monkeypatch):
    dataset = Dataset.from_arrays({"i": range(6)})
    assert len(dataset.distribute()) == 6
    set_variables(monkeypatch, "RANK=1 WORLD_SIZE=3")
    assert get_ids(dataset.distribute()) == [1, 4]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("RANK=1 WORLD_SIZE=2", [1, 3]),
        ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2", [1, 3]),
        ("PMI_RANK=1 PMI_SIZE=2", [1, 3]),
        ("SLURM_PROCID=1 SLURM_NTASKS=2 SLURM_STEP_NUM_TASKS=2", [1, 3]),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 RANK=1 WORLD_SIZE=2", [1, 3]),
        ("SLURM_PROCID=0 SLURM_NTASKS=8", ALL_IDS),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=8 SLURM_PTY_PORT=1", ALL_IDS),
    ],
)
def test_rank_is_detected_on_use_and_preserved_by_pickle(monkeypatch, variables, expected):
    dataset = create_range(4).distribute().batch(1)
    with monkeypatch.context() as patch:
        set_variables(patch, variables)
        pickled_dataset = pickle.dumps(dataset)
        assert len(dataset) == len(expected)
        assert get_flat_ids(dataset) == expected
    assert get_flat_ids(pickle.loads(pickled_dataset)) == expected


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_SIZE=2", [1, 3]),
        ("JSM_NAMESPACE_RANK=1 JSM_NAMESPACE_SIZE=2", [1, 3]),
        (f"{INTERACTIVE_TASK} MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_SIZE=2", [1, 3]),
        (f"{INTERACTIVE_TASK} SLURM_PROCID=1", [1, 3]),
        (f"{INTERACTIVE_TASK} SLURM_STEP_NUM_TASKS=1", ALL_IDS),
        (f"{INTERACTIVE_TASK} SLURM_STEP_ID=4294967290", ALL_IDS),
    ],
)
def test_launcher_variables_select_partition(monkeypatch, variables, expected):
    assert read_partition(monkeypatch, variables) == expected


@pytest.mark.skipif(os.name == "nt", reason="needs a pseudoterminal")
@pytest.mark.parametrize(
    ("arguments", "has_terminal", "expected"),
    [
        pytest.param(["-c", "input()"], False, [0, 2], id="srun python"),
        pytest.param(["-c", "input()"], True, [0, 2], id="srun --pty python"),
        pytest.param(["-i"], True, ALL_IDS, id="srun --pty shell"),
    ],
)
def test_slurm_task_zero_is_distinguished_from_shell(
    monkeypatch, arguments, has_terminal, expected
):
    primary, secondary = os.openpty()
    # The write end is closed by exec, which signals that the task has its final command line.
    read_end, write_end = os.pipe()
    start_session = f"os.login_tty({secondary})" if has_terminal else "os.setsid()"
    launcher_code = (
        f"import os, sys; os.set_inheritable({write_end}, False); {start_session}; "
        f"os.execv(sys.executable, [sys.executable, *{arguments}])"
    )
    command = [sys.executable, "-c", launcher_code]
    with subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[secondary, write_end]) as task:
        try:
            os.close(write_end)
            os.read(read_end, 1)
            partition = read_partition(monkeypatch, f"{INTERACTIVE_TASK} SLURM_TASK_PID={task.pid}")
        finally:
            task.kill()
            for descriptor in (primary, secondary, read_end):
                os.close(descriptor)
    assert partition == expected


def test_slurm_task_zero_without_visible_process_raises(monkeypatch):
    with pytest.raises(UsageError, match=r"SLURM_TASK_PID.*distribute\(rank, world_size\)"):
        read_partition(monkeypatch, INTERACTIVE_TASK)
