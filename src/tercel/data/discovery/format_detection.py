"""Detection of a dataset's annotation format from its files."""

from dataclasses import replace
from pathlib import Path

from tercel.config import DataConfig
from tercel.data.annotations import AnnotationSource, AnnotationTable
from tercel.data.diagnostics import Diagnostics
from tercel.data.discovery.drafts import Drafts, exclude_draft_images, exclude_drafts, make_only_drafts_error
from tercel.data.discovery.unused_files import ALTERNATIVE_LABELS
from tercel.data.files.directory import DatasetDirectory
from tercel.data.files.paths import get_parent, is_image
from tercel.data.readers import (
    ade20k,
    cityscapes,
    class_masks,
    coco,
    coco_panoptic,
    cvat,
    instance_masks,
    label_studio,
    labelme,
    sbd,
    via,
    voc,
    yolo,
)
from tercel.data.readers.json_detection import find_json_files
from tercel.errors import ConfigError, DataError, TercelError, format_list
from tercel.utils.file_io import read_json, read_xml

_LABEL_FILE_READERS = (coco, voc, yolo, labelme, cvat, label_studio, via)
_BENCHMARK_READERS = (cityscapes, ade20k, sbd)
_MASK_READERS = (instance_masks, class_masks)
_PER_IMAGE_FORMATS = ("yolo", "labelme", "voc")


def select_source(directory: DatasetDirectory, config: DataConfig) -> AnnotationSource:
    """Return the annotation source in `directory` that matches `config`. Raise unless exactly one matches."""
    drafts = Drafts() if config.accept_drafts else exclude_drafts(directory)
    panoptic_sources = coco_panoptic.find_sources(directory)
    sources = [source for reader in _LABEL_FILE_READERS for source in reader.find_sources(directory)]
    benchmark_sources = [source for reader in _BENCHMARK_READERS for source in reader.find_sources(directory)]
    mask_sources = benchmark_sources = panoptic_sources + benchmark_sources
    if not benchmark_sources:
        mask_sources = [source for reader in _MASK_READERS for source in reader.find_sources(directory, config.task)]
    if len(sources) == 1 and mask_sources and config.format is None and (config.task is None or benchmark_sources):
        mask_sources = _drop_annotated_masks(mask_sources, sources[0], config)
    sources += mask_sources
    if not sources:
        raise make_only_drafts_error(directory) or _make_no_labels_error(directory)
    source = _choose_source(directory.root, sources, config)
    if source.format in _PER_IMAGE_FORMATS:
        exclude_draft_images(directory, drafts)

    def read_table(config: DataConfig, diagnostics: Diagnostics) -> AnnotationTable:
        directory.accessed.clear()  # files that only format detection accessed count as unused
        drafts.add_warnings(diagnostics)
        table = source.read(config, diagnostics)
        for alternative in (candidate for candidate in sources if candidate.example_file != source.example_file):
            _skip_alternative(directory, alternative, source, config)
        return table

    return replace(source, read=read_table)


def _drop_annotated_masks(
    mask_sources: list[AnnotationSource], label_source: AnnotationSource, config: DataConfig
) -> list[AnnotationSource]:
    """Return `mask_sources` without those whose example file, such as a_mask.png, is annotated by `label_source`."""
    if not any(is_image(source.example_file) for source in mask_sources):
        return mask_sources
    try:
        records = label_source.read(config, Diagnostics()).records
    except TercelError:  # raised again if `label_source` is selected
        return mask_sources
    annotated_names = {record.name for record in records if record.annotation_file != record.name}
    return [source for source in mask_sources if source.example_file not in annotated_names]


def _choose_source(root: Path, sources: list[AnnotationSource], config: DataConfig) -> AnnotationSource:
    matches = [source for source in sources if config.format in (None, source.format)]
    if not matches:
        message = f"{root} has no labels in the format '{config.format}'. Detected formats: {_format_sources(sources)}."
        raise ConfigError(message, parameter="format", value=config.format)
    if config.task:
        task_sources = [source for source in matches if config.task in source.tasks]
        # Label files contain more information than the masks rendered from them.
        matches = [source for source in task_sources if source.format != "masks"] or task_sources or matches[:1]
    if len(matches) == 1:
        return matches[0]
    by_format = len({source.format for source in matches} - {"masks"}) == len(matches) or config.task
    flags = dict.fromkeys(f"--format {match.format}" if by_format else f"--task {match.tasks[0]}" for match in matches)
    message = f"{root} has ambiguous labels: {_format_sources(matches)}. Choose with {' or '.join(flags)}."
    raise DataError(message, parameter="data", value=root)


def _skip_alternative(
    directory: DatasetDirectory, alternative: AnnotationSource, selected_source: AnnotationSource, config: DataConfig
) -> None:
    """Mark the unread files of `alternative` as skipped, with the flag that selects it as the reason."""
    parent, suffix = get_parent(alternative.example_file), alternative.example_file.rpartition(".")[2]
    names = directory.images if is_image(alternative.example_file) else directory.other_files
    siblings = (name for name in names if get_parent(name) == parent and name.endswith(f".{suffix}"))
    needs_format_flag = alternative.format != selected_source.format and config.task in (None, *alternative.tasks)
    flag = f"--format {alternative.format}" if needs_format_flag else f"--task {alternative.tasks[0]}"
    unread_names = (name for name in siblings if name not in directory.accessed and name not in directory.skipped)
    directory.mark_skipped(unread_names, f"{ALTERNATIVE_LABELS} {flag}")


def _format_sources(sources: list[AnnotationSource]) -> str:
    descriptions = [f"{source.tasks[0]} labels in {source.format} format ({source.example_file})" for source in sources]
    return format_list(descriptions)


def _make_no_labels_error(directory: DatasetDirectory) -> DataError:
    """Return the error for a `directory` without labels. A malformed label file raises its parse error instead."""
    for name in find_json_files(directory, None)[:20]:
        read_json(directory.get_path(name))
    for name in directory.find_label_files(".xml")[:20]:
        read_xml(directory.get_path(name))
    path = directory.get_path(directory.labels or "")
    other_files = f"; also {format_list(directory.other_files, 3)}" if directory.other_files else ""
    problem = f"Found no labels in {path} ({len(directory.images):,} images{other_files})."
    formats = "Tercel reads COCO, VOC, YOLO, LabelMe, CVAT, Label Studio, VIA and PNG masks."
    remedy = "Pass the directory that contains both images and labels."
    return DataError(f"{problem} {formats} {remedy}", parameter="data", value=path)
