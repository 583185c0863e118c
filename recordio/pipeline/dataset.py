"""The `Dataset` class. Each transformation validates its arguments, and returns a new dataset."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, ParamSpec, Unpack, get_args

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from recordio.arguments import public_api, validate_choice, validate_integer
from recordio.errors import UsageError
from recordio.features.columns.containers import ColumnLike
from recordio.features.images.image import Image
from recordio.features.schema import Features, validate_features
from recordio.formatting import format_name_list
from recordio.pipeline.base_dataset import BaseDataset
from recordio.pipeline.caching.stages import create_cache_stage
from recordio.pipeline.core.execution_context import ExecutionOptions
from recordio.pipeline.core.padding import PaddedLength, PaddedValue, Padding
from recordio.pipeline.core.stage import MultiInputStage, Stage, Transformation
from recordio.pipeline.data_dependent.bucket import create_bucket_factory
from recordio.pipeline.data_dependent.filter import Filter
from recordio.pipeline.data_dependent.flatten import FlatMapFunction, Flatten, split_into_rows
from recordio.pipeline.data_dependent.pack import create_pack_factory
from recordio.pipeline.data_dependent.windows import create_windows_factory
from recordio.pipeline.distributed.distribute import Distribute, update_distribute_stage
from recordio.pipeline.distributed.rank_detection import validate_rank
from recordio.pipeline.distributed.segments import add_segmented_stage
from recordio.pipeline.execution.epochs import EPOCH_REGISTRY, EpochCounter, create_token
from recordio.pipeline.sources.arrays import ArraySource
from recordio.pipeline.sources.files import FileSource, LineSource
from recordio.pipeline.sources.npy import NpyColumn, NpySource
from recordio.pipeline.sources.tfrecord import RecordSource
from recordio.pipeline.stage_reordering import (
    StageFactory,
    insert_before_distribute,
    insert_early,
    update_shard_order,
)
from recordio.pipeline.stages.batch import Batch, list_batch_stages
from recordio.pipeline.stages.concatenate import Concatenate
from recordio.pipeline.stages.interleave import Interleave
from recordio.pipeline.stages.map import Map, OneHot
from recordio.pipeline.stages.mix import Mix, scale_weights
from recordio.pipeline.stages.repeat import Repeat
from recordio.pipeline.stages.sample import Sample, accumulate_weights
from recordio.pipeline.stages.shuffle import BufferShuffle, Shuffle
from recordio.pipeline.stages.slicing import Select, Stride, Take
from recordio.pipeline.stages.split import (
    Projection,
    assign_splits,
    compute_split_sizes,
    factorize_values,
    select_key,
)
from recordio.pipeline.stages.zip import Zip
from recordio.pipeline.usage_checks import (
    check_fixed_order,
    check_not_leaking_split,
    check_zip_seeds,
    static_only,
)
from recordio.reports import WriteReport
from recordio.shards.discovery.shard_search import open_shards
from recordio.storage.resolver import list_files
from recordio.types import (
    Compression,
    Element,
    Ints,
    MixStop,
    OnError,
    PathLike,
    Paths,
    Remainder,
    StorageOptions,
    TooLong,
)

if TYPE_CHECKING:
    from recordio.imagesets.core.options import LabelOptions

P = ParamSpec("P")

_DEFAULT_OPTIONS = ExecutionOptions()
_LABEL_BATCH_SIZE = 1024


def _reject_separate_datasets(method: Callable[P, Dataset]) -> Callable[P, Dataset]:
    """Make `method(a, b)` raise an error that asks for a list, instead of Python's `TypeError`."""

    @functools.wraps(method)
    def call_method(*args: P.args, **kwargs: P.kwargs) -> Dataset:
        if len(args) > 1 and all(isinstance(argument, Dataset) for argument in args[:2]):
            raise UsageError(
                f"datasets must be a list of Datasets, as in Dataset.{method.__name__}([a, b]); "
                "got them as separate arguments."
            )
        return method(*args, **kwargs)

    return call_method


