"""`tercel eval`."""

from pathlib import Path
from typing import Any

from tercel.cli import common
from tercel.cli.common import DataOptions, DeviceOptions, Flip, Json, Overlap, Scales, SliceSize, SplitName
from tercel.config import DEFAULT_OVERLAP


def run_command(
    model: Path,
    data: Path,
    /,
    *,
    split: SplitName = None,
    out: Path | None = None,
    slice_size: SliceSize = None,
    overlap: Overlap = DEFAULT_OVERLAP,
    scales: Scales = (1.0,),
    flip: Flip = False,
    device_config: DeviceOptions = None,
    data_config: DataOptions = None,
    json: Json = False,
) -> None:
    """Score a model on labelled images.

    Args:
        model: A run directory, a weights file, an exported file, or a preset that has COCO weights.
        data: A directory of images and labels, or an annotation file.
        out: A directory for a report of the model's errors, and a list of likely label errors.
    """
    from tercel.api.evaluation import evaluate

    options: dict[str, Any] = {"scales": scales, "flip": flip, "slice_size": slice_size, "overlap": overlap}
    options |= common.get_overrides(device_config, data_config)
    common.print_scores(evaluate(model, data, split=split, out=out, sharded=True, **options), json)
