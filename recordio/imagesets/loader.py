"""Loads an image set from a path and the label options, and numbers its classes."""

import functools
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping

from recordio.errors import DataError, Error, StorageError, UsageError
from recordio.formatting import escape_unprintable, format_name_list, format_option
from recordio.imagesets.builder import ImageSetBuilder
from recordio.imagesets.core.class_name_files import resolve_classes_option
from recordio.imagesets.core.class_numbering import (
    align_class_indices,
    apply_classes_option,
    check_near_duplicate_classes,
    get_used_class_names,
    sort_class_names,
)
from recordio.imagesets.core.image_set import SEGMENTATION_MASK_KEY, ImageSet
from recordio.imagesets.core.name_patterns import infer_file_split, is_training_sibling
from recordio.imagesets.core.options import (
    DataFrame,
    LabelOptions,
    LabelSource,
    check_label_options,
)
from recordio.imagesets.encoding.masks import resolve_mask_spec
from recordio.imagesets.files.class_directories import assign_splits_from_directories
from recordio.imagesets.files.directory_index import IMAGE_NAME_PATTERN, DirectoryIndex
from recordio.imagesets.label_detection import LabelInput
from recordio.storage.paths import join_path, redact_url, split_path
from recordio.storage.resolver import resolve_store
from recordio.storage.store import FileInfo, Store
from recordio.tables.options import reject_unused_options
from recordio.tables.table_file import TableFile
from recordio.types import PathLike, StorageOptions


def load_image_set(
    source: PathLike,
    options: LabelOptions,
    storage_options: StorageOptions = None,
    *,
    infer_splits: bool = True,
    require_boxes: bool | None = None,
) -> tuple[ImageSet, DirectoryIndex]:
    """Return the labeled images at `source`, and the index of their directory.

    Args:
        source: The image directory. Without the `labels` option, it may instead be a label file in
            that directory.
        options: Overrides for label detection. An option without any effect raises `UsageError`.
        storage_options: Credentials and settings for remote paths.
        infer_splits: Whether to infer the splits of labeled images from their directories, and
            from columns other than `split`.
        require_boxes: Whether a label table must be read as boxes. None detects that.
    """
    check_label_options(options)
    index, label_inputs = _resolve_source(source, options.get("labels"), storage_options)
    classes = options.get("classes")
    class_names = None if classes is None else resolve_classes_option(classes, storage_options)
    create_builder = functools.partial(
        ImageSetBuilder, index, options, class_names, infer_splits, require_boxes
    )
    builder = create_builder()
    images = builder.build_image_set(label_inputs)
    path = label_inputs[0].display_path if label_inputs else redact_url(index.directory)
    if not images.files and not images.problems:
        raise DataError("The labels name no images.", path, kind="empty")
    reject_unused_options(options, builder.used_options, _describe_input(images, path))
    if infer_splits and "splits" not in images.detected_format:
        assign_splits_from_directories(images)
    if class_names:
        apply_classes_option(images, class_names)
    elif images.class_names:
        check_near_duplicate_classes(get_used_class_names(images), path)
        _align_with_training_split(images, label_inputs, create_builder)
    if SEGMENTATION_MASK_KEY in images.columns:
        resolve_mask_spec(images)
    _report_images_in_several_splits(images)
    return images, index


def _resolve_source(
    source: PathLike, labels: LabelSource | None, storage_options: StorageOptions
) -> tuple[DirectoryIndex, list[LabelInput]]:
    """Return the index of the image directory, and the label inputs that were passed."""
    store, file_info = _stat_existing_path(source, storage_options)
    if file_info.is_directory:
        label_inputs = [] if labels is None else _resolve_labels_option(labels, storage_options)
        return DirectoryIndex(store, file_info.path), label_inputs
    display_path = escape_unprintable(redact_url(file_info.path))
    if labels is not None:
        raise UsageError(
            f"With {format_option('labels')}, the source must be the image directory; got the file "
            f"{display_path}."
        )
    if IMAGE_NAME_PATTERN.fullmatch(file_info.name):
        raise UsageError(
            f"The source must be a directory or a label file; got the image {display_path}. Pass "
            "its directory."
        )
    directory, _ = split_path(file_info.path)
    return DirectoryIndex(store, directory), _resolve_labels_option(source, storage_options)


