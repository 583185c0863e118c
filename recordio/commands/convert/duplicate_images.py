"""Finds the source images that the existing splits already contain.

An image is encoded with a split's options, and then compared with the stored bytes by hash.
"""

import hashlib
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from fastcrc import crc32

from recordio.commands.convert.existing_splits import (
    IMAGENET_LABEL_KEY,
    SOURCE_CHECKSUM_NOTE,
    ExistingSplit,
)
from recordio.concurrency.task_runner import show_progress
from recordio.concurrency.thread_pool import map_in_order
from recordio.errors import DataError, StorageError, UsageError
from recordio.format.example_decoder import FeatureValues, encode_utf8
from recordio.format.example_encoder import encode_example
from recordio.formatting import escape_unprintable, format_count, format_name_list, format_option
from recordio.imagesets.annotations.objects import OBJECT_MASKS_KEY
from recordio.imagesets.core.image_set import SEGMENTATION_MASK_KEY, ImageFile, ImageSet
from recordio.imagesets.encoding.record_builder import prepare_field_value
from recordio.imagesets.encoding.transcoder import ImageTranscoder

# The label is compared by class name instead. For the other keys, the stored value differs from
# that in `ImageFile.fields`, or depends on the annotation file and not on the image.
_UNCOMPARED_COLUMNS = (
    "label",
    SEGMENTATION_MASK_KEY,
    OBJECT_MASKS_KEY,
    "image/object/area",
    "image/source_id",
)


class _ExistingRecord(NamedTuple):
    """The parts of a stored record that an append compares."""

    split: ExistingSplit
    image_hash: int
    class_names: list[str] | None  # None if the label is not a class index
    annotation_hash: int  # of the other compared columns


_RecordsByName = dict[bytes, list[_ExistingRecord]]


def hash_source_file(name: str, data: bytes) -> int:
    """Hash a file's name and content. Manifests store the sum, so this must never change."""
    return _hash_bytes(encode_utf8(name) + crc32.iscsi(data).to_bytes(4))


def _hash_bytes(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=12).digest())


def check_no_shared_images(
    images: ImageSet, splits: list[ExistingSplit], transcoder: ImageTranscoder, thread_count: int
) -> None:
    """Raise if one of `splits` contains one of `images`, which would leak it into evaluation.

    For a split without recorded encoding options, the defaults and `transcoder` are both tried.
    """
    hashes_by_transcoder: dict[ImageTranscoder, dict[str, int]] = {}
    for split in splits:
        stored_hashes, stored_names = set(), set()
        for record in split.iter_records():
            image, file_name = split.get_image_and_name(record)
            stored_hashes.add(_hash_bytes(image))
            stored_names.add(file_name)

        candidates = [split.transcoder] if split.transcoder else [ImageTranscoder(), transcoder]
        for candidate in candidates:
            if candidate not in hashes_by_transcoder:
                hashes_by_transcoder[candidate] = _hash_encoded_images(
                    images, images.files, candidate, thread_count
                )
            hashes = hashes_by_transcoder[candidate]
            if shared_names := sorted(name for name in hashes if hashes[name] in stored_hashes):
                raise UsageError(
                    f"The existing split {escape_unprintable(split.name)} already contains "
                    f"{len(shared_names):,} of these images: {format_name_list(shared_names, 3)}. "
                    "Convert that split again in this run, remove its shards, or convert into "
                    "another directory."
                )
        _check_no_ambiguous_names(
            split, [name for name in hashes if encode_utf8(name) in stored_names]
        )


def drop_existing_images(
    images: ImageSet, splits: list[ExistingSplit], transcoder: ImageTranscoder, thread_count: int
) -> None:
    """Remove the files from `images` that `splits` contain, and raise if their labels differ."""
    compared_keys = [key for key in images.columns if key not in _UNCOMPARED_COLUMNS]
    records_by_name = _read_existing_records(splits, compared_keys)

    # If the files with known names are exactly the original sources, none needs to be encoded.
    known_files = [file for file in images.files if encode_utf8(file.name) in records_by_name]
    matches: dict[str, list[_ExistingRecord]] = {}
    if _are_original_sources(images, known_files, splits, thread_count):
        matches = {file.name: records_by_name[encode_utf8(file.name)] for file in known_files}
    # Splits that were converted in separate runs can have different encoding options.
    hashes: dict[str, int] = {}
    for candidate in dict.fromkeys(split.transcoder or transcoder for split in splits):
        unmatched_files = [file for file in images.files if file.name not in matches]
        hashes |= _hash_encoded_images(images, unmatched_files, candidate, thread_count)
        matches |= _match_by_hash(hashes, records_by_name)

    for file in images.files:
        if file.name in matches:
            _check_annotations_unchanged(images, file, matches[file.name], compared_keys)
    for split in splits:
        colliding_names = [
            name
            for name in hashes
            if name not in matches
            and any(record.split is split for record in records_by_name.get(encode_utf8(name), ()))
        ]
        _check_no_ambiguous_names(split, colliding_names)

    new_files = [file for file in images.files if file.name not in matches]
    if skipped_count := len(images.files) - len(new_files):
        skipped_text = format_count(skipped_count, "image")
        images.notes.append(f"Skipped {skipped_text} that the dataset already contains.")
    images.files = new_files


