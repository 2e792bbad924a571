import json
from typing import NamedTuple

import numpy as np
import pytest
from support.simulated import make_dataset, simulate_label_maps, simulate_objects

from tercel.evaluation.evaluator import EVALUATORS, DatasetEvaluator, format_summary, get_primary_metric
from tercel.evaluation.intervals import get_image_weights
from tercel.evaluation.output_evaluator import OutputEvaluator
from tercel.reports.model_report import ReportInput, get_report_paths, write_report
from tercel.tasks import BOXES, TASK_OUTPUTS


def simulate_task(task):
    rng = np.random.default_rng(0)
    return simulate_label_maps(rng, 6) if task == "semantic" else simulate_objects(rng, 6, task=task)


@pytest.mark.parametrize("task", ["detection", "instance", "semantic"])
def test_reloaded_records_reproduce_the_scores(tmp_path, task):
    evaluator = simulate_task(task)
    evaluator.save(path := tmp_path / "validation.npz")
    assert DatasetEvaluator.load(path, evaluator.ground_truth[::-1]).evaluate() == evaluator.evaluate()
    assert DatasetEvaluator.load(path, evaluator.ground_truth[1:]) is None
    path.write_bytes(path.read_bytes()[:-50])
    assert DatasetEvaluator.load(path, evaluator.ground_truth) is None


@pytest.mark.parametrize(
    ("task", "dtypes", "extra_types"),
    [
        ("detection", ["int64", "float32", "float32"], set()),
        ("instance", ["int64", "float32", "float32"], {str}),
        ("semantic", ["int64", "int64"], {str, int}),
    ],
)
def test_saved_file_has_the_layout_of_format_1(tmp_path, task, dtypes, extra_types):
    simulate_task(task).save(path := tmp_path / "validation.npz")
    with np.load(path) as file:
        header_bytes, *arrays = file.values()
    header = json.loads(header_bytes.tobytes())
    assert list(header) == ["version", "task", "classes", "images", "counts", "extras", "leaked"]
    assert (header["version"], header["task"]) == (1, task)
    assert [(array.dtype.name, len(array)) for array in arrays] == [(dtype, sum(header["counts"])) for dtype in dtypes]
    assert {type(value) for extras in header["extras"] for value in extras} == extra_types


class WidthRecord(NamedTuple):
    widths: np.ndarray


class WidthEvaluator(OutputEvaluator[WidthRecord]):
    """Evaluator of a test-only output type, whose metric is the mean normalized box width."""

    title = class_metric_title = "Width"
    primary_metric, secondary_metric, array_names = "mean", "max", ("widths",)

    def process(self, context, image_index, prediction):
        return WidthRecord((prediction.boxes[:, 2] - prediction.boxes[:, 0]) / prediction.size[1])

    def evaluate(self, ground_truth, records):
        widths = np.concatenate([record.widths for record in records.values()])
        return {"width": {"mean": float(widths.mean()), "max": float(widths.max())}}

    def bootstrap(self, ground_truth, records, clusters):
        totals = get_image_weights(clusters) @ [
            (record.widths.sum(), record.widths.size) for record in records.values()
        ]
        return totals[:, 0] / totals[:, 1]

    def deserialize(self, arrays, extras, image_size):
        return WidthRecord(arrays["widths"])


def test_new_output_type_needs_only_a_table_entry(tmp_path, monkeypatch):
    monkeypatch.setitem(TASK_OUTPUTS, "detection", (BOXES, "width", "no_evaluator"))
    monkeypatch.setitem(EVALUATORS, "width", WidthEvaluator())
    evaluator = simulate_task("detection")
    scores = evaluator.evaluate()
    assert list(scores) == ["box", "voc", "width"] and "width mean" in format_summary(scores)
    assert get_primary_metric(scores) == pytest.approx((scores["box"]["AP"] + scores["width"]["mean"]) / 2)
    assert evaluator.bootstrap(np.arange(6))["width"][0] == pytest.approx(scores["width"]["mean"])
    evaluator.save(path := tmp_path / "validation.npz")
    assert DatasetEvaluator.load(path, evaluator.ground_truth).evaluate() == scores
    report_input = ReportInput("run", "model", make_dataset(evaluator), evaluator, "the val split")
    assert write_report(report_input, *get_report_paths(tmp_path)).scores == scores
