"""Defines format-independent annotations, and converts them to TensorFlow's detection keys."""

import math
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from recordio.concurrency.thread_pool import IO_THREAD_COUNT, map_in_order
from recordio.errors import DataError, StorageError
from recordio.features.images.boxes import BOX_SIDES
from recordio.features.images.mask import Mask
from recordio.features.specs.lists import Fixed, VarLen
from recordio.imagesets.core.class_numbering import BACKGROUND_CLASS, sort_class_names
from recordio.imagesets.core.image_set import BOX_LABEL_KEY, ImageFile, ImageProblem, ImageSet
from recordio.imagesets.core.options import BoxFormat
from recordio.imaging.orientation import read_oriented_size
from recordio.types import Json

# The (height, width) that the annotation declares. It is compared with the image and not written
# to records, but the string is stored: it enters the fingerprint of `Dataset.from_images`.
DECLARED_SIZE_KEY = "stated size"
OBJECT_MASKS_KEY = "image/object/mask"
# How far a box may extend outside its image.
_PIXEL_TOLERANCE = 1.0  # annotation tools round, and Pascal VOC counts from 1
_NORMALIZED_TOLERANCE = 0.5  # YOLO boxes often extend outside, and YOLO's trainer clips them
_MAX_NORMALIZED_COORDINATE = 1.05  # any larger coordinate implies that all are in pixels

Box = tuple[float, ...]  # xmin, ymin, xmax, ymax


class AnnotatedObject(NamedTuple):
    """One object. Its coordinates are in pixels, unless `ImageAnnotation.is_normalized`."""

    class_name: str
    box: Box
    attributes: Mapping[str, object] = {}  # a value for each key of `attribute_dtypes`
    segmentation: Json = None  # COCO polygons or run-length encoding
    keypoints: Sequence[float] = ()  # x, y and visibility of each keypoint


class ImageAnnotation(NamedTuple):
    """The objects in one image. A `height` or `width` of 0 is read from the image if needed."""

    file: ImageFile
    source_path: str  # the annotation file
    source_id: str
    objects: list[AnnotatedObject]
    height: int = 0
    width: int = 0
    is_normalized: bool = False  # whether coordinates are fractions of the image size

    @property
    def coordinate_range(self) -> tuple[float, float]:
        """The width and height of the image, in the units of the coordinates."""
        return (1.0, 1.0) if self.is_normalized else (self.width, self.height)


@dataclass
class AnnotationSet:
    """The annotations of all splits, which must have the same format."""

    format_name: str
    images: list[ImageAnnotation] = field(default_factory=list)
    attribute_dtypes: dict[str, str] = field(default_factory=dict)  # format-specific object keys
    declared_classes: list[str] = field(default_factory=list)  # including those without objects
    preserves_class_order: bool = False  # whether to number `declared_classes` without sorting


def convert_to_xyxy(box: Sequence[float], box_format: BoxFormat) -> Box:
    if box_format == "xyxy":
        xmin, ymin, xmax, ymax = map(float, box)
        return xmin, ymin, xmax, ymax
    x, y, width, height = map(float, box)
    if box_format == "cxcywh":
        return x - width / 2, y - height / 2, x + width / 2, y + height / 2
    return x, y, x + width, y + height


def are_boxes_normalized(annotations: Sequence[ImageAnnotation]) -> bool:
    """Return whether the coordinates are too small to be pixels, and are not all 0."""
    coordinates = [value for image in annotations for obj in image.objects for value in obj.box]
    return any(coordinates) and max(coordinates) < _MAX_NORMALIZED_COORDINATE


