"""Checks that each key has one stored type in all records, since no spec reads two."""

from collections.abc import Mapping

from recordio.errors import UsageError
from recordio.features.specs.arrays import Tensor
from recordio.features.specs.base import Spec
from recordio.kernels.records.protobuf_wire import KIND_NAMES


class StoredTypeChecker:
    """Compares each record's specs with the first spec of each key, which `specs` contains."""

    def __init__(self) -> None:
        self.specs: dict[str, Spec] = {}

    def add_record(self, record: Mapping[str, Spec | None]) -> None:
        """Add the specs of one record, or raise `UsageError` and add none. None is a null value."""
        specs = {key: spec for key, spec in record.items() if spec is not None}
        for key, spec in specs.items():
            first_spec = self.specs.get(key, spec)
            if first_spec is not spec and _get_stored_type(first_spec) != _get_stored_type(spec):
                raise UsageError(
                    f"Can't store {key!r} as {_describe_type(spec)}: other records store it as "
                    f"{_describe_type(first_spec)}, and no spec reads both. Use one type for "
                    f"{key!r} in all records, or declare it in features= before the first record."
                )
        self.specs = specs | self.specs


def _get_stored_type(spec: Spec) -> tuple[int, bool]:
    layout = spec.layout
    return layout.kind, layout.is_feature_list


def _describe_type(spec: Spec) -> str:
    if isinstance(spec, Tensor):
        return f"a serialized {spec.dtype} tensor" if spec.dtype else "a serialized tensor"
    dtype = KIND_NAMES[spec.layout.kind]
    return f"a feature list of {dtype}" if spec.layout.is_feature_list else dtype
