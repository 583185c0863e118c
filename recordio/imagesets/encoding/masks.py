"""Pairs images with segmentation masks, and encodes masks without changing their class IDs."""

from __future__ import annotations

import numpy as np

from recordio.concurrency.thread_pool import map_in_order, resolve_thread_count
from recordio.errors import DataError, StorageError
from recordio.features.images.mask import Mask, decode_mask_values, drop_redundant_channels
from recordio.formatting import format_option
from recordio.imagesets.core.image_set import (
    SEGMENTATION_MASK_KEY,
    ImageFile,
    ImageProblem,
    ImageSet,
)
from recordio.imagesets.core.name_patterns import get_mask_pairing_stem
from recordio.imagesets.files.path_matching import SidecarMatcher
from recordio.imaging import codec, png
from recordio.imaging.header import read_image_header
from recordio.imaging.orientation import apply_exif_orientation
from recordio.imaging.resize import resize_image
from recordio.types import Array, ImageSize, Json

_DEFAULT_MASK_FORMAT = 1, "uint8"  # channels, dtype


def add_masks(images: ImageSet, masks: list[ImageFile], mask_source: str) -> None:
    """Attach its mask to each image. An image without exactly one is moved to `images.problems`.

    `mask_source` describes the location of the masks, for reports.
    """
    masks_by_name = {mask.name: mask for mask in masks}
    matcher = SidecarMatcher(masks_by_name, get_mask_pairing_stem)
    matches = matcher.match_images(file.name for file in images.files)
    paired_files = []
    for file, mask_names in zip(images.files, matches, strict=True):
        if len(mask_names) == 1:
            fields = file.fields | {SEGMENTATION_MASK_KEY: masks_by_name[mask_names[0]]}
            paired_files.append(file._replace(fields=fields))
        elif mask_names:
            message = f"has two masks, {mask_names[0]!r} and {mask_names[1]!r}."
            images.problems.append(ImageProblem(file.name, message))
        else:
            images.problems.append(ImageProblem(file.name, f"has no mask in {mask_source}."))
    images.files = paired_files
    images.columns[SEGMENTATION_MASK_KEY] = Mask()
    images.detected_format["masks"] = mask_source


def resolve_mask_spec(images: ImageSet) -> None:
    """Set the spec of the masks to the largest channel count and bit depth among them.

    All masks are stored with one depth, because TensorFlow scales 8-bit values to decode 16 bits.
    """

    def read_mask_format(file: ImageFile) -> tuple[int, str]:
        try:
            data = images.read_file(file.fields[SEGMENTATION_MASK_KEY])
            header = png.read_png_header(data)
            if (
                header
                and header.bit_depth <= 8
                and header.color_type in (png.GRAYSCALE, png.PALETTE)
            ):
                return _DEFAULT_MASK_FORMAT
            ids = _decode_mask_file(data)
            return ids.shape[2], ids.dtype.name
        except (DataError, StorageError):  # reported when the image is converted
            return _DEFAULT_MASK_FORMAT

    mask_formats = set(map_in_order(read_mask_format, images.files, resolve_thread_count(None)))
    max_channels = max((channels for channels, _ in mask_formats), default=1)
    is_16bit = any(dtype == "uint16" for _, dtype in mask_formats)
    spec = Mask(channels=max_channels, dtype="uint16" if is_16bit else None)
    images.columns[SEGMENTATION_MASK_KEY] = spec
    if max_channels > 1:
        images.notes.append(
            "The masks contain colors and not class IDs, so they are stored as RGB."
        )


def _decode_mask_file(data: bytes) -> Array:
    """Return the palette indices, gray levels or colors, as uint8 or uint16."""
    ids = drop_redundant_channels(decode_mask_values(data))
    header = read_image_header(data)
    if not header.multiband_image:
        ids = apply_exif_orientation(ids, header.pending_orientation)
    if ids.dtype in (np.uint8, np.uint16):
        return ids
    with np.errstate(invalid="ignore"):
        uint16_ids = ids.astype(np.uint16)
        if not np.array_equal(uint16_ids, ids):
            raise DataError("has values that are not integers from 0 to 65535.", kind="image")
    return uint16_ids


def transcode_mask(data: bytes, spec: Mask, original_size: ImageSize, size: ImageSize) -> bytes:
    """Return the mask file `data` as a PNG of `size`. It must match the image's `original_size`.

    The PNG has no palette, because TensorFlow would decode palette indices to their colors.
    """
    ids = _decode_mask_file(data)
    if ids.shape[:2] != original_size:
        height, width = original_size
        message = f"is {ids.shape[1]} x {ids.shape[0]}, but its image is {width} x {height}."
        raise DataError(message, kind="image")
    header = png.read_png_header(data)
    bit_depth = 8 * np.dtype(spec.dtype or "uint8").itemsize
    has_output_format = (
        header and header.color_type == png.GRAYSCALE and header.bit_depth == bit_depth
    )
    if has_output_format and size == original_size and b"eXIf" not in data:
        return data
    return spec.encode(resize_image(ids, size, "nearest"))


def encode_object_masks(
    segmentations: list[Json], is_normalized: bool, original_size: ImageSize, size: ImageSize
) -> list[bytes]:
    """Return a PNG of zeros and ones for each segmentation, rasterized as COCO's evaluation does.

    `is_normalized` means that polygon coordinates are fractions of the image's width and height.
    """
    files = []
    try:
        for segmentation in segmentations:
            if isinstance(segmentation, dict):
                mask = _decode_run_lengths(segmentation, *original_size)
            else:
                mask = _rasterize_polygons(segmentation, is_normalized, *original_size)
            resized_mask = np.ascontiguousarray(resize_image(mask, size, "nearest"))
            files.append(codec.encode_image(resized_mask))
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise DataError(
            f"has an invalid segmentation: {error}. To omit all object masks, pass "
            f"{format_option('masks', 'none')}.",
            kind="image",
        ) from None
    return files


def _decode_run_lengths(segmentation: dict[str, Json], height: int, width: int) -> Array:
    from pycocotools import mask as coco_mask

    counts = segmentation["counts"]
    is_compressed = isinstance(counts, str)
    has_valid_counts = is_compressed or (sum(counts) == height * width and min(counts) >= 0)
    if list(segmentation["size"]) != [height, width] or not has_valid_counts:
        raise ValueError(f"its run lengths do not match the image size, {width} x {height}")
    if not is_compressed:
        segmentation = coco_mask.frPyObjects(segmentation, height, width)
    return np.asarray(coco_mask.decode(segmentation))


def _rasterize_polygons(segmentation: Json, is_normalized: bool, height: int, width: int) -> Array:
    """Return the union of one polygon or a list of polygons, each a flat list of x, y pairs."""
    from pycocotools import mask as coco_mask

    is_single_polygon = segmentation and not isinstance(segmentation[0], list)
    coordinate_lists = [segmentation] if is_single_polygon else segmentation or []
    scale = (width, height) if is_normalized else (1, 1)
    polygons = [
        np.reshape(coordinates, (-1, 2)).astype(float) * scale
        for coordinates in coordinate_lists
        if len(coordinates) >= 6
    ]
    if not all((np.abs(polygon) <= 4 * (height + width)).all() for polygon in polygons):
        raise ValueError("a polygon is far outside the image")
    if not polygons:
        return np.zeros((height, width), np.uint8)
    flat_polygons = [polygon.ravel().tolist() for polygon in polygons]
    encoded_masks = coco_mask.frPyObjects(flat_polygons, height, width)
    return np.asarray(coco_mask.decode(coco_mask.merge(encoded_masks)))
