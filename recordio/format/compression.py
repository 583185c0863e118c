"""Writes one gzip or zlib stream from chunks that are compressed independently.

Threads can therefore compress in parallel, an open shard holds no compressor state, and `repair`
can resume at the chunk after a corrupt one.
"""

import struct

from zlib_ng import zlib_ng

_COMPRESSION_LEVEL = 5
# It has no timestamp or operating system, so that the same records always produce the same bytes.
_GZIP_HEADER = b"\x1f\x8b\x08\0\0\0\0\0\0\xff"
_ZLIB_HEADER = b"\x78\x9c"
_EMPTY_FINAL_BLOCK = b"\x03\x00"


def deflate_chunk(chunk: bytes | bytearray | memoryview) -> bytes:
    """Compress `chunk` into raw deflate blocks that end with a full flush."""
    compressor = zlib_ng.compressobj(_COMPRESSION_LEVEL, wbits=-15)
    return bytes(compressor.compress(chunk) + compressor.flush(zlib_ng.Z_FULL_FLUSH))


class DeflateContainer:
    """The gzip or zlib header and trailer that enclose the results of `deflate_chunk`."""

    def __init__(self, compression: str) -> None:
        self._is_gzip = compression == "gzip"
        self._checksum = 0 if self._is_gzip else 1  # the initial value of CRC-32 or Adler-32
        self._uncompressed_size = 0
        self.header = _GZIP_HEADER if self._is_gzip else _ZLIB_HEADER

    def update_checksum(self, chunk: bytes | bytearray | memoryview) -> None:
        """Add the next uncompressed chunk to the trailer's checksum and size."""
        checksum_function = zlib_ng.crc32 if self._is_gzip else zlib_ng.adler32
        self._checksum = checksum_function(chunk, self._checksum)
        self._uncompressed_size += len(chunk)

    def build_trailer(self) -> bytes:
        if self._is_gzip:
            size = self._uncompressed_size & 0xFFFFFFFF
            return _EMPTY_FINAL_BLOCK + struct.pack("<II", self._checksum, size)
        return _EMPTY_FINAL_BLOCK + struct.pack(">I", self._checksum)
