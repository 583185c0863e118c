"""The spec for masks, whose values are class IDs and must never be interpolated or scaled."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from recordio.arguments import validate_choice
from recordio.errors import DataError, UsageError
from recordio.features.columns.casting import cast_checked
from recordio.features.images.base import BaseImageSpec
from recordio.features.images.image import encode_png
from recordio.features.specs.base import Spec, normalize_dtype
from recordio.imaging import codec
from recordio.imaging.errors import build_corrupt_image_error
from recordio.imaging.geometry import CropTable, get_output_size
from recordio.imaging.multiband import open_multiband_image
from recordio.imaging.png import decode_png, read_png_header
from recordio.imaging.resize import PixelBatch, resample_into
from recordio.kernels.images.image_headers import JPEG
from recordio.types import Array, Bytes, Element, ImageSize


@dataclass(frozen=True, repr=False)
class Mask(BaseImageSpec):
    """A class ID for each pixel, exactly as a palette, grayscale or 16-bit image stores it.

    A batch is (rows, height, width). The mask gets the size, crop and flip of the `Image` that
    `like` names, which defaults to the only one. With `like=False` it is not transformed.

    dtype: by default, uint8 or uint16 as stored. PyTorch's loss functions need "int64".
    fill: the ID of padding, such as 255 for pixels to ignore.
    channels: 3 reads a mask that stores colors instead of IDs, with the colors on the last axis.
    many: one mask for each object. If `like` names a `Boxes` feature, it is dropped with its box.
    raw: as for `Image`.
    """

    _: KW_ONLY
    like: str | Literal[False] | None = None
    dtype: Any = None
    fill: int = 0
    channels: int = 1
    many: bool = False
    raw: Any = None

    def _validate_arguments(self) -> None:
        validate_choice("channels", self.channels, 1, 3)
        if self.dtype is not None:
            self._set_fields(dtype=normalize_dtype(self.dtype))
            if self.dtype == "bytes" or np.dtype(self.dtype).kind not in "iubf":
                raise UsageError(
                    f"dtype must be an integer, bool or float type; got {self.dtype!r}."
                )
        super()._validate_arguments()
        if self.is_independent and self.fill:
            raise UsageError(f"fill={self.fill!r} has no effect with like=False. Remove one.")

    def to_checkpoint_spec(self) -> Spec:
        return self  # Without like=False, the image's transform would apply to the mask.

    def to_stored_spec(self) -> Spec:
        dtype = "uint16" if self.dtype == "uint16" else None
        return self.array_spec or Mask(channels=self.channels, dtype=dtype, many=self.many)

    def get_output_shape(self, size: ImageSize) -> tuple[int, ...] | None:
        return None if self.dtype is None else self._append_channel_axis(size)

    def _append_channel_axis(self, size: ImageSize) -> tuple[int, ...]:
        """Return the shape of one output. A mask with one channel has no channel axis."""
        return size if self.channels == 1 else (*size, 3)

    def decode_file(self, data: Bytes) -> Array:
        ids = decode_png(data, as_indices=True)
        return drop_redundant_channels(decode_mask_values(data.tobytes()) if ids is None else ids)

    def get_fast_path_channels(self, format_code: int, stored_channels: int) -> int:
        return 1 if format_code != JPEG and stored_channels == 1 else 0

    def resample_batch(
        self, batch: PixelBatch, crops: CropTable, needs_padding: bool, output: Array | None
    ) -> Array:
        if batch.channels != self.channels:
            batch = batch.map_arrays(self._convert_channels)
        size = get_output_size(crops)
        if self.dtype and needs_padding:
            # The stored dtype may not represent `fill`, as with uint8 and fill=-100.
            if not np.can_cast(np.min_scalar_type(self.fill), batch.dtype):
                batch = batch.map_arrays(self._cast_ids)
        if output is not None and output.dtype == batch.dtype:
            resampled = output
        else:
            resampled = np.empty((batch.image_count, *self._append_channel_axis(size)), batch.dtype)
        if needs_padding:
            self._fill_with_padding(resampled)
        resample_into(batch, crops, "nearest", resampled.reshape(len(resampled), *size, -1))
        if output is None or resampled is output:
            return self._cast_ids(resampled)
        is_safe_cast = np.can_cast(resampled.dtype, output.dtype)
        output[...] = resampled if is_safe_cast else self._cast_ids(resampled)
        return output

    def _convert_channels(self, ids: Array) -> Array:
        ids = drop_redundant_channels(ids)
        if ids.shape[-1] > self.channels:
            message = "contains colors, not class IDs. To keep them, pass Mask(channels=3)."
            raise DataError(message, kind="image")
        return ids.repeat(self.channels // ids.shape[-1], -1)

    def _cast_ids(self, ids: Array) -> Array:
        try:
            return ids if self.dtype is None else cast_checked(ids, self.dtype)
        except UsageError:
            message = f"has IDs from {ids.min()} to {ids.max()}, which do not fit {self.dtype}."
            raise DataError(message, kind="image") from None

    def encode(self, value: Element) -> bytes:
        if isinstance(value, bytes | bytearray | memoryview):
            return bytes(value)
        ids = cast_checked(value, "uint16")
        has_16bit_dtype = "uint16" in (self.dtype, getattr(value, "dtype", None))
        is_16bit = has_16bit_dtype or ids.max(initial=0) > 255
        return encode_png(ids if is_16bit else ids.astype(np.uint8))


def decode_mask_values(data: bytes) -> Array:
    """Return a file's palette indices or unscaled pixel values, as (height, width, channels)."""
    if multiband_image := open_multiband_image(data):
        return multiband_image.decode_pixels()
    image = codec.open_image(data)
    try:
        has_ids = image.mode in ("1", "L", "P", "LA", "PA")
        ids = np.atleast_3d(np.asarray(image if has_ids else image.convert("RGB"))).astype(np.uint8)
    except Exception as error:
        raise build_corrupt_image_error(error) from None
    if image.mode == "L" and (png_header := read_png_header(data)):
        # Pillow scales 2-bit and 4-bit values to 8 bits.
        ids //= 255 // (2**png_header.bit_depth - 1)
    return ids


def drop_redundant_channels(ids: Array) -> Array:
    """Return `ids` without alpha, and with one channel if its three color channels are equal."""
    if ids.shape[-1] < 3 or (ids[..., :3] == ids[..., :1]).all():
        return ids[..., :1]
    return ids[..., :3]
