"""File compatibility with TensorFlow, TFDS and the `tfrecord` package.

They run in subprocesses, because TensorFlow and `tfrecord` cannot be imported together.
"""

import json
import random
import sys

import numpy as np
import PIL.Image
import pytest
from support.datasets import get_ids
from support.files import write_file
from support.images import compute_pixel_difference, create_image, write_class_directories
from support.paths import IMAGES, ROOT, SAMPLE_DATA, needs_shared
from support.processes import run_command, run_python
from support.shards import write_numbered_shards

import recordio
from recordio import Dataset, FeatureList, Fixed, Raw, Tensor, VarLen

# TensorFlow


def test_tensorflow_reads_recordio_output(tmp_path):
    rng = np.random.default_rng(0)
    columns = {
        "i": np.arange(-5, 2995),
        "floats": rng.random((3000, 200), np.float32),
        "raw": rng.integers(0, 256, (3000, 2, 3), np.uint8),
        "matrix": rng.random((3000, 2, 2)),
    }
    np.savez(tmp_path / "expected", **columns)
    for compression in ("none", "gzip", "zlib"):
        with recordio.ShardedWriter(
            tmp_path / compression,
            max_records=2000,
            compression=compression,
            features={"raw": Raw("uint8", (2, 3))},
        ) as writer:
            writer.write({key: column[0] for key, column in columns.items()})
            writer.write_batch({key: column[1:] for key, column in columns.items()})
    sequence_example = recordio.encode_sequence_example({"id": 3}, {"steps": [[1, 2], [3, 4]]})
    write_file(tmp_path / "sequence", sequence_example)
    code = """
        import numpy as np, tensorflow as tf

        expected = np.load("expected.npz")
        specs = {
            "i": tf.io.FixedLenFeature((), tf.int64),
            "floats": tf.io.FixedLenFeature((200,), tf.float32),
            "raw": tf.io.FixedLenFeature((), tf.string),
            "matrix": tf.io.FixedLenFeature((), tf.string),
        }
        for prefix, compression in (("none", ""), ("gzip", "GZIP"), ("zlib", "ZLIB")):
            paths = sorted(tf.io.gfile.glob(f"./{prefix}*"))
            (payloads,) = tf.data.TFRecordDataset(paths, compression).batch(9999)
            batch = tf.io.parse_example(payloads, specs)
            batch["raw"] = tf.reshape(tf.io.decode_raw(batch["raw"], tf.uint8), (-1, 2, 3))
            batch["matrix"] = tf.stack([tf.io.parse_tensor(row, tf.float64) for row in batch["matrix"]])
            print(all(np.array_equal(batch[key], expected[key]) for key in specs))

        specs = {"steps": tf.io.FixedLenSequenceFeature((2,), tf.int64)}
        _, sequences = tf.io.parse_single_sequence_example(open("sequence", "rb").read(), None, specs)
        print(sequences["steps"].numpy().tolist())
    """
    output_lines = run_python(code, cwd=tmp_path).stdout.splitlines()
    assert output_lines == ["True", "True", "True", "[[1, 2], [3, 4]]"]


def test_recordio_reads_tensorflow_output(tmp_path):
    code = """
        import sys, numpy as np, tensorflow as tf, recordio

        def create_message(i):
            tensor = tf.io.serialize_tensor(tf.fill((2, i % 3), tf.cast(i, tf.float16))).numpy()
            context = {
                "i": {"int64_list": {"value": [i]}},
                "floats": {"float_list": {"value": [0.5] * (i % 4)}},
                "tensor": {"bytes_list": {"value": [tensor]}},
            }
            lists = {"steps": {"feature": [{"bytes_list": {"value": [b"x" * i]}}] * 2}}
            return tf.train.SequenceExample(context={"feature": context}, feature_lists={"feature_list": lists})

        prefix = sys.argv[1]
        messages = [create_message(i) for i in range(900)]
        payloads = [message.SerializeToString() for message in messages]
        for compression in ("", "GZIP", "ZLIB"):
            with tf.io.TFRecordWriter(prefix + compression, compression) as writer:
                for payload in payloads:
                    writer.write(payload)
        snappy_writer = tf.data.experimental.TFRecordWriter(prefix + "SNAPPY", "SNAPPY")
        snappy_writer.write(tf.data.Dataset.from_tensor_slices(payloads))
        with recordio.Writer(prefix + "MESSAGES") as writer:
            for message in messages:
                writer.write(message)

        for dtype in "bool int8 uint16 uint64 float64 complex64 float16".split():
            array = np.arange(6).reshape(2, 3).astype(dtype)
            assert recordio.encode_tensor(array) == tf.io.serialize_tensor(array).numpy()
            broadcast_scalar = tf.make_tensor_proto(array[0, 1], shape=(2, 2)).SerializeToString()
            assert recordio.decode_tensor(broadcast_scalar).tolist() == [[1, 1], [1, 1]]
    """
    run_python(code, tmp_path / "x")
    features = {
        "i": Fixed("int64"),
        "floats": VarLen("float32"),
        "tensor": Tensor("float16", (2, None)),
        "steps": FeatureList("bytes"),
    }
    for suffix in ("", "GZIP", "ZLIB", "SNAPPY", "MESSAGES"):
        records = list(Dataset(tmp_path / f"x{suffix}", features))
        assert len(records) == 900
        for i, record in enumerate(records):
            assert record["i"] == i
            assert record["floats"].tolist() == [0.5] * (i % 4)
            assert record["tensor"].tolist() == [[i] * (i % 3)] * 2
            assert record["steps"] == [b"x" * i] * 2


