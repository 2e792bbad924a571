"""Inference sessions for exported models in ONNX Runtime and OpenVINO, with telemetry disabled."""

import os
import sys
import threading
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from numpy.typing import NDArray

from tercel.errors import CheckpointError, require_extra

SUFFIXES = {"onnx": ".onnx", "openvino": ".xml"}
RT_INFO = "model_info"
"""The section of an OpenVINO file that holds the metadata."""
FIELD_OUTPUT_NAMES = {"mask_crops": "masks"}
"""The graph output name of each instance field that is not exported under its field name."""

Outputs = dict[str, NDArray[Any]]


class Session(NamedTuple):
    run: Callable[[NDArray[Any]], Outputs]
    """Maps (B, H, W, 3) images to the graph's outputs, by name."""
    metadata: dict[str, str]
    takes_raw_values: bool
    """Whether the input is float32, to which the graph applies the intensity mapping, instead of uint8."""


def import_onnxruntime() -> ModuleType:
    require_extra("onnx", "ONNX", "onnxruntime")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read once, at import
    onnxruntime = import_module("onnxruntime")
    onnxruntime.disable_telemetry_events()
    return onnxruntime


def import_openvino() -> ModuleType:
    """Import OpenVINO with its telemetry package hidden, which is the only way to prevent its usage event."""
    require_extra("openvino", "OpenVINO", "openvino")
    if "openvino_telemetry" in sys.modules:
        return import_module("openvino")
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        return import_module("openvino")
    finally:
        del sys.modules["openvino_telemetry"]


def is_exported(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES.values() and not path.is_dir()


def list_model_files(path: Path) -> list[Path]:
    """Return all files of the exported model at `path`, with `path` itself last."""
    return [path.with_suffix(".bin"), path] if path.suffix.lower() == SUFFIXES["openvino"] else [path]


def open_session(path: Path, threads: int, precision: str = "f32") -> Session:
    if not path.is_file():
        message = f"There is no file {path}. Specify the path that `tercel export` printed."
        raise CheckpointError(message, parameter="model", value=path)
    is_onnx = path.suffix.lower() == SUFFIXES["onnx"]
    runtime = import_onnxruntime() if is_onnx else import_openvino()
    if not is_onnx and not path.with_suffix(".bin").is_file():
        message = f"{path} requires its weights file {path.stem}.bin in the same directory. Copy both files."
        raise CheckpointError(message, parameter="model", value=path)
    try:
        return _open_onnx(runtime, path, threads) if is_onnx else _open_openvino(runtime, path, threads, precision)
    except Exception as error:  # ONNX Runtime's errors share no other base class
        reason = str(error).strip().splitlines()[-1][:300]
        message = f"Failed to load exported model {path}: {reason}. It may be truncated or corrupt. Export it again."
        raise CheckpointError(message, parameter="model", value=path) from None


def _open_onnx(onnxruntime: ModuleType, path: Path, threads: int) -> Session:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    output_names = [output.name for output in session.get_outputs()]
    return Session(
        lambda images: dict(zip(output_names, session.run(output_names, {"images": images}), strict=True)),
        session.get_modelmeta().custom_metadata_map,
        session.get_inputs()[0].type == "tensor(float)",
    )


def _open_openvino(openvino: ModuleType, path: Path, threads: int, precision: str) -> Session:
    core = openvino.Core()
    core.set_property({"ENABLE_MMAP": False})  # Windows can neither replace nor delete a mapped file
    model = core.read_model(path)
    rt_info = model.get_rt_info(RT_INFO).astype(dict) if model.has_rt_info(RT_INFO) else {}
    metadata = {key: value.astype(str) for key, value in rt_info.items()}
    properties = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": threads}
    compiled_model = core.compile_model(model, "CPU", properties)
    output_names = [port.any_name for port in model.outputs]
    lock = threading.Lock()

    def run_request(images: NDArray[Any]) -> Outputs:
        with lock:  # all calls use one inference request, which owns the input and output buffers
            return dict(zip(output_names, compiled_model(images).values(), strict=True))

    return Session(run_request, metadata, model.inputs[0].element_type == openvino.Type.f32)
