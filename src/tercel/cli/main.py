"""The entry point of the `tercel` command."""

import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from cyclopts import App, CycloptsError, Parameter

from tercel import __version__
from tercel.cli.usage_errors import format_usage_error
from tercel.errors import TercelError

SUBCOMMANDS = "demo", "check", "convert", "train", "eval", "score", "predict", "export", "report", "models", "bench"


def _format_default(default: Any) -> Any:
    """Format `default` as a command-line value. Return None, which hides it, if it is empty or False."""
    if default is False or default in (None, (), {}):
        return None
    return " ".join(map(str, default)) if isinstance(default, tuple) else str(default)


app = App(
    name="tercel",
    version=__version__,
    help="Train, score, run and export object detectors and segmenters on your own images.",
    help_format="plaintext",
    default_parameter=Parameter(negative_iterable=(), negative_none=(), show_default=_format_default),
    suppress_keyboard_interrupt=False,
    result_action="return_int_as_exit_code_else_zero",
)
for index, subcommand in enumerate(SUBCOMMANDS):
    app.command(import_module(f"tercel.cli.{subcommand}").run_command, name=subcommand)
    app[subcommand].sort_key = index


def run(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status. User errors are printed without a traceback."""
    try:
        return app(arguments, exit_on_error=False, print_error=False)
    except CycloptsError as error:
        message, exit_status = f"Error: {format_usage_error(error)}", 2
    except BrokenPipeError:  # as in `tercel models | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Otherwise the flush at exit fails.
        return 141
    except (TercelError, OSError) as error:
        message, exit_status = f"Error: {error}", 1
    except KeyboardInterrupt:
        message, exit_status = "Stopped.", 130
    print(message, file=sys.stderr)
    return exit_status


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # The console's encoding may lack a class name's characters.
    if os.environ.get("RANK", "0") != "0" and "WORLD_SIZE" in os.environ:  # Under torchrun, only rank 0 prints.
        sys.stdout = io.StringIO()
    sys.exit(run())
