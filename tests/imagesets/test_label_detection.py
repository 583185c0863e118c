"""Tests what is inferred from a label table, and the options that resolve each ambiguity."""

import csv
import io
import json
import math

import openpyxl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.files import read_directory, write_file
from support.images import write_images

from recordio import DataError, Dataset, UsageError, convert_images


@pytest.fixture
def image_directory(tmp_path):
    return write_images(tmp_path / "in", "a.jpg", "b.jpg", "c.jpg", "1.png", "2.png")


def load_dataset(image_directory, label_text, **options):
    label_path = write_file(image_directory.parent / "l.csv", label_text)
    return Dataset.from_images(image_directory, labels=label_path, **options)


def read_labels(dataset):
    """Return the label of each image, with class indices replaced by their names."""
    class_names = dataset.class_names

    def decode_label(label):
        if isinstance(label, list):
            return list(map(decode_label, label))
        return class_names[label] if class_names and type(label) is int and label >= 0 else label

    return decode_label(dataset[:]["label"].tolist())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "a.jpg,golden retriever\nb.jpg,german shepherd\nc.jpg,pug\n",
            ["golden retriever", "german shepherd", "pug"],
        ),
        ('a.jpg,"tench, Tinca tinca"\nb.jpg,goldfish\n', ["tench, Tinca tinca", "goldfish"]),
        ("a.jpg,01\nb.jpg,02\n", [1, 2]),
        ("a.jpg,1\nb.jpg,1.0\n", [1, 1]),
        ("a.jpg,1700000031.75\nb.jpg,2\n", [1700000031.75, 2]),
        ('a.jpg,"1,2,5"\nb.jpg,3\n', [[1, 2, 5], [3]]),
        ("a.jpg,[1 2]\nb.jpg,[3]\n", [[1, 2], [3]]),
        ("Bild,Note\na,7\nb,8\n", [7, 8]),
        ("# file label\na.jpg 1\nb.jpg 2\n", [1, 2]),
        (
            "file,label\nhttp://tool:8080/data/upload/3/0a1b2c3d-a.jpg,x\n"
            "/data/local-files/?d=in/b.jpg,y\n",
            ["x", "y"],
        ),
    ],
)
def test_unambiguous_labels_need_no_options(image_directory, text, expected):
    assert read_labels(load_dataset(image_directory, text)) == expected


# Each case is (text, error pattern, the options that resolve it, expected labels).
AMBIGUOUS_TABLES = [
    (
        "a.jpg,cat dog\nb.jpg,dog\n",
        "label_separator=",
        {"label_separator": "space"},
        [["cat", "dog"], ["dog"]],
    ),
    (
        "a.jpg,hot dog\nb.jpg,dog\n",
        "label_separator=",
        {"label_separator": "none"},
        ["hot dog", "dog"],
    ),
    ("a.jpg,cat\nb.jpg,?\n", "missing=", {"missing": "?"}, ["cat", -1]),
    ("a.jpg,cat\nb.jpg,\n", "missing=", {"missing": ""}, ["cat", -1]),
    (
        "a.jpg,1\nb.jpg,2 # blurry\n",
        "'2 # blurry'.*label_type='class'",
        {"label_type": "class"},
        ["1", "2 # blurry"],
    ),
    (
        "a.jpg,cat\na.jpg,dog\nb.jpg,dog\n",
        "label_type='classes'",
        {"label_type": "classes"},
        [["cat", "dog"], ["dog"]],
    ),
    ("p,q,label\n1,2,x\n2,1,y\n", "image_column=", {"image_column": "q"}, ["x", "y"]),
    ("one,two,label\na.jpg,b.jpg,1\n", "image_column=", {"image_column": 2}, [1]),
    ("Bild,Tier\na,cat\nb,dog\n", "header_line=", {"header_line": 1}, ["cat", "dog"]),
    (
        "file,x,y\na.jpg,1,2\nb.jpg,3,4\n",
        "label_column=",
        {"label_column": ["x", "y"]},
        [[1, 2], [3, 4]],
    ),
    ("file,kind,old,big\na.jpg,x,1,0\n", "label_column=", {"label_column": "kind"}, ["x"]),
    (
        "a.jpg,haze primary\nb.jpg,clear primary\nc.jpg,clear primary water\n",
        "label_separator=",
        {"label_separator": " "},
        [["haze", "primary"], ["clear", "primary"], ["clear", "primary", "water"]],
    ),
    (
        "a.jpg,n01 4 6 24 16\n",
        "'n01 4 6 24 16'.*boxes.*label_type='class'",
        {"label_type": "class"},
        ["n01 4 6 24 16"],
    ),
    ("file,truth\na.jpg,{'k': 1}\n", "label_type='text'", {"label_type": "class"}, ["{'k': 1}"]),
    ("a.jpg;1.200\nb.jpg;35\n", "decimal=", {"decimal": ","}, [1200, 35]),
]


