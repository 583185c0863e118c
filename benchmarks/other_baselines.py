"""The Grain, `tfrecord`, ArrayRecord, DALI and PyTorch baselines, in their fastest configurations.

Each `measure_*` function has the unit of its counterpart in recordio_benchmarks.py. The libraries
are imported inside functions, so that each child process loads only the one that it measures.
"""

import functools
import io
import itertools
import math
import tempfile
from pathlib import Path

import numpy as np
import PIL.Image
import workloads
from timing import IMAGE_RUN_SECONDS, measure_read_rate, transform_in_python, warm_page_cache
from workloads import ensure_shards, get_workload

import recordio
from recordio import Raw
from recordio.concurrency.thread_pool import resolve_thread_count


def measure_grain_packing():
    """Measure packing documents that are already in memory. recordio also reads and parses them."""
    import grain

    records = recordio.Dataset(workloads.ensure_document_shards())
    documents = [{"tokens": record["tokens"][:2048]} for record in records]

    def create_dataset(bin_count):
        read_options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
        dataset = grain.MapDataset.source(documents).shuffle(0).to_iter_dataset(read_options)
        return grain.experimental.FirstFitPackIterDataset(
            dataset, length_struct={"tokens": 2048}, num_packing_bins=bin_count
        ).batch(16)

    return max(
        measure_read_rate(functools.partial(create_dataset, bin_count), 16)
        for bin_count in (32, 128, 256)
    )


def measure_tfrecord(workload_name, parse):
    """Measure the `tfrecord` package, which yields examples with `parse`, or else payloads."""
    from tfrecord.reader import example_loader, tfrecord_iterator

    def read_shard(path):
        return example_loader(path, None) if parse else tfrecord_iterator(path)

    return measure_read_rate(
        lambda: itertools.chain.from_iterable(map(read_shard, ensure_shards(workload_name)))
    )


def _create_feature_decoder(spec):
    """Return a function that converts a protobuf Feature to the value that `spec` produces."""
    if isinstance(spec, Raw):
        return lambda feature: np.frombuffer(feature.bytes_list.value[0], np.uint8).reshape(
            spec.shape
        )
    if spec.shape:
        return lambda feature: np.array(feature.int64_list.value, np.int64)
    if spec.dtype == "int64":
        return lambda feature: feature.int64_list.value[0]
    return lambda feature: feature.float_list.value[0]


def measure_array_record(workload_name):
    """Measure random access with the settings that ArrayRecord's documentation recommends for it.

    Those are no compression, a group size of 1, and no read-ahead.
    """
    from array_record.python.array_record_module import ArrayRecordReader, ArrayRecordWriter

    from recordio.proto import Example

    def write_files(directory):
        writer = ArrayRecordWriter(str(directory / "data"), "group_size:1,uncompressed")
        payloads = recordio.read_records(ensure_shards(workload_name))
        for payload in itertools.islice(payloads, 400_000):
            writer.write(payload)
        writer.close()

    path = workloads.ensure_directory(f"{workload_name}-array-record", write_files) / "data"
    warm_page_cache([path])
    reader = ArrayRecordReader(str(path), "readahead_buffer_size:0,max_parallelism:0")
    specs = get_workload(workload_name).features
    decoders = [(key, _create_feature_decoder(spec)) for key, spec in specs.items()]

    def read_record(index):
        features = Example.FromString(reader.read([index])[0]).features.feature
        return {key: decode(features[key]) for key, decode in decoders}

    indices = np.random.default_rng(0).integers(reader.num_records(), size=200_000).tolist()
    return measure_read_rate(lambda: map(read_record, indices))


def measure_dali(workload_name, crop):
    """Measure DALI on the CPU. `crop` is "random", "center", or None for the stored size."""
    from nvidia.dali import fn, pipeline_def, tfrecord, types
    from tfrecord.tools.tfrecord2idx import create_index

    paths = ensure_shards(workload_name)
    record_count, batch_size, _ = get_workload(workload_name)
    with tempfile.TemporaryDirectory() as directory:
        index_paths = [f"{directory}/{shard_index}" for shard_index in range(len(paths))]
        for path, index_path in zip(paths, index_paths, strict=True):
            create_index(path, index_path)

        @pipeline_def(batch_size=batch_size, num_threads=resolve_thread_count(), device_id=None)
        def create_pipeline():
            specs = {
                "image": tfrecord.FixedLenFeature((), tfrecord.string, ""),
                "label": tfrecord.FixedLenFeature([1], tfrecord.int64, -1),
            }
            record = fn.readers.tfrecord(path=paths, index_path=index_paths, features=specs)
            if crop is None:
                image = fn.decoders.image(record["image"], device="cpu")
            elif crop == "random":
                image = fn.decoders.image_random_crop(
                    record["image"], device="cpu", random_area=(0.08, 1)
                )
                image = fn.resize(image, size=(224, 224), interp_type=types.INTERP_TRIANGULAR)
                image = fn.flip(image, horizontal=fn.random.coin_flip())
            else:
                image = fn.decoders.image(record["image"], device="cpu")
                image = fn.resize_crop_mirror(image, resize_shorter=224, crop=(224, 224))
            return image, record["label"]

        pipeline = create_pipeline()
        pipeline.build()
        batch_count = math.ceil(record_count / batch_size)
        return measure_read_rate(
            lambda: (pipeline.run() for _ in range(batch_count)),
            batch_size,
            max_seconds=IMAGE_RUN_SECONDS,
        )


class PillowPhotoDataset:
    """A PyTorch dataset of photo files, which it decodes with Pillow."""

    def __init__(self, transform):
        self.paths = sorted(workloads.ensure_photo_directory().rglob("*.jpg"))
        self.transform = transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        file = io.BytesIO(Path(self.paths[index]).read_bytes())
        return self.transform(PIL.Image.open(file).convert("RGB")), 0


def create_torch_photo_loader(crop, batch_size=64, use_rand_augment=False, is_infinite=False):
    import torch
    from torchvision.transforms import v2

    if crop == "random":
        transforms = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]
    else:
        transforms = [v2.Resize(224), v2.CenterCrop(224)]
    if use_rand_augment:
        transforms.append(v2.RandAugment())
    dataset = PillowPhotoDataset(v2.Compose([*transforms, v2.PILToTensor()]))
    return torch.utils.data.DataLoader(
        dataset,
        batch_size,
        sampler=itertools.cycle(range(len(dataset))) if is_infinite else None,
        num_workers=resolve_thread_count(),
        persistent_workers=True,
    )


def measure_torch_photos(crop, use_rand_augment=False):
    loader = create_torch_photo_loader(crop, use_rand_augment=use_rand_augment)
    return measure_read_rate(lambda: loader, 64, max_seconds=IMAGE_RUN_SECONDS)


class PythonMapDataset:
    """A PyTorch dataset whose records are already in memory. recordio also reads and parses."""

    def __init__(self):
        self.columns = workloads.generate_columns("raw", 100_000, np.random.default_rng(0))

    def __len__(self):
        return len(self.columns["label"])

    def __getitem__(self, index):
        return transform_in_python({key: column[index] for key, column in self.columns.items()})


def measure_torch_python_map():
    from torch.utils.data import DataLoader

    loader = DataLoader(
        PythonMapDataset(), 256, num_workers=resolve_thread_count(), persistent_workers=True
    )
    return measure_read_rate(lambda: loader, 256, max_seconds=IMAGE_RUN_SECONDS)
