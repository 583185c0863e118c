"""Explains why a record does not match its specs, and detects misspelled keys."""

import os
import re
from collections.abc import Collection

from recordio.errors import DataError, UsageError
from recordio.features.resolution import StoredSchema
from recordio.features.schema import Features, Schema, format_features_as_code
from recordio.features.specs.arrays import Raw, describe_size_mismatch
from recordio.features.specs.base import Spec
from recordio.format.example_decoder import FeatureValues, decode_sequence_example, get_feature_kind
from recordio.formatting import format_count, format_name_list, format_suggestion
from recordio.kernels.records.protobuf_wire import KIND_NAMES


def check_optional_keys(payload: bytes, specs: Features, schema: StoredSchema) -> None:
    """Raise `UsageError` if an optional key of `specs` seems to be a mistake, given one record.

    Such a key would otherwise be empty, or have its default, in every record without any error.
    """
    optional_keys = [key for key, spec in specs.items() if spec.layout.is_optional]
    if not optional_keys:
        return
    try:
        context, feature_lists = decode_sequence_example(payload)
    except DataError:
        return
    unread_keys = sorted({*context, *feature_lists} - specs.keys())
    for key in optional_keys:
        is_feature_list = specs[key].layout.is_feature_list
        if key in (feature_lists if is_feature_list else context):
            continue
        if key in context or key in feature_lists:
            hint = _suggest_section(key, feature_lists)
        elif similar_key := next((name for name in unread_keys if _is_typo(key, name)), None):
            hint = f" Did you mean {similar_key!r}? If not, request both keys."
        else:
            continue
        if not _has_stored_key(schema, key, is_feature_list):
            raise UsageError(f"None of the sampled records has the key {key!r}.{hint}")


def _has_stored_key(schema: StoredSchema, key: str, is_feature_list: bool) -> bool:
    return any(
        spec.get_stored_key(name) == key and spec.layout.is_feature_list == is_feature_list
        for name, spec in schema.get_features().items()
    )


def _is_typo(requested_key: str, stored_key: str) -> bool:
    """Return whether the keys differ only in case, separators, one letter or one transposition."""
    left, right = (re.sub(r"[\W_]", "", key.lower()) for key in (requested_key, stored_key))
    if left == right:
        return True
    prefix_length = len(os.path.commonprefix((left, right)))
    reversed_tails = left[prefix_length:][::-1], right[prefix_length:][::-1]
    suffix_length = len(os.path.commonprefix(reversed_tails))
    left_difference = left[prefix_length : len(left) - suffix_length]
    right_difference = right[prefix_length : len(right) - suffix_length]
    if min(len(left), len(right)) < 4 or re.search(r"\d", left_difference + right_difference):
        return False  # `x` and `y`, or `feature1` and `feature2`, are different keys.
    is_transposition = len(left_difference) == 2 and left_difference == right_difference[::-1]
    return is_transposition or max(len(left_difference), len(right_difference)) <= 1


def _suggest_section(key: str, feature_list_keys: Collection[str]) -> str:
    """Return the remedy for a `key` that is stored in the other section of a SequenceExample."""
    if key in feature_list_keys:
        return " It is a feature list: use FeatureList."
    return " It is not a feature list: use Fixed or VarLen."


def describe_record_mismatch(payload: bytes, parser_specs: Features, all_specs: Features) -> str:
    """Return why the parser for `parser_specs` rejected `payload`. Both dicts are by stored key.

    Raise `DataError` if `payload` is not an Example.
    """
    context, feature_lists = decode_sequence_example(payload)
    for key, spec in parser_specs.items():
        if spec.layout.is_feature_list:
            for step_index, values in enumerate(feature_lists.get(key, [])):
                if mismatch := _describe_value_mismatch(spec, values):
                    return f"Step {step_index} of {key!r} {mismatch}"
        elif context.get(key) is not None:
            if mismatch := _describe_value_mismatch(spec, context[key]):
                return f"{key!r} {mismatch}"
        elif not spec.layout.is_optional:
            return _describe_missing_key(key, spec, context, feature_lists)
    # All specs match, so a strict parser has found another key.
    unexpected_keys = [
        key for key in context if key not in all_specs or all_specs[key].layout.is_feature_list
    ]
    unexpected_keys += [key for key in feature_lists if key not in all_specs or key in context]
    return f"The record has the unexpected key {format_name_list(map(repr, unexpected_keys))}."


def _describe_missing_key(
    key: str, spec: Spec, context_keys: Collection[str], feature_list_keys: Collection[str]
) -> str:
    if key in context_keys:
        return f"{key!r} is null (it has no kind). Pass a default, or use VarLen."
    record_keys = [*context_keys, *feature_list_keys]
    if key in feature_list_keys:
        hint = _suggest_section(key, feature_list_keys)
    else:
        remedy = "pass many=True" if hasattr(spec, "many") else "pass a default or use VarLen"
        hint = format_suggestion(key, record_keys) or f" If the key is optional, {remedy}."
    return (
        f"The record has no {key!r}; it has {format_name_list(map(repr, record_keys), 12)}.{hint}"
    )


def _describe_value_mismatch(spec: Spec, values: FeatureValues) -> str | None:
    """Return why `values` does not match `spec`, as a message without a subject, or None."""
    layout = spec.layout
    if values is not None and (kind := get_feature_kind(values)) != layout.kind:
        return f"contains {KIND_NAMES[kind]}, but {spec!r} expects {KIND_NAMES[layout.kind]}."
    value_count = 0 if values is None else len(values)
    if layout.value_count not in (-1, value_count):
        if layout.is_feature_list:
            remedy = "shape=None"
        else:
            remedy = "many=True" if hasattr(spec, "many") else "VarLen"
        return (
            f"has {format_count(value_count, 'value')}, but {spec!r} expects {layout.value_count}. "
            f"If the number varies, use {remedy}."
        )
    array_spec = getattr(spec, "array_spec", spec)
    if isinstance(array_spec, Raw) and isinstance(values, list) and layout.byte_count >= 0:
        if len(values[0]) != layout.byte_count:
            return describe_size_mismatch(values[0], array_spec.dtype, array_spec.shape)
    return None


def suggest_features(inferred_features: Features, payload: bytes) -> str:
    """Return a remedy with the `features=` that reads both the sampled records and `payload`."""
    schema = Schema()
    schema.add_record(inferred_features)
    schema.add_payload(payload)
    instruction = "Pass"
    if schema.conflicting_keys:
        instruction = "No spec reads both types, so omit that key or skip such records, with"
    code = format_features_as_code(schema.get_features())
    return f"The features were inferred from a sample of the records. {instruction}\n{code}"
