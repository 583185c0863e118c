"""Rejects uses of a dataset that would run without error, but train on the wrong records."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from recordio.errors import UsageError
from recordio.pipeline.core.stage import Stage
from recordio.pipeline.core.traversal import iterate_stages
from recordio.pipeline.distributed.distribute import Distribute, find_distribute_stage
from recordio.pipeline.distributed.rank_detection import detect_distributed_framework
from recordio.pipeline.execution.epochs import EPOCH_REGISTRY, EpochCounter

# The probability that this many random positions are ascending is 1 in 500 million.
_SAMPLED_POSITION_COUNT = 12


def check_not_leaking_split(
    root: Stage, counter: EpochCounter, method_name: str, count: int
) -> None:
    """Record a call of take() or skip(), and raise if the two split a reshuffled dataset.

    A take() that is much shorter than the skip() only previews the data, and is allowed.
    """
    counts = EPOCH_REGISTRY.get_slice_counts(counter)
    if root.properties.ordering.is_reshuffled:
        take_counts = {count} if method_name == "take" else counts["take"]
        skip_counts = {count} if method_name == "skip" else counts["skip"]
        for take_count, skip_count in itertools.product(take_counts, skip_counts):
            if root.properties.elements.is_batched:
                is_split = 0 < take_count == skip_count
            else:
                is_split = skip_count / 2 < take_count <= skip_count
            if is_split:
                raise UsageError(
                    "this dataset is reshuffled in each epoch, so records would leak between "
                    f"take({take_count}) and skip({skip_count}). Before shuffle(), write "
                    ".split({'train': 0.9, 'val': 0.1})."
                )
    counts[method_name].add(count)


def check_fixed_order(root: Stage, example: str) -> None:
    """Raise unless each position identifies one distinct element. `example` is a valid call."""
    properties = root.properties
    if (
        properties.distribution.is_distributed
        or properties.cardinality.is_repeated
        or not properties.cardinality.has_constant_length
        or properties.ordering.is_reshuffled
    ):
        raise UsageError(
            "the dataset must yield each element once, in the same order in every epoch. "
            f"Call it first: {example}."
        )


def check_zip_seeds(inputs: Sequence[Stage], counters: Sequence[EpochCounter]) -> None:
    """Raise if several inputs are shuffled with no `seed=`, so that the pairs are ambiguous."""
    unseeded_indices = [
        index
        for index, (root, counter) in enumerate(zip(inputs, counters, strict=True))
        if not counter.scope and any(map(_is_shuffled, iterate_stages(root)))
    ]
    if len(unseeded_indices) > 1:
        raise UsageError(
            f"datasets {unseeded_indices[0]} and {unseeded_indices[1]} are both shuffled without "
            "seed=. Pass equal seeds to keep the pairs, or different seeds to draw random pairs."
        )


def _is_shuffled(stage: Stage) -> bool:
    ordering = stage.properties.ordering
    return ordering.is_reshuffled or ordering.is_globally_shuffled or ordering.is_stream_shuffled


def check_torch_sampling(root: Stage, counter: EpochCounter, keys: slice | ArrayLike) -> None:
    """Check a fetch of `keys` by PyTorch's DataLoader, which indexes and so starts no epoch.

    Raise if the pipeline should be reshuffled, but neither the sampler nor set_epoch() does that.
    """
    positions = counter.sampled_positions
    if len(positions) < _SAMPLED_POSITION_COUNT:
        check_not_sharded_twice(root)
        missing_count = _SAMPLED_POSITION_COUNT - len(positions)
        positions += np.array(keys, object).ravel()[:missing_count].tolist()
    needs_reshuffle = root.properties.ordering.is_reshuffled and not counter.is_explicit
    if not needs_reshuffle or len(positions) < _SAMPLED_POSITION_COUNT:
        return
    pairs = itertools.pairwise(positions)
    # A return to the first position is the start of the sampler's next epoch.
    is_sequential = all(later > earlier or later == positions[0] for earlier, later in pairs)
    if is_sequential:
        raise UsageError(
            "PyTorch's DataLoader reads by index, so the order of this dataset's shuffle() would "
            "never change. Use recordio.torch.DataLoader(dataset), or pass shuffle=True. For one "
            "fixed order, write shuffle(reshuffle=False)."
        )


def check_not_sharded_twice(root: Stage) -> None:
    """Raise if both distribute() and a framework's sampler divide the dataset among ranks."""
    stage = find_distribute_stage(root)
    if stage and stage.world_size > 1 and (framework := detect_distributed_framework()):
        raise UsageError(
            f"{framework} splits PyTorch's DataLoader among ranks, and distribute() has split this "
            "dataset already. Use recordio.torch.DataLoader(dataset), or remove distribute()."
        )


def check_ranks_get_different_batches(root: Stage) -> None:
    """Raise if a reshuffled pipeline is not distributed, although a framework runs several ranks.

    Frameworks do not shard `recordio.torch.DataLoader`, as they do PyTorch's.
    """
    distribution = root.properties.distribution
    is_sharded = distribution.is_distributed or distribution.is_partition
    if root.properties.ordering.is_reshuffled and not is_sharded:
        if framework := detect_distributed_framework():
            raise UsageError(
                f"Under {framework}, every rank would get the same batches. Write "
                ".distribute().batch(...) or, if each rank has its own data, .distribute(0, 1)."
            )


def check_seed_precedes_distribute(stage: Distribute) -> None:
    """Raise if a shuffle after distribute() has a seed, which may then differ between ranks."""
    if stage.has_late_seed and stage.world_size > 1:
        raise UsageError(
            "All ranks share one shuffle, so a seed= after distribute() that differs between ranks "
            "would omit records. Write .shuffle(seed=...).distribute(), with one seed for all "
            "ranks."
        )


if TYPE_CHECKING:
    static_only = staticmethod
else:

    class static_only(staticmethod):
        """A static method that raises if called on an instance: `a.mix([b])` would omit `a`."""

        def __get__(self, instance, owner=None):
            def reject_call(*args, **kwargs):
                raise UsageError(
                    f"{self.__name__}(): this is a static method. Put every dataset in the list: "
                    f"Dataset.{self.__name__}([a, b])."
                )

            return self.__func__ if instance is None else reject_call
