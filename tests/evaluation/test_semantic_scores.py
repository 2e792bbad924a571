import numpy as np
import pytest
from sklearn.metrics import accuracy_score, jaccard_score

from tercel.evaluation.semantic import ConfusionMatrix


@pytest.mark.parametrize("seed", range(5))
def test_scores_match_scikit_learn(seed):
    rng, matrix = np.random.default_rng(seed), ConfusionMatrix(list("abcde"))
    gt_maps = [rng.integers(-1, 5, rng.integers(10, 40, 2)).astype(np.int16) for _ in range(4)]
    predicted_maps = [
        np.where(rng.random(gt_labels.shape) < 0.5, gt_labels, rng.integers(0, 5, gt_labels.shape))
        for gt_labels in gt_maps
    ]
    for gt_labels, predicted_labels in zip(gt_maps, predicted_maps, strict=True):
        matrix.add_pixels(gt_labels, predicted_labels)
    gt_labels, predicted_labels = (
        np.concatenate([label_map.ravel() for label_map in maps]) for maps in (gt_maps, predicted_maps)
    )
    gt_labels, predicted_labels, scores = (
        gt_labels[gt_labels >= 0],
        predicted_labels[gt_labels >= 0],
        matrix.compute_scores(),
    )
    assert list(scores["per_class"].values()) == pytest.approx(
        jaccard_score(gt_labels, predicted_labels, labels=range(5), average=None)
    )
    assert scores["mIoU"] == pytest.approx(jaccard_score(gt_labels, predicted_labels, labels=range(5), average="macro"))
    assert scores["pixAcc"] == pytest.approx(accuracy_score(gt_labels, predicted_labels))


def test_class_absent_from_the_ground_truth_has_no_iou():
    matrix = ConfusionMatrix(["a", "b", "c"])
    matrix.add_pixels(np.array([0, 1, -1]), np.array([0, 1, 2]))
    assert matrix.compute_scores() == {"mIoU": 1.0, "pixAcc": 1.0, "per_class": {"a": 1.0, "b": 1.0, "c": None}}
