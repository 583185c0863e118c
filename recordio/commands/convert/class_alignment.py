"""Gives new images the class indices that the retained splits of the output directory use."""

from collections.abc import Collection

from recordio.commands.convert.existing_splits import ExistingSplit
from recordio.errors import DataError, UsageError
from recordio.features.class_names import merge_class_names
from recordio.formatting import format_name_list, format_option
from recordio.imagesets.core.class_numbering import (
    BACKGROUND_CLASS,
    align_class_indices,
    assign_names_to_integer_labels,
    check_near_duplicate_classes,
    get_used_class_names,
    mark_unlabeled,
)
from recordio.imagesets.core.image_set import ImageSet
from recordio.imagesets.core.name_patterns import TRAINING_SPLIT_NAMES
from recordio.storage.paths import redact_url
from recordio.types import ImageLayout

_LAYOUTS_WITH_BACKGROUND = ("imagenet", "detection")  # these reserve class index 0


def align_classes(
    images: ImageSet,
    output_split_names: Collection[str],
    retained_splits: list[ExistingSplit],
    layout: ImageLayout,
    has_explicit_classes: bool,
) -> None:
    """Renumber the labels of `images` to match `retained_splits`, or raise if they cannot match.

    With `has_explicit_classes`, the caller chose the indices, so they must already match.
    """
    explicit_names = images.class_names if has_explicit_classes else None
    if not explicit_names:
        existing_names = {name for split in retained_splits for name in split.class_names or ()}
        check_near_duplicate_classes(
            get_used_class_names(images), redact_url(images.directory), existing_names
        )
    _check_splits_readable(retained_splits)
    if labeled_splits := [split for split in retained_splits if split.has_labels]:
        _renumber_labels(images, output_split_names, labeled_splits, layout)
    if explicit_names and (images.class_names or [])[: len(explicit_names)] != explicit_names:
        raise UsageError(
            f"{format_option('classes')} assigns other class indices than the existing splits in "
            "the output directory. Remove it."
        )


def _check_splits_readable(splits: list[ExistingSplit]) -> None:
    for split in splits:
        if split.shard_set.errors and not split.shard_set.shards:
            error = split.shard_set.errors[0]
            message = f"{error.message} Repair or remove the split {split.name} first."
            raise DataError(message, error.path, error.record, error.offset, error.kind)


def _renumber_labels(
    images: ImageSet,
    output_split_names: Collection[str],
    labeled_splits: list[ExistingSplit],
    layout: ImageLayout,
) -> None:
    class_names = merge_class_names(
        [(split.name, split.class_names) for split in labeled_splits],
        "Convert them again, in one run.",
    )
    if not class_names:
        if images.class_names:
            raise _build_label_type_error(labeled_splits, "integer labels", "class names")
        return
    if images.label_key is None:
        if all(split.get_spec("label") for split in labeled_splits):
            mark_unlabeled(images, class_names)
        return
    if not images.class_names:
        assign_names_to_integer_labels(images, class_names, allow_indices=False)
    if not images.class_names:
        raise _build_label_type_error(labeled_splits, "class names", "integer labels")

    first_split = labeled_splits[0]
    has_background = (
        class_names[0] == BACKGROUND_CLASS and first_split.layout in _LAYOUTS_WITH_BACKGROUND
    )
    if has_background != (layout in _LAYOUTS_WITH_BACKGROUND):
        raise UsageError(
            f"The split {first_split.name} has another layout, whose class indices start at "
            f"{int(has_background)}. Pass the same {format_option('layout')} and "
            f"{format_option('labels')}, or convert into another directory."
        )
    if has_background and not images.has_boxes:
        class_names = class_names[1:]  # the imagenet layout adds it when it writes a record
    if images.has_multi_hot_labels != any(map(_has_multi_hot_labels, labeled_splits)):
        raise UsageError(
            "Either the existing splits or these images have multi-hot labels, but not both. "
            "Convert all splits in one run."
        )
    writes_training_split = any(name in TRAINING_SPLIT_NAMES for name in output_split_names)
    retains_training_split = any(split.name in TRAINING_SPLIT_NAMES for split in labeled_splits)
    new_class_names = sorted(set(get_used_class_names(images)) - set(class_names))
    if new_class_names and retains_training_split and not writes_training_split:
        raise DataError(
            "These images have classes that the training split lacks: "
            f"{format_name_list(new_class_names)}. Rename or remove them.",
            redact_url(images.directory),
            kind="layout",
        )
    align_class_indices(images, class_names)


def _has_multi_hot_labels(split: ExistingSplit) -> bool:
    return getattr(split.get_spec("label"), "dtype", None) == "float32"


def _build_label_type_error(
    splits: list[ExistingSplit], existing_type: str, new_type: str
) -> UsageError:
    return UsageError(
        f"The existing splits ({format_name_list(split.name for split in splits)}) have "
        f"{existing_type}, but these images have {new_type}, so their classes cannot be matched. "
        "Convert all splits in one run, or into another directory."
    )
