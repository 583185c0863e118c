"""Reads an image file's size, pixel format and orientation from its header."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from recordio.errors import DataError
from recordio.imaging import codec
from recordio.imaging.exif import (
    DEFAULT_ORIENTATION,
    MIN_TRANSPOSED_ORIENTATION,
    VALID_ORIENTATIONS,
    read_orientation_tag,
)
from recordio.imaging.jpeg import JpegHeader, read_jpeg_header
from recordio.imaging.multiband import MultibandImage, is_tiff, open_multiband_image
from recordio.imaging.png import read_png_header
from recordio.kernels.images.image_headers import MAX_PIXELS
from recordio.types import Bytes, ImageSize

if TYPE_CHECKING:
    from PIL.Image import Image as PillowImage


@dataclass
class ImageHeader:
    """Describes an image file, and holds the parser's result for the decoder to continue from.

    `channels` is 1 or 3 and `dtype` is "uint8", unless the image is multiband.
    """

    data: bytes = field(repr=False)
    size: ImageSize  # before `pending_orientation` is applied
    channels: int
    dtype: str
    format: str  # as Pillow names it
    jpeg_header: JpegHeader | None = None  # set if libjpeg-turbo decodes the file
    multiband_image: MultibandImage | None = None

    @functools.cached_property
    def pillow_image(self) -> PillowImage:
        return codec.open_image(self.data)

    @functools.cached_property
    def orientation(self) -> int:
        """The EXIF orientation. It is read on first use, because that is slow for a PNG."""
        if self.multiband_image:
            # Not validated, because that would change the bytes that `convert` stores.
            return self.multiband_image.orientation
        if self.jpeg_header and not self.jpeg_header.has_metadata:
            return DEFAULT_ORIENTATION
        orientation = read_orientation_tag(self.pillow_image)
        return orientation if orientation in VALID_ORIENTATIONS else DEFAULT_ORIENTATION

    @property
    def has_orientation(self) -> bool:
        """Whether a viewer rotates or mirrors the stored pixels."""
        return self.orientation != DEFAULT_ORIENTATION

    @property
    def pending_orientation(self) -> int:
        """The orientation that the decoder leaves unapplied. Pillow applies that of a TIFF."""
        is_applied_by_decoder = self.format == "TIFF" and not self.multiband_image
        return DEFAULT_ORIENTATION if is_applied_by_decoder else self.orientation

    @property
    def fits_png(self) -> bool:
        """Whether a PNG can store the pixels without loss."""
        return self.channels <= 4 and self.dtype in ("uint8", "uint16")


def read_image_header(data: bytes) -> ImageHeader:
    """Return the header of a file in any supported format, or raise `DataError`."""
    if jpeg_header := read_jpeg_header(np.frombuffer(data, np.uint8)):
        size = jpeg_header.height, jpeg_header.width
        return ImageHeader(data, size, jpeg_header.channels, "uint8", "JPEG", jpeg_header)
    if multiband_image := open_multiband_image(data):
        height, width, channels, dtype, format_name, *_ = multiband_image
        return ImageHeader(
            data, (height, width), channels, dtype, format_name, multiband_image=multiband_image
        )
    image = codec.open_image(data)
    channels = 1 if codec.is_grayscale(image) else 3
    header = ImageHeader(data, (image.height, image.width), channels, "uint8", str(image.format))
    header.pillow_image = image
    return header


def read_decoded_size(data: Bytes) -> ImageSize:
    """Return the (height, width) of the array that `codec.decode_image` returns.

    Readers call this for each image. Unlike `read_image_header`, it does not copy a JPEG or a PNG,
    and opens a TIFF with tifffile only if Pillow rejects it.
    """
    if jpeg_header := read_jpeg_header(data):
        return jpeg_header.height, jpeg_header.width
    png_header = read_png_header(data)
    if png_header and 0 < png_header.height * png_header.width <= MAX_PIXELS:
        return png_header.height, png_header.width
    try:
        image = codec.open_image(data)
        if image.format == "TIFF" and read_orientation_tag(image) >= MIN_TRANSPOSED_ORIENTATION:
            return codec.load_pillow_pixels(image, 1).shape[:2]  # Pillow rotates it while loading.
        return image.height, image.width
    except DataError:
        if is_tiff(data) and (multiband_image := open_multiband_image(data.tobytes())):
            return multiband_image.height, multiband_image.width
        raise
