"""Runs a pipeline: iteration, indexing, epoch numbers and checkpoints.

Read `iterator` first. It takes its epoch number from `epochs`, which reaches DataLoader workers
through `shared_state`, and its elements from an `executor`, whose planner fills an `epoch_log`.
`checkpoint` saves and loads the iterator's state, with `identity` to reject another pipeline and
`compatibility` to reproduce older orders. `random_access` reads on the calling thread instead, and
`single_record` is its fast path for `dataset[i]`.
"""