def test_random_unshuffled_pipelines_match_tf_data(tmp_path):
    rng = random.Random(0)
    candidate_calls = [
        ("take", 17),
        ("skip", 3),
        ("repeat", 2),
        ("shard", 3, 1),
        ("shard", 2, 0),
        ("cache",),
    ]
    cases = []
    for case_index in range(60):
        record_counts = [rng.randint(0, 9) for _ in range(rng.randint(1, 5))]
        directory = write_numbered_shards(tmp_path / str(case_index), record_counts)
        calls = [rng.choice(candidate_calls) for _ in range(4)]
        calls.insert(rng.randint(0, 4), ("batch", rng.randint(1, 5), rng.random() < 0.5))
        cycle_length, block_length = rng.randint(1, 4), rng.randint(1, 3)
        cases.append((sorted(map(str, directory.iterdir())), cycle_length, block_length, calls))
    code = """
        import json, sys, tensorflow as tf

        specs = {"i": tf.io.FixedLenFeature((), tf.int64)}
        for paths, cycle_length, block_length, calls in json.load(open(sys.argv[1])):
            dataset = tf.data.Dataset.from_tensor_slices(paths)
            dataset = dataset.interleave(tf.data.TFRecordDataset, cycle_length, block_length)
            dataset = dataset.map(lambda payload: tf.io.parse_single_example(payload, specs)["i"])
            for method_name, *arguments in calls:
                dataset = getattr(dataset, method_name)(*arguments)
            print([element.tolist() for element in dataset.as_numpy_iterator()])
    """
    cases_path = write_file(tmp_path / "cases.json", json.dumps(cases))
    output_lines = run_python(code, cases_path).stdout.splitlines()
    for (paths, cycle_length, block_length, calls), line in zip(cases, output_lines, strict=True):
        dataset = Dataset(paths).interleave(cycle_length, block_length)
        for method_name, *arguments in calls:
            dataset = getattr(dataset, method_name)(*arguments)
        assert get_ids(dataset) == json.loads(line)


@needs_shared
def test_tensorflow_decodes_every_converted_edge_case_image(tmp_path):
    recordio.convert_images(IMAGES, tmp_path / "out")
    code = """
        import numpy as np, tensorflow as tf

        specs = {"image": tf.io.FixedLenFeature((), tf.string)}
        images = {}
        for index, payload in enumerate(tf.data.TFRecordDataset("out/train.tfrecord-00000-of-00001")):
            data = tf.io.parse_single_example(payload, specs)["image"]
            tf.io.decode_image(data)
            images[str(index)] = tf.io.decode_jpeg(data, 3, dct_method="INTEGER_ACCURATE")
        np.savez("expected", **images)
    """
    run_python(code, cwd=tmp_path)
    expected_images = np.load(tmp_path / "expected.npz")
    assert len(expected_images) == 44
    for index, record in enumerate(Dataset(tmp_path / "out")):
        difference = compute_pixel_difference(record["image"], expected_images[str(index)])
        assert difference.max() == 0, record["filename"]


