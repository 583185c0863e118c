"""Records whose image, masks, boxes and keypoints all describe the same rectangles."""

import io

import numpy as np
import PIL.Image

from recordio import Boxes, Geometry, Image, Mask, VarLen, encode_example
from support.files import write_file
from support.frames import encode_frames

BOX_SIDES = ("xmin", "ymin", "xmax", "ymax")
IMAGE_KEY = "image/encoded"
MASK_KEY = "image/segmentation/class/encoded"
OBJECT_KEY_PREFIX = "image/object/"
# Arguments of `Image` that cover every crop mode.
CROP_OPTIONS = [
    {"size": (40, 56)},
    {"flip": True},
    {"size": 48, "crop": "random", "flip": True},
    {"size": (32, 48), "crop": "center", "crop_fraction": 0.6},
    {"size": 40, "crop": "center", "resize": 57, "interpolation": "bicubic"},
    {"size": 70, "crop": "center", "resize": 57, "flip": True},
    {"size": 64, "crop": "shift", "padding": 9, "flip": True},
    {"size": 40, "crop": "shift", "resize": 45, "padding": 0},
    {"size": 128, "crop": "shift"},
    {"size": (64, 80), "crop": "fit", "flip": True},
]


def encode_image(pixels, kind="PNG", **save_options):
    """Return `pixels` as a file in Pillow's format `kind`."""
    file = io.BytesIO()
    PIL.Image.fromarray(pixels).save(file, kind, **save_options)
    return file.getvalue()


def encode_palette_image(indices, kind="PNG", **save_options):
    """Return `indices` as a palette image with random colors, in Pillow's format `kind`."""
    image = PIL.Image.fromarray(indices)
    image.putpalette(np.random.default_rng(0).bytes(768))
    file = io.BytesIO()
    image.save(file, kind, **save_options)
    return file.getvalue()


def create_annotated_record(index, kind="PNG"):
    """Return a record with `index % 5` objects, and its pixels, class IDs and boxes in pixels.

    The object with label n is in quadrant n, and has the class ID 10 * n and the red value 60 * n.
    The green and blue values of a pixel are twice its row and its column.
    """
    rng = np.random.default_rng(index)
    height, width = rng.integers(60, 120, 2)
    ids = np.zeros((height, width), np.uint8)
    boxes = []
    labels = np.arange(1, 5)[: index % 5]
    for label in labels:
        x = (label - 1) % 2 * width // 2
        y = (label - 1) // 2 * height // 2
        left = x + rng.integers(0, 10)
        top = y + rng.integers(0, 10)
        right = x + width // 2 - rng.integers(0, 9)
        bottom = y + height // 2 - rng.integers(0, 9)
        ids[top:bottom, left:right] = 10 * label
        boxes.append((left, top, right, bottom))
    boxes = np.array(boxes, np.float32).reshape(-1, 4)
    pixels = np.dstack((ids * 6, *(np.indices(ids.shape) * 2).astype(np.uint8)))
    fractions = (boxes / (width, height, width, height)).astype(np.float32)
    record = {
        OBJECT_KEY_PREFIX + f"bbox/{side}": fractions[:, column]
        for column, side in enumerate(BOX_SIDES)
    }
    record |= {IMAGE_KEY: encode_image(pixels, kind), MASK_KEY: encode_image(ids), "number": index}
    record |= {
        OBJECT_KEY_PREFIX + "class/label": labels,
        OBJECT_KEY_PREFIX + "corner": boxes[:, :2].ravel(),
    }
    if len(labels):
        object_masks = [(ids == 10 * label).astype(np.uint8) for label in labels]
        record[OBJECT_KEY_PREFIX + "mask"] = [encode_image(mask) for mask in object_masks]
        record[OBJECT_KEY_PREFIX + "class/text"] = [b"thing %d" % label for label in labels]
    return record, pixels, ids, boxes


def write_annotated_records(directory, count=15, kind="PNG"):
    """Write `count` annotated records to a file in `directory`, and return its path."""
    records = (create_annotated_record(index, kind)[0] for index in range(count))
    return write_file(directory / "annotated", encode_frames(map(encode_example, records)))


def use_nearest(crop):
    """Return the arguments `crop` with nearest-neighbor interpolation, if they resize at all."""
    is_resized = "resize" in crop or ("size" in crop and crop.get("crop") != "shift")
    return crop | {"interpolation": "nearest"} if is_resized else crop


def create_aligned_features(**crop):
    """Return specs that apply the `Image` arguments `crop` to all annotations of a record."""
    return {
        "image": Image(key=IMAGE_KEY, **crop),
        "mask": Mask(key=MASK_KEY, like="image"),
        "boxes": Boxes(like="image"),
        "labels": VarLen("int64", key=OBJECT_KEY_PREFIX + "class/label", like="boxes"),
        "names": VarLen("bytes", key=OBJECT_KEY_PREFIX + "class/text", like="boxes"),
        "corners": VarLen("float32", 2, key=OBJECT_KEY_PREFIX + "corner", like="boxes"),
        "objects": Mask(key=OBJECT_KEY_PREFIX + "mask", like="boxes", many=True),
        "moved": Geometry(like="image"),
    }


def assert_same_columns(actual_elements, expected_elements):
    """Assert that two iterables of records or of batches have the same keys and values."""

    def get_items(value):
        return np.atleast_1d(value) if np.isscalar(value) else value

    for actual, expected in zip(actual_elements, expected_elements, strict=True):
        assert list(actual) == list(expected)
        for key in actual:
            item_pairs = zip(get_items(actual[key]), get_items(expected[key]), strict=True)
            for actual_item, expected_item in item_pairs:
                np.testing.assert_array_equal(actual_item, expected_item, key)
