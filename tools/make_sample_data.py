"""Regenerates sample_data/. Requires TensorFlow.

The data is images of shapes in class directories, a label file, and the same images in shards that
TensorFlow writes, with and without gzip.
"""

import shutil
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image, ImageDraw

OUTPUT_DIRECTORY = Path(__file__).parent.parent / "sample_data"
SIDE_COUNTS = {"circle": 64, "square": 4, "triangle": 3}
IMAGES_PER_CLASS = 12
SHARD_COUNT = 2


def draw_polygon(side_count, rng):
    """Return an image of a dark polygon on a light background, antialiased by 4× supersampling."""
    width, height = rng.integers(64, 97, 2).tolist()
    background_color = tuple(rng.integers(190, 256, 3).tolist())
    image = Image.new("RGB", (4 * width, 4 * height), background_color)
    center_x, center_y = (rng.uniform(1.6, 2.4, 2) * (width, height)).tolist()
    radius = rng.uniform(1.0, 1.4) * min(width, height)
    fill_color = tuple(rng.integers(0, 170, 3).tolist())
    rotation = rng.uniform(0, 90)
    bounding_circle = (center_x, center_y, radius)
    ImageDraw.Draw(image).regular_polygon(bounding_circle, side_count, rotation, fill=fill_color)
    return image.resize((width, height), Image.Resampling.LANCZOS)


def write_images():
    """Write the class directories, and return the path and label of each image."""
    rng = np.random.default_rng(0)
    labeled_images = []
    for label, (class_name, side_count) in enumerate(SIDE_COUNTS.items()):
        class_directory = OUTPUT_DIRECTORY / "images" / class_name
        class_directory.mkdir(parents=True)
        for index in range(IMAGES_PER_CLASS):
            extension = "jpg" if index % 4 else "png"
            path = class_directory / f"{index:02}.{extension}"
            draw_polygon(side_count, rng).save(path)
            labeled_images.append((path, label))
    return labeled_images


def serialize_example(image_path, label):
    features = {
        "image": tf.train.Feature(bytes_list={"value": [image_path.read_bytes()]}),
        "label": tf.train.Feature(int64_list={"value": [label]}),
    }
    return tf.train.Example(features={"feature": features}).SerializeToString(deterministic=True)


def write_shards(directory, labeled_images, compression):
    directory.mkdir()
    for shard_index in range(SHARD_COUNT):
        shard_path = directory / f"shapes.tfrecord-{shard_index:05}-of-{SHARD_COUNT:05}"
        with tf.io.TFRecordWriter(str(shard_path), compression) as writer:
            for image_path, label in labeled_images[shard_index::SHARD_COUNT]:
                writer.write(serialize_example(image_path, label))


def main():
    shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)
    labeled_images = write_images()
    lines = (f"{path.parent.name}/{path.name} {path.parent.name}\n" for path, _ in labeled_images)
    (OUTPUT_DIRECTORY / "labels.txt").write_text("".join(lines))
    write_shards(OUTPUT_DIRECTORY / "tensorflow", labeled_images, compression="")
    write_shards(OUTPUT_DIRECTORY / "tensorflow-gzip", labeled_images, compression="GZIP")


if __name__ == "__main__":
    main()
