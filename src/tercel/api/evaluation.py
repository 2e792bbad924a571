"""`tercel.evaluate`."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from tercel.api.launch import get_launch_world_size, launch
from tercel.api.loading import load
from tercel.config import DEFAULT_OVERLAP, DataConfig, DeviceConfig, EvalConfig, build_config, extract_config
from tercel.data.dataset import Dataset
from tercel.data.split import MissingMasksError, Split
from tercel.distributed.context import DistributedContext, init_distributed
from tercel.errors import DataError, format_count, format_list
from tercel.evaluation.coco import DEFAULT_MAX_DETECTIONS, get_max_detections
from tercel.evaluation.evaluator import DatasetEvaluator, Scores
from tercel.inference.config import InferenceConfig
from tercel.inference.evaluation import EvaluationLoop
from tercel.inference.model import Model
from tercel.models.base import Network
from tercel.reports.history import RunHistory, format_flags
from tercel.reports.model_report import HELD_OUT, ReportInput, get_report_paths, write_report
from tercel.reports.page import check_replaceable
from tercel.runs.directory import RunDirectory
from tercel.runtime.device import get_job_device
from tercel.tasks import MASKS
from tercel.training.holdout import find_held_out_images
from tercel.training.partition import exclude_trained_images, find_excluded_images
from tercel.utils.console import configure_logging, log
from tercel.utils.file_io import StrPath


def evaluate(
    model: StrPath | Network | Model,
    data: Any,
    *,
    split: str | None = None,
    out: StrPath | None = None,
    scales: Sequence[float] = (1.0,),
    flip: bool = False,
    slice_size: int | str | None = None,
    overlap: float = DEFAULT_OVERLAP,
    sharded: bool = False,
    **settings: Any,
) -> Scores:
    """Score a model on labelled images.

    Args:
        model: A run directory, a weights file, an exported file, a preset name, a `Model` or a network.
        data: A dataset directory, an annotation file, a `Dataset` or a sequence of samples.
        split: train, val or test. Default: val, else test, else the only split.
        out: The output directory for a report. Default: no report.
        scales: The scales of test-time augmentation.
        flip: Add a horizontal flip to test-time augmentation.
        slice_size: The tile size for large images, such as 640 or "640x480".
        overlap: The fraction by which adjacent tiles overlap.
        sharded: Distribute the images over the ranks of a job. All ranks must then make this call.
        **settings: The fields of `DataConfig` and `DeviceConfig`.
    """
    configure_logging()
    config, inference_config = build_config(EvalConfig, settings), InferenceConfig(scales, flip, slice_size, overlap)
    paths = None if out is None else get_report_paths(Path(out).expanduser())
    check_replaceable(paths or ())
    world_size = get_launch_world_size(config.device)
    eval_fn = partial(_run_eval, model, data, split, inference_config, paths, sharded or bool(world_size), settings)
    return launch(eval_fn, world_size) if world_size else eval_fn()


def _run_eval(
    model: StrPath | Network | Model,
    data: Any,
    split: str | None,
    inference_config: InferenceConfig,
    paths: tuple[Path, Path] | None,
    is_sharded: bool,
    settings: dict[str, Any],
) -> Scores:
    config = build_config(EvalConfig, settings)
    if is_sharded and "device" in settings:
        settings = settings | {"device": get_job_device(config.device)}
    loaded_model = load_with_settings(model, settings)
    device = loaded_model.predictor.device_context.device
    with init_distributed(device) if is_sharded else nullcontext(DistributedContext()) as distributed:
        with distributed.local_main_process_first():
            dataset = open_dataset_for_model(loaded_model, data, extract_config(DataConfig, config))
        description, evaluator = predict_split(loaded_model, dataset, split, inference_config, distributed)
        if not (paths and distributed.is_main_process):
            return distributed.broadcast_object(evaluator.evaluate() if distributed.is_main_process else {})
        defaults = vars(InferenceConfig())
        overrides = {key: value for key, value in vars(inference_config).items() if value != defaults[key]}
        name = loaded_model.spec.name
        report_input = ReportInput(name, name, dataset, evaluator, description, threshold=loaded_model.threshold)
        report_input = _add_model_origin(report_input, loaded_model.path, data, {"split": split} | overrides | settings)
        report = write_report(report_input, *paths)
        log.info(f"The report is {report.path}")
        return distributed.broadcast_object(report.scores)


def _add_model_origin(
    report_input: ReportInput, weights_path: Path | None, data: Any, options: dict[str, Any]
) -> ReportInput:
    """Add the command that reproduces the evaluation, and the history of the run that `weights_path` belongs to."""
    if weights_path is None:
        return report_input
    command = ["eval", weights_path, data, *format_flags(options)] if isinstance(data, str | os.PathLike) else []
    report_input = replace(report_input, title=weights_path.name, command=command)
    if not RunDirectory.from_weights(weights_path):
        return report_input
    history, title = RunHistory(weights_path.parent), f"{weights_path.resolve().parent.name}/{weights_path.name}"
    return replace(report_input, title=title, history=history, is_training_data=history.is_training_path(data))


def load_with_settings(model: StrPath | Network | Model, settings: dict[str, Any]) -> Model:
    """Load `model` with the `DeviceConfig` fields in `settings`."""
    return load(model, **{item.name: settings[item.name] for item in fields(DeviceConfig) if item.name in settings})


def predict_split(
    model: Model,
    dataset: Dataset,
    split: str | None,
    inference_config: InferenceConfig,
    distributed: DistributedContext | None = None,
) -> tuple[str, DatasetEvaluator]:
    """Return a description of the evaluated images, such as "the val split", and the evaluator with their results."""
    description, ground_truth = _select_images(dataset, split, model)
    if not ground_truth:
        message = f"{dataset.root} has no usable images to score. Run `tercel check` for details."
        raise DataError(message, parameter="data", value=dataset.root)
    _check_classes(model, ground_truth)
    max_detections = get_max_detections(ground_truth)
    note = f", with at most {max_detections} detections per image" if max_detections > DEFAULT_MAX_DETECTIONS else ""
    log.info(f"Scoring {model.spec.name} on the {format_count(len(ground_truth), 'image')} of {description}{note}.")
    ground_truth = replace(ground_truth, pixel_mapping=model.spec.pixel_mapping.apply_overrides(dataset.config))
    with model.predictor.device_context.apply_process_settings():
        return description, EvaluationLoop(ground_truth).run(model.predictor, inference_config, distributed)


def open_dataset_for_model(model: Model, data: Any, config: DataConfig) -> Dataset:
    """Read `data` with the task and pixel mapping of `model`, and log its summary.

    If the labels have no masks, an instance model is evaluated on boxes only.
    """
    ignore = model.spec.ignore if config.ignore is None else config.ignore
    mapping = model.spec.pixel_mapping.apply_overrides(config)
    config = replace(config, intensity_range=mapping.intensity_range, bands=mapping.bands)
    config = replace(config, ignore=ignore, task=config.task or model.task)
    classes = None if isinstance(data, str | os.PathLike) else model.classes
    task = config.task if MASKS in model.spec.output_types else model.task
    try:
        dataset = Dataset.read(data, config, classes).for_task(task)
    except MissingMasksError:
        dataset = Dataset.read(data, replace(config, task="detection"), classes)
    dataset.describe()
    return dataset


def _select_images(dataset: Dataset, split: str | None, model: Model) -> tuple[str, Split]:
    """Return a description of the images to score, and the images.

    Images that the model's run held out of this training split are its validation split. Other training images of
    the model are scored only if `split` is "train" or "test".
    """
    provenance = model.spec.provenance
    if split != "test" and "train" in dataset and not (dataset.has_own_val and _has_unseen_val(dataset, model)):
        train = dataset["train"]
        val_mask = find_held_out_images(train, provenance, model.path.parent if model.path else None)
        if (
            val_mask is not None
            and not val_mask.all()
            and (not provenance or provenance.find_train_images(train.records).any())
        ):
            dataset = replace(dataset, splits=dataset.splits | {"train": train[~val_mask], "val": train[val_mask]})
            if dataset.split_to_score(split) == "val":
                return HELD_OUT, dataset["val"]
    split_name = dataset.split_to_score(split)
    dataset.require([split_name])
    description = f"the {split_name} split" if len(dataset) > 1 else str(dataset.root)
    if split and split_name != "val":
        return description, dataset[split_name]
    images = exclude_trained_images(dataset, split_name, provenance)
    if images or not dataset[split_name]:
        return description, images
    if split:
        return description, dataset[split_name]
    problem = f"The model was trained on all {format_count(len(dataset[split_name]), 'image')} of {description}"
    remedy = f"Specify other data, or pass --split {split_name} to score them anyway."
    message = f"{problem}, or on copies of them, so their score is biased. {remedy}"
    raise DataError(message, parameter="data", value=dataset.root)


def _has_unseen_val(dataset: Dataset, model: Model) -> bool:
    return not (model.spec.provenance and find_excluded_images(dataset, "val", model.spec.provenance).all())


def _check_classes(model: Model, ground_truth: Split) -> None:
    unknown_classes = [name for name in ground_truth.classes if name not in model.spec.classes]
    if len(unknown_classes) == len(ground_truth.classes):
        problem = f"The model's classes ({format_list(model.classes)}) share no name with those of {ground_truth.root}"
        message = f"{problem} ({format_list(ground_truth.classes)}). Specify data with the model's classes."
        raise DataError(message, parameter="data", value=ground_truth.root)
    if unknown_classes:
        log.warning(f"The model lacks these classes, which score 0 where they occur: {format_list(unknown_classes)}")
