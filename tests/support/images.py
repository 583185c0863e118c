"""Creates and compares images with Pillow."""

import io

import numpy as np
from PIL import Image

from support.files import write_file


def create_image(seed=0, size=(40, 56), kind="JPEG", mode="RGB", **save_options):
    """Return a smooth random image of `size` (height, width), encoded in the format `kind`."""
    coarse_pixels = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), np.uint8)
    image = Image.fromarray(coarse_pixels).resize(size[::-1], Image.Resampling.BICUBIC)
    buffer = io.BytesIO()
    image.convert(mode).save(buffer, kind, **save_options)
    return buffer.getvalue()


def decode_with_pillow(data, mode="RGB"):
    return np.asarray(Image.open(io.BytesIO(data)).convert(mode))


def get_crop_box(matrix, size):
    """Return the box that a Geometry `matrix` maps to an output of `size`, and whether it flips.

    The box is (left, top, right, bottom), in pixels of the stored image.
    """
    (x_scale, _, x_offset), (_, y_scale, y_offset) = matrix.tolist()
    height, width = size[0], size[1]
    left, right = sorted((-x_offset / x_scale, (width - x_offset) / x_scale))
    top, bottom = -y_offset / y_scale, (height - y_offset) / y_scale
    return tuple(map(round, (left, top, right, bottom))), x_scale < 0


def compute_pixel_difference(first, second):
    """Return the absolute difference of two arrays of the same shape, as floats."""
    assert first.shape == second.shape
    return np.abs(first.astype(float) - second.astype(float))


def write_images(directory, *names):
    """Write a different JPEG to each of `names` in `directory`, and return `directory`."""
    for seed, name in enumerate(names):
        write_file(directory / name, create_image(seed))
    return directory


def write_class_directories(directory, first_seed, *class_names):
    """Write a subdirectory of four JPEGs for each class, and return `directory`."""
    for class_index, class_name in enumerate(class_names):
        for image_index in range(4):
            image = create_image(first_seed + 4 * class_index + image_index)
            write_file(directory / class_name / f"{image_index}.jpg", image)
    return directory
