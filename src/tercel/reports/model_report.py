"""The report of one model: the HTML page, and the JSON file of likely label errors."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
from safetensors import SafetensorError, safe_open

from tercel.data.dataset import TRAIN_OVERLAP_MESSAGE, Dataset
from tercel.data.overview import compute_statistics, format_statistics
from tercel.errors import CheckpointError, format_count, format_list
from tercel.evaluation.evaluator import DatasetEvaluator, Scores, describe_leaks
from tercel.evaluation.label_errors import LabelCandidate
from tercel.models.spec import ModelSpec
from tercel.reports.analysis import LEAK_ADVICE, Analysis
from tercel.reports.blocks import Block, Code, Finding, NotedText, Section, Table
from tercel.reports.detection_analysis import DetectionAnalysis, MaskAnalysis
from tercel.reports.history import RunHistory
from tercel.reports.page import FILE_SIGNATURE, Page, write_text
from tercel.reports.semantic_analysis import SemanticAnalysis
from tercel.reports.thumbnails import Gallery, render_thumbnails
from tercel.runs.directory import RunDirectory
from tercel.tasks import BOXES, MASKS, SEMANTIC, TASK_OUTPUTS, OutputType
from tercel.utils.console import format_command

ANALYSES: dict[OutputType, type[Analysis]] = {BOXES: DetectionAnalysis, MASKS: MaskAnalysis, SEMANTIC: SemanticAnalysis}
"""A report uses the analysis of its task's last output type in this table, since later types extend earlier types."""
MAX_FINDINGS, MAX_DIAGNOSTICS = 5, 40
HELD_OUT = "the training split that the run held out"


@dataclass
class Report:
    """The contents of the report at `path`. `scores` and `intervals` are keyed by "box", "mask" or "semantic"."""

    path: Path
    scores: Scores = field(default_factory=dict)
    intervals: dict[str, tuple[float, float] | None] = field(default_factory=dict)
    """The 95% interval of AP or mIoU."""
    threshold: float | None = None
    """The threshold with the best F1 on the scored images; None if the object count or the F1 is too low."""
    breakdown: dict[str, dict[str, float]] = field(default_factory=dict)
    """The AP50 gained by fixing each error type alone."""
    findings: list[str] = field(default_factory=list)
    label_errors: Path | None = None

    def __fspath__(self) -> str:
        return str(self.path)


@dataclass(frozen=True)
class ReportInput:
    """The model, dataset and evaluation results of one report."""

    title: str
    model: str
    dataset: Dataset
    evaluator: DatasetEvaluator | None
    images: str = ""
    """A description of the scored images, such as "the val split"."""
    history: RunHistory | None = None
    command: Sequence[object] = ()
    """The arguments of the `tercel` command that reproduces the scores."""
    is_training_data: bool = False
    """Whether the model was trained on `dataset`."""
    threshold: float | None = None
    """The model's default score threshold. If None, it is read from the weights of the run in `history`."""

    @property
    def scores_training_images(self) -> bool:
        """Whether the scored images are the model's training images."""
        if not (self.is_training_data and self.evaluator and "train" in self.dataset) or self.images == HELD_OUT:
            return False
        first_record = self.evaluator.ground_truth.records[0]
        return first_record in self.dataset["train"].records and self.images != "the val split"


def get_report_paths(directory: Path, suffix: str = "") -> tuple[Path, Path]:
    return directory / f"report{suffix}.html", directory / f"label_errors{suffix}.json"


def write_report(report_input: ReportInput, path: Path, issues_path: Path) -> Report:
    """Write the HTML page to `path` and, if there are scores, the likely label errors to `issues_path`."""
    analysis, history = _create_analysis(report_input), report_input.history
    hints = _build_train_split_hint(report_input)
    sections = analysis.build_sections(issues_path.name) if analysis else []
    sections = [replace(item, blocks=[*item.blocks, *hints]) if item.id == "labels" else item for item in sections]
    candidates = [finding for source in (analysis, history) if source for finding in source.iterate_findings()]
    candidates += _find_validity_issues(report_input, analysis)
    findings = sorted(candidates, key=lambda finding: -finding.weight)[:MAX_FINDINGS]
    report, subtitle = Report(path, findings=[*map(str, findings)]), f"{report_input.model}, not scored"
    if analysis:
        galleries = [block for section in sections for block in section.blocks if isinstance(block, Gallery)]
        render_thumbnails([card for gallery in galleries for card in gallery.cards], analysis.ground_truth)
        write_text(issues_path, _format_issues_json(analysis))
        image_count_text = format_count(len(analysis.ground_truth), "image")
        subtitle = f"{report_input.model}, scored on the {image_count_text} of {report_input.images}"
        report.scores, report.intervals, report.label_errors = analysis.scores, analysis.intervals, issues_path
        report.threshold, report.breakdown = analysis.best_threshold, analysis.ap_gains
    command_blocks = history.build_reproduction_blocks() if history else []
    if report_input.command:
        command_blocks.insert(0, Code("To score again", format_command(*report_input.command), wide=True))
    sections += [history.build_training_section()] if history else []
    sections += [_build_data_section(report_input.dataset), Section("reproduce", "Reproduce", command_blocks)]
    Page(report_input.title, subtitle, analysis.build_tiles() if analysis else [], findings, sections).write(path)
    return report


