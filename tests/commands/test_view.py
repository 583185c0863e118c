"""view(): the file that it writes, and its result."""

import sys

import numpy as np
import PIL.Image
from support.paths import SAMPLE_DATA

import recordio


def test_extension_selects_the_file_format(tmp_path):
    recordio.view(SAMPLE_DATA / "tensorflow", tmp_path / "sheet.jpg")
    assert PIL.Image.open(tmp_path / "sheet.jpg").format == "JPEG"


def test_result_has_the_written_image_and_the_image_count(tmp_path):
    sheet = recordio.view(SAMPLE_DATA / "tensorflow", tmp_path / "sheet.png", count=5)
    assert sheet.image_count == 5
    assert np.array_equal(sheet.image, PIL.Image.open(tmp_path / "sheet.png"))


def test_notebook_displays_a_batch_without_writing_a_file(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    monkeypatch.chdir(tmp_path)
    assert recordio.view(np.zeros((3, 8, 8, 3)))._repr_png_()[1:4] == b"PNG"
    assert not list(tmp_path.iterdir())
