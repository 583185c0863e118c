"""Crops, masks and boxes, compared with torchvision's v2 transforms and with decode="device"."""

import io
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import sklearn.datasets
from support.annotated_images import (
    CROP_OPTIONS,
    IMAGE_KEY,
    create_aligned_features,
    create_annotated_record,
    use_nearest,
    write_annotated_records,
)
from support.files import write_file
from support.frames import encode_frames
from support.images import compute_pixel_difference, get_crop_box
from support.paths import IMAGES
from support.protobuf_messages import serialize_example
from torch_devices import DEVICES
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

import recordio
from recordio import Dataset, Fixed, Geometry, Image
from recordio.torch import DataLoader

INTERPOLATION_MODES = {
    "bilinear": v2.InterpolationMode.BILINEAR,
    "bicubic": v2.InterpolationMode.BICUBIC,
    "nearest": v2.InterpolationMode.NEAREST_EXACT,
}


def transform_with_torchvision(value, spec, matrix):
    """Apply torchvision's equivalent of `spec` to an image, a mask or boxes.

    Only the random parameters come from `matrix`, the record's Geometry.
    """
    height, width = F.get_size(value)
    size = list(spec.size or (height, width))
    mode = INTERPOLATION_MODES[spec.interpolation]
    is_flipped = matrix[0, 0] < 0
    if spec.resize:
        value = F.resize(value, [spec.resize], mode)
    if spec.crop == "shift":
        x_offset = size[1] - matrix[0, 2] if is_flipped else matrix[0, 2]
        value = F.crop(value, -round(matrix[1, 2]), -round(x_offset), *size)
    elif spec.resize:
        value = F.center_crop(value, size)
    elif spec.crop == "fit":
        scale = min(size[0] / height, size[1] / width)
        value = F.resize(value, [round(height * scale), round(width * scale)], mode)
        scaled_height, scaled_width = F.get_size(value)
        y_padding, x_padding = size[0] - scaled_height, size[1] - scaled_width
        left, top = x_padding // 2, y_padding // 2
        value = F.pad(value, [left, top, x_padding - left, y_padding - top])
    else:
        (left, top, right, bottom), _ = get_crop_box(matrix, size)
        value = F.resized_crop(value, top, left, bottom - top, right - left, size, mode)
    return F.horizontal_flip(value) if is_flipped else value


@pytest.mark.parametrize("crop_options", CROP_OPTIONS, ids=str)
def test_boxes_and_masks_match_torchvision(tmp_path, crop_options):
    features = create_aligned_features(**crop_options)
    mask_spec = Image(**use_nearest(crop_options))
    for index, record in enumerate(Dataset(write_annotated_records(tmp_path), features)):
        _, _, stored_mask, stored_boxes = create_annotated_record(index)
        matrix = record["moved"]

        boxes = tv_tensors.BoundingBoxes(stored_boxes, format="XYXY", canvas_size=stored_mask.shape)
        expected_boxes = transform_with_torchvision(boxes, features["image"], matrix).numpy()
        is_visible = (expected_boxes[:, 2:] - expected_boxes[:, :2] > 0.001).all(1)
        assert record["labels"].tolist() == (np.flatnonzero(is_visible) + 1).tolist()
        box_error = compute_pixel_difference(record["boxes"], expected_boxes[is_visible])
        assert box_error.max(initial=0) < 0.01

        mask = tv_tensors.Image(stored_mask)
        expected_mask = transform_with_torchvision(mask, mask_spec, matrix)[0].numpy()
        assert set(record["mask"].ravel()) <= {0, *stored_mask.ravel()}
        assert (record["mask"] == expected_mask).mean() > 0.98


@pytest.fixture(scope="module")
def photos():
    """Real JPEGs, and a mosaic of them that is large enough for the decoder to downscale."""
    paths = [
        *Path(sklearn.datasets.__file__).parent.glob("images/*.jpg"),
        *IMAGES.glob("*/flower.jpg"),
    ]
    mosaic = PIL.Image.new("RGB", (1920, 1440))
    for tile_index in range(16):
        row, column = divmod(tile_index, 4)
        mosaic.paste(PIL.Image.open(paths[tile_index % len(paths)]), (column * 480, row * 360))
    buffer = io.BytesIO()
    mosaic.save(buffer, "JPEG", quality=92)
    return [*(path.read_bytes() for path in paths), buffer.getvalue()]


