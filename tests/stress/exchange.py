"""Checks that shards, checkpoints and batches are identical on two platforms.

python tests/stress/exchange.py make DIRECTORY   on one platform, and then
python tests/stress/exchange.py check DIRECTORY  on the other
"""

import json
import platform
import sys
from pathlib import Path

import numpy as np

import recordio
from recordio import Dataset, Fixed, Image

SAMPLE_IMAGES = Path(__file__).parents[2] / "sample_data/images"
FEATURES = {
    "image": Image(48, crop="random", flip=True),
    "label": Fixed("int64"),
    "filename": Fixed("bytes"),
}


def create_iterator(shard_directory):
    return iter(Dataset(shard_directory, FEATURES).shuffle(seed=1).distribute(0, 1).batch(8))


def read_remaining_columns(iterator):
    """Return the remaining batches of `iterator`, concatenated into one array for each key."""
    batches = list(iterator)
    return {
        "image": np.concatenate([batch["image"] for batch in batches]),
        "label": np.concatenate([batch["label"] for batch in batches]),
        "filename": np.array([name for batch in batches for name in batch["filename"]]),
    }


def write_reference_files(directory):
    """Write shards, a checkpoint after their first batch, and the batches that follow it."""
    recordio.convert_images(SAMPLE_IMAGES, directory / "shards", shards=3)
    iterator = create_iterator(directory / "shards")
    next(iterator)
    (directory / "state.json").write_text(json.dumps(iterator.state_dict()))
    np.savez(directory / "remaining.npz", **read_remaining_columns(iterator))


def check_reference_files(directory):
    """Check that resuming and converting on this platform reproduce the reference files."""
    assert recordio.validate(directory / "shards", deep=True)["ok"]

    state = json.loads((directory / "state.json").read_text())
    columns = read_remaining_columns(create_iterator(directory / "shards").load_state_dict(state))
    expected_columns = np.load(directory / "remaining.npz")
    for key, column in columns.items():
        np.testing.assert_array_equal(column, expected_columns[key], key)

    recordio.convert_images(SAMPLE_IMAGES, directory / "reconverted", shards=3, overwrite=True)
    for expected_path in (directory / "shards").iterdir():
        actual_path = directory / "reconverted" / expected_path.name
        assert actual_path.read_bytes() == expected_path.read_bytes(), expected_path.name

    print(
        f"{platform.system()} on {platform.machine()} converts to identical bytes, and resumes "
        f"with the same {len(columns['label'])} records."
    )


SUBCOMMANDS = {"make": write_reference_files, "check": check_reference_files}

if __name__ == "__main__":
    SUBCOMMANDS[sys.argv[1]](Path(sys.argv[2]))
