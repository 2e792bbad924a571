"""`tercel.load`."""

from pathlib import Path
from typing import Any

from tercel.config import DeviceConfig, build_config
from tercel.inference.exported_predictor import ExportedPredictor
from tercel.inference.model import Model, copy_model
from tercel.inference.runtimes import is_exported
from tercel.models.base import Network
from tercel.models.checkpoint import find_weights
from tercel.models.factory import load_network
from tercel.utils.console import configure_logging
from tercel.utils.file_io import StrPath


def load(model: StrPath | Network | Model, **settings: Any) -> Model:
    """Load a model for prediction.

    Args:
        model: A run directory (its best weights), a weights file, an exported file, a preset with COCO weights, or a
            network.
        **settings: The fields of `DeviceConfig`.
    """
    configure_logging()
    if isinstance(model, Model) and not settings:
        return model
    if isinstance(model, Network):
        return Model(model, **settings)
    if isinstance(model, Model) and model.network is not None:
        return copy_model(model, **settings)
    path = Path((model.path or "") if isinstance(model, Model) else model).expanduser()
    if is_exported(path):
        return Model(None, path, predictor=ExportedPredictor(path, build_config(DeviceConfig, settings)))
    path = find_weights(path)
    return Model(load_network(path), path, **settings)
