from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.batches import make_random_batch, perturb_parameters
from torch.testing import assert_close
from torchvision import ops

from tercel import create_model
from tercel.models.passes.fuse import fuse_conv_bn, fuse_network
from tercel.models.ppyoloe import assign, losses
from tercel.models.ppyoloe.blocks import RepVGG
from tercel.models.ppyoloe.head import PointGrid, decode_distances

GRID = PointGrid.from_shapes([(3, 4), (6, 8), (12, 16)], torch.device("cpu"))


@pytest.mark.parametrize(
    ("variant", "expected_million_parameters"), [("s", 7.93), ("m", 23.43), ("l", 52.20), ("x", 98.42)]
)
def test_parameter_counts_match_the_published_values(variant, expected_million_parameters):
    with torch.device("meta"):
        network = create_model(f"ppyoloeplus-{variant}", 80, weights="none")
    for block in [module for module in network.modules() if isinstance(module, RepVGG)]:
        fuse_conv_bn(block)  # the published counts include the norms outside these blocks
        block.reparameterize()
    parameter_count = sum(parameter.numel() for parameter in network.parameters())
    assert parameter_count / 1e6 == pytest.approx(expected_million_parameters, rel=1e-3)


@pytest.mark.parametrize("preset_name", ["ppyoloeplus-s", "ppyoloe-tiny"])
@torch.no_grad()
def test_fused_and_unfused_outputs_match(preset_name):
    network, batch = perturb_parameters(create_model(preset_name, 3, weights="none")).eval(), make_random_batch()
    expected, fused_network = network._run_heads(batch)[:2], fuse_network(network)
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in fused_network.modules())
    assert expected[0].std() > 1e-2
    assert_close(fused_network._run_heads(batch)[:2], expected, atol=1e-4, rtol=1e-4)


class Candidate(NamedTuple):
    point_index: int
    gt_index: int
    iou: float
    alignment: float = 0


def contains_point(box, point):
    return box[0] < point[0] < box[2] and box[1] < point[1] < box[3]


def resolve_conflicts(candidates):
    """Keep the candidate with the highest IoU at each point."""
    best_by_point = {}
    for candidate in candidates:
        if candidate.point_index not in best_by_point or candidate.iou > best_by_point[candidate.point_index].iou:
            best_by_point[candidate.point_index] = candidate
    return list(best_by_point.values())


def assign_atss_with_loops(gt_boxes, predicted_boxes):
    points, half_size = GRID.points.numpy(), GRID.strides * 2.5
    ious = ops.box_iou(gt_boxes, torch.cat([GRID.points - half_size, GRID.points + half_size], 1)).numpy()
    qualities, candidates = ops.box_iou(gt_boxes, predicted_boxes).numpy(), []
    for gt_index, box in enumerate(gt_boxes.numpy()):
        distances = np.hypot(*(points - (box[:2] + box[2:]) / 2).T)
        levels = np.split(np.arange(len(points)), np.cumsum(GRID.level_counts)[:-1])
        nearest_indices = [index for level in levels for index in sorted(level, key=distances.__getitem__)[:9]]
        threshold = ious[gt_index, nearest_indices].mean() + ious[gt_index, nearest_indices].std(ddof=1)
        for index in nearest_indices:
            if ious[gt_index, index] > threshold and contains_point(box, points[index]):
                candidates.append(Candidate(index, gt_index, ious[gt_index, index]))
    return {index: (gt_index, qualities[gt_index, index]) for index, gt_index, *_ in resolve_conflicts(candidates)}


def assign_task_aligned_with_loops(gt_boxes, labels, scores, predicted_boxes):
    ious, points, candidates = ops.box_iou(gt_boxes, predicted_boxes).numpy(), GRID.points.tolist(), []
    for gt_index, box in enumerate(gt_boxes.tolist()):
        alignments = scores[:, labels[gt_index]].numpy() * ious[gt_index] ** 6
        eligible_indices = [index for index, point in enumerate(points) if contains_point(box, point)]
        for index in sorted(eligible_indices, key=(-alignments).__getitem__)[:13]:
            candidates.append(Candidate(index, gt_index, ious[gt_index, index], alignments[index]))
    selected_candidates, assignment = resolve_conflicts(candidates), {}
    for index, gt_index, _, alignment in selected_candidates:
        group = [candidate for candidate in selected_candidates if candidate.gt_index == gt_index]
        max_alignment, max_iou = max(member.alignment for member in group), max(member.iou for member in group)
        assignment[index] = gt_index, alignment / (max_alignment + 1e-9) * max_iou
    return assignment


