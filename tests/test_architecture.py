"""The examples in docs/architecture.md work, and the files and identifiers that it cites exist."""

import re
import textwrap

import numpy as np
import pytest
from support.datasets import create_range, get_ids
from support.paths import ROOT
from support.shards import write_records

from recordio import Dataset
from recordio.features.specs import arrays
from recordio.pipeline.core import stage

PAGE = (ROOT / "docs/architecture.md").read_text("utf-8")


@pytest.fixture
def example_namespace():
    namespace = vars(arrays) | vars(stage)
    for code in re.findall(r"```py\n(.*?) *```", PAGE, re.S):
        exec(textwrap.dedent(code), namespace)
    return namespace


def test_example_stage_reverses_an_epoch(example_namespace):
    source = create_range(5)
    dataset = source._with_root(example_namespace["Reverse"](source._root))
    assert get_ids(dataset.batch(3)) == [[4, 3, 2], [1, 0]]


def test_example_spec_round_trips(example_namespace, tmp_path):
    features = {"bits": example_namespace["Bits"]()}
    bits = np.arange(16) % 3 == 0
    path = write_records(tmp_path / "x", [{"bits": bits}], features=features)
    assert (Dataset(path, features)[0]["bits"] == bits).all()


@pytest.mark.parametrize("path", sorted(set(re.findall(r"`([\w/]+\.pyi?)`", PAGE))))
def test_cited_file_exists(path):
    assert [*ROOT.glob(path), *(ROOT / "recordio").rglob(path)]


def test_cited_identifiers_exist():
    paths = [*(ROOT / "recordio").rglob("*.py"), *(ROOT / "tools").glob("*.py")]
    source = "\n".join(f"{path.as_posix()} {path.read_text('utf-8')}" for path in paths)
    # The last section compares with libraries that the package does not use.
    design_text, _ = PAGE.split("## Choice of libraries")
    cited_names = ".".join(re.findall(r"`@?([\w.]+)(?<!\.py)(?<!\.pyi)`", design_text)).split(".")
    assert set(cited_names) - set(re.findall(r"\w+", source)) - {"CHANGELOG", "md"} == set()
