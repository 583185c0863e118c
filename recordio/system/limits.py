"""Reports how many cores, how much memory and how many open files this process may use."""

import functools
import math
import os
import re
import weakref
from collections.abc import Iterator
from pathlib import Path

from recordio.system import get_descriptor_limit

_MAX_OPEN_FILES = 1 << 16
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_PROCESS_CGROUP_FILE = Path("/proc/self/cgroup")

_reserved_counts: dict[int, int] = {}  # the number of descriptors, by the id of their owner


def get_affinity_core_count() -> int:
    """Return the number of cores that this process may be scheduled on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@functools.cache
def get_cpu_quota() -> float:
    """Return the CPU quota of the container in cores, or infinity if there is none."""
    core_count = math.inf
    for directory in _list_cgroup_directories("cpu"):
        file_names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        fields = " ".join(_read_text(directory / name) for name in file_names).split()
        if len(fields) == 2 and fields[0].isdigit():
            quota, period = map(int, fields)
            core_count = min(core_count, quota / period)
    return core_count


@functools.cache
def get_container_core_count() -> int:
    """Return the number of cores in the container's cpuset, or else in the machine."""
    for directory in _list_cgroup_directories("cpuset"):
        file_names = ("cpuset.cpus.effective", "cpuset.effective_cpus")
        cpu_list = "".join(_read_text(directory / name) for name in file_names)
        if ranges := re.findall(r"(\d+)-?(\d*)", cpu_list):
            return sum(int(last or first) - int(first) + 1 for first, last in ranges)
    return os.cpu_count() or 1


def get_available_memory() -> int:
    """Return the bytes of memory that are available both in the machine and in the container."""
    import psutil

    available_size: int = psutil.virtual_memory().available
    for directory in _list_cgroup_directories("memory"):
        file_names = ("memory.max", "memory.limit_in_bytes")
        limit = "".join(_read_text(directory / name) for name in file_names)
        if limit.strip().isdigit():
            statistics = _read_text(directory / "memory.stat")
            match = re.search(r"^(?:anon|total_rss) (\d+)", statistics, re.MULTILINE)
            used_size = int(match[1]) if match else 0
            available_size = min(available_size, int(limit) - used_size)
    return max(available_size, 0)


def get_open_file_limit() -> int:
    """Return the limit on this process's open files, capped at 65,536."""
    limit = get_descriptor_limit()
    return limit if 0 < limit < _MAX_OPEN_FILES else _MAX_OPEN_FILES


def reserve_descriptors(owner: object, requested_count: int) -> int:
    """Return how many files `owner` may keep open, until it releases them or is garbage collected.

    All readers share half of the process's limit. A reader that receives 0 must close each file
    after use.
    """
    available_count = get_open_file_limit() // 2 - sum(_reserved_counts.copy().values())
    count = max(0, min(requested_count, available_count))
    if count:
        _reserved_counts[id(owner)] = count
        weakref.finalize(owner, _reserved_counts.pop, id(owner), None).atexit = False
    return count


def release_descriptors(owner: object) -> None:
    _reserved_counts.pop(id(owner), None)


def _list_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroup and its ancestors, in cgroup v1 and v2."""
    for line in _read_text(_PROCESS_CGROUP_FILE).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mounts = [_CGROUP_ROOT]
        elif controller in controllers.split(","):
            # The name of a v1 mount point can list its controllers in another order.
            mounts = [path for path in _CGROUP_ROOT.glob("*") if controller in path.name.split(",")]
        else:
            continue
        group_path = Path(group.lstrip("/"))
        yield from (mount / path for mount in mounts for path in (group_path, *group_path.parents))


def _read_text(path: Path) -> str:
    """Return the content of `path`, or "" if it can't be read."""
    try:
        return path.read_text()
    except OSError:
        return ""
