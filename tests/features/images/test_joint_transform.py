"""Masks, boxes, per-object features and other views get the crop and flip of their image."""

import pickle

import numpy as np
import pytest
from support.annotated_images import (
    CROP_OPTIONS,
    IMAGE_KEY,
    MASK_KEY,
    OBJECT_KEY_PREFIX,
    assert_same_columns,
    create_aligned_features,
    create_annotated_record,
    encode_image,
    use_nearest,
    write_annotated_records,
)
from support.datasets import collect_until_error
from support.files import write_file
from support.frames import encode_frames
from support.images import compute_pixel_difference, create_image
from support.protobuf_messages import serialize_example

from recordio import (
    Boxes,
    DataError,
    Dataset,
    Fixed,
    Geometry,
    Image,
    Mask,
    Raw,
    UsageError,
    VarLen,
    Writer,
)

RANDOM_CROP = {"size": 48, "crop": "random", "flip": True}
ALIGNED_FEATURES = create_aligned_features(**RANDOM_CROP)
STORED_BOX_COUNT = 30


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_annotated_records(tmp_path_factory.mktemp("annotated"))


def write_copies(directory, copy_count, **values):
    return write_file(directory / "x", encode_frames([serialize_example(**values)] * copy_count))


def read_first_epoch(path, features):
    """Return all records as one batch. Without `set_epoch`, the epoch depends on earlier reads."""
    batches = Dataset(path, features).batch(15)
    batches.set_epoch(0)
    (batch,) = batches
    return batch


def compute_bounding_box(mask):
    rows, columns = np.nonzero(mask)
    return np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])


def assert_mask_matches_image(mask, image):
    """The red channel of an annotated image is 6 times the class ID, except at resized edges."""
    assert np.median(compute_pixel_difference(image[..., 0], mask * 6)) == 0


@pytest.mark.parametrize("crop", CROP_OPTIONS, ids=str)
def test_all_features_describe_the_same_objects(path, crop):
    for record in Dataset(path, create_aligned_features(**crop)).repeat(3):
        assert record["mask"].shape == record["image"].shape[:2]
        assert set(np.unique(record["mask"])) <= {0, *10 * record["labels"]}
        assert_mask_matches_image(record["mask"], record["image"])
        assert record["names"] == [b"thing %d" % label for label in record["labels"]]
        objects = zip(record["boxes"], record["labels"], record["objects"], strict=True)
        for box, label, object_mask in objects:
            assert (object_mask == (record["mask"] == 10 * label)).all()
            if object_mask.any():
                assert (
                    compute_pixel_difference(compute_bounding_box(object_mask), box).max() <= 0.51
                )
            else:
                assert min(box[2:] - box[:2]) < 1


@pytest.mark.parametrize("crop", CROP_OPTIONS, ids=str)
def test_geometry_maps_stored_pixels_to_output_pixels(path, crop):
    """The green and blue values of a pixel are twice its stored row and column."""
    for record in Dataset(path, create_aligned_features(**use_nearest(crop))):
        image = record["image"]
        matrix = record["moved"]
        rows, columns = np.nonzero(image[..., 1:].all(2))
        stored_x = image[rows, columns, 2] / 2 + 0.5
        stored_y = image[rows, columns, 1] / 2 + 0.5
        output_points = matrix @ np.stack((stored_x, stored_y, np.ones_like(stored_x)))
        tolerance = np.abs(matrix[[0, 1], [0, 1]])[:, None] / 2 + 0.01
        assert (np.abs(output_points - (columns + 0.5, rows + 0.5)) <= tolerance).all()


def test_boxes_outside_the_crop_are_dropped(path):
    boxes = Dataset(path, ALIGNED_FEATURES)[:]["boxes"].values
    assert boxes.dtype == np.float32
    assert 0 < len(boxes) < STORED_BOX_COUNT


def test_drop_false_keeps_boxes_with_zero_area(path):
    features = {
        "image": Image(key=IMAGE_KEY, **RANDOM_CROP),
        "boxes": Boxes(drop=False),
        OBJECT_KEY_PREFIX + "class/label": VarLen("int64"),
    }
    boxes = Dataset(path, features)[:]["boxes"].values
    assert len(boxes) == STORED_BOX_COUNT
    assert (boxes[:, 2:] == boxes[:, :2]).any()


def test_aligned_features_do_not_change_the_crop(path):
    image_batch = read_first_epoch(path, {IMAGE_KEY: Image(**RANDOM_CROP)})
    aligned_batch = read_first_epoch(path, ALIGNED_FEATURES)
    assert (image_batch[IMAGE_KEY] == aligned_batch["image"]).all()


def test_like_defaults_to_the_only_image(path):
    default_specs = {"mask": Mask(key=MASK_KEY), "boxes": Boxes(), "moved": Geometry()}
    assert_same_columns(
        Dataset(path, ALIGNED_FEATURES | default_specs), Dataset(path, ALIGNED_FEATURES)
    )


