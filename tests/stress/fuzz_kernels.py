"""Fuzzes the frame scanner and the kernels, with Numba's bounds checking and protobuf as an oracle.

python tests/stress/fuzz_kernels.py [--cases 20000] [--seed 0]

The last line of the output is a JSON object that counts the outcomes of each fuzz target.
"""

import argparse
import functools
import io
import itertools
import json
import os
import random
import tempfile
from collections import Counter

# Numba's cache key doesn't include bounds checking, so these kernels need a separate cache.
os.environ["NUMBA_BOUNDSCHECK"] = "1"
os.environ["NUMBA_CACHE_DIR"] = (_cache_directory := tempfile.TemporaryDirectory()).name

import numpy as np
from google.protobuf.message import DecodeError

from recordio import DataError, Image, decode_sequence_example, encode_example, proto
from recordio.features.columns import encoder
from recordio.features.columns.containers import BytesColumn, Ragged
from recordio.features.columns.errors import RowError
from recordio.features.columns.parser import Layout, Parser
from recordio.features.images.image_column import ImageColumn, ImageView
from recordio.features.specs.base import DecodeContext
from recordio.format.example_decoder import get_feature_kind
from recordio.format.scanner import FrameBlock, scan_frames
from recordio.imaging import codec
from recordio.imaging.resize import PixelBatch
from recordio.kernels.compiler import jit
from recordio.kernels.records.protobuf_wire import BYTES, FLOAT, INT64
from recordio.shards.writing.shard_writer import build_frames

NO_KIND = 0  # the kind of a Feature in which no list is set
LIST_FIELD_NAMES = {BYTES: "bytes_list", FLOAT: "float_list", INT64: "int64_list"}
KINDS_BY_KEY = {
    "b": BYTES,
    "float_feature": FLOAT,
    "i": INT64,
    "a_longer_key_than_sixteen_bytes": INT64,
    "": INT64,
}
# Each key as a context feature, and then each key as a feature list.
LAYOUTS = [
    (key, Layout(kind, is_optional=True, is_feature_list=is_feature_list))
    for is_feature_list in (False, True)
    for key, kind in KINDS_BY_KEY.items()
]
SCALAR_LAYOUTS = [("i", Layout(INT64, 1)), ("f", Layout(FLOAT, 1))]


def generate_values(rng, kind):
    """Return a list of random values. Integers cover all varint lengths."""
    value_count = rng.choice((0, 1, 1, 2, 5, 70))
    if kind == BYTES:
        return [rng.randbytes(rng.choice((0, 1, 4, 200))) for _ in range(value_count)]
    if kind == FLOAT:
        return [rng.uniform(-9, 9) for _ in range(value_count)]
    if rng.random() < 0.5:
        return [
            rng.getrandbits(rng.randint(1, rng.choice((7, 20, 57))))
            for _ in range(value_count * rng.choice((1, 4)))
        ]
    return [
        rng.getrandbits(rng.randint(1, 63)) * rng.choice((1, 1, 1, -1)) for _ in range(value_count)
    ]


def generate_feature(rng, kind):
    """Return a Feature of `kind`, or occasionally one with no kind or a random kind."""
    if rng.random() < 0.1:
        return proto.Feature()
    if rng.random() < 0.02:
        kind = rng.choice(list(LIST_FIELD_NAMES))
    return proto.Feature(**{LIST_FIELD_NAMES[kind]: {"value": generate_values(rng, kind)}})


def generate_payload(rng):
    """Return a serialized SequenceExample with a random subset of the keys."""
    context = {
        key: generate_feature(rng, kind) for key, kind in KINDS_BY_KEY.items() if rng.random() < 0.7
    }
    feature_lists = {}
    for key, kind in KINDS_BY_KEY.items():
        if rng.random() < 0.15:
            steps = [generate_feature(rng, kind) for _ in range(rng.randint(0, 3))]
            feature_lists[key] = proto.FeatureList(feature=steps)
    message = proto.SequenceExample(
        context={"feature": context}, feature_lists={"feature_list": feature_lists}
    )
    return message.SerializeToString(deterministic=True)


