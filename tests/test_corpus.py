"""Files that other projects wrote, against the manifest of what TensorFlow reads from them."""

import hashlib
import struct
from collections import Counter, defaultdict

import numpy as np
import pytest
from support.images import decode_with_pillow
from support.paths import CORPUS, list_corpus_files, needs_shared

import recordio
from recordio import Dataset, FeatureList, Fixed, Image, Raw, Tensor, VarLen

pytestmark = needs_shared
for_each_file = pytest.mark.parametrize(
    "entry", list_corpus_files(), ids=lambda entry: entry["path"]
)

DTYPE_BY_KIND = {"int64": "int64", "float": "float32", "bytes": "bytes"}
ROBOT_DATASET = CORPUS / "octo-models_octo/bridge_dataset"


def get_kind(values):
    """Return the manifest's name for the type of a decoded feature."""
    if values is None:
        return "none"
    return "bytes" if isinstance(values, list) else values.dtype.name.removesuffix("32")


def get_feature_summaries(entry):
    """Return the manifest's summary of each feature of an Example, or of a context."""
    return entry.get("features", entry.get("context", []))


def compute_checksum(kind, value_lists):
    """Return the sum of integers, or the SHA-256 digest of floats or bytes."""
    if kind == "int64":
        return sum(int(value) for values in value_lists for value in values)
    chunks = (b"".join(values) if kind == "bytes" else values.tobytes() for values in value_lists)
    return hashlib.sha256(b"".join(chunks)).hexdigest()


def assert_matches_summary(value_lists, summary):
    assert sum(map(len, value_lists)) == summary["values"]
    expected_checksum = summary.get("sum", summary.get("sha256"))
    assert compute_checksum(summary["kind"], value_lists) == expected_checksum


@for_each_file
def test_read_records_matches_tensorflow(entry):
    path = CORPUS / entry["path"]
    payloads = list(recordio.read_records(path))
    assert len(payloads) == entry["records"]
    assert recordio.count(path) == entry["records"]
    content = b"".join(struct.pack("<Q", len(payload)) + payload for payload in payloads)
    assert hashlib.sha256(content).hexdigest() == entry["records_sha256"]


@for_each_file
def test_read_examples_matches_tensorflow(entry):
    path = CORPUS / entry["path"]
    if entry["payload"] == "other":
        for payload in recordio.read_records(path):
            with pytest.raises(recordio.DataError) as error_info:
                recordio.decode_example(payload)
            assert error_info.value.kind == "not_example"
        return

    list_summaries = entry.get("feature_lists", [])
    steps_by_key = {summary["key"]: [] for summary in list_summaries}
    value_lists = defaultdict(list)  # by key and kind
    for record in recordio.read_examples(path):
        for key in steps_by_key:
            steps_by_key[key] += record.pop(key)
        for key, values in record.items():
            value_lists[key, get_kind(values)].append(values)

    summaries = {(item["key"], item["kind"]): item for item in get_feature_summaries(entry)}
    assert value_lists.keys() == summaries.keys()
    for (key, kind), summary in summaries.items():
        assert len(value_lists[key, kind]) == summary["records"]
        if kind != "none":
            assert_matches_summary(value_lists[key, kind], summary)
    for summary in list_summaries:
        assert_matches_summary(steps_by_key[summary["key"]], summary)


@for_each_file
def test_batches_match_tensorflow(entry):
    summaries = [summary for summary in get_feature_summaries(entry) if summary["kind"] != "none"]
    list_summaries = entry.get("feature_lists", [])
    features = {summary["key"]: VarLen(DTYPE_BY_KIND[summary["kind"]]) for summary in summaries}
    for summary in list_summaries:
        features[summary["key"]] = FeatureList(DTYPE_BY_KIND[summary["kind"]], None)
    batches = list(Dataset(CORPUS / entry["path"], features).batch(37)) if features else []
    for summary in summaries:
        columns = [batch[summary["key"]] for batch in batches]
        assert_matches_summary([values for column in columns for values in column], summary)
        assert sum(column.present.sum() for column in columns) == summary["records"]
    for summary in list_summaries:
        steps = [step for batch in batches for step in batch[summary["key"]].values]
        assert_matches_summary(steps, summary)


