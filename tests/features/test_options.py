"""Each option of each spec changes what is read, or raises UsageError."""

import dataclasses
import json
import re
import zlib

import numpy as np
import pytest
from support.files import write_file
from support.frames import encode_frames
from support.images import create_image
from support.paths import ROOT

import recordio
from recordio import (
    Boxes,
    DataError,
    Dataset,
    FeatureList,
    Fixed,
    Geometry,
    Image,
    Mask,
    Payload,
    Raw,
    Tensor,
    TfdsFeature,
    UsageError,
    VarLen,
    Writer,
    proto,
)
from recordio.features.specs.base import Spec

GOLDEN_DIRECTORY = ROOT / "tests/golden/v1/specs"
ARRAY = np.arange(48, dtype=np.uint8)
CONTEXT = {
    "value": [1, 2, 3, 4],
    "other": [5, 6, 7, 8],
    "image": create_image(0),
    "other_image": create_image(1),
    "mask": create_image(2, kind="PNG", mode="L"),
    "other_mask": create_image(3, kind="PNG", mode="L"),
    "raw": ARRAY.tobytes(),
    "zlib": zlib.compress(ARRAY.tobytes()),
    "tensor": recordio.encode_tensor(ARRAY),
    "other_tensor": recordio.encode_tensor(ARRAY + 1),
    "box": [0.0, 0.0, 0.05, 0.1],  # outside a center crop
    "other_box": [0.25, 0.25, 0.5, 0.75],
    "label": [9],
}
FEATURE_LISTS = {"steps": [[1], [2]], "other_steps": [[3], [4]]}
# The columns that `like` can name in the spec under test. They are two views of one key.
VIEWS = {"a": Image(16, key="image", crop="fit"), "b": Image(8, key="image", crop="center")}
IMAGE = {"size": 16, "key": "image"}
RANDOM = IMAGE | {"crop": "random"}
FLOAT = IMAGE | {"dtype": "float32"}
BOX = {"key": "box", "format": "xyxy", "like": "b"}

