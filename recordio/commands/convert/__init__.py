"""`convert_images`, which turns a directory of images into shards in three phases.

Reading order:

1. `command`: validates the arguments, and runs the phases.
2. `output_directory` and `existing_splits`: what the output directory already contains.
3. `plan`: decides which image goes to which shard, with `shard_assignment`, `class_alignment`,
   `duplicate_images` and `append`.
4. `shard_converter`: writes the shards to the staging directory, and resumes interrupted runs.
5. `commit`: adds the manifests and metadata, and publishes the shards.
6. `report`: the result.
"""
