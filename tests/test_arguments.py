"""Argument validation, and the function name that `public_api` adds to usage errors."""

import inspect
import pickle
from dataclasses import dataclass

import numpy as np
import pytest

from recordio import DataError, UsageError
from recordio.arguments import parse_size, public_api, validate_choice, validate_integer
from recordio.errors import PositionError


@public_api
def set_size(size, *, scale=1):
    """Return the scaled size."""
    return validate_integer("size", size, 1) * scale


@public_api
def raise_error(error):
    raise error


class Stage:
    @public_api
    def __init__(self, size):
        validate_integer("size", size, 1)

    @public_api
    def set_batch_size(self, size):
        return set_size(size)

    @classmethod
    @public_api
    def from_size(cls, size):
        return cls(size)


class DerivedStage(Stage):
    pass


@dataclass
class Options:
    size: int

    @public_api
    def __post_init__(self):
        validate_integer("size", self.size, 1)


def test_public_api_preserves_result_signature_and_docstring():
    assert set_size(2, scale=3) == 6
    assert str(inspect.signature(set_size)) == "(size, *, scale=1)"
    assert set_size.__doc__ == "Return the scaled size."


@pytest.mark.parametrize(
    ("function", "expected_name"),
    [
        (set_size, "set_size"),
        (Stage, "Stage"),
        (DerivedStage, "DerivedStage"),
        (Options, "Options"),
        (Stage(1).set_batch_size, "set_batch_size"),
        (Stage.from_size, "from_size"),
    ],
)
def test_usage_error_names_only_the_outermost_function_or_class(function, expected_name):
    with pytest.raises(UsageError) as error_info:
        function(0)
    expected = f"{expected_name}(): size must be an integer of at least 1; got 0."
    assert str(error_info.value) == expected


def test_message_that_already_names_the_function_is_unchanged():
    with pytest.raises(UsageError, match=r"^raise_error\(\): invalid$"):
        raise_error(UsageError("raise_error(): invalid"))


def test_usage_error_preserves_subclass_and_function_name_when_pickled():
    with pytest.raises(PositionError) as error_info:
        raise_error(PositionError("invalid"))
    restored_error = pickle.loads(pickle.dumps(error_info.value))
    assert type(restored_error) is PositionError
    assert str(restored_error) == "raise_error(): invalid"


@pytest.mark.parametrize("error_type", [DataError, ValueError])
def test_other_exceptions_are_unchanged(error_type):
    with pytest.raises(error_type, match="^invalid$"):
        raise_error(error_type("invalid"))


def test_numpy_integer_is_converted_to_int():
    assert type(validate_integer("size", np.uint8(3))) is int


@pytest.mark.parametrize("value", [-1, True, 2.0, "2", None])
def test_error_for_invalid_integer_names_parameter_and_value(value):
    with pytest.raises(UsageError, match=f"size .* got {value!r}"):
        validate_integer("size", value)


def test_error_for_invalid_choice_lists_the_choices():
    validate_choice("mode", "pad", "pad", "drop")
    with pytest.raises(UsageError, match="mode .* 'pad', 'drop'; got 'fill'"):
        validate_choice("mode", "fill", "pad", "drop")


@pytest.mark.parametrize(
    ("text", "expected"),
    [("12", 12), ("12B", 12), ("500M", 500 * 10**6), (" 1.5 gb", 15 * 10**8), ("2KiB", 2048)],
)
def test_size_is_parsed_with_decimal_or_binary_unit(text, expected):
    assert parse_size(text) == expected


def test_error_for_invalid_size_names_the_value():
    with pytest.raises(UsageError, match="'5 miles'"):
        parse_size("5 miles")
