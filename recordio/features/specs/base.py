"""The base class of all specs, and the validation of the arguments that they share."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from recordio.arguments import public_api
from recordio.errors import UsageError
from recordio.features.columns.containers import BytesColumn, Column, Columns, StringColumn
from recordio.features.columns.parser import Layout, ParsedColumn
from recordio.types import Element, Ints

MAX_VALUE_COUNT = 1 << 40  # more than any record can contain
STRING_COLUMN_TYPES: dict[str, type[BytesColumn]] = {"bytes": BytesColumn, "str": StringColumn}
_BOOLEAN_FIELDS = ("many", "flip", "channels_first", "planar", "drop")


def _run_serial_loop(function: Callable[[int], object], count: int) -> None:
    for index in range(count):
        function(index)


def _get_empty_seeds() -> Ints:
    return np.empty(0, np.int64)


class DecodeContext(NamedTuple):
    """What a spec may need to decode a batch, in addition to its parsed values."""

    get_seeds: Callable[[], Ints] = _get_empty_seeds  # returns each row's seed for random choices
    parallel_for: Callable[[Callable[[int], object], int], None] = _run_serial_loop
    defers_images: bool = False  # whether images stay encoded, for a GPU decoder or a filter
    defers_clips: bool = False  # whether `defers_images` includes keys with several images
    columns: Mapping[str, Any] = {}  # the columns of `Spec.get_dependencies`
    key: str = ""  # the name of the column being built, if its spec has dependencies
    cache_columns: Callable[[Columns], None] | None = None  # receives the columns before cropping


@dataclass(frozen=True, repr=False)
class Spec(ABC):
    """Describes how one feature is stored and decoded. Each spec is a frozen dataclass.

    A reader passes `layout` to the parser, and the parser's output to `build_column`. A writer
    calls `prepare_value` for each value. Manifests and checkpoints store a spec's class name and
    `get_arguments()`, so a new field needs a default, and existing fields never change.
    """

    key: str | None = field(default=None, kw_only=True)  # the stored key, if not the column's name
    _stored_arguments: ClassVar[Mapping[str, object]] = {}  # set on an instance by `from_stored`

    @public_api
    def __post_init__(self) -> None:
        self._validate_arguments()

    def _validate_arguments(self) -> None:
        """Validate and normalize the fields. Subclasses extend this, and not `__post_init__`."""
        if not isinstance(self.key, str | None):
            raise UsageError(f"key must be the name of a feature; got {self.key!r:.60}.")
        self._validate_shared_options()

    def _validate_shared_options(self) -> None:
        """Validate the fields that several subclasses define."""
        like = getattr(self, "like", None)
        if like is not False and not isinstance(like, str | None):
            raise UsageError(f"like must be the name of a feature, or False; got {like!r:.60}.")
        for name in _BOOLEAN_FIELDS:
            if not _is_boolean_or_none(value := getattr(self, name, None)):
                raise UsageError(f"{name} must be True or False; got {value!r:.60}.")

    @classmethod
    def from_stored(cls, arguments: Mapping[str, Any]) -> Self:
        """Return the spec for a manifest's `arguments`, which may include some without effect.

        The constructor rejects those. They remain in the repr, because checkpoints contain it.
        """
        corrections = cls._get_argument_corrections(arguments)
        spec = cls(**{**arguments, **corrections})
        if corrections:
            spec._set_fields(_stored_arguments={name: arguments[name] for name in corrections})
        return spec

    @classmethod
    def _get_argument_corrections(cls, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Return a valid equivalent for each invalid argument that has one."""
        return {
            name: bool(arguments[name])
            for name in _BOOLEAN_FIELDS
            if not _is_boolean_or_none(arguments.get(name))
        }

    @property
    @abstractmethod
    def layout(self) -> Layout: ...

    @abstractmethod
    def build_column(self, parsed: ParsedColumn, row_count: int, context: DecodeContext) -> Column:
        """Return the batch's column, or raise `RowError` for an invalid row."""

    @abstractmethod
    def prepare_value(self, value: Element) -> object:
        """Validate one record's `value`, and return it in the form that `encode_example` needs."""

    @property
    def is_random(self) -> bool:
        """Whether decoding uses `DecodeContext.get_seeds`."""
        return False

    @property
    def reference_name(self) -> str | None:
        """The name of the column that `like=` refers to, if any."""
        return getattr(self, "like", None) or None

    @property
    def is_independent(self) -> bool:
        """Whether `like=False` declares that no other column's transform applies to this one."""
        return getattr(self, "like", None) is False

    def to_checkpoint_spec(self) -> Spec:
        """Return the spec without `like=False`, if that does not affect the decoded values."""
        return replace(self, like=None) if self.is_independent else self  # type: ignore[call-arg]

    def to_stored_spec(self) -> Spec:
        """Return the spec that reads the stored values unchanged, without any reader options."""
        return replace(self.to_checkpoint_spec(), key=None)

    def get_stored_key(self, name: str) -> str:
        """Return the key under which records store the values of the column `name`."""
        return name if self.key is None else self.key

    def get_dependencies(self, name: str) -> dict[str, Spec]:
        """Return the specs of the other keys that are needed to decode the column `name`."""
        return {}

    def get_arguments(self) -> dict[str, object]:
        """Return the arguments that differ from their defaults, with the positional ones first."""
        arguments = {}
        for spec_field in sorted(dataclasses.fields(self), key=lambda item: bool(item.kw_only)):
            value = self._stored_arguments.get(spec_field.name, getattr(self, spec_field.name))
            if value != spec_field.default:
                arguments[spec_field.name] = value
        return arguments

    def __repr__(self) -> str:
        # Checkpoints store this text, so its format must not change.
        first_name = next(
            (item.name for item in dataclasses.fields(self) if not item.kw_only), None
        )
        arguments = (
            repr(value) if name == first_name else f"{name}={value!r}"
            for name, value in self.get_arguments().items()
        )
        return f"{type(self).__name__}({', '.join(arguments)})"

    def _set_fields(self, **values: object) -> None:
        """Store normalized arguments, although the dataclass is frozen."""
        for name, value in values.items():
            object.__setattr__(self, name, value)