def test_tensorflow_parses_detection_and_segmentation_records(tmp_path):
    """The keys and types are those of TfExampleDecoder, and of DeepLab's data generator."""
    write_file(tmp_path / "in/a.jpg", create_image())
    mask = PIL.Image.new("P", (56, 40), 7)
    mask.putpalette(range(48))
    mask.save(write_file(tmp_path / "masks/a.png", b""))
    annotation = {
        "image_id": 1,
        "category_id": 5,
        "bbox": [14, 10, 28, 20],
        "iscrowd": 1,
        "segmentation": [[14, 10, 42, 10, 42, 30, 14, 30]],
        "keypoints": [14, 30, 2],
    }
    coco = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "annotations": [annotation],
        "categories": [{"id": 5, "name": "cat"}],
    }
    coco_path = write_file(tmp_path / "coco.json", json.dumps(coco))
    recordio.convert_images(tmp_path / "in", tmp_path / "detection", labels=coco_path)
    recordio.convert_images(tmp_path / "in", tmp_path / "segmentation", masks=tmp_path / "masks")
    code = """
        import tensorflow as tf

        STRING = tf.io.FixedLenFeature((), tf.string)
        INTEGER = tf.io.FixedLenFeature((), tf.int64)

        def parse_record(directory, specs):
            (payload,) = tf.data.TFRecordDataset(f"{directory}/train.tfrecord-00000-of-00001")
            specs = specs | dict.fromkeys(["image/encoded", "image/format", "image/filename"], STRING)
            specs |= dict.fromkeys(["image/height", "image/width"], INTEGER)
            return tf.io.parse_single_example(payload, specs)

        dtypes = dict.fromkeys("bbox/xmin bbox/ymin bbox/xmax bbox/ymax area keypoint/x keypoint/y".split(), tf.float32)
        dtypes |= dict.fromkeys(["class/label", "is_crowd", "keypoint/visibility"], tf.int64)
        dtypes |= dict.fromkeys(["class/text", "mask"], tf.string)
        object_specs = {f"image/object/{key}": tf.io.VarLenFeature(dtype) for key, dtype in dtypes.items()}
        record = parse_record("detection", object_specs | {"image/source_id": STRING, "image/key/sha256": STRING})
        *numbers, class_name, mask = (record[key].values[0].numpy() for key in object_specs)
        print(*numbers, class_name.decode(), tf.io.decode_image(mask, 1).numpy().sum())

        mask_specs = {"image/segmentation/class/encoded": STRING, "image/segmentation/class/format": STRING}
        record = parse_record("segmentation", mask_specs)
        class_ids = tf.io.decode_png(record["image/segmentation/class/encoded"], 1).numpy()
        image = tf.io.decode_jpeg(record["image/encoded"], 3)
        print(*image.shape, class_ids.min(), class_ids.max(), record["image/format"].numpy().decode())
    """
    assert run_python(code, cwd=tmp_path).stdout.splitlines() == [
        "0.25 0.25 0.75 0.75 560.0 0.25 0.75 1 1 2 cat 560",
        "40 56 3 7 7 jpeg",
    ]


@pytest.mark.parametrize("framework", ["tensorflow", "jax"])
def test_dataset_that_is_alive_at_exit_prints_no_traceback(tmp_path, framework):
    code = f"""
        import sys, recordio
        dataset = recordio.Dataset(sys.argv[1]).cache(sys.argv[1]).repeat()
        iterator = iter(dataset)
        next(iterator)
        import {framework}
    """
    assert "Traceback" not in run_python(code, write_numbered_shards(tmp_path, [5])).stderr


# Protocol buffers and the `tfrecord` package


@pytest.mark.parametrize(
    "other_module", ["tensorflow", "tensorboard.compat.proto.tensor_pb2", "tfrecord.example_pb2"]
)
@pytest.mark.parametrize("is_recordio_first", [False, True])
def test_proto_classes_do_not_conflict_with_other_packages(other_module, is_recordio_first):
    modules = [other_module, "recordio.proto"]
    if is_recordio_first:
        modules.reverse()
    code = f"""
        import {", ".join(modules)}
        print(recordio.proto.Example(features={{}}).SerializeToString())
    """
    assert run_python(code).stdout == "b'\\n\\x00'\n"


def test_generated_descriptors_are_current():
    code = "import runpy, sys; print(runpy.run_path(sys.argv[1])['generate'](), end='')"
    expected = run_python(code, ROOT / "tools/make_protos.py").stdout
    assert (ROOT / "recordio/format/descriptors_pb2.py").read_text() == expected


def test_tfrecord_package_reads_the_dali_index(tmp_path):
    recordio.index(write_numbered_shards(tmp_path, [10]), dali=True)
    code = """
        import sys, tfrecord
        records = tfrecord.reader.example_loader(sys.argv[1], sys.argv[1] + ".idx", shard=(1, 2))
        print([int(record["i"][0]) for record in records])
    """
    assert run_python(code, tmp_path / "data-00000-of-00001").stdout == "[5, 6, 7, 8, 9]\n"


# TensorFlow Datasets


def run_with_tfds(code, *arguments):
    """Run `code` with TFDS imported and its access to GCS disabled. Return the output."""
    preamble = """
        import sys, numpy as np, tensorflow_datasets as tfds
        from tensorflow_datasets.core.utils import gcs_utils
        gcs_utils._is_gcs_disabled = True
    """
    return run_python(preamble + code, *arguments).stdout


