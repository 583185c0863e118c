"""Assigns each image to a split and a shard, independently of the thread count and platform."""

import hashlib
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from recordio.errors import UsageError
from recordio.format.example_decoder import encode_utf8
from recordio.formatting import format_count, format_name_list, format_option
from recordio.imagesets.core.image_set import ImageFile, ImageSet
from recordio.imagesets.encoding.transcoder import ImageTranscoder

Fractions = Mapping[str, float] | Sequence[float]
SplitAssignment = dict[str, list[ImageFile]]  # the files of each split
ShardAssignment = dict[str, list[list[ImageFile]]]  # the files of each shard of each split

_TARGET_SHARD_BYTES = 128_000_000
_TYPICAL_COMPRESSION_RATIO = 8  # of raw pixels to image files
# These are hashed with the seed. Changing them would change every dataset's splits and order.
_SPLIT_HASH_DOMAIN = b"split"
_ORDER_HASH_DOMAIN = b"order"


def assign_splits(
    images: ImageSet, fractions: Fractions | None, seed: int, allow_empty_splits: bool
) -> SplitAssignment:
    """Group the files by their own splits, or divide each class by `fractions`.

    With `allow_empty_splits`, a split that gets no image is omitted, and is not an error.
    """
    files_by_split: SplitAssignment = defaultdict(list)
    for file in images.files:
        files_by_split[file.split].append(file)
    if fractions is None:
        return dict(sorted(files_by_split.items()))
    if len(files_by_split) > 1:
        raise UsageError(
            f"{format_option('fractions')} cannot be used, because the images already have the "
            f"splits {format_name_list(sorted(files_by_split))}. Remove it."
        )
    files_by_split = _split_stratified(images, _normalize_fractions(fractions), seed)
    empty_splits = [name for name, files in files_by_split.items() if not files]
    if empty_splits and not allow_empty_splits:
        raise UsageError(
            f"{format_option('fractions')} leaves {format_name_list(empty_splits)} empty, because "
            f"the source has too few images: {format_count(len(images.files), 'image')}."
        )
    return {
        name: sorted(files, key=lambda file: file.name)
        for name, files in sorted(files_by_split.items())
        if files
    }


def _normalize_fractions(fractions: Fractions) -> dict[str, float]:
    """Return a fraction for each split name, with a sum of 1."""
    option_name = format_option("fractions").rstrip("=")
    if not isinstance(fractions, Mapping):
        values: list[float] = [fractions] if isinstance(fractions, float) else list(fractions)
        if not 1 <= len(values) <= 3:
            example = format_option("fractions", {"train": 0.9, "dev": 0.1})
            raise UsageError(
                f"{option_name} must have 1 to 3 values, for train, val and test; got "
                f"{len(values)}. For other splits, name each: {example}."
            )
        if len(values) == 1:
            if 0 < values[0] < 0.5:  # Other tools would use it as the validation fraction.
                named_fractions = {"train": round(1 - values[0], 9), "val": values[0]}
                example = format_option("fractions", named_fractions)
                raise UsageError(
                    f"{format_option('fractions', values[0])} could be the fraction of train or of "
                    f"val. Name both splits, as in {example}."
                )
            values.append(1 - values[0])
        fractions = dict(zip(("train", "val", "test"), values, strict=False))
    total = sum(fractions.values())
    is_total_valid = any(math.isclose(total, expected, rel_tol=0.011) for expected in (1, 100))
    if min(fractions.values(), default=0) <= 0 or not is_total_valid:
        values_text = format_name_list(f"{value:g}" for value in fractions.values())
        raise UsageError(f"{option_name} must be positive and sum to 1 or 100; got {values_text}.")
    if invalid_names := [name for name in fractions if not re.fullmatch(r"[a-z0-9_]+", name)]:
        raise UsageError(
            f"The split names in {option_name} must consist of lowercase letters, digits and "
            f"underscores; got {format_name_list(invalid_names)}."
        )
    return {name: value / total for name, value in fractions.items()}


