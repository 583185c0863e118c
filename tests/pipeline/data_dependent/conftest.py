"""Fixtures that create datasets of variable-length documents."""

import numpy as np
import pytest

from recordio import Dataset, ShardedWriter, VarLen


@pytest.fixture
def write_documents(tmp_path):
    """A function that writes a document for each of `lengths`, and returns their dataset.

    Document `i` has the id `i`, and all of its tokens are `i + 1`.
    """

    def write_dataset(lengths, directory=tmp_path, **writer_options):
        features = {"tokens": VarLen("int64")}
        with ShardedWriter(
            directory / "documents", max_records=400, features=features, **writer_options
        ) as writer:
            for i, length in enumerate(lengths):
                writer.write({"tokens": np.full(length, i + 1), "i": i})
        return Dataset(directory)

    return write_dataset


@pytest.fixture
def draw_lengths():
    """A function that returns `count` log-normal lengths, of which about 2% exceed `long_length`."""

    def draw_log_normal(count, long_length):
        lengths = np.random.default_rng(0).lognormal(np.log(long_length / 10), 1.1, count)
        return lengths.astype(int) + 1

    return draw_log_normal
