"""The pipelines whose states are stored in golden/v1/stages.json: at least one for each stage."""

import hashlib
import itertools

import numpy as np

from recordio import Dataset, Fixed, Image
from support.paths import ROOT, SAMPLE_DATA

V1 = ROOT / "tests/golden/v1"


def open_records(name="plain", **options):
    return Dataset(V1 / name, {"i": Fixed("int64"), "label": Fixed("int64")}, **options)


def open_range(start, stop):
    indices = np.arange(start, stop)
    return Dataset.from_arrays({"i": indices, "label": indices % 2})


def open_crops():
    return Dataset(SAMPLE_DATA / "tensorflow", {"image": Image(8, crop="random", flip=True)})


def is_selected(record):
    return record["i"] % 3


def add_tokens(record):
    return {"i": record["i"], "tokens": np.arange(1 + record["i"] % 5) + record["i"]}


def add_noise(record, rng):
    return {"i": record["i"], "noise": rng.integers(1000)}


def duplicate_record(record):
    return [{"i": record["i"], "copy": index} for index in range(record["i"] % 3)]


def open_documents():
    return open_records().shuffle().map(add_tokens)


def mix_ranges():
    return Dataset.mix([open_range(0, 90), open_range(100, 120), open_range(200, 260)], seed=2)


def pack_filtered_repeats():
    documents = open_records().shuffle().repeat().filter(is_selected).map(add_tokens)
    return documents.pack({"tokens": 32})


# Each of these has stored states for one process and for several ranks. The names are keys of
# stages.json.
RECORD_PIPELINES = {
    "interleave": lambda: open_records("gzip").shuffle_shards(seed=4).interleave(2, 3),
    "shuffle once": lambda: open_records().shuffle(reshuffle=False),
    "buffer shuffle": lambda: open_records().shuffle(7).repeat(2),
    "take and skip": lambda: open_records().shuffle().skip(3).take(30),
    "shard": lambda: open_records().shard(2, 1).shuffle_shards().repeat(3),
    "select": lambda: open_records().select([5, 1, 5, *range(39, 9, -1)]).map(add_noise),
    "split": lambda: open_records().split({"a": 0.8, "b": 0.2}, stratify="label")["a"].shuffle(),
    "sample": lambda: open_records().sample(count=50),
    "one_hot": lambda: open_records().shuffle().one_hot(classes=2),
    "skip errors": lambda: open_records("gzip", on_error="skip").shuffle(5),
    "filter": lambda: open_records().filter(is_selected).shuffle().repeat(2),
    "filter after rng": lambda: open_records().map(add_noise).filter(lambda row: row["noise"] > 200),
    "infinite filter": lambda: open_records().shuffle().repeat().filter(is_selected),
    "flat_map": lambda: open_records().shuffle().flat_map(duplicate_record),
    "infinite flat_map": lambda: open_records().flat_map(duplicate_record).shuffle(4).repeat(),
    "unbatch": lambda: open_records().shuffle().batch(7).unbatch(),
    "windows": lambda: open_documents().windows(2, "tokens", pad="end"),
    "pack": lambda: open_documents().pack({"tokens": 4}, too_long="split", window=9),
    "infinite pack": lambda: open_documents().repeat().pack({"tokens": 8}, window=9),
    "pack of filtered repeats": pack_filtered_repeats,
    "cache": lambda: open_records().shuffle().map(add_noise).cache().shuffle(),
    "cache of crops": lambda: open_crops().cache().shuffle(),
    "mix": mix_ranges,
    "repeated mix": lambda: mix_ranges().filter(is_selected).repeat(),
    "infinite mix": lambda: Dataset.mix([open_records().repeat(), open_range(50, 55).repeat()]),
    "mix of one finite input": lambda: Dataset.mix([open_records(), open_range(50, 55).repeat()]),
    "concatenate": lambda: Dataset.concatenate([open_records().shuffle(), open_range(50, 60)]),
    "zip": lambda: Dataset.zip({"a": open_records().shuffle(), "b": open_range(0, 40).shuffle(3, 1)}),
    "from_images": lambda: Dataset.from_images(SAMPLE_DATA / "images", Image(8)).shuffle(),
    "from_files": lambda: Dataset.from_files(SAMPLE_DATA / "images/*/*.jpg").shuffle(),
    "from_lines": lambda: Dataset.from_lines(SAMPLE_DATA / "labels.txt").shuffle(),
    "from_npy": lambda: Dataset.from_npy(V1 / "rows.npy").shuffle(),
}  # fmt: skip
BATCH_PIPELINES = {
    "padded_batch": lambda: open_documents().padded_batch(3, True, length={"tokens": 4}, cut=True),
    "bucket": lambda: open_documents().bucket_by_length("tokens", [3], [4, 2]),
    "bucket on ranks": lambda: open_documents().bucket_by_length("tokens", [3], 2).distribute(1, 2),
    "infinite bucket on ranks": lambda: (
        open_documents().repeat().bucket_by_length("tokens", [3], 2, True).distribute(1, 2)
    ),
}
PIPELINES = RECORD_PIPELINES | BATCH_PIPELINES


def hash_element(element):
    """Return a short hash of the keys and values of `element`."""

    def convert_to_lists(value):
        if isinstance(value, dict):
            return sorted((key, convert_to_lists(item)) for key, item in value.items())
        return np.asarray(value).tolist()

    return hashlib.sha256(repr(convert_to_lists(element)).encode()).hexdigest()[:6]


def hash_elements(iterator, max_count=60):
    """Return the hashes of the next `max_count` elements of `iterator`, as one string."""
    return " ".join(map(hash_element, itertools.islice(iterator, max_count)))


def iterate_rank(name, rank, world_size, batch_size):
    """Return an iterator over epoch 1 of a rank's batches of `RECORD_PIPELINES[name]`."""
    dataset = RECORD_PIPELINES[name]().distribute(rank, world_size).batch(batch_size)
    dataset.set_epoch(1)
    return iter(dataset)
