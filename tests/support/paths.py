"""Locations of the repository, the sample data and the real files in ../shared."""

import json
import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SAMPLE_DATA = ROOT / "sample_data"
SHARED = ROOT.parent / "shared"
CORPUS = SHARED / "corpus"
IMAGES = SHARED / "images"

# In CI the tests of real files always run, so they fail if ../shared is absent.
_SKIPS_REAL_FILES = not CORPUS.is_dir() and not os.environ.get("CI")
needs_shared = pytest.mark.skipif(
    _SKIPS_REAL_FILES, reason="../shared, which contains the real files, is absent"
)


def list_corpus_files():
    """Return the manifest entry of each TFRecord file that another project wrote."""
    if _SKIPS_REAL_FILES:
        return []
    return json.loads((CORPUS / "manifest.json").read_text())["files"]


def list_edge_case_images():
    if _SKIPS_REAL_FILES:
        return []
    return sorted(path for directory in IMAGES.iterdir() for path in directory.glob("*"))
