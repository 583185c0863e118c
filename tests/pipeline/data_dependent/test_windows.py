"""Tests of windows()."""

import numpy as np
import pytest
from support.annotated_images import assert_same_columns
from support.datasets import create_range
from support.files import write_file
from support.frames import encode_frames
from support.images import create_image
from support.paths import SHARED, needs_shared

from recordio import Dataset, FeatureList, Fixed, Image, UsageError, VarLen, encode_sequence_example

RLDS_DIRECTORY = SHARED / "corpus/octo-models_octo/bridge_dataset/1.0.0"


def write_episodes(directory, **image_options):
    """Return a dataset of episodes with 5, 0, 1 and 3 steps. "step" is the index of a step."""
    payloads = []
    for step_count in (5, 0, 1, 3):
        steps = list(range(step_count))
        frames = [create_image(step_count * 10 + step) for step in steps]
        payloads.append(encode_sequence_example({"goal": [7, 8]}, {"step": steps, "frame": frames}))
    features = {
        "goal": Fixed("int64", 2),
        "step": FeatureList("int64"),
        "frame": FeatureList(Image(8, **image_options)),
    }
    return Dataset(write_file(directory / "episodes", encode_frames(payloads)), features)


@pytest.mark.parametrize(
    ("options", "expected_steps"),
    [
        ({}, "012 123 234 012"),
        ({"stride": 2}, "012 234 012"),
        ({"pad": "start", "stride": 3}, "000 123 000 000"),
        ({"pad": "end", "stride": 2}, "012 234 444 000 012 222"),
        ({"pad": (1, 1)}, "001 012 123 234 344 000 001 012 122"),
    ],
    ids=str,
)
def test_stride_and_pad_select_the_steps(tmp_path, options, expected_steps):
    batch = write_episodes(tmp_path).windows(3, **options)[:]
    assert ["".join(map(str, steps)) for steps in batch["step"]] == expected_steps.split()
    assert (batch["goal"] == (7, 8)).all()
    assert batch["frame"].shape[1:] == (3, 8, 8, 3)
    if "pad" in options:
        distinct_step_counts = np.ptp(batch["step"], 1) + 1
        assert (batch["window_mask"].sum(1) == distinct_step_counts).all()


def test_deferred_decoding_matches_windows_of_decoded_episodes(tmp_path):
    episodes = write_episodes(tmp_path, crop="random", flip=True)
    assert_same_columns(
        episodes.windows(2, pad="both").batch(4),
        episodes.map(dict).windows(2, ["step", "frame"], pad="both").batch(4),
    )


def test_only_the_frames_of_a_window_are_decoded(tmp_path, decoded_image_indices):
    windows = write_episodes(tmp_path).windows(2).shuffle()
    assert len(windows) == 6
    assert not decoded_image_indices
    assert len(windows[3]["frame"]) == 2
    assert len(decoded_image_indices) == 2


def test_step_keys_with_different_lengths_raise(tmp_path):
    with pytest.raises(UsageError, match="'step' has 5.*'goal' has 2.*keys="):
        list(write_episodes(tmp_path).windows(2, ["step", "goal"]))


def test_windows_with_random_crops_can_be_sampled_by_weight(tmp_path):
    windows = write_episodes(tmp_path, crop="random").windows(3)
    assert windows.sample([0, 1, 0, 0])[:]["step"].tolist() == [[1, 2, 3]] * 4


def get_episode_id(element):
    return element["episode_metadata/file_path"], bytes(element["episode_metadata/episode_id"])


def is_window_at(window, episode, start):
    step_keys = [key for key in window if key.startswith("steps/")]
    return all(np.array_equal(window[key], episode[key][start : start + 3]) for key in step_keys)


@needs_shared
def test_windows_of_an_rlds_dataset_match_the_episodes():
    episodes = Dataset(RLDS_DIRECTORY, split="train")
    windows = episodes.windows(3).shuffle()
    assert len(windows) == sum(len(episode["steps/action"]) - 2 for episode in episodes)
    assert len(set(windows[:40]["episode_metadata/file_path"])) > 2
    episodes_by_id = {get_episode_id(episode): episode for episode in episodes}
    for window in windows.take(40):
        episode = episodes_by_id[get_episode_id(window)]
        assert any(is_window_at(window, episode, start) for start in range(10))


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda dataset: dataset.windows(2, pad=(2, 0)), r"pad .*size=2.*got \(2, 0\)"),
        (lambda dataset: dataset.windows(2, keys=7), "keys .*got 7"),
        (lambda dataset: list(dataset.windows(2)), "keys="),
    ],
)
def test_invalid_usage_raises(call, pattern):
    with pytest.raises(UsageError, match=rf"windows\(\): .*{pattern}"):
        call(create_range())


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_resized_images_of_mixed_sources_are_never_padded(tmp_path, on_error):
    context = {"goal": create_image(), "ids": [1]}
    payload = encode_sequence_example(context, {"frame": [create_image()] * 3})
    path = write_file(tmp_path / "episodes", encode_frames([payload] * 200))
    features = {
        "goal": Image(8, crop="random"),
        "frame": FeatureList(Image(8, like=False)),
        "ids": VarLen("int64"),
    }
    mixed = Dataset.mix([Dataset(path, features, on_error=on_error), Dataset(path, features)])
    batches = mixed.windows(2).shuffle().padded_batch(4)
    key_sets = {frozenset(batch) for _ in range(3) for batch in batches}
    assert key_sets == {frozenset({"goal", "frame", "ids", "ids_length"})}
