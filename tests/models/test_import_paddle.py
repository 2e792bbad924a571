"""Compare the outputs of imported PP-YOLOE checkpoints with PaddleDetection's outputs for the same weights."""

import numpy as np
import pytest
import torch
from support.third_party import write_paddle_file
from torch.testing import assert_close

from tercel import Sample
from tercel.data.collate import collate
from tercel.models.factory import load_network
from tercel.models.ppyoloe.head import decode_distances

# The top scores and boxes, all of class 0, from PaddleDetection (666f597, its test reader) on Paddle 3.3.1.
REFERENCE_OUTPUTS = {
    "ppyoloe-s": [
        [0.60472, -59.23693, -18.75806, 69.50073, 103.36591],
        [0.6032, -59.33481, -42.65719, 69.50474, 79.32785],
        [0.58703, -20.34135, -36.88057, 108.06953, 88.09869],
        [0.574, -99.71376, -118.25249, 158.43031, 135.51079],
    ],
    "ppyoloeplus-m": [
        [0.643, -11.17451, -27.59828, 114.95866, 103.47203],
        [0.62711, -10.79711, -51.61596, 115.00095, 79.29465],
        [0.62567, -27.09573, -35.53484, 98.91632, 95.44275],
        [0.61841, -42.72643, -43.34401, 82.99665, 87.39131],
    ],
}


@pytest.mark.parametrize(
    ("preset_name", "architecture"),
    [("ppyoloe-s", {"is_plus": False, "protocol": 2}), ("ppyoloeplus-m", {"width": 0.75, "depth": 0.67})],
)
@torch.no_grad()
def test_scores_and_boxes_match_paddledetection(preset_name, architecture, tmp_path):
    network = load_network(write_paddle_file(tmp_path / "model.pdparams", **architecture)).eval()
    assert (network.spec.name, network.classes[11], network.spec.category_ids[11]) == (preset_name, "stop sign", 13)
    image = np.random.RandomState(0).randint(0, 256, (4, 4, 3)).astype(np.uint8).repeat(16, 0).repeat(16, 1)
    logits, distance_logits, grid = network._run_heads(collate([Sample(image=image)]))
    boxes, expected = (
        decode_distances(distance_logits[0], grid.points, grid.strides),
        torch.tensor(REFERENCE_OUTPUTS[preset_name]),
    )
    cell_indices = torch.cdist(expected[:, 1:], boxes).argmin(1)
    assert_close(boxes[cell_indices], expected[:, 1:], atol=0.01, rtol=0)
    assert_close(logits[0, cell_indices, 0].sigmoid(), expected[:, 0], atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("variant", "width", "depth"), [("l", 1, 1), ("x", 1.25, 1.33)])
def test_large_variants_load_with_a_different_class_count(variant, width, depth, tmp_path):
    network = load_network(write_paddle_file(tmp_path / "model.pdparams", width=width, depth=depth, classes=2))
    assert (network.spec.name, network.classes) == (f"ppyoloeplus-{variant}", ("0", "1"))
