"""TFRecord shards as a source of decoded records."""

import contextlib
import functools

import numpy as np

from recordio.errors import DataError
from recordio.features.decoder import Decoder
from recordio.features.images.boxes import Boxes, Geometry
from recordio.features.resolution import StoredSchema
from recordio.features.schema import Features
from recordio.features.schema_inference import SchemaInferrer
from recordio.features.specs.arrays import BytesSpec
from recordio.features.specs.payload import Payload
from recordio.format.scanner import CorruptRange
from recordio.formatting import format_count, format_name_list
from recordio.kernels.records.protobuf_wire import INT64
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.results import Table
from recordio.pipeline.core.source import ReadOptions, SourceJob
from recordio.pipeline.frame_access.frame_source import FrameSource
from recordio.pipeline.sources.decoding import decode_frames
from recordio.shards.discovery import declared_features
from recordio.shards.discovery.shard_search import ShardSet
from recordio.shards.shard import Shard
from recordio.types import Ints

_MAX_SAMPLED_SHARDS = 16
_SAMPLE_BYTES = 4 << 20  # for all sampled shards together
_MAX_INFERENCE_ROUNDS = 4  # for each block


class RecordSource(FrameSource):
    """Decodes the records of `shard_set` with `features`.

    If `features` is None, the specs are those that the dataset's metadata declares, or else they
    are inferred from a sample. A caller that passes such specs itself, as the tasks of Ray do, sets
    `is_stored_schema`, and `is_inferred` if they came from a sample that a record may contradict.
    """

    def __init__(
        self,
        shard_set: ShardSet,
        features: Features | None,
        skips_errors: bool,
        is_inferred: bool = False,
        is_stored_schema: bool = False,
    ) -> None:
        super().__init__(shard_set.shards, skips_errors)
        self._shard_set = shard_set
        self._requested_features = features
        self._is_inferred = is_inferred
        self._is_stored_schema = is_stored_schema or features is None
        may_read_labels = features is None or any(
            spec.layout.kind == INT64 for spec in features.values()
        )
        if may_read_labels:
            declared_features.check_class_names(shard_set)
        if features is not None:
            self.decoder  # noqa: B018  (raises now if the specs are inconsistent)

    @functools.cached_property
    def _declared_features(self) -> Features | None:
        return declared_features.load_features(self._shard_set)

    @functools.cached_property
    def class_names(self) -> list[str] | None:  # type: ignore[override]
        try:
            return declared_features.load_class_names(self._shard_set)
        except DataError as error:
            if error.kind != "classes":
                raise
            return None  # The sets have different class names, but no label is read.

    @property
    def features(self) -> Features:  # type: ignore[override]
        return self.decoder.features

    @property
    def has_external_features(self) -> bool:  # type: ignore[override]
        if self._requested_features is not None:
            return False
        return declared_features.has_external_features(self._shard_set)

    @property
    def has_inferred_features(self) -> bool:
        return self._is_inferred or not (self._requested_features or self._declared_features)

    @property
    def has_random_features(self) -> bool:
        # Stored specs are never random, so there is no need to load or infer them.
        return self._requested_features is not None and super().has_random_features

    @functools.cached_property
    def decoder(self) -> Decoder:
        stored_schema = StoredSchema(
            self._try_load_declared_features,
            self._load_or_infer_features,
            self._has_tfds_features,
            functools.partial(declared_features.list_box_keys, self._shard_set),
        )
        features = self._requested_features or self._load_or_infer_features()
        return Decoder(
            features,
            stored_schema,
            self.has_inferred_features,
            is_stored_schema=self._is_stored_schema,
        )

    def _has_tfds_features(self) -> bool:
        shard_set = self._shard_set
        return bool(shard_set.tfds_metadata) and declared_features.has_external_features(shard_set)

    def _try_load_declared_features(self) -> Features:
        """Return the declared specs, or {}: with features=, invalid metadata must not raise."""
        try:
            return self._declared_features or {}
        except DataError:
            return {}

    def _load_or_infer_features(self) -> Features:
        return self._declared_features or _infer_features(self._shard_set.shards, self.skips_errors)

    def get_stored_features(self) -> Features:
        requested_features = self._requested_features
        if not requested_features:
            return dict(self._load_or_infer_features())
        if all(isinstance(spec, Payload) for spec in requested_features.values()):
            return dict(self._try_load_declared_features())
        # A requested spec replaces a stored one, unless that declares how bytes are encoded.
        features = dict(self._load_or_infer_features())
        for name, spec in self.decoder.resolved_features.items():
            key = name if spec.key is None else spec.key
            has_declared_encoding = self._declared_features and isinstance(
                features.get(key), BytesSpec
            )
            if not (has_declared_encoding or isinstance(spec, Boxes | Geometry | Payload)):
                features[key] = spec.to_stored_spec()
        return features

    def describe_schema(self) -> tuple[str, dict[str, str]]:
        title = format_name_list((shard.path for shard in self._shard_set.shards), 1)
        if (self.record_counts >= 0).all():
            title += f", {format_count(int(self.record_counts.sum()), 'record')}"
        with contextlib.suppress(DataError):
            has_decoder = "decoder" in vars(self)  # the cached property
            if not self.has_inferred_features or has_decoder:
                _, descriptions = super().describe_schema()
                return title, descriptions
        return f"{title}, features inferred on first read", {}

    def plan_read(
        self,
        context: ExecutionContext,
        epoch_key: int,
        shard_indices: Ints,
        record_indices: Ints,
        read_options: ReadOptions,
    ) -> SourceJob:
        self.decoder  # noqa: B018  (created here, so that worker threads do not race to create it)
        return super().plan_read(context, epoch_key, shard_indices, record_indices, read_options)

    def load_table(self, context: ExecutionContext, job: SourceJob) -> Table:
        keys = job.read_options.required_keys
        decoder = self.decoder if keys is None else self.decoder.select_keys(keys)
        job, data, bounds = self.fetch_frames(context, job)
        return decode_frames(context, job, decoder, data, bounds)


def _infer_features(shards: list[Shard], skips_errors: bool) -> Features:
    """Return specs that fit the first records of evenly spaced `shards`."""
    nonempty_shards = [
        shard
        for shard in shards
        if shard.file_info.size and (not shard.manifest_entry or shard.manifest_entry.records)
    ]
    sample_count = min(len(nonempty_shards), _MAX_SAMPLED_SHARDS)
    sample_indices = np.linspace(0, len(nonempty_shards) - 1, sample_count).round().astype(int)
    inferrer = SchemaInferrer(exact_lengths=True)
    # Raised only if no key is found. Otherwise it is raised when its record is read.
    first_error = None
    for shard in (nonempty_shards[index] for index in sample_indices):
        for event in shard.iter_events(skips_errors):
            if isinstance(event, CorruptRange):
                first_error = first_error or event.to_error(shard.path)
                continue
            inferrer.parse(event.data, event.bounds, _MAX_INFERENCE_ROUNDS, retry_canonical=False)
            if inferrer.first_error and not first_error:
                row, error = inferrer.first_error
                offset = event.get_frame_offset(row)
                first_error = error.with_location(shard.path, event.first_record + row, offset)
            if event.get_frame_offset(len(event)) > _SAMPLE_BYTES // sample_count:
                break
    if first_error and not inferrer.layouts:
        raise first_error
    return inferrer.schema.get_features()
