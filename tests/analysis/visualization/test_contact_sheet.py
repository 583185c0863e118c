"""The captions of a contact sheet."""

from recordio.analysis.visualization.contact_sheet import _escape_missing_glyphs


def test_accents_are_composed_and_missing_glyphs_are_escaped():
    assert _escape_missing_glyphs("cafe\u0301 кот 猫") == "café кот \\u732b"
