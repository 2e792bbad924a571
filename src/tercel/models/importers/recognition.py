"""Selection of the importer for a weights file, and conversion of its result to a `ModelSpec` and a state dict."""

from dataclasses import replace
from pathlib import Path

import torch

from tercel.drawing import get_color
from tercel.errors import format_count
from tercel.models.config import ModelConfig
from tercel.models.family import Importer
from tercel.models.importers.common import ImportedWeights, StateDict, make_weights_error
from tercel.models.importers.reading import read_tensors
from tercel.models.pretrained import is_published
from tercel.models.registry import FAMILIES, get_preset
from tercel.models.spec import ModelSpec
from tercel.utils.file_io import read_lines


def _list_importers() -> list[Importer]:
    return [importer for family in FAMILIES.values() for importer in family.importers]


def describe_supported_files() -> str:
    descriptions = (f"{importer.source}'s {importer.description}" for importer in _list_importers())
    return f"Tercel reads its own files; {'; '.join(descriptions)}."


def import_weights(path: Path) -> tuple[ModelSpec, StateDict]:
    source_state = read_tensors(path)
    importer = next((importer for importer in _list_importers() if importer.signature_key in source_state), None)
    if importer is None:
        raise make_weights_error(path, f"contains no model that Tercel recognizes. {describe_supported_files()}")
    try:
        imported_weights = importer.convert(source_state, is_published(path))
    except (LookupError, RuntimeError, ValueError, TypeError):  # a layer is missing, or has a different shape
        problem = f"contains a {importer.source} model with an unsupported architecture. {describe_supported_files()}"
        raise make_weights_error(path, problem) from None
    preset = get_preset(imported_weights.preset_name)
    spec = ModelSpec(
        name=imported_weights.preset_name,
        architecture=replace(preset.architecture, **imported_weights.config_overrides),
        framing=preset.resize_config,
        classes=_read_class_names(path, imported_weights),
        category_ids=tuple(imported_weights.category_ids),
        colours=tuple(get_color(index) for index in range(len(imported_weights.category_ids))),
        source=importer.source,
    )
    return spec, _reset_batch_counters(imported_weights.state, spec.architecture)


def get_class_names_path(path: Path) -> Path:
    """Return the path of the optional class names file for `path`. Imported weights contain no class names."""
    return path.with_suffix(".classes.txt")


def _read_class_names(path: Path, imported_weights: ImportedWeights) -> tuple[str, ...]:
    class_ids, default_classes = imported_weights.category_ids, imported_weights.default_classes
    if not (names_path := get_class_names_path(path)).exists():
        return tuple(default_classes.values() if list(class_ids) == list(default_classes) else map(str, class_ids))
    class_names = read_lines(names_path)
    if len(class_names) != len(class_ids) or len(set(class_names)) < len(class_names):
        requirement = f"must list {format_count(len(class_ids), 'unique class name')}, one per line"
        class_range = f"the classes {class_ids[0]} to {class_ids[-1]} of {path.name}"
        raise make_weights_error(
            names_path, f"{requirement}, for {class_range}. It has {format_count(len(class_names), 'line')}."
        )
    return tuple(class_names)


def _reset_batch_counters(state: StateDict, config: ModelConfig) -> StateDict:
    """Return `state` with a zero `num_batches_tracked` for each trainable BatchNorm, and none for frozen ones."""
    state = {key: value for key, value in state.items() if not key.endswith("num_batches_tracked")}
    if config.backbone_norm == "batch":
        prefixes = [key.removesuffix("running_var") for key in state if key.endswith("running_var")]
        state |= {f"{prefix}num_batches_tracked": torch.tensor(0) for prefix in prefixes}
    return state
