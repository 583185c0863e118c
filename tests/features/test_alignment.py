"""If an image is cropped or flipped, other images and declared boxes must set `like`."""

import json

import numpy as np
import pytest
from support.annotated_images import encode_image
from support.files import write_file
from support.frames import encode_frames
from support.protobuf_messages import serialize_example

from recordio import (
    Boxes,
    Dataset,
    FeatureList,
    Fixed,
    Image,
    Mask,
    TfdsFeature,
    UsageError,
    VarLen,
)

PIXELS = np.repeat([[255] * 16 + [0] * 16], 32, 0).astype(np.uint8)
IDS = PIXELS // 255 * 7
CROP = {"size": 24, "crop": "random", "flip": True}
BOX = [0.25, 0.25, 0.5, 0.5]


def write_image_pairs(directory, key="annotation", **values):
    """Write 16 records, each with an image and, under `key`, a mask of its white half."""
    payload = serialize_example(**{"image": encode_image(PIXELS), key: encode_image(IDS)}, **values)
    return write_file(directory / "x", encode_frames([payload] * 16))


@pytest.mark.parametrize("key", ["annotation", "gt", "target", "x7"])
@pytest.mark.parametrize("options", [CROP, {"flip": True}, {"size": 8, "crop": "center"}], ids=str)
def test_other_image_must_set_like(tmp_path, key, options):
    with pytest.raises(UsageError, match=f"{key!r}.*like='image'.*like=False"):
        Dataset(write_image_pairs(tmp_path, key), {"image": Image(**options), key: Image(24)})


@pytest.mark.parametrize(
    "spec",
    [
        Image(**CROP),
        Image(many=True),
        FeatureList(Image()),
        TfdsFeature("float32", (None, None, 1), encoding="image"),
    ],
    ids=repr,
)
def test_every_type_of_image_must_set_like(tmp_path, spec):
    with pytest.raises(UsageError, match="'annotation' must set like"):
        Dataset(write_image_pairs(tmp_path), {"image": Image(**CROP), "annotation": spec})


def test_like_false_on_cropped_image_does_not_cover_other_images(tmp_path):
    with pytest.raises(UsageError, match="'annotation' must set like"):
        Dataset(
            write_image_pairs(tmp_path), {"image": Image(**CROP, like=False), "annotation": Image()}
        )


def test_mask_with_like_is_aligned(tmp_path):
    features = {"image": Image(**CROP), "annotation": Mask(like="image")}
    batch = Dataset(write_image_pairs(tmp_path), features)[:]
    assert ((batch["image"][..., 0] > 127) != (batch["annotation"] == 7)).mean() < 0.02


@pytest.mark.parametrize("spec", [Image(channels=1, like=False), Mask(like=False)], ids=repr)
def test_like_false_keeps_stored_pixels(tmp_path, spec):
    batch = Dataset(write_image_pairs(tmp_path), {"image": Image(**CROP), "annotation": spec})[:]
    assert (np.squeeze(batch["annotation"]) == IDS).all()


def test_views_of_one_key_need_no_like(tmp_path):
    features = {"crop": Image(**CROP, key="image"), "uncropped": Image(key="image", channels=1)}
    assert (Dataset(write_image_pairs(tmp_path), features)[0]["uncropped"][..., 0] == PIXELS).all()


def test_key_names_alone_are_not_rejected(tmp_path):
    path = write_image_pairs(tmp_path, "mask", num_boxes=3, x_max=0.5)
    assert Dataset(path, {"mask": Image(8)})[0]["mask"].shape == (8, 8, 3)
    features = {"image": Image(**CROP), "num_boxes": Fixed("int64"), "x_max": Fixed("float32")}
    assert Dataset(path, features)[0]["num_boxes"] == 3


@pytest.fixture
def tfds_directory(tmp_path):
    payload = serialize_example(image=encode_image(PIXELS), torso=BOX)
    write_file(tmp_path / "toy-train.tfrecord-00000-of-00001", encode_frames([payload]))
    split = {"name": "train", "shardLengths": ["1"]}
    write_file(tmp_path / "dataset_info.json", json.dumps({"name": "toy", "splits": [split]}))
    features = {"image": {"image": {"dtype": "uint8"}}, "torso": {"boundingBox": {}}}
    write_file(tmp_path / "features.json", json.dumps({"featuresDict": {"features": features}}))
    return tmp_path


def test_tfds_box_must_set_like(tfds_directory):
    with pytest.raises(UsageError, match=r"Boxes\(like='image'\).*like=False"):
        Dataset(tfds_directory, {"image": Image(**CROP), "torso": Fixed("float32", 4)})


@pytest.mark.parametrize("spec_type", [Fixed, VarLen])
def test_like_false_keeps_stored_box(tfds_directory, spec_type):
    features = {"image": Image(**CROP), "torso": spec_type("float32", 4, like=False)}
    assert Dataset(tfds_directory, features)[0]["torso"].ravel().tolist() == BOX


def test_list_with_droppable_boxes_must_set_like(tmp_path):
    path = write_image_pairs(tmp_path, rectangles=BOX, labels=[3])
    features = {"image": Image(**CROP), "rectangles": Boxes(format="xyxy")}
    with pytest.raises(UsageError, match=r"like='rectangles'.*like=False"):
        Dataset(path, features | {"labels": VarLen("int64")})
    batch = Dataset(path, features | {"labels": VarLen("int64", like=False)})[:]
    assert batch["labels"].tolist() == [[3]] * 16


def test_save_omits_like_false_from_manifest(tmp_path):
    features = {
        "image": Image(**CROP),
        "annotation": Image(like=False),
        "n": Fixed("int64", like=False),
    }
    Dataset(write_image_pairs(tmp_path / "in", n=1), features).save(tmp_path / "out/x")
    assert "like" not in repr(Dataset(tmp_path / "out").features)
