"""Tests small datasets in the layouts of popular downloads, from `shared/inputs`."""

import pytest
from support.paths import SHARED, needs_shared

from recordio import DataError, Dataset, UsageError, convert_images, import_table, validate

INPUTS = SHARED / "inputs"
pytestmark = needs_shared

CAT_AND_DOG_LABELS = {"a.jpg": "cat", "b.jpg": "dog"}
# Each table below is keyed by a directory in INPUTS. A label file of None is detected.
# (label file, each image's class names or numbers)
LABEL_CASES = {
    "aptos": ("train.csv", {"000c1434d8d7.png": 2, "001639a390f0.png": 4, "0024cdab0c1e.png": 1}),
    "extra-ids": ("l.csv", CAT_AND_DOG_LABELS),
    "hf-jsonl": (None, {"a.jpg": 0, "b.jpg": 1, "c.jpg": 2}),
    "hpa": ("l.csv", {"a.jpg": [16, 0], "b.jpg": [7, 1, 2, 0], "c.jpg": [5], "d.jpg": [1]}),
    "imet": (
        "l.csv",
        {"a.jpg": [147, 616, 813], "b.jpg": [51, 616, 734], "c.jpg": [776], "d.jpg": [51, 671]},
    ),
    "lab-ver": ("l.csv", {"a.jpg": "1.1", "b.jpg": "1.10", "c.jpg": "1.2", "d.jpg": "2.1"}),
    "lab-z007": ("l.csv", {"a.jpg": "007", "b.jpg": "7", "c.jpg": "010", "d.jpg": "001"}),
    "list-inline-comment": ("l.txt", {"a.jpg": 0, "b.jpg": 1, "c.jpg": 2, "d.jpg": 10}),
    "mask-first": ("l.csv", {"images/a.jpg": "cat", "images/b.jpg": "dog"}),
    "nih-2col": (
        "l.csv",
        {
            "a.jpg": ["Cardiomegaly"],
            "b.jpg": ["Cardiomegaly", "Emphysema"],
            "c.jpg": ["No Finding"],
            "d.jpg": ["Emphysema", "Cardiomegaly"],
        },
    ),
    "od-csv": ("l.csv", {"a.jpg": ["raccoon"], "b.jpg": ["raccoon", "cat"]}),
    "pylist": (
        "l.csv",
        {"a.jpg": ["cat", "dog"], "b.jpg": ["dog"], "c.jpg": ["dog", "cat"], "d.jpg": []},
    ),
    "rownum-id2": ("l.csv", {"3.png": "cat", "1.png": "dog", "4.png": "dog", "2.png": "bird"}),
    "yolo": (
        "img/data.yaml",
        {
            "images/train/a.jpg": ["cat", "dog"],
            "images/train/b.jpg": ["dog"],
            "images/val/c.jpg": ["cat"],
        },
    ),
    "yolo-roboflow": (
        None,
        {"train/images/a.jpg": ["0"], "train/images/b.jpg": [], "valid/images/c.jpg": []},
    ),
}
# (label file, class names, label vectors)
MULTI_HOT_CASES = {
    "chexpert": ("train.csv", ["No Finding", "Cardiomegaly", "Edema"], [[1, 0, 0], [0, -1, 1]]),
    "onehot-labelN-blank": (
        "l.csv",
        ["label1", "label2", "label3"],
        [[1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 1, 0]],
    ),
    "roboflow": (None, ["cat", "dog", "bird"], [[1, 0, 0], [0, 1, 0], [0, 1, 1], [0, 0, 1]]),
}
SPLIT_RECORD_COUNTS = {
    "train-plus-other": {"test": 1, "train": 2},
    "training_set": {"test": 2, "train": 2},
    "voc-splits": {"test": 1, "train": 1},
    "yolo": {"train": 2, "val": 1},
}
# (label file, error pattern, the options that resolve the ambiguity)
AMBIGUOUS_CASES = {
    "coco-normalised": ("c.json", "box_format=", {"box_format": "xywh"}),
    "landmarks-y": ("l.csv", "label_column=", {"label_column": "species"}),
    "nfd-folders2": (None, "'Cat' and 'cat'", {"classes": ["Cat", "café", "cat"]}),
    "tiny": ("img/val/val_annotations.txt", "label_column=", {"label_column": 2}),
    "voc-case": ("x", "'Dog' and 'dog'", {"classes": ["Dog", "dog"]}),
    "voc-seg": (None, "masks='SegmentationClass'", {"masks": "SegmentationClass"}),
}
TABLE_COLUMNS = {
    "hash-col": {"# of rooms": [1, 2, 3], "price": [100, 200, 300]},
    "jl-objs": {"messages/content": [[b"hi", b"yo"]], "messages/role": [[b"user", b"assistant"]]},
    "pandas-series": {"column_1": [0, 1, 2], "score": [1.5, 2.5, 3.5]},
    "savetxt": {"x": [1, 3], "y": [2, 4]},
}
TABLE_ERROR_PATTERNS = {
    "csv-unclosed": "Line 3 .*quote",
    "qmark": r"Line 2 .*'\?'.*missing=",
    "thousand-dot": r"Line 2 .*'1\.200'.*decimal=",
}


