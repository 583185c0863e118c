"""Which keys a padded length applies to, the dtype of padded keys, and their lengths."""

import numpy as np
import pytest
from support.files import write_file
from support.frames import encode_frames
from support.images import create_image
from support.protobuf_messages import serialize_example
from support.shards import write_records

from recordio import Dataset, FeatureList, Fixed, Image, UsageError, VarLen, encode_sequence_example

LARGE_TOKEN = 2**53 + 1  # float64 can't represent it
IMAGE_SIZES = [(20, 50), (40, 30)]


@pytest.fixture
def documents(tmp_path):
    """A dataset without a manifest, so that its specs are inferred from a sample."""
    records = [serialize_example(tokens=[1] * length, embedding=[0.5] * 4) for length in (2, 3, 5)]
    return Dataset(write_file(tmp_path / "documents", encode_frames(records)))


def map_indices(function):
    """Return a dataset of `function(i)` for `i` from 0 to 3."""
    return Dataset.from_arrays({"i": np.arange(4)}).map(lambda record: function(int(record["i"])))


@pytest.mark.parametrize(("length", "cut"), [(8, False), (3, True)])
@pytest.mark.parametrize(
    "function",
    [None, dict, lambda record: record | {"tokens": np.append(record["tokens"], 2)}],
    ids=["no map", "identity", "append"],
)
@pytest.mark.parametrize("batch_size", [1, 3])
def test_scalar_length_keeps_embedding_width(documents, function, batch_size, length, cut):
    dataset = documents.map(function) if function else documents
    batch = dataset.padded_batch(batch_size, length=length, cut=cut)[0]
    assert batch["tokens"].shape == (batch_size, length)
    assert batch["embedding"].shape == (batch_size, 4)


def test_scalar_length_without_variable_key_raises(tmp_path):
    records = [{"tokens": [1] * 12, "vector": [0.5] * 16}] * 3
    dataset = Dataset(write_records(tmp_path / "x", records))
    with pytest.raises(UsageError, match=r"tokens.*length=\{KEY: 8\}"):
        dataset.padded_batch(3, length=8, cut=True)[0]
    batch = dataset.padded_batch(3, length={"tokens": 8}, cut=True)[0]
    assert batch["tokens"].shape == (3, 8)
    assert batch["vector"].shape == (3, 16)


def test_scalar_length_raises_for_embedding_from_map(documents):
    dataset = documents.map(lambda record: record | {"embedding": record["embedding"] * 2})
    with pytest.raises(UsageError, match=r"'embedding'.*length=\{'tokens': 8\}"):
        dataset.padded_batch(3, length=8)[0]
    assert dataset.padded_batch(3, length={"tokens": 8})[0]["embedding"].shape == (3, 4)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_scalar_length_pads_tokens_and_mask_from_map(batch_size):
    dataset = map_indices(lambda i: {"ids": [7] * (i + 1), "mask": [1] * (i + 1), "label": i})
    for batch in dataset.padded_batch(batch_size, length=6):
        assert batch["ids"].shape[1] == 6
        assert batch["mask"].shape[1] == 6


def test_scalar_length_keeps_embedding_in_tuple(documents):
    dataset = documents.map(lambda record: (record["tokens"], record["embedding"]))
    tokens, embedding = dataset.padded_batch(3, length=8)[0]
    assert tokens.shape == (3, 8)
    assert embedding.shape == (3, 4)


def test_length_can_be_keyed_by_tuple_index():
    dataset = map_indices(lambda i: ([7] * (i + 1), np.ones(5)))
    tokens, embedding = dataset.padded_batch(4, length={0: 8})[0]
    assert tokens.shape == (4, 8)
    assert embedding.shape == (4, 5)


def test_scalar_length_keeps_fixed_vector_of_bytes(tmp_path):
    payload = serialize_example(tokens=[1], pair=[b"a", b"b"])
    path = write_file(tmp_path / "x", encode_frames([payload]))
    dataset = Dataset(path, {"tokens": VarLen("int64"), "pair": Fixed("bytes", 2)})
    assert dataset.padded_batch(1, length=8)[0]["pair"].tolist() == [[b"a", b"b"]]


def test_scalar_length_does_not_crop_images(tmp_path):
    payloads = [
        serialize_example(image=create_image(size=size), tokens=[1]) for size in IMAGE_SIZES
    ]
    path = write_file(tmp_path / "x", encode_frames(payloads))
    dataset = Dataset(path, {"image": Image(), "tokens": VarLen("int64")})
    with pytest.raises(UsageError, match="'image'"):
        dataset.padded_batch(2, length=8, cut=True)[0]


