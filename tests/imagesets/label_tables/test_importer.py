"""Tests the conversion of images whose labels come from a list or a table."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.files import read_directory, write_file
from support.images import write_images

from recordio import DataError, Dataset, UsageError, convert_images


@pytest.fixture
def image_directory(tmp_path):
    return write_images(tmp_path / "in", "a.jpg", "sub/my b.jpg", "sub/é.jpg")


def convert_with_labels(image_directory, label_text, output_name="out", **options):
    """Convert the images with a label file that contains `label_text`. Return the output path."""
    output_directory = image_directory.parent / output_name
    label_path = write_file(image_directory.parent / f"{output_name}.txt", label_text)
    convert_images(image_directory, output_directory, labels=label_path, shuffle=False, **options)
    return output_directory


CSV = "a.jpg,cat\nsub/my b.jpg,dog\nsub/é.jpg,cat\n"
CSV_VARIANTS = {
    "tabs": CSV.replace(",", "\t"),
    "semicolons": CSV.replace(",", ";"),
    "spaces": CSV.replace(",", "   "),
    "space after comma": CSV.replace(",", ", "),
    "backslashes": CSV.replace("/", "\\").replace(",", " "),
    "header": "Path,Label\n" + CSV,
    "list header": "filename label\n" + CSV.replace(",", " "),
    "German header": "Bild,Tier\n" + CSV,
    "BOM and CRLF": "\ufeff" + CSV.replace("\n", "\r\n"),
    "CR": CSV.replace("\n", "\r"),
    "UTF-16": ("file\tclass\r\n" + CSV.replace(",", "\t")).encode("utf-16"),
    "title and empty rows": "My pets,\n,\nfile,label\n" + CSV.replace("\n", "\n,\n\n"),
    "title above a list": "My pets of 2026\n# made by me\n" + CSV.replace(",", " "),
    "units row": "file,label\n-,text\n" + CSV,
    "sep directive": "sep=;\nfile;label\n" + CSV.replace(",", ";"),
    "quoted": '"a.jpg","cat"\n"sub/my b.jpg","dog"\n"sub/é.jpg","cat"',
    "trailing separators": CSV.replace("\n", ",,\n"),
    "label first, with an index": (
        ",label,image\n0,cat,a.jpg\n1,dog,sub/my b.jpg\n2,cat,sub/é.jpg\n"
    ),
    "no extensions or directories": "id,breed\na,cat\nmy b,dog\né,cat\n",
    "uppercase and NFD": CSV.replace("a.jpg", "A.JPG").replace("é", "e\u0301"),
    "another machine": "C:\\data\\a.jpg,cat\nC:\\data\\sub\\my b.jpg,dog\n./sub/é.jpg,cat\n",
    "relative to the label file": "in/a.jpg cat\nin/sub/my b.jpg dog\nin/sub/é.jpg cat\n",
}


def test_list_defines_labels_and_class_names(image_directory):
    dataset = Dataset(convert_with_labels(image_directory, CSV))
    assert dataset[:]["label"].tolist() == [0, 1, 0]
    assert dataset.class_names == ["cat", "dog"]


@pytest.mark.parametrize("variant_name", CSV_VARIANTS)
def test_csv_variant_produces_the_same_shards(image_directory, variant_name):
    expected_directory = convert_with_labels(image_directory, CSV, "expected")
    output_directory = convert_with_labels(image_directory, CSV_VARIANTS[variant_name])
    assert read_directory(output_directory) == read_directory(expected_directory)


def test_repeated_list_with_two_labels_wraps_around_within_a_batch(tmp_path):
    numbers = range(1, 9)
    write_images(tmp_path, *(f"{number}.jpg" for number in numbers))
    text = "".join(f"{number}.jpg {number} {number + 10}\n" for number in numbers)
    batch = Dataset.from_images(write_file(tmp_path / "list.txt", text)).repeat().batch(3)[2]
    assert batch["filename"] == [b"7.jpg", b"8.jpg", b"1.jpg"]
    assert batch["label"].tolist() == [[7, 17], [8, 18], [1, 11]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a.jpg 0.5\nsub/é.jpg -2\n", [0.5, -2]),
        ("a.jpg;0,5\nsub/é.jpg;2\n", [0.5, 2]),
        ("a.jpg 7\nsub/é.jpg 3\n", [7, 3]),
        ("a.jpg dog cat\nsub/é.jpg dog\n", [[1, 0], [1]]),
        ("path,label1,label2\na.jpg,1,2\nsub/é.jpg,3,4\n", [[1, 2], [3, 4]]),
    ],
)
def test_label_type_is_inferred(image_directory, text, expected):
    assert Dataset(convert_with_labels(image_directory, text))[:]["label"].tolist() == expected


CSV_WITH_EXTRA_COLUMNS = (
    "file,breed,Age,zip,width,split\n"
    "a.jpg,pug,3,01234,1.5,train\n"
    "sub/é.jpg,boxer,,99999,2,Train\n"
    "sub/my b.jpg,pug,4,1,3,val\n"
)


@pytest.fixture
def training_batch(image_directory):
    shards = convert_with_labels(image_directory, CSV_WITH_EXTRA_COLUMNS, label_column="Breed")
    return Dataset(shards, split="train")[:]


def test_ambiguous_label_column_raises(image_directory):
    with pytest.raises(UsageError, match="label_column="):
        convert_with_labels(image_directory, CSV_WITH_EXTRA_COLUMNS)


def test_columns_define_the_split_and_the_label(training_batch):
    assert training_batch["label"].tolist() == [1, 0]


def test_extra_columns_are_stored(training_batch):
    assert training_batch["age"].tolist() == [[3], []]
    assert training_batch["zip"] == [b"01234", b"99999"]


def test_column_named_like_a_reserved_key_gets_a_prefix(training_batch):
    assert training_batch["listed_width"].tolist() == [1.5, 2]
    assert training_batch["width"].tolist() == [56, 56]


@pytest.mark.parametrize(
    ("text", "error_pattern"),
    [
        ("a.jpg 1\n\ngone.jpg 2\n", r"gone.jpg is missing \(line 3"),
        ("gone.jpg,1\na.jpg,2\n", r"gone.jpg is missing \(line 1"),
        ("gone,1\na,2\n", r"gone is missing \(line 1"),
        ("other/é.jpg 1\na.jpg 2\n", "other/é.jpg is missing"),
        ("a.jpg,1\nsub/é.jpg,\n", "Line 2 .*missing=''"),
        ("a.jpg,1\nsub/é.jpg,N/A\n", "Line 2 .*missing='N/A'"),
        ("a.jpg,cat\nsub/é.jpg,Cat\n", "'Cat' and 'cat'"),
        ("a.jpg\t1,5\n", "'1,5'.*decimal="),
        ("a.jpg;0,5\nsub/é.jpg;1.200,5\n", "'1.200,5'.*thousands.*decimal="),
        ("file,label\na.jpg,\n", "Line 2 .*missing=''"),
        ("a.jpg 1\na.jpg 2\n", "Lines 1 and 2 .*'a.jpg'"),
        (CSV.encode("cp1252"), "Line 3 .*UTF-8"),
        ("nothing here\n", "No line names an image"),
    ],
)
def test_invalid_list_error_names_the_cause(image_directory, text, error_pattern):
    with pytest.raises(DataError, match=error_pattern):
        convert_with_labels(image_directory, text)


@pytest.mark.parametrize("use_parquet", [False, True])
def test_list_columns_preserve_their_values(tmp_path, use_parquet):
    image_directory = write_images(tmp_path / "in", "a.jpg", "b.jpg")
    lists = {"tags": ["x", "y"], "points": [[1, 2], [3, 4]], "scores": [0.5], "lat": [48.8583701]}
    labels = [
        {"file": "a.jpg", "label": "cat", **lists},
        {"file": "b.jpg", "label": "dog", **dict.fromkeys(lists, [])},
    ]
    if use_parquet:
        pq.write_table(pa.Table.from_pylist(labels), tmp_path / "t.parquet")
        labels = tmp_path / "t.parquet"
    convert_images(image_directory, tmp_path / "out", labels=labels, shuffle=False)
    full_record, empty_record = Dataset(tmp_path / "out")
    expected = lists | {"tags": [b"x", b"y"]}
    assert {key: np.array(full_record[key]).tolist() for key in lists} == expected
    assert [len(empty_record[key]) for key in lists] == [0] * 4
