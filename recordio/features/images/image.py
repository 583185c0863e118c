"""The spec for images."""

from __future__ import annotations

import functools
import hashlib
import os
import struct
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, get_args

import numpy as np

from recordio.arguments import validate_choice, validate_integer
from recordio.errors import DataError, UsageError
from recordio.features.columns.casting import cast_checked
from recordio.features.images.base import BaseImageSpec
from recordio.features.specs.base import Spec
from recordio.formatting import format_count, format_option
from recordio.imaging import codec
from recordio.imaging.geometry import IMAGE_SIZE_COLUMNS, CropTable, SizeTable, get_output_size
from recordio.imaging.multiband import is_tiff, open_multiband_image
from recordio.imaging.png import encode_16bit_png
from recordio.imaging.resize import PixelBatch, resample_into
from recordio.kernels.images import crop_geometry
from recordio.kernels.images.image_headers import JPEG, PNG
from recordio.kernels.images.resampling import are_unscaled, normalize_interleaved, normalize_planar
from recordio.kernels.permutation import derive_seed, hash_integers
from recordio.types import (
    Array,
    Bytes,
    Crop,
    Element,
    ImageSize,
    Interpolation,
    Ints,
    IntTable,
    PixelType,
)

_CROP_MODES = {
    None: crop_geometry.MODE_NO_CROP,
    "center": crop_geometry.MODE_CENTER,
    "random": crop_geometry.MODE_RANDOM,
    "shift": crop_geometry.MODE_SHIFT,
    "fit": crop_geometry.MODE_FIT,
}
_WHITE_LEVELS = {np.dtype(np.uint8): 255, np.dtype(np.uint16): 65535}
_GEOMETRY_OPTIONS = (
    "size", "crop", "flip", "resize", "crop_fraction", "scale", "ratio", "padding", "seed",
)  # fmt: skip
_pack_seeds = struct.Struct("<qq").pack


