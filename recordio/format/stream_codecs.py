"""One streaming decompressor for each supported format. Each uses bounded memory.

A codec takes a `read` function and yields decompressed chunks. At corrupt input it yields a
`CodecFailure` and, if the format allows that, continues at the next point where it can restart.
"""

import contextlib
import functools
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from zlib_ng import zlib_ng

from recordio.arguments import import_optional

INPUT_CHUNK_SIZE = 1 << 18
_OUTPUT_CHUNK_SIZE = 1 << 20
MAX_BLOCK_SIZE = 4 << 20  # of Snappy and LZ4; TensorFlow and Hadoop write 256 KiB
# An upper bound on the distance of a back-reference in deflate, Snappy and LZ4. Deflate also
# detects corruption within this distance.
HISTORY_SIZE = 1 << 16

# The values of zlib's `wbits` argument that select each container.
GZIP_WBITS = 31
ZLIB_WBITS = 15
RAW_DEFLATE_WBITS = -15

GZIP_SIGNATURE = b"\x1f\x8b\x08"
_FLUSH_MARKER = b"\0\0\xff\xff"
# Matches where a new inflater may be able to start: at a gzip member, or after a flush.
RESTART_PATTERN = re.compile(rb"(?=\x1f\x8b\x08[\x00-\x1f])|(?<=\x00\x00\xff\xff)")


class CodecFailure(NamedTuple):
    """Marks the point in a codec's output at which its input was corrupt."""

    reason: str


_TRUNCATED = CodecFailure("it is truncated")

ReadFunction: TypeAlias = Callable[[int], bytes]
CodecOutput: TypeAlias = Iterator[bytes | CodecFailure]
_Inflater: TypeAlias = "zlib_ng._Decompress"


def can_inflate_without_history(data: bytes) -> bool:
    """Return whether a new inflater accepts `data`, which then refers to nothing before it."""
    wbits = GZIP_WBITS if data.startswith(GZIP_SIGNATURE) else RAW_DEFLATE_WBITS
    try:
        zlib_ng.decompressobj(wbits).decompress(data, HISTORY_SIZE)
    except zlib_ng.error:
        return False
    return True


def _inflate_stream(read: ReadFunction, wbits: int) -> CodecOutput:
    """Decompress concatenated gzip or zlib streams. After a failure, skip to a restart point."""
    inflater: _Inflater | None = None  # None between streams
    data = b""  # input that has been read but not consumed
    is_raw = False  # whether `data` starts within a stream, so that it has no header
    max_input_size = INPUT_CHUNK_SIZE
    history = _InputHistory()
    while True:
        data = data or read(INPUT_CHUNK_SIZE)
        if not data and inflater is None:
            return
        inflater = inflater or zlib_ng.decompressobj(RAW_DEFLATE_WBITS if is_raw else wbits)
        snapshot = inflater.copy()
        input_chunk = data[:max_input_size]
        try:
            output = inflater.decompress(input_chunk, _OUTPUT_CHUNK_SIZE)
        except zlib_ng.error as error:
            if len(input_chunk) > 1:
                # A failed call discards its output, so bisect the input down to the failing byte.
                inflater = snapshot
                max_input_size = len(input_chunk) // 2
                continue
            yield CodecFailure(str(error).rpartition(": ")[2])
            valid_input = history.find_input_after_missed_flush()
            if valid_input is None:
                data = _skip_to_restart_point(data, read, history.get_last_bytes())
            else:
                data = valid_input + data
            inflater = None
            is_raw = not data.startswith(GZIP_SIGNATURE)
            max_input_size = INPUT_CHUNK_SIZE
            history = _InputHistory()
            continue
        yield output
        if inflater.eof:
            data = inflater.unused_data + data[max_input_size:]
            inflater = None
            is_raw = False
            history = _InputHistory()
        elif not data and not output:
            yield _TRUNCATED
            valid_input = history.find_input_after_missed_flush()
            if valid_input is None:
                return
            data = valid_input
            inflater = None
            is_raw = True
            history = _InputHistory()
        else:
            consumed_size = len(input_chunk) - len(inflater.unconsumed_tail)
            history.append_input(snapshot, memoryview(input_chunk)[:consumed_size])
            data = inflater.unconsumed_tail + data[max_input_size:]


class _InputHistory:
    """The last `HISTORY_SIZE` or more bytes that an inflater consumed, and its earlier state."""

    def __init__(self) -> None:
        self._segments: deque[tuple[_Inflater, list[memoryview]]] = deque(maxlen=2)
        self._last_segment_size = HISTORY_SIZE

    def append_input(self, snapshot: _Inflater, chunk: memoryview) -> None:
        """Record `chunk`. `snapshot` is a copy of the inflater from before it consumed `chunk`."""
        if self._last_segment_size >= HISTORY_SIZE:
            self._segments.append((snapshot, []))
            self._last_segment_size = 0
        _, chunks = self._segments[-1]
        chunks.append(chunk)
        self._last_segment_size += len(chunk)

    def get_last_bytes(self) -> bytes:
        """Return the last bytes of the input that could be the start of a flush marker."""
        return self._join_input()[1 - len(_FLUSH_MARKER) :]

    def find_input_after_missed_flush(self) -> bytes | None:
        """Return the valid input after a flush that a corrupt block overran, or else None."""
        if not self._segments:
            return None
        snapshot, _ = self._segments[0]
        inflater = snapshot.copy()
        data = self._join_input()
        offset = 0
        while (marker_offset := data.find(_FLUSH_MARKER, offset)) >= 0:
            marker_end = marker_offset + len(_FLUSH_MARKER)
            unconsumed_input = data[offset:marker_end]
            while inflater.decompress(unconsumed_input, _OUTPUT_CHUNK_SIZE):
                unconsumed_input = inflater.unconsumed_tail
            offset = marker_end
            if not _is_between_blocks(inflater):
                if can_inflate_without_history(data[offset : offset + HISTORY_SIZE]):
                    return data[offset:]
        return None

    def _join_input(self) -> bytes:
        return b"".join(chunk for _, chunks in self._segments for chunk in chunks)


