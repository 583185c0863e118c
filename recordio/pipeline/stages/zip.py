"""The stage and job of zip()."""

import functools
from dataclasses import dataclass

import numpy as np

from recordio.errors import DataError
from recordio.kernels.permutation import derive_seed, hash_integers
from recordio.pipeline.core.execution_context import ExecutionContext
from recordio.pipeline.core.job import Job, Lookahead, RowSelection
from recordio.pipeline.core.properties import StageProperties
from recordio.pipeline.core.results import Result, ZippedResults
from recordio.pipeline.core.source import UNBOUNDED, ReadOptions
from recordio.pipeline.core.stage import InputPrefix, MultiInputStage
from recordio.pipeline.core.traversal import iterate_stages
from recordio.types import Ints


@dataclass
class _ZipJob(Job):
    """Combines equally long `jobs` row by row. A row is skipped if it is skipped in any job."""

    jobs: list[Job]
    stage: "Zip"

    def __len__(self) -> int:
        return len(self.jobs[0])

    def select_rows(self, rows: RowSelection) -> Job:
        return _ZipJob([job.select_rows(rows) for job in self.jobs], self.stage)

    def execute(self, context: ExecutionContext) -> Result:
        results = [job.execute(context) for job in self.jobs]
        self.stage.check_alignment()
        masks = [result.skipped_mask for result in results if result.skipped_mask is not None]
        skipped_mask = np.logical_or.reduce(masks) if masks else None
        return ZippedResults(results, self.stage.names, skipped_mask)

    def get_seeds(self) -> Ints:
        seeds = self.jobs[0].get_seeds()
        for job in self.jobs[1:]:
            seeds = hash_integers(0, seeds) ^ job.get_seeds()
        return seeds

    def reseed(self, seeds: Ints) -> None:
        for job in self.jobs:
            job.reseed(seeds)

    def describe_origin(self) -> str:
        return " zipped with ".join(job.describe_origin() for job in self.jobs)

    def get_input_bytes(self) -> int:
        return sum(job.get_input_bytes() for job in self.jobs)

    def get_lookahead(self, context: ExecutionContext) -> Lookahead:
        return max(job.get_lookahead(context) for job in self.jobs)


@dataclass(frozen=True, eq=False)
class Zip(MultiInputStage):
    """Yields a tuple, or with `names` a dict, of one element per input, until any input ends."""

    names: tuple[str, ...] | None

    method_name = "zip"

    def compute_properties(self) -> StageProperties:
        is_infinite = all(stage.properties.cardinality.is_infinite for stage in self.inputs)
        formats = [stage.properties.elements for stage in self.inputs]
        batch_depth = min(elements.batch_depth for elements in formats)
        record_count = sum(elements.records_per_element for elements in formats)
        properties = super().compute_properties().with_cardinality(is_infinite=is_infinite)
        return properties.with_elements(
            is_mapped=True,
            batch_depth=batch_depth,
            records_per_element=record_count if batch_depth else 1,
        )

    def get_input_epoch_key(self, epoch_key: int, index: int) -> int:
        """Return the same key for all inputs, so that equal shuffles have the same order."""
        return epoch_key

    def get_length(self, context: ExecutionContext, epoch_key: int, limit: int = UNBOUNDED) -> int:
        # Finite inputs come first, since their lengths limit the scan of the infinite ones.
        inputs = sorted(self.inputs, key=lambda stage: stage.properties.cardinality.is_infinite)
        for stage in inputs:
            limit = stage.get_length(context, epoch_key, limit)
        return limit

    def estimate_period(self, context: ExecutionContext, epoch_key: int) -> int:
        if not self.properties.cardinality.is_repeated:
            return self.get_length(context, epoch_key)
        return max(stage.estimate_period(context, epoch_key) for stage in self.inputs)

    def plan(
        self, context: ExecutionContext, epoch_key: int, positions: Ints, read_options: ReadOptions
    ) -> Job:
        jobs = [stage.plan(context, epoch_key, positions, read_options) for stage in self.inputs]
        for index in self._duplicate_inputs:
            jobs[index].reseed(np.full(len(positions), derive_seed("zip", index)))
        return _ZipJob(jobs, self)

    @functools.cached_property
    def _duplicate_inputs(self) -> list[int]:
        """The indices of the inputs that would repeat the random crops of an earlier input."""
        duplicate_indices = []
        signatures = []
        for index, root in enumerate(self.inputs):
            sources = root.properties.sources
            if any(source.has_random_features for source in sources):
                stage_keys = [
                    (stage.get_registry_key(), stage.describe()) for stage in iterate_stages(root)
                ]
                signature = stage_keys, [source.features for source in sources]
                if signature in signatures:
                    duplicate_indices.append(index)
                signatures.append(signature)
        return duplicate_indices

    @functools.cached_property
    def _skipping_inputs(self) -> list[tuple[int, StageProperties]]:
        """The index and properties of each input that has on_error="skip"."""
        return [
            (index, stage.properties)
            for index, stage in enumerate(self.inputs)
            if stage.properties.skips_errors
        ]

    def check_alignment(self) -> None:
        """Raise if on_error="skip" has shifted the elements of an input to other positions."""
        for index, properties in self._skipping_inputs:
            # These stages remove the placeholder that would occupy a skipped record's position.
            drops_records = (
                properties.elements.is_batched or properties.cardinality.is_data_dependent
            )
            for source in properties.sources:
                if ranges := source.get_shifting_ranges():
                    raise DataError(
                        f"zip(): can't keep dataset {index} aligned with the others, because a "
                        "corrupt range contained an unknown number of records. Restore the file, "
                        "or repair it and match the records by a key.",
                        *ranges[0].location,
                        "alignment",
                    )
                if source.skipped_location and drops_records:
                    raise DataError(
                        f"zip(): can't keep dataset {index} aligned with the others, because a "
                        "corrupt record was dropped from it. Call zip() before batch(), filter() "
                        "and similar transformations, so that the entire tuple is skipped.",
                        *source.skipped_location,
                        "alignment",
                    )

    def get_input_prefixes(
        self, context: ExecutionContext, epoch_key: int, counts: Ints
    ) -> list[InputPrefix]:
        return [InputPrefix(stage, epoch_key, counts) for stage in self.inputs]

    def get_class_names(self) -> list[str] | None:
        """Return the inputs' class names, or None if they differ, since each has its own labels."""
        name_lists = [names for stage in self.inputs if (names := stage.get_class_names())]
        if name_lists and all(names == name_lists[0] for names in name_lists):
            return name_lists[0]
        return None

    def describe(self) -> str:
        return f"zip({', '.join(self.describe_inputs())})"
