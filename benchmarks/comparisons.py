"""The rows of the result tables: each pairs a recordio benchmark with a baseline.

Each function in GROUPS yields a label, recordio's call, and a dict of baseline calls by name.
"""

import itertools
from typing import NamedTuple

import other_baselines
import recordio_benchmarks
import tensorflow_baselines
import workloads
from measurement import Call

GZIP_WRITE_LABEL = "gzip, table"


class Comparison(NamedTuple):
    group: str
    label: str
    recordio_call: Call
    baseline_name: str
    baseline_call: Call

    @property
    def name(self):
        """The unique name, which `--only` matches and under which results are saved."""
        return f"{self.group}: {self.label}: {self.baseline_name}"

    @property
    def workload_name(self):
        """The workload that is the first argument of recordio's call, or None."""
        args = self.recordio_call.args
        is_workload = args and args[0] in (*workloads.WORKLOADS, *workloads.CORPUS_FILES)
        return args[0] if is_workload else None


def _compare_with_tf_data(
    label, workload_name, recordio_function=recordio_benchmarks.measure_batches, **options
):
    # tf.data has only a buffer shuffle, which is the baseline for both of recordio's shuffles.
    baseline_options = options | {"shuffle": True} if options.get("shuffle") else options
    baseline_call = Call(tensorflow_baselines.measure_batches, workload_name, **baseline_options)
    return label, Call(recordio_function, workload_name, **options), {"tf.data": baseline_call}


def _iter_batch_benchmarks():
    for name in ("raw", "table", "tokens", "tiny"):
        yield _compare_with_tf_data(f"{name}, in order", name)
        yield _compare_with_tf_data(f"{name}, shuffled", name, shuffle=True)
    yield _compare_with_tf_data("ragged lists", "ragged")
    yield _compare_with_tf_data("short strings", "strings")
    yield _compare_with_tf_data("SequenceExample", "sequence")
    yield _compare_with_tf_data("different key order in each record", "reordered")
    yield _compare_with_tf_data("3 of 500 keys", "wide")
    yield _compare_with_tf_data("gzip table", "gzip")
    yield _compare_with_tf_data("gzip table, buffer shuffle", "gzip", shuffle="buffer")


def _iter_image_benchmarks():
    measure_batches = recordio_benchmarks.measure_batches
    measure_tf_images = tensorflow_baselines.measure_images
    for crop in ("random", "center"):
        baselines = {
            "tf.data, antialiased": Call(measure_tf_images, "jpeg", crop),
            "tf.data, not antialiased": Call(measure_tf_images, "jpeg", crop, antialias=False),
            "DALI on CPU": Call(other_baselines.measure_dali, "jpeg", crop),
            "PyTorch DataLoader": Call(other_baselines.measure_torch_photos, crop),
        }
        yield f"photos, {crop} crop", Call(measure_batches, "jpeg", crop=crop), baselines

    call = Call(recordio_benchmarks.measure_cached_photos)
    baselines = {"DALI on CPU": Call(other_baselines.measure_dali, "jpeg", "random")}
    yield "photos, later epochs with `cache()`", call, baselines

    baseline_call = Call(other_baselines.measure_torch_photos, "random", use_rand_augment=True)
    for mode, use_processes in (("on threads", False), ("in processes", True)):
        call = Call(recordio_benchmarks.measure_rand_augment, use_processes)
        yield f"photos with RandAugment, {mode}", call, {"PyTorch DataLoader": baseline_call}

    call = Call(recordio_benchmarks.measure_annotated_photos)
    measure_tf_annotated_photos = tensorflow_baselines.measure_annotated_photos
    baselines = {
        "tf.data, antialiased": Call(measure_tf_annotated_photos),
        "tf.data, not antialiased": Call(measure_tf_annotated_photos, antialias=False),
    }
    yield "photos with a mask and boxes", call, baselines

    baselines = {"recordio, one view": Call(recordio_benchmarks.measure_views, 1)}
    yield "photos, two views", Call(recordio_benchmarks.measure_views, 2), baselines

    baselines = {"tf.data, antialiased": Call(measure_tf_images, "png", "center")}
    yield "PNG photos, center crop", Call(measure_batches, "png", crop="center"), baselines

    baselines = {
        "tf.data, antialiased": Call(measure_tf_images, "12mp", "center"),
        "tf.data, decoding at 1/8 scale": Call(measure_tf_images, "12mp", "center", ratio=8),
    }
    yield "12-megapixel JPEG", Call(measure_batches, "12mp", crop="center"), baselines

    for name, label in (("jpeg64", "64×64 JPEG"), ("png32", "32×32 PNG")):
        baselines = {
            "DALI on CPU": Call(other_baselines.measure_dali, name, crop=None),
            "tf.data": Call(measure_tf_images, name, crop=None),
            "recordio, one thread": Call(measure_batches, name, thread_count=1),
        }
        yield label, Call(measure_batches, name), baselines

    call = Call(recordio_benchmarks.measure_raw_pixels)
    measure_tf_raw_pixels = tensorflow_baselines.measure_raw_pixels
    baselines = {
        "tf.data": Call(measure_tf_raw_pixels),
        "tf.data, per-record map": Call(measure_tf_raw_pixels, per_record_only=True),
    }
    yield "raw 32×32 pixels, shifted, flipped and normalized", call, baselines


