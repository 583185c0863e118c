"""The compiled CRC32C, with the CPU's instruction and with the lookup table, against crcmod."""

import os
import platform
import re
from pathlib import Path

import numba
import numpy as np
from support.frames import crc32c
from support.paths import ROOT
from support.processes import run_python

from recordio.kernels.compiler import intrinsics, lowering  # noqa: F401 (it registers the intrinsics)


def compile_and_verify_crc():
    """Compare the compiled CRC with crcmod for many lengths, and return its assembly code."""
    kernel = numba.njit(lambda data, start, stop: intrinsics.compute_crc32c(data, start, stop))
    data = np.random.default_rng(0).integers(0, 256, 2000, np.uint8)
    start = 3  # unaligned
    for size in (*range(20), 511, 512, 513, 1900):
        assert kernel(data, start, start + size) == crc32c(data[start : start + size].tobytes())
    return kernel.inspect_asm(kernel.signatures[0])


def test_host_cpu_uses_crc_instruction():
    is_arm = platform.machine().lower() in ("aarch64", "arm64")
    assert ("crc32cx" if is_arm else "crc32q") in compile_and_verify_crc()


def test_generic_cpu_uses_lookup_table():
    code = "from test_crc_implementations import *; print(compile_and_verify_crc())"
    import_paths = [ROOT / "tests", Path(__file__).parent, *filter(None, [os.getenv("PYTHONPATH")])]
    environment = os.environ | {
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CPU_FEATURES": "",
        "PYTHONPATH": os.pathsep.join(map(str, import_paths)),
    }
    assembly = run_python(code, env=environment).stdout
    assert "crc_table" in assembly
    assert not re.search(r"\tcrc32", assembly)
