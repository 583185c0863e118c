"""The benchmark's data. Each `ensure_*` function generates its files once, on first use.

The files are in the directory $BENCH_DATA. $BENCH_PHOTOS is a directory of JPEGs that replace the
generated photos. All random values are seeded, so results from different runs are comparable.
"""

import gzip
import io
import os
import random
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

import recordio
from recordio import FeatureList, Fixed, Ragged, Raw, VarLen
from recordio.format.example_encoder import encode_example
from recordio.kernels.records.protobuf_wire import encode_field

DATA_DIRECTORY = Path(os.environ.get("BENCH_DATA", "out/bench")).absolute()
CORPUS_DIRECTORY = Path(__file__).parents[2] / "shared/corpus"

TABLE_FEATURES = {
    **{f"f{index}": Fixed("float32") for index in range(13)},
    **{f"i{index}": Fixed("int64") for index in range(27)},
}
RAW_FEATURES = {"image": Raw("uint8", (32, 32, 3)), "label": Fixed("int64")}
IMAGE_FEATURES = {"image": Fixed("bytes"), "label": Fixed("int64")}
DOCUMENT_FEATURES = {"tokens": VarLen("int64")}
STEP_FEATURES = {key: VarLen("float32", 7) for key in ("steps/state", "steps/action")}

MASK_KEY = "image/segmentation/class/encoded"
BOX_LABEL_KEY = "image/object/class/label"
BOX_KEYS = [f"image/object/bbox/{side}" for side in ("xmin", "ymin", "xmax", "ymax")]

PHOTO_COUNT = 4000
PIXEL_MEAN = (0.49, 0.48, 0.45)
PIXEL_STD = (0.25, 0.24, 0.26)
BUCKET_BOUNDARIES = [64, 128, 256, 512, 1024, 2048]
BUCKET_BATCH_SIZES = [256, 128, 64, 32, 16, 8, 4]


class Workload(NamedTuple):
    record_count: int
    batch_size: int
    features: dict

    @property
    def has_encoded_images(self):
        return self.features is IMAGE_FEATURES


# Each key is also the name of the workload's directory.
WORKLOADS = {
    "raw": Workload(400_000, 256, RAW_FEATURES),
    "table": Workload(1_000_000, 1024, TABLE_FEATURES),
    "tokens": Workload(150_000, 64, {"tokens": Fixed("int64", 2048)}),
    "tiny": Workload(4_000_000, 1024, {"i": Fixed("int64"), "j": Fixed("int64")}),
    "ragged": Workload(1_000_000, 256, {"ids": VarLen("int64"), "weights": VarLen("float32")}),
    "strings": Workload(1_000_000, 256, {f"s{index}": Fixed("bytes") for index in range(8)}),
    "sequence": Workload(200_000, 128, {"id": Fixed("int64"), "steps": FeatureList("float32", 8)}),
    # "table", with a different key order in each record.
    "reordered": Workload(500_000, 1024, TABLE_FEATURES),
    # 500 keys, of which 3 are read.
    "wide": Workload(60_000, 256, {f"k{index}": Fixed("int64") for index in (3, 250, 499)}),
    # Half of the shards of "table", compressed.
    "gzip": Workload(500_000, 1024, TABLE_FEATURES),
    "huge": Workload(24, 1, {"volume": Raw("uint8", 50_000_000)}),
    # "raw", in 10,000 shards.
    "scattered": Workload(400_000, 256, RAW_FEATURES),
    "jpeg": Workload(PHOTO_COUNT, 64, IMAGE_FEATURES),
    "png": Workload(1000, 64, IMAGE_FEATURES),
    "12mp": Workload(48, 8, IMAGE_FEATURES),
    "jpeg64": Workload(200_000, 256, IMAGE_FEATURES),
    "png32": Workload(200_000, 256, IMAGE_FEATURES),
}
# The file format and side length of the workloads that resemble Tiny ImageNet and CIFAR.
SMALL_IMAGE_FORMATS = {"jpeg64": ("JPEG", 64), "png32": ("PNG", 32)}
# Workloads that repeat the records of a real file in CORPUS_DIRECTORY.
CORPUS_FILES = {
    "taxi": "spotify_spotify-tensorflow/tf-records-taxi/part-00000-of-00004.tfrecords.gz",
    "ranking": "linkedin_detext/ranking/tfrecord/test.tfrecord",
    "robot": "google-research_ibc/kitchen-complete-v0_0.tfrecord",
}


def get_workload(name):
    if name not in CORPUS_FILES:
        return WORKLOADS[name]
    report = recordio.inspect(CORPUS_DIRECTORY / CORPUS_FILES[name])
    features_code = report["features"].removeprefix("features=")
    return Workload(400_000, 256, eval(features_code, {"Fixed": Fixed, "VarLen": VarLen}))


