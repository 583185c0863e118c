"""Runs each benchmark function in a new process, which isolates its imports and its peak memory.

A benchmark function returns a rate, or a dict with the key "rate". Its measurement is a dict with
"rate", "peak" (the peak resident memory in MB) and, for writers, "size" (the bytes written).
"""

import importlib
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

BENCHMARK_DIRECTORY = Path(__file__).absolute().parent
_measurement_cache = {}


class Call:
    """A module-level benchmark function and its JSON-serializable arguments.

    The constructor raises TypeError if the arguments don't match the function's signature.
    """

    def __init__(self, function, /, *args, **kwargs):
        inspect.signature(function).bind(*args, **kwargs)
        self.function = function
        self.args = args
        self.kwargs = kwargs

    def to_json(self):
        function = self.function
        return json.dumps([function.__module__, function.__name__, self.args, self.kwargs])


def run_measurement(call, use_cache=True):
    """Return the measurement of `call`. With `use_cache`, equal calls are measured only once."""
    call_json = call.to_json()
    if use_cache and call_json in _measurement_cache:
        return _measurement_cache[call_json]
    command = [sys.executable, BENCHMARK_DIRECTORY, "--child", call_json]
    process = subprocess.run(command, capture_output=True, text=True)
    match = re.search(r"^RESULT (.*)", process.stdout, re.MULTILINE)
    if not match:
        sys.exit(f"{call_json} failed:\n{process.stderr[-3000:]}")
    _measurement_cache[call_json] = json.loads(match[1])
    return _measurement_cache[call_json]


def run_child_process(call_json):
    """Run a serialized Call in this process, and print its measurement for the parent."""
    module_name, function_name, args, kwargs = json.loads(call_json)
    function = getattr(importlib.import_module(module_name), function_name)
    result = function(*args, **kwargs)
    measurement = result if isinstance(result, dict) else {"rate": result}
    peak_kilobytes = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    print("\nRESULT", json.dumps(measurement | {"peak": int(peak_kilobytes) / 1000}))
