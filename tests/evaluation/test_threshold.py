import numpy as np
import pytest
from support.simulated import make_evaluator

BOX, EMPTY_REGION = [0, 0, 40, 40], [100, 100, 140, 140]


def select_threshold(gt_count, true_positive_scores, false_positive_scores=()):
    """Return the best threshold for `gt_count` single-object images, with false positives assigned round-robin."""
    predictions = []
    for index in range(gt_count):
        true_scores, false_scores = true_positive_scores[index : index + 1], false_positive_scores[index::gt_count]
        boxes = [BOX] * len(true_scores) + [EMPTY_REGION] * len(false_scores)
        predictions.append((boxes, [0] * len(boxes), [*true_scores, *false_scores]))
    return make_evaluator(["a"], [(np.array([BOX]), np.array([0]))] * gt_count, predictions).find_best_threshold()


def test_threshold_is_midway_between_true_and_false_positives():
    assert select_threshold(20, [0.805] * 20, [0.395] * 20) == 0.6


@pytest.mark.parametrize(
    ("gt_count", "true_positive_scores", "false_positive_scores"),
    [
        pytest.param(5, [0.9] * 5, [], id="few objects"),
        pytest.param(25, [0.9] * 6, [], id="few true positives"),
        pytest.param(200, [0.9] * 12, [], id="low recall"),
        pytest.param(30, [0.9] * 30, [0.9] * 300, id="low precision"),
        pytest.param(30, [0.99999995] * 15, [0.9999] * 300, id="saturated scores"),
    ],
)
def test_no_threshold_is_selected_from_insufficient_detections(gt_count, true_positive_scores, false_positive_scores):
    assert select_threshold(gt_count, true_positive_scores, false_positive_scores) is None


@pytest.mark.parametrize("seed", range(10))
def test_selected_threshold_is_bounded(seed):
    rng = np.random.default_rng(seed)
    true_scores, false_scores = (1 / (1 + np.exp(-rng.normal(rng.uniform(-12, 16), 2, 30))) for _ in range(2))
    threshold = select_threshold(30, true_scores, false_scores)
    assert threshold is None or 0.05 <= threshold <= 0.95
