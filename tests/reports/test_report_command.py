import json
import logging
import shutil
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image
from support.files import write_image, write_noise_image

import tercel
from tercel import TercelError
from tercel.cli.main import run as main
from tercel.inference.evaluation import EvaluationLoop

TINY_SETTINGS = {"epochs": 1, "image_size": 64, "batch_size": 4}


@pytest.fixture(scope="module")
def reported_run(scenes, tmp_path_factory):
    return tercel.train(scenes, model="maskrcnn-tiny", out=tmp_path_factory.mktemp("runs") / "first", **TINY_SETTINGS)


@pytest.fixture
def run_path(reported_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(reported_run.path, tmp_path / "first")


def read_utf8(path):
    return path.read_text(encoding="utf-8")


def test_training_writes_a_report(reported_run):
    page = read_utf8(reported_run.path / "report.html")
    assert f"<b>{reported_run.scores['mask']['AP']:.3f}</b>" in page
    assert all(title in page for title in ("Time by phase", "Learning rate", "Trained with", "Worst images"))
    assert "errors" in json.loads(read_utf8(reported_run.path / "label_errors.json"))


def test_report_is_regenerated_without_importing_torch(reported_run, run_path):
    (run_path / "report.html").unlink()
    code = "import sys; from tercel.cli.main import run; sys.exit(run(sys.argv[1:]) or 'torch' in sys.modules)"
    process = subprocess.run(
        [sys.executable, "-c", code, "report", run_path, "--json"], capture_output=True, check=True
    )
    assert json.loads(process.stdout)["scores"] == reported_run.scores
    assert (run_path / "report.html").exists()


def test_corrupt_saved_predictions_are_recomputed(reported_run, run_path):
    (run_path / "validation.npz").write_bytes(b"corrupt")
    assert tercel.report(run_path).scores == reported_run.scores


def test_train_split_report_has_separate_files_and_a_warning(run_path, scenes):
    val_page = read_utf8(run_path / "report.html")
    report = tercel.report(run_path, split="train")
    assert (report.path.name, report.label_errors.name) == ("report-train.html", "label_errors-train.json")
    assert "optimistic" in report.findings[0] and read_utf8(run_path / "report.html") == val_page
    assert tercel.evaluate(run_path, scenes, split="train", out="evaluation") == report.scores
    assert "optimistic" in read_utf8(run_path.parent / "evaluation" / "report.html")


def test_runs_are_compared(run_path, capsys):
    shutil.copytree(run_path, "second")
    assert main(["report", "first", "second"]) == 0
    assert "no clear difference" in capsys.readouterr().out
    assert "do not differ significantly" in read_utf8(
        run_path.parent / "comparisons" / "comparison" / "comparison.html"
    )


def test_invalid_arguments_are_rejected_and_user_files_are_kept(run_path, scenes, tmp_path):
    (tmp_path / "report.html").write_text("user content")
    for write_report in (
        lambda: tercel.report(run_path, out=tmp_path),
        lambda: tercel.evaluate(run_path, scenes, out=tmp_path),
    ):
        with pytest.raises(TercelError, match="would be replaced"):
            write_report()
    assert read_utf8(tmp_path / "report.html") == "user content"
    with pytest.raises(TercelError, match="not a run directory"):
        tercel.report(run_path / "best.safetensors")
    (run_path / "config.yaml").write_text(
        read_utf8(run_path / "config.yaml").replace(scenes.name, "missing"), encoding="utf-8"
    )
    with pytest.raises(TercelError, match="--data"):
        tercel.report(run_path)
    assert tercel.report(run_path, data=scenes).scores


def test_report_os_error_is_logged_and_unexpected_error_is_raised(run_path, monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("tercel"), "propagate", True)
    monkeypatch.setattr("tercel.api.reporting.write_report", Mock(side_effect=OSError("disk full")))
    assert tercel.train(resume=run_path).scores
    assert "the report failed: disk full" in caplog.text
    monkeypatch.setattr("tercel.api.reporting.write_report", Mock(side_effect=AttributeError))
    with pytest.raises(AttributeError, match="its weights are in"):
        tercel.train(resume=run_path)


@pytest.mark.parametrize("has_validation", [True, False])
def test_report_is_written_for_in_memory_data(tmp_path, has_validation):
    rng = np.random.default_rng(0)
    data = [(rng.integers(256, size=(64, 64, 3), dtype=np.uint8), [[8, 8, 40, 40]], [0]) for _ in range(8)]
    run = tercel.train(data, model="ppyoloe-tiny", out=tmp_path, val=has_validation, **TINY_SETTINGS)
    assert ("that the run held out" if has_validation else "This run was not scored") in read_utf8(
        tmp_path / "report.html"
    )
    with pytest.raises(TercelError, match="data="):
        tercel.report(run)
    assert tercel.report(run, data=data).scores == run.scores or not has_validation


def test_edited_mask_invalidates_saved_predictions(tmp_path, monkeypatch):
    label_map = (np.arange(64) // 32).astype(np.uint8)[None].repeat(64, 0)
    for split in ("train", "val"):
        for index in range(4):
            write_noise_image(tmp_path / "data" / split / "images" / f"{index}.png", (64, 64))
            write_image(mask_path := tmp_path / "data" / split / "masks" / f"{index}.png", label_map)
    run = tercel.train(tmp_path / "data", model="deeplabv3-tiny", out=tmp_path / "run", **TINY_SETTINGS)
    with monkeypatch.context() as patch:
        patch.delattr(EvaluationLoop, "run")
        assert tercel.report(run).scores == run.scores
    Image.fromarray(np.zeros_like(label_map)).save(mask_path)
    assert tercel.report(run).scores == tercel.evaluate(run, tmp_path / "data") != run.scores
