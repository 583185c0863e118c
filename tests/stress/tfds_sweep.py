"""Writes datasets with TensorFlow Datasets, and checks that recordio and TFDS read the same values.

python tests/stress/tfds_sweep.py

It covers each feature type in all three formats of `features.json`, and each distinct schema of the
builders that the installed TFDS can describe offline.
"""

import itertools
import json
import logging
import os
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

os.environ.update(NO_GCE_CHECK="true", HF_HUB_OFFLINE="1", TF_CPP_MIN_LOG_LEVEL="3")

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds
from etils.epath import gpath
from google.protobuf.json_format import MessageToDict
from tensorflow_datasets.core.utils import gcs_utils

import recordio

F = tfds.features
SPLIT_EXPRESSIONS = (
    "train[:95%]",
    "train[95%:]",
    "train+val",
    "train[3:-4]",
    "train[1shard]",
    "all",
    "train[:33.3%]+val[-50%:]",
    "train[1:3shard]",
)


class NetworkAccessError(Exception):
    """A builder tried to access the network."""


def disable_network_access():
    gcs_utils._is_gcs_disabled = True

    def reject_urls(function):
        def call_with_local_path(path, *args, **kwargs):
            if "://" in str(path):
                raise NetworkAccessError(path)
            return function(path, *args, **kwargs)

        return call_with_local_path

    def reject_socket_events(event, arguments):
        if event in ("socket.connect", "socket.getaddrinfo"):
            raise NetworkAccessError(arguments)

    # TensorFlow's file system opens its connections outside Python, where no audit hook runs.
    gpath._GPath._backend = property(reject_urls(gpath._GPath._backend.fget))
    for name in ("GFile", "exists", "glob", "isdir", "listdir", "stat", "walk"):
        setattr(tf.io.gfile, name, reject_urls(getattr(tf.io.gfile, name)))
    tf.data.TFRecordDataset = reject_urls(tf.data.TFRecordDataset)
    sys.addaudithook(reject_socket_events)


def create_leaf_features():
    """Return a feature for each type and option that TFDS has, by name."""
    features = {}
    scalar_dtypes = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64"
    for dtype_name in scalar_dtypes.split():
        features[f"{dtype_name} scalar"] = F.Scalar(np.dtype(dtype_name).type)
    for dtype_name in "int32 int64 uint8 float16 float32 float64 bool str".split():
        features[f"optional {dtype_name}"] = F.Scalar(np.dtype(dtype_name).type, optional=True)
    features["optional vector"] = F.Tensor(shape=(2,), dtype=np.int64, optional=True)
    for shape in ((3,), (2, 3), (None,), (None, 2), (2, None), (2, None, 3), (0,)):
        features[f"tensor {shape}"] = F.Tensor(shape=shape, dtype=np.int32)
    for shape in ((2, 2), (None,), (2, None)):
        features[f"strings {shape}"] = F.Tensor(shape=shape, dtype=np.str_)
    for encoding in ("bytes", "zlib"):
        for shape in ((), (2, 3), (2, None), (None, None), (None, 2, None)):
            tensor = F.Tensor(shape=shape, dtype=np.float64, encoding=encoding)
            features[f"{encoding} {shape}"] = tensor
    for dtype in (np.uint8, np.uint16):
        for channel_count in (1, 2, 3, 4, None):
            image = F.Image(shape=(None, None, channel_count), dtype=dtype)
            features[f"{dtype.__name__} image with {channel_count} channels"] = image
        features[f"{dtype.__name__} video"] = F.Video((None, 4, 6, 3), dtype=dtype)
        features[f"{dtype.__name__} fixed-size image"] = F.Image(shape=(5, 4, 4), dtype=dtype)
    return features | {
        "jpeg": F.Image(encoding_format="jpeg"),
        "depth map": F.Image(shape=(None, None, 1), dtype=np.float32),
        "fixed-size depth map": F.Image(shape=(3, 5, 1), dtype=np.float32),
        "labeled image": F.LabeledImage(labels=["a", "b"]),
        "mono audio": F.Audio(),
        "stereo audio": F.Audio(shape=(None, 2), dtype=np.int16),
        "compressed audio": F.Audio(dtype=np.float32, encoding="zlib"),
        "text": F.Text(),
        "label": F.ClassLabel(names=["no", "yes"]),
        "box": F.BBoxFeature(),
        "translation": F.Translation(["de", "en"]),
        "variable translation": F.TranslationVariableLanguages(["de", "en"]),
        "empty dict": F.FeaturesDict({"none": {}, "some": np.int64}),
    }


