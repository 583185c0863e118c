"""Reads YOLO labels: one text file for each image, and an optional `data.yaml` configuration."""

import posixpath
import re
from collections import Counter

from recordio.errors import DataError
from recordio.formatting import escape_unprintable, format_count, format_option
from recordio.imagesets.annotations.objects import (
    AnnotatedObject,
    AnnotationSet,
    ImageAnnotation,
    convert_to_xyxy,
)
from recordio.imagesets.core.class_name_files import read_class_names, read_yaml
from recordio.imagesets.core.image_set import ImageFile, ImageProblem, ImageSet
from recordio.imagesets.core.name_patterns import get_stem
from recordio.imagesets.files.directory_index import DirectoryIndex
from recordio.imagesets.files.path_matching import ImageMatcher
from recordio.tables.options import as_list
from recordio.tables.table_file import TableFile
from recordio.types import Json

CLASS_FILE_NAMES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
_LABEL_LINE = re.compile(r"\s*\d+(\.0)?(\s+[-+]?\d*\.?\d+([eE][-+]?\d+)?){4,}\s*")
_MAX_UNNAMED_CLASS_COUNT = 100_000


def is_label_file(file: TableFile) -> bool | None:
    """Return whether the first non-blank line is a YOLO label, or None if the file is blank."""
    line = next(filter(str.strip, file.iter_lines()), None)
    return None if line is None else bool(_LABEL_LINE.fullmatch(line))


def read_yolo(
    images: ImageSet,
    annotation_set: AnnotationSet,
    image_label_pairs: list[tuple[ImageFile, TableFile | None]],
    class_names: list[str] | None,
    config_file: TableFile | None,
) -> list[ImageAnnotation]:
    """Return the annotation of each image. An image without a label file has no objects.

    Add the classes to `annotation_set`, and images with invalid labels to `images.problems`.
    """
    keypoint_shape = read_yaml(config_file).get("kpt_shape") if config_file else None
    annotations = []
    for image, label_file in image_label_pairs:
        try:
            objects = _read_objects(label_file, class_names, keypoint_shape) if label_file else []
        except ValueError as error:
            images.problems.append(ImageProblem(image.name, f"has an invalid YOLO label: {error}."))
            continue
        path = label_file.display_path if label_file else ""
        source_id = get_stem(image.name)
        annotations.append(ImageAnnotation(image, path, source_id, objects, is_normalized=True))
    if class_names is None:
        indices = (int(obj.class_name) for image in annotations for obj in image.objects)
        class_names = list(map(str, range(max(indices, default=-1) + 1)))
        images.notes.append(
            f"The classes have indices but no names. Pass the names as {format_option('classes')}."
        )
    annotation_set.declared_classes += class_names
    annotation_set.preserves_class_order = True
    return annotations


def _read_objects(
    file: TableFile, class_names: list[str] | None, keypoint_shape: Json
) -> list[AnnotatedObject]:
    """Return the objects in a label file. Raise `ValueError` with the number of an invalid line."""
    objects = []
    for line_number, line in enumerate(file.iter_lines(), 1):
        if line.strip(" \t\r\n\x1a"):
            try:
                objects.append(_parse_object(line, class_names, keypoint_shape))
            except (ValueError, TypeError, OverflowError) as error:
                raise ValueError(f"{error} (line {line_number} of {file.display_path})") from None
    return objects