def _stat_existing_path(path: PathLike, storage_options: StorageOptions) -> tuple[Store, FileInfo]:
    store, store_path = resolve_store(path, storage_options)
    file_info = store.stat(store_path)
    if file_info is None:
        raise StorageError(f"{escape_unprintable(redact_url(store_path))} doesn't exist.")
    return store, file_info


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _resolve_labels_option(
    labels: LabelSource, storage_options: StorageOptions
) -> list[LabelInput]:
    """Return the inputs for one label source, a list of paths, or a dict of sources by split.

    A path may have a prefix such as `val=`. In a list, its split is otherwise taken from its name.
    """
    sources: list[tuple[str | None, DataFrame]]
    if isinstance(labels, Mapping):
        sources = list(labels.items())
    elif isinstance(labels, list | tuple) and labels and all(map(_is_path, labels)):
        sources = [(None, path) for path in labels]
    else:
        sources = [(None, labels)]
    label_inputs = []
    for split, source in sources:
        prefix_match = re.fullmatch(r"(\w+)=(.+)", source) if isinstance(source, str) else None
        if prefix_match and not os.path.exists(source):
            split, source = prefix_match.groups()
        if split is not None and not re.fullmatch(r"[a-z0-9_]+", str(split)):
            raise UsageError(
                f"A split name in {format_option('labels')} must consist of lowercase letters, "
                f"digits and underscores, as train and val do; got {split!r}."
            )
        if _is_path(source):
            source = TableFile(*_stat_existing_path(source, storage_options))
        if split is None and len(sources) > 1:
            split = infer_file_split(source.display_path)
        label_inputs.append(LabelInput(split, source))
    return label_inputs


def _describe_input(images: ImageSet, path: str) -> str:
    """Describe the detected format, for the error about an option that has no effect."""
    detected_format = images.detected_format
    details = [
        f"detected format: {detected_format['format']}",
        f"task: {detected_format.get('labels', 'none')}",
    ]
    if "files" not in detected_format:
        details.append(f"no label file was passed as {format_option('labels')}")
    return f"{escape_unprintable(path)} ({'; '.join(details)})"


def _align_with_training_split(
    images: ImageSet, label_inputs: list[LabelInput], create_builder: Callable[[], ImageSetBuilder]
) -> None:
    """Number the classes of `val.csv` as in the adjacent `train.csv`, or of `val/` as in `train/`.

    Otherwise a split that lacks a class would shift the indices of all later classes.
    """
    if not label_inputs:
        store, path = images.store, images.directory
    elif len(label_inputs) == 1 and isinstance(file := label_inputs[0].source, TableFile):
        store, path = file.store, file.file_info.path
    else:
        return
    try:
        sibling = _find_training_sibling(store, path)
        if sibling is None:
            return
        if label_inputs:
            training_input = LabelInput(None, TableFile(store, sibling))
            class_names = create_builder().build_image_set([training_input]).class_names or []
        else:
            class_names = _list_class_directories(store, sibling.path)
            if not set(class_names).issuperset(images.class_names or ()):
                return
    except Error:  # the training split is not an input, so its errors are ignored
        return
    used_names = get_used_class_names(images)
    if class_names != images.class_names and set(class_names).intersection(used_names):
        check_near_duplicate_classes(used_names, redact_url(images.directory), class_names)
        align_class_indices(images, class_names)
        images.notes.append(f"The classes are numbered as in {escape_unprintable(sibling.name)}.")


def _find_training_sibling(store: Store, path: str) -> FileInfo | None:
    """Return the one file or directory next to `path` that is its training split, if any."""
    directory, name = split_path(store.get_real_path(path) if store.is_local else path.rstrip("/"))
    if infer_file_split(name) is None or not store.can_list:
        return None
    siblings = [other for other in store.list_names(directory) if is_training_sibling(name, other)]
    return store.stat(join_path(directory, siblings[0])) if len(siblings) == 1 else None


def _list_class_directories(store: Store, directory: str) -> list[str]:
    names = (entry.name for entry in store.list_entries(directory) if entry.is_directory)
    return sort_class_names({unicodedata.normalize("NFC", name) for name in names})


def _report_images_in_several_splits(images: ImageSet) -> None:
    if len({file.split for file in images.files}) < 2:
        return
    split_counts = Counter(name for name, _ in {(file.name, file.split) for file in images.files})
    if names := sorted(name for name, split_count in split_counts.items() if split_count > 1):
        images.notes.append(f"Images in more than one split: {format_name_list(names, 3)}.")
