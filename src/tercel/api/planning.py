"""Resolution of the data and settings into a fully specified training run."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tercel.config import DataConfig, ResizeConfig, TrainConfig, extract_config
from tercel.data.dataset import MAX_UNUSABLE_FRACTION, Dataset
from tercel.data.imaging.pixel_checks import inherit_intensity_range
from tercel.data.imaging.pixel_mapping import PixelMapping
from tercel.data.split import Split
from tercel.data.transforms.functional import get_resized_size, round_to_multiple
from tercel.errors import ConfigError, DataError, TercelError
from tercel.evaluation.coco import DEFAULT_MAX_DETECTIONS, get_max_detections
from tercel.inference.single_label import find_overlapping_classes
from tercel.models import factory, registry
from tercel.models.base import Network
from tercel.models.checkpoint import find_weights, load_weights
from tercel.models.spec import ModelSpec
from tercel.runs.directory import DATA_RECORD
from tercel.runtime.device import DeviceContext
from tercel.tasks import BOXES, TASK_OUTPUTS
from tercel.training import defaults
from tercel.training.partition import partition_new_run, partition_resumed_run
from tercel.training.run import Run
from tercel.utils.console import log

MIN_OBJECT_SIZE, TARGET_OBJECT_SIZE = 12, 16


@dataclass(frozen=True)
class Plan:
    config: TrainConfig
    dataset: Dataset
    splits: tuple[Split, Split | None]
    """The training split and the validation split."""
    files: dict[str, Any]
    """The JSON files that record a new run's data, by name."""
    network: Network


def make_plan(data: Any, config: TrainConfig, device_context: DeviceContext, run: Run | None) -> Plan:
    """Read `data`, resolve the defaults of `config`, and build the network. `run` is the run to resume, if any."""
    is_resumed = bool(run and run.has_state)
    initial_spec = None if is_resumed else factory.read_initial_spec(config.weights)
    model_name = config.model or (initial_spec.name if initial_spec else None)
    dataset = _open_dataset(data, config, model_name)
    dataset = dataset.with_pixel_mapping(_choose_pixel_mapping(dataset, initial_spec, run if is_resumed else None))
    if model_name is None:
        use_large_model = device_context.device.type == "cuda" or config.weights == "coco"
        model_name = registry.get_default_preset_name(dataset.task, use_large_model)
        log.info(f"Chose {model_name} for {dataset.task} labels on {device_context.device.type}; --model overrides it.")
    if config.mixup and BOXES not in dataset.output_types:
        message = f"--mixup requires boxes or instance masks, not class masks. Set it to 0 (got {config.mixup})."
        raise ConfigError(message, parameter="mixup", value=config.mixup)
    if run and (is_resumed or (run.path / DATA_RECORD).is_file()):
        partition = partition_resumed_run(dataset, config, run.path)
    else:
        weights_path = find_weights(str(config.weights)) if initial_spec else None
        partition = partition_new_run(dataset, config, initial_spec.provenance if initial_spec else None, weights_path)
    splits = partition.train, partition.val
    weights = config.weights or factory.get_default_weights(model_name, config.backbone)
    base_spec = None if is_resumed else initial_spec or factory.read_initial_spec(weights, model_name)
    spec = _build_spec(model_name, dataset, config, base_spec)
    spec = replace(spec, framing=_adapt_resize_config(splits[0], spec.framing, allow_upscale=config.image_size is None))
    spec = replace(spec, provenance=partition.provenance, overlapping_classes=find_overlapping_classes(partition.train))
    overrides = _get_architecture_overrides(spec)
    config = replace(config, model=model_name, weights=weights, architecture=overrides, ignore=dataset.config.ignore)
    recipe = registry.get_preset(model_name).recipe.for_classes(len(spec.classes))
    config = defaults.resolve_config(config, recipe, spec.framing, device_context, len(splits[0]), len(splits[1] or ()))
    network = factory.initialize_network(spec, "none" if is_resumed else weights)
    return Plan(config, dataset, splits, partition.files, network)


