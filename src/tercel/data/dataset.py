"""`Dataset`: detects the annotation format, reads, validates and repairs annotations, and assigns images to splits."""

import os
import time
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tercel.config import DataConfig, build_config
from tercel.data import arrays
from tercel.data.annotations import AnnotationSource, AnnotationTable, ImageRecord
from tercel.data.deduplication.fingerprint import NEAR_DISTANCE, find_nearest_distances
from tercel.data.deduplication.grouping import is_copy_of
from tercel.data.deduplication.provenance import get_fingerprints
from tercel.data.diagnostics import Diagnostics
from tercel.data.discovery import split_assignment
from tercel.data.discovery.format_detection import select_source
from tercel.data.discovery.unused_files import report_unused_files
from tercel.data.files.directory import DatasetDirectory
from tercel.data.files.paths import infer_split
from tercel.data.imaging import exif_alignment
from tercel.data.imaging.pixel_checks import select_pixel_mapping
from tercel.data.imaging.pixel_mapping import PixelMapping
from tercel.data.repairs import repair_boxes
from tercel.data.split import TARGET_TYPES, Split
from tercel.drawing import Color, get_color
from tercel.errors import ConfigError, DataError, format_count, format_list, make_unknown_choice_error
from tercel.tasks import TASK_OUTPUTS, OutputType, Task, get_task
from tercel.utils.console import configure_logging, log

MAX_UNUSABLE_FRACTION = 0.01
"""Training skips missing or unreadable images if they are at most this fraction of all images."""
TRAIN_OVERLAP_MESSAGE = "that are also in train, as exact or near duplicates, which inflates its score"


