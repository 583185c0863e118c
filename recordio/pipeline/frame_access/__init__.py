"""Turns shard and record indices into verified frames, for local, remote and compressed shards.

Read `frame_source` first. It asks a `locator` for the position of each frame, which chooses one of
the `read_strategies` for each shard. `shard_catalog` has the record counts and indexes that all
iterations share. Frames that cannot be read directly from a file are loaded into a `frame_buffer`,
by range requests or from `streams`.
"""
