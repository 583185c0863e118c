"""Decoding files in groups has the same results and errors as decoding each one separately."""

import gc
import weakref

import numpy as np
import pytest
from support.annotated_images import encode_image
from support.datasets import collect_until_error
from support.files import write_file
from support.frames import encode_frames, flip_bit
from support.images import create_image, decode_with_pillow
from support.protobuf_messages import serialize_example

from recordio import DataError, Dataset, Image, Mask
from recordio.features.images.batch_decoder import ImageBatchDecoder

FILE_VARIANTS = [
    {"kind": "JPEG"},
    {"kind": "JPEG", "subsampling": 0},
    {"kind": "JPEG", "progressive": True},
    {"kind": "JPEG", "mode": "L"},
    {"kind": "JPEG", "mode": "CMYK"},
    {"kind": "PNG"},
    {"kind": "PNG", "mode": "L"},
    {"kind": "PNG", "mode": "RGBA"},
    {"kind": "PNG", "mode": "LA"},
    {"kind": "PNG", "mode": "P"},
    {"kind": "PNG", "transparency": (1, 2, 3)},
    {"kind": "BMP"},
]
SPECS = [
    Image(),
    Image(channels=1),
    Image(channels=4),
    Image(channels=None),
    Image(dtype="float32", channels_first=True),
    Image(24, dtype="uint16"),
    Image(24, crop="center", crop_fraction=0.4),
    Image(24, crop="fit", interpolation="bicubic"),
]


def create_dataset(directory, files, spec):
    frames = encode_frames(serialize_example(image=data) for data in files)
    return Dataset(write_file(directory / "x", frames), {"image": spec})


@pytest.mark.parametrize("sizes", [[(30, 40)], [(30, 40), (200, 170), (9, 1)]])
@pytest.mark.parametrize("spec", SPECS, ids=repr)
def test_pixels_do_not_depend_on_adjacent_files(tmp_path, spec, sizes):
    variant_indices = np.repeat(np.random.default_rng(0).permutation(len(FILE_VARIANTS)), 3)
    files = [
        create_image(seed, sizes[seed % len(sizes)], **FILE_VARIANTS[variant_index])
        for seed, variant_index in enumerate(variant_indices)
    ]
    dataset = create_dataset(tmp_path, files, spec)
    for index, batched_image in enumerate(dataset[:]["image"]):
        single_image = dataset[index]["image"]
        np.testing.assert_array_equal(batched_image, single_image, strict=True)
        if spec == Image():
            assert np.array_equal(single_image, decode_with_pillow(files[index]))


@pytest.mark.parametrize("subsampling", [0, 1, 2])
def test_skipping_jpeg_rows_below_the_crop_changes_no_pixel(tmp_path, subsampling):
    def read_crops(directory, data):
        spec = Image(200, crop="random", scale=(0.02, 0.5))
        (batch,) = create_dataset(directory, [data] * 150, spec).batch(150)
        return batch["image"]

    noise = np.random.default_rng(0).integers(0, 256, (333, 251, 3), np.uint8)
    jpeg = encode_image(noise, "JPEG", subsampling=subsampling)
    png = encode_image(decode_with_pillow(jpeg))
    assert np.array_equal(read_crops(tmp_path / "jpeg", jpeg), read_crops(tmp_path / "png", png))


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_error_names_the_corrupt_file_of_a_group(tmp_path, kind):
    files = [create_image(seed, kind=kind) for seed in range(30)]
    files[17] = files[17][:-200] + files[17][-12:] if kind == "JPEG" else flip_bit(files[17], 45, 1)
    dataset = create_dataset(tmp_path, files, Image()).batch(4)
    batches, error = collect_until_error(dataset, DataError)
    assert len(batches) == 4
    assert error.record == 17


def test_decoder_is_freed_without_the_garbage_collector(tmp_path, monkeypatch):
    decoder_references = []
    plan_groups = ImageBatchDecoder.plan_groups

    def track_decoder(decoder, view_crops):
        decoder_references.append(weakref.ref(decoder))
        return plan_groups(decoder, view_crops)

    monkeypatch.setattr(ImageBatchDecoder, "plan_groups", track_decoder)
    gc.disable()
    try:
        create_dataset(tmp_path, [create_image()] * 4, Image(8))[:]
        assert decoder_references
        assert not any(reference() for reference in decoder_references)
    finally:
        gc.enable()


def test_error_names_the_first_of_two_invalid_files(tmp_path):
    valid_mask = create_image(0, kind="BMP", mode="L")
    color_image = create_image(1, kind="BMP")
    truncated_image = create_image(2, kind="BMP")[:-900]
    with pytest.raises(DataError, match="record 1.*channels=3"):
        create_dataset(tmp_path, [valid_mask, color_image, truncated_image], Mask())[:]