@pytest.fixture
def photo_shard(tmp_path, photos):
    payloads = (serialize_example(image=photo) for photo in photos)
    return write_file(tmp_path / "x", encode_frames(payloads))


@pytest.mark.parametrize("uses_tensor_backend", [False, True])
@pytest.mark.parametrize(
    "crop_options",
    [
        {"size": 224, "crop": "center", "resize": 256, "interpolation": "bicubic"},
        {"size": 224, "crop": "center", "resize": 256},
        {"size": 224, "crop": "random", "flip": True},
        {"size": 224, "crop": "random", "interpolation": "bicubic"},
        {"size": 640, "crop": "fit", "flip": True, "interpolation": "bicubic"},
        {"size": 300, "crop": "shift", "padding": 40, "flip": True},
    ],
    ids=str,
)
def test_photos_match_torchvision(photos, photo_shard, crop_options, uses_tensor_backend):
    spec = Image(**crop_options)
    dataset = Dataset(photo_shard, {"image": spec, "matrix": Geometry()})
    for photo, record in zip(photos, dataset, strict=True):
        image = PIL.Image.open(io.BytesIO(photo))
        if uses_tensor_backend:
            image = F.to_image(image)
        image = transform_with_torchvision(image, spec, record["matrix"])
        expected = F.to_image(image).permute(1, 2, 0).numpy()
        assert compute_pixel_difference(record["image"], expected).mean() < 0.5


def test_image_spec_matches_the_preprocessing_of_a_pretrained_model(photos, photo_shard):
    from torchvision.models import EfficientNet_B0_Weights

    preprocess = EfficientNet_B0_Weights.DEFAULT.transforms()
    spec = Image(
        224,
        crop="center",
        resize=256,
        interpolation="bicubic",
        dtype="float32",
        mean=preprocess.mean,
        std=preprocess.std,
        channels_first=True,
    )
    actual = Dataset(photo_shard, {"image": spec})[:]["image"]
    expected = np.stack([preprocess(PIL.Image.open(io.BytesIO(photo))) for photo in photos])
    max_image_error = compute_pixel_difference(actual, expected).mean((1, 2, 3)).max()
    assert max_image_error * 255 * max(preprocess.std) < 0.5


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "crop_options",
    [
        *(options for options in CROP_OPTIONS if "size" in options),
        {"size": 50, "crop": "fit", "fill": 114, "interpolation": "nearest"},
    ],
    ids=str,
)
def test_device_decoding_has_the_geometry_of_the_cpu(tmp_path, crop_options, device):
    features = create_aligned_features(**crop_options) | {
        "other": Image(20, key=IMAGE_KEY, crop="random"),
        "number": Fixed("int64"),
    }
    dataset = Dataset(write_annotated_records(tmp_path, kind="JPEG"), features)
    loaders = [
        DataLoader(dataset.shuffle(seed=0).batch(4), device=device, decode=decode)
        for decode in ("device", "cpu")
    ]
    max_mean_error = 0.2 if device == "cpu" else 2
    for actual, expected in zip(*loaders, strict=True):
        for key in ("image", "other"):
            assert (actual[key].float() - expected[key].float()).abs().mean() <= max_mean_error
        for key in ("mask", "moved"):
            assert actual[key].equal(expected[key])
        for key in ("boxes", "labels", "objects"):
            assert actual[key].values.equal(expected[key].values)


def test_view_accepts_a_loader_and_a_batch_of_tensors(tmp_path):
    features = create_aligned_features(size=64, crop="random", channels_first=True)
    features = {key: features[key] for key in ("image", "mask", "boxes", "labels")}
    loader = DataLoader(Dataset(write_annotated_records(tmp_path), features).batch(15))
    sheet = recordio.view(loader, tmp_path / "loader.png")
    assert sheet.image_count == 15
    assert sheet.image == recordio.view(next(iter(loader)), tmp_path / "batch.png").image
