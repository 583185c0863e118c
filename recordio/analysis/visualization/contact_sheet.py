"""Draws images with their boxes, masks and captions, and arranges them in a grid."""

import functools
import importlib.resources
import io
import math
import unicodedata
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from recordio.formatting import escape_unprintable
from recordio.types import Array

TILE_SIZE = 192  # pixels
_MARGIN = 8
_CAPTION_HEIGHT = 20
_CAPTION_FONT_SIZE = 13
_BOX_FONT_SIZE = 11
_MIN_COLUMN_COUNT = 6
_MAX_BOX_COUNT = 100
_BACKGROUND_COLOR = (245, 245, 245)
_ERROR_COLOR = "#e6194b"
_BOX_COLORS = ("#e6194b", "#008a3e", "#4363d8", "#d86a00", "#911eb4", "#007f8c")
# Hues advance by the golden angle, so that consecutive ids get distinct colors.
_MASK_COLORS = np.array([ImageColor.getrgb(f"hsv({137 * i % 360}, 90%, 100%)") for i in range(64)])
_MASK_OPACITY = 0.45
_PRIVATE_USE_CHARACTER = "\U0010fffd"  # no font has a glyph for it


class LabeledBox(NamedTuple):
    """A bounding box, with coordinates normalized to [0, 1]."""

    xmin: float
    ymin: float
    xmax: float
    ymax: float
    label: str


class Tile(NamedTuple):
    """One image of a contact sheet."""

    image: Image.Image
    caption: str


@dataclass(frozen=True)
class ContactSheet:
    """A grid of `image_count` images, as the Pillow image `image`. A notebook displays it."""

    image: Image.Image
    image_count: int

    def _repr_png_(self) -> bytes:
        return self.encode_image("PNG")

    def encode_image(self, file_format: str) -> bytes:
        file = io.BytesIO()
        self.image.save(file, file_format, quality=90)
        return file.getvalue()


@functools.cache
def _load_font(size: int) -> ImageFont.FreeTypeFont:
    """Load the bundled font, because Pillow's default font covers little more than ASCII."""
    font_file = importlib.resources.files(__package__) / "fonts/DejaVuSans.ttf"
    return ImageFont.truetype(io.BytesIO(font_file.read_bytes()), size)


@functools.cache
def _render_glyph(character: str) -> bytes:
    return bytes(_load_font(_CAPTION_FONT_SIZE).getmask(character))


def _escape_missing_glyphs(text: str) -> str:
    """Replace the characters that the font lacks, which would all look alike, with escapes."""
    missing_glyph = _render_glyph(_PRIVATE_USE_CHARACTER)
    return "".join(
        ascii(character)[1:-1] if _render_glyph(character) == missing_glyph else character
        for character in escape_unprintable(unicodedata.normalize("NFC", text))
    )


def draw_image(
    pixels: Array, tile_size: int, boxes: Sequence[LabeledBox], mask: Array | None
) -> Image.Image:
    """Scale `pixels` to a longer side of `tile_size`, and draw `mask` and `boxes` over them.

    `pixels` is a uint8 array of (height, width, channels). `mask` has an id for each pixel, where 0
    is the background.
    """
    gray_or_rgb = pixels[..., 0] if pixels.shape[2] < 3 else pixels[..., :3]
    image = Image.fromarray(np.ascontiguousarray(gray_or_rgb)).convert("RGB")
    scale = tile_size / max(image.size)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    image = image.resize(size, Image.Resampling.NEAREST if scale > 2 else Image.Resampling.LANCZOS)
    if mask is not None:
        image = _blend_mask(image, mask)
    for box in boxes[:_MAX_BOX_COUNT]:
        _draw_box(image, box)
    return image


def draw_error_placeholder(tile_size: int) -> Image.Image:
    return Image.new("RGB", (tile_size, tile_size), _ERROR_COLOR)


def _draw_box(image: Image.Image, box: LabeledBox) -> None:
    left, right = np.clip([box.xmin, box.xmax], 0, 1) * (image.width - 1)
    top, bottom = np.clip([box.ymin, box.ymax], 0, 1) * (image.height - 1)
    color = _BOX_COLORS[zlib.crc32(ascii(box.label).encode()) % len(_BOX_COLORS)]
    canvas = ImageDraw.Draw(image)
    canvas.rectangle((left, top, right, bottom), outline=color, width=2)
    if text := _escape_missing_glyphs(box.label[:24]):
        font = _load_font(_BOX_FONT_SIZE)
        canvas.rectangle((left, top, left + font.getlength(text) + 4, top + 13), color)
        canvas.text((left + 2, top), text, "white", font)


def _blend_mask(image: Image.Image, mask: Array) -> Image.Image:
    """Color each id's region. Edges are opaque, so that a misalignment of one pixel is visible."""
    mask_image = Image.fromarray(mask.astype(np.int32))
    ids = np.asarray(mask_image.resize(image.size, Image.Resampling.NEAREST))
    padded_ids = np.pad(ids, 1, "edge")
    is_edge = (ids != padded_ids[2:, 1:-1]) | (ids != padded_ids[:-2, 1:-1])
    is_edge |= (ids != padded_ids[1:-1, 2:]) | (ids != padded_ids[1:-1, :-2])
    opacity = np.where(ids == 0, 0, np.where(is_edge, 1, _MASK_OPACITY))[..., None]
    pixels = np.asarray(image) * (1 - opacity) + _MASK_COLORS[ids % len(_MASK_COLORS)] * opacity
    return Image.fromarray(pixels.astype(np.uint8))


def build_contact_sheet(tiles: Sequence[Tile], group_size: int = 1) -> ContactSheet:
    """Arrange `tiles` in a grid, with each `group_size` consecutive tiles in the same row."""
    target_column_count = max(_MIN_COLUMN_COUNT, math.isqrt(len(tiles)))
    column_count = min(len(tiles), math.ceil(target_column_count / group_size) * group_size)
    row_count = math.ceil(len(tiles) / column_count)
    cell_width = TILE_SIZE + _MARGIN
    cell_height = TILE_SIZE + _CAPTION_HEIGHT + _MARGIN
    sheet_size = column_count * cell_width + _MARGIN, row_count * cell_height + _MARGIN
    sheet = Image.new("RGB", sheet_size, _BACKGROUND_COLOR)
    canvas = ImageDraw.Draw(sheet)
    font = _load_font(_CAPTION_FONT_SIZE)
    for tile_index, (image, caption) in enumerate(tiles):
        row, column = divmod(tile_index, column_count)
        left = _MARGIN + column * cell_width
        bottom = _MARGIN + row * cell_height + TILE_SIZE
        sheet.paste(image, (left + (TILE_SIZE - image.width) // 2, bottom - image.height))
        text = _escape_missing_glyphs(caption[:60])
        while font.getlength(text) > TILE_SIZE:
            text = text[:-4] + "..."
        canvas.text((left + TILE_SIZE / 2, bottom + 3), text, "black", font, anchor="ma")
    return ContactSheet(sheet, len(tiles))