def mutate_bytes(rng, data):
    """Return `data` after up to 5 edits, which favor protobuf tags and varint edge cases."""
    data = bytearray(data)
    for _ in range(rng.choice((0, 1, 1, 2, 5))):
        offset = rng.randrange(len(data) + 1)
        replacement = bytes(
            rng.choice((0, 0x0A, 0x12, 0x1A, 0x80, 0xFF, rng.randrange(256)))
            for _ in range(rng.choice((0, 1, 1, 1, 11)))
        )
        replaced_size = rng.choice((0, 1, len(replacement), len(data)))
        data[offset : offset + replaced_size] = replacement
    return bytes(data)


def to_comparable(values):
    """Return an array's bytes, or a list of byte strings, so that `==` compares exactly."""
    if getattr(values, "dtype", None) == np.float32:  # protobuf may change the bits of a NaN
        values = np.where(np.isnan(values), np.float32("nan"), values)
    return values.tobytes() if isinstance(values, np.ndarray) else list(values or [])


def check_against_protobuf(payload, context, feature_lists):
    """Check decoded values against protobuf's map parser, unless it rejects or drops an entry."""
    try:
        message = proto.SequenceExample.FromString(payload)
    except DecodeError:
        return
    original_size = message.ByteSize()
    message.DiscardUnknownFields()
    if message.ByteSize() != original_size:
        return

    # Values are compared by repr, so that NaNs are equal.
    def format_feature(feature):
        field_name = feature.WhichOneof("kind")
        return field_name and repr(list(getattr(feature, field_name).value))

    def format_values(values):
        if values is None:
            return None
        return repr(values if isinstance(values, list) else values.tolist())

    actual_context = {key: format_values(values) for key, values in context.items()}
    assert actual_context == {
        key: format_feature(feature) for key, feature in message.context.feature.items()
    }
    actual_lists = {key: list(map(format_values, steps)) for key, steps in feature_lists.items()}
    assert actual_lists == {
        key: list(map(format_feature, feature_list.feature))
        for key, feature_list in message.feature_lists.feature_list.items()
    }


def compute_expected_columns(payload):
    """Return the steps of each column in LAYOUTS, or None if the parser must reject `payload`.

    A context feature is one step, and a step without values is None.
    """
    try:
        context, feature_lists = decode_sequence_example(payload)
    except DataError:
        return None
    check_against_protobuf(payload, context, feature_lists)
    columns = []
    for key, layout in LAYOUTS:
        steps = feature_lists.get(key, []) if layout.is_feature_list else [context.get(key)]
        if any(get_feature_kind(step) not in (NO_KIND, KINDS_BY_KEY[key]) for step in steps):
            return None
        columns.append([to_comparable(step) or None for step in steps])
    return columns


def extract_steps(column, row, is_feature_list):
    """Return one row of a parsed column, in the format of `compute_expected_columns`."""
    start, stop = column.row_offsets[row : row + 2]
    offsets = column.step_offsets[start : stop + 1] if is_feature_list else (start, stop)
    return [
        to_comparable(column.values[step_start:step_stop]) or None
        for step_start, step_stop in itertools.pairwise(offsets)
    ]


def parse_payloads(parser, payloads):
    """Return the parsed columns, and the errors by row."""
    block = build_frames(payloads)
    return parser.parse(block.data, block.bounds)


def has_duplicate_key(payload):
    """Return whether a key is repeated, so that a later entry may override a corrupt one."""
    entry_prefixes = (bytes([0x0A, len(key)]) + key.encode() + b"\x12" for key in KINDS_BY_KEY)
    return any(payload.count(prefix) > 1 for prefix in entry_prefixes)


