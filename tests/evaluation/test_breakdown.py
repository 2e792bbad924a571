from dataclasses import replace

import numpy as np
import pytest
from support.simulated import make_evaluator, simulate_objects

from tercel.api.scoring import _open_ground_truth
from tercel.config import DataConfig
from tercel.evaluation.breakdown import ERROR_TYPES, ErrorBreakdown
from tercel.evaluation.coco import DetectionResults
from tercel.evaluation.detection import concatenate_records
from tercel.evaluation.matching import Matches
from tercel.evaluation.results_file import read_results
from tercel.evaluation.threshold import ThresholdCurve
from tercel.tasks import BOXES

# From tidecv 1.0.1, in percent: AP50, and the AP50 gain and the count of each error type.
TIDECV_RESULTS = {
    "box": ("bbox", 64.205, [22.246, 0.228, 0, 0.019, 0, 8.524], [83, 1, 0, 1, 0, 97]),
    "mask": ("segm", 51.801, [16.186, 11.601, 1.013, 0, 0.268, 7.779], [76, 82, 7, 0, 4, 109]),
}
# AP50 gains from tidecv, averaged as in COCO over only the classes that have ground truth.
TIDECV_COCO_GAINS = {"box": [16.743, 0.247, 0, 0.021, 0, 10.507], "mask": [13.688, 12.595, 0.345, 0, 0.291, 9.472]}


def compute_matches(evaluator):
    return Matches(evaluator.ground_truth, concatenate_records(evaluator.get_records(BOXES)))


@pytest.mark.parametrize("iou_type", TIDECV_RESULTS)
def test_breakdown_equals_tidecv_except_for_the_averaged_classes(shared_data, iou_type):
    results_name, expected_ap50, expected_gains, expected_counts = TIDECV_RESULTS[iou_type]
    dataset = _open_ground_truth(shared_data / "coco_eval" / "instances_val2014_100.json", DataConfig())
    ground_truth = dataset[dataset.split_to_score(None)]
    _, results = read_results(
        shared_data / "coco_eval" / f"instances_val2014_fake{results_name}100_results.json", dataset
    )
    results = replace(results, boxes=np.zeros((len(results.scores), 4))) if results.boxes is None else results
    order = results.images.argsort(kind="stable")
    columns = (column[order] for column in (results.images, results.labels, results.scores, results.boxes))
    matches = Matches(
        ground_truth,
        DetectionResults(*columns, results.rles and [results.rles[index] for index in order]),
        iou_type,
    )
    breakdown = ErrorBreakdown(matches)

    def compute_tidecv_ap50(error_type):
        """Return AP50 as tidecv does: classes with detections and no ground truth have an AP of 0."""
        curves, gt_counts = breakdown.get_curves_after_fix(error_type)
        is_predicted = np.isin(range(len(gt_counts)), matches.results.labels[breakdown.error_types != error_type])
        return 100 * curves[(gt_counts > 0) | is_predicted].mean()

    false_positive_counts = np.bincount(breakdown.error_types[matches.gt_indices < 0], minlength=len(ERROR_TYPES) - 1)
    assert [*false_positive_counts, breakdown.is_missed.sum()] == expected_counts
    assert [100 * gain for gain in breakdown.compute_ap_gains().values()] == pytest.approx(
        TIDECV_COCO_GAINS[iou_type], abs=0.03
    )
    assert compute_tidecv_ap50(None) == pytest.approx(expected_ap50, abs=0.03)
    assert [
        compute_tidecv_ap50(error_type) - compute_tidecv_ap50(None) for error_type in range(len(ERROR_TYPES))
    ] == pytest.approx(expected_gains, abs=0.03)


@pytest.mark.parametrize(
    ("error_type", "extra_detections"),
    [
        ("class", [([50, 0, 90, 40], 1)]),
        ("location", [([70, 0, 110, 40], 0)]),
        ("both", [([70, 0, 110, 40], 1), ([50, 0, 90, 40], 0)]),
        ("duplicate", [([0, 0, 40, 39], 0), ([50, 0, 90, 40], 0)]),
        ("background", [([200, 0, 240, 40], 0), ([50, 0, 90, 40], 0)]),
        ("missed", []),
    ],
)
def test_fixing_the_only_error_yields_the_maximum_score(error_type, extra_detections):
    ground_truth = np.array([[0, 0, 40, 40], [50, 0, 90, 40], [0, 100, 40, 140]]), np.array([0, 0, 1])
    boxes, labels = zip(([0, 0, 40, 40], 0), *extra_detections, ([0, 100, 40, 140], 1), strict=True)
    evaluator = make_evaluator(["a", "b"], [ground_truth], [(boxes, labels, np.linspace(0.9, 0.5, len(boxes)))])
    expected_gain = 1 - evaluator.evaluate()["box"]["AP50"]
    assert expected_gain > 0.05
    assert ErrorBreakdown(compute_matches(evaluator)).compute_ap_gains() == pytest.approx(
        dict.fromkeys(ERROR_TYPES, 0) | {error_type: expected_gain}
    )


@pytest.mark.parametrize("seed", range(3))
def test_selected_threshold_maximizes_f1(seed):
    evaluator = simulate_objects(np.random.default_rng(seed), 12)
    results = compute_matches(evaluator).results

    def compute_f1(threshold):
        is_kept = results.scores >= threshold
        subset = DetectionResults(
            results.images[is_kept], results.labels[is_kept], results.scores[is_kept], results.boxes[is_kept], None
        )
        true_positive_count = sum(
            count_true_positives(evaluator.ground_truth.get_annotations(index), subset, index) for index in range(12)
        )
        return 2 * true_positive_count / (is_kept.sum() + len(evaluator.ground_truth.annotations))

    threshold = evaluator.find_best_threshold()
    assert compute_f1(threshold) == pytest.approx(max(map(compute_f1, np.arange(5, 96) / 100)), abs=5e-4)
    assert ThresholdCurve(compute_matches(evaluator)).get_metrics(threshold)[2] == pytest.approx(compute_f1(threshold))


def count_true_positives(annotations, results, image_index):
    unmatched_objects = dict(enumerate(zip(annotations.boxes, annotations.labels, strict=True)))
    for index in sorted(np.flatnonzero(results.images == image_index), key=lambda index: -results.scores[index]):
        ious = {
            gt_index: compute_iou(results.boxes[index], box)
            for gt_index, (box, label) in unmatched_objects.items()
            if label == results.labels[index]
        }
        if max(ious.values(), default=0) >= 0.5:
            del unmatched_objects[max(ious, key=ious.get)]
    return len(annotations) - len(unmatched_objects)


def compute_iou(first_box, second_box):
    intersection = (
        (np.minimum(first_box[2:], second_box[2:]) - np.maximum(first_box[:2], second_box[:2])).clip(min=0).prod()
    )
    return intersection / (
        (first_box[2:] - first_box[:2]).prod() + (second_box[2:] - second_box[:2]).prod() - intersection
    )


def test_model_without_true_positives_has_no_threshold():
    ground_truth = np.array([[0, 0, 40, 40]]), np.array([0])
    assert make_evaluator(["a"], [ground_truth], [([], [], [])]).find_best_threshold() is None
    assert make_evaluator(["a"], [ground_truth], [([[90, 90, 99, 99]], [0], [0.9])]).find_best_threshold() is None
