"""Staged output: a killed process leaves no partial dataset in the output directory, and does not block a retry."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from tercel.errors import OutputError, format_list
from tercel.utils.file_io import create_directory, read_json, write_atomically

_WORK_DIRECTORY = ".tercel-convert"
_STAGING_DIRECTORY, _MOVE_LIST, _LOCK_FILE = "staged", "moves.json", "lock"
_TEMPORARY_NAME = re.compile(rf"{re.escape(_WORK_DIRECTORY)}|\.partial-[\d-]+")
"""The second alternative matches the temporary directories of earlier releases."""


def check_output_directory(directory: Path) -> None:
    """Raise if `directory` contains anything except the temporary files of an interrupted `stage_output`."""
    if not directory.exists():
        return
    if not directory.is_dir():
        raise OutputError(f"{directory} is not a directory. Choose a new path.", parameter="out", value=directory)
    names = {path.name for path in directory.iterdir() if not _TEMPORARY_NAME.fullmatch(path.name)}
    if names := names - _find_moved_names(directory):
        message = f"{directory} is not empty: it contains {format_list(sorted(names), 3)}. Choose a new output path."
        raise OutputError(message, parameter="out", value=directory)


@contextmanager
def stage_output(directory: Path) -> Iterator[Path]:
    """Yield a hidden directory to write to, and move its content into `directory` on success."""
    work_directory = create_directory(directory / _WORK_DIRECTORY)
    staging_directory = work_directory / _STAGING_DIRECTORY
    lock = filelock.FileLock(work_directory / _LOCK_FILE, timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        message = f"Another process is writing to {directory}. Wait until it exits, or choose another output path."
        raise OutputError(message, parameter="out", value=directory) from None
    try:
        check_output_directory(directory)
        _discard_partial_output(directory)
        staging_directory.mkdir()
        yield staging_directory
        staged_names = [path.name for path in staging_directory.iterdir()]
        with write_atomically(work_directory / _MOVE_LIST) as temporary_path:
            temporary_path.write_text(json.dumps(staged_names))
        for name in staged_names:
            (staging_directory / name).rename(directory / name)
    finally:
        _discard_partial_output(directory)
        lock.release()
        with suppress(OSError):  # Another process may have started meanwhile.
            (work_directory / _LOCK_FILE).unlink(missing_ok=True)
            work_directory.rmdir()


def _find_moved_names(directory: Path) -> set[str]:
    """Return the names that were already moved into `directory`, if the final moves were interrupted."""
    work_directory = directory / _WORK_DIRECTORY
    if not (work_directory / _MOVE_LIST).is_file():
        return set()
    names = set(read_json(work_directory / _MOVE_LIST, list[str]))
    pending_names = {name for name in names if (work_directory / _STAGING_DIRECTORY / name).exists()}
    return (names - pending_names) & {path.name for path in directory.iterdir()} if pending_names else set()


def _discard_partial_output(directory: Path) -> None:
    work_directory = directory / _WORK_DIRECTORY
    for name in _find_moved_names(directory):
        (directory / name).rename(work_directory / _STAGING_DIRECTORY / name)
    for path in work_directory.glob(f"*{_MOVE_LIST}*"):
        path.unlink()
    shutil.rmtree(work_directory / _STAGING_DIRECTORY, ignore_errors=True)