def iter_feature_type_schemas():
    """Yield a name and a schema for each leaf feature, alone and nested in each container."""
    leaf_features = create_leaf_features()
    containers = {
        "in a sequence": F.Sequence,
        "in a sequence of length 2": lambda feature: F.Sequence(feature, length=2),
        "in a dataset": lambda feature: F.Dataset({"step": feature}),
        "in 2 nested sequences": lambda feature: F.Sequence(F.Sequence(feature)),
        "in 3 nested sequences": lambda feature: F.Sequence({"a": F.Sequence(F.Sequence(feature))}),
    }
    for name, feature in leaf_features.items():
        yield name, F.FeaturesDict({"x": feature})
        if not name.startswith("optional"):
            for container_name, wrap_feature in containers.items():
                yield f"{name} {container_name}", F.FeaturesDict({"x": wrap_feature(feature)})
    yield "translation at the root", leaf_features["translation"]
    yield "variable translation at the root", leaf_features["variable translation"]
    yield "sequence at the root", F.Sequence({"a": np.int64, "b": F.Text()})


def iter_builder_schemas(data_directory):
    """Yield the name and schema of each builder, for its first and last configurations."""
    for name in tfds.list_builders(with_community_datasets=False):
        builder_class = tfds.builder_cls(name)
        configs = builder_class.BUILDER_CONFIGS or [None]
        if len(configs) > 2:
            configs = [configs[0], configs[-1]]
        for config in configs:
            try:
                schema = builder_class(data_dir=data_directory, config=config).info.features
            except Exception:  # the builder needs the network, a manual download or a package
                continue
            yield name, schema


def generate_value(feature, rng, record_index):
    """Return a random value for `feature`, in the form that a builder yields.

    Record 1 omits optional values, and its variable dimensions differ from those of record 0.
    """
    if isinstance(feature, F.Translation | F.TranslationVariableLanguages):
        return {language: f"{language} \xe9" for language in (feature.languages or ["en"])[:999]}
    if isinstance(feature, F.Sequence):
        length = feature._length or int(rng.integers(1, 4))
        return [generate_value(feature.feature, rng, record_index) for _ in range(length)]
    if isinstance(feature, F.FeaturesDict):
        return {key: generate_value(child, rng, record_index) for key, child in feature.items()}
    if isinstance(feature, F.ClassLabel):
        return int(rng.integers(feature.num_classes or 1))
    if isinstance(feature, F.BBoxFeature):
        return F.BBox(0.0, 0.25, 0.5, 1.0)
    is_optional = getattr(feature, "_optional", False) and not isinstance(feature, F.Text)
    if is_optional and record_index == 1:
        return None

    # TFDS requires one shape for all items of a sequence, so shapes vary only between records.
    shape = [
        1 + record_index + axis if size is None else size for axis, size in enumerate(feature.shape)
    ]
    dtype = np.dtype(feature.np_dtype)
    if dtype.kind in "OU":
        strings = np.char.mod("caf\xe9 %d", rng.integers(99, size=shape))
        return strings.astype(object) if shape else str(strings)
    if isinstance(feature, F.Image) and feature.encoding_format == "jpeg":
        return np.full(shape, rng.integers(256), dtype)  # constant, so that both decoders agree
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5, dtype)
    return np.asarray(rng.normal(size=shape), dtype)


def flatten_element(value, key=""):
    """Return a TFDS element as a dict with keys joined by `/`, and ragged tensors as lists."""
    if isinstance(value, dict):
        leaves = {}
        for child_key, child in value.items():
            leaves |= flatten_element(child, f"{key}/{child_key}".lstrip("/"))
        return leaves
    if isinstance(value, tf.data.Dataset):
        steps = [flatten_element(step, key) for step in value]
        return {leaf_key: [step[leaf_key] for step in steps] for leaf_key in steps[0]}
    if isinstance(value, tf.RaggedTensor):
        return {key: [flatten_element(row, key)[key] for row in value]}
    return {key: value.numpy()}


def assert_values_equal(actual, expected):
    """Compare a value from recordio with one from `flatten_element`, including dtype and shape."""
    if isinstance(expected, bytes):
        assert actual == expected, (actual, expected)
    elif isinstance(actual, list | recordio.Ragged) or isinstance(expected, list):
        assert len(actual) == len(expected), (actual, expected)
        for actual_row, expected_row in zip(actual, expected, strict=True):
            assert_values_equal(actual_row, expected_row)
    else:
        assert actual.dtype == expected.dtype, (actual, expected)
        assert actual.shape == expected.shape, (actual, expected)
        np.testing.assert_array_equal(actual, expected)


def to_proto_format(feature):
    """Return `features.json` in the current format, which is one protobuf message."""
    return MessageToDict(feature.to_proto())


def to_transitional_format(feature):
    """Return `features.json` as a class name with a protobuf message as its content."""
    return feature.to_json()


def to_legacy_format(feature):
    """Return `features.json` as TFDS wrote it before features had a protobuf message."""
    if type(feature) is F.FeaturesDict:
        content = {key: to_legacy_format(child) for key, child in feature.items()}
    elif type(feature) in (F.Sequence, F.Dataset):
        content = {"feature": to_legacy_format(feature.feature), "length": feature._length}
    elif type(feature) is F.Tensor:
        content = {
            "shape": feature.shape,
            "dtype": "string"
            if feature.np_dtype == np.object_
            else np.dtype(feature.np_dtype).name,
            "encoding": feature._encoding.value,
            "optional": feature._optional,
        }
    elif type(feature) is F.Image:
        content = {
            "shape": feature.shape,
            "dtype": np.dtype(feature.np_dtype).name,
            "encoding_format": feature.encoding_format,
        }
    elif type(feature) is F.ClassLabel:
        content = {"num_classes": feature.num_classes}
    elif type(feature) in (F.Text, F.BBoxFeature):
        content = {}
    elif isinstance(feature, F.Translation | F.TranslationVariableLanguages):
        content = {"languages": feature.languages}
    else:
        return to_transitional_format(feature)
    return {"type": feature._fully_qualified_class_name, "content": content}


