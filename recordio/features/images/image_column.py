"""Decodes one key's images once for each batch, and resamples them for each view."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from recordio.errors import DataError
from recordio.features.columns.containers import ArrayList, BytesColumn, Column, Ragged
from recordio.features.columns.errors import RowError
from recordio.features.columns.indexing import make_row_lookup
from recordio.features.images.base import BaseImageSpec
from recordio.features.images.batch_decoder import (
    MAX_GROUP_PIXELS,
    SMALL_IMAGE_AREA,
    ImageBatchDecoder,
)
from recordio.features.images.image import Image
from recordio.features.specs.arrays import DecodedSizeLimit, is_static_shape
from recordio.features.specs.base import DecodeContext
from recordio.imaging.errors import UnknownImageFormatError
from recordio.imaging.geometry import (
    FULL_SIZE_COLUMNS,
    IMAGE_SIZE_COLUMNS,
    OUTPUT_SIZE_COLUMNS,
    CropTable,
    SizeTable,
    get_output_size,
)
from recordio.imaging.resize import PixelBatch
from recordio.kernels.permutation import derive_seed, hash_integers
from recordio.types import Array, Element, ImageSize

# Receives the index of a batch's first image, and the batch.
_BatchConsumer: TypeAlias = Callable[[int, PixelBatch], None]

_IDENTITY_SPEC = Image()
_NO_SEEDS = np.empty(0, np.int64)
_MAX_PREALLOCATED_PIXELS = 1 << 26  # limits allocations that rely only on the sizes in headers


class ImageView(NamedTuple):
    """One output column. Several views can be made from the same stored images."""

    name: str
    spec: BaseImageSpec
    size: ImageSize | None  # of the spec or its reference image; None keeps the stored sizes
    needs_padding: bool = False
    reference_name: str | None = None  # the view whose crops this one uses
    random_view_index: int = 0  # distinguishes the random views of one key


class ImageColumn:
    """The images of one key in a batch, as files or arrays, with one or many in each record.

    `column` is the result of `BaseImageSpec.build_column`.
    """

    def __init__(self, column: Column, views: Sequence[ImageView], context: DecodeContext) -> None:
        self.views = views
        self._context = context
        self._ragged_column = column if isinstance(column, Ragged) else None
        images: Element = column.values if isinstance(column, Ragged) else column
        self._is_encoded = isinstance(images, BytesColumn)
        self.images: Element = images if self._is_encoded else _stack_small_images(images)
        if self._is_encoded:
            self._decoder = ImageBatchDecoder(images)

    @property
    def is_deferred(self) -> bool:
        """Whether the images are to remain encoded."""
        is_allowed = self._ragged_column is None or self._context.defers_clips
        return self._context.defers_images and self._is_encoded and is_allowed

    def group_by_record(self, values: Column) -> Column:
        """Return `values`, which has an item for each image, with a row for each record."""
        ragged = self._ragged_column
        return values if ragged is None else Ragged(values, ragged.offsets, ragged.present)

    def repeat_for_images(self, record_values: Array) -> Array:
        """Return `record_values` with each row repeated for each image of its record."""
        ragged = self._ragged_column
        return record_values if ragged is None else record_values.repeat(ragged.lengths, 0)

    def get_record_crops(self, crops: CropTable, view: ImageView) -> CropTable:
        """Return the crop of each record's first image, or a placeholder if it has no image."""
        ragged = self._ragged_column
        if ragged is None:
            return crops
        assert isinstance(view.spec, Image)
        placeholder_size = np.array([view.size or (1, 1)])
        placeholder = view.spec.compute_crop_parameters(placeholder_size, np.zeros(1, np.int64))
        first_indices = np.where(ragged.lengths > 0, ragged.offsets[:-1], -1)
        return np.concatenate((crops, placeholder))[first_indices]

    def decode_all(self) -> Column:
        """Replace the files with their uncropped pixels, and return those as a column."""
        if self._is_encoded:
            arrays = ArrayList([None] * len(self.images))
            size_limit = DecodedSizeLimit(self.images)

            def store_batch(start: int, batch: PixelBatch) -> None:
                images = batch.list_images()
                arrays[start : start + batch.image_count] = images
                size_limit.consume_bytes(start, sum(image.nbytes for image in images))

            self._process_batches([], store_batch)
            self.images = _stack_small_images(arrays)
            self._is_encoded = False
        return self.group_by_record(self.images)

    def read_sizes(self, must_be_valid: bool = True) -> SizeTable:
        """Return the size of each image.

        Unless `must_be_valid`, an invalid header of a deferred file raises only on decoding.
        """
        if isinstance(self.images, np.ndarray):
            return np.broadcast_to(self.images.shape[1:3], (len(self.images), 2))
        if not self._is_encoded:
            return np.array([array.shape[:2] for array in self.images], np.int64).reshape(-1, 2)
        sizes, errors = self._decoder.read_sizes()
        if errors and (must_be_valid or not self.is_deferred):
            index = min(errors)
            raise self._build_row_error(index, errors[index])
        return sizes

    def compute_crop_parameters(self, view: ImageView, sizes: SizeTable) -> CropTable:
        """Return the crop of each image, for a `view` without a reference."""
        spec = view.spec if isinstance(view.spec, Image) else _IDENTITY_SPEC
        seeds = self.repeat_for_images(self._context.get_seeds()) if spec.is_random else _NO_SEEDS
        if view.random_view_index:  # Checkpoints depend on the string "view".
            seeds = hash_integers(derive_seed("view", view.random_view_index), seeds)
        return spec.compute_crop_parameters(sizes, seeds)

    def resample_views(self, crops_by_view: Mapping[str, CropTable]) -> dict[str, Column]:
        """Return the column of each view, given its crop for each image."""
        views = self.views
        view_crops = [(view, crops_by_view[view.name]) for view in views]
        outputs = [_allocate_for_crops(view, crops) for view, crops in view_crops]
        size_limit = DecodedSizeLimit(self.images) if self._is_encoded else None
        owns_pixels = self._is_encoded and len(views) == 1

        def resample_batch(start: int, batch: PixelBatch) -> None:
            indices = slice(start, start + batch.image_count)
            for view_index, (view, crops) in enumerate(view_crops):
                output = outputs[view_index]
                if isinstance(output, np.ndarray):
                    _resample_view(view, batch, crops[indices], output[indices])
                    continue
                images = _resample_to_new_arrays(view, batch, crops[indices], owns_pixels)
                if batch.image_count == len(output) and isinstance(images, np.ndarray):
                    outputs[view_index] = images
                else:
                    output[indices] = images
                if size_limit and not view.size:
                    size_limit.consume_bytes(start, sum(image.nbytes for image in images))

        self._process_batches([(view.spec, crops) for view, crops in view_crops], resample_batch)
        return {
            view.name: self.group_by_record(finalize_output(view, output))
            for view, output in zip(views, outputs, strict=True)
        }

    def _process_batches(
        self, view_crops: list[tuple[BaseImageSpec, CropTable]], consumer: _BatchConsumer
    ) -> None:
        """Decode all images, and pass them to `consumer` in batches, possibly in parallel."""
        if self._is_encoded:
            group_offsets = self._decoder.plan_groups(view_crops)
        else:
            group_offsets = _group_arrays(self.images)
        # All views share one decoding, so it must keep the high bit depth if any of them needs it.
        high_bit_depth_specs = (view.spec for view in self.views if view.spec.dtype != "uint8")
        decoding_spec = next(high_bit_depth_specs, self.views[0].spec)

        def process_group(group_index: int) -> None:
            start, stop = group_offsets[group_index : group_index + 2]
            if not self._is_encoded:
                self._call_consumer(
                    consumer, start, PixelBatch.from_arrays(self.images[start:stop])
                )
                return
            for indices, batch in self._decoder.decode(start, stop, decoding_spec):
                if batch:
                    self._call_consumer(consumer, indices.start, batch)
                else:
                    self._process_fallback_files(decoding_spec, indices, consumer)

        self._context.parallel_for(process_group, len(group_offsets) - 1)

    def _process_fallback_files(
        self, spec: BaseImageSpec, indices: range, consumer: _BatchConsumer
    ) -> None:
        """Decode the files `indices` one at a time, and pass their pixels to `consumer`."""
        arrays = ArrayList()
        decode_error = None
        try:
            arrays.extend(spec.decode_file(self.images.view(index)) for index in indices)
        except DataError as error:
            # Raised last, because `consumer` may still reject an earlier image.
            decode_error = self._build_row_error(indices[len(arrays)], error)
        for start, stop in itertools.pairwise(_group_arrays(arrays)):
            self._call_consumer(
                consumer, indices[start], PixelBatch.from_arrays(arrays[start:stop])
            )
        if decode_error:
            raise decode_error

    def _call_consumer(self, consumer: _BatchConsumer, start: int, batch: PixelBatch) -> None:
        """Call `consumer`, and convert its errors to a `RowError` for the invalid record."""
        try:
            consumer(start, batch)
        except RowError as error:
            raise self._build_row_error(start, error) from None
        except DataError as error:
            if batch.image_count > 1:  # Retry each image, so that the invalid one raises.
                for index in range(batch.image_count):
                    self._call_consumer(consumer, start + index, batch.extract_image(index))
            raise self._build_row_error(start, error) from None

    def _build_row_error(self, image_index: int, error: DataError | RowError) -> RowError:
        ragged = self._ragged_column
        row = image_index if ragged is None else make_row_lookup(ragged.offsets)(image_index)
        message = error.message
        if isinstance(error, UnknownImageFormatError):
            message += " If these are raw pixels, pass raw=(height, width, channels)."
        if name := self.views[0].name:  # If the view has no name, the caller adds one.
            message = f"{name!r} {message}"
        return RowError(row, message, error.kind)


