"""Compare the static-shape R-CNN with torchvision's dense implementation, on equal weights and sampled indices."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support.batches import make_random_batch
from support.third_party import WIDTH, build_torchvision_rcnn
from torch.testing import assert_close
from torchvision.models import detection
from torchvision.models.detection import _utils, roi_heads
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import box_iou

from tercel import create_model
from tercel.models.passes.fuse import fuse_network
from tercel.models.rcnn.convert import convert_state_dict
from tercel.models.rcnn.pyramid import STRIDES, FeaturePyramid

TORCHVISION_SETTINGS = {"aligned": False, "round_anchors": True, "rpn_beta": 1 / 9, "roi_beta": 1 / 9, "mask_convs": 2}
SMALL_SETTINGS = {"fpn_width": WIDTH, "box_width": 64, "mask_width": WIDTH, "roi_samples": 32, "rpn_samples": 64}
V2_SETTINGS = {"head_norm": "frozen", "rpn_convs": 2, "box_convs": 2, "box_layers": 1}
CATEGORY_IDS = (1, 2, 3)


def build_network_and_reference(is_v2=False):
    settings = TORCHVISION_SETTINGS | SMALL_SETTINGS | (V2_SETTINGS if is_v2 else {})
    network = create_model("maskrcnn-r18", len(CATEGORY_IDS), weights="none", **settings)
    reference = build_torchvision_rcnn(
        1 + len(CATEGORY_IDS), is_v2, rpn_pre_nms_top_n_test=500, rpn_post_nms_top_n_test=500
    )
    network.load_state_dict(
        convert_state_dict(reference.state_dict(), CATEGORY_IDS) | dict(network.named_buffers(recurse=False))
    )
    return network, reference


def normalize_images(network, batch):
    images = torch.zeros(batch.images.shape)
    for target, image, (height, width) in zip(images, batch.images, batch.sizes.tolist(), strict=True):
        target[:, :height, :width] = (
            image[:, :height, :width] - network.pixel_mean[:, None, None]
        ) / network.pixel_std[:, None, None]
    return ImageList(images, [tuple(size) for size in batch.sizes.tolist()])


def record_results(module, method_name):
    """Return a list that collects the return values of the method `method_name` of `module`."""
    results, method = [], getattr(module, method_name)
    setattr(module, method_name, lambda *args: results.append(method(*args)) or results[-1])
    return results


def compute_dense_losses(model, images, batch, anchors, regions):
    """Compute the losses with torchvision's layers, on every anchor, for the sampled `anchors` and `regions`."""
    features, batch_size = model.backbone(images.tensors), len(batch)
    gt_boxes_per_image = [boxes[is_valid] for boxes, is_valid in zip(batch.boxes, batch.valid, strict=True)]
    smooth_l1_loss = partial(F.smooth_l1_loss, beta=1 / 9, reduction="sum")

    logits, deltas = detection.rpn.concat_box_prediction_layers(*model.rpn.head(list(features.values())))
    logits, deltas = logits.view(batch_size, -1), deltas.view(batch_size, -1, 4)
    anchor_boxes = model.rpn.anchor_generator(images, list(features.values()))[0]
    rpn_class = rpn_box = 0
    for image, gt_boxes in enumerate(gt_boxes_per_image):
        index, is_positive_anchor = (
            anchors.index[image][anchors.valid[image]],
            anchors.positive[image][anchors.valid[image]],
        )
        rpn_class += F.binary_cross_entropy_with_logits(
            logits[image, index], is_positive_anchor.float(), reduction="sum"
        )
        if len(gt_boxes):
            positive_anchors = anchor_boxes[index[is_positive_anchor]]
            gt_deltas = model.rpn.box_coder.encode_single(
                gt_boxes[box_iou(positive_anchors, gt_boxes).argmax(1)], positive_anchors
            )
            rpn_box += smooth_l1_loss(deltas[image, index[is_positive_anchor]], gt_deltas)

    heads, labels, targets, positive_boxes, mask_labels, mask_targets = model.roi_heads, [], [], [], [], []
    sampled_boxes = [boxes[is_valid] for boxes, is_valid in zip(regions.boxes, regions.valid, strict=True)]
    for image, (boxes, gt_boxes) in enumerate(zip(sampled_boxes, gt_boxes_per_image, strict=True)):
        max_iou, matched_gt = box_iou(boxes, gt_boxes if len(gt_boxes) else torch.zeros(1, 4)).max(1)
        is_positive = max_iou >= 0.5
        labels.append((batch.labels[image, matched_gt] + 1) * is_positive)
        targets.append(heads.box_coder.encode_single(batch.boxes[image, matched_gt], boxes))
        positive_boxes.append(boxes[is_positive])
        mask_labels.append(labels[-1][is_positive])
        for box, gt_index in zip(boxes[is_positive], matched_gt[is_positive], strict=True):
            gt_box, bin_centers = batch.boxes[image, gt_index], (torch.arange(28) + 0.5) / 28
            points = box[:2] + bin_centers[:, None] * (box[2:] - box[:2])
            x, y = ((points - gt_box[:2]) / (gt_box[2:] - gt_box[:2]) * 2 - 1).unbind(1)
            grid = torch.stack(torch.meshgrid(x, y, indexing="xy"), 2)[None]
            mask_targets.append(
                F.grid_sample(batch.masks[image, gt_index].float()[None, None], grid, "nearest", align_corners=False)[
                    0, 0
                ]
            )
    image_sizes = [images.tensors.shape[2:]] * batch_size
    outputs = heads.box_predictor(heads.box_head(heads.box_roi_pool(features, sampled_boxes, image_sizes)))
    rcnn_class, rcnn_box = roi_heads.fastrcnn_loss(*outputs, labels, targets)
    mask_logits = heads.mask_predictor(heads.mask_head(heads.mask_roi_pool(features, positive_boxes, image_sizes)))
    class_mask_logits = mask_logits[torch.arange(len(mask_logits)), torch.cat(mask_labels)]
    return {
        "rpn_class": rpn_class / anchors.valid.sum(),
        "rpn_box": rpn_box / anchors.valid.sum(),
        "rcnn_class": rcnn_class,
        "rcnn_box": rcnn_box,
        "mask": F.binary_cross_entropy_with_logits(class_mask_logits, torch.stack(mask_targets)),
    }


