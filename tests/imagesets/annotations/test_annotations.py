"""Tests detection datasets with COCO, Pascal VOC, YOLO and CSV annotations."""

import json

import PIL.Image
import pytest
from support.files import write_file
from support.images import write_images

import recordio
from recordio import DataError, Dataset, convert_images

BOX_SIDES = ("xmin", "ymin", "xmax", "ymax")
CENTERED_BOX = [0.25, 0.25, 0.75, 0.75]  # the box of `write_coco` and `write_voc`, normalized


def write_coco(directory, object_overrides=None, **image_overrides):
    """Write a COCO file in which a.jpg has one cat and b.jpg has no objects. Return its path."""
    annotation = {"image_id": 7, "category_id": 9, "bbox": [14, 10, 28, 20]}
    content = {
        "images": [
            {"id": 7, "file_name": "a.jpg", "width": 56, "height": 40} | image_overrides,
            {"id": 8, "file_name": "b.jpg", "width": 56, "height": 40},
        ],
        "annotations": [annotation | (object_overrides or {})],
        "categories": [{"id": 9, "name": "cat"}, {"id": 3, "name": "dog"}],
    }
    return write_file(directory / "coco.json", json.dumps(content))


def write_voc(directory):
    """Write the objects of `write_coco` as Pascal VOC files, and return their directory."""
    size = "<size><width>56</width><height>40</height></size>"
    box = "<bndbox><xmin>14</xmin><ymin>10</ymin><xmax>42.0</xmax><ymax>30</ymax></bndbox>"
    cat = f"<object><name>cat</name>{box}</object>"
    stale_name = "<filename>old.jpg</filename>"
    write_file(directory / "xml/a.xml", f"<annotation>{stale_name}{size}{cat}</annotation>")
    write_file(directory / "xml/b.XML", f"<annotation>{size}</annotation>")
    return directory / "xml"


def get_boxes(record):
    sides = (record[f"image/object/bbox/{side}"] for side in BOX_SIDES)
    return [list(map(float, box)) for box in zip(*sides, strict=True)]


@pytest.fixture
def image_directory(tmp_path):
    return write_images(tmp_path / "in", "a.jpg", "b.jpg")


@pytest.fixture(params=[write_coco, write_voc])
def detection_shards(tmp_path, request):
    image_directory = write_images(tmp_path / "in", "photos/a.jpg", "photos/b.jpg")
    labels = request.param(tmp_path)
    convert_images(image_directory, tmp_path / "out", labels=labels, shuffle=False, max_side=28)
    return tmp_path / "out"


def test_box_coordinates_are_normalized(detection_shards):
    batch = Dataset(detection_shards)[:]
    for side, expected in zip(BOX_SIDES, CENTERED_BOX, strict=True):
        assert batch[f"image/object/bbox/{side}"].tolist() == [[expected], []]


def test_annotated_images_are_resized_to_max_side(detection_shards):
    assert Dataset(detection_shards)[:]["image/encoded"].shape == (2, 20, 28, 3)


def test_class_indices_start_at_1_in_records_and_label_map(detection_shards):
    dataset = Dataset(detection_shards)
    assert dataset[:]["image/object/class/label"][0] == 1
    assert dataset.class_names[1] == "cat"
    assert 'id: 1\n  name: "cat"' in (detection_shards / "label_map.pbtxt").read_text()


def test_detection_shards_are_valid(detection_shards):
    assert recordio.validate(detection_shards, deep=True)["ok"]


def test_detection_shards_can_be_viewed(tmp_path, detection_shards):
    recordio.view(detection_shards, tmp_path / "sheet.png")
    assert PIL.Image.open(tmp_path / "sheet.png").size == (408, 228)


@pytest.mark.parametrize(
    ("overrides", "error_pattern"),
    [
        ({"object_overrides": {"bbox": [50, 10, 28, 20]}}, r"a.jpg .*\(50.0, 10.0, 78.0, 30.0\)"),
        ({"object_overrides": {"bbox": [5, 10, -3, 20]}}, r"a.jpg .*\(5.0, 10.0, 2.0, 30.0\)"),
        ({"width": 57}, "a.jpg .*57 x 40"),
        ({"file_name": "c.jpg"}, "c.jpg is missing"),
        ({"object_overrides": {"category_id": 4}}, "COCO.*'4'"),
    ],
)
def test_invalid_coco_annotation_raises(image_directory, tmp_path, overrides, error_pattern):
    labels = write_coco(tmp_path, **overrides)
    with pytest.raises(DataError, match=error_pattern):
        convert_images(image_directory, tmp_path / "out", labels=labels)


CENTERED_BOX_WRITERS = {
    "COCO without a size": lambda directory: write_coco(directory, width=0, height=None),
    "COCO with a server path": lambda directory: write_coco(
        directory, file_name="/srv/media/upload/7/1a2b3c4d-a.jpg"
    ),
    "COCO with string IDs": lambda directory: write_coco(
        directory, {"image_id": "7", "category_id": "9"}
    ),
    "CSV": lambda directory: write_file(
        directory / "l.csv",
        "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,56,40,cat,14,10,42,30\n",
    ),
    "normalized CSV": lambda directory: write_file(
        directory / "l.csv", "ImageID;LabelName;XMin;XMax;YMin;YMax\na;cat;0,25;0,75;0,25;0,75\n"
    ),
    "cxcywh CSV": lambda directory: write_file(
        directory / "l.csv", "file,label,x_center,y_center,w,h\na.jpg,cat,28,20,28,20\n"
    ),
    "YOLO": lambda directory: (
        write_file(directory / "labels/a.txt", "0 0.5 0.5 0.5 0.5\r\n\r\n").parent
    ),
    "YOLO polygon": lambda directory: (
        write_file(directory / "labels/a.txt", "0 .25 .25 .75 .25 .75 .75").parent
    ),
}


