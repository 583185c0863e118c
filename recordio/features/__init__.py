"""Specs, which describe the features of records, and the decoding of batches according to them.

Read `specs` first, then `decoder`, which builds columns from a batch of frames with the parser in
`columns`. `images` has the specs and the decoding for pixels and boxes.

Before decoding, `resolution` fills in the arguments that specs leave open, and `alignment` rejects
features that a crop would misalign. `diagnostics` explains why a record does not match its specs.

`schema` infers, merges and serializes sets of specs, and `schema_inference` does so while parsing.
`stored_types` and `class_names` check that records and datasets are consistent. `key_roles` finds
images and labels in records without specs. `tfds_json` and `tfds_feature` support
TensorFlow Datasets.
"""
