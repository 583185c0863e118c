"""Reads COCO JSON files: boxes, segmentations, keypoints and captions."""

from collections import defaultdict

from recordio.errors import DataError
from recordio.formatting import format_option
from recordio.imagesets.annotations.objects import (
    AnnotatedObject,
    AnnotationSet,
    ImageAnnotation,
    are_boxes_normalized,
    convert_to_xyxy,
)
from recordio.imagesets.core.image_set import ImageProblem, ImageSet
from recordio.imagesets.core.options import BoxFormat
from recordio.imagesets.files.path_matching import ImageMatcher
from recordio.types import Json

_CATEGORY_ID_KEY = "category_id"  # the original ID, which COCO evaluation needs
_MAX_INT64_DIGITS = 18


def extract_caption_rows(content: Json, path: str) -> list[dict[str, Json]] | None:
    """Return one table row for each caption, or None if `content` is not a captions file."""
    try:
        entries = content.get("annotations")
        if not entries or "caption" not in entries[0] or "bbox" in entries[0]:
            return None
        file_names = {_normalize_id(image["id"]): image["file_name"] for image in content["images"]}
        return [
            {"file_name": file_names[_normalize_id(entry["image_id"])], "caption": entry["caption"]}
            for entry in entries
        ]
    except (LookupError, TypeError, AttributeError) as error:
        raise _build_format_error(error, path) from None


def read_coco(
    images: ImageSet,
    annotation_set: AnnotationSet,
    content: Json,
    path: str,
    matcher: ImageMatcher,
    box_format: BoxFormat | None,
) -> list[ImageAnnotation]:
    """Return the annotations in `content`, the parsed JSON of the file at `path`.

    Add the classes and attributes to `annotation_set`, and unmatched images to `images.problems`.
    """
    try:
        class_names = _map_ids_to_names(content.get("categories") or (), "name", path)
        _map_ids_to_names(content["images"], "file_name", path)  # only to reject conflicting IDs
        objects_by_image_id: dict[str, list[AnnotatedObject]] = defaultdict(list)
        for entry in content.get("annotations") or ():
            objects = objects_by_image_id[_normalize_id(entry["image_id"])]
            objects.append(_parse_object(entry, class_names, box_format or "xywh"))
        annotations = []
        entries_by_id = {_normalize_id(entry["id"]): entry for entry in content["images"]}
        for image_id, entry in entries_by_id.items():
            file_name = str(entry["file_name"])
            objects = objects_by_image_id.pop(image_id, [])
            height, width = (int(float(entry.get(key) or 0)) for key in ("height", "width"))
            match = matcher.resolve_image(file_name)
            if isinstance(match, str):
                images.problems.append(ImageProblem(file_name, f"{match} (named in {path})."))
            else:
                annotations.append(ImageAnnotation(match, path, image_id, objects, height, width))
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        raise _build_format_error(error, path) from None
    images.problems += [
        ImageProblem(path, f"has annotations for image_id {image_id}, which is not in its images.")
        for image_id in objects_by_image_id
    ]

    annotation_set.declared_classes += class_names.values()
    # Store the category IDs only if they are integers in every file.
    if not annotation_set.images or _CATEGORY_ID_KEY in annotation_set.attribute_dtypes:
        annotation_set.attribute_dtypes = {"area": "float32", "is_crowd": "int64"}
        if all(_is_integer(key) and len(key) <= _MAX_INT64_DIGITS for key in class_names):
            annotation_set.attribute_dtypes[_CATEGORY_ID_KEY] = "int64"
    if not are_boxes_normalized(annotations):
        return annotations
    if box_format is None:
        raise DataError(
            "Every box coordinate is at most 1, so the boxes are normalized, but COCO uses pixels. "
            f"Pass {format_option('box_format', 'xywh')} if each box starts with its top-left "
            f"corner, or {format_option('box_format', 'cxcywh')} if it starts with its center.",
            path,
            kind="labels",
        )
    annotation_set.attribute_dtypes.pop("area", None)
    return [annotation._replace(is_normalized=True) for annotation in annotations]


def _build_format_error(error: Exception, path: str) -> DataError:
    reason = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
    return DataError(f"Invalid COCO detection file: {reason}.", path, kind="labels")


def _normalize_id(value: Json) -> str:
    """Return an ID as text. Tools write the same ID as 3, 3.0 and "3"."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _is_integer(text: str) -> bool:
    return text.lstrip("-").isdecimal()


def _map_ids_to_names(entries: Json, name_key: str, path: str) -> dict[str, str]:
    """Map the ID of each entry to `entry[name_key]`. Raise if an ID has two different names."""
    names: dict[str, str] = {}
    for entry in entries:
        name = str(entry[name_key]).strip()
        first_name = names.setdefault(_normalize_id(entry["id"]), name)
        if first_name != name:
            message = f"{first_name!r} and {name!r} both have the id {entry['id']!r}. Change one."
            raise DataError(message, path, kind="labels")
    return names


def _parse_object(
    entry: Json, class_names: dict[str, str], box_format: BoxFormat
) -> AnnotatedObject:
    box = convert_to_xyxy(entry["bbox"], box_format)
    category_id = _normalize_id(entry["category_id"])
    if box_format == "xyxy":
        width, height = box[2] - box[0], box[3] - box[1]
    else:
        _, _, width, height = map(float, entry["bbox"])
    area = entry.get("area")
    attributes = {
        "area": float(width * height if area is None else area),
        "is_crowd": int(entry.get("iscrowd") or 0),
        _CATEGORY_ID_KEY: int(category_id) if _is_integer(category_id) else 0,
    }
    keypoints = list(map(float, entry.get("keypoints") or ()))
    if len(keypoints) % 3:
        raise ValueError(f"the length of keypoints must be a multiple of 3; got {len(keypoints)}")
    class_name = class_names[category_id]
    return AnnotatedObject(class_name, box, attributes, entry.get("segmentation"), keypoints)
