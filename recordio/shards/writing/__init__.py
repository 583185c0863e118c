"""Writes shards, and commits them atomically together with their metadata.

Reading order, from the public classes down:

1. `writers` defines `Writer` and `ShardedWriter`. Their base class in `base_writer` encodes records
   (using `value_preparation`), and `writer_lifecycle` closes, aborts and finalizes them.
2. `shard_set_writer` distributes the encoded records to one `shard_writer` for each staged file.
3. `destination` resolves the output path, and opens a `transaction`, which commits the staged files
   together with their `derived_files` and the directory's `dataset_metadata`.
"""
