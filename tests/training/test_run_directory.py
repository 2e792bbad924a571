"""Ownership of a run directory: locking, corrupt files, retries, moved data and the best step."""

import errno
import json
import random
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import yaml
from support.files import hash_directory
from support.runs import StepCallback, read_records, read_weights, start_python
from torch.testing import assert_close

import tercel
from tercel import TercelError
from tercel.config import TrainConfig
from tercel.evaluation.evaluator import get_primary_metric
from tercel.runs.directory import RunDirectory
from tercel.training.pruning import MagnitudePruner
from tercel.training.validation import BestCheckpoint

FIXTURES = Path(__file__).parents[1] / "fixtures/format-1"
DATA = FIXTURES / "data"
SETTINGS = {"config": FIXTURES / "run/config.yaml", "epochs": 2, "val_interval": 1, "warmup_steps": 1}
"""A narrow Mask R-CNN, with 2 steps per epoch."""


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    return tercel.train(DATA, out=tmp_path_factory.mktemp("reference"), **SETTINGS)


@pytest.fixture
def run_path(reference_run, tmp_path):
    return shutil.copytree(reference_run.path, tmp_path / "run")


def assert_equal_weights(actual_run, expected_run):
    assert_close(read_weights(actual_run), read_weights(expected_run), atol=0, rtol=0)


def test_active_run_is_locked_against_resume_and_restart(reference_run, tmp_path):
    class SecondRunStarter(tercel.Callback):
        def on_run_start(self, status):
            with pytest.raises(TercelError, match="is locked"):
                tercel.train(DATA, out=tmp_path, **SETTINGS)

        def on_epoch_end(self, status):
            with pytest.raises(TercelError, match="is locked"):
                tercel.train(resume=tmp_path)
            assert tercel.load(tmp_path).classes

    assert_equal_weights(tercel.train(DATA, out=tmp_path, callbacks=[SecondRunStarter()], **SETTINGS), reference_run)


def test_lock_of_a_killed_process_is_released(tmp_path):
    code = (
        "import pathlib, sys; from tercel.runs.directory import RunDirectory\n"
        "with RunDirectory(pathlib.Path(sys.argv[1])).hold_lock(): print('torch' in sys.modules, flush=True); input()"
    )
    with start_python("-c", code, tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == "False\n"
        with pytest.raises(TercelError, match="is locked"), RunDirectory(tmp_path).hold_lock():
            pass
        process.kill()
    with RunDirectory(tmp_path).hold_lock():
        pass


@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK])
def test_older_writer_stops_on_a_file_system_without_locks(tmp_path, monkeypatch, error_number):
    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", Mock(side_effect=OSError(error_number, "no locks")))
    snapshots = []

    def simulate_second_writer():
        RunDirectory(tmp_path).update_status(writer="another process")
        snapshots.append(hash_directory(tmp_path))

    with pytest.raises(TercelError, match="Another process has resumed"):
        tercel.train(DATA, out=tmp_path, callbacks=[StepCallback(3, simulate_second_writer)], **SETTINGS)
    assert [hash_directory(tmp_path)] == snapshots


def test_reading_a_run_writes_nothing_to_it(run_path, tmp_path):
    (run_path / ".lock").unlink(missing_ok=True)
    expected = hash_directory(run_path)
    tercel.evaluate(run_path, DATA)
    tercel.report(run_path, out=tmp_path / "report")
    assert hash_directory(run_path) == expected


@pytest.mark.parametrize(
    "deleted_patterns",
    [["resume.pt"], ["resume.pt", "*.safetensors"], ["resume.pt", "run_status.json", "report.html"]],
)
def test_resume_without_state_does_not_overwrite_results(run_path, deleted_patterns):
    for path in [path for pattern in deleted_patterns for path in run_path.glob(pattern)]:
        path.unlink()
    expected = hash_directory(run_path)
    with pytest.raises(TercelError, match=r"finished, but resume\.pt is missing"):
        tercel.train(resume=run_path)
    assert hash_directory(run_path) == expected


def test_corrupt_state_is_rejected_or_loads_unchanged(run_path):
    run, state_path, rng = tercel.Run(run_path), run_path / "resume.pt", random.Random(0)
    original_bytes, expected = state_path.read_bytes(), run.load_state()
    for offset in rng.sample(range(len(original_bytes)), 12):
        flipped_byte = bytes([original_bytes[offset] ^ 1 << rng.randrange(8)])
        state_path.write_bytes(original_bytes[:offset] + flipped_byte + original_bytes[offset + 1 :])
        try:
            state = run.load_state()
        except TercelError:
            continue
        assert_close([state["network"], state["update"]], [expected["network"], expected["update"]], atol=0, rtol=0)
    for content in (b"", b"hello world", original_bytes[:-100], (run_path / "validation.npz").read_bytes()):
        state_path.write_bytes(content)
        with pytest.raises(TercelError, match="corrupt"):
            run.load_state()


@pytest.mark.parametrize(
    ("changes", "message"),
    [(None, "not a checkpoint"), ({"network": {}}, "does not match"), ({"step": 1}, "would overwrite the best")],
)
def test_stale_state_or_state_of_another_run_is_rejected_before_any_write(run_path, changes, message):
    state = torch.load(run_path / "resume.pt", weights_only=True) | {"metrics_bytes": 0}
    torch.save(state | changes if changes else state["network"], run_path / "resume.pt")
    expected = read_records(run_path)
    with pytest.raises(TercelError, match=message):
        tercel.train(resume=run_path)
    assert read_records(run_path) == expected


