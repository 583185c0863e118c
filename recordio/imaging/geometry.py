"""Derives sizes and affine matrices from crop parameters."""

from typing import TypeAlias

import numpy as np

from recordio.kernels.images import crop_geometry
from recordio.types import Array, ImageSize, IntTable

# One row of crop parameters for each image. `crop_geometry` names the columns.
CropTable: TypeAlias = IntTable
# One row for each decoded image, which locates it in a pixel buffer. `crop_geometry` names the
# columns.
LocationTable: TypeAlias = IntTable
# One (height, width) row for each image.
SizeTable: TypeAlias = IntTable

# The (height, width) columns of a `CropTable`.
IMAGE_SIZE_COLUMNS = slice(crop_geometry.IMAGE_HEIGHT, crop_geometry.IMAGE_WIDTH + 1)
OUTPUT_SIZE_COLUMNS = slice(crop_geometry.OUTPUT_HEIGHT, crop_geometry.OUTPUT_WIDTH + 1)
# The (height, width) columns of a `LocationTable`: as decoded, and as stored in the file.
DECODED_SIZE_COLUMNS = slice(crop_geometry.ROW_COUNT, crop_geometry.ROW_STRIDE + 1)
FULL_SIZE_COLUMNS = slice(crop_geometry.FULL_HEIGHT, crop_geometry.FULL_WIDTH + 1)


def get_output_size(crops: CropTable) -> ImageSize:
    """Return the output (height, width) of the first row of `crops`."""
    return int(crops[0, crop_geometry.OUTPUT_HEIGHT]), int(crops[0, crop_geometry.OUTPUT_WIDTH])


def compute_affine_matrices(crops: CropTable) -> Array:
    """Return a (2, 3) matrix for each crop, which maps a stored (x, y, 1) to the output (x, y)."""
    columns = crops.T
    left, right = columns[crop_geometry.CROP_LEFT], columns[crop_geometry.CROP_RIGHT]
    top, bottom = columns[crop_geometry.CROP_TOP], columns[crop_geometry.CROP_BOTTOM]
    scaled_width = columns[crop_geometry.SCALED_WIDTH]
    is_flipped = columns[crop_geometry.IS_FLIPPED]
    x_scale = scaled_width / (right - left) * (1 - 2 * is_flipped)
    y_scale = columns[crop_geometry.SCALED_HEIGHT] / (bottom - top)
    matrices = np.zeros((len(crops), 2, 3))
    matrices[:, 0, 0] = x_scale
    matrices[:, 1, 1] = y_scale
    matrices[:, 0, 2] = columns[crop_geometry.OFFSET_X] + is_flipped * scaled_width - x_scale * left
    matrices[:, 1, 2] = columns[crop_geometry.OFFSET_Y] - y_scale * top
    return matrices
