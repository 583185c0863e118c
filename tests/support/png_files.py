"""Builds PNG files byte by byte, for variants that Pillow does not write."""

import struct
import zlib


def encode_png_chunk(chunk_type, content):
    checksum = zlib.crc32(chunk_type + content)
    return struct.pack(">I", len(content)) + chunk_type + content + struct.pack(">I", checksum)


def build_png(width, height, bit_depth, color_type, scanlines):
    """Return a PNG file. Each row of the uint8 array `scanlines` starts with its filter type."""
    header = struct.pack(">IIBB3x", width, height, bit_depth, color_type)
    return (
        b"\x89PNG\r\n\x1a\n"
        + encode_png_chunk(b"IHDR", header)
        + encode_png_chunk(b"IDAT", zlib.compress(scanlines.tobytes()))
        + encode_png_chunk(b"IEND", b"")
    )
