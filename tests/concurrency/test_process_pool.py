"""The life cycle of ProcessPool. test_offloadable_job.py tests it through `options(processes=)`."""

import functools
import os
import threading

import loky
import psutil
import pytest

from recordio import Error
from recordio.concurrency import process_pool
from recordio.concurrency.process_pool import PoolUnavailableError, ProcessPool


@pytest.fixture
def pool():
    single_worker_pool = ProcessPool(1)
    yield single_worker_pool
    single_worker_pool.shutdown()


def run_task(pool, function, *arguments):
    task = functools.partial(pool.register_function(function), *arguments)
    return pool.run_task(task, threading.Event())


def test_worker_crash_raises_error_caused_by_broken_pool(pool):
    with pytest.raises(Error, match=r"options\(processes=\)") as error_info:
        run_task(pool, os._exit, 3)
    assert isinstance(error_info.value.__cause__, loky.BrokenProcessPool)


def test_released_pool_is_reused_until_the_idle_timeout(pool, monkeypatch):
    worker_id = run_task(pool, os.getpid)
    pool.release()
    assert ProcessPool.acquire(1) is pool
    assert run_task(pool, os.getpid) == worker_id

    monkeypatch.setattr(process_pool, "_IDLE_TIMEOUT_SECONDS", 0)
    pool.release()
    pool._idle_timer.join()
    assert not psutil.pid_exists(worker_id)
    with pytest.raises(PoolUnavailableError):
        run_task(pool, os.getpid)