@dataclass(frozen=True, eq=False, repr=False)
class Dataset(Mapping[str, Split]):
    """A mapping from split names ("train", "val" and "test", where present) to sequences of samples."""

    root: Path
    format: str
    task: Task
    classes: list[str]
    category_ids: list[int]
    """The id of each class in the annotation files."""
    colours: list[Color]
    splits: dict[str, Split]
    config: DataConfig
    diagnostics: Diagnostics
    seconds: dict[str, float] = field(default_factory=dict)
    """The duration of reading the annotations ("labels") and of validating the images ("images")."""

    @property
    def output_types(self) -> tuple[OutputType, ...]:
        """The output types that the samples have targets for."""
        return TASK_OUTPUTS[self.task]

    @property
    def has_own_val(self) -> bool:
        """Whether a validation split exists and does not consist only of duplicates of training images."""
        return "val" in self and not ("train" in self and is_copy_of(self["val"].records, self["train"].records))

    @classmethod
    def open(cls, data: Any, *, classes: Sequence[str] | None = None, **settings: Any) -> "Dataset":
        """Read a dataset, log its summary and diagnostics, and raise `DataError` if too many images are unusable.

        Args:
            data: A directory, an annotation file, a sequence of (image, boxes, labels[, masks]), or a dict of such
                sequences by split name.
            classes: The class names for the labels of a sequence.
            **settings: The fields of `DataConfig`.
        """
        configure_logging()
        dataset = cls.read(data, build_config(DataConfig, settings), classes)
        dataset.describe()
        dataset.require([name for name in dataset if name != "test"], MAX_UNUSABLE_FRACTION)
        return dataset

    @classmethod
    def read(cls, data: Any, config: DataConfig, classes: Sequence[str] | None = None) -> "Dataset":
        """Read a dataset without logging its diagnostics. Unusable images are recorded, and raise no error.

        Args:
            data: A directory, an annotation file, a sequence of samples, or a dict of sequences by split name.
            config: The settings for reading.
            classes: The class names for the labels of a sequence.
        """
        if isinstance(data, Dataset):
            return data.for_task(config.task)
        if isinstance(data, str | os.PathLike):
            if classes is not None:
                message = f"`classes` applies only to sequences; {data} defines its classes in its annotation files."
                raise ConfigError(message, parameter="classes", value=classes)
            directory = DatasetDirectory.open(Path(data).expanduser(), config.labels)
            return cls.from_source(directory, select_source(directory, config), config)
        return cls._from_sequences(data if isinstance(data, Mapping) else {"train": data}, config, classes)

    @classmethod
    def from_source(
        cls, directory: DatasetDirectory, source: AnnotationSource, config: DataConfig, with_images: bool = True
    ) -> "Dataset":
        """Read a dataset from `source`. `with_images=False` skips image decoding, EXIF alignment and box repair."""
        diagnostics, start_time = Diagnostics(), time.perf_counter()
        table = source.read(config, diagnostics)
        _check_duplicate_records(table.records, diagnostics)
        split_indices = split_assignment.assign_splits(table.records, directory, table.is_from_masks, diagnostics)
        read_end_time = time.perf_counter()
        if with_images:
            metadata = exif_alignment.inspect_images(table, directory, config)
            exif_alignment.align_annotations(table, metadata, config, diagnostics)
            table.annotations = repair_boxes(table, diagnostics, config.axis_order)
            record_metadata = [(table.records[index], image_metadata) for index, image_metadata in metadata.items()]
            table.pixel_mapping = select_pixel_mapping(record_metadata, config, diagnostics)
        report_unused_files(directory, table, split_indices, diagnostics)
        dataset = cls._from_table(directory.root, source.format, table, split_indices, config, diagnostics)
        dataset.seconds.update(labels=read_end_time - start_time, images=time.perf_counter() - read_end_time)
        return dataset

    @classmethod
    def _from_sequences(cls, data: Mapping[str, Any], config: DataConfig, classes: Sequence[str] | None) -> "Dataset":
        for name, items in data.items():
            if infer_split(str(name)) not in ("train", "val", "test"):
                raise make_unknown_choice_error("split", str(name), ["train", "val", "test"])
            if not hasattr(items, "__len__") or not hasattr(items, "__getitem__"):
                message = f"`data` must be a path or an indexable sequence; got {type(items).__name__}."
                raise ConfigError(message, parameter="data", value=items)
        splits, diagnostics = {str(infer_split(name)): items for name, items in data.items()}, Diagnostics()
        if splits and all(isinstance(items, Split) for items in splits.values()):
            first_split = next(iter(splits.values()))
            if any(split.classes != first_split.classes for split in splits.values()):
                message = f"The splits {list(data)} in `data` have different classes. Pass splits of one dataset."
                raise DataError(message, parameter="data", value=list(data))
            class_info = first_split.classes, first_split.category_ids, first_split.colors
            return cls(first_split.root, "python", first_split.task, *class_info, splits, config, diagnostics).for_task(
                config.task
            )
        table = arrays.read_sequences(splits, classes, config, diagnostics)
        indices = {name: [i for i, record in enumerate(table.records) if name in record.splits] for name in splits}
        return cls._from_table(Path("the given sequence"), "python", table, indices, config, diagnostics)

    @classmethod
    def _from_table(
        cls,
        root: Path,
        format_name: str,
        table: AnnotationTable,
        split_indices: dict[str, list[int]],
        config: DataConfig,
        diagnostics: Diagnostics,
    ) -> "Dataset":
        task = get_task([name for name, target_type in TARGET_TYPES.items() if target_type.is_default(table)])
        category_ids = table.category_ids or list(range(1, len(table.classes) + 1))
        class_info = table.classes, category_ids, table.colors or [*map(get_color, range(len(category_ids)))]
        all_images = Split(root, task, *class_info, table.records, table.annotations, table.pixel_mapping)
        splits = {}
        for name, indices in split_indices.items():
            unusable_records = [table.records[index] for index in indices if table.records[index].error]
            usable_indices = [index for index in indices if not table.records[index].error]
            split = all_images if len(usable_indices) == len(all_images) else all_images[usable_indices]
            splits[name] = replace(split, unusable=unusable_records)
        _warn_about_train_overlap(splits, diagnostics)
        _warn_about_similar_class_names(table.classes, diagnostics)
        return cls(root, format_name, task, *class_info, splits, config, diagnostics).for_task(config.task)

    def for_task(self, task: Task | None) -> "Dataset":
        """Return the dataset with the targets of `task`, or raise `DataError` if it lacks those annotations.

        Args:
            task: "detection", "instance" or "semantic". None keeps the current task.
        """
        if task is None or task == self.task:
            return self
        if not any(len(split) for split in self.values()):
            return replace(self, task=task)
        if task not in TASK_OUTPUTS:
            raise make_unknown_choice_error("task", task, TASK_OUTPUTS)
        for output_type in TASK_OUTPUTS[task]:
            target_type = None if output_type in self.output_types else TARGET_TYPES.get(output_type)
            if target_type and not any(target_type.is_derivable(split.annotations) for split in self.values()):
                message = target_type.error_message.format(root=self.root, task=task)
                raise target_type.error_type(message, parameter="task", value=task)
        return replace(self, task=task, splits={name: replace(split, task=task) for name, split in self.items()})

    def with_pixel_mapping(self, mapping: PixelMapping) -> "Dataset":
        return replace(self, splits={name: replace(split, pixel_mapping=mapping) for name, split in self.items()})

    def __getitem__(self, name: str) -> Split:
        return self.splits[self._resolve_split_name(name)]

    def __iter__(self) -> Iterator[str]:
        return iter(self.splits)

    def __len__(self) -> int:
        return len(self.splits)

    def __repr__(self) -> str:
        splits = ", ".join(f"{name} {split.format_summary()}" for name, split in self.items())
        classes = f"{format_count(len(self.classes), 'class', 'classes')} ({format_list(self.classes, 8)})"
        return f"{self.root}: {self.format} format, {self.task} labels, {classes}; {splits}"

    def split_to_score(self, name: str | None) -> str:
        """Return the canonical name of the split to evaluate.

        Args:
            name: A split name or a synonym, such as "valid". None selects "val", else "test", else "train".
        """
        return self._resolve_split_name(name or next((key for key in ("val", "test") if key in self), "train"))

    def _resolve_split_name(self, name: str) -> str:
        if (canonical_name := infer_split(name)) not in self.splits:
            message = f"{self.root} has no split '{name}'. Available: {format_list(list(self.splits)) or 'none'}."
            raise _UnknownSplitError(message, parameter="split", value=name)
        return str(canonical_name)

    def describe(self) -> None:
        """Log a summary of the dataset, and every repair and warning."""
        configure_logging()
        for line in (repr(self), *self.diagnostics.notes):
            log.info(line)
        for problem in self.diagnostics:
            log.warning(str(problem))

    def refusal(self, names: Sequence[str], tolerated_share: float) -> str | None:
        """Return the message of the error that `require` would raise, or None.

        Args:
            names: The splits to check.
            tolerated_share: The maximum fraction of missing or unreadable images.
        """
        unusable_records = [record for name in names for record in self[name].unusable]
        image_count = len(unusable_records) + sum(len(self[name]) for name in names)
        has_label_error = any(record.label_error for record in unusable_records)
        if self.config.skip_bad or (len(unusable_records) <= tolerated_share * image_count and not has_label_error):
            return None
        errors = [record.error for record in sorted(unusable_records, key=lambda record: not record.label_error)]
        heading = f"{len(unusable_records):,} of {format_count(image_count, 'image')} cannot be used:\n  "
        remedy = "\nFix them, or pass --skip-bad to skip them. `tercel check` lists them all."
        return heading + format_list(errors, 3, "\n  ") + remedy

    def require(self, names: Sequence[str], tolerated_share: float = 0) -> None:
        """Raise `DataError` for invalid annotations or too many unusable images, unless `config.skip_bad` is set.

        Args:
            names: The splits to check. Each skipped image is logged.
            tolerated_share: The maximum fraction of missing or unreadable images.
        """
        if message := self.refusal(names, tolerated_share):
            raise DataError(message, parameter="data", value=self.root)
        for record in (record for name in names for record in self[name].unusable):
            log.warning(f"Excluded image: {record.error}")


