"""The benchmarks of recordio with its default settings, and the reference rates for its overhead.

Each `measure_*` function returns records per second, unless its docstring says otherwise.
"""

import itertools
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import workloads
from support import servers
from timing import (
    IMAGE_RUN_SECONDS,
    RUN_COUNT,
    RUN_SECONDS,
    measure_job_rate,
    measure_read_rate,
    transform_in_python,
)
from workloads import IMAGE_FEATURES, PHOTO_COUNT, RAW_FEATURES, ensure_shards, get_workload

import recordio
from recordio import Boxes, Dataset, Image, Mask, VarLen
from recordio.concurrency.thread_pool import resolve_thread_count


def create_dataset(
    workload_name, shuffle=False, batch_size=None, crop="random", source=None, thread_count=None
):
    """Return a batched dataset of a workload.

    shuffle: False, True for a global shuffle, or "buffer" for a shuffle buffer.
    crop: how photos are cropped to 224×224. Small images are decoded at their stored size.
    source: replaces the workload's shards.
    """
    workload = get_workload(workload_name)
    features = workload.features
    if workload_name in workloads.SMALL_IMAGE_FORMATS:
        features = features | {"image": Image()}
    elif workload.has_encoded_images:
        features = features | {"image": Image((224, 224), crop=crop, flip=crop == "random")}
    dataset = Dataset(source or ensure_shards(workload_name), features)
    if shuffle == "buffer":
        dataset = dataset.shuffle_shards().shuffle(10_000)
    elif shuffle:
        dataset = dataset.shuffle()
    return dataset.batch(batch_size or workload.batch_size).options(threads=thread_count)


def measure_batches(
    workload_name, batch_size=None, gil_seconds=0, cold_cache=False, **dataset_options
):
    dataset = create_dataset(workload_name, batch_size=batch_size, **dataset_options)
    workload = get_workload(workload_name)
    return measure_read_rate(
        lambda: dataset,
        batch_size or workload.batch_size,
        workload.record_count,
        gil_seconds=gil_seconds,
        cold_paths=ensure_shards(workload_name) if cold_cache else None,
        max_seconds=IMAGE_RUN_SECONDS if workload.has_encoded_images else RUN_SECONDS,
    )


def measure_unindexed_epoch(workload_name, **dataset_options):
    """Measure opening and reading shards that have no manifest, index or cache entry."""
    workload = get_workload(workload_name)
    with tempfile.TemporaryDirectory(dir=workloads.DATA_DIRECTORY) as directory:
        for path in ensure_shards(workload_name):
            os.link(path, Path(directory, Path(path).name))

        def open_with_empty_cache():
            os.environ["RECORDIO_CACHE"] = tempfile.mkdtemp(prefix=".", dir=directory)
            return create_dataset(workload_name, source=directory, **dataset_options)

        return measure_read_rate(open_with_empty_cache, workload.batch_size, workload.record_count)


def create_raw_pixel_dataset():
    """Return the "raw" workload with the usual CIFAR augmentation: shift, flip and normalize."""
    normalization = {"dtype": "float32", "mean": workloads.PIXEL_MEAN, "std": workloads.PIXEL_STD}
    image = Image(32, crop="shift", flip=True, **normalization)
    return Dataset(ensure_shards("raw"), RAW_FEATURES | {"image": image}).batch(256)


def measure_raw_pixels():
    dataset = create_raw_pixel_dataset()
    return measure_read_rate(lambda: dataset, 256, get_workload("raw").record_count)


def create_annotated_photo_dataset():
    features = {
        "image": Image(224, key="image/encoded", crop="random", flip=True),
        "mask": Mask(key=workloads.MASK_KEY),
        "boxes": Boxes(),
        "labels": VarLen("int64", key=workloads.BOX_LABEL_KEY, like="boxes"),
    }
    return Dataset(workloads.ensure_annotated_photo_shards(), features).batch(64)


def measure_annotated_photos():
    dataset = create_annotated_photo_dataset()
    return measure_read_rate(lambda: dataset, 64, PHOTO_COUNT, max_seconds=IMAGE_RUN_SECONDS)


