"""The ONNX translations of the custom operators."""

from collections.abc import Sequence
from typing import Any

import torch
from onnx import TensorProto
from onnxscript import opset18 as op

from tercel.ops import nms, roi_align  # noqa: F401  (registers the operators)


def _translate_nms(boxes: Any, valid_mask: Any, iou_threshold: float) -> Any:
    box_count = op.Shape(valid_mask, start=1)
    rank_scores = op.Cast(op.Range(op.Squeeze(box_count), 0, -1), to=TensorProto.FLOAT)
    scores = op.Unsqueeze(op.Mul(op.Cast(valid_mask, to=TensorProto.FLOAT), rank_scores), [1])
    iou, min_score = (op.Constant(value_floats=[value]) for value in (iou_threshold, 0.5))
    boxes = op.Reshape(boxes, [0, 0, 4])  # OpenVINO needs a static last axis, and loses it in a quantized graph
    kept_indices = op.NonMaxSuppression(boxes, scores, box_count, iou, min_score)
    keep_scores = op.ScatterND(op.Neg(scores), kept_indices, op.Expand(min_score, op.Shape(kept_indices, end=1)))
    return op.Greater(op.Squeeze(keep_scores, [1]), op.Constant(value_float=0.0))


def _translate_roi_align(
    table: Any, boxes: Any, planes: Any, output_size: int, levels: Sequence[Any], sources: Any
) -> Any:
    """Apply RoiAlign to each level's regions, then restore the order of `boxes`."""
    zero, one = (op.Constant(value_int=value) for value in (0, 1))
    level_indices, image_indices = (op.Gather(sources, column, axis=1) for column in (zero, one))
    boxes = op.Add(boxes, op.Constant(value_float=0.5))
    outputs, output_rows, first_row = [], op.Mul(level_indices, zero), zero
    for level_index, level in enumerate(levels):
        on_level = op.Equal(level_indices, op.Constant(value_int=level_index))
        level_mask = op.Cast(on_level, to=TensorProto.INT64)
        # A dummy region precedes each level's regions, because runtimes mishandle empty tensors.
        padded_index = op.Gather(op.NonZero(op.Concat(op.Constant(value_ints=[1]), level_mask, axis=0)), zero)
        index = op.Max(op.Sub(padded_index, one), zero)
        regions = op.Gather(boxes, index), op.Gather(image_indices, index)
        pooled = op.RoiAlign(level, *regions, output_height=output_size, output_width=output_size, sampling_ratio=2)
        outputs.append(pooled)
        output_rows = op.Where(on_level, op.Add(op.CumSum(level_mask, zero), first_row), output_rows)
        first_row = op.Add(first_row, op.Shape(index))
    return op.Transpose(op.Gather(op.Concat(*outputs, axis=0), output_rows), perm=[0, 2, 3, 1])


TRANSLATIONS: dict[Any, Any] = {
    torch.ops.tercel.nms.default: _translate_nms,
    torch.ops.tercel.roi_align.default: _translate_roi_align,
}