def _is_between_blocks(inflater: _Inflater) -> bool:
    """Return whether `inflater` expects a new block, by feeding an uncompressed block to a copy."""
    with contextlib.suppress(zlib_ng.error):
        return bool(inflater.copy().decompress(b"\0\4\0\xfb\xff" + b"test", 8) == b"test")
    return False


def _skip_to_restart_point(data: bytes, read: ReadFunction, preceding_bytes: bytes) -> bytes:
    """Return the input from the first restart point after `data[0]`, or b"" if there is none.

    The failing byte `data[0]` may be part of a flush marker that starts in `preceding_bytes`.
    """
    data = preceding_bytes + data
    start = len(preceding_bytes) + 1
    while not (match := RESTART_PATTERN.search(data, start)):
        next_chunk = read(INPUT_CHUNK_SIZE)
        if not next_chunk:
            return b""
        data = data[-len(_FLUSH_MARKER) :] + next_chunk
        start = 1
    return data[match.start() :] or read(INPUT_CHUNK_SIZE)


def _decompress_concatenated(
    read: ReadFunction, create_decompressor: Callable[[], Any], error_type: type[Exception]
) -> CodecOutput:
    """Decompress concatenated streams with the API of `bz2.BZ2Decompressor`, until a failure."""
    data = read(INPUT_CHUNK_SIZE)
    while data:
        decompressor = create_decompressor()
        while not decompressor.eof:
            if decompressor.needs_input:
                data = data or read(INPUT_CHUNK_SIZE)
                if not data:
                    yield _TRUNCATED
                    return
            try:
                yield decompressor.decompress(data, 1 << 17)
            except error_type as error:
                yield CodecFailure(str(error))
                return
            data = b""
        data = decompressor.unused_data or read(INPUT_CHUNK_SIZE)


def _decompress_bzip2(read: ReadFunction) -> CodecOutput:
    import bz2

    return _decompress_concatenated(read, bz2.BZ2Decompressor, OSError)


def _decompress_zstd(read: ReadFunction) -> CodecOutput:
    module_name = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    zstd = import_optional(module_name, "codecs")
    window_log = zstd.DecompressionParameter.window_log_max  # `zstd --long` exceeds the default
    options = {window_log: window_log.bounds()[1]}
    return _decompress_concatenated(
        read, lambda: zstd.ZstdDecompressor(options=options), zstd.ZstdError
    )


def _decompress_blocks(
    read: ReadFunction, decompress_block: Callable[[Any, bytes], bytes], has_groups: bool
) -> CodecOutput:
    """Decompress independent blocks, each prefixed with its compressed size as a big-endian uint32.

    With `has_groups` (Hadoop), each group of blocks is prefixed with its decompressed size.
    """
    cramjam = import_optional("cramjam", "codecs")
    remaining_group_size = 0
    while prefix := read(4):
        size = int.from_bytes(prefix)
        if has_groups and remaining_group_size <= 0 and len(prefix) == 4:
            remaining_group_size = size
            continue
        block = read(min(size, MAX_BLOCK_SIZE))
        if len(prefix) < 4 or len(block) < size:
            yield _TRUNCATED
            return
        try:
            output = decompress_block(cramjam, block)
        except cramjam.DecompressionError as error:
            yield CodecFailure(str(error))
            remaining_group_size = 0  # most groups have one block
        else:
            yield output
            remaining_group_size -= len(output)
    if remaining_group_size > 0:
        yield _TRUNCATED


def _decompress_snappy_block(cramjam: Any, block: bytes) -> bytes:
    if cramjam.snappy.decompress_raw_len(block) > MAX_BLOCK_SIZE:
        raise cramjam.DecompressionError("a block is too large")
    return bytes(cramjam.snappy.decompress_raw(block))


def _decompress_lz4_block(cramjam: Any, block: bytes) -> bytes:
    output = np.empty(MAX_BLOCK_SIZE, np.uint8)  # an LZ4 block does not store its size
    size = cramjam.lz4.decompress_block_into(block, output, output_len=len(output))
    return output[:size].tobytes()


# The keys are the names of the compressions in manifests and reports.
CODECS: dict[str, Callable[[ReadFunction], CodecOutput]] = {
    "gzip": functools.partial(_inflate_stream, wbits=GZIP_WBITS),
    "zlib": functools.partial(_inflate_stream, wbits=ZLIB_WBITS),
    "bzip2": _decompress_bzip2,
    "zstd": _decompress_zstd,
    "snappy": functools.partial(
        _decompress_blocks, decompress_block=_decompress_snappy_block, has_groups=False
    ),
    "hadoop-snappy": functools.partial(
        _decompress_blocks, decompress_block=_decompress_snappy_block, has_groups=True
    ),
    "hadoop-lz4": functools.partial(
        _decompress_blocks, decompress_block=_decompress_lz4_block, has_groups=True
    ),
}
DEFLATE_CODEC_NAMES = ("gzip", "zlib")
BLOCK_CODEC_NAMES = ("snappy", "hadoop-snappy", "hadoop-lz4")