class Dataset(BaseDataset):
    """The records of TFRecord shards, as dicts of NumPy values.

    source: a path, URL, glob pattern, `name@4` or directory, or a list of them.
    features: a spec for each key to read. By default the specs come from the manifest, from TFDS's
        `features.json`, or from a sample of the records.
    split: the split of a directory to read. As in TFDS, it may be "all", a slice such as
        "train[:95%]", or a sum such as "train+val".
    on_error: "raise", or "skip" to log and count corrupt or invalid records and continue.
    allow_partial: read a numbered set of shards even if some are missing.
    local_cache: download each remote shard once, into the size-limited local cache.
    storage_options: options for the fsspec file system of a URL.
    """

    @public_api
    def __init__(
        self,
        source: Paths,
        features: Features | None = None,
        *,
        split: str | None = None,
        on_error: OnError = "raise",
        allow_partial: bool = False,
        local_cache: bool = False,
        storage_options: StorageOptions = None,
    ) -> None:
        validate_choice("on_error", on_error, "raise", "skip")
        if not isinstance(local_cache, bool | np.bool_):
            raise UsageError(
                f"local_cache must be True or False; got {local_cache!r:.60}. To choose the "
                "cache's directory, set the environment variable RECORDIO_CACHE."
            )
        features = None if features is None else validate_features(features)
        shard_set = open_shards(source, split, allow_partial, storage_options)
        for shard in shard_set.shards:
            shard.local_cache = local_cache and not shard.store.is_local
        root = Interleave(RecordSource(shard_set, features, on_error == "skip"))
        self._initialize_fields(root, None, _DEFAULT_OPTIONS)

    # Other sources

    @staticmethod
    @public_api
    def from_arrays(arrays: Mapping[str, ColumnLike]) -> Dataset:
        """Return a dataset with one record for each row of `arrays`.

        arrays: an array or a list for each key. All must have the same length.
        """
        return Dataset._from_stage(Interleave(ArraySource(arrays)))

    @staticmethod
    @public_api
    def from_npy(
        source: Paths | Mapping[str, Paths], columns: Mapping[str, NpyColumn] | None = None
    ) -> Dataset:
        """Return a dataset of the rows of memory-mapped .npy files.

        Each row is under the key "data" or, for a structured dtype, under the names of its fields.

        source: the files. A dict such as `{"x": "x-*.npy", "y": "y-*.npy"}` reads one set of files
            for each key, row by row.
        columns: splits each row into keys, as in `{"label": 0, "x": slice(1, None)}`.
        """
        if not isinstance(columns, Mapping | None):
            raise UsageError(
                "columns must be a dict with an index or a slice for each key, as in "
                f"{{'label': 0, 'x': slice(1, None)}}; got {columns!r:.60}."
            )
        paths_by_key = source if isinstance(source, Mapping) else {"data": source}
        if not paths_by_key:
            raise UsageError("source must have files for at least one key; got {}.")
        files = {key: list_files(paths, None, ".npy") for key, paths in paths_by_key.items()}
        return Dataset._from_stage(Interleave(NpySource(files, columns)))

    @staticmethod
    @public_api
    def from_files(source: Paths, *, storage_options: StorageOptions = None) -> Dataset:
        """Return a dataset with one record for each file of `source`.

        "name" is the file's path relative to the files' common directory, and "content" is its
        bytes. `storage_options` is as for `Dataset`.
        """
        return Dataset._from_stage(Interleave(FileSource(list_files(source, storage_options))))

    @staticmethod
    @public_api
    def from_lines(
        source: Paths,
        *,
        skip_header: int = 0,
        skip_blank: bool = False,
        storage_options: StorageOptions = None,
    ) -> Dataset:
        """Return a dataset with one record for each line of the text files of `source`.

        "key" is the file name and line number, such as b"B.csv:1", and "text" is the line without
        its terminator.

        skip_header: the number of lines to skip at the start of each file.
        skip_blank: skip empty lines.
        storage_options: as for `Dataset`.
        """
        files = list_files(source, storage_options)
        skip_header = validate_integer("skip_header", skip_header)
        return Dataset._from_stage(Interleave(LineSource(files, skip_header, skip_blank)))

    @staticmethod
    @public_api
    def from_images(
        source: PathLike,
        features: Features | Image | None = None,
        *,
        split: str | None = None,
        on_error: OnError = "raise",
        storage_options: StorageOptions = None,
        **reading: Unpack[LabelOptions],
    ) -> Dataset:
        """Return a dataset of the records that `convert` would write, without converting.

        source: a directory of images, or a label file.
        features: a dict of specs as for `Dataset`, or only the `Image` spec.
        split, on_error, storage_options: as for `Dataset`.
        reading: `labels`, and the other options of `convert_images` for reading the labels.
        """
        from recordio.pipeline.sources.images import ImageSource

        validate_choice("on_error", on_error, "raise", "skip")
        images = ImageSource(source, features, split, on_error == "skip", storage_options, reading)
        return Dataset._from_stage(Interleave(images))

    # Several datasets

    @static_only
    @public_api
    @_reject_separate_datasets
    def mix(
        datasets: Sequence[Dataset],
        weights: Sequence[float] | None = None,
        seed: int | None = None,
        *,
        stop: MixStop = "all",
        class_names: Sequence[str] | None = None,
    ) -> Dataset:
        """Return a dataset that draws from each of `datasets` in proportion to its weight.

        The elements of each dataset keep their order.

        weights: a number for each dataset. By default they are equal.
        seed: determines the order of the draws, as for `shuffle`.
        stop: with "all", an exhausted dataset is left out of later draws, and the mix ends once
            all finite datasets are exhausted. With "first", it ends at the first draw from an
            exhausted dataset, so the proportions always hold.
        class_names: the new list, after `map` has renumbered the labels. Without it, datasets that
            number their classes differently raise `DataError`.
        """
        inputs, scaled_weights = scale_weights(_get_input_roots("mix", datasets), weights)
        validate_choice("stop", stop, *get_args(MixStop))
        stage = Mix(inputs, scaled_weights, _resolve_seed(seed), stop)
        return _combine_datasets(datasets, stage, class_names, _create_scope(seed))

    @static_only
    @public_api
    @_reject_separate_datasets
    def concatenate(
        datasets: Sequence[Dataset], *, class_names: Sequence[str] | None = None
    ) -> Dataset:
        """Return a dataset of all elements of the first of `datasets`, then the second, and so on.

        Only the last may be infinite. `class_names` is as for `mix`.
        """
        inputs = _get_input_roots("concatenate", datasets)
        for index, stage in enumerate(inputs[:-1]):
            if stage.properties.cardinality.is_infinite:
                raise UsageError(
                    f"datasets[{index}] is infinite, so the next dataset would never be reached. "
                    "Put it last, limit it with take(), or use Dataset.mix."
                )
        return _combine_datasets(datasets, Concatenate(inputs), class_names)

    @static_only
    @public_api
    @_reject_separate_datasets
    def zip(datasets: Sequence[Dataset] | Mapping[str, Dataset]) -> Dataset:
        """Return a dataset of tuples with one element of each of `datasets`.

        For a dict of datasets, the elements are dicts. The result ends with the shortest dataset.
        If several are shuffled, each needs a `seed=`: equal seeds keep the pairs of equally long
        datasets, and different seeds draw random pairs.
        """
        names = tuple(datasets) if isinstance(datasets, Mapping) else None
        datasets = list(datasets.values()) if isinstance(datasets, Mapping) else datasets
        inputs = _get_input_roots("zip", datasets)
        check_zip_seeds(inputs, [dataset._counter for dataset in datasets])
        return _combine_datasets(datasets, Zip(inputs, names), None)

    # Order and selection

    @public_api
    def shuffle(
        self, buffer_size: int | None = None, seed: int | None = None, reshuffle: bool = True
    ) -> Dataset:
        """Return a dataset with the elements in random order.

        Call it before `repeat` to keep epochs separate, and before `batch` to shuffle records
        rather than batches.

        buffer_size: shuffle within a moving buffer of this many elements, as tf.data does. By
            default the whole epoch is shuffled.
        seed: determines the order, together with the epoch number. The default uses seed 0, but
            differs from `seed=0` if the pipeline is rebuilt for each loop: without a seed, it
            continues with the next epoch; with any explicit seed, it restarts at epoch 0, and so
            repeats its order.
        reshuffle: use another order in each epoch.
        """
        create_stage: StageFactory
        if buffer_size is not None:
            capacity = validate_integer("buffer_size", buffer_size, 1)
            transformation = Transformation.BUFFER_SHUFFLE
            create_stage = functools.partial(
                BufferShuffle, seed=_resolve_seed(seed), reshuffle=reshuffle, capacity=capacity
            )
        elif self._root.properties.cardinality.is_infinite:
            raise UsageError(
                "an infinite dataset can't be shuffled with buffer_size=None. Write "
                ".shuffle().repeat(), or pass a buffer_size."
            )
        else:
            transformation = Transformation.GLOBAL_SHUFFLE
            create_stage = functools.partial(Shuffle, seed=_resolve_seed(seed), reshuffle=reshuffle)
        root = insert_before_distribute(self._root, "shuffle", create_stage, transformation)
        return self._with_shuffled_root(root, seed)

    @public_api
    def shuffle_shards(self, seed: int | None = None, reshuffle: bool = True) -> Dataset:
        """Return a dataset that reads the shards, or files, in random order.

        `seed` and `reshuffle` are as for `shuffle`.
        """
        root = update_shard_order(
            self._root, "shuffle_shards", seed=_resolve_seed(seed), reshuffle=reshuffle
        )
        return self._with_shuffled_root(root, seed)

    @public_api
    def interleave(self, cycle_length: int = 16, block_length: int = 1) -> Dataset:
        """Return a dataset that reads several shards round-robin.

        cycle_length: the number of shards that are read at once.
        block_length: the number of consecutive records to take from each.
        """
        cycle_length = validate_integer("cycle_length", cycle_length, 1)
        block_length = validate_integer("block_length", block_length, 1)
        root = update_shard_order(
            self._root, "interleave", cycle_length=cycle_length, block_length=block_length
        )
        return self._with_root(root)

    @public_api
    def repeat(self, count: int | None = None) -> Dataset:
        """Return a dataset that repeats this one `count` times, or infinitely by default.

        An empty dataset stays empty. An infinite repeat raises `UsageError` if `filter` or a
        similar transformation leaves no element.
        """
        count = None if count is None else validate_integer("count", count)
        return self._with_root(Repeat(self._root, count))

    @public_api
    def take(self, count: int) -> Dataset:
        """Return a dataset of the first `count` elements."""
        count = validate_integer("count", count)
        check_not_leaking_split(self._root, self._counter, "take", count)
        return self._with_root(Take(self._root, count))

    @public_api
    def skip(self, count: int) -> Dataset:
        """Return a dataset without the first `count` elements.

        Iterating over the result also advances the epoch number of this dataset. So if you resume
        an epoch with `dataset.skip(steps)`, the next loop over `dataset` runs the following epoch.
        """
        count = validate_integer("count", count)
        check_not_leaking_split(self._root, self._counter, "skip", count)
        dataset = self._with_root(Stride(self._root, count))
        dataset._counter.skipped_from = self._counter
        return dataset

    @public_api
    def split(
        self, parts: Mapping[str, float], seed: int = 0, stratify: str | None = None
    ) -> dict[str, Dataset]:
        """Split the elements at random, and return a dataset for each name in `parts`.

        The split is the same in every epoch and on every rank. The datasets are not shuffled.

        parts: fractions that add up to 1, or counts that add up to the length.
        seed: determines the split.
        stratify: a key whose values are divided in the same proportions, such as "label".
        """
        check_fixed_order(self._root, "Dataset(...).split(...)['train'].shuffle()")
        if not isinstance(stratify, str | None):
            raise UsageError(
                "stratify must be the key that holds the labels, like 'label'; "
                f"got {stratify!r:.60}."
            )
        sizes = compute_split_sizes(parts, len(self))
        labels = None if stratify is None else self._read_labels("stratify", stratify)
        positions = assign_splits(sizes, validate_integer("seed", seed), labels)
        return {name: self._with_root(Select(self._root, positions[name])) for name in parts}

    @public_api
    def shard(self, num_shards: int, index: int) -> Dataset:
        """Return a dataset of every `num_shards`-th element, starting at position `index`.

        For data-parallel ranks, use `distribute`.
        """
        index = validate_integer("index", index)
        num_shards = validate_integer("num_shards", num_shards, 1)
        if index >= num_shards:
            raise UsageError(f"index must be less than num_shards ({num_shards}); got {index}.")
        create_stage = functools.partial(Stride, start=index, stride=num_shards)
        return self._with_root(insert_before_distribute(self._root, "shard", create_stage))

    @public_api
    def select(self, which: slice | ArrayLike) -> Dataset:
        """Return a dataset of the elements that `which` selects.

        which: a list of positions, whose order is kept, a slice, or a boolean mask.
        """

        def create_stage(parent: Stage) -> Stage:
            return Select(parent, self._random_access.resolve_positions(0, which))

        return self._with_root(insert_before_distribute(self._root, "select", create_stage))

    @public_api
    def sample(
        self,
        weights: Literal["balanced"] | ArrayLike = "balanced",
        key: str = "label",
        count: int | None = None,
        seed: int | None = None,
    ) -> Dataset:
        """Return a dataset of elements that are drawn at random, with replacement.

        Each epoch has new draws, and an element that is drawn again gets new random crops.

        weights: a number for each element, or "balanced" to draw each value of `key` equally often.
        count: the number of draws in each epoch. By default it is the length of this dataset.
        seed: determines the draws, as for `shuffle`.
        """
        check_fixed_order(self._root, "Dataset(...).sample(...).repeat()")
        length = len(self)
        if isinstance(weights, str):
            validate_choice("weights", weights, "balanced")
            _validate_key(key, "sample(key='label')")
            labels = self._read_labels("key", key)
            weights = 1 / np.bincount(labels)[labels]
        count = length if count is None else validate_integer("count", count)
        stage = Sample(self._root, accumulate_weights(weights, length), count, _resolve_seed(seed))
        return self._with_root(stage, _create_scope(seed))

    @public_api
    def filter(self, predicate: Callable[[Element], object]) -> Dataset:
        """Return a dataset of the elements for which `predicate` returns a true value.

        In the predicate, comparing a bytes value with a str raises `UsageError`.
        """
        description = f"filter({_get_function_name('predicate', predicate)})"

        def create_filter(parent: Stage) -> Stage:
            return Filter(parent, predicate, description)

        def insert_filter(parent: Stage) -> Stage:
            # Before a repeat, the filter yields the same elements but indexes only one epoch.
            return insert_early(parent, create_filter, Transformation.FILTER)

        root = insert_before_distribute(self._root, "filter", insert_filter, Transformation.FILTER)
        return self._with_root(root)

    @public_api
    def distribute(
        self, rank: int | None = None, world_size: int | None = None, remainder: Remainder = "pad"
    ) -> Dataset:
        """Return this rank's part of the dataset, for data-parallel training such as DDP.

        Every rank gets the same number of elements, and so the same number of steps.

        rank, world_size: by default they come from the framework or launcher, when an iteration
            starts.
        remainder: "pad" pads the end of the epoch, and sets `_valid` to False for the padding.
            "drop" drops the elements that can't be divided evenly.
        """
        validate_choice("remainder", remainder, "pad", "drop")
        if self._distribute_stage:
            raise UsageError("this dataset is already distributed. Call distribute() only once.")
        elements = self._root.properties.elements
        max_batch_depth = 1 if elements.is_bucketed else 0
        if elements.batch_depth > max_batch_depth:
            raise UsageError("call it before batch(): .distribute(...).batch(size_per_rank).")
        detects_rank = rank is None and world_size is None
        rank, world_size = (0, 1) if detects_rank else validate_rank(rank, world_size)
        stage = Distribute(self._root, rank, world_size, remainder == "pad", detects_rank)
        dataset = self._with_root(stage)
        with contextlib.suppress(UsageError):  # the launcher may not have set all variables yet
            dataset._refresh_counter()
        return dataset

    # Elements

    @public_api
    def batch(self, size: int, drop_remainder: bool = False) -> Dataset:
        """Return a dataset of batches that each stack `size` elements.

        The last batch may be shorter. With `drop_remainder`, such a batch is dropped.
        """
        size = validate_integer("size", size, 1)
        return self._with_root(Batch(self._root, size, bool(drop_remainder)))

    @public_api
    def padded_batch(
        self,
        size: int,
        drop_remainder: bool = False,
        *,
        length: PaddedLength = None,
        value: PaddedValue = None,
        cut: bool = False,
    ) -> Dataset:
        """Like `batch`, but pad each ragged feature, and add its lengths as `KEY_length`.

        Further padded axes, such as an image's width, have their lengths in `KEY_length_1`,
        `KEY_length_2` and so on.

        length: the padded length, or a dict of them by key. By default it is that of the batch's
            longest row. A single length applies only to keys whose length is variable; to pad any
            other key, name it in a dict.
        value: the padding value, or a dict of them by key. By default it is 0 or b"". A single
            number applies only to numeric keys, and a single string only to string keys.
        cut: truncate rows that are longer than `length`. Otherwise they raise `UsageError`.
        """
        size = validate_integer("size", size, 1)
        padding = Padding.from_arguments(length, value, cut)
        return self._with_root(Batch(self._root, size, bool(drop_remainder), padding))

    @public_api
    def map(self, function: Callable[..., Element], seed: int | None = None) -> Dataset:
        """Return a dataset of the results of `function` for each element.

        The function runs on the worker threads. After `batch` it is called once for each batch,
        which is much faster. If it has a parameter named `rng`, it receives a NumPy generator that
        is determined by `seed`, the record and the epoch.
        """
        description, rng_seed = _inspect_function("map", function, seed)
        stage = Map(self._root, function, description, rng_seed, is_user_function=True)
        return self._with_root(stage, self._get_function_scope(seed))

    @public_api
    def flat_map(
        self, function: Callable[..., Iterable[Element]], seed: int | None = None
    ) -> Dataset:
        """Return a dataset of all items that `function` returns or yields for each element.

        There may be none for an element. `rng` and `seed` are as for `map`.
        """
        description, rng_seed = _inspect_function("flat_map", function, seed)

        def create_stage(parent: Stage) -> Stage:
            lists = Map(parent, FlatMapFunction(function), "", rng_seed, is_user_function=True)
            return Flatten(lists, description)

        return self._regroup_elements("flat_map", create_stage, self._get_function_scope(seed))

    @public_api
    def unbatch(self) -> Dataset:
        """Return a dataset of the rows of each element, whose values must all have one length."""

        def create_stage(parent: Stage) -> Stage:
            return Flatten(Map(parent, split_into_rows, ""), "unbatch()")

        return self._regroup_elements("unbatch", create_stage)

    @public_api
    def windows(
        self,
        size: int,
        keys: str | Sequence[str] | None = None,
        stride: int = 1,
        *,
        pad: Literal["start", "end", "both"] | tuple[int, int] | None = None,
    ) -> Dataset:
        """Return a dataset of sliding windows over the steps of each episode.

        size: the number of steps in a window.
        keys: the keys that have an item for each step. By default they are those under "steps/",
            as in RLDS; or else the feature lists; or else the lists. The other keys are copied
            into each window.
        stride: the number of steps between the starts of two windows.
        pad: "start" repeats the first step before an episode, so that a window ends at every step.
            "end" repeats the last step after it, so that a window starts at every step. "both"
            does both, and a pair gives the two numbers of repeats. `window_mask` is then False
            for the repeated steps.
        """
        create_stage = create_windows_factory(size, keys, stride, pad)
        self._check_not_batched()
        return self._regroup_elements("windows", create_stage)

    @public_api
    def pack(
        self,
        lengths: Mapping[str, int],
        *,
        too_long: TooLong = "error",
        value: float | Mapping[str, float] = 0,
        window: int | None = None,
    ) -> Dataset:
        """Return a dataset of fixed-length rows that each contain several documents.

        Each packed key comes with `KEY_segment_ids`, which number a row's documents from 1 and are
        0 for padding, and with `KEY_positions` within each document. Other keys are dropped.

        lengths: the row length for each key to pack, as in `pack({"tokens": 2048})`.
        too_long: for a document that is longer than a row, "error" raises `DataError`, "split"
            divides it among rows, and "cut" truncates it.
        value: the padding value for the rest of a row, or a dict of them by key.
        window: the number of documents that are packed together, and so held in memory. By default
            it is half the row length, but at least 1,024 and at most 8,192.
        """
        create_stage = create_pack_factory(lengths, too_long, value, window)
        self._check_not_batched()
        return self._regroup_elements("pack", create_stage)

    @public_api
    def bucket_by_length(
        self,
        key: str,
        boundaries: Sequence[int],
        batch_sizes: int | Sequence[int],
        drop_remainder: bool = False,
        *,
        value: PaddedValue = None,
        pad_to_boundary: bool = False,
    ) -> Dataset:
        """Like `padded_batch`, but make each batch from elements with similar lengths of `key`.

        Ranks are assigned whole batches, so `distribute` may come after it.

        boundaries: ascending lengths. An element goes into the first bucket whose boundary exceeds
            its length, or else into an additional last bucket.
        batch_sizes: a batch size for each bucket, or one for all.
        drop_remainder, value: as for `padded_batch`.
        pad_to_boundary: pad `key`, and each key of variable length, to the bucket's boundary minus
            1, so that a compiled model sees few shapes.
        """
        create_stage = create_bucket_factory(
            key, boundaries, batch_sizes, drop_remainder, value, pad_to_boundary
        )
        self._check_not_batched()
        return self._regroup_elements("bucket_by_length", create_stage)

    @public_api
    def one_hot(
        self, key: str = "label", classes: int | None = None, dtype: DTypeLike = "float32"
    ) -> Dataset:
        """Return a dataset in which the label under `key` is a one-hot vector of `dtype`.

        classes: the length of the vector. By default it is the number of class names.
        """
        _validate_key(key, "one_hot('label', classes=10)")
        try:
            np.dtype(dtype)
        except (TypeError, ValueError):
            raise UsageError(f"dtype must be a NumPy dtype; got {dtype!r:.60}.") from None
        if classes is None:
            if not self.class_names:
                raise UsageError(
                    "classes is required, because this dataset has no class names. Write "
                    f"one_hot({key!r}, classes=...)."
                )
            classes = len(self.class_names)
        classes = validate_integer("classes", classes, 1)
        description = f"one_hot({key}, {classes})"
        stage = Map(self._root, OneHot(key, classes, dtype), description, is_columnwise=True)
        return self._with_root(stage)

    @public_api
    def cache(self, folder: PathLike | None = None) -> Dataset:
        """Return a dataset that stores the elements of its first epoch, and replays them later.

        So call `shuffle` and random maps after it. With random crops or flips, it stores the
        decoded images instead, and each epoch crops them again; a `map` before it then runs in
        each epoch. If the elements won't fit, iterating raises `UsageError`.

        folder: a directory for the cache, which is otherwise in memory. Either kind lasts only as
            long as the dataset.
        """
        if self._root.properties.cardinality.is_infinite:
            raise UsageError("an infinite dataset can't be cached. Write .cache().repeat().")
        if not isinstance(folder, str | os.PathLike | None):
            raise UsageError(
                "folder must be the path of a directory, or None to cache in memory; "
                f"got {folder!r:.60}."
            )
        directory = None if folder is None else os.path.abspath(folder)

        def create_stage(parent: Stage) -> Stage:
            return create_cache_stage(parent, directory)

        root = insert_before_distribute(self._root, "cache", create_stage, Transformation.CACHE)
        return self._with_root(root)

    @public_api
    def options(
        self,
        *,
        threads: int | None = None,
        prefetch: int | None = None,
        processes: int | None = None,
    ) -> Dataset:
        """Return a dataset with other execution options, but the same elements and checkpoints.

        threads: the number of threads that read, decode and run maps. By default there is one for
            each usable core.
        prefetch: the number of elements that are prepared in advance. By default it depends on
            their size.
        processes: the number of worker processes for the functions of `map` and `flat_map`, which
            helps if they hold the GIL. There are then at least two threads for each process. The
            default is 0.
        """
        options = self._options
        if threads is not None:
            options = options._replace(threads=validate_integer("threads", threads, 1))
        if prefetch is not None:
            options = options._replace(prefetch=validate_integer("prefetch", prefetch, 1))
        if processes is not None:
            options = options._replace(processes=validate_integer("processes", processes))
        counter = EPOCH_REGISTRY.create_counter(self._root, [self._counter])
        return Dataset._from_stage(self._root, counter, options)

    # Writing

    @public_api
    def save(
        self,
        path: PathLike,
        shards: int | None = None,
        *,
        max_bytes: int | None = None,
        max_records: int | None = None,
        compression: Compression | None = None,
        class_names: Sequence[str] | None = None,
        overwrite: bool = False,
        storage_options: StorageOptions = None,
    ) -> WriteReport:
        """Write the records of the next epoch, in order, to the shards `path-00000-of-0000m`.

        A record that no `map` changed is copied byte for byte, and a key that no `map` changed
        keeps its stored encoding. Batches are split into records again. If a `map` renumbers the
        classes, pass their new `class_names`. The other arguments are as for `ShardedWriter`.
        """
        from recordio.pipeline.saving.save import save

        _validate_class_names(class_names)
        epoch = self._refresh_counter().next_epoch
        shard_limits = shards, max_bytes, max_records
        return save(
            self._root,
            epoch,
            self._options,
            shard_limits,
            class_names,
            path,
            compression,
            overwrite,
            storage_options,
        )

    # Building datasets

    @staticmethod
    def _from_stage(
        root: Stage,
        counter: EpochCounter | None = None,
        options: ExecutionOptions = _DEFAULT_OPTIONS,
    ) -> Dataset:
        return Dataset.__new__(Dataset)._initialize_fields(root, counter, options)

    def _with_root(self, root: Stage, scope: str | None = None) -> Dataset:
        """Return the dataset for `root`, built on this one.

        Equal pipelines share an epoch count only within one `scope`, so a new scope starts at 0.
        """
        root = add_segmented_stage(root)
        counter = EPOCH_REGISTRY.create_counter(root, [self._counter], scope)
        return Dataset._from_stage(root, counter, self._options)

    def _with_shuffled_root(self, root: Stage, seed: int | None) -> Dataset:
        """Like `_with_root`, for a new shuffle. An explicit `seed` restarts the epoch count."""
        if seed and self._distribute_stage:
            root = update_distribute_stage(root, has_late_seed=True)
        return self._with_root(root, _create_scope(seed))

    def _regroup_elements(
        self, method_name: str, create_stage: StageFactory, scope: str | None = None
    ) -> Dataset:
        """Return the dataset with a new stage that splits or combines elements."""
        root = insert_before_distribute(
            self._root, method_name, create_stage, Transformation.REGROUP
        )
        return self._with_root(root, scope)

    def _check_not_batched(self) -> None:
        if self._root.properties.elements.is_batched:
            raise UsageError(
                "the elements must be single records. Call it before batch(), or after unbatch()."
            )

    def _get_function_scope(self, seed: int | None) -> str | None:
        """Return the scope for a function's `seed`. Each new source restarts the epoch count.

        Restarting it for each call would also repeat the order of this dataset's shuffles.
        """
        if seed is None or self._counter.scope or self._root.properties.ordering.is_reshuffled:
            return None
        return self._counter.settings[0].token

    def _get_record_dataset(self) -> Dataset:
        """Return this pipeline up to its first batch() or distribute(), with shared set_epoch()."""
        boundaries = {self._distribute_stage, *list_batch_stages(self._root)}
        parents = (stage.parent for stage in self._root.list_stages() if stage in boundaries)
        root = next(parents, self._root)
        counter = EPOCH_REGISTRY.create_counter(root, [self._counter])
        counter.settings = self._counter.settings
        return Dataset._from_stage(root, counter, self._options)

    def _read_labels(self, parameter_name: str, key: str) -> Ints:
        """Return an integer code for each element's value of `key`, without decoding images."""
        select_label = functools.partial(select_key, parameter_name, key)
        labels = Map(Projection(self._root, key), select_label, "", is_columnwise=True)
        options = self._options._replace(prefetch=None)
        batches = Dataset._from_stage(Batch(labels, _LABEL_BATCH_SIZE, False), None, options)
        return factorize_values(parameter_name, key, batches, len(self))