def _split_stratified(images: ImageSet, fractions: dict[str, float], seed: int) -> SplitAssignment:
    label_dtype = getattr(images.columns.get("label"), "dtype", None)
    has_classes = images.has_multi_hot_labels or label_dtype == "int64"
    files_by_label = defaultdict(list)
    for file in _shuffle_files(images.files, seed, _SPLIT_HASH_DOMAIN):
        files_by_label[repr(file.fields["label"]) if has_classes else ""].append(file)

    files_by_split: SplitAssignment = {name: [] for name in fractions}
    for _, class_files in sorted(files_by_label.items()):
        split_sizes = {name: len(files) for name, files in files_by_split.items()}
        remaining_files = iter(class_files)
        for name, count in _allocate_class(len(class_files), fractions, split_sizes).items():
            files_by_split[name] += itertools.islice(remaining_files, count)
    return files_by_split


def _allocate_class(
    class_size: int, fractions: dict[str, float], split_sizes: dict[str, int]
) -> dict[str, int]:
    """Return how many files of a class each split gets, given the `split_sizes` so far.

    Each split gets its fraction, rounded down. The remainder goes to the splits that are furthest
    below their fraction of all files so far.
    """
    total_count = sum(split_sizes.values()) + class_size
    counts = {name: int(fraction * class_size + 1e-9) for name, fraction in fractions.items()}
    priority_order = sorted(
        fractions, key=lambda name: split_sizes[name] + counts[name] - fractions[name] * total_count
    )
    largest_split = max(fractions, key=fractions.__getitem__)
    if not counts[largest_split]:  # the training split must contain every class
        priority_order.remove(largest_split)
        priority_order.insert(0, largest_split)
    for name in priority_order[: class_size - sum(counts.values())]:
        counts[name] += 1
    return counts


def assign_shards(
    files_by_split: SplitAssignment,
    shard_count: int | None,
    transcoder: ImageTranscoder,
    shuffle_seed: int | None,
) -> ShardAssignment:
    """Divide each split evenly into `shard_count` shards, or by default into about 128 MB each.

    Only the largest split can get empty shards. If `shuffle_seed` is None, files keep their order.
    """
    max_split_size = max(map(len, files_by_split.values()), default=0)
    shards_by_split: ShardAssignment = {}
    for name, files in files_by_split.items():
        if shard_count is None:
            estimated_count = math.ceil(_estimate_bytes(files, transcoder) / _TARGET_SHARD_BYTES)
            count = min(len(files), max(1, estimated_count))
        else:
            count = shard_count if len(files) == max_split_size else min(shard_count, len(files))
        if shuffle_seed is not None:
            files = _shuffle_files(files, shuffle_seed, _ORDER_HASH_DOMAIN)
        boundaries = [len(files) * index // count for index in range(count + 1)]
        shards_by_split[name] = [
            files[start:stop] for start, stop in itertools.pairwise(boundaries)
        ]
    return shards_by_split


def _estimate_bytes(files: list[ImageFile], transcoder: ImageTranscoder) -> int:
    """Estimate the stored size of `files` without reading them."""
    byte_count = sum(file.size for file in files)
    if transcoder.raw:
        byte_count *= _TYPICAL_COMPRESSION_RATIO
    if transcoder.size:
        max_pixel_count: int = math.prod(transcoder.size)
    elif transcoder.max_side:
        max_pixel_count = transcoder.max_side**2
    else:
        return byte_count
    max_byte_count = len(files) * max_pixel_count * (transcoder.raw or 1)
    is_exact = transcoder.raw and transcoder.size
    return max_byte_count if is_exact else min(byte_count, max_byte_count)


def _shuffle_files(files: list[ImageFile], seed: int, hash_domain: bytes) -> list[ImageFile]:
    """Sort `files` by a seeded hash of their names, which makes their input order irrelevant."""
    prefix = b"%d %s " % (seed, hash_domain)

    def hash_name(file: ImageFile) -> bytes:
        return hashlib.blake2b(prefix + encode_utf8(file.name), digest_size=8).digest()

    return sorted(files, key=hash_name)
