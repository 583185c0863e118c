"""The implementation of cache().

Read `stages` first. Its `Cache` stores finished elements in an `element_store`. If a source has
random crops, `CacheBeforeCrop` stores the decoded records instead, through a `record_cache`.
"""
