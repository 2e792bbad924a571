"""The ONNX equivalent of `inference.single_label.select_labels`."""

from tercel.exporter.builder import FLOAT, GraphBuilder
from tercel.inference import single_label
from tercel.models.spec import ModelSpec

_ITERATION_COUNT = 8
"""Parallel suppression equals greedy NMS for chains of up to this many boxes (Cluster-NMS, arXiv 2005.03572)."""


def write_single_label(op: GraphBuilder, spec: ModelSpec) -> None:
    """Reduce the outputs of `op` to one label per instance, and append the original outputs with a name prefix."""
    if (exempt_pairs := single_label.get_exempt_pairs(spec)) is None:
        return
    original_outputs, op.outputs = {output.name: output for output in op.outputs}, []
    values = {name: single_label.ALL_LABELS_PREFIX + name for name in original_outputs}
    for name, output in original_outputs.items():
        op.rename_value(name, values[name])
        output.name = values[name]

    instance_count = op.Shape(values["scores"], start=1)
    indices = op.Range(0, op.Squeeze(instance_count), 1)
    conflicts = op.And(op.Less(op.Unsqueeze(indices, [1]), indices), _write_box_overlap(op, values["boxes"]))
    if "masks" in values:
        conflicts = op.And(conflicts, _write_mask_overlap(op, values["masks"]))
    conflicts = op.Mul(op.Cast(conflicts, to=FLOAT), _write_exclusion_mask(op, values["labels"], exempt_pairs, spec))
    keep_mask = valid_mask = op.Cast(op.Greater(values["scores"], 0.0), to=FLOAT)
    for _ in range(_ITERATION_COUNT):
        keep_mask = op.Mul(
            valid_mask, op.Sub(1.0, op.ReduceMax(op.Mul(conflicts, op.Unsqueeze(keep_mask, [2])), [1], keepdims=0))
        )

    op.TopK(op.Mul(keep_mask, values["scores"]), instance_count, axis=1)
    op.nodes[-1].output.append("single_label_order")
    order = op.Unsqueeze("single_label_order", [2])
    is_kept = op.Greater(op.GatherND(keep_mask, order, batch_dims=1), 0.5)
    for name, output in original_outputs.items():
        if name == "count":
            op.add_count_output(is_kept)
        else:
            op.add_instance_output(name, op.GatherND(values[name], order, batch_dims=1), is_kept, output)
    op.outputs += original_outputs.values()


def _unsqueeze_pairwise(op: GraphBuilder, value: str) -> tuple[str, str]:
    """Return (B, S) `value` as (B, S, 1) and (B, 1, S), which broadcast to every pair of instances."""
    return op.Unsqueeze(value, [2]), op.Unsqueeze(value, [1])


def _write_box_overlap(op: GraphBuilder, boxes: str) -> str:
    """Return (B, S, S): whether two of the (B, S, 4) `boxes` have an IoU of at least `SAME_OBJECT_IOU`."""
    x1, y1, x2, y2 = (op.Gather(boxes, index, axis=2) for index in range(4))
    intersection_sides = [
        op.Relu(op.Sub(op.Min(*_unsqueeze_pairwise(op, stop)), op.Max(*_unsqueeze_pairwise(op, start))))
        for start, stop in ((x1, x2), (y1, y2))
    ]
    intersection = op.Mul(*intersection_sides)
    union = op.Sub(op.Add(*_unsqueeze_pairwise(op, op.Mul(op.Sub(x2, x1), op.Sub(y2, y1)))), intersection)
    return op.GreaterOrEqual(intersection, op.Mul(union, single_label.SAME_OBJECT_IOU))


def _write_mask_overlap(op: GraphBuilder, masks: str) -> str:
    """Return (B, S, S): whether two of the (B, S, M, M) `masks` overlap by at least `MIN_MASK_OVERLAP`."""
    binary_masks = op.Cast(op.GreaterOrEqual(op.Reshape(masks, [0, 0, -1]), 0.5), to=FLOAT)
    smaller_area = op.Min(*_unsqueeze_pairwise(op, op.ReduceSum(binary_masks, [2], keepdims=0)))
    intersections = op.MatMul(binary_masks, op.Transpose(binary_masks, perm=[0, 2, 1]))
    return op.GreaterOrEqual(intersections, op.Mul(smaller_area, single_label.MIN_MASK_OVERLAP))


def _write_exclusion_mask(op: GraphBuilder, labels: str, exempt_pairs: single_label.ClassPairs, spec: ModelSpec) -> str:
    """Return (B, S, S) floats: 1 where two of the (B, S) `labels` may not label the same instance, else 0."""
    class_count = len(spec.classes)
    pairs = [*exempt_pairs, *(pair[::-1] for pair in exempt_pairs), *((label, label) for label in range(class_count))]
    exempt_indices = [label * class_count + other_label for label, other_label in pairs]
    exclusion_table = op.ScatterElements(op.Expand(1.0, [class_count**2]), exempt_indices, [0.0] * len(pairs))
    row_labels, column_labels = _unsqueeze_pairwise(op, labels)
    return op.Gather(exclusion_table, op.Add(op.Mul(row_labels, class_count), column_labels))
