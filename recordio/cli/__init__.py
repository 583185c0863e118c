"""The `recordio` command line, which calls `recordio.commands` and prints the results.

Reading order:

1. This module: the entry point, which maps exceptions to exit statuses.
2. `commands`: the definition of each command, with `options`, `label_options` and `output_path`.
3. `output`, `conversion_output` and `record_output`: reports as text, laid out by `text_layout`.
"""

import io
import logging
import os
import sys

import click

from recordio.cli.commands import EXIT_INVALID_DATA, cli
from recordio.errors import DataError, Error, UsageError
from recordio.formatting import escape_unprintable, use_command_line_syntax
from recordio.redaction import redact_text
from recordio.system import PIPED_ENCODING, is_broken_pipe

_EXIT_USAGE_OR_IO_ERROR = 2
_EXIT_INTERRUPTED = 130  # 128 + SIGINT
_EXIT_BROKEN_PIPE = 141  # 128 + SIGPIPE
_COMPLETION_VARIABLE = "_RECORDIO_COMPLETE"


def _print_error(error: Exception) -> None:
    lines = redact_text(str(error)).split("\n")
    click.echo("Error: " + "\n".join(map(escape_unprintable, lines)), err=True)


def run_command(arguments: list[str]) -> int:
    """Run the command line `arguments`, print any expected error, and return the exit status."""
    try:
        with (
            use_command_line_syntax(),
            cli.make_context("recordio", arguments or ["--help"]) as context,
        ):
            exit_status = cli.invoke(context)
        sys.stdout.flush()
        return int(exit_status or 0)
    except click.exceptions.Exit as exit_request:
        return exit_request.exit_code
    except click.ClickException as error:
        message = io.StringIO()
        error.show(message)
        click.echo(redact_text(message.getvalue()), err=True, nl=False)
        return _EXIT_USAGE_OR_IO_ERROR
    except KeyboardInterrupt:
        click.echo("Interrupted.", err=True)
        return _EXIT_INTERRUPTED
    except DataError as error:
        _print_error(error)
        return EXIT_INVALID_DATA
    except (Error, OSError) as error:
        if isinstance(error, OSError) and is_broken_pipe(error):
            # The interpreter flushes stdout at exit, which would fail again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return _EXIT_BROKEN_PIPE
        if isinstance(error, UsageError):
            error.function_name = None  # the user ran a command, and called no Python function
        _print_error(error)
        return _EXIT_USAGE_OR_IO_ERROR


def main() -> None:
    """Run the `recordio` console script, or answer a shell's completion request."""
    if instruction := os.environ.get(_COMPLETION_VARIABLE):
        from click.shell_completion import shell_complete

        sys.exit(shell_complete(cli, {}, "recordio", _COMPLETION_VARIABLE, instruction))
    logging.basicConfig(format="%(message)s")
    encoding = None if "PYTHONIOENCODING" in os.environ else PIPED_ENCODING
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding=encoding, errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(run_command(sys.argv[1:]))
