"""Infers the classes and splits of images from the directories that contain them.

A `level` is an index into the directory names of an image's relative path, counted from 0. The
`class_depth` option counts from 1.
"""

import unicodedata
from collections import defaultdict

from recordio.errors import DataError
from recordio.features.specs.lists import Fixed
from recordio.formatting import format_name_list, format_option
from recordio.imagesets.core.class_numbering import sort_class_names
from recordio.imagesets.core.image_set import UNLABELED, ImageFile, ImageSet
from recordio.imagesets.core.name_patterns import (
    SPLIT_NAMES,
    TRAINING_SPLIT_NAMES,
    can_be_class_directory,
    infer_directory_split,
    infer_directory_splits,
)
from recordio.storage.paths import redact_url

_FileGroups = dict[str, list[ImageFile]]  # by directory name or split name
_Layout = dict[str, _FileGroups]  # the files by split, and then by class
_NO_DIRECTORY = ""  # the group of the files that are not in any directory at a level


def load_directory_layout(
    images: ImageSet,
    files: list[ImageFile],
    class_depth: int | None,
    use_classes: bool,
    has_classes_option: bool,
) -> None:
    """Add `files` to `images`, with the splits and, if `use_classes`, the classes of their paths.

    With `has_classes_option`, a split may have classes that the training split lacks.
    """
    path = redact_url(images.directory)
    if not use_classes:
        split_groups = _infer_unlabeled_splits(files, path)
        layout = {split: {_NO_DIRECTORY: group} for split, group in split_groups.items()}
    elif class_depth:
        layout = _get_layout_at_level(files, class_depth - 1)
    else:
        layout = _infer_layout(files, path)
    directory_names = {name for classes in layout.values() for name in classes}
    class_names = sort_class_names(directory_names - {_NO_DIRECTORY})
    if class_depth and not class_names:
        message = (
            f"{format_option('class_depth', class_depth)} matches nothing: no image is that many "
            "directories deep."
        )
        raise DataError(message, path, kind="layout")
    _check_images_have_classes(layout, path)
    if not has_classes_option:
        _check_training_split_has_all_classes(layout, path)

    class_indices = {name: index for index, name in enumerate(class_names)}
    for split in sorted(layout):
        if class_names and _NO_DIRECTORY in layout[split]:
            images.notes.append(
                f"The split {split} has no class directories, so its label is {UNLABELED}."
            )
        for name, group in layout[split].items():
            fields = {"label": class_indices.get(name, UNLABELED)} if class_names else {}
            images.files += (
                ImageFile(file.name, file.size, file.version, split, fields) for file in group
            )
    images.files.sort(key=lambda file: (file.split, file.fields.get("label", 0), file.name))
    images.detected_format["format"] = "class directories" if class_names else "image directory"
    if layout.keys() != {"train"}:
        images.detected_format["splits"] = "directory names"
    if class_names:
        images.class_names = class_names
        images.columns["label"] = Fixed("int64")
        images.detected_format["labels"] = "single-label classification"


def assign_splits_from_directories(images: ImageSet) -> None:
    """Set the splits from the directory names, for images whose labels specify no split."""
    groups = _group_by_split(images.files)
    if groups and len(groups) > 1:
        splits = {file.name: split for split, group in groups.items() for file in group}
        images.files = [file._replace(split=splits[file.name]) for file in images.files]
        images.detected_format["splits"] = "directory names"


def assign_classes_from_directories(images: ImageSet, class_depth: int | None) -> None:
    """Set the labels from the directory names, for a label table without a label column.

    By default, the classes are at the first level that has several possible class names. Nothing
    changes unless every image is in a class directory.
    """
    level = class_depth - 1 if class_depth else _find_first_class_level(images.files)
    groups = {} if level is None else _group_by_directory(images.files, level)
    if not groups or _NO_DIRECTORY in groups:
        return
    images.class_names = sort_class_names(groups)
    labels = {
        file.name: index for index, name in enumerate(images.class_names) for file in groups[name]
    }
    images.files = [
        file._replace(fields=file.fields | {"label": labels[file.name]}) for file in images.files
    ]
    images.columns["label"] = Fixed("int64")
    images.detected_format["labels"] = "single-label classification by directory name"


