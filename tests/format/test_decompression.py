"""Detecting compression, and reading compressed files that are valid, truncated or corrupt."""

import bz2
import gzip
import random
import struct
import sys
import zlib

import pytest
from support.datasets import collect_until_error
from support.files import write_file
from support.frames import FRAMES, PAYLOADS, encode_frames, flip_bit
from support.shards import repair_and_read

import recordio
from recordio import DataError, read_records
from recordio.format.decompression import detect_compression

pytestmark = pytest.mark.usefixtures("execution_mode")

FRAME_SIZE = len(FRAMES) // len(PAYLOADS)
# As little-endian lengths, these start with the bytes of a gzip or zlib signature.
SIGNATURE_LIKE_SIZES = [0x8B1F, 0x9C78, 0x088B1F]


def split_bytes(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


def compress_snappy(data):
    """Compress `data` in TensorFlow's Snappy framing."""
    import cramjam

    blocks = [bytes(cramjam.snappy.compress_raw(chunk)) for chunk in split_bytes(data, 60)]
    return b"".join(struct.pack(">I", len(block)) + block for block in blocks)


def import_zstd():
    module_name = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    return pytest.importorskip(module_name)


def compress_zstd(data):
    return import_zstd().compress(data)


def compress_as_pzstd(data):
    """Precede each zstd frame with a skippable frame that holds its size."""
    zstd_frames = compress_zstd(data[:60]), compress_zstd(data[60:])
    return b"".join(struct.pack("<III", 0x184D2A50, 4, len(frame)) + frame for frame in zstd_frames)


def compress_with_long_window(data):
    zstd = import_zstd()
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    return compressor.compress(data) + compressor.flush()


def compress_as_hadoop(data, codec_name, group_size=60, block_size=60):
    codec = pytest.importorskip("pyarrow").Codec(codec_name)
    parts = []
    for group in split_bytes(data, group_size):
        parts.append(struct.pack(">I", len(group)))
        for chunk in split_bytes(group, block_size):
            block = codec.compress(chunk, asbytes=True)
            parts.append(struct.pack(">I", len(block)) + block)
    return b"".join(parts)


COMPRESSORS = {
    "none": bytes,
    "gzip": gzip.compress,
    "zlib": zlib.compress,
    "two members": lambda data: gzip.compress(data[:60]) + gzip.compress(data[60:]),
    "empty member": lambda data: b"".join(map(gzip.compress, (data[:52], b"", data[52:]))),
    "two zlib streams": lambda data: zlib.compress(data[:52]) + zlib.compress(data[52:]),
    "bzip2": bz2.compress,
    "two bzip2 streams": lambda data: bz2.compress(data[:9]) + bz2.compress(data[9:]),
    "zstd": compress_zstd,
    "pzstd": compress_as_pzstd,
    "zstd --long=31": compress_with_long_window,
    "snappy": compress_snappy,
    "Hadoop Snappy": lambda data: compress_as_hadoop(data, "snappy"),
    "Hadoop LZ4": lambda data: compress_as_hadoop(data, "lz4_raw"),
}


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_compression_is_detected_from_content(tmp_path, compression):
    compress = COMPRESSORS[compression]
    assert list(read_records(write_file(tmp_path / "x.tfrecord", compress(FRAMES)))) == PAYLOADS
    assert list(read_records(write_file(tmp_path / "empty", compress(b"")))) == []


@pytest.mark.parametrize("payload_size", SIGNATURE_LIKE_SIZES)
def test_uncompressed_file_that_starts_with_a_signature_is_read(tmp_path, payload_size):
    payloads = [bytes(payload_size), b"next"]
    assert list(read_records(write_file(tmp_path / "x", encode_frames(payloads)))) == payloads


@pytest.mark.parametrize("payload_size", SIGNATURE_LIKE_SIZES)
def test_uncompressed_file_that_starts_with_a_signature_is_repaired(tmp_path, payload_size):
    data = encode_frames([bytes(payload_size), b"next"])
    for offset in range(3, 12):
        records, _ = repair_and_read(tmp_path, flip_bit(data, offset))
        assert records == [b"next"], offset


@pytest.mark.parametrize("compression", ["gzip", "zlib", "bzip2", "zstd"])
def test_truncation_at_any_offset_is_an_error(tmp_path, compression):
    data = COMPRESSORS[compression](FRAMES)
    for size in range(1, len(data)):
        path = write_file(tmp_path / "x", data[:size])
        records, _ = collect_until_error(read_records(path), DataError)
        if compression in ("gzip", "zlib"):
            recoverable_data = zlib.decompressobj(wbits=47).decompress(data[:size])  # either format
            assert records == PAYLOADS[: len(recoverable_data) // FRAME_SIZE]


@pytest.mark.parametrize("codec_name", ["snappy", "lz4_raw"])
@pytest.mark.parametrize("payload_size", [0, 1, 200, 256, 65_536, 700_001])
@pytest.mark.parametrize("group_size", [218_422, 1 << 20])
def test_hadoop_groups_of_any_size_are_read(tmp_path, codec_name, payload_size, group_size):
    payloads = [random.Random(0).randbytes(payload_size), bytes(payload_size)]
    data = compress_as_hadoop(encode_frames(payloads), codec_name, group_size, 218_422)
    write_file(tmp_path / "part-00000", data + bytes(4))  # Hadoop may end with an empty group
    assert list(read_records(tmp_path)) == payloads


@pytest.mark.parametrize("codec_name", ["snappy", "lz4_raw"])
def test_truncated_hadoop_group_is_an_error(tmp_path, codec_name):
    data = compress_as_hadoop(FRAMES, codec_name, len(FRAMES))
    for size in range(1, len(data)):
        path = write_file(tmp_path / "x", data[:size])
        records, _ = collect_until_error(read_records(path), DataError)
        assert records == PAYLOADS[: len(records)]


@pytest.mark.parametrize("payload_size", [256, 257, 4096])
def test_corrupt_first_length_is_not_detected_as_hadoop(payload_size):
    data = encode_frames([bytes(payload_size)])
    heads = [flip_bit(data, offset, bit) for offset in range(4, 8) for bit in range(8)]
    assert set(map(detect_compression, heads)).isdisjoint({"hadoop-snappy", "hadoop-lz4"})


@pytest.mark.parametrize(("codec_name", "expected"), [("lz4", "LZ4 frame"), ("snappy", "Snappy")])
def test_unsupported_container_is_named(tmp_path, codec_name, expected):
    codec = getattr(pytest.importorskip("cramjam"), codec_name)
    with pytest.raises(DataError, match=expected):
        recordio.count(write_file(tmp_path / "x.tfrecord", bytes(codec.compress(FRAMES))))


def test_trailing_bytes_after_gzip_are_an_error_after_the_last_record(tmp_path):
    path = write_file(tmp_path / "x", gzip.compress(FRAMES) + b"junk")
    records, error = collect_until_error(read_records(path), DataError)
    assert records == PAYLOADS
    assert error.kind == "compression"


def test_repair_of_gzip_loses_no_more_than_one_chunk(tmp_path):
    rng = random.Random(0)
    payloads = [b"%08d" % index * 200 + rng.randbytes(50) for index in range(3000)]
    max_records_per_chunk = 640
    with recordio.Writer(tmp_path / "x", compression="gzip") as writer:
        for payload in payloads:
            writer.write(payload)
    data = (tmp_path / "x").read_bytes()
    offset = len(data) // 3
    records, _ = repair_and_read(tmp_path, data[:offset] + b"\xff" * 500 + data[offset + 500 :])
    assert set(records) <= set(payloads)
    assert len(records) >= len(payloads) - max_records_per_chunk
    assert records[0] == payloads[0]
    assert records[-1] == payloads[-1]


def test_repeated_frames_near_corruption_are_dropped_only_if_the_stream_is_corrupt(tmp_path):
    frames = split_bytes(FRAMES, FRAME_SIZE)
    data = b"".join([*frames[:2], frames[0], flip_bit(frames[2], 14), frames[1], *frames[3:]])
    valid_stream = write_file(tmp_path / "valid", gzip.compress(data))
    records = list(read_records(valid_stream, on_error="skip"))
    assert records == [PAYLOADS[index] for index in (0, 1, 0, 1, 3, 4)]

    wrong_trailer = gzip.compress(FRAMES)[-8:]
    corrupt_stream = write_file(tmp_path / "corrupt", gzip.compress(data)[:-8] + wrong_trailer)
    records, _ = collect_until_error(read_records(corrupt_stream), DataError)
    assert records == PAYLOADS[:2]
    records = list(read_records(corrupt_stream, on_error="skip"))
    assert records == [PAYLOADS[index] for index in (0, 1, 3, 4)]
