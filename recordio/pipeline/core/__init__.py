"""The interfaces of a pipeline, and the parts that all stages share.

Read `stage` first. A stage has static `properties`, and plans a `job`, which loads records from a
`source` and returns `results`. All mutable state is in the `execution_context`. `traversal` visits
the stages of a pipeline, and `composite_jobs`, `offloadable_job` and `validity_mask` have jobs for
any stage to use. `collation`, `column_types` and `padding` determine the columns of a batch.
"""
