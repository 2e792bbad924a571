"""Rendering of blocks to a self-contained HTML file, which may overwrite only an earlier report."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import jinja2

from tercel import __version__
from tercel.errors import OutputError
from tercel.reports.blocks import Finding, Section, Tile
from tercel.utils.file_io import create_directory, write_atomically

FILE_SIGNATURE = "Written by Tercel"
"""The text near the start of every report file. Only files that contain it may be overwritten."""


@dataclass(frozen=True)
class Page:
    title: str
    subtitle: str
    tiles: Sequence[Tile]
    findings: Sequence[Finding]
    sections: Sequence[Section]

    def write(self, path: Path) -> None:
        sections = [section for section in self.sections if section.blocks]
        html = _load_template().render(vars(self), sections=sections, signature=FILE_SIGNATURE, version=__version__)
        write_text(path, html)


@cache
def _load_template() -> jinja2.Template:
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["type_name"] = lambda value: type(value).__name__
    return environment.get_template("page.html")


def check_replaceable(paths: Iterable[Path]) -> None:
    """Create the parent directories of `paths`, and raise `OutputError` if an existing file lacks `FILE_SIGNATURE`."""
    for path in paths:
        create_directory(path.parent)
        if path.exists():
            with path.open("rb") as file:
                if FILE_SIGNATURE.encode() not in file.read(200):
                    message = f"{path} is not a report and would be replaced. Select another directory with --out."
                    raise OutputError(message, parameter="out", value=path.parent)


def write_text(path: Path, text: str) -> None:
    check_replaceable([path])
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(text.encode(errors="backslashreplace"))  # File names may contain surrogates.
