"""Creates datasets whose records have an id in "i", and collects those ids."""

import numpy as np
import pytest

from recordio import Dataset


def get_ids(elements):
    """Return the id of each record, or the list of ids of each batch."""
    return [np.asarray(element["i"]).tolist() for element in elements]


def get_flat_ids(batches):
    return [record_id for batch_ids in get_ids(batches) for record_id in batch_ids]


def collect_until_error(iterable, error_type=Exception):
    """Return the items that `iterable` yields before it raises `error_type`, and the exception."""
    items = []
    with pytest.raises(error_type) as exception_info:
        for item in iterable:
            items.append(item)
    return items, exception_info.value


def read_sorted_ids(source, **options):
    return sorted(get_ids(Dataset(source, **options)))


def create_range(count=50):
    return Dataset.from_arrays({"i": np.arange(count)})


# Functions that put a dataset in sequential, globally shuffled or buffer-shuffled order.
ORDERS = {
    "plain": lambda dataset: dataset,
    "global": lambda dataset: dataset.shuffle(),
    "stream": lambda dataset: dataset.shuffle_shards().shuffle(5),
}
