"""Finds the shards that a user's paths refer to, and checks that their sets are complete.

`shard_search` is the entry point. It applies these steps in order:

1. `directory_snapshot` lists a directory, and attaches the metadata to each file.
2. `file_classification` separates shards from other files.
3. `splits` assigns a split to each shard, and selects the requested one.
4. `set_validation` reports missing shards, mixed sets and duplicates.

`declared_features` then reads specs and class names from the metadata of the result.
"""
