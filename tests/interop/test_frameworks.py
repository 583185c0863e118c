"""Training frameworks on two CPU ranks: each epoch has each record once, and resuming is exact."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from lightning_runs import build_packed_pipeline, read_epochs
from support.images import create_image
from support.paths import ROOT
from support.processes import run_python
from support.servers import find_free_ports
from support.shards import write_numbered_shards

SCRIPT = Path(__file__).with_name("distributed_training.py")
EPOCH_COUNT = 3
RECORD_COUNTS = [7, 0, 1, 15, 14]
ALL_IDS = list(range(sum(RECORD_COUNTS)))
# For each framework, the runs that must raise UsageError, and a part of each message.
EXPECTED_ERRORS = {
    "lightning": {"without distribute": "distribute()"},
    "accelerate": {
        "without distribute": "distribute()",
        "prepared map-style dataset": "recordio.torch.DataLoader(dataset)",
        "prepared iterable dataset": "recordio.torch.DataLoader(dataset)",
        "skip_first_batches": "loader.skip(n)",
    },
}
# These runs use PyTorch's DataLoader, whose position is not in Lightning's checkpoints.
STATELESS_VARIANTS = ("iterable ", "workers ")


def create_rank_environment(scenario, rank, port):
    """Return the environment that the framework's launcher would create for `rank`."""
    environment = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "JAX_PLATFORMS": "cpu",
        "OMP_NUM_THREADS": "1",
        "LOCAL_RANK": str(rank),
    }
    if scenario != "jax":  # JAX takes the world size and the rank as arguments.
        environment["WORLD_SIZE"] = "2"
    if scenario.startswith(("accelerate", "transformers", "keras")):  # Lightning sets neither.
        environment |= {"RANK": str(rank), "LOCAL_WORLD_SIZE": "2"}
    return environment