@pytest.mark.parametrize(("text", "error_pattern"), [case[:2] for case in AMBIGUOUS_TABLES])
def test_ambiguous_labels_raise(image_directory, text, error_pattern):
    with pytest.raises((DataError, UsageError), match=error_pattern):
        load_dataset(image_directory, text)


@pytest.mark.parametrize(("text", "_", "options", "expected"), AMBIGUOUS_TABLES)
def test_option_resolves_ambiguous_labels(image_directory, text, _, options, expected):
    assert read_labels(load_dataset(image_directory, text, **options)) == expected


def test_two_unmatched_quotes_raise_instead_of_merging_rows(image_directory):
    with pytest.raises(DataError, match="Line 2 .*quote"):
        load_dataset(image_directory, 'file,label,note\na.jpg,x,"tall\nb.jpg,y,\nc.jpg,y,6"\n')


def test_missing_image_does_not_match_a_file_of_another_class(tmp_path):
    image_directory = write_images(tmp_path / "in", "cat/1.jpg", "dog/2.jpg")
    with pytest.raises(DataError, match="dog/1.jpg.* missing"):
        load_dataset(image_directory, "/data/dog/1.jpg,dog\n/data/dog/2.jpg,dog\n")


def test_empty_cell_among_label_columns_does_not_shift_later_values(image_directory):
    text = "file,x,y\na.jpg,,2\nb.jpg,3,4\n"
    dataset = load_dataset(image_directory, text, label_column=["x", "y"])
    assert [math.isnan(value) for value in dataset[0]["label"]] == [True, False]


def test_empty_multi_hot_cell_is_nan_if_zeros_are_explicit(image_directory):
    dataset = load_dataset(image_directory, "file,cat,dog\na.jpg,,1\nb.jpg,1,0\n")
    assert math.isnan(dataset[0]["label"][0])


def test_no_label_stores_the_label_column_as_an_extra_column(image_directory):
    dataset = load_dataset(image_directory, "file,label\na.jpg,x\n", no_label=True)
    assert dataset[0]["listed_label"] == b"x"


def test_table_without_labels_is_an_unlabeled_split(image_directory):
    tables = {"train": [{"id": "a", "label": "x"}], "test": [{"id": "b"}]}
    assert read_labels(Dataset.from_images(image_directory, labels=tables, split="test")) == [-1]


def test_column_of_split_names_defines_the_splits(image_directory):
    text = "file,label,set\na.jpg,x,Train\nb.jpg,y,test\n"
    assert read_labels(load_dataset(image_directory, text, split="test")) == ["y"]


def test_classes_option_names_integer_labels(image_directory):
    dataset = load_dataset(image_directory, "a.jpg,1\nb.jpg,0\n", classes=["no", "yes"])
    assert read_labels(dataset) == ["yes", "no"]


def test_classes_option_must_list_every_class(image_directory):
    with pytest.raises(UsageError, match="classes=.*'dog'"):
        load_dataset(image_directory, "a.jpg,dog\n", classes=["cat"])


def test_classes_option_accepts_a_dataset(image_directory, tmp_path):
    label_path = write_file(tmp_path / "old.csv", "a.jpg,x\nb.jpg,y\n")
    convert_images(image_directory, tmp_path / "old", labels=label_path)
    assert load_dataset(image_directory, "c.jpg,y\n", classes=tmp_path / "old")[0]["label"] == 1


def test_text_files_named_like_images_are_captions(tmp_path):
    write_images(tmp_path, "a.jpg", "b.jpg")
    write_file(tmp_path / "a.txt", "\ufeffA cat.\r\n")
    write_file(tmp_path / "b.txt", "dog, grass")
    assert Dataset.from_images(tmp_path)[:]["caption"] == [b"A cat.", b"dog, grass"]


def test_misspelled_option_error_suggests_the_valid_name(image_directory):
    with pytest.raises(UsageError, match="'label_colum'.*'label_column'"):
        Dataset.from_images(image_directory, label_colum="x")


def test_dry_run_reports_the_detected_format(image_directory, tmp_path):
    label_path = write_file(tmp_path / "l.csv", "id;tags\na;x|y\nb;\n")
    detected_format = convert_images(image_directory, labels=label_path, dry_run=True)["reading"]
    expected = {
        "separator": ";",
        "image_column": "id",
        "label_columns": ["tags"],
        "label_separator": "|",
        "unlabelled": 1,
        "unlisted": 3,
    }
    assert detected_format.items() >= expected.items()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a.jpg,cat\n", "single-label classification"),
        ("a.jpg,cat|dog\n", "multi-label classification"),
        ("file,cat,dog\na.jpg,1,0\n", "multi-label classification (multi-hot vectors)"),
        ("a.jpg,3\n", "single-label classification or regression (integer labels)"),
        ("a.jpg,0.5\n", "regression"),
        ("a.jpg,0.5,1.5\n", "multi-output regression"),
    ],
)
def test_dry_run_reports_the_task(image_directory, tmp_path, text, expected):
    report = convert_images(
        image_directory, labels=write_file(tmp_path / "l.csv", text), dry_run=True
    )
    assert report["reading"]["labels"] == expected


