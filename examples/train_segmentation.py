"""Train a small segmentation model on a directory of images and masks. Requires torch."""

import tempfile

import torch
from shapes import generate_shapes
from torch import nn

import recordio
from recordio import Dataset, Image, Mask
from recordio.torch import DataLoader

IGNORE_INDEX = 255  # the class ID of letterbox padding


def create_features(**crop_options):
    return {
        "image": Image(
            64, key="image/encoded", channels_first=True, dtype="float32", **crop_options
        ),
        "mask": Mask(key="image/segmentation/class/encoded", dtype="int64", fill=IGNORE_INDEX),
    }


def main(shard_directory):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    train_features = create_features(crop="random", flip=True)
    train_dataset = Dataset(shard_directory, train_features, split="train")
    val_dataset = Dataset(shard_directory, create_features(crop="fit"), split="val")
    train_loader = DataLoader(train_dataset.cache().shuffle().batch(16), device=device)
    val_loader = DataLoader(val_dataset.batch(64), device=device)
    model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 3, 1)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    for epoch in range(8):
        for batch in train_loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch["image"]), batch["mask"]).backward()
            optimizer.step()
        predictions = torch.cat([model(batch["image"]).argmax(1) for batch in val_loader])
        targets = torch.cat([batch["mask"] for batch in val_loader])
        is_foreground = (targets != IGNORE_INDEX) & ((predictions > 0) | (targets > 0))
        accuracy = (predictions == targets)[is_foreground].float().mean()
        print(f"epoch {epoch}: foreground accuracy {accuracy:.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        source_directory = generate_shapes(f"{directory}/shapes", 200)
        shard_directory = f"{directory}/shards"
        recordio.convert_images(
            source_directory, shard_directory, fractions={"train": 0.8, "val": 0.2}
        )
        main(shard_directory)