def test_checkpoint_resumes_exactly_with_another_thread_count(path):
    dataset = Dataset(path, ALIGNED_FEATURES).shuffle().repeat(2).batch(4)
    iterator = iter(dataset.options(threads=1))
    next(iterator)
    resumed_iterator = iter(pickle.loads(pickle.dumps(dataset)))
    resumed_iterator.load_state_dict(iterator.state_dict())
    assert_same_columns(resumed_iterator, iterator)


def test_filter_predicate_receives_the_transformed_boxes(path):
    dataset = Dataset(path, ALIGNED_FEATURES).filter(lambda record: len(record["boxes"]) == 1)
    assert {len(record["boxes"]) for _ in range(3) for record in dataset} == {1}


def test_filter_predicate_can_read_a_mask(path):
    dataset = Dataset(path, ALIGNED_FEATURES).filter(lambda record: (record["mask"] == 20).any())
    assert {20 in record["mask"] for record in dataset} == {True}


def test_padded_batch_pads_per_object_features_equally(path):
    (batch,) = Dataset(path, ALIGNED_FEATURES).padded_batch(15)
    assert batch["boxes"].shape[:2] == batch["labels"].shape == batch["objects"].shape[:2]


def test_image_and_mask_have_separate_fill_values(path):
    features = {
        "image": Image((200, 40), key=IMAGE_KEY, crop="fit", fill=114),
        "mask": Mask(key=MASK_KEY, fill=-100, dtype="int64"),
    }
    record = Dataset(path, features)[4]
    assert (record["image"][0] == 114).all()
    assert set(record["mask"].ravel()) == {-100, 0, 10, 20, 30, 40}


def test_fill_out_of_range_for_mask_dtype_raises(path):
    features = {"image": Image(64, key=IMAGE_KEY, crop="fit"), "mask": Mask(key=MASK_KEY, fill=-1)}
    with pytest.raises(UsageError, match="fill=-1"):
        Dataset(path, features)[0]


def test_depth_map_with_another_resolution_is_aligned(tmp_path):
    depth_map = np.add.outer(np.arange(20) * 100, np.arange(28) + 500).astype(np.uint16)
    path = write_copies(tmp_path, 9, image=create_image(), depth=encode_image(depth_map))
    features = {
        "image": Image(**RANDOM_CROP),
        "depth": Image(like="image", channels=1, dtype="uint16", interpolation="nearest"),
        "matrix": Geometry(),
    }
    for record in Dataset(path, features):
        x, y = np.linalg.solve(record["matrix"][:, :2], (10.5, 30.5) - record["matrix"][:, 2])
        assert record["depth"][30, 10, 0] == depth_map[int(y / 2), int(x / 2)]


def test_error_names_record_of_mask_with_another_aspect_ratio(tmp_path):
    masks = [encode_image(np.zeros(size, np.uint8)) for size in ((40, 56), (56, 40))]
    payloads = [serialize_example(image=create_image(), mask=mask) for mask in masks]
    path = write_file(tmp_path / "x", encode_frames(payloads))
    _, error = collect_until_error(Dataset(path, {"image": Image(8), "mask": Mask()}), DataError)
    assert error.record == 1
    assert "'mask' is 40 x 56, and 'image' is 56 x 40" in str(error)


def test_views_get_different_crops_from_one_decoding(tmp_path, decoded_image_indices):
    features = {name: Image(16, key="image", crop="random") for name in "ab"}
    features["c"] = Image(8, key="image", dtype="float32")
    (batch,) = Dataset(write_copies(tmp_path, 8, image=create_image()), features).batch(8)
    assert len(decoded_image_indices) == 8
    assert (batch["a"] != batch["b"]).any((1, 2, 3)).all()


def test_views_do_not_depend_on_the_order_of_features(path):
    spec = Image(key=IMAGE_KEY, **RANDOM_CROP)
    forward_batch = read_first_epoch(path, {"a": spec, "b": spec})
    reversed_batch = read_first_epoch(path, {"b": spec, "a": spec})
    assert (forward_batch["a"] == reversed_batch["a"]).all()


def test_each_view_can_have_an_aligned_mask(path):
    features = {name: Image(key=IMAGE_KEY, **RANDOM_CROP) for name in "ab"}
    features |= {f"{name} mask": Mask(key=MASK_KEY, like=name) for name in "ab"}
    for record in Dataset(path, features):
        for name in "ab":
            assert_mask_matches_image(record[f"{name} mask"], record[name])


def test_equal_specs_for_two_keys_get_the_same_crop_as_in_released_version(tmp_path):
    path = write_copies(tmp_path, 4, low=create_image(), high=create_image())
    batch = Dataset(path, {"low": Image(**RANDOM_CROP), "high": Image(**RANDOM_CROP, like=False)})[
        :
    ]
    assert (batch["low"] == batch["high"]).all()