def _get_input_roots(method_name: str, datasets: Sequence[Dataset]) -> tuple[Stage, ...]:
    """Return the last stage of each of `datasets`, after validating the argument."""
    is_sequence = isinstance(datasets, Sequence)
    if not (is_sequence and all(isinstance(dataset, Dataset) for dataset in datasets)):
        item_types = [type(item).__name__ for item in datasets] if is_sequence else []
        actual = f"[{format_name_list(item_types)}]" if item_types else type(datasets).__name__
        raise UsageError(
            f"datasets must be a list of Datasets, as in Dataset.{method_name}([a, b]); "
            f"got {actual}."
        )
    if not datasets:
        raise UsageError("datasets must contain at least one dataset; got none.")
    return tuple(dataset._root for dataset in datasets)


def _combine_datasets(
    datasets: Sequence[Dataset],
    stage: MultiInputStage,
    class_names: Sequence[str] | None,
    scope: str | None = None,
) -> Dataset:
    """Return the dataset for `stage`, which follows the epochs and options of `datasets`."""
    for index, dataset in enumerate(datasets):
        if dataset._distribute_stage:
            raise UsageError(
                f"datasets[{index}] is already distributed. Call distribute() last: "
                f"Dataset.{stage.method_name}([...]).distribute()."
            )
    _validate_class_names(class_names)
    if class_names is not None:
        stage = stage.with_fields(explicit_class_names=[str(name) for name in class_names])
    stage.get_class_names()  # raises if the inputs number their classes differently
    counter = EPOCH_REGISTRY.create_counter(
        stage, [dataset._counter for dataset in datasets], scope
    )
    options = ExecutionOptions.combine([dataset._options for dataset in datasets])
    return Dataset._from_stage(stage, counter, options)


