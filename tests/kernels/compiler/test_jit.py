"""Kernels under Numba's environment settings."""

import os

from support.processes import run_python
from support.shards import write_numbers


def test_numba_disable_jit_raises_usage_error(tmp_path):
    write_numbers(tmp_path / "data", 4, 1)
    code = """
        import sys, recordio
        try:
            list(recordio.Dataset(sys.argv[1], on_error="skip").shuffle().batch(2))
        except recordio.UsageError as error:
            print(error)
    """
    result = run_python(code, tmp_path, env=os.environ | {"NUMBA_DISABLE_JIT": "1"})
    assert "Unset NUMBA_DISABLE_JIT" in result.stdout
