"""The stage of sample(). Each draw is a hash of its position, so the stage has no state."""

import functools
import hashlib
import reprlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from recordio.errors import UsageError
from recordio.kernels.permutation import derive_seed, hash_integers
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.job import Job
from recordio.pipeline.core.properties import StageProperties
from recordio.pipeline.core.source import UNBOUNDED, ReadOptions
from recordio.pipeline.core.stage import InputPrefix, Stage
from recordio.pipeline.indexing.determinism import check_deterministic
from recordio.types import Array, Ints


@dataclass(frozen=True, eq=False)
class Sample(Stage):
    """Draws `count` elements with replacement, with probabilities proportional to their weights."""

    parent: Stage
    cumulative_weights: Array  # one value for each element of the parent
    count: int
    seed: int

    def compute_properties(self) -> StageProperties:
        return self.parent.properties.with_elements(is_stochastic=True).with_ordering(
            is_reshuffled=True,
            is_globally_shuffled=True,
            is_stream_shuffled=False,
            has_stream_shuffled_input=False,
        )

    def get_length(self, context: ExecutionContext, epoch_key: int, limit: int = UNBOUNDED) -> int:
        return min(limit, self.count)

    def plan(
        self, context: ExecutionContext, epoch_key: int, positions: Ints, read_options: ReadOptions
    ) -> Job:
        hashes = hash_integers(derive_seed(epoch_key, "sample", self.seed), positions)
        uniform_values = (hashes >> 11) / 2**52  # the top 52 of 63 bits, as floats in [0, 1)
        total_weight = self.cumulative_weights[-1]
        input_positions = self.cumulative_weights.searchsorted(
            uniform_values * total_weight, "right"
        )
        check_deterministic(self.parent, context, epoch_key, "sample()")
        read_options = read_options._replace(is_random_access=True)
        job = self.parent.plan(context, epoch_key, input_positions, read_options)
        job.reseed(hash_integers(0, hashes))  # each draw of an element gets its own augmentations
        return job

    def get_input_prefixes(
        self, context: ExecutionContext, epoch_key: int, counts: Ints
    ) -> list[InputPrefix]:
        input_counts = np.full(len(counts), len(self.cumulative_weights))
        return [InputPrefix(self.parent, epoch_key, input_counts)]

    @functools.cached_property
    def _weights_digest(self) -> str:
        return hashlib.sha256(self.cumulative_weights.astype("<f8").data).hexdigest()[:8]

    def describe(self) -> str:
        return f"sample({self.count}, {self._weights_digest}, seed={self.seed})"

    def get_registry_key(self) -> str:
        return self.describe()


def accumulate_weights(weights: ArrayLike, element_count: int) -> Array:
    """Validate `weights`, divide them by their maximum, and return their cumulative sums."""
    requirement = (
        f"weights must be 'balanced', or a weight for each of the {element_count:,} elements, "
        "finite, not negative and not all 0"
    )
    try:
        values = np.asarray(weights, np.float64)
    except (ValueError, TypeError):
        raise UsageError(f"{requirement}; got {reprlib.repr(weights)}.") from None
    if values.shape != (element_count,):
        raise UsageError(f"{requirement}; got shape {values.shape}.")
    if not (np.isfinite(values).all() and (values >= 0).all() and values.any()):
        raise UsageError(f"{requirement}; got {reprlib.repr(values.tolist())}.")
    return np.cumsum(values / values.max())