def _find_first_class_level(files: list[ImageFile]) -> int | None:
    directories = {file.name.rpartition("/")[0] for file in files}
    names_by_level = zip(*(directory.split("/") for directory in directories), strict=False)
    for level, names in enumerate(names_by_level):
        if len(set(filter(can_be_class_directory, names))) > 1:
            return level
    return None


def _group_by_directory(files: list[ImageFile], level: int) -> _FileGroups:
    """Group `files` by the name of their directory at `level`, or under `_NO_DIRECTORY`."""
    groups = defaultdict(list)
    for file in files:
        parts = file.name.split("/", level + 1)
        groups[parts[level] if len(parts) > level + 1 else _NO_DIRECTORY].append(file)
    normalized_groups: _FileGroups = defaultdict(list)  # macOS stores accents decomposed
    for name, group in groups.items():
        normalized_groups[unicodedata.normalize("NFC", name)] += group
    return normalized_groups


def _group_by_split(files: list[ImageFile]) -> _FileGroups | None:
    """Group `files` by split, or return None unless each has a split directory at some level."""
    groups = defaultdict(list)
    split_directories: dict[str, str | None] = {}  # by the path of a file's directory
    for file in files:
        directory = file.name.rpartition("/")[0]
        if directory not in split_directories:
            split_directories[directory] = _find_split_directory(directory)
        name = split_directories[directory]
        if name is None:
            return None
        groups[name].append(file)
    splits = infer_directory_splits(groups)
    if splits is None or len(set(splits.values())) < len(splits):
        return None
    return {splits[name]: group for name, group in groups.items()}


def _find_split_directory(path: str) -> str | None:
    """Return the first name in `path` that is a split name, or else that denotes a split."""
    names = list(filter(infer_directory_split, path.split("/")))
    exact_names = [name for name in names if name.lower() in SPLIT_NAMES]
    return next(iter(exact_names or names), None)


def _count_wrapper_levels(files: list[ImageFile]) -> int:
    """Count the top levels with one directory that has only subdirectories, as in an archive."""
    level = 0
    while len(groups := _group_by_directory(files, level)) == 1:
        (name,) = groups
        if name == _NO_DIRECTORY or name.lower() in SPLIT_NAMES:
            break
        if _NO_DIRECTORY in _group_by_directory(files, level + 1):
            break
        level += 1
    return level


def _find_class_groups(files: list[ImageFile], level: int) -> tuple[_FileGroups, int]:
    """Return the files of one split by class, and the level of the classes.

    The search starts at `level`, and skips directories such as the second in `seg_train/seg_train`.
    """
    while len(groups := _group_by_directory(files, level)) == 1:
        (name,) = groups
        if can_be_class_directory(name):
            break
        if name.lower() in SPLIT_NAMES and _NO_DIRECTORY in _group_by_directory(files, level + 1):
            break  # in `val/train/1.jpg`, `train` may be a class name
        level += 1
    return groups, level


def _infer_layout(files: list[ImageFile], path: str) -> _Layout:
    """Return the layout of `files` if the levels of the splits and classes are unambiguous."""
    level = _count_wrapper_levels(files)
    top_groups = _group_by_directory(files, level)
    exact_split_names = [name for name in top_groups if name.lower() in SPLIT_NAMES]
    if len(set(map(str.lower, exact_split_names))) < len(exact_split_names):
        names = format_name_list(exact_split_names)
        raise DataError(f"The split directories {names} differ only in case.", path, kind="layout")
    splits = infer_directory_splits(top_groups)
    if splits and (len(top_groups) > 1 or exact_split_names):
        classes_and_levels = {
            splits[name]: _find_class_groups(group, level + 1) for name, group in top_groups.items()
        }
    else:
        # One directory named `train` among many others, or without subdirectories, is a class.
        has_split_with_classes = len(top_groups) <= 3 and any(
            len(_group_by_directory(top_groups[name], level + 1)) > 1 for name in exact_split_names
        )
        if len(exact_split_names) > 1 or has_split_with_classes or _are_mostly_splits(top_groups):
            advice = f" If these are classes, pass their depth as {format_option('class_depth')}."
            raise _build_outside_splits_error(top_groups, path, advice)
        classes_and_levels = {"train": _find_class_groups(files, level)}
    for classes, class_level in classes_and_levels.values():
        _check_class_level_is_unambiguous(classes, class_level, path)
    return {split: classes for split, (classes, _) in classes_and_levels.items()}


