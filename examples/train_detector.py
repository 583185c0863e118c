"""Train a torchvision object detector for a few steps. Requires torch and torchvision."""

import tempfile

import torch
from shapes import generate_shapes
from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn

import recordio
from recordio import Boxes, Dataset, Image, VarLen
from recordio.torch import DataLoader

FEATURES = {
    "image": Image(
        128, key="image/encoded", crop="random", flip=True, channels_first=True, dtype="float32"
    ),
    "boxes": Boxes(like="image"),
    "labels": VarLen("int64", key="image/object/class/label", like="boxes"),
}


def main(shard_directory):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dataset = Dataset(shard_directory, FEATURES)
    loader = DataLoader(dataset.shuffle().batch(4).take(5), device=device)
    model = fasterrcnn_mobilenet_v3_large_320_fpn(
        num_classes=len(dataset.class_names), weights_backbone=None, min_size=128
    ).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.005, momentum=0.9)
    for step, batch in enumerate(loader):
        annotations = zip(batch["boxes"].rows(), batch["labels"].rows(), strict=True)
        targets = [{"boxes": boxes, "labels": labels} for boxes, labels in annotations]
        loss = sum(model(list(batch["image"]), targets).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        image_directory = generate_shapes(f"{directory}/shapes", 40) / "images"
        shard_directory = f"{directory}/shards"
        recordio.convert_images(image_directory, shard_directory, labels=f"{directory}/boxes.csv")
        main(shard_directory)
