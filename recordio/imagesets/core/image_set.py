"""Defines `ImageSet`, the table of image files and typed columns that every reader produces."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from recordio.features.specs.base import Spec
from recordio.features.specs.lists import Fixed
from recordio.redaction import redact_path, redact_text
from recordio.reports import DetectedFormat
from recordio.storage.paths import join_path
from recordio.storage.store import FileInfo, Store, translate_os_errors

UNLABELED = -1  # the label of an image without a class
BOX_LABEL_KEY = "image/object/class/label"
SEGMENTATION_MASK_KEY = "image/segmentation/class/encoded"


class ImageFile(NamedTuple):
    """An image file and the metadata that is known without reading it.

    The class and field names are stored: the repr identifies the finished shards of an interrupted
    conversion.
    """

    name: str  # the path relative to `ImageSet.directory`
    size: int
    version: str | int  # changes when the file is modified
    split: str = "train"
    fields: dict[str, Any] = {}  # the value for each key of `ImageSet.columns`


def create_image_file(name: str, file_info: FileInfo) -> ImageFile:
    return ImageFile(name, file_info.size, file_info.ctime_ns or file_info.version_id)


class ImageProblem(NamedTuple("ImageProblem", [("file", str), ("message", str)])):
    """Why an image can't be converted, or why a box is dropped. Manifests store the field names.

    `message` continues a sentence that starts with `file`, as in "is missing."
    """

    def __new__(cls, file: str, message: str) -> "ImageProblem":
        # Reports and manifests contain both fields, and a label cell may be a signed URL.
        return super().__new__(cls, redact_path(file), redact_text(message))


@dataclass
class ImageSet:
    """Image files with their labels and other columns, and the diagnostics from loading them."""

    store: Store
    directory: str
    files: list[ImageFile]
    columns: dict[str, Spec] = field(default_factory=dict)
    class_names: list[str] | None = None
    detected_format: DetectedFormat = field(default_factory=DetectedFormat)
    problems: list[ImageProblem] = field(default_factory=list)  # images that are not in `files`
    dropped_boxes: list[ImageProblem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # informational messages for the report

    @property
    def has_boxes(self) -> bool:
        return BOX_LABEL_KEY in self.columns

    @property
    def label_key(self) -> str | None:
        """The key of the image labels or box labels, or None if the images are unlabeled."""
        return next((key for key in ("label", BOX_LABEL_KEY) if key in self.columns), None)

    @property
    def has_multi_hot_labels(self) -> bool:
        """Whether each label is a vector with one value for each class, instead of indices."""
        spec = self.columns.get("label")
        return bool(self.class_names) and isinstance(spec, Fixed) and spec.dtype == "float32"

    def get_class_names(self, file: ImageFile) -> list[str]:
        """Return the class names of `file`, or its integer labels as text if there are no names."""
        labels = file.fields.get(self.label_key or "", [])
        names = self.class_names
        if names and self.has_multi_hot_labels:
            return [name for name, value in zip(names, labels, strict=True) if value > 0]
        if not isinstance(labels, list):
            labels = [labels]
        if names:
            return [names[label] for label in labels if label != UNLABELED]
        return [str(label) for label in labels if type(label) is int]

    def read_file(self, file: ImageFile) -> bytes:
        path = join_path(self.directory, file.name)
        if not self.store.is_local:
            return self.store.read_file(FileInfo(path, file.size, False, str(file.version)))
        absolute_path = self.store.get_absolute_path(path)
        with translate_os_errors("read", path), open(absolute_path, "rb", buffering=0) as stream:
            return stream.readall()
