"""The stages whose elements depend on the values of their inputs.

Read the `indexing` package first, then `base`, then `filter`, which is the simplest stage.
`lazy_records` and `strict_text` prepare the arguments of its predicate. `flatten` and `windows`
make several outputs from one input, and `bucket` and `pack` make one output from several.
`element_values` reads the keys that these stages need.
"""
