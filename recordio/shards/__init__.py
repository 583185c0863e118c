"""Shards (files of records), the sets that they form, and their metadata files.

Reading order:

1. `names` parses shard names such as `train-00003-of-00008`. Shards that differ only in those
   numbers form a set.
2. `manifest` and `index` are the formats of the two hidden files beside a set, and `sidecar` loads
   them. `tfds_metadata` and `dali_index` handle the equivalent files of other tools.
3. `shard` reads one file sequentially, and `frame_reader` reads records at known offsets.
   `error_handler` implements `on_error`.

`discovery` finds the shards of a source, and `writing` creates and commits them.
"""
