"""Kernels that read and write TFRecord frames and Example messages.

Read `framing` and `protobuf_wire` first: they define the two formats. `frame_reading` and
`example_parsing` read a batch of records, and `example_encoding` writes one.
"""
