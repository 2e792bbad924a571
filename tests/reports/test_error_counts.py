import numpy as np
import pytest
from support.simulated import make_evaluator, simulate_objects

from tercel.reports.detection_analysis import DetectionAnalysis


def make_box(column, row=0, shift=0):
    return [50 * column + shift, 50 * row, 50 * column + 40 + shift, 50 * row + 40]


def get_displayed_counts(analysis):
    """Return the error table's counts by type, and the confusion matrix, as displayed in the report."""
    blocks = {block.title: block for section in analysis.build_sections("") for block in section.blocks}
    matrix = [[int(text or 0) for text in row] for row in blocks["Confusion matrix"].texts]
    return {row[0].text: row[1] for row in blocks["Errors by type"].rows}, np.array(matrix)


def test_each_error_is_counted_once_at_the_threshold():
    ground_truth = np.array([make_box(column) for column in range(5)]), np.array([0, 0, 0, 1, 1])
    detections = [
        (make_box(0), 0, 0.9),  # true positive
        (make_box(0), 1, 0.8),  # duplicate with a different class
        (make_box(1), 1, 0.8),  # wrong class
        (make_box(2), 0, 0.2),  # below the threshold
        (make_box(3, shift=-20), 1, 0.7),  # poorly localized
        (make_box(0, row=3), 0, 0.6),  # background
    ]
    analysis = DetectionAnalysis(
        make_evaluator(["a", "b"], [ground_truth], [tuple(zip(*detections, strict=True))]), 0.5
    )
    counts, matrix = get_displayed_counts(analysis)
    assert counts == {"Class": 1, "Location": 1, "Both": 0, "Duplicate": 1, "Background": 1, "Missed": 3}
    assert matrix.tolist() == [[1, 1, 1], [0, 0, 2], [1, 2, 0]]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("threshold", [None, 0.2, 0.7])
def test_table_sums_to_the_confusion_matrix(seed, threshold):
    analysis = DetectionAnalysis(simulate_objects(np.random.default_rng(seed), 25, crowd_probability=0.1), threshold)
    counts, matrix = get_displayed_counts(analysis)
    assert counts.pop("Missed") == matrix[:, -1].sum()
    assert counts.pop("Class") == matrix[:-1, :-1].sum() - matrix.trace()
    assert sum(counts.values()) == matrix[-1].sum()
    assert matrix[:-1].sum() == analysis.matches.is_counted.sum()


def test_missing_label_crop_outlines_the_visible_annotations():
    boxes = [make_box(0), make_box(2), make_box(5, row=3)]
    prediction = [*boxes, make_box(1)], [0] * 4, [0.9, 0.9, 0.9, 0.99]
    analysis = DetectionAnalysis(make_evaluator(["a"], [(np.array(boxes), np.zeros(3, int))], [prediction]))
    (issue,) = analysis.label_issues
    overlays = [(overlay.style, overlay.box) for overlay in analysis.build_issue_card(1, issue).panels[0].overlays]
    assert overlays == [("neighbor", boxes[0]), ("neighbor", boxes[1]), ("prediction", make_box(1))]
