import html
from dataclasses import replace

import numpy as np
import pytest
from support.simulated import make_dataset, simulate_label_maps, simulate_objects

import tercel
from tercel.models.checkpoint import load_weights, save_weights
from tercel.reports.model_report import ReportInput, get_report_paths, write_report

SETTINGS = {"epochs": 1, "image_size": 64, "batch_size": 4}


def make_samples(task):
    rng, mask = np.random.default_rng(0), np.pad(np.ones((32, 32), np.uint8), (8, 24))
    targets = (mask,) if task == "semantic" else ([[8, 8, 40, 40]], [0], mask[None])
    return [(rng.integers(256, size=(64, 64, 3), dtype=np.uint8), *targets) for _ in range(4)]


@pytest.mark.parametrize("family", ["maskrcnn", "fasterrcnn", "ppyoloe", "deeplabv3"])
def test_run_without_validation_has_a_report(tmp_path, family):
    samples = make_samples("semantic" if family == "deeplabv3" else "instance")
    tercel.train(samples, model=f"{family}-tiny", out=tmp_path, val=False, **SETTINGS)
    assert "This run was not scored" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_page_shows_the_threshold_in_the_weights(tmp_path):
    samples, weights_path = make_samples("instance"), tmp_path / "best.safetensors"
    run = tercel.train(samples, model="ppyoloe-tiny", out=tmp_path, **SETTINGS)
    spec, state = load_weights(weights_path)
    assert spec.threshold is None and "<b>0.5</b>" in (tmp_path / "report.html").read_text(encoding="utf-8")
    save_weights(weights_path, replace(spec, threshold=0.37), state)
    report = tercel.report(run, data=samples)
    assert report.threshold is None and "<b>0.37</b>" in report.path.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("simulate_evaluator", "output_type", "metric_name"),
    [(simulate_objects, "box", "AP"), (simulate_label_maps, "semantic", "mIoU")],
)
def test_page_shows_the_score_without_leaked_images(tmp_path, simulate_evaluator, output_type, metric_name):
    evaluator = simulate_evaluator(np.random.default_rng(0), 12)
    expected = evaluator.select_images(range(4, 12)).evaluate()[output_type][metric_name]
    evaluator.leaked_indices = [0, 1, 2, 3]
    report = write_report(
        ReportInput("run", "model", make_dataset(evaluator), evaluator, "the val split"), *get_report_paths(tmp_path)
    )
    page = html.unescape(report.path.read_text(encoding="utf-8"))
    assert "without leaks" in page and f"<b>{expected:.3f}</b>" in page
    assert "inflated" in report.findings[0] and report.scores == evaluator.evaluate()
