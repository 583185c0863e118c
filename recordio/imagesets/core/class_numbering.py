"""Assigns an index to each class, and renumbers the labels of an `ImageSet`."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence

from recordio.errors import DataError, UsageError
from recordio.features.specs.lists import Fixed
from recordio.formatting import format_name_list, format_option
from recordio.imagesets.core.image_set import UNLABELED, ImageSet
from recordio.types import Element

BACKGROUND_CLASS = "background"  # class 0 in TensorFlow's record layouts


def sort_class_names(names: Collection[str]) -> list[str]:
    """Sort `names` as strings, or by value if all are integers, so that "10" follows "9"."""
    if all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in names):
        return sorted(names, key=lambda name: (int(name), name))
    return sorted(names)


def check_near_duplicate_classes(
    names: Iterable[str], path: str, existing_names: Collection[str] = ()
) -> None:
    """Raise if two class names differ only in case, Unicode form, outer spaces or a final period.

    `existing_names` are the classes of an existing dataset, which may be near duplicates of each
    other. Single characters are exempt, because `a` and `A` are distinct classes in OCR data.
    """
    spellings = {_normalize_class_name(name): name for name in existing_names}
    for name in names:
        if len(name) <= 1 or name in existing_names:
            continue
        first_spelling = spellings.setdefault(_normalize_class_name(name), name)
        if first_spelling != name:
            raise DataError(
                f"The labels {first_spelling!r} and {name!r} differ only in case, Unicode form or "
                "punctuation. Use one spelling, or list both in "
                f"{format_option('classes')} if they are different classes.",
                path,
                kind="labels",
            )


def _normalize_class_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().strip().rstrip(".")


def get_used_class_names(images: ImageSet) -> list[str]:
    """Return the class names that occur in labels. A COCO file can also declare unused ones."""
    class_names = images.class_names or []
    if images.has_multi_hot_labels or not images.label_key:
        return list(class_names)
    used_labels = _collect_labels(images)
    return [name for index, name in enumerate(class_names) if index in used_labels]


def _collect_labels(images: ImageSet) -> set[Element]:
    """Return the distinct label values, with lists of labels flattened."""
    key = images.label_key or ""
    values = (file.fields[key] for file in images.files)
    return {label for value in values for label in (value if isinstance(value, list) else [value])}


def _map_labels(images: ImageSet, function: Callable[[Element], Element]) -> None:
    """Replace the label field of each image with `function(label)`."""
    key = images.label_key or ""
    images.files = [
        file._replace(fields=file.fields | {key: function(file.fields[key])})
        for file in images.files
    ]


def _renumber_labels(images: ImageSet, new_by_old: dict[int, int]) -> None:
    new_by_old = new_by_old | {UNLABELED: UNLABELED}

    def renumber_label(label: Element) -> Element:
        return [new_by_old[item] for item in label] if type(label) is list else new_by_old[label]

    _map_labels(images, renumber_label)


def assign_names_to_integer_labels(
    images: ImageSet, class_names: Sequence[str], allow_indices: bool
) -> None:
    """Give class names to an image set that has integer labels and no names.

    If the text of every label is in `class_names`, as for the directories `0` and `1`, that text is
    the label's name. Otherwise, with `allow_indices`, the labels are indices into `class_names`.
    """
    if images.class_names or getattr(images.columns.get("label"), "dtype", None) != "int64":
        return
    labels = sorted(_collect_labels(images) - {UNLABELED})
    if set(map(str, labels)) <= set(class_names):
        images.class_names = list(map(str, labels))
        _renumber_labels(images, {label: index for index, label in enumerate(labels)})
    elif allow_indices:
        if invalid_labels := [label for label in labels if not 0 <= label < len(class_names)]:
            raise UsageError(
                f"The label {invalid_labels[-1]} is out of range for the {len(class_names):,} "
                "class names, which are numbered from 0. If the labels start at 1, put a "
                f"placeholder name first in {format_option('classes')}."
            )
        images.class_names = list(class_names)


def align_class_indices(images: ImageSet, reference_names: Sequence[str]) -> None:
    """Renumber the classes to their indices in `reference_names`, and append any other classes."""
    old_names = images.class_names or []
    reference_set = set(reference_names)
    new_names = [*reference_names, *(name for name in old_names if name not in reference_set)]
    if images.has_multi_hot_labels:
        old_indices = [old_names.index(name) if name in old_names else None for name in new_names]
        _map_labels(images, lambda vector: [0.0 if i is None else vector[i] for i in old_indices])
        images.columns["label"] = Fixed("float32", len(new_names))
    elif new_names[: len(old_names)] != old_names:
        new_indices = {name: index for index, name in enumerate(new_names)}
        _renumber_labels(images, {index: new_indices[name] for index, name in enumerate(old_names)})
    images.class_names = new_names


def apply_classes_option(images: ImageSet, class_names: list[str]) -> None:
    """Number the classes exactly as `class_names` lists them, after the background for boxes."""
    if not images.label_key:
        images.class_names = class_names
        return
    if images.has_boxes and class_names[0] != BACKGROUND_CLASS:
        class_names = [BACKGROUND_CLASS, *class_names]
    assign_names_to_integer_labels(images, class_names, allow_indices=True)
    if not images.class_names:
        raise UsageError(
            f"{format_option('classes')} can't be applied, because the labels are floating-point "
            "numbers. Remove it."
        )
    if unlisted_names := sorted(set(get_used_class_names(images)) - set(class_names)):
        raise UsageError(
            f"{format_option('classes')} must list every class in the labels; it lacks "
            f"{format_name_list(map(repr, unlisted_names))}."
        )
    align_class_indices(images, class_names)
    images.class_names = class_names


def mark_unlabeled(images: ImageSet, class_names: list[str]) -> None:
    """Add a label column with `class_names`, in which every image is `UNLABELED`."""
    images.class_names = class_names
    images.columns["label"] = Fixed("int64")
    images.files = [
        file._replace(fields=file.fields | {"label": UNLABELED}) for file in images.files
    ]
    images.notes.append(f"These images have no classes, so their label is {UNLABELED}.")
