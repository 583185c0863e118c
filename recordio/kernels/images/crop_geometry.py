"""Computes crop parameters: which box of an image is used, and where it goes in the output.

The box is resized to SCALED_WIDTH x SCALED_HEIGHT, mirrored if IS_FLIPPED, and written with its top
left corner at (OFFSET_X, OFFSET_Y). Anything outside the output is clipped, and any uncovered part
of the output is padding. Every crop mode is expressed in these integers, so an image, its masks and
its boxes are all transformed by the same row.

Checkpoints depend on the parameters that a seed produces. Never change those of a released mode.
"""

from __future__ import annotations

import math
from typing import TypeAlias

from recordio.kernels.compiler.jit import inline_function, kernel
from recordio.types import Doubles, Ints, IntTable

# One row of crop parameters for each image.
CropTable: TypeAlias = IntTable
IMAGE_HEIGHT, IMAGE_WIDTH = 0, 1  # the size of the stored image
CROP_LEFT, CROP_TOP, CROP_RIGHT, CROP_BOTTOM = 2, 3, 4, 5  # the box; right and bottom are exclusive
OFFSET_X, OFFSET_Y = 6, 7  # may be negative
SCALED_WIDTH, SCALED_HEIGHT = 8, 9
OUTPUT_HEIGHT, OUTPUT_WIDTH = 10, 11
IS_FLIPPED = 12
CROP_COLUMN_COUNT = 13

# One row for each decoded image, which locates its pixels in a list of arrays.
LocationTable: TypeAlias = IntTable
ARRAY_INDEX = 0
FIRST_PIXEL = 1  # the index of the image's first pixel in that array
ROW_COUNT = 2  # the number of decoded rows; the decoder may omit those below the crop
ROW_STRIDE = 3  # the number of pixels in each decoded row
FULL_HEIGHT, FULL_WIDTH = 4, 5  # the size of the image in its file
DOWNSCALE_FACTOR = 6  # applied by the JPEG decoder: 1, 2, 4 or 8
LOCATION_COLUMN_COUNT = 7

# One row of uniform random integers in `range(65536)` for each image.
RandomTable: TypeAlias = IntTable
_RANDOM_FLIP = 0
_RANDOM_X, _RANDOM_Y = 1, 2
_RANDOM_ATTEMPTS = 3  # the first of two columns for each attempt: the area, then the aspect ratio
_MAX_CROP_ATTEMPTS = 10

# The values of the `mode` argument.
MODE_NO_CROP, MODE_CENTER, MODE_RANDOM, MODE_SHIFT, MODE_FIT = range(5)


@kernel
def compute_crop_parameters(
    crops: CropTable, random_values: RandomTable, mode: int, fixed_height: int, fixed_width: int,
    may_flip: bool, shorter_side: int, padding: int, center_fraction: float, random_ranges: Doubles,
) -> None:  # fmt: skip
    """Complete each row of `crops`, in which the caller has set IMAGE_HEIGHT and IMAGE_WIDTH.

    `fixed_height` and `fixed_width` are the output size, or 0 to use the size of each image. If
    `shorter_side` is not 0, center and shift crops first resize the shorter side to that length.
    `random_ranges` is the minimum and maximum area fraction of a random crop, then its minimum and
    maximum aspect ratio.
    """
    for row in range(len(crops)):
        crop = crops[row]
        height, width = crop[IMAGE_HEIGHT], crop[IMAGE_WIDTH]
        output_height, output_width = fixed_height or height, fixed_width or width
        left = top = 0
        box_width, box_height = width, height
        scaled_width, scaled_height = output_width, output_height
        if mode == MODE_RANDOM:
            left, top, box_width, box_height = _sample_random_box(
                height, width, random_values[row], random_ranges
            )
        elif mode == MODE_CENTER and not shorter_side:
            left, top, box_width, box_height = _compute_center_box(
                height, width, output_width / output_height, center_fraction
            )
        elif mode == MODE_FIT:
            scale = min(output_width / width, output_height / height)
            scaled_width = max(1, round(width * scale))
            scaled_height = max(1, round(height * scale))
        elif mode != MODE_NO_CROP:
            min_side = min(height, width)
            scaled_width = width * (shorter_side or min_side) // min_side
            scaled_height = height * (shorter_side or min_side) // min_side

        if mode == MODE_SHIFT:
            x = _sample_offset(scaled_width, output_width, padding, random_values[row, _RANDOM_X])
            y = _sample_offset(scaled_height, output_height, padding, random_values[row, _RANDOM_Y])
        else:
            x = _compute_center_offset(scaled_width, output_width)
            y = _compute_center_offset(scaled_height, output_height)
        is_flipped = may_flip and random_values[row, _RANDOM_FLIP] >= 1 << 15

        crop[CROP_LEFT], crop[CROP_TOP] = left, top
        crop[CROP_RIGHT], crop[CROP_BOTTOM] = left + box_width, top + box_height
        crop[OFFSET_X] = output_width - x - scaled_width if is_flipped else x
        crop[OFFSET_Y] = y
        crop[SCALED_WIDTH], crop[SCALED_HEIGHT] = scaled_width, scaled_height
        crop[OUTPUT_HEIGHT], crop[OUTPUT_WIDTH] = output_height, output_width
        crop[IS_FLIPPED] = is_flipped


@inline_function
def _compute_center_box(
    height: int, width: int, aspect_ratio: float, fraction: float
) -> tuple[int, int, int, int]:
    """Return (left, top, width, height) of the largest box of `aspect_ratio`, times `fraction`."""
    box_width = max(1, round(min(width, height * aspect_ratio) * fraction))
    box_height = max(1, round(min(height, width / aspect_ratio) * fraction))
    return (width - box_width) // 2, (height - box_height) // 2, box_width, box_height


@inline_function
def _sample_random_box(
    height: int, width: int, random_row: Ints, ranges: Doubles
) -> tuple[int, int, int, int]:
    """Return (left, top, width, height) of a random box, or of a centered one if none fits."""
    min_area, max_area = ranges[0], ranges[1]
    min_ratio, max_ratio = ranges[2], ranges[3]
    for column in range(_RANDOM_ATTEMPTS, _RANDOM_ATTEMPTS + 2 * _MAX_CROP_ATTEMPTS, 2):
        area = height * width * (min_area + (max_area - min_area) * random_row[column] / 65535)
        aspect_ratio = min_ratio * (max_ratio / min_ratio) ** (random_row[column + 1] / 65535)
        box_width = round(math.sqrt(area * aspect_ratio))
        box_height = round(math.sqrt(area / aspect_ratio))
        if 0 < box_width <= width and 0 < box_height <= height:
            left = random_row[_RANDOM_X] * (width - box_width + 1) >> 16
            top = random_row[_RANDOM_Y] * (height - box_height + 1) >> 16
            return left, top, box_width, box_height
    return _compute_center_box(height, width, min(max(width / height, min_ratio), max_ratio), 1.0)


@inline_function
def _compute_center_offset(scaled_size: int, output_size: int) -> int:
    """Return the offset that centers the box on one axis, rounded like torchvision's CenterCrop."""
    if scaled_size <= output_size:
        return (output_size - scaled_size) // 2
    return -round((scaled_size - output_size) / 2)


@inline_function
def _sample_offset(scaled_size: int, output_size: int, padding: int, random_value: int) -> int:
    """Return a uniform offset on one axis, between those that show all `padding` at either end."""
    opposite_offset = output_size - scaled_size - padding
    min_offset, max_offset = min(padding, opposite_offset), max(padding, opposite_offset)
    return min_offset + (random_value * (max_offset - min_offset + 1) >> 16)
