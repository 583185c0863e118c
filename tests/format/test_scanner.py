"""Finding the valid records in corrupt files, and identifying files of other formats."""

import gzip
import io
import struct
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.datasets import collect_until_error
from support.files import write_file
from support.frames import FRAMES, PAYLOADS, encode_frames, encode_header, flip_bit
from support.shards import repair_and_read

import recordio
from recordio import DataError, read_records

pytestmark = pytest.mark.usefixtures("execution_mode")

FRAME_SIZE = len(FRAMES) // len(PAYLOADS)


def read_skipping_errors(tmp_path, data):
    return list(read_records(write_file(tmp_path / "x", data), on_error="skip"))


def test_error_has_path_record_offset_and_remedy(tmp_path):
    path = write_file(tmp_path / "x", flip_bit(FRAMES, 66))
    records, error = collect_until_error(read_records(path), DataError)
    assert records == PAYLOADS[:2]
    assert (error.path, error.record, error.offset) == (path.as_posix(), 2, 52)
    assert "record 2, offset 52" in str(error)
    assert "recordio repair" in str(error)


def test_bit_flip_at_any_offset_skips_exactly_one_record(tmp_path):
    for offset in range(len(FRAMES)):
        corrupt_index = offset // FRAME_SIZE
        path = write_file(tmp_path / "x", flip_bit(FRAMES, offset, offset % 8))
        reader = read_records(path, on_error="skip")
        assert list(reader) == PAYLOADS[:corrupt_index] + PAYLOADS[corrupt_index + 1 :], offset
        assert reader.skipped == 1


def test_truncation_without_manifest_is_detected_within_a_frame(tmp_path):
    for size in range(len(FRAMES)):
        path = write_file(tmp_path / "x", FRAMES[:size])
        complete_count, remainder = divmod(size, FRAME_SIZE)
        if remainder:
            records, error = collect_until_error(read_records(path), DataError)
            assert (error.kind, error.offset) == ("truncated", complete_count * FRAME_SIZE)
        else:
            records = list(read_records(path))
        assert records == PAYLOADS[:complete_count]


def test_truncation_with_manifest_is_detected_at_any_offset(tmp_path):
    with recordio.Writer(tmp_path / "x") as writer:
        for payload in PAYLOADS:
            writer.write(payload)
    for size in range(len(FRAMES)):
        path = write_file(tmp_path / "x", FRAMES[:size])
        records, _ = collect_until_error(read_records(path), DataError)
        assert records == PAYLOADS[: size // FRAME_SIZE]


def test_corrupt_length_is_reported_as_a_byte_range(tmp_path, caplog):
    records, skipped_ranges = repair_and_read(tmp_path, flip_bit(FRAMES, 52))
    assert records == PAYLOADS[:2] + PAYLOADS[3:]
    assert skipped_ranges == [(52, 78)]
    assert "52-77" in caplog.text


@pytest.mark.parametrize(
    ("offset", "inserted_bytes"), [(52, bytes(4096)), (0, b"\x07junk")], ids=["zeros", "text"]
)
def test_inserted_bytes_are_skipped(tmp_path, offset, inserted_bytes):
    data = FRAMES[:offset] + inserted_bytes + FRAMES[offset:]
    records, skipped_ranges = repair_and_read(tmp_path, data)
    assert records == PAYLOADS
    assert skipped_ranges == [(offset, offset + len(inserted_bytes))]


@pytest.mark.parametrize("template", [b"%s", b"prefix-of-a-field%s and a suffix", b"%s between %s"])
@pytest.mark.parametrize("later_payloads", [[b"after"], []], ids=["middle", "last"])
def test_frames_nested_in_corrupt_record_are_not_yielded(tmp_path, template, later_payloads):
    outer_payload = template.replace(b"%s", FRAMES)
    data = encode_frames([b"before", outer_payload, *later_payloads])
    start = len(encode_frames([b"before"]))
    for offset in range(start, start + len(encode_frames([outer_payload])), 3):
        records = read_skipping_errors(tmp_path, flip_bit(data, offset))
        assert records == [b"before", *later_payloads], offset


def test_frames_nested_in_truncated_record_are_not_yielded(tmp_path):
    data = encode_frames([b"before", FRAMES])
    for size in range(len(encode_frames([b"before"])) + 1, len(data)):
        assert read_skipping_errors(tmp_path, data[:size]) == [b"before"]


@pytest.mark.parametrize("length", [2**40, 2**31, 2**63 + 5])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_length_over_the_limit_is_rejected(tmp_path, length, compress):
    path = write_file(tmp_path / "x", compress(FRAMES + encode_header(length) + FRAMES))
    records, error = collect_until_error(read_records(path), DataError)
    assert records == PAYLOADS
    assert error.kind == "too_large"


def create_zip_archive():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a", b"a")
    return file.getvalue()


@pytest.mark.parametrize(
    ("data", "format_name"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS"),
        (b"\n<!DOCTYPE html><html></html>", "HTML"),
        (gzip.compress(b"<html><body></body></html>"), "HTML"),
        (create_zip_archive(), "zip"),
        (struct.pack("<II", 0xCED7230A, 4) + b"data" * 4, "MXNet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_error_names_the_foreign_format(tmp_path, data, format_name):
    with pytest.raises(DataError, match=format_name):
        list(read_records(write_file(tmp_path / "x.tfrecord", data)))


@given(
    payloads=st.lists(st.binary(max_size=40), max_size=8),
    noise=st.binary(max_size=30),
    offset=st.integers(0, 400),
)
def test_overwritten_range_loses_few_records_and_adds_none(tmp_path, payloads, noise, offset):
    data = encode_frames(payloads)
    records = read_skipping_errors(tmp_path, data[:offset] + noise + data[offset + len(noise) :])
    assert set(records) <= set(payloads)
    assert len(records) >= len(payloads) - 3
