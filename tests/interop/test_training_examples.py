"""The programs in examples/ that need a training framework."""

import re
import sys

import pytest
from support.paths import CORPUS, ROOT, needs_shared
from support.processes import run_command


def run_example(file_name, *arguments):
    return run_command(sys.executable, ROOT / "examples" / file_name, *arguments).stdout


def get_final_metric(output):
    return float(output.split()[-1])


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_classification_example_reaches_high_accuracy(framework):
    assert get_final_metric(run_example(f"train_{framework}.py")) > 0.93


def test_segmentation_example_reaches_high_score():
    assert get_final_metric(run_example("train_segmentation.py")) > 0.85


def test_detection_example_has_a_finite_loss():
    assert 0 < get_final_metric(run_example("train_detector.py")) < 100


def test_language_model_example_resumes_on_one_process():
    output = run_example("train_language_model.py")
    assert "step 20 on 2" in output
    assert "step 40 on 1" in output
    losses = dict(re.findall(r"step (\d+) on \d+: loss (.*)", output))
    assert float(losses["40"]) < float(losses["10"])


@needs_shared
def test_robot_example_reads_windows():
    output = run_example("robot_windows.py", CORPUS / "octo-models_octo/bridge_dataset/1.0.0")
    assert "250 windows" in output
