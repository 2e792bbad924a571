"""The weights file: safetensors, with the format version and the `ModelSpec` as JSON in its header."""

import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from tercel.config import build_config
from tercel.errors import CheckpointError, format_list
from tercel.models.importers.common import make_weights_error
from tercel.models.importers.reading import is_safetensors
from tercel.models.importers.recognition import import_weights
from tercel.models.pretrained import fetch_weights
from tercel.models.registry import get_family, list_presets, list_pretrained_weights
from tercel.models.spec import ModelSpec
from tercel.runs.directory import BEST_WEIGHTS, RunDirectory
from tercel.runs.format_version import FORMAT_VERSION, check_format_version
from tercel.utils.file_io import StrPath, write_atomically


def save_weights(path: Path, spec: ModelSpec, state: dict[str, Tensor]) -> None:
    # Copy, because safetensors accepts neither channels-last tensors nor views of one buffer.
    tensors = {name: value.new_empty(value.shape, device="cpu").copy_(value.detach()) for name, value in state.items()}
    spec_json = msgspec.json.encode(spec).decode()
    metadata = {"tercel_format": str(FORMAT_VERSION), "spec": spec_json, "crc32": _compute_checksum(tensors)}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(save(tensors, metadata))  # `save_file` creates the file with mode 0600


def _compute_checksum(tensors: dict[str, Tensor]) -> str:
    """Return the CRC-32 of the bytes of contiguous CPU `tensors`, in the order of their names."""
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def find_weights(model: StrPath) -> Path:
    """Return the weights file of `model`, which is a file, a run directory, or a preset with published weights."""
    path = Path(model).expanduser()
    if weights_path := path if path.is_file() else RunDirectory(path).find_weights():
        return weights_path
    if path.is_dir():
        message = f"{path} contains no {BEST_WEIGHTS}. Specify the directory of a run that has finished an epoch."
    elif str(model) in list_pretrained_weights():
        return fetch_weights(str(model))
    elif str(model) in list_presets():
        remedy = f"Train it first: tercel train DATA --model {model}"
        message = f"{model} has no published weights; `tercel models` marks pretrained models with coco. {remedy}"
    else:
        message = f"There is no run directory or weights file {path}. Specify the path that `tercel train` printed."
    raise CheckpointError(message, parameter="model", value=model)


def load_weights(path: Path) -> tuple[ModelSpec, dict[str, Tensor]]:
    """Read the Tercel or third-party weights file at `path`. Raise `CheckpointError` for non-finite tensors."""
    spec, state = _read_weights(path)
    if nonfinite_keys := [name for name, tensor in state.items() if not tensor.isfinite().all()]:
        remedy = "The file is corrupt, or its training diverged; use another copy or checkpoint."
        raise make_weights_error(path, f"has NaN or infinite values in {format_list(nonfinite_keys, 2)}. {remedy}")
    return spec, state


def _read_weights(path: Path) -> tuple[ModelSpec, dict[str, Tensor]]:
    if not is_safetensors(path):
        return import_weights(path)
    try:
        with safe_open(path, "pt") as file:
            if "tercel_format" not in (metadata := file.metadata() or {}):
                return import_weights(path)
            spec, state = read_spec(path, metadata), {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError, msgspec.DecodeError) as error:
        raise make_weights_error(path, f"is truncated or corrupt ({error}). Specify a run's {BEST_WEIGHTS}.") from None
    if "crc32" in metadata and metadata["crc32"] != _compute_checksum(state):  # format 1 has no checksum
        raise make_weights_error(path, f"is corrupt: its CRC-32 is not {metadata['crc32']}. Copy or download it again.")
    return spec, state


def read_spec(path: Path, metadata: dict[str, str]) -> ModelSpec:
    """Decode the spec in the `metadata` of the weights file or exported model at `path`."""
    check_format_version(path, metadata["tercel_format"])
    spec_json = metadata.get("spec", "")
    spec = msgspec.json.decode(spec_json, type=ModelSpec)
    config_fields = msgspec.json.decode(spec_json, type=dict[str, Any])["architecture"]
    spec = replace(spec, architecture=build_config(get_family(spec.name).config_type, config_fields))
    return replace(spec, overlapping_classes=None) if metadata["tercel_format"] == "1" else spec
