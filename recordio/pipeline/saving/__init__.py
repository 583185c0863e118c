"""The implementation of `Dataset.save`.

Read `save` first: it runs the pipeline and writes the shards. `provenance` finds the stored record
that each element came from. `record_rewriter` re-encodes only the values that a `map` changed, with
`key_mapping` and `changed_values`. `manifest_builder` collects the specs and class names of the
result, and `label_changes` detects class names that a `map` has invalidated.
"""
