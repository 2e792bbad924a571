"""Tracing of a network's `predict` method to ONNX, from the padded input to outputs in input pixels."""

import onnx
import torch
from torch import Tensor, nn

from tercel.data.collate import get_padded_size
from tercel.models.base import Network
from tercel.models.passes.fuse import fuse_network
from tercel.ops.onnx_translations import TRANSLATIONS
from tercel.structures import Batch

OPSET = 18
_EXAMPLE_SIZE = 352, 416


class _PredictModule(nn.Module):
    def __init__(self, network: Network, nms: bool) -> None:
        super().__init__()
        self.network, self.nms = network, nms

    def forward(self, cells: Tensor, sizes: Tensor) -> dict[str, Tensor]:
        batch_size, row_count, divisor, column_count, _ = cells.shape
        images = cells.view(batch_size, row_count * divisor, column_count * divisor, 3).permute(0, 3, 1, 2)
        dummy = torch.empty(0)
        batch = Batch(images=images, sizes=sizes, boxes=dummy, labels=dummy, valid=dummy, crowd=dummy)
        predict_fn = self.network.predict if self.nms else self.network.predict_candidates
        return predict_fn(batch, None, self.network.spec.max_detections).get_tensors()


def trace_network(network: Network, nms: bool) -> onnx.ModelProto:
    """Return a graph whose outputs have the names in `ModelOutput.get_tensors`.

    Its inputs are the padded images and their (B, 2) unpadded sizes. The image shape is (B, rows, D, columns, 3 × D),
    which tells the tracer that the sides are multiples of the network's size divisibility D.
    """
    config, dynamic_dim = network.framing, torch.export.Dim.DYNAMIC
    is_static, divisor = config.mode == "stretch", config.size_divisibility
    size = (config.size, config.size) if is_static else _EXAMPLE_SIZE
    row_count, column_count = (side // divisor for side in get_padded_size(size, size_divisibility=divisor))
    inputs = torch.zeros(2, row_count, divisor, column_count, 3 * divisor, dtype=torch.uint8), torch.tensor([size] * 2)
    dynamic_shapes = dict.fromkeys([0] if is_static else [0, 1, 3], dynamic_dim), {0: dynamic_dim}
    module = _PredictModule(fuse_network(network).cpu().to(memory_format=torch.contiguous_format), nms).eval()
    with torch.no_grad():
        program = torch.export.export(module, inputs, dynamic_shapes=dynamic_shapes, strict=False)
    output_keys = program.call_spec.out_spec.context
    onnx_program = torch.onnx.export(
        program, output_names=output_keys, opset_version=OPSET, custom_translation_table=TRANSLATIONS, verbose=False
    )
    assert onnx_program is not None
    model = onnx_program.model_proto
    graph = model.graph
    for proto in (graph, *graph.node, *graph.initializer, *graph.value_info, *graph.input, *graph.output):
        proto.ClearField("metadata_props")  # stack traces, which contain local paths
    return model