def _stack_small_images(images: Array | ArrayList) -> Array | ArrayList:
    """Return small images of one shape as one array, and any others unchanged."""
    if isinstance(images, ArrayList) and images and images[0].size <= 3 * SMALL_IMAGE_AREA:
        return images.stack_if_uniform()
    return images


def _group_arrays(arrays: Array | ArrayList) -> list[int]:
    """Return the offsets of groups of consecutive arrays with one dtype and channel count."""
    if isinstance(arrays, np.ndarray):
        return [0, len(arrays)] if len(arrays) else [0]
    offsets = [0]
    for _, similar_arrays in itertools.groupby(arrays, lambda array: (array.dtype, array.shape[2])):
        start = offsets[-1]
        stop = start + len([*similar_arrays])
        max_group_length = max(1, 8 * MAX_GROUP_PIXELS // arrays[start].size)
        offsets += [*range(start + max_group_length, stop, max_group_length), stop]
    return offsets


def _allocate_for_crops(view: ImageView, crops: CropTable) -> Array | ArrayList:
    """Return the output for `view`. Images that keep their sizes share an array if those match."""
    sizes = crops[:, OUTPUT_SIZE_COLUMNS]
    if not view.size and len(sizes) > 1 and (sizes == sizes[0]).all():
        if len(sizes) * sizes[0].prod() <= _MAX_PREALLOCATED_PIXELS:
            view = view._replace(size=get_output_size(crops))
    return allocate_output(view, len(crops))


def allocate_output(view: ImageView, image_count: int) -> Array | ArrayList:
    """Return an uninitialized array, or a list of None if the shape or dtype is not yet known."""
    if not view.size or not (shape := view.spec.get_output_shape(view.size)):
        return ArrayList([None] * image_count)
    values = view.spec.buffer_pool.allocate_array(image_count * math.prod(shape), view.spec.dtype)
    return values.reshape(image_count, *shape)


def finalize_output(view: ImageView, output: Array | ArrayList) -> Array | ArrayList:
    """Return `output` as the column type that `view` has in every batch.

    Masks with different bit depths are promoted to the largest.
    """
    if isinstance(output, np.ndarray):
        has_static_shape = view.size and view.spec.get_output_shape(view.size)
        if has_static_shape or _is_dense(view):
            return output
        return ArrayList(output) if view.spec.many else ArrayList.from_array(output)
    if not _is_dense(view):
        return output
    if output:
        return np.stack(output)
    channel_axis = () if view.spec.channels == 1 else (view.spec.channels or 0,)
    return np.empty((0, *(view.size or (0, 0)), *channel_axis), view.spec.dtype or np.uint8)


def _is_dense(view: ImageView) -> bool:
    """Return whether the column is one array, even if `allocate_output` cannot allocate it."""
    is_resized_mask = view.size is not None and not isinstance(view.spec, Image)
    has_static_input = is_static_shape(getattr(view.spec.array_spec, "shape", None))
    return is_resized_mask or (
        has_static_input and (view.size is not None or not view.reference_name)
    )


def _resample_to_new_arrays(
    view: ImageView, batch: PixelBatch, crops: CropTable, owns_pixels: bool
) -> Array | list[Array]:
    """Return the images of a view whose shape or dtype depends on the stored data.

    If `owns_pixels`, nothing else uses `batch`, so its arrays can be returned without a copy.
    """
    spec = view.spec
    is_identity = (
        type(spec) is Image
        and view.size is None
        and not (spec.flip or spec.channels_first or view.reference_name)
        and batch.dtype == spec.dtype == "uint8"
    )
    if owns_pixels and is_identity and all(array.flags.carray for array in batch.arrays):
        return batch.list_images()
    sizes = crops[:, OUTPUT_SIZE_COLUMNS]
    if (sizes == sizes[0]).all():
        return _resample_view(view, batch, crops, None)
    return [
        _resample_view(view, batch.extract_image(index), crops[index : index + 1], None)[0]
        for index in range(len(crops))
    ]


def _resample_view(
    view: ImageView, batch: PixelBatch, crops: CropTable, output: Array | None
) -> Array:
    if view.reference_name is not None:
        _check_aspect_ratios(batch.locations[:, FULL_SIZE_COLUMNS], crops, view.reference_name)
    return view.spec.resample_batch(batch, crops, view.needs_padding, output)


def _check_aspect_ratios(sizes: SizeTable, reference_crops: CropTable, reference_name: str) -> None:
    """Raise `DataError` unless each image has the aspect ratio of its reference image.

    The message describes the first image, because `_call_consumer` retries them one at a time.
    """
    reference_sizes = reference_crops[:, IMAGE_SIZE_COLUMNS]
    differences = abs(sizes[:, 0] * reference_sizes[:, 1] - sizes[:, 1] * reference_sizes[:, 0])
    tolerances = np.maximum(sizes, reference_sizes).sum(1)  # Each side may have been rounded.
    if (differences > tolerances).any():
        height, width = sizes[0]
        reference_height, reference_width = reference_sizes[0]
        raise DataError(
            f"is {width} x {height}, and {reference_name!r} is {reference_width} x "
            f"{reference_height}. They cannot be aligned, because their aspect ratios differ.",
            kind="image",
        )