@for_each_file
def test_validate_reports_no_false_positive(entry):
    report = recordio.validate(CORPUS / entry["path"], deep=True)
    problem_kinds = [problem["kind"] for problem in report["problems"]]
    assert problem_kinds == ([] if entry["records"] else ["empty"])


@for_each_file
def test_inspect_detects_the_format_and_suggests_working_specs(entry):
    path = CORPUS / entry["path"]
    report = recordio.inspect(path)
    assert (report["shards"][0]["compression"] or "none") == entry["compression"]
    expected_payload_types = {
        "example": {"Example"},
        "sequence_example": {"SequenceExample"},
        "other": {"TensorBoard event" if "tfevents" in path.name else "other"},
        None: set(),
    }
    assert report["payloads"].keys() == expected_payload_types[entry["payload"]]
    if entry["payload"] in ("example", "sequence_example"):
        specs = {spec.__name__: spec for spec in (Fixed, VarLen, FeatureList, Raw, Tensor, Image)}
        suggested_features = eval(report["features"].removeprefix("features="), specs)
        for features in (suggested_features, None):
            assert sum(1 for _ in Dataset(path, features).shuffle()) == entry["records"]


def test_tfds_robot_dataset_requires_a_split():
    with pytest.raises(recordio.UsageError, match="train.*val"):
        Dataset(ROBOT_DATASET)


def test_tfds_robot_dataset_has_the_declared_shapes_and_dtypes():
    batch = next(iter(Dataset(ROBOT_DATASET, split="val").padded_batch(4)))
    assert batch["steps/observation/image_0"].shape == (4, 10, 64, 64, 3)
    assert batch["steps/action"].shape == (4, 10, 7)
    assert batch["steps/is_first"].dtype == bool
    assert batch["episode_metadata/episode_id"].dtype == np.int32


def test_validate_counts_records_that_occur_in_both_robot_splits():
    assert recordio.validate(ROBOT_DATASET, deep=True)["shared_between_splits"]["count"] == 25


def test_shard_sets_are_discovered_in_directories():
    assert len(Dataset(CORPUS / "spotify_spotify-tensorflow/tf-records-iris")) == 20
    assert len(Dataset(CORPUS / "tensorflow_benchmarks", split="validation")) == 128


def test_validate_reports_missing_shards():
    problems = recordio.validate(CORPUS / "tensorflow_benchmarks")["problems"]
    assert Counter(problem["kind"] for problem in problems) == {"missing_shard": 7}


@pytest.mark.parametrize(
    "path",
    [
        "yeephycho_tensorflow_input_image_by_tfrecord/train-01-of-04.tfrecord",
        "tensorflow_benchmarks/train-00000-of-00008",
        "tensorflow_tfx/cifar10",
        "jongwook_tfrecord_lite/images.tfrecord",
        "podgorskiy_DareBlopy/test-small-gzip-r00.tfrecords",
        "google_tensorflow-recorder",
        "octo-models_octo",
        "openvinotoolkit_datumaro/tf_detection_api_dataset",
    ],
)
def test_view_finds_the_images(tmp_path, path):
    assert recordio.view(CORPUS / path, tmp_path / "sheet.png", count=2).image_count == 2


def test_extract_decodes_base64_pixels(tmp_path):
    recordio.extract(CORPUS / "google_tensorflow-recorder", tmp_path)
    pixels = decode_with_pillow((tmp_path / "1/cat-800x600-2.png").read_bytes())
    assert pixels.shape == (600, 800, 3)
    assert pixels[0, :2].tolist() == [[200, 189, 183]] * 2
