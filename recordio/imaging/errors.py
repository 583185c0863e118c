"""The exceptions for invalid images.

Each message omits its subject, as in "is not a valid image: ...". The caller prepends a key or a
file name.
"""

from recordio.errors import DataError
from recordio.kernels.images.image_headers import MAX_PIXELS


class UnknownImageFormatError(DataError):
    """The data is not empty and has no supported file signature, so it may be raw pixels."""


class UnsupportedJpegError(DataError):
    """libjpeg-turbo rejected a JPEG without reporting corruption, so Pillow may still decode it."""


def build_corrupt_image_error(reason: object) -> DataError:
    """Return the error for a file that a decoder rejected with `reason`."""
    return DataError(f"is not a valid image: {str(reason).rstrip('.')}.", kind="image")


def check_pixel_limit(width: int, height: int) -> None:
    """Raise `DataError` if the image has more than `MAX_PIXELS` pixels."""
    if width * height > MAX_PIXELS:
        message = f"has {width} x {height} pixels, which exceeds the limit of {MAX_PIXELS:,}."
        raise DataError(message, kind="image")
