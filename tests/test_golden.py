"""Backward compatibility with the files in golden/, which released versions wrote.

Those files are never regenerated, so their names and keys keep their original spelling.
"""

import json

import numpy as np
import pytest
from support.golden_pipelines import (
    PIPELINES,
    RECORD_PIPELINES,
    V1,
    hash_elements,
    iterate_rank,
)

import recordio
from recordio import Dataset, Fixed, Image
from recordio.kernels.images.crop_geometry import (
    CROP_BOTTOM,
    CROP_LEFT,
    IS_FLIPPED,
    OFFSET_X,
    OFFSET_Y,
)
from recordio.kernels.permutation import derive_seed, permute_positions

# The pipelines whose states are in checkpoints.json.
CHECKPOINTED_PIPELINES = {
    "global": lambda source: source.shuffle(seed=1).repeat(2).batch(8),
    "stream": lambda source: (
        source.shuffle_shards(2).interleave(2).shuffle(9, 3).distribute(1, 3).batch(4)
    ),
    "mixed": lambda source: Dataset.mix([source.take(5).repeat(), source], [1, 4], 5).batch(16),
}


def load_golden_json(file_name):
    return json.loads((V1 / file_name).read_text())


def open_shuffled_ids():
    return Dataset(V1 / "plain", {"i": Fixed("int64")}).shuffle(seed=1)


def is_selected(record):
    return record["i"] % 3


def create_document(record):
    return {"t": np.full(1 + record["i"] % 5, record["i"] + 1)}


# A checkpoint stores the names of the pipeline's functions.
is_selected.__name__ = is_selected.__qualname__ = "kept"
create_document.__name__ = create_document.__qualname__ = "doc"


@pytest.mark.parametrize("directory_name", ["plain", "gzip"])
def test_released_shards_manifest_and_index_are_read(directory_name, monkeypatch):
    assert recordio.validate(V1 / directory_name, deep=True)["ok"]
    if directory_name == "plain":  # a scan must fail, to prove that the index is used
        monkeypatch.setattr("recordio.shards.shard.scan_frames", None)
    dataset = Dataset(V1 / directory_name)
    batch = dataset[:]
    assert dataset.class_names == ["even", "odd"]
    assert batch["i"].tolist() == [*range(0, 40, 2), *range(1, 40, 2)]
    assert batch["i"].dtype == np.int32
    assert (batch["matrix"][:, 0, 0] == batch["i"] / 3).all()
    assert batch["raw"].shape == (40, 2)
    assert batch["words"][1] == [b"w", b"w"]


@pytest.mark.parametrize("name", CHECKPOINTED_PIPELINES)
def test_released_checkpoint_resumes(name):
    golden = load_golden_json("checkpoints.json")[name]
    dataset = CHECKPOINTED_PIPELINES[name](Dataset(V1 / "plain"))
    batches = iter(dataset).load_state_dict(golden["state"])
    assert [batch["i"].tolist() for batch in batches] == golden["rest"]


def test_permutation_is_unchanged():
    positions = permute_positions(derive_seed(0, "golden"), 10**8 + 7, np.arange(5))
    assert positions.tolist() == load_golden_json("checkpoints.json")["permutation"]


def test_random_crop_is_unchanged():
    sizes, seeds = np.array([[375, 500]]), np.array([12345])
    [crop] = Image(224, crop="random").compute_crop_parameters(sizes, seeds)
    box = crop[CROP_LEFT : CROP_BOTTOM + 1]
    assert box.tolist() == load_golden_json("checkpoints.json")["crop"]


def test_shift_crop_is_unchanged():
    sizes, seeds = np.array([[32, 32]] * 3), np.arange(3)
    crops = Image(32, crop="shift", flip=True).compute_crop_parameters(sizes, seeds)
    shifts = crops[:, [OFFSET_X, OFFSET_Y, IS_FLIPPED]]
    assert shifts.tolist() == load_golden_json("lanes.json")["shift"]


def test_checkpoint_of_round_robin_mix_resumes_and_saves_again():
    golden = load_golden_json("mix-in-turns.json")
    stream = Dataset(V1 / "gzip").shuffle_shards(1).shuffle(5, 2)
    dataset = Dataset.mix([stream, stream.repeat()], [2, 1], 3).distribute(1, 2).batch(4)
    new_state = iter(dataset).load_state_dict(golden["state"]).state_dict()
    batches = iter(dataset).load_state_dict(new_state)
    assert [batch["i"].tolist() for batch in batches] == golden["rest"]


def test_checkpoint_of_round_robin_infinite_filter_resumes():
    golden = load_golden_json("filter-in-turns.json")
    dataset = open_shuffled_ids().filter(is_selected).repeat().distribute(1, 2).batch(4)
    batches = iter(dataset).load_state_dict(golden["state"])
    assert [next(batches)["i"].tolist() for _ in golden["next"]] == golden["next"]


def test_checkpoints_of_segmented_ranks_resume():
    golden = load_golden_json("lanes.json")
    documents = open_shuffled_ids().repeat().map(create_document)
    dataset = documents.pack({"t": 8}, window=10).distribute(1, 3).batch(2)
    batches = iter(dataset).load_state_dict(golden["states"])
    assert next(batches)["t"].tolist() == golden["next"]


STAGE_STATES = load_golden_json("stages.json")


# The released rows of the excluded pipeline were mostly padding. Only a saved state reproduces them.
@pytest.mark.parametrize("name", [name for name in PIPELINES if name != "pack of filtered repeats"])
def test_seed_reproduces_the_released_first_elements(name):
    dataset = PIPELINES[name]()
    dataset.set_epoch(1)
    assert hash_elements(dataset, 5) == STAGE_STATES[name]["first"]


@pytest.mark.parametrize("name", PIPELINES)
def test_released_state_resumes_and_saves_again(name):
    golden = STAGE_STATES[name]
    first_iterator = iter(PIPELINES[name]()).load_state_dict(golden["state"])
    first_hash = hash_elements(first_iterator, 1)
    second_iterator = iter(PIPELINES[name]()).load_state_dict(first_iterator.state_dict())
    assert f"{first_hash} {hash_elements(second_iterator, 59)}" == golden["rest"]


@pytest.mark.parametrize("name", RECORD_PIPELINES)
def test_released_states_of_ranks_resume_on_any_world_size(name):
    golden = STAGE_STATES[name]
    iterator = iterate_rank(name, 1, 2, 2).load_state_dict(golden["states_of_2_ranks"][1])
    assert hash_elements(iterator, 20) == golden["rest_of_rank_1_of_2"]
    for rank in range(3):
        iterator = iterate_rank(name, rank, 3, 1).load_state_dict(golden["states_of_2_ranks"])
        assert hash_elements(iterator, 2) == golden["next_of_3_ranks"][rank]
    # These states were saved after a change of world size, so they have the key "origin".
    iterator = iterate_rank(name, 2, 3, 1).load_state_dict(golden["states_of_3_ranks"][2])
    assert hash_elements(iterator, 20) == golden["rest_of_rank_2_of_3"]
