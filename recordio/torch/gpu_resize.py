"""Crops, resizes and flips a batch of decoded images on the device, with the filters of the CPU.

One gather extracts all crops, and two matrix products resample them: one for each axis.
"""

import torch

from recordio.features.images.image import Image
from recordio.kernels.images.crop_geometry import (
    CROP_BOTTOM,
    CROP_LEFT,
    CROP_RIGHT,
    CROP_TOP,
    IMAGE_HEIGHT,
    IMAGE_WIDTH,
    IS_FLIPPED,
    OFFSET_X,
    OFFSET_Y,
    SCALED_HEIGHT,
    SCALED_WIDTH,
)
from recordio.types import IntTable

# The bits of a JPEG's sampling factors that are set if its chroma is subsampled along an axis.
_VERTICAL_SUBSAMPLING = 0x02
_HORIZONTAL_SUBSAMPLING = 0x20


def crop_and_resize(
    images: list[torch.Tensor],
    host_parameters: IntTable,
    device_parameters: torch.Tensor,
    spec: Image,
    subsampling: torch.Tensor | None,
) -> torch.Tensor:
    """Return unrounded pixels of the shape (images, channels, height, width), in `spec.size`.

    images: uint8 tensors of the shape (channels, height, width).
    host_parameters: the crop parameters of each image. Shapes are computed from this copy, so that
        the host never waits for the device.
    device_parameters: the same table on the device.
    subsampling: the sampling factors of each JPEG if the decoder replicated its chroma, which is
        then interpolated here. Otherwise None.
    """
    device = device_parameters.device
    columns = device_parameters.T
    max_height = int((host_parameters[:, CROP_BOTTOM] - host_parameters[:, CROP_TOP]).max())
    max_width = int((host_parameters[:, CROP_RIGHT] - host_parameters[:, CROP_LEFT]).max())
    crop_heights = columns[CROP_BOTTOM] - columns[CROP_TOP]
    crop_widths = columns[CROP_RIGHT] - columns[CROP_LEFT]

    # The coordinates of the output rows and columns in each scaled crop.
    y = torch.arange(spec.size[0], device=device) - columns[OFFSET_Y, :, None]
    x = torch.arange(spec.size[1], device=device) - columns[OFFSET_X, :, None]
    x = torch.where(columns[IS_FLIPPED, :, None] != 0, columns[SCALED_WIDTH, :, None] - 1 - x, x)

    # Half precision runs on the tensor cores, and its error is within 0.25 on the scale of 255.
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    crops = _gather_crops(images, columns, spec.channels, max_height, max_width).to(dtype)
    y_weights = _compute_weights(crop_heights, columns[SCALED_HEIGHT], y, max_height, spec)
    x_weights = _compute_weights(crop_widths, columns[SCALED_WIDTH], x, max_width, spec)
    y_weights, x_weights = y_weights.to(dtype), x_weights.to(dtype)

    if subsampling is None:
        pixels = _resample_planes(crops, y_weights, x_weights)
    else:
        # Smoothing all channels interpolates the chroma but blurs the luma, so restore the luma.
        smooth_y = _add_smoothing(y_weights, crop_heights, subsampling & _VERTICAL_SUBSAMPLING)
        smooth_x = _add_smoothing(x_weights, crop_widths, subsampling & _HORIZONTAL_SUBSAMPLING)
        pixels = _resample_planes(crops, smooth_y, smooth_x)
        sharp_luma = _resample_planes(_compute_luma(crops), y_weights, x_weights)
        pixels += sharp_luma - _compute_luma(pixels)
    if spec.needs_padding and spec.fill:
        is_in_crop = y_weights.any(2)[:, None, :, None] & x_weights.any(2)[:, None, None, :]
        pixels = torch.where(is_in_crop, pixels, spec.fill)
    return pixels


