import numpy as np
import pytest
from support.simulated import make_evaluator, simulate_label_maps, simulate_objects

from tercel.evaluation.detection import concatenate_records
from tercel.evaluation.label_errors import LIKELY_ERROR_THRESHOLD, find_object_label_issues, find_region_label_issues
from tercel.evaluation.matching import Matches
from tercel.evaluation.threshold import ThresholdCurve
from tercel.structures import Prediction

GT_BOXES = np.array([[10.0, 10, 60, 60], [100, 10, 150, 60], [10, 120, 60, 170]])


def find_issues(evaluator):
    matches = Matches(evaluator.ground_truth, concatenate_records(evaluator.get_records("box")))
    return find_object_label_issues(matches, ThresholdCurve(matches))


@pytest.mark.parametrize("score_scale", [1, 0.3])
def test_each_injected_error_is_listed_once_with_its_type_at_any_score_scale(score_scale):
    rng, labels = np.random.default_rng(0), np.array([0, 1, 0])
    targets = [(GT_BOXES, labels)] * 20
    targets[3] = GT_BOXES[1:], labels[1:]
    targets[7] = GT_BOXES, np.array([0, 0, 0])
    targets[11] = GT_BOXES + np.outer([0, 0, 1], [25, 0, 25, 0]), labels
    false_boxes = [[200, 150, 240, 190], GT_BOXES[0]]
    predictions = [
        (
            np.vstack([GT_BOXES + rng.normal(0, 1, (3, 4)), false_boxes]),
            [*labels, 0, 1],
            score_scale * np.append(rng.uniform(0.7, 1, 3), rng.uniform(0.05, 0.3, 2)),
        )
        for _ in targets
    ]
    top_issues = find_issues(make_evaluator(["a", "b"], targets, predictions))[:4]
    assert {(issue.image, issue.kind) for issue in top_issues[:3]} == {
        (3, "missing"),
        (7, "wrong class"),
        (11, "badly placed"),
    }
    assert all(issue.suspicion < 0.3 for issue in top_issues[3:])
    class_issue = next(issue for issue in top_issues if issue.image == 7)
    assert (class_issue.label.name, class_issue.label.box, class_issue.predicted.name) == (
        "a",
        GT_BOXES[1].tolist(),
        "b",
    )


def test_imprecise_boxes_produce_no_likely_label_issue():
    labels = np.zeros(3, int)
    predictions = [
        (GT_BOXES + np.array([12 + 12 * (index == 0), 0] * 2), labels, [0.9, 0.8, 0.7]) for index in range(20)
    ]
    assert all(
        issue.suspicion < LIKELY_ERROR_THRESHOLD
        for issue in find_issues(make_evaluator(["a"], [(GT_BOXES, labels)] * 20, predictions))
    )


def test_detections_inside_a_crowd_are_not_label_issues():
    target = np.array([GT_BOXES[0], [90, 0, 300, 200]]), np.array([0, 0])
    evaluator = make_evaluator(["a"], [target], [(GT_BOXES[:2], [0, 0], [0.9, 0.95])])
    assert [issue.kind for issue in find_issues(evaluator)] != []
    evaluator.ground_truth.annotations.crowd[1] = True
    assert find_issues(evaluator) == []


def test_low_f1_model_produces_no_likely_label_issue():
    evaluator = simulate_objects(np.random.default_rng(0), 30, noise=6)
    issues = find_issues(evaluator)
    assert issues and all(issue.suspicion < LIKELY_ERROR_THRESHOLD for issue in issues)


def test_mislabeled_region_is_the_only_issue():
    evaluator = simulate_label_maps(np.random.default_rng(0), 12, size=(480, 640))
    correct_map = np.repeat(np.arange(4, dtype=np.int16), 160)[None].repeat(480, 0)
    mislabeled_map = correct_map.copy()
    mislabeled_map[100:300, 20:140] = 2
    for index, record in enumerate(evaluator.ground_truth.records):
        record.read_label_map = lambda index=index: mislabeled_map if index == 5 else correct_map
        evaluator.process(index, Prediction(size=(480, 640), classes="abcd", label_map=np.roll(correct_map, 3, 1)))
    (issue,) = find_region_label_issues(evaluator.ground_truth, evaluator.get_records("semantic"))
    assert (issue.image, issue.label.name, issue.predicted.name) == (5, "c", "a")
    assert issue.label.box == pytest.approx([20, 100, 140, 300], abs=3)
