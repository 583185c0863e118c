"""Finds the converted splits that an output directory already contains."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from recordio.errors import DataError, StorageError, UsageError
from recordio.features.schema import Features
from recordio.features.specs.base import Spec
from recordio.format.example_decoder import FeatureValues, decode_sequence_example
from recordio.imagesets.core.image_set import BOX_LABEL_KEY, SEGMENTATION_MASK_KEY
from recordio.imagesets.encoding.transcoder import ImageTranscoder
from recordio.shards import names
from recordio.shards.discovery.declared_features import load_class_names, load_features
from recordio.shards.discovery.directory_snapshot import DirectorySnapshot
from recordio.shards.discovery.shard_search import ShardSet, open_shards
from recordio.shards.writing.dataset_metadata import SPLIT_SET_PATTERN
from recordio.shards.writing.derived_files import DALI_SUFFIX
from recordio.storage.paths import join_path
from recordio.storage.store import Store
from recordio.types import ImageLayout, StorageOptions

# Keys of a manifest's notes, which are stored.
ENCODING_OPTIONS_NOTE = "storing"  # the fields of `ImageTranscoder`
SOURCE_CHECKSUM_NOTE = "sources"  # the sum of `hash_source_file` over the split, in hexadecimal

IMAGENET_LABEL_KEY = "image/class/label"
# The key of the image and the key of its file name, in the default layout and in the others.
_IMAGE_AND_NAME_KEYS = (("image", "filename"), ("image/encoded", "image/filename"))
_LAYOUTS_BY_KEY: dict[str, ImageLayout] = {
    BOX_LABEL_KEY: "detection",
    SEGMENTATION_MASK_KEY: "segmentation",
    IMAGENET_LABEL_KEY: "imagenet",
}


@dataclass(frozen=True, eq=False)
class ExistingSplit:
    """A shard set of converted images. If it is unreadable, `shard_set` has only the error."""

    name: str
    set_name: str
    shard_set: ShardSet
    image_key: str = ""
    filename_key: str = ""
    features: Features | None = None
    class_names: list[str] | None = None
    has_labels: bool = False
    layout: ImageLayout = "default"

    @property
    def transcoder(self) -> ImageTranscoder | None:
        """The encoding options of its images, or None if its manifest does not record them."""
        try:
            return ImageTranscoder(**self.shard_set.manifests[0].notes[ENCODING_OPTIONS_NOTE])
        except (LookupError, TypeError, UsageError):
            return None

    def get_spec(self, key: str) -> Spec | None:
        return self.features.get(key) if self.features else None

    def count_records(self) -> int:
        return sum(shard.count_records() for shard in self.shard_set.shards)

    def iter_records(self) -> Iterator[dict[str, FeatureValues]]:
        return _iter_records(self.shard_set)

    def read_first_integer(self, key: str) -> int:
        """Return the value of the int64 feature `key` in the first record, or 0 if it is null."""
        values = next(self.iter_records())[key]
        return 0 if values is None else int(values[0])

    def get_image_and_name(self, record: dict[str, FeatureValues]) -> tuple[bytes, bytes]:
        """Return the stored image and the file name of `record`. A missing value is empty."""
        images = record.get(self.image_key) or [b""]
        file_names = record.get(self.filename_key) or [b""]
        return bytes(images[0]), bytes(file_names[0])


def find_existing_splits(
    store: Store, directory: str, storage_options: StorageOptions
) -> Iterator[ExistingSplit]:
    """Yield each shard set in `directory` whose records have the keys that `convert` writes.

    An unreadable set is yielded with its error if it is named like a split, and otherwise ignored.
    """
    for set_name, paths in _list_shard_sets(store, directory).items():
        split_match = SPLIT_SET_PATTERN.fullmatch(set_name)
        try:
            split = _open_split(set_name, paths, storage_options)
        except StorageError:
            if split_match:
                raise
        except DataError as error:
            if split_match and error.kind != "not_example":
                yield ExistingSplit(split_match[1], set_name, ShardSet([], [error]))
        else:
            if split:
                yield split


def _list_shard_sets(store: Store, directory: str) -> dict[str, list[str]]:
    """Return the paths of the files that are named like shards, grouped by set name."""

    def is_shard_name(name: str) -> bool:
        if name.startswith("."):
            return False
        return ".tfrecord" in name or names.parse_shard_name(name) is not None

    snapshot = DirectorySnapshot(store, directory, []).load_listing(is_shard_name)
    paths_by_set = defaultdict(list)
    for name, file_info in snapshot.entries.items():
        if not file_info.is_directory and not name.endswith(DALI_SUFFIX):
            paths_by_set[names.get_set_name(name)].append(join_path(directory, name))
    return paths_by_set


def _open_split(
    set_name: str, paths: list[str], storage_options: StorageOptions
) -> ExistingSplit | None:
    shard_set = open_shards(paths, storage_options=storage_options, allow_multiple_splits=True)
    keys = next(_iter_records(shard_set), {}).keys()
    key_pair = next((pair for pair in _IMAGE_AND_NAME_KEYS if keys >= set(pair)), None)
    if key_pair is None:
        return None
    split_match = SPLIT_SET_PATTERN.fullmatch(set_name)
    return ExistingSplit(
        name=split_match[1] if split_match else shard_set.shards[0].split or set_name,
        set_name=set_name,
        shard_set=shard_set,
        image_key=key_pair[0],
        filename_key=key_pair[1],
        features=load_features(shard_set),
        class_names=load_class_names(shard_set),
        has_labels=not keys.isdisjoint({"label", BOX_LABEL_KEY, IMAGENET_LABEL_KEY}),
        layout=next((layout for key, layout in _LAYOUTS_BY_KEY.items() if key in keys), "default"),
    )


def _iter_records(shard_set: ShardSet) -> Iterator[dict[str, FeatureValues]]:
    for shard in shard_set.shards:
        for block in shard.iter_blocks():
            for payload in block.iter_payloads():
                yield decode_sequence_example(payload)[0]