def _get_layout_at_level(files: list[ImageFile], level: int) -> _Layout:
    """Return the layout in which the directories at `level` are the classes."""
    split_groups = _group_by_split(files) or {"train": files}
    layout = {split: _group_by_directory(group, level) for split, group in split_groups.items()}
    has_class_named_like_split = any(
        infer_directory_split(name) for classes in layout.values() for name in classes
    )
    if has_class_named_like_split and all(len(classes) == 1 for classes in layout.values()):
        return {"train": _group_by_directory(files, level)}  # the apparent splits are the classes
    return layout


def _infer_unlabeled_splits(files: list[ImageFile], path: str) -> _FileGroups:
    if split_groups := _group_by_split(files):
        return split_groups
    top_groups = _group_by_directory(files, _count_wrapper_levels(files))
    if _are_mostly_splits(top_groups):
        raise _build_outside_splits_error(top_groups, path)
    return {"train": files}


def _are_mostly_splits(groups: _FileGroups) -> bool:
    """Return whether at least half of the directories denote splits, and not all the same one."""
    splits = list(filter(None, map(infer_directory_split, groups)))
    return len(set(splits)) > 1 and 2 * len(splits) >= len(groups)


def _build_outside_splits_error(groups: _FileGroups, path: str, advice: str = "") -> DataError:
    split_names = list(filter(infer_directory_split, groups))
    other_names = (
        name or files[0].name for name, files in groups.items() if name not in split_names
    )
    return DataError(
        f"Some images are outside the split directories {format_name_list(split_names)}: "
        f"{format_name_list(other_names)}. Move them into a split, or remove them.{advice}",
        path,
        kind="layout",
    )


def _check_class_level_is_unambiguous(classes: _FileGroups, level: int, path: str) -> None:
    """Raise if the class directories have mostly the same subdirectories.

    With `fold1/cat`, `fold1/dog`, `fold2/cat` and `fold2/dog`, either level could be the classes.
    """
    if len(classes) < 2:
        return
    common_names: set[str] | None = None
    all_names: set[str] = set()
    for files in classes.values():
        names = _group_by_directory(files, level + 1).keys() - {_NO_DIRECTORY}
        common_names = names if common_names is None else common_names & names
        all_names |= names
        if len(common_names) < 2:
            return
    if common_names and 2 * len(common_names) >= len(all_names):
        raise DataError(
            f"The directories {format_name_list(classes, 4)} each contain "
            f"{format_name_list(sorted(common_names), 4)}, so either level could be the classes. "
            f"Pass {format_option('class_depth', level + 1)} for the outer level, or "
            f"{format_option('class_depth', level + 2)} for the inner level.",
            path,
            kind="layout",
        )


def _check_images_have_classes(layout: _Layout, path: str) -> None:
    """Raise if a split has both class directories and images outside them."""
    for classes in layout.values():
        if _NO_DIRECTORY in classes and len(classes) > 1:
            names = format_name_list((file.name for file in classes[_NO_DIRECTORY]), 3)
            raise DataError(
                f"Some images are in no class directory: {names}. Move them, or pass "
                f"{format_option('labels')} or {format_option('no_label', True)}.",
                path,
                kind="layout",
            )


def _check_training_split_has_all_classes(layout: _Layout, path: str) -> None:
    training_classes = next((layout[name] for name in TRAINING_SPLIT_NAMES if name in layout), None)
    if not training_classes:
        return
    for split, classes in sorted(layout.items()):
        if extra_names := sorted(classes.keys() - training_classes.keys() - {_NO_DIRECTORY}):
            raise DataError(
                f"The split {split} has classes that the training split lacks: "
                f"{format_name_list(extra_names)}. Rename or remove them, or pass "
                f"{format_option('classes')} or {format_option('no_label', True)}.",
                path,
                kind="layout",
            )
