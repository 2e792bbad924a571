"""`tercel.export`."""

import os
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tercel import errors
from tercel.api.evaluation import open_dataset_for_model, predict_split
from tercel.api.loading import load
from tercel.config import DataConfig, DeviceConfig, build_config
from tercel.data.dataset import Dataset
from tercel.data.synthetic import draw_scene
from tercel.errors import ConfigError, DataError, NumericalError, TercelError, format_count
from tercel.evaluation.evaluator import Scores, format_summary, get_primary_metric
from tercel.exporter.log_suppression import suppress_logs
from tercel.exporter.verification import MIN_AGREEMENT, measure_agreement
from tercel.inference.config import InferenceConfig
from tercel.inference.exported_predictor import ExportedPredictor
from tercel.inference.model import Model
from tercel.inference.runtimes import SUFFIXES, list_model_files
from tercel.models.base import Network
from tercel.models.pretrained import get_weights_directory
from tercel.runs.directory import RunDirectory
from tercel.runtime.device import DeviceContext
from tercel.tasks import BOXES
from tercel.utils.console import configure_logging, log, show_progress
from tercel.utils.file_io import StrPath, commit_file, make_output_error, use_staging_directory

PRECISIONS = ("fp32", "int8")
VERIFICATION_IMAGE_COUNT, CALIBRATION_IMAGE_COUNT = 5, 64
MAX_SCORE_LOSS = {"fp32": 0.005, "int8": 0.015}


@dataclass(frozen=True)
class ExportResult:
    """The result of `export`. It is path-like, so it can be passed as a model."""

    path: Path
    scores: Scores = field(default_factory=dict)
    """The exported model's scores, if it was evaluated."""
    source_scores: Scores = field(default_factory=dict)

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def score_change(self) -> float | None:
        """The change in mIoU, or in the mean of box and mask AP."""
        return get_primary_metric(self.scores) - get_primary_metric(self.source_scores) if self.scores else None


def export(
    model: StrPath | Network | Model,
    format: str = "onnx",
    *,
    out: StrPath | None = None,
    precision: str = "fp32",
    nms: bool = True,
    data: Any = None,
    threads: int | None = None,
    **settings: Any,
) -> ExportResult:
    """Write a model as "onnx" or "openvino", with its pre- and post-processing, and verify the file's outputs.

    Args:
        model: A run directory, a weights file, a `Model` or a network.
        format: "onnx" or "openvino".
        out: A new .onnx or .xml file, or a directory. Default: the directory of the weights.
        precision: "fp32", or "int8", which calibrates on `data`.
        nms: If False, a box detector outputs all candidates without non-maximum suppression.
        data: Labelled images for calibration, verification and scoring. Default for int8: the run's data.
        threads: The number of CPU threads for tracing, verification and scoring.
        **settings: The fields of `DataConfig`.
    """
    configure_logging()
    source = _load_source(model, format, precision, nms, threads)
    path = _resolve_output_path(source, out, SUFFIXES[format], "-int8" * (precision == "int8") + "-no-nms" * (not nms))
    needs_scores = data is not None or precision == "int8"
    device_context = DeviceContext.from_config(DeviceConfig(device="cpu", precision="fp32", threads=threads))
    with device_context.apply_process_settings(), use_staging_directory(path.parent) as temporary_directory:
        dataset = _open_dataset(source, data, settings, needs_scores)
        temporary_path = temporary_directory / f"model{SUFFIXES[format]}"
        try:
            _write_model(source, temporary_path, precision, nms, dataset)
        except OSError as error:
            problem = f"Failed to write {path}: {error.strerror or error}"
            raise make_output_error(f"{problem}. Check the disk space, or choose another --out.", path) from None
        result = ExportResult(path)
        if needs_scores and dataset:
            result = _score_export(source, temporary_path, dataset, precision)
        _check_path_unused(path)
        for written_path, final_path in zip(list_model_files(temporary_path), list_model_files(path), strict=True):
            commit_file(written_path, final_path)
    return replace(result, path=path)


def _load_source(
    model: StrPath | Network | Model, format: str, precision: str, nms: bool, threads: int | None
) -> Model:
    for parameter, choice, choices in (("format", format, SUFFIXES), ("precision", precision, PRECISIONS)):
        if choice not in choices:
            raise errors.make_unknown_choice_error(parameter, choice, choices)
    runtime_modules = ["openvino"] if format == "openvino" else []
    errors.require_extra(format, "Exporting", "onnx", "onnxscript", "onnxruntime", *runtime_modules)
    source = load(model, device="cpu", precision="fp32", threads=threads)
    if source.network is None:
        message = f"{source.path} is already exported. Specify the run directory or weights file of its source."
        raise ConfigError(message, parameter="model", value=source.path)
    if not nms and (output_types := source.spec.output_types) != (BOXES,):
        reason = "computes its outputs for the boxes that NMS keeps" if BOXES in output_types else "has no NMS"
        raise ConfigError(f"{source.spec.name} {reason}. Omit --no-nms.", parameter="nms", value=nms)
    return source


