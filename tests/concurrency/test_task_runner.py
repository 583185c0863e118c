"""Running a command's tasks on threads."""

import pytest
from support.processes import SEND_CTRL_C, run_python

from recordio.concurrency.task_runner import run_tasks


@pytest.mark.parametrize("thread_count", [1, 3])
def test_results_are_in_task_order(thread_count):
    results = run_tasks(lambda task, context: -task, range(9), [1] * 9, "", threads=thread_count)
    assert results == [-task for task in range(9)]


def test_ctrl_c_cancels_running_tasks():
    code = f"""
        import signal, threading, time
        from recordio.concurrency.task_runner import run_tasks
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def run_forever(index, context):
            if index == 1:
                time.sleep(0.2)
                {SEND_CTRL_C}
            while True:
                time.sleep(0.01)
                context.report_progress(0)

        run_tasks(run_forever, [0, 1], [1, 1], "", threads=2)
    """
    stderr = run_python(code, check=False, timeout=60).stderr
    assert stderr.splitlines()[-1] == "KeyboardInterrupt"