@pytest.mark.parametrize(
    "function", [dict, lambda record: record | {"embedding": record["embedding"] * 2}]
)
def test_pad_to_boundary_keeps_embedding_width(documents, function):
    batch = documents.map(function).bucket_by_length("tokens", [9], 3, pad_to_boundary=True)[0]
    assert batch["tokens"].shape == (3, 8)
    assert batch["embedding"].shape == (3, 4)


def test_pad_to_boundary_pads_only_the_bucket_key_of_fixed_vectors():
    dataset = Dataset.from_arrays({"tokens": np.ones((2, 3)), "embedding": np.ones((2, 4))})
    batch = dataset.bucket_by_length("tokens", [9], 2, pad_to_boundary=True)[0]
    assert batch["tokens"].shape == (2, 8)
    assert batch["embedding"].shape == (2, 4)


@pytest.mark.parametrize("empty", [[], np.array([])], ids=["list", "array"])
@pytest.mark.parametrize("empty_index", [0, 1])
@pytest.mark.parametrize(
    "create_batches",
    [
        lambda dataset: dataset.padded_batch(4),
        lambda dataset: dataset.bucket_by_length("tokens", [5], 4),
    ],
    ids=["padded_batch", "bucket_by_length"],
)
def test_empty_row_keeps_dtype(create_batches, empty_index, empty):
    dataset = map_indices(lambda i: {"tokens": empty if i == empty_index else [LARGE_TOKEN]})
    tokens = create_batches(dataset)[0]["tokens"]
    assert tokens.dtype == np.int64
    assert tokens[3].tolist() == [LARGE_TOKEN]


def test_empty_list_takes_item_shape_of_other_rows():
    dataset = map_indices(lambda i: {"boxes": np.ones((i, 4), np.float32) if i else []})
    boxes = dataset.padded_batch(4)[0]["boxes"]
    assert boxes.shape == (4, 3, 4)
    assert boxes.dtype == np.float32


@pytest.mark.parametrize(("value", "dtype"), [(None, np.int64), (-1, np.int64), (0.5, np.float64)])
def test_batch_of_only_empty_lists_takes_dtype_of_value(value, dtype):
    dataset = map_indices(lambda i: {"tokens": []}).padded_batch(2, length=3, value=value)
    assert dataset[0]["tokens"].dtype == dtype


def test_batch_of_only_empty_lists_keeps_dtype_of_spec(tmp_path):
    path = write_file(tmp_path / "x", encode_frames([serialize_example(tokens=[1])]))
    dataset = Dataset(path, {"tokens": VarLen("int16")}).map(lambda record: {"tokens": []})
    assert dataset.padded_batch(1, length=2)[0]["tokens"].dtype == np.int16


def test_lists_of_str_from_map_are_padded_with_empty_str():
    words = map_indices(lambda i: {"words": ["é"] * i}).padded_batch(3)[0]["words"]
    assert words.tolist() == [["", ""], ["é", ""], ["é", "é"]]


@pytest.mark.parametrize("channels_first", [False, True])
def test_padded_images_have_lengths_for_each_axis(tmp_path, channels_first):
    payloads = [serialize_example(image=create_image(size=size)) for size in IMAGE_SIZES]
    path = write_file(tmp_path / "x", encode_frames(payloads))
    batch = Dataset(path, {"image": Image(channels_first=channels_first)}).padded_batch(2)[0]
    shapes = np.stack([batch[f"image_length{suffix}"] for suffix in ("", "_1", "_2")], 1)
    assert shapes.tolist() == [[3, *size] if channels_first else [*size, 3] for size in IMAGE_SIZES]


def test_padded_steps_have_a_length_for_each_step(tmp_path):
    sequences = [[[1], [2, 3]], [[4, 5, 6]]]
    payloads = [encode_sequence_example({}, {"steps": steps}) for steps in sequences]
    path = write_file(tmp_path / "x", encode_frames(payloads))
    dataset = Dataset(path, {"steps": FeatureList("int64", None)})
    batch = dataset.padded_batch(2, length=3)[0]
    assert batch["steps_length"].tolist() == [2, 1]
    assert batch["steps_length_1"].tolist() == [[1, 2, 0], [3, 0, 0]]
