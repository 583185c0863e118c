"""Measures JPEG decoding on an NVIDIA GPU. Requires the `bench` extra.

    python benchmarks/gpu.py [--photos DIR]

`--device cpu` only tests that the script runs; its results are not meaningful.
"""

import argparse
import contextlib
import itertools
import os
import time

import torch
import torchvision
import workloads
from other_baselines import create_torch_photo_loader

from recordio import Dataset, Fixed, Image
from recordio.concurrency.thread_pool import resolve_thread_count
from recordio.torch import DataLoader

FEATURES = {
    "image": Image((224, 224), crop="random", flip=True, channels_first=True),
    "label": Fixed("int64"),
}


@contextlib.contextmanager
def limit_cores(core_count):
    """Restrict this thread to `core_count` cores. Threads that it starts retain the limit."""
    allowed_cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed_cores)[:core_count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed_cores)


class GpuBenchmark:
    """The photo dataset and a ResNet-50 on `device`. Each measurement lasts `run_seconds`."""

    def __init__(self, device, batch_size, run_seconds):
        self.device = device
        self.batch_size = batch_size
        self.run_seconds = run_seconds
        self.dataset = Dataset(workloads.ensure_shards("jpeg"), FEATURES)
        self.model = torchvision.models.resnet50().to(device, memory_format=torch.channels_last)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.001)

    def create_loader(self, decode, thread_count=None):
        batches = self.dataset.shuffle().repeat().batch(self.batch_size)
        return DataLoader(batches.options(threads=thread_count), device=self.device, decode=decode)

    def run_training_step(self, batch):
        with torch.autocast(self.device, torch.bfloat16, enabled=self.device == "cuda"):
            images = (batch["image"] / 255).contiguous(memory_format=torch.channels_last)
            loss = torch.nn.functional.cross_entropy(self.model(images), batch["label"])
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()

    def get_synchronized_time(self):
        """Return the time after all queued GPU work has finished."""
        if self.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def measure_rate(self, batches, consume_batch=lambda batch: None):
        """Return images per second, after a warm-up run.

        The timed run is long, so that batches that were already prefetched have little effect.
        """
        iterator = iter(batches)
        consume_batch(next(iterator))
        for seconds in (self.run_seconds / 4, self.run_seconds):
            image_count = 0
            start_time = self.get_synchronized_time()
            while time.perf_counter() < start_time + seconds:
                consume_batch(next(iterator))
                image_count += self.batch_size
        return image_count / (self.get_synchronized_time() - start_time)

    def measure_training_rate(self, batches):
        return self.measure_rate(batches, self.run_training_step)

    def compute_pixel_errors(self):
        """Return each image's mean absolute difference between device and CPU decoding.

        Training runs at the same time, so that missing synchronization would show as errors.
        """
        errors = []
        batch_pairs = zip(self.create_loader("device"), self.create_loader("cpu"), strict=True)
        for device_batch, cpu_batch in itertools.islice(batch_pairs, 16):
            self.run_training_step(device_batch)
            difference = device_batch["image"].float() - cpu_batch["image"].float()
            errors.append(difference.abs().mean((1, 2, 3)))
        return torch.cat(errors)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--photos", metavar="DIR", help="a directory of JPEGs to use instead of generated ones"
    )
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--batch", type=int, default=256, help="the batch size")
    parser.add_argument("--seconds", type=float, default=8, help="the duration of each measurement")
    options = parser.parse_args()
    if options.photos:
        os.environ["BENCH_PHOTOS"] = os.path.abspath(options.photos)
    benchmark = GpuBenchmark(options.device, options.batch, options.seconds)
    core_count = resolve_thread_count()

    # The baseline has one infinite epoch, so that its workers never wait at an epoch boundary.
    baseline_loader = create_torch_photo_loader("random", options.batch, is_infinite=True)
    baseline_rate = benchmark.measure_rate(
        images.to(options.device) for images, _ in baseline_loader
    )
    del baseline_loader
    with limit_cores(4):
        device_rate = benchmark.measure_rate(benchmark.create_loader("device"))
    print(f"PyTorch DataLoader on {core_count} cores: {baseline_rate:,.0f} images/s")
    print(
        f"decode='device' on up to 4 cores: {device_rate:,.0f} images/s (target 9,000), "
        f"{device_rate / baseline_rate:.2f}x the baseline (target 2)"
    )

    errors = benchmark.compute_pixel_errors()
    print(
        f"Pixel difference from decode='cpu' during training: mean {errors.mean():.2f}, "
        f"worst image {errors.max():.2f} (target 2)"
    )

    repeated_batch = itertools.repeat(next(iter(benchmark.create_loader("cpu"))))
    synthetic_rate = benchmark.measure_training_rate(repeated_batch)
    training_rate = benchmark.measure_training_rate(benchmark.create_loader("device"))
    print(
        f"ResNet-50: {synthetic_rate:,.0f} images/s on synthetic input, and "
        f"{training_rate / synthetic_rate:.0%} of that on shards (target 95%)"
    )

    for thread_count in (1, 2, 4, 8, 16):
        if thread_count > core_count:
            break
        loading_rate = benchmark.measure_rate(benchmark.create_loader("cpu", thread_count))
        training_rate = benchmark.measure_training_rate(
            benchmark.create_loader("cpu", thread_count)
        )
        print(
            f"decode='cpu' on {thread_count} threads: {loading_rate:,.0f} images/s without a "
            f"model, {training_rate:,.0f} while training ResNet-50"
        )


if __name__ == "__main__":
    main()
