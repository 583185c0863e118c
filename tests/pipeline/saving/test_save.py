"""`Dataset.save`: which records are copied, which are encoded again, and which raise."""

import numpy as np
import pytest
from support.datasets import create_range, get_ids
from support.images import write_class_directories
from support.paths import CORPUS, list_corpus_files, needs_shared
from support.shards import write_numbered_shards

import recordio
from recordio import DataError, Dataset, FeatureList, Fixed, Image, UsageError, read_records


@pytest.fixture
def shards(tmp_path):
    recordio.convert_images(
        write_class_directories(tmp_path / "in", 0, "ant", "bee", "cat"), tmp_path / "shards"
    )
    return tmp_path / "shards"


@pytest.fixture
def save(tmp_path):
    def save_dataset(dataset, **options):
        dataset.save(tmp_path / "out/x", **options)
        return tmp_path / "out"

    return save_dataset


def read_stored_values(directory, key):
    return [record[key] for record in recordio.read_examples(directory)]


IDENTITY_PIPELINES = {
    "source": lambda ds: ds,
    "map": lambda ds: ds.map(dict),
    "batches": lambda ds: ds.batch(5).map(lambda batch: batch),
    "cache": lambda ds: ds.cache(),
    "concatenated": lambda ds: Dataset.concatenate([ds.take(5), ds.skip(5).map(dict)]),
}


@pytest.mark.parametrize(
    "features", [None, {"image": Image(8, crop="random")}], ids=["all", "crop"]
)
@pytest.mark.parametrize("name", IDENTITY_PIPELINES)
def test_unchanged_records_are_copied(shards, save, name, features):
    output_directory = save(IDENTITY_PIPELINES[name](Dataset(shards, features)))
    assert list(read_records(output_directory)) == list(read_records(shards))


def test_stored_specs_and_class_names_are_retained(shards, save):
    source = Dataset(shards)
    saved = Dataset(save(Dataset(shards, {"image": Image(8)}).take(3)))
    assert saved.features == source.features
    assert saved.class_names == source.class_names


@pytest.mark.parametrize("compressed", [False, True])
def test_records_are_saved_in_pipeline_order(tmp_path, save, compressed):
    source = Dataset(write_numbered_shards(tmp_path / "in", [40, 0, 25], compressed))
    dataset = Dataset.mix(
        [source.shuffle().filter(lambda record: record["i"] % 3), source.repeat()]
    )
    assert get_ids(Dataset(save(dataset, shards=4))) == get_ids(dataset)


def test_shards_have_balanced_record_counts(save):
    record_counts = [
        recordio.count(path, allow_partial=True)
        for path in save(create_range(10).batch(8), shards=3).glob("x-*")
    ]
    assert sorted(record_counts) == [3, 3, 4]


def relabel_in_place(record):
    record["label"] += 1
    return record


RELABELING_PIPELINES = {
    "record": lambda ds: ds.map(lambda record: {**record, "label": int(record["label"]) + 1}),
    "in place": lambda ds: ds.map(relabel_in_place),
    "batch, in place": lambda ds: ds.batch(5).map(relabel_in_place),
}


@pytest.mark.parametrize("name", RELABELING_PIPELINES)
def test_changed_label_is_stored_without_reencoding_the_image(shards, save, name):
    output_directory = save(
        RELABELING_PIPELINES[name](Dataset(shards)), class_names=["none", "ant", "bee", "cat"]
    )
    assert read_stored_values(output_directory, "image") == read_stored_values(shards, "image")
    assert (Dataset(output_directory)[:]["label"] == Dataset(shards)[:]["label"] + 1).all()


def test_renamed_key_retains_its_stored_bytes(shards, save):
    output_directory = save(Dataset(shards).map(lambda record: {"x": record["image"]}))
    assert read_stored_values(output_directory, "x") == read_stored_values(shards, "image")
    assert Dataset(output_directory).features == {"x": Image((40, 56))}


def test_rows_reordered_in_a_batch_retain_their_image_bytes(shards, save):
    output_directory = save(
        Dataset(shards).batch(12).map(lambda b: {key: column[::-2] for key, column in b.items()})
    )
    assert (
        read_stored_values(output_directory, "image") == read_stored_values(shards, "image")[::-2]
    )


def test_unread_keys_are_copied(shards, save):
    dataset = Dataset(shards, {"label": Fixed("int64")}).map(
        lambda record: {"label": record["label"] % 2}
    )
    output_directory = save(dataset, class_names=["even", "odd"])
    assert read_stored_values(output_directory, "filename") == read_stored_values(
        shards, "filename"
    )


def test_reordered_rows_with_unread_keys_raise(shards, save):
    reordered = (
        Dataset(shards, {"label": Fixed("int64")})
        .batch(12)
        .map(lambda b: {"label": np.sort(b["label"])})
    )
    with pytest.raises(UsageError, match="not read: .*filename"):
        save(reordered)