def _is_boolean_or_none(value: object) -> bool:
    return value is None or (isinstance(value, int | np.integer | np.bool_) and value in (0, 1))


def reject_reference(spec: Spec, alternative: str) -> None:
    """Raise if `like=` names a feature. `alternative` names the specs that support that."""
    if spec.reference_name is not None:
        raise UsageError(
            f"like must be False or None; got {spec.reference_name!r}. To align the values with "
            f"that feature, use {alternative}."
        )


def normalize_dtype(dtype: DTypeLike) -> str:
    """Return the name of `dtype`. The name "string" and the type `str` both mean "bytes"."""
    if dtype in ("bytes", "string", bytes, str):
        return "bytes"
    if dtype in (float, "float"):
        return "float32"
    if dtype:  # NumPy would interpret None as float64.
        with contextlib.suppress(TypeError):
            return str(np.dtype(dtype).name)
    raise UsageError(f"dtype must be a data type such as 'int64' or 'float32'; got {dtype!r}.")


def normalize_shape(
    shape: object, *, allow_unknown: bool = False, allow_keys: bool = False
) -> tuple[int | str | None, ...]:
    """Validate `shape`, and return it as a tuple.

    `allow_unknown` permits None, and -1 as its alias. `allow_keys` permits names of features.
    """
    dimensions = []
    for dimension in shape if isinstance(shape, tuple | list) else (shape,):
        if isinstance(dimension, np.integer):
            dimension = int(dimension)
        elif dimension == -1:
            dimension = None
        is_size = type(dimension) is int and dimension >= 0
        is_key = allow_keys and type(dimension) is str and dimension != ""
        if not (is_size or is_key or (allow_unknown and dimension is None)):
            expected = "non-negative integers"
            expected += ", keys" if allow_keys else ""
            expected += " or None" if allow_unknown else ""
            raise UsageError(
                f"shape must consist of {expected}; got {shape!r}. "
                "For a variable length, use VarLen."
            )
        dimensions.append(dimension)
    if math.prod(size for size in dimensions if type(size) is int and size) > MAX_VALUE_COUNT:
        raise UsageError(f"shape={shape!r:.60} has more values than a record can contain.")
    return tuple(dimensions)
