"""Reads Pascal VOC annotations, which have one XML file for each image."""

from collections.abc import Callable
from xml.etree import ElementTree

from recordio.features.images.boxes import BOX_SIDES
from recordio.imagesets.annotations.objects import AnnotatedObject, AnnotationSet, ImageAnnotation
from recordio.imagesets.core.image_set import ImageProblem, ImageSet
from recordio.imagesets.files.path_matching import ImageMatcher
from recordio.tables.table_file import TableFile


def read_voc(
    images: ImageSet,
    annotation_set: AnnotationSet,
    files: list[TableFile],
    get_matcher: Callable[[TableFile], ImageMatcher],
) -> list[ImageAnnotation]:
    """Return the annotations in `files`, with their images resolved by `get_matcher(file)`.

    Add the classes and attributes to `annotation_set`, and invalid files to `images.problems`.
    """
    annotation_set.attribute_dtypes = {"difficult": "int64", "truncated": "int64", "view": "bytes"}
    annotations: dict[str, ImageAnnotation] = {}  # by image name
    for file in files:
        path = file.display_path
        stem = file.file_info.name[: -len(".xml")]
        try:
            root = _parse_xml(file)
            objects = list(map(_parse_object, root.iterfind("object")))
            height = int(float(_get_text(root, "size/height", "0")))
            width = int(float(_get_text(root, "size/width", "0")))
        except (ElementTree.ParseError, ValueError, LookupError, OverflowError) as error:
            images.problems.append(ImageProblem(path, f"isn't a Pascal VOC file: {error}."))
            continue
        annotation_set.declared_classes += (obj.class_name for obj in objects)
        # Try the XML file's own stem first, because <filename> is often stale after renaming.
        declared_name = _get_text(root, "filename", stem)
        matcher = get_matcher(file)
        match = matcher.resolve_image(stem)
        if isinstance(match, str):
            match = matcher.resolve_image(declared_name)
        if isinstance(match, str):
            images.problems.append(ImageProblem(declared_name, f"{match} (named in {path})."))
        elif previous := annotations.get(match.name):
            message = f"is annotated in both {previous.source_path} and {path}."
            images.problems.append(ImageProblem(match.name, message))
        else:
            annotations[match.name] = ImageAnnotation(match, path, stem, objects, height, width)
    return list(annotations.values())


def _parse_xml(file: TableFile) -> ElementTree.Element:
    """Return the root element, with all tags in lowercase and without namespaces."""
    root = ElementTree.fromstring(file.store.read_file(file.file_info).lstrip())
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation" and root.find("object") is None:
        raise ValueError(f"the root element is <{root.tag}>, not <annotation>")
    if root.find("image") is not None:
        raise ValueError("it is in CVAT's native format")
    return root


def _get_text(element: ElementTree.Element, path: str, default: str | None = None) -> str:
    """Return the stripped text at `path`. If that is empty, return `default`, or raise if None."""
    if text := (element.findtext(path) or "").strip():
        return text
    if default is None:
        raise ValueError(f"the element {path} is missing")
    return default


def _parse_object(element: ElementTree.Element) -> AnnotatedObject:
    attributes: dict[str, object] = {
        key: int(_get_text(element, key, "0").lower() in ("1", "true", "yes"))
        for key in ("difficult", "truncated")
    }
    attributes["view"] = _get_text(element, "pose", "Unspecified")
    box = tuple(float(_get_text(element, f"bndbox/{side}")) for side in BOX_SIDES)
    return AnnotatedObject(_get_text(element, "name"), box, attributes)
