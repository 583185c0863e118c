"""The timing method and the simulated loads, which recordio and all baselines share."""

import os
import shutil
import tempfile
import time
from pathlib import Path

RUN_COUNT = 2
RUN_SECONDS = 1.0
IMAGE_RUN_SECONDS = 3.0  # one second has too few batches of images
# Writers write to memory if possible, so that the disk isn't the bottleneck.
SCRATCH_DIRECTORY = "/dev/shm" if Path("/dev/shm").is_dir() else None


def measure_read_rate(
    create_iterable,
    batch_size=1,
    record_count=None,
    *,
    gil_seconds=0,
    cold_paths=None,
    max_seconds=RUN_SECONDS,
):
    """Return the records per second of the fastest run over `create_iterable()`.

    A run includes the creation of the iterator, and lasts one epoch or `max_seconds`.
    record_count: the records in an epoch, so that a partial last batch isn't overcounted.
    gil_seconds: how long the consumer holds the GIL after each batch.
    cold_paths: files to evict from the page cache before each run.
    """
    best_rate = 0
    next(iter(create_iterable()))  # imports and compilation are measured separately, as startup
    for _ in range(RUN_COUNT):
        if cold_paths:
            evict_from_page_cache(cold_paths)
        batch_count = 0
        start_time = time.perf_counter()
        iterator = iter(create_iterable())
        for batch_count, _ in enumerate(iterator, 1):
            if gil_seconds:
                hold_gil(gil_seconds)
            # With single records, reading the clock every time would distort the rate.
            if (batch_size > 1 or not batch_count & 255 or gil_seconds) and (
                time.perf_counter() - start_time > max_seconds
            ):
                break
        elapsed_seconds = time.perf_counter() - start_time
        read_count = batch_count * batch_size
        if record_count:
            read_count = min(read_count, record_count)
        best_rate = max(best_rate, read_count / elapsed_seconds)
        del iterator
    return best_rate


def measure_job_rate(run_job, record_count):
    """Time `run_job(output_directory)`, which processes `record_count` records.

    Return the records per second of the fastest run as "rate", and the total size of the output
    files, without hidden ones, as "size".
    """
    best_rate = output_size = 0
    for _ in range(RUN_COUNT):
        output_directory = Path(tempfile.mkdtemp(dir=SCRATCH_DIRECTORY))
        start_time = time.perf_counter()
        run_job(output_directory)
        best_rate = max(best_rate, record_count / (time.perf_counter() - start_time))
        output_paths = output_directory.rglob("[!.]*")
        output_size = sum(path.stat().st_size for path in output_paths if path.is_file())
        shutil.rmtree(output_directory)
    return {"rate": best_rate, "size": output_size}


def hold_gil(seconds):
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        pass


def transform_in_python(record):
    """Return a copy of `record`, after about 0.2 ms of pure Python code.

    The work is an iteration count, because a clock also advances while a thread waits for the GIL.
    """
    total = 0
    for number in range(7000):
        total += number & 7
    return {"image": record["image"], "label": record["label"] + total % 2}


def warm_page_cache(paths):
    for path in paths:
        with open(path, "rb") as file:
            while file.read(1 << 22):
                pass


def evict_from_page_cache(paths):
    for path in paths:
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
