"""Prefetching counts the buffers that views retain."""

import weakref

import numpy as np
import pytest

from recordio import Dataset, Ragged
from recordio.pipeline.execution import executor

BUFFER_BYTES = 16 << 20


def slice_tensor(buffer):
    return pytest.importorskip("torch").from_numpy(buffer)[:4]


@pytest.fixture
def executors(monkeypatch):
    """Each executor that has executed a task. Its `_element_bytes` determines the queue's bound."""
    active_executors = []
    execute = executor.Executor._execute_job

    def record_executor(self, job):
        active_executors.append(self)
        return execute(self, job)

    monkeypatch.setattr(executor.Executor, "_execute_job", record_executor)
    return active_executors


def map_range(function, count=200):
    return Dataset.from_arrays({"i": np.arange(count)}).map(function).options(threads=2)


def test_prefetch_bounds_buffers_behind_views():
    live_buffers = weakref.WeakValueDictionary()
    live_counts = []

    def slice_new_buffer(record):
        live_buffers[int(record["i"])] = buffer = np.empty(BUFFER_BYTES, np.uint8)
        live_counts.append(len(live_buffers))
        return {"head": buffer[:4]}

    assert sum(1 for _ in map_range(slice_new_buffer)) == 200
    assert max(live_counts) * BUFFER_BYTES <= executor._MAX_QUEUED_BYTES + 2 * BUFFER_BYTES


@pytest.mark.parametrize(
    "create_view",
    [
        lambda buffer: buffer.reshape(4, -1)[:, :2].T,
        lambda buffer: np.lib.stride_tricks.sliding_window_view(buffer, 2)[:2],
        lambda buffer: (0, {"views": [buffer[:4], buffer[4:8]]}),
        lambda buffer: Ragged(buffer[:4], np.array([0, 4])),
        slice_tensor,
    ],
    ids=["transposed", "strided", "nested", "ragged", "tensor"],
)
def test_buffer_behind_view_is_counted_once(executors, create_view):
    create_view(np.empty(8, np.uint8))  # skips the test if PyTorch is missing
    list(map_range(lambda record: create_view(np.empty(BUFFER_BYTES, np.uint8)), 4))
    assert executors[-1]._element_bytes == BUFFER_BYTES


def test_views_of_one_lookup_table_do_not_shrink_tasks(executors):
    table = np.zeros((1024, BUFFER_BYTES // 1024), np.uint8)
    list(map_range(lambda record: table[record["i"]]).options(threads=1))
    assert executors[-1]._element_bytes == table[0].nbytes