def ensure_directory(name, write_files):
    """Return the data directory `name`. If it is missing, create it with `write_files(path)`.

    The directory gets its name only when it is complete, so an interrupted run can be repeated.
    """
    directory = DATA_DIRECTORY / name
    if not directory.exists():
        partial_directory = directory.with_name(directory.name + ".partial")
        shutil.rmtree(partial_directory, ignore_errors=True)
        partial_directory.mkdir(parents=True)
        write_files(partial_directory)
        partial_directory.rename(directory)
    return directory


def _list_shards(directory):
    return sorted(map(str, directory.glob("data-*")))


def ensure_shards(name):
    """Return the shard paths of a workload. All but "gzip" also have a manifest and an index."""
    workload = get_workload(name)
    rng = np.random.default_rng(0)

    def write_gzip_shards(directory):
        for shard_index, path in enumerate(ensure_shards("table")[:4]):
            compressed = gzip.compress(Path(path).read_bytes(), 6)  # TensorFlow's level
            (directory / f"data-{shard_index:05}-of-00004").write_bytes(compressed)

    def write_payloads(directory):
        payloads = _generate_payloads(name, rng)
        with recordio.ShardedWriter(directory / "data", 8) as writer:
            for index in range(workload.record_count):
                writer.write(payloads[index % len(payloads)])

    def write_columns(directory):
        shard_count = 10_000 if name == "scattered" else 8
        batch_count = 12 if name == "huge" else 4
        path = directory / "data"
        with recordio.ShardedWriter(path, shard_count, features=workload.features) as writer:
            for _ in range(batch_count):
                row_count = workload.record_count // batch_count
                writer.write_batch(generate_columns(name, row_count, rng))

    if name == "gzip":
        directory = ensure_directory(name, write_gzip_shards)
    elif workload.has_encoded_images:
        directory = ensure_directory(name + _get_photo_suffix(), write_payloads)
    elif name in (*CORPUS_FILES, "sequence", "reordered"):
        directory = ensure_directory(name, write_payloads)
    else:
        directory = ensure_directory(name, write_columns)
    return _list_shards(directory)


def generate_columns(name, row_count, rng):
    """Return a batch of `row_count` random records of the workload `name`."""
    if name in ("raw", "scattered"):
        return {
            "image": rng.integers(0, 256, (row_count, 32, 32, 3), np.uint8),
            "label": rng.integers(0, 10, row_count),
        }
    if name == "table":
        floats = {f"f{i}": rng.standard_normal(row_count, np.float32) for i in range(13)}
        integers = {f"i{i}": rng.integers(0, 10 ** (1 + i % 7), row_count) for i in range(27)}
        return floats | integers
    if name == "tokens":
        return {"tokens": rng.integers(0, 50_000, (row_count, 2048))}
    if name == "tiny":
        return {"i": rng.integers(0, 1000, row_count), "j": rng.integers(0, 1000, row_count)}
    if name == "ragged":
        offsets = np.cumsum([0, *rng.integers(0, 60, row_count)])
        return {
            "ids": Ragged(rng.integers(0, 10**6, offsets[-1]), offsets),
            "weights": Ragged(rng.random(offsets[-1], np.float32), offsets),
        }
    if name == "strings":
        return {
            f"s{i}": [b"word%d" % value for value in rng.integers(0, 10 ** (i + 1), row_count)]
            for i in range(8)
        }
    if name == "wide":
        return {f"k{i}": rng.integers(0, 1000, row_count) for i in range(500)}
    if name == "huge":
        return {"volume": rng.integers(0, 256, (row_count, 50_000_000), np.uint8)}
    raise ValueError(f"name must be a workload that is generated in columns; got {name!r}.")


def generate_rows(name, row_count):
    """Return random records of the workload `name`, as dicts whose scalars are Python objects."""
    columns = generate_columns(name, row_count, np.random.default_rng(0))
    if name == "raw":
        columns["image"] = [image.tobytes() for image in columns["image"]]
    value_lists = [
        column.tolist() if isinstance(column, np.ndarray) and column.ndim == 1 else column
        for column in columns.values()
    ]
    return [dict(zip(columns, row, strict=True)) for row in zip(*value_lists, strict=True)]


