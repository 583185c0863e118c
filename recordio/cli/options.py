"""The parameter types, parsers and options that several commands share."""

import re
from collections.abc import Callable
from typing import Any

import click

CommandFunction = Callable[..., Any]
Decorator = Callable[[CommandFunction], CommandFunction]

POSITIVE_INTEGER = click.IntRange(min=1)
NON_NEGATIVE_INTEGER = click.IntRange(min=0)
PATH = click.Path(readable=False)  # enables shell completion, but also accepts a URL or a glob


def _create_parser_callback(parse: Callable[[str], object], example: str) -> Callable[..., object]:
    """Return a click callback that applies `parse`, and shows `example` if that fails."""

    def parse_value(context: click.Context, parameter: click.Parameter, text: str | None) -> object:
        try:
            return None if text is None else parse(text)
        except ValueError:
            raise click.BadParameter(f"expected a value like {example}; got {text!r}.") from None

    return parse_value


def _parse_byte_count(text: str) -> int:
    from recordio.arguments import parse_size

    return parse_size(text)


def _parse_image_size(text: str) -> tuple[int, ...]:
    dimensions = tuple(map(int, re.split("[x×,]", text.lower())))
    return dimensions * 2 if len(dimensions) == 1 else dimensions


def _parse_fractions(text: str) -> list[float] | dict[str, float]:
    items = [item.replace("%", "").strip() for item in re.split("[,/]", text)]
    if "=" not in text:
        return [float(item) for item in items]
    return {name.strip(): float(value) for name, value in (item.split("=") for item in items)}


def _parse_ray_address(
    context: click.Context, parameter: click.Parameter, address: str | None
) -> bool | str:
    """Return False without the flag, True for the flag alone, and otherwise its address."""
    return False if address is None else address or True


source_argument = click.argument("source", nargs=-1, required=True, metavar="SRC...", type=PATH)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
split_option = click.option(
    "--split",
    metavar="NAME",
    help="Read only this split, such as train, train[:95%], train+val or all.",
)
allow_partial_option = click.option(
    "--allow-partial", is_flag=True, help="Accept a shard set with missing shards."
)
overwrite_option = click.option("--overwrite", is_flag=True, help="Replace existing output.")
threads_option = click.option(
    "--threads",
    type=POSITIVE_INTEGER,
    metavar="N",
    help="Number of threads. Default: one per available CPU core; on Ray, one per task.",
)
ray_option = click.option(
    "--ray",
    is_flag=False,
    flag_value="",
    metavar="[ADDRESS]",
    callback=_parse_ray_address,
    help="Run one task per shard on Ray, locally or on the cluster at ADDRESS.",
)
shards_option = click.option(
    "--shards",
    type=POSITIVE_INTEGER,
    metavar="N",
    help="Number of output shards. Default: chosen from the data size.",
)
max_bytes_option = click.option(
    "--max-bytes",
    metavar="SIZE",
    callback=_create_parser_callback(_parse_byte_count, "200M"),
    help="Maximum uncompressed size of a shard. Default: 256M.",
)
compression_option = click.option(
    "--compression",
    type=click.Choice(["none", "gzip", "zlib"], case_sensitive=False),
    help="Compression of the output. Default: inferred from its file extension, or none.",
)
seed_option = click.option(
    "--seed", type=NON_NEGATIVE_INTEGER, metavar="N", help="Random seed. Default: 0."
)
key_option = click.option(
    "--key", metavar="KEY", help="Feature key of the image. Default: detected from the contents."
)
size_option = click.option(
    "--size",
    metavar="HxW",
    callback=_create_parser_callback(_parse_image_size, "224 or 36x136"),
    help="Resize every image to this height and width.",
)
fractions_option = click.option(
    "--fractions",
    metavar="LIST",
    callback=_create_parser_callback(_parse_fractions, "0.8,0.1,0.1 or train=0.9,val=0.1"),
    help="Create stratified splits, such as 0.8,0.1,0.1 or train=0.9,val=0.1.",
)
