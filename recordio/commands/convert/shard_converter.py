"""The second phase of a conversion: writes each shard, or reuses it from an interrupted run."""

from __future__ import annotations

import base64
import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

import numpy as np

from recordio.commands.convert.duplicate_images import hash_source_file
from recordio.commands.convert.plan import ConversionPlan
from recordio.concurrency.task_runner import TaskContext, run_tasks
from recordio.concurrency.thread_pool import map_in_order
from recordio.errors import DataError, StorageError
from recordio.imagesets.core.image_set import UNLABELED, ImageFile, ImageProblem, ImageSet
from recordio.imagesets.encoding.pixel_format import PixelFormat
from recordio.imagesets.encoding.record_builder import ImageRecordBuilder
from recordio.imagesets.encoding.transcoder import StoredImage
from recordio.shards.manifest import ManifestEntry
from recordio.shards.names import format_shard_name
from recordio.shards.writing.shard_writer import StagedShard, write_shard
from recordio.storage.json_files import parse_json
from recordio.storage.paths import join_path
from recordio.storage.staging import StagingDirectory
from recordio.storage.store import Store

# Small images are passed to a thread in chunks of about this size, and of at most this many files.
_CHUNK_BYTES = 1 << 20
_MAX_CHUNK_FILE_COUNT = 32
_REMOTE_READ_THREAD_COUNT = 16
_UNLABELED_CLASS_NAME = "(no label)"  # appears in reports and in saved results


class _EncodedRecord(NamedTuple):
    payload: bytes
    image: StoredImage
    source_hash: int


_FileOutcome = tuple[ImageFile, _EncodedRecord | DataError | StorageError]


@dataclass
class ImageStats:
    """Statistics of the images of one shard."""

    input_bytes: int = 0
    source_checksum: int = 0  # the sum of `hash_source_file` over the converted files
    # An example file for each format. Two sizes of a format suffice to show that sizes vary.
    pixel_formats: dict[PixelFormat, str] = field(default_factory=dict)
    class_counts: Counter[str] = field(default_factory=Counter)
    change_counts: Counter[str] = field(default_factory=Counter)  # by reason for re-encoding
    problems: list[ImageProblem] = field(default_factory=list)

    def add_image(self, file: ImageFile, record: _EncodedRecord, class_names: list[str]) -> None:
        image = record.image
        is_raw = image.format == "RAW"
        pixel_format = PixelFormat(image.channels, image.dtype, is_raw, (image.height, image.width))
        if pixel_format not in self.pixel_formats:
            # The known formats that differ from this one only in the last field, `size`.
            size_count = sum(other[:-1] == pixel_format[:-1] for other in self.pixel_formats)
            if size_count < 2:
                self.pixel_formats[pixel_format] = file.name
        self.input_bytes += file.size
        self.source_checksum += record.source_hash
        if image.change_description:
            self.change_counts[image.change_description] += 1
        for name in class_names:
            self.class_counts[name] += 1


class ConvertedShard(NamedTuple):
    """The result of converting one shard, which is saved as JSON so that a run can resume.

    The JSON keys are a stored format: a run resumes from the results that earlier versions saved.
    """

    staged_shard: StagedShard
    stats: ImageStats
    is_reused: bool = False

    @property
    def record_count(self) -> int:
        return self.staged_shard.manifest_entry.records

    def to_json(self) -> bytes:
        stats = self.stats
        encoded_index = base64.b64encode(self.staged_shard.index_entries.tobytes()).decode()
        saved_result = {
            "written": [asdict(self.staged_shard.manifest_entry), encoded_index],
            "bytes_in": stats.input_bytes,
            "sources": stats.source_checksum,
            "forms": list(stats.pixel_formats.items()),
            "labels": stats.class_counts,
            "changes": stats.change_counts,
            "problems": stats.problems,
            "reused": self.is_reused,
        }
        return json.dumps(saved_result).encode()

    @classmethod
    def from_json(cls, data: bytes) -> ConvertedShard:
        saved_result = parse_json(data)
        entry_fields, encoded_index = saved_result["written"]
        index_entries = np.frombuffer(base64.b64decode(encoded_index), np.int64)
        stats = ImageStats(
            input_bytes=saved_result["bytes_in"],
            source_checksum=saved_result["sources"],
            pixel_formats={
                PixelFormat(channels, dtype, is_raw, (height, width)): file_name
                for (channels, dtype, is_raw, (height, width)), file_name in saved_result["forms"]
            },
            class_counts=Counter(saved_result["labels"]),
            change_counts=Counter(saved_result["changes"]),
            problems=[ImageProblem(*problem) for problem in saved_result["problems"]],
        )
        return cls(StagedShard(ManifestEntry(**entry_fields), index_entries), stats, is_reused=True)


@dataclass(frozen=True)
class ConversionResult:
    """The converted shards of each split, and every image that could not be converted."""

    shards_by_split: dict[str, list[ConvertedShard]]
    problems: list[ImageProblem]

    @property
    def shards(self) -> list[ConvertedShard]:
        return [shard for shards in self.shards_by_split.values() for shard in shards]

    @property
    def record_count(self) -> int:
        return sum(shard.record_count for shard in self.shards)


class ShardTask(NamedTuple):
    shard_name: str
    files: list[ImageFile]


