"""Kernels that crop, resize, flip and normalize decoded images, directly into a batch.

`locations` locates each image in one of the arrays at `addresses`; see `crop_geometry`. The decoded
size differs from the size in `crops` if the decoder downscaled the image, or if the crop was
computed for a reference image. Padding in the output is not written.
"""

from __future__ import annotations

import math

from recordio.kernels.compiler.intrinsics import (
    copy_bytes,
    load_as_float,
    load_item,
    load_u8,
    load_u32,
    store_from_float,
    store_u8,
    store_u32,
    store_weighted_sum,
    view_bytes,
    view_floats,
)
from recordio.kernels.compiler.jit import inline_function, kernel
from recordio.kernels.images.crop_geometry import (
    ARRAY_INDEX,
    CROP_BOTTOM,
    CROP_LEFT,
    CROP_RIGHT,
    CROP_TOP,
    DOWNSCALE_FACTOR,
    FIRST_PIXEL,
    FULL_HEIGHT,
    FULL_WIDTH,
    IMAGE_HEIGHT,
    IMAGE_WIDTH,
    IS_FLIPPED,
    OFFSET_X,
    OFFSET_Y,
    OUTPUT_HEIGHT,
    OUTPUT_WIDTH,
    ROW_COUNT,
    ROW_STRIDE,
    SCALED_HEIGHT,
    SCALED_WIDTH,
    CropTable,
    LocationTable,
)
from recordio.types import Array, Buffer, Bytes, Doubles, Floats, Ints

# Enough taps for bilinear downscaling by 2. The loop for this constant count is unrolled.
_MIN_TAP_COUNT = 4
_VECTOR_LENGTH = 4  # of `store_weighted_sum`


@kernel
def are_unscaled(locations: LocationTable, crops: CropTable) -> bool:
    """Return whether no crop is resized. Copying its pixels is faster, and does not spread NaNs."""
    for image in range(len(crops)):
        crop, location = crops[image], locations[image]
        if (
            crop[CROP_RIGHT] - crop[CROP_LEFT] != crop[SCALED_WIDTH]
            or crop[CROP_BOTTOM] - crop[CROP_TOP] != crop[SCALED_HEIGHT]
            or crop[IMAGE_HEIGHT] * location[DOWNSCALE_FACTOR] != location[FULL_HEIGHT]
            or crop[IMAGE_WIDTH] * location[DOWNSCALE_FACTOR] != location[FULL_WIDTH]
        ):
            return False
    return True


@kernel
def resize_uint8(
    addresses: Ints, locations: LocationTable, channel_count: int, crops: CropTable,
    is_bicubic: bool, output: Buffer, scratch_buffer: Floats, column_starts: Ints,
) -> int:  # fmt: skip
    """Crop and resize each image with an antialiasing filter, as Pillow does.

    `column_starts` is scratch space with one item for each output column. Return 0, or the required
    length of `scratch_buffer` if it is too short.
    """
    for image in range(len(crops)):
        address, value_count = _locate_pixels(addresses, locations[image], channel_count, 1)
        pixels, crop = view_bytes(address, value_count), crops[image]
        required_length = _resize_image(
            pixels, locations[image], channel_count, crop, is_bicubic, output, image,
            scratch_buffer, column_starts,
        )  # fmt: skip
        if required_length:
            return required_length
    return 0


@kernel
def resize_float32(
    addresses: Ints, locations: LocationTable, channel_count: int, crops: CropTable,
    is_bicubic: bool, output: Floats, scratch_buffer: Floats, column_starts: Ints,
) -> int:  # fmt: skip
    """Resize float32 images, with the same arguments and result as `resize_uint8`."""
    for image in range(len(crops)):
        address, value_count = _locate_pixels(addresses, locations[image], channel_count, 4)
        pixels, crop = view_floats(address, value_count), crops[image]
        required_length = _resize_image(
            pixels, locations[image], channel_count, crop, is_bicubic, output, image,
            scratch_buffer, column_starts,
        )  # fmt: skip
        if required_length:
            return required_length
    return 0


