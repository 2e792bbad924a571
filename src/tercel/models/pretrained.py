"""Lookup, download and verification of published COCO weights."""

import os
from functools import partial
from pathlib import Path

from tercel.data.files.cache import get_cache_directory
from tercel.errors import CheckpointError, ConfigError, ResourceError
from tercel.models.family import PretrainedWeights
from tercel.models.registry import list_pretrained_weights
from tercel.utils.console import log
from tercel.utils.download import compute_sha256, download_file


def get_pretrained_weights(name: str) -> PretrainedWeights:
    if name not in (weights_by_preset := list_pretrained_weights()):
        remedy = f"Omit --weights, or set --model to one of: {', '.join(weights_by_preset)}."
        raise ConfigError(f"{name} has no published COCO weights. {remedy}", parameter="model", value=name)
    return weights_by_preset[name]


def is_published(path: Path) -> bool:
    """Return whether the SHA-256 of `path` matches that of any published weights file."""
    hashes = tuple(weights.sha256 for weights in list_pretrained_weights().values() if weights.sha256)
    return compute_sha256(path).startswith(hashes)


def get_weights_directory() -> Path:
    return get_cache_directory() / "weights"


def fetch_weights(preset_name: str) -> Path:
    """Return the cached weights file of `preset_name`. If it is missing, download and verify it first."""
    weights = get_pretrained_weights(preset_name)
    log.info(f"Using the COCO weights {weights.file_name}. Terms: {weights.terms} (cocodataset.org/#termsofuse).")
    path = get_weights_directory() / weights.file_name
    if path.is_file():
        if problem := _find_corruption(weights, path):
            message = f"{path} is corrupt: {problem}. Delete it, and it will be downloaded again."
            raise CheckpointError(message, parameter="weights", value=path)
        return path
    mirror_url = os.environ.get("TERCEL_WEIGHTS_URL")
    url = f"{mirror_url.rstrip('/')}/{weights.file_name}" if mirror_url else weights.url
    log.info(f"Downloading {url}")
    try:
        download_file(url, path, partial(_find_corruption, weights))
    except (OSError, ValueError) as error:
        remedy = f"Download {weights.file_name} manually, and save it in {path.parent} or specify its path.\n"
        remedy += "To train without it, pass --weights imagenet (for a model on a ResNet) or --weights none."
        raise ResourceError(f"Cannot download {url}: {error}.\n{remedy}", parameter="weights", value=url) from None
    return path


def _find_corruption(weights: PretrainedWeights, path: Path) -> str | None:
    """Return a description of the corruption in `path`, or None. Without a SHA-256, check that its tensors load."""
    if weights.sha256:
        is_intact = compute_sha256(path).startswith(weights.sha256)
        return None if is_intact else f"its SHA-256 does not start with {weights.sha256}"
    from tercel.models.importers.reading import read_tensors

    try:
        read_tensors(path)
    except CheckpointError:
        return "it is not a complete weights file"
    return None