def add_annotations(images: ImageSet, annotations: AnnotationSet, include_masks: bool) -> None:
    """Set the columns and classes of `images`, and add each image with valid annotations."""
    objects = [obj for image in annotations.images for obj in image.objects]
    all_names = [*annotations.declared_classes, *(obj.class_name for obj in objects)]
    names = list(dict.fromkeys(map(_normalize_unicode, all_names)))
    if not annotations.preserves_class_order:
        names = sort_class_names(names)
    images.class_names = [BACKGROUND_CLASS, *names]
    class_indices = {name: index for index, name in enumerate(names, 1)}
    keypoint_count = max((len(obj.keypoints) // 3 for obj in objects), default=0)

    dtypes = {f"bbox/{side}": "float32" for side in BOX_SIDES}
    dtypes |= {"class/text": "bytes", "class/label": "int64", **annotations.attribute_dtypes}
    if keypoint_count:
        dtypes |= {"keypoint/x": "float32", "keypoint/y": "float32"}
        dtypes |= {"keypoint/visibility": "int64", "keypoint/num": "int64"}
    images.columns = {f"image/object/{key}": VarLen(dtype) for key, dtype in dtypes.items()}
    images.columns["image/source_id"] = Fixed("bytes")
    has_masks = include_masks and any(obj.segmentation for obj in objects)
    if has_masks:
        images.columns[OBJECT_MASKS_KEY] = Mask(many=True)
        images.detected_format["masks"] = "instance segmentation annotations"
    images.detected_format |= {"format": annotations.format_name, "labels": "object detection"}

    for image in _fill_missing_sizes(images, annotations.images):
        valid_objects = _validate_boxes(images, image)
        if valid_objects is None:
            continue
        image = image._replace(objects=valid_objects)
        fields = _build_fields(image, class_indices, annotations.attribute_dtypes, keypoint_count)
        if has_masks:
            segmentations = [obj.segmentation for obj in valid_objects]
            fields[OBJECT_MASKS_KEY] = segmentations, image.is_normalized
        images.files.append(image.file._replace(fields=fields))


def _normalize_unicode(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _fill_missing_sizes(
    images: ImageSet, annotations: list[ImageAnnotation]
) -> list[ImageAnnotation]:
    """Return `annotations` with the image sizes that their pixel coordinates need.

    An image whose size can't be read is omitted, and added to `images.problems`.
    """

    def needs_size(image: ImageAnnotation) -> bool:
        has_size = min(image.height, image.width) > 0
        return bool(image.objects) and not image.is_normalized and not has_size

    def read_size(image: ImageAnnotation) -> ImageAnnotation | ImageProblem:
        try:
            height, width = read_oriented_size(images.read_file(image.file))
        except DataError as error:
            return ImageProblem(image.file.name, error.message)
        except StorageError as error:
            return ImageProblem(image.file.name, f"can't be read. {error}")
        return image._replace(height=height, width=width)

    completed = iter(
        list(map_in_order(read_size, filter(needs_size, annotations), IO_THREAD_COUNT))
    )
    results = [next(completed) if needs_size(image) else image for image in annotations]
    images.problems += [result for result in results if isinstance(result, ImageProblem)]
    return [result for result in results if isinstance(result, ImageAnnotation)]


def _validate_boxes(images: ImageSet, image: ImageAnnotation) -> list[AnnotatedObject] | None:
    """Return the objects with non-empty boxes, and add the others to `images.dropped_boxes`.

    An inverted or out-of-bounds box suggests that the annotation belongs to another image. In that
    case, add the image to `images.problems` and return None.
    """
    width, height = image.coordinate_range
    tolerance = _NORMALIZED_TOLERANCE if image.is_normalized else _PIXEL_TOLERANCE
    valid_objects = []
    invalid_descriptions = []
    for obj in image.objects:
        xmin, ymin, xmax, ymax = obj.box
        description = f"{obj.class_name!r} at {obj.box}"
        is_in_bounds = (
            -tolerance <= xmin <= xmax <= width + tolerance
            and -tolerance <= ymin <= ymax <= height + tolerance
        )
        if not is_in_bounds:
            invalid_descriptions.append(description)
        elif min(xmax, width) <= max(xmin, 0) or min(ymax, height) <= max(ymin, 0):
            message = f"has an empty box: {description} (in {image.source_path})."
            images.dropped_boxes.append(ImageProblem(image.file.name, message))
        else:
            valid_objects.append(obj)
    if not invalid_descriptions:
        return valid_objects
    bounds = "normalized coordinates" if image.is_normalized else f"its size of {width} x {height}"
    message = (
        f"has a box that is inverted or out of bounds for {bounds}: "
        f"{', '.join(invalid_descriptions[:3])} (in {image.source_path})."
    )
    images.problems.append(ImageProblem(image.file.name, message))
    return None


def _build_fields(
    image: ImageAnnotation,
    class_indices: dict[str, int],
    attribute_dtypes: dict[str, str],
    keypoint_count: int,
) -> dict[str, object]:
    """Return the `ImageFile.fields` of `image`, with normalized coordinates.

    The key order is stored: it enters the fingerprint of `Dataset.from_images`.
    """
    objects = image.objects
    width, height = image.coordinate_range
    fields: dict[str, object] = {
        f"image/object/{key}": [obj.attributes[key] for obj in objects] for key in attribute_dtypes
    }
    for index, side in enumerate(BOX_SIDES):
        scale = height if index % 2 else width
        coordinates = [min(max(obj.box[index] / scale, 0.0), 1.0) for obj in objects]
        fields[f"image/object/bbox/{side}"] = coordinates
    class_names = [_normalize_unicode(obj.class_name) for obj in objects]
    fields["image/object/class/text"] = class_names
    fields[BOX_LABEL_KEY] = [class_indices[name] for name in class_names]
    if keypoint_count:
        # Pad every object to the same keypoint count, so that TensorFlow can reshape the lists.
        rows = [
            [*obj.keypoints, *[0.0] * (3 * keypoint_count - len(obj.keypoints))] for obj in objects
        ]
        values = [value if math.isfinite(value) else 0.0 for row in rows for value in row]
        fields["image/object/keypoint/x"] = [x / width for x in values[0::3]]
        fields["image/object/keypoint/y"] = [y / height for y in values[1::3]]
        fields["image/object/keypoint/visibility"] = list(map(int, values[2::3]))
        fields["image/object/keypoint/num"] = [
            sum(visibility > 0 for visibility in row[2::3]) for row in rows
        ]
    fields["image/source_id"] = image.source_id
    if min(image.height, image.width) > 0:
        fields[DECLARED_SIZE_KEY] = image.height, image.width
    return fields