@kernel
def resize_nearest(
    addresses: Ints, locations: LocationTable, pixel_size: int, crops: CropTable, output: Buffer,
    column_starts: Ints,
) -> None:  # fmt: skip
    """Crop and resize each image by copying the nearest pixel, so that no new value is created.

    A pixel is `pixel_size` bytes of any dtype. `column_starts` is as for `resize_uint8`.
    """
    for image in range(len(crops)):
        crop, location = crops[image], locations[image]
        address, size = _locate_pixels(addresses, location, pixel_size, 1)
        pixels = view_bytes(address, size)
        row_size = location[ROW_STRIDE] * pixel_size
        left, top, right, bottom = _get_source_box(crop, location)
        x0, y0, x1, y1 = _get_target_box(crop)
        scaled_width, scaled_height = crop[SCALED_WIDTH], crop[SCALED_HEIGHT]
        column_count = x1 - x0
        if column_count <= 0:
            continue
        is_contiguous = right - left == scaled_width and left == int(left)
        for x in range(1 if is_contiguous else column_count):
            column = _find_nearest_pixel(left, right, scaled_width, _to_scaled_column(crop, x0 + x))
            column_starts[x] = column * pixel_size
        first_target_pixel = image * crop[OUTPUT_HEIGHT] * crop[OUTPUT_WIDTH] + x0
        # Loaded before the loop, because the compiler must assume that stores may alias them.
        first_column_start = load_item(column_starts, 0)
        is_flipped = crop[IS_FLIPPED]
        offset_y = crop[OFFSET_Y]
        output_width = crop[OUTPUT_WIDTH]
        for y in range(y0, y1):
            if bottom - top == scaled_height:
                source_row = int(top) + (y - offset_y)
            else:
                source_row = _find_nearest_pixel(top, bottom, scaled_height, y - offset_y)
            source = source_row * row_size
            target = (first_target_pixel + y * output_width) * pixel_size
            if is_contiguous and not is_flipped:
                size = column_count * pixel_size
                copy_bytes(output, target, pixels, source + first_column_start, size)
            elif is_contiguous and pixel_size == 3:
                _copy_reversed_rgb(
                    output, target, pixels, source + first_column_start, column_count
                )
            elif is_contiguous:
                source += first_column_start
                _copy_reversed(output, target, pixels, source, column_count, pixel_size)
            elif pixel_size == 1:
                for x in range(column_count):
                    value = load_u8(pixels, source + load_item(column_starts, x))
                    store_u8(output, target + x, value)
            else:
                for x in range(column_count):
                    pixel_start = source + load_item(column_starts, x)
                    copy_bytes(output, target + x * pixel_size, pixels, pixel_start, pixel_size)


@kernel
def normalize_interleaved(pixels: Bytes, scales: Doubles, biases: Doubles, output: Floats) -> None:
    """Store `value * scale + bias`. `scales` and `biases` cover one row of an image."""
    for start in range(0, len(pixels), len(scales)):
        for i in range(len(scales)):
            value = load_as_float(pixels, start + i)
            store_from_float(output, start + i, value * scales[i] + biases[i])


