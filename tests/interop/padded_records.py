"""Writes records with incompressible padding, so that reading them takes many requests."""

import numpy as np

from recordio import ShardedWriter


def create_padding(size, seed=0):
    return np.random.default_rng(seed).bytes(size)


def write_padded_shards(path, record_count, shard_count, padding_size=2000, seed=0, **options):
    """Write records that have consecutive ids in "i", and `padding_size` random bytes in "pad"."""
    rng = np.random.default_rng(seed)
    padding = [rng.bytes(padding_size) for _ in range(record_count)]
    with ShardedWriter(path, shard_count, **options) as writer:
        writer.write_batch({"i": np.arange(record_count), "pad": padding})