def _resolve_output_path(source: Model, out: StrPath | None, suffix: str, variant: str) -> Path:
    """Return `out` if it is a file path, else an unused path in that directory (default: that of the weights)."""
    # Pretrained weights are in the cache, so their exports go to the working directory.
    weights_path = source.path if source.path and source.path.parent != get_weights_directory() else None
    path = Path(out).expanduser() if out is not None else weights_path.parent if weights_path else Path()
    if path.suffix.lower() in SUFFIXES.values() and not path.is_dir():
        if path.suffix.lower() != suffix:
            message = f"--out is {path}, but this format's files end in {suffix}. Change --out or --format."
            raise make_output_error(message, path)
        _check_path_unused(path)
    else:
        stem = (weights_path.stem if weights_path else source.spec.name) + variant
        candidates = (path / f"{stem}{f'-{number}' * (number > 1)}{suffix}" for number in count(1))
        path = next(candidate for candidate in candidates if not any(map(os.path.lexists, list_model_files(candidate))))
    return path


def _check_path_unused(path: Path) -> None:
    if existing_path := next(filter(os.path.lexists, list_model_files(path)), None):
        raise make_output_error(f"{existing_path} exists and would be replaced. Choose another name with --out.", path)


def _open_dataset(source: Model, data: Any, settings: dict[str, Any], is_required: bool) -> Dataset | None:
    """Open `data`, by default the run's data with the run's settings. On failure, raise only if `is_required`."""
    build_config(DataConfig, settings)
    if data is None and source.path and (run := RunDirectory.from_weights(source.path)):
        data, settings = run.read_data_path(), run.read_data_settings() | settings
    try:
        if data is None:
            raise DataError(f"{source.spec.name} has no recorded training data.")
        dataset = open_dataset_for_model(source, data, build_config(DataConfig, settings))
        if not any(dataset.values()):
            raise DataError(f"{dataset.root} has no usable images.")
    except TercelError as error:
        if is_required:
            message = f"{error}\nTo calibrate and score, specify labelled images with --data."
            raise DataError(message, parameter="data", value=data) from None
        return None
    return dataset


def _sample_images(source: Model, dataset: Dataset | None, max_count: int) -> list[NDArray[np.uint8]]:
    """Return up to `max_count` evenly spaced training images, or synthetic images if `dataset` is None."""
    if dataset is None:
        return [draw_scene(np.random.default_rng(seed))[0] for seed in range(max_count)]
    split = dataset.get("train") or next(filter(None, dataset.values()))
    split = replace(split, pixel_mapping=source.spec.pixel_mapping.apply_overrides(dataset.config))
    indices = np.linspace(0, len(split) - 1, min(max_count, len(split)), dtype=int).tolist()
    return [source.predictor.preprocess_image(split.load_image(index)).sample.image for index in indices]


def _write_model(source: Model, path: Path, precision: str, nms: bool, dataset: Dataset | None) -> None:
    """Export `source` to `path` and verify it in fp32. If `precision` is int8, then quantize it (unverified)."""
    from tercel.exporter import formats, graph, quantization, tracing

    assert source.network is not None
    log.info(f"Exporting {source.spec.name}. This takes about a minute.")
    with suppress_logs():
        model = graph.add_pre_and_postprocessing(tracing.trace_network(source.network, nms), source.spec, nms)
        formats.save_model(model, path, formats.build_metadata(source.spec, nms, "fp32"))
    _verify_export(source, path, dataset)
    if precision == "int8":
        images = _sample_images(source, dataset, CALIBRATION_IMAGE_COUNT)
        log.info(f"Calibrating on {format_count(len(images), 'image')}.")
        with show_progress("Calibrating", len(images)) as advance_progress, suppress_logs():
            intensity_range = source.spec.pixel_mapping.intensity_range
            model = quantization.quantize(model, images, path.parent, advance_progress, intensity_range)
            formats.save_model(model, path, formats.build_metadata(source.spec, nms, precision))


def _verify_export(source: Model, path: Path, dataset: Dataset | None) -> None:
    images = _sample_images(source, dataset, VERIFICATION_IMAGE_COUNT)
    match_count, total = measure_agreement(source.predictor, ExportedPredictor(path, DeviceConfig()), images)
    agreement = f"{match_count:,} of {format_count(total, 'object' if BOXES in source.spec.output_types else 'pixel')}"
    if match_count < MIN_AGREEMENT * total:
        problem = f"The export agrees with {source.spec.name} on only {agreement}, so nothing was written."
        remedy = "Upgrade torch, onnxscript and the runtime, or try the other --format."
        raise NumericalError(f"{problem} {remedy}", parameter="model", value=source.path)
    if total:
        log.info(f"At other image and batch sizes, the export and the model agree on {agreement}.")
    else:
        log.warning("The verification images yield no detections. Specify representative images with --data.")


def _score_export(source: Model, path: Path, dataset: Dataset, precision: str) -> ExportResult:
    # `source.path` locates the run's held-out images.
    exported_model = Model(None, source.path, predictor=ExportedPredictor(path, DeviceConfig()))
    source_scores = predict_split(source, dataset, None, InferenceConfig())[1].evaluate()
    export_scores = predict_split(exported_model, dataset, None, InferenceConfig())[1].evaluate()
    result = ExportResult(path, export_scores, source_scores)
    log.info(f"The model: {format_summary(source_scores)}\nThe export: {format_summary(export_scores)}")
    if (score_drop := -(result.score_change or 0)) > MAX_SCORE_LOSS[precision]:
        remedy = " Omit --precision int8 to avoid this drop." if precision == "int8" else ""
        log.warning(f"The export loses {score_drop:.3f}, which is more than {MAX_SCORE_LOSS[precision]}.{remedy}")
    return result