@pytest.mark.parametrize("format_name", CENTERED_BOX_WRITERS)
def test_every_annotation_format_produces_the_same_box(image_directory, tmp_path, format_name):
    labels = CENTERED_BOX_WRITERS[format_name](tmp_path)
    convert_images(
        image_directory, tmp_path / "out", labels=labels, layout="detection", shuffle=False
    )
    assert get_boxes(Dataset(tmp_path / "out")[0]) == [CENTERED_BOX]


def test_ambiguous_box_format_raises(image_directory, tmp_path):
    labels = write_file(tmp_path / "l.csv", "file,x,y,w,h\na.jpg,14,10,28,20\na.jpg,1,1,2,2\n")
    with pytest.raises(recordio.UsageError, match="box_format="):
        Dataset.from_images(image_directory, labels=labels)


def test_hugging_face_box_lists_are_read(image_directory):
    row = {"file_name": "a.jpg", "objects": {"bbox": [[14, 10, 28, 20]], "categories": [3]}}
    write_file(image_directory / "metadata.jsonl", json.dumps(row))
    assert get_boxes(Dataset.from_images(image_directory, box_format="xywh")[0]) == [CENTERED_BOX]


def test_empty_box_is_dropped_and_reported(image_directory, tmp_path):
    labels = write_coco(tmp_path, {"bbox": [5, 10, 3, 0]})
    report = convert_images(image_directory, tmp_path / "out", labels=labels)
    assert report["records"] == 2
    assert [box["file"] for box in report["dropped_boxes"]] == ["a.jpg"]


def test_coco_evaluation_fields_are_stored(image_directory, tmp_path):
    labels = write_coco(tmp_path, {"iscrowd": 1, "keypoints": [14, 10, 2, 0, 0, 0]})
    record = Dataset.from_images(image_directory, labels=labels)[0]
    expected = {
        "category_id": [9],
        "is_crowd": [1],
        "keypoint/x": [0.25, 0],
        "keypoint/visibility": [2, 0],
        "keypoint/num": [1],
    }
    assert {key: record[f"image/object/{key}"].tolist() for key in expected} == expected


@pytest.mark.parametrize(
    "segmentation",
    [[[14, 10, 42, 10, 42, 30, 14, 30]], {"size": [40, 56], "counts": [570, *[20] * 55, 570]}],
    ids=["polygon", "RLE"],
)
def test_coco_segmentation_becomes_a_mask(image_directory, tmp_path, segmentation):
    labels = write_coco(tmp_path, {"segmentation": segmentation})
    convert_images(image_directory, tmp_path / "out", labels=labels, shuffle=False)
    (mask,) = Dataset(tmp_path / "out")[0]["image/object/mask"]
    assert mask[10:30, 14:42].all()
    assert mask.sum() == 28 * 20


def test_yolo_config_defines_splits_and_class_order(tmp_path):
    write_images(tmp_path, "one/images/a.jpg", "two/images/a.jpg")
    write_file(tmp_path / "one/labels/a.txt", "0 .5 .5 .5 .5")
    write_file(tmp_path / "two/labels/a.txt", "1 .5 .5 .5 .5")
    config_path = write_file(
        tmp_path / "data.yaml",
        "path: /content/set\ntrain: ../one/images\nval: ../two/images\nnames: {0: zebra, 1: no}",
    )
    dataset = Dataset.from_images(config_path, split="val")
    assert dataset.class_names == ["background", "zebra", "no"]
    assert dataset[0]["image/object/class/text"] == [b"no"]


@pytest.mark.parametrize(
    ("stem", "line", "error_pattern"),
    [
        ("a", "0 14 10 28 20", "normalized.*line 1 of .*a.txt"),
        ("a", "0 .5 .5 .5 .5 .9", "5 numbers.*line 1 of .*a.txt"),
        ("z", "0 .5 .5 .5 .5", "z.txt.*no image"),
    ],
)
def test_invalid_yolo_label_raises(image_directory, stem, line, error_pattern):
    write_file(image_directory / "b.txt", "0 .5 .5 .5 .5")
    write_file(image_directory / f"{stem}.txt", line)
    with pytest.raises(DataError, match=error_pattern):
        Dataset.from_images(image_directory)


def test_image_lists_assign_annotated_images_to_splits(image_directory, tmp_path):
    labels = [
        write_voc(tmp_path),
        write_file(tmp_path / "train.txt", "b\n"),
        write_file(tmp_path / "val.txt", "a\n"),
    ]
    (record,) = Dataset.from_images(image_directory, labels=labels, split="val")
    assert get_boxes(record) == [CENTERED_BOX]