def write_dataset(directory, schema, shards_by_split):
    """Write a TFDS directory. Each shard in `shards_by_split` is a list of serialized records."""
    directory.mkdir()
    for split, shards in shards_by_split.items():
        for shard_index, payloads in enumerate(shards):
            file_name = f"toy-{split}.tfrecord-{shard_index:05}-of-{len(shards):05}"
            with tf.io.TFRecordWriter(str(directory / file_name)) as writer:
                for payload in payloads:
                    writer.write(payload)
    schema.save_config(str(directory))
    split_infos = [
        {"name": split, "shardLengths": [len(payloads) for payloads in shards]}
        for split, shards in shards_by_split.items()
    ]
    dataset_info = {"name": "toy", "version": "1.0.0", "splits": split_infos}
    (directory / "dataset_info.json").write_text(json.dumps(dataset_info))


def check_schema(directory, schema, json_formats):
    """Assert that recordio reads records of `schema` as TFDS does, in each of `json_formats`.

    Return False, without a comparison, if TFDS itself can't write and read such records.
    """
    rng = np.random.default_rng(0)
    try:
        payloads = [
            schema.serialize_example(generate_value(schema, rng, index)) for index in (0, 1)
        ]
        write_dataset(directory, schema, {"train": [payloads]})
        loaded_schema = F.FeatureConnector.from_config(str(directory))
        expected_records = [
            flatten_element(loaded_schema.deserialize_example(payload)) for payload in payloads
        ]
    except Exception:
        return False
    for to_json in json_formats:
        (directory / "features.json").write_text(json.dumps(to_json(schema)))
        dataset = recordio.Dataset(directory)
        batch = dataset[:]
        for row, (record, expected) in enumerate(zip(dataset, expected_records, strict=True)):
            assert record.keys() == expected.keys(), (record.keys(), expected.keys())
            for key in expected:
                assert_values_equal(record[key], expected[key])
                assert_values_equal(batch[key][row], expected[key])
    return True


def check_split_expressions(directory):
    schema = F.FeaturesDict({"i": np.int64})
    payloads = (schema.serialize_example({"i": record_id}) for record_id in itertools.count())
    shards_by_split = {
        split: [list(itertools.islice(payloads, length)) for length in shard_lengths]
        for split, shard_lengths in (("train", (17, 5, 30, 1)), ("val", (7, 2)))
    }
    write_dataset(directory, schema, shards_by_split)
    builder = tfds.builder_from_directory(directory)
    sequential_config = tfds.ReadConfig(interleave_cycle_length=1)
    for split in SPLIT_EXPRESSIONS:
        records = builder.as_dataset(split, read_config=sequential_config)
        expected_ids = [int(record["i"]) for record in records]
        assert recordio.Dataset(directory, split=split)[:]["i"].tolist() == expected_ids, split


def check_schemas(title, named_schemas, json_formats, new_directories):
    """Check each distinct schema, print a summary, and return the number of failures."""
    failure_count = 0
    is_supported_by_schema = {}
    matching_names, unsupported_names = set(), set()
    for name, schema in named_schemas:
        schema_key = repr(schema), json.dumps(to_proto_format(schema), sort_keys=True)
        try:
            if schema_key not in is_supported_by_schema:
                is_supported = check_schema(next(new_directories), schema, json_formats)
                is_supported_by_schema[schema_key] = is_supported
        except Exception:
            failure_count += 1
            print(f"{name} differs:\n{traceback.format_exc(-1)[-600:]}")
            continue
        (matching_names if is_supported_by_schema[schema_key] else unsupported_names).add(name)
    print(
        f"{len(matching_names - unsupported_names)} {title} have the same values in recordio and TFDS."
    )
    print(
        f"TFDS can't write and read {len(unsupported_names)} {title}: {sorted(unsupported_names)}",
        file=sys.stderr,
    )
    return failure_count


def main():
    disable_network_access()
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    all_formats = (to_proto_format, to_transitional_format, to_legacy_format)
    with tempfile.TemporaryDirectory() as root:
        new_directories = (Path(root, str(index)) for index in itertools.count())
        check_split_expressions(next(new_directories))
        failure_count = check_schemas(
            "feature types", iter_feature_type_schemas(), all_formats, new_directories
        )
        failure_count += check_schemas(
            "builders", iter_builder_schemas(root), [to_proto_format], new_directories
        )
    sys.exit(1 if failure_count else 0)


if __name__ == "__main__":
    main()
