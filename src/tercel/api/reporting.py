"""`tercel.report`. It imports torch only if a run's saved predictions cannot be reused."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from tercel.config import DataConfig, EvalConfig, build_config, extract_config
from tercel.data.dataset import Dataset
from tercel.data.files.paths import infer_split
from tercel.data.split import MissingMasksError, Split
from tercel.errors import CheckpointError, ConfigError, DataError, TercelError, format_list
from tercel.evaluation.evaluator import DatasetEvaluator
from tercel.models.registry import get_preset
from tercel.reports.comparison import COMPARISON_FILE, Comparison, compare_runs
from tercel.reports.history import RunHistory, format_flags
from tercel.reports.model_report import HELD_OUT, Report, ReportInput, get_report_paths, write_report
from tercel.reports.page import check_replaceable
from tercel.runs.directory import BEST_WEIGHTS, VALIDATION, RunDirectory
from tercel.tasks import TASK_OUTPUTS, Task
from tercel.utils.console import configure_logging, format_command, log
from tercel.utils.file_io import StrPath, create_unique_directory

if TYPE_CHECKING:
    from tercel.runtime.device import DeviceContext


@overload
def report(run: StrPath, /, **options: Any) -> Report: ...
@overload
def report(run: StrPath, other: StrPath, /, *others: StrPath, **options: Any) -> Comparison: ...
def report(
    *runs: StrPath, data: Any = None, split: str | None = None, out: StrPath | None = None, **settings: Any
) -> Report | Comparison:
    """Write the report of one run, or a comparison of several.

    Args:
        *runs: Run directories. The first is the baseline of a comparison.
        data: The data to score on. Default: the first run's training data.
        split: train, val or test. Default: val.
        out: The output directory. Default: the run directory; for a comparison, a new directory under comparisons/.
        **settings: The fields of `DataConfig` and `DeviceConfig`.
    """
    configure_logging()
    histories = _load_histories(runs)
    first_history, directory = next(iter(histories.values())), None if out is None else Path(out).expanduser()
    scope = _EvaluationScope(first_history, data, split, settings)
    if len(histories) == 1:
        name = infer_split(split) if split else "val"
        paths = get_report_paths(directory or first_history.directory, "" if directory or name == "val" else f"-{name}")
        check_replaceable(paths)
        return write_report(scope.build_report_input(first_history), *paths)
    if not set.intersection(*(set(TASK_OUTPUTS[_get_task(history)]) for history in histories.values())):
        message = f"`runs` ({format_list(list(histories))}) have no common output type. Compare runs of one task."
        raise ConfigError(message, parameter="runs", value=runs)
    check_replaceable([directory / COMPARISON_FILE] if directory else [])
    evaluators = [scope.get_evaluator(history) for history in histories.values()]
    directory = directory or create_unique_directory(Path("comparisons"), "comparison")
    return compare_runs(histories, evaluators, directory / COMPARISON_FILE)


def report_run(run_path: Path, dataset: Dataset, val_split: Split | None, device_context: "DeviceContext") -> None:
    """Write the report of a run that has just finished.

    Unreadable input and a failed write are logged, since the weights are saved. Other exceptions propagate.
    """
    retry_command = format_command("report", run_path)
    try:
        evaluator = _obtain_evaluator(run_path, val_split, device_context) if val_split else None
        description = HELD_OUT if RunDirectory(run_path).has_held_out_images else "the val split"
        report_input = _build_report_input(RunHistory(run_path, dataset.seconds), dataset, evaluator, description)
        log.info(f"The report is {write_report(report_input, *get_report_paths(run_path)).path}")
    except (TercelError, OSError) as error:
        log.warning(f"The weights are saved, but the report failed: {error}\nRetry with: {retry_command}")
    except Exception as error:
        error.add_note(f"Training finished, and its weights are in {run_path}. Only `{retry_command}` failed.")
        raise


def _obtain_evaluator(run_path: Path, val_split: Split, device_context: "DeviceContext") -> DatasetEvaluator:
    """Load the evaluator from validation.npz in `run_path`, or predict on `val_split` if that file is missing."""
    from tercel.inference.evaluation import EvaluationLoop
    from tercel.inference.predictor import Predictor
    from tercel.models.factory import load_network

    evaluator = DatasetEvaluator.load(run_path / VALIDATION, val_split)
    return evaluator or EvaluationLoop(val_split).run(Predictor(load_network(run_path / BEST_WEIGHTS), device_context))


def _build_report_input(
    history: RunHistory, dataset: Dataset, evaluator: DatasetEvaluator | None, description: str
) -> ReportInput:
    title, model_name = history.directory.resolve().name, str(history.config["model"])
    return ReportInput(title, model_name, dataset, evaluator, description, history, is_training_data=True)


def _load_histories(runs: Any) -> dict[str, RunHistory]:
    """Return the history of each of `runs`, keyed by its directory name, or by its path if names collide."""
    directories = [Path(run).expanduser() for run in runs]
    if not directories:
        raise ConfigError("Specify a run directory, as in: tercel report runs/first", parameter="runs", value=runs)
    for directory in directories:
        if not RunDirectory(directory).is_run or not RunHistory(directory).config.get("model"):
            remedy = "For a weights file, use `tercel eval MODEL DATA --out DIRECTORY`."
            raise CheckpointError(f"{directory} is not a run directory. {remedy}", parameter="runs", value=directory)
    names = [directory.resolve().name for directory in directories]
    if len({directory.resolve() for directory in directories}) < len(directories):
        message = f"A run is listed twice in {format_list(directories)}. Specify each once."
        raise ConfigError(message, parameter="runs", value=runs)
    pairs = zip(names, directories, strict=True)
    return {name if names.count(name) == 1 else str(directory): RunHistory(directory) for name, directory in pairs}


def _get_task(history: RunHistory) -> Task:
    return get_preset(str(history.config["model"])).architecture.task


class _EvaluationScope:
    """The data and split that runs are scored on, read with the first run's data settings."""

    def __init__(self, first_history: RunHistory, data: Any, split: str | None, settings: dict[str, Any]) -> None:
        self.data = first_history.run.read_data_path() if data is None else data
        self.split, self.settings = split, settings
        if self.data is None:
            message = (
                f"{first_history.directory} was trained on data from Python. Pass it: tercel.report(run, data=...)"
            )
            raise ConfigError(message, parameter="data")
        if data is None and not Path(self.data).exists():
            message = (
                f"{first_history.directory} was trained on {self.data}, which is missing. Specify its path with --data."
            )
            raise DataError(message, parameter="data", value=self.data)
        run_settings = first_history.run.read_data_settings() | {"task": None}
        self.config = extract_config(DataConfig, build_config(EvalConfig, run_settings | settings))
        self.is_path = isinstance(self.data, str | os.PathLike)
        self.flags = [*format_flags({"data": data, "split": split} | settings)] if self.is_path else []

    def build_report_input(self, history: RunHistory) -> ReportInput:
        report_input = self._load_saved(history) or self._predict_split(history)
        return replace(report_input, command=["report", history.directory, *self.flags] if self.is_path else ())

    def get_evaluator(self, history: RunHistory) -> DatasetEvaluator:
        report_input = self.build_report_input(history)
        if report_input.evaluator is None or (report_input.scores_training_images and not self.split):
            message = f"{history.directory} was trained on all these images. Specify other images with --data."
            raise DataError(message, parameter="data", value=self.data)
        return report_input.evaluator

    def _is_unvalidated(self, dataset: Dataset, history: RunHistory) -> bool:
        return list(dataset) == ["train"] and not (self.split or history.config.get("val"))

    def _load_saved(self, history: RunHistory) -> ReportInput | None:
        """Return the saved validation results of the run `history` if they match this scope's data and settings."""
        if not self.is_path or infer_split(self.split or "val") != "val" or "precision" in self.settings:
            return None
        try:
            dataset = Dataset.read(self.data, replace(self.config, task=self.config.task or _get_task(history)))
        except MissingMasksError:
            return None
        if self._is_unvalidated(dataset, history) and history.is_training_path(self.data):
            return _build_report_input(history, dataset, None, "")
        name = "val" if dataset.has_own_val else "train"
        evaluator = DatasetEvaluator.load(history.directory / VALIDATION, dataset[name]) if name in dataset else None
        is_complete = evaluator and (name == "train" or len(evaluator.ground_truth) == len(dataset[name]))
        if evaluator and is_complete and evaluator.is_up_to_date():
            return _build_report_input(history, dataset, evaluator, "the val split" if name == "val" else HELD_OUT)
        return None

    def _predict_split(self, history: RunHistory) -> ReportInput:
        from tercel.api.evaluation import load_with_settings, open_dataset_for_model, predict_split
        from tercel.inference.config import InferenceConfig

        model = load_with_settings(history.directory, self.settings)
        dataset = open_dataset_for_model(model, self.data, self.config)
        provenance = model.spec.provenance
        is_unvalidated = self._is_unvalidated(dataset, history)
        if is_unvalidated and provenance and provenance.find_train_images(dataset["train"].records).all():
            return _build_report_input(history, dataset, None, "")
        description, evaluator = predict_split(model, dataset, self.split, InferenceConfig())
        is_training_data = history.is_training_path(self.data) or (
            self.split is not None and not history.config.get("data")
        )
        return replace(_build_report_input(history, dataset, evaluator, description), is_training_data=is_training_data)
