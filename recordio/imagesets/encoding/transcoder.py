"""Verifies an image file, and converts it to a format that all decoders display identically."""

from __future__ import annotations

import io
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from recordio.arguments import validate_integer
from recordio.errors import DataError, UsageError
from recordio.features.images.image import validate_image_size
from recordio.features.specs.arrays import Raw
from recordio.formatting import format_option
from recordio.imaging import codec
from recordio.imaging.errors import build_corrupt_image_error
from recordio.imaging.header import ImageHeader, read_image_header
from recordio.imaging.multiband import MultibandImage
from recordio.imaging.orientation import apply_exif_orientation
from recordio.imaging.png import COMPRESSION_LEVEL, encode_16bit_png
from recordio.imaging.resize import resize_image
from recordio.types import Array, ImageSize

_DEFAULT_JPEG_QUALITY = 95
# Values of `StoredImage.change_description`. Reports and the saved state of conversions have them.
_REENCODED = "encoded again"
_ROTATED = "rotated upright"
_RESIZED = "resized"
_STORED_RAW = "stored as pixels"


class StoredImage(NamedTuple):
    """An image as a record stores it."""

    data: bytes
    height: int
    width: int
    channels: int
    format: str  # "JPEG", "PNG" or "RAW"
    change_description: str | None  # None if `data` is the unchanged file
    original_size: ImageSize  # after the EXIF orientation, and before resizing
    dtype: str = "uint8"


