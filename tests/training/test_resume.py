import json
import os
import random
import shutil
import signal
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from support.batches import make_random_batch, make_step
from support.files import hash_directory
from support.runs import TINY_SETTINGS, StepCallback, read_records, read_weights, start_python, wait_until
from torch.testing import assert_close

import tercel
from tercel import Callback, TercelError
from tercel.models.checkpoint import save_weights
from tercel.runs.format_version import FORMAT_VERSION

requires_posix = pytest.mark.skipif(os.name != "posix", reason="requires POSIX signals and limits")


def assert_same_runs(actual_run, expected_run):
    for checkpoint_name in ("last", "best"):
        assert_close(
            read_weights(actual_run, checkpoint_name), read_weights(expected_run, checkpoint_name), atol=0, rtol=0
        )
    assert [record.get("loss") for record in read_records(actual_run)] == [
        record.get("loss") for record in read_records(expected_run)
    ]


@pytest.fixture(scope="module")
def reference_run(scenes, tmp_path_factory):
    return tercel.train(scenes, epochs=2, out=tmp_path_factory.mktemp("reference"), **TINY_SETTINGS)


@pytest.mark.parametrize(
    ("settings", "step"),
    [
        ({"model": "maskrcnn-tiny", "mixup": 0.5, "val_loss": True}, 6),
        ({"model": "ppyoloe-tiny", "optimizer": "sgd", "prune": 0.5}, 5),
    ],
)
def test_resumed_run_is_bitwise_identical_for_any_worker_count(scenes, tmp_path, settings, step):
    settings = settings | {"image_size": 64, "epochs": 3, "augment": "strong", "log_interval": 3}
    reference_run = tercel.train(scenes, out=tmp_path / "reference", workers=1, **settings)
    with pytest.raises(KeyboardInterrupt):
        tercel.train(scenes, out=tmp_path / "interrupted", workers=3, callbacks=[StepCallback(step)], **settings)
    resumed_run = tercel.train(resume=tmp_path / "interrupted", callbacks=[StepCallback(step)])
    assert_same_runs(reference_run, resumed_run)
    assert resumed_run.scores == reference_run.scores


@requires_posix
@pytest.mark.parametrize(
    ("signal_number", "exception_type"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_signal_saves_a_checkpoint_and_stops(scenes, reference_run, tmp_path, signal_number, exception_type):
    previous_handler = signal.signal(signal_number, signal.default_int_handler)
    try:
        with pytest.raises(exception_type):
            tercel.train(
                scenes,
                epochs=2,
                out=tmp_path,
                callbacks=[StepCallback(6, partial(signal.raise_signal, signal_number))],
                **TINY_SETTINGS,
            )
    finally:
        assert signal.signal(signal_number, previous_handler) is signal.default_int_handler
    assert "Saved step 6 of 8" in (tmp_path / "train.log").read_text()
    assert_same_runs(reference_run, tercel.train(resume=tmp_path))


def test_checkpoints_are_saved_at_the_time_interval(scenes, reference_run, tmp_path):
    copy_run = partial(shutil.copytree, tmp_path / "run", tmp_path / "killed")
    tercel.train(
        scenes, epochs=2, save_minutes=0, out=tmp_path / "run", callbacks=[StepCallback(3, copy_run)], **TINY_SETTINGS
    )
    assert_same_runs(reference_run, tercel.train(resume=tmp_path / "killed"))
    assert "Resuming after step 2 of 8" in (tmp_path / "killed/train.log").read_text()


def test_failure_in_validation_preserves_the_epoch(scenes, reference_run, tmp_path):
    class ValidationInterrupter(Callback):
        def on_validation_end(self, status):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tercel.train(scenes, epochs=2, out=tmp_path, callbacks=[ValidationInterrupter()], **TINY_SETTINGS)
    assert_same_runs(reference_run, tercel.train(resume=tmp_path, callbacks=[StepCallback(4)]))


@requires_posix
def test_full_disk_preserves_the_previous_checkpoint(scenes, reference_run, tmp_path):
    import resource

    original_limits, saved_files = resource.getrlimit(resource.RLIMIT_FSIZE), {}

    def limit_file_size():
        saved_files.update(
            {path: path.read_bytes() for path in [*tmp_path.glob("*.safetensors"), tmp_path / "resume.pt"]}
        )
        resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, original_limits[1]))

    try:
        with pytest.raises(TercelError, match=r"Cannot save.*--resume"):
            tercel.train(scenes, epochs=2, out=tmp_path, callbacks=[StepCallback(5, limit_file_size)], **TINY_SETTINGS)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    assert len(saved_files) == 3 and all(path.read_bytes() == content for path, content in saved_files.items())
    assert not list(tmp_path.glob(".*.partial"))
    assert_same_runs(reference_run, tercel.train(resume=tmp_path))