@kernel
def normalize_planar(
    pixels: Bytes, area: int, scales: Doubles, biases: Doubles, output: Floats
) -> None:
    """Normalize interleaved RGB images of `area` pixels, and store them channels first."""
    for plane in range(len(pixels) // area):
        channel = plane % 3
        source = (plane - channel) * area + channel
        scale, bias = scales[channel], biases[channel]
        for i in range(area):
            value = load_as_float(pixels, source + 3 * i)
            store_from_float(output, plane * area + i, value * scale + bias)


@inline_function
def _resize_image(
    pixels: Array, location: Ints, channel_count: int, crop: Ints, is_bicubic: bool, output: Array,
    image: int, scratch_buffer: Floats, column_starts: Ints,
) -> int:  # fmt: skip
    """Resize one image with a separable filter. Return 0, or the required scratch length."""
    row_count = location[ROW_COUNT]
    row_length = location[ROW_STRIDE] * channel_count
    left, top, right, bottom = _get_source_box(crop, location)
    x0, y0, x1, y1 = _get_target_box(crop)
    scaled_width, scaled_height = crop[SCALED_WIDTH], crop[SCALED_HEIGHT]
    column_count = x1 - x0
    if column_count <= 0:
        return 0
    filter_width = 4 if is_bicubic else 2
    x_tap_count = max(math.ceil(filter_width * (right - left) / scaled_width), _MIN_TAP_COUNT)
    y_tap_count = math.ceil(filter_width * max((bottom - top) / scaled_height, 1)) + 1

    # Divide the scratch buffer. Both rows are padded, since vector accesses can pass their ends.
    output_row_length = column_count * channel_count
    output_row_start = row_length + x_tap_count * channel_count + _VECTOR_LENGTH
    x_weights_start = output_row_start + output_row_length + _VECTOR_LENGTH
    y_weights_start = x_weights_start + column_count * x_tap_count
    if y_weights_start + y_tap_count > len(scratch_buffer):
        return int(y_weights_start + y_tap_count)
    blended_row = scratch_buffer[:output_row_start]
    output_row = scratch_buffer[output_row_start:x_weights_start]
    x_weights = scratch_buffer[x_weights_start:y_weights_start]
    y_weights = scratch_buffer[y_weights_start:]
    for i in range(output_row_start):
        blended_row[i] = 0

    for x in range(column_count):
        column = _to_scaled_column(crop, x0 + x)
        first_pixel = _compute_weights(
            x_weights, x * x_tap_count, x_tap_count, left, right, scaled_width, column, is_bicubic
        )
        column_starts[x] = first_pixel * channel_count
    # The span of each source row that the horizontal filter reads.
    span_start = min(column_starts[0], column_starts[column_count - 1])
    span_end = max(column_starts[0], column_starts[column_count - 1]) + x_tap_count * channel_count
    span_length = min(math.ceil(right) * channel_count, row_length, span_end) - span_start
    first_target_pixel = image * crop[OUTPUT_HEIGHT] * crop[OUTPUT_WIDTH] + x0

    for y in range(y0, y1):
        # Filter vertically first: whole rows vectorize well, and fewer rows remain for the second
        # filter. Each iteration adds two source rows.
        first_row = _compute_weights(
            y_weights, 0, y_tap_count, top, bottom, scaled_height, y - crop[OFFSET_Y], is_bicubic
        )
        for tap in range(0, y_tap_count - 1, 2):
            upper_weight, lower_weight = y_weights[tap], y_weights[tap + 1]
            upper_start = span_start + min(first_row + tap, row_count - 1) * row_length
            lower_start = span_start + min(first_row + tap + 1, row_count - 1) * row_length
            if tap == 0:
                for i in range(span_length):
                    upper = load_as_float(pixels, upper_start + i)
                    lower = load_as_float(pixels, lower_start + i)
                    blended_row[i] = upper_weight * upper + lower_weight * lower
            elif upper_weight != 0 or lower_weight != 0:
                for i in range(span_length):
                    upper = load_as_float(pixels, upper_start + i)
                    lower = load_as_float(pixels, lower_start + i)
                    blended_row[i] += upper_weight * upper + lower_weight * lower

        # Filter horizontally, four channels at a time.
        if x_tap_count == _MIN_TAP_COUNT and channel_count <= _VECTOR_LENGTH:
            for x in range(column_count):
                target = x * channel_count
                source = load_item(column_starts, x) - span_start
                store_weighted_sum(
                    output_row, target, blended_row, source, channel_count,
                    x_weights, x * x_tap_count, _MIN_TAP_COUNT,
                )  # fmt: skip
        else:
            for x in range(column_count):
                target = x * channel_count
                source = load_item(column_starts, x) - span_start
                for channel in range(0, channel_count, _VECTOR_LENGTH):
                    store_weighted_sum(
                        output_row, target + channel, blended_row, source + channel, channel_count,
                        x_weights, x * x_tap_count, x_tap_count,
                    )  # fmt: skip
        target = (first_target_pixel + y * crop[OUTPUT_WIDTH]) * channel_count
        for i in range(output_row_length):
            store_from_float(output, target + i, load_as_float(output_row, i))
    return 0


@inline_function
def _compute_weights(
    weights: Floats, weight_index: int, tap_count: int, box_start: float, box_end: float,
    scaled_size: int, scaled_index: int, is_bicubic: bool,
) -> int:  # fmt: skip
    """Store the normalized filter weights of one output pixel on one axis, from `weight_index` on.

    The source range from `box_start` to `box_end` is resized to `scaled_size` pixels, of which this
    is `scaled_index`. Return the source pixel that the first weight applies to.
    """
    scale = (box_end - box_start) / scaled_size
    center = box_start + (scaled_index + 0.5) * scale
    filter_scale = max(scale, 1.0)
    first_pixel = max(int(center - filter_scale * (1 + is_bicubic) + 0.5), int(box_start))
    total = 0.0
    for tap in range(tap_count):
        distance = abs(first_pixel + tap + 0.5 - center) / filter_scale
        weight = _compute_filter(distance, is_bicubic) if first_pixel + tap < box_end else 0.0
        weights[weight_index + tap] = weight
        total += weight
    for tap in range(tap_count):
        weights[weight_index + tap] /= total
    return first_pixel


@inline_function
def _compute_filter(distance: float, is_bicubic: bool) -> float:
    """Evaluate Pillow's filter at `distance`: a triangle, or Keys' cubic with a = -0.5."""
    if not is_bicubic:
        return max(1 - distance, 0.0)
    if distance < 1:
        return (1.5 * distance - 2.5) * distance * distance + 1
    return ((-0.5 * distance + 2.5) * distance - 4) * distance + 2 if distance < 2 else 0.0


@inline_function
def _find_nearest_pixel(
    box_start: float, box_end: float, scaled_size: int, scaled_index: int
) -> int:
    """Return the source pixel under the center of a scaled pixel, on one axis."""
    center = box_start + (2 * scaled_index + 1) * (box_end - box_start) / (2 * scaled_size)
    return min(int(center), math.ceil(box_end) - 1)


@inline_function
def _locate_pixels(
    addresses: Ints, location: Ints, values_per_pixel: int, value_size: int
) -> tuple[int, int]:
    """Return the address of a decoded image, and its number of values."""
    array_address = addresses[location[ARRAY_INDEX]]
    address = array_address + location[FIRST_PIXEL] * values_per_pixel * value_size
    return address, location[ROW_COUNT] * location[ROW_STRIDE] * values_per_pixel


@inline_function
def _get_source_box(crop: Ints, location: Ints) -> tuple[float, float, float, float]:
    """Return (left, top, right, bottom) of the crop box, in the decoded image's coordinates."""
    decoded_height = location[FULL_HEIGHT] / location[DOWNSCALE_FACTOR]
    decoded_width = location[FULL_WIDTH] / location[DOWNSCALE_FACTOR]
    scale_y, scale_x = decoded_height / crop[IMAGE_HEIGHT], decoded_width / crop[IMAGE_WIDTH]
    right = min(crop[CROP_RIGHT] * scale_x, decoded_width)
    bottom = min(crop[CROP_BOTTOM] * scale_y, decoded_height)
    return crop[CROP_LEFT] * scale_x, crop[CROP_TOP] * scale_y, right, bottom


@inline_function
def _get_target_box(crop: Ints) -> tuple[int, int, int, int]:
    """Return (left, top, right, bottom) of the part of the output that is not padding."""
    right = min(crop[OFFSET_X] + crop[SCALED_WIDTH], crop[OUTPUT_WIDTH])
    bottom = min(crop[OFFSET_Y] + crop[SCALED_HEIGHT], crop[OUTPUT_HEIGHT])
    return max(crop[OFFSET_X], 0), max(crop[OFFSET_Y], 0), right, bottom


@inline_function
def _to_scaled_column(crop: Ints, x: int) -> int:
    """Return the column of the scaled, unflipped box that appears in output column `x`."""
    column: int = x - crop[OFFSET_X]
    return crop[SCALED_WIDTH] - 1 - column if crop[IS_FLIPPED] else column


@inline_function
def _copy_reversed(
    output: Buffer, target: int, pixels: Bytes, source: int, pixel_count: int, pixel_size: int
) -> None:
    """Copy `pixel_count` pixels, reading leftward from `source` and writing rightward."""
    for x in range(pixel_count):
        for i in range(pixel_size):
            value = load_u8(pixels, source - x * pixel_size + i)
            store_u8(output, target + x * pixel_size + i, value)


@inline_function
def _copy_reversed_rgb(
    output: Buffer, target: int, pixels: Bytes, source: int, pixel_count: int
) -> None:
    """Copy like `_copy_reversed`, with 4-byte accesses whose last byte the next pixel overwrites.

    The first and last pixels are copied byte by byte, so that no access is out of bounds.
    """
    _copy_reversed(output, target, pixels, source, 1, 3)
    for x in range(1, pixel_count - 1):
        store_u32(output, target + 3 * x, load_u32(pixels, source - 3 * x))
    last = 3 * (pixel_count - 1)
    _copy_reversed(output, target + last, pixels, source - last, 1, 3)
