"""`Dataset`: a pipeline that computes the order of record indices first, and then reads each once.

Read `core` first. `dataset` builds a pipeline of `stages` on one of the `sources`, with help from
`stage_reordering` and `usage_checks`. `base_dataset` runs it through `execution`, either ahead of
an iterator on threads, or by random access on the caller's thread.

`frame_access` locates TFRecord frames for the sources. `data_dependent` has the stages that scan
their input, and `indexing` stores what they find. `caching`, `distributed` and `saving` implement
cache(), distribute() and save().
"""
