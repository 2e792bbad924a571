"""`tercel export`."""

from pathlib import Path
from typing import Literal

from tercel.cli.common import DataOptions, Json, get_overrides, print_json


def run_command(
    model: Path,
    /,
    *,
    format: Literal["onnx", "openvino"] = "onnx",
    out: Path | None = None,
    precision: Literal["fp32", "int8"] = "fp32",
    nms: bool = True,
    data: Path | None = None,
    threads: int | None = None,
    data_config: DataOptions = None,
    json: Json = False,
) -> None:
    """Write a model as ONNX or OpenVINO.

    The file takes RGB images of any size, and is checked against the model.

    Args:
        model: A run directory or a weights file.
        format: The format to write.
        out: A new .onnx or .xml file, or a directory. Default: the weights' directory.
        precision: int8 calibrates on the training images, and reports the change in score.
        nms: With --no-nms, a box detector outputs all candidates without non-maximum suppression.
        data: Labelled images to calibrate, check and score the file on. Default for int8: the run's.
        threads: The number of CPU threads. Default: one per core.
    """
    from tercel.api.exporting import export

    settings = get_overrides(data_config)
    result = export(model, format, out=out, precision=precision, nms=nms, data=data, threads=threads, **settings)
    if json:
        source_scores = {"source": result.source_scores, "score_change": result.score_change} if result.scores else {}
        print_json({"path": result.path} | result.scores | source_scores)
        return
    if result.scores:
        print(f"Change in score: {result.score_change:+.3f}")
    print(f"Wrote {result.path}")