@pytest.mark.parametrize(("is_v2", "static_shapes"), [(False, False), (False, True), (True, False)])
def test_losses_and_gradients_match_a_dense_implementation(is_v2, static_shapes, monkeypatch):
    monkeypatch.setattr("tercel.ops.backend.requires_static_shapes", lambda device: static_shapes)
    network, reference = build_network_and_reference(is_v2)
    batch = make_random_batch(((200, 256), 4), ((150, 170), 0), ((224, 120), 2))
    anchors, regions = record_results(network.rpn, "sample_targets"), record_results(network.box_head, "sample_targets")
    losses = network(batch)
    expected = compute_dense_losses(reference, normalize_images(network, batch), batch, anchors[0], regions[0])
    assert_close(losses.losses, expected, atol=1e-5, rtol=1e-4)
    losses.total.backward()
    sum(expected.values()).backward()
    grads = {name: parameter.grad for name, parameter in network.named_parameters() if parameter.requires_grad}
    expected = convert_state_dict(
        {name: parameter.grad for name, parameter in reference.named_parameters() if parameter.grad is not None},
        CATEGORY_IDS,
    )
    assert len(grads) > 40
    errors = torch.stack([(grad - expected[name]).norm() / grad.norm() for name, grad in grads.items()])
    assert errors.median() < 5e-4 and errors.max() < 5e-3  # rounding changes the sign of a few ReLU inputs


@torch.no_grad()
def test_predictions_match_torchvision():
    network, reference = build_network_and_reference()
    batch = make_random_batch(((192, 256), 0), ((192, 256), 0))
    instances, images = fuse_network(network).predict(batch, limit=100).instances, normalize_images(network, batch)
    features = reference.eval().backbone(images.tensors)
    for image_index, expected in enumerate(
        reference.roi_heads(features, reference.rpn(images, features)[0], images.image_sizes)[0]
    ):
        assert_close(instances["scores"][image_index, :20], expected["scores"][:20], atol=1e-4, rtol=0)
        assert_close(instances["boxes"][image_index, :20], expected["boxes"][:20], atol=1e-2, rtol=0)
        assert_close(instances["labels"][image_index, :20] + 1, expected["labels"][:20])
        assert_close(instances["mask_crops"][image_index, :20], expected["masks"][:20, 0], atol=1e-3, rtol=0)


def label_all_anchors(network, batch):
    shapes = [(-(-batch.images.shape[2] // stride), -(-batch.images.shape[3] // stride)) for stride in STRIDES]
    pyramid = FeaturePyramid([torch.zeros(len(batch), 1, *shape) for shape in shapes])
    anchors = network.rpn.anchors
    return anchors.get_boxes(
        pyramid, torch.arange(3 * sum(height * width for height, width in shapes))
    ), *anchors.label_anchors(shapes, batch)


@pytest.mark.parametrize(("seed", "gt_count"), list(enumerate([1, 2, 5, 9, 40, 100])))
def test_factorized_anchor_matching_equals_the_torchvision_matcher(seed, gt_count):
    batch = make_random_batch(((160, 224), gt_count), seed=seed)
    boxes, is_positive, is_negative = label_all_anchors(create_model("fasterrcnn-tiny", 3, round_anchors=True), batch)
    iou = box_iou(batch.boxes[0, :gt_count].double(), boxes.double())
    expected = _utils.Matcher(0.7, 0.3, allow_low_quality_matches=True)(iou)
    assert is_positive[0].tolist() == (expected >= 0).tolist()
    assert is_negative[0].tolist() == (expected == -1).tolist()


def test_crowds_and_padding_are_neither_positive_nor_negative():
    batch = make_random_batch(((128, 128), 1), ((64, 64), 0), crowds=1)
    batch.boxes[0, 0] = torch.tensor([0, 0, 100, 100])
    network = create_model("fasterrcnn-tiny", 3)
    boxes, is_positive, is_negative = label_all_anchors(network, batch)
    assert not is_positive.any()
    assert not is_negative[0][((boxes >= 0) & (boxes <= 100)).all(1)].any() and is_negative[0][boxes[:, 0] > 100].all()
    assert is_negative[1].tolist() == ((boxes[:, :2] + boxes[:, 2:]) / 2 < 63.9).all(1).tolist()
    proposals = torch.tensor([[10.0, 10, 40, 40], [0, 0, 100, 100], [105, 105, 125, 125]]).expand(2, 3, 4)
    regions = network.box_head.sample_targets(proposals, torch.ones(2, 3, dtype=torch.bool), batch)
    assert regions.boxes[0][regions.valid[0]].tolist() == [[105, 105, 125, 125]] and not regions.positive.any()
