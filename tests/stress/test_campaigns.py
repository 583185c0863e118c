"""Short runs of the corruption, fuzzing and concurrency campaigns in this directory."""

import json
import os
import sys

import pytest
from support.paths import ROOT
from support.processes import needs_fork, run_command

pytestmark = pytest.mark.slow


def run_campaign(script_name, *arguments):
    """Run a campaign, assert that it succeeds, and return the counts that it reports."""
    result = run_command(sys.executable, ROOT / "tests/stress" / script_name, *arguments)
    return json.loads(result.stdout.splitlines()[-1])


def test_readers_survive_each_kind_of_corruption_and_killed_writer():
    kill_count = 10 if hasattr(os, "fork") else 0
    counts = run_campaign("inject_corruption.py", "--corruptions", 400, "--kills", kill_count)
    assert counts["kills"] == {"overwrite": kill_count, "save": kill_count, "append": kill_count}
    assert sum(counts["corruptions"].values()) == 400
    for kind in ("bit flip", "truncation", "zero fill", "deletion", "insertion"):
        assert counts["corruptions"][kind] > 0
        assert counts["corruptions"][f"gzip {kind}"] > 0


def test_kernels_accept_valid_and_reject_corrupt_fuzzed_input():
    counts = run_campaign("fuzz_kernels.py", "--cases", 400)
    for target in ("parser", "scalar parser", "scanner", "image decoder"):
        assert counts[target]["accepted"] > 0
        assert counts[target]["rejected"] > 0
    assert sum(counts["parser"].values()) == 400 * 8
    assert counts["encoder"] == {"accepted": 400 * 4}
    assert counts["resize"] == {"accepted": 400}


@needs_fork
def test_concurrent_readers_and_writers_lose_no_records():
    assert run_campaign("races.py", "--runs", 105) == {
        "cold_cache": 30,
        "shared_writer": 15,
        "appends": 15,
        "same_output": 15,
        "reads_during_overwrite": 15,
        "writer_per_shard": 15,
    }