def _iter_python_map_benchmarks():
    baselines = {"PyTorch DataLoader": Call(other_baselines.measure_torch_python_map)}
    for mode, use_processes in (("on threads", False), ("in processes", True)):
        call = Call(recordio_benchmarks.measure_python_map, use_processes)
        yield f"Python map (0.2 ms per record), {mode}", call, baselines


def _iter_sequence_benchmarks():
    baselines = {"Grain, first-fit packing": Call(other_baselines.measure_grain_packing)}
    yield "`pack` (rows per second)", Call(recordio_benchmarks.measure_packing), baselines

    call = Call(recordio_benchmarks.measure_bucketing)
    baselines = {"tf.data": Call(tensorflow_baselines.measure_bucketing)}
    yield "`bucket_by_length` (batches per second)", call, baselines

    for include_frames, shuffle in itertools.product((False, True), repeat=2):
        label = "windows of frames" if include_frames else "windows of numbers"
        if shuffle:
            label += ", buffer shuffle"
        baselines = {"tf.data": Call(tensorflow_baselines.measure_windows, include_frames, shuffle)}
        yield label, Call(recordio_benchmarks.measure_windows, include_frames, shuffle), baselines


def _iter_single_record_benchmarks():
    for name in ("raw", "table", "tokens", "tiny"):
        call = Call(recordio_benchmarks.measure_read_records, name)
        baselines = {"tfrecord": Call(other_baselines.measure_tfrecord, name, parse=False)}
        yield f"`read_records`, {name}", call, baselines

        call = Call(recordio_benchmarks.measure_read_examples, name)
        baselines = {"tfrecord": Call(other_baselines.measure_tfrecord, name, parse=True)}
        yield f"`read_examples`, {name}", call, baselines

        call = Call(recordio_benchmarks.measure_random_access, name)
        baselines = {"ArrayRecord and protobuf": Call(other_baselines.measure_array_record, name)}
        yield f"random access with `ds[i]`, {name}", call, baselines


def _iter_write_benchmarks():
    record_counts = {"raw": 100_000, "table": 20_000, "tokens": 20_000, "tiny": 300_000}
    for name, record_count in record_counts.items():
        baselines = {"TensorFlow": Call(tensorflow_baselines.measure_write, name, record_count)}
        call = Call(recordio_benchmarks.measure_write, name, record_count)
        yield f"`write`, {name}", call, baselines
        call = Call(recordio_benchmarks.measure_write_batch, name, record_count)
        yield f"`write_batch`, {name}", call, baselines

    call = Call(recordio_benchmarks.measure_gzip_write, "table", 100_000)
    baselines = {"TensorFlow": Call(tensorflow_baselines.measure_gzip_write, "table", 100_000)}
    yield GZIP_WRITE_LABEL, call, baselines


