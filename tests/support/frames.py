"""Builds TFRecord frames without recordio's framing code, as an independent reference."""

import struct

import crcmod.predefined

crc32c = crcmod.predefined.mkCrcFun("crc-32c")


def compute_masked_crc(data):
    crc = crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def encode_header(length):
    length_bytes = struct.pack("<Q", length)
    return length_bytes + compute_masked_crc(length_bytes)


def encode_frames(payloads):
    return b"".join(
        encode_header(len(payload)) + payload + compute_masked_crc(payload) for payload in payloads
    )


PAYLOADS = [b"%d" % index * 10 for index in range(5)]
FRAMES = encode_frames(PAYLOADS)


def flip_bit(data, offset, bit=0):
    """Return a copy of `data` with one bit of the byte at `offset` inverted."""
    return data[:offset] + bytes([data[offset] ^ (1 << bit)]) + data[offset + 1 :]