def test_tfds_opens_converted_images(tmp_path):
    images = SAMPLE_DATA / "images"
    table = "file,label,weight\ncircle/01.jpg,a,0.5\nsquare/00.png,b,\n"
    outputs = [tmp_path / name for name in ("splits", "raw", "table")]
    recordio.convert_images(images, outputs[0], fractions=(0.75, 0.25), shards=2)
    recordio.convert_images(images, outputs[1], raw=True, size=8)
    recordio.convert_images(images, outputs[2], labels=write_file(tmp_path / "labels.csv", table))
    code = """
        for directory in sys.argv[1:]:
            builder = tfds.builder_from_directory(directory)
            records = list(tfds.as_numpy(builder.as_dataset(split="train")))
            for record in records:
                assert record["image"].shape == (record["height"], record["width"], 3)
            print(len(records), *builder.info.features["label"].names)
    """
    assert run_with_tfds(code, *outputs).splitlines() == [
        "27 circle square triangle",
        "36 circle square triangle",
        "2 a b",
    ]


def test_tfds_opens_a_dataset_after_append(tmp_path):
    old_images = write_class_directories(tmp_path / "old", 0, "cat", "dog")
    new_images = write_class_directories(tmp_path / "new", 50, "ant")
    recordio.convert_images(old_images, tmp_path / "out")
    recordio.convert_images(new_images, tmp_path / "out", append=True)
    code = """
        builder = tfds.builder_from_directory(sys.argv[1])
        class_names = builder.info.features["label"].names
        records = tfds.as_numpy(builder.as_dataset(split="train"))
        print(*sorted(class_names[record["label"]] for record in records))
    """
    assert run_with_tfds(code, tmp_path / "out").split() == sorted(["ant", "cat", "dog"] * 4)


def test_recordio_opens_tfds_output(tmp_path):
    image_path = write_file(tmp_path / "a.png", create_image(kind="PNG"))
    code = """
        import recordio

        image_path, directory = sys.argv[1:]
        features = tfds.features.FeaturesDict({
            "image": tfds.features.Image(),
            "label": tfds.features.ClassLabel(names=["no", "yes"]),
            "text": tfds.features.Text(),
            "matrix": tfds.features.Tensor(shape=(2, 2), dtype=np.float64),
            "compressed": tfds.features.Tensor(shape=(None, 2), dtype=np.int16, encoding="zlib"),
            "dynamic": tfds.features.Tensor(shape=(None, None), dtype=np.uint8, encoding="bytes"),
            "video": tfds.features.Video(shape=(None, 4, 4, 3)),
            "objects": tfds.features.Sequence({"box": tfds.features.BBoxFeature(), "flag": np.bool_}),
            "nested": tfds.features.Sequence(tfds.features.Sequence(np.int32)),
        })
        record = {
            "image": image_path,
            "label": "yes",
            "text": "é",
            "matrix": np.eye(2),
            "compressed": np.ones((3, 2), np.int16),
            "dynamic": np.ones((2, 5), np.uint8),
            "video": np.full((2, 4, 4, 3), 9, np.uint8),
            "objects": [{"box": tfds.features.BBox(0.0, 0.0, 0.5, 1.0), "flag": True}],
            "nested": [[1], [2, 3]],
        }
        with recordio.Writer(f"{directory}/toy-test.tfrecord-00000-of-00001") as writer:
            writer.write(features.serialize_example(record))
        tfds.folder_dataset.write_metadata(data_dir=directory, features=features, version="1.0.0")
    """
    run_with_tfds(code, image_path, tmp_path / "toy")
    dataset = Dataset(tmp_path / "toy", split="test")
    (record,) = dataset
    assert record["image"].shape == (40, 56, 3)
    assert dataset.class_names[record["label"]] == "yes"
    assert record["text"] == "é".encode()
    assert record["matrix"].tolist() == [[1, 0], [0, 1]]
    assert record["compressed"].tolist() == [[1, 1]] * 3
    assert record["dynamic"].shape == (2, 5)
    assert record["video"].shape == (2, 4, 4, 3)
    assert (record["video"] == 9).all()
    assert record["objects/box"].tolist() == [[0, 0, 0.5, 1]]
    assert record["objects/flag"].tolist() == [True]
    assert record["nested"].tolist() == [[1], [2, 3]]


@pytest.mark.slow
def test_decoding_matches_tfds_for_all_feature_types_and_builders():
    script = ROOT / "tests/stress/tfds_sweep.py"
    result = run_command(sys.executable, script, check=False, timeout=None)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-2000:]
    type_count, builder_count = (int(line.split()[0]) for line in result.stdout.splitlines())
    assert type_count >= 300
    assert builder_count >= 350
