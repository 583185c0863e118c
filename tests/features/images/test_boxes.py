"""The Boxes spec reads each storage format, and rejects ambiguous or invalid boxes."""

import numpy as np
import pytest
from support.annotated_images import BOX_SIDES
from support.files import write_file
from support.frames import encode_frames
from support.images import compute_pixel_difference, create_image

from recordio import Boxes, DataError, Dataset, Image, UsageError, encode_example

PIXEL_BOX = np.array([14, 10, 42, 20])  # in an image of 56 x 40
FRACTION_BOX = (PIXEL_BOX / (56, 40, 56, 40)).astype(np.float32)


def write_box_record(directory, box_features):
    payload = encode_example({"image": create_image(), **box_features})
    return write_file(directory / "x", encode_frames([payload]))


@pytest.mark.parametrize(
    ("box_features", "options"),
    [
        ({"objects/bbox": FRACTION_BOX[[1, 0, 3, 2]]}, {}),
        (dict(zip(BOX_SIDES, PIXEL_BOX.tolist(), strict=True)), {}),
        (dict(zip([f"a/{side}" for side in BOX_SIDES], FRACTION_BOX, strict=True)), {"key": "a"}),
        (dict(zip("xywh", (14, 10, 28, 10), strict=True)), {"key": list("xywh"), "format": "xywh"}),
        ({"boxes": PIXEL_BOX}, {"format": "xyxy"}),
        ({"b": np.float32([28, 15, 28, 10])}, {"key": "b", "format": "cxcywh", "units": "pixels"}),
    ],
    ids=str,
)
def test_each_storage_format_is_converted_to_output_pixels(tmp_path, box_features, options):
    features = {"image": Image((80, 112)), "boxes": Boxes(**options)}
    record = Dataset(write_box_record(tmp_path, box_features), features)[0]
    assert compute_pixel_difference(record["boxes"], 2 * PIXEL_BOX[None]).max() < 1e-4


@pytest.mark.parametrize(
    ("box_features", "pattern"),
    [
        ({"objects/bbox": np.float32([14, 10, 28, 10])}, "units='pixels'"),
        ({"objects/bbox": np.float32([0.5, 0.5, 0.2, 0.2])}, "negative.*format='yxyx'"),
        ({"objects/bbox": np.float32([0, 0, 1, np.nan])}, "finite"),
        ({"objects/bbox": PIXEL_BOX}, "format="),
        ({"bbox": FRACTION_BOX}, "format="),
        ({"boxes": FRACTION_BOX}, "format="),
        ({"other": FRACTION_BOX}, "key="),
        ({"a/bbox": FRACTION_BOX, "b/bbox": FRACTION_BOX}, "'a/bbox'.*'b/bbox'"),
        ({"xmin": [0.1, 0.1], "ymin": 0.1, "xmax": 0.2, "ymax": 0.2}, "'xmin' and 'ymin'"),
    ],
    ids=str,
)
def test_ambiguous_or_invalid_boxes_raise(tmp_path, box_features, pattern):
    path = write_box_record(tmp_path, box_features)
    with pytest.raises((DataError, UsageError), match=pattern):
        Dataset(path, {"image": Image(8), "boxes": Boxes()})[0]
