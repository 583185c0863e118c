"""The disk cache of compiled kernels, when it is stale, corrupt, full or shared."""

import os
import shutil
import subprocess
import sys
from typing import NamedTuple

import pytest
from support.frames import flip_bit
from support.paths import ROOT
from support.processes import needs_posix_permissions, run_python

pytestmark = pytest.mark.slow

KERNEL_PACKAGES = sorted(
    path.parent.relative_to(ROOT).as_posix()
    for path in (ROOT / "recordio/kernels").rglob("__init__.py")
)
# Runs a kernel that uses intrinsics from another file. Prints its result, and whether it compiled.
KERNEL_SCRIPT = """
import numpy as np
from numba.core import event
from recordio.kernels import permutation
with event.install_recorder("numba:compile") as compile_events:
    print(permutation.hash_integers(1, np.arange(1))[0], bool(compile_events.buffer))
"""


class KernelRun(NamedTuple):
    result: int
    was_compiled: bool


@pytest.fixture
def source_root(tmp_path):
    """A directory with a copy of the package, which a test may modify."""
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "recordio", tmp_path / "recordio", ignore=ignore)
    return tmp_path


def build_environment(source_root):
    return os.environ | {"NUMBA_CACHE_DIR": str(source_root / "cache")}


def parse_output(stdout):
    result, was_compiled = stdout.split()
    return KernelRun(int(result), was_compiled == "True")


def run_kernel(source_root, setup_code=""):
    environment = build_environment(source_root)
    process = run_python(setup_code + KERNEL_SCRIPT, cwd=source_root, env=environment)
    return parse_output(process.stdout)


def replace_in_source(path, old_text, new_text):
    """Edit a file, and restore its modification time so that only its content shows the change."""
    status = path.stat()
    source = path.read_text("utf-8")
    assert old_text in source
    path.write_text(source.replace(old_text, new_text, 1), "utf-8")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def list_cache_files(source_root):
    return [path for path in (source_root / "cache").rglob("*") if path.is_file()]


def test_change_to_an_intrinsic_changes_the_result_of_a_cached_kernel(source_root):
    original_result = run_kernel(source_root).result
    assert run_kernel(source_root) == KernelRun(original_result, was_compiled=False)
    lowering_path = source_root / "recordio/kernels/compiler/lowering.py"
    replace_in_source(lowering_path, "lshr(value, bit_count)", "ashr(value, bit_count)")
    assert run_kernel(source_root).result != original_result


@pytest.mark.parametrize("package", KERNEL_PACKAGES)
def test_change_in_any_kernel_package_invalidates_the_cache(source_root, package):
    run_kernel(source_root)
    assert not run_kernel(source_root).was_compiled
    module_path = max((source_root / package).glob("*.py"))
    replace_in_source(module_path, '"""', '"""Edited. ')
    assert run_kernel(source_root).was_compiled


def test_process_that_started_before_an_upgrade_does_not_cache_old_code(source_root):
    upgrade_code = """
import pathlib, time
from recordio.kernels import permutation
time.sleep(0.05)
path = pathlib.Path(permutation.__file__)
path.write_text(path.read_text().replace("shift_right(value, 30)", "shift_right(value, 29)"))
"""
    old_result = run_kernel(source_root, upgrade_code).result
    assert run_kernel(source_root).result != old_result


@pytest.mark.parametrize(
    "corrupt", [lambda data: data[:40], lambda data: flip_bit(data, 900)], ids=["truncate", "flip"]
)
def test_corrupt_cache_file_causes_recompilation(source_root, corrupt):
    expected = run_kernel(source_root).result
    for path in list_cache_files(source_root):
        path.write_bytes(corrupt(path.read_bytes()))
    assert run_kernel(source_root) == KernelRun(expected, was_compiled=True)


@needs_posix_permissions
def test_kernel_runs_and_leaves_no_file_if_disk_is_full(source_root):
    limit_file_size = """
import resource, signal
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
"""
    assert run_kernel(source_root, limit_file_size).was_compiled
    assert list_cache_files(source_root) == []


def test_different_cpus_share_a_cache_directory_concurrently(source_root):
    host_environment = build_environment(source_root)
    generic_environment = host_environment | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    command = [sys.executable, "-c", KERNEL_SCRIPT]
    for is_cache_empty in (True, False):
        processes = [
            subprocess.Popen(
                command, cwd=source_root, env=environment, stdout=subprocess.PIPE, text=True
            )
            for environment in (host_environment, generic_environment)
        ]
        host_run, generic_run = (parse_output(process.communicate()[0]) for process in processes)
        assert host_run == generic_run
        assert host_run.was_compiled == is_cache_empty
