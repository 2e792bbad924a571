"""Construction of networks, from a preset or from saved weights."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from tercel.config import build_config
from tercel.drawing import get_color
from tercel.errors import ConfigError, format_list
from tercel.models.base import Network
from tercel.models.checkpoint import find_weights, load_weights
from tercel.models.importers.common import StateDict, make_weights_error
from tercel.models.importers.recognition import describe_supported_files, get_class_names_path
from tercel.models.passes.batch_norm import replace_batch_norm_with_group_norm, rescale_conv_weights
from tercel.models.pretrained import fetch_weights, get_pretrained_weights, get_weights_directory
from tercel.models.registry import get_family, get_preset, list_initial_weights
from tercel.models.spec import ModelSpec
from tercel.utils.console import log
from tercel.utils.file_io import StrPath


def create_model(
    name: str,
    classes: Sequence[str] | int,
    *,
    weights: StrPath | None = None,
    image_size: int | None = None,
    **architecture: Any,
) -> Network:
    """Build the network of a preset.

    Args:
        name: A preset name from `tercel models`.
        classes: The class names, or the number of classes.
        weights: "coco", "imagenet", "none", or a run directory or weights file to fine-tune. The default is the first
            of the three keywords that the preset supports.
        image_size: Overrides the preset's input size.
        **architecture: Overrides of the preset's architecture settings, such as `backbone="convnext_tiny"`.
    """
    class_names = [str(index) for index in range(classes)] if isinstance(classes, int) else list(classes)
    weights = get_default_weights(name, architecture.get("backbone")) if weights is None else weights
    spec = make_spec(name, class_names, image_size, architecture, read_initial_spec(weights, name))
    return initialize_network(spec, weights)


def get_default_weights(preset_name: str, backbone: str | None) -> str:
    return "imagenet" if backbone else list_initial_weights(preset_name)[0]


def read_initial_spec(weights: StrPath | None, name: str | None = None) -> ModelSpec | None:
    """Return the spec of `weights`, or None for "imagenet" and "none". "coco" needs `name`, but no download."""
    if weights == "coco" and name:
        return make_spec(name, ["object"], None, get_pretrained_weights(name).config_overrides)
    return None if weights in (None, "coco", "imagenet", "none") else load_weights(find_weights(str(weights)))[0]


def make_spec(
    name: str,
    classes: Sequence[str],
    image_size: int | None,
    overrides: Mapping[str, Any],
    initial_spec: ModelSpec | None = None,
) -> ModelSpec:
    """Return the spec of preset `name` with `overrides`, based on `initial_spec` if that has the same preset."""
    if not classes or len(set(classes)) < len(classes):
        message = f"`classes` must contain at least one name, and no duplicates; got: {format_list(classes) or 'none'}."
        raise ConfigError(message, parameter="classes", value=classes)
    config, resize_config = get_preset(name).architecture, get_preset(name).resize_config
    if initial_spec and initial_spec.name == name:
        config, resize_config = initial_spec.architecture.for_fine_tuning(), initial_spec.framing
    if overrides.get("backbone", config.backbone) != config.backbone:
        config = replace(config, backbone_args={})
    return ModelSpec(
        name=name,
        architecture=build_config(type(config), asdict(config) | dict(overrides), "architecture setting"),
        framing=replace(resize_config, size=image_size or resize_config.size),
        classes=tuple(map(str, classes)),
        category_ids=tuple(range(len(classes))),
        colours=tuple(get_color(index) for index in range(len(classes))),
    )


def initialize_network(spec: ModelSpec, weights: StrPath) -> Network:
    """Build a network for training, from the initial `weights`."""
    network = _build_network(spec, weights == "imagenet")
    if weights not in ("imagenet", "none"):
        _load_for_fine_tuning(network, fetch_weights(spec.name) if weights == "coco" else find_weights(weights))
    return network


def load_network(path: Path) -> Network:
    """Rebuild the network that is saved in the weights file at `path`."""
    spec, state = load_weights(path)
    with torch.random.fork_rng([]):  # random initialization must not advance the caller's generator
        network = _build_network(spec, False)
    _load_state_dict(network, state, path, describe_supported_files())
    if spec.source and path.suffix != ".safetensors" and path.parent != get_weights_directory():
        hint = f"To rename them, list the names in {get_class_names_path(path).name} in the same directory."
        class_list = format_list(spec.classes, 3)
        log.info(f"Read {path.name} as {spec.source}'s {spec.name}, with the classes {class_list}. {hint}")
    return network


def _build_network(spec: ModelSpec, pretrained: bool) -> Network:
    with torch.inference_mode(False):
        network = get_family(spec.name).build_network(spec, pretrained)
        if spec.architecture.group_norm:
            replace_batch_norm_with_group_norm(network)
        return network.to(memory_format=torch.channels_last)


def _load_state_dict(network: Network, state: StateDict, path: Path, remedy: str) -> None:
    expected_state = network.state_dict()
    state = {key: expected_state[key] for key in ("pixel_mean", "pixel_std")} | state  # imported files have neither
    matching_keys = {key for key in expected_state if key in state and expected_state[key].shape == state[key].shape}
    if mismatched_keys := [key for key in expected_state | state if key not in matching_keys]:
        problem = f"{len(mismatched_keys)} tensors are missing, unexpected or of a different shape"
        examples = format_list(mismatched_keys, 2)
        raise make_weights_error(path, f"does not match {network.spec.name}: {problem}, such as {examples}. {remedy}")
    network.load_state_dict(state)


def _load_for_fine_tuning(network: Network, path: Path) -> None:
    """Load every tensor at `path`, except for the classifier rows of classes that `network` does not have."""
    spec, state = load_weights(path)
    initial_state, class_pairs = network.state_dict(), _match_class_names(network.classes, spec.classes)
    for layer_name, (start, stride) in network.get_classifier_layout().items():
        for key in (f"{layer_name}.weight", f"{layer_name}.bias"):
            if key in state and state[key].shape == (start + stride * len(spec.classes), *initial_state[key].shape[1:]):
                tensor = initial_state[key].clone()
                tensor[:start] = state[key][:start]
                for new_index, old_index in class_pairs:
                    tensor[start + new_index * stride :][:stride] = state[key][start + old_index * stride :][:stride]
                state[key] = tensor
    remedy = "Omit --model, --backbone and --architecture to use the file's architecture, or choose other --weights."
    _load_state_dict(network, state, path, remedy)
    if spec.source:
        rescale_conv_weights(network)
    log.info(f"Starting from {path}, which was trained on {len(class_pairs)} of these {len(network.classes)} classes.")


def _match_class_names(new_names: Sequence[str], old_names: Sequence[str]) -> list[tuple[int, int]]:
    """Return the (new, old) index pairs of classes with equal names, falling back on a case-insensitive match."""
    by_name, by_casefold = ({key(name): index for index, name in enumerate(old_names)} for key in (str, str.casefold))
    known_names = {index: name for index, name in enumerate(new_names) if name.casefold() in by_casefold}
    return [(index, by_name.get(name, by_casefold[name.casefold()])) for index, name in known_names.items()]
