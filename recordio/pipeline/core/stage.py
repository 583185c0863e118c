"""The interface that every transformation implements.

A dataset is a pipeline of stages, which do not touch data. A stage computes the length of an
epoch (`get_length`), and the job that produces the elements at some positions of that epoch
(`plan`). Most stages plan by mapping their positions to positions of their parent.

Stages are frozen dataclasses, shared between threads and processes. A stage stores its mutable
planning state in an object that it gets from `ExecutionContext.get_state`.

An `epoch_key` is a hash that identifies one epoch and seeds all of its random choices. A stage that
shuffles or repeats derives its parent's key from its own.

Checkpoints store the result of `describe()`, and depend on the arguments of `derive_seed`. Never
change either for a released transformation.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from enum import Flag, auto
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias, final

import numpy as np

from recordio.errors import UsageError
from recordio.features.class_names import merge_class_names
from recordio.kernels.permutation import derive_seed
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.job import Job, RowSelection
from recordio.pipeline.core.properties import StageProperties
from recordio.pipeline.core.source import UNBOUNDED, ReadOptions, Source
from recordio.types import Ints

# The part of an epoch that all ranks together have consumed, as nested lists of counts. None is the
# start of the epoch. Checkpoints store it as "origin".
ResumeCursor: TypeAlias = Any


class DistributedConfig(NamedTuple):
    """The settings that may differ between saving and loading a state. Stored as "world"."""

    world_size: int
    batch_size: int | None  # for each rank


class InputPrefix(NamedTuple):
    """The leading elements of one epoch of an input that some prefixes of a stage depend on.

    `counts` has a number of input elements for each of the `rows` of the stage's own counts.
    """

    stage: Stage
    epoch_key: int
    counts: Ints
    rows: RowSelection = slice(None)


class Transformation(Flag):
    """The transformations that `Dataset` may insert earlier than they were called."""

    NONE = 0
    SHARD_ORDER = auto()  # shuffle_shards() and interleave()
    GLOBAL_SHUFFLE = auto()
    BUFFER_SHUFFLE = auto()
    FILTER = auto()
    REGROUP = auto()  # flat_map(), unbatch(), windows(), pack() and bucket_by_length()
    CACHE = auto()


class Stage(ABC):
    """One step of a pipeline. A subclass is a frozen dataclass that defines `plan` and `describe`.

    By default a stage has the length and properties of its parent, and allows no optimization that
    would change how a pipeline is ordered or sharded.
    """

    parent: Stage
    properties: StageProperties  # the result of `compute_properties`

    def __post_init__(self) -> None:
        object.__setattr__(self, "properties", self.compute_properties())

    # Elements

    @abstractmethod
    def plan(
        self, context: ExecutionContext, epoch_key: int, positions: Ints, read_options: ReadOptions
    ) -> Job:
        """Return the job for the elements at `positions`. There is at least one, and all exist."""

    def get_length(self, context: ExecutionContext, epoch_key: int, limit: int = UNBOUNDED) -> int:
        """Return the length of the epoch, or `limit` if that is less. Reads no more than needed.

        A limit of exactly UNBOUNDED means "no limit", so pass it on without subtracting from it.
        """
        return self.parent.get_length(context, epoch_key, limit)

    def compute_properties(self) -> StageProperties:
        return self.parent.properties

    def get_class_names(self) -> list[str] | None:
        return self.parent.get_class_names()

    def estimate_period(self, context: ExecutionContext, epoch_key: int) -> int:
        """Return the approximate number of elements for one epoch of the sources."""
        if self.properties.cardinality.is_repeated:
            return self.parent.estimate_period(context, epoch_key)
        return self.get_length(context, epoch_key)

    # Identity

    @abstractmethod
    def describe(self) -> str:
        """Return the method and its arguments. A checkpoint loads only if these texts match."""

    def describe_for_repr(self) -> str:
        """Like `describe`, but with the arguments that a checkpoint allows to change."""
        return self.describe()

    def get_registry_key(self) -> str | None:
        """Return this stage's part of the pipeline's key in the epoch registry, if it has one."""
        return type(self).__name__

    # Dependencies on the inputs

    def get_inputs(self) -> tuple[Stage, ...]:
        return (self.parent,)

    def get_input_prefixes(
        self, context: ExecutionContext, epoch_key: int, counts: Ints
    ) -> list[InputPrefix]:
        """Return what the first `count` elements depend on, for each of the sorted `counts`.

        The result must be the same on every rank, and must not depend on prefetching.
        """
        return [InputPrefix(self.parent, epoch_key, counts)]

    def is_deterministic(self, context: ExecutionContext) -> bool:
        """Return False if a user's function was seen to select other positions when run again."""
        return all(stage.is_deterministic(context) for stage in self.get_inputs())

    # Reordering and sharding

    # The transformations that may be inserted before this stage when they are called after it.
    commutes_with: ClassVar[Transformation] = Transformation.NONE

    @property
    def supports_segments(self) -> bool:
        """Whether a copy of this stage may process each segment of an infinite input separately."""
        return False

    def copy_for_segment(self, parent: Stage) -> Stage:
        """Return this stage with the finite input `parent`. Requires `supports_segments`."""
        return self.with_fields(parent=parent)

    def map_position_to_input(self, position: int) -> int | None:
        """Return the parent's position once this stage has yielded `position` elements.

        Return None unless the stage consumes one epoch of its parent in order, at a fixed rate.
        """
        return None

    def get_cursor(self, context: ExecutionContext, epoch_key: int, position: int) -> ResumeCursor:
        """Return the cursor after `position` elements, for a stage that follows distribute()."""
        input_position = self.map_position_to_input(position)
        if input_position is None:
            raise UsageError(
                f"load_state_dict(): {self.describe()} after distribute() can be resumed only with "
                "the world size and batch size that saved the state."
            )
        return self.parent.get_cursor(context, epoch_key, input_position)

    def resume_from(self, cursor: ResumeCursor, config: DistributedConfig) -> Stage:
        """Return the stage that yields the rest of an epoch after `cursor`, under `config`."""
        return self.with_fields(parent=self.parent.resume_from(cursor, config))

    # Helpers

    @final
    def with_fields(self, **changes: object) -> Self:
        return replace(self, **changes)  # type: ignore[type-var]

    @final
    def list_stages(self) -> list[Stage]:
        """Return the stages from the source, or from the last multi-input stage, to this one."""
        if isinstance(self, SourceStage | MultiInputStage):
            return [self]
        return [*self.parent.list_stages(), self]

    @final
    def plan_round(
        self, context: ExecutionContext, epoch_key: int, positions: Ints, read_options: ReadOptions
    ) -> Job:
        """Plan `positions` as one complete round. Code that runs a pipeline calls this method."""
        job = self.plan(context, epoch_key, positions, read_options)
        context.finish_round()
        return job

    @final
    def reserve_records(
        self, context: ExecutionContext, epoch_key: int, positions: Ints, read_options: ReadOptions
    ) -> None:
        """Retain the streamed records of these elements in memory until the next round."""
        self.plan(context, epoch_key, positions, read_options._replace(is_reservation=True))