def _check_no_ambiguous_names(split: ExistingSplit, colliding_names: Collection[str]) -> None:
    """Raise if `split` records no encoding options, and stores other bytes for `colliding_names`.

    Such a file is either another image, or the same one encoded differently. Adding it could
    duplicate a record, and skipping it could lose an image.
    """
    if colliding_names and split.transcoder is None:
        raise UsageError(
            f"The split {escape_unprintable(split.name)} has different image data under the same "
            f"file names: {format_name_list(colliding_names, 3)}. Its manifest does not record its "
            "encoding options, so these may be the same images. Pass the "
            f"{format_option('size')}, {format_option('max_side')} and {format_option('quality')} "
            "that it was converted with. If they are different images, rename the files."
        )


def _read_existing_records(splits: list[ExistingSplit], compared_keys: list[str]) -> _RecordsByName:
    records_by_name = defaultdict(list)
    for split in splits:
        for record in split.iter_records():
            image, file_name = split.get_image_and_name(record)
            annotations = {key: record.get(key) for key in compared_keys}
            records_by_name[file_name].append(
                _ExistingRecord(
                    split,
                    _hash_bytes(image),
                    _get_class_names(record, split.class_names),
                    _hash_bytes(encode_example(annotations)),
                )
            )
    return records_by_name


def _get_class_names(
    record: dict[str, FeatureValues], class_names: list[str] | None
) -> list[str] | None:
    labels = record["label"] if "label" in record else record.get(IMAGENET_LABEL_KEY)
    if not isinstance(labels, np.ndarray) or labels.dtype != np.int64:
        return None
    if class_names:
        return [class_names[label] for label in labels.tolist() if label >= 0]
    return [str(label) for label in labels.tolist()]


def _are_original_sources(
    images: ImageSet, files: list[ImageFile], splits: list[ExistingSplit], thread_count: int
) -> bool:
    """Return whether `files` are exactly the files from which `splits` were converted."""

    def hash_file(file: ImageFile) -> int:
        try:
            return hash_source_file(file.name, images.read_file(file))
        except StorageError:
            return 0

    checksums = [split.shard_set.manifests[0].notes.get(SOURCE_CHECKSUM_NOTE) for split in splits]
    if not files or not all(isinstance(checksum, str) for checksum in checksums):
        return False
    expected_sum = sum(int(str(checksum), 16) for checksum in checksums)
    return sum(map_in_order(hash_file, files, thread_count)) == expected_sum


def _hash_encoded_images(
    images: ImageSet, files: list[ImageFile], transcoder: ImageTranscoder, thread_count: int
) -> dict[str, int]:
    """Return, by file name, the hash of the bytes that `transcoder` would store.

    Invalid files are omitted. They are reported when they are converted.
    """

    def hash_file(file: ImageFile) -> int | None:
        try:
            return _hash_bytes(transcoder.transcode_file(images.read_file(file), verify=False).data)
        except (DataError, StorageError):
            return None

    hashes = {}
    with show_progress("Comparing", len(files), " images") as update_progress:
        for file, image_hash in zip(
            files, map_in_order(hash_file, files, thread_count), strict=True
        ):
            if image_hash is not None:
                hashes[file.name] = image_hash
            update_progress(1)
    return hashes


def _match_by_hash(
    hashes: dict[str, int], records_by_name: _RecordsByName
) -> dict[str, list[_ExistingRecord]]:
    """Return, by file name, the records with an equal hash: only those with that name, if any."""
    records_by_hash = defaultdict(list)
    for records in records_by_name.values():
        for record in records:
            records_by_hash[record.image_hash].append(record)
    matches = {}
    for name, image_hash in hashes.items():
        if image_hash in records_by_hash:
            named_records = records_by_name.get(encode_utf8(name), ())
            exact_records = [record for record in named_records if record.image_hash == image_hash]
            matches[name] = exact_records or records_by_hash[image_hash]
    return matches


def _check_annotations_unchanged(
    images: ImageSet, file: ImageFile, records: list[_ExistingRecord], compared_keys: list[str]
) -> None:
    """Raise unless the split, the label and the other columns of `file` are among `records`."""
    name = escape_unprintable(file.name)
    remedy = (
        "Appending does not modify records. To replace them, convert all images again with "
        f"{format_option('overwrite', True)}."
    )
    has_explicit_split = "splits" in images.detected_format
    if has_explicit_split and all(record.split.name != file.split for record in records):
        raise UsageError(
            f"{name} is assigned to the split {file.split}, but the split "
            f"{escape_unprintable(records[0].split.name)} already contains it. An image in two "
            "splits would leak into evaluation."
        )
    class_names = images.get_class_names(file)
    is_label_changed = all(record.class_names not in (None, class_names) for record in records)
    if "label" in images.columns and is_label_changed:
        raise UsageError(
            f"{name} has the label {format_name_list(records[0].class_names or ())} in the "
            f"dataset, but {format_name_list(class_names)} in the source. {remedy}"
        )
    annotations = {
        key: prepare_field_value(images.columns[key], file.fields[key]) for key in compared_keys
    }
    annotation_hash = _hash_bytes(encode_example(annotations))
    if all(record.annotation_hash != annotation_hash for record in records):
        raise UsageError(f"{name} has different annotations in the dataset. {remedy}")
