"""Generate a synthetic dataset of colored shapes, with segmentation masks and bounding boxes."""

import csv
import random
from pathlib import Path

from PIL import Image, ImageDraw

CLASS_COLORS = {"ball": (220, 60, 50), "brick": (50, 90, 220)}


def generate_shapes(directory, image_count):
    """Write images/ and masks/ in `directory`, and boxes.csv next to it. Return `directory`.

    In the masks, class ID 0 is the background, 1 is a ball, and 2 is a brick.
    """
    directory = Path(directory)
    (directory / "images").mkdir(parents=True)
    (directory / "masks").mkdir()
    rng = random.Random(0)
    box_rows = [("filename", "class", "xmin", "ymin", "xmax", "ymax")]
    for index in range(image_count):
        width, height = rng.randint(96, 160), rng.randint(96, 160)
        image = Image.effect_noise((width, height), 30).convert("RGB")
        mask = Image.new("L", (width, height))
        for class_id, (class_name, color) in enumerate(CLASS_COLORS.items(), 1):
            left, top = rng.randint(0, width - 50), rng.randint(0, height - 50)
            right, bottom = left + rng.randint(25, 49), top + rng.randint(25, 49)
            for canvas, fill in ((image, color), (mask, class_id)):
                drawing = ImageDraw.Draw(canvas)
                draw_shape = drawing.ellipse if class_name == "ball" else drawing.rectangle
                draw_shape((left, top, right, bottom), fill)
            # Pillow includes the right and bottom coordinates, and bounding boxes exclude them.
            box_rows.append((f"{index}.jpg", class_name, left, top, right + 1, bottom + 1))
        image.save(directory / f"images/{index}.jpg", quality=90)
        mask.save(directory / f"masks/{index}.png")
    with open(directory.parent / "boxes.csv", "w", newline="") as file:
        csv.writer(file).writerows(box_rows)
    return directory