def test_dry_run_writes_nothing(image_directory, tmp_path):
    convert_images(image_directory, tmp_path / "out", dry_run=True)
    assert not (tmp_path / "out").exists()


ROWS = [
    {"file": "a.jpg", "label": "cat", "age": 3, "zip": "01234", "weight": 0.5},
    {"file": "b.jpg", "label": "dog", "age": None, "zip": "99", "weight": 2.25},
]
ROWS_AS_CSV = "file,label,age,zip,weight\na.jpg,cat,3,01234,0.5\nb.jpg,dog,,99,2.25\n"


def write_workbook(directory):
    """Write `ROWS` below a title and an empty row, and return the path."""
    workbook = openpyxl.Workbook()
    for cells in (["My pets"], [], list(ROWS[0]), *(list(row.values()) for row in ROWS)):
        workbook.active.append(cells)
    workbook.save(directory / "l.xlsx")
    return directory / "l.xlsx"


LABEL_FACTORIES = {
    "dicts": lambda directory: ROWS,
    "Arrow": lambda directory: pa.Table.from_pylist(ROWS),
    "JSON Lines": lambda directory: write_file(
        directory / "l.jsonl", "\r\n\r\n".join(map(json.dumps, ROWS))
    ),
    "JSON": lambda directory: write_file(directory / "l.json", "\ufeff" + json.dumps(ROWS)),
    "xlsx": write_workbook,
}


@pytest.mark.parametrize("format_name", LABEL_FACTORIES)
def test_every_table_format_produces_the_same_shards(image_directory, tmp_path, format_name):
    csv_path = write_file(tmp_path / "l.csv", ROWS_AS_CSV)
    convert_images(image_directory, tmp_path / "expected", labels=csv_path)
    convert_images(image_directory, tmp_path / "out", labels=LABEL_FACTORIES[format_name](tmp_path))
    assert read_directory(tmp_path / "out") == read_directory(tmp_path / "expected")


def test_captions_from_csv_writer_round_trip(image_directory):
    caption_lists = st.lists(st.text('xy ,;|"\t\n', max_size=6), min_size=3, max_size=3)

    @settings(max_examples=60, deadline=None, derandomize=True)
    @given(caption_lists.filter(lambda texts: any(map(str.strip, texts))), st.sampled_from(",;|"))
    def check_round_trip(captions, separator):
        buffer = io.StringIO()
        rows = zip(["a.jpg", "b.jpg", "c.jpg"], captions, strict=True)
        csv.writer(buffer, delimiter=separator).writerows([("file", "caption"), *rows])
        dataset = load_dataset(image_directory, buffer.getvalue())
        assert dataset[:]["caption"] == [caption.strip().encode() for caption in captions]

    check_round_trip()


def test_celeba_header_may_omit_the_image_column(image_directory):
    dataset = load_dataset(image_directory, "202599\nBald Male \na.jpg -1  1\nb.jpg  1 -1\n")
    assert dataset.class_names == ["Bald", "Male"]
    assert read_labels(dataset) == [[-1, 1], [1, -1]]


def test_label_separator_none_joins_the_words_of_a_list(image_directory):
    dataset = load_dataset(image_directory, "a Boeing 707\nb A320\n", label_separator="none")
    assert read_labels(dataset) == ["Boeing 707", "A320"]


def test_list_without_labels_uses_class_directories(tmp_path):
    image_directory = write_images(tmp_path / "in", "images/pie/1.jpg", "images/tart/2.jpg")
    assert read_labels(load_dataset(image_directory, "tart/2\npie/1\n")) == ["tart", "pie"]


def test_kitti_label_files_are_not_read_as_captions(tmp_path):
    write_images(tmp_path, "image_2/0.jpg")
    write_file(tmp_path / "label_2/0.txt", "Car 0.00 0 -0.20 4.4 6.0 24.7 16.9")
    with pytest.raises(DataError, match="label_2/0.txt.*caption.*no_label="):
        Dataset.from_images(tmp_path)


@pytest.mark.parametrize("text", ["a.jpg,cat\n", "a.jpg cat\n"])
def test_table_with_only_a_header_raises(image_directory, text):
    with pytest.raises(DataError, match="l.csv") as exception_info:
        load_dataset(image_directory, text, header_line=1)
    assert exception_info.value.kind == "empty"


def test_mask_column_is_not_joined_with_the_words_of_a_label(tmp_path):
    image_directory = write_images(tmp_path / "in", "a.jpg", "masks/a.png")
    label_path = write_file(tmp_path / "l.txt", "a.jpg Boeing 707 masks/a.png\n")
    report = convert_images(image_directory, labels=label_path, label_type="class", dry_run=True)
    assert report["class_names"] == ["Boeing 707"]
    assert report["rows"][0]["mask"] == "masks/a.png"
