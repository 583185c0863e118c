"""Converts between bytes and TFRecord frames, Examples and tensors. Nothing here opens a file.

Frames: read `scanner`, which splits a stream into validated frames and corrupt ranges. It uses
`stream_buffer`, `recovery` and `file_signatures`.

Compression: `compression` writes gzip and zlib. `decompression` detects and reads all formats, with
`stream_codecs`. `spurious_frames` drops the duplicate frames that a corrupt stream can produce.

Payloads: `example_decoder`, `example_encoder` and `tensor` each convert one message, and `messages`
has the protobuf classes.
"""