def _open_dataset(data: Any, config: TrainConfig, model_name: str | None) -> Dataset:
    task = registry.get_preset(model_name).architecture.task if model_name else config.task
    if task and config.task and not set(TASK_OUTPUTS[task]) <= set(TASK_OUTPUTS[config.task]):
        message = f"{model_name} is for the task '{task}', but --task is '{config.task}'. Omit --model or --task."
        raise ConfigError(message, parameter="task", value=config.task)
    dataset = Dataset.read(data, replace(extract_config(DataConfig, config), task=config.task or task)).for_task(task)
    dataset.describe()
    if "train" not in dataset:
        message = f"{dataset.root} has no training split, only: {', '.join(dataset) or 'none'}. Add a 'train' split."
        raise DataError(message, parameter="data", value=dataset.root)
    dataset.require([name for name in ("train", "val")[: 1 + config.val] if name in dataset], MAX_UNUSABLE_FRACTION)
    if not dataset["train"] or (BOXES in dataset.output_types and not dataset["train"].object_count):
        message = f"The training split of {dataset.root} has no labelled objects. Run `tercel check` for details."
        raise DataError(message, parameter="data", value=dataset.root)
    return dataset


def _choose_pixel_mapping(dataset: Dataset, initial_spec: ModelSpec | None, resumed_run: Run | None) -> PixelMapping:
    """Return the mapping of `resumed_run`, else that of `dataset`, with the range of `initial_spec` if compatible."""
    mapping = dataset["train"].pixel_mapping
    if resumed_run and mapping.intensity_range:
        with suppress(TercelError):  # Missing or corrupt weights are written again from resume.pt.
            return load_weights(find_weights(resumed_run.path))[0].pixel_mapping
    if initial_spec and not dataset.config.intensity_range:
        return inherit_intensity_range(mapping, initial_spec.pixel_mapping)
    return mapping


def _build_spec(model_name: str, dataset: Dataset, config: TrainConfig, initial_spec: ModelSpec | None) -> ModelSpec:
    overrides = config.architecture | ({"backbone": config.backbone} if config.backbone else {})
    max_detections = max(get_max_detections(split) for split in dataset.values())
    if max_detections > DEFAULT_MAX_DETECTIONS:
        log.info(
            f"An image has over {DEFAULT_MAX_DETECTIONS} objects, so up to {max_detections} per image are predicted."
        )
    spec = factory.make_spec(model_name, dataset.classes, config.image_size, overrides, initial_spec)
    spec = replace(spec, category_ids=tuple(dataset.category_ids), colours=tuple(dataset.colours))
    spec = replace(spec, max_detections=max_detections, ignore=dataset.config.ignore)
    return spec.with_pixel_mapping(dataset["train"].pixel_mapping)


def _adapt_resize_config(split: Split, config: ResizeConfig, allow_upscale: bool) -> ResizeConfig:
    """If `allow_upscale` and the median object size is below `MIN_OBJECT_SIZE`, scale `config.size` by at most 2."""
    if BOXES not in split.output_types:
        return config
    annotations = split.annotations[:: len(split.annotations) // 1000 + 1]
    image_sizes = split.sizes[annotations.image_indices].tolist()
    scales = np.sqrt([np.divide(get_resized_size(config, tuple(size)), size).prod() for size in image_sizes])
    object_size = np.median(np.sqrt((annotations.boxes[:, 2:] - annotations.boxes[:, :2]).prod(1)) * scales)
    should_upscale = allow_upscale and object_size < MIN_OBJECT_SIZE
    factor = min(TARGET_OBJECT_SIZE / object_size, 1 / np.median(scales), 2) if should_upscale else 1
    if factor > 1 and (size := round_to_multiple(config.size * factor, config.size_divisibility)) > config.size:
        log.info(f"The objects are small, so --image-size is {size} instead of {config.size}.")
        config, object_size = replace(config, size=size), object_size * size / config.size
    if object_size < MIN_OBJECT_SIZE:
        problem = f"At --image-size {config.size}, the median object size is {object_size:.0f} pixels"
        log.warning(f"{problem}, which is difficult to detect. A larger --image-size will likely improve the score.")
    return config


def _get_architecture_overrides(spec: ModelSpec) -> dict[str, Any]:
    """Return the architecture fields of `spec` that differ from its preset's, for the run's config file."""
    preset_fields = vars(registry.get_preset(spec.name).architecture)
    return {key: value for key, value in vars(spec.architecture).items() if value != preset_fields[key]}
