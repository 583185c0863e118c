"""Infers the spec that reads a set of stored images, from their bit depths and channel counts."""

from collections.abc import Mapping
from typing import NamedTuple

from recordio.errors import DataError
from recordio.features.images.image import Image
from recordio.features.specs.arrays import Raw
from recordio.features.specs.base import Spec
from recordio.formatting import format_name_list
from recordio.imagesets.core.image_set import ImageSet
from recordio.imaging.header import read_image_header
from recordio.types import ImageSize


class PixelFormat(NamedTuple):
    """How an image is stored. The saved state of a conversion has the fields in this order."""

    channels: int
    dtype: str
    is_raw: bool
    size: ImageSize | None  # None if it is unknown

    def __str__(self) -> str:
        return f"{self.channels} x {self.dtype}"


def infer_image_spec(formats: Mapping[PixelFormat, str], key_prefix: str, notes: list[str]) -> Spec:
    """Return the spec that reads images of all `formats`, each of which maps to an example file.

    `key_prefix` precedes the keys that store the size. If the spec loses information, a message is
    appended to `notes`.
    """
    sizes = {pixel_format.size for pixel_format in formats}
    dtypes = {pixel_format.dtype for pixel_format in formats}
    channel_counts = {pixel_format.channels for pixel_format in formats}
    raw_flags = {pixel_format.is_raw for pixel_format in formats}
    size = sizes.pop() if len(sizes) == 1 else None
    if True in raw_flags:
        if len(dtypes) > 1 or len(channel_counts) > 1 or len(raw_flags) > 1:
            raise DataError(
                "No single dtype and channel count stores all of these images without loss: "
                f"{_format_examples(formats)}. Convert each pixel format separately.",
                kind="image",
            )
        size_dimensions = size or (f"{key_prefix}height", f"{key_prefix}width")
        channel_dimension = channel_counts.pop() if size or key_prefix else "channels"
        return Raw(dtypes.pop(), (*size_dimensions, channel_dimension))
    max_channels = max(channel_counts)
    if len(dtypes) == 1 and (len(channel_counts) == 1 or channel_counts == {1, 3}):
        return Image(size, channels=max_channels, dtype=dtypes.pop())  # type: ignore[arg-type]
    if dtypes == {"uint16"}:
        return Image(size, channels=4 if max_channels > 2 else 2, dtype="uint16")
    notes.append(
        f"The images differ in bit depth or channel count: {_format_examples(formats)}. All are "
        "stored without loss, and read as 8-bit unless you use "
        "Image(channels=None, dtype='uint16')."
    )
    return Image(size, channels=3 if max_channels > 2 else 1)


def _format_examples(formats: Mapping[PixelFormat, str]) -> str:
    """Return a list of one example file for each combination of channel count and dtype."""
    file_names = {str(pixel_format): name for pixel_format, name in formats.items()}
    return format_name_list((f"{name} ({text})" for text, name in file_names.items()), 4)


def read_pixel_formats(images: ImageSet) -> dict[PixelFormat, str]:
    """Return the argument for `infer_image_spec` from the file headers, without converting.

    The scan stops at the first 8-bit color image.
    """
    formats: dict[PixelFormat, str] = {}
    for file in images.files:
        try:
            header = read_image_header(images.read_file(file))
        except (DataError, OSError):  # reported when the image is converted
            continue
        pixel_format = PixelFormat(header.channels, header.dtype, not header.fits_png, None)
        formats.setdefault(pixel_format, file.name)
        if (header.channels, header.dtype) == (3, "uint8"):
            break
    return formats or {PixelFormat(1, "uint8", False, None): ""}
