"""Finds the label files in a directory, and detects their format."""

import itertools
import posixpath
import re
from collections.abc import Iterable
from typing import NamedTuple

from recordio.errors import DataError
from recordio.formatting import format_option
from recordio.imagesets.annotations import yolo
from recordio.imagesets.core.image_set import ImageFile
from recordio.imagesets.core.name_patterns import infer_directory_splits
from recordio.imagesets.core.options import DataFrame
from recordio.imagesets.files.directory_index import DirectoryIndex
from recordio.imagesets.files.path_matching import SidecarMatcher
from recordio.imagesets.label_tables.typed_rows import IN_MEMORY_PATH
from recordio.storage.paths import join_path, redact_url, split_path
from recordio.storage.store import FileInfo
from recordio.tables.table_file import TableFile
from recordio.tables.type_inference import is_number

# The names that Hugging Face and Roboflow use for the file that labels its own directory.
_METADATA_FILE_NAME = re.compile(
    r"metadata\.(csv|jsonl)|_classes\.csv|_annotations\.(csv|coco\.json)"
)
_VOC_SAMPLE_IMAGE_COUNT = 1000
_TEXT_SAMPLE_FILE_COUNT = 8


class LabelInput(NamedTuple):
    """A label file, a directory of label files or an in-memory table, and its split if known."""

    split: str | None
    source: TableFile | DataFrame

    @property
    def display_path(self) -> str:
        return self.source.display_path if isinstance(self.source, TableFile) else IN_MEMORY_PATH


def detect_label_inputs(
    index: DirectoryIndex, images: list[ImageFile]
) -> dict[str, list[LabelInput]]:
    """Return the inputs of each label format in the image directory.

    Each key describes a format for messages, usually as the option that would select it.
    """
    candidates = {}
    root_directory = TableFile(index.store, FileInfo(index.directory, 0, is_directory=True))
    root_input = [LabelInput(None, root_directory)]
    metadata_files = find_metadata_files(index)
    if metadata_files:
        candidates[format_option("labels", metadata_files[0].display_path)] = metadata_files

    xml_files = find_files_by_extension(index, ".xml")
    sample_names = (image.name for image in images[:_VOC_SAMPLE_IMAGE_COUNT])
    if any(SidecarMatcher(xml_files).match_images(sample_names)):
        directory = posixpath.commonpath([posixpath.dirname(name) for name in xml_files])
        display_path = redact_url(join_path(index.directory, directory))
        candidates[format_option("labels", display_path)] = root_input

    text_files = [] if metadata_files else list(match_text_files(index, index, images).values())
    if text_files and are_yolo_label_files(text_files):
        yaml_files = find_files_by_extension(index, ".yaml", ".yml").values()
        configs = [file for file in yaml_files if "names" in file.read_text()]
        if len(configs) > 1:
            return {format_option("labels", file.display_path): root_input for file in configs}
        if configs:
            display_path = configs[0].display_path
            yolo_input = [LabelInput(None, configs[0])]
        else:
            directories = [split_path(file.file_info.path)[0] for file in text_files]
            display_path = redact_url(posixpath.commonpath(directories))
            yolo_input = root_input
        candidates[f"{format_option('labels', display_path)} (YOLO)"] = yolo_input
    elif 2 * len(text_files) > len(images) and not candidates:
        candidates["captions"] = root_input
    return candidates


def find_files_by_extension(index: DirectoryIndex, *extensions: str) -> dict[str, TableFile]:
    """Return the non-image files with one of the lowercase `extensions`, by relative path."""
    return {
        path: TableFile(index.store, file_info)
        for path, file_info in index.other_files.items()
        if path.lower().endswith(extensions)
    }


def find_files_by_name(index: DirectoryIndex, name: str) -> list[TableFile]:
    """Return the non-image files that are named `name`, at any depth."""
    files = find_files_by_extension(index, name).values()
    return [file for file in files if file.file_info.name == name]


def find_metadata_files(index: DirectoryIndex) -> list[LabelInput]:
    """Return the Hugging Face and Roboflow label files, with the splits of their directories."""
    files = {
        path: TableFile(index.store, file_info)
        for path, file_info in index.other_files.items()
        if _METADATA_FILE_NAME.fullmatch(file_info.name)
        # In a segmentation export, Roboflow's `_classes.csv` lists mask values instead of images.
        and b"Pixel Value" not in index.store.read_range(file_info, 0, 32)
    }
    directory_names = {path: posixpath.basename(posixpath.dirname(path)) for path in files}
    splits = infer_directory_splits(set(directory_names.values())) or {}
    return [LabelInput(splits.get(directory_names[path]), file) for path, file in files.items()]


def match_text_files(
    label_index: DirectoryIndex, image_index: DirectoryIndex, images: list[ImageFile]
) -> dict[str, TableFile]:
    """Map the name of each of `images` that has a .txt file in `label_index` to that file."""
    prefix = image_index.get_relative_path(label_index.store, label_index.directory)
    if prefix is None:
        prefix = posixpath.basename(label_index.directory.rstrip("/"))
    text_files = {
        posixpath.join(prefix, path): file
        for path, file in find_files_by_extension(label_index, ".txt").items()
    }
    matches = SidecarMatcher(text_files).match_images(image.name for image in images)
    files_by_image = {}
    for image, paths in zip(images, matches, strict=True):
        if len(paths) > 1:
            message = f"{image.name!r} matches both {paths[0]!r} and {paths[1]!r}. Remove one."
            raise DataError(message, redact_url(label_index.directory), kind="labels")
        if paths:
            files_by_image[image.name] = text_files[paths[0]]
    return files_by_image


def are_yolo_label_files(files: Iterable[TableFile]) -> bool:
    """Return whether the first non-blank file has YOLO labels. True if all files are blank."""
    return next((result for result in map(yolo.is_label_file, files) if result is not None), True)


def are_mostly_numeric(files: Iterable[TableFile]) -> bool:
    """Return whether the first few files contain at least 4 numbers, and more than other words."""
    sample = itertools.islice(files, _TEXT_SAMPLE_FILE_COUNT)
    words = [word for file in sample for word in re.findall(r"[^\s,]+", file.read_text())]
    return 2 * sum(map(is_number, words)) > max(len(words), 6)
