"""Detects the compression of a file from its content, and reads the file as a stream."""

import re
from typing import NamedTuple

import numpy as np
from zlib_ng import zlib_ng

from recordio.format.stream_codecs import (
    BLOCK_CODEC_NAMES,
    CODECS,
    DEFLATE_CODEC_NAMES,
    GZIP_SIGNATURE,
    GZIP_WBITS,
    HISTORY_SIZE,
    INPUT_CHUNK_SIZE,
    MAX_BLOCK_SIZE,
    RAW_DEFLATE_WBITS,
    RESTART_PATTERN,
    ZLIB_WBITS,
    CodecFailure,
    ReadFunction,
    can_inflate_without_history,
)
from recordio.kernels.records.framing import HEADER_SIZE, has_valid_header

COMPRESSION_NAMES = tuple(CODECS)
DETECTION_SIZE = 4096  # the number of bytes that `detect_compression` needs


def detect_compression(prefix: bytes) -> str | None:
    """Return the compression of a file that starts with `prefix`, or None if it is uncompressed."""
    if _has_frame_header(prefix):
        return None
    if prefix.startswith(GZIP_SIGNATURE) and _inflate_prefix(prefix, GZIP_WBITS) is not None:
        return "gzip"
    has_zlib_header = (
        len(prefix) > 1 and prefix[0] & 15 == 8 and int.from_bytes(prefix[:2]) % 31 == 0
    )
    if has_zlib_header:
        output = _inflate_prefix(prefix, ZLIB_WBITS)
        if output is not None and (len(output) < HEADER_SIZE or _has_frame_header(output)):
            return "zlib"
    # If only the container's header is corrupt, the deflate stream after it starts with a frame.
    for name, header_size in (("gzip", 10), ("zlib", 2)):
        if _has_frame_header(_inflate_prefix(prefix[header_size:], RAW_DEFLATE_WBITS) or b""):
            return name
    if re.match(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", prefix):
        return "bzip2"
    if re.match(
        rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", prefix
    ):  # a regular or skippable frame
        return "zstd"
    if hadoop_codec := _detect_hadoop_codec(prefix):
        return hadoop_codec
    # TensorFlow's Snappy starts with a block's compressed size, then its full size as a varint.
    snappy_match = re.match(
        rb"\0[\0-\x3f]..([\x10-\x7f]|[\x80-\xff]{1,3}[\x01-\x7f])", prefix, re.S
    )
    return "snappy" if snappy_match and any(prefix[:4]) and prefix[4:8] != bytes(4) else None


def _detect_hadoop_codec(prefix: bytes) -> str | None:
    """Detect Hadoop's framing, which starts with a decompressed and a compressed size."""
    group_size, block_size = int.from_bytes(prefix[:4]), int.from_bytes(prefix[4:8])
    max_block_size = min(MAX_BLOCK_SIZE, 32 + group_size + group_size // 6)
    if not (HEADER_SIZE < group_size < 1 << 31 and 0 < block_size <= max_block_size):
        return None
    if _has_frame_header(prefix[:4] + bytes(4) + prefix[8:HEADER_SIZE]):
        return None  # an uncompressed file with corruption in the upper half of its first length
    # Both codecs start with a literal, which contains a zero byte of the first frame's length.
    # Snappy: the decompressed size as a varint, then a tag and up to 3 bytes of literal length.
    if snappy_match := re.match(rb"([\x80-\xff]{0,3}[\x01-\x7f])(.).{0,7}\0", prefix[8:], re.S):
        size_varint, tag = snappy_match.groups()
        size = sum((byte & 0x7F) << 7 * index for index, byte in enumerate(size_varint))
        is_literal = tag[0] & 3 == 0
        if is_literal and (size == group_size or 1 << 15 <= size < group_size):
            return "hadoop-snappy"
    # LZ4: a token whose upper half is the literal length, continued in more bytes if it is 15.
    lz4_match = re.match(rb"([\x10-\xef]|[\xf0-\xff]\xff*+.).{0,4}\0", prefix[8:], re.S)
    return "hadoop-lz4" if lz4_match else None


def _has_frame_header(data: bytes) -> bool:
    return len(data) >= HEADER_SIZE and has_valid_header(np.frombuffer(data, np.uint8), 0)


def _inflate_prefix(prefix: bytes, wbits: int) -> bytes | None:
    """Decompress up to `HEADER_SIZE` bytes. Return None if `prefix` is not in the format `wbits`.

    Return b"" if `prefix` has a plausible gzip header but can't be decompressed.
    """
    try:
        return bytes(zlib_ng.decompressobj(wbits).decompress(prefix, HEADER_SIZE))
    except zlib_ng.error:
        # A corrupt frame length can start like gzip, so check the flags and extra flags too.
        is_gzip_header = wbits == GZIP_WBITS and prefix[3:4] < b"\x20" and prefix[8:9] in b"\0\2\4"
        return b"" if is_gzip_header else None


class CorruptStreamError(Exception):
    """The compressed stream is corrupt at this point. Later reads return recovered data."""


class Decompressor:
    """A readable stream of the decompressed output of `read`."""

    def __init__(self, read: ReadFunction, compression: str) -> None:
        self._compression = compression
        self._chunks = CODECS[compression](read)
        self._unread_output = memoryview(b"")

    def readinto(self, buffer: memoryview, /) -> int:
        while not self._unread_output:
            chunk = next(self._chunks, None)
            if chunk is None:
                return 0
            if isinstance(chunk, CodecFailure):
                raise CorruptStreamError(
                    f"The {self._compression} stream is corrupt: {chunk.reason}."
                )
            self._unread_output = memoryview(chunk)
        size = min(len(buffer), len(self._unread_output))
        buffer[:size] = self._unread_output[:size]
        self._unread_output = self._unread_output[size:]
        return size


class SyncPoint(NamedTuple):
    """A flush, or the start of a member or block, in a compressed stream."""

    offset: int  # in the decompressed data
    is_independent: bool  # whether the data after it has no back-references to the data before it


def find_sync_points_if_corrupt(read: ReadFunction, compression: str) -> list[SyncPoint] | None:
    """Decompress the whole stream. Return its sync points in order, or None if it is valid."""
    sync_points = [SyncPoint(0, is_independent=True)]
    output_size = 0
    is_corrupt = False
    unread_input = b""
    is_at_sync_point = False

    def read_until_sync_point(size: int) -> bytes:
        """Stop at a restart point, whose offset then equals `output_size` at the next call."""
        nonlocal unread_input, is_at_sync_point
        if len(unread_input) < INPUT_CHUNK_SIZE:
            unread_input += read(INPUT_CHUNK_SIZE)
        match = RESTART_PATTERN.search(unread_input, 1, size)
        if match:
            end = match.start()
        elif len(unread_input) < INPUT_CHUNK_SIZE:  # the end of the stream
            end = size
        else:  # a marker may cross the end of the searched range
            end = size // 2
        chunk, unread_input = unread_input[:end], unread_input[end:]
        if is_at_sync_point:
            is_independent = can_inflate_without_history(chunk + unread_input[:HISTORY_SIZE])
            sync_points.append(SyncPoint(output_size, is_independent))
        is_at_sync_point = bool(match)
        return chunk

    read_input = read_until_sync_point if compression in DEFLATE_CODEC_NAMES else read
    for output in CODECS[compression](read_input):
        if isinstance(output, CodecFailure):
            is_corrupt = True
        else:
            output_size += len(output)
        if isinstance(output, CodecFailure) or compression in BLOCK_CODEC_NAMES:
            sync_points.append(SyncPoint(output_size, is_independent=True))
    return sync_points if is_corrupt else None
