"""The HTML page of inspect()."""

import html
import os
import re

import pytest
from support.files import write_file
from support.frames import encode_frames
from support.images import create_image
from support.paths import SAMPLE_DATA
from support.protobuf_messages import serialize_example

import recordio


def test_markup_in_keys_values_and_file_names_is_escaped(tmp_path):
    markup = "</td><script>alert(1)</script><img src=x onerror=alert(1)>"
    example = {markup: markup.encode(), "label": markup.encode(), "image": create_image()}
    file_name = "&lt;b" if os.name == "nt" else "<b>x"
    path = write_file(tmp_path / file_name, encode_frames([serialize_example(**example)]))
    recordio.inspect(path, html=tmp_path / "page.html")

    page = (tmp_path / "page.html").read_text()
    assert not re.search("<script|<b>|<img src=x|https?:", page)
    assert "&lt;script&gt;" in page
    assert "data:image/jpeg" in page


@pytest.mark.parametrize(
    ("options", "expected_count"),
    [({}, 24), ({"split": "val"}, 12), ({"allow_partial": True}, 12)],
    ids=str,
)
def test_code_sample_reads_the_inspected_records(tmp_path, options, expected_count):
    directory = tmp_path / "shards"
    recordio.convert_images(SAMPLE_DATA / "images", directory, fractions=(67, 33), shards=2)
    if "allow_partial" in options:
        next(directory.glob("train*-00001-of-00002")).unlink()
    recordio.inspect(directory, html=tmp_path / "page.html", **options)

    page = (tmp_path / "page.html").read_text("utf-8")
    namespace = {"path": directory}
    exec(html.unescape(re.search("<pre>(.*)</pre>", page, re.S)[1]), namespace)
    assert len(namespace["dataset"]) == expected_count