def _resolve_seed(seed: int | None) -> int:
    return 0 if seed is None else validate_integer("seed", seed)


def _create_scope(seed: int | None) -> str | None:
    """Return a new scope, which restarts the epoch count, if the caller passed a `seed`."""
    return None if seed is None else create_token()


def _validate_key(key: object, example: str) -> None:
    if not isinstance(key, str):
        raise UsageError(f"key must be a str, as in {example}; got {key!r:.60}.")


def _validate_class_names(class_names: Sequence[str] | None) -> None:
    if isinstance(class_names, str):
        raise UsageError(f"class_names must be a list of names; got {class_names!r}.")


def _get_function_name(parameter_name: str, function: object) -> str:
    if not callable(function):
        raise UsageError(f"{parameter_name} must be a function; got {function!r:.60}.")
    return str(getattr(function, "__name__", type(function).__name__))


def _inspect_function(
    method_name: str, function: Callable[..., object], seed: int | None
) -> tuple[str, int | None]:
    """Return the stage's description, and its seed if `function` has an `rng` parameter."""
    function_name = _get_function_name("function", function)
    takes_rng = False
    with contextlib.suppress(TypeError, ValueError):  # some built-ins have no signature
        takes_rng = "rng" in inspect.signature(function).parameters
    if not takes_rng:
        return f"{method_name}({function_name})", None
    rng_seed = _resolve_seed(seed)
    return f"{method_name}({function_name}, seed={rng_seed})", rng_seed