def _iter_command_benchmarks():
    baselines = {
        "TensorFlow script": Call(tensorflow_baselines.measure_convert),
        "JPEG decoding only": Call(recordio_benchmarks.measure_jpeg_decoder),
    }
    yield "`convert`, photos", Call(recordio_benchmarks.measure_convert), baselines

    measure_tf_filter = tensorflow_baselines.measure_filter_and_save
    for name, key in (("raw", "label"), ("table", "i0")):
        call = Call(recordio_benchmarks.measure_filter_and_save, name, key)
        baselines = {
            "tf.data, per-record filter": Call(measure_tf_filter, name, key, use_batch_mask=False),
            "tf.data, per-batch mask": Call(measure_tf_filter, name, key, use_batch_mask=True),
        }
        yield f"`filter` and `save`, {name}", call, baselines

    for name, label in (("jpeg", "photos"), ("table", "table"), ("tiny", "tiny")):
        call = Call(recordio_benchmarks.measure_command, name, "validate")
        baselines = {"tf.data, reading only": Call(tensorflow_baselines.measure_reading_only, name)}
        yield f"`validate`, {label}", call, baselines

    baselines = {"tf.data, with parsing": Call(tensorflow_baselines.measure_batches, "table")}
    options_by_command_line = {
        "validate --deep": {"deep": True},
        "inspect": {},
        "index": {},
        "repair": {"has_output": True},
        "reshard --shuffle": {"has_output": True, "shuffle": True, "shards": 4},
        "export": {"has_output": True},
    }
    for command_line, options in options_by_command_line.items():
        command_name = command_line.split()[0]
        call = Call(recordio_benchmarks.measure_command, "table", command_name, **options)
        yield f"`{command_line}`, table", call, baselines


def _iter_framework_benchmarks():
    for name, label in (("raw", "raw"), ("table", "table"), ("jpeg", "photos")):
        call = Call(recordio_benchmarks.measure_torch_loader, name)
        baseline_call = Call(recordio_benchmarks.measure_batches_with_torch_imported, name)
        yield f"`recordio.torch`, {label}", call, {"`recordio.Dataset`": baseline_call}

    call = Call(recordio_benchmarks.measure_ray_data, use_recordio=True)
    baseline_call = Call(recordio_benchmarks.measure_ray_data, use_recordio=False)
    yield "Ray Data, table", call, {"`ray.data.read_tfrecords`": baseline_call}


def _iter_edge_case_benchmarks():
    for name, batch_size in (("raw", 1), ("raw", 4), ("raw", 8192), ("table", 1)):
        label = f"{name}, batch size {batch_size:,}"
        yield _compare_with_tf_data(label, name, batch_size=batch_size)
    yield _compare_with_tf_data("50 MB records", "huge")
    yield _compare_with_tf_data("10,000 small shards", "scattered")
    yield _compare_with_tf_data("10,000 small shards, shuffled", "scattered", shuffle=True)

    measure_unindexed = recordio_benchmarks.measure_unindexed_epoch
    for name in ("raw", "tiny"):
        label = f"{name}, first epoch without an index"
        yield _compare_with_tf_data(label, name, measure_unindexed)
    label = "raw, first epoch without an index, shuffled"
    yield _compare_with_tf_data(label, "raw", measure_unindexed, shuffle=True)

    for suffix, shuffle in (("", False), (", shuffled", True), (", buffer shuffle", "buffer")):
        label = f"raw, cold page cache{suffix}"
        yield _compare_with_tf_data(label, "raw", cold_cache=True, shuffle=shuffle)
    for name in ("raw", "table"):
        label = f"{name}, consumer holds the GIL for 1 ms per batch"
        yield _compare_with_tf_data(label, name, gil_seconds=0.001)
    if workloads.CORPUS_DIRECTORY.is_dir():
        for name in workloads.CORPUS_FILES:
            yield _compare_with_tf_data(f"real-world schema: {name}", name)


GROUPS = {
    "Batches": _iter_batch_benchmarks,
    "Images": _iter_image_benchmarks,
    "Maps that hold the GIL": _iter_python_map_benchmarks,
    "Sequences": _iter_sequence_benchmarks,
    "Single records": _iter_single_record_benchmarks,
    "Writing": _iter_write_benchmarks,
    "Commands": _iter_command_benchmarks,
    "Frameworks": _iter_framework_benchmarks,
    "Edge cases": _iter_edge_case_benchmarks,
}


def list_comparisons():
    """Return one Comparison for each baseline of each benchmark, in the order of the tables."""
    return [
        Comparison(group, label, recordio_call, baseline_name, baseline_call)
        for group, iter_benchmarks in GROUPS.items()
        for label, recordio_call, baselines in iter_benchmarks()
        for baseline_name, baseline_call in baselines.items()
    ]
