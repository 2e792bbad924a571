import pytest
import torch
from support.batches import make_random_batch
from torch.testing import assert_close
from torchvision import ops

from tercel.ops import boxes, masked
from tercel.ops.matcher import match_boxes


def test_decode_inverts_encode():
    source, target = make_random_batch(((90, 90), 8), ((90, 90), 8)).boxes
    assert_close(boxes.decode_boxes(source, boxes.encode_boxes(source, target)), target, atol=1e-4, rtol=0)


def test_clip_uses_each_images_size_and_removes_nan():
    raw_boxes = torch.tensor([[-5, torch.nan, 80, torch.inf]]).expand(2, 1, 4)
    assert boxes.clip_boxes_to_image(raw_boxes, torch.tensor([[10, 20], [30, 90]])).tolist() == [
        [[0, 0, 20, 10]],
        [[0, 0, 80, 30]],
    ]


@pytest.mark.parametrize("gt_count", [1, 7, 300])
def test_chunked_matching_equals_dense_matching(gt_count):
    batch, regions = (
        make_random_batch(((90, 90), gt_count), ((90, 90), 0)),
        make_random_batch(*[((90, 90), 16)] * 2, seed=1).boxes,
    )
    match, expected = match_boxes(regions, batch), ops.box_iou(regions[0], batch.boxes[0, :gt_count]).max(1)
    assert_close((match.iou[0], match.gt_index[0]), tuple(expected))
    assert not match.iou[1].any()


@pytest.mark.parametrize(
    ("num_pos", "num_neg", "expected"), [(50, 100, (8, 24)), (3, 100, (3, 29)), (20, 5, (8, 5)), (0, 0, (0, 0))]
)
def test_subsampling_orders_positives_before_negatives(num_pos, num_neg, expected):
    indices = torch.arange(200).expand(500, -1)
    index, is_positive, is_valid = masked.subsample_labels(indices < num_pos, indices >= 200 - num_neg, 32, 8)
    assert is_positive[0].tolist() == [True] * expected[0] + [False] * (32 - expected[0])
    assert (is_valid.sum(1) == sum(expected)).all()
    assert (index[is_positive] < num_pos).all() and (index[is_valid & ~is_positive] >= 200 - num_neg).all()
    assert len(index[0][is_valid[0]].unique()) == sum(expected)
    sample_counts = index[is_positive].bincount(minlength=num_pos).float()
    assert ((sample_counts - sample_counts.mean()).abs() <= 5 * sample_counts.mean().sqrt()).all()
