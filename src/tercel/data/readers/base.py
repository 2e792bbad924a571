"""`ReadContext`, and the `AnnotationSource` and `DataError` factories used by all readers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tercel.config import DataConfig
from tercel.data.annotations import AnnotationSource, AnnotationTable
from tercel.data.diagnostics import Diagnostics
from tercel.data.files.directory import DatasetDirectory
from tercel.errors import DataError
from tercel.tasks import Task

INSTANCE_TASKS: tuple[Task, ...] = ("instance", "detection")

MaskPair = tuple[str | None, str]
"""(image name, mask name). The image name is None if the image is missing."""


@dataclass(frozen=True)
class ReadContext:
    """The files and settings of one read of a dataset, and the diagnostics that it produces."""

    directory: DatasetDirectory
    config: DataConfig
    diagnostics: Diagnostics


TableReader = Callable[[ReadContext, Any], AnnotationTable]


def build_sources(
    format_name: str, tasks: tuple[Task, ...], read_table: TableReader, directory: DatasetDirectory, files: list[Any]
) -> list[AnnotationSource]:
    """Return one source that calls `read_table` on `files` (file names or `MaskPair`s), or [] if `files` is empty."""

    def read_source(config: DataConfig, diagnostics: Diagnostics) -> AnnotationTable:
        return read_table(ReadContext(directory, config, diagnostics), files)

    example_files = [file if isinstance(file, str) else file[1] for file in files[:1]]
    return [AnnotationSource(format_name, tasks, example_file, read_source) for example_file in example_files]


def make_data_error(path: object, problem: str, remedy: str = "") -> DataError:
    """Return a `DataError` for the invalid `path`. Its message joins `path`, `problem` and `remedy`."""
    return DataError(f"{path} {problem} {remedy}".rstrip(), parameter="data", value=path)
