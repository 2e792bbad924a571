"""Report content from a run directory: training curves, time per phase, and the commands that reproduce the run."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from tercel.evaluation.evaluator import EVALUATORS, get_primary_metric, get_primary_score
from tercel.reports.blocks import Bar, Block, Code, Finding, LineChart, Section, Series, Table
from tercel.runs.directory import CONFIG, RunDirectory
from tercel.runs.metrics_log import is_validation
from tercel.tasks import OutputType
from tercel.utils.console import format_command
from tercel.utils.file_io import read_text


@dataclass
class RunHistory:
    """The cached config and metrics log of a run directory."""

    directory: Path
    dataset_seconds: dict[str, float] = field(default_factory=dict)
    """The durations of reading the annotations and of checking the images, if known."""

    @cached_property
    def run(self) -> RunDirectory:
        return RunDirectory(self.directory)

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.run.read_config()

    @cached_property
    def records(self) -> list[dict[str, Any]]:
        return self.run.metrics.read_records()

    @cached_property
    def validations(self) -> list[dict[str, Any]]:
        return [record for record in self.records if is_validation(record)]

    @cached_property
    def best_record(self) -> dict[str, Any] | None:
        return self.run.find_best_validation(get_primary_metric)

    @cached_property
    def _steps_per_epoch(self) -> float:
        return max((record["step"] / max(record["epoch"], 1) for record in self.records), default=1) or 1

    def is_training_path(self, data: Any) -> bool:
        """Return whether `data` is the path of the run's training dataset."""
        data_path = self.run.read_data_path()
        are_paths = bool(data_path and isinstance(data, str | os.PathLike))
        return are_paths and Path(data).expanduser().resolve() == Path(str(data_path)).resolve()

    def get_series(self, name: str, key: str) -> list[Series]:
        """Return the curve of `key` over epochs, or [] if it was never logged."""
        return self._make_series(name, [(record["step"], record.get(key)) for record in self.records])

    def get_score_series(self, name: str, output_type: OutputType) -> list[Series]:
        records = (record for record in self.validations if output_type in record)
        return self._make_series(name, [(record["step"], get_primary_score(record, output_type)) for record in records])

    def _make_series(self, name: str, values: list[tuple[int, Any]]) -> list[Series]:
        points = [(step / self._steps_per_epoch, value) for step, value in values if isinstance(value, int | float)]
        return [Series(name, *zip(*points, strict=True))] if points else []

    def build_training_section(self) -> Section:
        score_series = [series for key in EVALUATORS for series in self.get_score_series(EVALUATORS[key].title, key)]
        best_epoch = self.best_record["epoch"] if self.best_record else None
        source_text = f"from epoch {best_epoch}" if best_epoch else "the initial weights"
        best_note = "" if best_epoch is None else f"The best weights are {source_text}."
        charts = [
            LineChart("Loss", "epoch", self.get_series("training", "loss") + self.get_series("validation", "val_loss")),
            LineChart("Validation score", "epoch", score_series, marker=best_epoch, note=best_note),
            LineChart("Learning rate", "epoch", self.get_series("rate", "lr")),
            LineChart("Images per second", "epoch", self.get_series("speed", "images_per_second")),
        ]
        blocks: list[Block] = [chart for chart in charts if chart.series]
        if total := sum((phases := self._get_phase_seconds()).values()):
            bars = {name: Bar(seconds / total, f"{seconds / total:.0%}") for name, seconds in phases.items()}
            rows = [[name, format_duration(seconds), bars[name]] for name, seconds in phases.items()]
            note = f"{format_duration(total)} in total."
            blocks.append(Table("Time by phase", ["", "Time", "Fraction"], rows, note=note, wide=True))
        return Section("training", "Training", blocks)

    def _get_phase_seconds(self) -> dict[str, float]:
        data_seconds = sum(record.get("data_seconds") or 0 for record in self.records)
        training_seconds = sum(record.get("seconds") or 0 for record in self.records if "lr" in record)
        phase_seconds = {
            "Reading labels and checking images": sum(self.dataset_seconds.values()) if training_seconds else 0,
            "Training steps": training_seconds - data_seconds,
            "Waiting for batches": data_seconds,
            "Validation": sum(record.get("seconds") or 0 for record in self.validations),
        }
        return {name: seconds for name, seconds in phase_seconds.items() if seconds > 0}

    def iterate_findings(self) -> Iterator[Finding]:
        total_seconds = sum((phases := self._get_phase_seconds()).values())
        if (data_seconds := phases.get("Waiting for batches", 0)) > max(0.25 * total_seconds, 10):
            evidence = f"It waited {format_duration(data_seconds)} of {format_duration(total_seconds)} for batches."
            advice = "Increase --workers or --cache-gb, or move the images to a faster disk."
            yield Finding("Data loading slowed training down.", evidence, advice, "training", 0.04)
        if self.records and not self.run.is_finished():
            evidence = f"It has reached epoch {self.records[-1]['epoch']} of {self.config.get('epochs')}."
            advice = f"If it has stopped, resume it with: {format_command('train', '--resume', self.run.path)}"
            yield Finding("This run has not finished.", evidence, advice, "training", 1.0)
        elif self.best_record:
            yield from self._report_score_trend(self.best_record, self.validations[-1])

    def _report_score_trend(self, best_record: dict[str, Any], last_record: dict[str, Any]) -> Iterator[Finding]:
        best_score, last_score = get_primary_metric(best_record), get_primary_metric(last_record)
        last_epoch = last_record["epoch"]
        early_records = [record for record in self.validations if 0 < record["epoch"] <= 0.75 * last_epoch]
        early_best = max(early_records[::-1], key=get_primary_metric, default=best_record)
        if best_record["step"] == 0 and last_record["step"] > 0:
            evidence = f"They score {best_score:.3f}, and the weights of epoch {last_epoch} score {last_score:.3f}."
            advice = "The initial weights were kept as the best. Try a lower --lr, more --epochs or more images."
            yield Finding("Training did not improve on the initial weights.", evidence, advice, "training", 1.0)
        elif (score_drop := best_score - last_score) > 0.02:
            evidence = (
                f"It peaked at {best_score:.3f} in epoch {best_record['epoch']}, and ended {score_drop:.3f} lower."
            )
            advice = "The best weights were kept. More images, or --augment strong, should reduce overfitting."
            yield Finding("The validation score decreased after its peak.", evidence, advice, "training", score_drop)
        elif (score_gain := best_score - get_primary_metric(early_best)) > 0.02:
            evidence = f"It gained {score_gain:.3f} from epoch {early_best['epoch']} to epoch {best_record['epoch']}."
            advice = f"A longer run may score higher: try --epochs {2 * last_epoch}."
            yield Finding("The score was still rising at the end.", evidence, advice, "training", score_gain)

    def build_reproduction_blocks(self) -> list[Block]:
        environment = self.run.read_environment()
        blocks: list[Block] = []
        if self.config.get("data"):
            command = format_command("train", "--config", self.run.path / CONFIG)
            blocks.append(Code("To train again with the same settings", command, wide=True))
        if original_command := environment.pop("command", None):
            blocks.append(Code("The command that started the run", str(original_command), wide=True))
        if environment:
            blocks.append(Table("Trained with", [], list(environment.items()), (0, 1), wide=True))
        return [*blocks, Code(CONFIG, read_text(self.run.path / CONFIG), is_collapsed=True, wide=True)]


def format_flags(settings: dict[str, Any]) -> Iterator[object]:
    """Yield the command-line arguments that correspond to `settings`."""
    for name, value in settings.items():
        if value is not None and value is not False:
            yield f"--{name.replace('_', '-')}"
            yield from () if value is True else value if isinstance(value, list | tuple) else [value]


def format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
