"""The options that override the automatic detection of a table's format or of the labels."""

import click

from recordio.cli.options import (
    NON_NEGATIVE_INTEGER,
    PATH,
    POSITIVE_INTEGER,
    CommandFunction,
    Decorator,
)


def _combine_options(*options: Decorator) -> Decorator:
    def add_options(command: CommandFunction) -> CommandFunction:
        for option in reversed(options):
            command = option(command)
        return command

    return add_options


def _create_repeatable_option(
    flag: str, metavar: str, help_text: str, value_type: click.Path | None = None
) -> Decorator:
    """Return an option whose value is a tuple, or None if the flag is absent."""
    return click.option(
        flag,
        metavar=metavar,
        type=value_type,
        multiple=True,
        callback=lambda context, parameter, values: values or None,
        help=f"{help_text} Can be repeated.",
    )


table_options = _combine_options(
    click.option(
        "--separator", metavar="CHAR", help="Field delimiter of a table: a character, tab or space."
    ),
    click.option(
        "--header-line",
        type=NON_NEGATIVE_INTEGER,
        metavar="N",
        help="Line number of the header row, or 0 if there is none.",
    ),
    click.option("--sheet", metavar="NAME", help="Worksheet to read from an Excel workbook."),
    click.option(
        "--decimal",
        type=click.Choice([".", ","]),
        metavar="CHAR",
        help="Decimal separator: a period or a comma. The other is the thousands separator.",
    ),
    _create_repeatable_option("--missing", "TEXT", "Cell text that means a missing value."),
    _create_repeatable_option("--text-column", "NAME", "Column to store as text, without parsing."),
)
label_options = _combine_options(
    _create_repeatable_option(
        "--labels",
        "[SPLIT=]FILE",
        "Label list or table, COCO .json, YOLO .yaml, or directory of .xml or .txt files, for all "
        "images or for one split.",
        PATH,
    ),
    click.option(
        "--image-column", metavar="NAME", help="Name or number of the column with the image paths."
    ),
    _create_repeatable_option("--label-column", "NAME", "Name or number of a label column."),
    click.option(
        "--label-separator",
        metavar="CHAR",
        help="Delimiter between the labels in a multi-label cell: a character, space or none.",
    ),
    click.option(
        "--label-type",
        type=click.Choice(["class", "classes", "number", "text"]),
        help="Type of the label: single-label, multi-label, regression target or text. Default: "
        "inferred from the values.",
    ),
    click.option(
        "--no-label", is_flag=True, help="Use neither a column nor directory names as labels."
    ),
    click.option(
        "--classes",
        metavar="FILE",
        type=PATH,
        help="Take the class indices from this list of class names, or from this dataset.",
    ),
    click.option(
        "--class-depth",
        type=POSITIVE_INTEGER,
        metavar="N",
        help="Use the directories at depth N below SRC as the classes.",
    ),
    click.option(
        "--masks",
        metavar="DIR",
        type=PATH,
        help="Directory or table column of the segmentation masks, or none.",
    ),
    click.option(
        "--box-format",
        type=click.Choice(["xyxy", "xywh", "cxcywh"]),
        help="Coordinate format of the bounding boxes.",
    ),
)
