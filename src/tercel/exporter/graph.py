"""Assembly of the exported graph: the ONNX form of `functional.resize`, the traced network, and the postprocessors."""

import onnx
from onnx import helper

from tercel.config import ResizeConfig
from tercel.data.collate import get_padded_size
from tercel.data.imaging.pixel_mapping import IntensityRange
from tercel.data.transforms.functional import MAX_UNRESIZED_SIDE, get_max_long_side
from tercel.exporter.builder import FLOAT, INT64, UINT8, GraphBuilder
from tercel.exporter.postprocessing import TracedOutputs, get_postprocessors, write_pixel_centers
from tercel.models.spec import ModelSpec

NETWORK_PREFIX = "network/"
"""The prefix of the name of each traced node and value."""
MAPPED_PIXELS = "levels"
"""The name of the raw input's values after the intensity mapping, in [0, 255]."""


def add_pre_and_postprocessing(traced_model: onnx.ModelProto, spec: ModelSpec, nms: bool) -> onnx.ModelProto:
    """Return a model that takes (B, H, W, 3) images of any size, with outputs in their pixel coordinates.

    The input is uint8, or raw values as float32 if `spec` has an intensity range.
    """
    network, op = onnx.compose.add_prefix_graph(traced_model.graph, NETWORK_PREFIX, inplace=True), GraphBuilder()
    image_size = op.Shape("images", start=1, end=3)
    input_size = _write_resized_size(op, spec.framing, image_size)
    intensity_range = spec.pixel_mapping.intensity_range
    pixels = _write_intensity_mapping(op, "images", intensity_range) if intensity_range else "images"
    op.rename_value(_write_padded_resize(op, pixels, spec.framing, image_size, input_size), network.input[0].name)
    op.rename_value(op.Expand(input_size, op.Concat(op.Shape("images", end=1), [2], axis=0)), network.input[1].name)
    op.nodes += network.node
    tensors = {output.name.removeprefix(NETWORK_PREFIX): output for output in network.output}
    for postprocessor in get_postprocessors(spec):
        postprocessor.write_outputs(op, TracedOutputs(tensors, image_size, input_size, spec, nms))
    element_type = FLOAT if intensity_range else UINT8
    images = helper.make_tensor_value_info("images", element_type, ["batch", "height", "width", 3])
    graph = helper.make_graph(op.nodes, spec.name, [images], op.outputs, network.initializer)
    return helper.make_model_gen_version(graph, opset_imports=traced_model.opset_import, producer_name="tercel")


def _write_intensity_mapping(op: GraphBuilder, values: str, intensity_range: IntensityRange) -> str:
    """Append the ONNX form of `intensity.map_to_uint8`. The comparison is false for NaN, which becomes 0."""
    low, high = map(float, intensity_range)
    scaled = op.Mul(op.Sub(values, low), 255 / (high - low))
    op.rename_value(op.Round(op.Where(op.Greater(scaled, 0.0), op.Min(scaled, 255.0), 0.0)), MAPPED_PIXELS)
    return op.Cast(MAPPED_PIXELS, to=UINT8)


def _write_resized_size(op: GraphBuilder, config: ResizeConfig, image_size: str) -> str:
    """Append `functional.get_resized_size` in integer arithmetic, which is exact in every runtime and precision."""
    if config.mode == "stretch":
        return op.add_constant([config.size, config.size])
    short_side, long_side = op.ReduceMin(image_size), op.ReduceMax(image_size)
    if config.mode == "fit":
        max_long_side = get_max_long_side(config.size)
        is_capped = op.Less(op.Mul(short_side, max_long_side), op.Mul(long_side, config.size))
        new_side, old_side = op.Where(is_capped, max_long_side, config.size), op.Where(is_capped, long_side, short_side)
    else:
        new_side, old_side = op.Min(long_side, max(MAX_UNRESIZED_SIDE, config.size)), long_side
    quotient = op.Div(op.Mul(image_size, new_side), old_side)
    remainder = op.Sub(op.Mul(image_size, new_side), op.Mul(quotient, old_side))
    rounds_up = op.Greater(op.Add(op.Mul(remainder, 2), op.Mod(quotient, 2)), old_side)  # half to even, as in `round`
    return op.Max(op.Add(quotient, op.Cast(rounds_up, to=INT64)), 1)


def _write_padded_resize(op: GraphBuilder, x: str, config: ResizeConfig, image_size: str, input_size: str) -> str:
    """Resize `x` to `input_size` and pad it, in the traced graph's layout. The network zeros the padding."""
    divisor = config.size_divisibility
    if config.mode == "stretch":
        padded_size = op.add_constant(get_padded_size((config.size, config.size), size_divisibility=divisor))
    else:
        min_size = get_padded_size((1, 1), size_divisibility=divisor)
        padded_size = op.Max(op.Mul(op.Div(op.Add(input_size, divisor - 1), divisor), divisor), min_size)
    scales = op.Div(op.Cast(image_size, to=FLOAT), op.Cast(input_size, to=FLOAT))
    uses_area_filter = op.Greater(op.ReduceMin(op.Sub(image_size, op.Mul(input_size, 2))), 0)
    window_sizes = op.Where(uses_area_filter, scales, 1.0)
    for axis in (0, 1):
        axis_values = (op.Gather(pair, axis) for pair in (image_size, padded_size, scales, window_sizes))
        x = _write_row_resampling(op, x, *axis_values)
        x = op.Transpose(op.Cast(op.Round(x), to=UINT8) if axis else x, perm=[0, 2, 1, 3])
    row_count, column_count = (op.Gather(op.Div(padded_size, divisor), [axis]) for axis in (0, 1))
    return op.Reshape(x, op.Concat([0], row_count, [divisor], column_count, [3 * divisor], axis=0))


def _write_row_resampling(op: GraphBuilder, x: str, height: str, row_count: str, scale: str, window: str) -> str:
    """Resample (B, `height`, W, 3) `x` to `row_count` rows that are `scale` apart, each the mean over `window` rows.

    A `window` of 1 is OpenCV's INTER_LINEAR, and a `window` of `scale` is INTER_AREA, which ONNX's Resize lacks.
    """
    start = op.Unsqueeze(op.Sub(write_pixel_centers(op, row_count, scale), op.Mul(window, 0.5)), [1])
    offsets = op.Range(0, op.Add(op.Cast(op.Ceil(window), to=INT64), 1), 1)
    taps = op.Add(op.Floor(start), op.Cast(offsets, to=FLOAT))
    overlaps = op.Relu(op.Sub(op.Min(op.Add(taps, 1.0), op.Add(start, window)), op.Max(taps, start)))
    row_indices = op.Min(op.Max(op.Cast(taps, to=INT64), 0), op.Sub(height, 1))
    rows = op.Cast(op.Gather(op.Reshape(x, [0, 0, -1]), row_indices, axis=1), to=FLOAT)
    return op.Reshape(op.MatMul(op.Unsqueeze(op.Div(overlaps, window), [1]), rows), [0, 0, -1, 3])
