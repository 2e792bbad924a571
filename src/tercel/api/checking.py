"""`tercel.check`. It never imports torch."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tercel.config import DataConfig, build_config
from tercel.data import overview
from tercel.data.dataset import MAX_UNUSABLE_FRACTION, Dataset
from tercel.data.diagnostics import Problem, Severity
from tercel.data.discovery.format_detection import select_source
from tercel.data.files import cache
from tercel.data.files.directory import DatasetDirectory
from tercel.data.files.manifest import ManifestWriter, create_output_directory
from tercel.errors import TercelError
from tercel.utils.console import configure_logging
from tercel.utils.file_io import StrPath, create_directory

MIN_TRAIN_IMAGES = 10
CONTACT_SHEET_FILE = "labels.jpg"


@dataclass
class CheckResult:
    """The result of `check`."""

    format: str | None = None
    task: str | None = None
    classes: list[str] = field(default_factory=list)
    splits: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The usable "images" and "objects" of each split, and its other statistics."""
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """The reader's inferred settings, and the flags that override them."""
    seconds: dict[str, float] = field(default_factory=dict)
    sheet: Path | None = None
    """The contact sheet: sample images with their labels drawn."""
    unused_files: dict[str, list[str]] = field(default_factory=dict)
    """Every file under the dataset's directory that is not used, by reason."""

    @property
    def ok(self) -> bool:
        """False if unusable files or labels would stop `train`."""
        return not any(problem.severity == "error" for problem in self.problems)


def check(data: StrPath, *, out: StrPath | None = None, **settings: Any) -> CheckResult:
    """Read and validate a dataset as `train` does, and return all problems instead of raising.

    Args:
        data: A dataset directory or an annotation file.
        out: The output directory for the contact sheet. Default: Tercel's cache.
        **settings: The fields of `DataConfig`.
    """
    configure_logging()
    config, result = build_config(DataConfig, settings), CheckResult()
    directory = DatasetDirectory.open(Path(data).expanduser(), config.labels)
    try:
        source = select_source(directory, config)
        result.format = source.format
        dataset = Dataset.from_source(directory, source, config)
        result.task, result.classes = dataset.task, dataset.classes
        result.splits = {name: overview.compute_statistics(split) for name, split in dataset.items()}
        result.problems = [*_list_unusable_problems(dataset), *dataset.diagnostics]
        result.problems += _list_split_warnings(result.splits)
        result.notes, result.seconds = dataset.diagnostics.notes, dataset.seconds
        result.unused_files = dataset.diagnostics.unused_files
        contact_sheet = overview.draw_contact_sheet(dataset)
    except TercelError as error:
        result.problems.insert(0, Problem("error", str(error)))
        return result
    if contact_sheet and out is not None:
        result.sheet = create_output_directory(out, "checks", "check", [CONTACT_SHEET_FILE]) / CONTACT_SHEET_FILE
        contact_sheet.save(result.sheet, quality=90)
        ManifestWriter().record_file(result.sheet)
    elif contact_sheet:
        with suppress(OSError, TercelError):  # With a read-only cache, the contact sheet is omitted.
            path = cache.get_cache_path(directory.root, "sheet", ".jpg")
            contact_sheet.save(create_directory(path.parent) / path.name, quality=90)
            result.sheet = path
    return result


def _list_unusable_problems(dataset: Dataset) -> list[Problem]:
    required_splits = [name for name in dataset if name != "test"]
    is_fatal = dataset.refusal(required_splits, MAX_UNUSABLE_FRACTION) is not None
    severities: dict[str, Severity] = {}
    for name, split in reversed(list(dataset.items())):
        for record in split.unusable:
            severities[str(record.error)] = "error" if is_fatal and name in required_splits else "warning"
    return [Problem(severity, message) for message, severity in severities.items()]


def _list_split_warnings(splits: dict[str, dict[str, Any]]) -> list[Problem]:
    if "train" not in splits:
        return [Problem("warning", "There is no training split, so this dataset can only be used for evaluation.")]
    warnings = []
    if splits["train"]["images"] < MIN_TRAIN_IMAGES:
        message = f"The train split has under {MIN_TRAIN_IMAGES} images, which is too few for a useful model."
        warnings.append(Problem("warning", message))
    if empty_classes := [name for name, count in splits["train"].get("per_class", {}).items() if not count]:
        warnings.append(Problem("warning", "Classes with no training object", empty_classes))
    return warnings
