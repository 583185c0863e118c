"""Train a digit classifier in PyTorch. Requires torch and scikit-learn."""

import tempfile

import torch
from digits import create_digit_shards
from torch import nn

from recordio import Dataset, Fixed, Image
from recordio.torch import DataLoader

FEATURES = {
    "image": Image((8, 8), channels=1, channels_first=True, dtype="float32"),
    "label": Fixed("int64"),
}


def main(shard_directory):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    train_dataset = Dataset(shard_directory, FEATURES, split="train")
    val_dataset = Dataset(shard_directory, FEATURES, split="val")
    train_loader = DataLoader(train_dataset.shuffle().batch(32), device=device)
    val_loader = DataLoader(val_dataset.batch(256), device=device)
    model = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(576, 10))
    model.to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(8):
        for batch in train_loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch["image"]), batch["label"]).backward()
            optimizer.step()
        is_correct = [model(batch["image"]).argmax(1) == batch["label"] for batch in val_loader]
        print(f"epoch {epoch}: accuracy {torch.cat(is_correct).float().mean():.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(create_digit_shards(directory))