def fuzz_parser(rng, parser):
    """Compare the batch parser with the single-record decoder, and yield each record's outcome."""
    payloads = []
    for _ in range(8):
        payload = generate_payload(rng)
        if rng.random() < 0.1:
            payload += generate_payload(rng)  # protobuf merges concatenated messages
        payloads.append(mutate_bytes(rng, payload))
    columns, errors = parse_payloads(parser, payloads)
    for row, payload in enumerate(payloads):
        expected_columns = compute_expected_columns(payload)
        if row in errors:
            assert expected_columns is None, payload.hex()
            yield "rejected"
        elif expected_columns is not None:
            actual_columns = [
                extract_steps(column, row, layout.is_feature_list)
                for column, (_, layout) in zip(columns, LAYOUTS, strict=True)
            ]
            assert actual_columns == expected_columns, payload.hex()
            yield "accepted"
        else:
            # The kernel skips the entries of other keys, so only a strict parser sees this error.
            _, strict_errors = parse_payloads(Parser(LAYOUTS, strict=True), [payload])
            assert strict_errors or has_duplicate_key(payload), payload.hex()
            yield "skipped a corrupt entry"


def fuzz_scalar_parser(rng, parser):
    """Check that a strict parser accepts exactly the records that match SCALAR_LAYOUTS."""
    records = ({"i": generate_values(rng, INT64)[:1], "f": rng.random()} for _ in range(4))
    payloads = [mutate_bytes(rng, encode_example(record)) for record in records]
    (integers, floats), errors = parse_payloads(parser, payloads)
    for row, payload in enumerate(payloads):
        try:
            context, feature_lists = decode_sequence_example(payload)
        except DataError:
            context, feature_lists = {}, {}
        if row in errors:
            matches_layouts = (
                not feature_lists
                and context.keys() == {"i", "f"}
                and [get_feature_kind(context[key]) for key in ("i", "f")] == [INT64, FLOAT]
                and all(len(values) == 1 for values in context.values())
            )
            assert not matches_layouts, payload.hex()
            yield "rejected"
        else:
            expected = {key: to_comparable(values) for key, values in context.items()}
            actual = {
                "i": integers.values[row].tobytes(),
                "f": to_comparable(np.asarray(floats.values[row])),
            }
            assert actual == expected, payload.hex()
            yield "accepted"


def fuzz_scanner(rng):
    """Check that recovery from corrupt frames yields only payloads that were written."""
    payloads = [rng.randbytes(rng.choice((0, 3, 40, 600))) for _ in range(6)]
    data = mutate_bytes(rng, build_frames(payloads).data.tobytes())
    for event in scan_frames(io.BytesIO(data), recover=True):
        if isinstance(event, FrameBlock):
            assert set(event.iter_payloads()) <= set(payloads), data.hex()
            yield "accepted"
        else:
            yield "rejected"


def fuzz_encoder(rng):
    """Compare the batch encoder with the single-record encoder and with protobuf."""
    integer_rows = [generate_values(rng, INT64) for _ in range(4)]
    byte_strings = [rng.randbytes(rng.choice((0, 120, 130, 17000))) for _ in integer_rows]
    columns = {
        "ints": Ragged.from_rows([np.array(row, np.int64) for row in integer_rows]),
        "blob": BytesColumn.from_list(byte_strings),
    }
    encoded_columns = {
        key: encoder.encode_column(key, column, None) for key, column in columns.items()
    }
    block = encoder.assemble_block(encoded_columns, np.arange(4))
    for row, payload in enumerate(block.iter_payloads()):
        assert payload == encode_example({key: column[row] for key, column in columns.items()})
        features = proto.Example.FromString(payload).features.feature
        assert features["ints"].int64_list.value == integer_rows[row]
        yield "accepted"