@pytest.mark.parametrize("raw", [False, True])
def test_changed_pixels_are_lossless_and_size_keys_are_updated(tmp_path, save, raw):
    recordio.convert_images(
        write_class_directories(tmp_path / "in", 0, "a", "b"), tmp_path / "shards", raw=raw
    )
    dataset = Dataset(tmp_path / "shards").map(
        lambda record: {**record, "image": record["image"][:9, :7]}
    )
    saved = Dataset(save(dataset))[:]
    assert (saved["image"] == dataset[:]["image"]).all()
    assert set(saved["height"]) == {9}


def test_new_keys_round_trip(save):
    dataset = create_range(4).map(
        lambda record: {"m": np.full((2, 2), record["i"] / 3), "t": "x" * record["i"]}
    )
    saved = Dataset(save(dataset))[3]
    assert (saved["m"].tolist(), saved["t"]) == ([[1, 1], [1, 1]], b"xxx")


def test_feature_lists_are_retained(tmp_path, save):
    with recordio.Writer(
        tmp_path / "in.tfrecord", features={"s": FeatureList("int64", None)}
    ) as writer:
        writer.write({"i": 1, "s": [[1], [2, 3]]})
    output_directory = save(
        Dataset(tmp_path / "in.tfrecord").map(lambda record: {**record, "i": 5})
    )
    assert Dataset(output_directory)[:]["s"].tolist() == [[[1], [2, 3]]]


def test_image_directory_is_saved_with_original_file_bytes(tmp_path, save):
    root = write_class_directories(tmp_path / "in", 0, "a", "b")
    output_directory = save(Dataset.from_images(root, Image(8)))
    assert read_stored_values(output_directory, "image") == [
        [path.read_bytes()] for path in sorted(root.glob("*/*"))
    ]


