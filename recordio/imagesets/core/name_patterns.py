"""Recognizes splits, masks and generic image directories by their file and directory names."""

import functools
import posixpath
import re
from collections.abc import Collection

from recordio.storage.paths import casefold_name

SPLIT_NAMES = ("train", "training", "val", "valid", "validation", "test", "testing", "eval", "dev")
TRAINING_SPLIT_NAMES = ("train", "training")
_CANONICAL_SPLITS = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}
_SPLIT_ALTERNATIVES = "|".join(sorted(SPLIT_NAMES, key=len, reverse=True))
_SPLIT_WORD = re.compile(rf"(?<![a-z])({_SPLIT_ALTERNATIVES})(?![a-z])", re.IGNORECASE)
_SPLIT_DIRECTORY = re.compile(
    rf"(?:.*[ _.-])?({_SPLIT_ALTERNATIVES}|pred|unlabell?ed)"
    r"(?:[ _.-]?(?:set|data|images?|imgs?|split|jpe?g|png|tif|v?\d+|(?-i:[AB])))*",
    re.IGNORECASE,
)
_GENERIC_IMAGE_DIRECTORY = re.compile(
    r"(jpeg|png|raw)?[ _-]?(images?|imgs?)(_\d)?|leftImg8bit|img_dir", re.IGNORECASE
)
_MASK_DIRECTORY = re.compile(
    r"(.*[ _-])?(masks?|labels?|annotations?|trimaps?|seg(mentation)?s?|gts?|ground[ _-]?truths?)"
    r"|Segmentation(Class|Object)\w*|gt(Fine|Coarse)|ann_dir|\w+Masks",
    re.IGNORECASE,
)
_MASK_AFFIX = re.compile(
    r"[ _.-](masks?|seg(mentation)?|gt|labels?|l|gt(fine|coarse)_labelids)\Z"
    r"|\A(mask|seg|gt|label)[ _-]"
)
_IMAGE_AFFIX = re.compile(r"[ _.-](image|img|sat|rgb|leftimg8bit)\Z|\A(image|img)[ _-]")


def strip_extension(path: str) -> str:
    return posixpath.splitext(path)[0]


def get_stem(path: str) -> str:
    """Return the file name in `path` without its extension."""
    return strip_extension(path.rpartition("/")[2])


def get_parent_names(path: str) -> list[str]:
    """Return the directory names in a file's `path`, outermost first."""
    return path.split("/")[:-1]


@functools.lru_cache(maxsize=4096)
def infer_directory_split(name: str) -> str | None:
    """Return the split that a directory name denotes, or None.

    `Valid` is "valid", and `seg_train`, `training_set` and `train2017` are all "train".
    """
    if name.lower() in SPLIT_NAMES:
        return name.lower()
    match = _SPLIT_DIRECTORY.fullmatch(name)
    return _get_canonical_split(match[1].lower()) if match else None


def infer_directory_splits(names: Collection[str]) -> dict[str, str] | None:
    """Map each directory name to a split name, or return None unless they are all splits.

    Several directories that all denote one split, such as `toy_train` and `old_train`, are classes.
    If only some denote the same split, each of those uses its own normalized name.
    """
    split_by_name = {name: infer_directory_split(name) or "" for name in names}
    splits = list(split_by_name.values())
    if not all(splits) or (len(set(splits)) == 1 and len(names) > 1):
        return None
    return {
        name: split if splits.count(split) == 1 else re.sub("[^a-z0-9]+", "_", name.lower())
        for name, split in split_by_name.items()
    }


def infer_file_split(path: str) -> str | None:
    """Return the split that a label file's name denotes, or else that of its directory."""
    directory, name = posixpath.split(path)
    splits = set(_find_split_words(strip_extension(name)))
    if len(splits) == 1:
        return splits.pop()
    return infer_directory_split(posixpath.basename(directory))


def is_same_split(first: str | None, second: str | None) -> bool:
    """Return whether both splits are known, and are equal or synonyms such as val and valid."""
    if first is None or second is None:
        return False
    return _get_canonical_split(first) == _get_canonical_split(second)


def is_training_sibling(name: str, sibling_name: str) -> bool:
    """Return whether `sibling_name` is `name` for the training split, as train.csv for val.csv."""
    splits = _find_split_words(name)
    sibling_splits = _find_split_words(sibling_name)
    if not splits or not sibling_splits:
        return False
    return (
        splits[0] not in TRAINING_SPLIT_NAMES
        and sibling_splits[0] in TRAINING_SPLIT_NAMES
        and _SPLIT_WORD.sub("", name).lower() == _SPLIT_WORD.sub("", sibling_name).lower()
    )


def _get_canonical_split(split: str) -> str:
    return _CANONICAL_SPLITS.get(split, split)


def _find_split_words(name: str) -> list[str]:
    return [word.lower() for word in _SPLIT_WORD.findall(name)]


def is_generic_image_directory(name: str) -> bool:
    """Return whether a directory has a name such as `images`, which does not denote a class."""
    return bool(_GENERIC_IMAGE_DIRECTORY.fullmatch(name))


def can_be_class_directory(name: str) -> bool:
    return not (infer_directory_split(name) or is_generic_image_directory(name))


@functools.lru_cache(maxsize=4096)
def is_mask_directory(name: str) -> bool:
    return bool(_MASK_DIRECTORY.fullmatch(name))


def is_mask_path(path: str) -> bool:
    """Return whether a directory in `path`, or an affix of its file name, denotes a mask."""
    *directory_names, file_name = path.replace("\\", "/").split("/")
    if any(map(is_mask_directory, directory_names)):
        return True
    return bool(_MASK_AFFIX.search(casefold_name(strip_extension(file_name))))


def get_mask_pairing_stem(path: str) -> str:
    """Return the stem that an image shares with its mask: "7" for `7_img.jpg` and `7_mask.png`."""
    return _IMAGE_AFFIX.sub("", _MASK_AFFIX.sub("", casefold_name(get_stem(path))))