def test_resume_replaces_lost_best_weights_and_predictions(tmp_path):
    run = tercel.train(DATA, out=tmp_path, weights=str(FIXTURES / "run"), lr=0.3, **SETTINGS)
    (tmp_path / "validation.npz").unlink()
    assert tercel.train(resume=tmp_path).scores == run.scores
    assert f"<b>{run.scores['box']['AP']:.3f}</b>" in (tmp_path / "report.html").read_text()
    (tmp_path / "best.safetensors").unlink()
    assert tercel.train(resume=tmp_path).scores == tercel.evaluate(tmp_path, DATA, precision="fp32") != run.scores


@pytest.mark.parametrize("event", ["on_run_start", "on_step_start"])
def test_failure_before_the_first_step_allows_restart_and_resume(reference_run, tmp_path, event):
    failing_callback = tercel.Callback()
    setattr(failing_callback, event, Mock(side_effect=ConnectionError))
    with pytest.raises(ConnectionError):
        tercel.train(
            DATA, out=tmp_path / "run", weights=str(FIXTURES / "run"), callbacks=[failing_callback], **SETTINGS
        )
    copy_path = shutil.copytree(tmp_path / "run", tmp_path / "copy")
    assert_equal_weights(tercel.train(DATA, out=tmp_path / "run", **SETTINGS), reference_run)
    assert [record["step"] for record in read_records(tercel.train(resume=copy_path)) if "box" in record] == [0, 2, 4]


@pytest.mark.parametrize("file_name", ["config.yaml", "environment.json", "report.html"])
def test_user_file_in_the_output_directory_is_not_overwritten(tmp_path, file_name):
    (tmp_path / file_name).write_text("user content")
    with pytest.raises(TercelError, match="--out"):
        tercel.train(DATA, out=tmp_path, **SETTINGS)
    assert (tmp_path / file_name).read_text() == "user content"


def test_resume_records_the_new_data_path(reference_run, tmp_path):
    old_path = shutil.copytree(DATA, tmp_path / "old")
    with pytest.raises(KeyboardInterrupt):
        tercel.train(old_path, out=tmp_path / "run", callbacks=[StepCallback(3)], **SETTINGS)
    assert "has not finished" in " ".join(tercel.report(tmp_path / "run").findings)
    run = tercel.train(old_path.rename(tmp_path / "new"), resume=tmp_path / "run")
    report = tercel.report(run)
    assert report.scores == tercel.train(resume=run).scores == reference_run.scores
    assert "has not finished" not in " ".join(report.findings)


def test_mask_rcnn_run_without_validation_writes_a_report(tmp_path):
    tercel.train(DATA, out=tmp_path, val=False, **SETTINGS)
    assert "This run was not scored" in (tmp_path / "report.html").read_text()


def test_concurrent_runs_synchronized_in_callbacks_match_a_single_run(reference_run, tmp_path):
    barrier = threading.Barrier(2, timeout=120)

    class BarrierCallback(tercel.Callback):
        def on_step_start(self, status):
            barrier.wait()

    with ThreadPoolExecutor(2) as pool:
        futures = [
            pool.submit(tercel.train, DATA, out=tmp_path / name, callbacks=[BarrierCallback()], **SETTINGS)
            for name in ("first", "second")
        ]
    for future in futures:
        assert_equal_weights(future.result(), reference_run)
        assert (future.result().path / "train.log").read_text().count("Epoch ") == 2


def test_train_call_in_a_callback_keeps_both_runs_separate(reference_run, tmp_path):
    callback = StepCallback(1, lambda: tercel.train(DATA, out=tmp_path / "inner", **SETTINGS))
    tercel.train(DATA, out=tmp_path / "outer", callbacks=[callback], **SETTINGS)
    for run_path in (tmp_path / "inner", tmp_path / "outer"):
        assert_equal_weights(run_path, reference_run)
        assert (run_path / "train.log").read_text().count("Epoch ") == 2


@pytest.mark.parametrize("seed", range(20))
def test_best_step_of_format_1_matches_the_best_checkpoint(tmp_path, seed):
    rng = random.Random(seed)
    config = {"epochs": rng.randint(1, 8), "prune": rng.choice([0, 0.5]), "prune_during": [0.1, rng.uniform(0.2, 1)]}
    steps_per_epoch, best_checkpoint, metric_lines = rng.randint(1, 5), BestCheckpoint(), []
    pruner = MagnitudePruner(TrainConfig(**config), config["epochs"] * steps_per_epoch, None)
    for epoch in range(1, rng.randint(1, config["epochs"]) + 1):
        step, scores = epoch * steps_per_epoch, {"box": {"AP": rng.randint(0, 3) / 4}}
        best_checkpoint = best_checkpoint.merge_result(
            BestCheckpoint(scores, step, is_fully_pruned=pruner.get_sparsity(step - 1) == pruner.target_sparsity)
        )
        metric_lines.append(json.dumps({"epoch": epoch, "step": step} | scores))
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    (tmp_path / "metrics.jsonl").write_text("\n".join(metric_lines))
    assert RunDirectory(tmp_path).find_best_validation(get_primary_metric)["step"] == best_checkpoint.step


def test_report_names_the_recorded_best_epoch_under_pruning(tmp_path):
    settings = {"weights": str(FIXTURES / "run"), "prune": 0.9, "prune_during": (0.6, 0.9)}
    tercel.train(DATA, out=tmp_path, **SETTINGS | settings)
    scores = [get_primary_metric(record) for record in read_records(tmp_path) if "box" in record]
    assert scores[1] > scores[2]
    assert "The best weights are from epoch 2." in (tmp_path / "report.html").read_text()