@dataclass(frozen=True, repr=False)
class Image(BaseImageSpec):
    """A JPEG, PNG or other image file, or raw pixels. A batch is (rows, height, width, channels).

    size: (height, width), or None for the stored size. A batch is then a list if the sizes differ.
    crop: None resizes the entire image. "fit" letterboxes it: it keeps the aspect ratio, and pads.
        "center" crops the largest centered box with the output's aspect ratio, scaled by
        `crop_fraction`. "random" crops a box with an area fraction in `scale` and an aspect ratio
        in `ratio`. "shift" pads each side by `padding`, and crops `size` at a random position,
        without resizing.
    resize: the length to resize the shorter side to, before "center" or "shift" crops `size`.
    flip: True mirrors half of the images horizontally. Crops and flips differ in each epoch, and
        are determined by `seed`.
    interpolation: "bilinear" or "bicubic", both antialiased, or "nearest".
    fill: the value of padding before any conversion to floats, such as 0 to 255.
    channels: 1 or 3; 2 or 4, with alpha; or None for the stored channels.
    dtype: "uint8", "uint16", or "float32" to normalize as (pixel / max_value - mean) / std,
        where max_value is 255 for 8-bit pixels, 65535 for 16-bit pixels, and 1 for other types.
    raw: for raw pixels, their shape as for `Raw`, or the `Raw` or `Tensor` that reads them. It is
        not needed if the manifest has that spec.
    planar: whether raw pixels are stored as (channels, height, width). By default it is inferred
        from the shape.
    like: the name of another `Image`, whose size, crop and flip to use; or False, to use only this
        spec's options. One of them is required if an image of another key is cropped or flipped.
    many: each record has any number of images, which share one crop and flip.

    An option that has no effect, such as `scale` without a random crop, raises `UsageError`.
    """

    size: Any = None
    _: KW_ONLY
    crop: Crop | None = None
    flip: bool = False
    channels: Any = 3
    channels_first: bool = False
    dtype: PixelType = "uint8"
    mean: Any = None
    std: Any = None
    crop_fraction: float = 1.0
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    seed: int = 0
    many: bool = False
    resize: int | None = None
    padding: int = 4
    interpolation: Interpolation = "bilinear"
    fill: float = 0
    raw: Any = None
    planar: bool | None = None
    like: str | Literal[False] | None = None

    def _validate_arguments(self) -> None:
        validate_choice("channels", self.channels, 1, 2, 3, 4, None)
        validate_choice("interpolation", self.interpolation, *get_args(Interpolation))
        dtype = self.dtype if isinstance(self.dtype, str) else np.dtype(self.dtype).name
        validate_choice("dtype", dtype, *get_args(PixelType))
        self._set_fields(dtype=dtype, scale=tuple(self.scale), ratio=tuple(self.ratio))
        self._set_fields(seed=validate_integer("seed", self.seed) % 2**63)
        super()._validate_arguments()
        self._validate_normalization()
        self._validate_geometry()
        if requirements := _find_ineffective_options(self.get_arguments()):
            name, requirement = next(iter(requirements.items()))
            raise UsageError(
                f"{name}={getattr(self, name)!r} has no effect: it requires {requirement}. "
                f"Remove {name}, or change the other options."
            )

    def _validate_normalization(self) -> None:
        for name in ("mean", "std"):
            if (value := getattr(self, name)) is None:
                continue
            if self.dtype != "float32":
                raise UsageError(
                    f"{name}={value!r:.60} requires dtype='float32'; got dtype={self.dtype!r}."
                )
            if self.channels is not None and np.size(value) not in (1, self.channels):
                raise UsageError(
                    f"{name} must have one value, or one for each of channels={self.channels}; "
                    f"got {value!r:.60}."
                )
            self._set_fields(**{name: tuple(np.ravel(value).astype(float).tolist())})
        if self.std and not all(self.std):
            raise UsageError(f"std must not contain 0; got {self.std}.")

    def _validate_geometry(self) -> None:
        validate_choice("crop", self.crop, *_CROP_MODES)
        if self.size is not None:
            self._set_fields(size=validate_image_size(self.size))
        arguments = self.get_arguments()
        geometry_options = [name for name in _GEOMETRY_OPTIONS if name in arguments]
        if self.reference_name and geometry_options:
            name = geometry_options[0]
            raise UsageError(
                f"{name}={arguments[name]!r} conflicts with like={self.like!r}, which determines "
                f"the size, crop and flip. Remove {name}."
            )
        if self.crop and self.size is None:
            raise UsageError(
                f"crop={self.crop!r} requires a size, as in Image((224, 224), crop={self.crop!r})."
            )
        if len(self.scale) != 2 or not 0 < self.scale[0] <= self.scale[1] <= 1:
            raise UsageError(
                f"scale must be (min, max), with 0 < min <= max <= 1; got {self.scale}."
            )
        if len(self.ratio) != 2 or not 0 < self.ratio[0] <= self.ratio[1]:
            raise UsageError(f"ratio must be (min, max), with 0 < min <= max; got {self.ratio}.")
        if not 0 < self.crop_fraction <= 1:
            raise UsageError(f"crop_fraction must be in (0, 1]; got {self.crop_fraction!r}.")
        self._set_fields(padding=validate_integer("padding", self.padding))
        if self.resize is None:
            return
        self._set_fields(resize=validate_integer("resize", self.resize, 1))
        if self.crop not in ("center", "shift"):
            raise UsageError(
                f"resize={self.resize} requires crop='center' or crop='shift'; got "
                f"crop={self.crop!r}. For a random crop after resizing, pass crop='shift' and "
                "padding=0."
            )
        if "crop_fraction" in arguments:
            raise UsageError(
                f"resize={self.resize} conflicts with crop_fraction={self.crop_fraction!r}. "
                "Pass only one."
            )

    @classmethod
    def _get_argument_corrections(cls, arguments: Mapping[str, Any]) -> dict[str, Any]:
        defaults = {name: getattr(cls, name) for name in _find_ineffective_options(arguments)}
        return super()._get_argument_corrections(arguments) | defaults

    @property
    def is_random(self) -> bool:
        return self.flip or self.crop in ("random", "shift")

    @property
    def can_discard_pixels(self) -> bool:
        """Whether the output may omit part of an image."""
        return self.crop in ("center", "random", "shift")

    @property
    def needs_padding(self) -> bool:
        """Whether an image may cover only part of the output."""
        return self.crop in ("shift", "fit") or self.resize is not None

    @property
    def is_8bit_gray_or_rgb(self) -> bool:
        """Whether the output comes from 8-bit gray or RGB, which every JPEG decoder supports."""
        return self.channels in (1, 3) and self.dtype != "uint16"

    def to_stored_spec(self) -> Spec:
        dtype: PixelType = "uint16" if self.dtype == "uint16" else "uint8"
        return self.array_spec or Image(channels=self.channels, dtype=dtype, many=self.many)

    def to_deterministic_spec(self) -> Spec:
        """Return the spec for a manifest. Augmentation is a reader's choice, so it is removed."""
        if self.array_spec or self.reference_name or self.crop == "shift":
            return self.to_stored_spec()
        crop = "center" if self.crop == "random" else self.crop
        changes: dict[str, Any] = {"crop": crop, "flip": False, "key": None, "like": None}
        corrections = self._get_argument_corrections(self.get_arguments() | changes)
        return replace(self, **changes, **corrections)

    def compute_crop_parameters(self, sizes: SizeTable, seeds: Ints) -> CropTable:
        """Return the crop of an image of each of `sizes`. `seeds` is used only if `is_random`."""
        crops = np.empty((len(sizes), crop_geometry.CROP_COLUMN_COUNT), np.int64)
        crops[:, IMAGE_SIZE_COLUMNS] = sizes
        # The kernel ignores the random values of a deterministic spec, so any table can be passed.
        random_values = self._generate_random_values(seeds) if self.is_random else crops
        height, width = self.size or (0, 0)
        crop_geometry.compute_crop_parameters(
            crops,
            random_values,
            _CROP_MODES[self.crop],
            height,
            width,
            bool(self.flip),
            self.resize or 0,
            self.padding,
            self.crop_fraction,
            np.array(self.scale + self.ratio, float),
        )
        return crops

    def _generate_random_values(self, seeds: Ints) -> IntTable:
        """Return a row of 16-bit values for each seed. Checkpoints depend on these values."""
        if self.crop == "shift":
            # A shift needs few values, and BLAKE2 would be slower than processing a small image.
            hashes = hash_integers(derive_seed("shift", self.seed), seeds)
            return hashes.view("<u2").reshape(-1, 4).astype(np.int64)
        digests = [
            hashlib.blake2b(_pack_seeds(seed, self.seed)).digest() for seed in seeds.tolist()
        ]
        return np.frombuffer(b"".join(digests), "<u2").reshape(-1, 32).astype(np.int64)

    def get_output_shape(self, size: ImageSize) -> tuple[int, ...] | None:
        return None if self.channels is None else self._order_axes(size, self.channels)

    def _order_axes(self, size: ImageSize, channels: int) -> tuple[int, ...]:
        return (channels, *size) if self.channels_first else (*size, channels)

    def decode_file(self, data: Bytes) -> Array:
        needs_exact_values = self.dtype != "uint8" or (self.channels is None and is_tiff(data))
        if needs_exact_values and (image := open_multiband_image(data.tobytes())):
            return codec.convert_channels(image.decode_pixels(), self.channels or image.channels)
        try:
            if self.channels in (1, 3):
                return codec.decode_image(data, self.channels)
            return codec.decode_image_with_alpha(data, self.channels, "uint8")
        except DataError:
            # Pillow rejects most multiband TIFFs.
            if is_tiff(data) and (image := open_multiband_image(data.tobytes())):
                return codec.convert_channels(
                    image.decode_pixels(), self.channels or image.channels
                )
            raise

    def get_fast_path_channels(self, format_code: int, stored_channels: int) -> int:
        if format_code == JPEG:
            return self.channels if self.channels in (1, 3) else 0
        # `decode_file` converts RGB to gray with Pillow, which rounds differently.
        is_converted_to_gray = self.channels == 1 and stored_channels >= 3
        if format_code != PNG or is_converted_to_gray:
            return 0
        return self.channels or stored_channels

    def resample_batch(
        self, batch: PixelBatch, crops: CropTable, needs_padding: bool, output: Array | None
    ) -> Array:
        if batch.dtype != np.uint8 or batch.channels != self.channels or self.dtype == "uint16":
            batch = batch.map_arrays(self._convert_pixels)
        size = get_output_size(crops)
        channels = batch.channels
        if output is None:
            output = np.empty((batch.image_count, *self._order_axes(size, channels)), self.dtype)
        white_level = _WHITE_LEVELS.get(batch.dtype, 1)
        interpolation = "nearest" if are_unscaled(batch.locations, crops) else self.interpolation
        if interpolation != "nearest" and batch.dtype != np.uint8:
            batch = batch.map_arrays(lambda array: np.require(array, np.float32, ["C", "A"]))
        writes_directly = batch.dtype == output.dtype != np.float32 and not self.channels_first
        if writes_directly:
            resampled = output
        else:
            resampled = np.empty((batch.image_count, *size, channels), batch.dtype)
        if needs_padding:
            self._fill_with_padding(resampled)
        resample_into(batch, crops, interpolation, resampled)
        if self.dtype == "float32":
            self._normalize_into(resampled, white_level, output)
        elif not writes_directly:
            if resampled.dtype == np.float32:
                resampled = resampled.round().clip(0, 65535)
            output[...] = resampled.transpose(0, 3, 1, 2) if self.channels_first else resampled
        return output

    def _convert_pixels(self, pixels: Array) -> Array:
        """Return `pixels` with the spec's channels and, unless that is float32, its dtype."""
        if pixels.shape[-1] == 2 and self.channels not in (2, None):
            raise DataError("has 2 channels. To keep them, pass channels=None.", kind="image")
        pixels = codec.convert_channels(pixels, self.channels or pixels.shape[-1])
        stored_dtype = pixels.dtype
        if self.dtype in ("float32", stored_dtype):
            return pixels
        if stored_dtype == np.uint8:
            return codec.scale_to_uint16(pixels)
        try:
            if self.dtype == "uint8" and (stored_dtype == np.uint16 or stored_dtype.kind == "f"):
                return codec.scale_to_uint8(pixels)
            return cast_checked(pixels, self.dtype)
        except (ValueError, UsageError):
            message = (
                f"has {stored_dtype} values that do not fit {self.dtype}. Pass dtype='float32'."
            )
            raise DataError(message, kind="image") from None

    def _normalize_into(self, pixels: Array, white_level: int, output: Array) -> None:
        """Write (pixels / white_level - mean) / std to `output`, in the output's axis order."""
        _, height, width, channels = pixels.shape
        if {len(self.mean or ()), len(self.std or ())} - {0, 1, channels}:
            raise DataError(
                f"has {format_count(channels, 'channel')}, so mean and std must have one value, or "
                f"one for each channel; got mean={self.mean} and std={self.std}.",
                kind="image",
            )
        if pixels.dtype == np.uint8 and (channels in (1, 3) or not self.channels_first):
            gains, biases = compute_gains_and_biases(
                self.mean, self.std, white_level, channels, width
            )
            if self.channels_first and channels == 3:
                normalize_planar(
                    pixels.reshape(-1), height * width, gains, biases, output.reshape(-1)
                )
            else:
                normalize_interleaved(pixels.reshape(-1), gains, biases, output.reshape(-1))
            return
        gains, biases = compute_gains_and_biases(self.mean, self.std, white_level, channels, 1)
        channels_last_output = output.transpose(0, 2, 3, 1) if self.channels_first else output
        channels_last_output[...] = pixels * gains + biases

    def encode(self, value: Element) -> bytes:
        if isinstance(value, bytes | bytearray | memoryview):
            return bytes(value)
        if isinstance(value, str | os.PathLike):
            raise UsageError(
                f"An image must be the bytes of a file or an array of pixels; got {value!r:.60}. "
                "Read the file first."
            )
        try:
            pixels = cast_checked(value, "uint16" if self.dtype == "uint16" else "uint8")
        except UsageError as error:
            raise UsageError(f"{error} Store such arrays with Raw.") from None
        return encode_png(pixels)


