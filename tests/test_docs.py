"""The manual's examples run, its links resolve, and its reference pages are current."""

import re

import make_reference
import pytest
from support.doc_examples import (
    CODE_BLOCK_PATTERN,
    DOC_PAGES,
    PAGES_NEEDING_EXTRAS,
    run_doc_examples,
)
from support.paths import ROOT

import recordio
from recordio.features.specs.base import Spec

LINK_PATTERN = re.compile(r"\]\(([\w./-]*)#?([\w-]*)\)")


def list_anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text("utf-8").lower(), re.M)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def list_spec_names():
    exports = {name: getattr(recordio, name) for name in recordio.__all__}
    return [
        name
        for name, value in exports.items()
        if isinstance(value, type) and issubclass(value, Spec)
    ]


@pytest.mark.parametrize("page", [page for page in DOC_PAGES if page not in PAGES_NEEDING_EXTRAS])
def test_examples_run(page, tmp_path, monkeypatch):
    run_doc_examples(page, tmp_path, monkeypatch)


@pytest.mark.parametrize("page", DOC_PAGES)
def test_links_resolve(page):
    page_path = ROOT / page
    for target, anchor in LINK_PATTERN.findall(page_path.read_text("utf-8")):
        target_path = page_path.parent / target if target else page_path
        assert target_path.exists()
        if anchor:
            assert anchor in list_anchors(target_path)


@pytest.mark.parametrize("page", make_reference.PAGES)
def test_reference_page_is_current(page):
    expected = make_reference.PAGES[page]()
    assert (ROOT / "docs" / page).read_text("utf-8") == expected, "run tools/make_reference.py"


def test_reference_lists_every_public_name():
    assert set(recordio.__all__) <= set(" ".join(make_reference.SECTIONS.values()).split())


def test_each_dataset_method_and_spec_has_an_example():
    python_code = "".join(
        code
        for page in DOC_PAGES
        for language, _, code in CODE_BLOCK_PATTERN.findall((ROOT / page).read_text("utf-8"))
        if language == "python"
    )
    method_names = [name for name in dir(recordio.Dataset) if not name.startswith("_")]
    # Users never call these: two are properties, and TfdsFeature is read from TFDS metadata.
    names = {*method_names, *list_spec_names()} - {"features", "class_names", "TfdsFeature"}
    assert [name for name in names if not re.search(rf"\b{name}\(", python_code)] == []
