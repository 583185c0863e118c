"""Distinguishes segmentation masks from photos, and from a class that is named `mask`."""

from recordio.errors import UsageError
from recordio.formatting import escape_unprintable, format_option
from recordio.imagesets.core.image_set import ImageFile
from recordio.imagesets.core.name_patterns import (
    can_be_class_directory,
    get_mask_pairing_stem,
    get_parent_names,
    is_generic_image_directory,
    is_mask_directory,
    is_mask_path,
)
from recordio.imagesets.files.directory_index import DirectoryIndex
from recordio.storage.paths import join_path, redact_url, to_relative_path
from recordio.storage.resolver import resolve_store
from recordio.types import PathLike


def list_masks(index: DirectoryIndex, masks_option: PathLike) -> list[ImageFile]:
    """Return the mask files that the `masks` option selects.

    The option is a directory's path, or a directory name that may occur at any depth among the
    images, such as `masks` in `train/masks`.
    """
    if index.store.is_local:
        store, path = resolve_store(masks_option)
    else:
        store, path = index.store, str(masks_option)
    file_info = store.stat(path) if store.is_local or "://" in path else None
    is_directory = file_info is not None and file_info.is_directory
    relative_path = index.get_relative_path(store, path) if is_directory else None
    if is_directory and relative_path is None and store.is_local:  # outside the image directory
        root = index.store.get_absolute_path(index.directory)
        prefix = to_relative_path(store.get_absolute_path(path), root)
        files = DirectoryIndex(store, path).image_files
        masks = [file._replace(name=f"{prefix}/{file.name}") for file in files]
    elif relative_path == "":  # the image directory itself
        masks = [file for file in index.image_files if is_mask_path(file.name)]
    elif relative_path is not None:
        prefix = join_path(relative_path, "")
        masks = [file for file in index.image_files if file.name.startswith(prefix)]
    else:
        masks = [file for file in index.image_files if f"/{path.strip('/')}/" in f"/{file.name}"]
    if not masks:
        raise UsageError(
            f"{format_option('masks')} refers to {escape_unprintable(redact_url(path))}, which "
            "contains no masks."
        )
    return masks


def detect_masks(files: list[ImageFile]) -> list[ImageFile]:
    """Return the files that are named like masks, if most of them pair with another image.

    The result is empty if `mask/` appears to be a class, as in a face mask dataset.
    """
    masks = [file for file in files if is_mask_path(file.name)]
    # Pascal VOC has instance masks too. Use its class masks.
    masks = [mask for mask in masks if "SegmentationClass/" in mask.name] or masks
    if not masks:
        return []
    mask_names = {mask.name for mask in masks}
    images = [file for file in files if file.name not in mask_names]
    image_stems = {get_mask_pairing_stem(file.name) for file in images}
    paired_count = sum(get_mask_pairing_stem(name) in image_stems for name in mask_names)
    if 2 * paired_count <= min(len(mask_names), len(images)):
        return []
    return [] if _is_mask_a_class(mask_names, images) else masks


def _is_mask_a_class(mask_names: set[str], images: list[ImageFile]) -> bool:
    """Return whether the files `mask_names` look like one class, and `images` like the others."""
    parent_names = (name for file in images for name in get_parent_names(file.name))
    if any(map(is_generic_image_directory, parent_names)):
        return False
    are_in_class_directories = all(
        _get_class_directory_names(file.name) and not is_in_mask_directory(file) for file in images
    )
    are_masks_jpeg = all(name.lower().endswith((".jpg", ".jpeg")) for name in mask_names)
    has_related_class = any(  # such as `no_mask`
        "mask" in file.name.rpartition("/")[0].lower() for file in images
    )
    return are_in_class_directories and (are_masks_jpeg or has_related_class)


def _get_class_directory_names(path: str) -> tuple[str, ...]:
    return tuple(filter(can_be_class_directory, get_parent_names(path)))


def has_class_directories(files: list[ImageFile]) -> bool:
    """Return whether the files are in several directories, ignoring splits and generic names."""
    directories = {file.name.rpartition("/")[0] for file in files}
    return len({_get_class_directory_names(f"{directory}/") for directory in directories}) > 1


def is_in_mask_directory(file: ImageFile) -> bool:
    return any(map(is_mask_directory, get_parent_names(file.name)))


def describe_mask_location(masks: list[ImageFile], index: DirectoryIndex) -> str:
    """Return the value of the `masks` option that would select `masks`."""
    directory_names = list(filter(is_mask_directory, get_parent_names(masks[0].name)))
    if directory_names and all(f"/{directory_names[-1]}/" in f"/{mask.name}" for mask in masks):
        return directory_names[-1]
    return redact_url(index.directory)