@pytest.mark.parametrize("failure_count", [3, 10**6])
def test_save_retries_a_file_that_is_locked_on_windows(reference_run, tmp_path, monkeypatch, failure_count):
    model, path, original_replace, remaining_failures = (
        tercel.load(reference_run),
        tmp_path / "open.safetensors",
        Path.replace,
        iter(range(failure_count)),
    )

    def replace_locked_file(temporary_path, target):
        if next(remaining_failures, None) is not None:
            raise PermissionError(13, "Access is denied")
        return original_replace(temporary_path, target)

    path.write_bytes(b"source_network")
    monkeypatch.setattr(Path, "replace", replace_locked_file)
    if failure_count == 3:
        assert tercel.load(model.save(path)).spec == model.spec
        return
    monkeypatch.setattr("tercel.utils.file_io.RENAME_TIMEOUT_SECONDS", 0.2)
    with pytest.raises(OSError, match=r"open\.safetensors is read-only, or open in another program"):
        model.save(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"source_network"]


def test_all_run_files_have_the_same_permissions(reference_run):
    assert len({path.stat().st_mode for path in reference_run.path.iterdir() if path.is_file()}) == 1


def test_run_directory_of_a_newer_format_is_rejected_unchanged_before_config_parsing(reference_run, tmp_path):
    run_path = shutil.copytree(reference_run.path, tmp_path / "run")
    environment = json.loads((run_path / "environment.json").read_bytes())
    assert environment["tercel_format"] == str(FORMAT_VERSION)
    (run_path / "environment.json").write_text(json.dumps(environment | {"tercel_format": "99", "ranks": [1]}))
    (run_path / "config.yaml").write_bytes((run_path / "config.yaml").read_bytes() + b"new_setting: 1\n")
    expected_hashes = hash_directory(run_path)
    with pytest.raises(TercelError, match=r"run has format version 99; this Tercel reads \d\. Upgrade"):
        tercel.train(resume=run_path)
    assert hash_directory(run_path) == expected_hashes


def test_resume_state_of_a_newer_format_is_rejected(reference_run, tmp_path):
    run_path = shutil.copytree(reference_run.path, tmp_path / "run")
    torch.save({"format": 99}, run_path / "resume.pt")
    with pytest.raises(TercelError, match=r"resume\.pt has format version 99.*Upgrade"):
        tercel.train(resume=run_path)
    assert read_records(run_path) == read_records(reference_run)


def test_new_classes_reset_only_the_classifier_layers_and_loading_is_strict(reference_run, tmp_path):
    source_network = tercel.load(reference_run).network
    target_network = tercel.create_model(TINY_SETTINGS["model"], ["emu"], weights=reference_run.path)
    changed_names = {
        name
        for name, value in target_network.state_dict().items()
        if not value.equal(source_network.state_dict()[name])
    }
    assert {name.rpartition(".")[0] for name in changed_names} == {"box_head.logits", "box_head.deltas"}
    save_weights(tmp_path / "mismatched.safetensors", target_network.spec, source_network.state_dict())
    with pytest.raises(TercelError, match=r"does not match.*box_head"):
        tercel.load(tmp_path / "mismatched.safetensors")


