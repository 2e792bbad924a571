"""Logging and progress bars on stderr. The level of the logger "tercel" controls both."""

import logging
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

# Markup and emoji codes are disabled, because messages contain users' file and class names.
console = Console(stderr=True, markup=False, emoji=False, highlight=False)


class _ConsoleHandler(logging.Handler):
    """A handler that prints through `console`, which keeps log lines above a live progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        style = "yellow" if record.levelno >= logging.WARNING else None
        console.print(self.format(record), style=style, soft_wrap=True)


log = logging.getLogger("tercel")


@cache
def configure_logging() -> None:
    """Install the console handler on the "tercel" logger once, keeping any level that the application has set."""
    log.addHandler(_ConsoleHandler())
    log.propagate = False
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)


@contextmanager
def use_log_level(level: int) -> Iterator[None]:
    """Suppress records below `level` within the context. A level above INFO also disables progress bars."""
    previous_level = log.level
    log.setLevel(max(level, previous_level))
    try:
        yield
    finally:
        log.setLevel(previous_level)


_capturing_handler: ContextVar[logging.Handler | None] = ContextVar("capturing_handler", default=None)


@contextmanager
def capture_log(handler: logging.Handler) -> Iterator[None]:
    """Also send this thread's records to `handler`, except those within a nested `capture_log`."""
    token = _capturing_handler.set(handler)
    handler.addFilter(lambda _: _capturing_handler.get() is handler)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        _capturing_handler.reset(token)


class ProgressCallback(Protocol):
    def __call__(self, count: int = 1, note: str = "") -> None: ...


@contextmanager
def show_progress(title: str, total: int, initial_count: int = 0) -> Iterator[ProgressCallback]:
    """Show a progress bar that starts at `initial_count` of `total`, and yield the callback that advances it."""
    progress = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("left  {task.fields[note]}", markup=False),
        console=console,
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=300,
        redirect_stdout=False,
        disable=not (console.is_terminal or console.is_jupyter) or not log.isEnabledFor(logging.INFO),
    )
    with progress:
        task = progress.add_task(title, total=total, completed=initial_count, note="")
        yield lambda count=1, note="": progress.update(task, advance=count, note=note)


def format_command(*arguments: object) -> str:
    """Return a `tercel` command line that is safe to paste into this system's shell."""
    return " ".join(["tercel", *(_quote_argument(str(argument)) for argument in arguments)])


def _quote_argument(argument: str) -> str:
    if sys.platform != "win32":
        return shlex.quote(argument)
    return argument if re.fullmatch(r"[\w:./\\-]+", argument) else f'"{argument}"'  # cmd.exe has no single quotes.
