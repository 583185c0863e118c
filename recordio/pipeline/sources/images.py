"""An image directory or label list as a source, with the records that `convert` would write."""

import functools
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from recordio.errors import DataError, Location, UsageError
from recordio.features.decoder import Decoder
from recordio.features.images.image import Image
from recordio.features.resolution import StoredSchema
from recordio.features.schema import Features, validate_features
from recordio.features.specs.base import Spec
from recordio.format.scanner import FrameBlock
from recordio.formatting import format_name_list
from recordio.imagesets.annotations.objects import OBJECT_MASKS_KEY
from recordio.imagesets.core.image_set import SEGMENTATION_MASK_KEY, ImageSet
from recordio.imagesets.core.options import LabelOptions
from recordio.imagesets.encoding.pixel_format import infer_image_spec, read_pixel_formats
from recordio.imagesets.encoding.record_builder import ImageRecordBuilder
from recordio.imagesets.encoding.transcoder import ImageTranscoder
from recordio.imagesets.loader import load_image_set
from recordio.kernels.records.frame_reading import SHARD
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.results import Table
from recordio.pipeline.core.source import Source, SourceJob, hash_values
from recordio.pipeline.sources.decoding import decode_frames
from recordio.shards.error_handler import ErrorHandler
from recordio.shards.writing.shard_writer import build_frames
from recordio.storage.paths import join_path, redact_url
from recordio.types import Element, Ints, IntTable, PathLike, StorageOptions

# Stored checkpoints identify a detection dataset by its boxes and classes, without these keys.
_UNFINGERPRINTED_PREFIXES = (OBJECT_MASKS_KEY, "image/object/keypoint/", "image/object/category_id")


class ImageSource(Source):
    """Builds the record of an image when it is read, and decodes it like a record of a shard.

    Each image is one shard. `features` may be only the spec of the image, or None to infer it.
    """

    name = "from_images"

    def __init__(
        self,
        source: PathLike,
        features: Features | Image | None,
        split: str | None,
        skips_errors: bool,
        storage_options: StorageOptions,
        label_options: LabelOptions,
    ) -> None:
        images, _ = load_image_set(source, label_options, storage_options)
        for file_name, message in images.problems:
            error = DataError(message, file_name, kind="image")
            ErrorHandler("skip" if skips_errors else "raise").handle_error(error)
        _check_split(images, split)
        self._files = [file for file in images.files if split in (None, "all", file.split)]
        self._sizes = np.array([file.size for file in self._files], np.int64)
        self.record_counts = np.ones(len(self._files), np.int64)
        self.class_names = images.class_names
        self.skips_errors = skips_errors

        builder = ImageRecordBuilder.from_image_set(images, None, ImageTranscoder())
        is_stored_schema = features is None
        self._reads_all_keys = features is None or isinstance(features, Image)
        if features is None:
            features = _infer_features(builder, images)
        elif isinstance(features, Image):
            features = builder.get_features(features)
        self.features = validate_features(features)
        stored_features = builder.get_features(Image())
        stored_schema = StoredSchema(lambda: stored_features, lambda: stored_features)
        self._decoder = Decoder(self.features, stored_schema, is_stored_schema=is_stored_schema)

        # save() stores complete records. Reading omits unused object masks, which are slow to draw.
        self._complete_builder = self._reading_builder = builder
        read_keys = {spec.get_stored_key(name) for name, spec in self.features.items()}
        if OBJECT_MASKS_KEY not in read_keys:
            columns = {key: spec for key, spec in images.columns.items() if key != OBJECT_MASKS_KEY}
            self._reading_builder = replace(
                builder, images=replace(builder.images, columns=columns)
            )

    @property
    def decoder(self) -> Decoder:
        return self._decoder

    def get_input_bytes(self, rows: IntTable) -> int:
        return int(self._sizes[rows[:, SHARD]].sum())

    def get_location(self, row: Ints) -> Location:
        directory = self._complete_builder.images.directory
        return Location(redact_url(join_path(directory, self._files[row[SHARD]].name)))

    def _build_records(
        self, context: ExecutionContext, job: SourceJob, builder: ImageRecordBuilder, verify: bool
    ) -> FrameBlock:
        """Return the frames for the images of `job`. With `verify`, each image is decoded first."""
        payloads = [b""] * len(job)

        def build_payload(row: int) -> None:
            file = self._files[job.rows[row, SHARD]]
            try:
                data = builder.images.read_file(file)
                payloads[row], _ = builder.build_record(file, data, verify)
            except DataError as error:
                location = self.get_location(job.rows[row])
                raise DataError(f"The file {error.message}", *location, error.kind) from None

        context.run_parallel_loop(build_payload, len(job))
        return build_frames(payloads)

    def read_stored_frames(self, context: ExecutionContext, job: SourceJob) -> FrameBlock:
        return self._build_records(context, job, self._complete_builder, verify=True)

    def get_stored_features(self) -> Features:
        builder = self._complete_builder
        return _infer_features(builder, replace(builder.images, files=self._files))

    def load_table(self, context: ExecutionContext, job: SourceJob) -> Table:
        block = self._build_records(context, job, self._reading_builder, verify=False)
        return decode_frames(context, job, self._decoder, block.data, block.bounds)

    def get_checkpoint_features(self) -> Mapping[str, Spec]:
        return {
            key: spec
            for key, spec in super().get_checkpoint_features().items()
            if not (self._reads_all_keys and key.startswith(_UNFINGERPRINTED_PREFIXES))
        }

    @functools.cached_property
    def _files_hash(self) -> str:
        return hash_values(
            [(file.name, file.size, _select_hashed_fields(file.fields)) for file in self._files]
        )

    def get_fingerprint(self) -> str:
        return f"{len(self._files):,} images, {self._files_hash}"

    @functools.cached_property
    def identity(self) -> str:
        return hash_values([file.name for file in self._files], int(self._sizes.sum()))


def _check_split(images: ImageSet, split: str | None) -> None:
    splits = sorted({file.split for file in images.files})
    is_valid = len(splits) <= 1 if split is None else split in (*splits, "all")
    if not is_valid:
        raise UsageError(
            f"The images have the splits {format_name_list(splits)}. Pass one of them, or 'all', "
            f"as split=; got {split!r}."
        )


def _infer_features(builder: ImageRecordBuilder, images: ImageSet) -> Features:
    """Return the specs of the records of `images`, from the headers of the image files."""
    image_spec = infer_image_spec(read_pixel_formats(images), builder.key_prefix, [])
    return builder.get_features(image_spec)


def _select_hashed_fields(fields: dict[str, Element]) -> dict[str, Element]:
    """Return the part of an image's `fields` that enters the stored fingerprint."""
    hashed_fields = {
        key: value for key, value in fields.items() if not key.startswith(_UNFINGERPRINTED_PREFIXES)
    }
    if SEGMENTATION_MASK_KEY in fields:
        hashed_fields[SEGMENTATION_MASK_KEY] = fields[SEGMENTATION_MASK_KEY][:2]
    return hashed_fields
