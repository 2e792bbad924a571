"""Serialization of an ONNX graph in the ONNX or OpenVINO format, with metadata that describes its use."""

import json
from pathlib import Path
from typing import Any

import msgspec
import onnx

from tercel.data.transforms.functional import MAX_UNRESIZED_SIDE, get_max_long_side
from tercel.exporter.graph import MAPPED_PIXELS, NETWORK_PREFIX
from tercel.exporter.postprocessing import get_postprocessors
from tercel.inference.runtimes import RT_INFO, SUFFIXES, import_openvino
from tercel.models.spec import ModelSpec
from tercel.runs.format_version import FORMAT_VERSION

_FEATURE_OP_TYPES = {"Convolution", "GroupConvolution", "MatMul", "ROIAlign", "Interpolate", "ShapeOf", "Parameter"}
"""The OpenVINO operators at which the backward search for coordinate computations stops."""


def build_metadata(spec: ModelSpec, nms: bool, precision: str) -> dict[str, str]:
    input_size, mapping = spec.framing.size, spec.pixel_mapping
    resize = {
        "fit": f"to a short side of {input_size} and a long side of at most {get_max_long_side(input_size)}",
        "stretch": f"to {input_size} by {input_size}",
        "crop": f"to a long side of at most {max(MAX_UNRESIZED_SIDE, input_size)}",
    }[spec.framing.mode]
    pixels = "raw values as float32" if mapping.intensity_range else "uint8 RGB"
    metadata = {"tercel_format": str(FORMAT_VERSION), "spec": msgspec.json.encode(spec).decode()}
    metadata |= {"task": spec.architecture.task, "classes": json.dumps(spec.classes)}
    metadata |= {"category_ids": json.dumps(spec.category_ids), "precision": precision}
    metadata["preprocessing"] = f"None is needed: pass {pixels} (batch, height, width, 3). The model resizes {resize}."
    metadata |= {key: json.dumps(value) for key, value in vars(mapping).items() if value}
    for postprocessor in get_postprocessors(spec):
        metadata |= postprocessor.build_metadata(spec, nms)
    return metadata


def save_model(model: onnx.ModelProto, path: Path, metadata: dict[str, str]) -> None:
    """Write `model` in the format that the suffix of `path` names. A failed write raises `OSError`."""
    if path.suffix == SUFFIXES["onnx"]:
        onnx.helper.set_model_props(model, metadata)
        path.write_bytes(model.SerializeToString())
        return
    openvino = import_openvino()
    openvino_model = openvino.Core().read_model(model.SerializeToString())
    _keep_coordinates_in_float32(openvino_model)
    for key, value in metadata.items():
        openvino_model.set_rt_info(value, [RT_INFO, key])
    try:
        openvino.save_model(openvino_model, path, compress_to_fp16=False)
    except RuntimeError as error:  # OpenVINO reports a failed write as a C++ stream error, without errno.
        raise OSError(f"OpenVINO failed to serialize the model ({str(error).strip().splitlines()[-1]})") from error


def _keep_coordinates_in_float32(model: Any) -> None:
    """Exempt the coordinates in `model` from OpenVINO's default 16-bit precision, which is too coarse for them.

    The bf16 conversion skips only nodes that reach an output without passing through a layer. So the coordinates that
    the resize and ROIAlign read are connected to a dummy output. The fp16 conversion skips nodes marked `precise_0`.
    """
    opset = import_openvino().opset13
    coordinates = [node.input_value(1) for node in model.get_ops() if node.get_type_name() == "ROIAlign"]
    matmuls = (node for node in model.get_ops() if node.get_type_name() == "MatMul")
    coordinates += [node.input_value(0) for node in matmuls if not node.get_friendly_name().startswith(NETWORK_PREFIX)]
    # Raw values have more significant bits than bf16, so their mapping to 8 bits stays in float32 too.
    coordinates += [port for node in model.get_ops() for port in node.outputs() if MAPPED_PIXELS in port.get_names()]
    all_coordinates = opset.concat([opset.reshape(values, [-1], False) for values in coordinates], 0)
    result = opset.result(opset.reduce_max(all_coordinates, [0], True))
    result.output(0).set_names({"unused"})
    model.add_results([result])
    pending_nodes = list(model.get_results())
    while pending_nodes:
        node = pending_nodes.pop()
        if node.get_type_name() not in _FEATURE_OP_TYPES and "precise_0" not in node.get_rt_info():
            node.get_rt_info()["precise_0"] = ""
            pending_nodes += [value.get_node() for value in node.input_values()]
