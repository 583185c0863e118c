"""Images that stay encoded, for a GPU decoder or for a transformation that may skip some."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from recordio.errors import DataError, Location
from recordio.features.columns.containers import ArrayList, BytesColumn, Column, stack_arrays
from recordio.features.columns.errors import RowError
from recordio.features.images.image_column import (
    ImageColumn,
    ImageView,
    allocate_output,
    finalize_output,
)
from recordio.features.specs.base import DecodeContext
from recordio.imaging.geometry import CropTable, get_output_size
from recordio.types import Array, Bytes


@dataclass
class _EncodedFiles:
    """The state that all `EncodedImage` objects of one column share."""

    column: BytesColumn
    crops: CropTable
    view: ImageView
    locate: Callable[[int], Location] = lambda index: Location("")  # set by the source, for errors


@dataclass(slots=True)
class EncodedImage:
    """An image file, with the crop that has been chosen for it."""

    files: _EncodedFiles
    index: int
    pixels: Array | None = None  # cached by `decode_deferred_images`

    @property
    def data(self) -> Bytes:
        return self.files.column.view(self.index)

    @property
    def crop_parameters(self) -> CropTable:
        """A table with one row."""
        return self.files.crops[self.index : self.index + 1]

    @property
    def view(self) -> ImageView:
        return self.files.view

    @property
    def nbytes(self) -> int:
        """The approximate memory use after decoding."""
        return len(self.data) + 3 * math.prod(get_output_size(self.crop_parameters))

    def decode_pixels(self) -> Array:
        """Return the transformed pixels, without caching them."""
        return cast(Array, _decode_images([self], DecodeContext())[0])


def defer_views(images: ImageColumn, crops_by_view: Mapping[str, CropTable]) -> dict[str, Column]:
    """Return the columns of `images.resample_views`, with an `EncodedImage` for each image."""
    if not (image_count := len(images.images)):
        return images.resample_views(crops_by_view)
    columns = {}
    for view in images.views:
        files = _EncodedFiles(images.images, crops_by_view[view.name], view)
        encoded_images = ArrayList(map(EncodedImage, itertools.repeat(files), range(image_count)))
        columns[view.name] = images.group_by_record(encoded_images)
    return columns


def has_encoded_images(values: object) -> bool:
    return isinstance(values, list) and bool(values) and isinstance(values[0], EncodedImage)


def _get_static_type(view: ImageView) -> tuple[tuple[int, ...], str | None] | None:
    """Return the shape and dtype of each decoded image, or None if they depend on the file."""
    shape = view.size and view.spec.get_output_shape(view.size)
    return (shape, view.spec.dtype) if shape else None


def decode_deferred_images(images: Sequence[EncodedImage], context: DecodeContext) -> Column:
    """Return the column that immediate decoding would have produced.

    Each image is decoded only once, even if it is repeated here or in a later call.
    """
    undecoded_images = {id(image): image for image in images if image.pixels is None}
    images_by_view: dict[int, list[EncodedImage]] = {}
    for image in undecoded_images.values():
        images_by_view.setdefault(id(image.view), []).append(image)
    for view_images in images_by_view.values():
        for image, pixels in zip(view_images, _decode_images(view_images, context), strict=True):
            image.pixels = cast(Array, pixels)
    view = images[0].view
    arrays = cast(list[Array], [image.pixels for image in images])
    output = allocate_output(view, len(images))
    # The images of several sources have different views, which may still give the same arrays.
    views = {id(image.view): image.view for image in images}.values()
    if isinstance(output, np.ndarray) and len(set(map(_get_static_type, views))) == 1:
        return stack_arrays(arrays, output)
    return finalize_output(view, ArrayList(map(np.copy, arrays)))


def _decode_images(images: Sequence[EncodedImage], context: DecodeContext) -> Column:
    """Return the transformed pixels of `images`, which must all have the same view."""
    view = images[0].view
    files = BytesColumn.from_list([image.data for image in images])  # type: ignore[misc]
    crops = np.concatenate([image.crop_parameters for image in images])
    try:
        return ImageColumn(files, [view], context).resample_views({view.name: crops})[view.name]
    except RowError as error:
        image = images[error.row]
        raise DataError(error.message, *image.files.locate(image.index), error.kind) from None