def measure_views(view_count):
    """Measure `view_count` independent random crops of each photo."""
    image = Image(224, key="image", crop="random", flip=True)
    features = dict.fromkeys("ab"[:view_count], image)
    dataset = Dataset(ensure_shards("jpeg"), features).batch(64)
    return measure_read_rate(lambda: dataset, 64, PHOTO_COUNT, max_seconds=IMAGE_RUN_SECONDS)


def _open_photos():
    image = Image(224, crop="random", flip=True)
    return Dataset(ensure_shards("jpeg"), IMAGE_FEATURES | {"image": image})


def create_cached_photo_dataset():
    """Return an infinite dataset of 1,000 photos, whose cache is already filled."""
    dataset = _open_photos().take(1000).cache()
    list(dataset)
    return dataset.shuffle().repeat().batch(64)


def measure_cached_photos():
    dataset = create_cached_photo_dataset()
    return measure_read_rate(lambda: dataset, 64, max_seconds=IMAGE_RUN_SECONDS)


def measure_rand_augment(use_processes):
    import PIL.Image
    from torchvision.transforms import v2

    rand_augment = v2.RandAugment()

    def augment_record(record):
        return record | {"image": np.asarray(rand_augment(PIL.Image.fromarray(record["image"])))}

    dataset = _open_photos().map(augment_record).batch(64)
    if use_processes:
        dataset = dataset.options(processes=resolve_thread_count())
    return measure_read_rate(lambda: dataset, 64, PHOTO_COUNT, max_seconds=IMAGE_RUN_SECONDS)


def measure_python_map(use_processes):
    dataset = Dataset(ensure_shards("raw"), RAW_FEATURES).map(transform_in_python).batch(256)
    if use_processes:
        dataset = dataset.options(processes=resolve_thread_count())
    return measure_read_rate(lambda: dataset, 256, max_seconds=IMAGE_RUN_SECONDS)


def measure_packing():
    """Return packed rows per second."""
    dataset = Dataset(workloads.ensure_document_shards(), workloads.DOCUMENT_FEATURES).shuffle()
    dataset = dataset.pack({"tokens": 2048}, too_long="cut").batch(16)
    return measure_read_rate(lambda: dataset, 16)


def measure_bucketing():
    """Return batches per second in the first epoch of a dataset."""
    paths = workloads.ensure_document_shards()

    def create_buckets():
        return Dataset(paths, workloads.DOCUMENT_FEATURES).bucket_by_length(
            "tokens", workloads.BUCKET_BOUNDARIES, workloads.BUCKET_BATCH_SIZES
        )

    return measure_read_rate(create_buckets)


def measure_windows(include_frames, shuffle):
    """Return windows of 4 steps per second."""
    features = workloads.STEP_FEATURES
    if include_frames:
        features = features | {"steps/image": Image(128, many=True)}

    def create_windows():
        dataset = Dataset(workloads.ensure_episode_shards(), features).windows(4)
        return (dataset.shuffle(1000) if shuffle else dataset).batch(64)

    max_seconds = IMAGE_RUN_SECONDS if include_frames else RUN_SECONDS
    return measure_read_rate(create_windows, 64, max_seconds=max_seconds)


def measure_read_records(workload_name):
    return measure_read_rate(lambda: recordio.read_records(ensure_shards(workload_name)))


def measure_read_examples(workload_name):
    return measure_read_rate(lambda: recordio.read_examples(ensure_shards(workload_name)))


def measure_random_access(workload_name):
    dataset = Dataset(ensure_shards(workload_name), get_workload(workload_name).features)
    indices = np.random.default_rng(0).integers(len(dataset), size=200_000).tolist()
    return measure_read_rate(lambda: map(dataset.__getitem__, indices))


def _measure_writer(records, compression=None):
    def write_records(output_directory):
        with recordio.Writer(output_directory / "x", compression=compression) as writer:
            for record in records:
                writer.write(record)

    return measure_job_rate(write_records, len(records))


def measure_write(workload_name, record_count):
    return _measure_writer(workloads.generate_rows(workload_name, record_count))


def measure_gzip_write(workload_name, record_count):
    """Measure compressing and writing records that are already serialized."""
    payloads = itertools.islice(recordio.read_records(ensure_shards(workload_name)), record_count)
    return _measure_writer(list(payloads), "gzip")


