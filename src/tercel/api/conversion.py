"""`tercel.convert`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from tercel.config import DataConfig, TargetFormat, build_config
from tercel.data.dataset import Dataset
from tercel.data.writers.base import DatasetWriter
from tercel.data.writers.registry import get_write_function
from tercel.data.writers.staging import check_output_directory, stage_output
from tercel.errors import make_unknown_choice_error
from tercel.utils.console import configure_logging, log
from tercel.utils.file_io import StrPath, make_output_error


@dataclass(frozen=True)
class ConversionResult:
    path: Path
    images: int
    lost: dict[str, int]
    """The count of each type of information that the target format cannot store."""


def convert(data: Any, out: StrPath, *, to: TargetFormat, **settings: Any) -> ConversionResult:
    """Write a dataset, with its repaired labels and copies of its images, in another format.

    Args:
        data: A dataset directory, an annotation file, a `Dataset` or a sequence of samples.
        out: A new or empty output directory.
        to: The target format.
        **settings: The fields of `DataConfig`.
    """
    configure_logging()
    output_directory = Path(out).expanduser()
    if to not in get_args(TargetFormat):
        raise make_unknown_choice_error("target format", to, get_args(TargetFormat))
    check_output_directory(output_directory)
    dataset = Dataset.read(data, build_config(DataConfig, settings))
    is_directory = isinstance(data, str | Path) and Path(data).is_dir()
    if is_directory and output_directory.resolve().is_relative_to(Path(data).resolve()):
        message = f"--out {output_directory} is inside {data}, which would duplicate labels. Choose a path outside it."
        raise make_output_error(message, output_directory)
    dataset.describe()
    dataset.require(list(dataset))
    write_dataset = get_write_function(dataset, to)
    with stage_output(output_directory) as staging_directory:
        write_dataset(writer := DatasetWriter(dataset, staging_directory))
    for description, count in writer.loss_counts.items():
        log.warning(f"{description} ({count:,}): the {to} format cannot store them.")
    return ConversionResult(output_directory, sum(map(len, dataset.values())), dict(writer.loss_counts))
