"""Defines and validates the options that specify how an image set is labeled."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, get_args

from recordio.arguments import validate_choice, validate_integer
from recordio.errors import UsageError
from recordio.formatting import format_option
from recordio.tables.options import TableOptions, check_table_options
from recordio.types import PathLike

LabelType: TypeAlias = Literal["class", "classes", "number", "text"]
BoxFormat: TypeAlias = Literal["xyxy", "xywh", "cxcywh"]
ColumnSelector: TypeAlias = str | int  # a column's name, or its number counted from 1
DataFrame: TypeAlias = Any  # a pandas, Polars or Arrow table
LabelSource: TypeAlias = PathLike | Sequence[Mapping[str, object]] | DataFrame


class LabelOptions(TableOptions, total=False):
    """Overrides for label detection. An option that is absent or None is detected."""

    labels: LabelSource | Sequence[PathLike] | Mapping[str, LabelSource] | None
    image_column: ColumnSelector | None
    label_column: ColumnSelector | Iterable[ColumnSelector] | None
    label_separator: str | None
    label_type: LabelType | None
    no_label: bool
    classes: PathLike | Sequence[str] | None
    class_depth: int | None
    masks: PathLike | None
    box_format: BoxFormat | None


def check_label_options(options: LabelOptions) -> None:
    """Raise if an option is unknown or invalid, or conflicts with another."""
    check_table_options(options, LabelOptions.__annotations__)
    validate_choice("label_type", options.get("label_type"), None, *get_args(LabelType))
    validate_choice("box_format", options.get("box_format"), None, *get_args(BoxFormat))
    if options.get("class_depth") is not None:
        validate_integer("class_depth", options["class_depth"], 1)
    for name in ("label_column", "class_depth"):
        if options.get("no_label") and options.get(name):
            raise UsageError(
                f"{format_option(name, options.get(name))} can't be combined with "
                f"{format_option('no_label', True)}. Remove one of them."
            )