def convert_input(name, output_directory, labels=None, **options):
    """Convert the dataset `name` and open the result. A str `labels` is relative to the dataset."""
    if isinstance(labels, str):
        labels = INPUTS / name / labels
    convert_images(INPUTS / name / "img", output_directory, labels=labels, shuffle=False, **options)
    return Dataset(output_directory, split="all")


def read_labels_by_filename(dataset):
    """Return each image's label or box labels, with class indices replaced by their names."""
    class_names = dataset.class_names

    def decode_label(label):
        if isinstance(label, list):
            return list(map(decode_label, label))
        return class_names[label] if class_names else label

    labels = {}
    for record in dataset:
        filename_key = "filename" if "filename" in record else "image/filename"
        label_key = "label" if "label" in record else "image/object/class/label"
        labels[record[filename_key].decode()] = decode_label(record[label_key].tolist())
    return labels


@pytest.mark.parametrize("name", LABEL_CASES)
def test_convert_stores_the_label_of_each_image(tmp_path, name):
    label_file, expected = LABEL_CASES[name]
    assert read_labels_by_filename(convert_input(name, tmp_path, label_file)) == expected


@pytest.mark.parametrize("name", LABEL_CASES)
def test_from_images_yields_the_label_of_each_image(name):
    label_file, expected = LABEL_CASES[name]
    labels = INPUTS / name / label_file if label_file else None
    dataset = Dataset.from_images(INPUTS / name / "img", labels=labels, split="all")
    assert read_labels_by_filename(dataset) == expected


@pytest.mark.parametrize("name", MULTI_HOT_CASES)
def test_indicator_columns_become_a_multi_hot_vector(tmp_path, name):
    label_file, expected_classes, expected_labels = MULTI_HOT_CASES[name]
    dataset = convert_input(name, tmp_path, label_file)
    assert dataset.class_names == expected_classes
    assert dataset[:]["label"].tolist() == expected_labels


@pytest.mark.parametrize("name", SPLIT_RECORD_COUNTS)
def test_directories_define_the_splits(tmp_path, name):
    splits = convert_images(INPUTS / name / "img", tmp_path)["splits"]
    record_counts = {split: report["records"] for split, report in splits.items()}
    assert record_counts == SPLIT_RECORD_COUNTS[name]


@pytest.mark.parametrize("name", AMBIGUOUS_CASES)
def test_ambiguous_dataset_raises(tmp_path, name):
    label_file, error_pattern, _ = AMBIGUOUS_CASES[name]
    with pytest.raises((DataError, UsageError), match=error_pattern):
        convert_input(name, tmp_path, label_file)


@pytest.mark.parametrize("name", AMBIGUOUS_CASES)
def test_option_resolves_ambiguous_dataset(tmp_path, name):
    label_file, _, options = AMBIGUOUS_CASES[name]
    convert_input(name, tmp_path, label_file, **options)
    assert validate(tmp_path, deep=True)["ok"]


def test_extra_columns_lose_no_precision(tmp_path):
    batch = convert_input("extra-ids", tmp_path, "l.csv")[:]
    expected = {"lat": 2.2944813, "ts": 1700000031.75, "code": b"45E1"}
    assert {key: batch[key].tolist()[1] for key in expected} == expected


def test_captions_of_one_image_are_merged_into_a_list(tmp_path):
    captions = convert_input("flickr8k", tmp_path, "captions.txt")[:]["caption"].tolist()
    assert captions[0] == [b"A dog runs .", b"A dog, running ."]


def test_caption_column_is_not_a_label(tmp_path):
    dataset = convert_input("hf-csv", tmp_path)
    assert dataset.class_names is None
    assert dataset[2]["text"] == b"One chihuahua"


def test_second_column_of_image_paths_contains_masks(tmp_path):
    dataset = convert_input("img-mask-pairs", tmp_path, "l.txt")
    assert "image/segmentation/class/encoded" in dataset.features


def test_unmatched_quote_in_tsv_is_an_ordinary_character(tmp_path):
    captions = convert_input("tsv-late-quote", tmp_path, "l.tsv")[:]["caption"]
    assert len(captions) == 100
    assert captions[70] == b'"Good boy, he said'


def test_two_label_files_share_class_indices(tmp_path):
    label_paths = [INPUTS / "two-lists/train.csv", INPUTS / "two-lists/val.csv"]
    convert_input("two-lists", tmp_path, label_paths)
    assert Dataset(tmp_path, split="val")[:]["label"].tolist() == [2, 1]


def test_single_label_file_uses_the_class_indices_of_training(tmp_path):
    assert convert_input("two-lists", tmp_path, "val.csv")[:]["label"].tolist() == [2, 1]


@pytest.mark.parametrize("name", TABLE_COLUMNS)
def test_import_preserves_headers_and_values(tmp_path, name):
    import_table(INPUTS / name, tmp_path / "t")
    columns = {key: column.tolist() for key, column in Dataset(tmp_path)[:].items()}
    assert columns == TABLE_COLUMNS[name]


@pytest.mark.parametrize("name", TABLE_ERROR_PATTERNS)
def test_import_of_ambiguous_table_raises(tmp_path, name):
    with pytest.raises(DataError, match=TABLE_ERROR_PATTERNS[name]):
        import_table(INPUTS / name, tmp_path / "t")
