"""`tercel.demo`: training and prediction on synthetic images, with no download."""

from pathlib import Path
from typing import Any

from tercel.api.prediction import predict
from tercel.api.training import train
from tercel.config import DeviceConfig, build_config
from tercel.data.synthetic import write_scenes
from tercel.runtime.device import DeviceContext
from tercel.training.run import Run
from tercel.utils.console import configure_logging, log
from tercel.utils.file_io import StrPath, create_unique_directory, make_output_error

SPLIT_SIZES = {"train": 320, "val": 40}
TRAIN_SETTINGS = {"model": "maskrcnn-tiny", "epochs": 6, "batch_size": 4, "val_interval": 3}


def demo(out: StrPath | None = None, **settings: Any) -> Run:
    """Generate a synthetic dataset, train a model on it, and draw its predictions.

    Args:
        out: The parent of the output directories data, run and predictions. Default: a new directory under runs/.
        **settings: The fields of `DeviceConfig`.
    """
    configure_logging()
    DeviceContext.from_config(build_config(DeviceConfig, settings))
    directory = create_unique_directory(Path("runs"), "demo") if out is None else Path(out).expanduser()
    for path in (directory / name for name in ("data", "run", "predictions")):
        if path.exists():
            raise make_output_error(f"{path} already exists. Choose a new directory with --out.", path)
    data = write_scenes(directory / "data", SPLIT_SIZES)
    run = train(data, out=directory / "run", **TRAIN_SETTINGS, **settings)  # type: ignore[arg-type]
    summary = predict(run, data / "val", out=directory / "predictions", **settings)
    log.info(f"The predictions on the validation images are in {summary.path}")
    return run