def _create_analysis(report_input: ReportInput) -> Analysis | None:
    if (evaluator := report_input.evaluator) is None:
        return None
    analysis_type = next(ANALYSES[key] for key in reversed(evaluator.evaluators) if key in ANALYSES)
    if analysis_type.uses_threshold and report_input.threshold is None and report_input.history:
        return analysis_type(evaluator, _read_threshold(report_input.history.run))
    return analysis_type(evaluator, report_input.threshold)


def _read_threshold(run: RunDirectory) -> float | None:
    """Read the default score threshold from the weights file of `run`, without torch. Return None if it is absent."""
    if (weights_path := run.find_weights()) is None:
        return None
    try:
        with safe_open(weights_path, "numpy") as file:
            spec = msgspec.json.decode((file.metadata() or {}).get("spec", ""), type=ModelSpec)
    except (SafetensorError, OSError, msgspec.DecodeError) as error:
        message = f"Failed to read {weights_path}: {error}. The file may be truncated or corrupt."
        raise CheckpointError(message, parameter="run", value=weights_path) from None
    return spec.default_threshold


def _build_train_split_hint(report_input: ReportInput) -> list[Block]:
    if not (report_input.history and report_input.is_training_data) or report_input.scores_training_images:
        return []
    command = format_command("report", report_input.history.run.path, "--split", "train")
    if not report_input.history.config.get("data"):
        command = 'tercel.report(run, data=data, split="train")'
    return [Code("To search the training labels too", command, wide=True)]


def _find_validity_issues(report_input: ReportInput, analysis: Analysis | None) -> Iterator[Finding]:
    """Yield a finding if `analysis` is None, or if the model was trained on scored images."""
    if report_input.evaluator is None or analysis is None:
        advice = "Score it on other labelled images with: tercel eval RUN DATA --out DIRECTORY"
        yield Finding("This run was not scored.", "It had no validation.", advice, "data", 1)
        return
    names = [record.name for record in report_input.evaluator.ground_truth.records]
    if report_input.scores_training_images:
        advice = "Use this page to find label errors, and the validation split to evaluate the model."
        yield Finding("These scores are optimistic.", "The model was trained on these images.", advice, "labels", 2)
    elif leaks := [names[index] for index in report_input.evaluator.leaked_indices]:
        evidence = f"{describe_leaks(analysis.scores)} The leaked images: {format_list(leaks, 2)}."
        yield Finding("The score is inflated.", evidence, LEAK_ADVICE, "data", 1 + len(leaks) / len(names))
    else:  # format-1 weights do not record their training images
        duplicates = [item.places for item in report_input.dataset.diagnostics if TRAIN_OVERLAP_MESSAGE in item.message]
        if leaks := sorted(set(names).intersection(name for group in duplicates for name in group)):
            evidence = f"{len(leaks):,} of {len(names):,} scored images are also in train: {format_list(leaks, 2)}."
            yield Finding("The score is inflated.", evidence, LEAK_ADVICE, "data", 0.1 + len(leaks) / len(names))


def _build_data_section(dataset: Dataset) -> Section:
    rows = format_statistics({name: compute_statistics(split) for name, split in dataset.items()})
    rows = [row for row in rows if BOXES in TASK_OUTPUTS[dataset.task] or row[0] != "objects"]
    image_errors = [str(record.error) for split in dataset.values() for record in split.unusable]
    blocks = [Table("Statistics", ["", *dataset], rows)]
    exclusions = NotedText(format_count(len(image_errors), "unusable image"), format_list(image_errors, 3, " "))
    diagnostics: list[list[Any]] = [["excluded", exclusions]] if image_errors else []
    for diagnostic in dataset.diagnostics:
        diagnostics.append([diagnostic.severity, NotedText(diagnostic.message, _format_locations(diagnostic.places))])
    note = "Repairs are made in memory; your files are unchanged." if diagnostics else "No repair was needed."
    diagnostics += [["note", text] for text in dataset.diagnostics.notes]
    blocks.append(Table("Repairs and warnings", [], diagnostics[:MAX_DIAGNOSTICS], (0, 1), note=note))
    description = f"{dataset.root}: {dataset.format} format, {format_count(len(dataset.classes), 'class', 'classes')}."
    return Section("data", "Data", blocks, description)


def _format_locations(locations: list[str]) -> str:
    examples = format_list(list(dict.fromkeys(locations)), 3)
    return f"{format_count(len(locations), 'case')}: {examples}" if locations else ""


def _serialize_candidate(candidate: LabelCandidate | None) -> dict[str, Any] | None:
    if candidate is None:
        return None
    fields = {"class": candidate.name, "box": candidate.box}
    return fields if candidate.score is None else fields | {"score": candidate.score}


def _format_issues_json(analysis: Analysis) -> str:
    """Return the contents of label_errors.json, with one issue per line."""
    lines = []
    for rank, issue in enumerate(analysis.label_issues, 1):
        record = analysis.ground_truth.records[issue.image]
        fields: dict[str, Any] = {"rank": rank, "kind": issue.kind, "suspicion": issue.suspicion}
        label = _serialize_candidate(issue.label)
        fields |= {"image": record.name, "label_file": record.annotation_file, "label": label}
        lines.append(json.dumps(fields | {"predicted": _serialize_candidate(issue.predicted)}, ensure_ascii=False))
    description = f"{FILE_SIGNATURE}. Boxes are x1, y1, x2, y2 in pixels of the upright image."
    return f'{{"about": "{description}", "errors": [\n' + ",\n".join(lines) + "\n]}\n"