# For each spec: its base arguments, and a test value for each field. If the field needs other
# arguments to have an effect, the entry is the list [other_arguments, value].
CASES = {
    Fixed: (
        {"dtype": "int64", "shape": 4, "key": "value"},
        {
            "key": "other",
            "dtype": "int8",
            "shape": (2, 2),
            "default": [{"key": "absent", "shape": ()}, 7],
            "like": [{"dtype": "float32", "key": "image/object/bbox/xmin", "default": [0] * 4}, False],
        },
    ),
    VarLen: (
        {"dtype": "int64", "key": "value"},
        {"key": "other", "dtype": "int8", "shape": 2, "like": [{"key": "label"}, "boxes"]},
    ),
    FeatureList: (
        {"dtype": "int64", "key": "steps"},
        {"key": "other_steps", "dtype": "int8", "shape": None},
    ),
    Raw: (
        {"dtype": "uint8", "key": "raw"},
        {"key": "zlib", "dtype": "int16", "shape": (6, 8), "many": True, "compression": [{"key": "zlib"}, "zlib"]},
    ),
    Tensor: (
        {"key": "tensor"},
        {"key": "other_tensor", "dtype": "int8", "shape": (2,), "many": True},
    ),
    Image: (
        IMAGE,
        {
            "key": "other_image",
            "size": 8,
            "crop": "center",
            "flip": True,
            "channels": 1,
            "channels_first": True,
            "dtype": "float32",
            "mean": [FLOAT, 0.5],
            "std": [FLOAT, 0.5],
            "crop_fraction": [{"crop": "center"}, 0.5],
            "scale": [RANDOM, (0.1, 0.2)],
            "ratio": [RANDOM, (2, 3)],
            "seed": [RANDOM, 1],
            "many": True,
            "resize": [{"crop": "center"}, 32],
            "padding": [{"crop": "shift"}, 9],
            "interpolation": "nearest",
            "fill": [{"crop": "fit"}, 9],
            "raw": [{"key": "raw"}, (4, 4, 3)],
            "planar": [{"key": "raw", "raw": (3, 4, 4)}, True],
            "like": [{"size": None}, "b"],
        },
    ),
    Mask: (
        {"key": "mask", "like": "a"},
        {
            "key": "other_mask",
            "like": False,
            "dtype": "int64",
            "fill": 255,
            "channels": 3,
            "many": True,
            "raw": [{"key": "raw"}, (6, 8)],
        },
    ),
    Boxes: (
        BOX | {"key": "other_box"},
        {"key": "box", "like": "a", "format": "yxyx", "units": "pixels", "drop": [BOX, False], "dtype": "int64"},
    ),
    Geometry: ({"like": "a"}, {"key": "image", "like": "b"}),
    Payload: ({}, {"key": "image", "message": proto.SequenceExample}),
    TfdsFeature: (
        {"dtype": "int64", "shape": (None,), "key": "value"},
        {
            "key": "other",
            "dtype": "int8",
            "shape": (2, None),
            "sequences": 1,
            "encoding": [{"key": "raw"}, "bytes"],
            "like": [{"key": "image/object/bbox/xmin", "dtype": "float32"}, False],
        },
    ),
}  # fmt: skip
SPEC_TYPES = [
    spec_type
    for spec_type in (getattr(recordio, name) for name in dir(recordio) if name[0].isupper())
    if isinstance(spec_type, type) and issubclass(spec_type, Spec)
]
# These only restrict what is accepted, so their effect is an error.
RAISING_FIELDS = {
    (Tensor, "dtype"),
    (Tensor, "shape"),
    (Boxes, "dtype"),
    (Geometry, "key"),
    (Payload, "key"),
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    payload = recordio.encode_sequence_example(CONTEXT, FEATURE_LISTS)
    return write_file(tmp_path_factory.mktemp("options") / "x", encode_frames([payload] * 8))


def describe_column(column):
    if isinstance(column, recordio.Ragged):
        return column.lengths.tolist(), describe_column(column.values)
    array = np.asarray(column)
    return str(array.dtype), array.tolist()


def read_column(path, spec_type, arguments):
    """Return a comparable description of the column, or None if the spec or data is rejected."""
    try:
        spec = spec_type(**arguments)
        is_other_image = spec_type is Image and spec.key != "image"
        features = {"tested": spec} | ({} if is_other_image else VIEWS)
        if spec.key == "label" and spec.like:
            features["boxes"] = Boxes(**BOX)
        return describe_column(Dataset(path, features)[:]["tested"])
    except (UsageError, DataError):
        return None


def test_cases_cover_every_spec():
    assert set(SPEC_TYPES) == set(CASES)


@pytest.mark.parametrize(
    ("spec_type", "name"),
    [
        (spec_type, field.name)
        for spec_type in SPEC_TYPES
        for field in dataclasses.fields(spec_type)
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_every_field_has_an_effect(path, spec_type, name):
    arguments, values = CASES[spec_type]
    other_arguments, value = values[name] if isinstance(values[name], list) else ({}, values[name])
    column_with_option = read_column(path, spec_type, arguments | other_arguments | {name: value})
    assert column_with_option != read_column(path, spec_type, arguments | other_arguments)
    assert (column_with_option is None) == ((spec_type, name) in RAISING_FIELDS)


@pytest.mark.parametrize("size", [None, 16])
@pytest.mark.parametrize("crop", [None, "center", "random", "shift", "fit"])
@pytest.mark.parametrize(
    "name", ["crop_fraction", "scale", "ratio", "seed", "padding", "interpolation", "planar"]
)
def test_image_option_applies_or_raises_with_every_crop(path, size, crop, name):
    value = CASES[Image][1][name]
    arguments = {"size": size, "crop": crop, "key": "image"}
    option = {name: value[1] if isinstance(value, list) else value}
    column_with_option = read_column(path, Image, arguments | option)
    assert column_with_option is None or column_with_option != read_column(path, Image, arguments)


@pytest.mark.parametrize(
    ("spec_type", "arguments", "name", "value"),
    [
        (Image, {}, "flip", "vertical"),
        (Image, {}, "flip", "none"),
        (Image, {}, "flip", 0.1),
        (Image, {}, "channels_first", "no"),
        (Image, {"raw": (4, 4, 3)}, "planar", "no"),
        (Image, {"size": 8}, "scale", (0.1, 0.5)),
        (Image, {"size": 8, "crop": "fit"}, "ratio", (1, 1)),
        (Image, {"size": 8, "crop": "random"}, "crop_fraction", 0.875),
        (Image, {"size": 8, "crop": "center"}, "seed", 1),
        (Image, {"size": 8, "crop": "center"}, "padding", 1),
        (Image, {"size": 8, "crop": "random"}, "fill", 9),
        (Image, {"size": 8, "crop": "shift"}, "interpolation", "bicubic"),
        (Image, {"raw": Raw("uint8", (4, 4), key="a")}, "key", "b"),
        (Image, {}, "like", True),
        (Mask, {}, "many", "no"),
        (Mask, {"like": False}, "fill", 255),
        (Raw, {"dtype": "uint8"}, "many", 2),
        (Tensor, {}, "many", "no"),
        (Boxes, {"key": list("abcd")}, "drop", "no"),
        (Boxes, {}, "like", False),
        (Geometry, {}, "like", False),
        (Fixed, {"dtype": "int64"}, "like", "boxes"),
        (FeatureList, {"dtype": Image(key="a")}, "key", "b"),
    ],
)
def test_error_names_spec_parameter_and_value(spec_type, arguments, name, value):
    pattern = rf"^{spec_type.__name__}\(\): {name}.*{re.escape(repr(value))}"
    with pytest.raises(UsageError, match=pattern):
        spec_type(**arguments, **{name: value})


def test_writer_stores_no_option_of_a_random_crop(tmp_path):
    spec = Image(8, crop="random", flip=True, scale=(0.5, 1), seed=3, like=False)
    with Writer(tmp_path / "x", features={"image": spec}) as writer:
        writer.write({"image": create_image()})
    assert repr(Dataset(tmp_path / "x").features["image"]) == "Image((8, 8), crop='center')"


@pytest.mark.parametrize(
    ("name", "features"),
    [
        ("manifest", None),
        (
            "independent",
            {"image": Image(4, crop="random", flip=True), "annotation": Image(4, like=False)},
        ),
        ("ineffective", {"image": Image(4)}),
    ],
)
def test_released_checkpoint_resumes(name, features):
    """The manifest has options with no effect, and the other two pipelines had to be changed."""
    checkpoint = json.loads((GOLDEN_DIRECTORY / "checkpoints.json").read_text())[name]
    dataset = Dataset(GOLDEN_DIRECTORY / "data", features and features | {"i": Fixed("int64")})
    batches = iter(dataset.shuffle(seed=1).batch(2))
    if name == "ineffective":  # the upgrade step after removing scale=
        checkpoint["state"]["features"] = batches.state_dict()["features"]
    batches.load_state_dict(checkpoint["state"])
    sums = [{key: int(column.sum()) for key, column in batch.items()} for batch in batches]
    assert sums == checkpoint["rest"]


def test_released_manifest_validates():
    assert recordio.validate(GOLDEN_DIRECTORY / "data", deep=True)["ok"]