def convert_shards(
    plan: ConversionPlan, staging: StagingDirectory, threads: int | None, ray: bool | str
) -> ConversionResult:
    """Write all shards of `plan` to `staging` in parallel. An invalid image does not raise."""
    tasks = [
        ShardTask(format_shard_name(f"{split_name}.tfrecord", shard_index, len(shards)), files)
        for split_name, shards in plan.shards_by_split.items()
        for shard_index, files in enumerate(shards)
    ]
    converter = ShardConverter(plan.record_builder, staging.store, staging.path, plan.compression)
    file_counts = [len(task.files) for task in tasks]
    converted_shards = run_tasks(
        converter, tasks, file_counts, "Converting", unit=" images", threads=threads, ray=ray
    )
    problems = [problem for shard in converted_shards for problem in shard.stats.problems]
    remaining_shards = iter(converted_shards)
    shards_by_split = {
        split_name: [next(remaining_shards) for _ in shards]
        for split_name, shards in plan.shards_by_split.items()
    }
    return ConversionResult(shards_by_split, sorted([*plan.images.problems, *problems]))


def get_reported_classes(images: ImageSet, file: ImageFile) -> list[str]:
    """Return the class names under which the report counts `file`."""
    if images.class_names and file.fields.get("label") == UNLABELED:
        return [_UNLABELED_CLASS_NAME]
    return images.get_class_names(file)


@dataclass(frozen=True)
class ShardConverter:
    """The task function that converts one shard. It is pickled for Ray."""

    record_builder: ImageRecordBuilder
    store: Store
    staging_path: str
    compression: str | None

    def __call__(self, task: ShardTask, context: TaskContext) -> ConvertedShard:
        resume_key = self.compute_resume_key(task)
        result_path = join_path(self.staging_path, f"{resume_key}.json")
        if saved_shard := self._load_saved_shard(result_path):
            return saved_shard

        stats = ImageStats()
        has_read_error = False

        def iter_payloads() -> Iterator[bytes]:
            nonlocal has_read_error
            for file, outcome in self._encode_files(task.files, context):
                if isinstance(outcome, DataError):
                    stats.problems.append(ImageProblem(file.name, outcome.message))
                elif isinstance(outcome, StorageError):
                    stats.problems.append(ImageProblem(file.name, f"cannot be read. {outcome}"))
                    has_read_error = True
                else:
                    class_names = get_reported_classes(self.record_builder.images, file)
                    stats.add_image(file, outcome, class_names)
                    yield outcome.payload

        # Ray can run a task twice, so each attempt uses a unique file name.
        name = f"{resume_key}-{os.urandom(4).hex()}.part"
        staged_shard = write_shard(
            self.store,
            self.staging_path,
            name,
            self.compression,
            iter_payloads(),
            context.thread_count,
        )
        converted_shard = ConvertedShard(staged_shard, stats)
        # A read error can be transient without changing the resume key, so the next run retries it.
        if not has_read_error:
            self.store.write_file(result_path, converted_shard.to_json())
        return converted_shard

    def compute_resume_key(self, task: ShardTask) -> str:
        """Hash everything that determines the shard's bytes, including file sizes and mtimes.

        The hashed text is a stored format. It includes the `repr` of `ImageFile` and of the specs,
        and calls the transcoder `ImageOptions`.
        """
        builder = self.record_builder
        encoding_options = ", ".join(
            f"{name}={value!a}" for name, value in asdict(builder.transcoder).items()
        )
        text = (
            f"({task.shard_name!a}, {task.files!a}, {builder.images.columns!a}, "
            f"{builder.images.class_names!a}, {builder.layout!a}, "
            f"ImageOptions({encoding_options}), {self.compression!a})"
        )
        return hashlib.sha256(text.encode()).hexdigest()[:24]

    def _load_saved_shard(self, result_path: str) -> ConvertedShard | None:
        """Return the result that an earlier run saved, if it and its shard are complete."""
        result_file = self.store.stat(result_path)
        if result_file is None:
            return None
        try:
            saved_shard = ConvertedShard.from_json(self.store.read_file(result_file))
        except (ValueError, KeyError, TypeError):  # the run was killed while it wrote the result
            return None
        entry = saved_shard.staged_shard.manifest_entry
        shard_file = self.store.stat(join_path(self.staging_path, entry.name))
        return saved_shard if shard_file and shard_file.size == entry.size else None

    def _encode_files(self, files: list[ImageFile], context: TaskContext) -> Iterator[_FileOutcome]:
        """Encode `files` on several threads, and yield each, in order, with its record or error."""
        is_local = self.record_builder.images.store.is_local
        transcoder = self.record_builder.transcoder
        if not is_local or (transcoder.raw and not transcoder.size):
            chunk_size = 1  # a request is slow, and a small file can decode to many pixels
        else:
            files_per_chunk = len(files) * _CHUNK_BYTES // (sum(file.size for file in files) + 1)
            chunk_size = max(1, min(_MAX_CHUNK_FILE_COUNT, files_per_chunk))
        chunks = (files[start : start + chunk_size] for start in range(0, len(files), chunk_size))
        thread_count = context.thread_count if is_local else _REMOTE_READ_THREAD_COUNT
        for outcomes in map_in_order(self._encode_chunk, chunks, thread_count):
            context.report_progress(len(outcomes))
            yield from outcomes

    def _encode_chunk(self, files: list[ImageFile]) -> list[_FileOutcome]:
        images = self.record_builder.images
        outcomes: list[_FileOutcome] = []
        for file in files:
            try:
                data = images.read_file(file)
                payload, image = self.record_builder.build_record(file, data)
            except (DataError, StorageError) as error:
                if isinstance(error, StorageError) and not images.store.is_local:
                    raise  # a network failure does not mean that the image is invalid
                outcomes.append((file, error))
            else:
                record = _EncodedRecord(payload, image, hash_source_file(file.name, data))
                outcomes.append((file, record))
        return outcomes
