"""Validates class names, and merges those of datasets whose labels are used together."""

from collections.abc import Iterable, Sequence

from recordio.errors import DataError, UsageError
from recordio.formatting import escape_unprintable, format_name_list


def validate_class_names(class_names: Sequence[str] | None) -> list[str] | None:
    """Return the argument `class_names` as a list of str, or None if it was not passed."""
    if isinstance(class_names, str | bytes):
        raise UsageError(f"class_names must be a list of names; got {class_names!r}.")
    return None if class_names is None else [str(name) for name in class_names]


def merge_class_names(
    datasets: Iterable[tuple[str, Sequence[str] | None]], remedy: str
) -> list[str] | None:
    """Return the longest list among the (dataset name, class names) pairs in `datasets`.

    Return None if any dataset has no class names. Unless each list is a prefix of the longest,
    raise a `DataError` that ends with `remedy`.
    """
    longest_names: list[str] = []
    longest_dataset = ""
    are_all_named = True
    for dataset, class_names in datasets:
        names = list(class_names or ())
        are_all_named &= bool(names)
        for label, (expected_name, name) in enumerate(zip(longest_names, names, strict=False)):
            if name != expected_name:
                raise DataError(
                    f"Label {label} is {expected_name!r} in {escape_unprintable(longest_dataset)}, "
                    f"whose classes are [{format_name_list(longest_names, 20)}], and {name!r} in "
                    f"{escape_unprintable(dataset)}, whose classes are "
                    f"[{format_name_list(names, 20)}]. {remedy}",
                    kind="classes",
                )
        if len(names) > len(longest_names):
            longest_names = names
            longest_dataset = dataset
    return longest_names if are_all_named and longest_names else None
