"""Runs work on threads, in worker processes or on Ray, and stops it when the interpreter exits.

Read `thread_pool` first, then `task_runner`, which commands use to run one task for each shard.
`process_pool` and `serialization` implement `options(processes=)`. `shutdown` orders exit handlers.
"""
