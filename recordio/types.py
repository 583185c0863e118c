"""Type aliases for signatures."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

# A kernel's signature is derived from the names of these aliases. There, each is C-contiguous and,
# except for `IntTable`, one-dimensional.
Bytes: TypeAlias = NDArray[np.uint8]  # may be read-only
Buffer: TypeAlias = NDArray[np.uint8]  # writable
Ints: TypeAlias = NDArray[np.int64]
ReadOnlyInts: TypeAlias = NDArray[np.int64]
IntTable: TypeAlias = NDArray[np.int64]  # two-dimensional
Floats: TypeAlias = NDArray[np.float32]
Doubles: TypeAlias = NDArray[np.float64]

ImageSize: TypeAlias = tuple[int, int]  # height, width
PathLike: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = PathLike | Iterable[PathLike]
StorageOptions: TypeAlias = Mapping[str, Any] | None

# What a dataset yields: a record, a batch, or the result of a `map` function.
Element: TypeAlias = Any
Json: TypeAlias = Any  # parsed from a file that may have been edited, and not yet validated
# The `state_dict()` of one rank, or those of all ranks.
State: TypeAlias = Mapping[str, Json] | Sequence[Mapping[str, Json]]

# The allowed values of string parameters.
OnError: TypeAlias = Literal["raise", "skip"]
Remainder: TypeAlias = Literal["pad", "drop"]
Crop: TypeAlias = Literal["center", "random", "shift", "fit"]
Interpolation: TypeAlias = Literal["bilinear", "bicubic", "nearest"]
BoxOrder: TypeAlias = Literal["xyxy", "yxyx", "xywh", "cxcywh"]
BoxUnits: TypeAlias = Literal["fractions", "pixels"]
TooLong: TypeAlias = Literal["error", "split", "cut"]
MixStop: TypeAlias = Literal["all", "first"]
Compression: TypeAlias = Literal["none", "gzip", "zlib"]
ImageLayout: TypeAlias = Literal["default", "imagenet", "detection", "segmentation"]
PixelType: TypeAlias = Literal["uint8", "uint16", "float32"]
Decoding: TypeAlias = Literal["cpu", "device"]