class SelectingStage(Stage):
    """A stage whose choice of positions depends on the data, so that checkpoints must verify it."""

    @abstractmethod
    def hash_selection(
        self, context: ExecutionContext, epoch_key: int, counts: Ints
    ) -> tuple[Ints, list[InputPrefix]]:
        """Return a checksum of this stage's own choices for each of `counts`, and the result of
        `get_input_prefixes`."""


class SourceStage(SelectingStage):
    """The first stage of a pipeline. It has no `parent`."""

    source: Source

    @property
    @abstractmethod
    def is_in_stored_order(self) -> bool:
        """Whether the stage yields all records of the source, in their stored order."""

    @abstractmethod
    def with_stride(self, start: int, stride: int) -> SourceStage:
        """Return the stage that uses only every `stride`-th stored record from `start` on."""

    def get_class_names(self) -> list[str] | None:
        return self.source.class_names

    def get_inputs(self) -> tuple[Stage, ...]:
        return ()

    def get_input_prefixes(
        self, context: ExecutionContext, epoch_key: int, counts: Ints
    ) -> list[InputPrefix]:
        return []


class DistributingStage(Stage):
    """The stage that divides an epoch among ranks."""

    @abstractmethod
    def has_padding(self, context: ExecutionContext, epoch_key: int) -> bool:
        """Return whether any rank may receive padding elements in this epoch."""


@dataclass(frozen=True, eq=False)
class MultiInputStage(Stage):
    """A stage that takes its elements from several pipelines. It has no `parent`."""

    inputs: tuple[Stage, ...]
    explicit_class_names: list[str] | None = field(default=None, kw_only=True)

    method_name: ClassVar[str]

    @abstractmethod
    def get_length(
        self, context: ExecutionContext, epoch_key: int, limit: int = UNBOUNDED
    ) -> int: ...

    @abstractmethod
    def get_input_prefixes(
        self, context: ExecutionContext, epoch_key: int, counts: Ints
    ) -> list[InputPrefix]: ...

    def compute_properties(self) -> StageProperties:
        return StageProperties.combine([stage.properties for stage in self.inputs])

    def get_inputs(self) -> tuple[Stage, ...]:
        return self.inputs

    def get_input_epoch_key(self, epoch_key: int, index: int) -> int:
        """Return the key for input `index`, so that a dataset used twice gets other seeds."""
        return derive_seed(epoch_key, "input", index)

    def create_input_prefix(self, epoch_key: int, index: int, counts: Ints) -> InputPrefix:
        """Return the prefix of input `index`, without the rows whose count is 0."""
        rows = np.flatnonzero(counts)
        input_key = self.get_input_epoch_key(epoch_key, index)
        return InputPrefix(self.inputs[index], input_key, counts[rows], rows)

    def describe_inputs(self) -> list[str]:
        return [".".join(stage.describe() for stage in root.list_stages()) for root in self.inputs]

    def estimate_period(self, context: ExecutionContext, epoch_key: int) -> int:
        return sum(
            stage.estimate_period(context, self.get_input_epoch_key(epoch_key, index))
            for index, stage in enumerate(self.inputs)
        )

    def get_class_names(self) -> list[str] | None:
        """Return the explicit class names, or else those that all inputs agree on."""
        if self.explicit_class_names is not None:
            return self.explicit_class_names
        names_by_input = (
            (f"dataset {index}", stage.get_class_names()) for index, stage in enumerate(self.inputs)
        )
        advice = (
            f"Renumber their labels with map(), then pass the new list to {self.method_name}() as "
            "class_names=."
        )
        return merge_class_names(names_by_input, advice)
