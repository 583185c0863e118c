"""Decodes a column of image files in groups of consecutive files with the same format."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from recordio.errors import DataError
from recordio.features.columns.containers import BytesColumn
from recordio.features.images.base import BaseImageSpec
from recordio.imaging.codec import convert_channels
from recordio.imaging.geometry import CropTable, SizeTable
from recordio.imaging.header import read_decoded_size
from recordio.imaging.jpeg import decode_jpeg_group
from recordio.imaging.png import decode_png_group
from recordio.imaging.resize import PixelBatch
from recordio.kernels.images import crop_geometry, image_headers
from recordio.types import Element

SMALL_IMAGE_AREA = 128 * 128  # Images up to this area are always decoded completely.
# Large enough to amortize Python's overhead, and small enough to stay in the CPU cache.
MAX_GROUP_PIXELS = 1 << 21
# The JPEG decoder downscales cheaply, but with its own filter, so it must stop at this multiple of
# the output size. Specs with `resize` or bicubic interpolation, which are typical of evaluation,
# use a larger multiple to reproduce the preprocessing of pretrained models.
_MIN_OVERSAMPLING = 1.5
_MIN_OVERSAMPLING_FOR_EVALUATION = 3.0
_MAX_DOWNSCALE_FACTOR = 8
_HEADER_SIZE_COLUMNS = slice(image_headers.WIDTH + 1)  # height and width


class ImageBatchDecoder:
    """Decodes the files of `column`. After `plan_groups`, threads may decode different groups."""

    def __init__(self, column: BytesColumn) -> None:
        self._column = column
        self._offsets = np.ascontiguousarray(column.offsets)
        self._headers = np.zeros((len(column), image_headers.HEADER_COLUMN_COUNT), np.int64)
        self._other_format_count = image_headers.read_image_headers(
            column.data, self._offsets, self._headers
        )
        self._locations = np.empty((len(column), crop_geometry.LOCATION_COLUMN_COUNT), np.int64)

    def read_sizes(self) -> tuple[SizeTable, dict[int, DataError]]:
        """Return the size of each image, and the errors by index. An invalid file gets (1, 1)."""
        sizes = self._headers[:, _HEADER_SIZE_COLUMNS].copy()
        errors: dict[int, DataError] = {}
        if not self._other_format_count:
            return sizes, errors
        for index in np.flatnonzero(sizes[:, 0] == 0).tolist():
            try:
                size = read_decoded_size(self._column.view(index))
                sizes[index] = self._headers[index, _HEADER_SIZE_COLUMNS] = size
            except DataError as error:
                sizes[index] = 1
                errors[index] = error
        return sizes, errors

    def plan_groups(self, view_crops: list[tuple[Element, CropTable]]) -> list[int]:
        """Return the offsets of the groups, given the spec and the crops of each view.

        Only the rows and the resolution that some view needs are decoded. If `view_crops` is empty,
        the images are decoded completely.
        """
        # For each image: the number of rows to decode, and the largest allowed downscale factor.
        requirements = np.empty((len(self._headers) if view_crops else 0, 2), np.int64)
        requirements[:] = 0, _MAX_DOWNSCALE_FACTOR
        for spec, crops in view_crops:
            interpolation = getattr(spec, "interpolation", "nearest")
            if interpolation == "nearest":
                min_oversampling = 0.0  # forbids downscaling
            elif interpolation == "bicubic" or spec.resize:
                min_oversampling = _MIN_OVERSAMPLING_FOR_EVALUATION
            else:
                min_oversampling = _MIN_OVERSAMPLING
            image_headers.update_decode_requirements(
                self._headers, crops, min_oversampling, requirements
            )
        offsets = np.empty(len(self._headers) + 1, np.int64)
        group_count = image_headers.plan_decode_groups(
            self._headers,
            requirements,
            SMALL_IMAGE_AREA,
            MAX_GROUP_PIXELS,
            self._locations,
            offsets,
        )
        return offsets[: group_count + 1].tolist()  # type: ignore[no-any-return]

    def decode(
        self, start: int, stop: int, spec: BaseImageSpec
    ) -> Iterator[tuple[range, PixelBatch | None]]:
        """Yield consecutive index ranges that cover the group `start:stop`, with their pixels.

        Unsupported and corrupt files have None, and the caller passes them to `spec.decode_file`.
        """
        _, _, format_code, stored_channels, bytes_per_sample, _ = self._headers[start].tolist()
        channels = spec.get_fast_path_channels(format_code, stored_channels)
        if not channels or bytes_per_sample != 1:
            yield range(start, stop), None
            return
        data = self._column.data
        offsets = self._offsets[start : stop + 1]
        locations = self._locations[start:stop]
        if format_code == image_headers.JPEG:
            patched_data = np.empty(offsets[-1] - offsets[0], np.uint8)
            is_height_reduced = np.empty(len(locations), np.uint8)
            image_headers.reduce_jpeg_heights(
                data, offsets, self._headers[start:stop], locations, patched_data, is_height_reduced
            )
            pixels, errors = decode_jpeg_group(
                patched_data, offsets - offsets[0], locations, channels, is_height_reduced
            )
            fallback_indices = list(errors)
        else:
            pixels, fallback_indices = decode_png_group(data, offsets, locations, stored_channels)
            pixels = convert_channels(pixels, channels)
        next_index = 0  # like `fallback_indices`, relative to `start`
        for index in fallback_indices:
            if next_index < index:
                batch = PixelBatch([pixels], locations[next_index:index])
                yield range(start + next_index, start + index), batch
            yield range(start + index, start + index + 1), None
            next_index = index + 1
        if start + next_index < stop:
            yield range(start + next_index, stop), PixelBatch([pixels], locations[next_index:])
