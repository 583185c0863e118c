"""The results that aren't rates: startup time, scaling, GIL usage and object storage.

Each function in METRIC_GROUPS yields pairs of a label and a formatted value.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import recordio_benchmarks
import workloads
from measurement import Call, run_measurement
from support import servers

import recordio

SCRIPT_DIRECTORY = Path(sys.executable).parent
RECORDIO_SCRIPT = SCRIPT_DIRECTORY / "recordio"
SAMPLE_SHARDS = Path(__file__).parents[1] / "sample_data/tensorflow"
RAW_RECORD_MEGABYTES = 3.1e-3
PRINT_PEAK_KILOBYTES = (
    "print(*(line.split()[1] for line in open('/proc/self/status') if line.startswith('VmHWM')))"
)


class PythonRun(NamedTuple):
    seconds: float
    peak_megabytes: float
    output_lines: list[str]


def _measure_command(command, run_count=7, **environment):
    """Return the shortest duration of `command` in seconds, and the output of its last run."""
    durations = []
    for _ in range(run_count):
        start_time = time.perf_counter()
        process = subprocess.run(
            command, check=True, capture_output=True, text=True, env=os.environ | environment
        )
        durations.append(time.perf_counter() - start_time)
    return min(durations), process.stdout


def _measure_python(code, run_count=3, **environment):
    """Measure a new interpreter that runs `code`, from its start to its exit."""
    command = [sys.executable, "-c", f"{textwrap.dedent(code)}\n{PRINT_PEAK_KILOBYTES}"]
    seconds, output = _measure_command(command, run_count, **environment)
    *output_lines, peak_kilobytes = output.splitlines()
    return PythonRun(seconds, int(peak_kilobytes) / 1000, output_lines)


def _format_duration(seconds, baseline_seconds, baseline_name):
    return f"{seconds:.2f} s, {seconds / baseline_seconds:.2f}× {baseline_name}"


def _format_first_batch_code(source):
    return f"import recordio; next(iter(recordio.Dataset({source!r}).shuffle().batch(256)))"


def measure_startup():
    numpy_seconds = _measure_python("import numpy", run_count=7).seconds
    for code in ("import recordio", "from recordio import Dataset"):
        seconds = _measure_python(code, run_count=7).seconds
        yield f"`{code}`", _format_duration(seconds, numpy_seconds, "`import numpy`")
    for arguments in (["count", SAMPLE_SHARDS], ["head", SAMPLE_SHARDS], ["--help"]):
        seconds, _ = _measure_command([RECORDIO_SCRIPT, *arguments])
        label = f"`recordio {arguments[0]}`"
        yield label, _format_duration(seconds, numpy_seconds, "`import numpy`")

    paths = workloads.ensure_shards("raw")
    tf_data_code = f"""
        import tensorflow as tf
        batches = tf.data.TFRecordDataset({paths}).shuffle(10000).batch(256)
        specs = {{
            "image": tf.io.FixedLenFeature((), tf.string),
            "label": tf.io.FixedLenFeature((), tf.int64),
        }}
        parse = lambda batch: tf.io.decode_raw(tf.io.parse_example(batch, specs)["image"], tf.uint8)
        next(iter(batches.map(parse)))
    """
    tf_data_seconds = _measure_python(tf_data_code).seconds
    code = _format_first_batch_code(paths)
    seconds = _measure_python(code).seconds
    yield "time to first batch", _format_duration(seconds, tf_data_seconds, "tf.data")
    with tempfile.TemporaryDirectory() as empty_cache:
        seconds = _measure_python(code, run_count=1, NUMBA_CACHE_DIR=empty_cache).seconds
    label = "time to first batch, with kernel compilation"
    yield label, _format_duration(seconds, tf_data_seconds, "tf.data")


def measure_scaling():
    def measure_first_batch(record_count):
        source = str(workloads.ensure_integer_directory(record_count))
        return _measure_python(_format_first_batch_code(source))

    def measure_epoch(record_count):
        source = str(workloads.ensure_integer_directory(record_count))
        code = f"import recordio\nfor _ in recordio.Dataset({source!r}).batch(1024): pass"
        return _measure_python(code, run_count=2)

    small_run = measure_first_batch(1000)
    large_run = measure_first_batch(100_000_000)
    yield (
        "global shuffle of 100 million records, time to first batch",
        _format_duration(large_run.seconds, small_run.seconds, "the time for 1,000"),
    )
    yield "global shuffle of 100 million records, peak memory", f"{large_run.peak_megabytes:.0f} MB"

    small_run = measure_epoch(10_000_000)
    large_run = measure_epoch(100_000_000)
    yield (
        "epoch of 100 million records, time",
        _format_duration(large_run.seconds, small_run.seconds, "the time for 10 million"),
    )
    yield (
        "epoch of 100 million records, peak memory",
        f"{large_run.peak_megabytes:.0f} MB ({small_run.peak_megabytes:.0f} MB for 10 million)",
    )


def measure_label_tables():
    def measure_dry_run(row_count):
        directory = workloads.ensure_label_table_directory(row_count)
        arguments = ["convert", directory, "--labels", directory / "labels.csv", "--dry-run"]
        seconds, _ = _measure_command([RECORDIO_SCRIPT, *arguments], run_count=2)
        return seconds

    large_seconds = measure_dry_run(1_000_000)
    small_seconds = measure_dry_run(100_000)
    yield (
        "`convert --dry-run` with a label table of 1 million rows",
        _format_duration(large_seconds, small_seconds, "the time for 100,000"),
    )


def measure_packing():
    """Measure the packing efficiency, and the cost to one of 8 ranks of an infinite pipeline."""
    documents = recordio.Dataset(workloads.ensure_document_shards())
    batches = documents.pack({"tokens": 2048}, too_long="split").batch(256)
    row_efficiencies = np.concatenate([(batch["tokens"] > 0).mean(1) for batch in batches])
    yield "`pack` efficiency (slots without padding)", f"{np.mean(row_efficiencies):.1%}"

    def measure_rank_epoch(document_count):
        """The `map` represents a tokenizer. The output is its calls per consumed document."""
        code = f"""
            import itertools, recordio
            call_counter = itertools.count()
            def tokenize(record):
                next(call_counter)
                return record
            dataset = recordio.Dataset({workloads.ensure_document_shards(document_count)})
            dataset = dataset.shuffle().repeat().map(tokenize)
            consumed_count = 0
            for batch in dataset.pack({{"tokens": 2048}}, too_long="cut").distribute(3, 8).batch(16):
                consumed_count += batch["tokens_segment_ids"].max(1).sum()
                if consumed_count > {document_count // 8}:
                    break
            print(next(call_counter) / consumed_count)
        """  # noqa: E501
        return _measure_python(code, run_count=1)

    small_run = measure_rank_epoch(100_000)
    large_run = measure_rank_epoch(1_000_000)
    yield (
        "`pack` on one of 8 ranks, documents tokenized per epoch",
        f"{float(small_run.output_lines[0]):.2f}× the documents consumed",
    )
    yield (
        "`pack` on one of 8 ranks, peak memory with 1 million documents",
        f"{large_run.peak_megabytes:.0f} MB ({small_run.peak_megabytes:.0f} MB with 100,000)",
    )


def _count_profiler_samples(pid, *flags):
    """Profile the process `pid` with py-spy and `flags`, and return the number of samples."""
    with tempfile.NamedTemporaryFile("r") as output:
        options = f"--pid {pid} --duration 6 --rate 250 --format raw --nonblocking".split()
        command = [SCRIPT_DIRECTORY / "py-spy", "record", *options, "--output", output.name, *flags]
        subprocess.run(command, capture_output=True, check=True)
        return sum(map(int, re.findall(r" (\d+)$", output.read(), re.MULTILINE)))


def measure_gil_usage():
    """Divide the samples in threads that hold the GIL by the samples in all running threads."""
    workloads_by_label = {
        **{name: name for name in "raw table tokens tiny ragged strings sequence gzip".split()},
        "photos": "jpeg",
        "PNG photos": "png",
        "12-megapixel JPEG": "12mp",
        "64×64 JPEG": "jpeg64",
        "32×32 PNG": "png32",
    }
    # Each expression creates an infinite dataset with a function of recordio_benchmarks.py.
    dataset_expressions = {
        **{
            label: f"create_dataset({name!r}, shuffle={name != 'gzip'}).repeat()"
            for label, name in workloads_by_label.items()
        },
        "photos with a mask and boxes": "create_annotated_photo_dataset().repeat()",
        "photos, later epochs with `cache()`": "create_cached_photo_dataset()",
        "raw 32×32 pixels": "create_raw_pixel_dataset().repeat()",
    }
    environment = os.environ | {
        "BENCH_DATA": str(workloads.DATA_DIRECTORY),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    for label, expression in dataset_expressions.items():
        code = f"""
            import recordio_benchmarks
            for batch_index, _ in enumerate(recordio_benchmarks.{expression}):
                if batch_index == 20:
                    print(flush=True)
        """
        command = [sys.executable, "-c", textwrap.dedent(code)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
            process.stdout.readline()  # wait for the end of the warm-up
            gil_sample_count = _count_profiler_samples(process.pid, "--gil")
            total_sample_count = _count_profiler_samples(process.pid)
            process.kill()
        yield f"GIL's share of CPU time, {label}", f"{gil_sample_count / total_sample_count:.1%}"


def _measure_added_latency(label, server, url, storage_options):
    """Return a metric that compares the throughput with and without a delay in `server`."""
    call = Call(recordio_benchmarks.measure_streaming, url, storage_options)
    undelayed_rate = run_measurement(call, use_cache=False)["rate"]
    server.delay = 0.03
    delayed_rate = run_measurement(call, use_cache=False)["rate"]
    server.delay = 0
    return (
        f"{label}, with 30 ms of added latency per request",
        f"{delayed_rate / undelayed_rate:.0%} of {undelayed_rate * RAW_RECORD_MEGABYTES:.0f} MB/s",
    )


def measure_remote_storage():
    """Measure streaming from a local HTTP server and, if SeaweedFS is installed, an S3 server."""
    paths = workloads.ensure_shards("raw")
    directory = Path(paths[0]).parent
    with servers.FileServer(directory) as server:
        url = f"http://127.0.0.1:{server.port}/data@8"
        yield _measure_added_latency("streaming raw over HTTP", server, url, {})
        cached_call = Call(recordio_benchmarks.measure_streaming, url, {}, local_cache=True)
        local_call = Call(recordio_benchmarks.measure_streaming, paths, {})
        ratio = run_measurement(cached_call)["rate"] / run_measurement(local_call)["rate"]
        yield "later epochs with `local_cache`", f"{ratio:.0%} of the rate for local files"

    if not shutil.which("weed"):
        return
    import s3fs

    with servers.run_s3_server() as port, servers.ProxyServer(port) as proxy:
        file_system = s3fs.S3FileSystem(**servers.get_s3_options(port))
        for path in directory.iterdir():
            file_system.put_file(str(path), f"data/raw/{path.name}")
        url = "s3://data/raw"
        options = servers.get_s3_options(proxy.port)
        yield _measure_added_latency("streaming raw from S3", proxy, url, options)

        proxy.log.clear()
        for rank in range(4):
            run_measurement(Call(recordio_benchmarks.read_rank_epoch, url, options, rank, 4))
        ratio = proxy.bytes_sent / sum(map(os.path.getsize, paths))
        yield (
            "bytes fetched by 4 ranks in one epoch",
            f"{ratio:.2f}× the dataset size, in {len(proxy.log):,} requests",
        )


# `--only` matches these keys, and results are saved under them.
METRIC_GROUPS = {
    "startup": measure_startup,
    "scaling": measure_scaling,
    "label_tables": measure_label_tables,
    "packing": measure_packing,
    "gil": measure_gil_usage,
    "remote": measure_remote_storage,
}
