"""Divides a pipeline's epochs among data-parallel ranks, which never communicate.

`distribute` has the stage, which delegates to a policy of `sharding_policy`. For an infinite
pipeline with a data-dependent stage, `segment_layout` finds the stages that can run on segments,
`segmenter` builds the pipeline of each segment, and `segments` assigns segments to ranks.
`rank_detection` finds the rank of this process.
"""
