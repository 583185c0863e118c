"""The default thread count, from the CPU affinity, the container's limits and the local ranks."""

import os
import threading

import pytest
from support.datasets import create_range
from support.files import write_file

from recordio import UsageError
from recordio.concurrency.thread_pool import resolve_thread_count
from recordio.system import limits

V1_QUOTA = {"cpu,cpuacct/cpu.cfs_quota_us": "250000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"}


def clear_limit_caches():
    limits.get_cpu_quota.cache_clear()
    limits.get_container_core_count.cache_clear()


@pytest.fixture
def simulate_machine(tmp_path, monkeypatch):
    """Return a function that makes this process appear to run on a machine with 224 cores."""

    def configure_machine(affinity_count, cgroups, cgroup_files, environment):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(affinity_count), raising=False)
        monkeypatch.setattr(os, "cpu_count", lambda: 224)
        monkeypatch.setattr(limits, "_CGROUP_ROOT", tmp_path)
        monkeypatch.setattr(limits, "_PROCESS_CGROUP_FILE", write_file(tmp_path / "self", cgroups))
        for name, content in cgroup_files.items():
            write_file(tmp_path / name, content)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        clear_limit_caches()

    yield configure_machine
    clear_limit_caches()


@pytest.mark.parametrize(
    ("affinity_count", "cgroups", "cgroup_files", "environment", "expected"),
    [
        (224, "0::/", {"cpu.max": "max 100000"}, {}, 224),
        (224, "0::/", {}, {"LOCAL_WORLD_SIZE": "8"}, 28),
        (28, "0::/", {}, {"SLURM_STEP_TASKS_PER_NODE": "8(x4)"}, 28),
        (224, "0::/", {}, {"MASTER_ADDR": "127.0.0.1", "WORLD_SIZE": "4"}, 56),
        (224, "0::/pod/box", {"pod/cpu.max": "1600000 100000"}, {"LOCAL_WORLD_SIZE": "8"}, 2),
        (64, "0::/", {"cpuset.cpus.effective": "0-31,64-95"}, {"LOCAL_WORLD_SIZE": "8"}, 8),
        (224, "3:cpu,cpuacct:/docker/1", V1_QUOTA, {}, 3),
        (224, "3:cpuacct,cpu:/docker/1", V1_QUOTA, {}, 3),
        (224, "0::/", {}, {"MV2_COMM_WORLD_LOCAL_SIZE": "8"}, 28),
    ],
)
def test_available_cores_are_divided_among_local_ranks(
    simulate_machine, affinity_count, cgroups, cgroup_files, environment, expected
):
    simulate_machine(affinity_count, cgroups, cgroup_files, environment)
    assert resolve_thread_count() == expected


def test_dataset_uses_one_thread_if_local_ranks_outnumber_cores(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4096")
    thread_ids = create_range(9999).map(lambda record: threading.get_ident())
    assert len(set(iter(thread_ids))) == 1


def test_dataset_uses_one_thread_if_pinned_to_one_core(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)
    thread_ids = create_range(999).map(lambda record: threading.get_ident())
    assert len(set(iter(thread_ids))) == 1
    assert resolve_thread_count() == 1


def test_explicit_thread_count_is_validated():
    assert resolve_thread_count(300) == 300
    with pytest.raises(UsageError, match="threads .* got 0"):
        resolve_thread_count(0)