def _parse_object(
    line: str, class_names: list[str] | None, keypoint_shape: Json
) -> AnnotatedObject:
    """Parse a class index, followed by a polygon or by a cxcywh box and optional keypoints."""
    label, *values = map(float, line.split())
    class_count = _MAX_UNNAMED_CLASS_COUNT if class_names is None else len(class_names)
    if not label.is_integer() or not 0 <= label < class_count:
        raise ValueError(f"the class must be an integer from 0 to {class_count - 1}; got {label:g}")
    class_name = str(int(label)) if class_names is None else class_names[int(label)]
    keypoint_count, values_per_keypoint = map(int, keypoint_shape or (0, 3))
    is_polygon = not keypoint_count and len(values) >= 6 and len(values) % 2 == 0
    expected_count = 4 + keypoint_count * values_per_keypoint
    if not is_polygon and len(values) != expected_count:
        raise ValueError(
            f"the line has {len(values)} numbers after the class, but a box has {expected_count}"
        )
    if not all(-0.01 <= value <= 1.01 for value in (values if is_polygon else values[:4])):
        raise ValueError("the coordinates aren't normalized to the range 0 to 1")
    if is_polygon:
        xs, ys = values[0::2], values[1::2]
        box = min(xs), min(ys), max(xs), max(ys)
        return AnnotatedObject(class_name, box, segmentation=[values])
    keypoints: list[float] = []
    for start in range(4, len(values), values_per_keypoint):
        point = values[start : start + values_per_keypoint]
        default_visibility = 2.0 if any(point) else 0.0  # COCO's "visible" and "not labeled"
        keypoints += [*point, default_visibility][:3]
    return AnnotatedObject(class_name, convert_to_xyxy(values[:4], "cxcywh"), keypoints=keypoints)


def read_config_class_names(config_file: TableFile) -> list[str]:
    names = read_class_names(config_file)
    if len(set(names)) < len(names):
        duplicate_name = Counter(names).most_common(1)[0][0]
        message = f"Two classes have the same name, {duplicate_name!r}. Rename one."
        raise DataError(message, config_file.display_path, kind="labels")
    return names


def list_config_images(
    images: ImageSet, index: DirectoryIndex, config_file: TableFile
) -> list[ImageFile]:
    """Return the existing images of the splits in `config_file`, each in its first split."""
    config = read_yaml(config_file)
    files_by_name: dict[str, ImageFile] = {}
    for split in ("train", "val", "valid", "test"):
        for path in map(str, as_list(config.get(split) or None)):
            files = _resolve_split_path(images, index, path)
            if not files and files_by_name:
                images.notes.append(
                    f"Ignored {escape_unprintable(path)} in the split {split}, because it contains "
                    "no images."
                )
            if duplicate_count := sum(file.name in files_by_name for file in files):
                images.notes.append(
                    f"Omitted from the split {split}: {format_count(duplicate_count, 'image')} "
                    "that an earlier split contains."
                )
            for file in files:
                files_by_name.setdefault(file.name, file._replace(split=split))
    return list(files_by_name.values())


def _resolve_split_path(images: ImageSet, index: DirectoryIndex, path: str) -> list[ImageFile]:
    """Return the images in the directory or list file `path`.

    The path often starts at another machine's root, so its longest existing suffix is used.
    """
    parts = posixpath.normpath(path.replace("\\", "/")).split("/")
    for start in range(len(parts)):
        suffix = "/" + "/".join(parts[start:])
        for name, file_info in index.other_files.items():
            if f"/{name}".endswith(suffix):
                return _read_image_list(images, index, TableFile(index.store, file_info))
        if suffix.lower() == "/images" and len(parts) > 1:
            break  # every split has a directory with this name
        if files := [file for file in index.image_files if f"{suffix}/" in f"/{file.name}"]:
            return files
    return []


def _read_image_list(
    images: ImageSet, index: DirectoryIndex, list_file: TableFile
) -> list[ImageFile]:
    """Return the images that `list_file` names, and add unmatched names to `images.problems`."""
    matcher = ImageMatcher(index, is_lenient=True)
    files = []
    for name in dict.fromkeys(filter(None, map(str.strip, list_file.iter_lines()))):
        match = matcher.resolve_image(name)
        if isinstance(match, str):
            message = f"{match} (named in {list_file.display_path})."
            images.problems.append(ImageProblem(name, message))
        else:
            files.append(match)
    return files
