"""convert_images() reuses the finished shards of a run that failed or was interrupted."""

import json
import textwrap

import pytest
from support.files import list_visible_files, read_directory, write_file
from support.images import create_image, write_images
from support.processes import LIMIT_OPEN_FILES, run_python

from recordio import DataError, Dataset, Fixed, Mask, convert_images
from recordio.commands.convert.shard_converter import ConvertedShard, ShardConverter, ShardTask
from recordio.imagesets.core.image_set import SEGMENTATION_MASK_KEY, ImageFile, ImageSet
from recordio.imagesets.encoding.record_builder import ImageRecordBuilder
from recordio.imagesets.encoding.transcoder import ImageTranscoder

# Converts to 200 shards, and kills the process at the record with the index `crash_index`.
CONVERT_SCRIPT = LIMIT_OPEN_FILES + textwrap.dedent("""
    import itertools, os, sys, recordio
    from recordio.imagesets.encoding.record_builder import ImageRecordBuilder

    source, output, threads, crash_index = sys.argv[1:]
    build_record = ImageRecordBuilder.build_record
    record_indices = itertools.count()

    def build_record_or_crash(*arguments):
        if next(record_indices) == int(crash_index):
            os._exit(9)
        return build_record(*arguments)

    ImageRecordBuilder.build_record = build_record_or_crash
    print(recordio.convert_images(source, output, shards=200, threads=int(threads))["reused_shards"])
""")

# Commit 8a89463 computed this key and saved this result.
RELEASED_RESUME_KEY = "fd133cd85c8e4e3bb061a4fd"
RELEASED_RESULT = {
    "written": [
        {
            "name": "1bb73fd4a3d942171d7e3669-9ec2399f.part",
            "records": 2,
            "size": 2355,
            "compression": "gzip",
            "checksum": 3672942092,
            "first": 1559769538,
        },
        "wjEAAAAAAAAndlAHAAAAAAAAmw8AAAAA",
    ],
    "bytes_in": 2188,
    "sources": 33157483270035241612079588739,
    "forms": [[[3, "uint8", False, [20, 20]], "3.jpg"]],
    "labels": {"cat": 3, "dog": 1},
    "changes": {"resized": 2},
    "problems": [],
    "reused": False,
}


def test_killed_run_resumes_to_the_same_bytes_with_64_file_descriptors(tmp_path):
    source = tmp_path / "in"
    for index in range(2000):
        write_file(source / f"{index % 7}/{index}.jpg", create_image(index % 5, (8, 8)))

    def run_conversion(output_name, threads, crash_index=-1, **options):
        output = tmp_path / output_name
        return run_python(CONVERT_SCRIPT, source, output, threads, crash_index, **options)

    assert run_conversion("resumed", threads=3, crash_index=1000, check=False).returncode == 9
    assert list_visible_files(tmp_path / "resumed") == []
    reused_shard_count = int(run_conversion("resumed", threads=5).stdout)
    assert 80 < reused_shard_count <= 100
    run_conversion("uninterrupted", threads=1)
    assert read_directory(tmp_path / "resumed") == read_directory(tmp_path / "uninterrupted")


def test_shard_of_a_changed_image_is_not_reused(tmp_path):
    source = write_images(tmp_path / "in", "a.jpg")
    write_file(source / "b.jpg", b"")
    with pytest.raises(DataError):
        convert_images(source, tmp_path / "out", shards=2)
    write_file(source / "b.jpg", create_image(1))
    assert convert_images(source, tmp_path / "out", shards=2)["reused_shards"] == 1
    assert len(Dataset(tmp_path / "out")) == 2


def test_resume_key_equals_that_of_the_released_version():
    fields = {"label": 1, SEGMENTATION_MASK_KEY: ImageFile("masks/a.png", 5, 8)}
    task = ShardTask(
        "train.tfrecord-00000-of-00001", [ImageFile("café/a.jpg", 3, 7, "train", fields)]
    )
    columns = {"label": Fixed("int64"), SEGMENTATION_MASK_KEY: Mask()}
    images = ImageSet(None, "", [], columns, ["ant", "café"])
    builder = ImageRecordBuilder(images, "segmentation", ImageTranscoder(size=8, quality=80))
    converter = ShardConverter(builder, None, "", "gzip")
    assert converter.compute_resume_key(task) == RELEASED_RESUME_KEY


def test_saved_result_has_the_fields_of_the_released_version():
    converted_shard = ConvertedShard.from_json(json.dumps(RELEASED_RESULT).encode())
    assert converted_shard.record_count == 2
    assert json.loads(converted_shard.to_json()) == RELEASED_RESULT | {"reused": True}
