"""Dataset.mix(): its weights, order, length and cost."""

import re
import textwrap
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.datasets import create_range, get_flat_ids, get_ids
from support.processes import LIMIT_OPEN_FILES, run_python
from support.shards import write_numbered_shards

from recordio import Dataset, UsageError
from recordio.pipeline.stages.mix import Mix


def create_offset_range(start, count):
    return Dataset.from_arrays({"i": np.arange(start, start + count)})


def create_weighted_mix(seed=1):
    """Return a mix of ids 0 to 2, repeated, and ids 100 to 6099, with weights 1 and 3."""
    inputs = [create_range(3).repeat(), create_offset_range(100, 6000)]
    return Dataset.mix(inputs, [1, 3], seed=seed)


def test_mix_inherits_the_options_of_its_inputs():
    dataset = Dataset.mix([create_range().options(threads=1, prefetch=3), create_range()])
    assert dataset._options.threads == 1
    assert dataset._options.prefetch == 3


def test_length_needs_fewer_draw_counts_than_there_are_inputs():
    dataset = Dataset.mix([create_range(count) for count in range(5, 505)], stop="first")
    method = Mix._count_draws_before_block
    with mock.patch.object(Mix, method.__name__, autospec=True, side_effect=method) as spy:
        assert len(dataset) > 2000
    assert spy.call_count < 100
    assert len(get_flat_ids(dataset.batch(500))) == len(dataset)


@pytest.mark.parametrize("is_compressed", [False, True])
def test_mix_of_320_shards_needs_at_most_64_file_descriptors(tmp_path, is_compressed):
    for name in "abcdefgh":
        write_numbered_shards(tmp_path / name, [9] * 40, is_compressed)
    code = LIMIT_OPEN_FILES + textwrap.dedent("""
        import glob, sys, recordio
        datasets = [recordio.Dataset(directory) for directory in glob.glob(sys.argv[1] + "/*")]
        for reorder in (lambda dataset: dataset.shuffle(), lambda dataset: dataset.interleave(40)):
            mix = recordio.Dataset.mix([reorder(dataset).repeat() for dataset in datasets])
            print(sum(len(batch["i"]) for batch in mix.batch(100).take(30)))
    """)
    assert run_python(code, tmp_path).stdout.split() == ["3000"] * 2


def test_mix_preserves_the_order_of_finite_and_infinite_inputs():
    ids = get_flat_ids(create_weighted_mix().batch(50))
    assert [i for i in ids if i >= 100] == list(range(100, 6100))
    assert [i for i in ids if i < 100][:7] == [0, 1, 2, 0, 1, 2, 0]


def test_length_equals_the_element_count_of_the_epoch():
    dataset = create_weighted_mix()
    ids = get_flat_ids(dataset.batch(50))
    dataset.set_epoch(0)
    assert len(ids) == len(dataset.batch(1))


def test_mix_draws_in_proportion_to_weights():
    ids = get_flat_ids(create_weighted_mix().batch(50))
    assert abs(len(ids) - 8000) < 100


def test_order_depends_on_the_seed():
    ids = get_flat_ids(create_weighted_mix(seed=1).batch(50))
    assert get_flat_ids(create_weighted_mix(seed=2).batch(50)) != ids


def test_input_with_weight_zero_is_omitted():
    dataset = Dataset.mix([create_range(2), create_offset_range(100, 6000)], [1, 0])
    assert get_ids(dataset) == [0, 1]


@pytest.mark.parametrize("weights", [[1], [1, -1], [0, 0], [1, float("inf")]])
def test_invalid_weights_raise(weights):
    with pytest.raises(UsageError, match=rf"mix\(\): weights.*got {re.escape(repr(weights))}"):
        Dataset.mix([create_range(), create_range()], weights)


def test_mix_exhausts_all_finite_inputs():
    dataset = Dataset.mix([create_offset_range(0, 1000), create_offset_range(5000, 10)])
    assert len(dataset) == 1010
    assert sorted(get_ids(dataset)) == [*range(1000), *range(5000, 5010)]


LENGTH_AND_WEIGHT = st.tuples(st.integers(0, 1500), st.sampled_from([1e-6, 1, 2, 50]))


@settings(max_examples=40)
@given(st.lists(LENGTH_AND_WEIGHT, min_size=1, max_size=4))
def test_mix_yields_each_input_in_order(lengths_and_weights):
    lengths, weights = zip(*lengths_and_weights, strict=True)
    datasets = [create_offset_range(2000 * index, length) for index, length in enumerate(lengths)]
    ids = get_flat_ids(Dataset.mix(datasets, weights, seed=1).batch(700))
    for index, length in enumerate(lengths):
        assert [i % 2000 for i in ids if i // 2000 == index] == list(range(length))
    assert get_flat_ids(Dataset.mix(datasets, weights, seed=1).skip(1100).batch(99)) == ids[1100:]
    prefix = get_flat_ids(Dataset.mix(datasets, weights, seed=1, stop="first").batch(700))
    assert prefix == ids[: len(prefix)]


def test_remaining_inputs_keep_their_proportions():
    inputs = [
        create_offset_range(0, 5),
        create_offset_range(10_000, 9000),
        create_offset_range(20_000, 9000),
    ]
    ids = np.array(get_flat_ids(Dataset.mix(inputs, [5, 1, 3]).batch(500)))[100:4100]
    assert abs((ids >= 20_000).mean() - 0.75) < 0.02


def test_mix_ends_with_its_last_finite_input():
    inputs = [create_offset_range(100, 5), create_offset_range(200, 50), create_range(3).repeat()]
    ids = get_ids(Dataset.mix(inputs))
    assert sorted(i for i in ids if i >= 100) == [*range(100, 105), *range(200, 250)]
    assert len(ids) < 150


def test_stop_first_ends_at_the_first_exhausted_input():
    inputs = [create_offset_range(0, 1000), create_offset_range(5000, 10)]
    assert len(Dataset.mix(inputs, stop="first")) == 22


def test_state_with_another_stop_option_raises():
    inputs = [create_offset_range(0, 100), create_offset_range(500, 10)]
    state = iter(Dataset.mix(inputs)).state_dict()
    with pytest.raises(UsageError, match="stop=all"):
        iter(Dataset.mix(inputs, stop="first")).load_state_dict(state)