def test_one_key_can_be_read_under_several_names_and_specs(tmp_path):
    features = {
        "n": Raw("uint8", 4, key="a"),
        "a": Fixed("int64", key="n"),
        "b": Fixed("bytes", key="a"),
        "c": Fixed("int64", key="n"),
    }
    batch = Dataset(write_copies(tmp_path, 2, a=bytes(range(4)), n=7), features)[:]
    batch["c"] += 1  # must not change "a"
    assert [batch[key].tolist()[0] for key in batch] == [[0, 1, 2, 3], 7, bytes(range(4)), 8]


def test_list_with_several_values_for_each_box_suggests_a_shape(path):
    corners_spec = VarLen("float32", key=OBJECT_KEY_PREFIX + "corner", like="boxes")
    dataset = Dataset(path, ALIGNED_FEATURES | {"corners": corners_spec})
    _, error = collect_until_error(dataset, DataError)
    assert error.record == 1
    assert "shape=2" in str(error)


@pytest.mark.parametrize(
    ("other_features", "pattern"),
    [
        ({OBJECT_KEY_PREFIX + "bbox/xmin": VarLen("float32")}, r"Boxes\(like='image'\)"),
        ({"b": VarLen("float32", 4, key="objects/bbox")}, r"Boxes\(like='image'\)"),
        ({OBJECT_KEY_PREFIX + "keypoint/x": VarLen("float32")}, "Geometry"),
        ({MASK_KEY: Image(48, channels=1)}, "Mask"),
        ({"segmentation_mask": Image(channels=1)}, "Mask"),
        ({"mask": Image(**RANDOM_CROP, channels=1)}, r"Mask\(like='image'\)"),
        ({"boxes": Boxes(), OBJECT_KEY_PREFIX + "class/label": VarLen("int64")}, "like='boxes'"),
        (
            {"boxes": Boxes(), OBJECT_KEY_PREFIX + "mask": Mask(many=True, like="image")},
            "like='boxes'",
        ),
        ({"mask": Mask(key=MASK_KEY, like="imgae")}, "Did you mean 'image'"),
        ({"mask": Mask(key=MASK_KEY), "other": Image(key=IMAGE_KEY)}, "'image', 'other'.*like="),
        ({"boxes": Boxes(), "mask": Mask(key=MASK_KEY, like="boxes")}, "many=True"),
        ({"labels": VarLen("int64", like="image")}, "Boxes.*like='image'"),
    ],
    ids=str,
)
def test_feature_that_would_be_misaligned_raises(path, other_features, pattern):
    with pytest.raises(UsageError, match=pattern):
        Dataset(path, {"image": Image(key=IMAGE_KEY, **RANDOM_CROP)} | other_features)


@pytest.mark.parametrize(
    "features",
    [
        {"image": Image(8, key=IMAGE_KEY)},
        {"image": Image(key=IMAGE_KEY, flip=True), "matrix": Geometry()},
    ],
    ids=["only resized", "with Geometry"],
)
def test_stored_coordinates_are_allowed_if_they_cannot_be_misaligned(path, features):
    key = OBJECT_KEY_PREFIX + "bbox/xmin"
    record = Dataset(path, features | {"left": VarLen("float32", key=key)})[3]
    stored_record, *_ = create_annotated_record(3)
    assert (record["left"] == stored_record[key]).all()


def test_writer_rejects_spec_with_key(tmp_path):
    with pytest.raises(UsageError, match="'image'.*key="):
        Writer(tmp_path / "x", features={"image": Image(key=IMAGE_KEY)})


def test_save_keeps_the_stored_values_of_transformed_features(path, tmp_path):
    dataset = Dataset(path, ALIGNED_FEATURES | {"n": Fixed("int64", key="number")})
    dataset.map(lambda record: record | {"n": record["n"] + 100}).save(tmp_path / "out/x")
    assert Dataset(tmp_path / "out")[:]["number"].tolist() == list(range(100, 115))
    features = create_aligned_features(size=32)
    assert_same_columns(Dataset(tmp_path / "out", features), Dataset(path, features))


@pytest.mark.parametrize("key", ["image", "mask", "boxes", "labels"])
def test_save_rejects_a_change_to_a_transformed_feature(path, tmp_path, key):
    dataset = Dataset(path, ALIGNED_FEATURES).map(lambda record: record | {key: record[key] + 1})
    with pytest.raises(UsageError, match=key):
        dataset.save(tmp_path / "x")


def test_save_stores_new_ids_of_an_untransformed_mask(path, tmp_path):
    dataset = Dataset(path, {IMAGE_KEY: Image(), "mask": Mask(key=MASK_KEY)})
    dataset.map(lambda record: record | {"mask": record["mask"] // 10}).save(tmp_path / "out/x")
    _, _, stored_ids, _ = create_annotated_record(4)
    assert (Dataset(tmp_path / "out")[4][MASK_KEY] == stored_ids // 10).all()