def fuzz_resize(rng):
    """Check that every crop of a constant image is constant.

    That must hold for any dtype and interpolation, even if the image's declared size is wrong.
    """
    pixel_value = 77
    height, width = rng.randint(1, 40), rng.randint(1, 40)
    channel_count = rng.randint(1, 6)
    crop = rng.choice((None, "center", "random", "shift", "fit"))
    resize = rng.choice((None, rng.randint(1, 40))) if crop in ("center", "shift") else None
    interpolation = rng.choice(("bilinear", "bicubic", "nearest"))
    spec = Image(
        (rng.randint(1, 30), rng.randint(1, 30)),
        crop=crop,
        flip=True,
        resize=resize,
        interpolation=interpolation if resize or crop != "shift" else "bilinear",
        channels=None,
        channels_first=rng.random() < 0.5,
        dtype=rng.choice(("uint8", "uint16", "float32")),
        fill=pixel_value if resize or crop in ("shift", "fit") else 0,
    )
    declared_size = rng.choice(((height, width), (rng.randint(1, 80), rng.randint(1, 80))))
    seeds = np.array([rng.getrandbits(62), 1])
    crop_parameters = spec.compute_crop_parameters(np.array([declared_size] * 2), seeds)
    input_dtype = rng.choice(("uint8", "float32")) if spec.dtype == "float32" else spec.dtype
    pixels = np.full((2, height, width, channel_count), pixel_value, input_dtype)

    batch = PixelBatch.from_arrays(pixels)
    output = spec.resample_batch(batch, crop_parameters, spec.needs_padding, None)
    is_rescaled = (input_dtype, spec.dtype) == ("uint8", "float32")
    expected_value = pixel_value / 255 if is_rescaled else pixel_value
    assert np.allclose(output, expected_value), (spec, height, width, declared_size)
    yield "accepted"


@functools.cache
def create_image_files():
    """Return a PNG and a JPEG each of a large, a small and a grayscale image."""
    pixels = np.random.default_rng(0).integers(0, 256, (150, 140, 3), np.uint8)
    images = pixels, pixels[:9, :7], pixels[:5, :3, :1]
    return [codec.encode_image(image, quality) for image in images for quality in (None, 80)]


def fuzz_image_decoder(rng):
    """Check that a corrupt file either raises, or has no effect on the other images in a batch."""
    view = ImageView("image", Image(6, crop="center", crop_fraction=0.3), (6, 6))

    def decode_files(files):
        column = ImageColumn(BytesColumn.from_list(files), [view], DecodeContext())
        crop_parameters = column.compute_crop_parameters(view, column.read_sizes())
        return column.resample_views({"image": crop_parameters})["image"]

    files = [rng.choice(create_image_files()) for _ in range(3)]
    # Only the first 700 bytes are mutated, because they contain the headers.
    files = [
        mutate_bytes(rng, file[:700]) + file[700:] if rng.random() < 0.3 else file for file in files
    ]
    try:
        assert np.array_equal(decode_files(files)[1:], decode_files(files[1:])), files
    except RowError:
        yield "rejected"
    else:
        yield "accepted"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=20_000, help="cases for each fuzz target")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    jit.INTERPRETER_SECONDS = 0  # always run the compiled kernels
    rng = random.Random(options.seed)
    # Each target runs one case, and yields the outcome of each input that it has checked.
    targets = {
        "parser": functools.partial(fuzz_parser, parser=Parser(LAYOUTS)),
        "scalar parser": functools.partial(
            fuzz_scalar_parser, parser=Parser(SCALAR_LAYOUTS, strict=True)
        ),
        "scanner": fuzz_scanner,
        "encoder": fuzz_encoder,
        "resize": fuzz_resize,
        "image decoder": fuzz_image_decoder,
    }
    outcome_counts = {name: Counter() for name in targets}
    for _ in range(options.cases):
        for name, fuzz_target in targets.items():
            outcome_counts[name].update(fuzz_target(rng))
    print("All cases passed. Outcomes:")
    print(json.dumps(outcome_counts))


if __name__ == "__main__":
    main()
