"""Resolves a command's output path from -o/--output or from its last positional argument."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from recordio.cli.options import PATH, CommandFunction
from recordio.formatting import escape_unprintable

output_option = click.option(
    "-o",
    "--output",
    metavar="OUT",
    type=PATH,
    help="Output path, as an alternative to a positional OUT.",
)
paths_argument = click.argument("paths", nargs=-1, required=True, metavar="SRC... [OUT]", type=PATH)


def add_sources_and_output(command: CommandFunction) -> CommandFunction:
    """Declare `SRC... [OUT]` and `--output`, and call `command` with `source` and `out`."""

    @paths_argument
    @output_option
    @functools.wraps(command)
    def call_command(paths: Sequence[str], output: str | None, **arguments: Any) -> Any:
        sources, output_path = split_paths(paths, output)
        return command(source=sources, out=output_path, **arguments)

    return call_command


def split_paths(paths: Sequence[str], output: str | None) -> tuple[Sequence[str], str]:
    """Return the sources and the output path: `output`, or else the last of `paths`.

    The shell expands `SRC/*` before the command runs, so if OUT is omitted, the last match is
    parsed as OUT. A positional output that could be such a match is therefore rejected.
    """
    if output is not None:
        return paths, output
    *sources, output = paths
    if not sources:
        raise click.UsageError("Missing OUT. Pass SRC and then OUT, or SRC and -o OUT.")
    if _has_content(output) and _is_beside_sources(output, sources):
        display_path = escape_unprintable(output)
        raise click.UsageError(
            f"OUT would be {display_path}, which exists beside a source and could be the last "
            "match of a glob. If it is a source, add -o OUT. If it is the output, pass it as "
            f"-o {display_path}, with --overwrite to replace existing files."
        )
    return sources, output


def _has_content(output: str) -> bool:
    return bool(os.listdir(output)) if os.path.isdir(output) else os.path.lexists(output)


def _is_beside_sources(output: str, sources: Sequence[str]) -> bool:
    """Return whether `output` has the depth of a source, and one glob could match both.

    It is then below the sources' common directory or, after `*/train.tfrecord`, has the same name.
    """
    output_components = _resolve_components(output)
    source_paths = [_resolve_components(source) for source in sources]
    common_directory = tuple(os.path.commonprefix([components[:-1] for components in source_paths]))
    is_below_common_directory = output_components[: len(common_directory)] == common_directory
    return any(
        len(components) == len(output_components)
        and (is_below_common_directory or components[-1] == output_components[-1])
        for components in source_paths
    )


def _resolve_components(path: str) -> tuple[str, ...]:
    """Return the components of the absolute `path`, resolving symbolic links except the last."""
    absolute_path = Path(os.path.abspath(path))
    return (*absolute_path.parent.resolve().parts, absolute_path.name)