def _generate_payloads(name, rng):
    """Return the distinct serialized records that the workload `name` repeats."""
    if name in CORPUS_FILES:
        return list(recordio.read_records(CORPUS_DIRECTORY / CORPUS_FILES[name]))
    if name == "sequence":
        sequences = (rng.random((rng.integers(5, 40), 8), np.float32) for _ in range(5000))
        return [
            recordio.encode_sequence_example({"id": index}, {"steps": steps})
            for index, steps in enumerate(sequences)
        ]
    if name == "reordered":
        payloads = []
        for row in generate_rows("table", 20_000):
            keys = rng.permutation(list(row)).tolist()
            # An Example with one key is a 2-byte field header followed by that key's map entry.
            map_entries = [encode_example({key: row[key]})[2:] for key in keys]
            payloads.append(encode_field(1, b"".join(map_entries)))
        return payloads
    return [
        encode_example({"image": image_file, "label": index % 10})
        for index, image_file in enumerate(_generate_image_files(name))
    ]


def _generate_image_files(name):
    """Return the distinct encoded images of the workload `name`."""
    photos = [path.read_bytes() for path in ensure_photos()[:PHOTO_COUNT]]
    if name == "jpeg":
        return photos
    if name in SMALL_IMAGE_FORMATS:
        file_format, side = SMALL_IMAGE_FORMATS[name]
        images = (_decode_rgb(photo).resize((side, side)) for photo in photos)
        return [_encode_image(image, file_format) for image in images]
    if name == "png":
        images = (_decode_rgb(photos[index % len(photos)]) for index in range(250))
        return [_encode_image(image, "PNG") for image in images]
    mosaics = (_create_mosaic(photos, 16 * index) for index in range(8))
    return [_encode_image(mosaic, "JPEG", quality=92) for mosaic in mosaics]


def _create_mosaic(photos, first_index):
    """Return a 12-megapixel grid of 16 photos, which has more detail than one enlarged photo."""
    mosaic = Image.new("RGB", (4000, 3000))
    for tile_index in range(16):
        photo = photos[(first_index + tile_index) % len(photos)]
        tile = Image.open(io.BytesIO(photo)).resize((1000, 750))
        row, column = divmod(tile_index, 4)
        mosaic.paste(tile, (column * 1000, row * 750))
    return mosaic


def _decode_rgb(image_file):
    return Image.open(io.BytesIO(image_file)).convert("RGB")


def _encode_image(image, file_format, **save_options):
    buffer = io.BytesIO()
    image.save(buffer, file_format, **save_options)
    return buffer.getvalue()


def _get_photo_suffix():
    """Return the suffix that separates the directories derived from each $BENCH_PHOTOS."""
    photo_directory = os.environ.get("BENCH_PHOTOS")
    return f"-{Path(photo_directory).name}" if photo_directory else ""


def _load_sample_photos():
    """Return the photos that scikit-image and scikit-learn include."""
    import skimage.data
    from sklearn.datasets import load_sample_images

    directory = Path(skimage.data.__file__).parent
    file_names = "astronaut.png chelsea.png coffee.png motorcycle_left.png rocket.jpg ihc.png"
    photos = [Image.open(directory / name).convert("RGB") for name in file_names.split()]
    return photos + [Image.fromarray(pixels) for pixels in load_sample_images().images]


def ensure_photos():
    """Return the paths of the JPEGs in $BENCH_PHOTOS, or else of 1,000 crops of sample photos.

    The crops have a median size of 500×375 and about 110 kB, and 78% of them are 4:4:4.
    """
    if photo_directory := os.environ.get("BENCH_PHOTOS"):
        paths = Path(photo_directory).rglob("*")
        return sorted(path for path in paths if path.suffix.lower() in (".jpg", ".jpeg"))

    def write_files(directory):
        rng = random.Random(0)
        sample_photos = _load_sample_photos()
        for index in range(1000):
            source = rng.choice(sample_photos)
            width, height = rng.choice([(500, 375)] * 5 + [(500, 333), (375, 500), (500, 400)])
            scale = min(source.width / width, source.height / height) * rng.uniform(0.85, 1)
            left = rng.uniform(0, source.width - width * scale)
            top = rng.uniform(0, source.height - height * scale)
            crop_box = (left, top, left + width * scale, top + height * scale)
            photo = source.resize((width, height), Image.Resampling.LANCZOS, crop_box)
            class_directory = directory / f"class{index % 10}"
            class_directory.mkdir(exist_ok=True)
            photo.save(
                class_directory / f"{index}.jpg",
                quality=rng.choice((96, 96, 97)),
                subsampling=0 if rng.random() < 0.78 else 2,  # 4:4:4 or 4:2:0
            )

    return sorted(ensure_directory("photos", write_files).rglob("*.jpg"))


