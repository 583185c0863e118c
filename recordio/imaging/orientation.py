"""Applies the EXIF orientation to an image's size and pixels."""

from recordio.imaging.exif import MIN_TRANSPOSED_ORIENTATION
from recordio.imaging.header import read_image_header
from recordio.types import Array, ImageSize


def read_oriented_size(data: bytes) -> ImageSize:
    """Return the (height, width) at which a viewer displays the image file `data`."""
    header = read_image_header(data)
    height, width = header.size
    is_transposed = header.pending_orientation >= MIN_TRANSPOSED_ORIENTATION
    return (width, height) if is_transposed else (height, width)


def apply_exif_orientation(pixels: Array, orientation: int) -> Array:
    """Return a view of the (height, width, channels) `pixels` as a viewer displays them."""
    if orientation >= MIN_TRANSPOSED_ORIENTATION:
        pixels = pixels.transpose(1, 0, 2)
    row_step = -1 if orientation in (3, 4, 7, 8) else 1
    column_step = -1 if orientation in (2, 3, 6, 7) else 1
    return pixels[::row_step, ::column_step]
