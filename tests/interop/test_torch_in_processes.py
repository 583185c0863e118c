"""PyTorch's tensors and transforms in the worker processes of options(processes=)."""

import pytest
from support.datasets import create_range
from support.files import write_file
from support.frames import encode_frames
from support.images import create_image
from support.protobuf_messages import serialize_example

from recordio import Dataset, Image

torch = pytest.importorskip("torch")


def test_worker_uses_the_default_dtype_and_sends_a_view_without_the_base_tensor():
    dataset = create_range(4).map(lambda record: torch.ones(99, 50)[record["i"], ::2])
    torch.set_default_dtype(torch.float64)
    try:
        rows = list(dataset.options(processes=1))
    finally:
        torch.set_default_dtype(torch.float32)
    assert {row.dtype for row in rows} == {torch.float64}
    assert {row.untyped_storage().nbytes() for row in rows} == {25 * 8}


def test_augmentations_differ_across_workers_and_epochs(tmp_path):
    from torchvision.transforms import v2

    from recordio.torch import DataLoader

    path = write_file(tmp_path / "x", encode_frames([serialize_example(image=create_image())] * 32))
    jitter = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.ColorJitter(0.5)])
    dataset = Dataset(path, {"image": Image(8)}).map(lambda record: jitter(record["image"]))
    loader = DataLoader(dataset.batch(4).options(processes=2), collate_fn=torch.stack)
    images = torch.cat([*loader, *loader])
    assert images.shape == (64, 3, 8, 8)
    assert len(images.unique(dim=0)) == 64
