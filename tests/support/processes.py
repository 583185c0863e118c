"""Runs code in subprocesses, and skips tests that the platform cannot run."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
needs_posix_permissions = pytest.mark.skipif(
    os.name != "posix", reason="this system has no POSIX permissions or quotas"
)
# A line of code that limits its process to 64 open files. Windows cannot enforce such a limit, so
# there it replaces the function that reports it.
LIMIT_OPEN_FILES = (
    "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))"
    if os.name == "posix"
    else "import recordio.system.limits as limits; limits.get_descriptor_limit = lambda: 64"
)
# A line of code that sends SIGINT to its process. On Windows that does not interrupt a wait.
SEND_CTRL_C = (
    "signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)"
    if os.name == "posix"
    else "signal.raise_signal(signal.SIGINT)"
)
# A line of code that prints the peak resident memory of its process, in kilobytes.
_PRINT_PEAK_MEMORY = (
    "print(*(line.split()[1] for line in open('/proc/self/status') if line.startswith('VmHWM')))"
    if os.name == "posix"
    else "import psutil; print(psutil.Process().memory_info().peak_wset // 1000)"
)


def run_command(*command, check=True, timeout=600, **options):
    """Run `command`, and return its CompletedProcess. With `check`, assert that it succeeded."""
    result = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=timeout,
        **options,
    )
    assert not check or result.returncode == 0, result.stderr[-4000:]
    return result


def run_python(code, *arguments, **options):
    """Run `code` in a new interpreter, with `arguments` in sys.argv and `run_command`'s options."""
    return run_command(sys.executable, "-c", textwrap.dedent(code), *arguments, **options)


def measure_peak_megabytes(code, *arguments):
    """Run `code` in a new interpreter. Return its output lines and its peak memory in megabytes."""
    if os.name == "posix" and not Path("/proc/self/status").exists():
        pytest.skip("peak memory is read from /proc")
    result = run_python(f"{textwrap.dedent(code)}\n{_PRINT_PEAK_MEMORY}", *arguments)
    *output_lines, peak_kilobytes = result.stdout.splitlines()
    return output_lines, int(peak_kilobytes) / 1000
