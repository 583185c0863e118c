"""The benchmark's list of comparisons, without running any of them."""

import importlib

import pytest
from support.paths import ROOT


@pytest.fixture
def comparisons(monkeypatch):
    """All comparisons. Listing them also checks each call against its function's signature."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("comparisons").list_comparisons()


@pytest.fixture
def headline_labels(comparisons):
    return importlib.import_module("report").HEADLINE_LABELS


def test_comparison_names_are_unique(comparisons):
    names = [comparison.name for comparison in comparisons]
    assert len(set(names)) == len(names)


def test_each_headline_is_a_comparison(comparisons, headline_labels):
    assert headline_labels.keys() <= {comparison.name for comparison in comparisons}


def test_performance_page_has_a_row_for_each_comparison(comparisons, headline_labels):
    lines = (ROOT / "docs/performance.md").read_text("utf-8").splitlines()
    for comparison in comparisons:
        label = headline_labels.get(comparison.name, comparison.label)
        rows = [line for line in lines if line.startswith(f"| {label} ")]
        assert any(f"| {comparison.baseline_name} |" in row for row in rows), comparison.name