def measure_write_batch(workload_name, record_count):
    columns = workloads.generate_columns(workload_name, record_count, np.random.default_rng(0))
    features = RAW_FEATURES if workload_name == "raw" else None

    def write_batch(output_directory):
        with recordio.Writer(output_directory / "x", features=features) as writer:
            writer.write_batch(columns)

    return measure_job_rate(write_batch, record_count)


def measure_command(workload_name, command_name, *, has_output=False, **command_options):
    """Measure the function `command_name` of recordio. With `has_output`, pass an output path."""
    paths, record_count = workloads.get_command_input(workload_name)

    def run_command(output_directory):
        output_arguments = [output_directory / "x"] if has_output else []
        getattr(recordio, command_name)(paths, *output_arguments, **command_options)

    return measure_job_rate(run_command, record_count)


def measure_convert():
    source = workloads.ensure_photo_directory()
    return measure_job_rate(lambda output: recordio.convert_images(source, output), PHOTO_COUNT)


def measure_jpeg_decoder():
    """Measure only the JPEG decoding that `convert` does, on files that are already in memory."""
    import simplejpeg

    photos = [path.read_bytes() for path in workloads.ensure_photo_directory().rglob("*.jpg")]
    with ThreadPoolExecutor(resolve_thread_count()) as pool:

        def decode_photos(output_directory):
            list(pool.map(lambda photo: simplejpeg.decode_jpeg(photo).shape, photos))

        return measure_job_rate(decode_photos, len(photos))


def measure_filter_and_save(workload_name, key):
    def save_filtered(output_directory):
        dataset = Dataset(ensure_shards(workload_name))
        dataset.filter(lambda record: record[key] % 2).save(output_directory / "x")

    return measure_job_rate(save_filtered, get_workload(workload_name).record_count)


def measure_torch_loader(workload_name):
    import recordio.torch

    loader = recordio.torch.DataLoader(create_dataset(workload_name))
    workload = get_workload(workload_name)
    max_seconds = IMAGE_RUN_SECONDS if workload.has_encoded_images else RUN_SECONDS
    return measure_read_rate(
        lambda: loader, workload.batch_size, workload.record_count, max_seconds=max_seconds
    )


def measure_batches_with_torch_imported(workload_name):
    import torch  # noqa: F401

    return measure_batches(workload_name)


def measure_ray_data(use_recordio):
    """Measure `read_tfrecords` of recordio.ray, or of ray.data on fewer shards, as it is slow."""
    os.environ.update(servers.create_ray_environment(workloads.DATA_DIRECTORY / "home"))
    import ray

    import recordio.ray

    ray.init(include_dashboard=False, log_to_driver=False, _node_ip_address="127.0.0.1")
    paths = ensure_shards("table")[: 8 if use_recordio else 2]
    best_rate = 0
    for _ in range(RUN_COUNT):
        start_time = time.perf_counter()
        dataset = (recordio.ray if use_recordio else ray.data).read_tfrecords(paths)
        batches = dataset.iter_batches(batch_size=None, batch_format="pyarrow")
        record_count = sum(len(batch) for batch in batches)
        best_rate = max(best_rate, record_count / (time.perf_counter() - start_time))
    return best_rate


def _open_stream(source, storage_options, local_cache=False):
    dataset = Dataset(
        source, RAW_FEATURES, storage_options=storage_options, local_cache=local_cache
    )
    return dataset.shuffle_shards().shuffle(1000)


def measure_streaming(source, storage_options, local_cache=False):
    """Measure the "raw" workload at `source`. With `local_cache`, fill the cache first."""
    dataset = _open_stream(source, storage_options, local_cache).batch(256)
    if local_cache:
        for _ in dataset:
            pass
    return measure_read_rate(lambda: dataset, 256)


def read_rank_epoch(source, storage_options, rank, world_size):
    """Stream one rank's part of the "raw" workload at `source`, and return its batch count."""
    dataset = _open_stream(source, storage_options).distribute(rank, world_size)
    return sum(1 for _ in dataset.batch(256))