@pytest.mark.parametrize("transform", [lambda ds: ds, lambda ds: ds.batch(4, True).map(dict)])
def test_skipped_records_are_omitted(tmp_path, save, transform):
    (path,) = write_numbered_shards(tmp_path / "in", [8]).glob("data*")
    data = bytearray(path.read_bytes())
    data[len(data) // 8 * 3 - 6] ^= 1
    path.write_bytes(data)
    assert get_ids(Dataset(save(transform(Dataset(path, on_error="skip"))))) == [
        0,
        1,
        3,
        4,
        5,
        6,
        7,
    ]


def renumber_label(record):
    return {**record, "label": 2 - record["label"]}


RENUMBERINGS = {
    "flat_map": lambda ds: ds.flat_map(
        lambda record: [{**record, "label": 2 - record["label"]}] * 2
    ),
    "unbatch": lambda ds: ds.batch(5).map(lambda b: {"label": 2 - b["label"]}).unbatch(),
    "reversed": lambda ds: ds.map(renumber_label),
    "shifted": lambda ds: ds.filter(lambda record: record["label"] > 0).map(
        lambda record: {**record, "label": record["label"] - 1}
    ),
    "merged": lambda ds: ds.map(lambda record: {**record, "label": min(int(record["label"]), 1)}),
    "out of range": lambda ds: ds.map(lambda record: {**record, "label": record["label"] + 3}),
    "renamed": lambda ds: ds.map(lambda record: {"target": 2 - record["label"]}),
    "batched": lambda ds: ds.batch(5).map(renumber_label),
    "batched, only labels": lambda ds: ds.batch(5).map(
        lambda record: {"label": 2 - record["label"]}
    ),
    "cached": lambda ds: ds.map(renumber_label).cache(),
    "before a filter": lambda ds: ds.map(renumber_label).filter(lambda record: record["label"] < 2),
    "concatenated": lambda ds: Dataset.concatenate([ds.take(0), ds.map(renumber_label)]),
}


@pytest.mark.parametrize("name", RENUMBERINGS)
def test_save_rejects_renumbered_labels(shards, save, name):
    with pytest.raises(UsageError, match="class_names="):
        save(RENUMBERINGS[name](Dataset(shards)))


@pytest.mark.parametrize(
    ("key", "values", "renumber"),
    [
        ("image/class/label", [0, 1, 2], lambda label: 2 - label),
        ("image/object/class/label", [[0, 0], [1], [0, 2], [0, 1]], lambda labels: 2 - labels),
        ("label", list(np.eye(3, dtype=np.float32)), lambda multi_hot: multi_hot[::-1]),
        ("mask", [np.array([[0, 1], [2, 2]], np.uint8)], lambda mask: mask // 2),
    ],
)
def test_save_rejects_renumbering_of_other_label_types(tmp_path, save, key, values, renumber):
    features = {"mask": recordio.Mask()} if key == "mask" else None
    with recordio.Writer(tmp_path / "in", features=features, class_names=["a", "b", "c"]) as writer:
        for value in values:
            writer.write({key: value})
    with pytest.raises(UsageError, match="class_names="):
        save(Dataset(tmp_path / "in").map(lambda record: {key: renumber(record[key])}))


VALID_LABEL_CHANGES = {
    "duplicated": lambda ds: ds.flat_map(lambda record: [{"label": record["label"]}] * 2),
    "corrected": lambda ds: ds.map(
        lambda record: {**record, "label": 1} if record["filename"].endswith(b"0.jpg") else record
    ),
    "unlabeled": lambda ds: ds.map(lambda record: {**record, "label": record["label"] or -1}),
    "renamed": lambda ds: ds.map(
        lambda record: {"target": record["label"], "rows": record["height"]}
    ),
    "removed": lambda ds: ds.map(lambda record: {"rows": record["height"]}),
    "one-hot": lambda ds: ds.one_hot(),
    "reordered": lambda ds: ds.batch(5).map(lambda record: {"label": record["label"][::-1]}),
    "declared": lambda ds: Dataset.concatenate(
        [ds.map(renumber_label)], class_names=ds.class_names
    ),
}


@pytest.mark.parametrize("name", VALID_LABEL_CHANGES)
def test_save_keeps_class_names_that_are_still_valid(shards, save, name):
    saved = Dataset(save(VALID_LABEL_CHANGES[name](Dataset(shards))))
    assert saved.class_names == ["ant", "bee", "cat"]


@pytest.mark.parametrize("class_names", [["cat", "bee", "ant"], []])
def test_save_stores_class_names_argument(shards, save, class_names):
    saved = Dataset(save(Dataset(shards).map(renumber_label), class_names=class_names))
    assert saved.class_names == (class_names or None)


def test_save_rejects_rounded_python_float(tmp_path, save):
    with recordio.Writer(tmp_path / "in") as writer:
        writer.write({"time": 0.5})
    with pytest.raises(UsageError, match="np.float64"):
        save(Dataset(tmp_path / "in").map(lambda record: {"time": 1700000123.5}))


def test_save_rejects_sources_with_different_types(tmp_path, save):
    for name, value in {"integers": 1, "floats": 2.5}.items():
        with recordio.Writer(tmp_path / name) as writer:
            writer.write({"y": value})
    with pytest.raises(UsageError, match="no single spec"):
        save(Dataset.concatenate([Dataset(tmp_path / "integers"), Dataset(tmp_path / "floats")]))


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda ds: ds.repeat(), r"before repeat\(\)"),
        (lambda ds: ds.distribute(0, 2), r"before distribute\(\)"),
        (lambda ds: ds.take(0), "empty"),
        (lambda ds: ds.map(lambda record: (record["i"],)), "dict; got tuple"),
        (lambda ds: ds.map(lambda record: {"i": 0.5 if record["i"] else 1}), "one type"),
    ],
)
def test_failed_save_leaves_no_files(tmp_path, save, transform, message):
    with pytest.raises((UsageError, DataError), match=message):
        save(transform(create_range(4)))
    assert not list(tmp_path.rglob("*x*"))


def test_save_does_not_overwrite_its_source(shards):
    with pytest.raises(UsageError, match="source"):
        Dataset(shards).take(2).save(shards / "train.tfrecord", overwrite=True)


@needs_shared
@pytest.mark.parametrize(
    "file",
    [f for f in list_corpus_files() if "example" in str(f["payload"])],
    ids=lambda f: f["path"],
)
def test_new_key_leaves_other_keys_of_corpus_records_unchanged(save, file):
    source = Dataset(CORPUS / file["path"], allow_partial=True).take(5)
    if not source.features or not source:
        pytest.skip("the file has no keys")
    output_directory = save(source.map(lambda record: {**record, "new key": 1}))
    originals = read_records(CORPUS / file["path"], allow_partial=True)
    for saved, original in zip(read_records(output_directory), originals, strict=False):
        context, feature_lists = recordio.decode_sequence_example(saved)
        del context["new key"]
        expected = recordio.decode_sequence_example(original)
        np.testing.assert_equal((context, feature_lists), expected)


def test_empty_list_gets_the_dtype_of_other_records(save):
    saved = Dataset(save(create_range(3).map(lambda record: {"ids": [7] * record["i"]})))
    assert saved[:]["ids"].tolist() == [[], [7], [7, 7]]


def test_raw_pixels_mixed_with_jpegs_raise(tmp_path, shards, save):
    recordio.convert_images(tmp_path / "in", tmp_path / "raw", raw=True)
    with pytest.raises(UsageError, match="no single spec"):
        save(Dataset.concatenate([Dataset(shards), Dataset(tmp_path / "raw")]))