@dataclass(frozen=True)
class ImageTranscoder:
    """Converts image files according to the encoding options. Manifests store the field names."""

    raw: int = 0  # the number of channels to store as raw pixels, or 0 to store files
    size: Any = None
    max_side: int | None = None
    quality: int | None = None

    def __post_init__(self) -> None:
        if self.size is not None:
            object.__setattr__(self, "size", validate_image_size(self.size))
        if self.max_side is not None:
            validate_integer("max_side", self.max_side, 1)
        if self.size and self.max_side:
            raise UsageError(
                f"{format_option('size', self.size)} conflicts with "
                f"{format_option('max_side', self.max_side)}. Pass only one."
            )
        if self.quality is None:
            return
        if self.raw:
            raise UsageError(
                f"{format_option('quality', self.quality)} has no effect with "
                f"{format_option('raw', True)}: it applies only to JPEG. Remove one."
            )
        if validate_integer("quality", self.quality, 1) > 100:
            raise UsageError(f"quality must be an integer from 1 to 100; got {self.quality!r}.")

    def transcode_file(self, data: bytes, verify: bool = True) -> StoredImage:
        """Return the image to store for the file `data`, or raise `DataError` if it is invalid.

        With `verify=False`, a file that is stored unchanged is not checked for corruption.
        """
        header = read_image_header(data)
        if header.multiband_image and self.quality:
            raise DataError(
                f"has {header.channels} x {header.dtype} pixels, which JPEG cannot store. "
                f"Remove {format_option('quality', self.quality)}.",
                kind="image",
            )
        is_portable_format = header.jpeg_header is not None or header.format == "PNG"
        if not header.has_orientation and is_portable_format and self._is_noop(header.size):
            if verify:
                codec.verify_image(np.frombuffer(data, np.uint8), header.jpeg_header)
            if header.jpeg_header or _has_valid_png_chunks(data):
                return StoredImage(
                    data,
                    *header.size,
                    header.channels,
                    header.format,
                    None,
                    header.size,
                    header.dtype,
                )
        if header.multiband_image:
            return self._transcode_multiband_image(header, header.multiband_image)
        if header.jpeg_header:
            pixels = codec.decode_image(np.frombuffer(data, np.uint8), self.raw or header.channels)
            return self._encode_pixels(pixels, header, _REENCODED)
        return self._transcode_with_pillow(header)

    def _compute_output_size(self, size: ImageSize) -> ImageSize:
        if self.size:
            return self.size  # type: ignore[no-any-return]
        if self.max_side is None:
            return size
        height, width = size
        scale = min(1.0, self.max_side / max(height, width))
        return max(1, round(height * scale)), max(1, round(width * scale))

    def _is_noop(self, size: ImageSize) -> bool:
        """Return whether the options request no change to an image of `size`."""
        return not self.raw and self.quality is None and self._compute_output_size(size) == size

    def _transcode_with_pillow(self, header: ImageHeader) -> StoredImage:
        image = header.pillow_image
        is_noop = self._is_noop(header.size)
        is_only_resized = not (is_noop or self.raw or self.quality or header.has_orientation)
        if image.mode == "P" and is_only_resized:
            return self._resize_palette_image(header)
        source_format = "CMYK" if image.mode == "CMYK" else header.format
        pixels = codec.load_pillow_pixels(image, self.raw or header.channels)
        if is_noop and image.has_transparency_data and image.mode in ("P", "PA", "LA", "RGBA"):
            pixels = np.asarray(image.convert("RGBA"))
        description = _REENCODED if source_format == "PNG" else f"converted from {source_format}"
        return self._encode_pixels(pixels, header, description)

    def _resize_palette_image(self, header: ImageHeader) -> StoredImage:
        """Resize without interpolation, because the palette indices may be class IDs."""
        image = header.pillow_image
        height, width = self._compute_output_size(header.size)
        file = io.BytesIO()
        try:
            indices = resize_image(np.asarray(image), (height, width), "pillow_nearest")
            output = image.crop((0, 0, width, height))  # copies the palette and the metadata
            output.frombytes(indices.tobytes())
            output.save(file, "PNG", compress_level=COMPRESSION_LEVEL)
        except Exception as error:
            raise build_corrupt_image_error(error) from None
        return StoredImage(file.getvalue(), height, width, 3, "PNG", _RESIZED, header.size)

    def _transcode_multiband_image(self, header: ImageHeader, image: MultibandImage) -> StoredImage:
        """Store the image as a PNG if that is lossless, and otherwise as raw pixels."""
        pixels = apply_exif_orientation(image.decode_pixels(), header.pending_orientation)
        original_size = pixels.shape[:2]
        size = self._compute_output_size(original_size)
        description = f"converted from {header.format}" if size == original_size else _RESIZED
        pixels = resize_image(pixels, size, "bilinear_float")
        if self.raw or not header.fits_png:
            format_name = "RAW"
            data = Raw(header.dtype).encode(pixels.ravel())
        else:
            format_name = "PNG"
            is_16bit = header.dtype == "uint16"
            data = encode_16bit_png(pixels) if is_16bit else codec.encode_image(pixels)
        return StoredImage(
            data, *size, header.channels, format_name, description, original_size, header.dtype
        )

    def _encode_pixels(self, pixels: Array, header: ImageHeader, description: str) -> StoredImage:
        """Orient, resize and encode 8-bit `pixels`.

        `description` is the `change_description`, unless the image is raw, resized or rotated.
        """
        pixels = np.ascontiguousarray(apply_exif_orientation(pixels, header.pending_orientation))
        height, width, channels = pixels.shape
        original_size = height, width
        size = self._compute_output_size(original_size)
        pixels = resize_image(pixels, size, "bilinear")
        if self.raw:
            return StoredImage(pixels.tobytes(), *size, channels, "RAW", _STORED_RAW, original_size)
        if size != original_size:
            description = _RESIZED
        elif header.has_orientation:
            description = _ROTATED
        is_jpeg_source = header.format in ("JPEG", "MPO")
        quality = self.quality or (_DEFAULT_JPEG_QUALITY if is_jpeg_source else None)
        format_name = "JPEG" if quality else "PNG"
        data = codec.encode_image(pixels, quality)
        return StoredImage(data, *size, min(channels, 3), format_name, description, original_size)


def _has_valid_png_chunks(data: bytes) -> bool:
    """Return False for an invalid CRC or a missing end chunk, which only TensorFlow rejects."""
    try:
        codec.open_image(data).verify()
    except Exception:
        return False
    return True