@pytest.mark.parametrize("uses_atss", [True, False])
@pytest.mark.parametrize(("seed", "gt_count"), list(enumerate([0, 1, 3, 10, 60, 3000])))
def test_assigners_match_loop_implementations(uses_atss, seed, gt_count):
    batch = make_random_batch(((96, 128), 2), ((96, 128), gt_count), seed=seed)
    distances = torch.rand(2, len(GRID.points), 4) * 30 + 2
    predicted_boxes = torch.cat([GRID.points - distances[..., :2], GRID.points + distances[..., 2:]], 2)
    scores, gt_boxes = torch.rand(2, len(GRID.points), 3), batch.boxes[1, :gt_count]
    if uses_atss:
        actual, expected = (
            assign.assign_atss(GRID, predicted_boxes, batch),
            assign_atss_with_loops(gt_boxes, predicted_boxes[1]),
        )
    else:
        actual = assign.assign_task_aligned(GRID, scores, predicted_boxes, batch)
        expected = assign_task_aligned_with_loops(gt_boxes, batch.labels[1], scores[1], predicted_boxes[1])
    points = sorted(expected)
    assert bool(points) == bool(gt_count)
    assert actual.positive[1].nonzero()[:, 0].tolist() == points
    assert actual.gt_index[1, points].tolist() == [expected[index][0] for index in points]
    assert actual.quality[1, points].tolist() == pytest.approx([expected[index][1] for index in points], abs=1e-5)
    assert not actual.quality[~actual.positive].any()


def test_losses_match_their_definitions():
    logits, labels, is_positive = torch.randn(50, 4), torch.randint(4, (50,)), torch.rand(50) < 0.5
    quality, one_hot = torch.rand(50) * is_positive, F.one_hot(labels, 4) * is_positive[:, None]
    target = one_hot * quality[:, None]
    weight = 0.75 * logits.sigmoid() ** 2 * (1 - one_hot) + target
    expected = (weight * F.binary_cross_entropy(logits.sigmoid(), target, reduction="none")).sum(1)
    assert_close(losses.varifocal_loss(logits, labels, quality, is_positive), expected)

    boxes, gt_boxes = make_random_batch(((90, 90), 8), ((90, 90), 8)).boxes
    assert_close(losses.giou_loss(boxes, gt_boxes), ops.generalized_box_iou_loss(boxes, gt_boxes))

    distance_logits, distances = torch.randn(9, 4, 17), torch.rand(9, 4) * 15.9
    lower_bins = distances.long()
    lower_bin_loss, upper_bin_loss = (
        F.cross_entropy(distance_logits.mT, bins, reduction="none") for bins in (lower_bins, lower_bins + 1)
    )
    assert_close(
        losses.distribution_focal_loss(distance_logits, distances),
        (lower_bin_loss * (lower_bins + 1 - distances) + upper_bin_loss * (distances - lower_bins)).mean(1),
    )


def test_set_progress_starts_with_atss_and_reports_the_assigner_switch():
    network = create_model("ppyoloe-tiny", 3)
    states = [(network.set_progress(epoch / 80), network.uses_atss) for epoch in (0, 29, 30, 79)]
    assert states == [(True, True), (False, True), (True, False), (False, False)]


@pytest.mark.parametrize(("num_classes", "candidate_count"), [(1, 100), (3, 100), (80, 100), (80, 1000), (2, 1000)])
def test_candidates_are_the_top_pairs_of_cell_and_class(num_classes, candidate_count, monkeypatch):
    network = create_model("ppyoloe-tiny", num_classes, weights="none", nms_candidates=candidate_count)
    batch, cell_count = make_random_batch(), len(GRID.points)
    logits = torch.randperm(len(batch) * cell_count * num_classes).view(len(batch), cell_count, num_classes) / (
        cell_count * num_classes
    )
    batch.sizes[:] = torch.tensor([96, 128])
    distance_logits = torch.randn(len(batch), cell_count, 4, 17)
    monkeypatch.setattr(network, "_run_heads", lambda _: (logits.clone(), distance_logits, GRID))
    instances = network.predict_candidates(batch, 0, limit=10).instances
    boxes = ops.clip_boxes_to_image(decode_distances(distance_logits, GRID.points, GRID.strides), (96, 128))
    for image_index, image_logits in enumerate(logits):
        cell_indices, labels = np.unravel_index(
            image_logits.flatten().argsort(descending=True)[:candidate_count].numpy(), image_logits.shape
        )
        assert instances["labels"][image_index].tolist() == labels.tolist()
        assert_close(
            (instances["scores"][image_index], instances["boxes"][image_index]),
            (image_logits[cell_indices, labels].sigmoid(), boxes[image_index, cell_indices]),
        )