def test_step_with_only_ignored_pixels_is_finite_and_not_skipped():
    step, batch = make_step("deeplabv3-tiny"), make_random_batch()
    batch.label_map.fill_(-1)
    step(batch, 1e-3)
    assert step.read_metrics()["loss"] == 0 and (step.update.steps, step.update.skipped) == (1, 0)
    assert step.update.parameters.values.isfinite().all()


class PicklePayload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_resume_state_with_pickled_code_is_rejected(reference_run, tmp_path):
    run_path = shutil.copytree(reference_run.path, tmp_path / "run")
    torch.save(
        torch.load(run_path / "resume.pt", weights_only=True) | {"payload": PicklePayload(tmp_path / "marker")},
        run_path / "resume.pt",
    )
    with pytest.raises(TercelError, match="corrupt"):
        tercel.train(resume=run_path)
    assert not (tmp_path / "marker").exists()


def test_resume_rejects_changed_classes_and_settings(scenes, tmp_path):
    data = shutil.copytree(scenes, tmp_path / "data")
    run = tercel.train(data, epochs=1, val=False, out=tmp_path / "run", **TINY_SETTINGS)
    expected_hashes = hash_directory(run.path)
    with pytest.raises(TercelError, match="--lr cannot be specified"):
        tercel.train(resume=run, lr=0.1)
    assert hash_directory(run.path) == expected_hashes
    (data / "train.json").write_text((data / "train.json").read_text().replace("disc", "ball"))
    with pytest.raises(TercelError, match="have changed"):
        tercel.train(resume=run)


@requires_posix
@pytest.mark.slow
def test_weights_are_bitwise_identical_after_twenty_sigkills_including_during_saves(scenes, tmp_path):
    flags = [scenes, "--model", "maskrcnn-tiny", "--image-size", "64", "--epochs", "40", "--save-minutes", "0.002"]
    assert start_python("-m", "tercel", "train", *flags, "--out", tmp_path / "reference").wait() == 0
    run_path, rng, interrupted_save_count = tmp_path / "interrupted", random.Random(0), 0

    def count_training_starts():
        return (run_path / "train.log").read_text().count("Training mask") if (run_path / "train.log").exists() else 0

    for attempt in range(20):
        with start_python(
            "-m", "tercel", "train", *(["--resume", run_path] if attempt else [*flags, "--out", run_path])
        ) as process:
            wait_until(lambda attempt=attempt: count_training_starts() > attempt)
            time.sleep(rng.uniform(0, 0.7))
            if attempt % 3 == 0:
                wait_until(lambda: process.poll() is not None or any(run_path.glob(f".*.{process.pid}.partial")))
            process.kill()
        assert process.returncode == -signal.SIGKILL
        interrupted_save_count += any(run_path.glob(f".*.{process.pid}.partial"))
    assert start_python("-m", "tercel", "train", "--resume", run_path).wait() == 0
    assert interrupted_save_count >= 3 and not list(run_path.glob(".*.partial"))
    assert_same_runs(tmp_path / "reference", run_path)


@requires_posix
@pytest.mark.slow
def test_memory_file_and_thread_usage_is_constant_over_5000_steps(scenes, tmp_path):
    process, usage = psutil.Process(), []

    class UsageRecorder(Callback):
        def on_epoch_end(self, status):
            usage.append((process.memory_info().rss / 1e6, process.num_fds(), process.num_threads()))

    settings = {"model": "maskrcnn-tiny", "image_size": 64, "batch_size": 1, "epochs": 313}
    tercel.train(scenes, callbacks=[UsageRecorder()], out=tmp_path, **settings)
    early_peak_usage, late_peak_usage = (torch.tensor(window).amax(0) for window in (usage[40:80], usage[-40:]))
    print("MB, files, threads:", early_peak_usage.tolist(), late_peak_usage.tolist())
    assert (late_peak_usage - early_peak_usage <= torch.tensor([30, 0, 4])).all()
