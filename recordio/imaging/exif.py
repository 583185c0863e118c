"""Reads the EXIF orientation tag."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL.Image import Image as PillowImage
    from tifffile import TiffPage

DEFAULT_ORIENTATION = 1  # neither rotated nor mirrored
MIN_TRANSPOSED_ORIENTATION = 5  # orientations 5 to 8 swap the height and the width
VALID_ORIENTATIONS = range(1, 9)
_ORIENTATION_TAG = 0x0112


def read_orientation_tag(image: PillowImage | TiffPage) -> int:
    """Return the tag's value, which may be invalid, or `DEFAULT_ORIENTATION` if it is absent.

    Pillow decodes a PNG to search for the tag after the pixel data, so this can be slow.
    """
    try:
        if hasattr(image, "tags"):  # a TiffPage
            return int(image.tags.valueof(_ORIENTATION_TAG, DEFAULT_ORIENTATION))
        value = image.getexif().get(_ORIENTATION_TAG, DEFAULT_ORIENTATION)
        # Like Pillow's `exif_transpose`, ignore a value that is not an integer, such as "6" or 6.5.
        return int(value) if value == int(value) else DEFAULT_ORIENTATION
    except Exception:  # Image viewers ignore EXIF data that they cannot parse.
        return DEFAULT_ORIENTATION
