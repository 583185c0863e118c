"""Decoders report errors by type, so that callers do not depend on the text of messages."""

import numpy as np
import pytest
from support.images import create_image

from recordio import DataError
from recordio.imaging.codec import open_image
from recordio.imaging.errors import UnknownImageFormatError, UnsupportedJpegError
from recordio.imaging.jpeg import decode_jpeg_group

JPEG = create_image(0, (64, 64))


def get_jpeg_errors(data, height=64, is_height_reduced=None):
    locations = np.array([[0, 0, height, 64, 64, 64, 1]])
    offsets = np.array([0, len(data)])
    _, errors = decode_jpeg_group(
        np.frombuffer(data, np.uint8), offsets, locations, 3, is_height_reduced
    )
    return errors


def test_unknown_signature_raises_unknown_format_error():
    with pytest.raises(UnknownImageFormatError):
        open_image(b"not an image")


@pytest.mark.parametrize("data", [b"", create_image(kind="BMP")[:20]], ids=["empty", "truncated"])
def test_empty_or_truncated_file_is_not_an_unknown_format(data):
    with pytest.raises(DataError) as error_info:
        open_image(data)
    assert type(error_info.value) is DataError


def test_truncated_jpeg_is_reported_as_corrupt():
    errors = get_jpeg_errors(JPEG[:-200] + b"\xff\xd9")
    assert type(errors[0]) is DataError


def test_unread_scan_data_is_ignored_only_if_height_was_reduced():
    height_offset = JPEG.index(b"\xff\xc0") + 5
    data = JPEG[:height_offset] + b"\x00\x10" + JPEG[height_offset + 2 :]
    assert type(get_jpeg_errors(data, 16)[0]) is UnsupportedJpegError
    assert get_jpeg_errors(data, 16, np.ones(1, np.uint8)) == {}