def _gather_crops(
    images: list[torch.Tensor], columns: torch.Tensor, channel_count: int, height: int, width: int
) -> torch.Tensor:
    """Return the crops as (images, channels, height, width), padded with arbitrary values.

    `columns` is the transposed table of crop parameters.
    """
    device = columns.device
    # The zeros keep a row of `width` values in bounds if it starts near the end of the last image.
    values = torch.cat([*(image.reshape(-1) for image in images), images[0].new_zeros(width)])
    columns = columns[:, :, None, None]  # broadcasts to (images, channels, height)
    plane_sizes = columns[IMAGE_HEIGHT] * columns[IMAGE_WIDTH]
    image_starts = (plane_sizes.cumsum(0) - plane_sizes) * channel_count
    plane_starts = image_starts + torch.arange(channel_count, device=device)[:, None] * plane_sizes
    y = columns[CROP_TOP] + torch.arange(height, device=device)
    y = torch.minimum(y, columns[CROP_BOTTOM] - 1)
    row_starts = plane_starts + y * columns[IMAGE_WIDTH] + columns[CROP_LEFT]
    return values.unfold(0, width, 1)[row_starts]


def _compute_weights(
    crop_lengths: torch.Tensor,
    scaled_lengths: torch.Tensor,
    output_coordinates: torch.Tensor,
    max_crop_length: int,
    spec: Image,
) -> torch.Tensor:
    """Return the resampling matrices for one axis, as (images, output length, max_crop_length).

    Each crop is scaled from `crop_lengths` to `scaled_lengths`, where the output pixels have
    `output_coordinates`. The padding of the crops and of the output has zero weight.
    """
    crop_lengths = crop_lengths[:, None, None]
    scaled_lengths = scaled_lengths[:, None, None]
    output_coordinates = output_coordinates[:, :, None]
    input_coordinates = torch.arange(max_crop_length, device=crop_lengths.device)
    scale = crop_lengths / scaled_lengths
    centers = (output_coordinates + 0.5) * scale
    # When downscaling, the filter widens with the scale, for antialiasing.
    distance = (input_coordinates + 0.5 - centers).abs() / scale.clamp(min=1)
    if spec.interpolation == "nearest":
        nearest_coordinates = (2 * output_coordinates + 1) * crop_lengths // (2 * scaled_lengths)
        weights = (input_coordinates == nearest_coordinates).float()
    elif spec.interpolation == "bicubic":  # the Keys kernel with a = -0.5
        inner_weights = (1.5 * distance - 2.5) * distance * distance + 1
        outer_weights = (((-0.5 * distance + 2.5) * distance - 4) * distance + 2) * (distance < 2)
        weights = torch.where(distance < 1, inner_weights, outer_weights)
    else:
        weights = (1 - distance).clamp(min=0)
    weights *= input_coordinates < crop_lengths
    is_in_crop = (output_coordinates >= 0) & (output_coordinates < scaled_lengths)
    return torch.where(is_in_crop, weights / weights.sum(2, keepdim=True), 0)


def _add_smoothing(
    weights: torch.Tensor, crop_lengths: torch.Tensor, is_subsampled: torch.Tensor
) -> torch.Tensor:
    """Return `weights` preceded by libjpeg's chroma interpolation, where `is_subsampled` is not 0.

    On replicated chroma, that is the filter (1, 2, 1) / 4, with the edge pixels repeated.
    """
    coordinates = torch.arange(weights.shape[2], device=weights.device)
    last_coordinates = crop_lengths[:, None, None] - 1
    step = is_subsampled[:, None, None].sign() * (coordinates <= last_coordinates)
    previous_coordinates = (coordinates - step).clamp(min=0)
    next_coordinates = coordinates + step * (coordinates < last_coordinates)
    previous_weights = weights.gather(2, previous_coordinates.expand_as(weights))
    next_weights = weights.gather(2, next_coordinates.expand_as(weights))
    return weights.lerp(previous_weights.lerp(next_weights, 0.5), 0.5)


def _compute_luma(pixels: torch.Tensor) -> torch.Tensor:
    red, green, blue = pixels.chunk(3, 1)
    return (red * 0.299).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def _resample_planes(
    planes: torch.Tensor, y_weights: torch.Tensor, x_weights: torch.Tensor
) -> torch.Tensor:
    resampled_rows = torch.bmm(planes.flatten(1, 2), x_weights.transpose(1, 2))
    return y_weights[:, None] @ resampled_rows.view(*planes.shape[:3], -1)
