"""Builds a column for each spec from a batch of frames."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from recordio.errors import DataError
from recordio.features.alignment import check_alignment
from recordio.features.columns.containers import Column, Columns
from recordio.features.columns.errors import RowError
from recordio.features.columns.parser import ParsedColumn, Parser, get_payload
from recordio.features.diagnostics import (
    check_optional_keys,
    describe_record_mismatch,
    suggest_features,
)
from recordio.features.images.base import get_image_spec
from recordio.features.images.joint_transform import JointTransform
from recordio.features.resolution import StoredSchema, resolve_features
from recordio.features.schema import Features
from recordio.features.specs.base import DecodeContext, Spec
from recordio.features.specs.lists import Fixed
from recordio.features.specs.payload import Payload, extract_payloads
from recordio.kernels.records.protobuf_wire import INT64
from recordio.types import Bytes, Ints

_PLACEHOLDER_COLUMN = np.empty(0)


class _BuildStep(NamedTuple):
    """Builds the column `name` from one column of one parser's output."""

    name: str
    build_column: Callable[[ParsedColumn, int, DecodeContext], Column]
    parser_index: int
    column_index: int


class Decoder:
    """Builds a column for each of `features` from a batch of frames. It is thread-safe.

    `is_inferred` means that `features` come from a sample, so later records may not match them.
    `is_stored_schema` means that they come from the data and not from the user, so they are neither
    completed from `schema` nor checked for alignment.
    """

    def __init__(
        self,
        features: Features,
        schema: StoredSchema,
        is_inferred: bool = False,
        is_stored_schema: bool = False,
    ) -> None:
        self.features = features
        self._schema = schema
        self._is_inferred = is_inferred
        if is_stored_schema:
            self.resolved_features = resolve_features(features, StoredSchema(), is_stored_schema)
        else:
            self.resolved_features = resolve_features(features, schema)
            check_alignment(self.resolved_features, schema)
        self.joint_transform = JointTransform(self.resolved_features)
        self._input_names = list(self.joint_transform.input_specs)
        # A parser reads each key only once, so a key with several specs needs several parsers.
        self._specs_by_parser: list[dict[str, Spec]] = []
        self._steps_without_dependencies: list[_BuildStep] = []
        self._dependency_steps: list[_BuildStep] = []  # for dependencies that are not outputs
        self._steps_with_dependencies: list[_BuildStep] = []
        self._reused_names: list[str] = []  # output columns that are also dependencies
        self._plan_steps()
        self._specs_by_key = {
            key: spec for specs in reversed(self._specs_by_parser) for key, spec in specs.items()
        }
        self._parsers = [
            Parser(
                [(key, spec.layout) for key, spec in specs.items()],
                strict=is_inferred and parser_index == 0,
            )
            for parser_index, specs in enumerate(self._specs_by_parser)
        ]
        self._needs_key_check = not is_inferred
        self._has_payload = any(isinstance(spec, Payload) for spec in features.values())
        self._projections: dict[frozenset[str], Decoder] = {}

    def _plan_steps(self) -> None:
        all_dependencies: dict[str, Spec] = {}
        for name, spec in self.joint_transform.input_specs.items():
            dependencies = spec.get_dependencies(name)
            all_dependencies |= dependencies
            steps = (
                self._steps_with_dependencies if dependencies else self._steps_without_dependencies
            )
            steps.append(self._create_step(name, spec))
        for key, spec in all_dependencies.items():
            if _can_reuse_column(self.resolved_features.get(key), spec):
                self._reused_names.append(key)
            else:
                self._dependency_steps.append(self._create_step(key, spec))

    def _create_step(self, name: str, spec: Spec) -> _BuildStep:
        """Assign `spec` to the first parser that does not yet read its key, and return its step."""
        if isinstance(spec, Payload):  # `decode` appends the payloads to the parsers' outputs.
            return _BuildStep(name, spec.build_column, -1, 0)
        key = spec.get_stored_key(name)
        parser_index = sum(key in specs for specs in self._specs_by_parser)
        if parser_index == len(self._specs_by_parser):
            self._specs_by_parser.append({})
        specs = self._specs_by_parser[parser_index]
        specs[key] = spec
        return _BuildStep(name, spec.build_column, parser_index, len(specs) - 1)

    @property
    def single_parser(self) -> Parser | None:
        """The only parser, if column `i` of the output depends only on its column `i`."""
        has_other_inputs = (
            self.joint_transform or self._steps_with_dependencies or self._has_payload
        )
        return self._parsers[0] if len(self._parsers) == 1 and not has_other_inputs else None

    def select_keys(self, keys: Collection[str]) -> Decoder:
        """Return a decoder for only `keys`, or this one if any depends on an image's crop."""
        key_set = frozenset(keys)
        if key_set not in self._projections:
            separable_specs = {
                key: spec
                for key in key_set
                if (spec := self.resolved_features.get(key))
                and not (spec.reference_name or get_image_spec(spec))
            }
            decoder = self
            if len(separable_specs) == len(key_set) < len(self.resolved_features):
                decoder = Decoder(separable_specs, StoredSchema(), is_stored_schema=True)
                decoder._needs_key_check = False
            self._projections[key_set] = decoder
        return self._projections[key_set]

    def decode(self, data: Bytes, bounds: Ints, context: DecodeContext) -> Columns:
        """Return the columns of the frames `data[bounds[i]:bounds[i + 1]]`, or raise `RowError`."""
        row_count = len(bounds) - 1
        parsed = []
        for parser, specs in zip(self._parsers, self._specs_by_parser, strict=True):
            parsed_columns, mismatched_rows = parser.parse(data, bounds)
            if mismatched_rows:
                row = mismatched_rows[0]
                raise self._build_mismatch_error(row, get_payload(data, bounds, row), specs)
            parsed.append(parsed_columns)
        if self._has_payload:
            parsed.append([extract_payloads(data, bounds)])
        if row_count and self._needs_key_check:
            check_optional_keys(get_payload(data, bounds, 0), self._specs_by_key, self._schema)
            self._needs_key_check = False
        # The placeholders give the dict the order of `features`.
        columns: Columns = dict.fromkeys(self._input_names, _PLACEHOLDER_COLUMN)
        try:
            for name, build, parser_index, column_index in self._steps_without_dependencies:
                columns[name] = build(parsed[parser_index][column_index], row_count, context)
            dependencies = {key: columns[key] for key in self._reused_names}
            for name, build, parser_index, column_index in self._dependency_steps:
                dependencies[name] = build(parsed[parser_index][column_index], row_count, context)
            for name, build, parser_index, column_index in self._steps_with_dependencies:
                step_context = context._replace(columns=dependencies, key=name)
                columns[name] = build(parsed[parser_index][column_index], row_count, step_context)
        except RowError as error:
            raise RowError(error.row, f"{name!r} {error.message}", error.kind) from None
        if self.joint_transform or context.cache_columns:
            return self.joint_transform.apply(columns, context)
        return columns

    def _build_mismatch_error(self, row: int, payload: bytes, parser_specs: Features) -> RowError:
        try:
            message = describe_record_mismatch(payload, parser_specs, self._specs_by_key)
        except DataError as error:
            return RowError(row, error.message, error.kind)
        if self._is_inferred:
            message += " " + suggest_features(self.features, payload)
        return RowError(row, message, "feature")


def _can_reuse_column(requested_spec: Spec | None, dependency_spec: Spec) -> bool:
    """Return whether the output column of `requested_spec` can serve as a dependency."""
    if requested_spec is None or requested_spec.key is not None:
        return False
    are_integers = requested_spec.layout.kind == dependency_spec.layout.kind == INT64
    is_dimension = are_integers and isinstance(dependency_spec, Fixed)
    return is_dimension or requested_spec == dependency_spec