def _find_ineffective_options(arguments: Mapping[str, Any]) -> dict[str, str]:
    """Return the requirement of each of an Image's non-default `arguments` that has no effect."""
    size, crop, flip, resize, like = map(arguments.get, ("size", "crop", "flip", "resize", "like"))
    rules = {
        "scale": (crop == "random", "crop='random'"),
        "ratio": (crop == "random", "crop='random'"),
        "crop_fraction": (crop == "center", "crop='center'"),
        "padding": (crop == "shift", "crop='shift'"),
        "seed": (flip or crop in ("random", "shift"), "flip=True, crop='random' or crop='shift'"),
        "fill": (like or resize or crop in ("shift", "fit"), "crop='fit', crop='shift' or resize="),
        "interpolation": (
            like or resize or (size and crop != "shift"),
            "resizing: a size or, with crop='shift', resize=",
        ),
    }
    return {
        name: requirement
        for name, (has_effect, requirement) in rules.items()
        if name in arguments and not has_effect
    }


@functools.lru_cache(64)
def compute_gains_and_biases(
    mean: tuple[float, ...] | None,
    std: tuple[float, ...] | None,
    white_level: int,
    channels: int,
    width: int,
) -> tuple[Array, Array]:
    """Return the coefficients that normalize `width` interleaved pixels as `x * gains + biases`."""
    channel_stds = np.broadcast_to(std or 1.0, channels)
    gains = 1 / (white_level * channel_stds)
    biases = np.negative(mean or 0.0) / channel_stds
    return np.tile(gains, width), np.tile(biases, width)


def encode_png(pixels: Array) -> bytes:
    """Return a PNG file for uint8 or uint16 `pixels`. An invalid shape raises `UsageError`."""
    if pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (2,), (3,), (4,)) or not pixels.size:
        raise UsageError(
            "an image must be a file's bytes, or a (height, width, channels) array with up to 4 "
            f"channels; got the shape {pixels.shape}. Store other arrays with Raw."
        )
    return encode_16bit_png(pixels) if pixels.dtype == np.uint16 else codec.encode_image(pixels)


def validate_image_size(size: object) -> ImageSize:
    """Return the argument `size` as (height, width). One integer is the side of a square."""
    sides = size if isinstance(size, tuple | list) else (size, size)
    try:
        height, width = sides
        return validate_integer("size", height, 1), validate_integer("size", width, 1)
    except ValueError:  # includes UsageError
        raise UsageError(
            f"{format_option('size').rstrip('=')} must be a positive integer or a (height, width) "
            f"pair of them; got {size!r}."
        ) from None