class _UnknownSplitError(ConfigError, KeyError):
    """An unknown split name. It subclasses `KeyError`, as `Mapping.get` and the `in` operator require."""

    __str__ = ValueError.__str__


def _check_duplicate_records(records: list[ImageRecord], diagnostics: Diagnostics) -> None:
    """Raise `DataError` if two files annotate the same image of `records` in one split; warn if one file repeats it."""
    first_records: dict[tuple[str, tuple[str, ...]], ImageRecord] = {}
    for record in records:
        if record.is_missing or (match := first_records.setdefault((record.name, record.splits), record)) is record:
            continue
        path = record.annotation_file
        if match.annotation_file != path:
            message = f"{match.annotation_file} and {path} both label {record.name}."
            raise DataError(f"{message} Select one file or directory with --labels.", parameter="labels", value=path)
        diagnostics.add_warning("Images that their label file lists more than once", [f"{path} ({record.name})"])


def _warn_about_similar_class_names(classes: list[str], diagnostics: Diagnostics) -> None:
    normalized_names = [unicodedata.normalize("NFKC", name).casefold().strip(". ") for name in classes]
    counts = Counter(normalized_names)
    similar_names = (repr(name) for name, key in zip(classes, normalized_names, strict=True) if counts[key] > 1)
    diagnostics.add_warning("Classes with near-identical names, which were not merged", similar_names)


def _warn_about_train_overlap(splits: dict[str, Split], diagnostics: Diagnostics) -> None:
    for split_name in sorted(splits.keys() - {"train"}) if "train" in splits else ():
        records = splits[split_name].records
        distances = find_nearest_distances(get_fingerprints(records), get_fingerprints(splits["train"].records))
        leaked = (record.name for record, distance in zip(records, distances, strict=True) if distance <= NEAR_DISTANCE)
        diagnostics.add_warning(f"Images of the {split_name} split {TRAIN_OVERLAP_MESSAGE}", leaked)