def ensure_photo_directory():
    """Return a directory with PHOTO_COUNT copies of the photos, in 10 class directories."""

    def write_files(directory):
        photo_paths = ensure_photos()
        for index in range(PHOTO_COUNT):
            class_directory = directory / f"class{index % 10}"
            class_directory.mkdir(exist_ok=True)
            shutil.copy(photo_paths[index % len(photo_paths)], class_directory / f"{index}.jpg")

    return ensure_directory(f"folder{_get_photo_suffix()}", write_files)


def ensure_annotated_photo_shards():
    """Return shards of photos with a mask and 1 to 14 boxes each, as `convert` stores them."""

    def create_record(photo_path, rng):
        mask = Image.new("L", Image.open(photo_path).size)
        box_count = rng.integers(1, 15)
        corners = rng.random((box_count, 2, 2), np.float32)
        boxes = np.sort(corners, axis=1).reshape(box_count, 4)
        labels = rng.integers(1, 21, box_count)
        for box, label in zip(boxes, labels.tolist(), strict=True):
            pixel_box = box * (mask.width, mask.height, mask.width, mask.height)
            ImageDraw.Draw(mask).ellipse(pixel_box.tolist(), label)
        return {
            "image/encoded": photo_path.read_bytes(),
            MASK_KEY: _encode_image(mask, "PNG"),
            BOX_LABEL_KEY: labels,
            **dict(zip(BOX_KEYS, boxes.T.copy(), strict=True)),
        }

    def write_files(directory):
        rng = np.random.default_rng(0)
        payloads = [encode_example(create_record(path, rng)) for path in ensure_photos()[:1000]]
        with recordio.ShardedWriter(directory / "data", 8) as writer:
            for index in range(PHOTO_COUNT):
                writer.write(payloads[index % len(payloads)])

    return _list_shards(ensure_directory(f"scenes{_get_photo_suffix()}", write_files))


def ensure_document_shards(document_count=100_000):
    """Return shards of token lists. Their median length is 250, and 3% are longer than 2,048."""

    def write_files(directory):
        rng = np.random.default_rng(0)
        with recordio.ShardedWriter(directory / "data", 8, features=DOCUMENT_FEATURES) as writer:
            for _ in range(document_count // 10_000):
                lengths = rng.lognormal(5.5, 1.1, 10_000).astype(int) + 1
                offsets = np.cumsum([0, *lengths])
                tokens = rng.integers(1, 50_000, offsets[-1])
                writer.write_batch({"tokens": Ragged(tokens, offsets)})

    return _list_shards(ensure_directory(f"documents-{document_count}", write_files))


def ensure_episode_shards():
    """Return shards of RLDS episodes: 20 to 80 steps of a 128×128 JPEG, a state and an action."""

    def write_files(directory):
        rng = np.random.default_rng(0)
        frames = [
            _encode_image(Image.open(path).convert("RGB").resize((128, 128)), "JPEG", quality=90)
            for path in ensure_photos()[:200]
        ]
        with recordio.ShardedWriter(directory / "data", 8) as writer:
            for step_count in rng.integers(20, 81, 2000).tolist():
                record = {key: rng.random(step_count * 7, np.float32) for key in STEP_FEATURES}
                record["steps/image"] = [frames[i] for i in rng.integers(0, 200, step_count)]
                writer.write(encode_example(record))

    return _list_shards(ensure_directory(f"episodes{_get_photo_suffix()}", write_files))


def ensure_integer_directory(record_count):
    """Return a directory of shards whose records have one integer each."""

    def write_files(directory):
        with recordio.ShardedWriter(directory / "data", max_records=1_000_000) as writer:
            for start in range(0, record_count, 1_000_000):
                writer.write_batch({"i": np.arange(start, min(start + 1_000_000, record_count))})

    return ensure_directory(f"numbers-{record_count}", write_files)


def ensure_label_table_directory(row_count):
    """Return a directory of empty image files, with a class and a weight for each in labels.csv."""

    def write_files(directory):
        lines = ["file,label,weight\n"]
        for index in range(row_count):
            relative_path = f"{index // 1000}/{index}.jpg"
            path = directory / relative_path
            path.parent.mkdir(exist_ok=True)
            path.touch()
            lines.append(f"{relative_path},class{index % 1000},{index % 97 / 8}\n")
        (directory / "labels.csv").write_text("".join(lines))

    return ensure_directory(f"listed-{row_count}", write_files)


def get_command_input(name):
    """Return the shard paths and the record count on which commands are timed.

    The "jpeg" shards are listed 10 times, because reading them once is too fast to measure.
    """
    repeat_count = 10 if name == "jpeg" else 1
    return ensure_shards(name) * repeat_count, get_workload(name).record_count * repeat_count
