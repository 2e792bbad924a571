"""The ONNX form of `ModelOutput.to_predictions`, as tables keyed by output type and by instance field type."""

import json
from collections.abc import Callable, Mapping
from typing import NamedTuple

import onnx

from tercel.errors import ConfigError
from tercel.exporter.builder import FLOAT, INT32, INT64, GraphBuilder
from tercel.exporter.single_label import write_single_label
from tercel.inference.runtimes import FIELD_OUTPUT_NAMES
from tercel.models.outputs import SEMANTIC_LOGITS
from tercel.models.spec import ModelSpec
from tercel.structures.fields import FIELD_TYPES, Boxes, FieldType, MaskCrops
from tercel.tasks import BOXES, SEMANTIC, OutputType


class TracedOutputs(NamedTuple):
    """The traced network's outputs, and the context that a postprocessor needs to convert them."""

    tensors: Mapping[str, onnx.ValueInfoProto]
    """The graph outputs, keyed by their names in `ModelOutput.get_tensors`."""
    image_size: str
    """The name of the graph value that holds the original height and width."""
    input_size: str
    """The name of the graph value that holds the height and width after the resize, without padding."""
    spec: ModelSpec
    nms: bool
    """False if the instances are the candidates before NMS."""


class Postprocessor(NamedTuple):
    write_outputs: Callable[[GraphBuilder, TracedOutputs], None]
    build_metadata: Callable[[ModelSpec, bool], dict[str, str]] = lambda spec, nms: {}


def _rescale_boxes(op: GraphBuilder, boxes: str, scale: str, image_wh: str) -> str:
    return op.Min(op.Max(op.Mul(boxes, op.Tile(scale, [2])), 0.0), op.Tile(image_wh, [2]))


FIELD_RESCALERS: dict[type[FieldType], Callable[[GraphBuilder, str, str, str], str] | None] = {
    FieldType: None,
    MaskCrops: None,
    Boxes: _rescale_boxes,
}
"""The ONNX form of each field type's `transform` and `clip`, or None if a resize does not change its values.

A rescaler takes the builder, the (B, N, ...) values, the xy scale factors, and the image's width and height.
"""


def _write_instances(op: GraphBuilder, outputs: TracedOutputs) -> None:
    """Append one output per instance field, in the original image's coordinates."""
    image_wh, input_wh = (
        op.Cast(op.Gather(size, [1, 0]), to=FLOAT) for size in (outputs.image_size, outputs.input_size)
    )
    scale, valid_mask = op.Div(image_wh, input_wh), op.Greater(outputs.tensors["scores"].name, 0.0)
    for name in dict.fromkeys(["boxes", "scores", "labels", *outputs.tensors]):
        if name == SEMANTIC_LOGITS:
            continue
        if type(FIELD_TYPES.get(name)) not in FIELD_RESCALERS:
            message = f"Cannot export the field `{name}`. Add it to FIELD_TYPES, and its type to FIELD_RESCALERS."
            raise ConfigError(message, parameter="model", value=outputs.spec.name)
        value_info, rescale_field = outputs.tensors[name], FIELD_RESCALERS[type(FIELD_TYPES[name])]
        value = rescale_field(op, value_info.name, scale, image_wh) if rescale_field else value_info.name
        op.add_instance_output(FIELD_OUTPUT_NAMES.get(name, name), value, valid_mask, value_info)
        if name == "labels" and outputs.nms:  # the released output order has `count` here
            op.add_count_output(valid_mask)
    if outputs.nms:
        write_single_label(op, outputs.spec)


def _build_instance_metadata(spec: ModelSpec, nms: bool) -> dict[str, str]:
    nms_iou = spec.architecture.postprocessing.nms_iou
    settings = {"nms": nms and nms_iou is not None, "nms_iou": nms_iou, "threshold": float(spec.default_threshold)}
    return {key: json.dumps(value) for key, value in settings.items()}


def _write_label_map(op: GraphBuilder, outputs: TracedOutputs) -> None:
    """Append the unpadded logits, and their argmax after a nearest-neighbor resize to the original image size."""
    logits = op.Slice(outputs.tensors[SEMANTIC_LOGITS].name, [0, 0], outputs.input_size, [2, 3])
    labels = op.Cast(op.ArgMax(logits, axis=1, keepdims=0), to=INT32)
    scales = op.Div(op.Cast(outputs.input_size, to=FLOAT), op.Cast(outputs.image_size, to=FLOAT))
    for axis in (1, 0):
        indices = op.Floor(write_pixel_centers(op, op.Gather(outputs.image_size, axis), op.Gather(scales, axis)))
        labels = op.Gather(labels, op.Cast(indices, to=INT64), axis=1 + axis)
    op.add_output("label_map", labels, INT32, ["height", "width"])
    op.add_output("logits", logits, FLOAT, [len(outputs.spec.classes), "seen_height", "seen_width"])


def write_pixel_centers(op: GraphBuilder, pixel_count: str, scale: str) -> str:
    """Append the source coordinates of the centers of `pixel_count` pixels that are `scale` apart."""
    return op.Mul(op.Add(op.Cast(op.Range(0, pixel_count, 1), to=FLOAT), 0.5), scale)


POSTPROCESSORS: dict[OutputType, Postprocessor] = {
    BOXES: Postprocessor(_write_instances, _build_instance_metadata),
    SEMANTIC: Postprocessor(_write_label_map),
}
"""The `BOXES` entry writes every instance field, so masks need no entry. It is first, since it rewrites all outputs."""


def get_postprocessors(spec: ModelSpec) -> list[Postprocessor]:
    return [postprocessor for output_type, postprocessor in POSTPROCESSORS.items() if output_type in spec.output_types]
