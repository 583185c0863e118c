"""Convert scikit-learn's handwritten digits (from the UCI repository) to shards."""

from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

import recordio

MAX_PIXEL_VALUE = 16


def create_digit_shards(directory):
    """Write the digits as PNGs in `directory`, convert them, and return the shard directory."""
    image_directory = Path(directory, "images")
    shard_directory = Path(directory, "shards")
    digits = load_digits()
    for index, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        class_directory = image_directory / str(label)
        class_directory.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray((pixels * 255 / MAX_PIXEL_VALUE).astype(np.uint8))
        image.save(class_directory / f"{index}.png")
    recordio.convert_images(
        image_directory, shard_directory, fractions={"train": 0.8, "val": 0.2}, overwrite=True
    )
    return shard_directory
