"""ThreadPool, and the ordered map, parallel loop and prefetcher that use it."""

import gc
import itertools
import threading

import pytest
from support.datasets import collect_until_error
from support.processes import run_python

from recordio.concurrency.thread_pool import Prefetcher, ThreadPool, map_in_order, run_parallel_loop

TIMEOUT_SECONDS = 60  # reached only if a test would otherwise deadlock


@pytest.fixture
def pool():
    thread_pool = ThreadPool(2)
    yield thread_pool
    thread_pool.shutdown(TIMEOUT_SECONDS)


def occupy_threads(pool, thread_count):
    """Block `thread_count` threads of `pool`. Return their futures, and the event that frees them."""
    barrier = threading.Barrier(thread_count + 1)
    release_event = threading.Event()

    def wait_for_release():
        barrier.wait(TIMEOUT_SECONDS)
        return release_event.wait(TIMEOUT_SECONDS)

    futures = [pool.submit(wait_for_release) for _ in range(thread_count)]
    barrier.wait(TIMEOUT_SECONDS)
    return futures, release_event


def test_future_has_the_task_result_or_exception(pool):
    assert isinstance(pool.submit(divmod, 7, 0).exception(TIMEOUT_SECONDS), ZeroDivisionError)
    assert pool.submit(divmod, 7, 2).result(TIMEOUT_SECONDS) == (3, 1)


def test_pool_starts_no_more_than_max_thread_count_threads(pool):
    _, release_event = occupy_threads(pool, 2)
    futures = [pool.submit(threading.get_ident) for _ in range(50)]
    assert not any(future.done() for future in futures)
    release_event.set()
    thread_ids = {future.result(TIMEOUT_SECONDS) for future in futures}
    assert len(thread_ids) <= 2
    assert threading.get_ident() not in thread_ids


def test_shutdown_cancels_queued_and_later_tasks_but_not_running_tasks(pool):
    running_futures, release_event = occupy_threads(pool, 2)
    queued_future = pool.submit(int)
    pool.shutdown(timeout=0)
    assert queued_future.cancelled()
    assert pool.submit(int).cancelled()
    assert not any(future.done() for future in running_futures)
    release_event.set()
    pool.shutdown(timeout=None)
    assert [future.result(timeout=0) for future in running_futures] == [True, True]


def test_threads_exit_when_pool_is_garbage_collected():
    pool = ThreadPool(1)
    thread = pool.submit(threading.current_thread).result(TIMEOUT_SECONDS)
    del pool
    gc.collect()
    thread.join(TIMEOUT_SECONDS)
    assert not thread.is_alive()


def test_task_runs_on_calling_thread_if_no_thread_can_start(pool, monkeypatch):
    def raise_runtime_error(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", raise_runtime_error)
    assert pool.submit(threading.get_ident).result(timeout=0) == threading.get_ident()


def test_pool_accepts_tasks_after_main_thread_has_returned():
    code = """
        import threading
        from recordio.concurrency.thread_pool import ThreadPool

        def submit_after_main_thread():
            threading.main_thread().join()
            print(ThreadPool(1).submit(abs, -3).result())

        threading.Thread(target=submit_after_main_thread).start()
    """
    assert run_python(code).stdout.split() == ["3"]


def test_drain_at_exit_completes_queued_tasks():
    code = """
        from recordio.concurrency import thread_pool

        pool = thread_pool.ThreadPool(1, drain_at_exit=True)
        pool.submit(thread_pool._exit_event.wait)
        pool.submit(print, "completed")
    """
    assert run_python(code).stdout.split() == ["completed"]


def test_map_yields_in_input_order_if_tasks_finish_in_reverse():
    finish_events = [threading.Event() for _ in range(4)]
    finish_events[3].set()

    def wait_for_next_item(index):
        assert finish_events[index + 1].wait(TIMEOUT_SECONDS)
        finish_events[index].set()
        return index

    assert list(map_in_order(wait_for_next_item, range(3), 3)) == [0, 1, 2]


@pytest.mark.parametrize(("max_pending_count", "expected"), [(None, 4), (3, 3)])
def test_map_limits_how_far_it_reads_ahead(max_pending_count, expected):
    items = itertools.count()
    results = map_in_order(abs, items, 2, max_pending_count)
    assert next(results) == 0
    assert next(items) == expected
    results.close()


@pytest.mark.parametrize("thread_count", [1, 4])
def test_map_yields_all_results_before_an_exception(thread_count):
    results = map_in_order(lambda divisor: 6 // divisor, [1, 2, 3, 0, 6], thread_count)
    assert collect_until_error(results, ZeroDivisionError)[0] == [6, 3, 2]


@pytest.mark.parametrize(("item_count", "thread_count"), [(0, 4), (1, 4), (5, 1)])
def test_map_uses_calling_thread_if_nothing_can_run_in_parallel(item_count, thread_count):
    thread_ids = map_in_order(lambda _: threading.get_ident(), range(item_count), thread_count)
    assert list(thread_ids) == [threading.get_ident()] * item_count


@pytest.mark.parametrize("count", [0, 1, 2, 100])
def test_parallel_loop_visits_each_index_once(pool, count):
    indices = []
    run_parallel_loop(pool, 2, indices.append, count)
    assert sorted(indices) == list(range(count))


def test_parallel_loop_runs_on_caller_and_helpers_concurrently(pool):
    barrier = threading.Barrier(3)
    thread_ids = set()

    def wait_for_other_threads(index):
        thread_ids.add(threading.get_ident())
        barrier.wait(TIMEOUT_SECONDS)

    run_parallel_loop(pool, 2, wait_for_other_threads, 3)
    assert len(thread_ids) == 3
    assert threading.get_ident() in thread_ids


def test_parallel_loop_does_not_wait_for_a_busy_pool(pool):
    futures, release_event = occupy_threads(pool, 2)
    indices = []
    run_parallel_loop(pool, 2, indices.append, 10)
    assert not any(future.done() for future in futures)
    assert indices == list(range(10))
    release_event.set()


def test_parallel_loop_stops_and_raises_exception_of_lowest_index(pool):
    barrier = threading.Barrier(3)
    indices = []

    def raise_with_index(index):
        indices.append(index)
        barrier.wait(TIMEOUT_SECONDS)
        raise ValueError(f"index {index}")

    with pytest.raises(ValueError, match="index 0"):
        run_parallel_loop(pool, 2, raise_with_index, 100)
    assert sorted(indices) == [0, 1, 2]


def test_prefetcher_computes_items_on_pool_from_the_third_on(pool):
    items = ((index, threading.get_ident()) for index in range(4))
    results = list(iter(Prefetcher(items, pool).get_next, None))
    assert [index for index, _ in results] == [0, 1, 2, 3]
    is_on_caller = [thread_id == threading.get_ident() for _, thread_id in results]
    assert is_on_caller == [True, True, False, False]
