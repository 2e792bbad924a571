"""INT8 quantization with QuantizeLinear and DequantizeLinear pairs, which both runtimes fuse."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from tercel.data.imaging.intensity import map_from_uint8
from tercel.data.imaging.pixel_mapping import IntensityRange
from tercel.inference.runtimes import import_onnxruntime
from tercel.utils.console import ProgressCallback

_LAYER_OP_TYPES = {"Conv", "Gemm", "MatMul"}
_PROPAGATING_OP_TYPES = {"Relu", "Add", "Mul", "Sigmoid", "MaxPool", "Concat", "Resize"}
"""These operators are quantized if all their inputs are quantized, so that features stay in INT8 between layers."""
_DECODING_OP_TYPES = {"TopK", "GatherElements", "Shape"}
"""The outputs of these operators are not features, so quantization does not propagate through them."""


def quantize(
    model: onnx.ModelProto,
    images: Sequence[NDArray[np.uint8]],
    temporary_directory: Path,
    advance_progress: ProgressCallback,
    intensity_range: IntensityRange | None = None,
) -> onnx.ModelProto:
    """Return `model` in INT8, calibrated on 8-bit `images`. Pass `intensity_range` if its input is raw values."""
    import_onnxruntime()
    from onnxruntime import quantization

    def iterate_feeds() -> Iterator[dict[str, NDArray[Any]]]:
        for image in images:
            yield {"images": (map_from_uint8(image, intensity_range) if intensity_range else image)[None]}
            advance_progress()

    feeds, nodes, path = iterate_feeds(), _select_nodes(model.graph), temporary_directory / "quantized.onnx"
    quantization.quantize_static(
        model,
        path,
        SimpleNamespace(get_next=lambda: next(feeds, None)),
        op_types_to_quantize=sorted({node.op_type for node in nodes}),
        nodes_to_quantize=[node.name for node in nodes],
        per_channel=True,
        reduce_range=True,  # 7-bit weights: with 8, sums saturate on x86 CPUs without VNNI
        activation_type=quantization.QuantType.QUInt8,
    )
    return onnx.load(path)


def _select_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Return the nodes of `graph` to quantize. Each head's last layer stays in float32, for precise outputs."""
    weight_names = {tensor.name for tensor in graph.initializer}
    layers = {node.name for node in graph.node if node.op_type in _LAYER_OP_TYPES and node.input[1] in weight_names}
    layer_ancestors: set[str] = set()
    for node in reversed(graph.node):
        is_layer_ancestor = layer_ancestors.intersection(node.output)
        if node.name in layers or (node.op_type not in _DECODING_OP_TYPES and is_layer_ancestor):
            layer_ancestors.update(node.input)
    selected_nodes = []
    quantized_names: set[str] = set()
    for node in graph.node:
        inputs = node.input[:1] if node.op_type == "Resize" else node.input
        is_propagating = node.op_type in _PROPAGATING_OP_TYPES and quantized_names.issuperset(inputs)
        if node.output[0] in layer_ancestors and (node.name in layers or is_propagating):
            selected_nodes.append(node)
            quantized_names.update(node.output)
    return selected_nodes