def run_on_two_ranks(scenario, directory):
    """Run a scenario of distributed_training.py, and return the results of each rank."""
    data_directory = write_numbered_shards(directory / "data", RECORD_COUNTS, image=create_image())
    (port,) = find_free_ports(1)
    command = [sys.executable, SCRIPT, scenario, data_directory, directory / "out"]
    processes = [
        subprocess.Popen(command, env=create_rank_environment(scenario, rank, port), cwd=directory)
        for rank in range(2)
    ]
    try:
        assert [process.wait(180) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [json.loads((directory / f"out-{rank}.json").read_text()) for rank in range(2)]


def collect_rows(rank_results, run_name, steps=slice(None)):
    """Return the (id, crop checksum) pairs that all ranks received in `steps` of a run."""
    return [row for results in rank_results for batch in results[run_name][steps] for row in batch]


def assert_resumes_are_exact(results, epoch_length):
    resumed_run_names = [run_name for run_name in results if "from " in run_name]
    assert len(resumed_run_names) >= 2
    for run_name in resumed_run_names:
        variant, _, step_text = run_name.partition("from ")
        step_count = int(step_text)
        if variant in STATELESS_VARIANTS and step_count % epoch_length:
            assert "middle of an epoch" in results[run_name]
        else:
            assert results[run_name] == results[f"{variant}complete"][step_count:], run_name


@pytest.mark.parametrize("framework", ["lightning", "accelerate", "transformers", "keras", "jax"])
def test_framework_covers_each_epoch_and_resumes_exactly(framework, tmp_path):
    rank_results = run_on_two_ranks(framework, tmp_path)
    epoch_length = len(rank_results[0]["complete"]) // EPOCH_COUNT
    epochs = [
        collect_rows(rank_results, "complete", slice(start, start + epoch_length))
        for start in range(0, EPOCH_COUNT * epoch_length, epoch_length)
    ]
    # Hugging Face's Trainer pads its last batch with a duplicate record, and has no validity mask.
    duplicate_count = 1 if framework == "transformers" else 0
    for rows in epochs:
        assert sorted({i for i, _ in rows}) == ALL_IDS
        assert len(rows) == len(ALL_IDS) + duplicate_count
    for previous_rows, rows in itertools.pairwise(epochs):
        assert [i for i, _ in previous_rows] != [i for i, _ in rows]
        previous_crops = dict(previous_rows)
        assert sum(previous_crops[i] != crop for i, crop in rows) > len(ALL_IDS) * 0.8
    for results in rank_results:
        assert_resumes_are_exact(results, epoch_length)
        for run_name, message in EXPECTED_ERRORS.get(framework, {}).items():
            assert message in results[run_name]
    assert sorted(i for i, _ in collect_rows(rank_results, "evaluation")) == ALL_IDS


def list_distinct_ids(batches):
    """Return the sorted ids in `batches`, without the duplicates in padding rows."""
    return sorted({i for batch in batches for i in np.ravel(batch).tolist()})


@pytest.mark.slow
def test_lightning_supports_variable_epoch_length_on_two_ranks(tmp_path):
    for rank, results in enumerate(run_on_two_ranks("lightning_variable_length", tmp_path)):
        for data_seed, epoch_lengths in ((38, [4, 3, 4]), (16, [4, 5, 4])):
            epochs = read_epochs(build_packed_pipeline(data_seed, rank, 2), EPOCH_COUNT)
            assert [len(epoch) for epoch in epochs] == epoch_lengths
            batches = sum(epochs, [])
            epoch_ends = list(itertools.accumulate(epoch_lengths))
            for variant in ("complete", "iterable"):
                result = results[f"{data_seed} {variant}"]
                assert result["batches"] == batches
                assert result["validation_steps"] == epoch_ends
                assert result["validations"] == [epochs[0]] * EPOCH_COUNT
            limited_batches = [batch for epoch in epochs for batch in epoch[:2]]
            assert results[f"{data_seed} limited"]["batches"] == limited_batches
            for variant, step in (("batch_end-4", 4), ("epoch_end-4", 4), ("batch_end-5", 5)):
                result = results[f"{data_seed} {variant}"]
                assert result["batches"] == batches[step:]
                assert result["validation_steps"] == epoch_ends[1:]


@pytest.mark.slow
def test_lightning_tensor_parallel_ranks_get_the_same_batches(tmp_path):
    rank_0, rank_1 = run_on_two_ranks("lightning_tensor_parallel", tmp_path)
    for run_name in ("tensor parallel", "after fit", "iterable", "without distribute"):
        assert rank_0[run_name] == rank_1[run_name]
        assert sorted(sum(rank_0[run_name][:10], [])) == ALL_IDS
    first_epochs = rank_0["data parallel"][:5], rank_1["data parallel"][:5]
    assert [len(list_distinct_ids(epoch)) for epoch in first_epochs] == [19, 19]
    assert list_distinct_ids(sum(first_epochs, [])) == ALL_IDS


@pytest.mark.slow
def test_accelerate_mesh_selects_the_same_partition_as_a_prepared_loader(tmp_path):
    for rank, results in enumerate(run_on_two_ranks("accelerate_tensor_parallel", tmp_path)):
        for name in ("tp_size", "cp_size", "dp_replicate_size"):
            assert results[name] == results[f"{name} expected"]
        assert results["tp_size"] == list(range(36))
        assert results["dp_replicate_size"] == list(range(rank, 36, 2))


def test_doc_examples_run(tmp_path):
    code = """
        import os, pathlib, sys, pytest
        os.environ.update(HF_HUB_OFFLINE="1", KERAS_BACKEND="jax", JAX_PLATFORMS="cpu")
        sys.path.insert(0, sys.argv[1])
        from support.doc_examples import run_doc_examples
        run_doc_examples("docs/frameworks.md", pathlib.Path(sys.argv[2]), pytest.MonkeyPatch())
        print("All examples ran.")
    """
    # An example that called sys.exit(0) would skip the rest and still exit with status 0.
    assert "All examples ran." in run_python(code, ROOT / "tests", tmp_path).stdout
