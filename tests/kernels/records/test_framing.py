"""The frame format and its checksums, against known bytes and crcmod."""

import numpy as np
import pytest
from support.files import write_file
from support.frames import encode_frames

from recordio import Writer, read_records

pytestmark = pytest.mark.usefixtures("execution_mode")


def test_writer_produces_known_frame_bytes(tmp_path):
    with Writer(tmp_path / "x") as writer:
        writer.write(b"")
        writer.write(b"123456789")
    empty_frame = bytes.fromhex("0000000000000000 29039807 d8ea82a2")
    digits_frame = bytes.fromhex("0900000000000000 37f97139 313233343536373839 e5b08ac7")
    assert (tmp_path / "x").read_bytes() == empty_frame + digits_frame


def test_reader_accepts_crcmod_checksums_for_every_length(tmp_path):
    rng = np.random.default_rng(0)
    payloads = [rng.bytes(size) for size in (*range(1100), 70_000, 3_000_000)]
    path = write_file(tmp_path / "x", encode_frames(payloads))
    assert list(read_records(path)) == payloads
