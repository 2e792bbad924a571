import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.simulated import SIZE, make_dataset, make_evaluator, simulate_label_maps, simulate_objects

from tercel import Prediction
from tercel.reports.comparison import compare_runs
from tercel.reports.history import RunHistory
from tercel.reports.model_report import ReportInput, get_report_paths, write_report

CLASS_NAMES = ["<b>x</b><script>alert(1)</script>", "\"q\" 'r' &amp;", "$a^2$ {{ 7*7 }}", "红细胞"]
FILE_PREFIX = '"><img src=http://localhost/x onerror=alert(1)> $1 图片'
BROWSER_FLAGS = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"


def simulate_task(task, seed=0):
    rng = np.random.default_rng(seed)
    evaluator = (
        simulate_label_maps(rng, 20, CLASS_NAMES)
        if task == "semantic"
        else simulate_objects(rng, 20, CLASS_NAMES, task=task)
    )
    for index, record in enumerate(evaluator.ground_truth.records):
        record.name = f"{FILE_PREFIX}{index}.jpg"
    return evaluator


def write_test_report(evaluator, directory):
    return write_report(
        ReportInput(CLASS_NAMES[0], "model", make_dataset(evaluator), evaluator, "the val split"),
        *get_report_paths(directory),
    )


@pytest.fixture(scope="module")
def browser():
    sync_api = pytest.importorskip("playwright.sync_api")
    if not (executable := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=[*BROWSER_FLAGS.split(), "--disable-sync"])


@pytest.mark.parametrize("task", ["detection", "instance", "semantic"])
def test_page_is_offline_fits_the_viewport_and_escapes_names(browser, tmp_path, task):
    url, page, events = write_test_report(simulate_task(task), tmp_path).path.as_uri(), browser.new_page(), []
    for event in ("console", "pageerror", "dialog", "request"):
        page.on(event, lambda payload: events.append(getattr(payload, "url", payload)))
    page.goto(url)
    for width in (360, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == width
    assert [event for event in events if not str(event).startswith("data:")] == [url]
    assert page.inner_text("h1") == CLASS_NAMES[0]
    assert not page.locator("script, img").count()
    for selector in ("#classes .table", ".matrix", "#worst" if task == "semantic" else "#classes .linechart"):
        assert all(name in page.inner_text(selector) for name in CLASS_NAMES)
    assert all(text.startswith(FILE_PREFIX) for text in page.locator("#worst .file").all_inner_texts())
    tags = page.locator(".tag").all_inner_texts()
    assert all(tag.startswith(tuple(CLASS_NAMES)) for tag in tags) and (tags or task == "semantic")
    assert page.locator("#worst figure").count() == 6


def test_label_errors_file_is_ranked_json(tmp_path):
    errors = json.loads(write_test_report(simulate_task("detection"), tmp_path).label_errors.read_bytes())["errors"]
    assert [error["rank"] for error in errors] == list(range(1, len(errors) + 1))
    assert [error["suspicion"] for error in errors] == sorted((error["suspicion"] for error in errors), reverse=True)
    assert {error["predicted"]["class"] for error in errors} == set(CLASS_NAMES)
    assert all(error["image"].startswith(FILE_PREFIX) for error in errors)
    assert all((error["label"] is None) == (error["kind"] == "missing") for error in errors)


BOX = np.array([[5.0, 5, 50, 50]]), np.array([0])
EMPTY_TARGET = np.zeros((0, 4)), np.zeros(0, int)


@pytest.mark.parametrize("task", ["detection", "instance"])
@pytest.mark.parametrize(
    ("target", "prediction", "expected_text"),
    [
        (BOX, (*EMPTY_TARGET, []), "undertrained"),
        (EMPTY_TARGET, (*BOX, [0.9]), "no ground truth"),
        (EMPTY_TARGET, (*EMPTY_TARGET, []), "no ground truth"),
        (BOX, (*BOX, [1.0]), "uncertain"),
    ],
)
def test_degenerate_inputs_produce_a_finding(tmp_path, task, target, prediction, expected_text):
    report = write_test_report(make_evaluator(["a", "unused"], [target], [prediction], task), tmp_path)
    assert expected_text in report.findings[0]
    assert "nan" not in report.path.read_text(encoding="utf-8").partition("<main>")[0].partition("</style>")[2]


def test_constant_segmenter_is_reported_as_undertrained(tmp_path):
    evaluator = simulate_label_maps(np.random.default_rng(0), 8)
    for image_index in range(8):
        evaluator.process(image_index, Prediction(size=SIZE, classes="abcd", label_map=np.zeros(SIZE, np.int16)))
    assert "IoU is under 0.05 for 3 of 4 classes" in write_test_report(evaluator, tmp_path).findings[0]


def test_paired_interval_separates_runs_whose_intervals_overlap(tmp_path):
    (tmp_path / "config.yaml").write_text("model: a")
    evaluators = [simulate_objects(np.random.default_rng(0), 40, noise=noise) for noise in (1, 1.15, 1)]
    comparison = compare_runs(dict.fromkeys("abc", RunHistory(tmp_path)), evaluators, tmp_path / "comparison.html")
    assert comparison.intervals["b"]["box"][1] > comparison.intervals["a"]["box"][0]
    verdicts = {(difference.run, difference.baseline): difference.verdict for difference in comparison.differences}
    assert verdicts == {("b", "a"): "worse", ("c", "a"): "no clear difference", ("c", "b"): "better"}
    assert comparison.differences[0].value == pytest.approx(
        comparison.scores["b"]["box"]["AP"] - comparison.scores["a"]["box"]["AP"]
    )
    assert "b is worse than a" in Path(comparison).read_text(encoding="utf-8")


def test_runs_with_different_holdouts_are_compared_on_their_intersection(tmp_path):
    (tmp_path / "config.yaml").write_text("model: a")
    evaluator = simulate_objects(np.random.default_rng(0), 30)
    subsets = [evaluator.select_images(range(20)), evaluator.select_images(range(29, 9, -1))]
    comparison = compare_runs(dict.fromkeys("ab", RunHistory(tmp_path)), subsets, tmp_path / "comparison.html")
    assert (comparison.images, comparison.differences[0].value) == (10, 0)
